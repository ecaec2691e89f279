//! Adds nodes to the ranks' graph whose values differ from rank to rank, although the nodes do not.

use super::cut::{Cut, Runs};
use crate::graph::{Graph, Op};
use crate::id::{NodeId, SiteId, TensorId};
use crate::op::{Axis, Binary, Real, View};
use crate::primitive::RowOp;

/// The ranks' graph, at one call of the program.
pub(super) struct Nodes<'a> {
    pub graph: &'a mut Graph,
    pub site: SiteId,
    /// The tensor that holds the rank's number.
    pub rank: TensorId,
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

/// The view that reads these places in this order, if one does.
fn view_of(places: &Runs) -> Option<View> {
    let mut starts = Vec::from_iter(places.indices());
    let offset = *starts.first()?;
    let mut axes = Vec::new();
    while starts.len() > 1 {
        let stride = starts[1].checked_sub(starts[0])?;
        let follows = |pair: &[usize]| pair[1] == pair[0] + stride;
        let size = 1 + starts.windows(2).take_while(|pair| follows(pair)).count();
        if !starts.len().is_multiple_of(size) || !starts.chunks(size).all(|line| line.windows(2).all(follows)) {
            return None;
        }
        axes.push(Axis { size, stride });
        starts = starts.into_iter().step_by(size).collect();
    }
    Some(View::new(offset, axes.into_iter().rev()))
}

impl Nodes<'_> {
    pub fn row(&mut self, op: RowOp, inputs: &[NodeId], len: usize) -> NodeId {
        self.graph.add(Op::Row(op), inputs.to_vec(), len, self.site)
    }

    pub fn binary(&mut self, op: Binary, a: NodeId, b: NodeId) -> NodeId {
        self.row(RowOp::Binary(op), &[a, b], self.graph[a].len.max(self.graph[b].len))
    }

    pub fn literal(&mut self, values: impl IntoIterator<Item = f32>) -> NodeId {
        let values = Vec::from_iter(values.into_iter().map(Real::new));
        let len = values.len();
        self.graph.add(Op::Literal(values.into()), Vec::new(), len, self.site)
    }

    /// A constant that has these values on each rank, as many on all.
    pub fn by_rank(&mut self, values: Vec<Vec<f32>>) -> NodeId {
        let count = values.len();
        let inner = values[0].len();
        if values.iter().all(|own| *own == values[0]) {
            return self.literal(values[0].iter().copied());
        }
        let all = self.literal(values.concat());
        let rank = self.graph.add(Op::Tensor(self.rank), Vec::new(), 1, self.site);
        self.row(RowOp::Gather { count, inner, picks: 1 }, &[all, rank], inner)
    }

    /// The indices that each rank has in a cut, as a constant.
    pub fn indices(&mut self, cut: &Cut) -> NodeId {
        self.by_rank(cut.0.iter().map(|runs| runs.indices().map(|index| index as f32).collect()).collect())
    }

    /// A value where a condition is not 0, and 0 elsewhere.
    pub fn zeroed_unless(&mut self, condition: NodeId, value: NodeId) -> NodeId {
        let zero = self.row(RowOp::Scalar(Real::new(0.0)), &[], 1);
        self.row(RowOp::Select, &[condition, value, zero], self.graph[value].len)
    }

    /// The elements of a node at these places, in the cheapest way that serves all ranks.
    pub fn select(&mut self, source: NodeId, places: &Cut) -> NodeId {
        let source_len = self.graph[source].len;
        let len = places.count();
        let first = &places.0[0];
        if places.0.iter().all(|own| own == first) {
            if *first == Runs::of(0..source_len) {
                return source;
            }
            if let Some(view) = view_of(first) {
                return self.row(RowOp::View(view), &[source], len);
            }
        }
        let bounds = places.0.iter().flat_map(Runs::ranges).flat_map(|range| [range.start, range.end]);
        let inner = bounds.fold(source_len, common_divisor);
        let picked = places.map(|runs| runs.ranges().map(|range| range.start / inner..range.end / inner).collect());
        let ids = self.indices(&picked);
        self.row(RowOp::Gather { count: source_len / inner, inner, picks: len / inner }, &[source, ids], len)
    }
}
