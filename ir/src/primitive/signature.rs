//! What a program's text may say of a primitive.

use super::control::Control;
use super::expansion::{Expansion, Section};
use crate::value::{Array, Outcome};

/// A call that is written in Rust.
#[derive(Debug)]
pub(crate) struct Primitive {
    pub name: &'static str,
    /// Its entry in the manual's reference.
    pub doc: &'static str,
    /// Those besides `in`, `out` and `scope`.
    pub params: &'static [Parameter],
    /// Whether it takes `in`.
    pub reads_input: bool,
    pub stands: Stands,
    pub expands: Expands,
}

/// One parameter of a primitive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parameter {
    pub name: &'static str,
    pub ty: ParamType,
    pub required: bool,
}

pub(super) const fn required(name: &'static str, ty: ParamType) -> Parameter {
    Parameter { name, ty, required: true }
}

pub(super) const fn optional(name: &'static str, ty: ParamType) -> Parameter {
    Parameter { name, ty, required: false }
}

/// How to read an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ParamType {
    Int,
    Float,
    Bool,
    Text,
    Shape,
    /// Anything known at compile time, such as a table of the config.
    Any,
    /// An expression over one row's arrays.
    Value,
    /// An expression that also sees the variables of one score of an attention.
    Formula,
    /// Literal text with holes.
    Name,
    Names,
    /// A name that the call binds.
    Binding,
    Steps,
}

impl ParamType {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Int => "a whole number",
            Self::Float => "a number",
            Self::Bool => "true or false",
            Self::Text | Self::Name | Self::Binding => "text",
            Self::Shape => "a list of sizes",
            Self::Any => "a value known at compile time",
            Self::Value => "a number or an array",
            Self::Formula => "an expression that gives one number",
            Self::Names | Self::Steps => "a list",
        }
    }
}

/// Where in a program a primitive has a meaning. Only the first may stand inside `Experts`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stands {
    Anywhere,
    OutsideExperts,
    /// It must see every token of a sequence, which a drafter's `steps` do not.
    OnEveryToken,
    /// It ends a forward that samples.
    BeforeSampler,
    InDrafter,
    InFollow,
    InDraft,
    InEncoder,
}

impl Stands {
    /// Why it cannot stand in this section, as the end of a sentence.
    pub fn fault(self, section: Section) -> Option<&'static str> {
        let (allowed, fault) = match self {
            Self::Anywhere | Self::OutsideExperts => return None,
            Self::OnEveryToken => {
                (section != Section::Draft, "cannot stand in a drafter's `steps`, which see only some of the tokens")
            }
            Self::BeforeSampler if section == Section::Encoder => {
                (false, "cannot stand in an encoder, which ends in `Vector`")
            }
            Self::BeforeSampler => (section != Section::Follow, "cannot stand in `follow`"),
            Self::InDrafter => (matches!(section, Section::Follow | Section::Draft), "stands only in a drafter"),
            Self::InFollow => (section == Section::Follow, "stands only in a drafter's `follow`"),
            Self::InDraft => (section == Section::Draft, "stands only in a drafter's `steps`"),
            Self::InEncoder => (section == Section::Encoder, "stands only in a program that has `encodes`"),
        };
        (!allowed).then_some(fault)
    }
}

/// How a call of a primitive becomes nodes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Expands {
    /// This function gives its result.
    ToValue(fn(&mut dyn Expansion) -> Outcome<Array>),
    /// This function adds its nodes, and it has no result.
    ToEffect(fn(&mut dyn Expansion) -> Outcome<()>),
    /// The expander itself does the work.
    Control(Control),
}

impl Primitive {
    pub fn has_result(&self) -> bool {
        match self.expands {
            Expands::ToValue(_) => true,
            Expands::ToEffect(_) => false,
            Expands::Control(control) => control.has_result(),
        }
    }

    pub fn control(&self) -> Option<Control> {
        if let Expands::Control(control) = self.expands { Some(control) } else { None }
    }
}
