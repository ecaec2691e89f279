//! What the general forms of the primitives refuse, and that a program which does not use one does not pay for it.

use hipc_ir::tape::Work;

use crate::common::{SM_90, compile, refusal, rows, says, tape};

/// A program in which `q` is `[4, 32]`, and the cache `kv` has two heads.
fn with_cache(steps: &str) -> String {
    format!(
        r#"Program(version: 1, safetensors: (model_types: []), steps: [
            Lookup(in: "token", out: "q", weight: "table", shape: "[8, 128]"),
            Map(out: "q", is: "reshape(q, [4, 32])"),
            CacheWrite(cache: "kv", keys: "q[:2]", values: "q[2:]"),
            {steps},
            Logits(in: "flat(q)")])"#
    )
}

#[test]
fn a_score_that_changes_nothing_leaves_the_kernel_as_it_is() {
    let source = |score: &str| {
        let graph = compile(&with_cache(&format!(r#"Attend(in: "q", cache: "kv", scale: 1, {score})"#))).unwrap();
        let tape = tape(&graph, SM_90, rows(1));
        let attention = tape.kernels.iter().position(|kernel| matches!(kernel.work, Work::Attend(_))).unwrap();
        tape.builds[attention].source.clone()
    };
    assert_eq!(source(r#"score: "1 * score if true else 0""#), source(""));
    assert_ne!(source(r#"score: "2 * score""#), source(""));
}

#[test]
fn a_form_that_no_kernel_has_is_refused() {
    let cases = [
        (r#"Attend(in: "q", cache: "kv", scale: 1, score: "score * q[0]")"#, "expected one number"),
        (r#"Attend(in: "q", cache: "kv", scale: 1, score: "sum(score * q[0])")"#, "arithmetic on single numbers"),
        (r#"Attend(in: "q", cache: "kv", scale: "score")"#, "there is no name `score`"),
        (r#"CacheWrite(cache: "kv", keys: "q")"#, "either `values` or `value_width`"),
        (r#"CacheWrite(cache: "kv", keys: "q", value_width: 33)"#, "a width of at most 32"),
        (
            r#"CacheWrite(cache: "kv", keys: "q", value_width: 0), Attend(in: "q", cache: "kv", scale: 1)"#,
            "has no values",
        ),
        (
            r#"CacheWrite(cache: "kv", keys: "q", values: "q", every: 2), Attend(in: "q", cache: "kv", scale: 1, window: 3)"#,
            "no cache that has `every`",
        ),
        (r#"ChooseKeys(in: "q", cache: "kv", count: 2)"#, "2 of keys cannot make 1 choices"),
        (r#"ChooseKeys(in: "q", cache: "kv", count: 2, choices: 2, first: 2, last: 1)"#, "2 and 1 are forced"),
        (r#"ChooseKeys(in: "q", cache: "kv", count: 2, choices: 2, among: "q")"#, "`among` takes what"),
        (r#"Linear(in: "q", weight: "w", shape: "[3, 8]", grouped: true)"#, "not [4, 32] to [3, 8]"),
        (r#"Linear(in: "q[0]", out: "q", weight: "w", shape: "[8]", transposed: true)"#, "goes with `grouped`"),
        (r#"Recurrence(in: "q", keys: "q", values: "q[:3]", log_decay: "q")"#, "where n divides heads"),
        (r#"Recurrence(in: "q", keys: "q", values: "q", log_decay: "q[0]")"#, "expected [4], [4, 32] or [4, 1, 32]"),
        (
            r#"Recurrence(in: "q", keys: "q", values: "q", log_decay: "q[:, none]", beta: "q[:, 0]")"#,
            "by head or by key",
        ),
        (
            r#"Recurrence(in: "q", keys: "q", values: "q", log_decay: "q[:, none]", rate: "q[:, none] * q[:, :, none]")"#,
            "weights alone",
        ),
        (
            r#"Experts(in: "q", count: 2, ids: "[0, 1]", each: true, steps: [])"#,
            "2 ids, but the input has the shape [4, 32]",
        ),
    ];
    for (steps, cause) in cases {
        says(&refusal(&with_cache(steps)), &[cause]);
    }
}
