//! The rules for a kernel by itself, and for what its back end has made of it.

use super::Verifier;
use crate::backend::{Backend, Blocks, Geometry};
use crate::fault::Rule;
use crate::primitive::check::Check;
use crate::tape::{Kernel, Launch};

impl Verifier<'_> {
    pub(super) fn check_kernel(&mut self, launch: &Launch) {
        let kernel = &self.tape.kernels[launch.kernel];
        let build = &self.tape.builds[launch.kernel.0];
        let backend = &self.tape.devices[launch.device];
        if build.backend != backend.name {
            let reason = format!("its kernel was built for {}, and its device is {}", build.backend, backend.name);
            self.fault(Rule::Kernel, reason);
        }
        if std::mem::replace(&mut self.judged_kernels[launch.kernel.0], true) {
            return;
        }
        let rows = self.tape.key.rows_of(kernel.domain);
        if kernel.rows != rows {
            self.fault(Rule::Bounds, format!("its kernel is for {} rows, and the tape has {rows}", kernel.rows));
        }
        for (rule, reason) in Check::faults(kernel, backend, self.graph.fetched(), self.graph.vocabulary()) {
            self.fault(rule, reason);
        }
        for reason in geometry_faults(kernel, build.geometry, backend) {
            // A program can cause this fault, so it says where.
            let step = launch.subject(self.graph).map(|node| self.graph.step_of(node));
            let place = step.map(|site| format!(", in `{}` at {}", site.step, self.graph.sources.place(site.span)));
            self.fault(Rule::Geometry, format!("`{}` {reason}{}", kernel.work.name(), place.unwrap_or_default()));
        }
    }
}

fn geometry_faults(kernel: &Kernel, geometry: Option<Geometry>, backend: &Backend) -> Vec<String> {
    let limits = if kernel.work.is_ours() { backend.blocks } else { None };
    match (geometry, limits) {
        (None, None) => Vec::new(),
        (None, Some(_)) => vec![format!("has no geometry, which {} needs", backend.name)],
        (Some(_), None) => vec![format!("has a geometry, but {} does not launch it as blocks", backend.name)],
        (Some(geometry), Some(limits)) => beyond(geometry, limits, &backend.name),
    }
}

/// Each way in which a geometry is past the limits.
fn beyond(geometry: Geometry, limits: Blocks, backend: &str) -> Vec<String> {
    let Geometry { grid, threads, shared_bytes } = geometry;
    let mut faults = Vec::new();
    if !(1..=limits.threads).contains(&threads) {
        faults.push(format!("has {threads} threads in a block, and {backend} takes 1 to {}", limits.threads));
    }
    if shared_bytes > limits.shared_bytes {
        faults.push(format!("needs {shared_bytes} bytes of shared memory, and {backend} has {}", limits.shared_bytes));
    }
    for ((axis, blocks), most) in ["x", "y", "z"].into_iter().zip(grid).zip(limits.grid) {
        if !(1..=most).contains(&blocks) {
            faults.push(format!("has {blocks} blocks along {axis}, and {backend} takes 1 to {most}"));
        }
    }
    faults
}
