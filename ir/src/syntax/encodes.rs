//! The `encodes` field of a program, which makes it an encoder.

use std::collections::BTreeMap;

use super::expr::Expr;
use super::read::Reader;
use super::tree::{Tree, TreeKind};

/// The `encodes` field, as it was written.
#[derive(Debug)]
pub(crate) struct EncodesPart {
    pub is_image: bool,
    fields: BTreeMap<String, Expr>,
}

const IMAGE_NEEDS: [&str; 6] = ["patch", "merge", "most_patches", "sizes", "filter", "marker"];
const IMAGE_TAKES: [&str; 8] = ["tile", "before", "after", "before_tile", "after_tile", "token", "two_way", "axes"];

impl EncodesPart {
    pub fn get(&self, field: &str) -> Option<&Expr> {
        self.fields.get(field)
    }

    /// A field that the reader has required.
    pub fn required(&self, field: &str) -> &Expr {
        &self.fields[field]
    }

    /// Each expression, with the names that it sees beside the config's.
    pub fn expressions(&self) -> impl Iterator<Item = (&Expr, &'static [&'static str])> {
        let names = |field: &str| match field {
            "sizes" => &["height", "width"][..],
            "before" | "after" => &["rows", "columns"],
            "before_tile" | "after_tile" => &["rows", "columns", "row", "column"],
            _ => &[],
        };
        self.fields.iter().map(move |(field, expr)| (expr, names(field)))
    }
}

impl Reader<'_> {
    pub(super) fn encodes(&mut self, tree: &Tree) -> Option<EncodesPart> {
        let kind = if let TreeKind::Record(record) = &tree.kind { record.name.text.as_str() } else { "" };
        let fields = match kind {
            "Text" => self.fields(tree, &[], &["pairs"])?,
            "Image" => self.fields(tree, &IMAGE_NEEDS, &IMAGE_TAKES)?,
            _ => return self.mismatch(tree, "`Text(..)` or `Image(..)`"),
        };
        let mut expressions = BTreeMap::new();
        for (name, value) in fields {
            expressions.insert(name.to_owned(), self.expression(value).unwrap_or_else(|| Expr::none(value.span)));
        }
        Some(EncodesPart { is_image: kind == "Image", fields: expressions })
    }
}
