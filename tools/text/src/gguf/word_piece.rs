//! A GGUF vocabulary of WordPiece, which marks the pieces that start a word where the original marks the others.

use tokenizers::models::bpe::Vocab;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::{AddedToken, decoders};

use super::{CONTROL, Listing, SPACE, TOKENS, UNKNOWN};
use crate::Error;

/// What the original puts before a piece that goes on with a word.
const CONTINUES: &str = "##";

/// Each token as the original vocabulary spells it.
pub(super) fn original_spellings(tokens: &[&str], types: &[i32]) -> Vec<String> {
    let mut spellings = Vec::with_capacity(tokens.len());
    for (&token, &kind) in tokens.iter().zip(types) {
        let is_marker = matches!(kind, CONTROL | UNKNOWN) || is_bracketed(token);
        spellings.push(match token.strip_prefix(SPACE) {
            Some(start) if !start.is_empty() => start.to_owned(),
            _ if is_marker => token.to_owned(),
            _ => format!("{CONTINUES}{token}"),
        });
    }
    spellings
}

/// Older converters left such a token as it was, whatever its type.
fn is_bracketed(token: &str) -> bool {
    token.starts_with('[') && token.ends_with(']')
}

pub(super) fn build(
    listing: &Listing<'_>,
    vocab: Vocab,
    added: Vec<AddedToken>,
) -> Result<tokenizers::Tokenizer, Error> {
    let keys = listing.keys;
    let unknown = listing.tokens[listing.unknown()? as usize];
    // Older files do not say. A vocabulary that was made from lower-cased text has no capital letters.
    let has_capitals = ('A'..='Z').all(|letter| vocab.contains_key(&letter.to_string()));
    let lowercase = keys.get("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(!has_capitals);
    let strip_accents = keys.get("tokenizer.ggml.normalizer.strip_accents")?;
    let mut normalizer = BertNormalizer::default();
    normalizer.lowercase = lowercase;
    normalizer.strip_accents = strip_accents;
    assemble(vocab, unknown, normalizer, added).map_err(|error| keys.error(TOKENS, error))
}

fn assemble(
    vocab: Vocab,
    unknown: &str,
    normalizer: BertNormalizer,
    mut added: Vec<AddedToken>,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    // A word that was added to the vocabulary is found in any case of letters that the normalizer folds.
    for token in &mut added {
        token.normalized = !token.special;
    }
    let model = WordPiece::builder().vocab(vocab).unk_token(unknown.to_owned()).build()?;
    let mut tokenizer = tokenizers::Tokenizer::new(model);
    tokenizer
        .with_normalizer(Some(normalizer))?
        .with_pre_tokenizer(Some(BertPreTokenizer))
        .with_decoder(Some(decoders::wordpiece::WordPiece::default()))
        .add_tokens(added)?;
    Ok(tokenizer)
}
