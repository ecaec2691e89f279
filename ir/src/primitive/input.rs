//! `Input`: floats that the host gives each row of an encoder. A row program reads them from the row table.

use super::expansion::{At, Expansion};
use super::signature::{Expands, ParamType, Primitive, Stands, required};
use crate::encoder::{Encodes, Given};
use crate::value::{Array, Outcome};

pub(super) const PRIMITIVE: Primitive = Primitive {
    name: "Input",
    doc: "In an encoder: what a row has beside its token. A text's has a `segment`, which is its token type. An image's has \
          `pixels`, `[3, patch, patch]` from 0 to 1, and a `place`, `[row, column, rows, columns]` in patches.",
    params: &[required("of", ParamType::Name)],
    reads_input: false,
    stands: Stands::InEncoder,
    expands: Expands::ToValue(expand),
};

fn expand(call: &mut dyn Expansion) -> Outcome<Array> {
    let name = call.text("of")?;
    let has = match (call.encodes()?, name.as_str()) {
        (Encodes::Text { .. }, "segment") => return call.given_floats(Given::Segment, Vec::new()),
        (Encodes::Image(tower), "pixels") => {
            return call.given_floats(Given::Pixels, vec![3, tower.patch, tower.patch]);
        }
        (Encodes::Image(_), "place") => return call.given_floats(Given::Place, vec![4]),
        (Encodes::Text { .. }, _) => "a text's rows have a `segment`",
        (Encodes::Image(_), _) => "an image's rows have `pixels` and a `place`",
    };
    Err(call.refuse(At::Argument("of"), format!("{has}, and no `{name}`")))
}
