//! Runs a program's steps against a checkpoint's config, which leaves a [`Graph`] of primitives.
//!
//! A fault is reported where it is found and leaves a poisoned value. Whatever reads that value fails in silence, and
//! everything else goes on, so that one run reports each independent fault once.

mod array;
mod builtins;
mod calls;
mod control;
mod drafter;
mod encoder;
mod eval;
mod image;
mod primitive;
mod reordering;
mod tensors;
mod written;

use std::collections::{HashMap, HashSet};

pub use drafter::link;
pub use image::{Corner, Filter, ImagePlan, PicturePlan, Size, plan_image};
pub use written::{FileFacts, written};

use crate::diagnostic::{Diagnostic, Report, Span};
use crate::encoder::Sight;
use crate::graph::{Graph, Op, Site};
use crate::id::{SiteId, TensorId};
use crate::limits;
use crate::primitive::carry::Carried;
use crate::primitive::expansion::{Choice, Written};
use crate::primitive::logits::Scores;
use crate::syntax::expr::{Expr, ExprKind, Infix};
use crate::syntax::{Call, Container, Program};
use crate::value::{Array, Outcome, Reported, Value};

/// What a program may ask of a checkpoint.
pub struct Facts<'a> {
    pub config: &'a serde_json::Value,
    /// The file that the config came from.
    pub origin: &'a str,
    /// The context that the user has asked for, if any.
    pub context: Option<usize>,
    /// The tower whose rows a decoder is to take, if any.
    pub sight: Option<&'a Sight>,
    /// Whether to go on past a requirement that does not hold, in order to see what else the program would need.
    pub is_tolerant: bool,
    /// The shape in the file of the tensor with this name in the program.
    pub stored: &'a dyn Fn(&str) -> Option<Vec<usize>>,
    /// Whether the file has both of these tensors, with values that are not the same.
    pub differ: &'a dyn Fn(&str, &str) -> bool,
}

impl<'a> Facts<'a> {
    /// Those of a config that has no weights.
    pub fn of_config(config: &'a serde_json::Value, origin: &'a str) -> Self {
        Self {
            config,
            origin,
            context: None,
            sight: None,
            is_tolerant: false,
            stored: &|_| None,
            differ: &|_, _| false,
        }
    }
}

pub fn expand<'a>(program: &'a Program, container: &'a Container, facts: &'a Facts) -> Result<Graph, Report> {
    let mut expander = Expander::new(program, container, facts, Graph::default());
    if program.drafter.is_some() {
        expander.fail_at(program.span, "this program is a drafter, which runs only beside a target".into());
        return expander.finish();
    }
    expander.check_container();
    expander.graph.encodes = program.encodes.as_ref().and_then(|part| expander.encodes(part).ok());
    expander.graph.sight = facts.sight.cloned();
    expander.graph.logits = expander.body().map(|scores| scores.logits);
    if expander.errors.is_empty() {
        expander.check_inputs();
    }
    if let Some((_, context)) = container.config.iter().find(|entry| entry.0.text == "context") {
        let read = |this: &mut Expander<'a>| this.optional(context, "a number of positions", Value::as_size);
        expander.graph.context = expander.in_container(read).unwrap_or(None);
    }
    expander.graph.context = expander.graph.context.into_iter().chain(expander.graph.regime_end).min();
    let written = expander.caches.drain().filter_map(|(name, written)| Some((name, written.ok()?.cache)));
    expander.graph.cache_names = written.collect();
    expander.finish()
}

/// The names that an expression may use.
#[derive(Clone, Copy, Default, PartialEq)]
enum Sees {
    /// A step or function: its own names alone.
    #[default]
    Locals,
    /// The program's steps: the config's names too.
    Program,
    /// A container's entries: `cfg` as well.
    Container,
}

/// The names that are bound in one step, function or container.
#[derive(Clone, Default)]
struct Frame<'a> {
    locals: HashMap<&'a str, Outcome<Value>>,
    sees: Sees,
    /// What goes before a tensor's name, with its final dot.
    scope: String,
    /// Present inside `Experts`.
    choice: Option<Choice>,
}

/// A program that is being expanded, with the graph and the faults so far.
struct Expander<'a> {
    program: &'a Program,
    container: &'a Container,
    facts: &'a Facts<'a>,
    cfg: Value,
    graph: Graph,
    errors: Vec<Diagnostic>,
    frame: Frame<'a>,
    site: SiteId,
    layer: Option<usize>,
    /// The container's names whose values differ from layer to layer.
    by_layer: HashSet<&'a str>,
    /// The config entries that have been evaluated: for the current layer, if they depend on that.
    entries: HashMap<&'a str, Outcome<Value>>,
    tensors: HashMap<String, TensorId>,
    /// The newest write under each name.
    caches: HashMap<String, Outcome<Written>>,
    carried: Option<Carried>,
    scores: Option<Scores>,
    /// Present while a drafter's own program expands.
    drafting: Option<drafter::Drafting<'a>>,
    /// Calls that are open, and work that has been spent, each against its limit.
    depth: usize,
    work: usize,
}

impl<'a> Expander<'a> {
    /// `graph` is empty, or a target's.
    fn new(program: &'a Program, container: &'a Container, facts: &'a Facts<'a>, mut graph: Graph) -> Self {
        graph.keys_read.clear();
        graph.asked_context = graph.asked_context.or(facts.context);
        let moved = program.sources.put_before(&mut graph.sources);
        graph.sites.iter_mut().for_each(|site| site.span.file += moved);
        graph.sites.push(Site {
            step: "Program".into(),
            span: program.span,
            caller: None,
            layer: None,
            gives: None,
            in_experts: false,
            is_transparent: true,
        });
        Self {
            program,
            container,
            facts,
            cfg: Value::from_config(&container.completed(facts.config), ""),
            site: SiteId(graph.sites.len() - 1),
            graph,
            errors: Vec::new(),
            frame: Frame::default(),
            layer: None,
            by_layer: container.names_by_layer(),
            entries: HashMap::new(),
            tensors: HashMap::new(),
            caches: HashMap::new(),
            carried: None,
            scores: None,
            drafting: None,
            depth: 0,
            work: 0,
        }
    }

    fn finish(self) -> Result<Graph, Report> {
        if self.errors.is_empty() { Ok(self.graph) } else { Err(self.graph.sources.report(&self.errors)) }
    }

    /// Runs calls that start from nothing but the row's token and position.
    fn run(&mut self, calls: &'a [Call]) {
        self.frame = Frame { sees: Sees::Program, ..Frame::default() };
        for (name, op) in [("token", Op::Token), ("position", Op::Position)] {
            let node = self.graph.add(op, Vec::new(), 1, self.site);
            self.frame.locals.insert(name, Ok(Value::Array(Array::of_node(node, Vec::new(), 1))));
        }
        self.calls(calls);
    }

    fn body(&mut self) -> Option<Scores> {
        self.run(&self.program.body);
        if self.scores.is_none() && self.errors.is_empty() {
            let ending = if self.program.encodes.is_some() { "Vector" } else { "Logits" };
            self.fail(Diagnostic::at(self.program.span, format!("this program never reaches `{ending}`")));
        }
        self.scores
    }

    /// Checks the container's requirements that are about the current layer or, outside layers, the others.
    fn check_container(&mut self) {
        for condition in &self.container.require {
            let is_per_layer = condition.names().iter().any(|(name, _)| self.by_layer.contains(name));
            if is_per_layer == self.layer.is_some() {
                _ = self.in_container(|this| this.require(condition));
            }
        }
    }

    fn require(&mut self, condition: &'a Expr) -> Outcome<()> {
        if self.typed(condition, "true or false", Value::as_bool)? {
            return Ok(());
        }
        if self.facts.is_tolerant {
            self.note_unmet(condition);
            return Ok(());
        }
        let message = format!("the program cannot honour {}: this requirement is false", self.facts.origin);
        let mut notes = self.explain(condition);
        // The names in a call say less than its result. A comparison has evaluated both sides already, so neither fails here.
        if let ExprKind::Infix(infix, sides) = &condition.kind
            && !matches!(infix, Infix::And | Infix::Or)
        {
            for side in sides
                .iter()
                .filter(|side| matches!(side.kind, ExprKind::Call(..) | ExprKind::Index(..) | ExprKind::Infix(..)))
            {
                notes.insert(0, format!("`{}` is {}", self.program.sources.text(side.span), self.eval(side)?));
            }
        }
        Err(self.fail(notes.into_iter().fold(Diagnostic::at(condition.span, message), Diagnostic::note)))
    }

    fn note_unmet(&mut self, condition: &Expr) {
        let sources = &self.program.sources;
        let written = format!("`{}` ({})", sources.text(condition.span), sources.place(condition.span));
        if !self.graph.unmet_requirements.iter().any(|unmet| unmet.starts_with(&written)) {
            self.graph.unmet_requirements.push([vec![written], self.explain(condition)].concat().join("; "));
        }
    }

    fn in_frame<T>(&mut self, frame: Frame<'a>, body: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.frame, frame);
        let result = body(self);
        self.frame = outer;
        result
    }

    fn in_container<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        self.in_frame(Frame { sees: Sees::Container, ..Frame::default() }, body)
    }

    /// A frame for a step or function: no names, but the same tensors.
    fn inner_frame(&self) -> Frame<'a> {
        Frame { scope: self.frame.scope.clone(), choice: self.frame.choice, ..Frame::default() }
    }

    fn nested<T>(&mut self, span: Span, body: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        if self.depth == limits::CALL_NESTING {
            return Err(self.give_up(span, format!("calls nest more than {} deep", limits::CALL_NESTING)));
        }
        self.depth += 1;
        let result = body(self);
        self.depth -= 1;
        result
    }

    /// Counts work against the limit. Past it, everything fails at once.
    fn spend(&mut self, span: Span, work: usize) -> Outcome<()> {
        if self.work > limits::WORK {
            return Err(Reported);
        }
        self.work = self.work.saturating_add(work);
        if self.graph.node_count() > limits::NODES {
            return Err(self.give_up(span, format!("the program expands to more than {} nodes", limits::NODES)));
        }
        if self.work > limits::WORK {
            return Err(
                self.give_up(span, format!("expanding the program takes more than {} operations", limits::WORK))
            );
        }
        Ok(())
    }

    fn give_up(&mut self, span: Span, message: String) -> Reported {
        self.work = usize::MAX;
        self.errors.push(Diagnostic::at(span, message));
        Reported
    }

    fn fail(&mut self, error: Diagnostic) -> Reported {
        self.work = self.work.saturating_add(limits::WORK / 10_000).min(self.work.max(limits::WORK));
        let error = if self.frame.sees == Sees::Container { error } else { self.graph.with_callers(error, self.site) };
        self.errors.push(match self.layer {
            Some(layer) => error.note(format!("first in layer {layer}")),
            None => error,
        });
        Reported
    }

    fn fail_at(&mut self, span: Span, message: String) -> Reported {
        self.fail(Diagnostic::at(span, message))
    }

    /// Fails at an expression, with the values of the names in it.
    fn fail_about(&mut self, expr: &Expr, message: String) -> Reported {
        let error = self.explain(expr).into_iter().fold(Diagnostic::at(expr.span, message), Diagnostic::note);
        self.fail(error)
    }

    fn explain(&self, expr: &Expr) -> Vec<String> {
        let Some(value) = self.peek(expr) else {
            let mut notes = Vec::new();
            for note in expr.children().into_iter().flat_map(|child| self.explain(child)) {
                if !notes.contains(&note) {
                    notes.push(note);
                }
            }
            return notes;
        };
        let text = self.program.sources.text(expr.span);
        let entry = self.container.config.iter().find(|entry| entry.0.text == text);
        let is_config_name = self.frame.sees != Sees::Locals && !self.frame.locals.contains_key(text);
        match entry {
            Some((_, from)) if is_config_name => {
                vec![format!("`{text}` is {value}, from `{}`", self.program.sources.text(from.span))]
            }
            _ => vec![format!("`{text}` is {value}")],
        }
    }

    /// The value of a name or a path, if it is at hand without evaluating anything.
    fn peek(&self, expr: &Expr) -> Option<Value> {
        match &expr.kind {
            ExprKind::Name(name) if name == "cfg" && self.frame.sees == Sees::Container => Some(self.cfg.clone()),
            ExprKind::Name(name) => {
                self.frame.locals.get(name.as_str()).or(self.entries.get(name.as_str()))?.clone().ok()
            }
            ExprKind::Field(table, key) => self.peek(table)?.key(key),
            _ => None,
        }
    }

    fn lookup(&mut self, name: &str, span: Span) -> Outcome<Value> {
        if let Some(local) = self.frame.locals.get(name) {
            return local.clone();
        }
        let entry = self.container.config.iter().find(|entry| entry.0.text == name);
        match (self.frame.sees, name, entry, self.layer) {
            (Sees::Container, "cfg", ..) => Ok(self.cfg.clone()),
            (Sees::Program | Sees::Container, "layer", _, Some(layer)) => Ok(Value::Int(layer as i64)),
            (Sees::Container, "layer", ..) => Err(self.fail_at(span, "this entry is used outside `Layers`".into())),
            (Sees::Program | Sees::Container, _, Some((name, expr)), _) => {
                if let Some(known) = self.entries.get(name.text.as_str()) {
                    return known.clone();
                }
                let value = self.nested(span, |this| this.in_container(|this| this.eval(expr)));
                self.entries.entry(&name.text).or_insert(value).clone()
            }
            _ => Err(self.fail_at(span, format!("`{name}` has no value here: no step that ran has bound it"))),
        }
    }
}
