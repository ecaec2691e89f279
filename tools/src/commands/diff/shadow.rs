//! Against another executor, launch by launch.

use anyhow::Result;
use hipc_dispatch::{Compared, DeviceKind, Settings, Want};
use hipc_ir::graph::Op;

use super::Args;
use crate::analysis::verdict::{Finding, Verdict};
use crate::load::Loaded;
use crate::output::token_progress;

/// How many times its noise a launch's worst row may be off.
const MARGIN: f64 = 8.0;

pub(super) fn compare(args: &Args, loaded: &Loaded, tokens: &[u32], against: DeviceKind) -> Result<Verdict> {
    // A long step wants one row's logits, as a real prefill does.
    let steps = Vec::from_iter(
        args.steps(tokens).into_iter().map(|step| (step, if step.len() > 16 { Want::Last } else { Want::All })),
    );
    let settings =
        Settings { batch_rows: steps.iter().map(|step| step.0.len()).max(), ..args.settings(loaded, tokens.len())? };
    let mut engine = loaded.engine(&settings)?;
    let mut shadow = loaded.engine(&Settings { device: against, ..settings.clone() })?;
    let bar = token_progress("comparing", tokens.len());
    let compared =
        loaded.blame(hipc_dispatch::shadow(&mut engine, &mut shadow, &steps, &|rows| bar.inc(rows as u64)))?;

    let graph = &loaded.model.graph;
    let taped = settings.device != DeviceKind::Reference;
    let finding = |found: &Compared| {
        let kind = match graph[found.node].op {
            _ if found.sampled => "the sampled token",
            Op::CacheWrite(_) => "the cache written",
            _ => "the result",
        };
        let limit = args.tolerance.map_or(MARGIN * found.noise, f64::from);
        let what = if taped { format!("{kind} in launch {}", found.launch) } else { kind.into() };
        Finding {
            node: found.node,
            what,
            error: found.error,
            rows: format!("in the step from position {}", found.position),
            noise: found.noise,
            limit,
        }
    };
    let findings: Vec<_> = compared.iter().map(finding).collect();
    let first =
        compared.iter().zip(&findings).find(|(_, finding)| finding.is_wrong()).map(|found| found.0).filter(|_| taped);
    let tape = first.map(|found| engine.compiler().tape(found.key).map(|tape| (tape, found))).transpose()?;
    let launch = tape.map(|(tape, found)| {
        format!(
            "launch {} of the tape for {} rows: {}",
            found.launch,
            found.key.rows,
            tape.line(graph, &tape.launches[found.launch])
        )
    });
    Ok(Verdict::new(graph, format!("`{}`", args.against), &findings, |_| (Vec::new(), Vec::from_iter(launch))))
}
