//! A fault in a program is shown where it is written.

use crate::support::{Outcome, Scratch, fixture, hipc};

/// Checks the user's program against its weights, after these replacements.
fn check_edited(edits: &[(&str, &str)]) -> Outcome {
    let own = Scratch::with(&["own"]);
    for (old, new) in edits {
        own.replace("program.ron", old, new);
    }
    hipc(&["check", &own.path("program.ron"), &fixture("llama")])
}

#[test]
fn broken_syntax() {
    check_edited(&[("Logits()", "Logits(,)")]).refuses(&["program.ron:16:", "not valid RON"]);
}

#[test]
fn independent_misspellings_come_together_with_suggestions() {
    let done = check_edited(&[("Head(", "Haed("), ("Norm(weight", "Norm(wieght")]);
    done.refuses(&["program.ron:14:9", "`Haed`", "did you mean `Head`?"]);
    done.refuses(&["program.ron:13:14", "`wieght`", "did you mean `weight`?"]);
}

#[test]
fn a_step_that_calls_itself() {
    check_edited(&[("Map(is: \"x * by\")", "Sharpen(by: \"by\")")])
        .refuses(&["program.ron:6:", "`Sharpen` calls itself"]);
}

#[test]
fn an_expansion_past_the_limit() {
    check_edited(&[("count: 3", "count: 1000000000")]).refuses(&["program.ron:10:", "at most", "1000000000"]);
}

#[test]
fn a_wrong_shape_shows_both_values_and_the_chain_of_calls() {
    let done = check_edited(&[("width: 96", "width: 97")]);
    done.refuses(&["model.layers.0.mlp.gate_proj.weight", "[96, 64]", "[97, 64]"]);
    done.refuses(&["blocks.ron:4:", "call of `Mlp`", "program.ron:11:", "call of `Block`"]);
}

#[test]
fn an_absent_program_or_library() {
    hipc(&["check", &fixture("own/nowhere.ron")]).refuses(&["nowhere.ron", "absent"]);
    check_edited(&[("blocks.ron", "bricks.ron")]).refuses(&["program.ron:4:", "bricks.ron"]);
}
