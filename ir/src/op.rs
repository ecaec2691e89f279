//! Arithmetic on single numbers, and views of flat arrays.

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

/// A function of one number.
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

/// A function of two numbers. A comparison gives 1 or 0. `Min` and `Max` pass a NaN on, so that it reaches the logits and
/// is reported.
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

/// One axis of a [`View`]. A stride of 0 repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Axis {
    pub size: usize,
    pub stride: usize,
}

/// Reads an array through axes, outermost first.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct View {
    pub offset: usize,
    pub axes: Vec<Axis>,
}

impl View {
    /// Drops axes of one element and joins those that follow each other in memory.
    pub fn new(offset: usize, axes: impl IntoIterator<Item = Axis>) -> Self {
        let mut joined: Vec<Axis> = Vec::new();
        for axis in axes.into_iter().filter(|axis| axis.size != 1) {
            match joined.last_mut() {
                Some(outer) if outer.stride == axis.size * axis.stride => {
                    *outer = Axis { size: outer.size * axis.size, stride: axis.stride };
                }
                _ => joined.push(axis),
            }
        }
        Self { offset, axes: joined }
    }

    /// Where element `at` of the view stands in its operand.
    pub fn source(&self, mut at: usize) -> usize {
        let mut source = self.offset;
        for axis in self.axes.iter().rev() {
            source += at % axis.size * axis.stride;
            at /= axis.size;
        }
        source
    }

    pub fn is_contiguous(&self) -> bool {
        matches!(self.axes[..], [] | [Axis { stride: 1, .. }])
    }

    /// Whether it reads the start of its operand, once or over and over.
    pub fn only_repeats(&self) -> bool {
        let is_repeat = |axis: &Axis| axis.stride == 0;
        let inner = if self.axes.first().is_some_and(is_repeat) { &self.axes[1..] } else { &self.axes[..] };
        matches!(inner, [] | [Axis { stride: 1, .. }])
    }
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
