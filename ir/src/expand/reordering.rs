//! Evaluates what a program's `gguf` container says of matrices whose rows or columns the converter has moved.

use super::Expander;
use crate::contract::{Reordered, Reordering};
use crate::syntax::expr::Expr;
use crate::syntax::{ContainerKind, Word, ends_in};
use crate::value::{Outcome, Value};

const EXPECTED: &str = "`[skipped, outer, inner, run]`, or `none`";

fn reordering(value: &Value) -> Option<Reordering> {
    let [skipped, outer, inner, run] = &value.items()?[..] else { return None };
    let skipped = usize::try_from(skipped.as_int()?).ok()?;
    Some(Reordering { skipped, outer: outer.as_size()?, inner: inner.as_size()?, run: run.as_size()? })
}

impl<'a> Expander<'a> {
    /// How a GGUF file orders the tensor `name`, which has this shape. The names in the expressions are those of the
    /// checkpoint's own container, so the answer is the same for every kind of checkpoint.
    pub(super) fn reordered(&mut self, name: &str, shape: &[usize]) -> Outcome<Reordered> {
        let (Some(gguf), &[.., rows, columns]) = (self.program.containers.get(&ContainerKind::Gguf), shape) else {
            return Ok(Reordered::default());
        };
        Ok(Reordered {
            rows: self.along(&gguf.reordered_rows, name, rows)?,
            columns: self.along(&gguf.reordered_columns, name, columns)?,
        })
    }

    fn along(&mut self, entries: &'a [(Word, Expr)], name: &str, size: usize) -> Outcome<Option<Reordering>> {
        let Some((_, expr)) = entries.iter().rfind(|(ending, _)| ends_in(name, &ending.text)) else { return Ok(None) };
        self.in_container(|this| match this.optional(expr, EXPECTED, reordering)? {
            Some(found) if !found.fits(size) => {
                Err(this.fail_about(expr, format!("this does not divide the {size} that `{name}` has")))
            }
            found => Ok(found),
        })
    }
}
