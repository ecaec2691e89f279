//! Expressions mean what they do in Python and numpy.

use hipc_ir::diagnostic::Report;

use crate::common::{compile, says};

/// A literal is computed during expansion and a weight by the graph's operations, so arrays are tried as both.
const SOURCES: [&str; 2] = ["reshape(range(6), [2, 3])", "weight('a', [2, 3])"];

/// The elements of an expression in which `a` is [[0, 1, 2], [3, 4, 5]] and `v` is its second row.
fn evaluate(source: &str, expression: &str) -> Result<Vec<f32>, Report> {
    let graph = compile(&format!(
        r#"Program(version: 1, safetensors: (model_types: [], config: {{"limits": "cfg.limits"}}), steps: [
            Map(out: "a", is: "{source}"),
            Map(out: "v", is: "a[1]"),
            Layers(count: 1, steps: [Map(is: "flat({expression})")]),
            Logits(in: "flat(token)"),
        ])"#
    ))?;
    Ok(graph.fold(graph.hidden[0], &|_| vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0]))
}

fn check(cases: &[(&str, &[f32])]) {
    for source in SOURCES {
        for &(expression, expected) in cases {
            let found = evaluate(source, expression).unwrap();
            let close = found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-6);
            assert!(close && found.len() == expected.len(), "`{expression}` of `{source}` is {found:?}");
        }
    }
}

#[test]
fn operators_bind_as_in_python() {
    check(&[
        ("1 + 2 * 3", &[7.0]),
        ("(1 + 2) * 3", &[9.0]),
        ("10 - 4 - 3", &[3.0]),
        ("24 / 4 / 2", &[3.0]),
        ("-2 ** 2", &[-4.0]),
        ("2 ** -1", &[0.5]),
        ("2 ** 3 ** 2", &[512.0]),
        ("2 * 7 % 4", &[2.0]),
        ("true or true and false", &[1.0]),
        ("not 1 == 2 and 1 + 1 < 3", &[1.0]),
        ("1 if false else 2 if true else 3", &[2.0]),
        ("2 not in [1, 2]", &[0.0]),
        ("'n{1 + 1}' == 'n2'", &[1.0]),
    ]);
}

#[test]
fn division_is_exact_and_floors_round_down() {
    check(&[
        ("7 / 2", &[3.5]),
        ("range(6 / 2)", &[0.0, 1.0, 2.0]),
        ("(2 ** 60 + 2) / 2 - 2 ** 59", &[1.0]),
        ("[-7 // 2, 7 // -2, 7.5 // 2]", &[-4.0, -4.0, 3.0]),
        ("[-7 % 3, 7 % -3, 7.5 % 2]", &[2.0, -2.0, 1.5]),
        ("-v // 2", &[-2.0, -2.0, -3.0]),
        ("-v % 3", &[0.0, 2.0, 1.0]),
    ]);
}

#[test]
fn infinity_as_transformers_writes_it_compares_as_a_number() {
    check(&[("limits[0] < 1e30", &[1.0]), ("limits[1] < 1e30", &[0.0]), ("limits[1] > 1e30", &[1.0])]);
}

#[test]
fn what_is_not_chosen_is_not_evaluated() {
    check(&[("1 if true else 1 / 0", &[1.0]), ("false and 1 / 0 > 0", &[0.0]), ("first(none, 0, 1 / 0)", &[0.0])]);
}

#[test]
fn arrays_broadcast() {
    check(&[
        ("a + v", &[3.0, 5.0, 7.0, 6.0, 8.0, 10.0]),
        ("a - a[:, :1]", &[0.0, 1.0, 2.0, 0.0, 1.0, 2.0]),
        ("v[:, none] * v[:2]", &[9.0, 12.0, 12.0, 16.0, 15.0, 20.0]),
        ("shape(a[:, none] + a)", &[2.0, 2.0, 3.0]),
        ("v >= 4", &[0.0, 1.0, 1.0]),
        ("a if a % 2 == 1 else -v", &[-3.0, 1.0, -5.0, 3.0, -4.0, 5.0]),
        ("min(max(a, 1), 4)", &[1.0, 1.0, 2.0, 3.0, 4.0, 4.0]),
        ("v ** 3", &[27.0, 64.0, 125.0]),
        ("2 ** v", &[8.0, 16.0, 32.0]),
    ]);
}

#[test]
fn arrays_are_sliced_gathered_and_joined() {
    check(&[
        ("a[-1, -2]", &[4.0]),
        ("a[:, 1]", &[1.0, 4.0]),
        ("a[:, 1:]", &[1.0, 2.0, 4.0, 5.0]),
        ("a[1:, :-1]", &[3.0, 4.0]),
        ("reshape(a, [3, 2])[:, 1]", &[1.0, 3.0, 5.0]),
        ("a[[1, 0]]", &[3.0, 4.0, 5.0, 0.0, 1.0, 2.0]),
        ("v[2 - a[0]]", &[5.0, 4.0, 3.0]),
        ("concat(v, [9], a[0, 1:])", &[3.0, 4.0, 5.0, 9.0, 1.0, 2.0]),
        ("concat(a[:, 2:], a[:, :2])", &[2.0, 0.0, 1.0, 5.0, 3.0, 4.0]),
    ]);
}

#[test]
fn folds_keep_their_axis() {
    check(&[
        ("sum(a)", &[3.0, 12.0]),
        ("sum(a, 0)", &[3.0, 5.0, 7.0]),
        ("shape(sum(a, 0))", &[1.0, 3.0]),
        ("largest(-a)", &[0.0, -3.0]),
        ("softmax(log(a + 1))", &[1.0 / 6.0, 2.0 / 6.0, 3.0 / 6.0, 4.0 / 15.0, 5.0 / 15.0, 6.0 / 15.0]),
        ("softmax(v * 1000)", &[0.0, 0.0, 1.0]),
    ]);
}

#[test]
fn functions_stay_finite_far_from_zero() {
    check(&[
        ("sigmoid((v - 4) * 1000)", &[0.0, 0.5, 1.0]),
        ("tanh((v - 4) * 1000)", &[-1.0, 0.0, 1.0]),
        ("softplus((v - 4) * 1000)", &[0.0, std::f32::consts::LN_2, 1000.0]),
        ("erf(v - 4)", &[-0.842_701, 0.0, 0.842_701]),
        ("sign(v - 4)", &[-1.0, 0.0, 1.0]),
    ]);
}

#[test]
fn meaningless_expressions_are_refused() {
    let cases = [
        ("1 / 0", "not a finite number"),
        ("range(7 / 2)", "found 3.5"),
        ("1 < 2 < 3", "`and` between two comparisons"),
        ("'one' + 1", "`+` needs numbers or arrays"),
        ("a + v[:2]", "[2, 3] and [2] do not broadcast"),
        ("a[2]", "an index below 2"),
        ("v[0, 0]", "too many indices"),
        ("v[:4]", "a bound of at most 3"),
        ("v[2:1]", "the slice 2:1 is empty"),
        ("v[[0, 3]]", "whole numbers below 3"),
        ("concat(a, v)", "differ before their last axis"),
        ("reshape(a, [4])", "cannot be reshaped to [4]"),
    ];
    for source in SOURCES {
        for (expression, cause) in cases {
            says(&evaluate(source, expression).unwrap_err().0, &[cause]);
        }
    }
}

#[test]
fn text_and_lists_are_indexed_and_counted_as_in_python() {
    check(&[
        ("len('M*é-')", &[4.0]),
        ("'M*é-'[2] == 'é' and 'M*é-'[-1] == '-'", &[1.0]),
        ("'M*M-'[1:3] == '*M' and len('M'[:0]) == 0", &[1.0]),
        ("count('M*M-'[:3], 'M')", &[2.0]),
        ("count([1, 2, 1][:0], 1)", &[0.0]),
        ("'*M' in 'M*M-' and 3 not in none", &[1.0]),
        ("transpose(a)", &[0.0, 3.0, 1.0, 4.0, 2.0, 5.0]),
        ("transpose(reshape(a, [3, 2, 1]))", &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]),
    ]);
}

#[test]
fn repeat_binds_its_index_only_while_it_runs() {
    let graph = compile(
        r#"Program(version: 1, safetensors: (model_types: []), steps: [
            Map(out: "i", is: "[100]"),
            Layers(count: 1, steps: [
                Map(is: "[0]"),
                Repeat(count: 3, index: "i", steps: [Repeat(count: "i", steps: [Map(is: "x + i")])]),
                Map(is: "x + i"),
            ]),
            Logits(in: "flat(token)"),
        ])"#,
    );
    let graph = graph.unwrap();
    assert_eq!(graph.fold(graph.hidden[0], &|_| Vec::new()), [105.0]);
}
