//! The passes of a row program that come before its stores: folds, top-ks, and loads into registers or shared memory.

use std::collections::HashMap;

use hipc_ir::op::Binary;
use hipc_ir::primitive::RowOp;
use hipc_ir::primitive::norm::Norm;
use hipc_ir::primitive::program::{Instruction, RowProgram, Source};
use hipc_ir::primitive::top_k::TopK;

use super::generator::Generator;
use crate::cuda::backend::HELD_RESULTS;
use crate::cuda::code::{THREADS, WARPS};
use crate::cuda::constants::float;

/// A fold with more results than this has enough of them for each thread to do its own.
const MOST_SHARED_GROUPS: usize = 1024;
/// Floats at the start of shared memory, for folding across warps.
const FOLD_SCRATCH: usize = WARPS;
/// A top-k that could have more candidates than this does not count them against each other.
const MOST_COUNTED: usize = 1024;
/// The lengths that can be held in registers. A shorter array is folded by one warp.
const HELD_LENGTHS: std::ops::RangeInclusive<usize> = 513..=24 * THREADS;
/// The registers of a thread that may hold inputs. A prologue has 128 in all.
const INPUT_REGISTERS: usize = 66;

/// The keys of shared memory that a top-k with `len` results needs, if the whole block finds it by counting.
fn counting_keys(top_k: TopK, len: usize) -> Option<usize> {
    let candidates = if top_k.width > THREADS { top_k.count * top_k.width.div_ceil(THREADS) } else { 0 };
    (len == top_k.count && candidates <= MOST_COUNTED).then_some(THREADS + 2 + candidates)
}

/// The floats of shared memory that an operation takes, if the whole block computes it before any thread uses it.
fn staged_floats(op: &RowOp, len: usize) -> Option<usize> {
    match *op {
        RowOp::TopK(_) => Some(len),
        RowOp::Norm(Norm { width, .. }) => (len / width <= MOST_SHARED_GROUPS).then_some(len / width),
        RowOp::Reduce { inner, .. } => {
            (len <= if inner == 1 { MOST_SHARED_GROUPS } else { HELD_RESULTS }).then_some(len)
        }
        RowOp::Scalar(_) | RowOp::Unary(_) | RowOp::Binary(_) | RowOp::Select => None,
        RowOp::View(_) | RowOp::Concat { .. } | RowOp::Gather { .. } | RowOp::Rope(_) => None,
    }
}

/// The use of a program's shared memory.
pub(super) struct Staged {
    /// Where each value that is kept there starts.
    pub places: HashMap<usize, usize>,
    pub shared_floats: usize,
}

impl Staged {
    pub fn of(program: &RowProgram) -> Self {
        let mut places = HashMap::new();
        let keys_of = |value: &Instruction| match value.source {
            Source::Op(RowOp::TopK(top_k)) => counting_keys(top_k, value.len),
            _ => None,
        };
        // The top-ks take turns with the same keys, of two floats each.
        let mut shared_floats = FOLD_SCRATCH + 2 * program.values.iter().filter_map(keys_of).max().unwrap_or(0);
        for (at, value) in program.values.iter().enumerate() {
            let floats = match &value.source {
                Source::Op(op) => staged_floats(op, value.len),
                // These loads pass the first-level cache by, so each further one would wait again.
                Source::Reload(_) => (value.len <= MOST_SHARED_GROUPS).then_some(value.len),
                _ => None,
            };
            let Some(floats) = floats else { continue };
            places.insert(at, shared_floats);
            shared_floats += floats;
        }
        Self { places, shared_floats }
    }
}

impl Generator<'_> {
    /// With one row, loads as many inputs as the registers have room for, before any pass needs them.
    pub(super) fn hold_inputs(&mut self) {
        if self.kernel.rows > 1 || !self.sharing.is_one_block() {
            return;
        }
        let mut registers = 0;
        for (at, value) in self.program.values.iter().enumerate() {
            if matches!(value.source, Source::Load(_) | Source::Constant(_)) && self.can_hold(at) {
                registers += value.len.div_ceil(THREADS);
                if registers <= INPUT_REGISTERS {
                    self.hold(at);
                }
            }
        }
    }

    /// Puts a value's block-wide result in shared memory, if it has one.
    pub(super) fn stage(&mut self, value: usize) {
        let Some(&at) = self.staged.get(&value) else { return };
        let len = self.program.values[value].len;
        let Source::Op(op) = &self.program.values[value].source else { return self.stage_reload(value, at) };
        let source = self.program.values[value].operands[0];
        let item = |this: &mut Self, squared: bool| {
            let item = this.element(source, "i");
            if squared { format!("return {item} * {item};") } else { format!("return {item};") }
        };
        let fold = |groups: usize, width: usize, fold: Binary, whole: bool| {
            format!(
                "fold_groups<{groups}, {width}, {whole}>(shared + {at}, shared, {}, [&](u32 i, u32 step) {{",
                if fold == Binary::Add { "0.0f, Sum()" } else { "-infinity(), Most()" }
            )
        };
        match *op {
            RowOp::Norm(Norm { width, eps }) => {
                let close = format!(
                    "}}, [](float squares) {{ return inverse_root(squares, {width}, {}); }});",
                    float(eps.get())
                );
                let holds = len == width && self.can_hold(source);
                let open = fold(len / width, width, Binary::Add, holds);
                if holds {
                    self.hold(source);
                    self.stepped_scope(len, &open, |this| item(this, true), &close);
                } else {
                    self.scope(&open, |this| item(this, true), &close);
                }
            }
            RowOp::Reduce { fold: join, count, inner } => {
                // The items of one result are consecutive in `i`, and `inner` apart in the operand.
                let apart =
                    format!("(i / {} * {count} + i % {count}) * {inner} + i / {count} % {inner}", count * inner);
                let item = |this: &mut Self| match inner {
                    1 => item(this, false),
                    _ => format!("return {};", this.operand(value, 0, apart)),
                };
                self.scope(&fold(len, count, join, false), item, "}, [](float total) { return total; });")
            }
            RowOp::TopK(top_k @ TopK { width, count }) => {
                let call = match counting_keys(top_k, len) {
                    Some(_) => {
                        format!("top_k_by_counting<{width}, {count}>(shared + {at}, (u64*)(shared + {FOLD_SCRATCH})")
                    }
                    None => format!("top_k<{}, {width}, {count}>(shared + {at}", len / count),
                };
                self.scope(&format!("{call}, [&](u32 i) {{"), |this| item(this, false), "});");
            }
            RowOp::Scalar(_) | RowOp::Unary(_) | RowOp::Binary(_) | RowOp::Select => {}
            RowOp::View(_) | RowOp::Concat { .. } | RowOp::Gather { .. } | RowOp::Rope(_) => {}
        }
    }

    fn stage_reload(&mut self, value: usize, at: usize) {
        // Until it is staged, its elements come from global memory.
        self.staged.remove(&value);
        let len = self.program.values[value].len;
        self.each(len, |this| this.element(value, "i"), &format!("shared[{at} + i] = item;"));
        self.code += "__syncthreads();\n";
        self.staged.insert(value, at);
    }

    fn can_hold(&self, value: usize) -> bool {
        // Decoding a table's weights takes the registers, and happens once in a forward.
        let looks_up = self.program.values.iter().any(|value| matches!(value.source, Source::Lookup(_)));
        HELD_LENGTHS.contains(&self.program.values[value].len) && !looks_up
    }

    /// Computes a value into registers.
    fn hold(&mut self, value: usize) {
        if self.held.contains(&value) {
            return;
        }
        let len = self.program.values[value].len;
        let steps = len.div_ceil(THREADS);
        let index = format!("const u32 i = Step<{len}, THREADS>{{thread_id(), step}}.index();");
        let open = format!(
            "float held{value}[{steps}];\n#pragma unroll\nfor (u32 step = 0; step < {steps}; step++) {{\n  {index}"
        );
        self.stepped_scope(len, &open, |this| format!("held{value}[step] = {};", this.element(value, "i")), "}");
        self.held.insert(value);
    }
}
