//! Drafts that need no weights.

/// Given a sequence's tokens, it guesses at most so many of the next.
pub type Guess = Box<dyn FnMut(&[u32], usize) -> Vec<u32>>;

/// How drafts are made. The engine's own drafter, if it has one, comes first.
#[derive(Default)]
pub struct Speculation {
    pub guess: Option<Guess>,
    /// Drafts in a round. Without it, the count follows measured acceptance and cost.
    pub length: Option<usize>,
}

/// The shortest match that is worth a draft, and the longest that is told apart from longer ones.
const MATCH: std::ops::RangeInclusive<usize> = 2..=32;

/// What followed the last time that the sequence ended most as it does now. A short match is trusted for fewer tokens.
pub fn look_back(tokens: &[u32], most: usize) -> Vec<u32> {
    let matched = |end: usize| {
        tokens[..end].iter().rev().zip(tokens.iter().rev()).take(*MATCH.end()).take_while(|(a, b)| a == b).count()
    };
    let best = (1..tokens.len()).map(|end| (matched(end), end)).max().filter(|best| MATCH.contains(&best.0));
    // What follows a match may run into the drafts themselves, and then repeats.
    best.map_or(Vec::new(), |(length, end)| tokens[end..].iter().cycle().take(most.min(2 * length)).copied().collect())
}
