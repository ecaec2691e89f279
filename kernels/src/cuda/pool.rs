//! Specializes `pool.cuh`.

use hipc_ir::encoder::Pooling;
use hipc_ir::primitive::pool::{How, Node, Pool};
use hipc_ir::tape::Kernel;

use super::code::{KernelCode, THREADS, address, entry};
use super::shared::{Element, Shared};

pub(super) fn code(kernel: &Kernel, pool: &Pool) -> KernelCode {
    let Node { how, pooling } = pool.node;
    let width = kernel.ty(pool.input).width;
    let len = kernel.ty(pool.output).width;
    let every = if let Pooling::Every(count) = pooling { count } else { 0 };
    let block_elements = if matches!(how, How::Mean | How::Max) { 32 } else { THREADS };
    let buffers = format!("(const float*){}, (float*){}", address(pool.input), address(pool.output));
    let call =
        format!("if (block_x() < row_count(args)) pool<How::{how:?}, {every}, {width}, {len}>(args, {buffers});");
    KernelCode {
        text: include_str!("pool.cuh").to_owned() + &entry(&call),
        shared: Shared::default().field(Element::F32, "folded", &[THREADS / 32, 32]),
        grid: [kernel.rows, len.div_ceil(block_elements), 1],
        threads: THREADS,
    }
}
