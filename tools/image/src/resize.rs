//! Antialiased resizing, with the bits that torchvision gives for bytes.
//!
//! The width changes first and the height second, and each pass rounds to bytes. Both passes are one loop, a weighted
//! sum of runs of `LANES` bytes, which the compiler vectorizes.

use crate::bitmap::{Bitmap, CHANNELS, Size};
use crate::filter::{Filter, Resampling};

/// The rows that change their width together.
const BAND: usize = 16;
/// The bytes that share a weight: a pixel from each row of a band, or as many neighbours in one row.
const LANES: usize = BAND * CHANNELS;

impl Bitmap {
    /// The image stretched or shrunk to `size`. An axis that keeps its length is not filtered.
    pub fn resized(&self, size: Size, filter: Filter) -> Bitmap {
        if self.rgb.is_empty() || size.height == 0 || size.width == 0 {
            return Bitmap::black(size);
        }
        if size.width == self.size.width {
            return self.with_height(size.height, filter);
        }
        let wide = self.with_width(size.width, filter);
        if size.height == self.size.height {
            return wide;
        }
        wide.with_height(size.height, filter)
    }

    fn with_width(&self, width: usize, filter: Filter) -> Bitmap {
        let resampling = Resampling::new(filter, self.size.width, width);
        let mut result = Bitmap::black(Size { height: self.size.height, width });
        // A band is transposed, so that the pixels of a column are neighbours.
        let mut old_columns = vec![[0; LANES]; self.size.width];
        let mut new_columns = vec![[0; LANES]; width];
        for top in (0..self.size.height).step_by(BAND) {
            let rows = BAND.min(self.size.height - top);
            for row in 0..rows {
                let pixels = self.row(top + row).as_chunks::<CHANNELS>().0;
                for (column, pixel) in old_columns.iter_mut().zip(pixels) {
                    column.as_chunks_mut().0[row] = *pixel;
                }
            }
            for (column, window) in new_columns.iter_mut().zip(&resampling.windows) {
                let runs = &old_columns.as_flattened()[window.first * LANES..];
                *column = blend(runs, LANES, &window.weights, resampling.fraction_bits);
            }
            for row in 0..rows {
                let pixels = result.row_mut(top + row).as_chunks_mut::<CHANNELS>().0;
                for (pixel, column) in pixels.iter_mut().zip(&new_columns) {
                    *pixel = column.as_chunks().0[row];
                }
            }
        }
        result
    }

    fn with_height(&self, height: usize, filter: Filter) -> Bitmap {
        if height == self.size.height {
            return self.clone();
        }
        let resampling = Resampling::new(filter, self.size.height, height);
        let mut result = Bitmap::black(Size { height, width: self.size.width });
        let stride = self.size.width * CHANNELS;
        let whole = stride - stride % LANES;
        for (row, window) in result.rgb.chunks_exact_mut(stride).zip(&resampling.windows) {
            let old_rows = &self.rgb[window.first * stride..];
            for at in (0..whole).step_by(LANES) {
                let run: [u8; LANES] = blend(&old_rows[at..], stride, &window.weights, resampling.fraction_bits);
                row[at..][..LANES].copy_from_slice(&run);
            }
            for at in whole..stride {
                [row[at]] = blend(&old_rows[at..], stride, &window.weights, resampling.fraction_bits);
            }
        }
        result
    }
}

/// The weighted sum of runs of `N` bytes that start `stride` apart, rounded to bytes.
fn blend<const N: usize>(bytes: &[u8], stride: usize, weights: &[i16], fraction_bits: u32) -> [u8; N] {
    let half = 1 << (fraction_bits - 1);
    let mut sums = [half; N];
    for (tap, &weight) in weights.iter().enumerate() {
        let run = &bytes[tap * stride..][..N];
        for (sum, &byte) in sums.iter_mut().zip(run) {
            *sum += i32::from(byte) * i32::from(weight);
        }
    }
    let mut blended = [0; N];
    for (byte, sum) in blended.iter_mut().zip(sums) {
        *byte = (sum >> fraction_bits).clamp(0, 255) as u8;
    }
    blended
}
