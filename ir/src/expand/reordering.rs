//! Evaluates what a program's `gguf` container says of matrices whose rows or columns the converter has moved.

use super::Expander;
use crate::contract::{Reordered, Reordering};
use crate::syntax::expr::Expr;
use crate::syntax::{ContainerKind, Word, ends_in};
use crate::value::{Outcome, Value};

const EXPECTED: &str = "`[skipped, outer, inner, run]`, a reason as text, or `none`";

/// An order, or the reason why there is none to give.
type Stated<T> = Result<T, String>;

fn reordering(value: &Value) -> Option<Stated<Reordering>> {
    if let Some(reason) = value.as_text() {
        return Some(Err(reason));
    }
    let [skipped, outer, inner, run] = &value.items()?[..] else { return None };
    let skipped = usize::try_from(skipped.as_int()?).ok()?;
    Some(Ok(Reordering { skipped, outer: outer.as_size()?, inner: inner.as_size()?, run: run.as_size()? }))
}

impl<'a> Expander<'a> {
    /// How a GGUF file orders the tensor `name`, which has this shape. A vector's elements count as rows. The names in the
    /// expressions are those of the checkpoint's own container, so the answer is the same for every kind of checkpoint.
    pub(super) fn reordered(&mut self, name: &str, shape: &[usize]) -> Outcome<Stated<Reordered>> {
        let Some(gguf) = self.program.containers.get(&ContainerKind::Gguf) else { return Ok(Ok(Reordered::default())) };
        let (rows, columns) = match *shape {
            [] => return Ok(Ok(Reordered::default())),
            [elements] => (elements, 1),
            [.., rows, columns] => (rows, columns),
        };
        let rows = self.along(&gguf.reordered_rows, name, rows)?;
        let columns = self.along(&gguf.reordered_columns, name, columns)?;
        Ok(rows.and_then(|rows| Ok(Reordered { rows, columns: columns? })))
    }

    /// An order that does not fit the matrix is no fault of the model, which runs without it.
    fn along(&mut self, entries: &'a [(Word, Expr)], name: &str, size: usize) -> Outcome<Stated<Option<Reordering>>> {
        let Some((_, expr)) = entries.iter().rfind(|(ending, _)| ends_in(name, &ending.text)) else {
            return Ok(Ok(None));
        };
        Ok(match self.in_container(|this| this.optional(expr, EXPECTED, reordering))? {
            Some(Ok(found)) if !found.fits(size) => {
                Err(format!("the order at {} does not divide {size}", self.program.sources.place(expr.span)))
            }
            found => found.transpose(),
        })
    }
}
