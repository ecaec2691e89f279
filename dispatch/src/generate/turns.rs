//! Shares a batch's rows among the running requests.

use hipc_ir::limits::TENTATIVE;

use super::{LOGIT_ROWS, Running, Scheduler};
use crate::Want;
use crate::state::{Keep, MOST_VERIFIED, Order};

/// Tokens that a GPU decodes between two waits of the host. A recurrence replays its log in each forward, so it gets half.
const BURST: usize = 8;
/// While others decode, prompts get one in so many of a batch's rows.
const PREFILL_SHARE: usize = 4;

/// A running request's part in a batch.
pub(super) struct Turn {
    /// Its place among the running.
    pub at: usize,
    /// A part of its prompt, or else its newest token and any guesses at the next.
    pub tokens: Vec<u32>,
    pub want: Want,
    /// Tokens that the engine's drafter adds to those.
    pub drafts: usize,
    /// Further forwards of the target, each on the token that the last one sampled.
    pub repeats: usize,
    /// Whether it is a part of a prompt that is being scored.
    pub scores: bool,
}

impl Turn {
    /// What it asks of the engine.
    pub fn order(&self, running: &[Running]) -> Order<'_> {
        Order {
            sequence: running[self.at].sequence.0,
            tokens: &self.tokens,
            want: self.want,
            keep: if self.is_ahead() { Keep::Tentatively } else { Keep::All },
            drafts: self.drafts,
            repeats: self.repeats,
        }
    }

    /// Its rows in the target's first forward.
    pub fn rows(&self) -> usize {
        self.tokens.len() + self.drafts
    }

    /// Whether it runs past the request's newest token. Its rows are then tentative, and it takes more pages than it must.
    pub fn is_ahead(&self) -> bool {
        self.want == Want::All && !self.scores
    }
}

impl Scheduler {
    /// Decoding comes first, and prompts fill the rest. Without `ahead`, no row is tentative.
    pub(super) fn turns(&mut self, ahead: bool) -> Vec<Turn> {
        let decoding = (0..self.running.len()).filter(|&at| self.running[at].decodes);
        let decoding = Vec::from_iter(decoding.take(self.engine.batch_rows()));
        let length = if ahead { self.draft_length(decoding.len()) } else { 0 };
        let burst = if ahead && length == 0 { self.burst() } else { 1 };

        let mut turns = Vec::new();
        for at in decoding {
            turns.push(self.decode_turn(at, length, burst));
        }
        self.add_prefill_turns(&mut turns);
        turns
    }

    /// The rows that prompts get while others decode.
    fn prefill_share(&self) -> usize {
        self.engine.batch_rows().div_ceil(PREFILL_SHARE)
    }

    /// The drafts in this round, for each of so many decoding requests.
    fn draft_length(&mut self, decoding: usize) -> usize {
        if !self.speculates() || decoding == 0 {
            return 0;
        }
        let most = self.most_drafts(decoding);
        match self.speculation.length {
            Some(length) => length.min(most),
            None => self.pace.choose(decoding, most),
        }
    }

    /// The drafts that there are rows for, if each decoding request has as many rows as any other.
    fn most_drafts(&self, decoding: usize) -> usize {
        let prompts = self.running.len() - decoding;
        let prefill_rows = if prompts > 0 { self.prefill_share() } else { 0 };
        // Each prompt may end in this batch, and then wants one row of logits.
        let logit_rows = MOST_VERIFIED.saturating_sub(prompts);
        let free = (self.engine.batch_rows() - prefill_rows).min(logit_rows);
        let rows = (free / decoding).clamp(1, TENTATIVE);
        // One of a request's rows is its newest token. A drafter of blocks runs a whole block or nothing.
        match self.engine.state.draft_block_rows(0) {
            None => rows - 1,
            Some(block) if block <= rows => block - 1,
            Some(_) => 0,
        }
    }

    /// Tokens that the next batch decodes for each request, if it has no drafts.
    fn burst(&self) -> usize {
        let compiler = self.engine.compiler();
        let needs_host = !compiler.graph.ngrams.is_empty() || self.running.iter().any(Running::needs_host);
        if compiler.uses_host() || compiler.card_count() > 1 || needs_host {
            return 1;
        }
        let has_recurrence = compiler.graph.states.iter().any(|state| state.replays_tentative_rows);
        let most = if has_recurrence { BURST / 2 } else { BURST };
        // Near a reply's end it is a power of two, so that few graphs are captured.
        let longest = self.running.iter().map(|running| running.job.remaining()).max().unwrap_or(1);
        most.min(1 << longest.max(1).ilog2())
    }

    /// A decoding request's turn: its newest token, with up to `length` drafts or as the first of `burst` tokens.
    fn decode_turn(&mut self, at: usize, length: usize, burst: usize) -> Turn {
        let job = &self.running[at].job;
        let room = self.engine.context() - job.tokens.len();
        // A length that was asked for is kept to, even past the reply's end.
        let useful = if self.speculation.length.is_some() { room } else { room.min(job.remaining() - 1) };
        let mut drafts = length.min(useful);
        let mut tokens = vec![job.newest()];
        // Where the engine has no drafter, guesses are fed in place of its drafts.
        if drafts > 0
            && self.engine.state.shape.drafts.is_none()
            && let Some(guess) = self.speculation.guess.as_mut()
        {
            let guessed = guess(&job.tokens, drafts).into_iter().take(drafts);
            tokens.extend(guessed.take_while(|&token| self.engine.admit_after(0, &[token]).is_ok()));
            drafts = 0;
        }
        let repeats = (burst - 1).min(room);
        let want = if tokens.len() + drafts + repeats > 1 { Want::All } else { Want::Last };
        Turn { at, tokens, want, drafts, repeats, scores: false }
    }

    /// Gives the rows that the decoding turns leave to the prompts, oldest first.
    ///
    /// Prompts that are scored take their turns apart from the others. Every row of their batch then wants logits, so it
    /// needs only the few tapes of that kind.
    fn add_prefill_turns(&self, turns: &mut Vec<Turn>) {
        let mut left = self.engine.batch_rows();
        let mut taken: usize = turns.iter().map(Turn::rows).sum();
        if taken > 0 {
            left = (left - taken).min(self.prefill_share());
        }
        let oldest = self.running.iter().find(|running| !running.decodes);
        let scores = oldest.is_some_and(|running| running.job.is_scoring());
        if scores {
            left = left.min(LOGIT_ROWS.saturating_sub(taken));
        }
        for (at, running) in self.running.iter().enumerate() {
            if running.decodes || running.job.is_scoring() != scores {
                continue;
            }
            let known = self.engine.length(&running.sequence);
            let all = running.job.tokens.len();
            // A turn stops at the next length that is to be saved.
            let next_save = running.saves.iter().copied().filter(|&save| save > known).min();
            let end = all.min(known + left).min(next_save.unwrap_or(all));
            if end == known {
                continue;
            }
            // A picture may take more than the prompts' share, and even more than the batch has left.
            let end = self.end_between_pictures(running, known..end);
            if taken + end - known > self.engine.batch_rows() {
                if turns.iter().any(|turn| !self.running[turn.at].decodes) {
                    break;
                }
                // It is the oldest prompt's, which would otherwise wait until no request decodes.
                turns.clear();
                taken = 0;
                left = 0;
            }
            let tokens = running.job.tokens[known..end].to_vec();
            let want = match (scores, end == all) {
                (true, _) => Want::All,
                (false, true) => Want::Last,
                (false, false) => Want::Nothing,
            };
            taken += tokens.len();
            left = left.saturating_sub(tokens.len());
            turns.push(Turn { at, tokens, want, drafts: 0, repeats: 0, scores });
        }
    }
}
