//! The rule for tapes that run side by side. A collective that one rank leaves out, or makes with another size, would leave the
//! others waiting or reading past their buffers.

use super::{Verified, Verifier};
use crate::fault::{Fault, Faults, Rule};
use crate::primitive::collective::Kind;
use crate::tape::{Kernel, Work};

/// One collective of a tape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meeting {
    pub launch: usize,
    pub kind: Kind,
    /// What each rank puts in.
    pub bytes: usize,
}

impl Verifier<'_> {
    pub(super) fn check_collective(&mut self, kernel: &Kernel) {
        let Work::Collective(collective) = kernel.work else { return };
        let ranks = collective.node.ranks;
        if self.graph.ranks != Some(ranks) {
            self.fault(
                Rule::Collectives,
                format!("it is among {ranks} ranks, and the graph was not sharded for so many"),
            );
        }
    }
}

fn describe(meeting: Option<&Meeting>) -> String {
    meeting
        .map_or("no more collectives".into(), |meeting| format!("`{}` of {} bytes", meeting.kind.name(), meeting.bytes))
}

impl Verified {
    /// Its collectives, in order. No launch is skipped or sized by a batch, so every forward makes exactly these.
    pub fn meetings(&self) -> Vec<Meeting> {
        let kernels = self.launches.iter().map(|launch| &self.kernels[launch.kernel]);
        let meeting = |(launch, kernel): (usize, &Kernel)| match kernel.work {
            Work::Collective(work) => Some(Meeting { launch, kind: work.node.kind, bytes: work.bytes(kernel) }),
            _ => None,
        };
        kernels.enumerate().filter_map(meeting).collect()
    }

    /// Proves that these tapes, one for each rank, make the same collectives in the same order on the same sizes, and that all
    /// the ranks of each are among them.
    pub fn verify_ranks(tapes: &[&Verified]) -> Result<(), Faults> {
        let Some(first) = tapes.first() else { return Ok(()) };
        let expected = first.meetings();
        let mut faults = Vec::new();
        for (rank, tape) in tapes.iter().enumerate() {
            let own = tape.meetings();
            let mut fault = |nth: usize, reason| {
                let launch = own.get(nth).map_or(tape.launches.len(), |meeting| meeting.launch);
                faults.push(Fault { rule: Rule::Collectives, launch, reason });
            };
            let essence = |meeting: Option<&Meeting>| meeting.map(|meeting| (meeting.kind, meeting.bytes));
            let differs = |&nth: &usize| essence(own.get(nth)) != essence(expected.get(nth));
            if let Some(nth) = (0..own.len().max(expected.len())).find(differs) {
                let [found, expected] = [own.get(nth), expected.get(nth)].map(describe);
                fault(nth, format!("rank {rank} makes {found}, where rank 0 makes {expected}"));
            }
            let is_among_others =
                |kernel: &Kernel| matches!(kernel.work, Work::Collective(work) if work.node.ranks != tapes.len());
            if tape.kernels.iter().any(is_among_others) {
                fault(0, format!("rank {rank} has a collective that is not among these {} ranks", tapes.len()));
            }
        }
        if faults.is_empty() { Ok(()) } else { Err(Faults(faults)) }
    }
}
