//! A module is a weight with the side tensors of its format. This finds the format, and reads rows in it.

mod grid;
mod integers;
mod mlx;
mod packed;
pub(crate) mod parts;
mod small_floats;

use std::ops::Range;
use std::sync::Arc;

use grid::Grid;
use hipc_ir::format::{Code, Float, Format, Quantized, Row, Scale};
use packed::{Packed, Packing};
use parts::Parts;
use safetensors::Dtype;

use crate::blocks::BlockType;
use crate::catalog::{Element, Stored};
use crate::scheme::{Method, Scheme};

/// The E8M0 code of 1.
const E8M0_ONE: u8 = 127;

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
    /// Whether its format has `[out, in]` even where the family's floats are transposed.
    pub has_fixed_axes: bool,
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
    /// The bytes of a row, as they are.
    Plain,
    /// I32, which are read as I64.
    NarrowIntegers,
    /// Floats whose last two axes are swapped in the file.
    Columns(Float),
    Blocks(&'static BlockType),
    /// A byte for each code, and no scales but those of 1 that the format needs.
    Unscaled {
        group: usize,
    },
    Scaled(Box<Scaled>),
}

/// Codes whose scales are a tensor of their own.
#[derive(Clone, Debug)]
struct Scaled {
    codes: Packed,
    scales: Grid,
    zeros: Zeros,
    /// The column of the codes that each place in a row takes, if groups are not runs of columns.
    order: Option<Arc<[u32]>>,
    /// Whether codes are divided by the scales, which are then read as their reciprocals in f32.
    divides: bool,
}

/// What moves the zero of each group.
#[derive(Clone, Debug)]
enum Zeros {
    None,
    Biases(Grid),
    /// The codes that stand for 0: a row for each of the matrix's, or one for all.
    Points(Packed),
}

impl Scaled {
    fn read(&self, row: usize, group: usize, out: &mut Row) {
        self.codes.read(row, &mut out.codes);
        if let Some(order) = &self.order {
            out.codes = order.iter().map(|&column| out.codes[column as usize]).collect();
        }
        self.scales.read(row, group, &mut out.scales.groups);
        match (&self.zeros, self.scales.scale) {
            (Zeros::Biases(biases), _) => biases.read(row, group, &mut out.biases.groups),
            (Zeros::Points(points), Scale::Float(float)) => self.read_points(points, float, row, group, out),
            (_, Scale::Float(float)) if self.divides => {
                let divisors = std::mem::take(&mut out.scales.groups);
                let reciprocal = |nth| float.read(&divisors, nth).recip().to_le_bytes();
                out.scales.groups.extend((0..divisors.len() / float.bytes()).flat_map(reciprocal));
            }
            _ => {}
        }
    }

    /// Turns the row's scales into f32, and adds the biases that its zero points come to.
    fn read_points(&self, points: &Packed, float: Float, row: usize, group: usize, out: &mut Row) {
        let mut zeros = Vec::new();
        points.read(row % points.rows, &mut zeros);
        // A signed zero point has had 128 added, and a code only half of its own range.
        let excess =
            if points.packing == Packing::SignedBytes { 128.0 - f32::from(1u8 << (points.bits - 1)) } else { 0.0 };
        let narrow = std::mem::take(&mut out.scales.groups);
        for nth in 0..narrow.len() / float.bytes() {
            let scale = float.read(&narrow, nth);
            let zero = f32::from(zeros[nth * group / self.scales.block_columns()]) - excess;
            out.scales.groups.extend(scale.to_le_bytes());
            out.biases.groups.extend((-scale * zero).to_le_bytes());
        }
    }
}

impl Module {
    /// Finds the format from the dtype of the codes and the declared scheme. That format must use all the side tensors.
    /// `columns` is what the program expects, since packed codes alone do not tell.
    pub fn new(scheme: &Scheme, mut parts: Parts, columns: usize) -> Result<Module, String> {
        let codes = parts.codes;
        let module = Self::recognize(scheme, &mut parts, columns).unwrap_or_else(|| {
            let declared =
                if matches!(scheme, Scheme::None) { ", and the config declares no quantization" } else { "" };
            Err(format!("`{}` has the dtype {}: expected F32, F16 or BF16{declared}", codes.name, codes.element))
        })?;
        match parts.sides.values().next() {
            Some(side) => Err(format!(
                "`{}` is a scale that nothing declares or claims: `{}` is {}",
                side.name, codes.name, module.label
            )),
            None => Ok(module),
        }
    }

    /// Gives nothing if the scheme has no codes of this dtype.
    fn recognize(scheme: &Scheme, parts: &mut Parts, columns: usize) -> Option<Result<Module, String>> {
        let codes = parts.codes;
        if let Some(float) = codes.element.float() {
            return Some(Ok(Self::plain(codes, Format::Float(float), Coding::Plain)));
        }
        let has_small_floats = !matches!(scheme.method(), None | Some(Method::Gptq { .. } | Method::Awq(_)));
        Some(match (codes.element, scheme) {
            (Element::Blocks(kind), _) => Self::blocks(kind, parts),
            (Element::Plain(Dtype::F8_E4M3), Scheme::Gguf) => {
                small_floats::bare_eight_bits(codes, parts.take_any(&[".scale"]))
            }
            (Element::Plain(Dtype::U32), Scheme::Mlx(table)) => mlx::module(table, parts, columns),
            (Element::Plain(Dtype::U8), &Scheme::Scaled(method, _)) if has_small_floats => {
                small_floats::four_bits(method, parts)
            }
            (Element::Plain(Dtype::F8_E4M3), Scheme::Scaled(method, declared)) if has_small_floats => {
                small_floats::eight_bits(*method, declared, parts)
            }
            // Beside FP8, some files have experts of 4-bit floats, two in a signed byte.
            (Element::Plain(Dtype::I8), &Scheme::Scaled(method @ Method::Fp8 { .. }, _)) => {
                small_floats::four_bits(method, parts)
            }
            (_, Scheme::Unsupported(refusal)) => Err(refusal.clone()),
            (_, Scheme::Scaled(method, declared)) => integers::module(*method, declared, parts, columns)?,
            _ => return None,
        })
    }

    /// A tensor of integers. Its rows are read as the bytes of I64, so its format is never used.
    pub fn integers(codes: &Stored) -> Result<Module, String> {
        let coding = match codes.element {
            Element::Plain(Dtype::I64) => Coding::Plain,
            Element::Plain(Dtype::I32) => Coding::NarrowIntegers,
            other => return Err(format!("`{}` has the dtype {other}: expected I64 or I32", codes.name)),
        };
        Ok(Self::plain(codes, Format::Float(Float::F32), coding))
    }

    /// A module that is one tensor, with that tensor's shape.
    fn plain(codes: &Stored, format: Format, coding: Coding) -> Module {
        let label = codes.element.to_string();
        Module {
            label,
            format,
            shape: codes.shape.clone(),
            codes: codes.clone(),
            has_fixed_axes: false,
            coding,
            global: None,
        }
    }

    fn blocks(kind: &'static BlockType, parts: &mut Parts) -> Result<Module, String> {
        let module = Self::plain(parts.codes, Format::Quantized(kind.format), Coding::Blocks(kind));
        // Experts that all have a scale of 1 may leave the tensor out.
        if kind.format == small_floats::NVFP4
            && let Some(global) = parts.take_any(&[".scale"])
        {
            return module.with_global(global, |scale| scale);
        }
        Ok(module)
    }

    /// The codes of a matrix of this shape, each of whose rows is a stream of bits.
    fn rows_of(codes: &Stored, bits: usize, shape: &[usize]) -> Packed {
        let rows = shape.iter().rev().skip(1).product();
        Packed {
            stored: codes.clone(),
            packing: Packing::Rows,
            bits,
            rows,
            columns: shape.last().copied().unwrap_or(1),
        }
    }

    /// A module whose rows are streams of whole groups, each with a scale of its own.
    fn in_groups(
        label: String,
        format: Quantized,
        codes: &Stored,
        scales: Stored,
        biases: Option<Stored>,
    ) -> Result<Module, String> {
        let word_bits = if codes.element == Element::Plain(Dtype::U32) { 32 } else { 8 };
        let bits = format.code.bits();
        let columns = codes.columns().saturating_mul(word_bits) / bits;
        if !columns.is_multiple_of(format.group) {
            return Err(format!("`{}`: a row of {columns} is not whole groups of {}", codes.name, format.group));
        }
        let grid = |stored| Grid::of_groups(stored, format.scale, codes.leading(), columns, format.group, &label);
        let scales = grid(scales)?;
        let zeros = biases.map(grid).transpose()?.map_or(Zeros::None, Zeros::Biases);
        let shape = [codes.leading(), &[columns]].concat();
        let scaled = Scaled { codes: Self::rows_of(codes, bits, &shape), scales, zeros, order: None, divides: false };
        Self::scaled(label, format, shape, scaled)
    }

    fn scaled(label: String, format: Quantized, shape: Vec<usize>, scaled: Scaled) -> Result<Module, String> {
        let codes = scaled.codes.stored.clone();
        if let Some(fault) = format.fault(scaled.codes.columns) {
            return Err(format!("`{}` is {label}, but {fault}", codes.name));
        }
        Ok(Module { label, shape, ..Self::plain(&codes, Format::Quantized(format), Coding::Scaled(Box::new(scaled))) })
    }

    /// The program's column at each place of a row as it is read, unless they are in order.
    pub fn order(&self) -> Option<Arc<[u32]>> {
        if let Coding::Scaled(scaled) = &self.coding { scaled.order.clone() } else { None }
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
        if let (Format::Quantized(format), Coding::Scaled(scaled)) = (self.format, &self.coding)
            && format.code == Code::E4M3
            && let [experts @ .., rows, columns] = &self.shape[..]
        {
            let scales = scaled.scales.clone().transposed();
            let format = Quantized { group: scales.kernel_group()?, ..format };
            let shape = [experts, &[*columns, *rows]].concat();
            let codes = Packed { packing: Packing::BytesDownColumns, ..Self::rows_of(&self.codes, 8, &shape) };
            return Self::scaled(self.label, format, shape, Scaled { codes, scales, ..(**scaled).clone() });
        }
        let (Format::Float(float), [.., rows, columns]) = (self.format, &mut self.shape[..]) else {
            return Err(format!(
                "`{}` is {} {:?}, but only a matrix of floats or of FP8 can be transposed",
                self.codes.name, self.label, self.shape
            ));
        };
        std::mem::swap(rows, columns);
        Ok(Module { coding: Coding::Columns(float), ..self })
    }

    /// The bytes of its codes, scales and zeros. A global scale is not counted.
    pub fn bytes(&self) -> usize {
        let Coding::Scaled(scaled) = &self.coding else { return self.codes.range.len() };
        let zeros = match &scaled.zeros {
            Zeros::None => 0,
            Zeros::Biases(Grid { stored, .. }) | Zeros::Points(Packed { stored, .. }) => stored.range.len(),
        };
        self.codes.range.len() + scaled.scales.stored.range.len() + zeros
    }

    /// Reads one of `rows`, which is how many the program sees in it.
    pub fn read(&self, row: usize, rows: usize, out: &mut Row) {
        out.clear();
        let bytes = self.codes.row(row, rows);
        match (&self.coding, self.format) {
            (Coding::Blocks(kind), _) => kind.unpack(bytes, out),
            (Coding::Columns(float), _) => self.read_column(*float, row, rows, out),
            (Coding::Scaled(scaled), Format::Quantized(format)) => scaled.read(row, format.group, out),
            (Coding::NarrowIntegers, _) => {
                let widened = |bytes: &[u8; 4]| i64::from(i32::from_le_bytes(*bytes)).to_le_bytes();
                out.codes.extend(bytes.as_chunks().0.iter().flat_map(widened));
            }
            (Coding::Unscaled { group }, _) => {
                out.codes.extend(bytes);
                out.scales.groups.resize(bytes.len().div_ceil(*group), E8M0_ONE);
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

    /// Drops the pages that hold `part` of its `rows`. What other rows need too is kept until the last is done with.
    pub fn release(&self, part: Range<usize>, rows: usize) {
        let Coding::Scaled(scaled) = &self.coding else { return self.codes.release(&part, rows) };
        if !scaled.codes.is_by_row() {
            if part.end == rows {
                [&self.codes, &scaled.scales.stored].iter().for_each(|stored| stored.release(&(0..1), 1));
            }
            return;
        }
        self.codes.release(&part, rows);
        scaled.scales.release(&part, rows);
        if let Zeros::Biases(biases) = &scaled.zeros {
            biases.release(&part, rows);
        }
    }
}
