//! The arguments that choose a drafter.

use hipc_arch::Quantization;
use hipc_ir::limits::TENTATIVE;
use hipc_runtime::Draft;

use super::values::{QUANTIZATIONS, count, one_of};

/// The flags of speculation.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Speculation (the same reply on the CPU; on a GPU, see docs/speculation.md)")]
pub struct DraftArgs {
    /// The drafter: `ngram`, `mtp` for the checkpoint's own head, or weights
    #[arg(long, value_name = "X")]
    pub draft: Option<String>,
    /// Drafts in a round [default: follows measured acceptance and cost]
    #[arg(long, value_name = "K", requires = "draft", value_parser = count(0..=TENTATIVE - 1))]
    draft_len: Option<usize>,
    /// The drafter's program, if not the one that `auto` would choose
    #[arg(long, value_name = "PROGRAM", requires = "draft")]
    draft_program: Option<String>,
    /// Quantize the drafter's floating-point matrices while they load
    #[arg(long, value_name = "FORMAT", requires = "draft", ignore_case = true, value_parser = one_of(&QUANTIZATIONS))]
    draft_quantize: Option<Quantization>,
}

impl DraftArgs {
    pub fn options(&self) -> Draft {
        Draft {
            source: self.draft.clone(),
            length: self.draft_len,
            program: self.draft_program.clone(),
            quantize: self.draft_quantize,
        }
    }
}
