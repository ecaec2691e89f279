//! A GGUF vocabulary of SentencePiece's Unigram, which cuts a word into the tokens whose scores have the best sum.

use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{Precompiled, Replace, Strip};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper};

use super::stages::Stages;
use super::{BYTE, Listing, SPACE_PREFIX, TOKENS, UNUSED, charsmap};
use crate::Error;

/// What is done to a text before it is cut.
struct Preparation {
    charsmap: Option<Precompiled>,
    space_prefix: bool,
    /// Whether a run of spaces counts as one, and those at either end as none.
    trims: bool,
}

pub(super) fn build(listing: &Listing<'_>, added: Vec<AddedToken>) -> Result<tokenizers::Tokenizer, Error> {
    let keys = listing.keys;
    let mut scored = Vec::with_capacity(listing.tokens.len());
    for (id, score) in listing.scores()?.into_iter().enumerate() {
        // Padding keeps its id, but must neither match a text nor lower the score of an unknown character.
        let is_padding = listing.types[id] == UNUSED;
        scored.push(if is_padding { (String::new(), 0.0) } else { (listing.tokens[id].to_owned(), f64::from(score)) });
    }
    let preparation = Preparation {
        charsmap: charsmap::read(keys)?,
        space_prefix: keys.get(SPACE_PREFIX)?.unwrap_or(listing.kind.space_prefix),
        trims: keys.get("tokenizer.ggml.remove_extra_whitespaces")?.unwrap_or(true),
    };
    let model = Unigram::from(scored, Some(listing.unknown()? as usize), listing.types.contains(&BYTE));
    model.and_then(|model| assemble(model, preparation, added)).map_err(|error| keys.error(TOKENS, error))
}

fn assemble(
    model: Unigram,
    preparation: Preparation,
    added: Vec<AddedToken>,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let Preparation { charsmap, space_prefix, trims } = preparation;
    let mut normalize = Vec::from_iter(charsmap.map(NormalizerWrapper::from));
    let mut split: Vec<PreTokenizerWrapper> = Vec::new();
    if trims && space_prefix {
        split.push(WhitespaceSplit.into());
    } else if trims {
        normalize.push(Strip::new(true, true).into());
        normalize.push(Replace::new(ReplacePattern::Regex(" {2,}".to_owned()), " ")?.into());
    }
    let mut spaces = Metaspace::default();
    spaces.set_prepend_scheme(if space_prefix { PrependScheme::Always } else { PrependScheme::Never });
    split.push(spaces.clone().into());
    let decode = vec![spaces.into(), ByteFallback::new().into()];
    Stages { normalize, split, decode }.around(model, added)
}
