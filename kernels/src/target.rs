//! The list of back ends.

use std::fmt;
use std::str::FromStr;

use hipc_ir::backend::{Backend, Build};
use hipc_ir::tape::{Kernel, Work};

use crate::layout::Order;
use crate::{cpu, cuda};

/// A back end, with the kind of device that its kernels are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Cpu,
    /// An NVIDIA GPU of this compute capability, such as 90.
    Cuda(u32),
}

impl Target {
    /// What the passes and the verifier know of it.
    pub fn backend(self, thresholds: cuda::Thresholds) -> Backend {
        match self {
            Target::Cpu => cpu::backend(self.to_string()),
            Target::Cuda(capability) => cuda::backend(self.to_string(), capability, thresholds),
        }
    }

    /// What it makes of a kernel, for the tape and its hash.
    pub fn build(self, kernel: &Kernel) -> Build {
        let backend = self.to_string();
        if matches!(kernel.work, Work::Transfer(_) | Work::Collective(_)) {
            return Build { backend, source: "transfer".into(), geometry: None };
        }
        match self {
            Target::Cpu => cpu::build(backend),
            Target::Cuda(capability) => cuda::build(backend, capability, kernel),
        }
    }

    /// How its kernels want floats and cache pages laid out.
    pub fn order(self) -> Order {
        match self {
            Target::Cpu => Order::Tiles,
            Target::Cuda(_) => Order::Rows,
        }
    }

    /// The rows that suit it, in a batch of a prompt.
    pub fn batch_rows(self, exact: bool) -> usize {
        match self {
            Target::Cpu => 512,
            // Exact attention needs far more scratch for each row.
            Target::Cuda(_) if exact => 128,
            Target::Cuda(_) => 2048,
        }
    }

    /// Whether its kernels run in this process, where they read the row table and the checkpoint as they are. Any other
    /// back end has memory of its own, and compiles its kernels before they run.
    pub fn is_host(self) -> bool {
        match self {
            Target::Cpu => true,
            Target::Cuda(_) => false,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Target::Cpu => f.write_str("cpu"),
            Target::Cuda(capability) => write!(f, "sm_{capability}"),
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "cpu" {
            return Ok(Target::Cpu);
        }
        match text.strip_prefix("sm_").map(str::parse) {
            Some(Ok(capability)) if capability >= cuda::OLDEST => Ok(Target::Cuda(capability)),
            _ => Err(format!("a target is `cpu`, or `sm_{}` or later", cuda::OLDEST)),
        }
    }
}
