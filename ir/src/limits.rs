//! How large a program may be. Each limit is far above any published model.

/// Bytes in one program or library file.
pub const FILE_BYTES: usize = 1 << 20;
/// Libraries that one program uses, directly or not.
pub const LIBRARIES: usize = 64;
/// Programs that one extends, directly or not.
pub const ANCESTORS: usize = 16;
/// Bytes, roughly, that are copied for the `use`s of all containers, and for one `replace`.
pub const COPIED_BYTES: usize = 16 << 20;
/// Brackets inside each other in a file.
pub const FILE_NESTING: usize = 40;
/// Operations inside each other in an expression.
pub const EXPRESSION_NESTING: usize = 64;
/// Steps that call steps, and functions or config names that use others.
pub const CALL_NESTING: usize = 48;
/// Layers of one `Layers`, and rounds of one `Repeat`.
pub const LAYERS: usize = 1024;
/// Nodes in the expanded graph.
pub const NODES: usize = 200_000;
/// Expressions, calls and array elements evaluated while expanding.
pub const WORK: usize = 20_000_000;
/// Elements in one row's array. Indices are held in f32, which is exact up to here.
pub const ELEMENTS: usize = 1 << 24;
/// Axes of an array.
pub const RANK: usize = 8;
/// Values that a `TopK` keeps.
pub const TOP_K: usize = 256;
/// Width of an attention head's value.
pub const HEAD_WIDTH: usize = 1024;
/// Width of its key, which in a latent cache holds the value and more.
pub const KEY_WIDTH: usize = 1280;
/// Width of a recurrence's keys.
pub const RECURRENCE_WIDTH: usize = 256;
/// Terms in the formula of an attention's score.
pub const SCORE_TERMS: usize = 128;
/// How far back a convolution or an n-gram reaches.
pub const REACH: usize = 256;
/// Groups of keys that a query may choose, and the elements of all its heads.
pub const CHOSEN_GROUPS: usize = 4096;
pub const CHOOSING_WIDTH: usize = 16384;
/// Rows of a sequence that may be tentative at once.
pub const TENTATIVE: usize = 16;
/// Positions in a sequence.
pub const CONTEXT: usize = 1 << 24;
/// Rows of one input of an encoder, which all run in one forward.
pub const INPUT_ROWS: usize = 1 << 15;
/// The side of a patch in pixels, and of a square of patches that are merged.
pub const PATCH_SIDE: usize = 256;
pub const MERGE_SIDE: usize = 8;
/// Pixels of an image as a tower resizes it.
pub const RESIZED_PIXELS: usize = 1 << 26;
/// The most cards that run one model.
pub const CARDS: usize = 16;
