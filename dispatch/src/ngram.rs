//! Looks hashed n-grams up in their table, which stays in the checkpoint's mapped files on every device.

use std::sync::Arc;

use hipc_ir::format::{Row, Weights};
use hipc_ir::graph::Graph;

/// Tokens between two releases of a table's pages. Each row read maps far more than itself.
const RELEASE_EVERY: usize = 64;

pub(crate) struct Ngrams {
    weights: Arc<dyn Weights>,
    /// Each lookup's multipliers, sizes and offsets.
    integers: Vec<[Vec<i64>; 3]>,
    scratch: Row,
    fetched: usize,
}

impl Ngrams {
    pub fn new(graph: &Graph, weights: Arc<dyn Weights>) -> Self {
        let integers = graph
            .ngrams
            .iter()
            .map(|ngram| [ngram.multipliers, ngram.sizes, ngram.offsets].map(|tensor| weights.integers(tensor)));
        Self { integers: integers.collect(), weights, scratch: Row::default(), fetched: 0 }
    }

    /// Fills a row's fetched floats. `tokens` ends with that row's own.
    pub fn fetch(&mut self, graph: &Graph, tokens: &[u32], out: &mut [f32]) {
        self.fetched += 1;
        for (ngram, [multipliers, sizes, offsets]) in graph.ngrams.iter().zip(&self.integers) {
            let table = &graph.tensors[ngram.table];
            let each = sizes.len() / (multipliers.len() - 1);
            let earlier = tokens.iter().rev().skip(1).take_while(|&&token| token != ngram.boundary);
            let newest = tokens.last().into_iter().chain(earlier).chain(std::iter::repeat(&ngram.boundary));
            let hashes = newest.zip(multipliers).scan(0, |hash, (&token, multiplier)| {
                *hash ^= i64::from(token).wrapping_mul(*multiplier);
                Some(*hash)
            });
            let heads = hashes.skip(1).flat_map(|hash| std::iter::repeat_n(hash, each)).zip(sizes.iter().zip(offsets));
            for ((hash, (&size, &offset)), out) in heads.zip(out[ngram.at..][..ngram.len].chunks_mut(table.columns())) {
                // The contract has checked a checkpoint's partition. Random weights have none.
                let row = hash.rem_euclid(size.max(1)).wrapping_add(offset) as usize % table.rows();
                self.weights.dequantize(ngram.table, row, &mut self.scratch, out);
            }
            if self.fetched.is_multiple_of(RELEASE_EVERY) {
                self.weights.release(ngram.table, 0..table.rows());
            }
        }
    }
}
