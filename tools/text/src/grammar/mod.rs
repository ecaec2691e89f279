//! Holds a reply to a JSON schema or to tool calls, with llguidance.

mod arguments;
mod bounds;
mod lark;
mod lenient;
mod reply;
mod spelling;

use std::sync::Arc;

use llguidance::api::{StopReason, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use self::lenient::{Loosening, loosen};
use crate::{Answer, Error, Expected, Prompt, Tokenizer};

/// A vocabulary, indexed for grammars.
pub struct Grammars(ParserFactory);

/// What one reply may go on with.
pub struct Grammar {
    matcher: Matcher,
    /// How many of the reply's tokens the matcher has seen.
    consumed: usize,
}

impl Grammars {
    /// `vocabulary` is the model's, which may be padded. A finished grammar allows only `stop_tokens`.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, stop_tokens: &[u32]) -> Result<Self, Error> {
        let stops: Vec<u32> = stop_tokens.iter().copied().filter(|&id| (id as usize) < vocabulary).collect();
        let Some(&first) = stops.first() else {
            return Err(Error::new(&tokenizer.origin, "the checkpoint has no stop token to end constrained output"));
        };
        let mut markers = Vec::from_iter(tokenizer.dialect().marks.all().iter().map(|mark| mark.id));
        markers.extend(&stops);
        let words: Vec<Vec<u8>> = (0..vocabulary as u32).map(|id| word(tokenizer, &markers, id)).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, first), &words).with_eos_tokens(&stops);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory =
            ParserFactory::new_simple(&environment).map_err(|error| Error::new(&tokenizer.origin, error))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// The grammar of a reply to `prompt`. A strict schema that cannot be enforced, or one that nothing fits, is an error.
    pub fn compile(&self, tokenizer: &Tokenizer, prompt: &Prompt, expected: &Expected) -> Result<Grammar, Error> {
        let compile = |how| self.compile_loosened(tokenizer, prompt, expected, how);
        let whole = compile(Loosening::Nothing);
        let is_lenient_answer = matches!(expected.answer, Answer::Json { strict: false, .. });
        if whole.is_ok() || !(is_lenient_answer || expected.tools.iter().any(|tool| !tool.strict)) {
            return whole;
        }
        compile(Loosening::HardPatterns).or_else(|_| compile(Loosening::AllButShape)).or(whole)
    }

    /// `how` applies to the schemas that are not strict.
    fn compile_loosened(
        &self,
        tokenizer: &Tokenizer,
        prompt: &Prompt,
        expected: &Expected,
        how: Loosening,
    ) -> Result<Grammar, Error> {
        let prepare = |schema: &mut serde_json::Value, strict: bool| {
            bounds::bring_within_reach(schema);
            loosen(schema, if strict { Loosening::Nothing } else { how });
        };
        let mut expected = expected.clone();
        if let Answer::Json { schema, strict } = &mut expected.answer {
            prepare(schema, *strict);
        }
        for tool in &mut expected.tools {
            prepare(&mut tool.parameters, tool.strict);
        }
        let writer = reply::Writer { rules: lark::Rules::default(), dialect: tokenizer.dialect(), expected: &expected };
        let source = writer.source(tokenizer.leaves_thought_open(prompt)).map_err(fault)?;
        let mut matcher = Matcher::new(self.0.create_parser(TopLevelGrammar::from_lark(source)));
        matcher.compute_mask_or_eos().map_err(fault)?;
        Ok(Grammar { matcher, consumed: 0 })
    }
}

impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), consumed: self.consumed }
    }
}

impl Grammar {
    /// One bit for each token that may follow `reply`, 32 to a word. `reply` may only grow between calls.
    pub fn allowed(&mut self, reply: &[u32]) -> Result<Vec<u32>, Error> {
        if let Some(new @ [_, ..]) = reply.get(self.consumed..) {
            self.matcher.consume_tokens(new).map_err(fault)?;
            self.consumed = reply.len();
        }
        let mask = self.matcher.compute_mask_or_eos().map_err(fault)?;
        Ok(mask.as_slice()[..mask.len().div_ceil(32)].to_vec())
    }
}

/// A token's bytes, as llguidance takes them. A special token or a marker gets a prefix, so that no text matches it
/// and a grammar must name it by its id.
fn word(tokenizer: &Tokenizer, markers: &[u32], id: u32) -> Vec<u8> {
    let mut bytes = tokenizer.bytes(id);
    if tokenizer.is_special(id) || markers.contains(&id) {
        bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
    }
    bytes
}

/// llguidance gives a place in the generated grammar, and quotes its source. Both mean nothing to a schema's author.
fn fault(error: impl ToString) -> Error {
    let text = error.to_string();
    let first = text.lines().next().unwrap_or_default();
    let cause = match first.strip_prefix("at ").and_then(|rest| rest.split_once("): ")) {
        Some((_, cause)) => cause,
        None if first == StopReason::NoExtensionBias.to_string() => "nothing can complete a value of the schema",
        None => first,
    };
    let of_pattern = text.lines().find_map(|line| line.strip_prefix("error:")).unwrap_or_default();
    Error::new("constrained output", format!("{cause}{of_pattern}"))
}
