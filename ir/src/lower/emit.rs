//! Turns ordered units into kernels, buffers and launches.

use std::collections::{BTreeSet, HashMap};
use std::mem::take;

use super::{Class, Context, FEW_ROWS, Products, Rows, Unit};
use crate::drafter::Scores;
use crate::graph::Op;
use crate::op::RowOp;
use crate::tape::{
    Access, Attend, Buffer, Build, Domain, Encoding, Input, Instruction, Kernel, Launch, Matmul, Param, Part, Place,
    Routing, RowProgram, RowType, Source, Store, Tape, Type, Work,
};
use crate::{BufferId, CacheId, KernelId, NodeId, StateId};

/// Blocks that one row's attention should spread over to fill a GPU, and the keys that a block takes at a time.
const ATTENTION_BLOCKS: usize = 256;
const ATTENTION_KEYS: usize = 64;
const DELTA_CHUNK: usize = 16;

pub(super) fn tape(context: &Context, units: &[Unit], build: &dyn Fn(&Kernel) -> Build) -> Tape {
    let mut emitter = Emitter {
        context,
        needs: needs(context, units),
        buffers: Vec::new(),
        kernels: HashMap::new(),
        launches: Vec::new(),
        values: HashMap::new(),
        fixed: HashMap::new(),
        tasks: HashMap::new(),
        params: Vec::new(),
        args: Vec::new(),
        starts: Vec::new(),
        last_may_overlap: false,
        on_host: false,
    };
    for unit in units {
        emitter.on_host = if let Unit::Rows(rows) = unit { rows.on_host } else { context.on_host[unit.nodes()[0].0] };
        match unit {
            Unit::Rows(rows) => {
                let program = emitter.rows(rows).program;
                emitter.launch(Work::Rows(program), rows.domain, unit.nodes(), rows.members.last());
            }
            Unit::Products(products) if context.uses_library(products.parts[0]) => {
                products.parts.iter().for_each(|&part| emitter.gemm(part))
            }
            Unit::Products(products) => emitter.matmul(products, unit.nodes()),
            Unit::Single(node) => emitter.single(*node),
        }
    }
    let [logits, tokens] = emitter.sample();
    let stored =
        |id: &NodeId| [false, true].iter().find_map(|&side| emitter.values.get(&(*id, emitter.f32(*id), side)));
    let hidden = context.graph.hidden.iter().filter(|_| context.key.hidden).filter_map(stored).copied().collect();

    // Work from outside the layers that is scheduled among them counts to the layer that it interrupts.
    let last_in_a_layer = emitter.launches.iter().rposition(|launch| launch.layer.is_some()).unwrap_or(0);
    for at in 1..last_in_a_layer {
        emitter.launches[at].layer = emitter.launches[at].layer.or(emitter.launches[at - 1].layer);
    }

    let mut kernels = Vec::from_iter(emitter.kernels);
    kernels.sort_by_key(|kernel| kernel.1);
    let kernels: Vec<_> = kernels.into_iter().map(|kernel| kernel.0).collect();
    let builds = kernels.iter().map(build).collect();
    let Emitter { buffers, launches, .. } = Emitter { kernels: HashMap::new(), ..emitter };
    Tape {
        target: context.options.target,
        key: context.key,
        arena_bytes: 0,
        buffers,
        kernels,
        builds,
        launches,
        logits,
        tokens,
        hidden,
    }
}

/// The forms in which each value is read by a launch other than the one that computes it.
fn needs(context: &Context, units: &[Unit]) -> HashMap<NodeId, BTreeSet<RowType>> {
    let graph = context.graph;
    let mut needs = HashMap::<NodeId, BTreeSet<RowType>>::new();
    let mut need = |id: NodeId, form: Option<RowType>| {
        _ = needs.entry(id).or_default().insert(form.unwrap_or(RowType::f32(graph[id].len)))
    };
    for unit in units {
        let nodes = unit.nodes();
        for &id in &nodes {
            match context.class(id) {
                Class::Heavy => context
                    .reads(id)
                    .into_iter()
                    .filter(|read| !nodes.contains(&read.0))
                    .for_each(|(input, form)| need(input, Some(form))),
                _ => context.origins(id).filter(|origin| !nodes.contains(origin)).for_each(|origin| need(origin, None)),
            }
        }
        if let Unit::Rows(rows) = unit {
            rows.copies
                .iter()
                .filter_map(|copy| context.origin(copy.0))
                .filter(|origin| !nodes.contains(origin))
                .for_each(|origin| need(origin, None));
        }
    }
    context.outputs().for_each(|id| need(id, None));
    needs
}

struct Emitter<'a> {
    context: &'a Context<'a>,
    needs: HashMap<NodeId, BTreeSet<RowType>>,
    buffers: Vec<Buffer>,
    kernels: HashMap<Kernel, KernelId>,
    launches: Vec<Launch>,
    /// Where each stored value is, on each device that has it.
    values: HashMap<(NodeId, RowType, bool), BufferId>,
    /// The buffers outside the arena.
    fixed: HashMap<(Place, Type, bool), BufferId>,
    /// The grouping of each set of expert ids.
    tasks: HashMap<(NodeId, Domain, usize), BufferId>,
    /// The launch that is being built.
    params: Vec<Param>,
    args: Vec<BufferId>,
    starts: Vec<usize>,
    /// Whether the last launch was a kernel of ours, which a launch may overlap.
    last_may_overlap: bool,
    /// Whether the host runs the launch that is being built.
    on_host: bool,
}

/// A row program, with the value that stands for each node.
#[derive(Default)]
struct Code {
    program: RowProgram,
    values: HashMap<NodeId, usize>,
}

impl Code {
    fn push(&mut self, id: NodeId, source: Source, operands: Vec<usize>, len: usize) -> usize {
        self.program.values.push(Instruction { source, operands, len });
        *self.values.entry(id).or_insert(self.program.values.len() - 1)
    }
}

impl Emitter<'_> {
    fn f32(&self, id: NodeId) -> RowType {
        RowType::f32(self.context.graph[id].len)
    }

    fn scratch(&mut self, ty: Type, domain: Domain, value: Option<NodeId>) -> BufferId {
        let rows = if matches!(ty, Type::Rows(_)) { self.context.key.rows_of(domain) } else { 1 };
        self.buffers.push(Buffer { ty, place: Place::Arena(0), on_host: self.on_host, rows, value });
        BufferId(self.buffers.len() - 1)
    }

    fn param(&mut self, buffer: BufferId, access: Access) -> usize {
        let known =
            self.args.iter().zip(&self.params).position(|(&arg, param)| (arg, param.access) == (buffer, access));
        known.unwrap_or_else(|| self.new_param(buffer, access, 0))
    }

    fn new_param(&mut self, buffer: BufferId, access: Access, start: usize) -> usize {
        self.params.push(Param { ty: self.buffers[buffer].ty, access });
        self.args.push(buffer);
        self.starts.push(start);
        self.params.len() - 1
    }

    /// The buffer of which a node is one run of floats, and where that starts.
    fn part(&self, code: &Code, id: NodeId) -> Option<(BufferId, usize)> {
        let node = &self.context.graph[id];
        let Op::Row(RowOp::View(view)) = &node.op else { return None };
        let whole = node.inputs[0];
        // What this launch writes, it cannot load.
        let buffer = *self.values.get(&(whole, self.f32(whole), self.on_host))?;
        (view.is_contiguous() && !code.values.contains_key(&whole)).then_some((buffer, view.offset))
    }

    fn fixed(&mut self, place: Place, ty: Type, access: Access) -> usize {
        let buffer = *self.fixed.entry((place, ty, self.on_host)).or_insert_with(|| {
            self.buffers.push(Buffer { ty, place, on_host: self.on_host, rows: 1, value: None });
            BufferId(self.buffers.len() - 1)
        });
        self.param(buffer, access)
    }

    fn weight(&mut self, id: NodeId, access: Access) -> usize {
        self.fixed(Place::Weight(self.context.tensor(id)), Type::Matrix(self.context.matrix(id)), access)
    }

    fn cache(&mut self, cache: CacheId, access: Access) -> usize {
        self.fixed(
            Place::Cache(cache),
            Type::Cache(self.context.options.cache_shape(self.context.graph, cache)),
            access,
        )
    }

    fn state(&mut self, state: StateId) -> usize {
        self.fixed(Place::State(state), Type::State(self.context.graph.states[state]), Access::Update)
    }

    fn read(&mut self, (id, form): (NodeId, RowType)) -> usize {
        if !self.values.contains_key(&(id, form, self.on_host)) {
            let unfinished = (take(&mut self.params), take(&mut self.args), take(&mut self.starts));
            self.fetch(id, form);
            (self.params, self.args, self.starts) = unfinished;
        }
        self.param(self.values[&(id, form, self.on_host)], Access::Read)
    }

    /// Brings a value from the other device. What a GPU cannot encode comes as f32.
    fn fetch(&mut self, id: NodeId, form: RowType) {
        let domain = self.context.domain(id);
        let work = match self.values.get(&(id, form, !self.on_host)).copied() {
            Some(from) => {
                let to = self.scratch(Type::Rows(form), domain, None);
                self.values.insert((id, form, self.on_host), to);
                Work::Transfer { input: self.param(from, Access::Read), output: self.param(to, Access::Write) }
            }
            None => {
                assert_eq!(form.encoding, Encoding::Int8, "an earlier launch has stored every other form");
                let mut code = Code::default();
                self.store(&mut code, id, form);
                Work::Rows(code.program)
            }
        };
        self.launch(work, domain, Vec::new(), None);
    }

    /// Gives the buffers of the logits and the tokens.
    fn sample(&mut self) -> [BufferId; 2] {
        let Scores { logits: node, ids } = self.context.scores;
        let vocabulary = self.context.graph.vocabulary();
        self.on_host = self.context.on_host[node.0];
        let logits = self.read((node, self.f32(node)));
        let ids = ids.map(|ids| self.read((ids, self.f32(ids))));
        let form = RowType { encoding: Encoding::U32, vectors: 1, width: 1 };
        let buffers = [self.args[logits], self.scratch(Type::Rows(form), Domain::Wanted, None)];
        let sample = Work::Sample { logits, ids, vocabulary, tokens: self.param(buffers[1], Access::Write) };
        self.launch(sample, Domain::Wanted, Vec::new(), Some(&node));
        buffers
    }

    fn write(&mut self, id: NodeId, form: RowType) -> usize {
        let buffer = self.scratch(Type::Rows(form), self.context.domain(id), Some(id));
        self.values.insert((id, form, self.on_host), buffer);
        self.param(buffer, Access::Write)
    }

    /// `anchor` is the node whose layer the launch counts to.
    fn launch(&mut self, work: Work, domain: Domain, nodes: Vec<NodeId>, anchor: Option<&NodeId>) {
        let graph = self.context.graph;
        let params = take(&mut self.params);
        let rows = self.context.key.rows_of(domain);
        let kernel = Kernel { work, params, domain, rows, on_host: self.on_host };
        let may_overlap = kernel.may_overlap(self.context.options.target);
        let overlaps = self.last_may_overlap && may_overlap;
        self.last_may_overlap = may_overlap;
        let next = KernelId(self.kernels.len());
        let layer = anchor.map_or(self.launches.last().and_then(|last| last.layer), |&id| graph.layer_of(id));
        self.launches.push(Launch {
            kernel: *self.kernels.entry(kernel).or_insert(next),
            args: take(&mut self.args),
            starts: take(&mut self.starts),
            overlaps,
            nodes,
            layer,
        });
    }

    /// The value of a node that the program has computed already, or else can load or repeat.
    fn operand(&mut self, code: &mut Code, id: NodeId) -> usize {
        let node = &self.context.graph[id];
        let class = self.context.class(id);
        let param = match (class, self.part(code, id)) {
            _ if code.values.contains_key(&id) => return code.values[&id],
            (Class::Floating, Some((buffer, start))) => self.new_param(buffer, Access::ReadPart, start),
            _ if class == Class::Floating || matches!(node.op, Op::Row(RowOp::Scalar(_))) => {
                return self.compute(code, id);
            }
            (Class::Constant, _) => self.fixed(Place::Constant(id), Type::Constant(node.len), Access::Read),
            _ => self.read((id, self.f32(id))),
        };
        code.push(id, Source::Load(param), Vec::new(), node.len)
    }

    fn compute(&mut self, code: &mut Code, id: NodeId) -> usize {
        let node = &self.context.graph[id];
        let operands: Vec<_> = node.inputs.iter().map(|&input| self.operand(code, input)).collect();
        let source = match &node.op {
            Op::Token => Source::Token,
            Op::Position => Source::Position,
            Op::Ngram(nth) => Source::Fetched(self.context.graph.ngrams[*nth].at),
            Op::Lookup(_) => Source::Lookup(self.weight(id, Access::Read)),
            Op::Row(op) => Source::Op(op.clone()),
            Op::Carried(state) => Source::Carried(self.state(*state)),
            Op::Carry(state) => {
                code.program.stores.push(Store::Carry { value: operands[0], to: self.state(*state) });
                return operands[0];
            }
            Op::CacheWrite(cache) => {
                let to = self.cache(*cache, Access::Write);
                self.buffers[self.args[to]].value = Some(id);
                code.program.stores.push(Store::Cache { keys: operands[0], values: operands[1], to });
                return operands[0];
            }
            op => unreachable!("{op:?} is not row-wise"),
        };
        code.push(id, source, operands, node.len)
    }

    fn store(&mut self, code: &mut Code, id: NodeId, form: RowType) {
        let value = self.operand(code, id);
        let to = self.write(id, form);
        code.program.stores.push(Store::Value { value, to });
    }

    fn members(&mut self, code: &mut Code, members: &[NodeId]) {
        for &id in members {
            self.compute(code, id);
            let gpu = self.context.on_gpu(id);
            let storable = |form: RowType| {
                if gpu && form.encoding == Encoding::Int8 { RowType::f32(form.elements()) } else { form }
            };
            for form in BTreeSet::from_iter(self.needs.remove(&id).unwrap_or_default().into_iter().map(storable)) {
                self.store(code, id, form);
            }
        }
    }

    fn rows(&mut self, rows: &Rows) -> Code {
        let mut code = Code::default();
        self.members(&mut code, &rows.members);
        rows.copies.iter().for_each(|&(id, form)| self.store(&mut code, id, form));
        code
    }

    fn gemm(&mut self, id: NodeId) {
        let matrix = self.context.matrix(id);
        let domain = self.context.domain(id);
        let mut weight = self.weight(id, Access::Read);
        if matrix.format != crate::format::Format::BF16 {
            let expanded = self.scratch(Type::Expanded { rows: matrix.rows, columns: matrix.columns }, domain, None);
            let output = self.param(expanded, Access::Write);
            self.launch(Work::Expand { weight, output }, domain, Vec::new(), Some(&id));
            weight = self.param(expanded, Access::Read);
        }
        let input = self.read(self.context.reads(id)[0]);
        let output = self.write(id, self.f32(id));
        self.launch(Work::Gemm { input, weight, output }, domain, vec![id], Some(&id));
    }

    fn routing(&mut self, first: NodeId, ids: (NodeId, RowType), batch: usize) -> Routing {
        let context = self.context;
        let chosen = ids.1.width;
        let domain = context.domain(first);
        let experts = context.matrix(first).experts;
        let grouped = context.on_gpu(first) && context.rows(first) > context.options.fused_rows;
        if grouped && !self.tasks.contains_key(&(ids.0, domain, experts)) {
            let tasks =
                self.scratch(Type::Words(Work::task_words(context.rows(first) * chosen, experts, batch)), domain, None);
            let group = Work::Group { ids: self.read(ids), output: self.param(tasks, Access::Write), experts, batch };
            self.launch(group, domain, Vec::new(), Some(&first));
            self.tasks.insert((ids.0, domain, experts), tasks);
        }
        let tasks = grouped.then(|| self.param(self.tasks[&(ids.0, domain, experts)], Access::Read));
        Routing { ids: self.read(ids), chosen, tasks }
    }

    fn matmul(&mut self, products: &Products, nodes: Vec<NodeId>) {
        let context = self.context;
        let first = products.parts[0];
        let reads = context.reads(first);
        let gpu = context.on_gpu(first);
        let batch =
            if gpu { context.rows(first).next_power_of_two().clamp(8, 2 * FEW_ROWS) } else { context.rows(first) };
        let routing = reads.get(1).map(|&ids| self.routing(first, ids, batch));
        let input = match &products.prologue {
            Some(rows) => {
                let code = self.rows(rows);
                Input::Prologue { value: code.values[&reads[0].0], program: code.program }
            }
            None => Input::Param(self.read(reads[0])),
        };
        // Which expert to read is known only after the wait.
        let access = if gpu && routing.is_none() { Access::ReadEarly } else { Access::Read };
        let plain = products.epilogue.is_empty();
        let part = |&id: &NodeId| Part {
            weight: self.weight(id, access),
            output: plain.then(|| self.write(id, self.f32(id))),
        };
        let parts = products.parts.iter().map(part).collect();
        let epilogue = (!plain).then(|| {
            let mut code = Code::default();
            for (part, &id) in products.parts.iter().enumerate() {
                code.push(id, Source::Product(part), Vec::new(), context.graph[id].len);
                if self.needs.contains_key(&id) {
                    self.store(&mut code, id, self.f32(id));
                }
            }
            self.members(&mut code, &products.epilogue);
            code.program
        });
        self.launch(
            Work::Matmul(Matmul { input, parts, routing, epilogue, batch }),
            context.domain(first),
            nodes,
            Some(&first),
        );
    }

    fn single(&mut self, id: NodeId) {
        let context = self.context;
        let node = &self.context.graph[id];
        let reads = Vec::from_iter(context.reads(id).into_iter().map(|value| self.read(value)));
        let output = self.write(id, context.writes(id));

        let work = match node.op {
            Op::Conv(history) => {
                let state = self.state(history);
                let weights = node.inputs[1];
                Work::Conv {
                    input: reads[0],
                    weights: self.fixed(
                        Place::Constant(weights),
                        Type::Constant(context.graph[weights].len),
                        Access::Read,
                    ),
                    state,
                    output,
                }
            }
            Op::DeltaRule(matrices) => {
                let chunk = if context.on_gpu(id) && !context.uses_few_row_kernels(id) { DELTA_CHUNK } else { 1 };
                Work::DeltaRule {
                    inputs: std::array::from_fn(|nth| reads[nth]),
                    state: self.state(matrices),
                    output,
                    chunk,
                }
            }
            Op::ChooseKeys { cache, group, count } => {
                Work::ChooseKeys { queries: reads[0], cache: self.cache(cache, Access::Read), output, group, count }
            }
            _ => self.attend(id, &reads, output),
        };
        self.launch(work, context.domain(id), vec![id], Some(&id));
    }

    fn attend(&mut self, id: NodeId, reads: &[usize], output: usize) -> Work {
        let context = self.context;
        let domain = self.context.domain(id);
        let Op::Attend { cache, heads, scale, window, ahead } = context.graph[id].op else {
            unreachable!("the unit holds an attention")
        };
        let shape = context.options.cache_shape(context.graph, cache);
        let split = context.on_gpu(id) && context.uses_few_row_kernels(id);
        let useful = window.map_or(usize::MAX, |window| window.div_ceil(ATTENTION_KEYS) + 1);
        let splits = if split {
            (ATTENTION_BLOCKS / shape.heads).min(context.options.attention_splits).min(useful).max(1)
        } else {
            1
        };
        let cache = self.cache(cache, Access::Read);
        let partials = split.then(|| {
            let sums =
                self.scratch(Type::Rows(RowType::f32(heads * splits * (shape.padded_value_width() + 2))), domain, None);
            (
                self.param(sums, Access::Scratch),
                self.fixed(Place::Counters, Type::Words(context.rows(id) * heads), Access::Scratch),
            )
        });
        Work::Attend(Attend {
            queries: reads[0],
            cache,
            output,
            scale,
            window,
            ahead,
            only: reads.get(1).copied(),
            splits,
            partials,
        })
    }
}
