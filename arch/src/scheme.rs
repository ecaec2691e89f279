//! How a checkpoint says that it is quantized. Which modules are is decided by their tensors.

use std::path::Path;

use serde_json::{Map, Value};

use crate::error::Error;
use crate::file;

#[derive(Debug)]
pub(crate) enum Scheme {
    None,
    Gguf,
    /// The config's `quantization` table.
    Mlx(Map<String, Value>),
    ModelOpt,
    CompressedTensors,
    /// The rows and columns that share a scale.
    Fp8(usize, usize),
}

const SUPPORTED: &str = "hipc reads MLX, NVFP4 from ModelOpt or compressed-tensors, and FP8 with block scales";

impl Scheme {
    pub fn declared(origin: &Path, folder: &Path, config: &Map<String, Value>) -> Result<Self, Error> {
        let table = |key| config.get(key).and_then(Value::as_object);
        let refuse = |path: &Path, what: &str, name: &Value| {
            Error::file(path, format!("the quantization {what} {name} is not supported; {SUPPORTED}"))
        };
        let side = folder.join("hf_quant_config.json");
        let side_table: Option<Value> = side.exists().then(|| file::read_json(&side)).transpose()?;
        let side_algorithm =
            side_table.as_ref().map(|table| &table["quantization"]["quant_algo"]).filter(|name| !name.is_null());
        let model_opt = |path, algorithm: &Value| {
            if algorithm == "NVFP4" { Ok(Scheme::ModelOpt) } else { Err(refuse(path, "algorithm", algorithm)) }
        };
        let Some(declared) = table("quantization").or(table("quantization_config")) else {
            return side_algorithm.map_or(Ok(Scheme::None), |algorithm| model_opt(&side, algorithm));
        };
        let key = |key| declared.get(key).unwrap_or(&Value::Null);
        match key("quant_method").as_str() {
            None if declared.contains_key("bits") => Ok(Scheme::Mlx(declared.clone())),
            None | Some("modelopt" | "modelopt_fp4") => model_opt(origin, side_algorithm.unwrap_or(key("quant_algo"))),
            Some("compressed-tensors") if key("format") == "nvfp4-pack-quantized" => Ok(Scheme::CompressedTensors),
            Some("compressed-tensors") => Err(refuse(origin, "format", key("format"))),
            Some("fp8") => match serde_json::from_value(key("weight_block_size").clone()) {
                Ok((rows @ 1.., columns @ (32 | 64 | 128))) => Ok(Scheme::Fp8(rows, columns)),
                _ => Err(refuse(origin, "block size", key("weight_block_size"))),
            },
            Some(_) => Err(refuse(origin, "method", key("quant_method"))),
        }
    }
}
