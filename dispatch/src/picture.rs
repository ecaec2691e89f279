//! The input of a tower, and the floats that its rows become: first the tower's own, and then the decoder's.

use hipc_ir::encoder::{Given, Tower};
use hipc_ir::graph::Graph;

use crate::state::PictureRows;
use crate::{Error, Result};

const CHANNELS: usize = 3;

/// An image, or one tile of an image, at the size at which a tower takes it.
#[derive(Clone, PartialEq, Eq)]
pub struct Picture {
    pub height: usize,
    pub width: usize,
    /// Lines from the top, with three bytes for each pixel.
    pub rgb: Vec<u8>,
}

/// A patch's place in its picture, counted in patches.
#[derive(Clone, Copy)]
struct Place {
    line: usize,
    column: usize,
}

/// Puts numbers where a row's floats have `what`, if the graph takes that.
pub(crate) fn fill(graph: &Graph, row: &mut [f32], what: Given, numbers: impl IntoIterator<Item = f32>) {
    if let Some(floats) = graph.floats_of(what) {
        row[floats.at..][..floats.len].iter_mut().zip(numbers).for_each(|(float, number)| *float = number);
    }
}

impl Picture {
    /// Seeded noise, of about so many of the tower's patches, on two lines of squares where there are enough.
    pub fn of_noise(tower: &Tower, patches: usize) -> Self {
        let squares = (patches.min(tower.most_patches) / tower.merged_patches()).max(1);
        let lines = if squares.is_multiple_of(2) { 2 } else { 1 };
        let height = lines * tower.row_side();
        let width = squares / lines * tower.row_side();
        let mut random = fastrand::Rng::with_seed(0);
        Self { height, width, rgb: (0..CHANNELS * height * width).map(|_| random.u8(..)).collect() }
    }

    /// 0 if the tower cannot cut it into whole squares.
    pub fn patches(&self, tower: &Tower) -> usize {
        tower.patches(self.height, self.width).unwrap_or(0)
    }

    /// Refuses a picture that the tower cannot cut into its patches.
    pub(crate) fn check(&self, tower: &Tower) -> Result<()> {
        let Self { height, width, .. } = *self;
        let is_whole = self.rgb.len() == CHANNELS * height * width;
        if is_whole && (1..=tower.most_patches).contains(&self.patches(tower)) {
            return Ok(());
        }
        Err(Error::Usage(format!("the tower cannot take a picture of {width}x{height}")))
    }

    /// Its rows in a sequence, from the position `start`.
    pub(crate) fn rows(&self, tower: &Tower, start: usize) -> PictureRows {
        PictureRows { start, lines: self.height / tower.row_side(), columns: self.width / tower.row_side() }
    }

    /// The floats of each patch, for the tower's graph. Patches go square by square, so that pooling takes neighbours.
    pub(crate) fn floats(&self, graph: &Graph, tower: &Tower) -> Vec<f32> {
        let Tower { patch, merge, .. } = *tower;
        let square_columns = self.width / tower.row_side();
        let mut floats = vec![0.0; self.patches(tower) * graph.fetched()];
        for (nth, row) in floats.chunks_mut(graph.fetched().max(1)).enumerate() {
            let square = nth / tower.merged_patches();
            let within = nth % tower.merged_patches();
            let line = square / square_columns * merge + within / merge;
            let column = square % square_columns * merge + within % merge;
            let place = [line, column, self.height / patch, self.width / patch];
            fill(graph, row, Given::Place, place.map(|number| number as f32));
            if let Some(pixels) = graph.floats_of(Given::Pixels) {
                self.copy_patch(Place { line, column }, patch, &mut row[pixels.at..][..pixels.len]);
            }
        }
        floats
    }

    /// Fills `out`, which is `[channel, line, column]`, with a patch of this `side`.
    fn copy_patch(&self, place: Place, side: usize, out: &mut [f32]) {
        for (nth, out) in out.chunks_mut(side).enumerate() {
            let first_pixel = (place.line * side + nth % side) * self.width + place.column * side;
            let bytes = self.rgb[CHANNELS * first_pixel + nth / side..].iter().step_by(CHANNELS);
            out.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = f32::from(byte) / 255.0);
        }
    }
}

/// The floats of a picture's rows for a decoder's graph, from the tower's `vectors`.
pub(crate) fn seen_floats(graph: &Graph, rows: PictureRows, vectors: &[f32]) -> Vec<f32> {
    let count = rows.positions().len();
    let mut floats = vec![0.0; count * graph.fetched()];
    let each = floats.chunks_mut(graph.fetched()).zip(vectors.chunks(vectors.len() / count));
    for (nth, (row, vector)) in each.enumerate() {
        fill(graph, row, Given::IsSeen, [1.0]);
        fill(graph, row, Given::Seen, vector.iter().copied());
        fill(graph, row, Given::Offsets, [0, nth / rows.columns, nth % rows.columns].map(|offset| offset as f32));
    }
    floats
}
