//! Holds text back while it may be the start of a stop string.

use std::ops::Range;

/// The stop strings of one reply, and the text that may yet become one of them.
pub(crate) struct Stops {
    stops: Vec<String>,
    held: String,
    /// The parts of `held` that spell special tokens, and are never given out.
    hidden: Vec<Range<usize>>,
    met: Option<String>,
}

impl Stops {
    pub fn new(stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Self { stops, held: String::new(), hidden: Vec::new(), met: None }
    }

    /// The stop string that has come, if one has.
    pub fn met(&self) -> Option<&str> {
        self.met.as_deref()
    }

    pub fn meet(&mut self, stop: String) {
        self.met.get_or_insert(stop);
    }

    /// Adds `text` to what is held, and takes out all that no stop string can claim.
    pub fn release(&mut self, text: &str) -> String {
        if self.met.is_some() {
            return String::new();
        }
        self.held.push_str(text);
        let found = self.stops.iter().filter_map(|stop| Some((self.find(stop)?, stop)));
        if let Some((at, stop)) = found.min() {
            self.met = Some(stop.clone());
            let before = self.take(at);
            self.flush();
            return before;
        }
        let may_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let mut starts = self.held.char_indices().map(|(at, _)| at).filter(|&at| !self.splits_a_token(at));
        let safe = starts.find(may_stop).unwrap_or(self.held.len());
        self.take(safe)
    }

    /// The same for a special token, which counts only where a stop string has all of its spelling.
    pub fn release_around(&mut self, spelling: &str) -> String {
        if self.met.is_some() || !self.stops.iter().any(|stop| stop.contains(spelling)) {
            return String::new();
        }
        self.hidden.push(self.held.len()..self.held.len() + spelling.len());
        self.release(spelling)
    }

    pub fn flush(&mut self) -> String {
        self.take(self.held.len())
    }

    fn splits_a_token(&self, at: usize) -> bool {
        self.hidden.iter().any(|token| token.start < at && at < token.end)
    }

    fn find(&self, stop: &str) -> Option<usize> {
        let mut starts = self.held.match_indices(stop).map(|(at, _)| at);
        starts.find(|&at| !self.splits_a_token(at) && !self.splits_a_token(at + stop.len()))
    }

    /// Takes out so many bytes, and gives those that are shown.
    fn take(&mut self, length: usize) -> String {
        let mut taken: String = self.held.drain(..length).collect();
        let within = self.hidden.partition_point(|token| token.end <= length);
        for token in self.hidden.drain(..within).rev() {
            taken.replace_range(token, "");
        }
        for token in &mut self.hidden {
            *token = token.start - length..token.end - length;
        }
        taken
    }
}
