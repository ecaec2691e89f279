//! Writing a program: the manual's examples, the generated reference, `hipc new` and `--programs`.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use crate::golden::{Case, assert_close};
use crate::seeded::Seeded;
use crate::support::{Scratch, fixture, header, hipc, program_files, workspace};

/// The files directly in these folders of the workspace that have this extension.
fn files(folders: &[&str], extension: &str) -> Vec<PathBuf> {
    let entries = folders.iter().flat_map(|folder| fs::read_dir(workspace().join(folder)).unwrap());
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

/// Every line trimmed and between newlines, so that an excerpt matches only as whole lines.
fn unindented(text: &str) -> String {
    format!("\n{}\n", text.lines().map(str::trim).collect::<Vec<_>>().join("\n"))
}

/// The Llama fixture under a model type that no built-in program lists.
fn novel() -> Scratch {
    let scratch = Scratch::with(&["llama"]);
    scratch.set_config("model_type", json!("novel"));
    scratch
}

/// Gives the name to one more tensor, in the last shard of the Llama fixture and in its index.
fn add_tensor(scratch: &Scratch, name: &str) {
    let shard = "model-00003-of-00003.safetensors";
    let bytes = fs::read(scratch.path(shard)).unwrap();
    let (mut entries, start) = header(&bytes);
    let end = bytes.len() - start;
    entries[name] = json!({"dtype": "F32", "shape": [3], "data_offsets": [end, end + 12]});
    let text = entries.to_string();
    let length = (text.len() as u64).to_le_bytes();
    scratch.write(shard, [length.as_slice(), text.as_bytes(), &bytes[start..], [0_u8; 12].as_slice()].concat());
    let listed = format!("\"weight_map\": {{{}: \"{shard}\",", json!(name));
    scratch.replace("model.safetensors.index.json", "\"weight_map\": {", &listed);
}

#[test]
fn every_example_in_the_docs_compiles_or_is_an_excerpt() {
    let programs = [program_files(), files(&["programs/steps"], "ron")].concat();
    let programs: Vec<String> = programs.iter().map(|path| unindented(&fs::read_to_string(path).unwrap())).collect();
    let scratch = Scratch::with(&[]);
    let user = scratch.write(
        "user.ron",
        r#"Program(version: 1, use: ["example.ron"], safetensors: (model_types: []), steps: [
            Lookup(in: "token", out: "x", weight: "table", shape: "[8, 8]"),
            Logits(),
        ])"#,
    );
    let mut libraries = 0;
    let mut excerpts = 0;
    for page in files(&["docs"], "md").into_iter().chain([workspace().join("README.md")]) {
        let text = fs::read_to_string(&page).unwrap();
        let blocks = text.split("```ron").skip(1).map(|rest| rest.split_once("```").unwrap().0.trim());
        // `project.rs` compiles the whole programs.
        for block in blocks.filter(|block| !block.starts_with("Program(")) {
            if block.starts_with("Library(") {
                scratch.write("example.ron", block);
                hipc(&["check", &user]).prints(&["ok"]);
                libraries += 1;
            } else {
                let excerpt = unindented(block);
                let found = programs.iter().any(|program| program.contains(&excerpt));
                assert!(found, "{} shows what no file under programs/ has:\n{block}", page.display());
                excerpts += 1;
            }
        }
    }
    assert!(libraries > 0 && excerpts > 0, "the docs show {libraries} libraries and {excerpts} excerpts");
}

#[test]
fn the_reference_page_is_current() {
    let printed = hipc(&["programs", "--reference"]);
    let page = workspace().join("docs/reference.md");
    printed.prints(&["`DeltaRule`", "`Attention`", "`frequencies()`"]);
    assert_eq!(fs::read_to_string(page).unwrap(), printed.text(), "write it again with `hipc programs --reference`");
}

#[test]
fn new_lists_the_tensors_and_keys_that_it_cannot_explain() {
    let weights = novel();
    weights.set_config("odd_gain", json!(3));
    weights.set_config("num_hidden_layers", json!(4));
    for layer in 0..2 {
        add_tensor(&weights, &format!("model.layers.{layer}.odd.weight"));
    }
    let out = weights.path("novel.ron");
    let report = hipc(&["new", weights.root(), "--out", &out]).text();
    let written = fs::read_to_string(&out).unwrap();
    let missing = "`model.layers.*.mlp.up_proj.weight` is missing";
    for part in ["model.layers.*.odd.weight [3] (x2)", missing, "odd_gain = 3"] {
        assert!(report.contains(part) && written.contains(part), "{part:?} is not listed:\n{report}");
    }
    for explained in ["embed_tokens", "hidden_size", "eos_token_id"] {
        assert!(!report.contains(explained), "{explained} is listed:\n{report}");
    }
    hipc(&["check", &out]).prints(&["ok"]);
}

/// A seeded case, under a model type and a class that no built-in program lists.
fn disguised(name: &str) -> Seeded {
    let case = Seeded::build(name);
    case.weights.set_config("model_type", json!("novel"));
    case.weights.set_config("architectures", json!(["Novel"]));
    case
}

#[test]
fn new_extends_a_program_that_runs_a_disguised_checkpoint() {
    for name in ["gemma2", "deepseek_v3", "nemotron_h"] {
        let case = disguised(name);
        let folder = Scratch::with(&[]);
        folder.write("novel.ron", hipc(&["new", case.weights.root()]).text());
        let logits = case.logits(&["--programs", folder.root(), "--device", "reference"]).unwrap();
        assert_eq!(case.compare(&logits, "reference"), Ok(()), "{name}");
    }
}

#[test]
fn new_names_the_requirement_that_its_parent_fails() {
    let case = disguised("gemma2");
    case.weights.set_config("is_causal", json!(false));
    hipc(&["new", case.weights.root()]).prints(&["extends: \"gemma2\"", "does not meet", "is_causal"]);
}

#[test]
fn a_variants_entry_that_nothing_uses_gets_a_warning() {
    let text = r#"Program(version: 1, extends: "llama", safetensors: (model_types: [], config: {"epss": 1e-3}))"#;
    let folder = Scratch::with(&[]);
    hipc(&["check", &folder.write("mine.ron", text), &fixture("llama")]).warns(&["mine.ron:1", "`epss`", "`eps`"]);
}

#[test]
fn auto_finds_a_new_program_in_a_named_folder() {
    let weights = novel();
    let folder = Scratch::with(&[]);
    hipc(&["check", "auto", weights.root()]).refuses(&["`novel`", "hipc new"]);
    let out = folder.path("novel.ron");
    hipc(&["new", weights.root(), "--out", &out]).prints(&["wrote"]);
    folder.write("library.ron", "Library(version: 1, doc: \"For novel\", define: [])");
    let chosen = hipc(&["check", "auto", weights.root(), "--programs", folder.root(), "--json"]).json();
    assert_eq!(chosen["program"], json!(out));
    hipc(&["check", "auto", weights.root(), "--programs", &folder.path("absent")]).refuses(&["absent"]);
}

#[test]
fn a_new_program_of_a_known_type_comes_before_the_built_in_one_and_runs() {
    let case = Case::open("llama");
    let folder = Scratch::with(&[]);
    let out = folder.write("mine.ron", hipc(&["new", &case.weights]).text());
    let chosen = hipc(&["check", "auto", &case.weights, "--programs", folder.root(), "--json"]).json();
    assert_eq!(chosen["program"], json!(out));
    let found = case.logits("auto", &["--programs", folder.root(), "--device", "reference"]);
    assert_close(&found.rows("logits"), &case.golden.rows("logits"), case.limits("reference"), "the new program");
}

#[test]
fn new_leaves_an_existing_file_alone() {
    let folder = Scratch::with(&[]);
    let out = folder.write("mine.ron", "a day's work");
    hipc(&["new", &fixture("llama"), "--out", &out]).refuses(&["mine.ron", "exists"]);
    assert_eq!(fs::read_to_string(out).unwrap(), "a day's work");
}

#[test]
fn a_newline_in_a_tensor_name_stays_inside_its_comment() {
    let weights = novel();
    add_tensor(&weights, "odd\nLogits(),");
    let text = hipc(&["new", weights.root()]).text();
    let line = text.lines().find(|line| line.contains("Logits(),")).unwrap();
    assert!(line.starts_with("//") && line.contains("odd"), "{text}");
    hipc(&["check", &weights.write("novel.ron", &text)]).prints(&["ok"]);
}
