//! What a verdict of `hipc diff` can be trusted with: its outcome, its caret, and its account of what it compared.

use std::fs;

use serde_json::{Map, Value};

use crate::diff::{diff, dump, failed, planted};
use crate::support::{Scratch, files_in, fixture, header, hipc, program_files, tensor_file, workspace};

/// The built-in programs and their libraries, with one change in `file`.
fn changed(file: &str, old: &str, new: &str) -> Scratch {
    let scratch = Scratch::with(&[]);
    fs::create_dir(scratch.path("steps")).unwrap();
    for (folder, paths) in [("", program_files()), ("steps/", files_in(&workspace().join("programs/steps"), "ron"))] {
        for path in paths {
            scratch.write(&format!("{folder}{}", path.file_name().unwrap().display()), fs::read(&path).unwrap());
        }
    }
    scratch.replace(file, old, new);
    scratch
}

/// The caret must be on the line of the change, or inside the step that is called there.
#[track_caller]
fn assert_caret_is_on(program: &str, checkpoint: &str, faults: &[(&str, &str, &str)]) {
    for &(file, old, new) in faults {
        let original = fs::read_to_string(workspace().join("programs").join(file)).unwrap();
        let line = original[..original.find(old).unwrap()].lines().count();
        let scratch = changed(file, old, new);
        let found =
            failed(&diff(&scratch.path(program), &fixture(checkpoint), &dump(checkpoint), &["--device=cpu", "--json"]));
        let place = format!("{file}:{line}");
        let calls = found["first"]["source"].as_array().unwrap();
        assert!(
            calls.iter().any(|call| call.as_str().unwrap().ends_with(&place)),
            "`{new}` at {place}: {}",
            found["first"]
        );
    }
}

#[test]
fn a_fault_in_a_mixture_gets_the_caret() {
    let faults = [
        ("steps/basic.ron", "count: \"top\"", "count: \"top + 1\""),
        ("steps/basic.ron", "TopK(in: \"p\"", "TopK(in: \"-p\""),
        ("steps/basic.ron", "softmax(best) if", "sigmoid(best) if"),
        ("steps/basic.ron", "softmax(best) if", "best if"),
        ("steps/basic.ron", "if renormalize else", "if not renormalize else"),
        ("steps/basic.ron", "\"x * sigmoid(x)\"", "\"x * sigmoid(1.702 * x)\""),
        ("steps/basic.ron", "\"gate * up\"", "\"gate + up\""),
        ("steps/basic.ron", "\"gate * up\"", "\"gate\""),
        ("steps/basic.ron", "mix: \"p\"", "mix: \"2.5 * p\""),
        ("steps/prenorm.ron", "RoutedGlu(in: \"f\"", "RoutedGlu(in: \"x\", out: \"f\""),
    ];
    assert_caret_is_on("qwen3.ron", "qwen3-moe", &faults);
}

#[test]
fn a_right_value_in_the_wrong_place_is_blamed_on_the_call_that_took_it() {
    let faults = [
        ("steps/prenorm.ron", "\"x + a\"", "\"x\""),
        ("steps/prenorm.ron", "\"x + a\"", "\"a\""),
        ("steps/prenorm.ron", "values: \"v\"", "values: \"k\""),
        ("steps/prenorm.ron", "Rotary(in: \"k\"", "Rotary(in: \"v\""),
        ("steps/prenorm.ron", "Rotary(in: \"k\"", "Rotary(in: \"x\""),
        ("steps/basic.ron", "Activate(in: \"gate\"", "Activate(in: \"x\""),
    ];
    assert_caret_is_on("qwen3.ron", "qwen3-moe", &faults);
}

#[test]
fn a_fault_in_a_recurrence_gets_the_caret() {
    let faults = [
        ("steps/hybrid.ron", "-exp(weight('A_log', [value_heads])) if", "-softplus(weight('A_log', [value_heads])) if"),
        ("steps/hybrid.ron", "Activate(in: \"qkv\", act: \"'silu'\"", "Activate(in: \"qkv\", act: \"'relu'\""),
        ("steps/hybrid.ron", "else o * z * sigmoid(z)", "else o * sigmoid(z)"),
    ];
    assert_caret_is_on("qwen35.ron", "qwen35", &faults);
}

#[test]
fn a_mixtures_and_a_recurrences_own_values_are_compared() {
    let mixture = ["mlp.gate", "experts.chosen", "experts.mix", "experts.each", "experts.down_proj.input"];
    let recurrence = ["conv1d", "linear_attn.beta", "linear_attn.log_decay", "linear_attn.keys", "linear_attn.state"];
    for (name, endings) in [("qwen3-moe", mixture), ("qwen35", recurrence)] {
        let (stored, _) = header(&fs::read(dump(name)).unwrap());
        for ending in endings {
            assert!(stored.as_object().unwrap().keys().any(|name| name.ends_with(ending)), "{name} has no {ending}");
        }
        for device in ["reference", "cpu"] {
            let found = diff("auto", &fixture(name), &dump(name), &["--device", device, "--json"]).json();
            assert!(found["outcome"] == "agrees" && found["not_compared"] == Value::Array(Vec::new()), "{found}");
            assert!(!found["notes"].to_string().contains("only in form"), "{found}");
        }
    }
}

/// A thousandth is less than one rounding to bf16.
#[test]
fn a_fault_that_the_devices_rounding_would_hide_is_found() {
    let scratch = planted("\"x + f\"", "\"x + 1.001 * f\"");
    for against in [dump("llama"), fixture("proof/program.ron")] {
        let found =
            failed(&diff(&scratch.path("program.ron"), &fixture("llama"), &against, &["--device=cpu", "--json"]));
        assert!(found["outcome"] == "differs" && found["first"]["layer"] == 0, "{found}");
    }
}

/// Values of about 100 lose their digits in a bf16 cache. The offset is taken off again, so the program is right.
#[test]
fn noise_that_could_hide_a_fault_is_inconclusive() {
    let scratch = changed("steps/prenorm.ron", "values: \"v\"", "values: \"v + 100\"");
    scratch.replace("steps/prenorm.ron", "Linear(in: \"a\",", "Linear(in: \"a - 100\", out: \"a\",");
    let golden = fixture("llama/golden.safetensors");
    let with = |flags: &[&str]| diff(&scratch.path("llama.ron"), &fixture("llama"), &golden, flags);
    let found = failed(&with(&["--device=cpu", "--json"]));
    assert!(found["outcome"] == "inconclusive" && found["agree"] == false && found["first"].is_null(), "{found}");
    assert!(with(&["--device=cpu"]).stdout.starts_with("inconclusive"));
    with(&["--device=cpu", "--kv=f32"]).prints(&["ok: all"]);
    with(&["--device=reference"]).prints(&["ok: all"]);
}

#[test]
fn a_value_in_another_form_is_a_note() {
    let swapped = "Map(out: \"q\", is: \"concat(q[:, 8:], q[:, :8])\"), Map(out: \"k\", is: \"concat(k[:, 8:], k[:, :8])\"), CacheWrite(";
    let forms = [
        ("CacheWrite(", swapped, "`layers.*.self_attn.keys` (3)"),
        (
            "in: \"q\", out: \"a\", cache: \"kv\", scale: \"scale\"",
            "in: \"q * scale\", out: \"a\", cache: \"kv\", scale: 1",
            "queries",
        ),
    ];
    for (old, new, named) in forms {
        let scratch = changed("steps/prenorm.ron", old, new);
        for (against, device) in [("llama", "reference"), ("llama", "cpu"), ("llama-bf16", "cpu")] {
            let outcome = diff(&scratch.path("llama.ron"), &fixture("llama"), &dump(against), &["--device", device]);
            outcome.prints(&["ok: all", "only in form", named]);
        }
        // It does not draw the caret from a fault after it.
        scratch.replace("steps/basic.ron", "gate * up", "gate * up * 2");
        let found =
            failed(&diff(&scratch.path("llama.ron"), &fixture("llama"), &dump("llama"), &["--device=cpu", "--json"]));
        assert_eq!(found["first"]["value"], "`layers.0.mlp.down_proj.input`");
    }
}

#[test]
fn a_value_is_in_another_form_only_if_a_residual_or_the_logits_show_that() {
    let faults = [
        (changed("steps/prenorm.ron", "\"x + a\"", "\"x + 2 * a\""), &["--ignore=hidden.*", "--ignore=logits"][..]),
        (changed("llama.ron", "Norm(weight: \"norm\")", "Norm(weight: \"norm\", offset: 1)"), &["--ignore=logits"]),
    ];
    for (scratch, flags) in faults {
        let outcome =
            diff(&scratch.path("llama.ron"), &fixture("llama"), &dump("llama"), &[flags, &["--json"]].concat());
        assert_eq!(failed(&outcome)["outcome"], "differs", "{flags:?}");
    }
}

/// The llama dump, with other names for its values.
fn renamed(rename: impl Fn(&str) -> String) -> Scratch {
    let bytes = fs::read(dump("llama")).unwrap();
    let (old, start) = header(&bytes);
    let new = Map::from_iter(old.as_object().unwrap().iter().map(|(name, entry)| (rename(name), entry.clone())));
    let scratch = Scratch::with(&[]);
    scratch.write("dump.safetensors", tensor_file(&new.into(), &bytes[start..]));
    scratch
}

#[test]
fn values_under_another_prefix_are_compared_and_strangers_are_named() {
    let against =
        |scratch: &Scratch, flags: &[&str]| diff("auto", &fixture("llama"), &scratch.path("dump.safetensors"), flags);
    let all = diff("auto", &fixture("llama"), &dump("llama"), &["--device=reference", "--json"]).json()["compared"]
        .as_u64()
        .unwrap();
    let prefixed =
        renamed(|name| name.replace("model.layers", "backbone.blocks").replace("model.norm", "backbone.norm"));
    assert_eq!(against(&prefixed, &["--device=reference", "--json"]).json()["compared"], all);

    let strange = renamed(|name| name.replace("up_proj", "lift"));
    let count = format!("{} of its {all} values were compared", all - 6);
    against(&strange, &["--device=reference"]).prints(&[&count, "`model.layers.*.mlp.lift` (3)", "lift.input"]);
    let found = against(&strange, &["--device=reference", "--json"]).json();
    assert_eq!(found["not_compared"][0], "model.layers.0.mlp.lift");
}

#[test]
fn ignored_values_are_named_and_not_judged() {
    let scratch = planted("offset: 0", "offset: \"1 if layer == 2 else 0\"");
    let ignoring = |patterns: &[&str]| {
        let flags = patterns.iter().flat_map(|&pattern| ["--ignore", pattern]).chain(["--device=cpu", "--json"]);
        diff(&scratch.path("program.ron"), &fixture("llama"), &dump("llama"), &Vec::from_iter(flags))
    };
    let found = failed(&ignoring(&["layers.2.post_*", "model.*.mlp.*"]));
    assert_eq!(found["first"]["value"], "`hidden.2`");
    assert!(found["not_compared"].to_string().contains("model.layers.2.post_attention_layernorm"), "{found}");
    assert_eq!(failed(&ignoring(&["*"]))["outcome"], "inconclusive");
    assert!(ignoring(&["*.querys"]).stderr.contains("--ignore *.querys matches no value"));
}

#[test]
fn a_product_with_a_constant_agrees_with_its_shadow() {
    let scratch = Scratch::with(&[]);
    let program = r#"Program(version: 1, safetensors: (model_types: []), steps: [
        Lookup(in: "token", out: "x", weight: "table", shape: "[32, 32]"),
        Linear(in: "weight('latent', [32]) / 3", out: "c", weight: "matrix", shape: "[32]"),
        Logits(in: "x + c")])"#;
    let files = [scratch.write("program.ron", program), scratch.write("config.json", "{}")];
    for format in ["bf16", "f16", "q8_0"] {
        hipc(&["diff", &files[0], &files[1], "--random", format, "--device=cpu"]).prints(&["ok: all"]);
    }
}
