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

/// One weight as a checkpoint stores it: a tensor of floats, or one of codes with the tensors that scale them.
#[derive(Clone, Debug)]
pub(crate) struct Module {
    /// The format's usual name.
    pub label: String,
    pub format: Format,
    /// The shape of the weights that it stands for.
    pub shape: Vec<usize>,
    pub codes: Stored,
    coding: Coding,
    global: Option<GlobalScale>,
}

/// A factor on top of the groups' scales: one number for the matrix, or one for each expert.
#[derive(Clone, Debug)]
struct GlobalScale {
    stored: Stored,
    convention: Convention,
}

/// How a module's rows lie in its tensors.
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

/// Takes a side tensor that a format needs out of `sides`. `why` explains the need, for when the tensor is missing.
fn take(sides: &mut Sides, codes: &Stored, suffix: &str, why: &str) -> Result<Stored, String> {
    let base = CODES.iter().find_map(|suffix| codes.name.strip_suffix(suffix)).unwrap_or_default();
    sides.remove(suffix).cloned().ok_or_else(|| format!("`{base}{suffix}` is missing: {why}"))
}

impl Module {
    /// Finds the format from the dtype of `codes` and the declared scheme. That format must use all of `sides`.
    /// `columns` is what the program expects, since packed codes alone do not tell.
    pub fn new(scheme: &Scheme, codes: &Stored, mut sides: Sides, columns: usize) -> Result<Module, String> {
        let module = match (codes.element, codes.element.float(), scheme) {
            (_, Some(float), _) => Self::plain(codes, Format::Float(float), Coding::Floats),
            (Element::Blocks(kind), ..) => Self::blocks(kind, codes, &mut sides)?,
            (Element::Plain(Dtype::U32), _, Scheme::Mlx(table)) => Self::mlx(table, codes, &mut sides, columns)?,
            (Element::Plain(Dtype::U8), _, Scheme::ModelOpt) => {
                Self::nvfp4(codes, &mut sides, ".weight_scale_2", |scale| scale)?
            }
            (Element::Plain(Dtype::U8), _, Scheme::CompressedTensors) => {
                Self::nvfp4(codes, &mut sides, ".weight_global_scale", f32::recip)?
            }
            (Element::Plain(Dtype::F8_E4M3), _, &Scheme::Fp8 { rows, columns: group }) => {
                Self::fp8(codes, &mut sides, rows, group)?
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

    /// A tensor of I64. Its rows are read as bytes, so its format is never used.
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

    /// A module that is one tensor, with that tensor's shape.
    fn plain(codes: &Stored, format: Format, coding: Coding) -> Module {
        let label = codes.element.to_string();
        Module { label, format, shape: codes.shape.clone(), codes: codes.clone(), coding, global: None }
    }

    fn blocks(kind: &'static BlockType, codes: &Stored, sides: &mut Sides) -> Result<Module, String> {
        let module = Self::plain(codes, Format::Quantized(kind.format), Coding::Blocks(kind));
        // Experts that all have a scale of 1 may leave the tensor out.
        if kind.format == NVFP4
            && let Some(global) = sides.remove(".scale")
        {
            return module.with_global(global.clone(), |scale| scale);
        }
        Ok(module)
    }

    /// NVFP4 in safetensors. Its writers differ in the suffix of the global scale, and in what that scale means.
    fn nvfp4(codes: &Stored, sides: &mut Sides, global_suffix: &str, convention: Convention) -> Result<Module, String> {
        let scales = take(sides, codes, ".weight_scale", "NVFP4 codes need their scales")?;
        let global = take(sides, codes, global_suffix, "NVFP4 codes need their global scale")?;
        let module = Self::stream("NVFP4".into(), NVFP4, codes, scales, None, None)?;
        module.with_global(global, convention)
    }

    /// FP8 with one scale for each block of `rows` by `group` weights.
    fn fp8(codes: &Stored, sides: &mut Sides, rows: usize, group: usize) -> Result<Module, String> {
        let scales = take(sides, codes, ".weight_scale_inv", "FP8 codes need their scales")?;
        let scale = scales.element.float().map_or(Scale::E8M0, Scale::Float);
        let format = Quantized { code: Code::E4M3, group, scale, bias: false, row_scale: false };
        Self::stream("FP8".into(), format, codes, scales, None, Some(rows))
    }

    /// One of MLX's modes, as the config's `quantization` table gives it for the model or for this module.
    fn mlx(table: &Map<String, Value>, codes: &Stored, sides: &mut Sides, columns: usize) -> Result<Module, String> {
        let name = &codes.name;
        // An override stands alone: without `mode` it is affine, whatever the model's mode is.
        let overridden = name.strip_suffix(".weight").and_then(|path| table.get(path)?.as_object());
        let own = overridden.unwrap_or(table);
        let number = |key| own.get(key).or(table.get(key)).and_then(Value::as_u64).unwrap_or(0) as usize;
        let mode = own.get("mode").and_then(Value::as_str).unwrap_or("affine");
        let bits = number("bits");
        let group = number("group_size");
        let scales = take(sides, codes, ".scales", "quantized codes need their scales")?;
        let format = mlx_format(name, mode, bits, group, &scales)?;
        let packed = codes.columns();
        if packed.checked_mul(32) != Some(columns * bits) {
            return Err(format!(
                "`{name}` has {packed} words in a row, which contradicts the config's {bits} bits for {columns} columns"
            ));
        }
        let biases =
            if format.bias { Some(take(sides, codes, ".biases", "affine scales need their biases")?) } else { None };
        let label = if mode == "affine" { format!("MLX affine {bits}-bit/{group}") } else { format!("MLX {mode}") };
        let module = Self::stream(label, format, codes, scales, biases, None)?;
        if own.get("global_scale") != Some(&Value::Bool(true)) {
            return Ok(module);
        }
        let global = take(sides, codes, ".global_scale", "the config declares it")?;
        module.with_global(global, |largest| largest / NVFP4_RANGE)
    }

    /// A module whose codes are a stream of bits. `grid` is given for a format whose scales each cover a block of the
    /// matrix, and is the rows of that block. The blocks at the matrix's edges may then be partial.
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
        let mut side_shape = codes.leading().to_vec();
        if let Some(rows) = side_shape.last_mut() {
            *rows = rows.div_ceil(shared);
        }
        side_shape.push(columns.div_ceil(format.group));
        check_side(&scales, &label, format, &side_shape)?;
        if let Some(biases) = &biases {
            check_side(biases, &label, format, &side_shape)?;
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
        Ok(Module { global: Some(GlobalScale { stored: global, convention }), ..self })
    }

    /// Gives it the program's `shape`, if that has as many elements, with the last two axes swapped if the file
    /// `is_transposed`. Quantized or transposed rows must keep their length.
    pub fn reshape(&mut self, shape: &[usize], is_transposed: bool) {
        let mut shape = shape.to_vec();
        if is_transposed && let [.., rows, columns] = &mut shape[..] {
            std::mem::swap(rows, columns);
        }
        let may_cut_rows = matches!(self.format, Format::Float(_)) && !is_transposed;
        let is_as_large = shape.iter().product::<usize>() == self.shape.iter().product::<usize>();
        if is_as_large && (may_cut_rows || shape.last() == self.shape.last()) {
            self.shape = shape;
        }
    }

    /// The same module, for a file that stores the matrix as `[in, out]`.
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

    /// The bytes of its codes, scales and biases. A global scale is not counted.
    pub fn bytes(&self) -> usize {
        let mut bytes = self.codes.range.len();
        if let Coding::Stream { scales, biases, .. } = &self.coding {
            bytes += scales.range.len();
            bytes += biases.as_ref().map_or(0, |biases| biases.range.len());
        }
        bytes
    }

    /// Reads one of `rows`, which is how many the program sees in it.
    pub fn read(&self, row: usize, rows: usize, out: &mut Row) {
        out.clear();
        let bytes = self.codes.row(row, rows);
        match (&self.coding, self.format) {
            (Coding::Blocks(kind), _) => kind.unpack(bytes, out),
            (Coding::Columns(float), _) => self.read_column(*float, row, rows, out),
            (Coding::Stream { scales, biases, shared }, Format::Quantized(format)) => {
                unpack_stream(bytes, format.code.bits(), &mut out.codes);
                let side_row = self.side_row(row, *shared);
                let side_rows = scales.leading().iter().product();
                out.scales.groups.extend(scales.row(side_row, side_rows));
                if let Some(biases) = biases {
                    out.biases.groups.extend(biases.row(side_row, side_rows));
                }
            }
            _ => out.codes.extend(bytes),
        }
        if let Some(GlobalScale { stored, convention }) = &self.global
            && let Some(float) = stored.element.float()
        {
            let count = stored.range.len() / float.bytes();
            let rows_each = rows / count;
            out.row_scale = convention(float.read(stored.bytes(), row / rows_each));
        }
    }

    /// Reads a row of a transposed matrix, which is a column in the file.
    fn read_column(&self, float: Float, row: usize, rows: usize, out: &mut Row) {
        let columns = self.codes.columns();
        let size = float.bytes();
        let matrix = self.codes.row(row / columns, rows / columns);
        let offset = row % columns * size;
        for stored_row in matrix.chunks(columns * size) {
            out.codes.extend(&stored_row[offset..][..size]);
        }
    }

    /// The row of the scales and biases that serves a row of the codes. Each expert's matrix starts a row of its own.
    fn side_row(&self, row: usize, shared: usize) -> usize {
        let matrix_rows = self.codes.leading().last().copied().unwrap_or(1);
        let expert = row / matrix_rows;
        let within = row % matrix_rows;
        expert * matrix_rows.div_ceil(shared) + within / shared
    }

    /// Drops the pages that hold `part` of its `rows`. Scales that several rows share are kept.
    pub fn release(&self, part: Range<usize>, rows: usize) {
        self.codes.release(&part, rows);
        if let Coding::Stream { scales, biases, shared: 1 } = &self.coding {
            scales.release(&part, rows);
            if let Some(biases) = biases {
                biases.release(&part, rows);
            }
        }
    }
}

/// The format of the tensor `name` in an MLX mode. An affine one has biases, and scales in the float of their tensor.
fn mlx_format(name: &str, mode: &str, bits: usize, group: usize, scales: &Stored) -> Result<Quantized, String> {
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

/// A tensor of scales or biases must have a dtype that suits the format, and the `expected` shape.
fn check_side(side: &Stored, label: &str, format: Quantized, expected: &[usize]) -> Result<(), String> {
    let fits = match (format.scale, side.element) {
        (Scale::Float(float), element) => element.float() == Some(float),
        (Scale::E4M3, Element::Plain(Dtype::F8_E4M3 | Dtype::U8))
        | (Scale::E8M0, Element::Plain(Dtype::F8_E8M0 | Dtype::U8)) => true,
        _ => false,
    };
    if !fits {
        return Err(format!("`{}` has the dtype {}, which {label} scales cannot have", side.name, side.element));
    }
    if side.shape != expected {
        return Err(format!(
            "`{}` is {:?}, but {label} with groups of {} needs {expected:?}",
            side.name, side.shape, format.group
        ));
    }
    Ok(())
}

/// Appends one byte for each code in a little-endian stream of codes that are `bits` wide.
fn unpack_stream(bytes: &[u8], bits: usize, codes: &mut Vec<u8>) {
    match bits {
        8 => codes.extend(bytes),
        4 => codes.extend(bytes.iter().flat_map(|byte| [byte & 15, byte >> 4])),
        _ => codes.extend(bytes.chunks_exact(bits).flat_map(|run| eight_codes(run, bits))),
    }
}

/// The eight codes that fill a run of `bits` bytes.
fn eight_codes(run: &[u8], bits: usize) -> [u8; 8] {
    let word = run.iter().rev().fold(0u64, |word, &byte| word << 8 | u64::from(byte));
    let mask: u8 = (1 << bits) - 1;
    std::array::from_fn(|at| (word >> (at * bits)) as u8 & mask)
}
