//! What `hipc quantize` says of the file that it has written.

use std::collections::BTreeMap;
use std::fmt::Write;

use hipc_arch::{Conversion, FileTensor, GgmlType, Role};
use hipc_dispatch::size;
use serde::Serialize;

use crate::quantize::judge::Distance;
use crate::quantize::rounder::Scarce;

/// The matrices of one type.
#[derive(Default, Serialize)]
pub struct Share {
    tensors: usize,
    pub bytes: u64,
}

/// The result of `hipc quantize`.
#[derive(Serialize)]
pub struct Report {
    pub out: String,
    pub bytes: u64,
    pub bits_per_weight: f64,
    pub types: BTreeMap<&'static str, Share>,
    pub calibration_tokens: usize,
    /// The file of stored Hessians, if one took the place of a text.
    pub hessians: Option<String>,
    pub scarce_experts: Scarce,
    /// Absent if nothing was rounded to blocks.
    pub held_out: Option<Distance>,
    pub seconds: f64,
}

pub fn shares(conversion: &Conversion, types: &[GgmlType]) -> BTreeMap<&'static str, Share> {
    let mut shares = BTreeMap::<_, Share>::new();
    for (tensor, kind) in conversion.tensors.iter().zip(types).filter(|(tensor, _)| tensor.role != Role::Exact) {
        let share = shares.entry(kind.name()).or_default();
        share.tensors += 1;
        share.bytes += kind.bytes(tensor.weights()) as u64;
    }
    shares
}

pub fn bits_per_weight(conversion: &Conversion, tensor_bytes: u64) -> f64 {
    8.0 * tensor_bytes as f64 / conversion.tensors.iter().map(FileTensor::weights).sum::<usize>() as f64
}

impl Report {
    pub fn text(&self) -> String {
        let mut text = format!(
            "wrote {}: {}, {:.2} bits for a weight, in {:.0} s\n",
            self.out,
            size(self.bytes),
            self.bits_per_weight,
            self.seconds
        );
        for (name, Share { tensors, bytes }) in &self.types {
            _ = writeln!(text, "  {name:<7}{tensors:>5} tensor(s) {:>10}", size(*bytes));
        }
        if self.calibration_tokens > 0 {
            _ = writeln!(text, "calibrated on {} tokens", self.calibration_tokens);
        }
        if let Some(path) = &self.hessians {
            _ = writeln!(text, "rounded against the Hessians in {path}");
        }
        if let Some(fewest) = self.scarce_experts.values().flat_map(BTreeMap::values).min() {
            let counts = || self.scarce_experts.values().flat_map(BTreeMap::values);
            let unreached = counts().filter(|&&tokens| tokens == 0).count();
            _ = writeln!(
                text,
                "{} input(s) of experts had fewer tokens than columns, down to {fewest}, and {unreached} had none: they are rounded \
                 more plainly. --json lists them, and more --calibration-tokens may help",
                counts().count()
            );
        }
        if let Some(Distance { tokens, kl_mean, top1_agreement, .. }) = &self.held_out {
            // Nothing says which text stored Hessians are of.
            let other = if self.calibration_tokens > 0 { " other" } else { "" };
            _ = writeln!(
                text,
                "on {tokens}{other} tokens: mean KL {kl_mean:.5}, the same best token at {:.1}%",
                100.0 * top1_agreement
            );
        }
        text
    }
}
