//! A matrix inside one of an adapter's tensors. It may be a part of the tensor, or lie across it.

use std::sync::Arc;

use hipc_ir::format::{Float, Format, Row};

use crate::catalog::{Element, Stored};

/// All the numbers of a tensor.
#[derive(Clone)]
enum Values {
    Stored(Float, Stored),
    Dequantized(Arc<[f32]>),
}

/// One axis of a view: its size, and the distance between its elements.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stride: usize,
}

/// Rows and columns of a tensor's numbers.
#[derive(Clone)]
pub(super) struct View {
    values: Values,
    offset: usize,
    rows: Axis,
    columns: Axis,
}

impl View {
    /// The whole tensor, with all its axes but the last as rows.
    pub fn of(stored: &Stored) -> Result<Self, String> {
        let columns = stored.columns();
        let rows: usize = stored.leading().iter().product();
        let values = match (stored.element, stored.element.float()) {
            _ if rows * columns == 0 => return Err(format!("`{}` is empty", stored.name)),
            (_, Some(float)) => Values::Stored(float, stored.clone()),
            (Element::Blocks(kind), _) => {
                let mut row = Row::default();
                let mut values = vec![0.0; rows * columns];
                kind.unpack(stored.bytes(), &mut row);
                Format::Quantized(kind.format).dequantize(&row, &mut values);
                Values::Dequantized(values.into())
            }
            (element, _) => {
                return Err(format!("`{}` has the dtype {element}: expected F32, F16 or BF16", stored.name));
            }
        };
        Ok(Self {
            values,
            offset: 0,
            rows: Axis { size: rows, stride: columns },
            columns: Axis { size: columns, stride: 1 },
        })
    }

    pub fn rows(&self) -> usize {
        self.rows.size
    }

    pub fn columns(&self) -> usize {
        self.columns.size
    }

    /// A float that holds its numbers exactly.
    pub fn float(&self) -> Float {
        if let Values::Stored(float, _) = self.values { float } else { Float::F32 }
    }

    pub fn at(&self, row: usize, column: usize) -> f32 {
        let at = self.offset + row * self.rows.stride + column * self.columns.stride;
        match &self.values {
            Values::Stored(float, stored) => float.read(stored.bytes(), at),
            Values::Dequantized(values) => values[at],
        }
    }

    pub fn transposed(&self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self.clone() }
    }

    /// `count` of its rows, from `first` on and `step` apart.
    pub fn some_rows(&self, first: usize, step: usize, count: usize) -> Self {
        let rows = Axis { size: count, stride: step * self.rows.stride };
        Self { offset: self.offset + first * self.rows.stride, rows, ..self.clone() }
    }

    /// The nth of `count` equal runs of its rows.
    pub fn part(&self, nth: usize, count: usize) -> Self {
        let each = self.rows() / count;
        self.some_rows(nth * each, 1, each)
    }
}
