//! The outcome of `hipc diff`, for people and as JSON.

use std::collections::BTreeMap;

use hipc_ir::NodeId;
use hipc_ir::diagnostic::Diagnostic;
use hipc_ir::graph::Graph;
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
    pub noise: f64,
    pub limit: f64,
}

impl Finding {
    pub fn is_wrong(&self) -> bool {
        self.error > self.limit
    }
}

#[derive(Serialize)]
pub struct Verdict {
    pub agree: bool,
    against: String,
    compared: usize,
    first: Option<First>,
    layers: Vec<Layer>,
    pub notes: Vec<String>,
}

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
    /// `findings` are in the order of the run. `suspects` gives the nodes in which one's error may have been made.
    pub fn new(
        graph: &Graph,
        against: String,
        findings: &[Finding],
        suspects: impl FnOnce(&Finding) -> (Vec<NodeId>, Vec<String>),
    ) -> Self {
        let first = findings
            .iter()
            .find(|finding| finding.is_wrong())
            .map(|finding| First::new(graph, &against, finding, suspects(finding)));
        let mut layers = BTreeMap::<usize, Layer>::new();
        for finding in findings {
            // What comes before the layers counts to the first.
            let layer =
                graph.layer_of(finding.node).or(graph.hidden.first().filter(|&&first| finding.node < first).map(|_| 0));
            let own = Layer { layer, error: finding.error, noise: finding.noise, wrong: finding.is_wrong(), kl: None };
            let place = layer.unwrap_or(usize::MAX);
            if layers.get(&place).is_none_or(|known| (known.wrong, known.error) <= (own.wrong, own.error)) {
                layers.insert(place, own);
            }
        }
        Self {
            agree: first.is_none(),
            against,
            compared: findings.len(),
            first,
            layers: layers.into_values().collect(),
            notes: Vec::new(),
        }
    }

    /// One for each layer, and then the logits' own.
    pub fn set_kl(&mut self, by_layer: &[f64], last: f64) {
        self.layers
            .iter_mut()
            .for_each(|entry| entry.kl = entry.layer.map_or(Some(last), |layer| by_layer.get(layer).copied()));
    }

    pub fn text(&self) -> String {
        let mut text = match &self.first {
            Some(first) => format!("{}\n", first.text),
            None => format!("ok: all {} values agree with {}\n", self.compared, self.against),
        };
        text.extend(self.notes.iter().map(|note| format!("note: {note}\n")));
        let with_kl = self.layers.iter().any(|layer| layer.kl.is_some());
        text += &format!(
            "\n{:>7} {:>8} {:>8}{}  1e-7{:>24}\n",
            "layer",
            "error",
            "noise",
            if with_kl { "       KL" } else { "" },
            1
        );
        for Layer { layer, error, noise, wrong, kl } in &self.layers {
            let name = layer.map_or("head".into(), |layer| layer.to_string());
            let kl = kl.map_or(" ".repeat(9 * usize::from(with_kl)), |kl| format!(" {kl:8.1e}"));
            // Four marks for each power of ten.
            let bar = "#".repeat((4.0 * (error.log10() + 7.0)).clamp(0.0, 28.0).round() as usize);
            text += format!("{name:>7} {error:8.1e} {noise:8.1e}{kl}  {bar:28}{}", if *wrong { "  wrong" } else { "" })
                .trim_end();
            text.push('\n');
        }
        text
    }
}

impl First {
    fn new(graph: &Graph, against: &str, finding: &Finding, (mut suspects, notes): (Vec<NodeId>, Vec<String>)) -> Self {
        let layer = graph.layer_of(finding.node);
        let site = graph[finding.node].site;
        suspects.sort();
        suspects.retain(|&id| graph.layer_of(id) == layer && !graph[id].constant && !graph[id].inputs.is_empty());
        let mut steps = Vec::new();
        for step in suspects.iter().chain([&finding.node]).map(|&id| &graph.step_of(id).step) {
            steps.extend((!steps.contains(step)).then(|| step.clone()));
        }
        let place = match layer {
            Some(layer) => format!("layer {layer}"),
            None if graph.hidden.first().is_some_and(|&first| finding.node < first) => "before the layers".into(),
            None => "after the layers".into(),
        };
        let Finding { what, error, rows, noise, limit, .. } = finding;
        let size = if error.is_finite() { format!("the error is {error:.1e}") } else { "it is not finite".into() };
        let title = Diagnostic::new(format!("{place}, {}: {what} differs from {against}", steps.join(" or ")));
        let shown = graph.with_callers(title.label(graph.sites[site].span, "this gives the first wrong value"), site);
        let shown = notes.into_iter().fold(
            shown.note(format!("{size} {rows}; the noise expected there is {noise:.1e}, and the limit {limit:.1e}")),
            Diagnostic::note,
        );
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
