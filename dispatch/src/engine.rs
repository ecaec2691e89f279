//! A loaded model: its executor and its sequences. One kind of batch serves decode, prefill, verify and any mix of them.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hipc_ir::format::Weights;
use hipc_ir::graph::Graph;
use hipc_ir::limits;
use hipc_ir::table::NOT_FINITE;
use hipc_ir::tape::Key;
use hipc_kernels::cuda::Tuning;

use crate::cost::{Arithmetic, Operations};
use crate::executor::{Executor, Output, Staged};
use crate::load::{Loader, Resident};
use crate::ngram::Ngrams;
use crate::state::{Batch, Keep, Order, State};
use crate::tune::KeptTuning;
use crate::{Compiler, Error, Probe, Progress, Result, Sampling, Settings};

/// An open sequence of one engine.
#[derive(Debug, PartialEq, Eq)]
pub struct Sequence(pub(crate) usize);

/// The rows of a feed that get logits and a sampled token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    Nothing,
    Last,
    All,
}

/// Tokens that a batch appends to one sequence.
#[derive(Clone, Copy)]
pub struct Feed<'a> {
    pub sequence: &'a Sequence,
    pub tokens: &'a [u32],
    pub want: Want,
}

/// A model that is loaded on a device, with its KV cache and its open sequences.
///
/// A caller opens a [`Sequence`], appends tokens to it, and closes it to give its pages back. [`Self::run_batch`] appends
/// to several sequences at once, up to [`Self::batch_rows`] rows in all, and samples a token for each row that wants one.
/// [`Self::feed`] takes a prompt of any length. The logits of a batch can be read until the next one runs.
///
/// Rows stay for good unless they come from [`Self::run_tentative`], in which case [`Self::commit`] says how many do.
/// An engine runs what it is given and decides nothing: [`Scheduler`](crate::Scheduler) makes batches from requests.
pub struct Engine {
    pub(crate) executor: Box<dyn Executor>,
    compiler: Compiler,
    /// The device, in words.
    name: String,
    kept_tuning: Option<KeptTuning>,
    host_cache_bytes: u64,
    gpu_bytes: u64,
    first_gpu: usize,
    pub(crate) state: State,
    /// Whether it has as many sequences as memory allowed.
    pub(crate) has_spare_sequences: bool,
    /// Tokens below this can be fed.
    token_limit: usize,
    ngrams: Ngrams,
    pub(crate) weights: Arc<dyn Weights>,
    /// How many threads of the host it may use.
    pub(crate) threads: usize,
    /// The layout of the last batch.
    pub(crate) batch: Batch,
    /// Whether the last batch kept the residual after each layer.
    tapped: bool,
    /// The samples of the last batch's wanted rows.
    sampled: Vec<u32>,
}

/// Some weights are read from their files for as long as the model runs, so a batch is checked before and after.
pub(crate) fn unchanged(weights: &dyn Weights) -> Result<()> {
    match weights.changed_file() {
        Some(path) => Err(Error::Changed(path.to_owned())),
        None => Ok(()),
    }
}

impl Engine {
    /// Checks that the model fits before it allocates or loads anything.
    pub fn new(
        graph: Arc<Graph>,
        weights: Arc<dyn Weights>,
        settings: &Settings,
        progress: Progress,
    ) -> Result<Engine> {
        settings.check()?;
        let Resident { executor, compiler, state, name, kept_tuning, host_cache_bytes, gpu_bytes, first_gpu } =
            Loader { graph: &graph, weights: &weights, settings, progress }.load()?;
        unchanged(&*weights)?;
        Ok(Engine {
            executor,
            compiler,
            name,
            kept_tuning,
            host_cache_bytes,
            gpu_bytes,
            first_gpu,
            state,
            has_spare_sequences: settings.spare_sequences,
            token_limit: graph.token_limit(),
            ngrams: Ngrams::new(&graph, weights.clone()),
            weights,
            threads: settings.threads,
            batch: Batch::default(),
            tapped: false,
            sampled: Vec::new(),
        })
    }

    pub fn compiler(&self) -> &Compiler {
        &self.compiler
    }

    /// The keys of the tapes that a batch can run without lowering or compiling anything.
    pub fn ready_keys(&self) -> Vec<Key> {
        self.executor.ready_keys()
    }

    /// The device, in words.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The host's memory that it may come to use for its caches. The system counts that as free until it is written.
    pub fn promised_host_bytes(&self) -> u64 {
        self.host_cache_bytes
    }

    /// The number of the GPU that has its first layers or its first rank. It is 0 without one.
    pub fn first_gpu(&self) -> usize {
        self.first_gpu
    }

    /// What its weights, caches and scratch take of that GPU.
    pub fn gpu_bytes(&self) -> u64 {
        self.gpu_bytes
    }

    /// Whether its ranks have failed, so that the model must be loaded again.
    pub fn has_given_up(&self) -> bool {
        self.executor.has_given_up()
    }

    /// How the kernels are fitted to the card. Only a GPU has a tuning.
    pub fn tuning(&self) -> Option<Tuning> {
        self.executor.tuning()
    }

    /// Later batches compile their kernels again, with this tuning. The last batch's logits can no longer be read.
    pub fn tune(&mut self, tuning: Tuning) {
        self.executor.tune(tuning);
    }

    /// Keeps a tuning for later loads of this model on this kind of card, and gives its file.
    pub fn keep_tuning(&self, tuning: Tuning) -> Result<PathBuf> {
        let nowhere = || Error::Usage("there is no cache folder in which to keep a tuning".into());
        self.kept_tuning.as_ref().ok_or_else(nowhere)?.put(tuning)
    }

    /// The bytes a second of one plain read of the loaded weights, with the threads and pages that a batch has. The
    /// reference and a split model have none.
    pub fn bandwidth(&mut self) -> Result<Option<f64>> {
        self.executor.bandwidth()
    }

    /// The work of feeding the tokens at these positions. Only the CPU can measure its peak, so other devices give nothing.
    pub fn arithmetic(&self, positions: Range<usize>) -> Result<Option<Arithmetic>> {
        let Operations { with_floats, with_integers, in_attention } =
            self.compiler.operations(positions, self.batch_rows())?;
        let operations = with_floats + with_integers;
        if operations == 0 {
            return Ok(None);
        }
        // A peak takes time to measure, so one that nothing is held against is left out.
        let peak = |integers, count| if count > 0 { self.executor.peak(integers) } else { Some(f64::INFINITY) };
        let Some(float_peak) = peak(false, with_floats + in_attention) else { return Ok(None) };
        let Some(integer_peak) = peak(true, with_integers) else { return Ok(None) };
        let weight_seconds = with_floats as f64 / float_peak + with_integers as f64 / integer_peak;
        Ok(Some(Arithmetic {
            operations,
            peak_per_second: operations as f64 / weight_seconds,
            attention_operations: in_attention,
            least_seconds: weight_seconds + in_attention as f64 / float_peak,
        }))
    }

    /// The most rows that a batch may have.
    pub fn batch_rows(&self) -> usize {
        self.state.shape.batch_rows
    }

    /// The most tokens that a sequence may have.
    pub fn context(&self) -> usize {
        self.state.shape.context
    }

    /// Starts an empty sequence.
    pub fn open(&mut self, sampling: Sampling) -> Result<Sequence> {
        sampling.check()?;
        let sequence = self.state.open().ok_or_else(|| self.no_place())?;
        self.state.set_sampling(sequence, sampling, 0);
        Ok(Sequence(sequence))
    }

    /// Gives the sequence's pages back.
    pub fn close(&mut self, sequence: Sequence) {
        self.state.close(sequence.0);
    }

    /// A second sequence with all that this one has, which is how a point is saved and later resumed from. The two share
    /// their whole pages.
    pub fn snapshot(&mut self, sequence: &Sequence) -> Result<Sequence> {
        self.admit(sequence, &[])?;
        if !self.state.tentative(sequence.0).is_empty() {
            return Err(Error::Usage("a snapshot cannot hold tentative rows".into()));
        }
        let (sampling, reply) = self.state.sampling(sequence.0);
        let copy = self.fork(sequence, self.length(sequence))?.ok_or_else(|| self.no_place())?;
        self.state.set_sampling(copy.0, sampling, reply);
        Ok(copy)
    }

    /// A sequence, with no sampling yet, from a length that another remembers. Gives nothing if there is no room.
    pub(crate) fn fork(&mut self, sequence: &Sequence, length: usize) -> Result<Option<Sequence>> {
        let Some(fork) = self.state.fork(sequence.0, length) else { return Ok(None) };
        if let Err(error) = self.executor.fork(&fork) {
            self.state.close(fork.to);
            return Err(error);
        }
        Ok(Some(Sequence(fork.to)))
    }

    fn no_place(&self) -> Error {
        Error::Usage(format!("all {} sequences are open, or the cache is full", self.state.shape.sequences))
    }

    /// Keeps the first `rows` of a sequence's tentative rows, and drops the others. Nothing runs: a delta rule takes the kept
    /// rows in from its log in the next batch.
    pub fn commit(&mut self, sequence: &Sequence, rows: usize) -> Result<()> {
        self.admit(sequence, &[])?;
        let tentative = self.state.tentative(sequence.0).len();
        if rows > tentative {
            return Err(Error::Usage(format!("{rows} rows cannot be kept of {tentative}")));
        }
        self.state.commit(sequence.0, rows);
        Ok(())
    }

    /// A sequence's tokens, with its tentative ones.
    pub(crate) fn tokens(&self, sequence: &Sequence) -> &[u32] {
        self.state.tokens(sequence.0).unwrap_or_default()
    }

    /// A sequence's length, with its tentative rows.
    pub fn length(&self, sequence: &Sequence) -> usize {
        self.tokens(sequence).len()
    }

    /// Refuses tokens that could not follow what a sequence has.
    pub fn admit(&self, sequence: &Sequence, tokens: &[u32]) -> Result<()> {
        let Some(known) = self.state.tokens(sequence.0) else {
            return Err(Error::Usage("this sequence is another engine's".into()));
        };
        self.admit_after(known.len(), tokens)
    }

    /// Refuses tokens that could not follow `known` others.
    pub(crate) fn admit_after(&self, known: usize, tokens: &[u32]) -> Result<()> {
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= self.token_limit) {
            return Err(Error::Token { token, vocabulary: self.token_limit });
        }
        let length = known + tokens.len();
        let context = self.context();
        if length > context {
            return Err(Error::Context { length, context });
        }
        Ok(())
    }

    /// Appends any number of tokens, in as many batches as they need, and samples the next.
    pub fn feed(&mut self, sequence: &Sequence, tokens: &[u32]) -> Result<u32> {
        self.admit(sequence, tokens)?;
        let mut chunks = tokens.chunks(self.batch_rows()).peekable();
        let mut next = None;
        while let Some(tokens) = chunks.next() {
            let want = if chunks.peek().is_some() { Want::Nothing } else { Want::Last };
            next = self.run_batch(&[Feed { sequence, tokens, want }], false)?.first().copied();
        }
        next.ok_or_else(|| Error::Usage("the prompt has no tokens".into()))
    }

    /// Appends tokens to sequences in one batch, and gives the token sampled for each wanted row, in the order fed. With
    /// `hidden`, the residual after each layer is kept too.
    pub fn run_batch(&mut self, feeds: &[Feed], hidden: bool) -> Result<&[u32]> {
        self.run_feeds(feeds, Keep::All, hidden, Probe::None)
    }

    /// As [`Self::run_batch`]. With a probe, launches run one by one.
    pub fn run_probed(&mut self, feeds: &[Feed], hidden: bool, probe: Probe) -> Result<&[u32]> {
        self.run_feeds(feeds, Keep::All, hidden, probe)
    }

    /// As [`Self::run_batch`], for rows that may be taken back.
    pub fn run_tentative(&mut self, feeds: &[Feed]) -> Result<&[u32]> {
        self.run_feeds(feeds, Keep::Tentatively, false, Probe::None)
    }

    fn run_feeds(&mut self, feeds: &[Feed], keep: Keep, hidden: bool, probe: Probe) -> Result<&[u32]> {
        self.admit_feeds(feeds, keep)?;
        let mut orders = Vec::with_capacity(feeds.len());
        for &Feed { sequence, tokens, want } in feeds {
            // An encoder samples nothing, and pooling says which rows it gives.
            let want = if self.is_encoder() { Want::Nothing } else { want };
            orders.push(Order { sequence: sequence.0, tokens, want, keep, drafts: 0, repeats: 0 });
        }
        if self.run(&orders, hidden, probe)?.is_none() {
            return Err(Error::Usage("the cache is full".into()));
        }
        match self.sampled.iter().position(|&token| token == NOT_FINITE) {
            Some(row) => Err(Error::NotFinite(self.state.words.table().row(row).position as usize)),
            None => Ok(&self.sampled),
        }
    }

    /// Refuses feeds that one batch or their sequences could not take.
    fn admit_feeds(&self, feeds: &[Feed], keep: Keep) -> Result<()> {
        let rows: usize = feeds.iter().map(|feed| feed.tokens.len()).sum();
        let came_before = |at: usize| feeds[..at].iter().any(|earlier| earlier.sequence == feeds[at].sequence);
        let has_one_twice = (0..feeds.len()).any(came_before);
        if has_one_twice || !(1..=self.batch_rows()).contains(&rows) {
            return Err(Error::Usage(format!("a batch takes 1 to {} rows, and each sequence once", self.batch_rows())));
        }
        for feed in feeds {
            self.admit(feed.sequence, feed.tokens)?;
        }
        let too_many =
            |feed: &Feed| self.state.tentative(feed.sequence.0).len() + feed.tokens.len() > limits::TENTATIVE;
        if keep == Keep::Tentatively && feeds.iter().any(too_many) {
            return Err(Error::Usage(format!("at most {} rows of a sequence can be tentative", limits::TENTATIVE)));
        }
        Ok(())
    }

    /// Runs orders that their sequences and the batch's rows can take, and gives the time of the forwards alone. If the
    /// cache has too few pages, it gives nothing and changes nothing. The probe sees the last forward.
    pub(crate) fn run(&mut self, orders: &[Order], hidden: bool, probe: Probe) -> Result<Option<Duration>> {
        self.sampled.clear();
        self.tapped = false;
        self.batch.plan(&self.state, orders, hidden);
        assert!(self.batch.rows() <= self.batch_rows());
        if !self.batch.has_room(&self.state) {
            return Ok(None);
        }
        unchanged(&*self.weights)?;
        self.executor.prepare(&self.batch.keys)?;
        let chain = if matches!(probe, Probe::None) { self.prepare_chain()? } else { None };

        let started = Instant::now();
        self.batch.begin(&mut self.state, orders);
        match chain {
            Some(staged) => self.run_chain(&staged)?,
            None => self.run_one_by_one(probe)?,
        }
        self.finish_batch(orders);
        self.tapped = hidden;
        let took = started.elapsed();
        unchanged(&*self.weights)?;
        Ok(Some(took))
    }

    /// Has the executor capture the planned forwards as a *chain*, which runs with no help from the host. Gives where each
    /// one's rows are to wait, or nothing if the batch or the executor does not allow a chain.
    fn prepare_chain(&mut self) -> Result<Option<Vec<Staged>>> {
        let Some(staged) = self.batch.staged(&self.state) else { return Ok(None) };
        let is_captured = self.executor.prepare_chain(&staged)?;
        Ok(is_captured.then_some(staged))
    }

    /// Writes the rows of every forward, runs them all, and waits once, for the mailbox.
    fn run_chain(&mut self, staged: &[Staged]) -> Result<()> {
        for (forward, Staged { words, .. }) in staged.iter().enumerate() {
            self.batch.write(&mut self.state, forward, words.start);
        }
        self.update_executor()?;
        let mailbox = self.state.words.receive(self.batch.mailbox.clone());
        self.executor.run_chain(self.batch.mailbox.start, mailbox)?;
        self.batch.collect(&mut self.state);
        Ok(())
    }

    /// Runs the forwards with a wait after each. The probe sees the last.
    fn run_one_by_one(&mut self, probe: Probe) -> Result<()> {
        let Some(last) = self.batch.keys.len().checked_sub(1) else { return Ok(()) };
        for forward in 0..last {
            self.run_forward(forward, Probe::None)?;
        }
        self.run_forward(last, probe)
    }

    /// Runs one forward from the table's front, and hands its samples on to those after it.
    fn run_forward(&mut self, forward: usize, probe: Probe) -> Result<()> {
        self.batch.write(&mut self.state, forward, 0);
        self.batch.fetch(&mut self.state, |tokens, out| self.ngrams.fetch(&self.compiler.graph, tokens, out));
        self.update_executor()?;

        let table = self.state.words.table();
        self.executor.run(self.batch.keys[forward], table, probe)?;
        if self.is_encoder() {
            return Ok(());
        }
        self.sampled.resize(table.header().wanted as usize, 0);
        self.executor.read(Output::Tokens, &mut self.sampled)?;

        self.batch.post(&mut self.state, &self.sampled);
        self.batch.collect(&mut self.state);
        Ok(())
    }

    /// Tells the executor which words of the row table have changed, and which pages have just been taken.
    fn update_executor(&mut self) -> Result<()> {
        let fresh = std::mem::take(&mut self.state.fresh);
        self.state.words.flush(|table, changed| self.executor.update(table, changed, &fresh))
    }

    /// Gathers the samples of the wanted rows, and commits the sequences whose rows stay for good.
    fn finish_batch(&mut self, orders: &[Order]) {
        self.sampled.clear();
        for (nth, order) in orders.iter().enumerate() {
            let samples = self.batch.samples(&self.state, nth);
            self.sampled.extend_from_slice(&samples[..order.wanted()]);
        }
        for order in orders {
            if order.keep == Keep::All {
                // Its rows were kept as the batch began, so this only gives back the pages that a window has left.
                self.state.commit(order.sequence, 0);
            }
        }
    }

    fn floats(&mut self, output: Output, len: usize) -> Result<Vec<f32>> {
        let mut words = vec![0; len];
        self.executor.read(output, &mut words)?;
        Ok(words.into_iter().map(f32::from_bits).collect())
    }

    /// The samples as the last batch returned them, even if it failed for a logit that is not finite.
    pub fn sampled(&self) -> &[u32] {
        &self.sampled
    }

    fn is_encoder(&self) -> bool {
        self.state.shape.pooling.is_some()
    }

    fn wanted_rows(&self) -> usize {
        if self.is_encoder() { self.state.words.table().header().wanted as usize } else { self.sampled.len() }
    }

    /// The logits of the last batch's wanted rows, or an encoder's vectors.
    pub fn logits(&mut self) -> Result<Vec<f32>> {
        self.floats(Output::Logits, self.wanted_rows() * self.state.shape.vocabulary)
    }

    /// The residual after a layer for each row of the last batch, in the order fed. After a `Pool`, for each pooled row.
    pub fn hidden(&mut self, layer: usize) -> Result<Vec<f32>> {
        let graph = &self.compiler.graph;
        let tap = match graph.hidden.get(layer) {
            Some(&tap) if self.tapped => &graph[tap],
            _ => return Err(Error::Usage(format!("the last batch did not keep layer {layer}"))),
        };
        let width = tap.len;
        if tap.pooled {
            return self.floats(Output::Hidden(layer), self.wanted_rows() * width);
        }
        let all = self.floats(Output::Hidden(layer), self.batch.places.len() * width)?;
        let rows = self.batch.places.iter().map(|place| &all[place * width..][..width]);
        Ok(rows.flatten().copied().collect())
    }
}
