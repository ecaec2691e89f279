//! Specializes `conv.cuh`.

use hipc_ir::primitive::conv::Conv;
use hipc_ir::primitive::history::History;
use hipc_ir::tape::Kernel;

use super::code::{KernelCode, THREADS, address, entry};
use super::shared::Shared;

pub(super) fn code(kernel: &Kernel, conv: &Conv) -> KernelCode {
    let History { width, taps, dilation } = conv.ring.history;
    let ring = conv.ring.history.ring_rows();
    let buffers = [address(conv.input), address(conv.weights), address(conv.ring.state), address(conv.output)];
    let buffers = buffers.map(|address| format!("(float*){address}")).join(", ");
    let call = format!("if (block_y() < row_count(args)) conv<{width}, {taps}, {dilation}, {ring}>(args, {buffers});");
    KernelCode {
        text: include_str!("conv.cuh").to_owned() + &entry(&call),
        shared: Shared::default(),
        grid: [width.div_ceil(THREADS), kernel.rows, 1],
        threads: THREADS,
    }
}
