//! Lays a batch out: each order's part of the mailbox, and the runs of each forward. No sequence is changed.

use hipc_ir::graph::Drafts;
use hipc_ir::limits::TENTATIVE;
use hipc_ir::table::Table;
use hipc_ir::tape::Key;

use super::{Batch, Counts, Keep, Lane, Order, Role, Run};
use crate::executor::Staged;
use crate::state::Reach;
use crate::state::{MOST_LAG, State};

impl Batch {
    /// Replaces the last batch's layout with that of these orders.
    pub fn plan(&mut self, state: &State, orders: &[Order], hidden: bool) {
        self.lanes.clear();
        self.runs.clear();
        self.forwards.clear();
        self.keys.clear();
        self.pooling = state.shape.pooling;
        self.plan_lanes(state, orders);
        self.plan_catching_up(state, orders);
        self.plan_drafting(state, orders);
        self.plan_target(orders, hidden);
    }

    /// Gives each order its positions and its part of the mailbox.
    fn plan_lanes(&mut self, state: &State, orders: &[Order]) {
        // The first word takes samples that nobody wants, and the second holds a block's filling.
        self.mailbox = state.words.mailbox()..state.words.mailbox() + 2;
        for order in orders {
            let open = state.get(order.sequence);
            let oldest = open.committed.min(open.shown);
            let start = open.tokens.len();
            let end = start + order.rows() + order.repeats;
            // A block of drafts runs whole, however few of them the order takes.
            let reach =
                if order.drafts > 0 { end.max(start + state.draft_block_rows(start).unwrap_or(0)) } else { end };
            let at = self.mailbox.end;
            // A repeat's token is the sample before it, so those two share a word.
            let first_sample = at + end - oldest - order.repeats;
            let samples = first_sample..first_sample + order.wanted() + order.repeats;
            self.mailbox.end = samples.end;
            self.lanes.push(Lane { sequence: order.sequence, oldest, start, end, reach, at, samples });
        }
    }

    /// A drafter with a model of its own catches up in bulk: before it drafts, and when it is too far behind.
    fn plan_catching_up(&mut self, state: &State, orders: &[Order]) {
        let mut room = state.shape.batch_rows;
        for (lane, order) in orders.iter().enumerate() {
            let open = state.get(order.sequence);
            let certain = if order.keep == Keep::All { self.lanes[lane].end } else { open.committed };
            let until = if order.drafts > 0 {
                // Its first draft takes the last of them along.
                self.lanes[lane].start.saturating_sub(1)
            } else if certain.saturating_sub(open.shown) >= MOST_LAG {
                certain
            } else {
                continue;
            };
            let mut next = open.shown;
            while next < until {
                let rows = room.min(until - next);
                self.add_run(Run { lane, role: Role::CatchUp, positions: next..next + rows, wanted: 0 });
                next += rows;
                room -= rows;
                if room == 0 {
                    room = state.shape.batch_rows;
                    self.end_forward(false);
                }
            }
        }
        self.end_forward(false);
    }

    /// A drafter of blocks has one forward for all its drafts. Any other has one for each.
    fn plan_drafting(&mut self, state: &State, orders: &[Order]) {
        let is_block = matches!(state.shape.drafts, Some(Drafts::Block { .. }));
        let most_drafts = orders.iter().map(|order| order.drafts).max().unwrap_or(0);
        let forwards = if is_block { most_drafts.min(1) } else { most_drafts };
        for nth in 0..forwards {
            for (lane, order) in orders.iter().enumerate() {
                if nth >= order.drafts {
                    continue;
                }
                let start = self.lanes[lane].start;
                // The token that catching up has left for the first draft.
                let behind = usize::from(nth == 0 && state.get(order.sequence).shown < start);
                let wanted = state.draft_block_rows(start).unwrap_or(1);
                let positions = start + nth - behind..start + nth + wanted;
                self.add_run(Run { lane, role: Role::Draft, positions, wanted });
            }
            self.end_forward(false);
        }
    }

    /// The target has one forward for every order's tokens and drafts, and then one for each repeat.
    fn plan_target(&mut self, orders: &[Order], hidden: bool) {
        for (lane, order) in orders.iter().enumerate() {
            let start = self.lanes[lane].start;
            let positions = start..start + order.rows();
            self.add_run(Run { lane, role: Role::Target, positions, wanted: order.wanted() });
        }
        self.end_forward(hidden);

        let most_repeats = orders.iter().map(|order| order.repeats).max().unwrap_or(0);
        for nth in 1..=most_repeats {
            for (lane, order) in orders.iter().enumerate() {
                if nth <= order.repeats {
                    let position = self.lanes[lane].start + nth;
                    self.add_run(Run { lane, role: Role::Target, positions: position..position + 1, wanted: 1 });
                }
            }
            self.end_forward(hidden);
        }
    }

    /// Adds a run to the forward that is being laid out, unless it has no rows.
    fn add_run(&mut self, run: Run) {
        if !run.positions.is_empty() {
            self.runs.push(run);
        }
    }

    /// Makes a forward of the runs that were added since the last one, if there are any.
    fn end_forward(&mut self, hidden: bool) {
        let start = self.forwards.last().map_or(0, |last| last.end);
        let runs = &self.runs[start..];
        let Some(first) = runs.first() else { return };
        let Counts { rows, wanted } = Counts::of(runs);
        let draft = first.role != Role::Target;
        self.keys.push(Key { draft, ..Key::serving(rows, wanted, hidden).pooled(self.pooling) });
        self.forwards.push(start..self.runs.len());
    }

    /// The most rows that a forward has.
    pub fn rows(&self) -> usize {
        self.forwards.iter().map(|runs| Counts::of(&self.runs[runs.clone()]).rows).max().unwrap_or(0)
    }

    /// Whether the cache has the pages that the batch needs.
    pub fn has_room(&self, state: &State) -> bool {
        state.has_room(self.lanes.iter().map(|lane| Reach { sequence: lane.sequence, positions: lane.reach }))
    }

    /// Where each forward's rows would wait, if the batch can run as a chain, without the host.
    pub fn staged(&self, state: &State) -> Option<Vec<Staged>> {
        // A chain is captured for its shape, and batches with a prompt or a catch-up seldom come twice in one shape.
        let is_likely_to_recur = self.runs.iter().all(|run| run.wanted > 0 && run.positions.len() <= TENTATIVE);
        let is_given = |lane: &Lane| !state.get(lane.sequence).given.is_empty();
        let needs_host = state.shape.has_ngrams || self.lanes.iter().any(is_given);
        if !is_likely_to_recur || needs_host || self.keys.len() < 2 {
            return None;
        }
        let room = state.words.staging();
        let mut staged = Vec::with_capacity(self.keys.len());
        let mut at = room.start;
        for &key in &self.keys {
            let end = at + Table::row_offset(key.rows);
            staged.push(Staged { key, words: at..end });
            at = end;
        }
        (at <= room.end).then_some(staged)
    }
}
