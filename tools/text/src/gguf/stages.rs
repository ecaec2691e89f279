//! What `tokenizer.json` would list around a model.

use tokenizers::{AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};
use tokenizers::{decoders, normalizers, pre_tokenizers};

/// The stages of each kind, in the order in which they run.
pub(super) struct Stages {
    pub normalize: Vec<NormalizerWrapper>,
    pub split: Vec<PreTokenizerWrapper>,
    pub decode: Vec<DecoderWrapper>,
}

impl Stages {
    pub fn around(
        self,
        model: impl Into<ModelWrapper>,
        added: Vec<AddedToken>,
    ) -> tokenizers::Result<tokenizers::Tokenizer> {
        let Self { normalize, split, decode } = self;
        let mut tokenizer = tokenizers::Tokenizer::new(model);
        tokenizer
            .with_normalizer(Some(normalizers::Sequence::new(normalize)))?
            .with_pre_tokenizer(Some(pre_tokenizers::sequence::Sequence::new(split)))
            .with_decoder(Some(decoders::sequence::Sequence::new(decode)))
            .add_tokens(added)?;
        Ok(tokenizer)
    }
}
