//! `hipc embed` and the library's encoder, against sentence-transformers.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Scratch, fixture, gpu, hipc, hipc_reading};

/// Of a vector's relative distance, or a score's distance. The reference computes in f32, as the goldens were made.
const REFERENCE_LIMIT: f64 = 2e-5;
/// The other devices round activations to bf16 for such weights.
const TAPE_LIMIT: f64 = 0.03;

/// A tiny encoder in one container.
pub struct EncoderCase {
    pub weights: String,
    golden: Value,
}

impl EncoderCase {
    pub fn all() -> Vec<Self> {
        let paths = fs::read_dir(fixture("encoders")).unwrap().map(|entry| entry.unwrap().path());
        let mut names = Vec::from_iter(paths.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()));
        names.sort();
        assert!(!names.is_empty());
        names.iter().map(|name| Self::named(name)).collect()
    }

    fn named(name: &str) -> Self {
        let weights = fixture(&format!("encoders/{name}"));
        let golden = fs::read(Path::new(&weights).with_extension("").join("golden.json")).unwrap();
        Self { weights, golden: serde_json::from_slice(&golden).unwrap() }
    }

    fn query(&self) -> Option<&str> {
        self.golden["query"].as_str()
    }

    /// A GGUF file lacks its checkpoint's default prompt, so there each text starts with that.
    fn texts(&self) -> Vec<String> {
        let field = if self.query().is_some() { "documents" } else { "texts" };
        let prompt = if self.weights.ends_with(".gguf") { self.golden["prompt"].as_str() } else { None };
        let texts = self.golden[field].as_array().unwrap().iter();
        texts.map(|text| [prompt.unwrap_or(""), text.as_str().unwrap()].concat()).collect()
    }

    /// A vector for each text. A score is a vector of one.
    fn results(&self, printed: &Value) -> Vec<Vec<f64>> {
        match self.query() {
            Some(_) => {
                printed["scores"].as_array().unwrap().iter().map(|score| vec![score.as_f64().unwrap()]).collect()
            }
            None => vectors(&printed["embeddings"]),
        }
    }

    fn embed(&self, texts: &[String], flags: &[&str]) -> Vec<Vec<f64>> {
        let mut words = [&["embed", &self.weights, "--json"], flags].concat();
        words.extend(self.query().iter().flat_map(|&query| ["--query", query]));
        words.extend(texts.iter().flat_map(|text| ["-p", text.as_str()]));
        let outcome = hipc(&words);
        assert!(!outcome.stderr.contains("warning"), "{}: {}", self.weights, outcome.stderr);
        self.results(&outcome.json())
    }
}

pub fn vectors(value: &Value) -> Vec<Vec<f64>> {
    serde_json::from_value(value.clone()).unwrap()
}

/// Each vector is within `limit` of the expected one, relative to that one's length unless it is a score.
#[track_caller]
pub fn assert_close(found: &[Vec<f64>], expected: &[Vec<f64>], limit: f64, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (nth, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_eq!(found.len(), expected.len(), "{what}");
        let distance = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
        let length = if expected.len() == 1 { 1.0 } else { expected.iter().map(|b| b * b).sum::<f64>().sqrt() };
        assert!(distance <= limit * length, "{what}: vector {nth} is off by {}", distance / length);
    }
}

fn assert_goldens(device: &str, limit: f64) {
    for case in EncoderCase::all() {
        let found = case.embed(&case.texts(), &["--device", device]);
        assert_close(&found, &case.results(&case.golden), limit, &case.weights);
    }
}

#[test]
fn the_reference_matches_every_encoders_golden() {
    assert_goldens("reference", REFERENCE_LIMIT);
}

#[test]
fn the_cpu_matches_every_encoders_golden() {
    assert_goldens("cpu", TAPE_LIMIT);
}

#[test]
fn the_gpu_matches_every_encoders_golden() {
    assert_goldens(gpu(), TAPE_LIMIT);
}

#[test]
fn on_the_cpu_a_text_has_the_same_bits_alone_and_in_any_batch() {
    for case in EncoderCase::all() {
        let texts = case.texts();
        let alone =
            Vec::from_iter(texts.chunks(1).flat_map(|text| case.embed(text, &["--device", "cpu", "--threads", "1"])));
        // More than one forward takes, in an order that gives each text other neighbours.
        let order = Vec::from_iter((0..150).map(|at| (at * at + at / 7) % texts.len()));
        let many = Vec::from_iter(order.iter().map(|&nth| texts[nth].clone()));
        let expected = Vec::from_iter(order.iter().map(|&nth| alone[nth].clone()));
        assert!(case.embed(&many, &["--device", "cpu", "--threads", "2"]) == expected, "{}", case.weights);
    }
}

#[test]
fn a_named_prompt_goes_before_each_text() {
    let case = EncoderCase::named("embeddinggemma");
    for (name, expected) in case.golden["prompted"].as_object().unwrap() {
        let found = case.embed(&case.texts(), &["--device", "reference", "--prompt-name", name]);
        assert_close(&found, &vectors(expected), REFERENCE_LIMIT, name);
    }
    hipc(&["embed", &case.weights, "-p", "Tide", "--prompt-name", "qeury"]).refuses(&["qeury", "query"]);
}

#[test]
fn a_file_has_a_text_on_each_line_however_it_was_saved() {
    let weights = fixture("encoders/bert");
    let expected = hipc(&["embed", &weights, "-p", "Tide", "-p", "The ferry leaves"]).text();
    assert_eq!(expected.lines().count(), 2);
    let scratch = Scratch::with(&[]);
    for saved in [
        "Tide\nThe ferry leaves",
        "Tide\nThe ferry leaves\n\n  \n",
        "\u{feff}Tide\r\nThe ferry leaves\r\n",
        "Tide\rThe ferry leaves\r",
    ] {
        assert_eq!(hipc(&["embed", &weights, "-f", &scratch.write("texts.txt", saved)]).text(), expected, "{saved:?}");
        assert_eq!(hipc_reading(&["embed", &weights, "-f", "-"], saved.as_bytes()).text(), expected, "{saved:?}");
    }
}

#[test]
fn a_file_that_is_not_text_is_refused_with_its_line() {
    let scratch = Scratch::with(&[]);
    let embed = |file: &str| hipc(&["embed", &fixture("encoders/bert"), "-f", file]);
    embed(&scratch.write("latin.txt", b"Tide\nMar\xe9e")).refuses(&["latin.txt", "line 2 is not UTF-8"]);
    embed(&scratch.write("empty.txt", "")).refuses(&["empty.txt", "no text"]);
}

#[test]
fn a_list_of_modules_that_is_absent_or_damaged_is_named() {
    let scratch = Scratch::with(&[]);
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        scratch.write(file, fs::read(fixture(&format!("encoders/qwen3-embedding/{file}"))).unwrap());
    }
    hipc(&["embed", scratch.root(), "-p", "Tide"]).warns(&["no modules.json", "not normalized"]);
    scratch.write("modules.json", "[{");
    hipc(&["check", scratch.root()]).refuses(&["modules.json"]);
}

#[test]
fn a_query_that_is_too_long_takes_the_blame() {
    let query = "a ".repeat(40);
    let weights = fixture("encoders/bert-reranker");
    hipc(&["embed", &weights, "--query", &query, "-p", "Tide", "--context", "12"]).refuses(&["the query"]);
}

#[test]
fn a_text_that_is_too_long_is_refused_unless_it_may_be_cut() {
    let weights = fixture("encoders/bert");
    let scratch = Scratch::with(&[]);
    let file = scratch.write("texts.txt", format!("a\n{}", "a ".repeat(40)));
    let words = ["embed", &weights, "-f", &file, "--context", "12", "--json"];
    hipc(&words).refuses(&["texts.txt", "line 2", "42 tokens", "12", "--truncate"]);

    // Ten words fill the room between the two special tokens.
    let cut = hipc(&[&words[..], &["--truncate"]].concat()).json();
    let short = hipc(&["embed", &weights, "-p", &"a ".repeat(10), "--json"]).json();
    assert_eq!(cut["embeddings"][1], short["embeddings"][0]);
}

#[test]
fn a_command_names_the_one_that_suits_the_model() {
    hipc(&["run", &fixture("encoders/bert"), "-p", "Tide"]).refuses(&["generates no text", "hipc embed"]);
    hipc(&["embed", "llama", &fixture("llama"), "-p", "Tide"]).refuses(&["is no encoder", "hipc run"]);
    hipc(&["embed", &fixture("encoders/bert-reranker"), "-p", "Tide"]).refuses(&["--query"]);
}

#[test]
fn diff_holds_an_encoder_and_a_tower_to_the_reference() {
    for model in [["auto", "encoders/modernbert"], ["qwen35-vision", "towers/qwen35"]] {
        for device in ["cpu", gpu()] {
            let report = hipc(&["diff", model[0], &fixture(model[1]), "--device", device, "--json"]).json();
            assert_eq!(report["agree"], json!(true), "{model:?} on {device}: {report}");
        }
    }
}

#[test]
fn the_library_gives_what_sentence_transformers_does() {
    let widened = |vector: Vec<f32>| Vec::from_iter(vector.into_iter().map(f64::from));
    for case in ["bert", "bert-reranker"].map(EncoderCase::named) {
        let options = hipc::Options::default().device(hipc::Device::Reference);
        let mut encoder = hipc::Encoder::load("auto", &case.weights, &options).unwrap();
        let encoding = hipc::Encoding::default();
        let found: Vec<Vec<f32>> = match case.query() {
            Some(query) => encoder.rerank(query, &case.texts(), &encoding).unwrap().chunks(1).map(Vec::from).collect(),
            None => encoder.embed(&case.texts(), &encoding).unwrap(),
        };
        let found = Vec::from_iter(found.into_iter().map(widened));
        assert_close(&found, &case.results(&case.golden), REFERENCE_LIMIT, &case.weights);
    }
}
