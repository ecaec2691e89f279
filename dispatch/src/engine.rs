//! A loaded model: its executor and its sequences. One call, [`Engine::step`], serves decode, prefill and mixed batches.

use std::ops::Range;
use std::sync::Arc;

use hipc_ir::format::Weights;
use hipc_ir::graph::Graph;
use hipc_ir::limits;
use hipc_ir::lower::Options;
use hipc_ir::table::{NOT_FINITE, Row, Table};
use hipc_ir::tape::{Key, STEP, Target};

use crate::device::{Cpu, Cuda, Device, Emulated};
use crate::executor::TapeExecutor;
use crate::ngram::Ngrams;
use crate::reference::Reference;
use crate::state::{Fork, Shape, State};
use crate::{Compiler, DeviceKind, Error, Probe, Result, Sampling, Settings};

/// Told the bytes of weights that have been loaded, and the bytes in all.
pub(crate) type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// The most rows that a step may be given.
const MOST_STEP_ROWS: usize = 8192;
/// The reference keeps every row's logits, so it takes a prompt in small steps.
const REFERENCE_ROWS: usize = 64;

pub(crate) struct Step<'a> {
    pub table: Table<'a>,
    /// The words that may differ from the last step's.
    pub changed: [Range<usize>; 3],
    /// (pool, page) for each page that a sequence has just taken.
    pub fresh: &'a [(usize, usize)],
    pub key: Key,
}

#[derive(Clone, Copy)]
pub(crate) enum Output {
    Tokens,
    Logits,
    Hidden(usize),
}

pub(crate) trait Executor {
    /// Does all that can fail before a step with this key runs, while the sequences are still unchanged.
    fn prepare(&mut self, _key: Key) -> Result<()> {
        Ok(())
    }

    /// The step has just been prepared.
    fn run(&mut self, step: &Step, probe: Probe) -> Result<()>;

    fn bandwidth(&mut self) -> Result<Option<f64>> {
        Ok(None)
    }

    /// Copies what a new sequence cannot share with the one that it starts from.
    fn fork(&mut self, fork: &Fork) -> Result<()>;

    /// Fills `out` from the last step's output, from the table's first row on.
    fn read(&mut self, output: Output, out: &mut [u32]) -> Result<()>;
}

/// An open sequence of one engine.
#[derive(Debug, PartialEq, Eq)]
pub struct Sequence(usize);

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

impl Feed<'_> {
    fn wanted(&self) -> usize {
        match self.want {
            Want::Nothing => 0,
            Want::Last => self.tokens.len().min(1),
            Want::All => self.tokens.len(),
        }
    }
}

/// Whether a step's rows stay for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keep {
    /// They stay, and so do any tentative rows before them.
    All,
    /// [`Engine::commit`] will say how many stay.
    Tentatively,
}

pub struct Engine {
    executor: Box<dyn Executor>,
    compiler: Compiler,
    name: String,
    state: State,
    shape: Shape,
    token_limit: usize,
    ngrams: Ngrams,
    /// From the last step: each fed token's row in the table, whether it had taps, and the sampled tokens.
    places: Vec<usize>,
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
        let Options { page, attention_splits, .. } = settings.lowering;
        let sizes = [
            (settings.context, limits::CONTEXT),
            (settings.sequences, 1024),
            (settings.step_rows.unwrap_or(1), MOST_STEP_ROWS),
            (attention_splits, 32),
        ];
        let names = ["context", "count of sequences", "count of rows in a step", "count of attention splits"];
        if let Some(((size, most), name)) =
            sizes.into_iter().zip(names).find(|((size, most), _)| !(1..=*most).contains(size))
        {
            return Err(Error::Usage(format!("the {name} is {size}, and must be from 1 to {most}")));
        }
        if !page.is_power_of_two() || page < STEP {
            return Err(Error::Usage(format!("a page has {page} positions, and must have a power of two from {STEP}")));
        }
        match settings.device {
            DeviceKind::Reference => {
                let compiler =
                    Compiler::new(graph.clone(), &*weights, Options { target: Target::Cpu, ..settings.lowering });
                // It reads every weight for every step, so it is no more use than the CPU where those do not fit.
                compiler.fit(settings, REFERENCE_ROWS, crate::device::host_bytes(), "the host")?;
                let executor =
                    |_: &Compiler, _: &State, _: &[usize]| Ok(Box::new(Reference::new(graph, weights.clone())) as _);
                Self::assemble(compiler, "reference".into(), weights.clone(), settings, REFERENCE_ROWS, executor)
            }
            DeviceKind::Cpu => Self::on(Cpu::new(settings, weights.clone()), graph, weights, settings, progress),
            DeviceKind::Cuda => Self::on(Cuda::open(settings)?, graph, weights, settings, progress),
            DeviceKind::Emulated => Self::on(Emulated::new(settings)?, graph, weights, settings, progress),
        }
    }

    fn on<D: Device + 'static>(
        device: D,
        graph: Arc<Graph>,
        weights: Arc<dyn Weights>,
        settings: &Settings,
        progress: Progress,
    ) -> Result<Engine> {
        let compiler = Compiler::new(graph, &*weights, device.options(settings.lowering));
        let (name, rows) = (device.name(), compiler.step_rows());
        compiler.fit(settings, rows, device.available_bytes()?, &name)?;
        Self::assemble(compiler, name, weights.clone(), settings, rows, |compiler, state, pages| {
            Ok(Box::new(TapeExecutor::new(
                device,
                compiler.clone(),
                weights,
                settings,
                state.words().len(),
                pages,
                progress,
            )?))
        })
    }

    fn assemble(
        compiler: Compiler,
        name: String,
        weights: Arc<dyn Weights>,
        settings: &Settings,
        usual_rows: usize,
        executor: impl FnOnce(&Compiler, &State, &[usize]) -> Result<Box<dyn Executor>>,
    ) -> Result<Engine> {
        let (graph, &Settings { context, sequences, .. }) = (&compiler.graph, settings);
        let step_rows = settings.step_rows.unwrap_or(usual_rows).min(context * sequences);
        let shape = Shape {
            step_rows,
            context,
            sequences,
            vocabulary: graph.vocabulary(),
            page: compiler.options.page,
            fetched: graph.fetched(),
        };
        let pages = compiler.pool_pages(context, step_rows, sequences);
        let state = State::new(&shape, Options::pools(graph).into_iter().zip(pages.iter().copied()));
        let (executor, token_limit) = (executor(&compiler, &state, &pages)?, graph.token_limit());
        let ngrams = Ngrams::new(graph, weights);
        Ok(Engine {
            executor,
            ngrams,
            compiler,
            name,
            state,
            shape,
            token_limit,
            places: Vec::new(),
            tapped: false,
            sampled: Vec::new(),
        })
    }

    pub fn compiler(&self) -> &Compiler {
        &self.compiler
    }

    /// The device, in words.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The bytes a second of one plain pass over the loaded weights, with the threads and pages that a step has. The
    /// reference loads none.
    pub fn bandwidth(&mut self) -> Result<Option<f64>> {
        self.executor.bandwidth()
    }

    pub fn step_rows(&self) -> usize {
        self.shape.step_rows
    }

    pub fn context(&self) -> usize {
        self.shape.context
    }

    pub fn open(&mut self, sampling: Sampling) -> Result<Sequence> {
        sampling.check()?;
        self.state.open(sampling).map(Sequence).ok_or_else(|| self.all_open())
    }

    /// Gives the sequence's pages back.
    pub fn close(&mut self, sequence: Sequence) {
        self.state.close(sequence.0);
    }

    /// A second sequence with all that this one has, which is how a point is saved and later resumed from. The two share
    /// their whole pages.
    pub fn snapshot(&mut self, sequence: &Sequence) -> Result<Sequence> {
        self.admit(sequence, &[])?;
        if self.state.tentative(sequence.0) > 0 {
            return Err(Error::Usage("a snapshot cannot hold tentative rows".into()));
        }
        let fork = self.state.fork(sequence.0).ok_or_else(|| self.all_open())?;
        self.executor.fork(&fork).map(|()| Sequence(fork.to))
    }

    fn all_open(&self) -> Error {
        Error::Usage(format!("all {} sequences are open", self.shape.sequences))
    }

    /// Keeps the first `rows` of a sequence's tentative rows, and drops the others. Nothing runs: a delta rule takes the kept
    /// rows in from its log at the next step.
    pub fn commit(&mut self, sequence: &Sequence, rows: usize) -> Result<()> {
        self.admit(sequence, &[])?;
        match self.state.tentative(sequence.0) {
            tentative if rows > tentative => {
                return Err(Error::Usage(format!("{rows} rows cannot be kept of {tentative}")));
            }
            _ => self.state.commit(sequence.0, rows),
        }
        Ok(())
    }

    /// With its tentative rows.
    pub fn length(&self, sequence: &Sequence) -> usize {
        self.state.length(sequence.0).unwrap_or(0)
    }

    /// Refuses tokens that could not follow what a sequence has.
    pub fn admit(&self, sequence: &Sequence, tokens: &[u32]) -> Result<()> {
        let length =
            self.state.length(sequence.0).ok_or_else(|| Error::Usage("this sequence is another engine's".into()))?
                + tokens.len();
        match tokens.iter().find(|&&token| token as usize >= self.token_limit) {
            Some(&token) => Err(Error::Token { token, vocabulary: self.token_limit }),
            None if length > self.shape.context => Err(Error::Context { length, context: self.shape.context }),
            None => Ok(()),
        }
    }

    /// Appends tokens to sequences in one pass, and gives the token sampled for each wanted row, in the order fed. With
    /// `hidden`, the residual after each layer is kept too.
    pub fn step(&mut self, feeds: &[Feed], hidden: bool) -> Result<&[u32]> {
        self.run(feeds, Keep::All, hidden, Probe::None)
    }

    /// As [`Self::step`]. With a probe, launches run one by one.
    pub fn probed_step(&mut self, feeds: &[Feed], hidden: bool, probe: Probe) -> Result<&[u32]> {
        self.run(feeds, Keep::All, hidden, probe)
    }

    /// As [`Self::step`], for rows that may be taken back.
    pub fn tentative_step(&mut self, feeds: &[Feed]) -> Result<&[u32]> {
        self.run(feeds, Keep::Tentatively, false, Probe::None)
    }

    fn run(&mut self, feeds: &[Feed], keep: Keep, hidden: bool, probe: Probe) -> Result<&[u32]> {
        let (rows, wanted) =
            feeds.iter().fold((0, 0), |(rows, wanted), feed| (rows + feed.tokens.len(), wanted + feed.wanted()));
        let repeats =
            (0..feeds.len()).any(|at| feeds[..at].iter().any(|earlier| earlier.sequence == feeds[at].sequence));
        if repeats || !(1..=self.shape.step_rows).contains(&rows) {
            return Err(Error::Usage(format!(
                "a step takes 1 to {} rows, and each sequence once",
                self.shape.step_rows
            )));
        }
        feeds.iter().try_for_each(|feed| self.admit(feed.sequence, feed.tokens))?;

        let too_many = |feed: &Feed| self.state.tentative(feed.sequence.0) + feed.tokens.len() > limits::TENTATIVE;
        if keep == Keep::Tentatively && feeds.iter().any(too_many) {
            return Err(Error::Usage(format!("at most {} rows of a sequence can be tentative", limits::TENTATIVE)));
        }

        let key = Key::serving(rows, wanted, hidden);
        self.places.clear();
        self.sampled.clear();
        self.tapped = false;
        self.executor.prepare(key)?;
        self.state.fresh.clear();
        // The next free row that wants no logits, and the next that does.
        let (mut plain, mut scored) = (wanted, 0);
        for feed in feeds.iter().filter(|feed| !feed.tokens.is_empty()) {
            let (length, own) = (feed.tokens.len(), feed.wanted());
            let run_first = if own == length { scored } else { plain };
            (plain, scored) = (plain + length - own, scored + own);
            let (run_length, run_last) = (length as u32, if own > 0 { scored - 1 } else { plain - 1 } as u32);
            let first = Row {
                run_length,
                run_first: run_first as u32,
                run_last,
                ..self.state.extend(feed.sequence.0, feed.tokens, keep)
            };
            for (index, &token) in feed.tokens.iter().enumerate() {
                let (position, place) = (first.position + index as u32, first.in_run(index));
                let row = Row {
                    token,
                    position,
                    rope_position: position,
                    slot: position,
                    keys_end: position + 1,
                    run_index: index as u32,
                    ..first
                };
                self.state.set_row(place, row, |tokens, out| self.ngrams.fetch(&self.compiler.graph, tokens, out));
                self.places.push(place);
            }
        }
        let changed = self.state.finish(rows, wanted);
        let table = Table(self.state.words());
        self.tapped = hidden;
        self.executor.run(&Step { table, changed, fresh: &self.state.fresh, key }, probe)?;
        self.sampled.resize(wanted, 0);
        self.executor.read(Output::Tokens, &mut self.sampled)?;
        match self.sampled.iter().position(|&token| token == NOT_FINITE) {
            Some(row) => Err(Error::NotFinite(table.row(row).position as usize)),
            None => Ok(&self.sampled),
        }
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
        self.floats(Output::Logits, self.sampled.len() * self.shape.vocabulary)
    }

    /// The residual after a layer for each row of the last step, in the order fed.
    pub fn hidden(&mut self, layer: usize) -> Result<Vec<f32>> {
        let graph = &self.compiler.graph;
        let tap = graph
            .hidden
            .get(layer)
            .filter(|_| self.tapped)
            .ok_or_else(|| Error::Usage(format!("the last step did not keep layer {layer}")))?;
        let width = graph[*tap].len;
        let all = self.floats(Output::Hidden(layer), self.places.len() * width)?;
        Ok(self.places.iter().flat_map(|place| &all[place * width..][..width]).copied().collect())
    }
}
