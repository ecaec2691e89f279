//! Generates CUDA for a row program.
//!
//! No intermediate array is stored. Each element is computed where it is used, as straight-line code on its index, and
//! only what needs the whole block, such as a norm's sum, goes through shared memory.

use std::collections::HashMap;
use std::fmt::Write;

use hipc_ir::op::{Binary, RowOp, Unary};
use hipc_ir::tape::{Encoding, Geometry, Kernel, RowProgram, RowType, STRIP, Source, Store, Type};

use super::constants::float;
use super::{ROWS, THREADS, entry};

/// A fold with more results than this has enough of them for each thread to do its own.
const MOST_SHARED_GROUPS: usize = 1024;
/// Floats at the start of shared memory, for folding across warps.
const FOLD_SCRATCH: usize = THREADS / 32;

pub(super) fn kernel(kernel: &Kernel, program: &RowProgram) -> (String, Geometry) {
    // A few long rows with nothing to fold are spread over several blocks each.
    let longest = program.values.iter().map(|value| value.len).max().unwrap_or(0);
    let spread = kernel.rows <= 16 && Generator::new(kernel, program).staged.is_empty();
    let slices = if spread { (longest / (4 * THREADS)).clamp(1, 64) } else { 1 };
    let (code, shared_bytes) = function(kernel, program, None, slices);
    let call = "if (block_x() < row_count(args)) row_program(args, block_x(), (float*)shared_memory(), true, nullptr);";
    (
        [ROWS, &code, &entry(THREADS, call)].concat(),
        Geometry { grid: [kernel.rows, slices, 1], threads: THREADS, shared_bytes },
    )
}

/// `row_program`, and the shared bytes that it needs. It does the program's stores if `stores` is set, and writes
/// `result` in any case.
pub(super) fn function(
    kernel: &Kernel,
    program: &RowProgram,
    result: Option<(usize, RowType)>,
    slices: usize,
) -> (String, usize) {
    let mut generator = Generator::new(kernel, program);
    generator.start = if slices > 1 { "block_y() * THREADS + thread_id()" } else { "thread_id()" };
    generator.stride = slices * THREADS;
    (0..program.values.len()).for_each(|value| generator.stage(value));
    if let Some((value, form)) = result {
        generator.store(value, form, "result");
    }
    generator.code += "if (!stores) return;\n";
    for store in &program.stores {
        match *store {
            Store::Value { value, to } => generator.store(
                value,
                kernel.form(to),
                &format!("args.p[{to}] + u64(row) * {}", kernel.form(to).row_bytes()),
            ),
            Store::Cache { keys, values, to } => generator.cache(keys, values, to),
            Store::Carry { value, to } => generator.carry(value, to),
        }
    }
    let code = format!(
        "DEVICE void row_program(const Args& args, u32 row, float* shared, bool stores, u8* result) {{\n{}}}\n",
        generator.code
    );
    (code, 4 * generator.shared_floats)
}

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
    /// A thread's first index in a loop over an array, and the step to its next.
    start: &'static str,
    stride: usize,
}

impl<'a> Generator<'a> {
    pub fn new(kernel: &'a Kernel, program: &'a RowProgram) -> Self {
        let mut staged = HashMap::new();
        let mut shared_floats = FOLD_SCRATCH;
        for (at, value) in program.values.iter().enumerate() {
            let floats = match value.source {
                Source::Op(RowOp::TopK { .. }) => value.len,
                Source::Op(RowOp::Norm { width, .. }) if value.len / width <= MOST_SHARED_GROUPS => value.len / width,
                Source::Op(RowOp::Reduce { inner: 1, .. }) if value.len <= MOST_SHARED_GROUPS => value.len,
                _ => continue,
            };
            staged.insert(at, shared_floats);
            shared_floats += floats;
        }
        let (defined, elements) = Default::default();
        Self {
            kernel,
            program,
            code: String::new(),
            staged,
            shared_floats,
            defined,
            elements,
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
            let form = self.kernel.form(to);
            _ = match form.encoding {
                Encoding::Bf16 => writeln!(
                    self.code,
                    "((u16*)(args.p[{to}] + u64(pair) * {}))[channel] = channel < {width} ? to_bf16({element}) : 0;",
                    form.pitch()
                ),
                _ => writeln!(
                    self.code,
                    "if (channel < {width}) ((float*)args.p[{to}])[u64(row) * {} + i] = {element};",
                    form.width
                ),
            };
        }
        self.code
    }

    /// Writes `open`, the body that `inside` generates, and `close`. Variables defined inside end there.
    fn scope(&mut self, open: &str, inside: impl FnOnce(&mut Self) -> String, close: &str) {
        let outer = (self.defined.clone(), self.elements.clone());
        _ = writeln!(self.code, "{open}");
        let last = inside(self);
        _ = writeln!(self.code, "  {last}\n{close}");
        (self.defined, self.elements) = outer;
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
            RowOp::Norm { width, eps } => {
                let close = format!(
                    "}}, [](float squares) {{ return inverse_root(squares, {width}, {}); }});",
                    float(eps.get())
                );
                self.scope(&fold(len / width, width, Binary::Add), |this| item(this, true), &close);
            }
            RowOp::Reduce { fold: join, count, .. } => {
                self.scope(&fold(len, count, join), |this| item(this, false), "}, [](float total) { return total; });")
            }
            RowOp::TopK { width, count } => {
                self.scope(
                    &format!("top_k<{}, {width}, {count}>(shared + {at}, [&](u32 i) {{", len / count),
                    |this| item(this, false),
                    "});",
                );
            }
            _ => {}
        }
    }

    fn store(&mut self, value: usize, form: RowType, row: &str) {
        if form.encoding == Encoding::F32 {
            return self.each(form.elements(), |this| format!("((float*)({row}))[i] = {};", this.element(value, "i")));
        }
        let width = form.width;
        let padded = form.width.next_multiple_of(STRIP);
        self.each(form.vectors * padded, |this| {
            let index = this.define("u32", format!("i / {padded} * {width} + lesser(i % {padded}, {}u)", width - 1));
let element = this.element(value, &index);
let pitch = form.pitch() / 2;
            format!("((u16*)({row}))[i / {padded} * {pitch} + i % {padded}] = i % {padded} < {width} ? to_bf16({element}) : 0;")
        });
    }

    /// Where the row's sequence has a position of its history.
    fn in_ring(&self, param: usize, position: &str, width: usize) -> String {
        let ring = self.kernel.state(param).ring();
        format!(
            "(float*)args.p[{param}] + (u64(row_at(args, row).sequence) * {ring} + ({position}) % {ring}) * {width}"
        )
    }

    /// A long run would go round the ring, and only its end is read again.
    fn carry(&mut self, value: usize, to: usize) {
        let width = self.program.values[value].len;
        let ring = self.kernel.state(to).ring();
        _ = writeln!(
            self.code,
            "if (const Row& entry = row_at(args, row); entry.run_length - entry.run_index <= {ring}) {{"
        );
        self.store(value, RowType::f32(width), &self.in_ring(to, "entry.position", width));
        self.code += "}\n";
    }

    fn cache(&mut self, keys: usize, values: usize, to: usize) {
        let cache = self.kernel.cache(to);
        self.code += "if (const Row& entry = row_at(args, row); entry.slot != NO_SLOT) {\n";
        _ = writeln!(
            self.code,
            "u8* const page = cache_page<Cache{to}>(args, args.p[{to}], entry.pages, entry.slot, 0);"
        );
        for (value, width, first) in [(keys, cache.key_width, 0), (values, cache.value_width, cache.padded_key_width())]
        {
            let pitch = width.next_multiple_of(STRIP);
            let slot = format!("entry.slot % {}", cache.page);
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
            &Source::Load(param) if matches!(self.kernel.params[param].ty, Type::Constant(_)) => {
                format!("((const float*)args.p[{param}])[{i}]")
            }
            &Source::Load(param) => {
                format!("((const float*)args.p[{param}])[u64(row) * {} + {i}]", self.kernel.form(param).width)
            }
            Source::Token => "float(args.table[row_at(args, row).token_at])".into(),
            &Source::Carried(param) => format!("({})[{i}]", self.in_ring(param, "row_at(args, row).position - 1", len)),
            Source::Position => "float(row_at(args, row).rope_position)".into(),
            Source::Fetched(at) => format!("__uint_as_float(args.table[row_at(args, row).fetched + {at} + {i}])"),
            Source::Product(part) => format!("products[{part}]"),
            &Source::Lookup(param) => {
                let table = self.kernel.matrix(param);
                let id = self.operand(value, 0, format!("{i} / {}", table.columns));
                format!(
                    "weight_at<Matrix{param}>(args.p[{param}], to_index({id}, {}), {i} % {})",
                    table.rows, table.columns
                )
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
                for &(size, stride) in view.axes.iter().rev() {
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
            (&RowOp::Rope { width, pairs, adjacent }, _) => {
                let along = self.define("u32", format!("{i} % {width}"));
                let (pair, second, gap) = if adjacent {
                    (format!("{along} / 2 % {pairs}"), format!("{along} % 2 == 1"), 1)
                } else {
                    (format!("{along} % {pairs}"), format!("{along} >= {pairs}"), pairs)
                };
                let own = self.element(self.program.values[value].operands[0], i);
                let rotated = format!("{along} < {}", 2 * pairs);
                let other = self.operand(value, 0, format!("{rotated} ? ({second} ? {i} - {gap} : {i} + {gap}) : {i}"));
                let cos = self.operand(value, 1, pair.clone());
                let sin = self.operand(value, 2, pair);
                format!("{rotated} ? {own} * {cos} + ({second} ? {other} : -{other}) * {sin} : {own}")
            }
            (&RowOp::Norm { width, eps }, staged) => {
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
            (_, staged) => format!("shared[{} + {i}]", staged.unwrap_or_default()),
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
        let step = self.fresh();
        let body = |this: &mut Self| {
            format!("{total} = {};", join(&total, &this.operand(value, 0, format!("{first} + {step} * {stride}"))))
        };
        self.scope(
            &format!(
                "  float {total} = {neutral};\n#pragma unroll 4\n  for (u32 {step} = 0; {step} < {count}; {step}++) {{"
            ),
            body,
            "  }",
        );
        total
    }
}

fn elementwise(op: &RowOp, operands: &[String]) -> String {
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
        _ => format!("{a} != 0 ? {b} : {c}"),
    }
}
