//! Holds a checkpoint's headers against the tensors that a program's steps need, and reports every difference.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use hipc_ir::diagnostic::{Diagnostic, Report, Span};
use hipc_ir::graph::{Graph, Tensor};
use serde::Serialize;

use crate::bind::{Binder, Problem};
use crate::binding::{Binding, Bound};
use crate::catalog::Catalog;
use crate::checkpoint::Checkpoint;
use crate::names::Names;

/// The file's tensors, by what became of them.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    pub required: usize,
    /// Present, though the program has no use for them.
    pub unused: usize,
    /// By prefix.
    pub skipped: BTreeMap<String, usize>,
    pub not_checked: usize,
    /// Largest first.
    pub formats: Vec<FormatShare>,
    /// For each tensor of the contract, the file's name for it, or for each of its experts.
    #[serde(skip)]
    pub stored_names: Vec<Vec<String>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct FormatShare {
    pub format: String,
    pub tensors: usize,
    pub bytes: u64,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} required tensors, {} unused, {} skipped",
            self.required,
            self.unused,
            self.skipped.values().sum::<usize>()
        )?;
        if !self.skipped.is_empty() {
            let each: Vec<_> = self.skipped.iter().map(|(prefix, count)| format!("{count} {prefix}")).collect();
            write!(f, " ({})", each.join(", "))?;
        }
        if self.not_checked > 0 { write!(f, ", {} not checked", self.not_checked) } else { Ok(()) }
    }
}

/// Faults of one kind at one call are shown once in full, and the rest as one line each.
#[derive(Default)]
struct Faults(Vec<(Kind, Diagnostic, Vec<String>)>);

type Kind = (std::mem::Discriminant<Problem>, Vec<Span>);

impl Faults {
    fn add(&mut self, graph: &Graph, tensor: &Tensor, problem: &Problem) {
        let Some(message) = problem.message() else { return };
        let kind = (std::mem::discriminant(problem), graph.chain(tensor.site).map(|site| site.span).collect());
        if let Some(known) = self.0.iter_mut().find(|known| known.0 == kind) {
            return known.2.push(message);
        }
        let first =
            Diagnostic::new(message).label(graph.sites[tensor.site].span, format!("this needs `{}`", tensor.name));
        let first = graph.with_callers(first, tensor.site);
        let explained = matches!(problem, Problem::Shape { .. }) && !tensor.because.is_empty();
        self.0.push((kind, if explained { first.note(&tensor.because) } else { first }, Vec::new()));
    }
}

/// With `shared`, the checkpoint's other tensors are another program's.
pub(crate) fn check(
    graph: &Graph,
    checkpoint: &Checkpoint,
    catalog: &Catalog,
    names: &Names,
    shared: bool,
) -> Result<(Binding, Summary), Report> {
    let mut binder = Binder::new(graph, names, catalog, &checkpoint.scheme);
    let mut faults = Faults::default();
    let first = graph.first_own_tensor();
    let bound = Vec::from_iter(graph.tensors[first..].iter().map(|tensor| {
        binder
            .bind(tensor)
            .map_err(|problems| problems.iter().for_each(|problem| faults.add(graph, tensor, problem)))
            .ok()
    }));
    for ngram in graph.ngrams.iter().filter(|ngram| ngram.sizes.0 >= first) {
        if let (Some(sizes), Some(offsets)) = (&bound[ngram.sizes.0 - first], &bound[ngram.offsets.0 - first])
            && let Err(fault) = check_partition(sizes, offsets, graph.tensors[ngram.table].rows())
        {
            faults.add(graph, &graph.tensors[ngram.offsets], &Problem::Format(fault));
        }
    }
    let bound: Vec<_> = bound.into_iter().flatten().collect();
    let mut summary = Summary { skipped: names.skipped.clone(), ..Summary::default() };
    let mut lines: Vec<_> = catalog.faults.iter().chain(&names.faults).cloned().collect();
    for (name, file) in &names.files {
        let optional = || graph.unused.iter().any(|unused| crate::names::after(name, unused).is_some());
        match catalog.tensors.get(*file) {
            None => summary.not_checked += 1,
            Some(_) if binder.claimed.contains(name.as_str()) => summary.required += 1,
            Some(_) if optional() => summary.unused += 1,
            // With a shard unread, what the program asked of the checkpoint may have had the wrong answer.
            Some(_) if catalog.incomplete || shared => {}
            Some(stored) => lines.push(format!(
                "{}: `{file}` is unexpected: no step of the program uses it",
                stored.file.path.display()
            )),
        }
    }
    if lines.is_empty() && faults.0.is_empty() {
        summary.formats = shares(&bound);
        summary.stored_names = bound
            .iter()
            .map(|tensor| tensor.modules.iter().map(|module| module.codes.name.clone()).collect())
            .collect();
        return Ok((Binding { bound, first }, summary));
    }
    let mut blocks = Vec::from_iter((!lines.is_empty()).then(|| format!("error: {}", lines.join("\nerror: "))));
    for (_, first, others) in faults.0 {
        let first = if others.is_empty() { first } else { first.note(format!("likewise:\n{}", others.join("\n"))) };
        blocks.push(graph.sources.render(&first));
    }
    blocks.push(format!("error: {} does not meet the program's contract: {summary}", checkpoint.path().display()));
    Err(Report(blocks.join("\n\n")))
}

/// The heads of an n-gram table must lie one after another inside it.
fn check_partition(sizes: &Bound, offsets: &Bound, rows: usize) -> Result<(), String> {
    let [sizes_name, offsets_name] = [sizes, offsets].map(|bound| &bound.modules[0].codes.name);
    let mut total = 0i64;
    for (head, (size, offset)) in sizes.integers().into_iter().zip(offsets.integers()).enumerate() {
        if size < 1 {
            return Err(format!("`{sizes_name}` gives head {head} a size of {size}"));
        }
        if offset != total {
            return Err(format!(
                "`{offsets_name}` starts head {head} at {offset}, but the sizes before it add up to {total}"
            ));
        }
        total = total.saturating_add(size);
    }
    if total as u64 > rows as u64 {
        Err(format!("`{sizes_name}` adds up to {total} rows, but the table has {rows}"))
    } else {
        Ok(())
    }
}

fn shares(bound: &[Bound]) -> Vec<FormatShare> {
    let mut totals = BTreeMap::<&str, (BTreeSet<&str>, u64)>::new();
    for tensor in bound {
        let total = totals.entry(&tensor.modules[0].label).or_default();
        total.0.extend(tensor.modules.iter().map(|module| module.codes.name.as_str()));
        total.1 += tensor.bytes() as u64;
    }
    let mut shares: Vec<_> = totals
        .into_iter()
        .map(|(format, (tensors, bytes))| FormatShare { format: format.into(), tensors: tensors.len(), bytes })
        .collect();
    shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
    shares
}
