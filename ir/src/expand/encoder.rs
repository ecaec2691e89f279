//! Evaluates a program's `encodes`, and holds an encoder's graph to the rules of pooling.

use super::{Expander, Frame, Sees};
use crate::diagnostic::Diagnostic;
use crate::encoder::{AXES, Encodes, Given, GivenFloats, Tower, TwoWay};
use crate::graph::Op;
use crate::id::NodeId;
use crate::limits;
use crate::syntax::EncodesPart;
use crate::syntax::expr::Expr;
use crate::value::{Array, Data, Outcome, Value};

impl<'a> Expander<'a> {
    pub(super) fn encodes(&mut self, part: &'a EncodesPart) -> Outcome<Encodes> {
        self.frame = Frame { sees: Sees::Program, ..Frame::default() };
        if part.is_image {
            return self.tower(part).map(Encodes::Image);
        }
        let pairs = part.get("pairs").map_or(Ok(false), |pairs| self.truth(pairs))?;
        Ok(Encodes::Text { pairs })
    }

    fn tower(&mut self, part: &'a EncodesPart) -> Outcome<Tower> {
        let patch = self.size_to(part.required("patch"), limits::PATCH_SIDE);
        let merge = self.size_to(part.required("merge"), limits::MERGE_SIDE);
        let most_patches = self.size_to(part.required("most_patches"), limits::INPUT_ROWS);
        let token = self.field(part, "token", "a token id", |value| u32::try_from(value.as_int()?).ok());
        let two_way = self.field(part, "two_way", "`all`, `windowed` or none", two_way);
        let axes = self.field(part, "axes", "a list of axes, each 0, 1 or 2", axes);
        let tower = Tower {
            patch: patch?,
            merge: merge?,
            most_patches: most_patches?,
            token: token?.unwrap_or(0),
            two_way: two_way?.unwrap_or(TwoWay::None),
            axes: axes?.unwrap_or_default(),
        };
        if tower.most_patches < tower.merged_patches() {
            let fault = format!("one row takes {} patches, which is more than this", tower.merged_patches());
            return Err(self.fail_about(part.required("most_patches"), fault));
        }
        Ok(tower)
    }

    fn size_to(&mut self, expr: &'a Expr, most: usize) -> Outcome<usize> {
        self.typed(expr, &format!("a whole number from 1 to {most}"), |value| {
            value.as_size().filter(|&size| size <= most)
        })
    }

    /// The value of a field that may be left out, or be `none`.
    pub(super) fn field<T>(
        &mut self,
        part: &'a EncodesPart,
        field: &str,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Outcome<Option<T>> {
        part.get(field).map_or(Ok(None), |expr| self.optional(expr, expected, convert))
    }

    /// The node for floats that the host gives each row.
    pub(super) fn given_floats(&mut self, at: &Expr, what: Given, shape: Vec<usize>) -> Outcome<Array> {
        let floats = self.graph.floats_of(what).unwrap_or_else(|| {
            let floats = GivenFloats { what, at: self.graph.fetched(), len: shape.iter().product() };
            self.graph.given.push(floats);
            floats
        });
        self.emit(at.span, Op::Given(floats), Vec::new(), shape, 1)
    }

    /// What can be said of an encoder, or of a decoder that sees, only once it is whole.
    pub(super) fn check_inputs(&mut self) {
        let takes_floats = self.graph.encodes.is_some() || self.graph.sight.is_some();
        if takes_floats && !self.graph.ngrams.is_empty() {
            self.fail_at(self.program.span, "a program with `NgramLookup` can neither encode nor see".into());
        }
        if self.graph.sight.is_some() && self.graph.floats_of(Given::Seen).is_none() {
            self.fail_at(self.program.span, "it has no `Lookup` of `token`, which a tower's rows could replace".into());
        }
        let Some(encodes) = &self.graph.encodes else { return };
        let is_scorer = *encodes == Encodes::Text { pairs: true };
        if is_scorer && self.graph.vocabulary() != 1 {
            let fault = format!("a pair of texts gets one score, and this gives {}", self.graph.vocabulary());
            self.fail_at(self.program.span, fault);
        }
        if let Some((id, fault)) = self.graph.ids().find_map(|id| Some((id, self.fault_of_pooling(id)?))) {
            let site = self.graph[id].site;
            self.errors.push(self.graph.with_callers(Diagnostic::at(self.graph.sites[site].span, fault), site));
        }
        // An input runs whole, so a window frees no page. With none, all caches share one pool.
        for cache in &mut self.graph.caches {
            cache.window = None;
        }
    }

    /// Pooled rows have no token, position or sequence, and are not the rows before them.
    fn fault_of_pooling(&self, id: NodeId) -> Option<&'static str> {
        let graph = &self.graph;
        let node = &graph[id];
        let mut varying = node.inputs.iter().filter(|&&input| !graph[input].constant);
        if !node.pooled {
            return None;
        }
        if matches!(node.op, Op::Pool(_)) {
            return varying.any(|&input| graph[input].pooled).then_some("these rows have been pooled already");
        }
        if node.op.writes_state() {
            return Some("pooled rows have no sequence, so they cannot go into a cache or a state");
        }
        varying.any(|&input| !graph[input].pooled).then_some("after `Pool`, only its result and weights can be used")
    }
}

fn two_way(value: &Value) -> Option<TwoWay> {
    match value.as_text()?.as_str() {
        "all" => Some(TwoWay::All),
        "windowed" => Some(TwoWay::Windowed),
        _ => None,
    }
}

fn axes(value: &Value) -> Option<Vec<usize>> {
    let Data::Known(axes) = value.as_array()?.data else { return None };
    axes.iter().map(|&axis| (0..AXES).find(|&known| known as f64 == axis)).collect()
}
