//! The self-check: before a GPU gives its first result, each of the model's kernels is held against the CPU.
//!
//! Each tape is [abridged](Compiler::abridge) to one launch of each kernel, and runs on the loaded weights. The
//! launches go one by one, and the CPU repeats each from the same inputs. Then the tape runs captured and overlapped, and
//! must give the same bits. Each kernel and each tape gets a verdict, and is not tried again.

mod effects;
mod examine;
mod judge;
mod oracle;
mod partials;
mod trial;
mod verdicts;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use examine::{Examination, Failure};
use hipc_ir::format::Weights;
use hipc_ir::lower::Abridged;
use hipc_ir::tape::{Tape, Verified, Work};
use hipc_ir::{DeviceId, KernelId};
use oracle::Oracle;
use verdicts::{KernelVerdict, TapeVerdict, Verdicts};

use crate::device::Device;
use crate::executor::{Launching, Rig, TapeExecutor};
use crate::{Compiler, Error, Progress, Result, Settings, Stage, warn};

/// A GPU may crash for a passing cause, so a way of launching is given up only after this many crashes.
const MOST_CRASHES: usize = 2;

/// What is left to check of a model's tapes on one GPU.
pub(crate) struct SelfCheck<'a> {
    compiler: &'a Compiler,
    settings: &'a Settings,
    card: DeviceId,
    /// The card, in words.
    device: String,
    verdicts: Verdicts,
    pending: Vec<Pending<'a>>,
    /// The way of launching that the settings ask for.
    asked: Launching,
    /// As much of that as no tape has spoken against.
    agreed: Launching,
}

/// A tape that lacks a verdict, or has kernels that do.
struct Pending<'a> {
    tape: &'a Verified,
    /// Its kernels that have no verdict and are in no earlier tape.
    open: Vec<KernelId>,
    /// As in [`TapeVerdict::Crashed`].
    crashes: Vec<Launching>,
}

impl<'a> SelfCheck<'a> {
    /// Looks up what is known. It fails for a kernel that was wrong before, so no weight is loaded in vain.
    pub fn plan(
        card: DeviceId,
        device: &dyn Device,
        compiler: &'a Compiler,
        settings: &'a Settings,
        tapes: &'a [Verified],
    ) -> Result<Self> {
        let asked = Launching::asked(settings, compiler);
        let mut check = Self {
            compiler,
            settings,
            card,
            device: device.description().name,
            verdicts: Verdicts::open(settings.verdict_cache.as_deref(), &device.identity()?)?,
            pending: Vec::new(),
            asked,
            agreed: asked,
        };
        let mut seen = HashSet::new();
        for tape in tapes {
            let name = check.verdicts.tape_name(tape, asked);
            if !seen.insert(name.clone()) {
                continue;
            }
            let open = check.open_kernels(tape, &mut seen)?;
            let crashes = match check.verdicts.get(&name) {
                Some(TapeVerdict::Agrees(way)) if open.is_empty() => {
                    check.agreed = check.agreed.within(way);
                    continue;
                }
                Some(TapeVerdict::Crashed(crashes)) => crashes,
                _ => Vec::new(),
            };
            check.pending.push(Pending { tape, open, crashes });
        }
        Ok(check)
    }

    /// The GPU's kernels in a tape that have no verdict, and whose names are not yet in `seen`.
    fn open_kernels(&self, tape: &Tape, seen: &mut HashSet<String>) -> Result<Vec<KernelId>> {
        let mut open = Vec::new();
        for id in tape.kernels_on(self.card) {
            let name = self.verdicts.kernel_name(tape, id);
            if matches!(tape.kernels[id].work, Work::Transfer(_) | Work::Collective(_)) || !seen.insert(name.clone()) {
                continue;
            }
            match self.verdicts.get(&name) {
                Some(KernelVerdict::Right) => {}
                Some(KernelVerdict::Wrong(finding)) => return Err(self.refusal(&finding)),
                None => open.push(id),
            }
        }
        Ok(open)
    }

    /// Tries what has no verdict, and gives the fastest way of launching that is right. The executor must be furnished
    /// afterwards.
    pub fn run(
        mut self,
        executor: &mut TapeExecutor,
        weights: &Arc<dyn Weights>,
        progress: Progress,
    ) -> Result<Launching> {
        let pending = std::mem::take(&mut self.pending);
        if !pending.is_empty() {
            let mut oracle = Oracle::new(self.settings, weights.clone());
            Stage::Checking.go_through(&pending, progress, |tape| self.examine(executor, &mut oracle, tape))?;
        }
        if let Some(lost) = self.asked.beyond(self.agreed) {
            let device = &self.device;
            let advice = self.verdicts.advice();
            warn(format_args!(
                "the self-check found that {lost} go wrong on {device}, so hipc runs without them, more slowly{advice}"
            ));
        }
        // A graph that had no memory was never tried.
        let graphs = self.agreed.graphs && !executor.has_lacked_graph_memory();
        Ok(Launching { graphs, ..self.agreed })
    }

    fn examine(&mut self, executor: &mut TapeExecutor, oracle: &mut Oracle, pending: &Pending) -> Result<()> {
        let Pending { tape: whole, open, crashes } = pending;
        let started = Instant::now();
        // Where memory allows, no result is overwritten, so that all can be compared at the end.
        let Abridged { tape, origins } =
            self.compiler.abridge(whole, whole.key.rows > trial::few_rows(self.compiler))?;
        let rig = Rig::new(executor, &tape, self.card, trial::state_size(self.compiler, whole.key))?;
        let is_given_up = |way: Launching| crashes.iter().filter(|&&crashed| crashed == way).count() >= MOST_CRASHES;
        let ways = self.asked.and_slower().filter(|&way| way == Launching::SERIAL || !is_given_up(way)).collect();
        let mut examination = Examination { rig, compiler: self.compiler, oracle, open, ways, unjudged: Vec::new() };
        let outcome = examination.run();
        let unjudged = examination.unjudged;
        let way = outcome.map_err(|failure| self.conclude(pending, &origins, failure))?;

        // The batch that meets the damage will report it.
        if let Some(&at) = unjudged.first() {
            let kernel = describe(self.compiler, whole, origins[at]);
            warn(format_args!("the self-check cannot judge {kernel}, since the CPU's result is not finite"));
        }
        for &id in open.iter().filter(|&&id| unjudged.iter().all(|&at| tape.launches[at].kernel != id)) {
            self.verdicts.put(&self.verdicts.kernel_name(whole, id), &KernelVerdict::Right);
        }
        self.agreed = self.agreed.within(way);
        let has_untried_graph = way.graphs && executor.has_lacked_graph_memory();
        if !has_untried_graph {
            self.verdicts.put(&self.verdicts.tape_name(whole, self.asked), &TapeVerdict::Agrees(way));
        }
        tracing::info!("self-check: {} new kernels for {} in {:.0?}", open.len(), rows(whole), started.elapsed());
        Ok(())
    }

    /// Remembers what a failure proves, and words it. `origins` is the abridged tape's.
    fn conclude(&self, pending: &Pending, origins: &[usize], failure: Failure) -> Error {
        let whole = pending.tape;
        let kernel_at = |at: usize| describe(self.compiler, whole, origins[at]);
        match failure {
            Failure::Wrong { at, what } => {
                let finding = format!("{} is wrong: {what}", kernel_at(at));
                let name = self.verdicts.kernel_name(whole, whole.launches[origins[at]].kernel);
                self.verdicts.put(&name, &KernelVerdict::Wrong(finding.clone()));
                self.refusal(&finding)
            }
            Failure::WayCrashed { way, error } => {
                let crashes = [&pending.crashes[..], &[way]].concat();
                self.verdicts.put(&self.verdicts.tape_name(whole, self.asked), &TapeVerdict::Crashed(crashes));
                let way = way.beyond(Launching::SERIAL).unwrap_or("plain launches");
                self.failure(&format!("with {way}, {error}. If it does so twice, later runs try a slower way"))
            }
            // These may pass, as when another program has upset the GPU, so they are not remembered.
            Failure::LaunchCrashed { at, error } => self.failure(&format!("in {}, {error}", kernel_at(at))),
            Failure::Unsteady => self.failure(&format!("the tape for {} gives other bits each time", rows(whole))),
            Failure::Other(error) => self.failure(&error.to_string()),
        }
    }

    fn failure(&self, cause: &str) -> Error {
        Error::Device(format!("the self-check failed on {}: {cause}", self.device))
    }

    /// For a finding that is remembered.
    fn refusal(&self, finding: &str) -> Error {
        self.failure(&format!("{finding}{}", self.verdicts.advice()))
    }
}

fn rows(tape: &Tape) -> String {
    let drafter = if tape.key.draft { " of the drafter" } else { "" };
    let plural = if tape.key.rows == 1 { "" } else { "s" };
    format!("{} row{plural}{drafter}", tape.key.rows)
}

/// Names a launch's kernel, so that `hipc tape` and the program show it.
fn describe(compiler: &Compiler, tape: &Tape, at: usize) -> String {
    let graph = compiler.tape_graph();
    let launch = &tape.launches[at];
    let name = tape.kernels[launch.kernel].work.name();
    let step = launch.subject(graph).map(|node| graph.step_of(node));
    let place = step.map(|site| format!(", in `{}` at {}", site.step, graph.sources.place(site.span)));
    format!("the `{name}` kernel (launch {at} of the tape for {}{})", rows(tape), place.unwrap_or_default())
}
