//! Runs a `gguf` container backwards: from what another kind of checkpoint says, finds what its GGUF file would.
//!
//! An entry such as `"heads": "cfg.attention.head_count"` gives that key the value which `heads` has in the checkpoint's own
//! container. The container's `written_keys` and `written_tensors` say the rest. Nothing here is trusted: whoever writes the
//! file expands the program for it, and compares the two graphs.

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json};

use super::{Expander, Facts};
use crate::graph::Graph;
use crate::syntax::expr::{Expr, ExprKind, Subscript};
use crate::syntax::{Container, Program, Word, key_path};
use crate::value::Value;

/// What a GGUF file of a checkpoint has, beside the tensors of the checkpoint's own contract.
#[derive(Debug)]
pub struct FileFacts {
    pub architecture: Option<String>,
    /// By their paths under the architecture.
    pub keys: Map<String, Json>,
    /// The endings of tensors that it has, with the shape if that is not the program's.
    pub tensors: BTreeMap<String, Option<Vec<usize>>>,
}

/// The entry of `written_keys` that chooses among a container's model types.
const ARCHITECTURE: &str = "general.architecture";

/// The values of one key.
#[derive(Default)]
struct ByLayer {
    values: BTreeMap<usize, Json>,
    /// Whether the container indexes it, and so needs a list even of equal values.
    is_indexed: bool,
}

impl ByLayer {
    /// One value if all layers agree, and otherwise a list, with 0 for a layer that has none.
    fn joined(self, layers: usize) -> Option<Json> {
        let first = self.values.values().next()?;
        if !self.is_indexed && self.values.values().all(|value| value == first) {
            return Some(first.clone());
        }
        Some((0..layers).map(|layer| self.values.get(&layer).cloned().unwrap_or(0.into())).collect())
    }
}

fn as_json(value: &Value) -> Option<Json> {
    match value {
        Value::Bool(flag) => Some((*flag).into()),
        Value::Int(number) => Some((*number).into()),
        Value::Float(number) => serde_json::Number::from_f64(*number).map(Json::Number),
        Value::Text(text) => Some((**text).into()),
        Value::List(items) => items.iter().map(as_json).collect(),
        Value::None(_) | Value::Table(..) | Value::Array(_) => None,
    }
}

fn mentions_config(expr: &Expr) -> bool {
    expr.names().iter().any(|(name, _)| *name == "cfg")
}

/// `source` is the checkpoint's own container, in which the program has so many `layers`. `gguf` is of the same program.
pub fn written<'a>(
    program: &'a Program,
    source: &'a Container,
    gguf: &'a Container,
    facts: &'a Facts,
    layers: usize,
) -> FileFacts {
    let mut expander = Expander::new(program, source, facts, Graph::default());
    let mut keys = BTreeMap::<String, ByLayer>::new();
    let mut tensors = BTreeMap::new();
    let stated_keys = latest(&gguf.written_keys);
    let stated_tensors = latest(&gguf.written_tensors);
    for layer in 0..layers.max(1) {
        expander.layer = Some(layer);
        expander.entries.clear();
        for (name, expr) in &gguf.config {
            if let Some(value) = expander.tried(|this| this.lookup(&name.text, name.span).ok()) {
                expander.solve(expr, value, &mut keys);
            }
        }
        for (&key, &expr) in &stated_keys {
            let by_layer = keys.entry(key.to_owned()).or_default();
            by_layer.values.remove(&layer);
            by_layer.values.extend(expander.value_of(expr).as_ref().and_then(as_json).map(|value| (layer, value)));
        }
        for (&ending, &expr) in &stated_tensors {
            match expander.value_of(expr) {
                Some(Value::Bool(true)) => _ = tensors.insert(ending.to_owned(), None),
                Some(shape @ Value::List(_)) => _ = tensors.insert(ending.to_owned(), shape.as_shape()),
                _ => {}
            }
        }
    }
    let mut keys = Map::from_iter(keys.into_iter().filter_map(|(key, values)| Some((key, values.joined(layers)?))));
    let chosen = keys.shift_remove(ARCHITECTURE).and_then(|name| name.as_str().map(str::to_owned));
    FileFacts { architecture: chosen.or_else(|| gguf.model_types.first().cloned()), keys, tensors }
}

/// Of two entries with one name, the later.
fn latest(entries: &[(Word, Expr)]) -> BTreeMap<&str, &Expr> {
    entries.iter().map(|(name, expr)| (name.text.as_str(), expr)).collect()
}

impl<'a> Expander<'a> {
    /// Shared containers serve many programs, so a name that this one lacks is no fault.
    fn tried(&mut self, attempt: impl FnOnce(&mut Self) -> Option<Value>) -> Option<Value> {
        self.work = 0;
        let value = self.in_container(attempt);
        self.errors.clear();
        value
    }

    fn value_of(&mut self, expr: &'a Expr) -> Option<Value> {
        self.tried(|this| this.eval(expr).ok())
    }

    /// Finds a key that makes `expr` give `value`, if the expression is of a form that shows one.
    fn solve<'k>(
        &mut self,
        expr: &'a Expr,
        value: Value,
        keys: &'k mut BTreeMap<String, ByLayer>,
    ) -> Option<&'k mut ByLayer> {
        let is_layer = |index: &Expr| matches!(&index.kind, ExprKind::Name(name) if name == "layer");
        match &expr.kind {
            ExprKind::Field(..) => {
                let by_layer = keys.entry(key_path(expr)?).or_default();
                by_layer.values.insert(self.layer?, as_json(&value)?);
                Some(by_layer)
            }
            ExprKind::Not(inner) => self.solve(inner, Value::Bool(!value.as_bool()?), keys),
            ExprKind::Index(list, subscripts) if matches!(&subscripts[..], [Subscript::At(index)] if is_layer(index)) =>
            {
                let by_layer = self.solve(list, value, keys)?;
                by_layer.is_indexed = true;
                Some(by_layer)
            }
            ExprKind::Call(name, args) if name.text == "at" && args.get(1).is_some_and(is_layer) => {
                self.solve(&args[0], value, keys)
            }
            ExprKind::Call(name, args) if name.text == "first" => {
                self.solve(args.iter().find(|arg| mentions_config(arg))?, value, keys)
            }
            ExprKind::Choice(parts) => {
                let [yes, condition, no] = &**parts;
                // A condition on a key asks whether that key is set, so the branch that reads it is the one to solve.
                let holds = if mentions_config(condition) {
                    mentions_config(yes)
                } else {
                    self.value_of(condition)?.as_bool()?
                };
                self.solve(if holds { yes } else { no }, value, keys)
            }
            _ => None,
        }
    }
}
