//! What the partial results of a split attention add up to, in plain loops. Both of its launches are judged by this.

use std::f64::consts::LN_2;

use hipc_ir::primitive::attend::{EMPTY_LSE, result_len};
use hipc_ir::primitive::merge::Partials;

/// Each row's result. A row whose partials are not all there is NaN.
pub(super) fn merged(layout: Partials, gives_lse: bool, bytes: &[u8], rows: usize) -> Vec<Vec<f32>> {
    let words = bytes.as_chunks::<4>().0;
    let number = |at: usize| u32::from_ne_bytes(words[at]) as usize;
    let float = |at: usize| f64::from(f32::from_ne_bytes(words[at]));
    let merge_row = |row: usize| {
        let first = number(2 * row);
        let count = number(2 * row + 1);
        if first + count > layout.room {
            return vec![f32::NAN; result_len(layout.heads, layout.width, gives_lse)];
        }
        let mut result = Vec::new();
        let mut log_sums = Vec::new();
        for head in 0..layout.heads {
            let start_of = |partial: usize| layout.first_at() + (partial * layout.heads + head) * layout.head_words();
            let starts = Vec::from_iter((first..first + count).map(start_of));
            let own_largest = |start: usize| float(start + layout.largest_at());
            let largest = starts.iter().map(|&start| own_largest(start)).fold(f64::NEG_INFINITY, f64::max);
            let weights = Vec::from_iter(starts.iter().map(|&start| (own_largest(start) - largest).exp2()));
            let sum_at =
                |at: usize| starts.iter().zip(&weights).map(|(start, weight)| weight * float(start + at)).sum::<f64>();
            let total = sum_at(layout.largest_at() + 1);
            result
                .extend((0..layout.width).map(|column| if count == 0 { 0.0 } else { (sum_at(column) / total) as f32 }));
            log_sums.push(if count == 0 { EMPTY_LSE } else { (LN_2 * largest + total.ln()) as f32 });
        }
        if gives_lse {
            result.extend(log_sums);
        }
        result
    };
    Vec::from_iter((0..rows).map(merge_row))
}
