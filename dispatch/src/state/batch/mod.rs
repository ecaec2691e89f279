//! A batch as a list of forwards: a drafter's, the target's, and the target's again where it decodes ahead.
//!
//! No row holds a token. It points into the batch's *mailbox*, and so does its sample, so all the rows can be written
//! before any forward has run. A GPU then runs the whole batch with no help from the host.
//!
//! `plan` lays the forwards out, and `rows` writes each into the row table. This file moves tokens into the mailbox and
//! out of it.

mod plan;
mod rows;

use std::ops::Range;

use hipc_ir::encoder::Pooling;
use hipc_ir::graph::Drafts;
use hipc_ir::tape::Key;

use super::{MARK, State};
use crate::Want;

/// Whether a batch's rows stay for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keep {
    /// They stay, and so do any tentative rows before them.
    All,
    /// A commit will say how many stay.
    Tentatively,
}

/// What a batch does for one sequence. With `drafts` or `repeats`, it is fed one token, tentatively, and wants all.
#[derive(Clone, Copy)]
pub(crate) struct Order<'a> {
    pub sequence: usize,
    pub tokens: &'a [u32],
    pub want: Want,
    pub keep: Keep,
    /// Tokens that the drafter adds to those.
    pub drafts: usize,
    /// Further forwards of the target, each on the token that the last one sampled.
    pub repeats: usize,
}

impl Order<'_> {
    /// Its rows in the target's first forward.
    pub fn rows(&self) -> usize {
        self.tokens.len() + self.drafts
    }

    /// How many of those want logits.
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
    /// The first position that the mailbox has: the first that is tentative, or that a drafter has yet to be shown.
    oldest: usize,
    /// The sequence's length before the batch.
    start: usize,
    /// Its length after the batch, with all that is tentative.
    end: usize,
    /// Past every position that gets a key.
    reach: usize,
    /// The word that has the token at `oldest`.
    at: usize,
    /// The words that take the target's samples.
    samples: Range<usize>,
}

impl Lane {
    /// The word of the mailbox that has a position's token.
    fn word(&self, position: usize) -> usize {
        self.at + position - self.oldest
    }
}

/// Which model runs some rows, and what for.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Shows a drafter tokens that the target has had.
    CatchUp,
    Draft,
    Target,
}

/// The rows of one sequence in one forward.
struct Run {
    lane: usize,
    role: Role,
    positions: Range<usize>,
    /// How many of the last ones want logits.
    wanted: usize,
}

/// The rows of a forward, and how many of them want logits.
struct Counts {
    rows: usize,
    wanted: usize,
}

impl Counts {
    fn of(runs: &[Run]) -> Self {
        Self { rows: runs.iter().map(|run| run.positions.len()).sum(), wanted: runs.iter().map(|run| run.wanted).sum() }
    }
}

/// The layout of one batch. It is planned anew for each, and keeps its vectors' memory.
#[derive(Default)]
pub(crate) struct Batch {
    /// One for each order.
    lanes: Vec<Lane>,
    runs: Vec<Run>,
    /// Each forward's part of the runs.
    forwards: Vec<Range<usize>>,
    /// As the state's shape has it.
    pooling: Option<Pooling>,
    /// The key of each forward's tape.
    pub keys: Vec<Key>,
    /// The words of the row table that the mailbox takes.
    pub mailbox: Range<usize>,
    /// For each row of the newest forward, in the order fed, its place in the table.
    pub places: Vec<usize>,
}

impl Batch {
    /// The word of the mailbox that takes samples which nobody wants.
    fn unwanted_word(&self) -> usize {
        self.mailbox.start
    }

    /// The word of the mailbox that has the token which fills a block of drafts.
    fn filling_word(&self) -> usize {
        self.mailbox.start + 1
    }

    /// Gives the sequences their tokens and pages, and fills the mailbox.
    pub fn begin(&self, state: &mut State, orders: &[Order]) {
        if let Some(Drafts::Block { fill, .. }) = state.shape.drafts {
            *state.words.word(self.filling_word()) = fill;
        }
        for (order, lane) in orders.iter().zip(&self.lanes) {
            state.with(lane.sequence, |state, open| {
                open.tokens.extend(order.tokens);
                // The tokens of drafts and repeats are 0 until they are sampled.
                open.tokens.resize(lane.end, 0);
                let picture_token = state.shape.picture_token;
                let words = state.words.change(lane.at..lane.word(lane.end));
                for (word, &token) in words.iter_mut().zip(&open.tokens[lane.oldest..]) {
                    *word = if token & MARK == 0 { token } else { picture_token };
                }
            });
            if order.keep == Keep::All {
                let rows = state.tentative(lane.sequence).len();
                state.keep(lane.sequence, rows);
            }
            state.take_pages(lane.sequence, lane.reach);
        }
    }

    /// Puts the samples of the forward at the table's front into the mailbox, as a GPU does by itself.
    pub fn post(&self, state: &mut State, samples: &[u32]) {
        for (place, &token) in samples.iter().enumerate() {
            let at = state.words.table().row(place).sample_at as usize;
            *state.words.word(at) = token;
        }
    }

    /// Gives the sequences the tokens that forwards have sampled for them so far.
    pub fn collect(&self, state: &mut State) {
        for lane in &self.lanes {
            state.with(lane.sequence, |state, open| {
                let tentative = open.committed..lane.end;
                let words = lane.word(tentative.start)..lane.word(tentative.end);
                open.tokens[tentative].copy_from_slice(&state.words.table().0[words]);
            });
        }
    }

    /// The target's samples for an order.
    pub fn samples<'a>(&self, state: &'a State, order: usize) -> &'a [u32] {
        &state.words.table().0[self.lanes[order].samples.clone()]
    }
}
