//! Each rule rejects a tape that was sound until one thing in it changed.

use hipc_ir::tape::{ALIGNMENT, Access, Buffer, Key, Place, Rule, Tape, Target, Work};
use hipc_ir::{BufferId, KernelId};

use crate::common::{BLOCK, SM_90, compile, rows, says, tape};

/// The first launches of the tape at four rows.
const EMBED: usize = 0;
const QKV: usize = 1;
const CACHE_WRITE: usize = 2;
const ATTEND: usize = 3;

#[track_caller]
fn rejects(rule: Rule, detail: &str, damage: impl FnOnce(&mut Tape)) {
    let mut tape = tape(&compile(BLOCK).unwrap(), SM_90, rows(4));
    damage(&mut tape);
    let Err(fault) = tape.verify() else { panic!("the damaged tape was accepted") };
    assert_eq!(fault.rule, rule, "{fault}");
    says(&fault.detail, &[detail]);
}

/// The first of a launch's parameters with this access.
fn param(tape: &Tape, launch: usize, access: Access) -> usize {
    tape.kernels[tape.launches[launch].kernel].params.iter().position(|param| param.access == access).unwrap()
}

fn buffer(tape: &mut Tape, launch: usize, access: Access) -> &mut Buffer {
    let id = tape.launches[launch].args[param(tape, launch, access)];
    &mut tape.buffers[id]
}

fn work(tape: &mut Tape, launch: usize) -> &mut Work {
    let id = tape.launches[launch].kernel;
    &mut tape.kernels[id].work
}

#[test]
fn every_tape_of_a_family_passes() {
    let graph = compile(BLOCK).unwrap();
    for target in [Target::Cpu, Target::Cuda(80), SM_90] {
        for key in Key::family(512) {
            assert!(tape(&graph, target, key).verify().is_ok());
            assert_eq!(tape(&graph, target, Key { hidden: true, ..key }).hidden.len(), 3);
        }
    }
}

#[test]
fn signature() {
    rejects(Rule::Signature, "do not match", |tape| tape.launches[QKV].args.truncate(1));
    rejects(Rule::Signature, "do not match", |tape| tape.launches[QKV].kernel = KernelId(usize::MAX));
    rejects(Rule::Signature, "is not bf16[64]", |tape| tape.launches[QKV].args[0] = tape.tokens);
    rejects(Rule::Signature, "is not bf16[64]", |tape| tape.launches[QKV].args[0] = BufferId(usize::MAX));
    rejects(Rule::Signature, "in its place", |tape| buffer(tape, QKV, Access::ReadEarly).place = Place::Arena(0));
}

#[test]
fn kernel() {
    rejects(Rule::Kernel, "`rows`", |tape| {
        let Work::Rows(program) = work(tape, EMBED) else { panic!("not a row kernel") };
        program.values.last_mut().unwrap().len += 1;
    });
    rejects(Rule::Kernel, "`matmul`", |tape| {
        let Work::Matmul(matmul) = work(tape, QKV) else { panic!("not a matmul") };
        matmul.parts[0].weight = matmul.parts[1].weight;
    });
    rejects(Rule::Kernel, "`attend`", |tape| {
        let Work::Attend(attend) = work(tape, ATTEND) else { panic!("not an attention") };
        // The cache keeps eight keys.
        attend.window = Some(9);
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
    rejects(Rule::Bounds, "past the arena", |tape| tape.arena_bytes -= ALIGNMENT);
    rejects(Rule::Bounds, "past the end of a row", |tape| tape.launches[QKV].starts[0] = 1);
    for offset in [4, u64::MAX - (ALIGNMENT - 1)] {
        rejects(Rule::Bounds, "misaligned, or", |tape| buffer(tape, QKV, Access::Write).place = Place::Arena(offset));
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
        let launch = ATTEND + 1;
        let sum = param(tape, ATTEND + 1, Access::Write);
        let params = &tape.kernels[tape.launches[launch].kernel].params;
        let residual = params.iter().position(|read| read.access == Access::Read && read.ty == params[sum].ty).unwrap();
        let args = &mut tape.launches[launch].args;
        args[sum] = args[residual];
    });
}

#[test]
fn early_read() {
    rejects(Rule::EarlyRead, "before the wait", |tape| {
        let kernel = tape.launches[QKV].kernel;
        let input = param(tape, QKV, Access::Read);
        tape.kernels[kernel].params[input].access = Access::ReadEarly;
    });
    rejects(Rule::EarlyRead, "cannot overlap", |tape| tape.launches[EMBED].overlaps = true);
    rejects(Rule::EarlyRead, "cannot overlap", |tape| tape.target = Target::Cuda(80));
}
