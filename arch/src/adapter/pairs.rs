//! Finds the pair of an adapter that changes each of a model's matrices, and the part of it that is that matrix's.

use std::collections::BTreeMap;

use hipc_ir::graph::{Blocks, Tensor};

use super::change::Product;
use super::file::{Adapter, Form, Pair, Target};
use super::view::View;
use crate::bind::{Binder, Found};
use crate::catalog::{Catalog, Stored};

/// A catalog that names each weight which a pair may be for, so that a container's rules can be applied to the names.
pub(super) fn catalog_of_targets(adapter: &Adapter) -> Catalog {
    let mut catalog = Catalog::default();
    for pair in &adapter.pairs {
        for target in &pair.targets {
            let name = format!("{}.weight", target.module);
            catalog.tensors.insert(name.clone(), Stored { name, ..pair.b.clone() });
        }
    }
    catalog
}

/// An adapter's pairs, with a record of those that have been used.
pub(super) struct Pairs<'a> {
    /// Binds the names of [`catalog_of_targets`].
    binder: Binder<'a>,
    /// By those names. Each pair comes with its place in the adapter.
    by_name: BTreeMap<String, Vec<(usize, &'a Pair, &'a Target)>>,
    pub is_used: Vec<bool>,
}

/// The matrices that one pair must change: so many, one above another, each of this shape.
#[derive(Clone, Copy)]
struct Expected {
    experts: usize,
    rows: usize,
    columns: usize,
    is_table: bool,
}

impl<'a> Pairs<'a> {
    pub fn new(adapter: &'a Adapter, binder: Binder<'a>) -> Self {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (at, pair) in adapter.pairs.iter().enumerate() {
            for target in &pair.targets {
                by_name.entry(format!("{}.weight", target.module)).or_default().push((at, pair, target));
            }
        }
        Self { binder, by_name, is_used: vec![false; adapter.pairs.len()] }
    }

    /// The change to each expert of a tensor, if the adapter has any. `is_table` says that a `Lookup` reads it.
    pub fn products(&mut self, tensor: &Tensor, is_table: bool) -> Result<Option<Vec<Option<Product>>>, String> {
        let stored = tensor.as_stored();
        let Some(Found { files, first, step, stride }) = self.binder.find(&stored) else { return Ok(None) };
        let experts = stored.experts();
        let one = Expected { experts: 1, rows: stride, columns: stored.columns(), is_table };
        let mut wholes = Vec::new();
        match files[..] {
            // The blocks of a grouped matrix lie one above another in PEFT, where they are one module.
            [Some(file)] if stored.blocks.is_some() && self.by_name[file][0].1.b.shape.len() == 2 => {
                let whole = self.take(file, Expected { rows: experts * stride, ..one })?.and_then(|mut all| all.pop());
                let block = |nth| whole.clone().map(|whole| Product { left: whole.left.part(nth, experts), ..whole });
                wholes.extend((0..experts).map(block));
            }
            [Some(file)] => {
                wholes.extend(self.take(file, Expected { experts, ..one })?.into_iter().flatten().map(Some))
            }
            _ => {
                for file in files {
                    let taken = file.map(|file| self.take(file, one)).transpose()?;
                    wholes.push(taken.flatten().and_then(|mut all| all.pop()));
                }
            }
        }
        let rows = stored.rows() / experts;
        let own_part = |whole: Product| {
            let magnitudes = whole.magnitudes.as_ref().map(|column| column.some_rows(first, step, rows));
            let part = Product { left: whole.left.some_rows(first, step, rows), magnitudes, ..whole };
            if tensor.blocks == Some(Blocks::Transposed) { part.transposed() } else { part }
        };
        let products = Vec::from_iter(wholes.into_iter().map(|whole| whole.map(own_part)));
        Ok(products.iter().any(Option::is_some).then_some(products))
    }

    /// Each expert's product, from the pair under this name. A pair that may be for other weights too need not fit this one.
    fn take(&mut self, file: &str, expected: Expected) -> Result<Option<Vec<Product>>, String> {
        for &(at, pair, target) in &self.by_name[file] {
            if let Some(products) = split(pair, target, expected)? {
                self.is_used[at] = true;
                return Ok(Some(products));
            }
            if pair.targets.len() == 1 {
                let Expected { experts, rows, columns, .. } = expected;
                let of_experts = if experts > 1 { format!(" for each of {experts} experts") } else { String::new() };
                return Err(format!(
                    "`{}` is {:?} and `{}` is {:?}, but the model's matrix is [{rows}, {columns}]{of_experts}",
                    pair.a.name, pair.a.shape, pair.b.name, pair.b.shape
                ));
            }
        }
        Ok(None)
    }
}

/// Each expert's product, if the pair has the expected shape.
fn split(pair: &Pair, target: &Target, expected: Expected) -> Result<Option<Vec<Product>>, String> {
    let Expected { experts, rows, columns, is_table } = expected;
    let a = View::of(&pair.a)?;
    let b = View::of(&pair.b)?;
    let magnitudes = pair.magnitudes.as_ref().map(|stored| View::of(stored).map(|row| row.transposed())).transpose()?;
    let is_divided = match pair.form {
        Form::Parameter => b.columns().is_multiple_of(experts),
        _ => b.rows().is_multiple_of(experts),
    };
    if !is_divided || !a.rows().is_multiple_of(experts) {
        return Ok(None);
    }
    let product = |expert: usize| {
        let (left, right) = match pair.form {
            Form::Table => (a.transposed(), b.transposed()),
            // A GGUF file has a table's `a` by id already.
            Form::Product if is_table => (a.clone(), b.transposed()),
            Form::Product => (b.part(expert, experts), a.part(expert, experts)),
            Form::Parameter => {
                let left = b.transposed().some_rows(expert, experts, b.columns() / experts).transposed();
                (left, a.part(expert, experts))
            }
        };
        Product { scale: target.strength.at(left.columns()), left, right, magnitudes: magnitudes.clone() }
    };
    let products = Vec::from_iter((0..experts).map(product));
    let Product { left, right, .. } = &products[0];
    let has_magnitudes =
        magnitudes.as_ref().is_none_or(|column| is_table || (column.rows(), column.columns()) == (rows, 1));
    let fits = left.rows() == rows && left.columns() == right.rows() && right.columns() == columns && has_magnitudes;
    Ok(fits.then_some(products))
}
