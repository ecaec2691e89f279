//! A tensor of scales or biases, each of which serves one block of a matrix: a group in a row, a whole row, a rectangle or
//! the whole matrix.

use std::ops::Range;

use hipc_ir::format::Scale;
use safetensors::Dtype;

use crate::catalog::{Element, Stored};
use crate::scheme::Declared;

/// The sizes of a group that kernels have, largest first.
const KERNEL_GROUPS: [usize; 4] = [128, 64, 32, 16];

/// The size of a module's matrices.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub experts: usize,
    /// Of each expert.
    pub rows: usize,
    pub columns: usize,
}

impl Extent {
    pub fn of(shape: &[usize]) -> Self {
        match shape {
            [experts @ .., rows, columns] => Self { experts: experts.iter().product(), rows: *rows, columns: *columns },
            _ => Self { experts: 1, rows: 1, columns: shape.iter().product() },
        }
    }
}

/// How one axis of a matrix is divided into blocks.
#[derive(Clone, Copy, Debug)]
struct Division {
    /// The rows or columns in a block. The last block may have fewer.
    each: usize,
    /// The elements of the tensor from one block's to the next.
    stride: usize,
}

/// The factors of a matrix.
#[derive(Clone, Debug)]
pub(super) struct Grid {
    pub stored: Stored,
    pub scale: Scale,
    extent: Extent,
    expert_stride: usize,
    rows: Division,
    columns: Division,
}

/// The places in each of `count` blocks that cover `size`. It tries, in this order: a declared size that gives whole blocks,
/// one block for all, and a declared size that leaves the last block short.
fn block_size(size: usize, count: usize, declared: &[usize]) -> Option<usize> {
    let is_count = |each: &usize| size.div_ceil(*each) == count;
    let whole = declared.iter().copied().filter(|each| size.is_multiple_of(*each));
    whole.chain([size.max(1)]).chain(declared.iter().copied()).find(is_count)
}

impl Grid {
    /// One for each group of a row, in the shape of the matrix. `leading` is that shape without its columns.
    pub fn of_groups(
        stored: Stored,
        scale: Scale,
        leading: &[usize],
        columns: usize,
        group: usize,
        label: &str,
    ) -> Result<Self, String> {
        check_dtype(&stored, scale, label)?;
        let groups = columns.div_ceil(group);
        let expected = [leading, &[groups]].concat();
        if stored.shape != expected {
            return Err(format!(
                "`{}` is {:?}, but {label} with groups of {group} needs {expected:?}",
                stored.name, stored.shape
            ));
        }
        let extent = Extent::of(&[leading, &[columns]].concat());
        let rows = Division { each: 1, stride: groups };
        let columns = Division { each: group, stride: 1 };
        Ok(Self { stored, scale, extent, expert_stride: extent.rows * groups, rows, columns })
    }

    /// Whichever blocks the tensor's shape tells of. If it `is_transposed`, its rows are those of the matrix's columns.
    pub fn of_blocks(
        stored: Stored,
        extent: Extent,
        declared: &Declared,
        is_transposed: bool,
        label: &str,
    ) -> Result<Self, String> {
        let scale = stored.element.float().map_or(Scale::E8M0, Scale::Float);
        check_dtype(&stored, scale, label)?;
        let is_shared = stored.shape.iter().product::<usize>() == 1;
        let has_experts = extent.experts > 1 && !is_shared;
        let counts = match &stored.shape[usize::from(has_experts)..] {
            _ if has_experts && stored.shape[0] != extent.experts => None,
            _ if is_shared => Some((1, 1)),
            [] => Some((1, 1)),
            &[rows] => Some((rows, 1)),
            &[columns, rows] if is_transposed => Some((rows, columns)),
            &[rows, columns] | &[1, rows, columns] | &[rows, 1, columns, 1] => Some((rows, columns)),
            _ => None,
        };
        // Powers of two as scales are the mark of MX formats, whose groups are always of 32.
        let column_sizes = [&declared.columns[..], if scale == Scale::E8M0 { &[32] } else { &[] }].concat();
        let divisions = counts.and_then(|(rows, columns)| {
            let (row_stride, column_stride) = if is_transposed { (1, rows) } else { (columns, 1) };
            let each_row = block_size(extent.rows, rows, &[&[1], &declared.rows[..]].concat())?;
            let each_column = block_size(extent.columns, columns, &column_sizes)?;
            Some((
                rows * columns,
                Division { each: each_row, stride: row_stride },
                Division { each: each_column, stride: column_stride },
            ))
        });
        let Some((count, rows, columns)) = divisions else {
            let Extent { rows, columns, .. } = extent;
            return Err(format!(
                "`{}` is {:?}, which fits no block that the config declares for {label} of [{rows}, {columns}]",
                stored.name, stored.shape
            ));
        };
        Ok(Self { stored, scale, extent, expert_stride: if has_experts { count } else { 0 }, rows, columns })
    }

    /// One for each group of a row, and then some padding in each row.
    pub fn of_padded_rows(stored: Stored, extent: Extent, group: usize, label: &str) -> Result<Self, String> {
        let scale = stored.element.float().map_or(Scale::E8M0, Scale::Float);
        let padded = stored.columns().max(extent.columns.div_ceil(group));
        Ok(Self { extent, ..Self::of_groups(stored, scale, &[extent.rows], padded * group, group, label)? })
    }

    /// The factors of the transposed matrices.
    pub fn transposed(self) -> Self {
        let extent = Extent { rows: self.extent.columns, columns: self.extent.rows, ..self.extent };
        Self { extent, rows: self.columns, columns: self.rows, ..self }
    }

    pub fn block_columns(&self) -> usize {
        self.columns.each
    }

    /// The blocks in a row.
    pub fn count(&self) -> usize {
        self.extent.columns.div_ceil(self.columns.each)
    }

    pub fn has_one_row_each(&self) -> bool {
        self.rows.each == 1
    }

    /// The largest group of a kernel's that never straddles two blocks.
    pub fn kernel_group(&self) -> Result<usize, String> {
        let each = self.columns.each;
        let fits = |group: &usize| each.is_multiple_of(*group) || self.count() == 1;
        KERNEL_GROUPS
            .into_iter()
            .find(fits)
            .ok_or_else(|| format!("`{}`: no kernel has groups of {each}", self.stored.name))
    }

    /// Appends the factor of each `group` columns in a row, which is numbered through all experts.
    pub fn read(&self, row: usize, group: usize, out: &mut Vec<u8>) {
        let size = self.scale.bits() / 8;
        let within = row % self.extent.rows;
        let first = row / self.extent.rows * self.expert_stride + within / self.rows.each * self.rows.stride;
        let bytes = &self.stored.bytes()[first * size..];
        let groups = self.extent.columns.div_ceil(group);
        if self.columns.each == group && self.columns.stride == 1 {
            return out.extend(&bytes[..groups * size]);
        }
        for nth in 0..groups {
            out.extend(&bytes[nth * group / self.columns.each * self.columns.stride * size..][..size]);
        }
    }

    /// Drops the pages of some rows, if those have factors of their own.
    pub fn release(&self, part: &Range<usize>, rows: usize) {
        if self.rows.each == 1 && self.columns.stride == 1 && self.stored.range.len() >= rows {
            self.stored.release(part, rows);
        }
    }
}

fn check_dtype(side: &Stored, scale: Scale, label: &str) -> Result<(), String> {
    match (scale, side.element) {
        (Scale::Float(float), element) if element.float() == Some(float) => Ok(()),
        (Scale::E4M3, Element::Plain(Dtype::F8_E4M3 | Dtype::U8))
        | (Scale::E8M0, Element::Plain(Dtype::F8_E8M0 | Dtype::U8)) => Ok(()),
        _ => Err(format!("`{}` has the dtype {}, which {label} scales cannot have", side.name, side.element)),
    }
}
