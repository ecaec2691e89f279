//! The choices that suit one card, and that change no bit of any result.
//!
//! A tape is built, and hashed, with its target's [`Tuning::typical`]. A device compiles the same kernels with its own.

use super::backend::LEAST_BLOCKS;

/// What the driver keeps of a multiprocessor's shared memory, for each block.
const RESERVED_BYTES: usize = 1 << 10;
/// The shared memory of the smallest multiprocessor.
const LEAST_SHARED_BYTES: usize = LEAST_BLOCKS.shared_bytes + RESERVED_BYTES;

/// What the kernels know of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub multiprocessors: usize,
    /// Of each multiprocessor. It follows from the target, and so, unlike the rest of a tuning, it may decide an order of sums.
    pub shared_bytes: usize,
}

impl Card {
    /// The best-known card of a compute capability.
    pub fn typical(capability: u32) -> Self {
        let multiprocessors = match capability {
            80 => 108,        // A100
            86 => 82,         // RTX 3090
            87 => 16,         // Jetson AGX Orin
            89 => 128,        // RTX 4090
            100..=103 => 148, // B200
            110 => 20,        // Jetson Thor
            120 => 170,       // RTX 5090
            121 => 48,        // DGX Spark
            _ => 132,         // H100
        };
        let shared_bytes = match capability {
            80 | 87 => 164 << 10,
            90..=110 => 228 << 10,
            _ => LEAST_SHARED_BYTES,
        };
        Self { multiprocessors, shared_bytes }
    }

    /// The most shared memory that each of so many blocks on one multiprocessor may have.
    pub(super) fn shared_bytes_for(self, blocks: usize) -> usize {
        self.shared_bytes / blocks - RESERVED_BYTES
    }

    /// The stages of a ring that fit beside a block's other shared memory. Two blocks share a multiprocessor if that
    /// leaves each with `least` stages. No ring takes a block past what every supported GPU has.
    pub(super) fn stages(self, other_bytes: usize, stage_bytes: usize, least: usize) -> usize {
        let with_blocks = |blocks: usize| {
            let room = self.shared_bytes_for(blocks).min(LEAST_BLOCKS.shared_bytes);
            room.saturating_sub(other_bytes) / stage_bytes
        };
        if with_blocks(2) >= least { with_blocks(2) } else { with_blocks(1) }
    }
}

/// How kernels are fitted to a card. A depth is the most stages of a ring, which has fewer where they do not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    pub card: Card,
    /// The blocks of a few-row matmul, for each multiprocessor.
    pub matmul_blocks: usize,
    pub matmul_depth: usize,
    /// The same two for attention.
    pub attention_blocks: usize,
    pub attention_depth: usize,
    pub tiled_depth: usize,
    /// The warps in a block of a tiled matmul of experts, at its widest sweep.
    pub tiled_warps: usize,
}

impl Tuning {
    pub const fn default_for(card: Card) -> Self {
        Self {
            card,
            matmul_blocks: 2,
            matmul_depth: 2,
            attention_blocks: 4,
            attention_depth: 6,
            tiled_depth: 4,
            // Two blocks of eight warps need more shared memory than the smaller multiprocessors have.
            tiled_warps: if card.shared_bytes > LEAST_SHARED_BYTES { 8 } else { 4 },
        }
    }

    /// The defaults for [`Card::typical`].
    pub fn typical(capability: u32) -> Self {
        Self::default_for(Card::typical(capability))
    }
}

/// One field of a [`Tuning`] that is worth timing.
#[derive(Clone, Copy, Debug)]
pub struct Knob {
    /// As people and stored files know it.
    pub name: &'static str,
    /// All that it may be.
    pub values: &'static [usize],
    field: fn(&mut Tuning) -> &mut usize,
}

impl Knob {
    pub const ALL: [Self; 6] = [
        Self { name: "matmul-blocks", values: &[1, 2, 3, 4], field: |tuning| &mut tuning.matmul_blocks },
        Self { name: "matmul-depth", values: &[1, 2, 3, 4], field: |tuning| &mut tuning.matmul_depth },
        Self { name: "attention-blocks", values: &[1, 2, 4, 8], field: |tuning| &mut tuning.attention_blocks },
        Self { name: "attention-depth", values: &[3, 4, 6, 8], field: |tuning| &mut tuning.attention_depth },
        Self { name: "tiled-depth", values: &[2, 3, 4], field: |tuning| &mut tuning.tiled_depth },
        Self { name: "tiled-warps", values: &[4, 8], field: |tuning| &mut tuning.tiled_warps },
    ];

    pub fn of(self, mut tuning: Tuning) -> usize {
        *(self.field)(&mut tuning)
    }

    /// The tuning with this knob turned. Gives nothing for a value that is not one of its own.
    pub fn turn(self, mut tuning: Tuning, value: usize) -> Option<Tuning> {
        *(self.field)(&mut tuning) = value;
        self.values.contains(&value).then_some(tuning)
    }
}
