//! Operations on one row's arrays, and the plain loops that define them.
//!
//! Arrays are flat. An operand of an elementwise operation repeats until it is as long as the result.

use serde::Serialize;

/// An f32 that can be compared and hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Real(u32);

impl Real {
    pub fn new(value: f32) -> Self {
        Self(value.to_bits())
    }

    pub fn get(self) -> f32 {
        f32::from_bits(self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Unary {
    Abs,
    Sign,
    Floor,
    Sqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Softplus,
    Erf,
}

impl Unary {
    pub const ALL: [Self; 12] = [
        Self::Abs,
        Self::Sign,
        Self::Floor,
        Self::Sqrt,
        Self::Exp,
        Self::Log,
        Self::Sin,
        Self::Cos,
        Self::Tanh,
        Self::Sigmoid,
        Self::Softplus,
        Self::Erf,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Uses `libm`, so that a value folded at compile time is the same on every machine.
    pub fn apply(self, x: f64) -> f64 {
        match self {
            Self::Abs => x.abs(),
            Self::Sign if x == 0.0 => x,
            Self::Sign => x.signum(),
            Self::Floor => x.floor(),
            Self::Sqrt => x.sqrt(),
            Self::Exp => libm::exp(x),
            Self::Log => libm::log(x),
            Self::Sin => libm::sin(x),
            Self::Cos => libm::cos(x),
            Self::Tanh => libm::tanh(x),
            Self::Sigmoid => 1.0 / (1.0 + libm::exp(-x)),
            Self::Softplus => x.max(0.0) + libm::log1p(libm::exp(-x.abs())),
            Self::Erf => libm::erf(x),
        }
    }
}

/// A comparison gives 1 or 0. `Min` and `Max` pass a NaN on, so that it reaches the logits and is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Min,
    Max,
    Less,
    LessEqual,
    Equal,
    NotEqual,
}

impl Binary {
    pub fn apply(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Pow => libm::pow(a, b),
            Self::Min if a < b || a.is_nan() => a,
            Self::Max if a > b || a.is_nan() => a,
            Self::Min | Self::Max => b,
            Self::Less => f64::from(a < b),
            Self::LessEqual => f64::from(a <= b),
            Self::Equal => f64::from(a == b),
            Self::NotEqual => f64::from(a != b),
        }
    }
}

/// Reads an array through sizes and strides, outermost first. A stride of 0 repeats.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct View {
    pub offset: usize,
    pub axes: Vec<(usize, usize)>,
}

impl View {
    /// Drops axes of one element and joins those that follow each other in memory.
    pub fn new(offset: usize, axes: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut joined: Vec<(usize, usize)> = Vec::new();
        for (size, stride) in axes.into_iter().filter(|axis| axis.0 != 1) {
            match joined.last_mut() {
                Some(outer) if outer.1 == size * stride => *outer = (outer.0 * size, stride),
                _ => joined.push((size, stride)),
            }
        }
        Self { offset, axes: joined }
    }

    /// Where element `at` of the view stands in its operand.
    pub fn source(&self, mut at: usize) -> usize {
        self.axes.iter().rev().fold(self.offset, |from, &(size, stride)| {
            let along = at % size;
            at /= size;
            from + along * stride
        })
    }

    pub fn is_contiguous(&self) -> bool {
        matches!(self.axes[..], [] | [(_, 1)])
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum RowOp {
    Scalar(Real),
    Unary(Unary),
    Binary(Binary),
    /// Condition, value where it is not 0, value where it is.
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
    /// Divides each `width` elements by the root of their mean square plus `eps`.
    Norm {
        width: usize,
        eps: Real,
    },
    /// Rotates the first `2 * pairs` of each `width` elements, by cosines and sines in the next two operands.
    Rope {
        width: usize,
        pairs: usize,
        adjacent: bool,
    },
    /// The indices of the `count` largest of each `width` elements: largest first, ties to the lowest index.
    TopK {
        width: usize,
        count: usize,
    },
}

/// An index held in an f32, kept below `count` whatever the value.
pub fn index(value: f32, count: usize) -> usize {
    (value as usize).min(count - 1)
}

/// An integer that orders as the float does. Zeros are equal and NaN is largest, so that a router passes it on.
pub fn rank(value: f32) -> u32 {
    let bits = (value + 0.0).to_bits();
    if value.is_nan() { u32::MAX } else { bits ^ (((bits as i32) >> 31) as u32 | 1 << 31) }
}

impl RowOp {
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Scalar(_) | Self::Unary(_) | Self::Binary(_) | Self::Select)
    }

    /// Whether operands of these lengths give a result of `len` with every read in bounds.
    pub fn accepts(&self, operands: &[usize], len: usize) -> bool {
        let repeats = || operands.iter().all(|&operand| len.is_multiple_of(operand));
        match (self, operands) {
            _ if len == 0 => false,
            (Self::Scalar(_), []) => len == 1,
            (Self::Unary(_), &[a]) => a == len,
            (Self::Binary(_), [_, _]) | (Self::Select, [_, _, _]) => repeats(),
            (Self::View(view), &[a]) => {
                view.axes.iter().map(|axis| axis.0).product::<usize>() == len && view.source(len - 1) < a
            }
            (&Self::Concat { left, right }, &[a, b]) => a + b == len && a.is_multiple_of(left) && a / left * right == b,
            (&Self::Gather { count, inner, picks }, &[a, ids]) => {
                ids * inner == len && ids * count * inner == a * picks && ids.is_multiple_of(picks)
            }
            (&Self::Reduce { count, inner, .. }, &[a]) => a == len * count && len.is_multiple_of(inner),
            (&Self::Norm { width, .. }, &[a]) => a == len && len.is_multiple_of(width),
            (&Self::Rope { width, pairs, .. }, &[a, cos, sin]) => {
                a == len && len.is_multiple_of(width) && 2 * pairs <= width && [cos, sin] == [pairs; 2]
            }
            (&Self::TopK { width, count }, &[a]) => {
                count <= width && a.is_multiple_of(width) && a / width * count == len
            }
            _ => false,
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
            Self::Concat { left, right } => each(&|i| match (i / (left + right), i % (left + right)) {
                (outer, along) if along < left => at(0, outer * left + along),
                (outer, along) => at(1, outer * right + along - left),
            }),
            Self::Gather { count, inner, picks } => {
                each(&|i| at(0, (i / inner / picks * count + index(operands[1][i / inner], count)) * inner + i % inner))
            }
            Self::Reduce { fold, count, inner } => each(&|i| {
                let item = |j| at(0, (i / inner * count + j) * inner + i % inner);
                (1..count).fold(item(0), |total, j| fold.apply(total, item(j)))
            }),
            Self::Norm { width, eps } => {
                let mean_square =
                    |group: &[f32]| group.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / width as f64;
                let roots: Vec<_> =
                    operands[0].chunks(width).map(|group| (mean_square(group) + f64::from(eps.get())).sqrt()).collect();
                each(&|i| at(0, i) / roots[i / width])
            }
            Self::Rope { width, pairs, adjacent } => each(&|i| {
                let along = i % width;
                let (pair, second, gap) =
                    if adjacent { (along / 2, along % 2 == 1, 1) } else { (along % pairs, along >= pairs, pairs) };
                match second {
                    _ if along >= 2 * pairs => at(0, i),
                    false => at(0, i) * at(1, pair) - at(0, i + gap) * at(2, pair),
                    true => at(0, i) * at(1, pair) + at(0, i - gap) * at(2, pair),
                }
            }),
            Self::TopK { width, count } => {
                let best = |group: &[f32]| {
                    let mut order: Vec<_> = (0..width).collect();
                    order.sort_by_key(|&j| std::cmp::Reverse(rank(group[j])));
                    order.into_iter().take(count).map(|j| j as f32)
                };
                operands[0].chunks(width).flat_map(best).collect()
            }
        }
    }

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
            Self::Norm { .. } => "norm".into(),
            Self::Rope { .. } => "rope".into(),
            Self::TopK { .. } => "topk".into(),
        }
    }
}
