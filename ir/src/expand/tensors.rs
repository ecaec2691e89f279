//! Adds tensors to the contract.

use super::Expander;
use crate::diagnostic::Diagnostic;
use crate::graph::{Blocks, Op, Tensor};
use crate::id::TensorId;
use crate::syntax::expr::Expr;
use crate::value::{Array, Outcome};

impl Expander<'_> {
    /// Inside `Experts` the tensor gains a first axis. `from` is where its shape was written.
    pub(super) fn tensor(&mut self, from: &Expr, name: &str, shape: &[usize]) -> Outcome<TensorId> {
        self.tensor_of(from, name, shape, None)
    }

    /// With `blocks`, the first axis of `shape` counts them.
    pub(super) fn tensor_of(
        &mut self,
        from: &Expr,
        name: &str,
        shape: &[usize],
        blocks: Option<Blocks>,
    ) -> Outcome<TensorId> {
        let name = format!("{}{name}", self.frame.scope);
        let experts = self.frame.choice.map(|choice| choice.count);
        let stacked = experts.is_some() || blocks.is_some();
        let shape = Vec::from_iter(experts.into_iter().chain(shape.iter().copied()));
        if let Some(&known) = self.tensors.get(&name) {
            let first = &self.graph.tensors[known];
            if first.shape == shape && first.stacked == stacked && first.blocks == blocks && !first.integers {
                return Ok(known);
            }
            let error = Diagnostic::at(from.span, format!("`{name}` is used with the shape {shape:?}"));
            let error = error.label(self.graph.sites[first.site].span, format!("but here with {:?}", first.shape));
            return Err(self.fail(error));
        }
        let because = self.explain(from).join(", ");
        let in_gguf = self.reordered(&name, &shape)?;
        let tensor =
            Tensor { name: name.clone(), shape, stacked, blocks, integers: false, in_gguf, site: self.site, because };
        self.measure(from.span, &tensor.shape[..tensor.shape.len().saturating_sub(1)], 1)?;
        self.measure(from.span, &[tensor.columns()], 1)?;
        let id = TensorId(self.graph.tensors.len());
        self.graph.tensors.push(tensor);
        self.tensors.insert(name, id);
        Ok(id)
    }

    /// The values of a tensor that is read whole or, inside `Experts`, those of the chosen experts.
    pub(super) fn small_tensor(&mut self, from: &Expr, name: &str, shape: Vec<usize>) -> Outcome<Array> {
        let tensor = self.tensor(from, name, &shape)?;
        let stored_shape = self.graph.tensors[tensor].shape.clone();
        let whole = self.emit(from.span, Op::Tensor(tensor), Vec::new(), stored_shape, 1)?;
        match self.frame.choice {
            Some(choice) => self.gather(from, &whole, &Array::of_node(choice.ids, Vec::new(), choice.chosen)),
            None => Ok(whole),
        }
    }
}
