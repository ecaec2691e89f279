//! Modules whose codes are floats of 4 or 8 bits: NVFP4, MXFP4, and FP8 with any shape of scales.

use hipc_ir::format::{Code, Float, Format, Quantized, Scale};
use safetensors::Dtype;

use super::grid::{Extent, Grid};
use super::{Coding, Convention, Module, Parts, Scaled, Zeros};
use crate::catalog::{Element, Stored};
use crate::scheme::{Declared, Method};

pub(super) const NVFP4: Quantized =
    Quantized { code: Code::E2M1, group: 16, scale: Scale::E4M3, bias: false, row_scale: false };
const MXFP4: Quantized = Quantized { group: 32, scale: Scale::E8M0, ..NVFP4 };
/// FP8 whose scales are all 1.
const BARE_FP8: Quantized = Quantized { code: Code::E4M3, group: 128, ..MXFP4 };

/// Bytes that each hold two E2M1. The dtype of the scales tells which format it is.
pub(super) fn four_bits(method: Method, parts: &mut Parts) -> Result<Module, String> {
    let scales = parts.take(&[".weight_scale", ".scales", ".scale"], "4-bit codes need their scales")?;
    let mut codes = parts.codes.clone();
    // Each group may have an axis of its own.
    if codes.name.ends_with("blocks")
        && let [leading @ .., groups, 16] = &codes.shape[..]
    {
        codes.shape = [leading, &[groups * 16]].concat();
    }
    let global: Option<(&str, Convention)> = match method {
        _ if scales.element != Element::Plain(Dtype::F8_E4M3) && parts.sides.is_empty() => None,
        Method::ModelOpt => Some((".weight_scale_2", |scale| scale)),
        Method::CompressedTensors => Some((".weight_global_scale", f32::recip)),
        _ => None,
    };
    let Some((suffix, convention)) = global else {
        let module = Module::in_groups("MXFP4".into(), MXFP4, &codes, scales, None)?;
        return Ok(Module { has_fixed_axes: method == Method::Mxfp4, ..module });
    };
    let global = parts.take(&[suffix], "NVFP4 codes need their global scale")?;
    Module::in_groups("NVFP4".into(), NVFP4, &codes, scales, None)?.with_global(global, convention)
}

/// E4M3 with a scale for the matrix, for each row, or for each block.
pub(super) fn eight_bits(method: Method, declared: &Declared, parts: &mut Parts) -> Result<Module, String> {
    let suffixes: &[&str] = if matches!(method, Method::Fp8 { .. }) {
        &[".weight_scale_inv", ".weight_scale", ".scale_inv", ".scale"]
    } else {
        &[".weight_scale", ".weight_scale_inv"]
    };
    let scales = parts.take(suffixes, "FP8 codes need their scales")?;
    let shape = parts.codes.shape.clone();
    let scales = Grid::of_blocks(scales, Extent::of(&shape), declared, false, "FP8")?;
    let divides = method == Method::Fp8 { scales_divide: true } && scales.scale != Scale::E8M0;
    let scale = if divides { Scale::Float(Float::F32) } else { scales.scale };
    let format = Quantized { group: scales.kernel_group()?, scale, ..BARE_FP8 };
    let scaled =
        Scaled { codes: Module::rows_of(parts.codes, 8, &shape), scales, zeros: Zeros::None, order: None, divides };
    Module::scaled("FP8".into(), format, shape, scaled)
}

/// E4M3 in a GGUF file, which may have one scale for the matrix.
pub(super) fn bare_eight_bits(codes: &Stored, global: Option<Stored>) -> Result<Module, String> {
    let module = Module::plain(codes, Format::Quantized(BARE_FP8), Coding::Unscaled { group: BARE_FP8.group });
    global.into_iter().try_fold(module, |module, global| module.with_global(global, |scale| scale))
}
