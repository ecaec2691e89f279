//! What the verifier and the listings ask of each kind of kernel.

use std::fmt;

use super::kernel::{Access, Kernel, Operand};
use super::program::RowProgram;
use crate::backend::Backend;
use crate::fault::Rule;
use crate::types::{Type, Typed};

/// The description of one kind of kernel: a variant of `Work`.
pub(crate) trait KernelKind {
    /// As a listing shows it.
    fn name(&self) -> &'static str;

    /// States all that the kernel needs of its operands. It gives `None` only where an operand's type is unknown, which
    /// `check` has then reported.
    fn verify(&self, check: &mut Check) -> Option<()>;

    fn traits(&self, kernel: &Kernel) -> Traits;

    /// What a listing says of it, beside its operands.
    fn details(&self) -> Vec<String> {
        Vec::new()
    }

    /// The row programs in it, in the order in which they run.
    fn programs(&self) -> Vec<&RowProgram> {
        Vec::new()
    }
}

/// What those who judge or measure a kernel need to know of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    /// Whether it rounds to bf16 on the way, with no buffer to show for it.
    pub rounds_inside: bool,
    /// Whether its results are indices, which a last bit of an input can tip and which have no rounding of their own.
    pub gives_indices: bool,
    /// The most cached keys that one row reads, if not all.
    pub keys_read: Option<usize>,
}

/// One kernel under the verifier, with what has been found wrong so far.
pub(crate) struct Check<'a> {
    pub kernel: &'a Kernel,
    pub backend: &'a Backend,
    /// The floats that the host fetches for each row.
    pub fetched: usize,
    /// The tokens that the row table's sets have room for.
    pub vocabulary: usize,
    /// For each parameter, whether an operand names it.
    named: Vec<bool>,
    reasons: Vec<(Rule, String)>,
}

impl<'a> Check<'a> {
    /// Everything that is wrong with a kernel by itself.
    pub fn faults(kernel: &'a Kernel, backend: &'a Backend, fetched: usize, vocabulary: usize) -> Vec<(Rule, String)> {
        let named = vec![false; kernel.params.len()];
        let mut check = Self { kernel, backend, fetched, vocabulary, named, reasons: Vec::new() };
        let is_whole = kernel.work.kind().verify(&mut check).is_some();
        // The verifier takes a declared write as done, so a parameter that nothing uses could hide a stale buffer.
        if is_whole && check.reasons.is_empty() {
            for param in 0..kernel.params.len() {
                check.require(check.named[param], format_args!("parameter {param} is declared, and never used"));
            }
        }
        check.reasons
    }

    /// States a condition of [`Rule::Kernel`], with what to say if it does not hold.
    pub fn require(&mut self, holds: bool, otherwise: fmt::Arguments) {
        self.require_by(Rule::Kernel, holds, otherwise);
    }

    pub fn require_by(&mut self, rule: Rule, holds: bool, otherwise: fmt::Arguments) {
        if !holds {
            self.reasons.push((rule, format!("in `{}`, {otherwise}", self.kernel.work.name())));
        }
    }

    /// The type of an operand, which must have been declared with this access.
    pub fn operand<T: Typed>(&mut self, name: &str, operand: Operand<T>, access: Access) -> Option<T> {
        let Some(&param) = self.kernel.params.get(operand.param) else {
            self.require(false, format_args!("`{name}` is {operand:?}, which it does not have"));
            return None;
        };
        self.named[operand.param] = true;
        let declared = param.access;
        let is_declared = declared == access || (declared == Access::ReadEarly && access == Access::Read);
        self.require(is_declared, format_args!("`{name}` is declared as {declared:?}, but used as {access:?}"));
        let found = T::of(param.ty);
        self.require(found.is_some(), format_args!("`{name}` is {}, not {}", param.ty, T::KIND));
        found
    }

    /// States that an operand has exactly this type.
    pub fn expect<T: Typed>(&mut self, name: &str, operand: Operand<T>, access: Access, expected: T) {
        if let Some(found) = self.operand(name, operand, access) {
            let found: Type = found.into();
            let expected: Type = expected.into();
            self.require(found == expected, format_args!("`{name}` is {found}, not {expected}"));
        }
    }

    /// States that the back end has something, such as "epilogues".
    pub fn supports(&mut self, has: bool, what: &str) {
        let backend = self.backend;
        self.require(has, format_args!("{} has no {what}", backend.name));
    }
}
