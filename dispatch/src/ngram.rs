//! Looks hashed n-grams up in their table, which stays in the checkpoint's mapped files on every device.

use std::sync::Arc;

use hipc_ir::format::{Row, Weights};
use hipc_ir::graph::Graph;

/// Tokens between two releases of a table's pages. Each entry that is read maps far more than itself.
const RELEASE_EVERY: usize = 64;

/// How one lookup hashes tokens, and which part of its table each head has.
struct Hashing {
    /// One for each token of the longest n-gram, newest first.
    multipliers: Vec<i64>,
    /// Each head's count of entries.
    sizes: Vec<i64>,
    /// Each head's first entry.
    offsets: Vec<i64>,
}

impl Hashing {
    /// A hash for each head. The heads are shared equally among the n-grams that end `tokens`, from a length of 2 up.
    fn hashes(&self, tokens: &[u32], boundary: u32) -> impl Iterator<Item = i64> {
        let heads_per_length = self.sizes.len() / (self.multipliers.len() - 1);
        // The boundary stands for every token before the start, or before its own last appearance.
        let earlier = tokens.iter().copied().rev().skip(1).take_while(move |&token| token != boundary);
        let newest_first = tokens.last().copied().into_iter().chain(earlier).chain(std::iter::repeat(boundary));
        let by_length = newest_first.zip(&self.multipliers).scan(0i64, |hash, (token, &multiplier)| {
            *hash ^= i64::from(token).wrapping_mul(multiplier);
            Some(*hash)
        });
        by_length.skip(1).flat_map(move |hash| std::iter::repeat_n(hash, heads_per_length))
    }
}

/// The host's side of a graph's n-gram lookups.
pub(crate) struct Ngrams {
    weights: Arc<dyn Weights>,
    /// One for each lookup.
    hashings: Vec<Hashing>,
    scratch: Row,
    /// Tokens that have been looked up so far.
    fetched: usize,
}

impl Ngrams {
    pub fn new(graph: &Graph, weights: Arc<dyn Weights>) -> Self {
        let mut hashings = Vec::new();
        for ngram in &graph.ngrams {
            hashings.push(Hashing {
                multipliers: weights.integers(ngram.multipliers),
                sizes: weights.integers(ngram.sizes),
                offsets: weights.integers(ngram.offsets),
            });
        }
        Self { weights, hashings, scratch: Row::default(), fetched: 0 }
    }

    /// Fills a row's fetched floats. `tokens` ends with that row's own.
    pub fn fetch(&mut self, graph: &Graph, tokens: &[u32], out: &mut [f32]) {
        self.fetched += 1;
        for (ngram, hashing) in graph.ngrams.iter().zip(&self.hashings) {
            let table = &graph.tensors[ngram.table];
            let parts = hashing.sizes.iter().zip(&hashing.offsets);
            let heads = hashing.hashes(tokens, ngram.boundary).zip(parts);
            let outs = out[ngram.at..][..ngram.len].chunks_mut(table.columns());
            for ((hash, (&size, &offset)), out) in heads.zip(outs) {
                // The contract has checked a checkpoint's partition. Random weights have none, so the entry is wrapped
                // into the table.
                let entry = hash.rem_euclid(size.max(1)).wrapping_add(offset) as usize % table.rows();
                self.weights.dequantize(ngram.table, entry, &mut self.scratch, out);
            }
            if self.fetched.is_multiple_of(RELEASE_EVERY) {
                self.weights.release(ngram.table, 0..table.rows());
            }
        }
    }
}
