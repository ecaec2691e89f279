//! The rules for a buffer by itself: its type against what lies in its place, and its bytes in the arena.

use std::ops::Range;

use super::Verifier;
use crate::fault::Rule;
use crate::format::Format;
use crate::id::{BufferId, TensorId};
use crate::tape::{ALIGNMENT, Buffer, Constant, Lifetime, Matrix, Place, Type};

/// A buffer in the arena.
struct Extent {
    id: usize,
    bytes: Range<u64>,
    life: Lifetime,
}

impl Verifier<'_> {
    pub(super) fn check_buffer(&mut self, id: BufferId) {
        if std::mem::replace(&mut self.judged_buffers[id.0], true) {
            return;
        }
        let graph = self.graph;
        let buffer = &self.tape.buffers[id];
        let fits_its_place = match (buffer.place, buffer.ty) {
            (Place::Arena(offset), Type::Rows(_) | Type::Expanded(_) | Type::Words(_)) => {
                return self.check_extent(id, buffer, offset);
            }
            (Place::Weight(tensor), Type::Matrix(matrix)) => return self.check_matrix(id, tensor, matrix),
            (Place::Constant(node), Type::Constant(Constant(len))) => {
                node.0 < graph.node_count() && graph[node].constant && graph[node].len == len
            }
            (Place::Cache(cache), Type::Cache(shape)) => self.allocated.caches.get(cache.0) == Some(&shape),
            (Place::State(id), Type::State(state)) => graph.states.get(id.0) == Some(&state),
            (Place::Counters, Type::Words(_)) => true,
            _ => false,
        };
        if !fits_its_place {
            self.fault(Rule::Signature, format!("t{} is {}, which is not what lies in its place", id.0, buffer.ty));
        }
        let is_kept = matches!(buffer.place, Place::Cache(_) | Place::State(_));
        if is_kept && *self.homes.entry(buffer.place).or_insert(buffer.device) != buffer.device {
            self.fault(Rule::Signature, format!("t{} is a cache or state that another device keeps", id.0));
        }
    }

    fn check_extent(&mut self, id: BufferId, buffer: &Buffer, offset: u64) {
        if !offset.is_multiple_of(ALIGNMENT) {
            self.fault(Rule::Bounds, format!("t{} is misaligned, at {offset}", id.0));
        }
        let end = buffer.bytes().and_then(|bytes| bytes.checked_add(offset));
        if end.is_none_or(|end| end > self.tape.arena_bytes) {
            self.fault(Rule::Bounds, format!("t{} reaches past the arena", id.0));
        }
    }

    fn check_matrix(&mut self, id: BufferId, tensor: TensorId, matrix: Matrix) {
        let Some((tensor, &format)) = self.graph.tensors.get(tensor.0).zip(self.allocated.formats.get(tensor.0)) else {
            return self.fault(Rule::Format, format!("t{} is a tensor that the contract does not have", id.0));
        };
        let stored = Matrix::of(tensor, format);
        if matrix != stored {
            let [found, stored] = [matrix, stored].map(Type::Matrix);
            self.fault(Rule::Format, format!("t{} is read as {found}, but `{}` is {stored}", id.0, tensor.name));
        }
        if let Format::Quantized(quantized) = matrix.format
            && let Some(cause) = quantized.fault(matrix.columns)
        {
            self.fault(Rule::Format, format!("`{}` cannot be decoded: {cause}", tensor.name));
        }
    }

    /// No two buffers that are live at one launch share a byte. The devices share one plan, so this holds across them.
    pub(super) fn check_arena(&mut self) {
        let buffers = self.tape.buffers.iter().zip(self.tape.lifetimes()).enumerate();
        let mut extents = Vec::from_iter(buffers.filter_map(|(id, (buffer, life))| {
            let Place::Arena(start) = buffer.place else { return None };
            Some(Extent { id, bytes: start..start.checked_add(buffer.bytes()?)?, life: life? })
        }));
        extents.sort_by_key(|extent| extent.life.first);
        let mut live = Vec::<Extent>::new();
        for extent in extents {
            self.at = extent.life.first;
            live.retain(|other| other.life.last >= extent.life.first);
            for other in &live {
                if other.bytes.start < extent.bytes.end && extent.bytes.start < other.bytes.end {
                    self.fault(Rule::Overlap, format!("t{} shares memory with t{}", extent.id, other.id));
                }
            }
            live.push(extent);
        }
    }
}
