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

/// Drafts by prompt lookup: it finds the earlier place that most resembles the sequence's end, and gives what followed
/// there. Of equal matches it takes the latest. A short match is trusted for fewer tokens.
pub fn look_back(tokens: &[u32], most: usize) -> Vec<u32> {
    let matches = (1..tokens.len()).map(|end| (match_length(tokens, end), end));
    let Some((length, end)) = matches.max() else { return Vec::new() };
    if !MATCH.contains(&length) {
        return Vec::new();
    }
    // What follows a match may run into the drafts themselves, and then repeats.
    let following = tokens[end..].iter().cycle();
    following.take(most.min(2 * length)).copied().collect()
}

/// How many of the tokens just before `end` equal the sequence's last ones.
fn match_length(tokens: &[u32], end: usize) -> usize {
    let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
    pairs.take(*MATCH.end()).take_while(|(earlier, later)| earlier == later).count()
}
