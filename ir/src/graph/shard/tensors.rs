//! The part of each tensor that a rank holds, and the weights as one rank reads them.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::Sharded;
use super::cut::{Cut, Runs};
use crate::contract::Tensor;
use crate::format::{BOOK_COLUMNS, Code, Factors, Float, Format, NESTED_COLUMNS, Quantized, Row, Weights};
use crate::id::TensorId;
use crate::types::STRIP;

/// What each rank holds of a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TensorCut {
    Whole,
    /// The same rows of each expert.
    Rows(Cut),
    /// Some blocks of a grouped matrix.
    Blocks(Cut),
    /// One run of columns for each rank, of every row.
    Columns(Vec<Range<usize>>),
}

impl TensorCut {
    /// The shape of a rank's part. Only a matrix is cut.
    pub(super) fn shape(&self, whole: &Tensor) -> Vec<usize> {
        let mut experts = whole.experts();
        let mut rows = whole.expert_rows();
        let mut columns = whole.columns();
        match self {
            Self::Whole => return whole.shape.clone(),
            Self::Rows(cut) => rows = cut.count(),
            Self::Blocks(cut) => experts = cut.count(),
            Self::Columns(ranges) => columns = ranges[0].len(),
        }
        if whole.stacked { vec![experts, rows, columns] } else { vec![rows, columns] }
    }
}

/// Where a tensor of the ranks' graph comes from.
#[derive(Clone, Debug)]
pub enum Source {
    /// A part of one of the model's.
    Part { tensor: TensorId, cut: TensorCut },
    /// One float, the rank's own number. All else that differs between ranks is folded from it.
    Rank,
}

/// The columns that must stay together, if a row has at least two such units. A quantized row is cut only between its groups.
pub(super) fn column_unit(format: Format, columns: usize) -> Option<usize> {
    let unit = match format {
        Format::Float(_) => 1,
        Format::Quantized(format) if format.scale.is_nested() => NESTED_COLUMNS,
        Format::Quantized(format) => format.group.max(STRIP),
    };
    (columns.is_multiple_of(unit) && columns > unit).then_some(unit)
}

fn keep(bytes: &mut Vec<u8>, kept: Range<usize>) {
    bytes.truncate(kept.end);
    bytes.drain(..kept.start);
}

fn keep_factors(factors: &mut Factors, format: Quantized, columns: &Range<usize>) {
    let group_byte = |column: usize| column / format.group * format.scale.bits() / 8;
    keep(&mut factors.groups, group_byte(columns.start)..group_byte(columns.end));
    if format.scale.is_nested() {
        let outer_byte = |column: usize| column / NESTED_COLUMNS * Float::F16.bytes();
        keep(&mut factors.outer, outer_byte(columns.start)..outer_byte(columns.end));
    }
}

/// Drops all but these columns, which are whole units.
fn keep_columns(row: &mut Row, format: Format, columns: &Range<usize>) {
    let code_byte = |column: usize| match format {
        Format::Float(float) => column * float.bytes(),
        Format::Quantized(Quantized { code: Code::Book(book), .. }) => column / BOOK_COLUMNS * book.indices().bytes(),
        Format::Quantized(_) => column,
    };
    keep(&mut row.codes, code_byte(columns.start)..code_byte(columns.end));
    let Format::Quantized(format) = format else { return };
    keep_factors(&mut row.scales, format, columns);
    if format.bias {
        keep_factors(&mut row.biases, format, columns);
    }
}

/// The tensors of the ranks' graph, for one rank. It asks the model's weights for no row that the rank does not hold.
pub struct RankWeights {
    pub sharded: Arc<Sharded>,
    pub rank: usize,
    pub whole: Arc<dyn Weights>,
}

impl RankWeights {
    /// The row of the model's tensor that a row of the rank's comes from.
    fn whole_row(&self, own: TensorId, tensor: TensorId, cut: &TensorCut, row: usize) -> usize {
        let own_rows = self.sharded.graph.tensors[own].expert_rows();
        let all_rows = self.sharded.whole.tensors[tensor].expert_rows();
        match cut {
            TensorCut::Whole | TensorCut::Columns(_) => row,
            TensorCut::Rows(cut) => row / own_rows * all_rows + cut.0[self.rank].nth(row % own_rows),
            TensorCut::Blocks(cut) => cut.0[self.rank].nth(row / own_rows) * all_rows + row % own_rows,
        }
    }
}

impl Weights for RankWeights {
    fn format(&self, tensor: TensorId) -> Format {
        self.sharded.formats[tensor.0]
    }

    fn read(&self, own: TensorId, row: usize, out: &mut Row) {
        let Source::Part { tensor, cut } = &self.sharded.sources[own.0] else {
            out.clear();
            return out.codes.extend((self.rank as f32).to_le_bytes());
        };
        self.whole.read(*tensor, self.whole_row(own, *tensor, cut, row), out);
        if let TensorCut::Columns(columns) = cut {
            keep_columns(out, self.format(own), &columns[self.rank]);
        }
    }

    fn release(&self, own: TensorId, rows: Range<usize>) {
        let Source::Part { tensor, cut } = &self.sharded.sources[own.0] else { return };
        let whole_rows = rows.map(|row| self.whole_row(own, *tensor, cut, row));
        for range in Runs::from_iter(whole_rows.map(|row| row..row + 1)).ranges() {
            self.whole.release(*tensor, range);
        }
    }

    fn changed_file(&self) -> Option<&Path> {
        self.whole.changed_file()
    }
}
