//! `hipc tape`: comparing, pinning and drawing.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::diff::{failed, planted};
use crate::support::{Outcome, Scratch, fixture, hipc};

fn tape(program: &str, options: &[&str]) -> Outcome {
    let weights = fixture("llama");
    let words: &[&str] = &["tape", program, &weights];
    hipc(&[words, options].concat())
}

#[test]
fn a_change_is_placed_against_a_saved_tape_and_against_a_program() {
    let scratch = planted("swapped: false", "swapped: \"layer == 2\"");
    let original = fixture("proof/program.ron");
    let changed = scratch.path("program.ron");
    let saved = scratch.write("a.json", tape(&original, &["--json"]).text());
    for other in [saved.as_str(), original.as_str()] {
        tape(&original, &["--diff", other]).prints(&["ok: the same"]);
        let outcome = tape(&changed, &["--diff", other]);
        assert_eq!(outcome.code, Some(1));
        assert!(outcome.stdout.starts_with("layer 2, Feed: "), "{}", outcome.stdout);

        let found = failed(&tape(&changed, &["--diff", other, "--json"]));
        assert_eq!(found["same"], false);
        assert_eq!(found["other_hash"], tape(&original, &["--hash"]).text().trim());
        assert_eq!(found["changes"].as_array().unwrap().len(), 1);
        assert_eq!(found["changes"][0]["added"][0]["layer"], 2);
    }
}

/// The fixture is for one row, so at four it differs whatever lowering has become.
#[test]
fn a_tape_of_version_1_still_opens() {
    let path = fixture("proof/tape-v1.json");
    let saved: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(saved["version"], 1);
    assert_eq!(failed(&tape("auto", &["--diff", &path, "--rows=4", "--json"]))["other_hash"], saved["hash"]);
    assert!(tape("auto", &["--diff", &path, "--rows=4"]).stdout.starts_with("the other tape is for cpu at 1"));
}

#[test]
fn a_newer_tape_or_another_file_is_refused() {
    let scratch = Scratch::with(&[]);
    let newer = scratch.write("newer.json", json!({"version": 1000}).to_string());
    tape("auto", &["--diff", &newer]).refuses(&["newer.json", "a newer hipc"]);
    tape("auto", &["--diff", &fixture("llama/config.json")]).refuses(&["config.json", "not a tape"]);
    tape("auto", &["--diff", &scratch.path("absent.json")]).refuses(&["absent.json"]);
}

#[test]
fn an_expected_hash_fails_on_a_change() {
    let original = fixture("proof/program.ron");
    let hash = tape(&original, &["--hash"]).text();
    assert_eq!(tape(&original, &["--expect-hash", hash.trim()]).text(), hash);
    let scratch = planted("offset: 0", "offset: 1");
    let outcome = tape(&scratch.path("program.ron"), &["--expect-hash", hash.trim()]);
    assert_eq!(outcome.code, Some(1));
    assert!(outcome.stderr.contains(hash.trim()) && outcome.stderr.contains(outcome.stdout.trim()));
}

#[test]
fn a_drawing_connects_every_launch() {
    let launches = tape("auto", &["--json"]).json()["launches"].as_array().unwrap().len();
    let text = tape("auto", &["--dot"]).text();
    assert!(text.starts_with("digraph ") && text.matches('{').count() == text.matches('}').count(), "{text}");
    let node = |side: &str| side.split([' ', ';']).find_map(|word| word.strip_prefix('n')?.parse::<usize>().ok());
    let mut connected = BTreeSet::new();
    for (from, to) in text.lines().filter_map(|line| line.split_once("->")) {
        let from = node(from).unwrap();
        let to = node(to).unwrap();
        assert!(from < to, "{text}");
        connected.extend([from, to]);
    }
    assert_eq!(connected, (0..launches).collect::<BTreeSet<_>>());
}

#[test]
fn taps_leave_no_mark_on_the_tape() {
    let scratch = Scratch::with(&[]);
    let weights = fixture("llama");
    let hash = tape("auto", &["--family-hash"]).text();
    let dump = fixture("proof/llama.safetensors");
    let out = scratch.path("out");
    hipc(&["diff", "auto", &weights, "--device=cpu", "--against", &dump]).prints(&["ok"]);
    hipc(&["calibrate", "auto", &weights, "--device=cpu", "--tokens=5,6", "--out", &out]).prints(&["22 of 22"]);
    let run = hipc(&["run", "auto", &weights, "--device=cpu", "--tokens=5,6", "-n", "1", "--json"]).json();
    assert_eq!(run["tape_hash"], hash.trim());
}
