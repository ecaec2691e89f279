//! A loaded model: its executor and its sequences. One kind of step serves decode, prefill, verify and mixed batches.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hipc_ir::format::Weights;
use hipc_ir::graph::Graph;
use hipc_ir::limits;
use hipc_ir::table::NOT_FINITE;
use hipc_ir::tape::Key;

use crate::executor::{Executor, Output};
use crate::load::{Loader, Resident};
use crate::ngram::Ngrams;
use crate::state::{Batch, Keep, Order, State};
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

#[derive(Clone, Copy)]
pub struct Feed<'a> {
    pub sequence: &'a Sequence,
    pub tokens: &'a [u32],
    pub want: Want,
}

pub struct Engine {
    executor: Box<dyn Executor>,
    compiler: Compiler,
    name: String,
    pub(crate) state: State,
    token_limit: usize,
    ngrams: Ngrams,
    /// The last step, whether it had taps, and the samples of its wanted rows.
    pub(crate) step: Batch,
    tapped: bool,
    sampled: Vec<u32>,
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
        let Resident { executor, compiler, state, name } =
            Loader { graph: &graph, weights: &weights, settings, progress }.load()?;
        Ok(Engine {
            executor,
            compiler,
            name,
            state,
            token_limit: graph.token_limit(),
            ngrams: Ngrams::new(&graph, weights),
            step: Batch::default(),
            tapped: false,
            sampled: Vec::new(),
        })
    }

    pub fn compiler(&self) -> &Compiler {
        &self.compiler
    }

    /// The keys of the tapes that a step can run without lowering or compiling anything.
    pub fn ready_keys(&self) -> Vec<Key> {
        self.executor.ready_keys()
    }

    /// The device, in words.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The bytes a second of one plain pass over the loaded weights, with the threads and pages that a step has. The
    /// reference and a split model have none.
    pub fn bandwidth(&mut self) -> Result<Option<f64>> {
        self.executor.bandwidth()
    }

    /// The operations that the matrices take in feeding so many tokens, and the operations a second that the CPU's
    /// instructions reach just now on that mix of int8 and floats. Other devices have none.
    pub fn arithmetic(&self, tokens: usize) -> Result<Option<(u64, f64)>> {
        let counts = self.compiler.operations(tokens, self.batch_rows())?;
        let kinds = [false, true].into_iter().zip(counts).filter(|kind| kind.1 > 0);
        let seconds: Option<f64> =
            kinds.map(|(integers, count)| Some(count as f64 / self.executor.peak(integers)?)).sum();
        let total: u64 = counts.iter().sum();
        Ok(seconds.filter(|_| total > 0).map(|seconds| (total, total as f64 / seconds)))
    }

    pub fn batch_rows(&self) -> usize {
        self.state.shape.batch_rows
    }

    pub fn context(&self) -> usize {
        self.state.shape.context
    }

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
        self.executor.fork(&fork).inspect_err(|_| self.state.close(fork.to)).map(|()| Some(Sequence(fork.to)))
    }

    fn no_place(&self) -> Error {
        Error::Usage(format!("all {} sequences are open, or the cache is full", self.state.shape.sequences))
    }

    /// Keeps the first `rows` of a sequence's tentative rows, and drops the others. Nothing runs: a delta rule takes the kept
    /// rows in from its log at the next step.
    pub fn commit(&mut self, sequence: &Sequence, rows: usize) -> Result<()> {
        self.admit(sequence, &[])?;
        let tentative = self.state.tentative(sequence.0).len();
        if rows > tentative {
            return Err(Error::Usage(format!("{rows} rows cannot be kept of {tentative}")));
        }
        self.state.commit(sequence.0, rows);
        Ok(())
    }

    /// With its tentative ones.
    pub(crate) fn tokens(&self, sequence: &Sequence) -> &[u32] {
        self.state.tokens(sequence.0).unwrap_or_default()
    }

    /// With its tentative rows.
    pub fn length(&self, sequence: &Sequence) -> usize {
        self.tokens(sequence).len()
    }

    /// Refuses tokens that could not follow what a sequence has.
    pub fn admit(&self, sequence: &Sequence, tokens: &[u32]) -> Result<()> {
        let known =
            self.state.tokens(sequence.0).ok_or_else(|| Error::Usage("this sequence is another engine's".into()))?;
        self.admit_after(known.len(), tokens)
    }

    pub(crate) fn admit_after(&self, known: usize, tokens: &[u32]) -> Result<()> {
        let length = known + tokens.len();
        let context = self.context();
        match tokens.iter().find(|&&token| token as usize >= self.token_limit) {
            Some(&token) => Err(Error::Token { token, vocabulary: self.token_limit }),
            None if length > context => Err(Error::Context { length, context }),
            None => Ok(()),
        }
    }

    /// Appends any number of tokens, in as many steps as they need, and samples the next.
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

    /// Appends tokens to sequences in one pass, and gives the token sampled for each wanted row, in the order fed. With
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
        let rows = feeds.iter().map(|feed| feed.tokens.len()).sum();
        let twice = (0..feeds.len()).any(|at| feeds[..at].iter().any(|earlier| earlier.sequence == feeds[at].sequence));
        if twice || !(1..=self.batch_rows()).contains(&rows) {
            return Err(Error::Usage(format!("a step takes 1 to {} rows, and each sequence once", self.batch_rows())));
        }
        feeds.iter().try_for_each(|feed| self.admit(feed.sequence, feed.tokens))?;
        let too_many =
            |feed: &Feed| self.state.tentative(feed.sequence.0).len() + feed.tokens.len() > limits::TENTATIVE;
        if keep == Keep::Tentatively && feeds.iter().any(too_many) {
            return Err(Error::Usage(format!("at most {} rows of a sequence can be tentative", limits::TENTATIVE)));
        }
        let orders = feeds.iter().map(|&Feed { sequence, tokens, want }| Order {
            sequence: sequence.0,
            tokens,
            want,
            keep,
            drafts: 0,
            repeats: 0,
        });
        let orders = Vec::from_iter(orders);
        self.run(&orders, hidden, probe)?.ok_or_else(|| Error::Usage("the cache is full".into()))?;
        match self.sampled.iter().position(|&token| token == NOT_FINITE) {
            Some(row) => Err(Error::NotFinite(self.state.words.table().row(row).position as usize)),
            None => Ok(&self.sampled),
        }
    }

    /// Runs orders that their sequences and the step's rows can take, and gives the time of the passes alone. If the cache
    /// has too few pages, it gives nothing and changes nothing. The probe sees the last pass.
    pub(crate) fn run(&mut self, orders: &[Order], hidden: bool, probe: Probe) -> Result<Option<Duration>> {
        let Self { executor, state, step, sampled, ngrams, compiler, .. } = self;
        sampled.clear();
        self.tapped = false;
        step.plan(state, orders, hidden);
        assert!(step.rows() <= state.shape.batch_rows);
        if !step.has_room(state) {
            return Ok(None);
        }
        executor.prepare(&step.keys)?;
        let chain = match step.staged(state).filter(|_| matches!(probe, Probe::None)) {
            Some(staged) if executor.prepare_chain(&staged)? => Some(staged),
            _ => None,
        };
        let started = Instant::now();
        step.begin(state, orders);
        let update = |executor: &mut dyn Executor, state: &mut State| {
            let fresh = std::mem::take(&mut state.fresh);
            state.words.flush(|table, changed| executor.update(table, changed, &fresh))
        };
        if let Some(staged) = chain {
            staged.iter().enumerate().for_each(|(pass, staged)| step.write(state, pass, staged.1.start));
            update(&mut **executor, state)?;
            executor.run_chain(step.mailbox.start, state.words.receive(step.mailbox.clone()))?;
            step.collect(state);
        } else {
            let mut probe = Some(probe);
            for pass in 0..step.keys.len() {
                step.write(state, pass, 0);
                step.fetch(state, |tokens, out| ngrams.fetch(&compiler.graph, tokens, out));
                update(&mut **executor, state)?;
                let probe = probe.take_if(|_| pass + 1 == step.keys.len()).unwrap_or(Probe::None);
                executor.run(step.keys[pass], state.words.table(), probe)?;
                sampled.resize(state.words.table().header().wanted as usize, 0);
                executor.read(Output::Tokens, sampled)?;
                step.post(state, sampled);
                step.collect(state);
            }
        }
        sampled.clear();
        sampled.extend(orders.iter().enumerate().flat_map(|(at, order)| &step.samples(state, at)[..order.wanted()]));
        orders.iter().filter(|order| order.keep == Keep::All).for_each(|order| state.commit(order.sequence, 0));
        self.tapped = hidden;
        Ok(Some(started.elapsed()))
    }

    fn floats(&mut self, output: Output, len: usize) -> Result<Vec<f32>> {
        let mut words = vec![0; len];
        self.executor.read(output, &mut words)?;
        Ok(words.into_iter().map(f32::from_bits).collect())
    }

    /// As the last step returned them, even if it failed for a logit that is not finite.
    pub fn sampled(&self) -> &[u32] {
        &self.sampled
    }

    /// The logits of the last step's wanted rows.
    pub fn logits(&mut self) -> Result<Vec<f32>> {
        self.floats(Output::Logits, self.sampled.len() * self.state.shape.vocabulary)
    }

    /// The residual after a layer for each row of the last step, in the order fed.
    pub fn hidden(&mut self, layer: usize) -> Result<Vec<f32>> {
        let graph = &self.compiler.graph;
        let tap = graph.hidden.get(layer).filter(|_| self.tapped);
        let width = graph[*tap.ok_or_else(|| Error::Usage(format!("the last step did not keep layer {layer}")))?].len;
        let all = self.floats(Output::Hidden(layer), self.step.places.len() * width)?;
        Ok(self.step.places.iter().flat_map(|place| &all[place * width..][..width]).copied().collect())
    }
}
