//! Operations on one row's arrays, and the plain loops that define them.
//!
//! Arrays are flat. An operand of an elementwise operation repeats until it is as long as the result.

use serde::Serialize;

use super::norm::Norm;
use super::rope::Rope;
use super::top_k::TopK;
use crate::op::{Binary, Real, Unary, View, index};

/// An operation that needs nothing but its operands. If those are constant, it is folded at load.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum RowOp {
    Scalar(Real),
    Unary(Unary),
    Binary(Binary),
    /// Takes a condition, the value where that is not 0, and the value where it is.
    Select,
    View(View),
    /// Takes `left` elements of the first operand and `right` of the second, in turn.
    Concat {
        left: usize,
        right: usize,
    },
    /// From `[groups, count, inner]` and ids `[groups, picks]`, gives `[groups, picks, inner]`.
    Gather {
        count: usize,
        inner: usize,
        picks: usize,
    },
    /// Folds the middle axis of `[outer, count, inner]` with `Add` or `Max`.
    Reduce {
        fold: Binary,
        count: usize,
        inner: usize,
    },
    Norm(Norm),
    Rope(Rope),
    TopK(TopK),
}

impl RowOp {
    /// Whether each element of the result needs only the same element of each operand.
    pub fn is_elementwise(&self) -> bool {
        match self {
            Self::Scalar(_) | Self::Unary(_) | Self::Binary(_) | Self::Select => true,
            Self::View(_) | Self::Concat { .. } | Self::Gather { .. } | Self::Reduce { .. } => false,
            Self::Norm(_) | Self::Rope(_) | Self::TopK(_) => false,
        }
    }

    /// Whether it gives indices that it has chosen, as a router does.
    pub fn chooses_indices(&self) -> bool {
        match self {
            Self::TopK(_) => true,
            Self::Scalar(_) | Self::Unary(_) | Self::Binary(_) | Self::Select | Self::View(_) => false,
            Self::Concat { .. } | Self::Gather { .. } | Self::Reduce { .. } | Self::Norm(_) | Self::Rope(_) => false,
        }
    }

    /// Whether the last bit of an operand can change its result outright.
    pub fn can_tip(&self) -> bool {
        match self {
            Self::TopK(_) => true,
            Self::Unary(op) => matches!(op, Unary::Sign | Unary::Floor),
            Self::Binary(op) => matches!(op, Binary::Less | Binary::LessEqual | Binary::Equal | Binary::NotEqual),
            Self::Scalar(_) | Self::Select | Self::View(_) | Self::Concat { .. } | Self::Gather { .. } => false,
            Self::Reduce { .. } | Self::Norm(_) | Self::Rope(_) => false,
        }
    }

    /// Whether operands of these lengths give a result of `len` with every read in bounds.
    pub fn accepts(&self, operands: &[usize], len: usize) -> bool {
        if len == 0 {
            return false;
        }
        let repeats = operands.iter().all(|&operand| len.is_multiple_of(operand));
        match *self {
            Self::Scalar(_) => operands.is_empty() && len == 1,
            Self::Unary(_) => operands == [len],
            Self::Binary(_) => operands.len() == 2 && repeats,
            Self::Select => operands.len() == 3 && repeats,
            Self::View(ref view) => {
                let &[whole] = operands else { return false };
                let elements: usize = view.axes.iter().map(|axis| axis.size).product();
                elements == len && view.source(len - 1) < whole
            }
            Self::Concat { left, right } => {
                let &[first, second] = operands else { return false };
                left > 0 && first + second == len && first.is_multiple_of(left) && first / left * right == second
            }
            Self::Gather { count, inner, picks } => {
                let &[source, ids] = operands else { return false };
                ids * inner == len && ids * count * inner == source * picks && ids.is_multiple_of(picks)
            }
            Self::Reduce { fold, count, inner } => {
                matches!(fold, Binary::Add | Binary::Max) && operands == [len * count] && len.is_multiple_of(inner)
            }
            Self::Norm(norm) => norm.accepts(operands, len),
            Self::Rope(rope) => rope.accepts(operands, len),
            Self::TopK(top_k) => top_k.accepts(operands, len),
        }
    }

    /// The definition of each operation. Sums and functions are taken in f64 and rounded once.
    pub fn apply(&self, operands: &[&[f32]], len: usize) -> Vec<f32> {
        let at = |operand: usize, i: usize| f64::from(operands[operand][i % operands[operand].len()]);
        let each = |element: &dyn Fn(usize) -> f64| (0..len).map(|i| element(i) as f32).collect();
        match *self {
            Self::Scalar(value) => vec![value.get()],
            Self::Unary(op) => each(&|i| op.apply(at(0, i))),
            Self::Binary(op) => each(&|i| op.apply(at(0, i), at(1, i))),
            Self::Select => each(&|i| if at(0, i) != 0.0 { at(1, i) } else { at(2, i) }),
            Self::View(ref view) => each(&|i| at(0, view.source(i))),
            Self::Concat { left, right } => each(&|i| {
                let outer = i / (left + right);
                let along = i % (left + right);
                if along < left { at(0, outer * left + along) } else { at(1, outer * right + along - left) }
            }),
            Self::Gather { count, inner, picks } => each(&|i| {
                let pick = i / inner;
                let id = index(operands[1][pick], count);
                at(0, (pick / picks * count + id) * inner + i % inner)
            }),
            Self::Reduce { fold, count, inner } => each(&|i| {
                let item = |j| at(0, (i / inner * count + j) * inner + i % inner);
                (1..count).fold(item(0), |total, j| fold.apply(total, item(j)))
            }),
            Self::Norm(norm) => norm.apply(operands[0]),
            Self::Rope(rope) => rope.apply(operands[0], operands[1], operands[2]),
            Self::TopK(top_k) => top_k.apply(operands[0]),
        }
    }

    /// As a tape's listing shows it.
    pub fn name(&self) -> String {
        match self {
            Self::Scalar(value) => value.get().to_string(),
            Self::Unary(op) => op.name(),
            Self::Binary(op) => format!("{op:?}").to_lowercase(),
            Self::Select => "select".into(),
            Self::View(_) => "view".into(),
            Self::Concat { .. } => "concat".into(),
            Self::Gather { .. } => "gather".into(),
            Self::Reduce { fold: Binary::Add, .. } => "sum".into(),
            Self::Reduce { .. } => "largest".into(),
            Self::Norm(_) => "norm".into(),
            Self::Rope(_) => "rope".into(),
            Self::TopK(_) => "topk".into(),
        }
    }

    /// Its name with its settings, as the graph's text shows it.
    pub(super) fn describe(&self) -> String {
        let settings = match *self {
            Self::Scalar(_) | Self::Unary(_) | Self::Binary(_) | Self::Select => return self.name(),
            Self::View(View { offset, ref axes }) => {
                let axes = Vec::from_iter(axes.iter().map(|axis| (axis.size, axis.stride)));
                format!("offset {offset}, sizes and strides {axes:?}")
            }
            Self::Concat { left, right } => format!("{left} and {right}"),
            Self::Gather { count, inner, picks } => format!("{picks} of {count}, each {inner} wide"),
            Self::Reduce { count, inner, .. } => format!("{count}, each {inner} wide"),
            Self::Norm(Norm { width, eps }) => format!("width {width}, eps {:e}", eps.get()),
            Self::Rope(Rope { width, pairs, adjacent: true }) => format!("width {width}, {pairs} adjacent pairs"),
            Self::Rope(Rope { width, pairs, adjacent: false }) => format!("width {width}, {pairs} pairs"),
            Self::TopK(TopK { width, count }) => format!("{count} of {width}"),
        };
        format!("{}({settings})", self.name())
    }
}
