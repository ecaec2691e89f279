//! `--lora` against PEFT's own logits, and `--extra-weights`.

use std::fs;

use serde_json::{Value, json};

use crate::golden::{Case, F32_LIMITS, Tensors, assert_close, errors};
use crate::support::{Outcome, Scratch, fixture, gpu, header, hipc, tensor_file, workspace};
use crate::write::{Tensor, safetensors};

/// A model, the flags that adapt it, and what PEFT then computes.
struct Adapted {
    case: Case,
    flags: Vec<String>,
}

impl Adapted {
    fn open(name: &str) -> Self {
        let folder = fixture(&format!("adapters/{name}"));
        let golden = Tensors::read(&format!("{folder}/expected.safetensors"));
        let adapters: Vec<String> = serde_json::from_str(&golden.note("lora").unwrap()).unwrap();
        let flags = adapters.iter().map(|adapter| format!("--lora={folder}/{adapter}")).collect();
        let weights = workspace().join(golden.note("base").unwrap()).display().to_string();
        Self { case: Case { weights, drafter: None, golden }, flags }
    }

    fn names() -> Vec<String> {
        let entries = fs::read_dir(fixture("adapters")).unwrap();
        let names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        assert!(names.len() >= 10);
        names
    }

    fn logits(&self, options: &[&str]) -> Vec<Vec<f64>> {
        let flags = Vec::from_iter(self.flags.iter().map(String::as_str));
        self.case.logits("auto", &[&flags, options].concat()).rows("logits")
    }

    fn assert_matches(&self, device: &str) {
        let what = format!("{:?} on {device}", self.flags);
        assert_close(
            &self.logits(&["--device", device]),
            &self.case.golden.rows("logits"),
            self.case.limits(device),
            &what,
        );
    }
}

#[test]
fn every_adapter_gives_the_logits_of_peft() {
    for name in Adapted::names() {
        let adapted = Adapted::open(&name);
        adapted.assert_matches("reference");
        adapted.assert_matches("cpu");
        let plain = adapted.case.logits("auto", &["--device", "reference"]).rows("logits");
        assert!(errors(&plain, &adapted.case.golden.rows("logits")).0 > 0.02, "{name} changes too little to tell");
    }
}

#[test]
fn adapters_and_sorted_columns_run_on_a_gpu() {
    for name in ["llama-embed-head", "qwen3-moe-stacked"] {
        Adapted::open(name).assert_matches(gpu());
    }
    let case = Case::open("gptq-moe-act-order");
    let found = case.logits("auto", &["--device", gpu()]).rows("logits");
    assert_close(&found, &case.golden.rows("logits"), case.limits(gpu()), "act-order");
}

#[test]
fn an_adapted_row_has_the_same_bits_in_any_batch() {
    let adapted = Adapted::open("llama-all-linear");
    assert_eq!(
        adapted.logits(&["--device", "cpu", "--rows", "1"]),
        adapted.logits(&["--device", "cpu", "--rows", "7"])
    );
}

#[test]
fn a_scale_of_zero_leaves_the_model_as_it_is() {
    let case = Case::open("llama");
    let flag = format!("--lora={}:0", fixture("adapters/llama-all-linear"));
    let found = case.logits("auto", &["--device", "reference", &flag]).rows("logits");
    assert_close(&found, &case.golden.rows("logits"), F32_LIMITS, &flag);
}

fn check_with(adapter: &str) -> Outcome {
    hipc(&["check", "auto", &fixture("llama"), "--lora", adapter])
}

#[test]
fn what_is_not_plain_lora_is_refused_by_name() {
    let changes = [
        ("peft_type", json!("IA3"), "IA3"),
        ("init_lora_weights", json!("pissa_niter_4"), "changes the model's own weights"),
        ("init_lora_weights", json!("one_of_next_year"), "save it as plain LoRA"),
        ("alora_invocation_tokens", json!([3]), "only after certain tokens"),
        ("alpha_pattern", json!({"(": 2}), "`alpha_pattern` has `(`"),
    ];
    for (key, value, cause) in changes {
        let scratch = Scratch::with(&["adapters/llama-all-linear"]);
        let mut config: Value =
            serde_json::from_slice(&fs::read(scratch.path("adapter_config.json")).unwrap()).unwrap();
        config[key] = value;
        scratch.write("adapter_config.json", config.to_string());
        check_with(scratch.root()).refuses(&["adapter_config.json", cause]);
    }
}

#[test]
fn a_tensor_that_would_be_left_out_is_refused() {
    const MODULE: &str = "base_model.model.model.layers.0.mlp.up_proj";
    let renamed = |names: &[(&str, &str)]| {
        let scratch = Scratch::with(&["adapters/llama-all-linear"]);
        let bytes = fs::read(scratch.path("adapter_model.safetensors")).unwrap();
        let (mut header, start) = header(&bytes);
        for (old, new) in names {
            header[format!("{MODULE}{new}")] =
                header.as_object_mut().unwrap().remove(&format!("{MODULE}{old}")).unwrap();
        }
        scratch.write("adapter_model.safetensors", tensor_file(&header, &bytes[start..]));
        check_with(scratch.root())
    };
    renamed(&[(".lora_B.weight", ".lora_C.weight")]).refuses(&["up_proj.lora_A.weight` lacks the other matrix"]);
    renamed(&[(".lora_A.weight", "x.lora_A.weight"), (".lora_B.weight", "x.lora_B.weight")])
        .refuses(&["up_projx.lora_A.weight` fits none"]);
}

#[test]
fn a_model_and_an_adapter_are_told_apart() {
    let adapter = fixture("adapters/llama-all-linear");
    for file in ["", "adapter_config.json", "adapter_model.safetensors"] {
        hipc(&["check", "auto", &format!("{adapter}/{file}")]).refuses(&["this is an adapter", "--lora"]);
    }
    check_with(&fixture("gguf-llama-q8_0/model.gguf")).refuses(&["not a LoRA adapter"]);
    hipc(&["check", "auto", &fixture("qwen3-moe"), "--lora", &adapter]).refuses(&["adapter_model.safetensors"]);
    assert_eq!(check_with(&format!("{adapter}:strong")).code, Some(2));
    let scratch = Scratch::with(&[]);
    hipc(&[
        "calibrate",
        "auto",
        &fixture("llama"),
        "--lora",
        &adapter,
        "--tokens",
        "1,2,3",
        "--out",
        &scratch.path("h"),
    ])
    .refuses(&["--lora"]);
}

#[test]
fn a_program_reads_extra_weights_beside_any_model() {
    let scratch = Scratch::with(&[]);
    let program = r#"Program(version: 1, extends: "llama",
        replace: {"Logits": [Map(is: "x * weight('output.gain', [1])"), Inherited()]},
        safetensors: (model_types: []), gguf: (model_types: []))"#;
    let program = scratch.write("steered.ron", program);
    let extra = scratch.write("extra", safetensors(&[Tensor::floats("output.gain", &[1], &[3.0])]));
    for name in ["llama", "gguf-llama-q8_0"] {
        let case = Case::open(name);
        let mut tripled = case.golden.rows("logits");
        tripled.iter_mut().flatten().for_each(|logit| *logit *= 3.0);
        let found = case.logits(&program, &["--device", "reference", "--extra-weights", &extra]);
        assert_close(&found.rows("logits"), &tripled, F32_LIMITS, name);
        hipc(&["check", &program, &case.weights]).refuses(&["is missing"]);
        hipc(&["check", "auto", &case.weights, "--extra-weights", &extra]).refuses(&["`output.gain` is unexpected"]);
    }
}

#[test]
fn an_adapter_crosses_to_gguf_only_as_the_program_says() {
    let scratch = Scratch::with(&[]);
    let check = |program: &str, weights: &str| {
        hipc(&[
            "check",
            &scratch.write("own.ron", program),
            &fixture(weights),
            "--lora",
            &fixture("adapters/llama-all-linear"),
        ])
    };
    for (order, cause) in [("'its rows are scaled'", "its rows are scaled"), ("[0, 7, 11, 1]", "does not divide")] {
        let gguf = format!(r#"gguf: (model_types: [], reordered_rows: {{"v_proj": "{order}"}})"#);
        let program = format!(r#"Program(version: 1, extends: "llama", safetensors: (model_types: []), {gguf})"#);
        check(&program, "gguf-llama-q8_0").refuses(&["v_proj", "its own kind of file", cause]);
        check(&program, "llama").prints(&["ok"]);
    }
    let released = fs::read_to_string(fixture("released/58b65bc/programs/llama.ron")).unwrap();
    check(&released, "gguf-llama-q8_0").warns(&["no `reordered_rows`"]);
}

#[test]
fn a_drafter_takes_a_target_whose_head_is_adapted() {
    let weights = fixture("draft-mtp-moe");
    let config: Value = serde_json::from_slice(&fs::read(format!("{weights}/config.json")).unwrap()).unwrap();
    let size = |key: &str| config[key].as_u64().or(config["text_config"][key].as_u64()).unwrap() as usize;
    let matrix = |half: &str, shape: [usize; 2]| {
        let values = Vec::from_iter((0..shape[0] * shape[1]).map(|at| (at as f32).sin() / 4.0));
        Tensor::floats(&format!("base_model.model.lm_head.lora_{half}.weight"), &shape, &values)
    };
    let adapter = Scratch::with(&[]);
    adapter.write("adapter_config.json", r#"{"peft_type": "LORA"}"#);
    adapter.write(
        "adapter_model.safetensors",
        safetensors(&[matrix("A", [4, size("hidden_size")]), matrix("B", [size("vocab_size"), 4])]),
    );
    let reply = |flags: &[&str]| {
        let run =
            ["run", "auto", &weights, "--tokens", "5,6,7", "-n", "12", "--temp", "0", "--device", "cpu", "--json"];
        hipc(&[&run, flags].concat()).json()["tokens"].take()
    };
    let adapted = reply(&["--lora", adapter.root()]);
    assert_eq!(reply(&["--lora", adapter.root(), "--draft", "mtp"]), adapted);
    assert_ne!(reply(&[]), adapted);
}
