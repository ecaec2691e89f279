//! Holds a checkpoint's headers against the tensors that a program's steps need, and reports every difference.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::mem::{Discriminant, discriminant};

use hipc_ir::diagnostic::{Diagnostic, Report, Span};
use hipc_ir::graph::{Graph, Tensor};
use serde::Serialize;

use crate::bind::{Binder, Problem};
use crate::binding::{Binding, Bound};
use crate::catalog::{Catalog, Stored};
use crate::checkpoint::Checkpoint;
use crate::known;
use crate::module::parts;
use crate::names::{Names, has_prefix};
use crate::scheme::{Method, Scheme};

/// The file's tensors, by what became of them.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    pub required: usize,
    /// Present, though the program has no use for them.
    pub unused: usize,
    /// How many tensors each prefix of a `Skip` rule left out.
    pub skipped: BTreeMap<String, usize>,
    /// Listed in a shard that could not be opened.
    pub not_checked: usize,
    /// Largest first.
    pub formats: Vec<FormatShare>,
    /// For each tensor of the contract, the file's name for it, or for each of its experts.
    #[serde(skip)]
    pub stored_names: Vec<Vec<String>>,
}

/// How much of a checkpoint's required weights is in one format.
#[derive(Clone, Debug, Serialize)]
pub struct FormatShare {
    pub format: String,
    pub tensors: usize,
    pub bytes: u64,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let skipped: usize = self.skipped.values().sum();
        write!(f, "{} required tensors, {} unused, {skipped} skipped", self.required, self.unused)?;
        if !self.skipped.is_empty() {
            let each: Vec<_> = self.skipped.iter().map(|(prefix, count)| format!("{count} {prefix}")).collect();
            write!(f, " ({})", each.join(", "))?;
        }
        if self.not_checked > 0 {
            write!(f, ", {} not checked", self.not_checked)?;
        }
        Ok(())
    }
}

/// The faults of a contract's tensors, in groups. One mistake repeats in every layer, and should be read only once.
#[derive(Default)]
struct Faults {
    groups: Vec<FaultGroup>,
}

/// Faults of one kind at one call. The first is shown in full, and the rest as one line each.
struct FaultGroup {
    kind: Discriminant<Problem>,
    /// The call that needs the tensors, and the calls that led to it.
    calls: Vec<Span>,
    first: Diagnostic,
    others: Vec<String>,
}

impl Faults {
    fn add(&mut self, graph: &Graph, tensor: &Tensor, problem: &Problem) {
        let Some(message) = problem.message() else { return };
        let kind = discriminant(problem);
        let calls: Vec<Span> = graph.chain(tensor.site).map(|site| site.span).collect();
        if let Some(group) = self.groups.iter_mut().find(|group| group.kind == kind && group.calls == calls) {
            group.others.push(message);
            return;
        }
        let label = format!("this needs `{}`", tensor.name);
        let labelled = Diagnostic::new(message).label(graph.sites[tensor.site].span, label);
        let mut first = graph.with_callers(labelled, tensor.site);
        if matches!(problem, Problem::Shape { .. }) && !tensor.because.is_empty() {
            first = first.note(&tensor.because);
        }
        self.groups.push(FaultGroup { kind, calls, first, others: Vec::new() });
    }
}

impl FaultGroup {
    fn render(self, graph: &Graph) -> String {
        let mut diagnostic = self.first;
        if !self.others.is_empty() {
            diagnostic = diagnostic.note(format!("likewise:\n{}", self.others.join("\n")));
        }
        graph.sources.render(&diagnostic)
    }
}

/// Binds every tensor that the program needs, and accounts for every tensor that the checkpoint has. With `shared`, the
/// checkpoint's other tensors are another program's, so none is unexpected.
pub(crate) fn check(
    graph: &Graph,
    checkpoint: &Checkpoint,
    catalog: &Catalog,
    names: &Names,
    shared: bool,
) -> Result<(Binding, Summary), Report> {
    let mut binder = Binder::new(graph, names, catalog, &checkpoint.scheme);
    binder.takes_tied_head = true;
    let mut faults = Faults::default();
    let bound = bind_all(graph, &mut binder, &mut faults);
    if !catalog.lacks_values {
        check_ngrams(graph, &bound, &mut faults);
    }
    let mut file_faults: Vec<String> = catalog.faults.iter().chain(&names.faults).cloned().collect();
    let mut summary = account(graph, &binder, shared, &mut file_faults);
    if file_faults.is_empty() && faults.groups.is_empty() {
        let bound: Vec<Bound> = bound.into_iter().flatten().collect();
        summary.formats = shares(&bound);
        summary.stored_names = bound.iter().map(stored_names).collect();
        return Ok((Binding { bound, first: graph.first_own_tensor(), files: catalog.files() }, summary));
    }
    let mut blocks = Vec::new();
    if !file_faults.is_empty() {
        blocks.push(format!("error: {}", file_faults.join("\nerror: ")));
    }
    for group in faults.groups {
        blocks.push(group.render(graph));
    }
    blocks.push(format!("error: {} does not meet the program's contract: {summary}", checkpoint.path().display()));
    Err(Report(blocks.join("\n\n")))
}

/// Binds each of the program's own tensors, in order. One that cannot be bound leaves a `None`, and adds its faults.
fn bind_all(graph: &Graph, binder: &mut Binder, faults: &mut Faults) -> Vec<Option<Bound>> {
    let mut all = Vec::new();
    for tensor in &graph.tensors[graph.first_own_tensor()..] {
        match binder.bind(tensor) {
            Ok(bound) => all.push(Some(bound)),
            Err(problems) => {
                for problem in &problems {
                    faults.add(graph, tensor, problem);
                }
                all.push(None);
            }
        }
    }
    all
}

/// Counts the file's tensors by what became of them, once all are bound. Each unexpected one adds to `file_faults`.
fn account(graph: &Graph, binder: &Binder, shared: bool, file_faults: &mut Vec<String>) -> Summary {
    let mut summary = Summary { skipped: binder.names.skipped.clone(), ..Summary::default() };
    for (name, file) in &binder.names.files {
        match binder.catalog.tensors.get(*file) {
            None => summary.not_checked += 1,
            Some(_) if binder.claimed.contains(name.as_str()) => summary.required += 1,
            Some(_) if binder.catalog.keys.contains(*file) => {}
            Some(stored) if is_optional(graph, name) || is_left_by_quantizer(binder.scheme, name, stored) => {
                summary.unused += 1
            }
            // With a shard unread, what the program asked of the checkpoint may have had the wrong answer.
            Some(_) if binder.catalog.incomplete || shared => {}
            Some(stored) => {
                let path = stored.file.path.display();
                file_faults.push(format!("{path}: `{file}` is unexpected: no step of the program uses it"));
            }
        }
    }
    summary
}

/// Whether it is a scale for a cache, or one of the biases of zeros that GPTQ's older tools give every matrix.
fn is_left_by_quantizer(scheme: &Scheme, name: &str, stored: &Stored) -> bool {
    match scheme.method() {
        Some(Method::Gptq { .. }) if name.ends_with(".bias") => stored.bytes().iter().all(|&byte| byte == 0),
        Some(_) => parts::is_for_cache(name),
        None => false,
    }
}

/// Whether a checkpoint may hold the tensor `name` without using it.
pub(crate) fn is_optional(graph: &Graph, name: &str) -> bool {
    graph.unused.iter().any(|unused| has_prefix(name, unused)) || known::is_derived_tensor(name)
}

/// Checks the partition of each of the program's own n-gram tables whose sizes and offsets were bound.
fn check_ngrams(graph: &Graph, bound: &[Option<Bound>], faults: &mut Faults) {
    let first = graph.first_own_tensor();
    for ngram in graph.ngrams.iter().filter(|ngram| ngram.sizes.0 >= first) {
        let Some(sizes) = &bound[ngram.sizes.0 - first] else { continue };
        let Some(offsets) = &bound[ngram.offsets.0 - first] else { continue };
        if let Err(fault) = check_partition(sizes, offsets, graph.tensors[ngram.table].rows()) {
            faults.add(graph, &graph.tensors[ngram.offsets], &Problem::Format(fault));
        }
    }
}

/// The heads of an n-gram table must lie one after another inside it.
fn check_partition(sizes: &Bound, offsets: &Bound, rows: usize) -> Result<(), String> {
    let sizes_name = &sizes.modules[0].codes.name;
    let offsets_name = &offsets.modules[0].codes.name;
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
        return Err(format!("`{sizes_name}` adds up to {total} rows, but the table has {rows}"));
    }
    Ok(())
}

/// The file's name for a tensor, or for each of its experts.
fn stored_names(tensor: &Bound) -> Vec<String> {
    tensor.modules.iter().map(|module| module.codes.name.clone()).collect()
}

/// What has been counted so far in one format.
#[derive(Default)]
struct FormatTotal<'a> {
    /// The file's names. A tensor that several are cut from counts once.
    tensors: BTreeSet<&'a str>,
    bytes: u64,
}

/// Each format's share of the tensors, largest first.
fn shares(bound: &[Bound]) -> Vec<FormatShare> {
    let mut totals = BTreeMap::<&str, FormatTotal>::new();
    for tensor in bound {
        let total = totals.entry(&tensor.modules[0].label).or_default();
        total.tensors.extend(tensor.modules.iter().map(|module| module.codes.name.as_str()));
        total.bytes += tensor.bytes() as u64;
    }
    let mut shares = Vec::new();
    for (format, total) in totals {
        shares.push(FormatShare { format: format.into(), tensors: total.tensors.len(), bytes: total.bytes });
    }
    shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
    shares
}
