//! Against another executor, launch by launch.

use anyhow::Result;
use hipc_dispatch::{Compared, DeviceKind, Engine, Settings, Want};
use hipc_ir::graph::{Graph, Op};
use hipc_ir::lower::Options;
use hipc_ir::tape::Work;
use hipc_runtime::Loaded;

use super::Args;
use super::landmark::all_landmarks;
use crate::analysis::verdict::{Fault, Finding, Suspects, Verdict};
use crate::output::token_progress;

/// How many times its noise a launch's worst row may be off.
const MARGIN: f64 = 8.0;

pub(super) fn compare(args: &Args, loaded: &Loaded, tokens: &[u32], against: DeviceKind) -> Result<Verdict> {
    let mut batches = Vec::new();
    for batch in args.batches(loaded, tokens) {
        // A long batch wants one row's logits, as a real prefill does.
        let want = if batch.len() > 16 { Want::Last } else { Want::All };
        batches.push((batch, want));
    }
    let batch_rows = batches.iter().map(|(batch, _)| batch.len()).max();
    let settings = Settings { batch_rows, ..args.settings(loaded, tokens.len())? };
    let mut engine = loaded.engine(&settings)?;
    // Ranks take no value from outside, so the shadow has none.
    let lowering = Options { ranks: 1, ..settings.lowering };
    let mut shadow = loaded.engine(&Settings { device: against, lowering, ..settings.clone() })?;
    let bar = token_progress("comparing", tokens.len());
    let progress = |rows: usize| bar.inc(rows as u64);
    let mut compared = loaded.blame(hipc_dispatch::shadow(&mut engine, &mut shadow, &batches, &progress))?;

    let graph = &loaded.model.graph;
    let mut ignored = all_landmarks(loaded);
    ignored.retain(|landmark| args.ignores(&landmark.name));
    compared.retain(|found| !ignored.iter().any(|landmark| landmark.node == found.node));
    let has_tape = settings.device != DeviceKind::Reference;
    let findings: Vec<_> = compared.iter().map(|found| finding(args, graph, found, has_tape)).collect();
    let mut fault = None;
    if let Some(first) = findings.iter().position(Finding::is_wrong) {
        let notes = if has_tape { describe_launches(&engine, &compared[first])? } else { Vec::new() };
        // Every launch ran on the same inputs in both executors, so no earlier node can be at fault.
        let suspects = Suspects { blamed: graph[findings[first].node].site, nodes: Vec::new(), notes };
        fault = Some(Fault { finding: findings[first].clone(), suspects });
    }
    let mut verdict = Verdict::new(graph, format!("`{}`", args.against), &findings, fault);
    verdict.set_coverage(findings.len(), ignored.into_iter().map(|landmark| landmark.name).collect());
    Ok(verdict)
}

fn finding(args: &Args, graph: &Graph, found: &Compared, has_tape: bool) -> Finding {
    let kind = match graph[found.node].op {
        _ if found.sampled => "the sampled token",
        Op::CacheWrite(_) => "the cache written",
        _ => "the result",
    };
    let what = if has_tape { format!("{kind} in launch {}", found.launch) } else { kind.into() };
    let rows = format!("in the batch from position {}", found.position);
    let limit = args.tolerance.map_or(MARGIN * found.noise, f64::from);
    Finding { node: found.node, what, error: found.error, rows, noise: found.noise, limit }
}

/// The launch that stored a value, as `hipc tape` prints it.
fn describe_launches(engine: &Engine, found: &Compared) -> Result<Vec<String>> {
    let graph = engine.compiler().tape_graph();
    let tape = engine.compiler().tape(found.key)?;
    let describe = |at: usize| {
        format!("launch {at} of the tape for {} rows: {}", found.key.rows, tape.line(graph, &tape.launches[at]))
    };
    // A merge stores the value, but the attention before it has done most of the work.
    let is_merge = matches!(tape.kernels[tape.launches[found.launch].kernel].work, Work::Merge(_));
    Ok((found.launch - usize::from(is_merge)..=found.launch).map(describe).collect())
}
