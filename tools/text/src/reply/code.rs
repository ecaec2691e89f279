//! Follows an answer's backticks. A call that is written as Markdown code is an example, and is not made.

const FENCE: usize = 3;

/// What the answer so far has opened.
#[derive(Default)]
pub(super) struct Code {
    /// The backticks that it ends with.
    run: usize,
    /// Whether its last line has anything but white space before those.
    is_mid_line: bool,
    /// Whether that line has opened a span, not counting those.
    in_span: bool,
    in_fence: bool,
    /// A fence that opens the answer shows nothing: some models wrap a call in one.
    has_prose: bool,
}

impl Code {
    pub fn push(&mut self, character: char) {
        if character == '`' {
            self.run += 1;
            return;
        }
        let run = std::mem::take(&mut self.run);
        self.in_fence ^= run >= FENCE && !self.is_mid_line;
        self.in_span = character != '\n' && self.in_span != (1..FENCE).contains(&run);
        self.is_mid_line = character != '\n' && (self.is_mid_line || run > 0 || !character.is_whitespace());
        self.has_prose |= !self.in_fence && !character.is_whitespace();
    }

    /// Whether a fence is open, or a span has just opened.
    pub fn is_inside(&self) -> bool {
        let opens_span = (1..FENCE).contains(&self.run) && !self.in_span;
        let closes_fence = self.run >= FENCE && !self.is_mid_line;
        opens_span || (self.in_fence && !closes_fence && self.has_prose)
    }
}
