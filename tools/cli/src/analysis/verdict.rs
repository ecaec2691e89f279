//! The outcome of `hipc diff`, for people and as JSON.

use std::collections::BTreeMap;

use hipc_ir::diagnostic::Diagnostic;
use hipc_ir::graph::Graph;
use hipc_ir::{NodeId, SiteId};
use serde::Serialize;

/// One value, compared.
#[derive(Clone, Debug)]
pub struct Finding {
    pub node: NodeId,
    /// The value, in words.
    pub what: String,
    pub error: f64,
    /// Which rows the error is of, in words.
    pub rows: String,
    /// The error that rounding alone is expected to make.
    pub noise: f64,
    /// The largest error that still agrees.
    pub limit: f64,
}

impl Finding {
    pub fn is_wrong(&self) -> bool {
        self.error > self.limit
    }
}

/// Where a wrong value's error may have been made.
pub struct Suspects {
    /// The likeliest call, which gets the caret.
    pub blamed: SiteId,
    /// The nodes up to the value that have not been shown to be right.
    pub nodes: Vec<NodeId>,
    /// What else the report should say of the place.
    pub notes: Vec<String>,
}

/// The first value that is wrong, and where its error may have been made.
pub struct Fault {
    pub finding: Finding,
    pub suspects: Suspects,
}

/// What a comparison comes to.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Agrees,
    Differs,
    /// No value is past its limit, but a fault could hide in the noise.
    Inconclusive,
}

/// Whether two runs agree, with the first wrong value and each layer's worst.
#[derive(Serialize)]
pub struct Verdict {
    agree: bool,
    outcome: Outcome,
    against: String,
    compared: usize,
    /// The other run's values that were not compared, by its own names.
    not_compared: Vec<String>,
    first: Option<First>,
    /// Why it is inconclusive.
    doubt: Option<String>,
    layers: Vec<Layer>,
    pub notes: Vec<String>,
}

/// The first value that is wrong, and its place in the program.
#[derive(Serialize)]
struct First {
    layer: Option<usize>,
    /// The steps that may have made the error: one, unless nothing was compared between them.
    steps: Vec<String>,
    value: String,
    /// `file:line` of the primitive, and then of each call that led to it.
    source: Vec<String>,
    error: f64,
    noise: f64,
    limit: f64,
    #[serde(skip)]
    text: String,
}

/// One layer's worst finding.
#[derive(Serialize)]
struct Layer {
    /// Absent for what follows the layers.
    layer: Option<usize>,
    error: f64,
    noise: f64,
    wrong: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    kl: Option<f64>,
}

impl Verdict {
    pub fn new(graph: &Graph, against: String, findings: &[Finding], fault: Option<Fault>) -> Self {
        let first = fault.map(|fault| First::new(graph, &against, &fault.finding, fault.suspects));
        let mut verdict = Self {
            agree: first.is_none(),
            outcome: if first.is_none() { Outcome::Agrees } else { Outcome::Differs },
            against,
            compared: findings.len(),
            not_compared: Vec::new(),
            first,
            doubt: None,
            layers: worst_by_layer(graph, findings),
            notes: Vec::new(),
        };
        if findings.is_empty() {
            verdict.doubt("no value was compared".into());
        }
        verdict
    }

    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// Turns an agreement into an inconclusive verdict, for this reason.
    pub fn doubt(&mut self, reason: String) {
        if self.outcome == Outcome::Agrees {
            self.agree = false;
            self.outcome = Outcome::Inconclusive;
            self.doubt = Some(reason);
        }
    }

    /// Says how many of the other run's values were compared, and names those that were left out.
    pub fn set_coverage(&mut self, compared: usize, not_compared: Vec<String>) {
        self.compared = compared;
        self.not_compared = not_compared;
    }

    /// `by_layer` has one KL for each layer, and `last` is that of the logits themselves.
    pub fn set_kl(&mut self, by_layer: &[f64], last: f64) {
        for entry in &mut self.layers {
            entry.kl = match entry.layer {
                Some(layer) => by_layer.get(layer).copied(),
                None => Some(last),
            };
        }
    }

    pub fn text(&self) -> String {
        let Self { against, compared, .. } = self;
        let left_out = self.not_compared.len();
        let mut text = match (&self.first, &self.doubt) {
            (Some(first), _) => format!("{}\n", first.text),
            (None, Some(doubt)) => format!("inconclusive against {against}: {doubt}\n"),
            (None, None) if left_out == 0 => format!("ok: all {compared} values agree with {against}\n"),
            (None, None) => format!("ok: all {compared} values that were compared agree with {against}\n"),
        };
        if left_out > 0 {
            let all = compared + left_out;
            let names = in_brief(&self.not_compared);
            text += &format!("note: {compared} of its {all} values were compared, and these were not: {names}\n");
        } else if self.outcome != Outcome::Agrees {
            text += &format!("note: all {compared} values were compared\n");
        }
        for note in &self.notes {
            text += &format!("note: {note}\n");
        }
        let with_kl = self.layers.iter().any(|layer| layer.kl.is_some());
        let kl_heading = if with_kl { "       KL" } else { "" };
        // The last column is the scale of the bars, from 1e-7 to 1.
        text += &format!("\n{:>7} {:>8} {:>8}{kl_heading}  1e-7{:>24}\n", "layer", "error", "noise", 1);
        for layer in &self.layers {
            text += layer.line(with_kl).trim_end();
            text.push('\n');
        }
        text
    }
}

/// Names for a message. Those that differ only in their numbers stand once, with `*` for each number and with a count.
pub fn in_brief(names: &[String]) -> String {
    let mut groups = BTreeMap::<String, Vec<&str>>::new();
    for name in names {
        let segments = name.split('.').map(|segment| if segment.parse::<usize>().is_ok() { "*" } else { segment });
        groups.entry(Vec::from_iter(segments).join(".")).or_default().push(name);
    }
    let describe = |(pattern, names): (String, Vec<&str>)| match names[..] {
        [only] => format!("`{}`", only.escape_debug()),
        _ => format!("`{}` ({})", pattern.escape_debug(), names.len()),
    };
    Vec::from_iter(groups.into_iter().map(describe)).join(", ")
}

impl Layer {
    /// Its line in the table, which has a column for KL only if `with_kl`.
    fn line(&self, with_kl: bool) -> String {
        let Self { layer, error, noise, wrong, kl } = *self;
        let name = match layer {
            Some(layer) => layer.to_string(),
            None => "head".to_owned(),
        };
        let kl = match kl {
            Some(kl) => format!(" {kl:8.1e}"),
            None if with_kl => " ".repeat(9),
            None => String::new(),
        };
        // Four marks for each power of ten.
        let marks = (4.0 * (error.log10() + 7.0)).clamp(0.0, 28.0).round() as usize;
        let bar = "#".repeat(marks);
        let remark = if wrong { "  wrong" } else { "" };
        format!("{name:>7} {error:8.1e} {noise:8.1e}{kl}  {bar:28}{remark}")
    }
}

/// Whether a node is computed before the first layer's residual.
fn precedes_first_residual(graph: &Graph, node: NodeId) -> bool {
    graph.hidden.first().is_some_and(|&first| node < first)
}

/// Each layer's worst finding, and last that of what follows the layers. A wrong one is worse than any that agrees.
fn worst_by_layer(graph: &Graph, findings: &[Finding]) -> Vec<Layer> {
    let mut layers = BTreeMap::<usize, Layer>::new();
    for finding in findings {
        let layer = match graph.layer_of(finding.node) {
            // What comes before the layers counts to the first.
            None if precedes_first_residual(graph, finding.node) => Some(0),
            layer => layer,
        };
        let own = Layer { layer, error: finding.error, noise: finding.noise, wrong: finding.is_wrong(), kl: None };
        let place = layer.unwrap_or(usize::MAX);
        let is_worst = layers.get(&place).is_none_or(|known| (known.wrong, known.error) <= (own.wrong, own.error));
        if is_worst {
            layers.insert(place, own);
        }
    }
    layers.into_values().collect()
}

/// The steps of the blamed call and of the suspects that are computed in its layer, in order, each named once.
fn suspected_steps(graph: &Graph, suspects: &Suspects) -> Vec<String> {
    let layer = graph.sites[suspects.blamed].layer;
    let is_computed_there =
        |&&id: &&NodeId| graph.layer_of(id) == layer && !graph[id].constant && !graph[id].inputs.is_empty();
    let mut sites = Vec::from_iter(suspects.nodes.iter().filter(is_computed_there).map(|&id| graph[id].site));
    sites.push(suspects.blamed);
    sites.sort();
    let mut steps: Vec<String> = Vec::new();
    for site in sites {
        let step = &graph.outermost(site).step;
        if !steps.contains(step) {
            steps.push(step.clone());
        }
    }
    steps
}

impl First {
    fn new(graph: &Graph, against: &str, finding: &Finding, suspects: Suspects) -> Self {
        let site = suspects.blamed;
        let layer = graph.sites[site].layer;
        let steps = suspected_steps(graph, &suspects);
        let first_in_layers = graph.sites.iter().position(|site| site.layer.is_some());
        let place = match layer {
            Some(layer) => format!("layer {layer}"),
            None if first_in_layers.is_some_and(|first| site.0 < first) => "before the layers".into(),
            None => "after the layers".into(),
        };
        let Finding { what, error, rows, noise, limit, .. } = finding;
        let size = if error.is_finite() { format!("the error is {error:.1e}") } else { "it is not finite".into() };

        let mut shown = Diagnostic::new(format!("{place}, {}: {what} differs from {against}", steps.join(" or ")));
        shown = shown.label(graph.sites[site].span, "this gives the first wrong value");
        shown = graph.with_callers(shown, site);
        shown =
            shown.note(format!("{size} {rows}; the noise expected there is {noise:.1e}, and the limit {limit:.1e}"));
        for note in suspects.notes {
            shown = shown.note(note);
        }
        let text = graph.sources.render(&shown);
        let source = graph.chain(site).map(|site| graph.sources.place(site.span)).collect();
        Self {
            layer,
            steps,
            value: what.clone(),
            source,
            error: *error,
            noise: *noise,
            limit: *limit,
            text: text.trim_start_matches("error: ").to_owned(),
        }
    }
}
