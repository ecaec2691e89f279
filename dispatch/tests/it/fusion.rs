//! Random small programs: whatever the passes make of one, its tapes give what the unfused graph gives.

use fastrand::Rng;
use hipc_dispatch::{DeviceKind, Sampling, Settings};
use hipc_ir::format::Format;

use crate::support::*;

/// Writes steps that each bind a new vector from earlier ones. Nothing jumps, so rounding cannot change a result much.
struct Writer {
    random: Rng,
    steps: Vec<String>,
    /// The length of `v<i>`.
    lengths: Vec<usize>,
}

impl Writer {
    fn pick(&mut self) -> (String, usize) {
        let at = self.lengths.len() - 1 - self.random.usize(..self.lengths.len().min(4));
        (format!("v{at}"), self.lengths[at])
    }

    fn length(&mut self) -> usize {
        self.random.choice([4, 6, 12, 32, 48, 64, 90, 600]).unwrap()
    }

    fn step(&mut self) {
        let n = self.lengths.len();
        let (a, len) = self.pick();
        let other = self.pick();
        let new = self.length();
        let twin = self
            .lengths
            .iter()
            .rposition(|&known| known == len && self.random.bool())
            .map_or(a.clone(), |at| format!("v{at}"));
        let half = len / 2;
        let map = |expression: String| format!(r#"Map(out: "v{n}", is: "{expression}")"#);
        let (step, len) = match self.random.usize(..16) {
            0..=2 => (
                format!(
                    r#"Linear(in: "{a}", out: "v{n}", weight: "w{n}", shape: "[{new}]", bias: {})"#,
                    self.random.bool()
                ),
                new,
            ),
            3 => (
                format!(
                    r#"Norm(in: "{a}", out: "v{n}", weight: "w{n}", offset: 1, center: {0}, bias: {0}, eps: 0.1)"#,
                    self.random.bool()
                ),
                len,
            ),
            4 => (
                map(format!(
                    "{}({a}) {} {twin}",
                    self.random.choice(["tanh", "sigmoid", "softplus", "erf", "sin", "abs"]).unwrap(),
                    self.random.choice(["+", "-", "*"]).unwrap()
                )),
                len,
            ),
            5 => (map(format!("max({a}, {twin}) * weight('w{n}', [{len}]) + sum({}) / {}", other.0, other.1)), len),
            6 => (map(format!("concat({a}[{half}:], {})", other.0)), half + other.1),
            7 => (
                map(format!(
                    "flat(softmax(reshape({a}, [2, {half}])) * reshape({a}, [2, {half}])[:, :1] + {a}[:{half}])"
                )),
                len,
            ),
            8 => (
                map(format!(
                    "flat(concat(sum(reshape({a}, [{half}, 2]), 0), largest(reshape({a}, [{half}, 2]), 0))) / {half}"
                )),
                4,
            ),
            9 => (
                format!(
                    r#"Rope(in: "{a}", out: "v{n}", freq: "frequencies(100, {})", adjacent: {})"#,
                    2 * self.random.usize(1..=half),
                    self.random.bool()
                ),
                len,
            ),
            10 => (format!(r#"Glu(in: "{a}", out: "v{n}", scope: "s{n}", width: {new}, act: "'silu'")"#), len),
            11 | 12 => {
                let kv = self.random.usize(1..3);
                let group = self.random.choice([1, 3, 18]).unwrap();
                let width = self.random.choice([8, 32, 40]).unwrap();
                let window = self.random.choice(["\"none\"", "1", "5"]).unwrap();
                let shape = format!("heads: {}, kv_heads: {kv}, head_dim: {width}, window: {window}", kv * group);
                (
                    format!(
                        r#"Attention(in: "{a}", out: "v{n}", scope: "s{n}", {shape}, freq: "frequencies(100, {width})", qk_norm: true)"#
                    ),
                    len,
                )
            }
            13 => {
                // Scores from a table are exact, so every executor chooses the same experts.
                let router = format!(
                    r#"Lookup(in: "token", out: "p", weight: "r{n}", shape: "[40, 5]"), TopK(in: "p", ids: "ids", count: 2)"#
                );
                let body = format!(r#"Glu(width: {}, act: "'gelu'", bias: {})"#, new.min(64), self.random.bool());
                (
                    format!(
                        r#"{router}, Experts(in: "{a}", out: "v{n}", scope: "s{n}", count: 5, ids: "ids", mix: "softmax(p)", steps: [{body}])"#
                    ),
                    len,
                )
            }
            14 => (
                format!(
                    r#"TopK(in: "reshape({a}, [2, {half}])", out: "best", ids: "ids", count: 2), {}"#,
                    map("flat(best)".into())
                ),
                4,
            ),
            _ => (map(format!("({a} if {a} > 0 else {a} / 3) + {twin}[[1, 0]][0]")), len),
        };
        // Halves must be whole.
        let odd = len % 2 == 1;
        self.steps.push(if odd { format!("{step}, {}", map(format!("concat(v{n}, 1)"))) } else { step });
        self.lengths.push(len + usize::from(odd));
    }
}

fn random_steps(seed: u64) -> String {
    let first = r#"Lookup(in: "token", out: "v0", weight: "table", shape: "[40, 32]"), Scale(in: "v0", by: 6)"#;
    let mut writer = Writer { random: Rng::with_seed(seed), steps: vec![first.into()], lengths: vec![32] };
    (0..writer.random.usize(2..12)).for_each(|_| writer.step());
    let ends: Vec<_> = (0..writer.random.usize(1..4)).map(|_| writer.pick().0).collect();
    format!(
        "{},\nLogits(in: \"concat(v{}, {}, v0)\")",
        writer.steps.join(",\n"),
        writer.lengths.len() - 1,
        ends.join(", ")
    )
}

fn check(device: DeviceKind, seed: u64, row_counts: &[usize]) {
    let steps = random_steps(seed);
    let model = program(&steps, Format::BF16);
    let tokens = tokens(&model, 18, seed);
    let width = model.graph.vocabulary();
    let expected = run(&model, DeviceKind::Reference, &tokens, 18);
    let mut engine = engine(&model, &Settings { poison: true, ..settings(device, 18) });
    let single = logits(&mut engine, &tokens, 1);
    let worst = errors(&single, &expected, 18)[17];
    assert!(worst < 0.03, "seed {seed}: {worst}\n{steps}");
    for &rows in row_counts {
        assert!(same_bits(&logits(&mut engine, &tokens, rows), &single), "seed {seed}: {rows} rows\n{steps}");
    }
    let sequence = engine.open(Sampling::GREEDY).unwrap();
    engine.feed(&sequence, &tokens).unwrap();
    let pruned = errors(&engine.logits().unwrap(), &expected[17 * width..], 1)[0];
    assert!(pruned < 0.03, "seed {seed}: {pruned} as a prefill\n{steps}");
}

#[test]
fn on_the_cpu() {
    (0..400).for_each(|seed| check(DeviceKind::Cpu, seed, &[5, 18]));
}

#[test]
fn on_a_gpu() {
    (0..16).for_each(|seed| check(gpu(), seed, &[9]));
}

#[test]
fn every_program_lowers_to_verified_gpu_tapes() {
    use hipc_dispatch::Target;
    use hipc_ir::tape::Key;
    for seed in 0..300 {
        let model = program(&random_steps(seed), hipc_arch::RANDOM_FORMATS[seed as usize % 7].1);
        let compiler = hipc_dispatch::Compiler::new(
            model.graph.clone(),
            &*model.weights,
            Target::Cuda(90),
            hipc_ir::lower::Options::default(),
        );
        for (rows, wanted) in [(1, 1), (2, 1), (256, 16)] {
            assert!(compiler.tape(Key::serving(rows, wanted, false)).is_ok(), "seed {seed}, {rows} rows");
        }
    }
}

#[test]
fn a_prologue_may_copy_a_view_of_an_earlier_epilogues_value() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[37, 32]"),
        Linear(in: "x", out: "gate", weight: "gate", shape: "[32]"), Map(out: "gated", is: "x * sigmoid(gate)"),
        Linear(in: "flat(reshape(gated, [4, 8])[:, 5:8])", out: "some", weight: "some", shape: "[37]"),
        Linear(in: "gated", out: "all", weight: "all", shape: "[37]"), Logits(in: "some + all")"#;
    let model = program(steps, hipc_ir::format::Format::BF16);
    crate::ranks::agrees_launch_by_launch("a view", &model, &settings(gpu(), 2));
}
