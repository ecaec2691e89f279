//! The primitives that steer expansion, or that copy a target's nodes into its drafter. They have no operation or kernel
//! of their own, so only their signatures are here, and `expand/control.rs` runs them.

use super::signature::{Expands, ParamType, Primitive, Stands, optional, required};

/// A primitive that the expander runs itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    If,
    Layers,
    Repeat,
    Part,
    Experts,
    Unused,
    Tap,
    Borrow,
}

impl Control {
    pub fn has_result(self) -> bool {
        match self {
            Self::Experts | Self::Tap | Self::Borrow => true,
            Self::If | Self::Layers | Self::Repeat | Self::Part | Self::Unused => false,
        }
    }

    /// Whether its inner calls bind their names as if they stood in its place.
    pub fn is_transparent(self) -> bool {
        matches!(self, Self::If | Self::Layers | Self::Repeat | Self::Part)
    }
}

pub(super) const IF: Primitive = Primitive {
    name: "If",
    doc: "Runs one branch, chosen at compile time.",
    params: &[
        required("when", ParamType::Bool),
        required("then", ParamType::Steps),
        optional("else", ParamType::Steps),
    ],
    reads_input: false,
    stands: Stands::Anywhere,
    expands: Expands::Control(Control::If),
};

pub(super) const LAYERS: Primitive = Primitive {
    name: "Layers",
    doc: "Runs `steps` `count` times, with `layer` bound.",
    params: &[required("count", ParamType::Int), required("steps", ParamType::Steps)],
    reads_input: false,
    stands: Stands::OutsideExperts,
    expands: Expands::Control(Control::Layers),
};

pub(super) const REPEAT: Primitive = Primitive {
    name: "Repeat",
    doc: "Runs `steps` `count` times, with the number of the round bound to the name in `index`.",
    params: &[
        required("count", ParamType::Int),
        optional("index", ParamType::Binding),
        required("steps", ParamType::Steps),
    ],
    reads_input: false,
    stands: Stands::Anywhere,
    expands: Expands::Control(Control::Repeat),
};

pub(crate) const PART: Primitive = Primitive {
    name: "Part",
    doc: "Runs `steps`. A variant can replace them by this `name`.",
    params: &[optional("name", ParamType::Name), required("steps", ParamType::Steps)],
    reads_input: false,
    stands: Stands::Anywhere,
    expands: Expands::Control(Control::Part),
};

pub(super) const EXPERTS: Primitive = Primitive {
    name: "Experts",
    doc: "A mixture of experts. Runs `steps` once for each of `ids`, and sums the results weighted by `mix`. Each weight \
          inside gains a first axis of `count` experts. With `each`, the input's first axis has an entry for each of `ids`. \
          Without `mix`, so has the result.",
    params: &[
        required("count", ParamType::Int),
        required("ids", ParamType::Value),
        optional("mix", ParamType::Value),
        optional("each", ParamType::Bool),
        required("steps", ParamType::Steps),
    ],
    reads_input: true,
    stands: Stands::OutsideExperts,
    expands: Expands::Control(Control::Experts),
};

pub(super) const UNUSED: Primitive = Primitive {
    name: "Unused",
    doc: "Names tensors, or prefixes of them, that a checkpoint may have or lack. They are never read.",
    params: &[required("weights", ParamType::Names)],
    reads_input: false,
    stands: Stands::Anywhere,
    expands: Expands::Control(Control::Unused),
};

pub(super) const TAP: Primitive = Primitive {
    name: "Tap",
    doc: "In a drafter's `follow`: the target's residual after each of `layers`, joined into one vector. Without \
          `layers`, it gives the input of the target's head.",
    params: &[optional("layers", ParamType::Value)],
    reads_input: false,
    stands: Stands::InFollow,
    expands: Expands::Control(Control::Tap),
};

pub(super) const BORROW: Primitive = Primitive {
    name: "Borrow",
    doc: "In a drafter: runs the input through a `part` of the target, which is `embedding` or `head`.",
    params: &[required("part", ParamType::Name)],
    reads_input: true,
    stands: Stands::InDrafter,
    expands: Expands::Control(Control::Borrow),
};
