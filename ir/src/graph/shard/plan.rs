//! Decides what each rank computes of each node.
//!
//! A matrix whose whole result is needed is cut by columns, so each rank needs only a part of its input. That demand goes
//! back through the graph, as far as the matrices that can meet it with some of their rows. It finds heads, recurrent heads and
//! an MLP's columns without knowing what those are.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::cut::{Cut, Runs, Shares};
use super::pieces::{self, How, Piece, Wanted};
use super::sums::Sums;
use super::tensors::column_unit;
use crate::format::Format;
use crate::graph::{Graph, Op};
use crate::id::{CacheId, NodeId, TensorId};
use crate::primitive::RowOp;

/// A cut is worth a collective if it has one in so many of a layer's multiplications, or one in so many of its weights.
const WORTH_A_COLLECTIVE: Load = Load { products: 10, weights: 20 };
/// A view that every rank needs, of at most one in so many of a node's elements, does not keep that node from being cut.
const SMALL_VIEW: usize = 4;

/// What some matrices cost.
#[derive(Clone, Copy, Default)]
struct Load {
    /// The multiplications for one row.
    products: usize,
    weights: usize,
}

/// What the ranks compute of one node.
pub(super) enum Form {
    Dead,
    /// Each rank computes all of it, or a term of it: see [`Sums`].
    Whole,
    Piece(Piece),
    /// A `Linear` by some columns of its matrix, which gives each rank a term of the result.
    Columns(Shares),
    /// A `Lookup` in some rows of its table. The other ranks' terms are zero.
    Rows(Shares),
}

/// The plan for one graph.
pub(super) struct Plan {
    pub forms: Vec<Form>,
    /// For each node, what it needs of its inputs.
    pub wants: Vec<Vec<Wanted>>,
    /// The heads that each rank keeps of each cache.
    pub kv_heads: Vec<Cut>,
    pub sums: Sums,
    /// The products that could be cut, were that worth a collective.
    pub too_small: HashSet<NodeId>,
}

/// What its users need of a node.
#[derive(Clone)]
enum Demand {
    Nothing,
    /// Sorted.
    Part(Cut),
    All,
}

impl Demand {
    fn add(&mut self, wanted: &Wanted) {
        *self = match (&*self, wanted) {
            (Demand::All, _) | (_, None) => Demand::All,
            (Demand::Nothing, Some(cut)) => Demand::Part(cut.units(1)),
            (Demand::Part(earlier), Some(cut)) => Demand::Part(earlier.union(cut)),
        };
    }
}

/// What stays the same while plans are tried.
pub(super) struct Planner<'a> {
    graph: &'a Graph,
    formats: &'a [Format],
    ranks: usize,
    /// The tables that have a row for each token.
    vocabularies: BTreeSet<TensorId>,
    /// The nodes that the sampler or the host reads.
    outputs: HashSet<NodeId>,
}

impl<'a> Planner<'a> {
    pub fn new(graph: &'a Graph, formats: &'a [Format], ranks: usize) -> Self {
        let is_by_token = |id: NodeId| {
            let recipe = graph.recipe(graph[id].inputs[0]);
            recipe.iter().any(|&from| graph[from].op == Op::Token)
                && !recipe.iter().any(|&from| graph[from].op.is_heavy())
        };
        let table_of = |id: NodeId| match graph[id].op {
            Op::Lookup(table) if is_by_token(id) => Some(table),
            _ => None,
        };
        let vocabularies = graph.ids().filter_map(table_of).collect();
        let scores = [false, true].map(|draft| graph.scores(draft));
        let mut outputs =
            HashSet::from_iter(scores.iter().flat_map(|scores| [scores.logits].into_iter().chain(scores.ids)));
        outputs.extend(graph.drafter.as_ref().and_then(|drafter| drafter.logits_apart));
        outputs.extend(&graph.hidden);
        Self { graph, formats, ranks, vocabularies, outputs }
    }

    /// Cuts all that can be cut, and then gives up the cuts that are not worth their collectives.
    pub fn plan(&self) -> Plan {
        let mut too_small = HashSet::new();
        loop {
            let plan = self.plan_without(too_small);
            let given_up = self.unprofitable(&plan);
            if given_up.is_empty() {
                return plan;
            }
            too_small = plan.too_small;
            too_small.extend(given_up);
        }
    }

    /// A cache has the heads that any reader needs, and each reader then runs all that it has. So this repeats until they agree.
    fn plan_without(&self, too_small: HashSet<NodeId>) -> Plan {
        let mut read_heads = vec![Cut::all(0, self.ranks); self.graph.caches.len()];
        loop {
            let before = read_heads.clone();
            let (forms, wants): (Vec<_>, Vec<_>) = self.backwards(&too_small, &mut read_heads).into_iter().unzip();
            if read_heads == before {
                let kv_heads = (0..read_heads.len()).map(|cache| self.kv_heads(CacheId(cache), &read_heads)).collect();
                let sums = Sums::new(self.graph, &forms, &self.outputs);
                return Plan { forms, wants, kv_heads, sums, too_small };
            }
        }
    }

    fn kv_heads(&self, cache: CacheId, read_heads: &[Cut]) -> Cut {
        let all = self.graph.caches[cache].heads;
        let read = &read_heads[cache.0];
        if read.count() == 0 { Cut::all(all, self.ranks) } else { read.evened(all) }
    }

    /// Each rank scores a share of the vocabulary. A drafter that scores only some tokens scores them all on each.
    fn first_demands(&self) -> Vec<Demand> {
        let graph = self.graph;
        let mut demands = vec![Demand::Nothing; graph.node_count()];
        let scores = [false, true].map(|draft| graph.scores(draft));
        let of_all_tokens = scores.iter().filter(|scores| scores.ids.is_none() && graph.encodes.is_none());
        let apart = graph.drafter.as_ref().and_then(|drafter| drafter.logits_apart);
        for logits in of_all_tokens.map(|scores| scores.logits).chain(apart) {
            demands[logits.0] = Demand::Part(Shares::even(graph[logits].len, 1, self.ranks).cut());
        }
        demands
    }

    /// Gives each node its form, from the last to the first.
    fn backwards(&self, too_small: &HashSet<NodeId>, read_heads: &mut [Cut]) -> Vec<(Form, Vec<Wanted>)> {
        let graph = self.graph;
        let mut demands = self.first_demands();
        let mut decided = Vec::new();
        for id in graph.ids().rev() {
            let node = &graph[id];
            let demand = match std::mem::replace(&mut demands[id.0], Demand::Nothing) {
                // An output can be gathered, so it changes no plan unless some of it would be on no rank.
                Demand::Part(cut) if !node.constant && (!self.outputs.contains(&id) || cut.covers(node.len)) => {
                    Some(cut)
                }
                Demand::Nothing if !self.outputs.contains(&id) && !node.op.writes_state() => {
                    decided.push((Form::Dead, Vec::new()));
                    continue;
                }
                _ => None,
            };
            let piece = self.piece(id, demand, read_heads);
            let form = piece.map_or_else(|| self.uncut(id, too_small), Form::Piece);
            let wants = self.wants(id, &form, read_heads);
            for (input, wanted) in node.inputs.iter().zip(&wants) {
                demands[input.0].add(wanted);
            }
            decided.push((form, wants));
        }
        decided.reverse();
        decided
    }

    /// It also notes the heads that the node reads of a cache.
    fn piece(&self, id: NodeId, demand: Option<Cut>, read_heads: &mut [Cut]) -> Option<Piece> {
        let graph = self.graph;
        let demand = demand.filter(|cut| cut.count() > 0);
        let cache = match &graph[id].op {
            Op::Attend(attention) => attention.cache,
            Op::ChooseKeys(choice) => choice.cache,
            _ => return pieces::piece(graph, id, &demand?, None),
        };
        let all = graph.caches[cache].heads;
        if let (Op::Attend(attention), Some(demand)) = (&graph[id].op, demand) {
            let needed = pieces::heads_of(graph, attention, &demand).units(attention.heads / all);
            read_heads[cache.0] = read_heads[cache.0].union(&needed);
            if let Some(piece) = pieces::piece(graph, id, &demand, Some(&self.kv_heads(cache, read_heads))) {
                return Some(piece);
            }
        }
        read_heads[cache.0] = Cut::all(all, self.ranks);
        None
    }

    /// The form of a node whose whole result is needed.
    fn uncut(&self, id: NodeId, too_small: &HashSet<NodeId>) -> Form {
        match self.graph[id].op {
            Op::Linear(matrix) if !too_small.contains(&id) => {
                let tensor = &self.graph.tensors[matrix];
                let unit = column_unit(self.formats[matrix.0], tensor.columns());
                unit.map_or(Form::Whole, |unit| Form::Columns(Shares::even(tensor.columns() / unit, unit, self.ranks)))
            }
            Op::Lookup(table) if self.vocabularies.contains(&table) => {
                Form::Rows(Shares::even(self.graph.tensors[table].rows(), 1, self.ranks))
            }
            _ => Form::Whole,
        }
    }

    fn wants(&self, id: NodeId, form: &Form, read_heads: &[Cut]) -> Vec<Wanted> {
        let graph = self.graph;
        let node = &graph[id];
        let wants = match (form, &node.op) {
            (Form::Piece(piece), _) => piece.inputs.clone(),
            (Form::Columns(shares), &Op::Linear(matrix)) => {
                pieces::columns(graph, id, &shares.cut(), graph.tensors[matrix].columns())
            }
            // A packed projection's single head of keys is such a view.
            (_, Op::Row(RowOp::View(view))) if SMALL_VIEW * node.len <= graph[node.inputs[0]].len => {
                let sources = Runs::from_iter((0..node.len).map(|at| view.source(at)).map(|index| index..index + 1));
                vec![Some(Cut(vec![sources; self.ranks]))]
            }
            (_, &Op::CacheWrite(cache)) => {
                pieces::written(graph, id, &self.kv_heads(cache, read_heads), graph.caches[cache].heads)
            }
            _ => vec![None; node.inputs.len()],
        };
        let is_part = |cut: &Cut, input: NodeId| *cut != Cut::all(graph[input].len, self.ranks);
        wants.into_iter().zip(&node.inputs).map(|(wanted, &input)| wanted.filter(|cut| is_part(cut, input))).collect()
    }

    /// Of the `Linear`s among these nodes.
    fn load(&self, nodes: impl IntoIterator<Item = NodeId>) -> Load {
        let mut load = Load::default();
        for id in nodes {
            let Op::Linear(matrix) = self.graph[id].op else { continue };
            let matrix = &self.graph.tensors[matrix];
            load.products += self.graph[id].len * matrix.columns();
            load.weights += matrix.rows() * matrix.columns();
        }
        load
    }

    /// The products by columns whose collective spares too little. One that lets a cache or a recurrence be cut always stays.
    fn unprofitable(&self, plan: &Plan) -> Vec<NodeId> {
        let graph = self.graph;
        let in_layers = graph.ids().filter(|&id| graph.layer_of(id).is_some() && !graph.is_drafters(id));
        let of_all_layers = self.load(in_layers);
        let layers = graph.layer_ends().len().max(1);

        let mut by_collective = HashMap::<NodeId, Vec<NodeId>>::new();
        for id in graph.ids().filter(|id| matches!(plan.forms[id.0], Form::Columns(_))) {
            by_collective.entry(plan.sums.reduced_at(id)).or_default().push(id);
        }
        let is_profitable = |sinks: &[NodeId]| {
            let cut = self.cut_for(plan, sinks);
            let keeps_less = |id: &NodeId| match &plan.forms[id.0] {
                Form::Piece(piece) => matches!(piece.how, How::Attend(..) | How::Op(Op::Recurrence(_))),
                _ => false,
            };
            let load = self.load(cut.iter().copied());
            cut.iter().any(keeps_less)
                || load.products * WORTH_A_COLLECTIVE.products >= of_all_layers.products / layers
                || load.weights * WORTH_A_COLLECTIVE.weights >= of_all_layers.weights / layers
        };
        by_collective.into_values().filter(|sinks| !is_profitable(sinks)).flatten().collect()
    }

    /// These products by columns, and the pieces that lead to them.
    fn cut_for(&self, plan: &Plan, sinks: &[NodeId]) -> HashSet<NodeId> {
        let mut found = HashSet::new();
        let mut open = sinks.to_vec();
        while let Some(id) = open.pop() {
            if found.insert(id) {
                open.extend(self.graph[id].inputs.iter().filter(|input| matches!(plan.forms[input.0], Form::Piece(_))));
            }
        }
        found
    }
}
