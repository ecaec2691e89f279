//! The state that `Conv` and `Carry` both keep: a sequence's newest rows, in a ring by position.

use serde::Serialize;

use super::check::Check;
use super::expansion::Expansion;
use super::kernel::{Access, Operand};
use crate::id::StateId;
use crate::limits::TENTATIVE;
use crate::types::State;

/// The shape of such a state. Its reader takes `taps` rows, `dilation` positions apart, of which the last is the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct History {
    pub width: usize,
    pub taps: usize,
    pub dilation: usize,
}

/// A history in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Ring {
    pub state: StateId,
    pub history: History,
}

/// A history in a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct RingOperand {
    pub state: Operand<State>,
    pub history: History,
}

impl History {
    /// Rows in the ring: those that the taps reach, and those that dropping tentative rows brings into reach again.
    pub fn ring_rows(self) -> usize {
        self.taps.saturating_sub(1) * self.dilation + TENTATIVE
    }

    pub fn state(self) -> State {
        State {
            floats: self.ring_rows() * self.width,
            moved_floats: self.taps * self.width,
            replays_tentative_rows: false,
        }
    }

    /// Gives the graph a new state of this shape.
    pub(super) fn declare(self, call: &mut dyn Expansion) -> Ring {
        Ring { state: call.new_state(self.state()), history: self }
    }
}

impl RingOperand {
    pub(super) fn verify(self, check: &mut Check) {
        check.expect("history", self.state, Access::Update, self.history.state());
    }
}
