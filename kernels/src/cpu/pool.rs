//! Pooling. Each element is folded over its rows in order, so its bits do not depend on the other inputs of a batch.

use hipc_ir::primitive::pool::{How, Pool};
use hipc_ir::tape::Kernel;

use super::{Call, math};

/// # Safety
/// As for [`super::Prepared::run`].
pub(super) unsafe fn run(kernel: &Kernel, pool: &Pool, call: &Call, pooled_rows: usize) {
    let width = kernel.ty(pool.input).width;
    let len = kernel.ty(pool.output).width;
    call.threads.run(pooled_rows, &|nth| {
        let rows = pool.node.rows(call.table, nth);
        // SAFETY: the input has every row of the table, and this row of the output is this task's alone.
        unsafe {
            let input = call.floats(pool.input, rows.start * width, rows.len() * width);
            fold(pool.node.how, input, call.floats_mut(pool.output, nth * len, len));
        }
    });
}

/// `rows` lie end to end.
fn fold(how: How, rows: &[f32], out: &mut [f32]) {
    let (first, rest) = rows.split_at(out.len());
    out.copy_from_slice(if how == How::Last { &rows[rows.len() - first.len()..] } else { first });
    let mut take_in = |join: fn(f32, f32) -> f32| {
        for row in rest.chunks_exact(first.len()) {
            out.iter_mut().zip(row).for_each(|(out, &value)| *out = join(*out, value));
        }
    };
    match how {
        How::First | How::Last | How::Join => {}
        How::Max => take_in(math::max),
        How::Mean => {
            take_in(|sum, value| sum + value);
            let count = (rows.len() / first.len()) as f32;
            out.iter_mut().for_each(|sum| *sum /= count);
        }
    }
}
