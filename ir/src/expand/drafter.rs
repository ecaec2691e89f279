//! Expands a drafter into its target's graph, and the primitives that reach from one to the other.

use std::collections::{HashMap, VecDeque};

use super::{Expander, Facts};
use crate::diagnostic::Report;
use crate::graph::{Cache, Drafter, Drafts, Graph, Op};
use crate::id::{CacheId, NodeId};
use crate::limits::{CONTEXT, TENTATIVE};
use crate::primitive::expansion::{Section, Written};
use crate::primitive::logits::Scores;
use crate::primitive::lowering::Kept;
use crate::syntax::expr::Expr;
use crate::syntax::{Call, Container, DraftsPart, Program};
use crate::value::{Array, Data, Outcome, Value};

/// What the expander knows beside the program, while that is a drafter's.
pub(super) struct Drafting<'a> {
    target: &'a Graph,
    section: Section,
    /// The caches that `follow` has written and `steps` has not yet.
    followed: VecDeque<CacheId>,
}

/// The target's graph with a drafter in it: a program with a `drafter` field, or any model's. Its config gains `target`.
pub fn link(target: &Graph, program: &Program, container: &Container, facts: &Facts) -> Result<Graph, Report> {
    let mut config = facts.config.clone();
    let width = target.head_input().map(|input| target[input].len);
    config["target"] = serde_json::json!({"vocab": target.vocabulary(), "layers": target.hidden.len(), "width": width});
    let facts = Facts { config: &config, ..*facts };
    let mut expander = Expander::new(program, container, &facts, target.clone());
    if program.encodes.is_some() {
        expander.fail_at(program.span, "this program is an encoder, which cannot draft".into());
        return expander.finish();
    }
    expander.check_container();
    let drafts = program.drafter.as_ref().map_or(Ok(Drafts::Model), |part| {
        expander.follow(target, &part.follow);
        expander.drafts(&part.drafts)
    });
    let first_in_forward = expander.graph.node_count();
    if let (Some(scores), Ok(drafts)) = (expander.body(), drafts) {
        expander.attach(target, drafts, scores, first_in_forward);
        expander.check_inputs();
    }
    expander.finish()
}

impl<'a> Expander<'a> {
    /// Makes the nodes that follow the target's its drafter.
    fn attach(&mut self, target: &Graph, drafts: Drafts, scores: Scores, first_in_forward: usize) {
        let graph = &mut self.graph;
        let nodes = target.node_count()..graph.node_count();
        let reads_target = nodes.clone().any(|id| match graph[NodeId(id)].op.kept() {
            Kept::ReadsCache(cache) => cache.0 < target.caches.len(),
            _ => false,
        });
        graph.hidden = target.hidden.clone();
        graph.embedding = target.embedding;
        let first_tensor = target.tensors.len();
        let drafter =
            Drafter { drafts, reads_target, nodes, first_in_forward, first_tensor, scores, logits_apart: None };
        graph.drafter = Some(drafter.clone());
        graph.drafter = Some(Drafter { logits_apart: graph.set_logits_apart(target.node_count()), ..drafter });

        let has_own_cache = graph.caches.len() > target.caches.len();
        if reads_target && (has_own_cache || matches!(drafts, Drafts::Block { .. })) {
            let fault = "a drafter that reads its target's caches is a `Chain` with no cache of its own";
            self.fail_at(self.program.span, fault.into());
        }
        let scored = self.graph[scores.logits].len;
        let vocabulary = target.vocabulary();
        if scores.ids.is_none() && scored != vocabulary {
            let fault = format!("{} has a vocabulary of {scored}, but the target's is {vocabulary}", self.facts.origin);
            self.fail_at(self.program.span, fault);
        }
    }

    fn follow(&mut self, target: &'a Graph, calls: &'a [Call]) {
        self.drafting = Some(Drafting { target, section: Section::Follow, followed: VecDeque::new() });
        self.run(calls);
        let followed = (target.caches.len()..self.graph.caches.len()).map(CacheId).collect();
        self.drafting = Some(Drafting { target, section: Section::Draft, followed });
        // The target has written its caches in an earlier forward, so there is no node to wait for.
        let write = self.node(&Array::scalar(0.0));
        let named =
            target.cache_names.iter().map(|(name, &cache)| (format!("target.{name}"), Ok(Written { cache, write })));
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

    pub(super) fn section(&self) -> Section {
        let own = if self.program.encodes.is_some() { Section::Encoder } else { Section::Model };
        self.drafting.as_ref().map_or(own, |drafting| drafting.section)
    }

    /// A new cache or, in a drafter's `steps`, the next of those that `follow` keeps up to date.
    pub(super) fn cache_for(&mut self, cache: Cache, at: &Expr) -> Outcome<CacheId> {
        let Some(drafting) = self.drafting.as_mut().filter(|drafting| drafting.section == Section::Draft) else {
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
        Array::of_node(id, vec![self.graph[id].len], 1)
    }

    fn head_input(&mut self, at: &Expr) -> Outcome<NodeId> {
        self.target().head_input().ok_or_else(|| self.fail_at(at.span, "the target has no head".into()))
    }

    pub(super) fn tap(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let hidden = &self.target().hidden;
        let residuals = |value: &Value| {
            let Data::Known(layers) = value.as_array()?.data else { return None };
            if layers.iter().any(|&layer| layer < 0.0 || layer.fract() != 0.0) {
                return None;
            }
            layers.iter().map(|&layer| hidden.get(layer as usize).copied()).collect::<Option<Vec<_>>>()
        };
        let expected = format!("layers of the target, which has {}", hidden.len());
        let taps = match self.at_call(call, at).arguments().given("layers", &expected, residuals)? {
            Some(taps) => taps,
            None => vec![self.head_input(at)?],
        };
        taps[1..].iter().try_fold(self.whole(taps[0]), |joined, &next| self.concat(at, &joined, &self.whole(next)))
    }

    pub(super) fn borrow(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let known = |value: &Value| value.as_text().filter(|part| ["embedding", "head"].contains(&part.as_str()));
        let x = self.input(call);
        let part = self.at_call(call, at).arguments().needed("part", "`embedding` or `head`", known);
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
}
