//! Evaluates a tower's `encodes` for one image: how it is resized, cut into pictures and spelt as tokens.

use super::{Expander, Facts};
use crate::diagnostic::Report;
use crate::encoder::{Encodes, Tower};
use crate::graph::Graph;
use crate::limits;
use crate::syntax::{Container, EncodesPart, Program};
use crate::value::{Outcome, Value};

/// An image's size in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

/// How pixels are weighted as an image is resized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

/// What becomes of one image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImagePlan {
    /// It is resized to each of these in turn.
    pub sizes: Vec<Size>,
    pub filter: Filter,
    /// What a chat template writes for it.
    pub marker: String,
    /// Its tiles, if it is cut, and then the whole.
    pub pictures: Vec<PicturePlan>,
}

/// One input of the tower, with the text around its rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PicturePlan {
    /// Where a tile starts in the resized image. Without it, this is all of that image, resized once more.
    pub corner: Option<Corner>,
    pub size: Size,
    /// Its rows in the decoder.
    pub rows: usize,
    pub before: String,
    pub after: String,
}

/// The first pixel of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corner {
    pub top: usize,
    pub left: usize,
}

/// `program` is a tower's, and has been expanded with these facts.
pub fn plan_image(program: &Program, container: &Container, facts: &Facts, size: Size) -> Result<ImagePlan, Report> {
    let part = program.encodes.as_ref().expect("a tower has `encodes`");
    let mut expander = Expander::new(program, container, facts, Graph::default());
    let plan = expander.encodes(part).and_then(|encodes| {
        let Encodes::Image(tower) = encodes else { unreachable!("a tower encodes images") };
        expander.plan(part, &tower, size)
    });
    plan.map_err(|_| expander.graph.sources.report(&expander.errors))
}

impl<'a> Expander<'a> {
    fn plan(&mut self, part: &'a EncodesPart, tower: &Tower, size: Size) -> Outcome<ImagePlan> {
        let filter = self.typed(part.required("filter"), "`bilinear`, `bicubic` or `lanczos`", filter)?;
        let is_spelt = |value: &Value| value.as_text().filter(|marker| !marker.is_empty());
        let marker = self.typed(part.required("marker"), "a text that is not empty", is_spelt)?;
        let tile = self.field(part, "tile", "a tile's side", Value::as_size)?;
        let expected = format!("a list of 1 to 4 `[height, width]`, each of at most {} pixels", limits::RESIZED_PIXELS);
        let of_image = [("height", size.height), ("width", size.width)];
        let sizes = self.with_numbers(&of_image, |this| this.typed(part.required("sizes"), &expected, sizes))?;
        let resized = sizes[sizes.len() - 1];

        let side = tile.filter(|&side| resized.height.max(resized.width) > side);
        let picture = side.map_or(resized, |side| Size { height: side, width: side });
        if let Some(fault) = fault_of(tower, resized, picture) {
            let fault = format!(
                "an image of {}x{} becomes {}x{}, {fault}",
                size.width, size.height, resized.width, resized.height
            );
            return Err(self.fail_at(part.required("sizes").span, fault));
        }
        let rows = (picture.height / tower.row_side()) * (picture.width / tower.row_side());
        let tile_rows = side.map_or(0, |side| resized.height / side);
        let tile_columns = side.map_or(0, |side| resized.width / side);
        let of_grid = [("rows", tile_rows), ("columns", tile_columns)];

        let mut pictures = Vec::new();
        for row in 0..tile_rows {
            for column in 0..tile_columns {
                let of_tile = [of_grid, [("row", row), ("column", column)]].concat();
                pictures.push(PicturePlan {
                    corner: Some(Corner { top: row * picture.height, left: column * picture.width }),
                    size: picture,
                    rows,
                    before: self.spelling(part, "before_tile", &of_tile)?,
                    after: self.spelling(part, "after_tile", &of_tile)?,
                });
            }
        }
        let before = self.spelling(part, "before", &of_grid)?;
        let after = self.spelling(part, "after", &of_grid)?;
        pictures.push(PicturePlan { corner: None, size: picture, rows, before, after });
        Ok(ImagePlan { sizes, filter, marker, pictures })
    }

    fn spelling(&mut self, part: &'a EncodesPart, field: &str, numbers: &[(&'a str, usize)]) -> Outcome<String> {
        let text = self.with_numbers(numbers, |this| this.field(part, field, "text", Value::as_text))?;
        Ok(text.unwrap_or_default())
    }

    fn with_numbers<T>(&mut self, numbers: &[(&'a str, usize)], body: impl FnOnce(&mut Self) -> T) -> T {
        let mut frame = self.frame.clone();
        frame.locals.extend(numbers.iter().map(|&(name, number)| (name, Ok(Value::Int(number as i64)))));
        self.in_frame(frame, body)
    }
}

/// Why an image cannot be cut into such pictures for this tower, as the end of a sentence.
fn fault_of(tower: &Tower, image: Size, picture: Size) -> Option<String> {
    if !image.height.is_multiple_of(picture.height) || !image.width.is_multiple_of(picture.width) {
        return Some(format!("which is not whole tiles of {} pixels", picture.width));
    }
    let Some(patches) = tower.patches(picture.height, picture.width) else {
        return Some(format!("whose pictures are not whole squares of {} pixels", tower.row_side()));
    };
    (patches > tower.most_patches)
        .then(|| format!("whose pictures have {patches} patches, of at most {}", tower.most_patches))
}

fn filter(value: &Value) -> Option<Filter> {
    match value.as_text()?.as_str() {
        "bilinear" => Some(Filter::Bilinear),
        "bicubic" => Some(Filter::Bicubic),
        "lanczos" => Some(Filter::Lanczos),
        _ => None,
    }
}

fn sizes(value: &Value) -> Option<Vec<Size>> {
    let size = |item: &Value| {
        let [height, width] = item.as_shape()?.try_into().ok()?;
        (height.saturating_mul(width) <= limits::RESIZED_PIXELS).then_some(Size { height, width })
    };
    let Value::List(items) = value else { return None };
    let sizes: Vec<Size> = items.iter().map(size).collect::<Option<_>>()?;
    (1..=4).contains(&sizes.len()).then_some(sizes)
}
