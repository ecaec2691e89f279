//! What the model cannot do exits with 1, and wrong usage with 2.

use crate::support::{Outcome, fixture, hipc, list};

fn run(options: &[&str]) -> Outcome {
    let weights = fixture("llama");
    let words: &[&str] = &["run", "auto", &weights, "--device", "cpu"];
    hipc(&[words, options].concat())
}

#[test]
fn a_token_outside_the_vocabulary() {
    // The last would be token 5 in 32 bits.
    for token in ["256", "-1", "4294967301"] {
        run(&["--tokens", token]).refuses(&["config.json", &format!("token {token} "), "vocabulary of 256"]);
    }
}

#[test]
fn a_prompt_past_the_context() {
    run(&["--tokens", &list(&[5; 1025])]).refuses(&["config.json", "1025 tokens", "context of 1024"]);
    run(&["--tokens", "5,6,7", "--context", "2"]).refuses(&["3 tokens", "--context of 2"]);
}

#[test]
fn text_without_a_tokenizer() {
    run(&["-p", "hi"]).refuses(&["no tokenizer", "--tokens"]);
    run(&["--tokens", "5", "--stop", "x"]).refuses(&["no tokenizer"]);
}

#[test]
fn quantizing_what_is_quantized() {
    hipc(&["check", "auto", &fixture("gguf-llama-q8_0/model.gguf"), "--quantize", "q4_0"])
        .refuses(&["model.gguf", "floating-point"]);
}

#[test]
fn wrong_usage_exits_with_2() {
    for line in [
        "",
        "fly",
        "run auto",
        "run auto w --colour",
        "run auto w --device tpu",
        "run auto w --tokens 1,x",
        "run auto w --tokens 1 -p hi",
        "run auto w --raw --system hi",
        "run auto w --temp nan",
        "run auto w --top-p 1.5",
        "run auto w --threads 0",
        "run auto w --quantize q3",
        "logits auto w --tokens 1",
        "logits auto w --tokens 1 --out f --rows 0",
        "tape auto w --target gpu",
        "tape auto w --hash --family-hash",
        "bench auto w --repeat 0",
        "bench auto w --isa mmx",
    ] {
        let done = hipc(&line.split_whitespace().collect::<Vec<_>>());
        assert_eq!(done.code, Some(2), "hipc {line}\n{}", done.stderr);
        assert!(done.stdout.is_empty() && done.stderr.contains("--help"), "hipc {line}\n{}", done.stderr);
    }
}
