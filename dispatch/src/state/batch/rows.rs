//! Writes a planned forward into the row table: its header, its rows and their fetched floats.

use hipc_ir::graph::Drafts;
use hipc_ir::table::{Header, NO_BIASES, Row, Table};
use hipc_kernels::cpu::sample::sample;

use super::{Batch, Counts, Lane, Role, Run};
use crate::Sampling;
use crate::state::{NEVER_BEHIND, State};

/// The next free places in a forward's table, where the rows that want logits come first.
struct FreePlaces {
    /// For a row that wants logits.
    scored: usize,
    /// For a row that does not.
    plain: usize,
}

impl FreePlaces {
    /// Takes the places of a run's rows, and notes them in the row that those have in common.
    fn take(&mut self, run: &Run, common: Row) -> Row {
        let length = run.positions.len();
        let first = if run.wanted == length { self.scored } else { self.plain };
        self.scored += run.wanted;
        self.plain += length - run.wanted;
        let last = if run.wanted > 0 { self.scored - 1 } else { self.plain - 1 };
        Row { run_length: length as u32, run_first: first as u32, run_last: last as u32, ..common }
    }
}

impl Batch {
    /// Writes a forward's header and rows from the word `at`. Forwards are written in order.
    pub fn write(&mut self, state: &mut State, forward: usize, at: usize) {
        let runs = &self.runs[self.forwards[forward].clone()];
        let Counts { rows, wanted } = Counts::of(runs);
        let mut table = vec![Row::default(); rows];
        let mut free = FreePlaces { scored: 0, plain: wanted };
        let mut firsts = Vec::new();
        self.places.clear();
        for run in runs {
            let common = state.common_row(run, &self.lanes[run.lane]);
            let common = free.take(run, common);
            firsts.push(common.in_run(0));
            for (index, position) in run.positions.clone().enumerate() {
                let place = common.in_run(index);
                let is_given = run.role == Role::Target && state.given(common.sequence as usize, position).is_some();
                let fetched =
                    if is_given || state.shape.has_ngrams { state.words.fetched(place) } else { state.words.zeros() };
                let row = Row { run_index: index as u32, fetched: fetched as u32, ..common };
                table[place] = self.row(state, run, position, row);
                self.places.push(place);
            }
        }
        // The table's nth row also says where the nth run starts.
        for (row, first) in table.iter_mut().zip(firsts) {
            row.nth_run = first as u32;
        }

        let wanted = self.pooling.map_or(wanted, |pooling| pooling.pooled(rows, runs.len()));
        let header = Header { rows: rows as u32, wanted: wanted as u32, runs: runs.len() as u32 };
        let words = header.words().into_iter().chain(table.iter().flat_map(Row::words));
        for (out, word) in state.words.change(at..at + Table::row_offset(rows)).iter_mut().zip(words) {
            *out = word;
        }
    }

    /// Samples one of an order's tentative rows again, on the host, with the tokens that its sequence bans by now. The batch
    /// has run, and the order's rows are not yet committed.
    pub fn sample_again(&self, state: &State, order: usize, row: usize, logits: &[f32]) -> u32 {
        let lane = &self.lanes[order];
        let run =
            Run { lane: order, role: Role::Target, positions: lane.start..lane.end, wanted: lane.end - lane.start };
        let settings = state.sampler_row(lane.sequence, &state.get(lane.sequence).sampling);
        let row = self.row(state, &run, lane.start + row, settings);
        sample(logits, None, state.shape.vocabulary, state.words.table(), &row)
    }

    /// Adds what differs between the rows of a run.
    fn row(&self, state: &State, run: &Run, position: usize, row: Row) -> Row {
        let lane = &self.lanes[run.lane];
        let committed = state.get(lane.sequence).committed;
        let is_wanted = position + run.wanted >= run.positions.end;
        // A drafter's sample is the next position's token. The target's go to the lane's samples.
        let sample_at = if !is_wanted {
            self.unwanted_word()
        } else if run.role == Role::Target {
            lane.samples.end - (lane.end - position)
        } else {
            lane.word(position + 1)
        };
        // A row never sees past its run, whose later keys are the only ones that this forward writes.
        let sees_its_run = self.pooling.is_some() || run.role == Role::Draft;
        let seen_end =
            if sees_its_run { usize::MAX } else { state.picture_end(lane.sequence, position).unwrap_or(position + 1) };
        let row = Row {
            token_at: lane.word(position) as u32,
            position: position as u32,
            rope_position: state.rope_position(lane.sequence, position) as u32,
            slot: position as u32,
            keys_start: 0,
            keys_end: (position + 1) as u32,
            ahead: (seen_end.min(run.positions.end) - position - 1) as u32,
            noise_position: position as u32,
            sample_at: sample_at as u32,
            tentative_at: lane.word(committed) as u32,
            tentative_count: (position + 1).saturating_sub(committed) as u32,
            ..row
        };
        match (run.role, state.shape.drafts) {
            (Role::Draft, Some(Drafts::Chain { advance, first_key })) => {
                let rope = state.rope_position(lane.sequence, lane.start + (position - lane.start) * advance);
                // The target's caches hold no draft.
                let keys_end = if state.shape.drafter_reads_target { lane.start } else { position + 1 };
                Row { rope_position: rope as u32, keys_start: first_key as u32, keys_end: keys_end as u32, ..row }
            }
            (Role::Draft, Some(Drafts::Block { .. })) => self.block_row(lane, position, committed, row),
            _ => row,
        }
    }

    /// Makes a row one of a block of drafts. The first is fed the newest token, and the later ones the filling.
    ///
    /// A later row drafts its own position. The target samples that position in the row before, so the draft
    /// uses that earlier row's noise.
    fn block_row(&self, lane: &Lane, position: usize, committed: usize, row: Row) -> Row {
        let own_word = lane.word(position);
        let is_draft = (lane.start + 1..lane.end).contains(&position);
        let token_at = if position == lane.start { own_word } else { self.filling_word() };
        let sample_at = if is_draft { own_word } else { self.unwanted_word() };
        Row {
            token_at: token_at as u32,
            sample_at: sample_at as u32,
            noise_position: position.saturating_sub(1) as u32,
            tentative_count: (lane.start + 1).saturating_sub(committed) as u32,
            ..row
        }
    }

    /// Fills the floats of the forward at the table's front. A row has what it was given. Otherwise `fetch` is given its
    /// sequence's tokens as far as the row, and fills them.
    pub fn fetch(&self, state: &mut State, mut fetch: impl FnMut(&[u32], &mut [f32])) {
        if state.shape.fetched == 0 {
            return;
        }
        for place in 0..self.places.len() {
            let row = state.words.table().row(place);
            let floats = state.words.fetched(place)..state.words.fetched(place + 1);
            let shares_the_zeros = row.fetched as usize != floats.start;
            if shares_the_zeros {
                continue;
            }
            let position = row.position as usize;
            state.with(row.sequence as usize, |state, open| {
                let floats = bytemuck::cast_slice_mut(state.words.change(floats));
                match open.given.iter().find_map(|given| given.of(position)) {
                    Some(given) => floats.copy_from_slice(given),
                    None => fetch(&open.tokens[..open.tokens.len().min(position + 1)], floats),
                }
            });
        }
    }
}

impl State {
    /// What a run's rows have in common. It notes how far the run takes a delta rule and a drafter.
    fn common_row(&mut self, run: &Run, lane: &Lane) -> Row {
        self.with(lane.sequence, |state, open| {
            let taken_after = match run.role {
                Role::CatchUp => run.positions.end,
                // The token that it drafts from is always kept.
                Role::Draft => lane.start + 1,
                Role::Target => open.committed,
            };
            let is_drafter = run.role != Role::Target;
            let taken_in = if is_drafter { &mut open.drafter_taken_in } else { &mut open.target_taken_in };
            let taken_before = std::mem::replace(taken_in, taken_after);
            if is_drafter && open.shown != NEVER_BEHIND {
                open.shown = run.positions.end;
            }
            Row {
                pages: state.words.region(lane.sequence).pages as u32,
                sequence: lane.sequence as u32,
                taken_before: taken_before as u32,
                taken_after: taken_after as u32,
                ..state.sampler_row(lane.sequence, &open.sampling)
            }
        })
    }

    /// A row that has only a sequence's settings for the sampler.
    fn sampler_row(&self, sequence: usize, sampling: &Sampling) -> Row {
        let region = self.words.region(sequence);
        Row {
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
            biases: if sampling.biases.is_empty() { NO_BIASES } else { region.biases as u32 },
            ..Row::default()
        }
    }
}
