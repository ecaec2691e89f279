//! What a request says that its reply is made of.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Tokenizer;
use crate::dialect::{Dialect, Thoughts};

/// A function that the model may call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// Whether every call must fit all of the schema.
    pub strict: bool,
}

/// What a reply may say outside its thoughts and calls.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Answer {
    #[default]
    Text,
    /// A value of a schema. Unless it is `strict`, keywords that cannot be enforced are passed over.
    Json { schema: Value, strict: bool },
    /// Nothing, so it must call a tool.
    Absent,
}

/// What a reply is made of. The default is plain text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Expected {
    /// Whether thoughts are told from the answer.
    pub thoughts: bool,
    pub answer: Answer,
    pub tools: Vec<Tool>,
    /// Whether the first call ends the reply.
    pub one_call: bool,
    /// Strings that end the reply when its content has one.
    pub stops: Vec<String>,
}

impl Expected {
    /// The dialect's thoughts, if they are to be told apart.
    pub(crate) fn thoughts_of<'a>(&self, dialect: &'a Dialect) -> Option<&'a Thoughts> {
        if self.thoughts { dialect.thoughts.as_ref() } else { None }
    }

    /// Whether a grammar must hold the reply. One always holds a model to a format of calls that it was not trained on.
    pub fn is_enforced(&self, tokenizer: &Tokenizer) -> bool {
        let is_held = |tool: &Tool| tool.strict || !tokenizer.dialect().is_native;
        !matches!(self.answer, Answer::Text) || self.tools.iter().any(is_held)
    }
}
