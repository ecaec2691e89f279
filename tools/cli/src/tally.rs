//! The figures of speculation that `run` and `bench` report.

use hipc_dispatch::Round;

/// How speculation went.
#[derive(Clone, Copy)]
pub struct Tally {
    rounds: usize,
    drafted: usize,
    accepted: usize,
}

impl Tally {
    pub fn of(rounds: &[Round]) -> Self {
        let sum = |of: fn(&Round) -> usize| rounds.iter().map(of).sum();
        Self { rounds: rounds.len(), drafted: sum(|round| round.drafted.len()), accepted: sum(|round| round.accepted) }
    }

    pub fn acceptance(self) -> Option<f64> {
        (self.drafted > 0).then(|| self.accepted as f64 / self.drafted as f64)
    }

    pub fn tokens_per_round(self) -> Option<f64> {
        (self.rounds > 0).then(|| 1.0 + self.accepted as f64 / self.rounds as f64)
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Some((share, tokens)) = self.acceptance().zip(self.tokens_per_round()) else {
            return f.write_str("no drafts");
        };
        write!(
            f,
            "{} of {} drafts accepted ({:.0}%), {tokens:.2} tokens a round",
            self.accepted,
            self.drafted,
            100.0 * share
        )
    }
}
