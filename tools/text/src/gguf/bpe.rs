//! A GGUF vocabulary of BPE, whose merges are listed or follow from scores.

use tokenizers::decoders::{byte_fallback::ByteFallback, fuse::Fuse, strip::Strip};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{NFC, Prepend, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior};

use super::stages::Stages;
use super::{Listing, MERGES, SPACE, SPACE_PREFIX, TOKENS};
use crate::Error;
use crate::keys::Keys;
use crate::kinds::{KINDS, Kind};
use crate::template::SpecialTokens;

pub(super) fn build(
    listing: &Listing<'_>,
    vocab: Vocab,
    added: Vec<AddedToken>,
    special: &SpecialTokens,
) -> Result<tokenizers::Tokenizer, Error> {
    let Listing { keys, kind, .. } = *listing;
    let merges = if kind.ranked_by_score { merges_by_score(listing, &vocab)? } else { listed_merges(keys, &vocab)? };
    let nfc = keys.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(kind.nfc);
    let space_prefix = keys.get(SPACE_PREFIX)?.unwrap_or(kind.space_prefix);
    let model = bpe(kind, vocab, merges, special).map_err(|error| keys.error(MERGES, error))?;
    assemble(model, added, kind, nfc, space_prefix).map_err(|error| keys.error(TOKENS, error))
}

/// The merges that the file lists, each as two tokens and a space.
fn listed_merges(keys: Keys<'_>, vocab: &Vocab) -> Result<Merges, Error> {
    let lines: Vec<&str> = keys.require(MERGES)?;
    let longest = vocab.keys().map(String::len).max().unwrap_or(0);
    let mut merges = Merges::with_capacity(lines.len());
    for (rank, line) in lines.into_iter().enumerate() {
        let fault = |cause: &str| keys.error(MERGES, format!("item {rank}, {line:?}, {cause}"));
        let (left, right) = line.split_once(' ').ok_or_else(|| fault("is not two tokens and a space"))?;
        // The library reports absent tokens itself, but panics if the joined text is longer than every token.
        if left.len() + right.len() > longest {
            return Err(fault("makes a token that the vocabulary lacks"));
        }
        merges.push((left.to_owned(), right.to_owned()));
    }
    Ok(merges)
}

/// SentencePiece joins the neighbours that make the token with the best score. As BPE, that is one merge for every
/// way to cut a token into two others, with the best token first.
fn merges_by_score(listing: &Listing<'_>, vocab: &Vocab) -> Result<Merges, Error> {
    let mut ranked: Vec<(f32, &str)> = listing.scores()?.into_iter().zip(listing.tokens.iter().copied()).collect();
    ranked.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    let mut merges = Merges::new();
    for (_, token) in ranked {
        if !vocab.contains_key(token) {
            continue;
        }
        for (at, _) in token.char_indices().skip(1) {
            let (left, right) = token.split_at(at);
            if vocab.contains_key(left) && vocab.contains_key(right) {
                merges.push((left.to_owned(), right.to_owned()));
            }
        }
    }
    Ok(merges)
}

/// The model that cuts one piece of text into tokens.
fn bpe(kind: &Kind, vocab: Vocab, merges: Merges, special: &SpecialTokens) -> tokenizers::Result<BPE> {
    let mut builder =
        BPE::builder().vocab_and_merges(vocab, merges).byte_fallback(!kind.byte_level).ignore_merges(kind.whole_pieces);
    if let Some(unknown) = special.get("unk_token") {
        builder = builder.unk_token(unknown.clone());
    }
    builder.build()
}

/// Puts the stages that `tokenizer.json` would list around the model.
pub(crate) fn assemble(
    model: BPE,
    added: Vec<AddedToken>,
    kind: &Kind,
    nfc: bool,
    space_prefix: bool,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut normalize: Vec<NormalizerWrapper> = Vec::new();
    let mut split: Vec<PreTokenizerWrapper> = Vec::new();
    let mut decode: Vec<DecoderWrapper> = Vec::new();
    if nfc {
        normalize.push(NFC.into());
    }
    for name in &kind.splits {
        let pattern = SplitPattern::Regex(KINDS.patterns[name].clone());
        split.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
    }
    if kind.byte_level {
        let bytes = ByteLevel::default().add_prefix_space(false).use_regex(false);
        split.push(bytes.into());
        decode.push(bytes.into());
    } else {
        normalize.push(Replace::new(" ", SPACE)?.into());
        decode.push(Replace::new(SPACE, " ")?.into());
        decode.push(ByteFallback::new().into());
        decode.push(Fuse::new().into());
        if space_prefix {
            normalize.push(Prepend::new(SPACE.to_owned()).into());
            decode.push(Strip::new(' ', 1, 0).into());
        }
    }
    Stages { normalize, split, decode }.around(model, added)
}
