//! What a sequence has beside its tokens: the places of its pictures, and floats for rows that have yet to run.

use std::ops::Range;
use std::sync::Arc;

use super::State;

/// In a sequence, a picture's row has this bit in place of a token, and other bits that follow from the picture.
pub(crate) const MARK: u32 = 1 << 31;

/// The rows of a sequence that stand for one picture, line by line.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PictureRows {
    pub start: usize,
    pub lines: usize,
    pub columns: usize,
}

/// All the fetched floats of some consecutive positions.
#[derive(Clone)]
pub(super) struct GivenRows {
    pub positions: Range<usize>,
    pub floats: Arc<Vec<f32>>,
}

impl PictureRows {
    pub fn positions(self) -> Range<usize> {
        self.start..self.start + self.lines * self.columns
    }
}

impl State {
    /// Says where all the pictures of a sequence are, in order: those that it has, and those to come.
    pub fn place_pictures(&mut self, sequence: usize, pictures: Vec<PictureRows>) {
        self.with(sequence, |_, open| open.pictures = pictures);
    }

    /// Keeps the floats of the positions from `start` on, until those have run.
    pub fn give(&mut self, sequence: usize, start: usize, floats: Vec<f32>) {
        let Some(rows) = floats.len().checked_div(self.shape.fetched) else { return };
        let given = GivenRows { positions: start..start + rows, floats: Arc::new(floats) };
        self.with(sequence, |_, open| open.given.push(given));
    }

    /// The floats that a position has been given, if any.
    pub fn given(&self, sequence: usize, position: usize) -> Option<&[f32]> {
        self.get(sequence).given.iter().find_map(|given| given.of(position))
    }

    /// The position that a row's rotations start from. With several axes, all the rows of a picture start from one, and
    /// the text after it goes on from the end of its longer side.
    pub(super) fn rope_position(&self, sequence: usize, position: usize) -> usize {
        if !self.shape.has_axes {
            return position;
        }
        let mut saved = 0;
        for picture in self.get(sequence).pictures.iter().take_while(|picture| picture.start <= position) {
            if picture.positions().contains(&position) {
                return picture.start - saved;
            }
            saved += picture.positions().len() - picture.lines.max(picture.columns);
        }
        position - saved
    }

    /// The end of the picture that a position is in, if it is in one.
    pub(super) fn picture_end(&self, sequence: usize, position: usize) -> Option<usize> {
        let mut all = self.get(sequence).pictures.iter().map(|picture| picture.positions());
        all.find(|positions| positions.contains(&position)).map(|positions| positions.end)
    }
}

impl GivenRows {
    pub fn of(&self, position: usize) -> Option<&[f32]> {
        let len = self.floats.len() / self.positions.len().max(1);
        self.positions.contains(&position).then(|| &self.floats[(position - self.positions.start) * len..][..len])
    }
}
