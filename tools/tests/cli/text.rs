//! `hipc run` on text. The tokenizer's ids are code points, so every expected value can be read off.

use crate::golden::Case;
use crate::support::{Outcome, Scratch, hipc_reading, ids, list};

const BOS: char = '\u{2}';
const TURN: char = '\u{3}';

fn encode(text: &str) -> Vec<u32> {
    text.chars().map(u32::from).collect()
}

fn decode(tokens: &[u32]) -> String {
    tokens.iter().map(|&token| char::from_u32(token).unwrap()).collect()
}

fn model() -> Scratch {
    Scratch::with(&["llama", "text"])
}

fn run(model: &Scratch, options: &[&str], input: &[u8]) -> Outcome {
    let words: &[&str] = &["run", "auto", model.root(), "--device", "reference", "--temp", "0"];
    hipc_reading(&[words, options].concat(), input)
}

fn prompt(model: &Scratch, options: &[&str], input: &[u8]) -> Vec<u32> {
    let words: &[&str] = &["-n", "0", "--json"];
    ids(&run(model, &[words, options].concat(), input).json()["prompt_tokens"])
}

#[test]
fn the_template_wraps_the_prompt_with_one_bos() {
    let model = model();
    assert_eq!(prompt(&model, &["-p", "café"], b""), encode(&format!("{BOS}{TURN}user:café;{TURN}assistant:")));
    assert_eq!(
        prompt(&model, &["--system", "be brief", "-p", "hi"], b""),
        encode(&format!("{BOS}{TURN}system:be brief;{TURN}user:hi;{TURN}assistant:"))
    );
}

#[test]
fn raw_skips_the_template() {
    assert_eq!(prompt(&model(), &["--raw", "-p", "- a list"], b""), encode(&format!("{BOS}- a list")));
}

#[test]
fn files_and_stdin_lose_only_what_an_editor_added() {
    let model = model();
    let expected = encode(&format!("{BOS} one\n\ntwo "));
    for saved in [" one\n\ntwo ", " one\n\ntwo \n", "\u{feff} one\r\n\r\ntwo \r\n"] {
        assert_eq!(prompt(&model, &["--raw"], saved.as_bytes()), expected, "{saved:?} on stdin");
        let file = model.write("prompt.txt", saved);
        assert_eq!(prompt(&model, &["--raw", "-f", &file], b""), expected, "{saved:?} in a file");
    }
}

#[test]
fn the_reply_is_the_same_streamed_and_in_json() {
    let model = model();
    let golden = Case::open("llama").golden;
    let tokens = list(&golden.ids("prompt"));
    let expected = decode(&golden.ids("greedy")[..12]);
    assert_eq!(run(&model, &["--tokens", &tokens, "-n", "12"], b"").text(), format!("{expected}\n"));
    assert_eq!(run(&model, &["--tokens", &tokens, "-n", "12", "--json"], b"").json()["text"], expected.as_str());
}

#[test]
fn a_stop_text_ends_the_reply_before_it() {
    let model = model();
    let golden = Case::open("llama").golden;
    let tokens = list(&golden.ids("prompt"));
    let greedy = golden.ids("greedy");
    // Its first character also comes earlier, and must be let through there.
    let stop = decode(&greedy[5..7]);
    let found = run(&model, &["--tokens", &tokens, "--stop", "never", "--stop", &stop, "--json"], b"").json();
    assert_eq!(found["text"], decode(&greedy[..5]).as_str());
    assert_eq!(found["finish_reason"], "stop");
}

#[test]
fn an_unreadable_prompt_file_is_named() {
    let model = model();
    run(&model, &["-f", &model.path("absent.txt")], b"").refuses(&["absent.txt"]);
    run(&model, &["-f", &model.write("latin1.txt", b"caf\xe9")], b"").refuses(&["latin1.txt", "UTF-8"]);
}

#[test]
fn a_broken_template_is_never_replaced_quietly() {
    let model = model();
    model.write("chat_template.jinja", "{% for message in %}");
    run(&model, &["-p", "hi"], b"").refuses(&["chat_template.jinja"]);
    assert_eq!(prompt(&model, &["--raw", "-p", "hi"], b""), encode(&format!("{BOS}hi")));
}
