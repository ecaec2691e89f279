//! A product that a back end's library computes, and the kernel that dequantizes a matrix for it.

use serde::Serialize;

use crate::format::Format;
use crate::primitive::check::{Check, KernelKind, Traits};
use crate::primitive::kernel::{Access, Kernel, Operand};
use crate::types::{Expanded, Matrix, RowType, Type};

/// A library's product of bf16 rows and a row-major bf16 matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Gemm {
    pub input: Operand<RowType>,
    pub weight: GemmWeight,
    pub output: Operand<RowType>,
}

/// The matrix of a [`Gemm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum GemmWeight {
    /// A weight that is bf16 already.
    Stored(Operand<Matrix>),
    /// What an [`Expand`] has made of a weight.
    Expanded(Operand<Expanded>),
}

/// Dequantizes a matrix for a [`Gemm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Expand {
    pub weight: Operand<Matrix>,
    pub output: Operand<Expanded>,
}

impl Expanded {
    /// The bf16 matrix that has the same bytes.
    pub fn matrix(self) -> Matrix {
        Matrix { format: Format::BF16, experts: 1, rows: self.rows, columns: self.columns }
    }
}

impl GemmWeight {
    /// Its place among the kernel's parameters.
    pub fn param(self) -> usize {
        match self {
            Self::Stored(weight) => weight.param,
            Self::Expanded(weight) => weight.param,
        }
    }

    pub fn matrix(self, kernel: &Kernel) -> Matrix {
        match self {
            Self::Stored(weight) => kernel.ty(weight),
            Self::Expanded(weight) => kernel.ty(weight).matrix(),
        }
    }
}

impl KernelKind for Gemm {
    fn name(&self) -> &'static str {
        "gemm"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        check.supports(check.backend.matmuls.library.is_some(), "library of products");
        let matrix = match self.weight {
            GemmWeight::Stored(weight) => check.operand("weight", weight, Access::Read)?,
            GemmWeight::Expanded(weight) => check.operand("weight", weight, Access::Read)?.matrix(),
        };
        let is_plain = matrix.format == Format::BF16 && matrix.experts == 1;
        check.require(is_plain, format_args!("`weight` is {}, not one matrix of bf16", Type::Matrix(matrix)));
        check.expect("input", self.input, Access::Read, RowType::bf16(matrix.columns));
        check.expect("output", self.output, Access::Write, RowType::f32(matrix.rows));
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits { rounds_inside: matches!(self.weight, GemmWeight::Expanded(_)), ..Traits::default() }
    }
}

impl KernelKind for Expand {
    fn name(&self) -> &'static str {
        "expand"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        check.supports(check.backend.matmuls.library.is_some(), "library of products");
        let Matrix { format, experts, rows, columns } = check.operand("weight", self.weight, Access::Read)?;
        check.require(
            matches!(format, Format::Quantized(_)),
            format_args!("`weight` is of {format}, which is not quantized"),
        );
        check.require(experts == 1, format_args!("`weight` has {experts} experts"));
        check.expect("output", self.output, Access::Write, Expanded { rows, columns });
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }
}
