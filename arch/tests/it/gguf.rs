//! Damaged and split GGUF files.

use std::fs;

use hipc_arch::{Checkpoint, Model, programs};
use serde_json::json;

use crate::common::{EXPERTS, MATRIX, bind, keys, refused, values};
use crate::write::{Tensor, folder, gguf};

/// The bytes of the sample's only tensor, which follow its header.
const DATA: usize = 2 * 34;

fn sample() -> Vec<u8> {
    let mut keys = keys(2, 32);
    keys["general.alignment"] = 32.into();
    keys["tiny.words"] = json!(["a", "bc"]);
    keys["tiny.nested.flags"] = json!([[true], [false, true]]);
    keys["tiny.eps"] = json!(0.5);
    gguf(&keys, &[Tensor::zeros("w.weight", "Q8_0", &[2, 32])])
}

#[test]
fn keys_keep_their_values() {
    let folder = folder(&[("model.gguf", sample())]);
    let keys = Checkpoint::open(folder.path()).unwrap().keys;
    assert_eq!(keys["tiny.words"], json!(["a", "bc"]));
    assert_eq!(keys["tiny.nested.flags"], json!([[true], [false, true]]));
    assert_eq!(keys["tiny.eps"], json!(0.5));
}

#[test]
fn a_rope_factor_is_linear_under_either_name_unless_a_type_is_given() {
    let cases = [
        (json!({"tiny.rope.scale_linear": 4.0}), "'linear'", 4),
        (json!({"tiny.rope.scaling.factor": 4.0}), "'linear'", 4),
        (json!({"tiny.rope.scaling.factor": 2.0, "tiny.rope.scale_linear": 4.0}), "'linear'", 2),
        (json!({"tiny.rope.scaling.factor": 4.0, "tiny.rope.scaling.type": "yarn"}), "'yarn'", 4),
        (json!({"tiny.rope.scale_linear": 0.0}), "'none'", 1),
    ];
    for (scaling, kind, factor) in cases {
        let mut keys = keys(2, 32);
        keys.as_object_mut().unwrap().extend(scaling.as_object().unwrap().clone());
        let folder = folder(&[("model.gguf", gguf(&keys, &[Tensor::zeros("w.weight", "Q8_0", &[2, 32])]))]);
        let required =
            format!(r#"gguf: (require: ["cfg.rope.scaling.type == {kind}", "cfg.rope.scaling.factor == {factor}"], "#);
        bind(&MATRIX.replace("gguf: (", &required), folder.path()).unwrap();
    }
}

#[test]
fn an_unknown_key_is_warned_of_and_one_that_changes_the_mathematics_is_refused() {
    let with = |key: &str| {
        let mut keys = keys(2, 32);
        keys[key] = 1.into();
        keys["general.name"] = "Tiny".into();
        folder(&[("model.gguf", gguf(&keys, &[Tensor::zeros("w.weight", "Q8_0", &[2, 32])]))])
    };
    let program = programs::parse("test.ron", MATRIX).unwrap();
    for (key, shown) in [("tiny.sinks.count", "`sinks.count = 1`"), ("vendor.trick", "`vendor.trick = 1`")] {
        let folder = with(key);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let warnings = Model::bind(&program, &checkpoint).unwrap().warnings(&program, &checkpoint);
        assert!(warnings.len() == 1 && warnings[0].ends_with(&format!("no effect: {shown}")), "{warnings:?}");
    }
    refused(bind(MATRIX, with("vendor.hadamard.version").path()), &["model.gguf", "cannot honour", "hadamard"]);
}

#[test]
fn built_in_programs_refuse_the_keys_whose_mathematics_they_lack() {
    let extras = [
        ("attention.clamp_kqv", json!(8.0)),
        ("attention.causal", json!(false)),
        ("attention.scale", json!(0.5)),
        ("attention.sliding_window", json!(16)),
        ("attention.max_alibi_bias", json!(8.0)),
        ("final_logit_softcapping", json!(30.0)),
        ("residual_scale", json!(0.25)),
    ];
    for architecture in ["llama", "qwen3"] {
        let program = programs::load(architecture).unwrap();
        for (extra, value) in &extras {
            let mut keys = json!({"general.architecture": architecture});
            let sizes = [
                ("vocab_size", 2),
                ("context_length", 64),
                ("embedding_length", 32),
                ("block_count", 1),
                ("feed_forward_length", 32),
                ("attention.head_count", 1),
            ];
            for (key, size) in sizes {
                keys[format!("{architecture}.{key}")] = size.into();
            }
            keys[format!("{architecture}.attention.layer_norm_rms_epsilon")] = 1e-5.into();
            keys[format!("{architecture}.{extra}")] = value.clone();
            let embedding = Tensor::zeros("token_embd.weight", "Q8_0", &[2, 32]);
            let folder = folder(&[("model.gguf", gguf(&keys, &[embedding]))]);
            refused(Model::bind(&program, &Checkpoint::open(folder.path()).unwrap()), &[extra]);
        }
    }
}

#[test]
fn a_file_cut_at_any_byte_is_refused_by_name() {
    let whole = sample();
    let folder = folder(&[]);
    let path = folder.path().join("cut.gguf");
    for length in 0..whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        refused(Checkpoint::open(&path), &["cut.gguf: ", "cut short"]);
    }
}

#[test]
fn a_count_past_the_file_is_refused_before_anything_is_made_of_it() {
    for (at, what) in [(8, "tensors"), (16, "keys"), (24, "bytes of text")] {
        let mut bytes = sample();
        bytes[at..at + 8].copy_from_slice(&(1u64 << 60).to_le_bytes());
        let folder = folder(&[("model.gguf", bytes)]);
        refused(Checkpoint::open(folder.path()), &["model.gguf: ", &format!("{what} at byte {at} exceed the file")]);
    }
}

#[test]
fn any_changed_header_byte_is_refused_or_loads() {
    let whole = sample();
    let folder = folder(&[]);
    let program = programs::parse("test.ron", MATRIX).unwrap();
    let path = folder.path().join("changed.gguf");
    let mut loaded = 0;
    let mut rejected = 0;
    for (at, &byte) in whole[..whole.len() - DATA].iter().enumerate() {
        for changed in [0, 0xff, byte ^ 1, byte ^ 2, byte ^ 8, byte ^ 0x80] {
            fs::write(&path, [&whole[..at], &[changed], &whole[at + 1..]].concat()).unwrap();
            // A broken contract is told by its folder, and anything else by its file.
            let (result, place) = match Checkpoint::open(&path) {
                Ok(checkpoint) => (Model::bind(&program, &checkpoint), folder.path()),
                Err(error) => (Err(error), path.as_path()),
            };
            if let Ok(model) = &result {
                assert_eq!(values(model, "w").len(), 64);
                loaded += 1;
            } else {
                refused(result, &[place.to_str().unwrap()]);
                rejected += 1;
            }
        }
    }
    assert!(loaded > 0 && rejected > 0);
}

#[test]
fn a_split_file_needs_every_part() {
    let names = ["m-00001-of-00003.gguf", "m-00002-of-00003.gguf", "m-00003-of-00003.gguf"];
    let part = |number: usize, tensors: &[Tensor]| {
        let mut keys = if number == 0 { keys(1, 2) } else { json!({}) };
        keys["split.no"] = number.into();
        keys["split.count"] = 3.into();
        (names[number], gguf(&keys, tensors))
    };
    let stack = |name: &str, value: f32| [Tensor::floats(name, &[3, 1, 2], &[value; 6])];
    let folder =
        folder(&[part(0, &[]), part(1, &stack("experts.gate.weight", 1.0)), part(2, &stack("experts.up.weight", 2.0))]);
    let paths = names.map(|name| folder.path().join(name));
    for path in [folder.path(), paths[0].as_path(), paths[2].as_path()] {
        let model = bind(EXPERTS, path).unwrap();
        assert_eq!([values(&model, "experts.gate"), values(&model, "experts.up")], [[1.0; 6], [2.0; 6]]);
    }
    fs::remove_file(&paths[2]).unwrap();
    let message = refused(bind(EXPERTS, &paths[0]), &["m-00003-of-00003.gguf: absent", "not checked"]);
    assert!(!message.contains("missing"), "{message}");
    fs::copy(&paths[1], &paths[2]).unwrap();
    refused(bind(EXPERTS, &paths[0]), &["m-00003-of-00003.gguf: its `split.no` is not 2"]);
    let renamed = folder.path().join("whole.gguf");
    fs::rename(&paths[0], &renamed).unwrap();
    refused(bind(EXPERTS, &renamed), &["whole.gguf: it is one of 3 parts"]);
    refused(bind(EXPERTS, &paths[1]), &["m-00001-of-00003.gguf: absent"]);
}

#[test]
fn a_folder_of_several_models_lists_them() {
    let folder = folder(&[("a.gguf", sample()), ("b.gguf", sample()), ("mmproj.gguf", sample())]);
    let message = refused(Checkpoint::open(folder.path()), &[]);
    assert!(message.ends_with("name one of its GGUF files: a.gguf, b.gguf"), "{message}");
}
