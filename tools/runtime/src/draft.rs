//! Choosing a drafter, and the scheduler that uses it.

use anyhow::{Result, ensure};
use hipc_arch::{Checkpoint, Model, Quantization, programs};
use hipc_dispatch::{Capacity, Scheduler, Settings, Speculation, look_back};
use hipc_ir::limits::TENTATIVE;
use hipc_ir::syntax::{Program, Role};

use crate::load::{Loaded, Loader, warn_of_unread};
use crate::text::Text;

/// Two tokenizers that give this text the same ids are taken to be the same.
const PROBE: &str = "The 3 quick foxes, naïve or not, jumped 1024.5 m!\n\n\tfn main() { println!(\"你好 🌍\"); }";

/// Which drafter a model speculates with. The default is none.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    /// `ngram`, `mtp` for the checkpoint's own head, or weights.
    pub source: Option<String>,
    /// Drafts in a round. Without it, that follows the measured acceptance and cost.
    pub length: Option<usize>,
    /// The drafter's program, if not the one that `auto` would choose.
    pub program: Option<String>,
    pub quantize: Option<Quantization>,
}

impl Draft {
    /// The most drafts in a round.
    pub(crate) fn most_drafts(&self) -> usize {
        if self.source.is_some() { self.length.unwrap_or(TENTATIVE - 1) } else { 0 }
    }

    /// The target with its drafter in it, if that is a program. Only headers and tokenizers are read.
    pub fn link(&self, target: &Loaded) -> Result<Option<Model>> {
        let Some(source) = self.source.as_deref().filter(|&source| source != "ngram") else {
            ensure!(self.program.is_none() && self.quantize.is_none(), "`--draft ngram` has no program and no weights");
            return Ok(None);
        };
        let named = self.program.as_deref().filter(|&name| name != "auto").map(programs::load).transpose()?;
        let loader = Loader { sees: false, ..target.loader.clone() };
        let own = if source == "mtp" { None } else { Some(loader.checkpoint(source, named.as_ref())?) };
        let program = match named {
            Some(named) => named,
            None => choose(target, own.as_ref())?,
        };
        ensure!(
            own.is_some() || program.role() == Role::Head,
            "`--draft mtp` needs a program whose `drafter` has `inside: true`"
        );
        let checkpoint = own.as_ref().unwrap_or(&target.checkpoint);
        ensure!(
            checkpoint.has_weights() || !target.checkpoint.has_weights(),
            "{source}: there is a config, but no weights"
        );
        let mut model = target.model.with_drafter(&program, checkpoint)?;
        if own.is_some() && program.role() != Role::Head {
            warn_of_unread(&model, &program, checkpoint);
        }
        if let Some(format) = self.quantize {
            ensure!(format.apply(&mut model), "{source}: it has no floating-point matrix for --draft-quantize");
        }
        ensure!(
            program.role() != Role::Model || !tokenizers_differ(checkpoint, &target.checkpoint),
            "{source}: its vocabulary is not the target's: the same text gets other ids"
        );
        Ok(Some(model))
    }

    /// A scheduler that prepares and checks only what `settings` say, so that an instrument can find a fault with it.
    pub fn scheduler(&self, target: &Loaded, settings: &Settings, capacity: Capacity) -> Result<Scheduler> {
        let linked = self.link(target)?;
        let looks_back = self.source.is_some() && linked.is_none();
        let guess = looks_back.then(|| Box::new(look_back) as _);
        let settings = Settings { sequences: capacity.sequences(), ..settings.clone() };
        let engine = target.engine_of(linked.as_ref().unwrap_or(&target.model), &settings)?;
        Ok(Scheduler::new(engine, capacity, Speculation { guess, length: self.length })?)
    }
}

/// The program for a drafter's `own` checkpoint or, without one, for the head in its target's.
fn choose(target: &Loaded, own: Option<&Checkpoint>) -> Result<Program> {
    let folders = &target.loader.program_folders;
    let (_, program) = match own {
        Some(own) => programs::choose(own, folders)?,
        None => programs::choose_head(&target.checkpoint, folders)?,
    };
    Ok(program)
}

/// A vocabulary of the same size may still be another. Without two tokenizers, nothing can be said against it.
fn tokenizers_differ(drafter: &Checkpoint, target: &Checkpoint) -> bool {
    let ids = |checkpoint| Text::tokenizer_of(checkpoint).ok()??.encode(PROBE).ok();
    let Some(theirs) = ids(drafter) else { return false };
    // One of them may add a first token.
    ids(target).is_some_and(|ours| !ours.ends_with(&theirs) && !theirs.ends_with(&ours))
}
