//! The names of the functions that every expression may call. `expand/builtins.rs` evaluates them.

use std::ops::RangeInclusive;

use crate::op::{Binary, Unary};

/// A function that is written in Rust.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Builtin {
    Unary(Unary),
    Binary(Binary),
    Fold(Binary),
    Softmax,
    Concat,
    Reshape,
    Flat,
    Shape,
    Range,
    Primes,
    First,
    At,
    Weight,
    Integers,
    Stored,
    Differs,
    Len,
    Count,
    Transpose,
    StretchedContext,
}

const NAMED: [(&str, Builtin); 21] = [
    ("min", Builtin::Binary(Binary::Min)),
    ("max", Builtin::Binary(Binary::Max)),
    ("sum", Builtin::Fold(Binary::Add)),
    ("largest", Builtin::Fold(Binary::Max)),
    ("softmax", Builtin::Softmax),
    ("concat", Builtin::Concat),
    ("reshape", Builtin::Reshape),
    ("flat", Builtin::Flat),
    ("shape", Builtin::Shape),
    ("range", Builtin::Range),
    ("primes", Builtin::Primes),
    ("first", Builtin::First),
    ("at", Builtin::At),
    ("weight", Builtin::Weight),
    ("integers", Builtin::Integers),
    ("stored", Builtin::Stored),
    ("differs", Builtin::Differs),
    ("len", Builtin::Len),
    ("count", Builtin::Count),
    ("transpose", Builtin::Transpose),
    ("stretched_context", Builtin::StretchedContext),
];

/// The functions of the first release. A program's own definition replaces one of these even inside the built-in
/// libraries, as it did then. A later function is never listed here, so that a program which happens to use its name
/// changes no library.
const REPLACEABLE: &str = "abs at concat cos erf exp first flat floor integers largest log max min primes range reshape \
    shape sigmoid sign sin softmax softplus sqrt stored sum tanh weight";

impl Builtin {
    pub fn is_replaceable(name: &str) -> bool {
        REPLACEABLE.split_whitespace().any(|released| released == name)
    }

    fn all() -> impl Iterator<Item = (String, Builtin)> {
        let named = NAMED.into_iter().map(|(name, builtin)| (name.to_owned(), builtin));
        named.chain(Unary::ALL.into_iter().map(|op| (op.name(), Builtin::Unary(op))))
    }

    pub fn names() -> impl Iterator<Item = String> {
        Self::all().map(|entry| entry.0)
    }

    pub fn named(name: &str) -> Option<Builtin> {
        Self::all().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    pub fn arity(self) -> RangeInclusive<usize> {
        match self {
            Self::Unary(_) | Self::Softmax | Self::Flat | Self::Shape | Self::Range | Self::Stored | Self::Len => 1..=1,
            Self::Transpose | Self::StretchedContext => 1..=1,
            Self::Binary(_)
            | Self::Count
            | Self::Primes
            | Self::Reshape
            | Self::At
            | Self::Weight
            | Self::Integers
            | Self::Differs => 2..=2,
            Self::Fold(_) => 1..=2,
            Self::Concat | Self::First => 1..=64,
        }
    }
}
