//! Sequences that are kept for later prompts to go on from.

use crate::disk::Backlog;
use crate::state::MARK;
use crate::{Engine, Result, Sequence};

/// Where a prompt can start.
#[derive(Default)]
pub(super) struct Start {
    /// A new sequence that has the prompt's first tokens.
    pub sequence: Option<Sequence>,
    /// The most that the prompt shares with any sequence, even one that can no longer go back to there.
    pub shared: usize,
}

/// A sequence that a prompt can go on from.
#[derive(Clone, Copy)]
struct Source {
    sequence: usize,
    /// How many of the prompt's tokens it has.
    length: usize,
}

/// What a search of the sequences has found for a prompt.
struct Found {
    /// The one that spares the prompt the most tokens.
    source: Option<Source>,
    /// As in [`Start`].
    shared: usize,
}

/// Which prefix goes when there is no place for another, though there may be pages.
#[derive(Clone, Copy)]
pub(super) enum MakesWay {
    /// The one that was used longest ago.
    Oldest,
    /// The one with the fewest tokens for its age, so that many short prompts do not displace a long one.
    LeastWorth,
}

/// A sequence in the prefix cache.
pub(super) struct Saved {
    pub sequence: Sequence,
    pub backlog: Backlog,
}

impl Saved {
    /// Has its files marked as used, if a prompt takes most of it. The prompt's own files will share its blocks but not its
    /// point, which would otherwise age on disk for as long as memory serves it.
    fn note_use(&mut self, engine: &Engine, taken: usize) {
        let needs_point = !engine.state.blocks_suffice();
        let takes_most = 2 * taken > engine.length(&self.sequence);
        if needs_point && takes_most && matches!(self.backlog, Backlog::Nothing) {
            self.backlog = Backlog::Unknown;
        }
    }
}

/// The prefix cache: saved sequences. When pages run short, the least recently used goes first.
pub(super) struct Prefixes {
    /// The one that was used longest ago is first.
    saved: Vec<Saved>,
    capacity: usize,
    makes_way: MakesWay,
}

/// How many tokens two sequences have in common at their start. Two pictures whose first marks agree by chance share none.
fn shared(a: &[u32], b: &[u32]) -> usize {
    let equal = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let is_mark = |token: &u32| token & MARK != 0;
    let parts_in_a_picture = a.get(equal).is_some_and(is_mark) && b.get(equal).is_some_and(is_mark);
    if parts_in_a_picture { equal - a[..equal].iter().rev().take_while(|token| is_mark(token)).count() } else { equal }
}

impl Prefixes {
    pub fn new(capacity: usize, makes_way: MakesWay) -> Self {
        Self { saved: Vec::new(), capacity, makes_way }
    }

    pub fn len(&self) -> usize {
        self.saved.len()
    }

    pub fn is_on(&self) -> bool {
        self.capacity > 0
    }

    /// Of those that the disk may lack, the one that was used longest ago.
    pub fn first_unwritten(&mut self) -> Option<&mut Saved> {
        self.saved.iter_mut().find(|saved| !matches!(saved.backlog, Backlog::Nothing))
    }

    /// Drops the one that was used longest ago, if there is any.
    pub fn evict(&mut self, engine: &mut Engine) -> bool {
        if self.saved.is_empty() {
            return false;
        }
        engine.close(self.saved.remove(0).sequence);
        true
    }

    pub fn evict_all(&mut self, engine: &mut Engine) {
        for saved in self.saved.drain(..) {
            engine.close(saved.sequence);
        }
    }

    /// Drops those that add nothing to `sequence`, and then one more if there is still no place for it.
    fn make_place(&mut self, engine: &mut Engine, sequence: &Sequence) {
        let is_covered = |Saved { sequence: saved, .. }: &mut Saved| {
            engine.tokens(sequence).starts_with(engine.tokens(saved))
                && engine.state.remembers(sequence.0, engine.length(saved))
        };
        let covered = Vec::from_iter(self.saved.extract_if(.., is_covered));
        for saved in covered {
            engine.close(saved.sequence);
        }
        if self.saved.len() < self.capacity {
            return;
        }
        let worth = |&at: &usize| engine.length(&self.saved[at].sequence) as f64 / (self.saved.len() - at) as f64;
        let leaving = match self.makes_way {
            MakesWay::Oldest => 0,
            MakesWay::LeastWorth => (0..self.saved.len()).min_by(|a, b| worth(a).total_cmp(&worth(b))).unwrap_or(0),
        };
        engine.close(self.saved.remove(leaving).sequence);
    }

    /// Takes over the sequence of a request that has ended.
    pub fn keep(&mut self, engine: &mut Engine, sequence: Sequence) {
        if !self.is_on() {
            engine.close(sequence);
            return;
        }
        self.make_place(engine, &sequence);
        self.saved.push(Saved { sequence, backlog: Backlog::Unknown });
    }

    /// Saves the point that a running sequence has reached, if there is room.
    pub fn snapshot(&mut self, engine: &mut Engine, sequence: &Sequence) -> Result<()> {
        self.make_place(engine, sequence);
        let length = engine.length(sequence);
        if let Some(copy) = engine.fork(sequence, length)? {
            self.saved.push(Saved { sequence: copy, backlog: Backlog::Unknown });
        }
        Ok(())
    }

    /// Compares `tokens` with the `running` sequences and then the saved ones. Of equal sources, the last is taken.
    fn search(&self, engine: &Engine, tokens: &[u32], running: &[usize]) -> Found {
        let mut found = Found { source: None, shared: 0 };
        if !self.is_on() {
            return found;
        }
        let saved = self.saved.iter().map(|saved| saved.sequence.0);
        for sequence in running.iter().copied().chain(saved) {
            let length = shared(engine.tokens(&Sequence(sequence)), tokens);
            found.shared = found.shared.max(length);
            let is_usable = length > 0 && engine.state.remembers(sequence, length);
            if is_usable && found.source.is_none_or(|best| length >= best.length) {
                found.source = Some(Source { sequence, length });
            }
        }
        found
    }

    /// How many of `tokens` would be in pages that `running` sequences hold anyway.
    pub fn held(&self, engine: &Engine, tokens: &[u32], running: &[usize]) -> usize {
        let Some(source) = self.search(engine, tokens, running).source else { return 0 };
        let reused = &tokens[..source.length];
        running.iter().map(|&other| shared(engine.tokens(&Sequence(other)), reused)).max().unwrap_or(0)
    }

    /// Goes on from the saved or `running` sequence that has most of `tokens`.
    pub fn start(&mut self, engine: &mut Engine, tokens: &[u32], running: &[usize]) -> Result<Start> {
        let Found { source, shared } = self.search(engine, tokens, running);
        let Some(source) = source else { return Ok(Start { sequence: None, shared }) };
        // A saved source becomes the one that was used last.
        if let Some(at) = self.saved.iter().position(|saved| saved.sequence.0 == source.sequence) {
            self.saved[at].note_use(engine, source.length);
            self.saved[at..].rotate_left(1);
        }
        // The others make way, one at a time, until the fork has room.
        loop {
            let sequence = engine.fork(&Sequence(source.sequence), source.length)?;
            let can_evict = self.saved.first().is_some_and(|oldest| oldest.sequence.0 != source.sequence);
            if sequence.is_some() || !can_evict {
                return Ok(Start { sequence, shared });
            }
            self.evict(engine);
        }
    }
}
