//! The rules for one launch: its arguments against its kernel's parameters, and against what has run before it.

use super::Verifier;
use crate::fault::Rule;
use crate::id::BufferId;
use crate::primitive::attend::{Attend, Output};
use crate::primitive::linear::Group;
use crate::primitive::program::Source;
use crate::tape::{Access, Domain, Kernel, Launch, Param, Place, Type, Work};

/// One argument of the launch under the verifier.
#[derive(Clone, Copy)]
struct Argument<'a> {
    launch: &'a Launch,
    kernel: &'a Kernel,
    /// Its place among the parameters.
    nth: usize,
    param: Param,
    id: BufferId,
}

impl Verifier<'_> {
    pub(super) fn check_launch(&mut self) {
        let launch = &self.tape.launches[self.at];
        let kernel = &self.tape.kernels[launch.kernel];
        self.check_kernel(launch);
        self.check_start(launch);
        self.check_task_list(launch, kernel);
        self.check_partials(launch, kernel);
        self.check_pooling(kernel);
        self.check_collective(kernel);
        let arguments = kernel.params.iter().zip(&launch.args).enumerate();
        let arguments = arguments.map(|(nth, (&param, &id))| Argument { launch, kernel, nth, param, id });
        for argument in arguments.clone() {
            self.check_buffer(argument.id);
            if self.has_type(argument) {
                self.check_device(argument);
                self.check_access(argument);
                self.check_rows(argument);
            }
        }
        for argument in arguments.filter(|argument| argument.param.access == Access::Write) {
            if launch.args.iter().filter(|&&other| other == argument.id).count() > 1 {
                self.about(argument, Rule::Overlap, "is written while it is read");
            }
            self.written[argument.id.0] = Some(kernel.domain);
        }
    }

    fn about(&mut self, argument: Argument, rule: Rule, what: &str) {
        self.fault(rule, format!("t{} {what}", argument.id.0));
    }

    fn check_start(&mut self, launch: &Launch) {
        let above = self.at.checked_sub(1).map(|above| &self.tape.launches[above]);
        if launch.overlaps && !above.is_some_and(|above| self.tape.can_overlap(above, launch)) {
            self.fault(Rule::EarlyRead, "it cannot overlap what comes before it".into());
        }
    }

    /// A matmul follows its list of tasks without a look, so that list must have been made for its experts and its sweep.
    fn check_task_list(&mut self, launch: &Launch, kernel: &Kernel) {
        if let Work::Group(group) = kernel.work
            && let Some(&list) = launch.args.get(group.output.param)
        {
            self.task_lists.insert(list, group);
        }
        let Work::Matmul(matmul) = &kernel.work else { return };
        let tasks = matmul.routing.and_then(|routing| routing.tasks);
        let Some(list) = tasks.and_then(|tasks| launch.args.get(tasks.param)) else { return };
        let first = matmul.parts.first().and_then(|part| kernel.params.get(part.weight.param));
        let Some(Param { ty: Type::Matrix(matrix), .. }) = first else { return };
        let fits = |group: &Group| group.experts == matrix.experts && group.sweep == matmul.sweep;
        if !self.task_lists.get(list).is_some_and(fits) {
            self.fault(Rule::Kernel, format!("t{} was not grouped for this matmul's experts and sweep", list.0));
        }
    }

    /// Likewise a merge follows the places that the partials give for each row.
    fn check_partials(&mut self, launch: &Launch, kernel: &Kernel) {
        if let Work::Attend(Attend { output: Output::Split(split), .. }) = kernel.work
            && let Some(&partials) = launch.args.get(split.partials.param)
        {
            self.partials.insert(partials, split.layout);
        }
        if let Work::Merge(merge) = kernel.work
            && let Some(partials) = launch.args.get(merge.partials.param)
            && self.partials.get(partials) != Some(&merge.layout)
        {
            self.fault(Rule::Kernel, format!("no attention has laid t{} out as this merge reads it", partials.0));
        }
    }

    /// The host lays out the rows, and counts the wanted ones, by the graph's pooling.
    fn check_pooling(&mut self, kernel: &Kernel) {
        if let Work::Pool(pool) = kernel.work
            && self.graph.pooling() != Some(pool.node.pooling)
        {
            self.fault(Rule::RowTable, format!("the table's rows are not laid out for `{}`", pool.node));
        }
    }

    fn has_type(&mut self, argument: Argument) -> bool {
        let found = self.tape.buffers[argument.id].ty;
        let expected = argument.param.ty;
        if found != expected {
            self.about(argument, Rule::Signature, &format!("is {found}, not {expected}"));
        }
        found == expected
    }

    fn check_device(&mut self, argument: Argument) {
        let is_here = self.tape.buffers[argument.id].device == argument.launch.device;
        let is_sent = matches!(argument.kernel.work, Work::Transfer(transfer) if transfer.input.param == argument.nth);
        if is_sent && is_here {
            self.about(argument, Rule::Signature, "is sent to the device that has it");
        }
        if !is_sent && !is_here {
            self.about(argument, Rule::Signature, "is on another device");
        }
    }

    fn check_access(&mut self, argument: Argument) {
        let Argument { kernel, id, param: Param { access, ty }, .. } = argument;
        let place = self.tape.buffers[id].place;
        let is_allowed = match place {
            Place::Weight(_) | Place::Constant(_) => access.is_read(),
            // Words that a launch keeps to itself must start as zero, which in the arena they do not.
            Place::Arena(_) => !(access == Access::Scratch && matches!(ty, Type::Words(_))),
            Place::Cache(_) => true,
            Place::State(_) => access == Access::Update,
            Place::Counters => access == Access::Scratch,
        };
        if !is_allowed {
            self.about(argument, Rule::Signature, &format!("cannot be used as {access:?} in its place"));
        }
        // A row program only carries, which rows that want no logits need not do.
        let only_carries = kernel.work.programs().next().is_some();
        if matches!(place, Place::State(_)) && kernel.domain != Domain::All && !only_carries {
            self.about(argument, Rule::Signature, "is a state, which every row must go through");
        }
        if matches!(place, Place::Cache(_)) && access == Access::Write && kernel.domain != Domain::All {
            self.about(argument, Rule::WrittenBeforeRead, "is a cache, which every row must be written to");
        }
        if matches!(place, Place::Weight(_) | Place::Constant(_)) {
            return;
        }
        if access == Access::ReadEarly {
            self.about(argument, Rule::EarlyRead, "is read before the wait, but a launch writes it");
        }
        if access.is_read() && !self.is_written(id, kernel.domain_of(argument.nth)) {
            self.about(argument, Rule::WrittenBeforeRead, "is read where no earlier launch has written it");
        }
    }

    fn check_rows(&mut self, argument: Argument) {
        let Argument { launch, kernel, nth, param, id } = argument;
        let room = self.tape.buffers[id].rows;
        let domain = kernel.domain_of(nth);
        let rows = if domain == kernel.domain { kernel.rows } else { self.tape.key.rows_of(domain) };
        let needed = if matches!(param.ty, Type::Rows(_)) { rows } else { 1 };
        if room < needed {
            self.about(argument, Rule::Bounds, &format!("has room for {room} rows, of {needed}"));
        }
        let last_start = match (param.access, param.ty) {
            (Access::ReadPart, Type::Rows(row)) => row.width.checked_sub(longest_part(kernel, nth)),
            _ => Some(0),
        };
        if last_start.is_none_or(|last| launch.starts[nth] > last) {
            self.about(argument, Rule::Bounds, "is read past the end of a row");
        }
    }
}

/// The most floats that a kernel loads from a part of this parameter's rows.
fn longest_part(kernel: &Kernel, param: usize) -> usize {
    let values = kernel.work.programs().flat_map(|program| &program.values);
    let parts = values.filter(|value| matches!(value.source, Source::LoadPart(rows) if rows.param == param));
    parts.map(|value| value.len).max().unwrap_or(0)
}
