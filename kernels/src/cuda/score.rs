//! Writes an attention's formula out, as a function of the `Spec` of `attend.cuh`.

use std::fmt::Write;

use hipc_ir::primitive::RowOp;
use hipc_ir::primitive::attend::Score;
use hipc_ir::primitive::score::{Table, Term, Variable};
use hipc_ir::tape::Kernel;

use super::code::address;
use super::constants::float;
use super::rows::elementwise;

/// What is the same for every key is left to the compiler to lift out of the loop.
pub(super) fn function(kernel: &Kernel, score: &Score) -> String {
    let mut code =
        "DEVICE static float formula(const Args& args, u32 row, u32 head, u32 key, float score) {\n".to_owned();
    for (at, &term) in score.formula.0.iter().enumerate() {
        let operands = Vec::from_iter(term.operands().iter().map(|operand| format!("t{operand}")));
        let value = match term {
            Term::Variable(Variable::Score) => "score".into(),
            Term::Variable(Variable::Head) => "float(head)".into(),
            Term::Variable(Variable::QueryPosition) => "float(row_at(args, row).rope_position)".into(),
            Term::Variable(Variable::KeyPosition) => "float(key)".into(),
            Term::Number(number) => float(number.get()),
            Term::Unary(op, _) => elementwise(&RowOp::Unary(op), &operands),
            Term::Binary(op, ..) => elementwise(&RowOp::Binary(op), &operands),
            Term::Select { .. } => elementwise(&RowOp::Select, &operands),
            Term::Load { table, .. } => load(kernel, score, table, &operands[0]),
        };
        _ = writeln!(code, "    const float t{at} = {value};");
    }
    code + &format!("    return t{};\n  }}", score.formula.0.len() - 1)
}

fn load(kernel: &Kernel, score: &Score, table: Table, index: &str) -> String {
    match (table, score.constants, score.row) {
        (Table::Constants, Some(constants), _) => {
            format!("((const float*){})[to_index({index}, {})]", address(constants), kernel.ty(constants).0)
        }
        (Table::Row, _, Some(rows)) => {
            let len = kernel.ty(rows).width;
            format!("((const float*){})[u64(row) * {len} + to_index({index}, {len})]", address(rows))
        }
        _ => unreachable!("the verifier has matched the tables to the formula"),
    }
}
