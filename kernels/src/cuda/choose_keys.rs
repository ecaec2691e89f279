//! Specializes `choose_keys.cuh`.

use hipc_ir::primitive::choose_keys::ChooseKeys;
use hipc_ir::tape::Kernel;

use super::code::{KernelCode, THREADS, address, entry};
use super::shared::{Element, Shared};

pub(super) fn code(kernel: &Kernel, choose: &ChooseKeys) -> KernelCode {
    let ChooseKeys { group, count, .. } = *choose;
    let queries = kernel.ty(choose.queries);
    let shared = Shared::default()
        .field(Element::U64, "best", &[count + THREADS])
        .field(Element::U64, "next", &[count])
        .field(Element::F32, "queries", &[queries.vectors * kernel.ty(choose.cache).padded_key_width()]);
    let function =
        format!("choose_keys<Cache{}, {}, {}, {group}, {count}>", choose.cache.param, queries.vectors, queries.pitch());
    let buffers = format!("{}, {}, (float*){}", address(choose.queries), address(choose.cache), address(choose.output));
    let call = format!("if (block_x() < row_count(args)) {function}(args, {buffers});");
    let text = include_str!("choose_keys.cuh").to_owned() + &entry(&call);
    KernelCode { text, shared, grid: [kernel.rows, 1, 1], threads: THREADS }
}
