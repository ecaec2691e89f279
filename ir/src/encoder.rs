//! What sets an encoder apart from a decoder: the input that it takes, and how a decoder takes in a tower's rows.

use serde::Serialize;

/// The input of an encoder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Encodes {
    /// With `pairs`, it scores two texts together.
    Text {
        pairs: bool,
    },
    Image(Tower),
}

/// An encoder of images. Its rows are the patches of one *picture*: an image, or one tile of an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tower {
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of the square of patches that becomes one row of the decoder.
    pub merge: usize,
    /// In one picture.
    pub most_patches: usize,
    /// The token that the decoder's other tables are given at a picture's rows.
    pub token: u32,
    pub two_way: TwoWay,
    /// For each of the decoder's first frequencies, the one of the [`AXES`] whose position it takes. It is empty if
    /// positions have one axis.
    pub axes: Vec<usize>,
}

/// The axes of a position in a sequence that has pictures: time, row and column.
pub const AXES: usize = 3;

/// Which of a decoder's attentions let a picture's rows see the whole picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TwoWay {
    None,
    /// Those that have a window.
    Windowed,
    All,
}

/// How a decoder sees: it takes this tower's rows, of this width, in place of token embeddings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sight {
    pub tower: Tower,
    pub width: usize,
}

/// Which of an encoder's rows become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Pooling {
    /// All the rows of an input.
    Whole,
    /// Each run of so many.
    Every(usize),
}

/// Floats that the host gives a row. A row that is given none has zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Given {
    /// Which text of a pair a token belongs to.
    Segment,
    /// A patch, by channel, row and column, from 0 to 1.
    Pixels,
    /// A patch's row and column, and its picture's rows and columns.
    Place,
    /// In a decoder, 1 for a row of a picture.
    IsSeen,
    /// What the tower has made of such a row.
    Seen,
    /// How far such a row is from its picture's first, on each of the [`AXES`].
    Offsets,
}

/// Where one [`Given`] stands among a row's fetched floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct GivenFloats {
    pub what: Given,
    pub at: usize,
    pub len: usize,
}

impl Encodes {
    pub fn pooling(&self) -> Pooling {
        match self {
            Self::Text { .. } => Pooling::Whole,
            Self::Image(tower) => Pooling::Every(tower.merged_patches()),
        }
    }
}

impl Tower {
    /// The patches that become one row.
    pub fn merged_patches(&self) -> usize {
        self.merge * self.merge
    }

    /// The side in pixels of the square that becomes one row.
    pub fn row_side(&self) -> usize {
        self.patch * self.merge
    }

    /// The patches of a picture, if they are whole squares. Pixels past the last whole patch are left out, as a
    /// convolution leaves them.
    pub fn patches(&self, height: usize, width: usize) -> Option<usize> {
        let [lines, columns] = [height, width].map(|side| side / self.patch);
        let is_squares = lines.is_multiple_of(self.merge) && columns.is_multiple_of(self.merge);
        Some(lines * columns).filter(|&patches| is_squares && patches > 0)
    }

    /// The rows of the decoder that must run in one forward.
    pub fn rows_together(&self) -> usize {
        if self.two_way == TwoWay::None { 1 } else { self.most_patches / self.merged_patches() }
    }
}

impl Pooling {
    /// Inputs that one forward may pool whole.
    pub const MOST_INPUTS: usize = 128;

    /// The rows that it makes of so many `rows`, which belong to so many `inputs`.
    pub fn pooled(self, rows: usize, inputs: usize) -> usize {
        match self {
            Self::Whole => inputs,
            Self::Every(count) => rows / count,
        }
    }

    /// The rows that a tape makes room for, if it takes up to so many `rows`.
    pub fn room(self, rows: usize) -> usize {
        self.pooled(rows, rows.min(Self::MOST_INPUTS)).next_power_of_two()
    }

    /// The rows of every input are a multiple of this.
    pub fn unit(self) -> usize {
        match self {
            Self::Whole => 1,
            Self::Every(count) => count,
        }
    }
}
