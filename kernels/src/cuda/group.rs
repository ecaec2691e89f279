//! Specializes `group.cuh`.

use hipc_ir::primitive::linear::Group;
use hipc_ir::tape::Kernel;

use super::backend::LEAST_BLOCKS;
use super::code::{KernelCode, THREADS, address, entry};
use super::shared::{Element, Shared};

pub(super) fn code(kernel: &Kernel, group: &Group) -> KernelCode {
    let Group { experts, sweep, .. } = *group;
    let chosen = kernel.ty(group.ids).width;
    let tasks = group.task_list(kernel).most_tasks();
    let ids = address(group.ids);
    let output = address(group.output);
    let call =
        format!("group<{experts}, {sweep}, {tasks}>((const float*){ids}, row_count(args) * {chosen}, (u32*){output});");
    KernelCode {
        text: include_str!("group.cuh").to_owned() + &entry(&call),
        shared: Shared::default().field(Element::U32, "next", &[experts]),
        grid: [1; 3],
        threads: (kernel.rows * chosen).next_power_of_two().clamp(THREADS, LEAST_BLOCKS.threads),
    }
}
