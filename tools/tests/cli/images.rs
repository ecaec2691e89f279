//! Tiny models that see, from an image's file to logits, against transformers.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::embed::{assert_close, vectors};
use crate::support::{Scratch, fixture, gpu, header, hipc, tensor_file};

/// How many of the likeliest first tokens are compared.
const LIKELIEST: usize = 20;

/// How far a device may be from a golden.
#[derive(Clone, Copy)]
struct Limits {
    /// Of a tower's row, relative to its length.
    row: f64,
    logprob: f64,
}

/// The reference computes in f32, as the goldens were made.
const REFERENCE: Limits = Limits { row: 5e-5, logprob: 2e-4 };
/// The other devices round activations to bf16.
const TAPE: Limits = Limits { row: 0.02, logprob: 0.2 };

/// A tiny decoder with its tower, in one container.
pub struct TowerCase {
    pub weights: String,
    golden: Value,
}

impl TowerCase {
    pub fn all() -> Vec<Self> {
        let paths = fs::read_dir(fixture("towers")).unwrap().map(|entry| entry.unwrap().path());
        let folders = paths.filter(|path| path.is_dir());
        let mut names = Vec::from_iter(folders.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()));
        names.sort();
        assert!(!names.is_empty());
        names.iter().map(|name| Self::named(name)).collect()
    }

    fn named(name: &str) -> Self {
        let folder = fixture(&format!("towers/{name}"));
        let own = format!("{folder}/golden.json");
        let golden = if Path::new(&own).exists() { own } else { own.replace("-gguf/", "/") };
        let weights = if name.ends_with("-gguf") { format!("{folder}/model.gguf") } else { folder };
        Self { weights, golden: serde_json::from_slice(&fs::read(golden).unwrap()).unwrap() }
    }

    fn call(&self, command: &str, flags: &[&str]) -> crate::support::Outcome {
        let budget = self.golden["image_tokens"].as_u64().map(|tokens| format!("--image-tokens={tokens}"));
        hipc(&[&[command, &self.weights], flags, &Vec::from_iter(budget.as_deref())].concat())
    }

    fn chats(&self) -> &[Value] {
        self.golden["chats"].as_array().unwrap()
    }

    /// What `hipc run` makes of a chat of one turn.
    fn run(&self, chat: &Value, flags: &[&str]) -> Value {
        let words = Vec::from_iter(parts(&chat["messages"][0]).iter().map(|part| match part["file"].as_str() {
            Some(file) => format!("--image={}", image(file)),
            None => format!("--prompt={}", part["text"].as_str().unwrap()),
        }));
        let words = Vec::from_iter(words.iter().map(String::as_str));
        self.call("run", &[&words, flags, &["--temp", "0", "-n", "8", "--json"]].concat()).json()
    }

    /// The server's reply to each chat, with all of them running at once.
    fn replies(&self, flags: &[&str]) -> Vec<Value> {
        let scratch = Scratch::with(&[]);
        let line = |(nth, chat): (usize, &Value)| {
            json!({"custom_id": nth.to_string(), "url": "/v1/chat/completions", "body": request(chat)}).to_string()
                + "\n"
        };
        let requests = scratch.write("requests.jsonl", self.chats().iter().enumerate().map(line).collect::<String>());
        let out = scratch.path("replies.jsonl");
        let usual = ["-f", &requests, "--out", &out, "--context", "256", "--parallel", "3"];
        self.call("batch", &[&usual, flags].concat()).text();
        let text = fs::read_to_string(out).unwrap();
        let mut lines = Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        lines.sort_by_key(|line| line["custom_id"].to_string());
        assert_eq!(lines.len(), self.chats().len());
        lines.iter().map(|line| line["response"]["body"].clone()).collect()
    }

    fn assert_rows(&self, device: &str, limit: f64) {
        for (file, expected) in self.golden["rows"].as_object().unwrap() {
            let printed = self.call("embed", &["--image", &image(file), "--device", device, "--json"]).json();
            let expected = vectors(expected);
            let found = &vectors(&printed["embeddings"])[..expected.len()];
            assert_close(found, &expected, limit, &format!("{}, {file}", self.weights));
        }
    }

    fn assert_chats(&self, device: &str, limit: f64) {
        for (chat, reply) in self.chats().iter().zip(self.replies(&["--device", device])) {
            let what = format!("{}, {}", self.weights, chat["name"]);
            assert_eq!(reply["usage"]["prompt_tokens"], chat["prompt_tokens"], "{what}: {reply}");
            let tokens = &reply["choices"][0]["logprobs"]["content"];
            let found = [logprobs(&tokens[0]["top_logprobs"]), logprobs(tokens)].concat();
            let expected = [likeliest(&floats(&chat["logits"])), floats(&chat["logprobs"])].concat();
            assert_eq!(found.len(), expected.len(), "{what}");
            let is_close = found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() <= limit);
            assert!(is_close, "{what}:\n{found:?}\n{expected:?}");
        }
    }
}

fn image(file: &str) -> String {
    fixture(&format!("towers/{file}"))
}

fn parts(message: &Value) -> &[Value] {
    message["content"].as_array().unwrap()
}

fn floats(value: &Value) -> Vec<f64> {
    serde_json::from_value(value.clone()).unwrap()
}

fn logprobs(tokens: &Value) -> Vec<f64> {
    tokens.as_array().unwrap().iter().map(|token| token["logprob"].as_f64().unwrap()).collect()
}

/// The highest log-probabilities of a row of logits, the highest first.
fn likeliest(logits: &[f64]) -> Vec<f64> {
    let log_total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
    let mut all = Vec::from_iter(logits.iter().map(|logit| logit - log_total));
    all.sort_by(|a, b| b.total_cmp(a));
    all[..LIKELIEST].to_vec()
}

fn request(chat: &Value) -> Value {
    let part = |part: &Value| match part["file"].as_str() {
        Some(file) => {
            let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(fs::read(image(file)).unwrap()));
            json!({"type": "image_url", "image_url": {"url": url}})
        }
        None => part.clone(),
    };
    let message =
        |message: &Value| json!({"role": message["role"], "content": Vec::from_iter(parts(message).iter().map(part))});
    let messages = Vec::from_iter(chat["messages"].as_array().unwrap().iter().map(message));
    json!({"messages": messages, "temperature": 0, "max_tokens": 8, "logprobs": true, "top_logprobs": LIKELIEST})
}

fn assert_goldens(device: &str, limits: Limits) {
    for case in TowerCase::all() {
        case.assert_rows(device, limits.row);
        case.assert_chats(device, limits.logprob);
    }
}

#[test]
fn the_reference_matches_every_towers_golden() {
    assert_goldens("reference", REFERENCE);
}

#[test]
fn the_cpu_matches_every_towers_golden() {
    assert_goldens("cpu", TAPE);
}

#[test]
fn the_gpu_matches_every_towers_golden() {
    assert_goldens(gpu(), TAPE);
}

#[test]
fn run_gives_the_greedy_reply_of_transformers_with_and_without_drafts() {
    for case in TowerCase::all() {
        for chat in case.chats().iter().filter(|chat| chat["messages"][1].is_null()) {
            for flags in [&["--device", "cpu"][..], &["--device", "cpu", "--draft", "ngram", "--draft-len", "3"]] {
                assert_eq!(case.run(chat, flags)["tokens"], chat["reply"], "{}, {}", case.weights, chat["name"]);
            }
        }
    }
}

#[test]
fn a_run_of_text_alone_needs_no_tower() {
    let scratch = Scratch::with(&["towers/gemma3-gguf"]);
    let words = ["run", &scratch.path("model.gguf"), "-p", "what box?", "-n", "4", "--temp", "0"];
    let expected = hipc(&words).text();
    scratch.write("mmproj-model.gguf", "damaged");
    let outcome = hipc(&words);
    assert_eq!(outcome.text(), expected);
    assert!(!outcome.stderr.contains("mmproj"), "{}", outcome.stderr);

    let small = image("small.png");
    let seeing = [&words[..], &["--image", &small]].concat();
    hipc(&seeing).refuses(&["takes no images", "mmproj-model.gguf"]);
    fs::remove_file(scratch.path("mmproj-model.gguf")).unwrap();
    hipc(&seeing).refuses(&["no mmproj file beside it", "--mmproj"]);
    hipc(&[&seeing[..], &["--mmproj", &fixture("towers/gemma3-gguf/mmproj-model.gguf")]].concat()).text();
}

#[test]
fn a_bad_image_is_refused_by_name() {
    let weights = fixture("towers/qwen35");
    let scratch = Scratch::with(&[]);
    let whole = fs::read(image("wide.png")).unwrap();
    for (name, bytes) in [("empty.png", &[][..]), ("notes.png", b"some text"), ("half.png", &whole[..whole.len() / 2])]
    {
        hipc(&["run", &weights, "-p", "what?", "--image", &scratch.write(name, bytes)]).refuses(&[name]);
    }
    hipc(&["run", &weights, "-p", "what?", "--image", &scratch.path("absent.png")]).refuses(&["absent.png"]);
}

#[test]
fn a_tower_that_is_not_the_models_own_is_refused_by_name() {
    let model = fixture("towers/gemma3-gguf/model.gguf");
    let foreign = fixture("towers/qwen35-gguf/mmproj-model.gguf");
    let small = image("small.png");
    hipc(&["run", &model, "-p", "what?", "--image", &small, "--mmproj", &foreign]).refuses(&[&foreign, "model_type"]);
    hipc(&["run", &foreign, "-p", "what?"]).refuses(&["a tower's file", "--mmproj"]);
    hipc(&["embed", &model, "--image", &small, "--tower-program", "qwen35-vision"]).refuses(&["mmproj-model.gguf"]);
}

#[test]
fn a_checkpoint_without_its_processor_gets_a_warning() {
    let scratch = Scratch::with(&["towers/qwen35"]);
    fs::remove_file(scratch.path("processor_config.json")).unwrap();
    hipc(&["embed", scratch.root(), "--image", &image("small.png")]).warns(&["no", "processor_config.json"]);
}

/// The expected reply is that of a checkpoint to which the same change has been added by hand.
#[test]
fn an_adapter_changes_the_tower_too() {
    let merged = Scratch::with(&["towers/gemma3"]);
    let mut bytes = fs::read(merged.path("model.safetensors")).unwrap();
    let (entries, start) = header(&bytes);
    let is_target =
        |name: &&String| name.starts_with("vision_tower") && name.ends_with("layers.0.self_attn.v_proj.weight");
    let name = entries.as_object().unwrap().keys().find(is_target).unwrap();
    let [rows, columns]: [usize; 2] = serde_json::from_value(entries[name]["shape"].clone()).unwrap();
    assert_eq!(entries[name]["dtype"], "BF16");

    // The pair turns the matrix's first row into zeros.
    let first_row = &mut bytes[start + entries[name]["data_offsets"][0].as_u64().unwrap() as usize..][..2 * columns];
    let a = Vec::from_iter(first_row.chunks(2).flat_map(|half| [0, 0, half[0], half[1]]));
    let b = Vec::from_iter((0..rows).flat_map(|row| if row == 0 { -1f32 } else { 0.0 }.to_le_bytes()));
    first_row.fill(0);
    merged.write("model.safetensors", bytes);
    let module = format!("base_model.model.{}", name.trim_end_matches(".weight"));
    let pair = json!({
        format!("{module}.lora_A.weight"): {"dtype": "F32", "shape": [1, columns], "data_offsets": [0, a.len()]},
        format!("{module}.lora_B.weight"): {"dtype": "F32", "shape": [rows, 1], "data_offsets": [a.len(), a.len() + b.len()]},
    });
    let adapter = Scratch::with(&[]);
    adapter.write("adapter_model.safetensors", tensor_file(&pair, &[a, b].concat()));
    adapter.write("adapter_config.json", r#"{"peft_type": "LORA", "r": 1, "lora_alpha": 1}"#);

    let plain = TowerCase::named("gemma3");
    let first_logprobs = |case: &TowerCase, flags: &[&str]| {
        let reply = &case.replies(&[&["--device", "reference"], flags].concat())[0];
        vec![logprobs(&reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"])]
    };
    let expected = first_logprobs(&TowerCase { weights: merged.root().into(), golden: plain.golden.clone() }, &[]);
    let found = first_logprobs(&plain, &["--lora", adapter.root()]);
    assert_close(&found, &expected, 1e-5, "with the adapter");
    let unchanged = first_logprobs(&plain, &[]);
    assert!(unchanged[0].iter().zip(&expected[0]).any(|(a, b)| (a - b).abs() > 1e-3));
}
