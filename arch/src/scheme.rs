//! How a checkpoint says that it is quantized. Whether any one module is quantized is decided by its tensors.

use std::path::Path;

use serde_json::{Map, Value};

use crate::error::Error;
use crate::file::read_json;

/// The convention in which a checkpoint stores its quantized weights.
#[derive(Debug)]
pub(crate) enum Scheme {
    None,
    Gguf,
    /// The config's `quantization` table.
    Mlx(Map<String, Value>),
    ModelOpt,
    CompressedTensors,
    /// One scale serves a block of these rows and columns.
    Fp8 {
        rows: usize,
        columns: usize,
    },
}

const SUPPORTED: &str = "hipc reads MLX, NVFP4 from ModelOpt or compressed-tensors, and FP8 with block scales";

impl Scheme {
    /// The scheme that `config` declares, or else the side file that ModelOpt writes into `folder`. `origin` is the
    /// config's file, for messages.
    pub fn declared(origin: &Path, folder: &Path, config: &Map<String, Value>) -> Result<Self, Error> {
        let side = folder.join("hf_quant_config.json");
        let side_table: Value = if hipc_files::is_present(&side) { read_json(&side)? } else { Value::Null };
        let side_algorithm = &side_table["quantization"]["quant_algo"];
        let table = |key| config.get(key).and_then(Value::as_object);
        let Some(declared) = table("quantization").or(table("quantization_config")) else {
            return if side_algorithm.is_null() { Ok(Scheme::None) } else { model_opt(&side, side_algorithm) };
        };
        let key = |key| declared.get(key).unwrap_or(&Value::Null);
        if let Some(location) = transform_at_run_time(key("transform_config")) {
            let cause =
                format!("`transform_config` rotates values at {location} as the model runs, which hipc does not do");
            return Err(Error::file(origin, cause));
        }
        match key("quant_method").as_str() {
            None if declared.contains_key("bits") => Ok(Scheme::Mlx(declared.clone())),
            None | Some("modelopt" | "modelopt_fp4") => {
                let algorithm = if side_algorithm.is_null() { key("quant_algo") } else { side_algorithm };
                model_opt(origin, algorithm)
            }
            Some("compressed-tensors") if key("format") == "nvfp4-pack-quantized" => Ok(Scheme::CompressedTensors),
            Some("compressed-tensors") => Err(refuse(origin, "format", key("format"))),
            Some("fp8") => match serde_json::from_value(key("weight_block_size").clone()) {
                Ok((rows @ 1.., columns @ (32 | 64 | 128))) => Ok(Scheme::Fp8 { rows, columns }),
                _ => Err(refuse(origin, "block size", key("weight_block_size"))),
            },
            Some(_) => Err(refuse(origin, "method", key("quant_method"))),
        }
    }
}

/// The place of one of compressed-tensors' transforms that has not been multiplied into the weights, if there is one.
fn transform_at_run_time(transforms: &Value) -> Option<&Value> {
    let groups = transforms["config_groups"].as_object()?.values();
    let uses = groups.filter_map(|group| group["apply"].as_array()).flatten();
    uses.map(|used| &used["location"]).find(|&location| location != "weight_input" && location != "weight_output")
}

/// The scheme for one of ModelOpt's algorithms.
fn model_opt(path: &Path, algorithm: &Value) -> Result<Scheme, Error> {
    if algorithm == "NVFP4" { Ok(Scheme::ModelOpt) } else { Err(refuse(path, "algorithm", algorithm)) }
}

fn refuse(path: &Path, what: &str, name: &Value) -> Error {
    Error::file(path, format!("the quantization {what} {name} is not supported; {SUPPORTED}"))
}
