//! A tape as text for people. A layer that runs the same kernels as an earlier one is only named.

use std::fmt::Write;

use super::{Access, Domain, Input, Launch, Place, RowProgram, Source, Store, Tape, Work};
use crate::BufferId;
use crate::graph::{Graph, Op};
use crate::op::RowOp;

impl Tape {
    pub fn text(&self, graph: &Graph) -> String {
        let key = self.key;
        let count = self.launches.len();
        let mut text = format!("tape for {}: {} rows, {} with logits; ", self.target, key.rows, key.logit_rows);
        _ = writeln!(text, "{count} launches of {} kernels; {} bytes of scratch", self.kernels.len(), self.arena_bytes);
        let mut shown: Vec<(usize, Vec<_>)> = Vec::new();
        // Each stretch of launches, with the earlier layer that it repeats.
        let mut stretches = Vec::new();
        let mut first = 0;
        for launches in self.launches.chunk_by(|a, b| a.layer == b.layer) {
            let kernels: Vec<_> = launches.iter().map(|launch| launch.kernel).collect();
            let twin =
                launches[0].layer.and(shown.iter().find(|earlier| earlier.1 == kernels)).map(|earlier| earlier.0);
            shown.extend(launches[0].layer.map(|layer| (layer, kernels)));
            stretches.push((twin, first, launches));
            first += launches.len();
        }
        for run in stretches.chunk_by(|a, b| a.0.is_some() && a.0 == b.0) {
            let (twin, first, launches) = run[0];
            let last = run[run.len() - 1].2[0].layer;
            _ = match (twin, launches[0].layer.zip(last)) {
                (Some(twin), Some((layer, last))) if layer == last => writeln!(text, "layer {layer}: as layer {twin}"),
                (Some(twin), Some((layer, last))) => writeln!(text, "layers {layer} to {last}: as layer {twin}"),
                (_, Some((layer, _))) => writeln!(text, "layer {layer}: {} launches", launches.len()),
                (_, None) => writeln!(text, "outside the layers:"),
            };
            for (at, launch) in launches.iter().enumerate().filter(|_| twin.is_none()) {
                _ = writeln!(text, "{:5}  {}", first + at, self.line(graph, launch));
            }
        }
        text
    }

    pub fn line(&self, graph: &Graph, launch: &Launch) -> String {
        let kernel = &self.kernels[launch.kernel];
        let args = |wanted: &[Access], typed: bool| {
            let name = |at: usize| match self.buffer_name(graph, launch.args[at], launch.layer, typed) {
                name if kernel.params[at].access == Access::ReadPart => format!("{name}[{}..]", launch.starts[at]),
                name => name,
            };
            (0..launch.args.len())
                .filter(|&at| wanted.contains(&kernel.params[at].access))
                .map(name)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let writes = args(&[Access::Write, Access::Update], true);
        let reads = args(&[Access::Read, Access::ReadEarly, Access::ReadPart], false);
        let mut details = Vec::new();
        match (&kernel.work, kernel.on_host) {
            (Work::Transfer { .. }, to_host) => {
                details.push(if to_host { "to the host" } else { "to the GPU" }.to_owned())
            }
            (_, true) => details.push("on the host".to_owned()),
            _ => {}
        }
        if kernel.domain == Domain::Wanted && self.key.logit_rows < self.key.rows {
            details.push("logit rows".to_owned());
        }
        match &kernel.work {
            Work::Rows(program) => details.push(summary(program)),
            Work::Matmul(matmul) => {
                if let Input::Prologue { program, .. } = &matmul.input {
                    details.push(format!("first {}", summary(program)));
                }
                details.extend(matmul.epilogue.as_ref().map(|program| format!("then {}", summary(program))));
            }
            Work::DeltaRule { chunk: chunk @ 2.., .. } => details.push(format!("chunks of {chunk}")),
            Work::Attend(attend) => details.extend(attend.window.map(|window| format!("window {window}"))),
            _ => {}
        }
        if let Some(geometry) = self.builds[launch.kernel.0].geometry {
            let [x, y, z] = geometry.grid;
            details.push(format!("grid {x}x{y}x{z}"));
        }
        let details = if details.is_empty() { String::new() } else { format!("  ({})", details.join("; ")) };
        format!("{:7} {writes} <- {reads}{details}", kernel.work.name())
    }

    fn buffer_name(&self, graph: &Graph, id: BufferId, layer: Option<usize>, typed: bool) -> String {
        let buffer = &self.buffers[id];
        // The heading has said which layer this is.
        let tensor = |tensor: crate::TensorId| {
            let name = &graph.tensors[tensor].name;
            format!(
                "@{}",
                layer.and_then(|layer| name.split_once(&format!(".{layer}."))).map_or(name.as_str(), |parts| parts.1)
            )
        };
        match buffer.place {
            Place::Arena(_) if typed => format!("t{}:{}", id.0, buffer.ty),
            Place::Arena(_) | Place::Counters => format!("t{}", id.0),
            Place::Weight(weight) => format!("{}:{}", tensor(weight), buffer.ty),
            Place::State(state) => format!("state{}:{}", state.0, buffer.ty),
            Place::Cache(cache) if typed => format!("cache{}:{}", cache.0, buffer.ty),
            Place::Cache(cache) => format!("cache{}", cache.0),
            Place::Constant(node) => {
                let source = graph
                    .recipe(node)
                    .into_iter()
                    .find_map(|id| if let Op::Tensor(source) = graph[id].op { Some(source) } else { None });
                source.map_or(format!("constant[{}]", graph[node].len), tensor)
            }
        }
    }
}

fn summary(program: &RowProgram) -> String {
    let values = program.values.iter().filter_map(|value| match &value.source {
        Source::Op(RowOp::Scalar(_)) => None,
        Source::Op(op) => Some(op.name()),
        Source::Lookup(_) => Some("lookup".into()),
        Source::Fetched(_) => Some("fetched".into()),
        Source::Carried(_) => Some("carried".into()),
        _ => None,
    });
    let writes = program.stores.iter().filter_map(|store| match store {
        Store::Cache { .. } => Some("cache".into()),
        Store::Carry { .. } => Some("carry".into()),
        Store::Value { .. } => None,
    });
    let words: Vec<_> = values.chain(writes).collect();
    if words.is_empty() { "copy".into() } else { words.join(" ") }
}
