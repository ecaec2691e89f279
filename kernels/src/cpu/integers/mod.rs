//! Products of int8 vectors with tiles of integer codes.
//!
//! Weights are unpacked a [strip](strip) at a time. A few vectors take each strip from registers, in a [`sweep`]. More
//! share a chunk of strips in the first-level cache, in [`gemm`]. Both add the same terms in the same order, so a row has
//! the same bits in any batch.
//!
//! Every code is taken as the top bits of a byte `b` whose zero is 128, and a group adds `scale * unit * (b - 128) . x`.
//! The dot product is exact. So is the vector's *offset*, `-128 * unit * sum(x)`, since a unit has only 12 bits. One
//! fused multiply-add therefore gives an unsigned instruction the bits that a signed one gets by a multiplication.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

mod codes;
mod gemm;
mod strip;
mod sweep;
mod unpack;

use hipc_ir::format::{Book, Code, E2M1_DOUBLED, NON_LINEAR, Quantized};
use hipc_ir::tape::STRIP;

use self::codes::{Direct, FromBook, Source, Tabled};
use self::gemm::{Chunk, Fill, Gemm};
use self::sweep::Sweep;
use self::unpack::{Levels, Unpacker};
use super::panel::Panel;
use super::simd::Isa;
use crate::layout::Layout;

/// Fills the panel's outputs, with the code that is compiled for this format.
///
/// # Safety
/// As for [`Panel`], with weights in this layout and int8 inputs. The panel does not accumulate.
pub(super) unsafe fn multiply(isa: Isa, layout: &Layout, format: Quantized, panel: &Panel) {
    macro_rules! run {
        ($bits:literal, $groups:literal, zero: $zero:expr) => {
            run!($bits, $groups, Direct, Levels::new($bits, $zero, [0; 16], 1.0))
        };
        ($bits:literal, $groups:literal, $source:expr, $values:expr, $unit:expr) => {
            run!($bits, $groups, $source, Levels::new($bits, 1 << ($bits - 1), $values, $unit))
        };
        ($bits:literal, $groups:literal, $source:expr, $levels:expr) => {
            multiply_by(isa, &Unpacker::<_, $bits, $groups> { source: $source, layout, format, levels: $levels }, panel)
        };
    }
    macro_rules! run_book {
        ($bits:literal, $groups:literal, $book:ident, width: $width:literal) => {
            run!($bits, $groups, FromBook::<$width>::new($book), $book.values(), $book.unit())
        };
    }
    // Each case is compiled for every instruction set, so there are only those that some format has.
    // `Quantized::fault` refuses the others.
    match (format.code, STRIP.div_ceil(format.group)) {
        (Code::Int { bits: 1, zero }, 1) => run!(1, 1, zero: zero),
        (Code::Int { bits: 2, zero }, 1) => run!(2, 1, zero: zero),
        (Code::Int { bits: 2, zero }, 2) => run!(2, 2, zero: zero),
        (Code::Int { bits: 3, zero }, 1) => run!(3, 1, zero: zero),
        (Code::Int { bits: 3, zero }, 2) => run!(3, 2, zero: zero),
        (Code::Int { bits: 4, zero }, 1) => run!(4, 1, zero: zero),
        (Code::Int { bits: 4, zero }, 2) => run!(4, 2, zero: zero),
        (Code::Int { bits: 5, zero }, 1) => run!(5, 1, zero: zero),
        (Code::Int { bits: 6, zero }, 1) => run!(6, 1, zero: zero),
        (Code::Int { bits: 6, zero }, 2) => run!(6, 2, zero: zero),
        (Code::Int { bits: 8, zero }, 1) => run!(8, 1, zero: zero),
        (Code::NonLinear, 1) => run!(8, 1, Tabled, NON_LINEAR, 1.0),
        (Code::E2M1, 1) => run!(5, 1, Tabled, E2M1_DOUBLED, 0.5),
        (Code::E2M1, 2) => run!(5, 2, Tabled, E2M1_DOUBLED, 0.5),
        (Code::Book(book @ Book::Iq1), 1) => run_book!(5, 1, book, width: 8),
        (Code::Book(book @ Book::Iq1), 2) => run_book!(5, 2, book, width: 8),
        (Code::Book(book @ (Book::Iq2Xxs | Book::Iq2Xs | Book::Iq2S)), 1) => run_book!(7, 1, book, width: 8),
        (Code::Book(book @ (Book::Iq2Xxs | Book::Iq2Xs | Book::Iq2S)), 2) => run_book!(7, 2, book, width: 8),
        (Code::Book(book @ Book::Iq3Xxs), 1) => run_book!(7, 1, book, width: 4),
        (Code::Book(book @ Book::Iq3S), 1) => run_book!(5, 1, book, width: 4),
        (code, _) => unreachable!("no container has {code:?} in groups of {}", format.group),
    }
}

/// # Safety
/// As for [`multiply`].
unsafe fn multiply_by<C: Source, const BITS: usize, const GROUPS: usize>(
    isa: Isa,
    unpacker: &Unpacker<C, BITS, GROUPS>,
    panel: &Panel,
) {
    if panel.inputs.len() <= sweep::most_vectors(isa) {
        return isa.run(Sweep { unpacker, panel });
    }
    let fill = &|chunk: Chunk| isa.run(Fill { unpacker, chunk });
    isa.run(Gemm::<GROUPS> { layout: unpacker.layout, coding: unpacker.coding(), fill, panel });
}
