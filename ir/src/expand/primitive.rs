//! Runs one call of a primitive, by lending it the expander as an [`Expansion`].

use super::Expander;
use crate::diagnostic::Diagnostic;
use crate::encoder::{Encodes, Given, Sight};
use crate::graph::{Blocks, Cache, State, Tensor};
use crate::id::{CacheId, NodeId, StateId, TensorId};
use crate::op::{Binary, Unary, View};
use crate::primitive::Op;
use crate::primitive::carry::Carried;
use crate::primitive::expansion::{At, Choice, Expansion, Section, Written};
use crate::primitive::logits::Scores;
use crate::primitive::ngram::Ngram;
use crate::primitive::score::{Trace, Variable};
use crate::primitive::signature::{Expands, Primitive, Stands};
use crate::syntax::Call;
use crate::syntax::expr::Expr;
use crate::value::{Array, Outcome, Reported, Value};

/// The expander, at one call.
pub(super) struct AtCall<'e, 'a> {
    expander: &'e mut Expander<'a>,
    call: &'a Call,
    /// Where a fault that belongs to the call as a whole is shown.
    whole: &'e Expr,
}

impl<'a> Expander<'a> {
    /// Gives the call's result, if the primitive has one.
    pub(super) fn primitive(&mut self, call: &'a Call, primitive: &Primitive) -> Outcome<Option<Array>> {
        let whole = &Expr::none(call.name.span);
        match primitive.expands {
            Expands::ToValue(expand) => {
                self.enter_primitive(call, primitive)?;
                expand(&mut self.at_call(call, whole)).map(Some)
            }
            Expands::ToEffect(expand) => {
                self.enter_primitive(call, primitive)?;
                expand(&mut self.at_call(call, whole)).map(|()| None)
            }
            Expands::Control(control) => self.control(call, primitive, control, whole),
        }
    }

    /// Enters the call's scope, and refuses a primitive that has no meaning in this part of the program.
    pub(super) fn enter_primitive(&mut self, call: &'a Call, primitive: &Primitive) -> Outcome<()> {
        self.enter_scope(call)?;
        let fault = if self.frame.choice.is_some() && primitive.stands != Stands::Anywhere {
            Some("cannot stand inside `Experts`")
        } else {
            primitive.stands.fault(self.section())
        };
        match fault {
            Some(fault) => Err(self.fail_at(call.name.span, format!("`{}` {fault}", primitive.name))),
            None => Ok(()),
        }
    }

    pub(super) fn at_call<'e>(&'e mut self, call: &'a Call, whole: &'e Expr) -> AtCall<'e, 'a> {
        AtCall { expander: self, call, whole }
    }
}

impl<'e> AtCall<'e, '_> {
    /// For the typed readers of arguments, such as `flag`.
    pub fn arguments(&mut self) -> &mut dyn Expansion {
        self
    }

    fn place(&self, at: At) -> &'e Expr {
        match at {
            At::Call => self.whole,
            At::Argument(param) => self.call.expr(param).unwrap_or(self.whole),
        }
    }
}

impl Expansion for AtCall<'_, '_> {
    fn input(&mut self) -> Outcome<Array> {
        self.expander.input(self.call)
    }

    fn argument(&mut self, param: &str, expected: &str, accepts: &dyn Fn(&Value) -> bool) -> Outcome<Option<Value>> {
        let accepted = |value: &Value| accepts(value).then(|| value.clone());
        self.expander.argument(self.call, param, |expander, expr| expander.typed(expr, expected, accepted))
    }

    fn trace(&mut self, param: &str) -> Outcome<Option<Trace>> {
        self.expander.argument(self.call, param, |expander, expr| {
            let first = NodeId(expander.graph.node_count());
            let mut frame = expander.frame.clone();
            for variable in Variable::ALL {
                let node = expander.graph.add_apart(Op::Variable(variable), Vec::new(), 1, expander.site);
                frame.locals.insert(variable.name(), Ok(Value::Array(Array::of_node(node, Vec::new(), 1))));
            }
            let one = |value: &Value| value.as_array().filter(|array| array.len() == 1);
            let result = expander.in_frame(frame, |expander| expander.typed(expr, "one number", one))?;
            Ok(Trace { first, result: expander.node(&result) })
        })
    }

    fn gives(&self, param: &str) -> bool {
        self.call.get(param).is_some()
    }

    fn bind(&mut self, param: &str, value: Array) {
        if let Some(name) = self.call.binding(param) {
            self.expander.frame.locals.insert(name, Ok(Value::Array(value)));
        }
    }

    fn refuse(&mut self, at: At, message: String) -> Reported {
        self.expander.fail_at(self.place(at).span, message)
    }

    fn section(&self) -> Section {
        self.expander.section()
    }

    fn choice(&self) -> Option<Choice> {
        self.expander.frame.choice
    }

    fn encodes(&self) -> Outcome<Encodes> {
        self.expander.graph.encodes.clone().ok_or(Reported)
    }

    fn sight(&self) -> Option<Sight> {
        self.expander.facts.sight.cloned()
    }

    fn node(&mut self, array: &Array) -> NodeId {
        self.expander.node(array)
    }

    fn op(&self, node: NodeId) -> &Op {
        &self.expander.graph[node].op
    }

    fn inputs(&self, node: NodeId) -> &[NodeId] {
        &self.expander.graph[node].inputs
    }

    fn len(&self, node: NodeId) -> usize {
        self.expander.graph[node].len
    }

    fn is_constant(&self, node: NodeId) -> bool {
        self.expander.graph[node].constant
    }

    fn is_pooled(&self, node: NodeId) -> bool {
        self.expander.graph[node].pooled
    }

    fn given_floats(&mut self, what: Given, shape: Vec<usize>) -> Outcome<Array> {
        self.expander.given_floats(self.whole, what, shape)
    }

    fn takes(&self, what: Given) -> bool {
        self.expander.graph.floats_of(what).is_some()
    }

    fn add(&mut self, op: Op, inputs: Vec<NodeId>, shape: Vec<usize>, copies: usize) -> Outcome<Array> {
        self.expander.emit(self.whole.span, op, inputs, shape, copies)
    }

    fn add_write(&mut self, op: Op, inputs: Vec<NodeId>) -> NodeId {
        self.expander.graph.add_apart(op, inputs, 0, self.expander.site)
    }

    fn unary(&mut self, op: Unary, a: Array) -> Outcome<Array> {
        self.expander.unary(self.whole, op, a)
    }

    fn binary(&mut self, op: Binary, a: Array, b: Array) -> Outcome<Array> {
        self.expander.binary(self.whole, op, a, b)
    }

    fn reduce(&mut self, fold: Binary, array: &Array) -> Outcome<Array> {
        self.expander.reduce(self.whole.span, fold, array, array.shape.len().saturating_sub(1))
    }

    fn view(&mut self, array: &Array, view: View, shape: Vec<usize>) -> Outcome<Array> {
        self.expander.view(self.whole.span, array, view, shape, 1)
    }

    fn measure(&mut self, at: At, shape: &[usize]) -> Outcome<usize> {
        self.expander.measure(self.place(at).span, shape, 1)
    }

    fn check_ids(&mut self, ids: &Array, count: usize) -> Outcome<()> {
        self.expander.check_ids(self.whole, ids, count)
    }

    fn tensor(&mut self, at: At, name: &str, shape: &[usize]) -> Outcome<TensorId> {
        self.expander.tensor(self.place(at), name, shape)
    }

    fn blocks(&mut self, at: At, name: &str, shape: &[usize], blocks: Blocks) -> Outcome<TensorId> {
        self.expander.tensor_of(self.place(at), name, shape, Some(blocks))
    }

    fn small_tensor(&mut self, at: At, name: &str, shape: Vec<usize>) -> Outcome<Array> {
        self.expander.small_tensor(self.place(at), name, shape)
    }

    fn tensors(&mut self) -> &mut Vec<Tensor> {
        &mut self.expander.graph.tensors
    }

    fn ngrams(&mut self) -> &mut Vec<Ngram> {
        &mut self.expander.graph.ngrams
    }

    fn new_state(&mut self, state: State) -> StateId {
        let states = &mut self.expander.graph.states;
        states.push(state);
        StateId(states.len() - 1)
    }

    fn new_cache(&mut self, cache: Cache) -> Outcome<CacheId> {
        self.expander.cache_for(cache, self.whole)
    }

    fn name_cache(&mut self, name: String, written: Outcome<Written>) {
        self.expander.caches.insert(name, written);
    }

    fn read_cache(&mut self, name: &str, window: Option<usize>) -> Outcome<Written> {
        let expander = &mut *self.expander;
        let Some(&written) = expander.caches.get(name) else {
            let unknown = Diagnostic::at(self.whole.span, format!("no step has written the cache `{name}`"));
            return Err(expander.fail(unknown.suggest(name, expander.caches.keys())));
        };
        let cache = &mut expander.graph.caches[written?.cache];
        cache.window = cache.window.zip(window).map(|(kept, read)| kept.max(read));
        written
    }

    fn cache(&self, id: CacheId) -> Cache {
        self.expander.graph.caches[id]
    }

    fn carried(&mut self) -> &mut Option<Carried> {
        &mut self.expander.carried
    }

    fn scores(&mut self) -> &mut Option<Scores> {
        &mut self.expander.scores
    }
}
