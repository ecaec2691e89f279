//! What the verifier finds wrong with a tape.

use std::fmt;

/// One thing that the verifier proves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Each argument has its parameter's type, and lies on the device that runs the launch, in a place where such a
    /// type can. A constant, cache or state has the type that the graph gives it.
    Signature,
    /// A kernel is given the types and shapes that it accepts on its back end, and declares exactly the reads and writes
    /// that it makes.
    Kernel,
    /// A matrix has its tensor's shape and format, and that format is one that the kernels can decode.
    Format,
    /// A kernel has a geometry exactly if its back end launches it as blocks, and that geometry is within the limits.
    Geometry,
    /// Fetched inputs lie inside what the host fetches. The sampler is the one launch that writes to the row table: it
    /// comes last, takes the tape's logits to the tape's tokens, and has the vocabulary that the table is laid out for.
    RowTable,
    /// An earlier launch has written every row that is read, outputs included.
    WrittenBeforeRead,
    /// A buffer has room for the most rows of each launch, and lies inside the arena.
    Bounds,
    /// No two buffers that are live at one launch share a byte.
    Overlap,
    /// Before its wait, an overlapped launch touches nothing but constant weights.
    EarlyRead,
    /// Every rank makes the same collectives, in the same order, on the same sizes.
    Collectives,
}

/// One break of a rule.
#[derive(Clone, Debug, thiserror::Error)]
#[error("launch {launch} breaks the rule {rule:?}: {reason}")]
pub struct Fault {
    pub rule: Rule,
    /// The first launch that shows it. For an output, one past the last launch.
    pub launch: usize,
    pub reason: String,
}

/// Every fault of a tape, in the order of its launches. There is at least one.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Faults(pub Vec<Fault>);

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the tape is not sound:")?;
        self.0.iter().try_for_each(|fault| write!(f, "\n  {fault}"))
    }
}
