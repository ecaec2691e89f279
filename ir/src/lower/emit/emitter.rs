//! A tape that is being written: its buffers, the parameters of its next launch, and where each value is stored.

use std::collections::HashMap;

use super::Needs;
use crate::backend::{Backend, Build};
use crate::id::{BufferId, CacheId, DeviceId, KernelId, NodeId, StateId, TensorId};
use crate::lower::context::Context;
use crate::lower::{Builder, flow};
use crate::primitive::lowering::Read;
use crate::primitive::transfer::Transfer;
use crate::tape::{
    Access, Buffer, CacheShape, Constant, Domain, Encoding, Kernel, Launch, Matrix, Operand, Param, Place, RowType,
    State, Type, Typed, Words, Work,
};

/// The state of the pass that emits.
pub(super) struct Emitter<'a> {
    pub context: &'a Context<'a>,
    /// What is left to store.
    pub needs: Needs,
    pub buffers: Vec<Buffer>,
    pub kernels: Vec<Kernel>,
    pub builds: Vec<Build>,
    pub launches: Vec<Launch>,
    /// The device of the launch that is being built.
    pub device: DeviceId,
    /// The grouping of each set of expert ids, by its node, its rows, its count of experts and the device that has it.
    pub task_lists: HashMap<(NodeId, Domain, usize, DeviceId), BufferId>,
    build: Builder<'a>,
    /// By the name of its back end, so that devices of one kind share their kernels.
    kernel_ids: HashMap<(&'a str, Kernel), KernelId>,
    /// Where each stored value is, on each device that has it.
    stored: HashMap<(Read, DeviceId), BufferId>,
    /// The buffers outside the arena.
    fixed: HashMap<(Place, Type, DeviceId), BufferId>,
    next: Arguments,
}

/// The parameters of a launch that is being built, with what each is given.
#[derive(Default)]
struct Arguments {
    params: Vec<Param>,
    args: Vec<BufferId>,
    starts: Vec<usize>,
}

impl<'a> Emitter<'a> {
    pub fn new(context: &'a Context<'a>, needs: Needs, build: Builder<'a>) -> Self {
        Self {
            context,
            needs,
            buffers: Vec::new(),
            kernels: Vec::new(),
            builds: Vec::new(),
            launches: Vec::new(),
            device: DeviceId::MAIN,
            task_lists: HashMap::new(),
            build,
            kernel_ids: HashMap::new(),
            stored: HashMap::new(),
            fixed: HashMap::new(),
            next: Arguments::default(),
        }
    }

    pub fn backend(&self) -> &'a Backend {
        &self.context.devices[self.device.0]
    }

    /// A new buffer in the arena.
    pub fn scratch(&mut self, ty: impl Into<Type>, domain: Domain) -> BufferId {
        let ty = ty.into();
        let rows = if matches!(ty, Type::Rows(_)) { self.context.key.rows_of(domain) } else { 1 };
        self.buffers.push(Buffer { ty, place: Place::Arena(0), device: self.device, rows, value: None });
        BufferId(self.buffers.len() - 1)
    }

    /// Gives the launch a new buffer in the arena, which holds no value of the graph.
    pub fn fresh<T: Typed>(&mut self, ty: T, domain: Domain, access: Access) -> Operand<T> {
        let buffer = self.scratch(ty, domain);
        self.operand(buffer, access)
    }

    /// Words that are zero when the launch starts, and that it must leave so.
    pub fn counters(&mut self, words: Words) -> Operand<Words> {
        self.fixed(Place::Counters, words, Access::Scratch)
    }

    /// The operand through which the launch that is being built stores a value, if it does.
    pub fn stored_by_this_launch(&self, value: Read) -> Option<Operand<RowType>> {
        let buffer = self.stored(value)?;
        let mut arguments = self.next.args.iter().zip(&self.next.params);
        arguments.position(|(&arg, param)| arg == buffer && param.access == Access::Write).map(Operand::new)
    }

    /// Gives the launch a buffer, unless it has it with this access already.
    pub fn operand<T: Typed>(&mut self, buffer: BufferId, access: Access) -> Operand<T> {
        let Arguments { params, args, .. } = &self.next;
        match args.iter().zip(params).position(|(&arg, param)| arg == buffer && param.access == access) {
            Some(known) => Operand::new(known),
            None => self.new_operand(buffer, access, 0),
        }
    }

    /// `start` is that of an [`Access::ReadPart`].
    pub fn new_operand<T: Typed>(&mut self, buffer: BufferId, access: Access, start: usize) -> Operand<T> {
        self.next.params.push(Param { ty: self.buffers[buffer].ty, access });
        self.next.args.push(buffer);
        self.next.starts.push(start);
        Operand::new(self.next.params.len() - 1)
    }

    /// The buffer that the launch gives an operand.
    pub fn arg<T>(&self, operand: Operand<T>) -> BufferId {
        self.next.args[operand.param]
    }

    /// An operand outside the arena.
    pub fn fixed<T: Typed>(&mut self, place: Place, ty: T, access: Access) -> Operand<T> {
        let ty = ty.into();
        let buffer = *self.fixed.entry((place, ty, self.device)).or_insert_with(|| {
            self.buffers.push(Buffer { ty, place, device: self.device, rows: 1, value: None });
            BufferId(self.buffers.len() - 1)
        });
        self.operand(buffer, access)
    }

    pub fn weight(&mut self, tensor: TensorId, access: Access) -> Operand<Matrix> {
        self.fixed(Place::Weight(tensor), self.context.matrix(tensor), access)
    }

    pub fn constant(&mut self, node: NodeId) -> Operand<Constant> {
        self.fixed(Place::Constant(node), Constant(self.context.graph[node].len), Access::Read)
    }

    pub fn cache(&mut self, cache: CacheId, access: Access) -> Operand<CacheShape> {
        self.fixed(Place::Cache(cache), self.context.options.cache_shape(self.context.graph, cache), access)
    }

    pub fn state(&mut self, state: StateId) -> Operand<State> {
        self.fixed(Place::State(state), self.context.graph.states[state], Access::Update)
    }

    /// The buffer in which this device has a value.
    pub fn stored(&self, value: Read) -> Option<BufferId> {
        self.stored.get(&(value, self.device)).copied()
    }

    /// The buffer in which the first device that has a value has it.
    pub fn stored_anywhere(&self, value: Read) -> Option<BufferId> {
        (0..self.context.devices.len()).find_map(|device| self.stored.get(&(value, DeviceId(device))).copied())
    }

    /// If this device lacks the value, a launch that brings it goes before the one that is being built.
    pub fn read(&mut self, value: Read) -> Operand<RowType> {
        if self.stored(value).is_none() {
            let unfinished = std::mem::take(&mut self.next);
            self.bring(value);
            self.next = unfinished;
        }
        self.operand(self.stored[&(value, self.device)], Access::Read)
    }

    /// Makes a value available on this device. If the sender cannot store it in the wanted encoding, it sends f32, and this
    /// device converts that.
    fn bring(&mut self, value: Read) {
        let domain = self.context.domain(value.node);
        let work = match self.sender(value) {
            Some(from) => {
                let to = self.scratch(value.ty, domain);
                self.stored.insert((value, self.device), to);
                let input = self.operand(from, Access::Read);
                Work::Transfer(Transfer { input, output: self.operand(to, Access::Write) })
            }
            None => {
                assert_eq!(value.ty.encoding, Encoding::Int8, "an earlier launch has stored every other encoding");
                Work::Rows(self.copy_program(value))
            }
        };
        self.launch(work, domain, Vec::new(), None);
    }

    /// The buffer from which this device takes a value. It may first have to be brought to the card before this one.
    fn sender(&mut self, value: Read) -> Option<BufferId> {
        let first = self.stored_anywhere(value)?;
        let cards = self.context.options.placement.cards.count();
        let Some(relay) = flow::relay(self.buffers[first].device, self.device, cards) else { return Some(first) };
        let own = std::mem::replace(&mut self.device, relay);
        if self.stored(value).is_none() {
            self.bring(value);
        }
        let relayed = self.stored(value);
        self.device = own;
        relayed
    }

    /// A new buffer for a value.
    pub fn write(&mut self, value: Read) -> Operand<RowType> {
        let buffer = self.scratch(value.ty, self.context.domain(value.node));
        self.buffers[buffer].value = Some(value.node);
        self.stored.insert((value, self.device), buffer);
        self.operand(buffer, Access::Write)
    }

    /// Ends the launch that is being built. It counts to the layer of `anchor`, or else to that of the launch above.
    pub fn launch(&mut self, work: Work, domain: Domain, nodes: Vec<NodeId>, anchor: Option<NodeId>) {
        let Arguments { params, args, starts } = std::mem::take(&mut self.next);
        let kernel = self.kernel_id(Kernel { work, params, domain, rows: self.context.key.rows_of(domain) });
        let layer = match anchor {
            Some(anchor) => self.context.graph.layer_of(anchor),
            None => self.launches.last().and_then(|above| above.layer),
        };
        self.launches.push(Launch { kernel, device: self.device, args, starts, overlaps: false, nodes, layer });
    }

    fn kernel_id(&mut self, kernel: Kernel) -> KernelId {
        let backend = self.backend().name.as_str();
        *self.kernel_ids.entry((backend, kernel)).or_insert_with_key(|(_, kernel)| {
            self.builds.push((self.build)(self.device, kernel));
            self.kernels.push(kernel.clone());
            KernelId(self.kernels.len() - 1)
        })
    }
}
