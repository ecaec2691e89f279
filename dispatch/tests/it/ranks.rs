//! Models whose every layer is cut among several ranks. The CPU runs most of these, since it compiles nothing.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hipc_arch::{Checkpoint, Model, RANDOM_FORMATS, programs};
use hipc_dispatch::{Compiler, DeviceKind, Error, Sampling, Settings, Target, Want, shadow};
use hipc_ir::TensorId;
use hipc_ir::format::{Format, Row, Weights};
use hipc_ir::graph::shard::{RankWeights, Repeat};
use hipc_ir::lower::Options;
use hipc_ir::primitive::collective::Kind;
use hipc_ir::tape::{Key, Kv};

use crate::cards::chat;
use crate::self_check::passes;
use crate::support::*;

/// NCCL takes no two ranks on one GPU, so with fewer than four the emulated ones serve.
pub fn gpu_for_ranks() -> DeviceKind {
    let has_four = gpu() == DeviceKind::Cuda && hipc_dispatch::health::gpus().unwrap() >= 4;
    if has_four { DeviceKind::Cuda } else { DeviceKind::Emulated }
}

pub fn on_ranks(device: DeviceKind, ranks: usize, context: usize) -> Settings {
    let mut settings = settings(device, context);
    settings.lowering.ranks = ranks;
    settings
}

fn sharded(model: &Model, ranks: usize) -> Compiler {
    Compiler::new(model.graph.clone(), &*model.weights, Target::Cuda(90), Options { ranks, ..Options::default() })
}

/// The kinds of the collectives of one decoded token.
fn collectives(model: &Model, ranks: usize) -> Vec<Kind> {
    let tape = sharded(model, ranks).tape(Key::serving(1, 1, false)).unwrap();
    tape.meetings().iter().map(|meeting| meeting.kind).collect()
}

/// The settings' context says how many tokens run.
#[track_caller]
pub fn agrees_launch_by_launch(name: &str, model: &Model, settings: &Settings) {
    let ranks = settings.lowering.ranks;
    let text = tokens(model, settings.context, 1);
    let mut reference = engine(model, &Settings::new(DeviceKind::Reference, text.len()));
    let steps = Vec::from_iter(text.chunks(text.len() - 1).map(|tokens| (tokens, Want::All)));
    let compared = shadow(&mut engine(model, settings), &mut reference, &steps, &|_| {}).unwrap();
    assert!(compared.iter().any(|found| found.node == model.graph.logits() && !found.sampled), "{name} on {ranks}");
    for found in compared {
        assert!(found.error <= 4.0 * found.noise, "{name} on {ranks}: {found:?}, {}", model.graph.describe(found.node));
    }
}

#[test]
fn every_family_gives_the_logits_of_the_reference() {
    const LENGTH: usize = 6;
    for (nth, (name, model)) in seeded_families("f32").into_iter().enumerate() {
        let text = tokens(&model, LENGTH, 1);
        let ranks = 2 + nth % 3;
        let [expected, found] = [DeviceKind::Reference, DeviceKind::Cpu].map(|device| {
            let mut settings = on_ranks(device, ranks, LENGTH);
            settings.lowering.kv = Some(Kv::F32);
            logits(&mut engine(&model, &settings), &text, 4)
        });
        let worst = errors(&found, &expected, LENGTH)[LENGTH - 1];
        assert!(worst < 1e-3, "{name} on {ranks}: {worst}");
    }
}

#[test]
fn ranks_on_a_gpu_agree_with_the_reference_and_with_their_graphs() {
    for (config, format, ranks) in [("llama", "bf16", 4), ("gemma4-moe", "q4_0", 2), ("qwen4", "bf16", 2)] {
        let model = in_format(built_in(config), format);
        let settings = on_ranks(gpu_for_ranks(), ranks, 5);
        agrees_launch_by_launch(config, &model, &settings);
        let text = tokens(&model, 5, 2);
        let direct = logits(&mut engine(&model, &Settings { poison: true, ..settings.clone() }), &text, 4);
        assert!(same_bits(&logits(&mut engine(&model, &settings), &text, 4), &direct), "{config}");
    }
}

/// An MLP that no library has, with three blocks of 256 columns.
fn own_step(format: Format) -> Model {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[37, 256]"),
        Linear(in: "x * 16", out: "both", weight: "in", shape: "[768, 2]"),
        Linear(in: "flat(tanh(both[:, 0]) * cos(both[:, 1]))", out: "y", weight: "out", shape: "[256]", bias: true),
        Linear(in: "x + y", out: "scores", weight: "head", shape: "[37]"), Logits(in: "scores")"#;
    program(steps, format)
}

#[test]
fn a_step_of_ones_own_shards_in_every_format() {
    for (name, format) in RANDOM_FORMATS {
        let model = own_step(format);
        for ranks in [2, 3, 5] {
            agrees_launch_by_launch(name, &model, &on_ranks(DeviceKind::Cpu, ranks, 3));
            assert_eq!(collectives(&model, ranks), [Kind::AllReduce, Kind::AllReduce, Kind::AllGather], "{name}");
        }
    }
}

#[test]
fn groups_that_do_not_divide_are_repeated_and_reported() {
    let model = own_step(random_format("q4_k"));
    let repeats = |ranks| {
        let all = sharded(&model, ranks).repeats().unwrap();
        let of_the_mlp = all.into_iter().map(|repeat| (model.graph.tensors[repeat.tensor].name.as_str(), repeat.cause));
        Vec::from_iter(of_the_mlp.filter(|(name, _)| ["in", "out"].contains(name)))
    };
    assert_eq!(repeats(3), []);
    assert_eq!(repeats(2), [("in", Repeat::SharedRows), ("out", Repeat::SharedColumns)]);
}

#[test]
fn a_layer_has_the_fewest_collectives() {
    // Beside two layers, the embedding has one sum, and the logits are gathered. Gemma's mixture norms its two branches apart.
    for (geometry, for_each_layer) in
        [("gemma4-12b", 2), ("qwen35-27b", 2), ("qwen35-35b-a3b", 2), ("gemma4-26b-a4b", 3)]
    {
        let mut expected = vec![Kind::AllReduce; 1 + 2 * for_each_layer];
        expected.push(Kind::AllGather);
        assert_eq!(collectives(&cut_down(geometry, "bf16"), 4), expected, "{geometry}");
    }
    // Its attention and its MLP run side by side, and so share a sum.
    let checkpoint =
        Checkpoint::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../programs/cases/models/cohere/config.json"))
            .unwrap();
    let parallel = Model::bind(&programs::choose(&checkpoint, &[]).unwrap().1, &checkpoint).unwrap();
    assert_eq!(collectives(&parallel, 2).len(), parallel.graph.hidden.len() + 2);
}

/// One layer of attention at a real width, whose steps before the cache are given. They make `q`, `k` and `v`.
fn attention_after(steps: &str) -> Model {
    let layer = format!(
        r#"{steps}, CacheWrite(cache: "kv", keys: "k", values: "v"), Attend(in: "q", out: "a", cache: "kv", scale: 0.1),
        Linear(in: "flat(a)", out: "y", weight: "o", shape: "[512]"), Linear(in: "x + y", out: "m", weight: "up", shape: "[2048]"),
        Linear(in: "tanh(m)", out: "z", weight: "down", shape: "[512]"), Map(out: "x", is: "x + y + z")"#
    );
    let steps = format!(
        r#"Lookup(in: "token", out: "x", weight: "table", shape: "[32, 512]"), Layers(count: 1, scope: "{{layer}}", steps: [{layer}]),
        Linear(weight: "head", shape: "[32]"), Logits()"#
    );
    program(&steps, Format::BF16)
}

#[test]
fn a_packed_projection_with_one_kv_head_needs_no_collective_of_its_own() {
    let model = attention_after(
        r#"Linear(in: "x", out: "all", weight: "qkv", shape: "[10, 64]"),
        Map(out: "q", is: "all[:8]"), Map(out: "k", is: "all[8:9]"), Map(out: "v", is: "all[9:]")"#,
    );
    assert_eq!(collectives(&model, 4).len(), 2 + 2);
    agrees_launch_by_launch("packed", &model, &on_ranks(DeviceKind::Cpu, 4, 3));
}

#[test]
fn a_large_matrix_is_cut_even_if_a_norm_needs_all_of_its_result() {
    let model = attention_after(
        r#"Linear(in: "x", out: "q", weight: "q", shape: "[512]"), Map(out: "q", is: "reshape(q / largest(abs(q)), [8, 64])"),
        Linear(in: "x", out: "k", weight: "k", shape: "[8, 64]"), Linear(in: "x", out: "v", weight: "v", shape: "[8, 64]")"#,
    );
    assert!(sharded(&model, 4).repeats().unwrap().is_empty());
}

#[test]
fn kv_heads_are_repeated_only_where_they_are_too_few() {
    let model = cut_down("qwen35-27b", "bf16");
    assert_eq!(model.graph.caches[0].heads, 4);
    for (ranks, heads) in [(2, 2), (4, 1), (8, 1)] {
        let compiler = sharded(&model, ranks);
        assert_eq!(compiler.tape_graph().caches[0].heads, heads);
        let repeated =
            Vec::from_iter(compiler.repeats().unwrap().iter().map(|repeat| &model.graph.tensors[repeat.tensor].name));
        assert_eq!(
            repeated.iter().filter(|name| name.ends_with("k_proj") || name.ends_with("v_proj")).count(),
            repeated.len()
        );
        assert_eq!(repeated.is_empty(), ranks <= 4, "{repeated:?}");
    }
}

/// Weights that tell of each row that is read.
struct Watched<F> {
    weights: Arc<dyn Weights>,
    on_read: F,
}

impl<F: Fn(TensorId, usize) + Send + Sync> Weights for Watched<F> {
    fn format(&self, tensor: TensorId) -> Format {
        self.weights.format(tensor)
    }

    fn read(&self, tensor: TensorId, row: usize, out: &mut Row) {
        (self.on_read)(tensor, row);
        self.weights.read(tensor, row, out);
    }
}

#[test]
fn a_rank_reads_only_its_own_rows() {
    let model = own_step(Format::BF16);
    let matrix = TensorId(model.graph.tensors.iter().position(|tensor| tensor.name == "in").unwrap());
    let sharded = sharded(&model, 4).sharded.unwrap();
    let read = Arc::new(Mutex::new(BTreeSet::new()));
    let noted = read.clone();
    let whole = Arc::new(Watched {
        weights: model.weights.clone(),
        on_read: move |_, row| _ = noted.lock().unwrap().insert(row),
    });
    RankWeights { sharded: sharded.clone(), rank: 1, whole }.values(matrix, &sharded.graph.tensors[matrix]);
    assert_eq!(*read.lock().unwrap(), BTreeSet::from_iter(384..768));
}

#[test]
fn drafts_and_saved_prefixes_change_no_reply() {
    // With more than two ranks, only `exact` fixes the order of a sum.
    let ways = [(DeviceKind::Cpu, 2, false), (DeviceKind::Cpu, 3, true)];
    let cases = DRAFTERS.into_iter().flat_map(|drafted| ways.map(|way| (drafted, way)));
    for ((target, drafter), (device, ranks, exact)) in cases.chain([(DRAFTERS[1], (gpu_for_ranks(), 4, true))]) {
        let mut settings = on_ranks(device, ranks, 40);
        settings.lowering.exact = exact;
        let (expected, _) = chat(&built_in(target), &settings);
        let (found, accepted) = chat(&drafted(target, drafter), &settings);
        assert!(found == expected && accepted > 0, "{drafter} on {ranks} of {device:?}");
    }
}

#[test]
fn each_rank_passes_the_self_check() {
    passes("two ranks", &built_in("gemma4-moe"), 4, 0, |settings| {
        settings.device = gpu_for_ranks();
        settings.lowering.ranks = 2;
    });
}

/// The errors of two batches in turn, where the last rank meets `fault` in the first. The CPU looks tokens up as it runs.
fn errors_after(fault: impl Fn() + Send + Sync + 'static, timeout: Duration) -> [String; 2] {
    let model = own_step(Format::BF16);
    let is_running = Arc::new(AtomicBool::new(false));
    let has_started = is_running.clone();
    let on_read = move |_, row| _ = (row == 36 && has_started.load(Relaxed)).then(&fault);
    let model = Model { weights: Arc::new(Watched { weights: model.weights.clone(), on_read }), ..model };
    let mut engine = engine(&model, &Settings { collective_timeout: timeout, ..on_ranks(DeviceKind::Cpu, 2, 4) });
    let sequence = engine.open(Sampling::GREEDY).unwrap();
    is_running.store(true, Relaxed);
    [36, 0].map(|token| match engine.feed(&sequence, &[token]) {
        Err(Error::Device(cause)) => cause,
        other => panic!("{other:?}"),
    })
}

#[test]
fn a_rank_that_fails_ends_the_batch_at_once() {
    let [first, later] = errors_after(|| panic!("planted"), Duration::from_secs(3600));
    assert!(first.starts_with("rank 1: "), "{first}");
    assert_eq!(later, format!("load the model again, after this: {first}"));
}

#[test]
fn a_rank_that_never_comes_ends_the_batch_in_time() {
    let [first, later] = errors_after(
        || loop {
            std::thread::park()
        },
        Duration::from_secs(1),
    );
    assert_eq!(first, "rank 0: a collective did not finish within 1s (--collective-timeout)");
    assert!(later.ends_with(&first));
}
