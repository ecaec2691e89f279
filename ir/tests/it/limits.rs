//! A program past a limit is refused, and the message gives the limit.

use hipc_ir::limits;
use hipc_ir::syntax::{File, Wanted};

use crate::common::{BLOCK, compile, compile_with, edited, refusal, says};

/// The program with more calls before its `Logits`.
fn with_calls(calls: &str) -> String {
    edited(&[("Logits()", &format!("{calls}, Logits()"))])
}

fn with_value(value: &str) -> String {
    with_calls(&format!("Map(out: \"y\", is: \"{value}\")"))
}

/// The program of size `limit` compiles, and the next larger one does not.
#[track_caller]
fn stops_at(limit: usize, message: &str, program: impl Fn(usize) -> String) {
    compile(&program(limit)).unwrap();
    says(&refusal(&program(limit + 1)), &[&message.replace('#', &limit.to_string())]);
}

#[test]
fn sizes_stop_exactly_at_their_limits() {
    stops_at(limits::FILE_BYTES, "is larger than # bytes", |bytes| BLOCK.to_owned() + &" ".repeat(bytes - BLOCK.len()));
    stops_at(limits::LAYERS, "a count of at most #", |count| edited(&[("count: 3", &format!("count: {count}"))]));
    stops_at(limits::ELEMENTS, "the limit of # elements", |len| edited(&[("\"[100]\"", &format!("\"[{len}]\""))]));
    stops_at(limits::RANK, "or # axes", |rank| with_value(&format!("reshape(token, {:?})", vec![1; rank])));
    stops_at(limits::TOP_K, "a count from 1 to #", |count| {
        with_calls(&format!("TopK(in: \"token * range(999)\", out: \"y\", ids: \"best\", count: {count})"))
    });
    stops_at(limits::HEAD_WIDTH, "a width of at most #", |width| edited(&[(", 32]", &format!(", {width}]"))]));
}

#[test]
fn nesting_is_bounded() {
    let wrapped = |open: &str, inner: &str, close: &str, depth| open.repeat(depth) + inner + &close.repeat(depth);
    let chain: String =
        (0..limits::CALL_NESTING).map(|at| format!("Step(name: \"S{at}\", steps: [S{}()]),", at + 1)).collect();
    let chain = format!("define: [{chain} Step(name: \"S{}\", steps: []),", limits::CALL_NESTING);
    let cases = [
        (with_calls(&wrapped("[", "", "]", limits::FILE_NESTING)), "brackets nest", limits::FILE_NESTING),
        (with_value(&wrapped("(", "x", ")", 10_000)), "expression nests", limits::EXPRESSION_NESTING),
        (with_value(&wrapped("", "x", " + x", 10_000)), "expression nests", limits::EXPRESSION_NESTING),
        (edited(&[("define: [", &chain), ("Logits()", "S0(), Logits()")]), "calls nest", limits::CALL_NESTING),
    ];
    for (text, what, limit) in cases {
        says(&refusal(&text), &[&format!("{what} more than {limit} deep")]);
    }
}

#[test]
fn expansion_is_bounded() {
    says(&refusal(&with_value("range(10 ** 15)")), &[&format!("more than {} operations", limits::WORK)]);
    let calls = "Map(is: \"sin(sin(sin(sin(x))))\"), ".repeat(limits::NODES / 4000) + "Gated(width";
    let text = edited(&[("count: 3", "count: 1000"), ("Gated(width", &calls)]);
    says(&refusal(&text), &[&format!("more than {} nodes", limits::NODES)]);
}

#[test]
fn an_endless_chain_of_libraries_is_refused() {
    let text = edited(&[("version: 1,", "version: 1, use: [\"a\"],")]);
    let result = compile_with(&text, &|_, wanted| {
        let (Wanted::Library(name) | Wanted::Parent(name)) = wanted;
        Ok(File {
            is_built_in: false,
            name: name.into(),
            text: format!("Library(version: 1, use: [\"{name}a\"], define: [])"),
        })
    });
    says(&result.unwrap_err().0, &[&format!("more than {} libraries", limits::LIBRARIES)]);
}

#[test]
fn a_window_as_long_as_any_sequence_is_no_window() {
    let kept =
        |window: usize| compile(&edited(&[("window: 8", &format!("window: {window}"))])).unwrap().caches[0].window;
    assert_eq!(kept(limits::CONTEXT - 1), Some(limits::CONTEXT - 1));
    assert_eq!(kept(limits::CONTEXT), None);
}
