//! `hipc quantize`. `programs/cases/written.py` holds the same kind of file to transformers under llama.cpp.

use std::fs;

use serde_json::{Value, json};

use crate::golden::{Case, errors};
use crate::support::{Outcome, Scratch, fixture, hipc, list};

/// Writes `out.gguf` in the scratch folder.
fn quantize(weights: &str, scratch: &Scratch, options: &[&str]) -> Outcome {
    let out = scratch.path("out.gguf");
    hipc(&[&["quantize", "auto", weights, "--out", &out, "--json"], options].concat())
}

/// A case's files, and a tokenizer that GGUF has a name for: one token for each byte, spelt as GPT-2 spells them.
fn with_tokenizer(case: &str) -> Scratch {
    let is_printable = |byte: &u32| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let spelling = |byte: u32| {
        if is_printable(&byte) { byte } else { 256 + (0..byte).filter(|other| !is_printable(other)).count() as u32 }
    };
    let vocabulary = Value::from_iter((0..256).map(|byte| (char::from_u32(spelling(byte)).unwrap().to_string(), byte)));
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let tokenizer =
        json!({"pre_tokenizer": bytes, "decoder": bytes, "model": {"type": "BPE", "vocab": vocabulary, "merges": []}});
    let scratch = Scratch::with(&[case]);
    scratch.write("tokenizer.json", tokenizer.to_string());
    scratch.write("chat_template.jinja", "User: {{ messages[0].content }}\nModel:");
    scratch
}

fn written(case: &str, scratch: &Scratch) -> Case {
    Case { weights: scratch.path("out.gguf"), ..Case::open(case) }
}

/// The median relative error of the written file's logits, against those of transformers.
fn error_of(case: &str, scratch: &Scratch) -> f64 {
    let file = written(case, scratch);
    errors(&file.logits("auto", &["--device=reference"]).rows("logits"), &file.golden.rows("logits")).0
}

fn kl(report: &Value) -> f64 {
    report["held_out"]["kl_mean"]["value"].as_f64().unwrap()
}

/// Between them these have moved rows and columns, norms with an offset, frequencies as a tensor, shared caches, experts, latent
/// attention, and sources that are quantized, split or from MLX.
#[test]
fn a_file_of_floats_gives_the_logits_of_transformers() {
    let cases = [
        "llama",
        "gemma4-e",
        "gemma4-moe",
        "qwen35",
        "qwen3-moe",
        "mlx-qwen35-4bit",
        "gguf-llama-split-f16",
        "gguf-qwen35-moe-q8_0",
    ];
    for case in cases {
        let scratch = Scratch::with(&[]);
        assert!(quantize(&Case::open(case).weights, &scratch, &["--type=F32"]).json()["held_out"].is_null());
        written(case, &scratch).assert_matches("auto", "reference");
        assert_eq!(hipc(&["check", "auto", &scratch.path("out.gguf")]).stderr, "", "{case}");
        assert_eq!(scratch.names(), ["out.gguf"]);
    }
}

#[test]
fn calibration_brings_a_file_closer_than_plain_rounding_does() {
    for case in ["llama", "gemma4-e", "qwen35", "qwen3-moe"] {
        let error_with = |tokens: &str| {
            let scratch = Scratch::with(&[]);
            let options =
                ["--type=Q4_0", "--embedding-type=BF16", "--output-type=BF16", "--calibration-tokens", tokens];
            _ = quantize(&fixture(case), &scratch, &options).json();
            error_of(case, &scratch)
        };
        let [plain, calibrated] = ["0", "4096"].map(error_with);
        assert!(calibrated < 0.95 * plain && plain < 0.7, "{case}: {calibrated} against {plain}");
    }
}

#[test]
fn the_reported_distance_is_that_of_the_whole_models() {
    let scratch = with_tokenizer("gemma4-e");
    // One window, which is all held out.
    let text = scratch.write("text.txt", "Stages must add up to the model that they were cut from. ".repeat(7));
    let report = quantize(scratch.root(), &scratch, &["--type=Q5_0", "--calibration-tokens=0", "-f", &text]).json();
    let whole = hipc(&[
        "eval",
        "auto",
        &scratch.path("out.gguf"),
        "-f",
        &text,
        "--against",
        scratch.root(),
        "--device=cpu",
        "--json",
    ])
    .json();
    let expected = whole["kl_mean"]["value"].as_f64().unwrap();
    assert!((kl(&report) / expected - 1.0).abs() < 0.03, "{report} against {expected}");
}

#[test]
fn the_seed_alone_decides_the_file() {
    let file_with = |options: &[&str]| {
        let scratch = Scratch::with(&[]);
        _ = quantize(
            &fixture("qwen3-moe"),
            &scratch,
            &[&["--type=iq4_nl", "--calibration-tokens=512"], options].concat(),
        )
        .json();
        fs::read(scratch.path("out.gguf")).unwrap()
    };
    let first = file_with(&["--threads=1"]);
    assert!(first == file_with(&["--threads=3"]));
    assert!(first != file_with(&["--seed=1"]));
}

#[test]
fn a_size_is_kept_and_spent() {
    let scratch = Scratch::with(&[]);
    let with = |target: &str| quantize(&fixture("llama"), &scratch, &[target, "--calibration-tokens=1024"]).json();
    let even = with("--type=Q5_0");
    let limit = even["bytes"].as_u64().unwrap();
    let chosen = with(&format!("--size={limit}B"));
    let bytes = fs::metadata(scratch.path("out.gguf")).unwrap().len();
    assert!(bytes <= limit && bytes > limit - limit / 100 && chosen["bytes"] == bytes, "{chosen}");
    assert!(chosen["types"].as_object().unwrap().len() > 1 && kl(&chosen) < kl(&even), "{chosen} against {even}");
    let bits = with("--bits=6.25")["bits_per_weight"].as_f64().unwrap();
    assert!((6.2..=6.25).contains(&bits), "{bits}");
    quantize(&fixture("llama"), &scratch, &["--bits=2"]).refuses(&["its smallest file has", "bits for a weight"]);
}

#[test]
fn presets_and_flags_set_the_types() {
    let scratch = Scratch::with(&[]);
    let types_of = |case: &str, options: &[&str]| {
        let report =
            quantize(&Case::open(case).weights, &scratch, &[options, &["--calibration-tokens=0"]].concat()).json();
        Value::from_iter(
            report["types"].as_object().unwrap().iter().map(|(name, share)| (name.clone(), share["tensors"].clone())),
        )
    };
    // Rows of 64 take Q5_0 for Q4_K, and Q8_0 for Q6_K. That is the head, and the last layer's values and `ffn_down`.
    assert_eq!(types_of("llama", &["--type=Q4_K_M"]), json!({"Q5_0": 20, "Q8_0": 3}));
    assert_eq!(
        types_of("llama", &["--type=Q4_0", "--embedding-type=Q4_1", "--output-type=F16"]),
        json!({"F16": 1, "Q4_0": 21, "Q4_1": 1})
    );
    quantize(&fixture("llama"), &scratch, &["--type=Q3_K", "--calibration-tokens=0"])
        .warns(&["rows of 64 are not whole blocks of Q3_K", "are Q4_0"]);
    quantize(&fixture("gemma4-e"), &scratch, &["--type=BF16", "--output-type=F16"])
        .warns(&["--output-type has no effect"]);
}

#[test]
fn stored_hessians_serve_whole_or_as_diagonals() {
    for case in ["qwen35", "qwen3-moe"] {
        let scratch = Scratch::with(&[]);
        let hessians = scratch.path("hessians");
        // Random weights give the inputs little structure, so the Hessians are of the very tokens that are then compared.
        let compared = Case::open(case).golden.ids("tokens");
        let tokens = list(&compared.repeat(20));
        let window = format!("--window={}", compared.len());
        let error_with = |options: &[&str]| {
            _ = quantize(&fixture(case), &scratch, &[&["--type=Q4_0", "--embedding-type=BF16"], options].concat())
                .json();
            error_of(case, &scratch)
        };
        let plain = error_with(&["--calibration-tokens=0"]);
        for (form, most) in [(&[][..], 0.85), (&["--diagonal"][..], 1.15)] {
            _ = hipc(
                &[
                    &[
                        "calibrate",
                        "auto",
                        &fixture(case),
                        "--tokens",
                        &tokens,
                        &window,
                        "--device=cpu",
                        "--out",
                        &hessians,
                    ],
                    form,
                ]
                .concat(),
            )
            .text();
            let error = error_with(&["--hessians", &hessians]);
            assert!(error != plain && error < most * plain, "{case} {form:?}: {error} against {plain}");
        }
    }
}

#[test]
fn hessians_of_the_first_release_serve_and_other_files_are_refused() {
    let scratch = Scratch::with(&[]);
    let with =
        |case: &str, file: &str| quantize(&fixture(case), &scratch, &["--type=Q8_0", "--hessians", &fixture(file)]);
    assert!(kl(&with("llama", "released/58b65bc/hessians.safetensors").json()) < 0.01);
    with("gemma4-e", "released/58b65bc/hessians.safetensors").refuses(&["hessians.safetensors"]);
    with("llama", "released/58b65bc/logits.safetensors").refuses(&["logits.safetensors", "hipc calibrate --out"]);
}

#[test]
fn experts_that_few_tokens_reach_are_reported() {
    let scratch = with_tokenizer("qwen3-moe");
    let text = scratch.write("text.txt", "a".repeat(1100));
    let report = quantize(scratch.root(), &scratch, &["--type=Q8_0", "-f", &text]).json();
    let scarce = report["scarce_experts"]["blk.0.ffn_down_exps.weight"].as_object().unwrap();
    assert!(scarce.values().any(|tokens| tokens == 0), "{report}");
    assert!(error_of("qwen3-moe", &scratch) < 0.05);
}

#[test]
fn the_file_has_the_tokenizer_the_template_and_the_sampling_settings() {
    let source = with_tokenizer("llama");
    source.write(
        "generation_config.json",
        json!({"temperature": 0.5, "top_k": 3, "top_p": 0.75, "eos_token_id": [1, 9]}).to_string(),
    );
    let scratch = Scratch::with(&[]);
    _ = quantize(source.root(), &scratch, &["--type=BF16"]).json();
    let reply = |weights: &str| {
        hipc(&["run", "auto", weights, "-p", "Hello", "-n=30", "--seed=4", "--device=reference", "--json"]).json()
    };
    let [expected, found] = [source.root(), &scratch.path("out.gguf")].map(reply);
    for field in ["prompt_tokens", "tokens", "text"] {
        assert!(!expected[field].is_null() && found[field] == expected[field], "{field}: {found} against {expected}");
    }
}

#[test]
fn what_cannot_be_written_is_refused_by_name_and_leaves_no_file() {
    let scratch = Scratch::with(&[]);
    let refuses = |weights: &str, options: &[&str], parts: &[&str]| {
        quantize(weights, &scratch, &[&["--type=Q4_0", "--calibration-tokens=512"], options].concat()).refuses(parts);
        assert_eq!(scratch.names(), [""; 0]);
    };
    let source = Scratch::with(&["llama"]);
    source.set_config("hidden_act", json!("relu"));
    refuses(source.root(), &[], &["cannot be written as GGUF", "`Mlp` of layer 0", "`max`"]);
    refuses(&fixture("gptq-act-order"), &[], &["cannot be written as GGUF", "act-order"]);

    refuses(Scratch::with(&["llama", "text"]).root(), &[], &["tokenizer.json", "none of GGUF's named tokenizers"]);

    let source = with_tokenizer("llama");
    refuses(source.root(), &["-f", &source.write("short.txt", "too short")], &["short.txt", "needs more than 512"]);
    source.plant_nan("model.layers.1.mlp.up_proj.weight");
    refuses(
        source.root(),
        &["-f", &source.write("long.txt", "long enough ".repeat(100))],
        &["layers.1.mlp.up_proj", "not finite"],
    );
}

#[test]
fn each_type_with_blocks_of_256_is_further_from_the_source_than_a_wider_one() {
    let scratch = Scratch::with(&[]);
    let source = Case::open("gguf-qwen3-k-types").weights;
    let mut distances = Vec::new();
    for kind in ["Q6_K", "Q5_K", "IQ4_XS", "Q3_K", "Q2_K"] {
        let report = quantize(&source, &scratch, &["--type", kind, "--calibration-tokens=512"]).json();
        assert_eq!(Vec::from_iter(report["types"].as_object().unwrap().keys()), [kind]);
        distances.push(kl(&report));
    }
    assert!(distances.is_sorted() && distances[0] < 0.01, "{distances:?}");
}

#[test]
fn a_text_is_saved_and_read_again_but_never_replaced() {
    let source = with_tokenizer("llama");
    let scratch = Scratch::with(&[]);
    let text = scratch.path("text.txt");
    _ = quantize(source.root(), &scratch, &["--type=Q8_0", "--calibration-tokens=1024", "--save-text", &text]).json();
    let saved = fs::read_to_string(&text).unwrap();
    assert!(saved.len() >= 1024, "{saved}");
    // Even two windows leave one to calibrate on.
    let short = source.write("short.txt", "a".repeat(600));
    quantize(source.root(), &scratch, &["--type=Q8_0", "--calibration-tokens=1024", "-f", &short])
        .warns(&["leaves 512 tokens"]);

    hipc(&["quantize", "auto", source.root(), "--type=BF16", "-f", &text, "--out", &text]).refuses(&["it is an input"]);
    quantize(source.root(), &scratch, &["--type=BF16", "--save-text", &text]).refuses(&["nothing to save"]);
    quantize(&fixture("llama"), &scratch, &["--type=Q8_0", "--save-text", &text]).refuses(&["no tokenizer"]);
    assert_eq!(fs::read_to_string(&text).unwrap(), saved);
}

#[test]
fn a_weight_that_f16_cannot_hold_is_refused() {
    let source = Scratch::with(&["llama"]);
    source.plant("model.layers.1.mlp.up_proj.weight", 0x4800);
    quantize(source.root(), &source, &["--type=F16"]).refuses(&["layers.1.mlp.up_proj", "range of F16"]);
}

#[test]
fn a_variant_is_written_only_if_its_parents_architecture_computes_the_same() {
    let scratch = Scratch::with(&[]);
    let with = |changes: &str| {
        let program = format!(r#"Program(version: 1, extends: "llama", {changes} safetensors: (model_types: []))"#);
        let program = scratch.write("variant.ron", program);
        hipc(&["quantize", &program, &fixture("llama"), "--type=BF16", "--out", &scratch.path("out.gguf")])
    };
    with(r#"replace: {"Mlp": [Inherited(), Scale(by: 2)]},"#)
        .refuses(&["under the architecture `llama`", "`Scale` of layer 2"]);
    with("").prints(&["BF16"]);
    written("llama", &scratch).assert_matches("auto", "reference");
}

#[test]
fn an_order_that_the_container_gets_wrong_is_found_by_a_run() {
    let scratch = Scratch::with(&[]);
    let program = r#"Program(version: 1, extends: "llama", safetensors: (model_types: []),
        gguf: (model_types: ["llama"], reordered_rows: {"self_attn.k_proj": "none"}))"#;
    let program = scratch.write("wrong.ron", program);
    hipc(&["quantize", &program, &fixture("llama"), "--type=BF16", "--out", &scratch.path("out.gguf")])
        .refuses(&["reordered_rows", "logits change"]);
}
