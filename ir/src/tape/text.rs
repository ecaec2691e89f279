//! A tape as text for people. A layer that runs the same kernels as an earlier one is only named.

use std::fmt::Write;

use super::{Access, Domain, Launch, Place, Tape, Work};
use crate::graph::{Graph, Op};
use crate::id::{BufferId, DeviceId, KernelId, TensorId};

/// Launches in a row that count to one layer, or to none.
struct Section<'a> {
    launches: &'a [Launch],
    /// The first one's place in the tape.
    first: usize,
    layer: Option<usize>,
    /// The first earlier layer that has the same kernels, on the same devices.
    twin: Option<usize>,
}

impl Section<'_> {
    fn kernels(&self) -> impl Iterator<Item = (KernelId, DeviceId)> {
        self.launches.iter().map(|launch| (launch.kernel, launch.device))
    }
}

impl Tape {
    pub fn text(&self, graph: &Graph) -> String {
        let mut text = format!(
            "tape for {}: {} rows, {} with logits; {} launches of {} kernels; {} bytes of scratch\n",
            self.target(),
            self.key.rows,
            self.key.logit_rows,
            self.launches.len(),
            self.kernels.len(),
            self.arena_bytes
        );
        for alike in self.sections().chunk_by(|a, b| a.twin.is_some() && a.twin == b.twin) {
            let section = &alike[0];
            let layers = section.layer.zip(alike[alike.len() - 1].layer);
            _ = match (section.twin, layers) {
                (Some(twin), Some((layer, last))) if layer == last => writeln!(text, "layer {layer}: as layer {twin}"),
                (Some(twin), Some((layer, last))) => writeln!(text, "layers {layer} to {last}: as layer {twin}"),
                (None, Some((layer, _))) => writeln!(text, "layer {layer}: {} launches", section.launches.len()),
                (_, None) => writeln!(text, "outside the layers:"),
            };
            if section.twin.is_none() {
                for (at, launch) in (section.first..).zip(section.launches) {
                    _ = writeln!(text, "{at:5}  {}", self.line(graph, launch));
                }
            }
        }
        text
    }

    fn sections(&self) -> Vec<Section<'_>> {
        let mut sections = Vec::<Section>::new();
        let mut first = 0;
        for launches in self.launches.chunk_by(|a, b| a.layer == b.layer) {
            let mut section = Section { launches, first, layer: launches[0].layer, twin: None };
            if section.layer.is_some() {
                let alike = sections.iter().filter(|earlier| earlier.kernels().eq(section.kernels()));
                section.twin = alike.filter_map(|earlier| earlier.layer).next();
            }
            sections.push(section);
            first += launches.len();
        }
        sections
    }

    /// One launch, with its writes left of `<-`.
    pub fn line(&self, graph: &Graph, launch: &Launch) -> String {
        let kernel = &self.kernels[launch.kernel];
        let mut writes = Vec::new();
        let mut reads = Vec::new();
        for (at, param) in kernel.params.iter().enumerate() {
            let name = |typed| self.buffer_name(graph, launch.args[at], launch.layer, typed);
            match param.access {
                Access::Write | Access::Update => writes.push(name(true)),
                Access::Read | Access::ReadEarly => reads.push(name(false)),
                Access::ReadPart => reads.push(format!("{}[{}..]", name(false), launch.starts[at])),
                Access::Scratch => {}
            }
        }
        let line = format!("{:7} {} <- {}", kernel.work.name(), writes.join(", "), reads.join(", "));
        let details = self.details(launch);
        if details.is_empty() { line } else { format!("{line}  ({})", details.join("; ")) }
    }

    fn details(&self, launch: &Launch) -> Vec<String> {
        let kernel = &self.kernels[launch.kernel];
        let device = &self.devices[launch.device].called;
        let mut details = Vec::new();
        if matches!(kernel.work, Work::Transfer(_)) {
            details.push(format!("to {device}"));
        } else if launch.device != DeviceId::MAIN {
            details.push(format!("on {device}"));
        }
        if kernel.domain == Domain::Wanted && self.key.logit_rows < self.key.rows {
            details.push("logit rows".to_owned());
        }
        details.extend(kernel.work.kind().details());
        if let Some(geometry) = self.builds[launch.kernel.0].geometry {
            let [x, y, z] = geometry.grid;
            details.push(format!("grid {x}x{y}x{z}"));
        }
        details
    }

    fn buffer_name(&self, graph: &Graph, id: BufferId, layer: Option<usize>, typed: bool) -> String {
        let buffer = &self.buffers[id];
        // The heading has said which layer this is.
        let tensor = |tensor: TensorId| {
            let name = graph.tensors[tensor].name.as_str();
            let in_layer = layer.and_then(|layer| name.split_once(&format!(".{layer}.")));
            format!("@{}", in_layer.map_or(name, |(_, rest)| rest))
        };
        match buffer.place {
            Place::Arena(_) if typed => format!("t{}:{}", id.0, buffer.ty),
            Place::Arena(_) | Place::Counters => format!("t{}", id.0),
            Place::Weight(weight) => format!("{}:{}", tensor(weight), buffer.ty),
            Place::State(state) => format!("state{}:{}", state.0, buffer.ty),
            Place::Cache(cache) if typed => format!("cache{}:{}", cache.0, buffer.ty),
            Place::Cache(cache) => format!("cache{}", cache.0),
            Place::Constant(node) => {
                let tensor_of = |id| if let Op::Tensor(source) = graph[id].op { Some(source) } else { None };
                let source = graph.recipe(node).into_iter().find_map(tensor_of);
                source.map_or(format!("constant[{}]", graph[node].len), tensor)
            }
        }
    }
}
