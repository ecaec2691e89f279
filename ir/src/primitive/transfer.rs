//! The copy of a value from one device to another. No program calls it: the emitter adds one wherever a launch reads
//! what another device has computed.

use serde::Serialize;

use super::check::{Check, KernelKind, Traits};
use super::kernel::{Access, Kernel, Operand};
use crate::types::RowType;

/// Copies rows to the device of its launch. `input` is the one operand of any kernel that lies on another device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Transfer {
    pub input: Operand<RowType>,
    pub output: Operand<RowType>,
}

impl KernelKind for Transfer {
    fn name(&self) -> &'static str {
        "send"
    }

    fn verify(&self, check: &mut Check) -> Option<()> {
        let input = check.operand("input", self.input, Access::Read)?;
        check.expect("output", self.output, Access::Write, input);
        Some(())
    }

    fn traits(&self, _: &Kernel) -> Traits {
        Traits::default()
    }
}
