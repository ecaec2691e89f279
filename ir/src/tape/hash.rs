//! The tape hash. It covers what decides results: launches, layouts, kernel source, which tensors are read, and how each
//! constant is made. It leaves out paths, addresses, comments, the names of steps, and the values of weights.

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{Launch, Place, Tape, Type, VERSION};
use crate::graph::{Graph, Op};
use crate::id::NodeId;

/// The first 128 bits of the SHA-256 of a value's JSON, in hex.
pub fn digest(value: &impl Serialize) -> String {
    let json = serde_json::to_vec(value).expect("plain data with no map serializes");
    Sha256::digest(json)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Node ids shift with dead code, so a constant's nodes are numbered among themselves.
fn constant(graph: &Graph, root: NodeId) -> String {
    let nodes = Vec::from_iter(graph.recipe(root));
    let describe = |&id: &NodeId| {
        let inputs: Vec<_> = graph[id].inputs.iter().map(|input| nodes.binary_search(input).ok()).collect();
        match &graph[id].op {
            Op::Tensor(tensor) => (None, Some(&graph.tensors[*tensor].name), inputs, graph[id].len),
            op => (Some(op), None, inputs, graph[id].len),
        }
    };
    digest(&nodes.iter().map(describe).collect::<Vec<_>>())
}

impl Tape {
    /// Each buffer's type, rows and, if it lies outside the arena, contents.
    fn contents(&self, graph: &Graph) -> Vec<(Type, usize, String)> {
        let contents = |place| match place {
            Place::Arena(_) | Place::Counters => String::new(),
            Place::Weight(tensor) => graph.tensors[tensor].name.clone(),
            Place::Constant(node) => constant(graph, node),
            Place::Cache(cache) => cache.0.to_string(),
            Place::State(state) => state.0.to_string(),
        };
        self.buffers.iter().map(|buffer| (buffer.ty, buffer.rows, contents(buffer.place))).collect()
    }

    pub fn hash(&self, graph: &Graph) -> String {
        let devices = Vec::from_iter(self.devices.iter().map(|backend| &backend.name));
        let launches = self.launches.iter();
        let launches = Vec::from_iter(
            launches.map(|launch| (launch.kernel, launch.device, &launch.args, &launch.starts, launch.overlaps)),
        );
        let outputs: Vec<_> = self.outputs().collect();
        let fetched = Vec::from_iter(graph.ngrams.iter().map(|ngram| {
            let tensors =
                [ngram.table, ngram.multipliers, ngram.sizes, ngram.offsets].map(|tensor| &graph.tensors[tensor]);
            (tensors.map(|tensor| (&tensor.name, &tensor.shape)), ngram.boundary)
        }));
        digest(&(
            VERSION,
            devices,
            self.key,
            &self.kernels,
            &self.builds,
            self.contents(graph),
            launches,
            outputs,
            fetched,
        ))
    }

    /// A hash of each launch by itself. It leaves out which scratch buffers it has, since adding a launch renumbers those.
    pub fn launch_hashes(&self, graph: &Graph) -> Vec<String> {
        let contents = self.contents(graph);
        let kernels = Vec::from_iter(self.kernels.iter().zip(&self.builds).map(|kernel| digest(&kernel)));
        let args = |launch: &Launch| Vec::from_iter(launch.args.iter().map(|arg| &contents[arg.0]));
        self.launches
            .iter()
            .map(|launch| digest(&(&kernels[launch.kernel.0], args(launch), &launch.starts, launch.overlaps)))
            .collect()
    }
}
