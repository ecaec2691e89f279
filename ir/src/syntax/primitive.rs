//! The closed set of calls that are written in Rust, and their parameters.

use super::{Param, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Primitive {
    Map,
    Lookup,
    Linear,
    Norm,
    Rope,
    CacheWrite,
    Attend,
    ChooseKeys,
    Conv,
    DeltaRule,
    NgramLookup,
    TopK,
    Experts,
    Logits,
    If,
    Layers,
    Unused,
    Tap,
    Borrow,
    Carry,
    Carried,
}

impl Primitive {
    pub const ALL: [Self; 21] = [
        Self::Map,
        Self::Lookup,
        Self::Linear,
        Self::Norm,
        Self::Rope,
        Self::CacheWrite,
        Self::Attend,
        Self::ChooseKeys,
        Self::Conv,
        Self::DeltaRule,
        Self::NgramLookup,
        Self::TopK,
        Self::Experts,
        Self::Logits,
        Self::If,
        Self::Layers,
        Self::Unused,
        Self::Tap,
        Self::Borrow,
        Self::Carry,
        Self::Carried,
    ];

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|primitive| primitive.name() == name)
    }

    pub fn reads_input(self) -> bool {
        use Primitive::*;
        !matches!(self, Map | NgramLookup | CacheWrite | If | Layers | Unused | Tap | Carried)
    }

    pub fn has_result(self) -> bool {
        !matches!(self, Self::CacheWrite | Self::Logits | Self::If | Self::Layers | Self::Unused | Self::Carry)
    }

    /// The parameters besides `in`, `out` and `scope`. A trailing `?` marks one that may be left out.
    fn signature(self) -> &'static [(&'static str, Type)] {
        use Type::*;
        match self {
            Self::Map => &[("is", Value)],
            Self::Lookup => &[("weight", Name), ("shape", Shape)],
            Self::Linear => &[("weight", Name), ("shape", Shape), ("bias?", Bool)],
            Self::Norm => &[("eps", Float), ("weight?", Name), ("offset?", Float), ("center?", Bool), ("bias?", Bool)],
            Self::Rope => &[("freq", Value), ("adjacent?", Bool), ("shift?", Int)],
            Self::CacheWrite => &[("cache", Name), ("keys", Value), ("values", Value)],
            Self::Attend => &[("cache", Name), ("scale", Float), ("window?", Int), ("only?", Value), ("ahead?", Bool)],
            Self::ChooseKeys => &[("cache", Name), ("group", Int), ("count", Int)],
            Self::Conv => &[("taps", Value), ("dilation?", Int)],
            Self::DeltaRule => &[("keys", Value), ("values", Value), ("beta", Value), ("log_decay", Value)],
            Self::NgramLookup => &[
                ("weight", Name),
                ("shape", Shape),
                ("longest", Int),
                ("heads", Int),
                ("boundary", Int),
                ("multipliers", Name),
                ("sizes", Name),
                ("offsets", Name),
            ],
            Self::TopK => &[("count", Int), ("ids", Binding)],
            Self::Experts => &[("count", Int), ("ids", Value), ("mix", Value), ("steps", Steps)],
            Self::Logits => &[("ids?", Value)],
            Self::Tap => &[("layers?", Value)],
            Self::Borrow => &[("part", Name)],
            Self::Carry | Self::Carried => &[],
            Self::If => &[("when", Bool), ("then", Steps), ("else?", Steps)],
            Self::Layers => &[("count", Int), ("steps", Steps)],
            Self::Unused => &[("weights", Names)],
        }
    }

    pub fn doc(self) -> &'static str {
        match self {
            Self::Map => "The value of an expression.",
            Self::Lookup => "The rows of a table `[rows, width]` at the ids in the input.",
            Self::Linear => "A vector times a matrix, in the given shape. With `bias`, plus `<weight>.bias`.",
            Self::Norm => {
                "RMS norm over the last axis, or layer norm with `center`; times `offset + weight`, plus `<weight>.bias`."
            }
            Self::Rope => {
                "Rotates the first `2 * len(freq)` elements of the last axis by `(position + shift) * freq`. Pairs are `(i, i + len(freq))`, or neighbours with `adjacent`."
            }
            Self::CacheWrite => "Stores keys and values, each `[heads, width]`, in a new cache of that name.",
            Self::Attend => {
                "Causal attention of queries `[heads, width]` over the newest cache of that name, as one flat vector. It sees the newest `window` keys, or `only` those that a `ChooseKeys` gave. In a drafter's block, `ahead` shows it the later rows too."
            }
            Self::ChooseKeys => {
                "For `Attend`: the best `count` groups of `group` positions, and the unfinished group. A group has its last position's key in a cache of one head, and scores `sum(max(query . key, 0))` over the input's heads."
            }
            Self::Conv => {
                "Causal depthwise convolution. `taps` is a constant `[elements, taps]`, whose last tap meets the current row. Rows before the start are zero."
            }
            Self::DeltaRule => {
                "For each head of the queries: `S *= exp(log_decay)`, then `S += outer(key, beta * (value - key . S))`, giving `query . S`."
            }
            Self::NgramLookup => {
                "Rows of a table `[shards, rows, width]`, which stays on the host: `heads` for each n-gram from 2 to `longest` tokens. A head reads `hash % size + offset`, where the hash is the xor of each token times its multiplier. A token counts as `boundary` from the latest earlier one on back. The last three name I64 tensors."
            }
            Self::TopK => "The `count` largest values of the last axis, largest first. Binds their indices to `ids`.",
            Self::Experts => {
                "Runs `steps` for each of `ids`, with weights that gain a first axis of `count`, and sums the results weighted by `mix`."
            }
            Self::Logits => "Ends the program with a vector of scores. A drafter may score only the tokens in `ids`.",
            Self::Tap => {
                "In a drafter's `follow`: the target's residual after each of `layers`, joined. Without them, what its head is given."
            }
            Self::Borrow => "In a drafter: the input through the target's `embedding` or `head`.",
            Self::Carry => "In a drafter: keeps the input for the pass at the next position.",
            Self::Carried => "In a drafter's `steps`: what `Carry` has kept at the position before.",
            Self::If => "Runs one branch, chosen at compile time.",
            Self::Layers => "Runs `steps` `count` times, with `layer` bound.",
            Self::Unused => "Tensors, or prefixes of them, that a checkpoint may have or lack.",
        }
    }

    pub fn params(self) -> Vec<Param> {
        let param = |&(name, ty): &(&str, Type)| Param {
            name: name.trim_end_matches('?').to_owned(),
            ty,
            required: !name.ends_with('?'),
            default: None,
        };
        self.signature().iter().map(param).collect()
    }
}
