//! Lets a card choose among the settings that change no bit: the batches that are timed, the search, and what is kept.

mod search;
mod store;

use std::time::Instant;

use hipc_ir::DeviceId;
use hipc_ir::tape::{Kernel, Key, digest};
use hipc_kernels::cuda::{Tuning, specialize};
pub use search::{Timing, Trials, Tried, Tuned, candidates, search};
pub(crate) use store::KeptTuning;

use crate::{Engine, Feed, Result, Sampling, Sequence, Want};

/// A batch that is timed.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// As people know it.
    pub name: &'static str,
    pub rows: usize,
}

/// Whether a run's time counts.
#[derive(PartialEq)]
enum Run {
    WarmUp,
    Timed,
}

/// Times batches that all follow the same tokens. Its engine has room for two sequences.
pub struct Stopwatch<'a> {
    engine: &'a mut Engine,
    past: Sequence,
    /// Each batch has the first of these.
    tokens: &'a [u32],
    batches: &'a [Batch],
    /// All that the GPU runs for those.
    kernels: Vec<Kernel>,
    /// Timed runs of a batch, after one that compiles it and one that may capture it.
    repeat: usize,
}

impl<'a> Stopwatch<'a> {
    /// Feeds the past, which is not empty.
    pub fn new(
        engine: &'a mut Engine,
        past: &[u32],
        tokens: &'a [u32],
        batches: &'a [Batch],
        repeat: usize,
    ) -> Result<Self> {
        let mut kernels = Vec::new();
        for batch in batches {
            let tape = engine.compiler().tape(Key::serving(batch.rows, 1, false))?;
            kernels.extend(tape.kernels_on(DeviceId::MAIN).map(|id| tape.kernels[id].clone()));
        }
        let sequence = engine.open(Sampling::GREEDY)?;
        engine.feed(&sequence, past)?;
        Ok(Self { engine, past: sequence, tokens, batches, kernels, repeat })
    }

    fn run(&mut self, rows: usize, run: Run) -> Result<f64> {
        let sequence = self.engine.snapshot(&self.past)?;
        if run == Run::Timed {
            // The snapshot's copies must not count, and a read waits for them.
            self.engine.logits()?;
        }
        let started = Instant::now();
        self.engine
            .run_batch(&[Feed { sequence: &sequence, tokens: &self.tokens[..rows], want: Want::Last }], false)?;
        let seconds = started.elapsed().as_secs_f64();
        self.engine.close(sequence);
        Ok(seconds)
    }
}

impl Trials for Stopwatch<'_> {
    fn differ(&self, first: Tuning, second: Tuning) -> bool {
        self.kernels.iter().any(|kernel| specialize(kernel, &first) != specialize(kernel, &second))
    }

    /// Each time is the least of its runs, since whatever disturbs a run only slows it.
    fn time(&mut self, tuning: Tuning) -> Result<Timing> {
        self.engine.tune(tuning);
        let mut seconds = Vec::new();
        let mut bits = Vec::new();
        for batch in self.batches {
            self.run(batch.rows, Run::WarmUp)?;
            self.run(batch.rows, Run::WarmUp)?;
            let runs = (0..self.repeat).map(|_| self.run(batch.rows, Run::Timed)).collect::<Result<Vec<_>>>()?;
            seconds.push(runs.into_iter().fold(f64::INFINITY, f64::min));
            bits.extend(self.engine.logits()?.into_iter().map(f32::to_bits));
        }
        Ok(Timing { seconds, bits: digest(&bits) })
    }
}
