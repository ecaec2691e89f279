//! A model's family of tapes for one target. No device is touched.

use std::sync::Arc;

use hipc_ir::backend::Backend;
use hipc_ir::format::{Format, Weights};
use hipc_ir::graph::Graph;
use hipc_ir::graph::shard::{Sharded, Sharding};
use hipc_ir::lower::{Abridged, Lowering, Options, Placement};
use hipc_ir::tape::{Faults, Key, Rule, Tape, Verified, digest};
use hipc_ir::{DeviceId, TensorId};
use hipc_kernels::Target;
use hipc_kernels::cuda::Thresholds;

use crate::{Error, Result};

/// One of the cards that a model's layers are dealt out to.
#[derive(Clone, Copy, Debug)]
pub struct NumberedCard {
    /// As `--gpus` has it.
    pub number: usize,
    pub target: Target,
}

/// Lowers any tape of one model: for one or more cards and perhaps the host beside them, or for each of its ranks.
#[derive(Clone)]
pub struct Compiler {
    /// The model's own. See also [`Self::tape_graph`].
    pub graph: Arc<Graph>,
    /// The main device's target.
    pub target: Target,
    pub options: Options,
    pub thresholds: Thresholds,
    /// Present if the options have several ranks.
    pub sharded: Option<Arc<Sharded>>,
    /// Empty unless the layers are on several.
    pub(crate) cards: Vec<NumberedCard>,
    /// For each tensor of the tapes' graph.
    formats: Vec<Format>,
}

impl Compiler {
    pub fn new(graph: Arc<Graph>, weights: &dyn Weights, target: Target, options: Options) -> Self {
        let formats: Vec<_> = (0..graph.tensors.len()).map(|tensor| weights.format(TensorId(tensor))).collect();
        let options =
            Options { placement: options.placement.for_graph(&graph), ..options.for_weights(&graph, &formats) };
        let sharded = (options.ranks > 1).then(|| {
            Arc::new(Sharded::new(graph.clone(), &formats, Sharding { ranks: options.ranks, exact: options.exact }))
        });
        let formats = sharded.as_ref().map_or(formats, |sharded| sharded.formats.clone());
        Self { graph, target, options, thresholds: Thresholds::default(), sharded, cards: Vec::new(), formats }
    }

    /// The same model with this placement, which deals the layers out to these cards.
    pub fn placed(&self, placement: Placement, cards: &[NumberedCard]) -> Self {
        assert_eq!(placement.cards.count(), cards.len());
        let options = Options { placement, ..self.options };
        let several = if cards.len() > 1 { cards.to_vec() } else { Vec::new() };
        Self { target: cards[0].target, options, cards: several, ..self.clone() }
    }

    /// The graph whose nodes and tensors its tapes name: the model's, or its ranks'.
    pub fn tape_graph(&self) -> &Graph {
        self.sharded.as_ref().map_or(&self.graph, |sharded| &sharded.graph)
    }

    /// The main device and any further cards, which come before the host.
    pub fn card_count(&self) -> usize {
        self.cards.len().max(1)
    }

    /// Each device's target, in the order of their ids: the cards, and then the host if anything is placed there.
    pub fn targets(&self) -> Vec<Target> {
        let further = self.cards.iter().skip(1).map(|card| card.target);
        let host = (!self.target.is_host() && self.uses_host()).then_some(Target::Cpu);
        [self.target].into_iter().chain(further).chain(host).collect()
    }

    /// Whether the host runs any launch.
    pub fn uses_host(&self) -> bool {
        self.target.is_host() || self.options.placement.uses_host()
    }

    /// The main device's back end.
    pub fn backend(&self) -> Backend {
        self.target.backend(self.thresholds)
    }

    /// Each device's, in the order of their ids.
    pub fn backends(&self) -> Vec<Backend> {
        let mut backends = Vec::from_iter(self.targets().into_iter().map(|target| target.backend(self.thresholds)));
        for (backend, card) in backends.iter_mut().zip(&self.cards) {
            backend.called = format!("GPU {}", card.number);
        }
        backends
    }

    fn lowering<'a>(&'a self, devices: &'a [Backend]) -> Lowering<'a> {
        Lowering { graph: self.tape_graph(), formats: &self.formats, devices, options: &self.options }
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
        let hashes = keys.map(|key| Ok(self.tape(key)?.hash(self.tape_graph())));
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
    pub fn placement(&self) -> String {
        let called = Vec::from_iter(self.backends().into_iter().take(self.card_count()).map(|backend| backend.called));
        self.options.placement.describe(&self.graph, &called)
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
