//! `--gpus` and `--tensor-parallel`, in the commands that need no GPU.

use serde_json::json;

use crate::support::{Outcome, fixture, hipc};

/// Runs a command on a model of 3 layers that are 64 wide, with 2 K/V heads of 16 and 256 tokens.
fn on_llama(command: &str, flags: &[&str]) -> Outcome {
    hipc(&[&[command, &fixture("llama")], flags].concat())
}

#[test]
fn check_gives_each_ranks_memory_with_what_is_repeated_and_the_collectives() {
    let flags = ["--target=sm_90", "--tensor-parallel=4"];
    let report = on_llama("check", &[&flags[..], &["--json"]].concat()).json();
    assert_eq!(report["cards"].as_array().unwrap().len(), 4);
    let ranks = &report["tensor_parallel"];
    // Each layer's matrices of keys and of values are held twice.
    assert_eq!(ranks["repeated_bytes"], 3 * 2 * (32 * 64 * 2));
    assert_eq!(ranks["repeated_caches"], json!([{ "caches": 3, "heads": 2, "heads_on_each_rank": 1 }]));
    let sums = json!({ "kind": "all_reduce", "count": 7, "bytes": 7 * 64 * 4 });
    assert_eq!(ranks["collectives"], json!([sums, { "kind": "all_gather", "count": 1, "bytes": 256 / 4 * 4 }]));
    on_llama("check", &flags).prints(&["for each of 4 ranks", "3 x layers.*.self_attn.k_proj", "keeps 1 of the 2 K/V"]);
}

#[test]
fn check_gives_each_cards_layers() {
    on_llama("check", &["--target=sm_90", "--gpus=2,0"]).prints(&["2 layers on GPU 2, 1 layer on GPU 0", "  GPU 0: "]);
}

#[test]
fn the_tape_shows_the_collectives_and_what_cards_send() {
    on_llama("tape", &["--target=sm_90", "--tensor-parallel=2"]).prints(&["all_reduce", "all_gather", "(2 ranks)"]);
    on_llama("tape", &["--target=sm_90", "--gpus=0,1"]).prints(&["send", "(to GPU 1)", "(on GPU 1;"]);
}

#[test]
fn one_card_and_one_rank_change_no_tape() {
    let hash = |flag: &str| on_llama("tape", &["--target=sm_90", "--hash", flag]).text();
    assert_eq!([hash("--gpus=1"), hash("--tensor-parallel=1")], [hash("--rows=1"), hash("--rows=1")]);
}

#[test]
fn diff_finds_no_fault_in_ranks_that_do_not_divide_the_heads() {
    on_llama("diff", &["--device=cpu", "--tensor-parallel=3"]).prints(&["ok: all"]);
}

#[test]
fn flags_that_cannot_be_met_are_refused() {
    let run = |flags: &[&str]| on_llama("run", &[&["--tokens=5", "--device=emulated"], flags].concat());
    run(&["--gpus=0", "--tensor-parallel=2"]).refuses(&["2 ranks need 2 GPUs, and --gpus names 1"]);
    run(&["--gpus=0,9"]).refuses(&["there is no GPU 9"]);
    on_llama("check", &["--target=sm_90", "--gpus=all"]).refuses(&["needs a list such as 0,1"]);
    on_llama("check", &["--gpus=0,1"]).refuses(&["needs a GPU's --target"]);
    let misused: [(&[&str], &str); 5] = [
        (&["--gpus=0,0"], "GPU 0 is named twice"),
        (&["--gpus=first"], "`first` is no GPU's number"),
        (&["--tensor-parallel=0"], "0 is not in 1..=16"),
        (&["--tensor-parallel=2", "--cpu-experts"], "cannot be used with"),
        (&["--collective-timeout=5"], "--tensor-parallel"),
    ];
    for (flags, cause) in misused {
        let outcome = run(flags);
        assert!(outcome.code == Some(2) && outcome.stderr.contains(cause), "{flags:?}: {}", outcome.stderr);
    }
}
