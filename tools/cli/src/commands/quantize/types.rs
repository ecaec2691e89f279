//! Chooses the type of each of a file's tensors.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hipc_arch::{Conversion, Draft, FileTensor, GgmlType, Role};
use hipc_dispatch::{size, warn};
use serde_json::{Map, Value};

use super::Args;
use crate::quantize::allocation::{self, Offer};
use crate::quantize::presets::{self, Recipe};
use crate::quantize::rounder::{Calibration, Rounder};
use crate::quantize::sensitivity;
use crate::quantize::stream::{Setup, Window, scratch_file};

/// The type in which each matrix is probed. Its blocks fit wherever any do.
const PROBED: &str = "Q4_0";
/// The windows that give the probes' Hessians.
const HESSIAN_WINDOWS: usize = 8;
/// The probes are the starts of so many other windows, with so many tokens each.
const PROBE_WINDOWS: usize = 4;
const PROBE_TOKENS: usize = 96;

/// The type that a flag asks for, whatever else is.
fn flagged(args: &Args, tensor: &FileTensor) -> Option<GgmlType> {
    match tensor.role {
        Role::Embedding { .. } => args.embedding_type,
        Role::Head => args.output_type,
        Role::Matrix => None,
        Role::Exact => Some(GgmlType::F32),
    }
}

pub fn warn_of_idle_flags(args: &Args, conversion: &Conversion) {
    if args.output_type.is_some() && conversion.tensors.iter().all(|tensor| tensor.role != Role::Head) {
        warn(format_args!(
            "--output-type has no effect: the head is tied to the embedding, so --embedding-type sets it"
        ));
    }
}

/// Warns where a type does not fit.
pub fn of_recipe(args: &Args, recipe: Recipe, conversion: &Conversion) -> Vec<GgmlType> {
    let mut replaced = BTreeMap::<(&str, &str, usize), usize>::new();
    let mut types = Vec::new();
    for tensor in &conversion.tensors {
        let asked = flagged(args, tensor).unwrap_or_else(|| recipe.type_of(tensor, &conversion.tensors));
        let fitted = presets::fitted(asked, tensor);
        if fitted != asked {
            *replaced.entry((asked.name(), fitted.name(), tensor.columns())).or_default() += 1;
        }
        types.push(fitted);
    }
    for ((asked, fitted, columns), count) in replaced {
        warn(format_args!("rows of {columns} are not whole blocks of {asked}, so {count} tensor(s) are {fitted}"));
    }
    types
}

/// The bytes that `--size` or `--bits` leaves once every tensor has its smallest type.
pub struct Budget {
    /// For each tensor, its type if that is not open to choice.
    fixed: Vec<Option<GgmlType>>,
    spare: u64,
}

impl Budget {
    /// It fails if not even the smallest types fit.
    pub fn new(args: &Args, conversion: &Conversion, keys: &Map<String, Value>) -> Result<Self> {
        let fixed = Vec::from_iter(
            conversion.tensors.iter().map(|tensor| Some(presets::fitted(flagged(args, tensor)?, tensor))),
        );
        let smallest = |(tensor, fixed): (&FileTensor, &Option<GgmlType>)| {
            fixed
                .or_else(|| allocation::choices(tensor).min_by_key(|kind| kind.bytes(tensor.weights())))
                .unwrap_or(GgmlType::F32)
        };
        let layout = conversion.layout(keys, &Vec::from_iter(conversion.tensors.iter().zip(&fixed).map(smallest)));
        let header = layout.header.len() as u64;
        let weights = conversion.tensors.iter().map(FileTensor::weights).sum::<usize>() as f64;
        let by_bits = args.bits.map(|bits| header + (f64::from(bits) * weights / 8.0) as u64);
        let spare = args.size.or(by_bits).and_then(|limit| limit.checked_sub(layout.file_bytes));
        let spare = spare.with_context(|| {
            let bits = 8.0 * (layout.file_bytes - header) as f64 / weights;
            let least = layout.file_bytes;
            format!(
                "{}: its smallest file has {least} bytes ({}), which is {bits:.3} bits for a weight",
                args.name.weights,
                size(least)
            )
        })?;
        Ok(Self { fixed, spare })
    }

    /// Rounds the model once into a file of its own, measures what each matrix of that costs, and spends the bytes by it.
    pub fn spend(&self, conversion: &Conversion, windows: &[Window], setup: Setup) -> Result<Vec<GgmlType>> {
        ensure!(!windows.is_empty(), "--size and --bits measure each matrix, so they need tokens to calibrate on");
        let probed =
            Vec::from_iter(conversion.tensors.iter().map(|tensor| presets::fitted(presets::named(PROBED), tensor)));
        let file = scratch_file(setup.scratch)?;
        let draft = Arc::new(Draft::create(conversion, &Map::new(), &probed, &file)?);
        let (for_hessians, others) = windows.split_at(HESSIAN_WINDOWS.min(windows.len().div_ceil(2)));
        Rounder::new(conversion, &draft, setup).run(Calibration::Original(for_hessians), "rounding a trial")?;
        let probes = others.iter().chain(for_hessians).take(PROBE_WINDOWS);
        let probes = Vec::from_iter(probes.map(|window| window[..window.len().min(PROBE_TOKENS)].to_vec()));
        let divergences = sensitivity::measure(conversion, &draft, &probes, setup)?;

        let mut offers = Vec::new();
        for ((tensor, &probed), fixed) in conversion.tensors.iter().zip(&probed).zip(&self.fixed) {
            let measured = tensor.holds().filter_map(|part| divergences.get(&part)).sum();
            offers.push(match *fixed {
                Some(kind) => vec![Offer { kind, bytes: 0, loss: 0.0 }],
                None => {
                    tracing::info!("{} alone causes a KL of {measured:.2e} in {probed}", tensor.name);
                    allocation::offers(conversion, tensor, probed, measured)
                }
            });
        }
        Ok(allocation::allocate(&offers, self.spare).into_iter().map(|offer| offer.kind).collect())
    }
}
