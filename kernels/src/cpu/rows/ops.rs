//! The operations of a row program, each as one loop that vectorizes.

use hipc_ir::op::{Axis, Binary, Unary, View, index, rank};
use hipc_ir::primitive::RowOp;
use hipc_ir::primitive::norm::Norm;
use hipc_ir::primitive::rope::Rope;
use hipc_ir::primitive::top_k::TopK;

use crate::cpu::math;

#[inline(always)]
fn map(a: &[f32], out: &mut [f32], function: impl Fn(f32) -> f32) {
    for (out, &a) in out.iter_mut().zip(a) {
        *out = function(a);
    }
}

/// An operand that is shorter than the result repeats.
#[inline(always)]
fn zip(a: &[f32], b: &[f32], out: &mut [f32], function: impl Fn(f32, f32) -> f32) {
    match (a, b) {
        (_, &[b]) if a.len() == out.len() => map(a, out, |a| function(a, b)),
        (&[a], _) if b.len() == out.len() => map(b, out, |b| function(a, b)),
        _ => {
            let mut at = 0;
            while at < out.len() {
                let a = &a[at % a.len()..];
                let b = &b[at % b.len()..];
                for ((out, &a), &b) in out[at..].iter_mut().zip(a).zip(b) {
                    *out = function(a, b);
                }
                at += a.len().min(b.len());
            }
        }
    }
}

/// [`RowOp::apply`], in f32 and in place.
/// Operands that the operation does not take may be anything.
#[inline(always)]
pub(in crate::cpu) fn apply(op: &RowOp, [a, b, c]: [&[f32]; 3], out: &mut [f32]) {
    match *op {
        RowOp::Scalar(value) => out[0] = value.get(),
        RowOp::Unary(Unary::Exp) => map(a, out, math::exp),
        RowOp::Unary(Unary::Sigmoid) => map(a, out, math::sigmoid),
        RowOp::Unary(Unary::Tanh) => map(a, out, math::tanh),
        RowOp::Unary(Unary::Sqrt) => map(a, out, f32::sqrt),
        RowOp::Unary(Unary::Abs) => map(a, out, f32::abs),
        RowOp::Unary(Unary::Floor) => map(a, out, f32::floor),
        RowOp::Unary(Unary::Erf) => map(a, out, math::erf),
        RowOp::Unary(rare) => map(a, out, |a| rare.apply(f64::from(a)) as f32),
        RowOp::Binary(Binary::Add) => zip(a, b, out, |a, b| a + b),
        RowOp::Binary(Binary::Sub) => zip(a, b, out, |a, b| a - b),
        RowOp::Binary(Binary::Mul) => zip(a, b, out, |a, b| a * b),
        RowOp::Binary(Binary::Div) => zip(a, b, out, |a, b| a / b),
        RowOp::Binary(Binary::Max) => zip(a, b, out, math::max),
        RowOp::Binary(Binary::Min) => zip(a, b, out, |a, b| if a < b || a.is_nan() { a } else { b }),
        RowOp::Binary(Binary::Less) => zip(a, b, out, |a, b| f32::from(a < b)),
        RowOp::Binary(Binary::LessEqual) => zip(a, b, out, |a, b| f32::from(a <= b)),
        RowOp::Binary(Binary::Equal) => zip(a, b, out, |a, b| f32::from(a == b)),
        RowOp::Binary(rare) => zip(a, b, out, |a, b| rare.apply(f64::from(a), f64::from(b)) as f32),
        RowOp::Select => {
            let operands = a.iter().cycle().zip(b.iter().cycle().zip(c.iter().cycle()));
            out.iter_mut()
                .zip(operands)
                .for_each(|(out, (&mask, (&yes, &no)))| *out = if mask != 0.0 { yes } else { no });
        }
        RowOp::View(ref view) => copy_view(view, a, out),
        RowOp::Concat { left, right } => {
            for (out, (a, b)) in out.chunks_mut(left + right).zip(a.chunks(left).zip(b.chunks(right))) {
                out[..left].copy_from_slice(a);
                out[left..].copy_from_slice(b);
            }
        }
        RowOp::Gather { count, inner, picks } => {
            for (at, (out, &id)) in out.chunks_mut(inner).zip(b).enumerate() {
                out.copy_from_slice(&a[(at / picks * count + index(id, count)) * inner..][..inner]);
            }
        }
        RowOp::Reduce { fold: Binary::Add, count, inner } => reduce(a, count, inner, out, 0.0, |a, b| a + b),
        RowOp::Reduce { count, inner, .. } => reduce(a, count, inner, out, f32::NEG_INFINITY, math::max),
        RowOp::Norm(Norm { width, eps }) => {
            for (out, a) in out.chunks_mut(width).zip(a.chunks(width)) {
                let inverse = 1.0 / (math::fold(a, 0.0, |a| a * a, |a, b| a + b) / width as f32 + eps.get()).sqrt();
                // Squares that overflow must not turn a row into zeros in silence.
                let inverse = if inverse == 0.0 { f32::NAN } else { inverse };
                map(a, out, |a| a * inverse);
            }
        }
        RowOp::Rope(Rope { width, pairs, adjacent }) => {
            for (out, a) in out.chunks_mut(width).zip(a.chunks(width)) {
                out[2 * pairs..].copy_from_slice(&a[2 * pairs..]);
                rotate(&a[..2 * pairs], &b[..pairs], &c[..pairs], adjacent, &mut out[..2 * pairs]);
            }
        }
        RowOp::TopK(TopK { width, count }) => {
            for (out, a) in out.chunks_mut(count).zip(a.chunks(width)) {
                // A key is a value's rank above its inverted index, so the largest is the best, and of equals the first.
                let keys = || a.iter().zip(0u32..).map(|(&value, at)| u64::from(rank(value)) << 32 | u64::from(!at));
                let mut previous = u64::MAX;
                for (nth, out) in out.iter_mut().enumerate() {
                    // The largest key below the last one that was taken.
                    previous = keys().map(|key| if nth == 0 || key < previous { key } else { 0 }).fold(0, u64::max);
                    *out = !(previous as u32) as f32;
                }
            }
        }
    }
}

#[inline(always)]
fn copy_view(view: &View, a: &[f32], out: &mut [f32]) {
    let Axis { size: run, stride } = view.axes.last().copied().unwrap_or(Axis { size: 1, stride: 1 });
    for (nth, out) in out.chunks_mut(run).enumerate() {
        let from = &a[view.source(nth * run)..];
        match stride {
            0 => out.fill(from[0]),
            1 => out.copy_from_slice(&from[..run]),
            _ => out.iter_mut().zip(from.iter().step_by(stride)).for_each(|(out, &a)| *out = a),
        }
    }
}

#[inline(always)]
fn reduce(a: &[f32], count: usize, inner: usize, out: &mut [f32], neutral: f32, join: impl Fn(f32, f32) -> f32) {
    for (out, a) in out.chunks_mut(inner).zip(a.chunks(count * inner)) {
        if inner == 1 {
            out[0] = math::fold(a, neutral, |a| a, &join);
            continue;
        }
        out.copy_from_slice(&a[..inner]);
        for next in a[inner..].chunks(inner) {
            out.iter_mut().zip(next).for_each(|(out, &next)| *out = join(*out, next));
        }
    }
}

#[inline(always)]
fn rotate(a: &[f32], cos: &[f32], sin: &[f32], adjacent: bool, out: &mut [f32]) {
    let turn = |x: f32, y: f32, (cos, sin): (&f32, &f32)| [x * cos - y * sin, y * cos + x * sin];
    let angles = cos.iter().zip(sin);
    if adjacent {
        for ((out, &[x, y]), angle) in out.as_chunks_mut().0.iter_mut().zip(a.as_chunks().0).zip(angles) {
            *out = turn(x, y, angle);
        }
    } else {
        let (xs, ys) = a.split_at(cos.len());
        let (first, second) = out.split_at_mut(cos.len());
        for (((first, second), (&x, &y)), angle) in first.iter_mut().zip(second).zip(xs.iter().zip(ys)).zip(angles) {
            [*first, *second] = turn(x, y, angle);
        }
    }
}
