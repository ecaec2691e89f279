//! The arguments that choose a drafter, and the scheduler that uses it.

use anyhow::{Context, Result, ensure};
use hipc_arch::{Checkpoint, Model, Quantization, programs};
use hipc_dispatch::{Capacity, DeviceKind, Round, Scheduler, Settings, Speculation, Workload, look_back};
use hipc_ir::limits::TENTATIVE;
use hipc_ir::syntax::Role;

use crate::load::{Loaded, QUANTIZATIONS, count, locate, one_of};
use crate::prompt;

/// Two tokenizers that give this text the same ids are taken to be the same.
const PROBE: &str = "The 3 quick foxes, naïve or not, jumped 1024.5 m!\n\n\tfn main() { println!(\"你好 🌍\"); }";

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Speculation (it never changes the output)")]
pub struct DraftArgs {
    /// The drafter: `ngram`, `mtp` for the checkpoint's own head, or weights
    #[arg(long, value_name = "X")]
    pub draft: Option<String>,
    /// Drafts in a round [default: follows measured acceptance and cost]
    #[arg(long, value_name = "K", requires = "draft", value_parser = count(0..=TENTATIVE - 1))]
    pub draft_len: Option<usize>,
    /// The drafter's program, if not the one that `auto` would choose
    #[arg(long, value_name = "PROGRAM", requires = "draft")]
    pub draft_program: Option<String>,
    /// Quantize the drafter's floating-point matrices while they load
    #[arg(long, value_name = "FORMAT", requires = "draft", ignore_case = true, value_parser = one_of(&QUANTIZATIONS))]
    pub draft_quantize: Option<Quantization>,
}

impl DraftArgs {
    /// The target with its drafter in it, if that is a program. Only headers and tokenizers are read.
    pub fn link(&self, target: &Loaded) -> Result<Option<Model>> {
        let Some(draft) = self.draft.as_deref().filter(|&draft| draft != "ngram") else {
            let plain = self.draft_program.is_none() && self.draft_quantize.is_none();
            ensure!(plain, "`--draft ngram` has no program and no weights");
            return Ok(None);
        };
        let named = self.draft_program.as_deref().filter(|&name| name != "auto").map(programs::load).transpose()?;
        let own = (draft != "mtp").then(|| locate(draft).and_then(|path| Ok(Checkpoint::open(&path)?))).transpose()?;
        let checkpoint = own.as_ref().unwrap_or(&target.checkpoint);
        let choose = if own.is_some() { programs::choose } else { programs::choose_head };
        let program = named.map_or_else(|| choose(checkpoint, &target.program_folders).map(|found| found.1), Ok)?;
        ensure!(
            own.is_some() || program.role() == Role::Head,
            "`--draft mtp` needs a program whose `drafter` has `inside: true`"
        );
        ensure!(
            checkpoint.has_weights() || !target.checkpoint.has_weights(),
            "{draft}: there is a config, but no weights"
        );
        let mut model = target.model.with_drafter(&program, checkpoint)?;
        if let Some(format) = self.draft_quantize {
            ensure!(format.apply(&mut model), "{draft}: it has no floating-point matrix for --draft-quantize");
        }
        // A vocabulary of the same size may still be another.
        let ids = |checkpoint| prompt::tokenizer(checkpoint).ok()??.encode(PROBE).ok();
        if program.role() == Role::Model
            && let Some((ours, theirs)) =
                own.as_ref().and_then(ids).and_then(|theirs| Some((ids(&target.checkpoint)?, theirs)))
        {
            // One of them may add a first token.
            let same = ours.ends_with(&theirs) || theirs.ends_with(&ours);
            same.then_some(()).with_context(|| {
                format!("{draft}: its vocabulary is not the target's: the same text gets other ids")
            })?;
        }
        Ok(Some(model))
    }
}

/// What a scheduler that gives replies must be ready for.
#[derive(Clone, Copy)]
pub struct Service {
    pub capacity: Capacity,
    /// The prompt's length, if there is to be only one request.
    pub only_prompt: Option<usize>,
    /// Whether the logits of every position of a text may be asked for.
    pub scores_texts: bool,
    pub self_check: bool,
}

impl Loaded {
    /// A scheduler for replies. On a GPU, every kernel that it can need has been compiled and checked.
    pub fn ready_scheduler(&self, draft: &DraftArgs, settings: &Settings, service: Service) -> Result<Scheduler> {
        let Service { capacity, only_prompt, scores_texts, self_check } = service;
        let drafts = if draft.draft.is_some() { draft.draft_len.unwrap_or(TENTATIVE - 1) } else { 0 };
        let settings = Settings {
            workload: Some(Workload { running: capacity.running, drafts, only_prompt, scores_texts }),
            // The emulated GPU is itself an instrument.
            self_check: self_check && settings.device != DeviceKind::Emulated,
            ..settings.clone()
        };
        self.scheduler(draft, &settings, capacity)
    }

    /// A scheduler for an instrument. It checks nothing, so that the instrument can find a fault.
    pub fn scheduler(&self, draft: &DraftArgs, settings: &Settings, capacity: Capacity) -> Result<Scheduler> {
        let linked = draft.link(self)?;
        let settings = Settings { sequences: capacity.sequences(), ..settings.clone() };
        let guess = (draft.draft.is_some() && linked.is_none()).then(|| Box::new(look_back) as _);
        let engine = self.engine_of(linked.as_ref().unwrap_or(&self.model), &settings)?;
        Ok(Scheduler::new(engine, capacity, Speculation { guess, length: draft.draft_len })?)
    }
}

/// How speculation went.
#[derive(Clone, Copy)]
pub struct Tally {
    rounds: usize,
    drafted: usize,
    accepted: usize,
}

impl Tally {
    pub fn of(rounds: &[Round]) -> Self {
        let sum = |of: fn(&Round) -> usize| rounds.iter().map(of).sum();
        Self { rounds: rounds.len(), drafted: sum(|round| round.drafted.len()), accepted: sum(|round| round.accepted) }
    }

    pub fn acceptance(self) -> Option<f64> {
        (self.drafted > 0).then(|| self.accepted as f64 / self.drafted as f64)
    }

    pub fn tokens_per_round(self) -> Option<f64> {
        (self.rounds > 0).then(|| 1.0 + self.accepted as f64 / self.rounds as f64)
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Some((share, tokens)) = self.acceptance().zip(self.tokens_per_round()) else {
            return f.write_str("no drafts");
        };
        write!(
            f,
            "{} of {} drafts accepted ({:.0}%), {tokens:.2} tokens a round",
            self.accepted,
            self.drafted,
            100.0 * share
        )
    }
}
