//! Executors take only a [`Verified`] tape. The rules:
//!
//! - [`Rule::Signature`]: each argument has its parameter's type, and lies in a place that such a type can,
//!   on the device that runs the launch.
//! - [`Rule::Kernel`]: a kernel is given the dtypes, formats and shapes that it accepts on this target, and declares
//!   each read and write. Every index that it computes is then inside its buffer, at any position.
//! - [`Rule::WrittenBeforeRead`]: an earlier launch has written every row that is read, outputs included.
//! - [`Rule::Bounds`]: a buffer has room for the most rows of each launch, and lies inside the arena.
//! - [`Rule::Overlap`]: no two buffers that are live at one launch share a byte.
//! - [`Rule::EarlyRead`]: before its wait, an overlapped launch touches nothing but constant weights.

use std::collections::BTreeMap;
use std::ops::Deref;

use super::{
    ALIGNMENT, Access, Attend, Domain, Encoding, Input, Kernel, Matmul, Matrix, Place, RowProgram, RowType, STRIP,
    Source, Store, Tape, Target, Type, Work,
};
use crate::format::Format;
use crate::graph::State;
use crate::op::RowOp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Signature,
    Kernel,
    WrittenBeforeRead,
    Bounds,
    Overlap,
    EarlyRead,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("the tape breaks the rule {rule:?} at launch {launch}: {detail}")]
pub struct Fault {
    pub rule: Rule,
    pub launch: usize,
    pub detail: String,
}

#[derive(Clone, Debug)]
pub struct Verified(Tape);

impl Deref for Verified {
    type Target = Tape;

    fn deref(&self) -> &Tape {
        &self.0
    }
}

impl Tape {
    pub fn verify(self) -> Result<Verified, Fault> {
        // A drafter may read caches that only its target writes.
        let given = |buffer: &super::Buffer| {
            self.key.draft && matches!(buffer.place, Place::Cache(_)) && buffer.value.is_none()
        };
        let mut written: Vec<_> = self.buffers.iter().map(|buffer| given(buffer).then_some(Domain::All)).collect();
        let mut accepted = vec![false; self.kernels.len()];
        for launch in 0..self.launches.len() {
            self.check_launch(launch, &mut accepted, &mut written).map_err(|(rule, detail)| Fault {
                rule,
                launch,
                detail,
            })?;
        }
        let outputs = [(self.logits, Domain::Wanted), (self.tokens, Domain::Wanted)];
        for (output, domain) in outputs.into_iter().chain(self.hidden.iter().map(|&tap| (tap, Domain::All))) {
            if !self.covers(written.get(output.0).copied().flatten(), domain) {
                let detail = format!("no launch writes the output t{}", output.0);
                return Err(Fault { rule: Rule::WrittenBeforeRead, launch: self.launches.len(), detail });
            }
        }
        self.check_overlap()?;
        Ok(Verified(self))
    }

    fn covers(&self, written: Option<Domain>, read: Domain) -> bool {
        written.is_some_and(|written| written <= read)
    }

    fn check_launch(
        &self,
        at: usize,
        accepted: &mut [bool],
        written: &mut [Option<Domain>],
    ) -> Result<(), (Rule, String)> {
        let launch = &self.launches[at];
        let kernel = self
            .kernels
            .get(launch.kernel.0)
            .filter(|kernel| [launch.args.len(), launch.starts.len()] == [kernel.params.len(); 2]);
        let kernel = kernel.ok_or((Rule::Signature, "its arguments do not match its kernel".to_owned()))?;
        if !std::mem::replace(&mut accepted[launch.kernel.0], true)
            && (Accepts { kernel, target: self.target.side(kernel.on_host) }).work().is_none()
        {
            return Err((
                Rule::Kernel,
                format!("`{}` does not accept its parameters on {}", kernel.work.name(), self.target),
            ));
        }
        let is_foreign = |at: usize| {
            let kernel = &self.kernels[self.launches[at].kernel];
            kernel.on_host || !kernel.work.is_ours()
        };
        if launch.overlaps && (!self.target.overlaps() || at == 0 || is_foreign(at) || is_foreign(at - 1)) {
            return Err((Rule::EarlyRead, "it cannot overlap what comes before it".into()));
        }
        for (nth, (param, &id)) in kernel.params.iter().zip(&launch.args).enumerate() {
            let fault = |rule, what: &str| Err((rule, format!("t{} {what}", id.0)));
            let Some(buffer) = self.buffers.get(id.0).filter(|buffer| buffer.ty == param.ty) else {
                return fault(Rule::Signature, &format!("is not {}", param.ty));
            };
            let arrives = matches!(kernel.work, Work::Transfer { input, .. } if input == nth);
            if (buffer.on_host != kernel.on_host) != arrives {
                return fault(Rule::Signature, "is on the wrong device");
            }
            let every_row = kernel.domain == Domain::All || kernel.work.programs().next().is_some();
            let reads = matches!(param.access, Access::Read | Access::ReadEarly | Access::ReadPart);
            let constant = match (buffer.place, buffer.ty) {
                (Place::Weight(_), Type::Matrix(_)) | (Place::Constant(_), Type::Constant(_)) if reads => true,
                (Place::Arena(_), Type::Rows(_) | Type::Expanded { .. } | Type::Words(_)) => false,
                (Place::Cache(_), Type::Cache(_)) => false,
                // Every row must pass through a state, whether or not it wants logits. A row program only carries.
                (Place::State(_), Type::State(_)) if param.access == Access::Update && every_row => false,
                (Place::Counters, Type::Words(_)) if param.access == Access::Scratch => false,
                _ => return fault(Rule::Signature, "cannot be used so in its place"),
            };
            if param.access == Access::ReadEarly && !constant {
                return fault(Rule::EarlyRead, "is read before the wait, but a launch writes it");
            }
            if reads && !constant && !self.covers(written[id.0], kernel.domain) {
                return fault(Rule::WrittenBeforeRead, "is read where no earlier launch has written it");
            }
            let short = matches!(buffer.ty, Type::Rows(_)) && buffer.rows < kernel.rows;
            if short || buffer.rows == 0 || kernel.rows != self.key.rows_of(kernel.domain) {
                return fault(Rule::Bounds, &format!("has room for {} rows", buffer.rows));
            }
            let part = kernel
                .work
                .programs()
                .flat_map(|program| &program.values)
                .filter(|value| value.source == Source::Load(nth));
            let room = match (param.access, param.ty) {
                (Access::ReadPart, Type::Rows(form)) => {
                    form.width.checked_sub(part.map(|value| value.len).max().unwrap_or(0))
                }
                _ => Some(0),
            };
            if room < Some(launch.starts[nth]) {
                return fault(Rule::Bounds, "is read past the end of a row");
            }
            if let Place::Arena(offset) = buffer.place {
                let end = buffer.bytes().and_then(|bytes| bytes.checked_add(offset));
                if end.is_none_or(|end| end > self.arena_bytes) || offset % ALIGNMENT != 0 {
                    return fault(Rule::Bounds, "is misaligned, or reaches past the arena");
                }
            }
        }
        for (_, id) in kernel.params.iter().zip(&launch.args).filter(|(param, _)| param.access == Access::Write) {
            if launch.args.iter().filter(|&other| other == id).count() > 1 {
                return Err((Rule::Overlap, format!("t{} is written while it is read", id.0)));
            }
            written[id.0] = Some(kernel.domain);
        }
        Ok(())
    }

    fn check_overlap(&self) -> Result<(), Fault> {
        let lifetimes = self.lifetimes();
        let mut ranges: Vec<_> = (self.buffers.iter().zip(lifetimes).enumerate())
            .filter_map(|(id, (buffer, life))| match buffer.place {
                Place::Arena(offset) => Some((life?, offset, offset + buffer.bytes()?, id)),
                _ => None,
            })
            .collect();
        ranges.sort();
        let mut live = BTreeMap::new();
        for ((first, last), start, end, id) in ranges {
            live.retain(|_, &mut (_, until, _)| until >= first);
            if let Some((_, (_, _, other))) =
                live.range(..end).next_back().filter(|(_, found): &(_, &(u64, _, _))| found.0 > start)
            {
                return Err(Fault {
                    rule: Rule::Overlap,
                    launch: first,
                    detail: format!("t{id} shares memory with t{other}"),
                });
            }
            live.insert(start, (end, last, id));
        }
        Ok(())
    }
}

/// [`Rule::Kernel`]. Each method gives `None` for what the kernel would not accept.
struct Accepts<'a> {
    kernel: &'a Kernel,
    target: Target,
}

fn holds(condition: bool) -> Option<()> {
    condition.then_some(())
}

impl Accepts<'_> {
    fn ty(&self, param: usize, access: Access) -> Option<Type> {
        let found = self.kernel.params.get(param)?;
        (found.access == access || (found.access, access) == (Access::ReadEarly, Access::Read)).then_some(found.ty)
    }

    fn form(&self, param: usize, access: Access) -> Option<RowType> {
        if let Type::Rows(form) = self.ty(param, access)? { Some(form) } else { None }
    }

    fn matrix(&self, param: usize) -> Option<Matrix> {
        if let Type::Matrix(matrix) = self.ty(param, Access::Read)? { Some(matrix) } else { None }
    }

    /// A history's width.
    fn history(&self, param: usize) -> Option<usize> {
        if let Type::State(State::History { width, .. }) = self.ty(param, Access::Update)? { Some(width) } else { None }
    }

    fn work(&self) -> Option<()> {
        match self.kernel.work {
            Work::Rows(ref program) => self.program(program, &[]),
            Work::Matmul(ref matmul) => self.matmul(matmul),
            Work::Attend(ref attend) => self.attend(attend),
            Work::ChooseKeys { queries, cache, output, group, count } => {
                let (Type::Cache(cache), queries) = (self.ty(cache, Access::Read)?, self.form(queries, Access::Read)?)
                else {
                    return None;
                };
                holds(
                    (queries.encoding, queries.width, cache.heads, cache.window)
                        == (Encoding::Bf16, cache.key_width, 1, None),
                )?;
                holds(group > 0 && count > 0 && self.form(output, Access::Write)? == RowType::f32((count + 1) * group))
            }
            Work::Conv { input, weights, state, output } => {
                let Type::State(State::History { width, taps, .. }) = self.ty(state, Access::Update)? else {
                    return None;
                };
                holds(
                    [self.form(input, Access::Read)?, self.form(output, Access::Write)?] == [RowType::f32(width); 2],
                )?;
                holds(self.ty(weights, Access::Read)? == Type::Constant(taps * width))
            }
            Work::DeltaRule { inputs, state, output, chunk } => {
                let Type::State(State::Matrices { heads, key_width, value_width }) = self.ty(state, Access::Update)?
                else {
                    return None;
                };
                let expected = [key_width, key_width, value_width, 1, 1].map(|width| Some(RowType::f32(heads * width)));
                holds(
                    inputs.map(|input| self.form(input, Access::Read)) == expected
                        && self.form(output, Access::Write) == expected[2],
                )?;
                holds(chunk == 1 || (chunk == 16 && self.target.is_gpu()))
            }
            Work::Transfer { input, output } => {
                holds(self.form(input, Access::Read)? == self.form(output, Access::Write)?)
            }
            Work::Sample { logits, ids, vocabulary, tokens } => {
                let logits = self.form(logits, Access::Read)?;
                let tokens = self.form(tokens, Access::Write)?;
                holds(ids.map_or(vocabulary == logits.width, |ids| self.form(ids, Access::Read) == Some(logits)))?;
                holds(
                    logits == RowType::f32(logits.width)
                        && tokens == RowType { encoding: Encoding::U32, vectors: 1, width: 1 },
                )
            }
            _ if !self.target.is_gpu() => None,
            Work::Gemm { input, weight, output } => {
                let (Type::Expanded { rows, columns }
                | Type::Matrix(Matrix { format: Format::BF16, experts: 1, rows, columns })) =
                    self.ty(weight, Access::Read)?
                else {
                    return None;
                };
                holds(
                    self.form(input, Access::Read)? == RowType { encoding: Encoding::Bf16, vectors: 1, width: columns },
                )?;
                holds(self.form(output, Access::Write)? == RowType::f32(rows))
            }
            Work::Expand { weight, output } => {
                let Matrix { experts, rows, columns, .. } = self.matrix(weight)?;
                holds(experts == 1 && self.ty(output, Access::Write)? == Type::Expanded { rows, columns })
            }
            Work::Group { ids, output, experts, batch } => {
                let ids = self.form(ids, Access::Read).filter(|ids| *ids == RowType::f32(ids.width) && batch > 0)?;
                holds(
                    self.ty(output, Access::Write)?
                        == Type::Words(Work::task_words(self.kernel.rows * ids.width, experts, batch)),
                )
            }
        }
    }

    /// `products` has the length of each product, in an epilogue.
    fn program(&self, program: &RowProgram, products: &[usize]) -> Option<()> {
        let mut lens = Vec::new();
        for value in &program.values {
            let operands =
                value.operands.iter().map(|&operand| lens.get(operand).copied()).collect::<Option<Vec<usize>>>()?;
            holds(match (&value.source, &operands[..]) {
                (Source::Load(param), [])
                    if self.form(*param, Access::ReadPart).is_some_and(|form| form == RowType::f32(form.width)) =>
                {
                    true
                }
                (Source::Load(param), []) => [Type::Rows(RowType::f32(value.len)), Type::Constant(value.len)]
                    .contains(&self.ty(*param, Access::Read)?),
                (Source::Fetched(_), []) => true,
                (Source::Carried(state), []) => self.history(*state)? == value.len,
                (Source::Token | Source::Position, []) => value.len == 1,
                (Source::Lookup(table), &[ids]) => {
                    self.matrix(*table).is_some_and(|table| table.experts == 1 && ids * table.columns == value.len)
                }
                (Source::Product(part), []) => products.get(*part) == Some(&value.len),
                (Source::Op(op), _) => {
                    op.accepts(&operands, value.len)
                        && (products.is_empty() || op.is_elementwise() || matches!(op, RowOp::View(_)))
                }
                _ => false,
            })?;
            lens.push(value.len);
        }
        program.stores.iter().try_for_each(|store| match *store {
            Store::Value { value, to } => {
                let form = self.form(to, Access::Write)?;
                let encodable =
                    form.encoding != Encoding::U32 && !(form.encoding == Encoding::Int8 && self.target.is_gpu());
                holds(
                    encodable
                        && lens.get(value) == Some(&form.elements())
                        && products.iter().all(|&len| len == form.elements()),
                )
            }
            Store::Carry { value, to } => holds(products.is_empty() && self.history(to)? == *lens.get(value)?),
            Store::Cache { keys, values, to } => {
                let Type::Cache(cache) = self.ty(to, Access::Write)? else { return None };
                holds(
                    products.is_empty()
                        && [*lens.get(keys)?, *lens.get(values)?]
                            == [cache.heads * cache.key_width, cache.heads * cache.value_width],
                )
            }
        })
    }

    fn matmul(&self, matmul: &Matmul) -> Option<()> {
        let gpu = self.target.is_gpu();
        let first = self.matrix(matmul.parts.first()?.weight)?;
        let chosen = matmul.routing.map_or(1, |routing| routing.chosen);
        let input = match &matmul.input {
            Input::Param(input) => self.form(*input, Access::Read)?,
            Input::Prologue { program, value } => {
                holds(gpu && matmul.routing.is_none() && self.kernel.rows <= matmul.batch)?;
                self.program(program, &[])?;
                RowType { encoding: Encoding::Bf16, vectors: 1, width: program.values.get(*value)?.len }
            }
        };
        holds([1, chosen].contains(&input.vectors) && (!gpu || [8, 16, 32].contains(&matmul.batch)))?;
        if let Some(routing) = matmul.routing {
            holds(self.form(routing.ids, Access::Read)? == RowType::f32(chosen))?;
            let words = Type::Words(Work::task_words(self.kernel.rows * chosen, first.experts, matmul.batch.max(1)));
            holds(routing.tasks.is_none_or(|tasks| gpu && self.ty(tasks, Access::Read) == Some(words)))?;
        }
        let mut products = Vec::new();
        for part in &matmul.parts {
            let matrix = self.matrix(part.weight)?;
            let encoding = if matrix.format.is_integer() && !gpu { Encoding::Int8 } else { Encoding::Bf16 };
            holds((input.encoding, input.width, matrix.experts) == (encoding, matrix.columns, first.experts))?;
            holds((matmul.routing.is_some() || matrix.experts == 1) && (!gpu || matrix.format == first.format))?;
            holds(part.output.is_none() == matmul.epilogue.is_some())?;
            holds(
                part.output
                    .is_none_or(|output| self.form(output, Access::Write) == Some(RowType::f32(chosen * matrix.rows))),
            )?;
            products.push(chosen * matrix.rows);
        }
        let Some(epilogue) = &matmul.epilogue else { return Some(()) };
        self.program(epilogue, &products)?;
        // An epilogue pads a bf16 vector with its own spare channels, so the vector must be one whole product.
        let whole = |to| {
            self.form(to, Access::Write).is_some_and(|form| form.encoding == Encoding::F32 || form.width == first.rows)
        };
        holds(gpu && epilogue.stores.iter().all(|store| matches!(*store, Store::Value { to, .. } if whole(to))))
    }

    fn attend(&self, attend: &Attend) -> Option<()> {
        let Type::Cache(cache) = self.ty(attend.cache, Access::Read)? else { return None };
        let queries = self.form(attend.queries, Access::Read)?;
        let output = self.form(attend.output, Access::Write)?;
        let heads = queries.vectors;
        let len = queries.vectors * cache.value_width;
        holds(
            (queries.encoding, queries.width) == (Encoding::Bf16, cache.key_width) && heads.is_multiple_of(cache.heads),
        )?;
        holds(cache.page.is_power_of_two() && cache.page >= STRIP && cache.pool < cache.pools)?;
        holds(cache.window.is_none_or(|kept| attend.window.is_some_and(|window| window <= kept)))?;
        holds(attend.only.is_none_or(|only| {
            attend.window.is_none()
                && self.form(only, Access::Read).is_some_and(|form| form == RowType::f32(form.width))
        }))?;
        let direct = self.target.is_gpu()
            && len.is_multiple_of(STRIP)
            && output == RowType { encoding: Encoding::Bf16, vectors: 1, width: len };
        holds(output == RowType::f32(len) || direct)?;
        let Some((partials, counters)) = attend.partials else { return holds(attend.splits == 1) };
        let each = RowType::f32(heads * attend.splits * (cache.padded_value_width() + 2));
        // One warp adds the splits up.
        holds(
            self.target.is_gpu() && (1..=32).contains(&attend.splits) && self.form(partials, Access::Scratch)? == each,
        )?;
        holds(self.ty(counters, Access::Scratch)? == Type::Words(self.kernel.rows * heads))
    }
}
