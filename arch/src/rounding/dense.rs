//! The products and the factorization of f32 matrices that rounding needs. No result depends on the count of threads.

use std::ops::Range;

use rayon::prelude::*;

/// The side of the blocks into which triangular work is cut.
pub(super) const BLOCK: usize = 128;

/// A matrix that lies in a slice.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    row_step: usize,
    column_step: usize,
}

impl<'a> View<'a> {
    /// All of `values`, as rows of this width.
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, rows: values.len() / columns, columns, row_step: columns, column_step: 1 }
    }

    pub fn row_count(self) -> usize {
        self.rows
    }

    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, row_step: self.column_step, column_step: self.row_step, ..self }
    }

    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows);
        let values = self.values.get(range.start * self.row_step..).unwrap_or_default();
        Self { values, rows: range.len(), ..self }
    }

    pub fn columns(self, range: Range<usize>) -> Self {
        self.transposed().rows(range).transposed()
    }
}

/// Adds `factor * left * right` to the columns of `out` from `first` on. The rows of `out` are `width` wide.
pub(super) fn add_product(factor: f32, left: View, right: View, out: &mut [f32], width: usize, first: usize) {
    assert!(left.columns == right.rows && first + right.columns <= width && left.rows * width <= out.len());
    if left.rows == 0 || left.columns == 0 || right.columns == 0 {
        return;
    }
    // SAFETY: a view is only ever narrowed from a whole slice, so its elements lie in that, and the assertion covers `out`.
    unsafe {
        matrixmultiply::sgemm(
            left.rows,
            left.columns,
            right.columns,
            factor,
            left.values.as_ptr(),
            left.row_step as isize,
            left.column_step as isize,
            right.values.as_ptr(),
            right.row_step as isize,
            right.column_step as isize,
            1.0,
            out[first..].as_mut_ptr(),
            width as isize,
            1,
        );
    }
}

/// Summed in eight lanes, which the compiler keeps in one vector.
#[inline]
pub(super) fn dot(left: &[f32], right: &[f32]) -> f32 {
    let (left_eights, left_rest) = left.as_chunks::<8>();
    let (right_eights, right_rest) = right.as_chunks::<8>();
    let mut lanes = [0f32; 8];
    for (left, right) in left_eights.iter().zip(right_eights) {
        lanes = std::array::from_fn(|lane| lanes[lane] + left[lane] * right[lane]);
    }
    let rest: f32 = left_rest.iter().zip(right_rest).map(|(left, right)| left * right).sum();
    lanes.iter().sum::<f32>() + rest
}

/// Replaces the lower triangle of a symmetric matrix with `L`, where the matrix is `L Lᵀ`. The upper triangle is not read, and
/// is left with no meaning. It gives `false` unless the matrix is positive definite.
pub(super) fn cholesky(matrix: &mut [f32], side: usize) -> bool {
    for start in (0..side).step_by(BLOCK) {
        let end = side.min(start + BLOCK);
        let (own, below) = matrix[start * side..].split_at_mut((end - start) * side);
        let before = own.to_vec();
        let take_off_earlier_columns = |rows: &mut [f32]| {
            let mut products = vec![0.0; rows.len() / side * (end - start)];
            let earlier = View::new(&before, side).columns(0..start).transposed();
            add_product(1.0, View::new(rows, side).columns(0..start), earlier, &mut products, end - start, 0);
            for (row, products) in rows.chunks_mut(side).zip(products.chunks(end - start)) {
                row[start..end].iter_mut().zip(products).for_each(|(value, product)| *value -= product);
            }
        };

        take_off_earlier_columns(own);
        for nth in 0..end - start {
            let (done, rest) = own.split_at_mut(nth * side);
            solve_row(&mut rest[start..start + nth], done, side, start);
            let row = &mut rest[start..=start + nth];
            let pivot = row[nth] - dot(&row[..nth], &row[..nth]);
            if !pivot.is_normal() || pivot < 0.0 {
                return false;
            }
            row[nth] = pivot.sqrt();
        }

        let own = &*own;
        below.par_chunks_mut(2 * BLOCK * side).for_each(|rows| {
            take_off_earlier_columns(rows);
            rows.chunks_mut(side).for_each(|row| solve_row(&mut row[start..end], own, side, start));
        });
    }
    true
}

/// Finishes a row's part of one block of columns. `done` has the finished rows of that block, whose columns begin at `start`.
fn solve_row(part: &mut [f32], done: &[f32], side: usize, start: usize) {
    for nth in 0..part.len() {
        let other = &done[nth * side + start..];
        part[nth] = (part[nth] - dot(&part[..nth], &other[..nth])) / other[nth];
    }
}
