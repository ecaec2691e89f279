//! Kernels as data. A kernel names its buffers by their place among its parameters, so equal layers share kernels.

use std::fmt;
use std::marker::PhantomData;

use serde::Serialize;

use super::Work;
use super::check::Traits;
use super::program::RowProgram;
use crate::backend::Backend;
use crate::id::{KernelId, indexes};
use crate::table::Header;
use crate::types::{Type, Typed};

/// Work on typed parameters, which a launch gives buffers to.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Kernel {
    pub work: Work,
    pub params: Vec<Param>,
    pub domain: Domain,
    /// The most rows that it runs on.
    pub rows: usize,
}

indexes!(KernelId => Kernel);

/// What a kernel asks of one of its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Param {
    pub ty: Type,
    pub access: Access,
}

/// What a kernel does with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Access {
    Read,
    /// Read before an overlapped launch waits for the one above it.
    ReadEarly,
    /// Of each row, one run of floats is read. The launch says where it starts, so layers that each read their own part of
    /// a buffer still share a kernel.
    ReadPart,
    Write,
    /// Written and read by the launch alone.
    Scratch,
    /// Read as the last forward left it, and written.
    Update,
}

impl Access {
    /// Whether it only reads.
    pub fn is_read(self) -> bool {
        matches!(self, Self::Read | Self::ReadEarly | Self::ReadPart)
    }
}

/// The rows that a launch runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Domain {
    All,
    /// Those that want logits or, in an encoder, those that pooling makes.
    Wanted,
}

impl Domain {
    pub fn count(self, header: Header) -> usize {
        match self {
            Domain::All => header.rows as usize,
            Domain::Wanted => header.wanted as usize,
        }
    }
}

/// One of a kernel's parameters, which the verifier has proved to hold a `T`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(transparent, bound = "")]
pub struct Operand<T> {
    /// Its place among the parameters.
    pub param: usize,
    #[serde(skip)]
    holds: PhantomData<T>,
}

impl<T> Operand<T> {
    pub const fn new(param: usize) -> Self {
        Self { param, holds: PhantomData }
    }
}

impl<T> fmt::Debug for Operand<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "parameter {}", self.param)
    }
}

impl Kernel {
    /// The type of an operand. It panics if the parameter holds something else, which in a verified tape none does.
    #[inline]
    pub fn ty<T: Typed>(&self, operand: Operand<T>) -> T {
        let ty = self.params[operand.param].ty;
        T::of(ty).unwrap_or_else(|| panic!("{operand:?} is {ty}, not {}", T::KIND))
    }

    /// The rows of a parameter that it uses. Only a pooling reads other rows than it writes.
    pub fn domain_of(&self, param: usize) -> Domain {
        match self.work {
            Work::Pool(pool) if pool.input.param == param => Domain::All,
            _ => self.domain,
        }
    }

    pub fn traits(&self) -> Traits {
        self.work.kind().traits(self)
    }

    /// Two launches in a row on one device overlap if this holds for both of their kernels.
    pub fn may_overlap(&self, backend: &Backend) -> bool {
        backend.overlaps && self.work.is_ours()
    }
}

impl Work {
    /// As a listing shows it.
    pub fn name(&self) -> &'static str {
        self.kind().name()
    }

    /// Whether a back end runs it as a kernel of ours, which may overlap another. A library runs a
    /// `Gemm` or a `Collective`, and the executor a `Transfer`.
    pub fn is_ours(&self) -> bool {
        !matches!(self, Work::Gemm(_) | Work::Transfer(_) | Work::Collective(_))
    }

    /// The row programs in it, in the order in which they run.
    pub fn programs(&self) -> impl Iterator<Item = &RowProgram> {
        self.kind().programs().into_iter()
    }
}
