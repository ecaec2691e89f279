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
    TopK,
    Experts,
    Logits,
    If,
    Layers,
    Unused,
}

impl Primitive {
    pub const ALL: [Self; 13] = [
        Self::Map,
        Self::Lookup,
        Self::Linear,
        Self::Norm,
        Self::Rope,
        Self::CacheWrite,
        Self::Attend,
        Self::TopK,
        Self::Experts,
        Self::Logits,
        Self::If,
        Self::Layers,
        Self::Unused,
    ];

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|primitive| primitive.name() == name)
    }

    pub fn reads_input(self) -> bool {
        !matches!(self, Self::Map | Self::CacheWrite | Self::If | Self::Layers | Self::Unused)
    }

    pub fn has_result(self) -> bool {
        !matches!(self, Self::CacheWrite | Self::Logits | Self::If | Self::Layers | Self::Unused)
    }

    /// The parameters besides `in`, `out` and `scope`. A trailing `?` marks one that may be left out.
    fn signature(self) -> &'static [(&'static str, Type)] {
        use Type::*;
        match self {
            Self::Map => &[("is", Value)],
            Self::Lookup => &[("weight", Name), ("shape", Shape)],
            Self::Linear => &[("weight", Name), ("shape", Shape), ("bias?", Bool)],
            Self::Norm => &[("eps", Float), ("weight?", Name), ("offset?", Float), ("center?", Bool), ("bias?", Bool)],
            Self::Rope => &[("freq", Value), ("adjacent?", Bool)],
            Self::CacheWrite => &[("cache", Name), ("keys", Value), ("values", Value)],
            Self::Attend => &[("cache", Name), ("scale", Float), ("window?", Int)],
            Self::TopK => &[("count", Int), ("ids", Binding)],
            Self::Experts => &[("count", Int), ("ids", Value), ("mix", Value), ("steps", Steps)],
            Self::Logits => &[],
            Self::If => &[("when", Bool), ("then", Steps), ("else?", Steps)],
            Self::Layers => &[("count", Int), ("steps", Steps)],
            Self::Unused => &[("weights", Names)],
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
