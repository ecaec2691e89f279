//! A model's family of tapes for one target. No device is touched.

use std::sync::Arc;

use hipc_ir::backend::Backend;
use hipc_ir::format::{Format, Weights};
use hipc_ir::graph::Graph;
use hipc_ir::lower::{Abridged, Lowering, Options, Placement};
use hipc_ir::tape::{Faults, Key, Rule, Tape, Verified, digest};
use hipc_ir::{DeviceId, TensorId};
use hipc_kernels::Target;
use hipc_kernels::cuda::Thresholds;

use crate::{Error, Result};

/// Lowers any tape of one model, for a main device and perhaps the host beside it.
#[derive(Clone)]
pub struct Compiler {
    pub graph: Arc<Graph>,
    /// The main device's target.
    pub target: Target,
    pub options: Options,
    pub thresholds: Thresholds,
    formats: Vec<Format>,
}

impl Compiler {
    pub fn new(graph: Arc<Graph>, weights: &dyn Weights, target: Target, options: Options) -> Self {
        let formats: Vec<_> = (0..graph.tensors.len()).map(|tensor| weights.format(TensorId(tensor))).collect();
        let options =
            Options { placement: options.placement.for_graph(&graph), ..options.for_weights(&graph, &formats) };
        Self { graph, target, options, thresholds: Thresholds::default(), formats }
    }

    /// Each device's target, in the order of their ids: the main one, and then the host if anything is placed there.
    pub fn targets(&self) -> Vec<Target> {
        let is_split = !self.target.is_host() && self.options.placement != Placement::default();
        if is_split { vec![self.target, Target::Cpu] } else { vec![self.target] }
    }

    /// Whether the host runs any launch.
    pub fn uses_host(&self) -> bool {
        self.target.is_host() || self.options.placement != Placement::default()
    }

    /// The main device's back end.
    pub fn backend(&self) -> Backend {
        self.target.backend(self.thresholds)
    }

    fn backends(&self) -> Vec<Backend> {
        self.targets().into_iter().map(|target| target.backend(self.thresholds)).collect()
    }

    fn lowering<'a>(&'a self, devices: &'a [Backend]) -> Lowering<'a> {
        Lowering { graph: &self.graph, formats: &self.formats, devices, options: &self.options }
    }

    pub fn tape(&self, key: Key) -> Result<Verified> {
        let targets = self.targets();
        let build = |device: DeviceId, kernel: &_| targets[device.0].build(kernel);
        self.lowering(&self.backends()).tape(key, &build).map_err(blame)
    }

    /// One of this family's tapes, with one launch of each kernel.
    pub fn abridge(&self, whole: &Tape, reuse_buffers: bool) -> Result<Abridged> {
        self.lowering(&whole.devices).abridge(whole, reuse_buffers).map_err(blame)
    }

    /// The rows of a batch of a prompt.
    pub fn batch_rows(&self) -> usize {
        self.target.batch_rows(self.options.exact)
    }

    /// One hash for all the tapes that a run may use.
    pub fn family_hash(&self) -> Result<String> {
        let keys = Key::family(self.batch_rows()).into_iter().flat_map(|key| self.with_drafter(key));
        let hashes = keys.map(|key| Ok(self.tape(key)?.hash(&self.graph)));
        Ok(digest(&hashes.collect::<Result<Vec<_>>>()?))
    }

    /// A key, and the same for the drafter if there is one.
    pub(crate) fn with_drafter(&self, key: Key) -> Vec<Key> {
        let mut keys = vec![key];
        if self.graph.drafter.is_some() {
            keys.push(Key { draft: true, hidden: false, ..key });
        }
        keys
    }

    pub fn format(&self, tensor: TensorId) -> Format {
        self.formats[tensor.0]
    }

    /// The placement, in words.
    pub(crate) fn placement(&self) -> String {
        self.options.placement.describe(self.backend().called)
    }
}

/// A model can be too wide for a device's blocks, and another device may then run it. Any other fault is our own.
fn blame(faults: Faults) -> Error {
    if faults.0.iter().any(|fault| fault.rule != Rule::Geometry) {
        return Error::Tape(faults);
    }
    let reasons = Vec::from_iter(faults.0.iter().map(|fault| fault.reason.as_str()));
    Error::Device(format!("the model is past the limits of this device: {}", reasons.join("; ")))
}
