//! Generates CUDA for a row program.
//!
//! No intermediate array is stored. Each element is computed where it is used, as straight-line code on its index, and
//! only what needs the whole block, such as a norm's sum, goes through shared memory.

use std::collections::HashMap;
use std::fmt::Write;

use hipc_ir::op::{Axis, Binary, Unary};
use hipc_ir::primitive::RowOp;
use hipc_ir::primitive::history::RingOperand;
use hipc_ir::primitive::norm::Norm;
use hipc_ir::primitive::program::{Instruction, RowProgram, Source, Store};
use hipc_ir::primitive::rope::Rope;
use hipc_ir::primitive::top_k::TopK;
use hipc_ir::tape::{CacheShape, Encoding, Kernel, Operand, RowType, STRIP};

use super::backend::{FEW_ROWS, HELD_RESULTS};
use super::code::{KernelCode, THREADS, WARPS, address, entry};
use super::constants::float;
use super::shared::{Element, Shared};

/// What the code of any row program may call.
pub(super) const HEADER: &str = include_str!("rows.cuh");
/// A fold with more results than this has enough of them for each thread to do its own.
const MOST_SHARED_GROUPS: usize = 1024;
/// Floats at the start of shared memory, for folding across warps.
const FOLD_SCRATCH: usize = WARPS;
/// The most blocks that slicing makes, for all rows together.
const SLICED_BLOCKS: usize = 128;
/// A top-k that could have more candidates than this does not count them against each other.
const MOST_COUNTED: usize = 1024;

pub(super) fn code(kernel: &Kernel, program: &RowProgram) -> KernelCode {
    let slices = slices(kernel, program);
    let RowFunction { text, scratch_floats } = function("row_program", kernel, program, None, slices);
    let call = "if (block_x() < row_count(args)) row_program(args, block_x(), block_shared().scratch, true, nullptr);";
    KernelCode {
        text: [HEADER, &text, &entry(call)].concat(),
        shared: Shared::default().field(Element::F32, "scratch", &[scratch_floats]),
        grid: [kernel.rows, slices, 1],
        threads: THREADS,
    }
}

/// The blocks that share one row's stores. A few long rows get several each, all of which repeat the row's folds.
fn slices(kernel: &Kernel, program: &RowProgram) -> usize {
    if kernel.rows > FEW_ROWS {
        return 1;
    }
    let longest = program.values.iter().map(|value| value.len).max().unwrap_or(0);
    let stored = program.stores.iter().flat_map(|store| store.values());
    let longest_stored = stored.map(|value| program.values[value].len).max().unwrap_or(0);
    let most = (SLICED_BLOCKS / kernel.rows).min(64);
    (longest / (4 * THREADS)).min(longest_stored / THREADS).clamp(1, most)
}

/// The C++ function of a row program.
pub(super) struct RowFunction {
    pub text: String,
    /// The shared memory that it must be given.
    pub scratch_floats: usize,
}

/// The function does the program's stores if its argument `stores` is set. In any case it writes the value `result`, in
/// the given type, to its argument of that name.
pub(super) fn function(
    name: &str,
    kernel: &Kernel,
    program: &RowProgram,
    result: Option<(usize, RowType)>,
    slices: usize,
) -> RowFunction {
    let mut generator = Generator::new(kernel, program);
    generator.start = if slices > 1 { "block_y() * THREADS + thread_id()" } else { "thread_id()" };
    generator.stride = slices * THREADS;
    (0..program.values.len()).for_each(|value| generator.stage(value));
    if let Some((value, ty)) = result {
        generator.store(value, ty, "result");
    }
    generator.code += "if (!stores) return;\n";
    for store in &program.stores {
        match *store {
            Store::Value { value, to } => {
                let ty = kernel.ty(to);
                generator.store(value, ty, &format!("{} + u64(row) * {}", address(to), ty.row_bytes()));
            }
            Store::Cache { keys, values, to } => generator.cache(keys, values, to),
            Store::Carry { value, to } => generator.carry(value, to),
        }
    }
    let text = format!(
        "DEVICE void {name}(const Args& args, u32 row, float* shared, bool stores, u8* result) {{\n{}}}\n",
        generator.code
    );
    RowFunction { text, scratch_floats: generator.shared_floats }
}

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

/// The code for one row program, as it is written.
pub(super) struct Generator<'a> {
    kernel: &'a Kernel,
    program: &'a RowProgram,
    code: String,
    /// Where the block-wide result of a value is, in shared memory.
    staged: HashMap<usize, usize>,
    shared_floats: usize,
    /// The variables in scope: by their definition, and by the value and index that they hold.
    defined: HashMap<String, String>,
    elements: HashMap<(usize, String), String>,
    variables: usize,
    /// A thread's first index in a loop over an array, and the distance to its next.
    start: &'static str,
    stride: usize,
}

impl<'a> Generator<'a> {
    pub fn new(kernel: &'a Kernel, program: &'a RowProgram) -> Self {
        let mut staged = HashMap::new();
        let keys_of = |value: &Instruction| match value.source {
            Source::Op(RowOp::TopK(top_k)) => counting_keys(top_k, value.len),
            _ => None,
        };
        // The top-ks take turns with the same keys, of two floats each.
        let mut shared_floats = FOLD_SCRATCH + 2 * program.values.iter().filter_map(keys_of).max().unwrap_or(0);
        for (at, value) in program.values.iter().enumerate() {
            let Source::Op(op) = &value.source else { continue };
            let Some(floats) = staged_floats(op, value.len) else { continue };
            staged.insert(at, shared_floats);
            shared_floats += floats;
        }
        Self {
            kernel,
            program,
            code: String::new(),
            staged,
            shared_floats,
            defined: HashMap::new(),
            elements: HashMap::new(),
            variables: 0,
            start: "thread_id()",
            stride: THREADS,
        }
    }

    /// The body of a matmul's `finish`, for products of `width` from `chosen` experts.
    pub fn epilogue(mut self, width: usize, chosen: usize) -> String {
        _ = writeln!(
            self.code,
            "const u32 row = pair / {chosen}, i = pair % {chosen} * {width} + lesser(channel, {}u);",
            width - 1
        );
        for store in &self.program.stores {
            let &Store::Value { value, to } = store else { continue };
            let element = self.element(value, "i");
            let ty = self.kernel.ty(to);
            let to = address(to);
            _ = match ty.encoding {
                Encoding::Bf16 => writeln!(
                    self.code,
                    "((u16*)({to} + u64(pair) * {}))[channel] = channel < {width} ? to_bf16({element}) : 0;",
                    ty.pitch()
                ),
                Encoding::Bf16x2 => writeln!(
                    self.code,
                    "store_two_terms((u16*)({to} + u64(pair) * {}), channel, channel < {width} ? {element} : 0.0f);",
                    ty.pitch()
                ),
                _ => writeln!(
                    self.code,
                    "if (channel < {width}) ((float*){to})[u64(row) * {} + i] = {element};",
                    ty.elements()
                ),
            };
        }
        self.code
    }

    /// Writes `open`, the body that `inside` generates, and `close`. Variables defined inside end there.
    fn scope(&mut self, open: &str, inside: impl FnOnce(&mut Self) -> String, close: &str) {
        let defined = self.defined.clone();
        let elements = self.elements.clone();
        _ = writeln!(self.code, "{open}");
        let last = inside(self);
        _ = writeln!(self.code, "  {last}\n{close}");
        self.defined = defined;
        self.elements = elements;
    }

    fn each(&mut self, count: usize, inside: impl FnOnce(&mut Self) -> String) {
        self.scope(
            &format!("#pragma unroll 4\nfor (u32 i = {}; i < {count}; i += {}) {{", self.start, self.stride),
            inside,
            "}",
        );
    }

    fn define(&mut self, ty: &str, value: String) -> String {
        if let Some(known) = self.defined.get(&value) {
            return known.clone();
        }
        let name = self.fresh();
        _ = writeln!(self.code, "  const {ty} {name} = {value};");
        self.defined.entry(value).or_insert(name).clone()
    }

    fn fresh(&mut self) -> String {
        self.variables += 1;
        format!("v{}", self.variables)
    }

    /// An operand of `value`, at an index that is an expression.
    fn operand(&mut self, value: usize, nth: usize, index: String) -> String {
        let index = self.define("u32", index);
        self.element(self.program.values[value].operands[nth], &index)
    }

    fn stage(&mut self, value: usize) {
        let (Some(&at), Source::Op(op)) = (self.staged.get(&value), &self.program.values[value].source) else { return };
        let source = self.program.values[value].operands[0];
        let len = self.program.values[value].len;
        let item = |this: &mut Self, squared: bool| {
            let item = this.element(source, "i");
            if squared { format!("return {item} * {item};") } else { format!("return {item};") }
        };
        let fold = |groups: usize, width: usize, fold: Binary| {
            format!(
                "fold_groups<{groups}, {width}>(shared + {at}, shared, {}, [&](u32 i) {{",
                if fold == Binary::Add { "0.0f, Sum()" } else { "-infinity(), Most()" }
            )
        };
        match *op {
            RowOp::Norm(Norm { width, eps }) => {
                let close = format!(
                    "}}, [](float squares) {{ return inverse_root(squares, {width}, {}); }});",
                    float(eps.get())
                );
                self.scope(&fold(len / width, width, Binary::Add), |this| item(this, true), &close);
            }
            RowOp::Reduce { fold: join, count, inner } => {
                // The items of one result are consecutive in `i`, and `inner` apart in the operand.
                let apart =
                    format!("(i / {} * {count} + i % {count}) * {inner} + i / {count} % {inner}", count * inner);
                let item = |this: &mut Self| match inner {
                    1 => item(this, false),
                    _ => format!("return {};", this.operand(value, 0, apart)),
                };
                self.scope(&fold(len, count, join), item, "}, [](float total) { return total; });")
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

    fn store(&mut self, value: usize, ty: RowType, row: &str) {
        if ty.encoding == Encoding::F32 {
            return self.each(ty.elements(), |this| format!("((float*)({row}))[i] = {};", this.element(value, "i")));
        }
        let width = ty.width;
        let padded = ty.width.next_multiple_of(STRIP);
        self.each(ty.vectors * padded, |this| {
            let clamped = format!("i / {padded} * {width} + lesser(i % {padded}, {}u)", width - 1);
            let index = this.define("u32", clamped);
            let element = this.element(value, &index);
            let vector = format!("(u16*)({row}) + i / {padded} * {}", ty.pitch() / 2);
            let column = format!("i % {padded}");
            match ty.encoding {
                Encoding::Bf16x2 => {
                    format!("store_two_terms({vector}, {column}, {column} < {width} ? {element} : 0.0f);")
                }
                _ => format!("({vector})[{column}] = {column} < {width} ? to_bf16({element}) : 0;"),
            }
        });
    }

    /// Where the row's sequence has a position of its history.
    fn in_ring(ring: RingOperand, position: &str) -> String {
        let rows = ring.history.ring_rows();
        let row = format!("u64(row_at(args, row).sequence) * {rows} + ({position}) % {rows}");
        format!("(float*){} + ({row}) * {}", address(ring.state), ring.history.width)
    }

    /// A long run would go round the ring, and only its end is read again.
    fn carry(&mut self, value: usize, to: RingOperand) {
        let width = self.program.values[value].len;
        let ring = to.history.ring_rows();
        _ = writeln!(
            self.code,
            "if (const Row& entry = row_at(args, row); entry.run_length - entry.run_index <= {ring}) {{"
        );
        self.store(value, RowType::f32(width), &Self::in_ring(to, "entry.position"));
        self.code += "}\n";
    }

    fn cache(&mut self, keys: usize, values: Option<usize>, to: Operand<CacheShape>) {
        let cache = self.kernel.ty(to);
        let pages = address(to);
        let to = to.param;
        let CacheShape { every, page, .. } = cache;
        let writes = format!("entry.slot != NO_SLOT && (entry.slot + 1) % {every} == 0");
        let entry = format!("entry.slot / {every}");
        _ = writeln!(self.code, "if (const Row& entry = row_at(args, row); {writes}) {{");
        _ = writeln!(self.code, "u8* const page = cache_page<Cache{to}>(args, {pages}, entry.pages, {entry}, 0);");
        let values = values.map(|values| (values, cache.value_width, cache.padded_key_width()));
        for (value, width, first) in [(keys, cache.key_width, 0)].into_iter().chain(values) {
            let pitch = width.next_multiple_of(STRIP);
            let slot = format!("{entry} % {page}");
            let store = |this: &mut Self| {
                let padded = format!("(i / {pitch} * {width} + lesser(i % {pitch}, {}u))", width - 1);
                let element = this.element(value, if pitch == width { "i" } else { &padded });
                let head = format!("page + i / {pitch} * {}", cache.head_bytes());
                let column = format!("{first} + i % {pitch}");
                format!("cache_store<Cache{to}>({head}, {slot}, {column}, i % {pitch} < {width} ? {element} : 0);")
            };
            self.each(cache.heads * pitch, store);
        }
        self.code += "}\n";
    }

    /// A variable that holds one element of a value.
    fn element(&mut self, value: usize, index: &str) -> String {
        let instruction = &self.program.values[value];
        let len = instruction.len;
        let i = if instruction.len == 1 { "0u" } else { index };
        if let Some(known) = self.elements.get(&(value, i.to_owned())) {
            return known.clone();
        }
        let expression = match &instruction.source {
            &Source::Constant(constant) => format!("((const float*){})[{i}]", address(constant)),
            &Source::Load(rows) | &Source::LoadPart(rows) => {
                format!("((const float*){})[u64(row) * {} + {i}]", address(rows), self.kernel.ty(rows).width)
            }
            &Source::Reload(rows) => format!("load_fresh((const float*){} + u64(row) * {len} + {i})", address(rows)),
            Source::Token => "float(args.table[row_at(args, row).token_at])".into(),
            &Source::Carried(ring) => format!("({})[{i}]", Self::in_ring(ring, "row_at(args, row).position - 1")),
            Source::Position => "float(row_at(args, row).rope_position)".into(),
            Source::Fetched(at) => format!("__uint_as_float(args.table[row_at(args, row).fetched + {at} + {i}])"),
            Source::Product(part) => format!("products[{part}]"),
            &Source::Lookup(table) => {
                let matrix = self.kernel.ty(table);
                let id = self.operand(value, 0, format!("{i} / {}", matrix.columns));
                let element = format!("to_index({id}, {}), {i} % {}", matrix.rows, matrix.columns);
                format!("weight_at<Matrix{}>({}, {element})", table.param, address(table))
            }
            Source::Op(op) if op.is_elementwise() => {
                let repeated = |&operand: &usize| match self.program.values[operand].len {
                    own if own == len || own == 1 => self.element(operand, i),
                    own => {
                        let index = self.define("u32", format!("{i} % {own}"));
                        self.element(operand, &index)
                    }
                };
                elementwise(op, &instruction.operands.iter().map(repeated).collect::<Vec<_>>())
            }
            Source::Op(op) => self.moved(value, op, i),
        };
        let name = self.define("float", format!("float({expression})"));
        self.elements.entry((value, i.to_owned())).or_insert(name).clone()
    }

    /// An operation that reads its operands at other indices than `i`. Where it chooses, both reads are in bounds.
    fn moved(&mut self, value: usize, op: &RowOp, i: &str) -> String {
        match (op, self.staged.get(&value).copied()) {
            (RowOp::View(view), _) => {
                let mut index = format!("{}u", view.offset);
                let mut inner = 1;
                for &Axis { size, stride } in view.axes.iter().rev() {
                    _ = write!(index, " + {i} / {inner} % {size} * {stride}");
                    inner *= size;
                }
                self.operand(value, 0, index)
            }
            (&RowOp::Concat { left, right }, _) => {
                let outer = format!("{i} / {}", left + right);
                let along = format!("{i} % {}", left + right);
                let first = self.operand(value, 0, format!("{outer} * {left} + lesser({along}, {}u)", left - 1));
                let second = self.operand(value, 1, format!("{outer} * {right} + greater({along}, {left}u) - {left}"));
                format!("{along} < {left} ? {first} : {second}")
            }
            (&RowOp::Gather { count, inner, picks }, _) => {
                let id = self.operand(value, 1, format!("{i} / {inner}"));
                self.operand(
                    value,
                    0,
                    format!("({i} / {inner} / {picks} * {count} + to_index({id}, {count})) * {inner} + {i} % {inner}"),
                )
            }
            (&RowOp::Rope(Rope { width, pairs, adjacent }), _) => {
                let along = self.define("u32", format!("{i} % {width}"));
                let pair = if adjacent { format!("{along} / 2 % {pairs}") } else { format!("{along} % {pairs}") };
                let second = if adjacent { format!("{along} % 2 == 1") } else { format!("{along} >= {pairs}") };
                let gap = if adjacent { 1 } else { pairs };
                let own = self.element(self.program.values[value].operands[0], i);
                let rotated = format!("{along} < {}", 2 * pairs);
                let other = self.operand(value, 0, format!("{rotated} ? ({second} ? {i} - {gap} : {i} + {gap}) : {i}"));
                let cos = self.operand(value, 1, pair.clone());
                let sin = self.operand(value, 2, pair);
                format!("{rotated} ? {own} * {cos} + ({second} ? {other} : -{other}) * {sin} : {own}")
            }
            (&RowOp::Norm(Norm { width, eps }), staged) => {
                let inverse = staged.map(|at| format!("shared[{at} + {i} / {width}]")).unwrap_or_else(|| {
                    let squares = self.own_fold(
                        value,
                        width,
                        &format!("{i} / {width} * {width}"),
                        1,
                        |total, item| format!("{total} + {item} * {item}"),
                        "0.0f",
                    );
                    format!("inverse_root({squares}, {width}, {})", float(eps.get()))
                });
                format!("{} * {inverse}", self.element(self.program.values[value].operands[0], i))
            }
            (&RowOp::Reduce { fold, count, inner }, None) => {
                let first = format!("{i} / {inner} * {} + {i} % {inner}", count * inner);
                let neutral = if fold == Binary::Add { "0.0f" } else { "-infinity()" };
                self.own_fold(
                    value,
                    count,
                    &first,
                    inner,
                    |total, item| elementwise(&RowOp::Binary(fold), &[total.into(), item.into()]),
                    neutral,
                )
            }
            (RowOp::Reduce { .. } | RowOp::TopK(_), Some(at)) => format!("shared[{at} + {i}]"),
            (RowOp::TopK(_), None) => unreachable!("every top-k is staged"),
            (RowOp::Scalar(_) | RowOp::Unary(_) | RowOp::Binary(_) | RowOp::Select, _) => {
                unreachable!("an elementwise operation moves nothing")
            }
        }
    }

    /// A loop in which one thread folds `count` elements of a value's operand.
    fn own_fold(
        &mut self,
        value: usize,
        count: usize,
        first: &str,
        stride: usize,
        join: impl Fn(&str, &str) -> String,
        neutral: &str,
    ) -> String {
        let total = self.fresh();
        let nth = self.fresh();
        let body = |this: &mut Self| {
            format!("{total} = {};", join(&total, &this.operand(value, 0, format!("{first} + {nth} * {stride}"))))
        };
        self.scope(
            &format!(
                "  float {total} = {neutral};\n#pragma unroll 4\n  for (u32 {nth} = 0; {nth} < {count}; {nth}++) {{"
            ),
            body,
            "  }",
        );
        total
    }
}

pub(super) fn elementwise(op: &RowOp, operands: &[String]) -> String {
    let [a, b, c] = std::array::from_fn(|at| operands.get(at).map_or("", String::as_str));
    match *op {
        RowOp::Scalar(value) => float(value.get()),
        RowOp::Unary(Unary::Abs) => format!("fabsf({a})"),
        RowOp::Unary(Unary::Sign) => format!("{a} > 0 ? 1.0f : {a} < 0 ? -1.0f : {a}"),
        RowOp::Unary(Unary::Sigmoid) => format!("1 / (1 + expf(-{a}))"),
        RowOp::Unary(Unary::Softplus) => format!("fmaxf({a}, 0) + log1pf(expf(-fabsf({a})))"),
        RowOp::Unary(op) => format!("{}f({a})", op.name()),
        RowOp::Binary(op) => match op {
            Binary::Add => format!("{a} + {b}"),
            Binary::Sub => format!("{a} - {b}"),
            Binary::Mul => format!("{a} * {b}"),
            Binary::Div => format!("{a} / {b}"),
            Binary::Pow => format!("powf({a}, {b})"),
            Binary::Min => format!("Least()({a}, {b})"),
            Binary::Max => format!("Most()({a}, {b})"),
            Binary::Less => format!("{a} < {b}"),
            Binary::LessEqual => format!("{a} <= {b}"),
            Binary::Equal => format!("{a} == {b}"),
            Binary::NotEqual => format!("{a} != {b}"),
        },
        RowOp::Select => format!("{a} != 0 ? {b} : {c}"),
        RowOp::View(_)
        | RowOp::Concat { .. }
        | RowOp::Gather { .. }
        | RowOp::Reduce { .. }
        | RowOp::Norm(_)
        | RowOp::Rope(_)
        | RowOp::TopK(_) => unreachable!("{op:?} is not elementwise"),
    }
}
