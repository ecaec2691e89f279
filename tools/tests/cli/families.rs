//! What is peculiar to some of the built-in families.

use std::fs;

use serde_json::{Value, json};

use crate::golden::Case;
use crate::support::{Scratch, header, hipc};

const HYBRIDS: [&str; 2] = ["qwen35", "qwen4"];
const NGRAM_SIZES: &str = "model.language_model.layers.1.ple.ple_embedding.ngram_heads_vocab_sizes";
const NGRAM_OFFSETS: &str = "model.language_model.layers.1.ple.ple_embedding.ngram_heads_offsets";

/// Rewrites the file that holds a tensor, after `change` has had the tensor's shape and bytes.
fn edit_tensor(scratch: &Scratch, tensor: &str, change: impl FnOnce(&mut Value, &mut Vec<u8>)) {
    let file = match fs::read(scratch.path("model.safetensors.index.json")) {
        Ok(index) => {
            serde_json::from_slice::<Value>(&index).unwrap()["weight_map"][tensor].as_str().unwrap().to_owned()
        }
        Err(_) => String::from("model.safetensors"),
    };
    let bytes = fs::read(scratch.path(&file)).unwrap();
    let (mut entries, start) = header(&bytes);
    let stored = |entry: &Value| {
        let [from, to] = [0_usize, 1].map(|end| start + entry["data_offsets"][end].as_u64().unwrap() as usize);
        bytes[from..to].to_vec()
    };
    let mut changed = stored(&entries[tensor]);
    change(&mut entries[tensor]["shape"], &mut changed);

    let mut data: Vec<u8> = Vec::new();
    for (name, entry) in entries.as_object_mut().unwrap().iter_mut().filter(|entry| entry.0 != "__metadata__") {
        let from = data.len();
        data.extend(if name == tensor { changed.clone() } else { stored(entry) });
        entry["data_offsets"] = json!([from, data.len()]);
    }
    let text = entries.to_string();
    scratch.write(&file, [(text.len() as u64).to_le_bytes().as_slice(), text.as_bytes(), data.as_slice()].concat());
}

/// The Qwen4 fixture with other values in one of its I64 vectors. As saved, its heads have 101, 103, 107 and 109 rows,
/// which fill a table of 420.
fn qwen4_with(tensor: &str, values: [i64; 4]) -> Scratch {
    let scratch = Scratch::with(&["qwen4"]);
    edit_tensor(&scratch, tensor, |_, bytes| *bytes = values.into_iter().flat_map(i64::to_le_bytes).collect());
    scratch
}

#[test]
fn gpt2_refuses_a_context_past_its_position_table() {
    let case = Case::open("gpt2");
    let run = |context: &str| {
        hipc(&["run", "auto", &case.weights, "--tokens", "4,5", "-n", "1", "--device", "cpu", "--context", context])
    };
    assert_ne!(run("64").text(), "");
    run("65").refuses(&["--context 65", "64 positions"]);
}

#[test]
fn a_dt_bias_one_element_short_is_named() {
    let tensor = "model.language_model.layers.0.linear_attn.dt_bias";
    for name in HYBRIDS {
        let scratch = Scratch::with(&[name]);
        edit_tensor(&scratch, tensor, |shape, bytes| {
            *shape = json!([5]);
            bytes.truncate(10);
        });
        hipc(&["check", "auto", scratch.root()]).refuses(&[tensor, "[5]", "[6]"]);
    }
}

#[test]
fn ngram_offsets_must_be_the_running_sums_of_the_sizes() {
    hipc(&["check", "auto", qwen4_with(NGRAM_OFFSETS, [0, 101, 204, 311]).root()]).prints(&["ok"]);
    let wrong = qwen4_with(NGRAM_OFFSETS, [0, 101, 205, 311]);
    hipc(&["check", "auto", wrong.root()]).refuses(&[NGRAM_OFFSETS, "head 2", "205", "204"]);
}

#[test]
fn ngram_sizes_must_fit_the_table() {
    let wrong = qwen4_with(NGRAM_SIZES, [101, 103, 107, 110]);
    hipc(&["check", "auto", wrong.root()]).refuses(&[NGRAM_SIZES, "421", "420"]);
}
