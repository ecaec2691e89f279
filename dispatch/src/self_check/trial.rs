//! The batches on which a tape is tried. Their sequences have a past that never ran: caches and states hold random values.

use fastrand::Rng;
use hipc_ir::graph::{Drafts, Retention};
use hipc_ir::table::{Row, Table};
use hipc_ir::tape::{CacheShape, Key, Kv, Place, Type};
use hipc_kernels::codec::to_bf16;

use crate::executor::{Rig, StateSize};
use crate::state::{Batch, Keep, Order, PictureRows, Shape, Sizes, State};
use crate::{Compiler, Result, Sampling, Want};

/// A tape for more rows is tried on this many: more than any kernel's tile of 64, with an odd tail.
pub(super) const MOST_ROWS: usize = 77;
/// Enough for a second sweep of a matmul.
const PARTIAL_ROWS: usize = 33;
/// Just past attention's first chunk of keys.
const SPLIT: usize = 70;
/// Deep enough to pass the usual windows, and for a block of attention to take a second chunk of keys from 8 KV heads.
const DEEP: usize = 2200;
/// Just short of a page's end.
const SHALLOW: usize = 59;
const SEQUENCES: usize = 2;
/// Rows of a past that are laid out at a time.
const PAST_ROWS: usize = 256;
/// The newest rows of a past were tentative, so a delta rule has them in its log.
const LOGGED: usize = 2;

/// The batches that each tape gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// All the rows that fit: a long sequence samples with every filter, beside one that starts.
    Full,
    /// Just over half of them: two short sequences take their best tokens.
    Partial,
    /// One token, after so few that attention is not split.
    Single { past: usize },
}

/// One sequence's part in a trial.
struct Run {
    past: usize,
    rows: usize,
    want: Want,
    keep: Keep,
    sampling: Sampling,
}

/// A batch, as a row table.
pub(super) struct Trial {
    words: Vec<u32>,
    key: Key,
    /// The word from which rows wait, in a batch of several forwards.
    pub staging: usize,
    /// Whether the tape has so few rows that several forwards go in one graph.
    runs_in_chains: bool,
    seed: u64,
}

/// The rows up to which the main device uses its few-row kernels.
pub(super) fn few_rows(compiler: &Compiler) -> usize {
    compiler.backend().few_rows.unwrap_or(usize::MAX)
}

/// The past of a tape's long sequence. With few KV heads, attention has so many splits that a block takes a second chunk
/// only at a depth that is costly to try. The few-row tapes all have the same loop, so only that of one row goes so deep.
fn deepest(compiler: &Compiler, key: Key) -> usize {
    match compiler.backend().attention.splits {
        Some(splits) if key.rows == 1 => DEEP.max(splits.most * splits.keys + SPLIT),
        _ => DEEP,
    }
}

fn shape(compiler: &Compiler, key: Key) -> Shape {
    let sizes = Sizes {
        batch_rows: key.rows.max(PAST_ROWS),
        context: deepest(compiler, key) + MOST_ROWS,
        sequences: SEQUENCES,
        page: compiler.options.page,
    };
    Shape { drafts: None, drafter_reads_target: false, ..Shape::of(&compiler.graph, sizes) }
}

fn pool_pages(compiler: &Compiler, key: Key) -> Vec<usize> {
    let pages = (deepest(compiler, key) + SHALLOW + 2 * MOST_ROWS).div_ceil(compiler.options.page) + SEQUENCES;
    vec![pages; compiler.graph.pools().len()]
}

/// No pool gives pages back, so any window finds its keys.
fn empty_state(compiler: &Compiler, key: Key) -> State {
    let keeps_all = Retention { every: 1, window: None };
    State::new(shape(compiler, key), pool_pages(compiler, key).into_iter().map(|pages| (keeps_all, pages)))
}

/// What the trials of a tape need of a device.
pub(super) fn state_size(compiler: &Compiler, key: Key) -> StateSize {
    let table_words = empty_state(compiler, key).words.table().0.len();
    StateSize { table_words, pool_pages: pool_pages(compiler, key), sequences: SEQUENCES }
}

fn runs(compiler: &Compiler, key: Key, kind: Kind, seed: u64) -> Vec<Run> {
    let mut rows = match kind {
        Kind::Full => key.rows.min(MOST_ROWS),
        Kind::Partial => PARTIAL_ROWS.min(key.rows / 2 + 1),
        Kind::Single { .. } => 1,
    };
    // Such a drafter reads what it has kept at the position before, so it takes one row of a sequence at a time.
    let drafts = compiler.graph.drafts();
    if key.draft && matches!(drafts, Some(Drafts::Chain { .. })) {
        rows = rows.min(SEQUENCES);
    }
    let wants_some = (2..rows).contains(&key.logit_rows);
    let first_rows = match kind {
        Kind::Full => 2.min(rows - 1).max(1),
        Kind::Partial if wants_some => key.logit_rows.min(few_rows(compiler)) - 1,
        Kind::Partial | Kind::Single { .. } => 1,
    };
    let [first_want, second_want] = match kind {
        _ if key.logit_rows >= rows => [Want::All, Want::All],
        _ if wants_some => [Want::All, Want::Last],
        Kind::Full | Kind::Single { .. } => [Want::Last, Want::Nothing],
        Kind::Partial => [Want::Nothing, Want::Last],
    };
    let filtered = Sampling {
        biases: (0..300).map(|nth| (7 * nth, nth as f32 % 5.0 - 2.0)).collect(),
        repetition_penalty: 1.3,
        presence_penalty: 0.5,
        frequency_penalty: 0.25,
        banned: Vec::from_iter((1..compiler.graph.vocabulary() as u32).step_by(3)),
        temperature: 1.5,
        top_k: 64,
        top_p: 0.9,
        min_p: 0.01,
        seed,
    };
    let (first_past, second_past, sampling) = match kind {
        Kind::Full => (deepest(compiler, key), 0, filtered),
        Kind::Partial => (SPLIT, SHALLOW, Sampling::GREEDY),
        Kind::Single { past } => (past, 0, Sampling::GREEDY),
    };
    let keep = if first_past > 0 { Keep::Tentatively } else { Keep::All };
    let first = Run { past: first_past, rows: first_rows, want: first_want, keep, sampling };
    let rows = rows - first_rows;
    let second = Run { past: second_past, rows, want: second_want, keep: Keep::All, sampling: Sampling::GREEDY };
    let runs = match compiler.graph.pooling() {
        Some(pooling) => pooled_runs(first, second, pooling.unit()),
        None => [first, second],
    };
    runs.into_iter().filter(|run| run.rows > 0).collect()
}

/// About the same runs for an encoder, whose inputs have a multiple of `unit` rows. They keep their pasts, which stand for
/// the keys of a long input.
fn pooled_runs(first: Run, second: Run, unit: usize) -> [Run; 2] {
    let units = ((first.rows + second.rows) / unit).max(1);
    let first_units = first.rows.div_ceil(unit).min(units);
    let whole = |run: Run, units: usize| Run { rows: units * unit, want: Want::Nothing, keep: Keep::All, ..run };
    [whole(first, first_units), whole(second, units - first_units)]
}

/// Writes a batch into the table as the engine does, and runs nothing.
fn lay_out(state: &mut State, orders: &[Order]) -> Batch {
    let mut batch = Batch::default();
    batch.plan(state, orders, false);
    batch.begin(state, orders);
    batch.write(state, 0, 0);
    batch
}

/// Opens a sequence that seems to have had these tokens.
fn open(state: &mut State, past: &[u32], sampling: &Sampling) -> usize {
    let sequence = state.open().expect("the state has a place for each run");
    state.set_sampling(sequence, sampling.clone(), past.len() / 2);
    let order = |tokens, keep| Order { sequence, tokens, want: Want::Nothing, keep, drafts: 0, repeats: 0 };
    let (settled, logged) = past.split_at(past.len().saturating_sub(LOGGED));
    for tokens in settled.chunks(PAST_ROWS) {
        lay_out(state, &[order(tokens, Keep::All)]);
    }
    if !logged.is_empty() {
        lay_out(state, &[order(logged, Keep::Tentatively)]);
        state.commit(sequence, logged.len());
    }
    sequence
}

/// From `-reach` to `reach`.
pub(super) fn uniform(random: &mut Rng, reach: f32) -> f32 {
    reach * (2.0 * random.f32() - 1.0)
}

/// Pages whose every key and value is within 1 of zero.
fn random_pages(cache: &CacheShape, bytes: usize, random: &mut Rng) -> Vec<u8> {
    let mut pages = vec![0; bytes];
    for head in pages.chunks_mut(cache.head_bytes()) {
        let (codes, halves) = head.split_at_mut(if cache.kv == Kv::Q8 { cache.head_elements() } else { 0 });
        codes.fill_with(|| random.i8(-127..=127) as u8);
        let reach = if cache.kv == Kv::Q8 { 1.0 / 127.0 } else { 1.0 };
        // An f32 is filled as two bf16, of which one gives its size.
        let round = |value| if cache.kv == Kv::F16 { half::f16::from_f32(value).to_bits() } else { to_bf16(value) };
        halves.as_chunks_mut().0.fill_with(|| round(uniform(random, reach)).to_ne_bytes());
    }
    pages
}

impl Trial {
    pub fn new(compiler: &Compiler, key: Key, kind: Kind, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let token_limit = compiler.graph.token_limit() as u32;
        let mut draw = |count: usize| Vec::from_iter((0..count).map(|_| random.u32(..token_limit)));
        let mut state = empty_state(compiler, key);
        let runs = runs(compiler, key, kind, seed);
        let tokens = Vec::from_iter(runs.iter().map(|run| draw(run.rows)));
        let mut orders = Vec::new();
        for (run, tokens) in runs.iter().zip(&tokens) {
            let sequence = open(&mut state, &draw(run.past), &run.sampling);
            orders.push(Order { sequence, tokens, want: run.want, keep: run.keep, drafts: 0, repeats: 0 });
        }
        // A decoder that sees has a picture in its second run, and text in its first.
        let given = runs.iter().zip(&orders).skip(usize::from(compiler.graph.sight.is_some()));
        for (run, order) in given {
            let floats = (0..run.rows * compiler.graph.fetched()).map(|_| uniform(&mut random, 1.0));
            state.give(order.sequence, run.past, floats.collect());
            if compiler.graph.sight.is_some() {
                state
                    .place_pictures(order.sequence, vec![PictureRows { start: run.past, lines: 1, columns: run.rows }]);
            }
        }
        let batch = lay_out(&mut state, &orders);
        batch.fetch(&mut state, |_, floats| floats.fill_with(|| uniform(&mut random, 1.0)));

        let runs_in_chains = key.rows <= few_rows(compiler) && compiler.graph.encodes.is_none();
        Self { words: state.words.table().0.to_vec(), key, runs_in_chains, staging: state.words.staging().start, seed }
    }

    /// The table's front for each forward of a whole run. A tape of few rows runs in chains, so it gets a second forward, which
    /// takes its tokens from the first one's sampler.
    pub fn forwards(&self) -> Vec<Vec<u32>> {
        let first = self.words[..Table::row_offset(self.key.rows)].to_vec();
        if !self.runs_in_chains {
            return vec![first];
        }
        let mut second = first.clone();
        for at in 0..self.table().header().wanted as usize {
            let row = self.table().row(at);
            second[Table::row_offset(at)..][..Row::WORDS]
                .copy_from_slice(&Row { token_at: row.sample_at, ..row }.words());
        }
        vec![first, second]
    }

    pub fn table(&self) -> Table<'_> {
        Table(&self.words)
    }

    /// Gives the rig all that the batch starts from. Scratch starts as NaN, so that what is never written shows.
    pub fn install(&self, rig: &mut Rig) -> Result<()> {
        let mut random = Rng::with_seed(self.seed);
        for id in rig.buffers() {
            let length = rig.length(id, 0);
            let buffer = &rig.tape.buffers[id];
            let bytes = match (buffer.place, buffer.ty) {
                (_, Type::Cache(cache)) => random_pages(&cache, length, &mut random),
                (_, Type::State(_)) => (0..length / 4).flat_map(|_| uniform(&mut random, 0.1).to_ne_bytes()).collect(),
                (Place::Counters, _) => vec![0; length],
                _ => continue,
            };
            rig.write(id, &bytes)?;
        }
        rig.spoil_arena()?;
        rig.set_table(self.table())
    }

    /// The same table with other settings for its first row's sampler. One token says little of a sampler, so each filter
    /// is tried alone, where the noise decides among many tokens.
    pub fn redraws(&self) -> Vec<Vec<u32>> {
        let own = self.table().row(0);
        let plain = Row { temperature: 8.0, top_k: 0, top_p: 1.0, min_p: 0.0, ..own };
        let rows = [
            plain,
            Row { top_k: 5, ..plain },
            Row { top_k: 1500, ..plain },
            Row { top_p: 0.2, ..plain },
            Row { min_p: 0.7, ..plain },
        ];
        let redraw = |(nth, row): (u32, Row)| {
            let mut words = self.words.clone();
            words[Table::row_offset(0)..][..Row::WORDS].copy_from_slice(&Row { seed_high: nth, ..row }.words());
            words
        };
        (1..).zip(rows).map(redraw).collect()
    }
}
