//! Sequences that are kept for later prompts to go on from.

use crate::{Engine, Result, Sequence};

/// Where a prompt can start.
#[derive(Default)]
pub(super) struct Start {
    /// A new sequence that has the prompt's first tokens.
    pub sequence: Option<Sequence>,
    /// The most that the prompt shares with any sequence, even one that can no longer go back to there.
    pub shared: usize,
}

pub(super) struct Prefixes {
    /// The one that was used longest ago is first.
    saved: Vec<Sequence>,
    capacity: usize,
}

fn shared(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Prefixes {
    pub fn new(capacity: usize) -> Self {
        Self { saved: Vec::new(), capacity }
    }

    pub fn len(&self) -> usize {
        self.saved.len()
    }

    pub fn is_on(&self) -> bool {
        self.capacity > 0
    }

    /// Drops the one that was used longest ago, if there is any.
    pub fn evict(&mut self, engine: &mut Engine) -> bool {
        (!self.saved.is_empty()).then(|| engine.close(self.saved.remove(0))).is_some()
    }

    /// Drops those that add nothing to `sequence`, and then one more if there is still no place for it.
    fn make_place(&mut self, engine: &mut Engine, sequence: &Sequence) {
        let is_covered = |saved: &mut Sequence| {
            engine.tokens(sequence).starts_with(engine.tokens(saved))
                && engine.state.remembers(sequence.0, engine.length(saved))
        };
        Vec::from_iter(self.saved.extract_if(.., is_covered)).into_iter().for_each(|covered| engine.close(covered));
        if self.saved.len() == self.capacity {
            self.evict(engine);
        }
    }

    /// Takes over the sequence of a request that has ended.
    pub fn keep(&mut self, engine: &mut Engine, sequence: Sequence) {
        if !self.is_on() {
            return engine.close(sequence);
        }
        self.make_place(engine, &sequence);
        self.saved.push(sequence);
    }

    /// Saves the point that a running sequence has reached, if there is room.
    pub fn snapshot(&mut self, engine: &mut Engine, sequence: &Sequence) -> Result<()> {
        self.make_place(engine, sequence);
        self.saved.extend(engine.fork(sequence, engine.length(sequence))?);
        Ok(())
    }

    /// The most of `tokens` that a saved or `running` sequence can go on from, with that sequence; and the most that any shares.
    fn best(&self, engine: &Engine, tokens: &[u32], running: &[usize]) -> (Option<(usize, usize)>, usize) {
        let sources =
            running.iter().copied().filter(|_| self.is_on()).chain(self.saved.iter().map(|sequence| sequence.0));
        let lengths = Vec::from_iter(sources.map(|source| (shared(engine.tokens(&Sequence(source)), tokens), source)));
        let usable = lengths.iter().filter(|&&(length, source)| length > 0 && engine.state.remembers(source, length));
        (usable.max_by_key(|found| found.0).copied(), lengths.iter().map(|found| found.0).max().unwrap_or(0))
    }

    /// How many of `tokens` would be in pages that `running` sequences hold anyway.
    pub fn held(&self, engine: &Engine, tokens: &[u32], running: &[usize]) -> usize {
        let Some((length, _)) = self.best(engine, tokens, running).0 else { return 0 };
        running.iter().map(|&other| shared(engine.tokens(&Sequence(other)), &tokens[..length])).max().unwrap_or(0)
    }

    /// Goes on from the saved or `running` sequence that has most of `tokens`.
    pub fn start(&mut self, engine: &mut Engine, tokens: &[u32], running: &[usize]) -> Result<Start> {
        let (best, shared) = self.best(engine, tokens, running);
        let Some((length, source)) = best else { return Ok(Start { sequence: None, shared }) };
        if let Some(at) = self.saved.iter().position(|saved| saved.0 == source) {
            self.saved[at..].rotate_left(1);
        }
        loop {
            match (engine.fork(&Sequence(source), length)?, self.saved.first()) {
                (None, Some(oldest)) if oldest.0 != source => _ = self.evict(engine),
                (sequence, _) => return Ok(Start { sequence, shared }),
            }
        }
    }
}
