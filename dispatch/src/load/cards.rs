//! Opens the devices that a model may use.

use std::sync::Arc;

use hipc_ir::format::Weights;
use hipc_ir::graph::Graph;
use hipc_ir::limits;

use crate::device::{Cpu, Cuda, Device, Emulated};
use crate::tune::KeptTuning;
use crate::{Compiler, Error, Gpus, Result, Settings};

/// The devices that run tapes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Cpu,
    Cuda,
    Emulated,
}

impl Kind {
    /// The numbers of the devices that the settings allow, in the order of their use. The CPU can be any number of ranks.
    pub fn numbers(self, settings: &Settings) -> Result<Vec<usize>> {
        let count = match self {
            Kind::Cpu => return Ok(Vec::from_iter(0..settings.lowering.ranks)),
            Kind::Cuda => Cuda::count()?,
            Kind::Emulated => Emulated::COUNT,
        };
        let Gpus::These(numbers) = &settings.gpus else { return Ok(Vec::from_iter(0..count.clamp(1, limits::CARDS))) };
        match numbers.iter().find(|&&number| number >= count) {
            Some(absent) => Err(Error::Device(format!("there is no GPU {absent}: {}", present(count)))),
            None => Ok(numbers.clone()),
        }
    }

    pub fn open(
        self,
        number: usize,
        graph: &Graph,
        weights: &Arc<dyn Weights>,
        settings: &Settings,
    ) -> Result<Box<dyn Device>> {
        Ok(match self {
            Kind::Cpu => {
                let mut cpu = Cpu::new(settings, weights.clone());
                cpu.keeps_tables = graph.encodes.is_some();
                Box::new(cpu)
            }
            Kind::Cuda => Box::new(Cuda::open(number, settings)?),
            Kind::Emulated => Box::new(Emulated::new(settings)?),
        })
    }
}

/// The GPUs that there are, in words.
pub(super) fn present(count: usize) -> String {
    match count {
        0 => "there is none".into(),
        1 => "there is only GPU 0".into(),
        _ => format!("there are GPUs 0 to {}", count - 1),
    }
}

/// Gives a GPU what `hipc tune` has found for its kind of card, and says where that is kept.
pub(super) fn tune_as_kept(device: &mut dyn Device, compiler: &Compiler, settings: &Settings) -> Option<KeptTuning> {
    let description = device.description();
    let kept = KeptTuning::new(settings.tuning_cache.as_ref()?, &description.name, description.tuning?.card, compiler);
    if let Some(tuning) = kept.get() {
        tracing::info!("using what `hipc tune` has found: {tuning:?}");
        device.tune(tuning);
    }
    Some(kept)
}
