//! `hipc eval` against figures worked out from the goldens' logits.

use std::fs;

use serde_json::Value;

use crate::diff::failed;
use crate::golden::{Case, Tensors};
use crate::support::{Outcome, Scratch, fixture, hipc, list};

fn eval(program: &str, weights: &str, options: &[&str]) -> Outcome {
    let words: &[&str] = &["eval", program, weights];
    hipc(&[words, options].concat())
}

fn log_softmax(logits: &[f64], scale: f64) -> Vec<f64> {
    let total: f64 = logits.iter().map(|logit| (scale * logit).exp()).sum();
    logits.iter().map(|logit| scale * logit - total.ln()).collect()
}

/// With its standard error.
fn mean(values: &[f64]) -> (f64, f64) {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    (mean, (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0) / count).sqrt())
}

fn perplexity(golden: &Tensors, length: usize) -> (f64, f64) {
    let rows = golden.rows("logits");
    let tokens = golden.ids("tokens");
    let losses = (1..length).map(|at| -log_softmax(&rows[at - 1], 1.0)[tokens[at] as usize]);
    let (loss, error) = mean(&losses.collect::<Vec<_>>());
    (loss.exp(), loss.exp() * error)
}

#[track_caller]
fn assert_near(found: &Value, expected: f64, share: f64) {
    assert!((found.as_f64().unwrap() / expected - 1.0).abs() <= share, "{found} is not {expected}");
}

#[test]
fn perplexity_is_that_of_transformers_at_any_batch_size() {
    for name in ["llama", "gemma4-moe"] {
        let case = Case::open(name);
        let tokens = case.golden.ids("tokens");
        let (value, error) = perplexity(&case.golden, tokens.len());
        for (device, rows, share) in [("reference", "128", 1e-4), ("reference", "1", 1e-4), ("cpu", "5", 2e-2)] {
            let options = ["--tokens", &list(&tokens), "--device", device, "--rows", rows, "--json"];
            let found = eval("auto", &case.weights, &options).json();
            assert_eq!(found["scored_tokens"], tokens.len() - 1);
            assert_near(&found["perplexity"]["value"], value, share);
            assert_near(&found["perplexity"]["error"], error, share);
        }
    }
}

#[test]
fn each_window_starts_from_an_empty_cache() {
    let case = Case::open("llama");
    let tokens = list(&case.golden.ids("tokens")[..10].repeat(4));
    let options = ["--tokens", &tokens, "--window=10", "--windows=3", "--device=reference", "--json"];
    let found = eval("auto", &case.weights, &options).json();
    assert!(found["windows"] == 3 && found["scored_tokens"] == 27, "{found}");
    assert_near(&found["perplexity"]["value"], perplexity(&case.golden, 10).0, 1e-4);
}

/// The `own` program triples the logits, which keeps each row's best token.
#[test]
fn kl_is_from_the_reference_to_the_model() {
    let case = Case::open("llama");
    let rows = case.golden.rows("logits");
    let tokens = list(&case.golden.ids("tokens"));
    let mut kls = Vec::new();
    for row in &rows[..rows.len() - 1] {
        kls.push(log_softmax(row, 1.0).iter().zip(log_softmax(row, 3.0)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>());
    }
    kls.sort_by(f64::total_cmp);
    let golden = fixture("llama/golden.safetensors");
    let options = ["--tokens", &tokens, "--against", &golden, "--device=reference", "--json", "--max-kl=0.01"];
    let found = failed(&eval(&fixture("own/program.ron"), &case.weights, &options));
    assert_eq!(found["within_limits"], false);
    assert_near(&found["reference_perplexity"]["value"], perplexity(&case.golden, rows.len()).0, 1e-6);
    assert_near(&found["kl_mean"]["value"], mean(&kls).0, 1e-4);
    assert_near(&found["kl_mean"]["error"], mean(&kls).1, 1e-3);
    assert_near(&found["kl_median"]["value"], kls[kls.len() / 2], 2e-3);
    assert_near(&found["kl_p99"]["value"], kls[kls.len() - 1], 2e-3);
    assert_eq!(found["top1_agreement"]["value"], 1.0);
}

#[test]
fn a_model_has_no_kl_from_itself_or_its_stored_logits() {
    let model = Scratch::with(&["llama", "text"]);
    let folder = Scratch::with(&[]);
    let text = model.write("text.txt", "abcdefghij");
    let stored = folder.path("logits.safetensors");
    let score = |options: &[&str]| {
        let shared: &[&str] = &["-f", &text, "--device=cpu", "--json"];
        eval("auto", model.root(), &[shared, options].concat())
    };
    // Each window starts with the tokenizer's own first token, so all ten letters are scored.
    let first = score(&["--window=4", "--save-logits", &stored]).json();
    assert!(first["scored_tokens"] == 10 && first["windows"] == 4, "{first}");
    assert_eq!(folder.names(), ["logits.safetensors"]);
    for against in [model.root(), stored.as_str()] {
        let found = score(&["--window=4", "--against", against, "--max-kl=0"]).json();
        assert!(["kl_mean", "kl_median", "kl_p99"].iter().all(|&field| found[field]["value"] == 0.0), "{found}");
        assert_eq!(found["reference_perplexity"], first["perplexity"]);
    }
}

#[test]
fn stored_logits_of_another_input_are_refused() {
    let folder = Scratch::with(&[]);
    let weights = fixture("llama");
    let stored = folder.path("logits.safetensors");
    let against = |tokens: &str, window: &str| eval("auto", &weights, &[tokens, window, "--against", &stored]);
    eval("auto", &weights, &["--tokens=5,6,7,8", "--window=2", "--save-logits", &stored]).prints(&["2 tokens scored"]);
    against("--tokens=5,6,7", "--window=2").refuses(&["another length"]);
    against("--tokens=5,6,7,9", "--window=2").refuses(&["another text", "token 2"]);
    against("--tokens=5,6,7,8", "--window=4").refuses(&["--window 2"]);
}

#[test]
fn a_limit_on_perplexity_sets_the_exit_code() {
    let case = Case::open("llama");
    let tokens = list(&case.golden.ids("tokens")[..10]);
    let value = perplexity(&case.golden, 10).0;
    for (limit, code) in [(value * 1.01, 0), (value * 0.99, 1)] {
        let options = ["--tokens", &tokens, "--device=reference", "--max-perplexity", &limit.to_string()];
        let outcome = eval("auto", &case.weights, &options);
        assert_eq!((outcome.code, outcome.stdout.contains("is above")), (Some(code), code == 1));
    }
}

#[test]
fn scoring_no_token_is_an_error() {
    let model = Scratch::with(&["llama", "text"]);
    eval("auto", model.root(), &["--tokens=5"]).refuses(&["no token to score"]);
    eval("auto", model.root(), &["-f", &model.write("empty.txt", "")]).refuses(&["empty.txt", "no token to score"]);
    eval("auto", model.root(), &["-f", &model.write("bad.txt", b"ab\xff")]).refuses(&["bad.txt", "byte 2"]);
}

#[test]
fn a_failure_midway_keeps_the_old_logits() {
    let model = Scratch::with(&["llama"]);
    let folder = Scratch::with(&[]);
    model.plant_nan("model.embed_tokens.weight");
    let old = folder.write("old", "earlier results");
    let options = ["--tokens=5,6,255", "--rows=1", "--device=cpu", "--save-logits", &old];
    eval("auto", model.root(), &options).refuses(&["not finite"]);
    assert_eq!(fs::read_to_string(&old).unwrap(), "earlier results");
    assert_eq!(folder.names(), ["old"]);
}
