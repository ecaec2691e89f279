//! The expression for one element of a row program's value.

use std::fmt::Write;

use hipc_ir::op::{Axis, Binary, Unary};
use hipc_ir::primitive::RowOp;
use hipc_ir::primitive::norm::Norm;
use hipc_ir::primitive::program::Source;
use hipc_ir::primitive::rope::Rope;

use super::generator::Generator;
use crate::cuda::code::address;
use crate::cuda::constants::float;

impl Generator<'_> {
    /// An operand of `value`, at an index that is an expression.
    pub(super) fn operand(&mut self, value: usize, nth: usize, index: String) -> String {
        let index = self.define("u32", index);
        self.element(self.program.values[value].operands[nth], &index)
    }

    /// A variable that holds one element of a value.
    pub(super) fn element(&mut self, value: usize, index: &str) -> String {
        let instruction = &self.program.values[value];
        let len = instruction.len;
        let i = if instruction.len == 1 { "0u" } else { index };
        if let Some(known) = self.elements.get(&(value, i.to_owned())) {
            return known.clone();
        }
        let is_held = self.held.contains(&value) && self.stepped == Some(len) && i == "i";
        let expression = match &instruction.source {
            _ if is_held => format!("held{value}[step]"),
            &Source::Constant(constant) => format!("((const float*){})[{i}]", address(constant)),
            &Source::Load(rows) | &Source::LoadPart(rows) => {
                format!("((const float*){})[u64(row) * {} + {i}]", address(rows), self.kernel.ty(rows).width)
            }
            &Source::Reload(rows) => match self.staged.get(&value) {
                Some(at) => format!("shared[{at} + {i}]"),
                None => format!("load_fresh((const float*){} + u64(row) * {len} + {i})", address(rows)),
            },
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
                "  float {total} = {neutral};\n#pragma unroll 8\n  for (u32 {nth} = 0; {nth} < {count}; {nth}++) {{"
            ),
            body,
            "  }",
        );
        total
    }
}

pub(in crate::cuda) fn elementwise(op: &RowOp, operands: &[String]) -> String {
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
