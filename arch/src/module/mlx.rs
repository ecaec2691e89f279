//! Modules in MLX's modes.

use hipc_ir::format::{Code, Quantized, Scale};
use serde_json::{Map, Value};

use super::{Module, Parts};
use crate::catalog::Stored;
use crate::scheme::size;

/// The largest magnitude of E2M1 times that of E4M3.
const NVFP4_RANGE: f32 = 6.0 * 448.0;

/// One of MLX's modes, as the config's `quantization` table gives it for the model or for this module.
pub(super) fn module(table: &Map<String, Value>, parts: &mut Parts, columns: usize) -> Result<Module, String> {
    let codes = parts.codes;
    let name = &codes.name;
    // An override stands alone: without `mode` it is affine, whatever the model's mode is.
    let overridden = name.strip_suffix(".weight").and_then(|path| table.get(path)?.as_object());
    let own = overridden.unwrap_or(table);
    let number = |key| own.get(key).or(table.get(key)).and_then(size).unwrap_or(0);
    let mode = own.get("mode").and_then(Value::as_str).unwrap_or("affine");
    let bits = number("bits");
    let group = number("group_size");
    let scales = parts.take(&[".scales"], "quantized codes need their scales")?;
    let format = format(name, mode, bits, group, &scales)?;
    let packed = codes.columns();
    if packed.checked_mul(32) != Some(columns * bits) {
        return Err(format!(
            "`{name}` has {packed} words in a row, which contradicts the config's {bits} bits for {columns} columns"
        ));
    }
    let biases = format.bias.then(|| parts.take(&[".biases"], "affine scales need their biases")).transpose()?;
    let label = if mode == "affine" { format!("MLX affine {bits}-bit/{group}") } else { format!("MLX {mode}") };
    let module = Module::in_groups(label, format, codes, scales, biases)?;
    if own.get("global_scale") != Some(&Value::Bool(true)) {
        return Ok(module);
    }
    let global = parts.take(&[".global_scale"], "the config declares it")?;
    module.with_global(global, |largest| largest / NVFP4_RANGE)
}

/// The format of the tensor `name` in an MLX mode. An affine one has biases, and scales in the float of their tensor.
fn format(name: &str, mode: &str, bits: usize, group: usize, scales: &Stored) -> Result<Quantized, String> {
    let (code, scale) = match (mode, bits, group) {
        ("affine", 2..=6 | 8, 32 | 64 | 128) => {
            let Some(float) = scales.element.float() else {
                return Err(format!("`{}` has the dtype {}: expected a float", scales.name, scales.element));
            };
            (Code::Int { bits: bits as u8, zero: 0 }, Scale::Float(float))
        }
        ("nvfp4", 4, 16) => (Code::E2M1, Scale::E4M3),
        ("mxfp4", 4, 32) => (Code::E2M1, Scale::E8M0),
        ("mxfp8", 8, 32) => (Code::E4M3, Scale::E8M0),
        _ => return Err(format!("`{name}`: MLX mode `{mode}` with {bits} bits in groups of {group} is not supported")),
    };
    Ok(Quantized { code, group, scale, bias: mode == "affine", row_scale: false })
}
