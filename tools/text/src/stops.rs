//! Holds text back while it may be the start of a stop string.

/// The stop strings of one reply, and the text that may yet become one of them.
pub(crate) struct Stops {
    stops: Vec<String>,
    held: String,
    met: bool,
}

impl Stops {
    pub fn new(stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Self { stops, held: String::new(), met: false }
    }

    pub fn met(&self) -> bool {
        self.met
    }

    /// Adds `text` to what is held, and takes out all that no stop string can claim.
    pub fn release(&mut self, text: &str) -> String {
        if self.met {
            return String::new();
        }
        self.held.push_str(text);
        let first_stop = self.stops.iter().filter_map(|stop| self.held.find(stop.as_str())).min();
        if let Some(at) = first_stop {
            self.met = true;
            self.held.truncate(at);
            return self.flush();
        }
        let may_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(self.held.len());
        self.held.drain(..safe).collect()
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
