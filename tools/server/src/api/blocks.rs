//! A reply as a list of blocks, which is how Responses and Messages both have it.

use hipc_dispatch::Finish;
use hipc_text::Piece;

use super::Choice;

/// A run of reasoning or of text, or one call.
#[derive(Clone)]
pub struct Block {
    pub kind: Kind,
    /// A call's is its arguments.
    pub text: String,
    /// Whether it is a call that has begun and will not end.
    pub is_broken: bool,
    /// Digits that no other block has, for its ids.
    pub serial: String,
}

/// What a block holds.
#[derive(Clone, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { name: String },
}

/// What happens to the block at `index`.
pub struct Step {
    pub index: usize,
    pub change: Change,
}

/// A block opens, grows any number of times, and closes. Only one is open at a time.
pub enum Change {
    Opened,
    Grown(String),
    Closed,
}

/// The blocks of one reply so far.
#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Block>,
    is_last_open: bool,
    /// The stop string that has ended the reply.
    pub stop: Option<String>,
    /// Why the reply has ended, once it has.
    pub finish: Option<Finish>,
}

impl Blocks {
    /// Those of a whole reply, which has a broken call only as text.
    pub fn whole(choice: Choice) -> Self {
        let mut kept = Vec::new();
        let mut call_start = 0;
        for piece in choice.pieces {
            match piece {
                Piece::CallBroken => kept.truncate(call_start),
                Piece::CallStart(_) => {
                    call_start = kept.len();
                    kept.push(piece);
                }
                _ => kept.push(piece),
            }
        }
        let mut blocks = Self { finish: choice.finish, ..Self::default() };
        blocks.add(kept);
        blocks.close();
        blocks
    }

    pub fn has_call(&self) -> bool {
        self.all.iter().any(|block| matches!(block.kind, Kind::Call { .. }) && !block.is_broken)
    }

    pub fn add(&mut self, pieces: Vec<Piece>) -> Vec<Step> {
        let mut steps = Vec::new();
        for piece in pieces {
            match piece {
                Piece::Reasoning(text) => self.write(Kind::Reasoning, text, &mut steps),
                Piece::Content(text) => self.write(Kind::Text, text, &mut steps),
                Piece::CallStart(name) => self.open(Kind::Call { name }, &mut steps),
                Piece::Arguments(text) => self.grow(text, &mut steps),
                Piece::CallEnd | Piece::CallBroken => {
                    self.last().is_broken = piece == Piece::CallBroken;
                    steps.extend(self.close());
                }
                Piece::Stop(text) => self.stop = Some(text),
            }
        }
        steps
    }

    /// Ends the reply.
    pub fn end(&mut self, finish: Finish) -> Vec<Step> {
        self.finish = Some(finish);
        Vec::from_iter(self.close())
    }

    /// Closes the block that is open, if one is.
    fn close(&mut self) -> Option<Step> {
        std::mem::take(&mut self.is_last_open).then(|| self.step(Change::Closed))
    }

    fn write(&mut self, kind: Kind, text: String, steps: &mut Vec<Step>) {
        if !self.is_last_open || self.last().kind != kind {
            self.open(kind, steps);
        }
        self.grow(text, steps);
    }

    fn open(&mut self, kind: Kind, steps: &mut Vec<Step>) {
        steps.extend(self.close());
        self.all.push(Block { kind, text: String::new(), is_broken: false, serial: super::unique("") });
        self.is_last_open = true;
        steps.push(self.step(Change::Opened));
    }

    fn grow(&mut self, text: String, steps: &mut Vec<Step>) {
        self.last().text += &text;
        steps.push(self.step(Change::Grown(text)));
    }

    fn last(&mut self) -> &mut Block {
        self.all.last_mut().expect("a block has been opened")
    }

    fn step(&self, change: Change) -> Step {
        Step { index: self.all.len() - 1, change }
    }
}
