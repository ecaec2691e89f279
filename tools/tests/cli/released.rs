//! What users of each release rely on still works. `fixtures/released/README.md` describes the files.

#[path = "../fixtures/released/58b65bc/examples/chat.rs"]
mod chat_58b65bc;
#[path = "../fixtures/released/58b65bc/examples/surprise.rs"]
mod surprise_58b65bc;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::drafts::assert_drafts_match;
use crate::golden::{Case, F32_LIMITS, Tensors, assert_close};
use crate::support::{Outcome, Scratch, files_in, fixture, hipc, ids};

/// The input that the stored files were written for.
const TOKENS: &str = "--tokens=5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28";

/// One release's folder.
struct Release {
    commit: String,
}

impl Release {
    fn all() -> Vec<Self> {
        let mut releases = Vec::new();
        for entry in fs::read_dir(fixture("released")).unwrap() {
            let entry = entry.unwrap();
            if entry.path().is_dir() {
                releases.push(Self { commit: entry.file_name().into_string().unwrap() });
            }
        }
        assert!(!releases.is_empty(), "there is no release");
        releases
    }

    fn path(&self, name: &str) -> String {
        fixture(&format!("released/{}/{name}", self.commit))
    }

    fn text(&self, name: &str) -> String {
        let text = fs::read_to_string(self.path(name)).unwrap();
        assert!(!text.is_empty(), "{name} of {} is empty", self.commit);
        text
    }

    fn program(&self, name: &str) -> String {
        self.path(&format!("programs/{name}.ron"))
    }
}

/// Runs a command on the checkpoint that the stored files were written for.
fn on_llama(command: &str, program: &str, options: &[&str]) -> Outcome {
    let weights = fixture("llama");
    let words: &[&str] = &[command, program, &weights];
    hipc(&[words, options].concat())
}

#[test]
fn stored_logits_still_agree() {
    for release in Release::all() {
        let stored = release.path("logits.safetensors");
        let found = on_llama("diff", "auto", &["--device=reference", "--against", &stored, "--json"]).json();
        // Three layers and the logits.
        assert!(found["agree"] == true && found["compared"] == 4, "{stored}: {found}");
    }
}

#[test]
fn the_logits_that_eval_stored_still_agree() {
    for release in Release::all() {
        let stored = release.path("eval-logits.safetensors");
        let options = ["--device=reference", TOKENS, "--window=12", "--against", &stored, "--max-kl=1e-6", "--json"];
        let found = on_llama("eval", "auto", &options).json();
        assert!(found["within_limits"] == true && found["kl_mean"]["value"].is_number(), "{stored}: {found}");
    }
}

/// Lowering may have changed since the release, so the report may give either answer.
#[test]
fn a_stored_tape_still_opens() {
    for release in Release::all() {
        let outcome = on_llama("tape", "auto", &["--diff", &release.path("tape.json"), "--json"]);
        let report: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
        let same = report["same"].as_bool().unwrap();
        assert_eq!(outcome.code, Some(if same { 0 } else { 1 }), "{report}");
        assert!(report["changes"].is_array(), "{report}");
    }
}

/// No command reads this file, so what users have built on it is safe as long as `calibrate` writes the same.
#[test]
fn calibrate_still_writes_the_stored_hessians() {
    let scratch = Scratch::with(&[]);
    let out = scratch.path("hessians.safetensors");
    on_llama("calibrate", "auto", &["--device=reference", TOKENS, "--out", &out]).prints(&["22 of 22"]);
    let found = Tensors::read(&out);
    for release in Release::all() {
        let stored = Tensors::read(&release.path("hessians.safetensors"));
        for key in ["format", "version", "shared"] {
            assert_eq!(found.note(key).unwrap(), stored.note(key).unwrap(), "{key}");
        }
        assert_eq!(found.names(), stored.names());
        for name in stored.names() {
            assert_eq!(found.shape(&name), stored.shape(&name), "{name}");
            if name.ends_with(".rows") {
                assert_eq!(found.ids(&name), stored.ids(&name), "{name}");
            } else {
                assert_close(&found.rows(&name), &stored.rows(&name), F32_LIMITS, &name);
            }
        }
    }
}

#[test]
fn a_users_own_names_still_mean_their_own_definitions() {
    for release in Release::all() {
        Case::open("llama").assert_matches(&release.path("own-names.ron"), "reference");
    }
}

#[test]
fn every_released_program_is_well_formed_and_has_a_case() {
    for release in Release::all() {
        let cases = release.text("cases.txt");
        let with_a_case: BTreeSet<&str> = cases.lines().flat_map(|line| line.split(' ').skip(1)).collect();
        for path in files_in(Path::new(&release.path("programs")), "ron") {
            hipc(&["check", path.to_str().unwrap()]).prints(&["well formed"]);
            let name = path.file_stem().unwrap().to_str().unwrap();
            assert!(with_a_case.contains(name), "{name} of {} has no case", release.commit);
        }
    }
}

#[test]
fn released_programs_still_match_their_goldens() {
    for release in Release::all() {
        for line in release.text("cases.txt").lines() {
            let words: Vec<&str> = line.split(' ').collect();
            let case = Case::open(words[0]);
            let program = release.program(words[1]);
            if let Some(drafter) = words.get(2) {
                assert_drafts_match(&case, &program, "reference", &["--draft-program", &release.program(drafter)]);
            } else {
                case.assert_matches(&program, "reference");
            }
        }
    }
}

/// The parameters of each primitive, step and function on a reference page, under its heading and its name.
fn signatures(page: &str) -> BTreeMap<(&str, &str), Vec<&str>> {
    let mut signatures = BTreeMap::new();
    let mut heading = "";
    for line in page.lines() {
        if let Some(title) = line.strip_prefix("## ") {
            heading = title;
        } else if line.starts_with("| `") {
            let cells: Vec<&str> = line.split('|').collect();
            let name = cells[1].trim().trim_matches('`');
            // Every other piece stands between backticks.
            let parameters: Vec<&str> = cells[2].split('`').skip(1).step_by(2).collect();
            signatures.insert((heading, name), parameters);
        }
    }
    assert!(!signatures.is_empty(), "the page has no table");
    signatures
}

/// A parameter as it would read if it were required: `bias?: Bool` and `bias: Bool = false` both give `bias: Bool`.
fn as_required(parameter: &str) -> String {
    parameter.split(" = ").next().unwrap().replace("?:", ":")
}

/// Whether every call that fits the `released` parameters means the same with the `current` ones.
fn accepts_released_calls(current: &[&str], released: &[&str]) -> bool {
    // A required parameter may become optional. An optional one must keep its default.
    let keeps = |new: &str, old: &str| new == old || as_required(new) == old;
    let all_are_kept = released.iter().all(|&old| current.iter().any(|&new| keeps(new, old)));
    let no_more_are_required = current.iter().all(|&new| as_required(new) != new || released.contains(&new));
    all_are_kept && no_more_are_required
}

#[test]
fn every_released_step_and_function_keeps_its_parameters() {
    let page = hipc(&["programs", "--reference"]).text();
    let current = signatures(&page);
    for release in Release::all() {
        let released_page = release.text("reference.md");
        for ((heading, name), released) in signatures(&released_page) {
            let Some(parameters) = current.get(&(heading, name)) else {
                panic!("{name} of {} is gone from {heading}", release.commit);
            };
            // A function takes its arguments by position, so their order counts too.
            let in_order = !name.ends_with("()") || parameters.starts_with(&released);
            assert!(
                in_order && accepts_released_calls(parameters, &released),
                "{name} takes {parameters:?}, and took {released:?} in {}",
                release.commit
            );
        }
    }
}

/// Adds the dotted path of `value` and of everything in it. The items of a list have the list's path.
fn add_fields(fields: &mut BTreeSet<String>, path: &str, value: &Value) {
    fields.insert(path.to_owned());
    match value {
        Value::Object(entries) => {
            for (key, inner) in entries {
                add_fields(fields, &format!("{path}.{key}"), inner);
            }
        }
        Value::Array(items) => {
            for item in items {
                add_fields(fields, path, item);
            }
        }
        _ => {}
    }
}

fn printed_fields() -> BTreeSet<String> {
    let scratch = Scratch::with(&[]);
    let out = scratch.path("out");
    let weights = fixture("llama");
    let mut fields = BTreeSet::new();
    add_fields(&mut fields, "doctor", &hipc(&["doctor", "--json"]).json());
    let mut add_report = |command: &str, options: &[&str]| {
        let json: &[&str] = &["--json"];
        add_fields(&mut fields, command, &on_llama(command, "auto", &[options, json].concat()).json());
    };
    add_report("run", &["--device=cpu", TOKENS, "-n=8", "--draft=ngram", "--seed=1"]);
    add_report("check", &[]);
    add_report("tape", &[]);
    add_report("bench", &["--device=cpu", "--prompt=8", "--generate=4", "--repeat=1"]);
    add_report("diff", &["--device=cpu", TOKENS]);
    add_report("profile", &["--device=cpu", "--repeat=1"]);
    add_report("eval", &["--device=cpu", TOKENS, "--against", &weights]);
    add_report("calibrate", &["--device=cpu", TOKENS, "--out", &out]);
    fields
}

#[test]
fn every_released_json_field_is_still_printed() {
    let printed = printed_fields();
    for release in Release::all() {
        let released = release.text("fields.txt");
        let lost: Vec<&str> = released.lines().filter(|&field| !printed.contains(field)).collect();
        assert!(lost.is_empty(), "these fields of {} are gone: {lost:?}", release.commit);
    }
}

/// The flags and aliases that a command's help defines. One that a description only mentions does not count.
fn flags_of(command: &str) -> BTreeSet<String> {
    let help = if command.is_empty() { hipc(&["--help"]) } else { hipc(&[command, "--help"]) };
    let mut flags = BTreeSet::new();
    for line in help.text().lines().map(str::trim) {
        let mut definitions = Vec::new();
        if line.starts_with('-') {
            definitions.push(line.split("  ").next().unwrap());
        }
        if let Some((_, rest)) = line.split_once("[alias") {
            definitions.push(rest.split(']').next().unwrap());
        }
        for word in definitions.iter().flat_map(|text| text.split([' ', ','])) {
            if word.starts_with('-') {
                flags.insert(word.to_owned());
            }
        }
    }
    flags
}

#[test]
fn every_released_flag_is_still_in_the_help() {
    for release in Release::all() {
        let released = release.text("flags.txt");
        let mut current = BTreeMap::new();
        for line in released.lines() {
            // A line without a command has a flag of `hipc` itself.
            let (command, flag) = line.split_once(' ').unwrap_or(("", line));
            if command == "serve" && !cfg!(feature = "server") {
                continue;
            }
            let flags = current.entry(command).or_insert_with(|| flags_of(command));
            assert!(flags.contains(flag), "`hipc {line}` of {} is gone", release.commit);
        }
    }
}

/// A released example's `main`, which takes its arguments and where to print.
type Example = fn(Vec<String>, &mut Vec<u8>) -> Result<(), Box<dyn Error>>;

/// One release's examples.
struct Examples {
    chat: Example,
    surprise: Example,
}

fn examples_of(release: &Release) -> Examples {
    match release.commit.as_str() {
        "58b65bc" => Examples { chat: chat_58b65bc::main, surprise: surprise_58b65bc::main },
        other => panic!("the examples of {other} are not declared as modules"),
    }
}

fn printed_by(example: Example, weights: &str, text: &str) -> String {
    let mut out = Vec::new();
    example(["example", weights, text].map(String::from).to_vec(), &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn the_released_chat_example_prints_the_commands_reply() {
    let model = Scratch::with(&["llama", "text"]);
    let run = hipc(&["run", "auto", model.root(), "-p=hi", "--temp=0", "-n=256", "--json"]).json();
    let reply = run["text"].as_str().unwrap();
    assert!(!reply.is_empty());
    for release in Release::all() {
        assert_eq!(printed_by(examples_of(&release).chat, model.root(), "hi"), format!("{reply}\n"));
    }
}

#[test]
fn the_released_surprise_example_prints_the_bits_that_reference_gives() {
    let model = Scratch::with(&["llama", "text"]);
    let text = "The cat sat.";
    let run = hipc(&["run", "auto", model.root(), "--raw", "-p", text, "-n=1", "--device=cpu", "--json"]).json();
    let tokens = ids(&run["prompt_tokens"]);
    let rows = Case::open("llama").logits_of(&tokens, "auto", &["--device=reference"]).rows("logits");
    for release in Release::all() {
        let printed = printed_by(examples_of(&release).surprise, model.root(), text);
        assert_eq!(printed.lines().count(), tokens.len() - 1, "{printed}");
        for (position, line) in printed.lines().enumerate() {
            let next = tokens[position + 1] as usize;
            let logits = &rows[position];
            let odds: f64 = logits.iter().map(|logit| (logit - logits[next]).exp()).sum();
            let number = line.strip_prefix(&format!("token {next}: ")).unwrap().strip_suffix(" bits").unwrap();
            let bits: f64 = number.parse().unwrap();
            // The example prints one decimal, and its executor rounds.
            assert!((bits - odds.log2()).abs() < 0.2, "{line}, for {}", odds.log2());
        }
    }
}
