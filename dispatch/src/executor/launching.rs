//! The ways in which a GPU saves time between launches. None of them may change a bit.

use serde::{Deserialize, Serialize};

use crate::{Compiler, Overlap, Settings};

/// How a tape's launches reach a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Launching {
    /// Whether they are captured, and replayed as one graph.
    pub graphs: bool,
    /// Whether one may start while the one before it runs.
    pub overlap: bool,
}

impl Launching {
    pub const SERIAL: Self = Self { graphs: false, overlap: false };

    pub fn asked(settings: &Settings, compiler: &Compiler) -> Self {
        Self {
            graphs: settings.graphs && !settings.poison && !compiler.target.is_host(),
            overlap: settings.overlap != Overlap::Off && compiler.backends().iter().any(|backend| backend.overlaps),
        }
    }

    /// What both allow.
    pub fn within(self, other: Self) -> Self {
        Self { graphs: self.graphs && other.graphs, overlap: self.overlap && other.overlap }
    }

    /// This way, and then each with less. Overlap goes before graphs do.
    pub fn and_slower(self) -> impl Iterator<Item = Self> {
        let ways = [true, false].into_iter().flat_map(|graphs| [true, false].map(|overlap| Self { graphs, overlap }));
        ways.filter(move |&way| way.within(self) == way)
    }

    /// What this way has and the other lacks, in words.
    pub fn beyond(self, other: Self) -> Option<&'static str> {
        match (self.graphs && !other.graphs, self.overlap && !other.overlap) {
            (true, true) => Some("captured graphs and overlapped launches"),
            (true, false) => Some("captured graphs"),
            (false, true) => Some("overlapped launches"),
            (false, false) => None,
        }
    }
}
