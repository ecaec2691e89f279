//! The primitives that look at earlier rows of a sequence, and the state that each declares.

use super::primitives::{ARRAY, SIZE};
use super::value::{Array, Value};
use super::{Expander, Outcome, Reported};
use crate::graph::{Cache, Ngram, Op, State};
use crate::op::{Real, View};
use crate::syntax::Call;
use crate::syntax::expr::Expr;
use crate::{CacheId, NodeId, StateId, limits};

impl<'a> Expander<'a> {
    pub(super) fn cache_write(&mut self, call: &'a Call, at: &Expr) -> Outcome<()> {
        let name = self.needed(call, "cache", "text", Value::as_text)?;
        self.caches.insert(name.clone(), Err(Reported));
        let expected = format!("[heads, width], with a width of at most {}", limits::HEAD_WIDTH);
        let heads = |value: &Value| {
            value.as_array().filter(|heads| heads.shape.len() == 2 && heads.width() <= limits::HEAD_WIDTH)
        };
        let keys = self.needed(call, "keys", &expected, heads);
        let values = self.needed(call, "values", &expected, heads);
        let keys = keys?;
        let values = values?;
        if keys.shape[0] != values.shape[0] {
            return Err(
                self.fail_at(at.span, format!("{} heads of keys, but {} of values", keys.shape[0], values.shape[0]))
            );
        }
        let shape =
            Cache { heads: keys.shape[0], key_width: keys.width(), value_width: values.width(), window: Some(1) };
        let cache = self.cache_for(shape, at)?;
        let inputs = vec![self.node(&keys), self.node(&values)];
        self.caches.insert(name, Ok((cache, self.graph.add(Op::CacheWrite(cache), inputs, 0, self.site))));
        Ok(())
    }

    pub(super) fn attend(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let name = self.needed(call, "cache", "text", Value::as_text)?;
        let queries = self.input(call);
        let scale = self.needed(call, "scale", "a number", Value::as_number);
        let window = self.given(call, "window", SIZE, Value::as_size)?.filter(|&window| window < limits::CONTEXT);
        let queries = queries?;
        let scale = Real::new(scale? as f32);
        let (id, write) = self.written(&name, window, at)?;
        let Cache { heads: kv_heads, key_width, value_width, .. } = self.graph.caches[id];
        let heads = match queries.shape[..] {
            [heads, width] if width == key_width && heads.is_multiple_of(kv_heads) => heads,
            ref shape => {
                let wanted = format!("a multiple of {kv_heads} heads of width {key_width}");
                return Err(self.fail_at(
                    at.span,
                    format!("queries have the shape {shape:?}, but the cache `{name}` needs {wanted}"),
                ));
            }
        };
        let only = self.given(call, "only", ARRAY, Value::as_array)?.map(|chosen| self.node(&chosen));
        if only.is_some_and(|only| window.is_some() || !matches!(self.graph[only].op, Op::ChooseKeys { .. })) {
            return Err(
                self.fail_at(at.span, "`only` takes what a `ChooseKeys` gave, and goes with no `window`".into())
            );
        }
        let ahead = self.flag(call, "ahead")?;
        if ahead && (only.is_some() || !self.is_drafting()) {
            return Err(self.fail_at(at.span, "`ahead` is for a drafter's `steps`, and goes with no `only`".into()));
        }
        let inputs = [self.node(&queries), write].into_iter().chain(only).collect();
        self.emit(at.span, Op::Attend { cache: id, heads, scale, window, ahead }, inputs, vec![heads * value_width], 1)
    }

    /// The newest write under a name, by a reader that sees `window` keys.
    fn written(&mut self, name: &str, window: Option<usize>, at: &Expr) -> Outcome<(CacheId, NodeId)> {
        let Some(&written) = self.caches.get(name) else {
            let unknown = crate::diagnostic::Diagnostic::at(at.span, format!("no step has written the cache `{name}`"));
            return Err(self.fail(unknown.suggest(name, self.caches.keys())));
        };
        let cache = &mut self.graph.caches[written?.0];
        cache.window = cache.window.zip(window).map(|(kept, read)| kept.max(read));
        written
    }

    fn size_to(&mut self, call: &'a Call, param: &str, most: usize) -> Outcome<usize> {
        self.needed(call, param, &format!("a whole number from 1 to {most}"), |value| {
            value.as_size().filter(|&size| size <= most)
        })
    }

    pub(super) fn choose_keys(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let name = self.needed(call, "cache", "text", Value::as_text)?;
        let queries = self.input(call);
        let group = self.size_to(call, "group", limits::REACH);
        let count = self.size_to(call, "count", limits::CHOSEN_GROUPS);
        let queries = queries?;
        let group = group?;
        let count = count?;
        let (cache, write) = self.written(&name, None, at)?;
        let Cache { heads, key_width, .. } = self.graph.caches[cache];
        if heads != 1 || queries.width() != key_width || queries.len() > limits::CHOOSING_WIDTH {
            let wanted =
                format!("one head as wide as the queries, and those at most {} elements", limits::CHOOSING_WIDTH);
            return Err(self.fail_at(
                at.span,
                format!(
                    "queries are {:?} and the keys of `{name}` {:?}: it needs {wanted}",
                    queries.shape,
                    [heads, key_width]
                ),
            ));
        }
        let inputs = vec![self.node(&queries), write];
        self.emit(at.span, Op::ChooseKeys { cache, group, count }, inputs, vec![(count + 1) * group], 1)
    }

    pub(super) fn state(&mut self, state: State) -> StateId {
        self.graph.states.push(state);
        StateId(self.graph.states.len() - 1)
    }

    pub(super) fn conv(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let x = self.input(call);
        let weights = self.needed(call, "taps", ARRAY, Value::as_array);
        let x = x?;
        let weights = weights?;
        let dilation = self.given(call, "dilation", SIZE, Value::as_size)?.unwrap_or(1);
        let width = x.len();
        let taps = weights.width();
        let node = self.node(&weights);
        let fits = [taps, taps * width].contains(&weights.len());
        if !self.graph[node].constant || !fits || (taps - 1).saturating_mul(dilation) > limits::REACH {
            let wanted =
                format!("a constant [taps] or [{width}, taps] that reaches back at most {} rows", limits::REACH);
            return Err(self.fail_at(
                call.expr("taps").unwrap_or(at).span,
                format!("expected {wanted}, found the shape {:?}", weights.shape),
            ));
        }
        let by_tap = View::new(0, [(taps, 1), (width, if weights.len() == taps { 0 } else { taps })]);
        let weights = self.view(at.span, &weights, by_tap, vec![taps, width], 1)?;
        let inputs = vec![self.node(&x), self.node(&weights)];
        let state = self.state(State::History { width, taps, dilation });
        self.emit(at.span, Op::Conv(state), inputs, x.shape, 1)
    }

    pub(super) fn delta_rule(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let queries = self.input(call);
        let others =
            ["keys", "values", "beta", "log_decay"].map(|param| self.needed(call, param, ARRAY, Value::as_array));
        let operands = std::iter::once(queries).chain(others).collect::<Outcome<Vec<_>>>()?;
        let shapes: Vec<_> = operands.iter().map(|operand| &operand.shape[..]).collect();
        let heads = shapes[0].first().copied().unwrap_or(1);
        let key_width = operands[0].width();
        let value_width = operands[2].width();
        if shapes != [&[heads, key_width][..], &[heads, key_width], &[heads, value_width], &[heads], &[heads]]
            || key_width > limits::DELTA_WIDTH
        {
            let wanted = format!(
                "[heads, k], [heads, k], [heads, v], [heads] and [heads], with k at most {}",
                limits::DELTA_WIDTH
            );
            return Err(self.fail_at(
                at.span,
                format!("queries, keys, values, beta and log_decay are {shapes:?}: expected {wanted}"),
            ));
        }
        let inputs = operands.iter().map(|operand| self.node(operand)).collect();
        let state = self.state(State::Matrices { heads, key_width, value_width });
        self.emit(at.span, Op::DeltaRule(state), inputs, vec![heads, value_width], 1)
    }

    pub(super) fn ngram_lookup(&mut self, call: &'a Call, at: &Expr) -> Outcome<Array> {
        let three = |value: &Value| <[usize; 3]>::try_from(value.as_shape()?).ok();
        let shape = self.needed(call, "shape", "[shards, rows, width]", three);
        let longest = self.size_to(call, "longest", limits::REACH);
        let heads = self.size_to(call, "heads", limits::REACH);
        let boundary = self.needed(call, "boundary", "a token id", |value| u32::try_from(value.as_int()?).ok());
        let [shards, rows, width] = shape?;
        let longest = longest?;
        let heads = heads?;
        let boundary = boundary?;
        if longest < 2 || shards > limits::LAYERS {
            return Err(self.fail_at(
                at.span,
                format!("an n-gram has at least 2 tokens, and a table at most {} shards", limits::LAYERS),
            ));
        }
        let heads = heads * (longest - 1);
        let first_new = self.graph.tensors.len();
        let mut tensor = |param, shape: &[usize]| {
            let name = self.needed(call, param, "text", Value::as_text)?;
            self.tensor(call.expr("shape").filter(|_| param == "weight").unwrap_or(at), &name, shape)
        };
        let table = tensor("weight", &[rows, width])?;
        let multipliers = tensor("multipliers", &[longest])?;
        let sizes = tensor("sizes", &[heads])?;
        let offsets = tensor("offsets", &[heads])?;
        if self.graph.tensors.len() != first_new + 4 {
            return Err(self.fail_at(at.span, "its four tensors can have no other use".into()));
        }
        self.graph.tensors[table].shape.insert(0, shards);
        self.graph.tensors[table].stacked = true;
        [multipliers, sizes, offsets].into_iter().for_each(|vector| self.graph.tensors[vector].integers = true);
        let result = self.emit(at.span, Op::Ngram(self.graph.ngrams.len()), Vec::new(), vec![heads, width], 1)?;
        self.graph.ngrams.push(Ngram {
            table,
            multipliers,
            sizes,
            offsets,
            boundary,
            at: self.graph.fetched(),
            len: result.len(),
        });
        Ok(result)
    }
}
