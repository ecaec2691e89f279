//! An adapter as its files have it, whichever tool wrote them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use hipc_ir::syntax::ContainerKind;

use crate::catalog::{Catalog, Stored};

/// A LoRA adapter whose headers have been read.
pub struct Adapter {
    /// The file of its weights.
    pub(super) path: PathBuf,
    /// Whose names and order of rows its tensors have.
    pub(super) kind: ContainerKind,
    pub(super) pairs: Vec<Pair>,
    /// Tensors that stand in place of the model's, under the model's names.
    pub(super) replacements: Catalog,
}

/// The two matrices whose product changes one weight.
pub(super) struct Pair {
    pub a: Stored,
    pub b: Stored,
    pub form: Form,
    /// The weights that it may be for. If there are several, its shape tells which.
    pub targets: Vec<Target>,
    /// The length that each row of the changed weight is given, as DoRA has it.
    pub magnitudes: Option<Stored>,
}

/// A weight of the model, with the strength at which a pair changes it.
pub(super) struct Target {
    /// As a checkpoint spells it, without `.weight`.
    pub module: String,
    pub strength: Strength,
}

/// How the factor on a pair's product follows from its rank.
#[derive(Clone, Copy)]
pub(super) enum Strength {
    One,
    OverRank { alpha: f32 },
    OverRootOfRank { alpha: f32 },
}

impl Strength {
    pub fn at(self, rank: usize) -> f32 {
        match self {
            Self::One => 1.0,
            Self::OverRank { alpha } => alpha / rank as f32,
            Self::OverRootOfRank { alpha } => alpha / (rank as f32).sqrt(),
        }
    }
}

/// How a pair's tensors make the change `[out, in]`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    /// `b a`. Both may have a first axis for experts.
    Product,
    /// `b a` for each expert. `a` is `[experts * rank, in]`, and `b` is `[out, rank * experts]`.
    Parameter,
    /// Of a table `[ids, width]`: `a` is `[rank, ids]`, and `b` is `[width, rank]`.
    Table,
}

/// The parts of pairs, by the name that they share, as they are found.
#[derive(Default)]
pub(super) struct Halves(BTreeMap<String, [Option<Stored>; 2]>);

impl Halves {
    /// `which` is 0 for `a`, and 1 for `b`.
    pub fn add(&mut self, name: &str, which: usize, stored: Stored) {
        self.0.entry(name.to_owned()).or_default()[which] = Some(stored);
    }

    pub fn into_pairs(self) -> Result<Vec<(String, [Stored; 2])>, String> {
        let both = |(name, halves): (String, [Option<Stored>; 2])| match halves {
            [Some(a), Some(b)] => Ok((name, [a, b])),
            [one, other] => {
                Err(format!("`{}` lacks the other matrix of its pair", one.or(other).map_or(name, |half| half.name)))
            }
        };
        self.0.into_iter().map(both).collect()
    }
}
