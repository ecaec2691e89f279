//! A module is a weight with the side tensors of its format. This finds the format, and reads rows in it.

use std::collections::BTreeMap;
use std::ops::Range;

use hipc_ir::format::{Code, Float, Format, Quantized, Row, Scale};
use safetensors::Dtype;
use serde_json::{Map, Value};

use crate::blocks::BlockType;
use crate::catalog::{Element, Stored};
use crate::scheme::Scheme;

/// Suffixes of the tensors that hold a module's codes.
pub(crate) const CODES: [&str; 3] = [".weight", ".weight_packed", ""];
/// Suffixes of the tensors that scale them.
pub(crate) const SIDES: [&str; 8] = [
    ".scales",
    ".biases",
    ".global_scale",
    ".weight_scale",
    ".weight_scale_2",
    ".weight_global_scale",
    ".weight_scale_inv",
    ".scale",
];
/// Scales for 4-bit activations and 8-bit caches, neither of which hipc has.
pub(crate) const IGNORED: [&str; 4] = [".input_scale", ".input_global_scale", ".k_scale", ".v_scale"];

/// The largest magnitude of E2M1 times that of E4M3.
const NVFP4_RANGE: f32 = 6.0 * 448.0;
const NVFP4: Quantized = Quantized { code: Code::E2M1, group: 16, scale: Scale::E4M3, bias: false, row_scale: false };

/// Turns a stored global scale into a factor.
type Convention = fn(f32) -> f32;

#[derive(Clone, Debug)]
pub(crate) struct Module {
    /// The format's usual name.
    pub label: String,
    pub format: Format,
    /// The shape of the weights that it stands for.
    pub shape: Vec<usize>,
    pub codes: Stored,
    coding: Coding,
    /// One number for the matrix, or for each expert.
    global: Option<(Stored, Convention)>,
}

#[derive(Clone, Debug)]
enum Coding {
    Floats,
    /// Floats whose last two axes are swapped in the file.
    Columns(Float),
    Blocks(&'static BlockType),
    /// Each row is a little-endian stream of bits. `shared` rows of a matrix use one row of scales.
    Stream {
        scales: Stored,
        biases: Option<Stored>,
        shared: usize,
    },
}

/// Side tensors by suffix. A format takes out those that it uses.
pub(crate) type Sides<'a> = BTreeMap<&'static str, &'a Stored>;

fn take(sides: &mut Sides, codes: &Stored, suffix: &str, why: &str) -> Result<Stored, String> {
    let base = CODES.iter().find_map(|suffix| codes.name.strip_suffix(suffix)).unwrap_or_default();
    sides.remove(suffix).cloned().ok_or_else(|| format!("`{base}{suffix}` is missing: {why}"))
}

impl Module {
    /// `columns` is what the program expects, since packed codes alone do not tell.
    pub fn new(scheme: &Scheme, codes: &Stored, mut sides: Sides, columns: usize) -> Result<Module, String> {
        let plain = |format, coding| Module {
            label: codes.element.to_string(),
            format,
            shape: codes.shape.clone(),
            codes: codes.clone(),
            coding,
            global: None,
        };
        let module = match (codes.element, codes.element.float(), scheme) {
            (_, Some(float), _) => plain(Format::Float(float), Coding::Floats),
            (Element::Blocks(kind), ..) => {
                let module = plain(Format::Quantized(kind.format), Coding::Blocks(kind));
                // Experts that all have a scale of 1 may leave the tensor out.
                match (kind.format == NVFP4).then(|| sides.remove(".scale")).flatten() {
                    Some(scale) => module.with_global(scale.clone(), |scale| scale)?,
                    None => module,
                }
            }
            (Element::Plain(Dtype::U32), _, Scheme::Mlx(table)) => Self::mlx(table, codes, &mut sides, columns)?,
            (Element::Plain(Dtype::U8), _, Scheme::ModelOpt | Scheme::CompressedTensors) => {
                let (global, convention): (_, Convention) = match scheme {
                    Scheme::ModelOpt => (".weight_scale_2", |scale| scale),
                    _ => (".weight_global_scale", f32::recip),
                };
                let scales = take(&mut sides, codes, ".weight_scale", "NVFP4 codes need their scales")?;
                let global = take(&mut sides, codes, global, "NVFP4 codes need their global scale")?;
                Self::stream("NVFP4".into(), NVFP4, codes, scales, None, None)?.with_global(global, convention)?
            }
            (Element::Plain(Dtype::F8_E4M3), _, &Scheme::Fp8(rows, group)) => {
                let scales = take(&mut sides, codes, ".weight_scale_inv", "FP8 codes need their scales")?;
                let scale = scales.element.float().map_or(Scale::E8M0, Scale::Float);
                let format = Quantized { code: Code::E4M3, group, scale, bias: false, row_scale: false };
                Self::stream("FP8".into(), format, codes, scales, None, Some(rows))?
            }
            (element, ..) => {
                let declared =
                    if matches!(scheme, Scheme::None) { ", and the config declares no quantization" } else { "" };
                return Err(format!("`{}` has the dtype {element}: expected F32, F16 or BF16{declared}", codes.name));
            }
        };
        match sides.values().next() {
            Some(side) => Err(format!(
                "`{}` is a scale that nothing declares or claims: `{}` is {}",
                side.name, codes.name, module.label
            )),
            None => Ok(module),
        }
    }

    /// Its rows are read as bytes, so its format is never used.
    pub fn integers(codes: &Stored) -> Result<Module, String> {
        if codes.element != Element::Plain(Dtype::I64) {
            return Err(format!("`{}` has the dtype {}: expected I64", codes.name, codes.element));
        }
        Ok(Module {
            label: "I64".into(),
            format: Format::Float(Float::F32),
            shape: codes.shape.clone(),
            codes: codes.clone(),
            coding: Coding::Floats,
            global: None,
        })
    }

    fn mlx(table: &Map<String, Value>, codes: &Stored, sides: &mut Sides, columns: usize) -> Result<Module, String> {
        let name = &codes.name;
        // An override stands alone: without `mode` it is affine, whatever the model's mode is.
        let own = name.strip_suffix(".weight").and_then(|path| table.get(path)?.as_object()).unwrap_or(table);
        let number = |key| own.get(key).or(table.get(key)).and_then(Value::as_u64).unwrap_or(0) as usize;
        let mode = own.get("mode").and_then(Value::as_str).unwrap_or("affine");
        let bits = number("bits");
        let group = number("group_size");
        let scales = take(sides, codes, ".scales", "quantized codes need their scales")?;
        let (code, scale) = match (mode, bits, group) {
            ("affine", 2..=6 | 8, 32 | 64 | 128) => {
                let float = scales
                    .element
                    .float()
                    .ok_or_else(|| format!("`{}` has the dtype {}: expected a float", scales.name, scales.element))?;
                (Code::Int { bits: bits as u8, zero: 0 }, Scale::Float(float))
            }
            ("nvfp4", 4, 16) => (Code::E2M1, Scale::E4M3),
            ("mxfp4", 4, 32) => (Code::E2M1, Scale::E8M0),
            ("mxfp8", 8, 32) => (Code::E4M3, Scale::E8M0),
            _ => {
                return Err(format!(
                    "`{name}`: MLX mode `{mode}` with {bits} bits in groups of {group} is not supported"
                ));
            }
        };
        if codes.columns().checked_mul(32) != Some(columns * bits) {
            let packed = codes.columns();
            return Err(format!(
                "`{name}` has {packed} words in a row, which contradicts the config's {bits} bits for {columns} columns"
            ));
        }
        let biases =
            (mode == "affine").then(|| take(sides, codes, ".biases", "affine scales need their biases")).transpose()?;
        let format = Quantized { code, group, scale, bias: biases.is_some(), row_scale: false };
        let label = if mode == "affine" { format!("MLX affine {bits}-bit/{group}") } else { format!("MLX {mode}") };
        let module = Self::stream(label, format, codes, scales, biases, None)?;
        if own.get("global_scale") != Some(&Value::Bool(true)) {
            return Ok(module);
        }
        module.with_global(take(sides, codes, ".global_scale", "the config declares it")?, |largest| {
            largest / NVFP4_RANGE
        })
    }

    /// `grid` is the rows that share scales, in a format whose grid may round up.
    fn stream(
        label: String,
        format: Quantized,
        codes: &Stored,
        scales: Stored,
        biases: Option<Stored>,
        grid: Option<usize>,
    ) -> Result<Module, String> {
        let word_bits = if codes.element == Element::Plain(Dtype::U32) { 32 } else { 8 };
        let columns = codes.columns().saturating_mul(word_bits) / format.code.bits();
        if grid.is_none() && !columns.is_multiple_of(format.group) {
            return Err(format!("`{}`: a row of {columns} is not whole groups of {}", codes.name, format.group));
        }
        let shared = grid.unwrap_or(1);
        let mut expected = codes.leading().to_vec();
        expected.last_mut().into_iter().for_each(|rows| *rows = rows.div_ceil(shared));
        expected.push(columns.div_ceil(format.group));
        for side in std::iter::once(&scales).chain(&biases) {
            let fits = match (format.scale, side.element) {
                (Scale::Float(float), element) => element.float() == Some(float),
                (Scale::E4M3, Element::Plain(Dtype::F8_E4M3 | Dtype::U8))
                | (Scale::E8M0, Element::Plain(Dtype::F8_E8M0 | Dtype::U8)) => true,
                _ => false,
            };
            if !fits {
                return Err(format!(
                    "`{}` has the dtype {}, which {label} scales cannot have",
                    side.name, side.element
                ));
            }
            if side.shape != expected {
                return Err(format!(
                    "`{}` is {:?}, but {label} with groups of {} needs {expected:?}",
                    side.name, side.shape, format.group
                ));
            }
        }
        let shape = [codes.leading(), &[columns]].concat();
        let coding = Coding::Stream { scales, biases, shared };
        Ok(Module { label, format: Format::Quantized(format), shape, codes: codes.clone(), coding, global: None })
    }

    fn with_global(mut self, global: Stored, convention: Convention) -> Result<Module, String> {
        let experts = if self.shape.len() == 3 { self.shape[0] } else { 1 };
        let count = global.element.float().map(|float| global.range.len() / float.bytes());
        if count != Some(1) && count != Some(experts) {
            return Err(format!(
                "`{}` is {} {:?}: expected one float for each matrix",
                global.name, global.element, global.shape
            ));
        }
        if let Format::Quantized(format) = &mut self.format {
            format.row_scale = true;
        }
        Ok(Module { global: Some((global, convention)), ..self })
    }

    pub fn transposed(mut self) -> Result<Module, String> {
        let (Format::Float(float), [.., rows, columns]) = (self.format, &mut self.shape[..]) else {
            return Err(format!(
                "`{}` is {} {:?}, but only a matrix of floats can be transposed",
                self.codes.name, self.label, self.shape
            ));
        };
        std::mem::swap(rows, columns);
        Ok(Module { coding: Coding::Columns(float), ..self })
    }

    pub fn bytes(&self) -> usize {
        let sides = if let Coding::Stream { scales, biases, .. } = &self.coding {
            scales.range.len() * (1 + biases.iter().len())
        } else {
            0
        };
        self.codes.range.len() + sides
    }

    /// Reads one of `rows`, which is how many the program sees in it.
    pub fn read(&self, row: usize, rows: usize, out: &mut Row) {
        out.clear();
        let bytes = self.codes.row(row, rows);
        match (&self.coding, self.format) {
            (Coding::Blocks(kind), _) => kind.unpack(bytes, out),
            (Coding::Columns(float), _) => {
                let each = self.codes.columns();
                let size = float.bytes();
                let stored_rows = self.codes.row(row / each, rows / each).chunks(each * size);
                out.codes.extend(stored_rows.flat_map(|stored| &stored[row % each * size..][..size]));
            }
            (Coding::Stream { scales, biases, shared }, Format::Quantized(format)) => {
                unpack_stream(bytes, format.code.bits(), &mut out.codes);
                let each = self.codes.leading().last().copied().unwrap_or(1);
                let at = row / each * each.div_ceil(*shared) + row % each / shared;
                let count = scales.leading().iter().product();
                out.scales.groups.extend(scales.row(at, count));
                out.biases.groups.extend(biases.as_ref().map_or(&[][..], |biases| biases.row(at, count)));
            }
            _ => out.codes.extend(bytes),
        }
        if let Some((global, convention)) = &self.global
            && let Some(float) = global.element.float()
        {
            out.row_scale = convention(float.read(global.bytes(), row / (rows / (global.range.len() / float.bytes()))));
        }
    }

    pub fn release(&self, part: Range<usize>, rows: usize) {
        self.codes.release(&part, rows);
        if let Coding::Stream { scales, biases, shared: 1 } = &self.coding {
            std::iter::once(scales).chain(biases).for_each(|side| side.release(&part, rows));
        }
    }
}

fn unpack_stream(bytes: &[u8], bits: usize, codes: &mut Vec<u8>) {
    match bits {
        8 => codes.extend(bytes),
        4 => codes.extend(bytes.iter().flat_map(|byte| [byte & 15, byte >> 4])),
        // Eight codes fill `bits` bytes.
        _ => codes.extend(bytes.chunks_exact(bits).flat_map(|run| {
            let word = run.iter().rev().fold(0u64, |word, &byte| word << 8 | u64::from(byte));
            std::array::from_fn::<_, 8, _>(|at| (word >> (at * bits)) as u8 & ((1 << bits) - 1))
        })),
    }
}
