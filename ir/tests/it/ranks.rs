//! The verifier rejects ranks that would not keep in step.

use std::sync::Arc;

use hipc_ir::BufferId;
use hipc_ir::graph::Graph;
use hipc_ir::graph::shard::{Sharded, Sharding};
use hipc_ir::lower::Options;
use hipc_ir::primitive::collective::Kind;
use hipc_ir::tape::{ALIGNMENT, Allocated, Faults, Key, Place, Rule, Tape, Verified, Work};

use crate::common::{BLOCK, SM_90, all_bf16, compile, rows, says, tape_in};

fn sharded(ranks: usize) -> Sharded {
    let graph = Arc::new(compile(BLOCK).unwrap());
    Sharded::new(graph.clone(), &all_bf16(&graph), Sharding { ranks, exact: false })
}

fn verify(tape: Tape, sharded: &Sharded, graph: &Graph) -> Result<Verified, Faults> {
    tape.verify(graph, Allocated { formats: &sharded.formats, caches: &Options::default().cache_shapes(graph) })
}

/// One rank's tape, which is sound by itself even after the change.
fn changed(sharded: &Sharded, key: Key, change: impl FnOnce(&mut Tape, &[usize])) -> Verified {
    let mut tape = tape_in(&sharded.graph, &sharded.formats, SM_90, key);
    let is_collective = |at: &usize| matches!(tape.kernels[tape.launches[*at].kernel].work, Work::Collective(_));
    let collectives = Vec::from_iter((0..tape.launches.len()).filter(is_collective));
    change(&mut tape, &collectives);
    verify(tape, sharded, &sharded.graph).unwrap()
}

#[track_caller]
fn rejects(tapes: &[&Verified], facts: &[&str]) {
    let faults = Verified::verify_ranks(tapes).unwrap_err();
    assert!(faults.0.iter().all(|fault| fault.rule == Rule::Collectives));
    says(&faults.to_string(), facts);
}

#[test]
fn ranks_with_one_tape_keep_in_step() {
    let tape = changed(&sharded(2), rows(4), |_, _| {});
    assert_eq!(tape.meetings().last().unwrap().kind, Kind::AllGather);
    Verified::verify_ranks(&[&tape, &tape]).unwrap();
}

#[test]
fn a_collective_that_only_one_rank_makes_is_found() {
    let sharded = sharded(2);
    let sound = changed(&sharded, rows(4), |_, _| {});
    let twice = changed(&sharded, rows(4), |tape, collectives| {
        let last = *collectives.last().unwrap();
        tape.launches.insert(last, tape.launches[last].clone());
    });
    rejects(&[&sound, &twice], &["rank 1 makes `all_gather`", "rank 0 makes no more collectives"]);
    rejects(&[&twice, &sound], &["rank 1 makes no more collectives"]);
}

#[test]
fn collectives_in_another_order_are_found() {
    let sharded = sharded(2);
    // Each makes its last sum once more: one before the gather, and one after it.
    let [before, after] = [0, 1].map(|past| {
        changed(&sharded, rows(1), |tape, collectives| {
            let &[.., sum, gather] = collectives else { panic!("{collectives:?}") };
            let mut again = tape.launches[sum].clone();
            // It gets buffers that nothing else has.
            let input = again.args[0];
            again.args[1] = BufferId(tape.buffers.len());
            tape.buffers.push(tape.buffers[input].clone());
            tape.launches.insert(gather + past, again);
            spread_out(tape);
        })
    });
    rejects(&[&before, &after], &["rank 1 makes `all_gather`", "rank 0 makes `all_reduce`"]);
}

/// Gives every scratch buffer bytes of its own.
fn spread_out(tape: &mut Tape) {
    tape.arena_bytes = 0;
    for buffer in tape.buffers.iter_mut().filter(|buffer| matches!(buffer.place, Place::Arena(_))) {
        buffer.place = Place::Arena(tape.arena_bytes);
        tape.arena_bytes += buffer.bytes().unwrap().next_multiple_of(ALIGNMENT);
    }
}

#[test]
fn collectives_of_another_size_are_found() {
    let sharded = sharded(2);
    let [four, eight] = [4, 8].map(|count| changed(&sharded, rows(count), |_, _| {}));
    let bytes = four.meetings()[0].bytes;
    rejects(&[&four, &eight], &[&format!("of {} bytes, where rank 0 makes `all_reduce` of {bytes} bytes", 2 * bytes)]);
}

#[test]
fn a_rank_that_is_absent_is_found() {
    let of_four = sharded(4);
    let tape = changed(&of_four, rows(1), |_, _| {});
    rejects(&[&tape, &tape, &tape], &["not among these 3 ranks"]);

    let mut of_two = Graph::clone(&of_four.graph);
    of_two.ranks = Some(2);
    says(&verify(Tape::clone(&tape), &of_four, &of_two).unwrap_err().to_string(), &["Collectives", "among 4 ranks"]);
}
