//! How a checkpoint says that it is quantized. Whether any one module is quantized is decided by its tensors.

use std::path::Path;

use serde_json::{Map, Value};

use crate::error::Error;
use crate::file::read_json;

/// The convention in which a checkpoint stores its quantized weights.
#[derive(Clone, Debug)]
pub(crate) enum Scheme {
    None,
    Gguf,
    /// The config's `quantization` table.
    Mlx(Map<String, Value>),
    /// Any other, which has a tensor of codes and one of scales.
    Scaled(Method, Declared),
    /// A side file declares one that hipc does not read, as this says. That file may be left over, so floats still load.
    Unsupported(String),
}

/// The tool, or the family of tools, whose conventions a [`Scheme::Scaled`] follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    ModelOpt,
    CompressedTensors,
    Fp8 {
        /// GPTQModel's scales have the usual names, but divide.
        scales_divide: bool,
    },
    Mxfp4,
    Gptq {
        /// The format's first version stores each zero point less 1.
        lowers_zeros: bool,
        is_symmetric: bool,
    },
    Awq(AwqOrder),
}

/// The kernel for which AWQ has packed its matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AwqOrder {
    Gemm,
    Gemv,
}

/// What a config says of any of its modules. A module's shapes must agree with some of the sizes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Declared {
    pub bits: Vec<usize>,
    /// The rows that share a scale.
    pub rows: Vec<usize>,
    /// The columns that share a scale.
    pub columns: Vec<usize>,
    /// For each group of settings that says: whether it has zero points, and whether its columns are grouped out of order.
    has_zero_points: Vec<bool>,
    is_sorted: Vec<bool>,
}

/// A whole number above 0, however JSON spells it.
pub(crate) fn size(value: &Value) -> Option<usize> {
    value.as_f64().filter(|number| number.fract() == 0.0 && (1.0..=1e9).contains(number)).map(|number| number as usize)
}

impl Declared {
    /// Whether every matrix of integers must have zero points.
    pub fn needs_zero_points(&self) -> bool {
        self.has_zero_points.first() == Some(&true) && !self.has_zero_points.contains(&false)
    }

    /// Whether every matrix with groups must say which group each column is in.
    pub fn needs_groups(&self) -> bool {
        self.is_sorted.first() == Some(&true) && !self.is_sorted.contains(&false)
    }

    /// Adds those that a table has, at any depth.
    fn gather(&mut self, table: &Value) {
        for (key, value) in table.as_object().into_iter().flatten() {
            match key.as_str() {
                "bits" | "w_bit" | "wbits" | "num_bits" => self.bits.extend(size(value)),
                "group_size" | "q_group_size" => self.columns.extend(size(value)),
                "block_structure" | "weight_block_size" => {
                    self.rows.extend(size(&value[0]));
                    self.columns.extend(size(&value[1]));
                }
                "symmetric" if table["type"] == "int" => {
                    self.has_zero_points.push(value == false);
                    self.is_sorted.push(
                        table["actorder"] == true || table["actorder"] == "group" || table["actorder"] == "dynamic",
                    );
                }
                "desc_act" => self.is_sorted.push(value == true && table["static_groups"] != true),
                "input_activations" | "output_activations" | "kv_cache_scheme" => {}
                _ => self.gather(value),
            }
        }
    }
}

const SUPPORTED: &str = "hipc reads MLX, GPTQ, AWQ, compressed-tensors, ModelOpt, FP8 and MXFP4";
const COMPRESSED_FORMATS: [&str; 9] = [
    "dense",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
];
const MODELOPT_ALGORITHMS: [&str; 8] = [
    "NVFP4",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "MIXED_PRECISION",
];
/// ModelOpt's blocks of FP8 are squares of this size, whether or not it says so.
const MODELOPT_BLOCK: usize = 128;

/// A table that declares a scheme, and the file that it is in.
struct Declaration<'a> {
    origin: &'a Path,
    table: &'a Value,
}

impl Scheme {
    /// The scheme that `config` declares, or else one of the side files that quantizers write into `folder`. `origin` is the
    /// config's file, for messages.
    pub fn declared(origin: &Path, folder: &Path, config: &Map<String, Value>) -> Result<Self, Error> {
        let side_file = |name: &str| {
            let path = folder.join(name);
            hipc_files::is_present(&path).then(|| read_json::<Value>(&path).map(|table| (table, path))).transpose()
        };
        let table_at = |key| config.get(key).filter(|table| table.is_object());
        // This older key may also describe sparsity alone.
        let older = table_at("compression_config").filter(|table| table["config_groups"].is_object());
        let own = table_at("quantization").or(table_at("quantization_config")).or(older);
        let is_for_modelopt = own.is_none_or(|table| match table["quant_method"].as_str() {
            Some(method) => method.starts_with("modelopt"),
            None => table["bits"].is_null(),
        });
        if let Some((side, path)) = side_file("hf_quant_config.json")?
            && is_for_modelopt
            && !side["quantization"]["quant_algo"].is_null()
        {
            return Declaration { origin: &path, table: &side["quantization"] }.scheme("modelopt");
        }
        match own {
            Some(Value::Object(table)) if !table.contains_key("quant_method") && table.contains_key("bits") => {
                return Ok(Scheme::Mlx(table.clone()));
            }
            Some(table) if table["quant_method"] == "gptq" => {
                // Some tools leave the format's version out of the config.
                let side = side_file("quantize_config.json")?.and_then(|(side, _)| side.as_object().cloned());
                let mut both = side.unwrap_or_default();
                both.extend(table.as_object().cloned().unwrap_or_default());
                return Declaration { origin, table: &both.into() }.scheme("gptq");
            }
            Some(table) => return Declaration { origin, table }.scheme("modelopt"),
            None => {}
        }
        for (name, method) in [("quantize_config.json", "gptq"), ("quant_config.json", "awq")] {
            if let Some((table, path)) = side_file(name)? {
                let scheme = Declaration { origin: &path, table: &table }.scheme(method);
                return Ok(scheme.unwrap_or_else(|refusal| Scheme::Unsupported(refusal.to_string())));
            }
        }
        Ok(Scheme::None)
    }

    /// Whether the order of some columns lies in a tensor's values.
    pub fn sorts_columns(&self) -> bool {
        matches!(self, Self::Scaled(_, declared) if declared.is_sorted.contains(&true))
    }

    pub fn method(&self) -> Option<Method> {
        if let Self::Scaled(method, _) = self { Some(*method) } else { None }
    }
}

impl Declaration<'_> {
    /// `usual` is the method if the table names none.
    fn scheme(&self, usual: &str) -> Result<Scheme, Error> {
        let mut declared = Declared::default();
        declared.gather(self.table);
        let named = &self.table["quant_method"];
        let method = match named.as_str().unwrap_or(usual).to_lowercase().as_str() {
            "modelopt" | "modelopt_fp4" | "modelopt_mixed" => {
                declared.rows.push(MODELOPT_BLOCK);
                declared.columns.push(MODELOPT_BLOCK);
                self.model_opt()?
            }
            "compressed-tensors" => self.compressed_tensors()?,
            "fp8" | "fbgemm_fp8" | "mxfp8" => {
                Method::Fp8 { scales_divide: self.table["weight_scale_semantics"] == "inverse" }
            }
            "mxfp4" => Method::Mxfp4,
            "gptq" => self.gptq()?,
            "awq" => self.awq()?,
            _ => return Err(self.refuse("method", named)),
        };
        Ok(Scheme::Scaled(method, declared))
    }

    fn refuse(&self, what: &str, name: &Value) -> Error {
        Error::file(self.origin, format!("the quantization {what} {name} is not supported; {SUPPORTED}"))
    }

    /// Refuses a value that is none of the `known`, in any case.
    fn require(&self, what: &str, value: &Value, known: &[&str]) -> Result<(), Error> {
        let is_known = value.as_str().is_some_and(|name| known.iter().any(|known| known.eq_ignore_ascii_case(name)));
        if is_known { Ok(()) } else { Err(self.refuse(what, value)) }
    }

    /// The first of these keys that the table has.
    fn first(&self, keys: &[&str]) -> Option<&Value> {
        keys.iter().map(|&key| &self.table[key]).find(|value| !value.is_null())
    }

    fn model_opt(&self) -> Result<Method, Error> {
        let layers = self.table["quantized_layers"].as_object().into_iter().flat_map(Map::values);
        for table in [self.table].into_iter().chain(layers) {
            self.require("algorithm", &table["quant_algo"], &MODELOPT_ALGORITHMS)?;
        }
        Ok(Method::ModelOpt)
    }

    fn compressed_tensors(&self) -> Result<Method, Error> {
        if let Some(location) = transform_at_run_time(&self.table["transform_config"]) {
            let cause =
                format!("`transform_config` rotates values at {location} as the model runs, which hipc does not do");
            return Err(Error::file(self.origin, cause));
        }
        let groups = self.table["config_groups"].as_object().into_iter().flat_map(Map::values);
        for table in [self.table, &self.table["sparsity_config"]].into_iter().chain(groups) {
            if !table["format"].is_null() {
                self.require("format", &table["format"], &COMPRESSED_FORMATS)?;
            }
        }
        Ok(Method::CompressedTensors)
    }

    fn gptq(&self) -> Result<Method, Error> {
        if self.table["is_marlin_format"] == true {
            return Err(self.refuse("format", &"marlin".into()));
        }
        let format = self.first(&["checkpoint_format", "format"]);
        format.map_or(Ok(()), |format| self.require("format", format, &["gptq", "gptq_v2"]))?;
        let is_second = format.and_then(Value::as_str).is_some_and(|format| format.eq_ignore_ascii_case("gptq_v2"));
        Ok(Method::Gptq { lowers_zeros: !is_second, is_symmetric: self.table["sym"] != false })
    }

    fn awq(&self) -> Result<Method, Error> {
        if self.table["backend"] == "llm-awq" {
            return Err(self.refuse("backend", &self.table["backend"]));
        }
        let order = self.first(&["version", "checkpoint_format", "format"]);
        order.map_or(Ok(()), |order| self.require("order", order, &["gemm", "gemv"]))?;
        let is_gemv = order.and_then(Value::as_str).is_some_and(|order| order.eq_ignore_ascii_case("gemv"));
        Ok(Method::Awq(if is_gemv { AwqOrder::Gemv } else { AwqOrder::Gemm }))
    }
}

/// The place of one of compressed-tensors' transforms that has not been multiplied into the weights, if there is one.
fn transform_at_run_time(transforms: &Value) -> Option<&Value> {
    let groups = transforms["config_groups"].as_object()?.values();
    let uses = groups.filter_map(|group| group["apply"].as_array()).flatten();
    uses.map(|used| &used["location"]).find(|&location| location != "weight_input" && location != "weight_output")
}
