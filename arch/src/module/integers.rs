//! Modules whose weights are `scale * (code - zero)`: GPTQ, AWQ, and the integer formats of compressed-tensors.

use std::sync::Arc;

use hipc_ir::format::{Code, Float, Quantized, Scale};
use safetensors::Dtype;

use super::grid::{Extent, Grid};
use super::packed::{Packed, Packing};
use super::{Module, Parts, Scaled, Zeros};
use crate::catalog::{Element, Stored};
use crate::scheme::{AwqOrder, Declared, Method};

/// How one method lays out a module.
struct Layout {
    name: &'static str,
    codes: Packing,
    zeros: Packing,
    /// The suffixes of the scales, of the zero points, and of each column's group.
    suffixes: [&'static str; 3],
}

impl Layout {
    fn of(method: Method, codes: Element) -> Option<Self> {
        const OWN: [&str; 3] = [".scales", ".qzeros", ".g_idx"];
        const COMPRESSED: [&str; 3] = [".weight_scale", ".weight_zero_point", ".weight_g_idx"];
        let Element::Plain(dtype) = codes else { return None };
        let (name, codes, zeros, suffixes) = match (method, dtype) {
            (Method::Gptq { lowers_zeros: true, .. }, Dtype::I32) => {
                ("GPTQ", Packing::RowsDownColumns, Packing::LoweredColumnsAlongRows, OWN)
            }
            (Method::Gptq { .. }, Dtype::I32) => ("GPTQ", Packing::RowsDownColumns, Packing::ColumnsAlongRows, OWN),
            (Method::Awq(AwqOrder::Gemm), Dtype::I32) => {
                ("AWQ", Packing::ShuffledColumnsAlongRows, Packing::ShuffledColumnsAlongRows, OWN)
            }
            (Method::Awq(AwqOrder::Gemv), Dtype::I32) => ("AWQ", Packing::Rows, Packing::Rows, OWN),
            (Method::CompressedTensors, Dtype::I32) => ("INT", Packing::Rows, Packing::Columns, COMPRESSED),
            (Method::CompressedTensors, Dtype::I8) => ("INT", Packing::SignedBytes, Packing::SignedBytes, COMPRESSED),
            _ => return None,
        };
        Some(Self { name, codes, zeros, suffixes })
    }
}

/// The module, if the method has integer codes of their dtype. `columns` is what the program expects.
pub(super) fn module(
    method: Method,
    declared: &Declared,
    parts: &mut Parts,
    columns: usize,
) -> Option<Result<Module, String>> {
    let layout = Layout::of(method, parts.codes.element)?;
    Some(Reader { method, declared, layout, columns }.module(parts))
}

/// What is known of a module before its tensors are looked at.
struct Reader<'a> {
    method: Method,
    declared: &'a Declared,
    layout: Layout,
    columns: usize,
}

impl Reader<'_> {
    fn module(&self, parts: &mut Parts) -> Result<Module, String> {
        let [scales, zeros, groups] = self.layout.suffixes;
        let scales = parts.take(&[scales], "quantized codes need their scales")?;
        let (codes, shape) = self.codes(parts.codes)?;
        let scales = self.scales(scales, Extent::of(&shape))?;
        let zeros = if self.method != Method::CompressedTensors || self.declared.needs_zero_points() {
            Some(parts.take(&[zeros], "these codes need their zero points")?)
        } else {
            parts.take_any(&[zeros])
        };
        let mut zeros = zeros.map(|stored| self.zeros(stored, &codes, &scales)).transpose()?;
        let groups = if self.declared.needs_groups() && scales.count() > 1 {
            Some(parts.take(&[groups], "the config declares act-order")?)
        } else {
            parts.take_any(&[groups])
        };
        let order = match groups {
            Some(groups) if parts.have_values => order_of_columns(&groups, self.columns, scales.block_columns())?,
            _ => None,
        };

        let bits = codes.bits as u8;
        let middle = 1 << (bits - 1);
        // A module may have settings of its own, so the config's word is only a reason to look.
        let is_declared_symmetric = matches!(self.method, Method::Gptq { is_symmetric: true, .. });
        if is_declared_symmetric && (!parts.have_values || zeros.as_ref().is_some_and(|zeros| zeros.is_all(middle))) {
            zeros = None;
        }
        let group = scales.kernel_group()?;
        let plain = Quantized {
            code: Code::Int { bits, zero: middle },
            group,
            scale: scales.scale,
            bias: false,
            row_scale: false,
        };
        // A scale times a zero point has more bits than the scale.
        let biased =
            Quantized { code: Code::Int { bits, zero: 0 }, scale: Scale::Float(Float::F32), bias: true, ..plain };
        let format = if zeros.is_some() { biased } else { plain };
        let sharing = if scales.count() == 1 { "row".into() } else { scales.block_columns().to_string() };
        let label = format!("{} {bits}-bit/{sharing}", self.layout.name);
        let scaled = Scaled { codes, scales, zeros: zeros.map_or(Zeros::None, Zeros::Points), order, divides: false };
        Ok(Module { has_fixed_axes: true, ..Module::scaled(label, format, shape, scaled)? })
    }

    /// The codes and the shape of their matrix. Their bits are those of the config's that fit the packed shape.
    fn codes(&self, stored: &Stored) -> Result<(Packed, Vec<usize>), String> {
        let Self { columns, .. } = *self;
        let packing = self.layout.codes;
        let (leading, possible_bits) = match (packing, &stored.shape[..]) {
            (Packing::SignedBytes, _) => {
                return Ok((Packed { packing, ..Module::rows_of(stored, 8, &stored.shape) }, stored.shape.clone()));
            }
            (Packing::Rows, [leading @ .., _]) => (leading.to_vec(), &self.declared.bits[..]),
            (Packing::RowsDownColumns, &[_, rows]) => (vec![rows], &self.declared.bits[..]),
            (Packing::ShuffledColumnsAlongRows, &[_, words]) => (vec![words.saturating_mul(8)], &[4][..]),
            _ => (Vec::new(), &[][..]),
        };
        let rows = leading.iter().product();
        let found = [stored.leading().iter().product(), stored.columns()];
        let fits = |bits: &&usize| **bits <= 8 && Packed::shape_in_words(packing, **bits, rows, columns) == found;
        let Some(&bits) = possible_bits.iter().find(fits) else {
            let declared = Vec::from_iter(self.declared.bits.iter().map(usize::to_string)).join(" or ");
            return Err(format!(
                "`{}` is {:?}, which contradicts the config's {declared} bits for {columns} columns",
                stored.name, stored.shape
            ));
        };
        Ok((Packed { stored: stored.clone(), packing, bits, rows, columns }, [leading, vec![columns]].concat()))
    }

    fn scales(&self, stored: Stored, extent: Extent) -> Result<Grid, String> {
        let name = self.layout.name;
        if stored.element.float().is_none() {
            return Err(format!("`{}` has the dtype {}: expected a float", stored.name, stored.element));
        }
        match self.method {
            Method::Awq(AwqOrder::Gemv) => Grid::of_padded_rows(
                stored,
                extent,
                self.declared.columns.first().copied().unwrap_or(extent.columns),
                name,
            ),
            method => Grid::of_blocks(stored, extent, self.declared, method != Method::CompressedTensors, name),
        }
    }

    /// A zero point for each scale of a row.
    fn zeros(&self, stored: Stored, codes: &Packed, scales: &Grid) -> Result<Packed, String> {
        let is_bytes = stored.element == Element::Plain(Dtype::I8) && self.method == Method::CompressedTensors;
        let packing = if is_bytes { Packing::SignedBytes } else { self.layout.zeros };
        let is_for_matrix = is_bytes && stored.range.len() == 1;
        let rows = if is_for_matrix { 1 } else { codes.rows };
        let columns = scales.count();
        let expected = Packed::shape_in_words(packing, codes.bits, rows, columns);
        let found = [stored.leading().iter().product(), stored.columns()];
        let is_padded = packing == Packing::Rows && found[0] == expected[0] && found[1] > expected[1];
        let has_dtype = is_bytes || (stored.element == Element::Plain(Dtype::I32) && packing != Packing::SignedBytes);
        if !has_dtype || (found != expected && !is_padded) || !(is_for_matrix || scales.has_one_row_each()) {
            return Err(format!(
                "`{}` is {} {:?}, but these scales need zero points in {expected:?}",
                stored.name, stored.element, stored.shape
            ));
        }
        Ok(Packed { stored, packing, bits: codes.bits, rows, columns })
    }
}

/// The order that brings each group's columns together, unless they are so already. `groups` says which each column is in.
fn order_of_columns(groups: &Stored, columns: usize, each: usize) -> Result<Option<Arc<[u32]>>, String> {
    let name = &groups.name;
    if groups.element != Element::Plain(Dtype::I32) || groups.shape != [columns] {
        return Err(format!("`{name}` is {} {:?}: expected I32 [{columns}]", groups.element, groups.shape));
    }
    let group_of = Vec::from_iter(groups.bytes().as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes)));
    // compressed-tensors leaves -1 where it has sorted nothing.
    if group_of.iter().all(|&group| group == -1) {
        return Ok(None);
    }
    let mut order = Vec::from_iter(0..columns as u32);
    order.sort_by_key(|&column| group_of[column as usize]);
    if order.iter().enumerate().any(|(place, &column)| i64::from(group_of[column as usize]) != (place / each) as i64) {
        return Err(format!("`{name}` does not give each group {each} columns"));
    }
    Ok((!order.is_sorted()).then(|| order.into()))
}
