//! What a model is loaded for. The context, the cache and the tapes to prepare all follow from it.

use anyhow::Result;
use hipc_dispatch::{Capacity, Workload};
use hipc_ir::limits::TENTATIVE;

use crate::draft::Draft;
use crate::load::Loaded;

/// The new tokens to make room for, where no limit is given.
pub const USUAL_NEW_TOKENS: usize = 8192;
/// The context of a chat, and of a request to a server, if none is given and the model allows as much.
const CHAT_CONTEXT: usize = 2 * USUAL_NEW_TOKENS;
const SERVER_CONTEXT: usize = 4 * USUAL_NEW_TOKENS;

/// The work that a [`Runtime`](crate::Runtime) must be ready for.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// A single reply, to a prompt of known length.
    OneReply { prompt_tokens: usize, new_tokens: usize },
    /// One reply after another, each going on from the last. With `scores_texts`, the logits of every position of a text
    /// may be asked for too.
    Chat { scores_texts: bool },
    /// Many requests at once.
    Serve(Capacity),
}

impl Purpose {
    /// The positions to make room for: `asked`, or else what the purpose needs, within the model's context.
    pub fn context(self, loaded: &Loaded, asked: Option<usize>, draft: &Draft) -> Result<usize> {
        match self {
            Self::OneReply { prompt_tokens, new_tokens } => {
                // A round's drafts may reach past the last token.
                let drafts = if draft.source.is_some() { TENTATIVE } else { 0 };
                loaded.context(asked, prompt_tokens, new_tokens.saturating_add(drafts))
            }
            Self::Chat { .. } => loaded.context(asked, 0, CHAT_CONTEXT),
            Self::Serve(_) => loaded.context(asked, 0, SERVER_CONTEXT),
        }
    }

    pub(crate) fn capacity(self) -> Capacity {
        match self {
            Self::OneReply { .. } => Capacity::ONE,
            Self::Chat { .. } => Capacity::CHAT,
            Self::Serve(capacity) => capacity,
        }
    }

    pub(crate) fn workload(self, draft: &Draft) -> Workload {
        let only_prompt = match self {
            Self::OneReply { prompt_tokens, .. } => Some(prompt_tokens),
            Self::Chat { .. } | Self::Serve(_) => None,
        };
        let scores_texts = matches!(self, Self::Chat { scores_texts: true } | Self::Serve(_));
        Workload { running: self.capacity().running, drafts: draft.most_drafts(), only_prompt, scores_texts }
    }
}
