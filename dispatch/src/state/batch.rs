//! A step as a list of passes: a drafter's, the target's, and the target's again where it decodes ahead.
//!
//! No row holds a token. It points into the step's *mailbox*, and so does its sample, so all the rows can be written
//! before any pass has run. A GPU then runs the whole step with no help from the host.

use std::ops::Range;

use hipc_ir::drafter::Drafts;
use hipc_ir::limits::TENTATIVE;
use hipc_ir::table::{Header, Row, Table};
use hipc_ir::tape::Key;

use super::{MOST_LAG, State};
use crate::Want;
use crate::executor::Staged;

/// Whether a step's rows stay for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keep {
    /// They stay, and so do any tentative rows before them.
    All,
    /// A commit will say how many stay.
    Tentatively,
}

/// What a step does for one sequence. With `drafts` or `repeats`, it is fed one token, tentatively, and wants all.
#[derive(Clone, Copy)]
pub(crate) struct Order<'a> {
    pub sequence: usize,
    pub tokens: &'a [u32],
    pub want: Want,
    pub keep: Keep,
    /// Tokens that the drafter adds to those.
    pub drafts: usize,
    /// Further passes of the target, each on the token that the last one sampled.
    pub repeats: usize,
}

impl Order<'_> {
    /// In the target's first pass.
    pub fn rows(&self) -> usize {
        self.tokens.len() + self.drafts
    }

    pub fn wanted(&self) -> usize {
        match self.want {
            Want::Nothing => 0,
            Want::Last => self.rows().min(1),
            Want::All => self.rows(),
        }
    }
}

/// An order's positions, and its part of the mailbox: its tokens from `oldest` to `end`, and then its samples.
struct Lane {
    sequence: usize,
    oldest: usize,
    start: usize,
    end: usize,
    /// Past every position that gets a key.
    reach: usize,
    at: usize,
    samples: Range<usize>,
}

impl Lane {
    fn word(&self, position: usize) -> usize {
        self.at + position - self.oldest
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Shows a drafter tokens that the target has had.
    CatchUp,
    Draft,
    Target,
}

/// The rows of one sequence in one pass.
struct Run {
    lane: usize,
    role: Role,
    positions: Range<usize>,
    /// How many of the last ones want logits.
    wanted: usize,
}

#[derive(Default)]
pub(crate) struct Batch {
    lanes: Vec<Lane>,
    runs: Vec<Run>,
    /// Each pass's part of the runs.
    passes: Vec<Range<usize>>,
    pub keys: Vec<Key>,
    pub mailbox: Range<usize>,
    /// For each row of the newest pass, in the order fed, its place in the table.
    pub places: Vec<usize>,
}

impl Batch {
    /// Lays the passes out, and changes no sequence.
    pub fn plan(&mut self, state: &State, orders: &[Order], hidden: bool) {
        self.lanes.clear();
        self.runs.clear();
        self.passes.clear();
        self.keys.clear();
        // The first word takes samples that nobody wants, and the second holds a block's filling.
        self.mailbox = state.words.mailbox()..state.words.mailbox() + 2;
        for order in orders {
            let open = state.get(order.sequence);
            let at = self.mailbox.end;
            let oldest = open.committed.min(open.shown);
            let start = open.tokens.len();
            let end = start + order.rows() + order.repeats;
            let reach = end.max(start + if order.drafts > 0 { state.block(start) } else { 0 });
            let first = at + end - oldest - order.repeats;
            let samples = first..first + order.wanted() + order.repeats;
            self.mailbox.end = samples.end;
            self.lanes.push(Lane { sequence: order.sequence, oldest, start, end, reach, at, samples });
        }
        self.plan_catching_up(state, orders);
        let most = |of: fn(&Order) -> usize| orders.iter().map(of).max().unwrap_or(0);
        let is_block = matches!(state.shape.drafts, Some(Drafts::Block { .. }));
        for nth in 0..most(|order| order.drafts).min(if is_block { 1 } else { usize::MAX }) {
            self.pass(orders, Role::Draft, false, |order, lane| {
                let behind = usize::from(nth == 0 && state.get(order.sequence).shown < lane.start);
                let rows = if is_block { state.block(lane.start) } else { 1 };
                (nth < order.drafts).then(|| (lane.start + nth - behind..lane.start + nth + rows, rows))
            });
        }
        self.pass(orders, Role::Target, hidden, |order, lane| {
            Some((lane.start..lane.start + order.rows(), order.wanted()))
        });
        for nth in 1..=most(|order| order.repeats) {
            self.pass(orders, Role::Target, hidden, |order, lane| {
                (nth <= order.repeats).then(|| (lane.start + nth..lane.start + nth + 1, 1))
            });
        }
    }

    /// A drafter with a model of its own catches up in bulk: before it drafts, and when it is too far behind.
    fn plan_catching_up(&mut self, state: &State, orders: &[Order]) {
        let mut room = state.shape.batch_rows;
        for (lane, order) in orders.iter().enumerate() {
            let open = state.get(order.sequence);
            let Lane { start, end, .. } = &self.lanes[lane];
            let certain = if order.keep == Keep::All { *end } else { open.committed };
            let mut behind = match order.drafts {
                0 if certain.saturating_sub(open.shown) >= MOST_LAG => open.shown..certain,
                0 => continue,
                // Its first draft takes the last of them along.
                _ => open.shown..start.saturating_sub(1),
            };
            while !behind.is_empty() {
                let positions = behind.start..behind.end.min(behind.start + room);
                (behind.start, room) = (positions.end, room - positions.len());
                self.runs.push(Run { lane, role: Role::CatchUp, positions, wanted: 0 });
                if room == 0 {
                    room = state.shape.batch_rows;
                    self.end_pass(false);
                }
            }
        }
        self.end_pass(false);
    }

    /// `run` gives an order's positions in the pass, and how many want logits.
    fn pass(
        &mut self,
        orders: &[Order],
        role: Role,
        hidden: bool,
        run: impl Fn(&Order, &Lane) -> Option<(Range<usize>, usize)>,
    ) {
        for (lane, order) in orders.iter().enumerate() {
            let found = run(order, &self.lanes[lane]).filter(|found| !found.0.is_empty());
            self.runs.extend(found.map(|(positions, wanted)| Run { lane, role, positions, wanted }));
        }
        self.end_pass(hidden);
    }

    fn end_pass(&mut self, hidden: bool) {
        let runs = self.passes.last().map_or(0, |last| last.end)..self.runs.len();
        if let Some(first) = self.runs.get(runs.start) {
            let (rows, wanted) = self.counts(runs.clone());
            self.keys.push(Key { draft: first.role != Role::Target, ..Key::serving(rows, wanted, hidden) });
            self.passes.push(runs);
        }
    }

    fn counts(&self, runs: Range<usize>) -> (usize, usize) {
        self.runs[runs].iter().fold((0, 0), |(rows, wanted), run| (rows + run.positions.len(), wanted + run.wanted))
    }

    /// The most rows that a pass has.
    pub fn rows(&self) -> usize {
        self.passes.iter().map(|runs| self.counts(runs.clone()).0).max().unwrap_or(0)
    }

    pub fn has_room(&self, state: &State) -> bool {
        state.has_room(self.lanes.iter().map(|lane| (lane.sequence, lane.reach)))
    }

    /// Where each pass's rows would wait, if the step can run without the host.
    pub fn staged(&self, state: &State) -> Option<Vec<Staged>> {
        // Steps with a prompt or a catch-up seldom come twice in one shape.
        let repeats = self.runs.iter().all(|run| run.wanted > 0 && run.positions.len() <= TENTATIVE);
        let room = state.words.staging();
        let chains = repeats && self.keys.len() > 1 && state.shape.fetched == 0;
        let mut at = room.start;
        let staged = Vec::from_iter(self.keys.iter().filter(|_| chains).map(|&key| {
            at += Table::row_offset(key.rows);
            (key, at - Table::row_offset(key.rows)..at)
        }));
        (chains && at <= room.end).then_some(staged)
    }

    /// Gives the sequences their tokens and pages, and fills the mailbox.
    pub fn begin(&self, state: &mut State, orders: &[Order]) {
        if let Some(Drafts::Block { fill, .. }) = state.shape.drafts {
            *state.words.word(self.mailbox.start + 1) = fill;
        }
        for (order, lane) in orders.iter().zip(&self.lanes) {
            state.with(lane.sequence, |state, open| {
                open.tokens.extend(order.tokens);
                open.tokens.resize(lane.end, 0);
                state.words.change(lane.at..lane.word(lane.end)).copy_from_slice(&open.tokens[lane.oldest..]);
            });
            if order.keep == Keep::All {
                state.keep(lane.sequence, state.tentative(lane.sequence).len());
            }
            state.take_pages(lane.sequence, lane.reach);
        }
    }

    /// Writes a pass's header and rows from the word `at`. Passes are written in order.
    pub fn write(&mut self, state: &mut State, pass: usize, at: usize) {
        let runs = &self.runs[self.passes[pass].clone()];
        let (rows, wanted) = self.counts(self.passes[pass].clone());
        let mut table = vec![Row::default(); rows];
        let mut firsts = Vec::new();
        // The next free row that wants no logits, and the next that does.
        let mut plain = wanted;
        let mut scored = 0;
        self.places.clear();
        for run in runs {
            let lane = &self.lanes[run.lane];
            let length = run.positions.len();
            let run_first = if run.wanted == length { scored } else { plain } as u32;
            (plain, scored) = (plain + length - run.wanted, scored + run.wanted);
            let run_last = if run.wanted > 0 { scored - 1 } else { plain - 1 } as u32;
            let common = Row { run_length: length as u32, run_first, run_last, ..state.common_row(run, lane) };
            firsts.push(common.in_run(0));
            for (index, position) in run.positions.clone().enumerate() {
                let place = common.in_run(index);
                let row = Row { run_index: index as u32, fetched: state.words.fetched(place) as u32, ..common };
                table[place] = self.row(state, run, position, row);
                self.places.push(place);
            }
        }
        table.iter_mut().zip(firsts).for_each(|(row, first)| row.nth_run = first as u32);
        let header = Header { rows: rows as u32, wanted: wanted as u32, runs: runs.len() as u32 };
        let words = header.words().into_iter().chain(table.iter().flat_map(Row::words));
        state.words.change(at..at + Table::row_offset(rows)).iter_mut().zip(words).for_each(|(out, word)| *out = word);
    }

    /// Adds what differs between the rows of a run.
    fn row(&self, state: &State, run: &Run, position: usize, row: Row) -> Row {
        let lane = &self.lanes[run.lane];
        let unwanted = self.mailbox.start;
        let mut token_at = lane.word(position);
        let mut rope = position;
        let mut keys = 0..position + 1;
        let mut newest = position;
        let is_wanted = position + run.wanted >= run.positions.end;
        let mut sample_at = if is_wanted { lane.word(position + 1) } else { unwanted };
        let mut draws = position;
        match (run.role, state.shape.drafts) {
            (Role::Target, _) if is_wanted => sample_at = lane.samples.end - (lane.end - position),
            (Role::Draft, Some(Drafts::Chain { advance, first_key })) => {
                rope = lane.start + (position - lane.start) * advance;
                keys = first_key..if state.shape.drafter_reads_target { lane.start } else { position + 1 };
            }
            // A later row drafts its own position, which the target samples in the row before.
            (Role::Draft, Some(Drafts::Block { .. })) => {
                sample_at = if (lane.start + 1..lane.end).contains(&position) { token_at } else { unwanted };
                token_at = if position == lane.start { token_at } else { unwanted + 1 };
                (draws, newest) = (position.saturating_sub(1), lane.start);
            }
            _ => {}
        }
        let committed = state.get(lane.sequence).committed;
        Row {
            token_at: token_at as u32,
            position: position as u32,
            rope_position: rope as u32,
            slot: position as u32,
            keys_start: keys.start as u32,
            keys_end: keys.end as u32,
            draws: draws as u32,
            sample_at: sample_at as u32,
            recent: lane.word(committed) as u32,
            recents: (newest + 1).saturating_sub(committed) as u32,
            ..row
        }
    }

    /// For the pass at the table's front, `fetch` is given a sequence's tokens as far as a row, and fills that row's floats.
    pub fn fetch(&self, state: &mut State, mut fetch: impl FnMut(&[u32], &mut [f32])) {
        for place in (0..self.places.len()).filter(|_| state.shape.fetched > 0).collect::<Vec<_>>() {
            let row = state.words.table().row(place);
            let floats = state.words.fetched(place)..state.words.fetched(place + 1);
            state.with(row.sequence as usize, |state, open| {
                let known = open.tokens.len().min(row.position as usize + 1);
                fetch(&open.tokens[..known], bytemuck::cast_slice_mut(state.words.change(floats)));
            });
        }
    }

    /// Posts the samples of the pass at the table's front, as a GPU does by itself.
    pub fn post(&self, state: &mut State, samples: &[u32]) {
        for (place, &token) in samples.iter().enumerate() {
            *state.words.word(state.words.table().row(place).sample_at as usize) = token;
        }
    }

    /// Gives the sequences the tokens that passes have sampled for them so far.
    pub fn collect(&self, state: &mut State) {
        for lane in &self.lanes {
            state.with(lane.sequence, |state, open| {
                let tentative = open.committed..lane.end;
                open.tokens[tentative.clone()]
                    .copy_from_slice(&state.words.table().0[lane.word(tentative.start)..lane.word(lane.end)]);
            });
        }
    }

    /// The target's samples for an order.
    pub fn samples<'a>(&self, state: &'a State, order: usize) -> &'a [u32] {
        &state.words.table().0[self.lanes[order].samples.clone()]
    }
}

impl State {
    /// The rows of a block of drafts that starts at a position, or 0 for another kind of drafter.
    pub fn block(&self, start: usize) -> usize {
        match self.shape.drafts {
            Some(Drafts::Block { size, .. }) => size.min(self.shape.batch_rows).min(self.shape.context - start),
            _ => 0,
        }
    }

    /// What a run's rows have in common. It notes how far the run takes a delta rule and a drafter.
    fn common_row(&mut self, run: &Run, lane: &Lane) -> Row {
        self.with(lane.sequence, |state, open| {
            let settled = match run.role {
                Role::CatchUp => run.positions.end,
                // The token that it drafts from is always kept.
                Role::Draft => lane.start + 1,
                Role::Target => open.committed,
            };
            let folded = std::mem::replace(&mut open.folded[usize::from(run.role != Role::Target)], settled);
            if run.role != Role::Target && open.shown != usize::MAX {
                open.shown = run.positions.end;
            }
            let region = state.words.region(lane.sequence);
            let sampling = &open.sampling;
            Row {
                pages: region.pages as u32,
                sequence: lane.sequence as u32,
                folded: folded as u32,
                settled: settled as u32,
                temperature: sampling.temperature,
                top_k: sampling.top_k,
                top_p: sampling.top_p,
                min_p: sampling.min_p,
                penalty: sampling.repetition_penalty,
                presence: sampling.presence_penalty,
                frequency: sampling.frequency_penalty,
                seed_low: sampling.seed as u32,
                seed_high: (sampling.seed >> 32) as u32,
                seen: region.seen as u32,
                banned: region.banned as u32,
                counts: region.counts as u32,
                ..Row::default()
            }
        })
    }
}
