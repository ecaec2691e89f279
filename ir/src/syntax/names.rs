//! Checks that every name is bound, every required argument given, and that nothing calls itself.

use std::collections::BTreeSet;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;

use super::expr::{Expr, ExprKind};
use super::{Argument, Call, Container, EncodesPart, Param, Program, Word};
use crate::builtin::Builtin;
use crate::diagnostic::{Diagnostic, closest};
use crate::primitive::control::Control;
use crate::primitive::score::Variable;
use crate::primitive::signature::Primitive;

pub(super) fn check(program: &Program) -> Vec<Diagnostic> {
    let mut checker = Checker {
        program,
        errors: Vec::new(),
        called_steps: Vec::new(),
        called_functions: Vec::new(),
        sees_config: false,
        is_called: false,
    };
    checker.steps();
    checker.functions();
    for container in program.containers.values() {
        checker.container(container);
    }
    checker.sees_config = true;
    checker.is_called = true;
    checker.defaults();
    if let Some(drafter) = &program.drafter {
        checker.calls(&drafter.follow, &mut BTreeSet::from(["token", "position"]));
        drafter.drafts.expressions().for_each(|expr| checker.expr(expr, &BTreeSet::new()));
    }
    for (expr, names) in program.encodes.iter().flat_map(EncodesPart::expressions) {
        checker.expr(expr, &names.iter().copied().collect());
    }
    checker.calls(&program.body, &mut BTreeSet::from(["token", "position"]));
    checker.errors
}

impl Program {
    /// Whether it is a user's own from the ground up, and says nothing of how a GGUF file orders the rows of its matrices.
    pub fn leaves_order_unsaid(&self) -> bool {
        let is_own = self.parent.is_none() && !self.sources.is_built_in(self.span);
        is_own && self.containers.values().all(|container| container.reorderings().next().is_none())
    }

    /// A warning for each entry that a user's variant gives and nothing uses, which was probably meant to replace one.
    pub fn unused_entries(&self, container: &Container) -> Vec<String> {
        if self.parent.is_none() || self.sources.is_built_in(self.span) {
            return Vec::new();
        }
        let mut expressions = Vec::from_iter(container.config.iter().map(|entry| &entry.1).chain(&container.require));
        expressions.extend(self.containers.values().flat_map(Container::reorderings));
        let written = self.containers.values().flat_map(|own| own.written_keys.iter().chain(&own.written_tensors));
        expressions.extend(written.map(|entry| &entry.1));
        let mut calls = Vec::from_iter(self.body.iter().chain(&self.defaults));
        if let Some(drafter) = &self.drafter {
            calls.extend(&drafter.follow);
            expressions.extend(drafter.drafts.expressions());
        }
        expressions.extend(self.encodes.iter().flat_map(EncodesPart::expressions).map(|(expr, _)| expr));
        while let Some(call) = calls.pop() {
            for (_, argument) in &call.args {
                match argument {
                    Argument::Expr(expr) => expressions.push(expr),
                    Argument::Exprs(exprs) => expressions.extend(exprs),
                    Argument::Steps(inner) => calls.extend(inner),
                    Argument::Binding(_) => {}
                }
            }
        }
        let mut used = BTreeSet::from(["context"]);
        used.extend(expressions.into_iter().flat_map(Expr::names).map(|(name, _)| name));
        let own = container.config.iter().map(|entry| &entry.0).filter(|name| name.span.file == self.span.file);
        let warning = |name: &Word| {
            let meant = closest(&name.text, &used).map(|near| format!("; did you mean `{near}`?"));
            format!(
                "{}: nothing uses the entry `{}`{}",
                self.sources.place(name.span),
                name.text,
                meant.unwrap_or_default()
            )
        };
        own.filter(|name| !used.contains(name.text.as_str())).map(warning).collect()
    }
}

/// The steps that the program's own can lead to, through any branch.
fn reachable(program: &Program) -> BTreeSet<&str> {
    let mut found = BTreeSet::new();
    let mut open = Vec::from_iter(&program.body);
    open.extend(program.drafter.iter().flat_map(|drafter| &drafter.follow));
    while let Some(call) = open.pop() {
        open.extend(call.args.iter().flat_map(|(name, _)| call.steps(name)));
        if let Some(step) = program.step(call)
            && found.insert(call.name.text.as_str())
        {
            open.extend(&step.body);
        }
    }
    found
}

/// A walk over a whole program, with the faults found so far.
struct Checker<'a> {
    program: &'a Program,
    errors: Vec<Diagnostic>,
    /// The steps and functions that the current definition calls.
    called_steps: Vec<&'a Word>,
    called_functions: Vec<&'a Word>,
    /// Whether the names of a container's `config` are bound here.
    sees_config: bool,
    /// Whether the program can reach the current definition.
    is_called: bool,
}

impl<'a> Checker<'a> {
    fn steps(&mut self) {
        let reachable = reachable(self.program);
        let mut definitions = Vec::new();
        for step in self.program.steps.values() {
            // `defaults` need not serve a library's step that the program never calls.
            self.is_called = reachable.contains(step.name.text.as_str());
            let mut bound = BTreeSet::from(["x"]);
            for param in &step.params {
                if let Some(default) = &param.default {
                    self.expr(default, &bound);
                }
                bound.insert(&param.name);
            }
            step.require.iter().for_each(|condition| self.expr(condition, &bound));
            self.calls(&step.body, &mut bound);
            definitions.push((&step.name, std::mem::take(&mut self.called_steps)));
        }
        self.cycles(&definitions, "calls itself", "through this call");
    }

    fn functions(&mut self) {
        self.called_functions.clear();
        let mut definitions = Vec::new();
        for function in self.program.functions.values() {
            let mut bound = function.params.iter().map(|param| param.text.as_str()).collect();
            function.require.iter().for_each(|condition| self.expr(condition, &bound));
            self.entries(&function.lets, &mut bound);
            self.expr(&function.is, &bound);
            definitions.push((&function.name, std::mem::take(&mut self.called_functions)));
        }
        self.cycles(&definitions, "calls itself", "through this call");
    }

    /// An entry may use any other, since a variant's entries stand among its parent's.
    fn container(&mut self, container: &'a Container) {
        const GIVEN: [&str; 2] = ["cfg", "layer"];
        let mut bound = BTreeSet::from(GIVEN);
        bound.extend(container.config.iter().map(|entry| entry.0.text.as_str()));
        container.require.iter().for_each(|condition| self.expr(condition, &bound));
        container.reorderings().for_each(|order| self.expr(order, &bound));
        let mut uses = Vec::new();
        for (_, value) in &container.config {
            self.expr(value, &bound);
            let names = value.names().into_iter().filter(|(name, _)| !GIVEN.contains(name));
            uses.push(Vec::from_iter(names.map(|(name, span)| Word { text: name.into(), span })));
        }
        let entries = container.config.iter().zip(&uses).map(|(entry, names)| (&entry.0, Vec::from_iter(names)));
        self.cycles(&Vec::from_iter(entries), "depends on itself", "through this name");
    }

    fn defaults(&mut self) {
        for call in &self.program.defaults {
            for (name, argument) in &call.args {
                if name == "in" || !matches!(argument, Argument::Expr(_)) {
                    let message = format!("`defaults` cannot give `{name}`: only values and names can have one");
                    self.errors.push(Diagnostic::at(call.name.span, message));
                }
            }
            self.arguments(call, &mut BTreeSet::from(["layer"]));
        }
    }

    fn entries(&mut self, entries: &'a [(Word, Expr)], bound: &mut BTreeSet<&'a str>) {
        for (name, value) in entries {
            self.expr(value, bound);
            bound.insert(&name.text);
        }
    }

    /// A name counts as bound if any branch before it binds it. Expansion catches the rest.
    fn calls(&mut self, calls: &'a [Call], bound: &mut BTreeSet<&'a str>) {
        for call in calls {
            self.required(call);
            self.arguments(call, bound);
            bound.extend(call.bound_names());
        }
    }

    fn required(&mut self, call: &'a Call) {
        let primitive = call.primitive.map(Param::of);
        let params = primitive.as_ref().or(self.program.step(call).map(|step| &step.params));
        for param in params.into_iter().flatten().filter(|param| param.required && self.is_called) {
            if call.get(&param.name).or(self.program.default_for(call, &param.name)).is_none() {
                let name = &call.name.text;
                let mut fault = Diagnostic::at(call.name.span, format!("`{name}` needs `{}`", param.name));
                if call.primitive.is_some() && self.program.steps.contains_key(name) {
                    let cause = format!("this is the primitive, and `defaults` go to your own step `{name}`");
                    fault = fault.note(cause).help("give your step another name");
                }
                self.errors.push(fault);
            }
        }
        if call.primitive.is_none_or(Primitive::has_result) && call.out().is_none() {
            self.errors.push(Diagnostic::at(call.name.span, "this call needs `out`, because its `in` is not a name"));
        }
        if call.primitive.is_none() {
            self.called_steps.push(&call.name);
        }
    }

    fn arguments(&mut self, call: &'a Call, bound: &mut BTreeSet<&'a str>) {
        let fresh = match call.control() {
            Some(Control::Layers) => bound.insert("layer").then_some("layer"),
            Some(Control::Experts) => bound.insert("x").then_some("x"),
            Some(Control::Repeat) => call.binding("index").filter(|&index| bound.insert(index)),
            _ => None,
        };
        for (param, argument) in &call.args {
            match argument {
                Argument::Expr(expr) if call.takes_formula(param) => {
                    let mut inside = bound.clone();
                    inside.extend(Variable::ALL.map(Variable::name));
                    self.expr(expr, &inside)
                }
                Argument::Expr(expr) => self.expr(expr, bound),
                Argument::Exprs(exprs) => exprs.iter().for_each(|expr| self.expr(expr, bound)),
                Argument::Steps(calls) if call.control() == Some(Control::Experts) => {
                    self.calls(calls, &mut bound.clone())
                }
                Argument::Steps(calls) => self.calls(calls, bound),
                Argument::Binding(_) => {}
            }
        }
        if let Some(name) = fresh {
            bound.remove(name);
        }
    }

    fn expr(&mut self, expr: &'a Expr, bound: &BTreeSet<&str>) {
        expr.walk(&mut |part| match &part.kind {
            ExprKind::Name(name) if !bound.contains(name.as_str()) => self.unbound(part, name, bound),
            ExprKind::Call(name, args) => self.function(name, args.len()),
            _ => {}
        });
    }

    fn unbound(&mut self, expr: &Expr, name: &str, bound: &BTreeSet<&str>) {
        let containers = if self.sees_config { self.program.containers.iter() } else { Default::default() };
        let (with, without): (Vec<_>, Vec<_>) =
            containers.clone().partition(|(_, container)| container.config.iter().any(|entry| entry.0.text == name));
        let error = match (with.is_empty(), without.first()) {
            (false, None) => return,
            (false, Some((kind, container))) => Diagnostic::at(expr.span, format!("`{kind}` does not give `{name}`"))
                .label(container.span, "add it to this container's `config`"),
            (true, _) => {
                let config =
                    containers.flat_map(|(_, container)| container.config.iter().map(|entry| entry.0.text.as_str()));
                let known = bound.iter().copied().chain(config).chain(["none", "true", "false"]);
                let error = Diagnostic::at(expr.span, format!("there is no name `{name}` here")).suggest(name, known);
                match name {
                    "cfg" => error.note("only a container's `config` and `require` see `cfg`"),
                    "layer" => error.note("`layer` is bound inside `Layers`; a step takes it as a parameter"),
                    _ => error,
                }
            }
        };
        self.errors.push(error);
    }

    fn function(&mut self, name: &'a Word, given: usize) {
        let takes = match (self.program.function(name), Builtin::named(&name.text)) {
            (Some(function), _) => {
                self.called_functions.push(name);
                function.params.len()..=function.params.len()
            }
            (None, Some(builtin)) => builtin.arity(),
            (None, None) => {
                let known = self.program.functions.keys().cloned().chain(Builtin::names());
                let unknown = Diagnostic::at(name.span, format!("there is no function `{}`", name.text));
                return self.errors.push(unknown.suggest(&name.text, known));
            }
        };
        if !takes.contains(&given) {
            let (bound, count) =
                if given < *takes.start() { ("at least", takes.start()) } else { ("at most", takes.end()) };
            let message = format!("`{}` takes {bound} {count} argument(s), not {given}", name.text);
            self.errors.push(Diagnostic::at(name.span, message));
        }
    }

    /// Reports each circle among definitions as a `fault` of its first, and marks the other links as `through`.
    fn cycles(&mut self, definitions: &[(&Word, Vec<&Word>)], fault: &str, through: &str) {
        let mut graph = DiGraph::<(), &Word>::new();
        let index: std::collections::BTreeMap<_, _> =
            definitions.iter().map(|(name, _)| (name.text.as_str(), graph.add_node(()))).collect();
        for (caller, called) in definitions {
            for (&callee, &call) in called.iter().filter_map(|call| Some((index.get(call.text.as_str())?, call))) {
                graph.add_edge(index[caller.text.as_str()], callee, call);
            }
        }
        for group in kosaraju_scc(&graph) {
            let inside =
                |edge: &&petgraph::graph::Edge<&Word>| group.contains(&edge.source()) && group.contains(&edge.target());
            let mut calls = graph.raw_edges().iter().filter(inside).map(|edge| edge.weight);
            if let Some(first) = calls.next() {
                let error = Diagnostic::at(first.span, format!("`{}` {fault}", first.text));
                self.errors.push(calls.take(8).fold(error, |error, call| error.label(call.span, through)));
            }
        }
    }
}
