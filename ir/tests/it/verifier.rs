//! Each rule rejects a tape that was sound until one thing in it changed.

use hipc_ir::backend::Geometry;
use hipc_ir::format::{Code, Float, Format, Quantized, Scale};
use hipc_ir::graph::Graph;
use hipc_ir::lower::{Options, Placement};
use hipc_ir::primitive::attend::Output;
use hipc_ir::primitive::linear::Matmul;
use hipc_ir::primitive::program::{Source, Store};
use hipc_ir::tape::{
    ALIGNMENT, Access, Allocated, Buffer, Domain, Fault, Faults, Kernel, Key, Kv, Operand, Param, Place, Rule, Tape,
    Type, Verified, Work,
};
use hipc_ir::{BufferId, CacheId, DeviceId, KernelId, NodeId};
use hipc_kernels::Target;

use crate::common::{BLOCK, MIXTURE, SM_90, all_bf16, compile, edited, rows, tape, tape_on};

/// The first launches of the tape at four rows.
const EMBED: usize = 0;
const QKV: usize = 1;
const CACHE_WRITE: usize = 2;
const ATTEND: usize = 3;
const MERGE: usize = 4;

fn verify(tape: Tape, graph: &Graph, formats: &[Format], options: Options) -> Result<Verified, Faults> {
    tape.verify(graph, Allocated { formats, caches: &options.cache_shapes(graph) })
}

fn faults_of(graph: &Graph, tape: Tape) -> Vec<Fault> {
    verify(tape, graph, &all_bf16(graph), Options::default()).expect_err("the damaged tape was accepted").0
}

fn faults(damage: impl FnOnce(&mut Tape)) -> Vec<Fault> {
    let graph = compile(BLOCK).unwrap();
    let mut tape = tape(&graph, SM_90, rows(4));
    damage(&mut tape);
    faults_of(&graph, tape)
}

#[track_caller]
fn assert_among(faults: &[Fault], rule: Rule, reason: &str) {
    assert!(faults.iter().any(|fault| fault.rule == rule && fault.reason.contains(reason)), "{faults:#?}");
}

#[track_caller]
fn rejects(rule: Rule, reason: &str, damage: impl FnOnce(&mut Tape)) {
    assert_among(&faults(damage), rule, reason);
}

fn kernel_of(tape: &mut Tape, launch: usize) -> &mut Kernel {
    let id = tape.launches[launch].kernel;
    &mut tape.kernels[id]
}

/// The first of a launch's parameters with this access.
fn param(tape: &Tape, launch: usize, access: Access) -> usize {
    tape.kernels[tape.launches[launch].kernel].params.iter().position(|param| param.access == access).unwrap()
}

fn buffer(tape: &mut Tape, launch: usize, access: Access) -> &mut Buffer {
    let id = tape.launches[launch].args[param(tape, launch, access)];
    &mut tape.buffers[id]
}

fn geometry_of(tape: &mut Tape, launch: usize) -> &mut Option<Geometry> {
    &mut tape.builds[tape.launches[launch].kernel.0].geometry
}

#[test]
fn every_tape_of_a_family_passes() {
    let graph = compile(BLOCK).unwrap();
    for target in [Target::Cpu, Target::Cuda(80), SM_90] {
        for key in Key::family(512) {
            assert!(verify(tape(&graph, target, key), &graph, &all_bf16(&graph), Options::default()).is_ok());
            assert_eq!(tape(&graph, target, Key { hidden: true, ..key }).hidden.len(), 3);
        }
    }
}

#[test]
fn every_fault_is_reported_with_its_own_reason() {
    let faults = faults(|tape| {
        tape.launches[EMBED].overlaps = true;
        buffer(tape, QKV, Access::Write).rows = 3;
        let Work::Attend(attend) = &mut kernel_of(tape, ATTEND).work else { panic!("not an attention") };
        attend.window = Some(9);
        let Output::Split(split) = &mut attend.output else { panic!("not split") };
        split.partials = Operand::new(0);
    });
    let found = Vec::from_iter(faults.iter().map(Fault::to_string)).join("\n");
    insta::assert_snapshot!(found, @r"
    launch 0 breaks the rule EarlyRead: it cannot overlap what comes before it
    launch 1 breaks the rule Bounds: t5 has room for 3 rows, of 4
    launch 2 breaks the rule Bounds: t5 has room for 3 rows, of 4
    launch 3 breaks the rule Kernel: in `attend`, it sees more keys than the 8 that the cache keeps
    launch 3 breaks the rule Kernel: in `attend`, `partials` is declared as Read, but used as Write
    launch 3 breaks the rule Kernel: in `attend`, `partials` is bf16[2x32], not words
    launch 4 breaks the rule Kernel: no attention has laid t15 out as this merge reads it
    launch 13 breaks the rule Kernel: no attention has laid t36 out as this merge reads it
    ");
}

#[test]
fn signature() {
    rejects(Rule::Signature, "do not match", |tape| tape.launches[QKV].args.truncate(1));
    rejects(Rule::Signature, "no kernel", |tape| tape.launches[QKV].kernel = KernelId(usize::MAX));
    rejects(Rule::Signature, "no device 1", |tape| tape.launches[QKV].device = DeviceId(1));
    rejects(Rule::Signature, "is u32[1], not bf16[64]", |tape| tape.launches[QKV].args[0] = tape.tokens.unwrap());
    rejects(Rule::Signature, "has a buffer", |tape| tape.launches[QKV].args[0] = BufferId(usize::MAX));
    rejects(Rule::Signature, "has the output", |tape| tape.logits = BufferId(usize::MAX));
    rejects(Rule::Signature, "in its place", |tape| buffer(tape, QKV, Access::ReadEarly).place = Place::Arena(0));
    rejects(Rule::Signature, "in its place", |tape| {
        let constant = tape.buffers.iter_mut().find(|buffer| matches!(buffer.place, Place::Constant(_))).unwrap();
        constant.place = Place::Constant(NodeId(0));
    });
}

#[test]
fn devices() {
    let graph = compile(BLOCK).unwrap();
    let placement = Placement { main_layers: Some(1), ..Placement::default() };
    let whole = tape_on(&graph, &all_bf16(&graph), &[SM_90, Target::Cpu], placement, rows(4));
    let transfer = whole.launches.iter().position(|launch| whole.kernels[launch.kernel].work.name() == "send").unwrap();
    let rejects = |rule, reason, damage: &dyn Fn(&mut Tape)| {
        let mut tape = whole.clone();
        damage(&mut tape);
        assert_among(&faults_of(&graph, tape), rule, reason);
    };
    rejects(Rule::Signature, "on another device", &|tape| buffer(tape, QKV, Access::Write).device = DeviceId::MAIN);
    rejects(Rule::Signature, "the device that has it", &|tape| {
        buffer(tape, transfer, Access::Read).device = DeviceId::MAIN
    });
    rejects(Rule::Kernel, "built for cpu, and its device is sm_90", &|tape| tape.launches[QKV].device = DeviceId::MAIN);
}

#[test]
fn kernel() {
    rejects(Rule::Kernel, "in `rows`, value", |tape| {
        let Work::Rows(program) = &mut kernel_of(tape, EMBED).work else { panic!("not a row kernel") };
        program.values.last_mut().unwrap().len += 1;
    });
    rejects(Rule::Kernel, "in `matmul`, `output` is f32[64], not f32[32]", |tape| {
        let Work::Matmul(matmul) = &mut kernel_of(tape, QKV).work else { panic!("not a matmul") };
        matmul.parts[0].weight = matmul.parts[1].weight;
    });
    rejects(Rule::Kernel, "has no epilogues", |tape| tape.devices[0].matmuls.epilogue_nodes = 0);
    rejects(Rule::Kernel, "declared, and never used", |tape| {
        let logits = tape.logits;
        let ty = tape.buffers[logits].ty;
        kernel_of(tape, EMBED).params.push(Param { ty, access: Access::Write });
        tape.launches[EMBED].args.push(logits);
        tape.launches[EMBED].starts.push(0);
    });
}

#[test]
fn format() {
    let graph = compile(BLOCK).unwrap();
    let sound = tape(&graph, SM_90, rows(4));
    let halves = vec![Format::Float(Float::F16); graph.tensors.len()];
    let faults = verify(sound.clone(), &graph, &halves, Options::default()).unwrap_err().0;
    assert_among(&faults, Rule::Format, "is read as bf16[64x64], but `layers.0.q` is f16[64x64]");

    let plain = Quantized {
        code: Code::Int { bits: 4, zero: 8 },
        group: 32,
        scale: Scale::E8M0,
        bias: false,
        row_scale: false,
    };
    for (odd, reason) in [
        (Quantized { code: Code::Int { bits: 7, zero: 0 }, ..plain }, "codes of 7 bits"),
        (Quantized { group: 48, ..plain }, "groups of 48"),
        (Quantized { code: Code::NonLinear, group: 16, ..plain }, "in groups of 16"),
        (Quantized { scale: Scale::Nested, ..plain }, "not whole blocks of 256"),
    ] {
        let mut tape = sound.clone();
        let Type::Matrix(matrix) = &mut buffer(&mut tape, QKV, Access::ReadEarly).ty else { panic!("not a matrix") };
        matrix.format = Format::Quantized(odd);
        assert_among(&faults_of(&graph, tape), Rule::Format, reason);
    }
}

#[test]
fn geometry() {
    let changed = |reason: &str, change: fn(&mut Geometry)| {
        rejects(Rule::Geometry, reason, |tape| change(geometry_of(tape, QKV).as_mut().unwrap()));
    };
    changed("2048 threads", |geometry| geometry.threads = 2048);
    changed("232449 bytes of shared memory, and sm_90 has 232448", |geometry| geometry.shared_bytes = (227 << 10) + 1);
    changed("0 blocks along x", |geometry| geometry.grid[0] = 0);
    changed("65536 blocks along y", |geometry| geometry.grid[1] = 1 << 16);
    rejects(Rule::Geometry, "has no geometry", |tape| *geometry_of(tape, QKV) = None);
    rejects(Rule::Geometry, "does not launch it as blocks", |tape| tape.devices[0].blocks = None);
}

#[test]
fn fetched_inputs() {
    let ngrams = r#"NgramLookup(out: "n", weight: "grams", shape: "[1, 8, 64]", longest: 2, heads: 1, boundary: 0,
        multipliers: "m", sizes: "s", offsets: "o"), Map(is: "x + flat(n)"), Norm(weight: "norm")"#;
    let graph = compile(&edited(&[(r#"Norm(weight: "norm")"#, ngrams)])).unwrap();
    let mut tape = tape(&graph, Target::Cpu, rows(1));
    for kernel in &mut tape.kernels {
        let Work::Rows(program) = &mut kernel.work else { continue };
        for value in program.values.iter_mut().filter(|value| value.source == Source::Fetched(0)) {
            value.source = Source::Fetched(1);
        }
    }
    assert_among(&faults_of(&graph, tape), Rule::RowTable, "64 fetched floats are read from 1, but a row has 64");
}

#[test]
fn the_samplers_writes() {
    rejects(Rule::RowTable, "later launches read it", |tape| tape.launches.push(tape.launches[EMBED].clone()));
    rejects(Rule::RowTable, "no sampler", |tape| _ = tape.launches.pop());
    rejects(Rule::RowTable, "does not write the tokens", |tape| tape.tokens = Some(tape.logits));
    rejects(Rule::RowTable, "does not read the logits", |tape| tape.logits = tape.tokens.unwrap());
    rejects(Rule::RowTable, "the table's sets of tokens", |tape| {
        let Work::Sample(sample) = &mut tape.kernels.last_mut().unwrap().work else { panic!("not a sampler") };
        sample.vocabulary += 32;
    });
}

#[test]
fn written_before_read() {
    rejects(Rule::WrittenBeforeRead, "no earlier launch", |tape| _ = tape.launches.remove(QKV));
    rejects(Rule::WrittenBeforeRead, "no earlier launch", |tape| tape.launches.swap(CACHE_WRITE, ATTEND));
    rejects(Rule::WrittenBeforeRead, "the output", |tape| _ = tape.launches.pop());
    // A tap needs every row, and logits are written for the wanted ones alone.
    rejects(Rule::WrittenBeforeRead, "the output", |tape| tape.hidden.push(tape.logits));
}

#[test]
fn bounds() {
    rejects(Rule::Bounds, "room for 3 rows", |tape| buffer(tape, QKV, Access::Write).rows = 3);
    rejects(Rule::Bounds, "is for 8 rows, and the tape has 4", |tape| kernel_of(tape, EMBED).rows = 8);
    rejects(Rule::Bounds, "past the arena", |tape| tape.arena_bytes -= ALIGNMENT);
    rejects(Rule::Bounds, "past the end of a row", |tape| tape.launches[QKV].starts[0] = 1);
    for (offset, reason) in [(4, "misaligned"), (u64::MAX - (ALIGNMENT - 1), "past the arena")] {
        rejects(Rule::Bounds, reason, |tape| buffer(tape, QKV, Access::Write).place = Place::Arena(offset));
    }
}

#[test]
fn overlap() {
    // The input has 512 bytes and the output 1024. They move past all other buffers, and meet in each way.
    for (input, output) in [(0, 0), (0, 256), (256, 0), (768, 0)] {
        rejects(Rule::Overlap, "shares memory", |tape| {
            let free = tape.arena_bytes;
            tape.arena_bytes += 4096;
            buffer(tape, QKV, Access::Read).place = Place::Arena(free + input);
            buffer(tape, QKV, Access::Write).place = Place::Arena(free + output);
        });
    }
    // The projection after attention adds the residual, and here writes the sum over it.
    rejects(Rule::Overlap, "is written while it is read", |tape| {
        let launch = MERGE + 1;
        let sum = param(tape, launch, Access::Write);
        let params = &tape.kernels[tape.launches[launch].kernel].params;
        let residual = params.iter().position(|read| read.access == Access::Read && read.ty == params[sum].ty).unwrap();
        let args = &mut tape.launches[launch].args;
        args[sum] = args[residual];
    });
}

#[test]
fn early_read() {
    rejects(Rule::EarlyRead, "before the wait", |tape| {
        let input = param(tape, QKV, Access::Read);
        kernel_of(tape, QKV).params[input].access = Access::ReadEarly;
    });
    rejects(Rule::EarlyRead, "cannot overlap", |tape| tape.launches[EMBED].overlaps = true);
    rejects(Rule::EarlyRead, "cannot overlap", |tape| tape.devices[0].overlaps = false);
}

#[test]
fn a_cache_has_the_pages_that_were_allocated_on_one_device_and_takes_every_row() {
    let graph = compile(BLOCK).unwrap();
    for allocated in [Options { kv: Some(Kv::Q8), ..Options::default() }, Options { page: 128, ..Options::default() }] {
        let faults = verify(tape(&graph, SM_90, rows(4)), &graph, &all_bf16(&graph), allocated).unwrap_err().0;
        assert_among(&faults, Rule::Signature, "not what lies in its place");
    }
    rejects(Rule::WrittenBeforeRead, "every row must be written", |tape| {
        kernel_of(tape, CACHE_WRITE).domain = Domain::Wanted;
    });

    let placement = Placement { main_layers: Some(1), ..Placement::default() };
    let mut split = tape_on(&graph, &all_bf16(&graph), &[SM_90, Target::Cpu], placement, rows(4));
    for buffer in split.buffers.iter_mut().filter(|buffer| matches!(buffer.place, Place::Cache(_))) {
        buffer.place = Place::Cache(CacheId(0));
    }
    assert_among(&faults_of(&graph, split), Rule::Signature, "that another device keeps");
}

#[test]
fn counters_cannot_lie_in_the_arena() {
    rejects(Rule::Signature, "cannot be used as Scratch", |tape| {
        let counters = tape.buffers.iter_mut().find(|buffer| buffer.place == Place::Counters).unwrap();
        counters.place = Place::Arena(0);
    });
}

#[test]
fn a_matmul_takes_only_tasks_that_were_grouped_for_it() {
    let graph = compile(
        r#"Program(version: 1, safetensors: (model_types: ["test"]), steps: [
            Lookup(in: "token", out: "x", weight: "table", shape: "[8, 32]"),
            Experts(count: 4, ids: "concat(token % 4, 3)", mix: "[1, 1]", steps: [Linear(weight: "expert", shape: "[8]")]),
            Logits()])"#,
    )
    .unwrap();
    let mut tape = tape(&graph, SM_90, Key::serving(4, 4, false));
    for kernel in &mut tape.kernels {
        if let Work::Group(group) = &mut kernel.work {
            group.experts += 1;
        }
    }
    assert_among(&faults_of(&graph, tape), Rule::Kernel, "was not grouped for this matmul");
}

#[test]
fn a_merge_takes_only_partials_that_were_laid_out_for_it() {
    rejects(Rule::Kernel, "as this merge reads it", |tape| {
        let Work::Merge(merge) = &mut kernel_of(tape, MERGE).work else { panic!("not a merge") };
        merge.layout.most += 1;
    });
}

/// Damages the router's matmul, in a tape of so many rows.
fn faults_of_router(count: usize, damage: impl FnOnce(&mut Matmul)) -> Vec<Fault> {
    let graph = compile(MIXTURE).unwrap();
    let mut tape = tape(&graph, SM_90, Key::serving(count, count, false));
    let mut matmuls = tape.kernels.iter_mut().filter_map(|kernel| match &mut kernel.work {
        Work::Matmul(matmul) => Some(matmul),
        _ => None,
    });
    damage(matmuls.next().unwrap());
    faults_of(&graph, tape)
}

#[test]
fn a_sequel_reloads_only_what_was_stored_before_it() {
    let faults = faults_of_router(1, |router| {
        let program = &mut router.sequel.as_mut().unwrap().program;
        let Store::Value { to: own, .. } = program.stores[0] else { panic!("not a value") };
        program.values[0].source = Source::Reload(own);
    });
    assert_among(&faults, Rule::Kernel, "reloads what has not been stored");
}

#[test]
fn split_columns_have_room_for_every_block() {
    let faults = faults_of_router(32, |router| router.tiled.as_mut().unwrap().split.as_mut().unwrap().blocks += 1);
    assert_among(&faults, Rule::Kernel, "`partials` is");
}
