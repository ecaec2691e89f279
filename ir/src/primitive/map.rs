//! `Map`: an expression as a step. Its operators and functions are the expander's own.

use super::signature::{Expands, ParamType, Primitive, Stands, required};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Map",
    doc: "The value of an expression.",
    params: &[required("is", ParamType::Value)],
    reads_input: false,
    stands: Stands::Anywhere,
    expands: Expands::ToValue(|call| call.array("is")),
};
