//! Expands a drafter into its target's graph, and the primitives that reach from one to the other.

use std::collections::{HashMap, VecDeque};

use super::primitives::ARRAY;
use super::value::{Array, Data, Value};
use super::{Expander, Facts, Outcome};
use crate::diagnostic::Report;
use crate::drafter::{Drafter, Drafts};
use crate::graph::{Cache, Graph, Op, State};
use crate::limits::{CONTEXT, TENTATIVE};
use crate::syntax::expr::Expr;
use crate::syntax::{Call, Container, DraftsPart, Primitive, Program};
use crate::{CacheId, NodeId, StateId};

pub(super) struct Drafting<'a> {
    target: &'a Graph,
    /// Whether `follow` has ended.
    in_pass: bool,
    /// The caches that `follow` has written and `steps` has not yet.
    followed: VecDeque<CacheId>,
    carry: Option<(StateId, Vec<usize>)>,
}

/// The target's graph with a drafter in it: a program with a `drafter` field, or any model's. Its config gains `target`.
pub fn link(target: &Graph, program: &Program, container: &Container, facts: &Facts) -> Result<Graph, Report> {
    let mut config = facts.config.clone();
    let width = target.head_input().map(|input| target[input].len);
    config["target"] = serde_json::json!({"vocab": target.vocabulary(), "layers": target.hidden.len(), "width": width});
    let facts = Facts { config: &config, ..*facts };
    let mut expander = Expander::new(program, container, &facts, target.clone());
    expander.check_container();
    let drafts = program.drafter.as_ref().map_or(Ok(Drafts::Model), |part| {
        expander.follow(target, &part.follow);
        expander.drafts(&part.drafts)
    });
    let first_in_pass = expander.graph.node_count();
    if let (Some(scores), Ok(drafts)) = (expander.body(), drafts) {
        let graph = &mut expander.graph;
        let own = target.vocabulary();
        let scored = graph[scores.logits].len;
        let nodes = target.node_count()..graph.node_count();
        let of_target = |id: usize| match graph[NodeId(id)].op {
            Op::Attend { cache, .. } | Op::ChooseKeys { cache, .. } => cache.0 < target.caches.len(),
            _ => false,
        };
        let reads_target = nodes.clone().any(of_target);
        let first_tensor = target.tensors.len();
        (graph.hidden, graph.embedding) = (target.hidden.clone(), target.embedding);
        let drafter = Drafter { drafts, reads_target, nodes, first_in_pass, first_tensor, scores, logits_apart: None };
        graph.drafter = Some(drafter.clone());
        graph.drafter = Some(Drafter { logits_apart: graph.set_logits_apart(target.node_count()), ..drafter });
        if reads_target && (graph.caches.len() > target.caches.len() || matches!(drafts, Drafts::Block { .. })) {
            let fault = "a drafter that reads its target's caches is a `Chain` with no cache of its own";
            expander.fail_at(program.span, fault.into());
        }
        if scores.ids.is_none() && scored != own {
            let fault = format!("{} has a vocabulary of {scored}, but the target's is {own}", facts.origin);
            expander.fail_at(program.span, fault);
        }
    }
    expander.finish()
}

impl<'a> Expander<'a> {
    fn follow(&mut self, target: &'a Graph, calls: &'a [Call]) {
        self.drafting = Some(Drafting { target, in_pass: false, followed: VecDeque::new(), carry: None });
        self.run(calls);
        let followed = (target.caches.len()..self.graph.caches.len()).map(CacheId).collect();
        self.drafting = self.drafting.take().map(|drafting| Drafting { in_pass: true, followed, ..drafting });
        let written = self.node(&Array::scalar(0.0));
        let named = target.cache_names.iter().map(|(name, &cache)| (format!("target.{name}"), Ok((cache, written))));
        self.caches = named.collect();
    }

    fn drafts(&mut self, part: &'a DraftsPart) -> Outcome<Drafts> {
        let tokens = self.graph.token_limit();
        let mut number = |expr: &'a Expr, range: std::ops::RangeInclusive<usize>| {
            let within = |value: &Value| usize::try_from(value.as_int()?).ok().filter(|found| range.contains(found));
            self.typed(expr, &format!("a whole number from {} to {}", range.start(), range.end()), within)
        };
        Ok(match part {
            DraftsPart::Chain { advance, first_key } => Drafts::Chain {
                advance: number(advance, 0..=1)?,
                first_key: first_key.as_ref().map_or(Ok(0), |first| number(first, 0..=1))?,
            },
            DraftsPart::Block { size, fill } => Drafts::Block {
                size: number(size, 2..=CONTEXT)?.min(TENTATIVE),
                fill: number(fill, 0..=tokens - 1)? as u32,
            },
        })
    }

    pub(super) fn is_drafting(&self) -> bool {
        self.drafting.as_ref().is_some_and(|drafting| drafting.in_pass)
    }

    /// Refuses a primitive that has no meaning in this part of a program.
    pub(super) fn check_place(&mut self, primitive: Primitive, at: &Expr) -> Outcome<()> {
        use Primitive::*;
        let fault = match (primitive, self.drafting.as_ref().map(|drafting| drafting.in_pass)) {
            (Tap, None | Some(true)) => "stands only in a drafter's `follow`",
            (Carried, None | Some(false)) => "stands only in a drafter's `steps`",
            (Borrow | Carry, None) => "stands only in a drafter",
            (Logits, Some(false)) => "cannot stand in `follow`",
            (Conv | DeltaRule, Some(true)) => "cannot stand in a drafter's `steps`, which see only some of the tokens",
            _ => return Ok(()),
        };
        Err(self.fail_at(at.span, format!("`{}` {fault}", primitive.name())))
    }

    /// A new cache or, in a drafter's `steps`, the next of those that `follow` keeps up to date.
    pub(super) fn cache_for(&mut self, cache: Cache, at: &Expr) -> Outcome<CacheId> {
        let Some(drafting) = self.drafting.as_mut().filter(|drafting| drafting.in_pass) else {
            self.graph.caches.push(cache);
            return Ok(CacheId(self.graph.caches.len() - 1));
        };
        let alike = |id: &CacheId| Cache { window: cache.window, ..self.graph.caches[*id] } == cache;
        let fault = "each write in a drafter's `steps` continues the next one in `follow`, which must have its shape";
        drafting.followed.pop_front().filter(alike).ok_or_else(|| self.fail_at(at.span, fault.into()))
    }

    fn target(&self) -> &'a Graph {
        self.drafting.as_ref().expect("the primitive's place has been checked").target
    }

    fn whole(&self, id: NodeId) -> Array {
        Array { shape: vec![self.graph[id].len], data: Data::Node(id), copies: 1, below: None }
    }

    fn head_input(&mut self, at: &Expr) -> Outcome<NodeId> {
        self.target().head_input().ok_or_else(|| self.fail_at(at.span, "the target has no head".into()))
    }

    pub(super) fn tap(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let hidden = &self.target().hidden;
        let residuals = |value: &Value| {
            let Data::Known(layers) = value.as_array()?.data else { return None };
            let residual = |&layer: &f64| hidden.get(layer as usize).filter(|_| layer >= 0.0 && layer.fract() == 0.0);
            layers.iter().map(|layer| residual(layer).copied()).collect::<Option<Vec<_>>>()
        };
        let expected = format!("layers of the target, which has {}", hidden.len());
        let taps = match self.given(call, "layers", &expected, residuals)? {
            Some(taps) => taps,
            None => vec![self.head_input(at)?],
        };
        taps[1..].iter().try_fold(self.whole(taps[0]), |joined, &next| self.concat(at, &joined, &self.whole(next)))
    }

    pub(super) fn borrow(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let known = |value: &Value| value.as_text().filter(|part| ["embedding", "head"].contains(&part.as_str()));
        let x = self.input(call);
        let part = self.needed(call, "part", "`embedding` or `head`", known);
        let x = x?;
        let part = part?;
        let target = self.target();
        let (from, root) = match part.as_str() {
            "head" => (self.head_input(at)?, Some(target.logits())),
            _ => (self.graph.add(Op::Token, Vec::new(), 1, self.site), target.embedding),
        };
        let Some((root, nodes)) = root.and_then(|root| Some((root, target.function(from, root)?))) else {
            return Err(self.fail_at(at.span, format!("the target's {part} is not a function of one row")));
        };
        if x.len() != target[from].len {
            let fault = format!("the target's {part} takes a width of {}, not {}", target[from].len, x.len());
            return Err(self.fail_at(at.span, fault));
        }
        let mut copies = HashMap::from([(from, self.node(&x))]);
        for id in nodes {
            let inputs = target[id].inputs.iter().map(|input| *copies.get(input).unwrap_or(input)).collect();
            copies.insert(id, self.graph.add(target[id].op.clone(), inputs, target[id].len, self.site));
        }
        Ok(self.whole(*copies.get(&root).unwrap_or(&root)))
    }

    fn carry_state(&self) -> Option<(StateId, Vec<usize>)> {
        self.drafting.as_ref()?.carry.clone()
    }

    pub(super) fn carry(&mut self, call: &'a Call, at: &Expr) -> Outcome<()> {
        let x = self.input(call)?;
        let (state, shape) = self
            .carry_state()
            .unwrap_or_else(|| (self.state(State::History { width: x.len(), taps: 2, dilation: 1 }), x.shape.clone()));
        if shape != x.shape {
            return Err(self.fail_at(at.span, format!("this carries the shape {:?}, but `follow` {shape:?}", x.shape)));
        }
        self.drafting.iter_mut().for_each(|drafting| drafting.carry = Some((state, shape.clone())));
        let input = self.node(&x);
        self.graph.add_apart(Op::Carry(state), vec![input], 0, self.site);
        Ok(())
    }

    pub(super) fn carried(&mut self, at: &Expr) -> Outcome<Array> {
        let (state, shape) =
            self.carry_state().ok_or_else(|| self.fail_at(at.span, "`follow` has no `Carry`".into()))?;
        self.emit(at.span, Op::Carried(state), Vec::new(), shape, 1)
    }

    /// The `ids` of a `Logits` with `len` scores.
    pub(super) fn scored_ids(&mut self, call: &'a Call, len: usize, at: &Expr) -> Outcome<Option<NodeId>> {
        match self.given(call, "ids", ARRAY, Value::as_array)? {
            Some(ids) if !self.is_drafting() || ids.shape != [len] => {
                Err(self.fail_at(at.span, "only a drafter gives `ids`, and then one for each score".into()))
            }
            ids => Ok(ids.map(|ids| self.node(&ids))),
        }
    }
}
