//! `hipc run` on token ids: what is picked, and when it ends.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::golden::Case;
use crate::support::{Scratch, hipc, ids, list};

/// Continues the golden's prompt by as many tokens as the golden has.
fn run(case: &Case, device: &str, options: &[&str]) -> Value {
    let prompt = list(&case.golden.ids("prompt"));
    let count = case.golden.ids("greedy").len().to_string();
    let words: &[&str] =
        &["run", "auto", &case.weights, "--tokens", &prompt, "-n", &count, "--device", device, "--json"];
    hipc(&[words, options].concat()).json()
}

#[test]
fn greedy_tokens_are_the_golden_ones() {
    for case in Case::without_drafters() {
        let found = run(&case, "reference", &["--temp", "0"]);
        assert_eq!(ids(&found["tokens"]), case.golden.ids("greedy"), "{}", case.weights);
    }
}

/// Rounding may flip a close call, so the CPU is held to its own logits, which other tests hold to the goldens.
#[test]
fn greedy_tokens_on_the_cpu_follow_its_logits() {
    let case = Case::open("gemma4-e");
    let prompt = case.golden.ids("prompt");
    let tokens = ids(&run(&case, "cpu", &["--temp", "0"])["tokens"]);
    let fed = [&prompt[..], &tokens[..tokens.len() - 1]].concat();
    let rows = case.logits_of(&fed, "auto", &["--device", "cpu"]).rows("logits");
    let best = |row: &Vec<f64>| row.iter().position(|logit| row.iter().all(|other| other <= logit)).unwrap() as u32;
    assert_eq!(tokens, rows[prompt.len() - 1..].iter().map(best).collect::<Vec<u32>>());
}

#[test]
fn json_describes_the_run() {
    let case = Case::open("llama");
    let found = run(&case, "reference", &["--temp", "0", "--seed", "7"]);
    assert_eq!(ids(&found["prompt_tokens"]), case.golden.ids("prompt"));
    assert_eq!(found["finish_reason"], "length");
    assert_eq!(found["seed"], 7);
    assert_eq!(found.get("text"), Some(&Value::Null));
    for key in ["load_s", "prefill_s", "decode_s", "prefill_tok_s", "decode_tok_s"] {
        assert!(found["timings"][key].is_number(), "{key} in {found}");
    }
}

#[test]
fn ids_are_printed_where_there_is_no_tokenizer() {
    let case = Case::open("llama");
    let prompt = list(&case.golden.ids("prompt"));
    let done = hipc(&["run", "auto", &case.weights, "--tokens", &prompt, "-n", "4", "--temp=0", "--device=reference"]);
    assert_eq!(done.text(), list(&case.golden.ids("greedy")[..4]) + "\n");
}

#[test]
fn the_seed_decides_the_sample() {
    let case = Case::open("llama");
    let sample = |seed: &str| ids(&run(&case, "cpu", &["--temp", "1", "--seed", seed])["tokens"]);
    assert_eq!(sample("1"), sample("1"));
    assert_ne!(sample("1"), sample("2"));
    let unseeded = run(&case, "cpu", &["--temp", "1"]);
    assert_eq!(sample(&unseeded["seed"].to_string()), ids(&unseeded["tokens"]));
}

#[test]
fn each_filter_at_its_tightest_leaves_the_best_token() {
    let case = Case::open("llama");
    for filter in ["--top-k=1", "--top-p=0", "--min-p=1"] {
        let found = run(&case, "reference", &["--temp", "5", "--seed", "1", filter]);
        assert_eq!(ids(&found["tokens"]), case.golden.ids("greedy"), "{filter}");
    }
}

#[test]
fn a_huge_repetition_penalty_repeats_nothing() {
    let case = Case::open("llama");
    let tokens = ids(&run(&case, "reference", &["--temp", "0", "--repetition-penalty", "1000000"])["tokens"]);
    let mut seen: HashSet<u32> = case.golden.ids("prompt").into_iter().collect();
    assert!(tokens.len() > 8 && tokens.iter().all(|&token| seen.insert(token)), "{tokens:?}");
}

#[test]
fn the_checkpoint_gives_stop_tokens_and_sampling_settings() {
    let mut case = Case::open("llama");
    let folder = Scratch::with(&["llama"]);
    let greedy = case.golden.ids("greedy");
    folder.write(
        "generation_config.json",
        json!({"eos_token_id": [1, greedy[3]], "top_k": 1, "do_sample": true}).to_string(),
    );
    case.weights = folder.root().to_owned();
    let found = run(&case, "reference", &["--temp", "5", "--seed", "1"]);
    assert_eq!(ids(&found["tokens"]), greedy[..4].to_vec());
    assert_eq!(found["finish_reason"], "stop");
}

#[test]
fn a_full_context_ends_the_reply() {
    let case = Case::open("llama");
    let found = run(&case, "reference", &["--temp", "0", "--context", "16"]);
    // Twelve positions hold the prompt, and the newest token needs none.
    assert_eq!(ids(&found["tokens"]), case.golden.ids("greedy")[..5].to_vec());
    assert_eq!(found["finish_reason"], "length");
}

#[test]
fn cuda_works_or_says_what_to_install() {
    let case = Case::open("llama");
    let prompt = list(&case.golden.ids("prompt"));
    let done = hipc(&["run", "auto", &case.weights, "--tokens", &prompt, "-n", "1", "--temp=0", "--device=cuda"]);
    if done.code == Some(0) {
        assert_eq!(done.text().trim(), case.golden.ids("greedy")[0].to_string());
    } else {
        done.refuses(&["install"]);
    }
}
