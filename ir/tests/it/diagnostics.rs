//! What a person reads when a program is wrong.

use crate::common::{BLOCK, edited, refusal, says};

/// The report for an edited program, which must have exactly `errors` errors.
#[track_caller]
fn report(edits: &[(&str, &str)], errors: usize, facts: &[&str]) -> String {
    let report = refusal(&edited(edits));
    assert_eq!(report.lines().filter(|line| line.starts_with("error:")).count(), errors, "{report}");
    says(&report, facts);
    report
}

#[test]
fn misspelt_names_each_get_a_suggestion_in_one_run() {
    let edits = [
        ("Gated(width", "Gatde(width"),
        ("scale: 0.25", "scael: 0.25"),
        ("100, hidden", "100, hiden"),
        ("sigmoid", "sigmiod"),
    ];
    let facts = ["mean `Gated`?", "mean `scale`?", "mean `hidden`?", "mean `sigmoid`?"];
    insta::assert_snapshot!("misspelt_names", report(&edits, 4, &facts));
}

#[test]
fn independent_faults_of_expansion_come_in_one_run() {
    let edits = [("heads: 2,", "heads: \"5 / 2\","), ("cfg.ffn_size", "cfg.intermediate_size")];
    let facts = ["for `heads`, found 2.5", "the config has no `intermediate_size`"];
    insta::assert_snapshot!("independent_faults", report(&edits, 2, &facts));
}

#[test]
fn a_fault_shows_its_call_chain_and_the_value_found() {
    let edits = [
        ("Gated(width: \"ffn\")", "Outer(size: \"ffn\")"),
        (
            "define: [",
            "define: [\n        Step(name: \"Outer\", params: {\"size\": Int}, steps: [Gated(width: \"size - 100\")]),",
        ),
    ];
    let facts = ["found [-4]", "`width` is -4", "in this call of `Gated`", "in this call of `Outer`", "block.ron:21:"];
    insta::assert_snapshot!("call_chain", report(&edits, 2, &facts));
}

#[test]
fn a_fault_in_every_layer_is_shown_once() {
    // The queries do not feed the residual, so every layer goes on to meet the same fault.
    let edits = [("count: 3", "count: 28"), ("Map(is: \"x + a\")", "Map(out: \"spare\", is: \"x + q\")")];
    insta::assert_snapshot!(
        "every_layer",
        report(&edits, 1, &["[64] and [2, 32] do not broadcast", "first in layer 0"])
    );
}

#[test]
fn a_step_that_calls_itself_is_refused() {
    let edits = [("Map(is: \"x + f\")", "If(when: false, then: [Gated(width: 1)])")];
    insta::assert_snapshot!("calls_itself", report(&edits, 1, &["`Gated` calls itself"]));
}

#[test]
fn steps_that_call_each_other_are_refused() {
    let edits = [("Map(is: \"x + f\")", "Mixer(heads: 1)"), ("Map(is: \"x + a\")", "Gated(width: 1)")];
    insta::assert_snapshot!("call_each_other", report(&edits, 1, &["calls itself", "through this call"]));
}

#[test]
fn another_version_is_the_only_error() {
    let edits = [("version: 1", "version: 2"), ("Logits()", "NewInVersionTwo()")];
    insta::assert_snapshot!("wrong_version", report(&edits, 1, &["expected version 1", "found `2`"]));
}

#[test]
fn a_byte_order_mark_and_crlf_move_no_error() {
    let broken = BLOCK.replace("sigmoid", "sigmiod");
    for text in [format!("\u{feff}{broken}"), broken.replace('\n', "\r\n"), broken] {
        says(&refusal(&text), &["block.ron:22:29"]);
    }
}

#[test]
fn each_fault_names_its_cause() {
    let cases = [
        ("Logits(),", "", "never reaches `Logits`"),
        ("Logits(),", "Logits(), Logits(),", "has reached `Logits` already"),
        ("Logits(),", "Logits(", "this is not valid RON"),
        ("heads: 2, ", "", "`Mixer` needs `heads`"),
        ("heads: 2,", "heads: 2, heads: 2,", "`heads` is given twice"),
        ("heads: 2,", "heads: true,", "expected a whole number for `heads`, found `true`"),
        ("\"width\": Int", "\"width\": Itn", "did you mean `Int`?"),
        ("frequencies(32)", "frequencies(32, 1)", "takes at most 1 argument(s), not 2"),
        ("10000 **", "frequencies(width) **", "`frequencies` calls itself"),
        ("frequencies(32)", "frequencies(34)", "17 frequencies rotate 34 elements, but a head has 32"),
        ("CacheWrite(cache: \"kv\"", "CacheWrite(cache: \"kw\"", "did you mean `kw`?"),
        ("[heads, 32]", "[heads, 64]", "needs a multiple of 1 heads of width 32"),
        ("weight: \"head\"", "weight: \"norm\"", "`norm` is used with the shape [100, 64]"),
        ("x + a", "x + cfg.bias", "only a container's `config` and `require` see `cfg`"),
        ("config: {", "require: [\"hidden < 10\"], config: {", "`hidden` is 64, from `cfg.hidden_size`"),
        ("version: 1,", "version: 1, use: [\"extra.ron\"],", "cannot use `extra.ron`"),
    ];
    for (from, to, cause) in cases {
        says(&refusal(&edited(&[(from, to)])), &[cause, "block.ron:"]);
    }
}
