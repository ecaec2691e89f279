//! The manual's reference of primitives, steps and functions, written from their definitions.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{Param, Program};
use crate::primitive;

/// Markdown tables of the primitives, and of what each file that `program` uses defines. `prefix` is cut from file names.
pub fn reference(program: &Program, prefix: &str) -> String {
    let signature = |params: &[Param]| {
        let each = params.iter().map(|param| match &param.default {
            Some(default) => format!("`{}: {:?} = {}`", param.name, param.ty, program.sources.text(default.span)),
            None => format!("`{}{}: {:?}`", param.name, if param.required { "" } else { "?" }, param.ty),
        });
        each.collect::<Vec<_>>().join(", ")
    };
    let line =
        |name: &str, params: String, doc: &str| format!("| `{name}` | {params} | {} |\n", doc.replace('|', "\\|"));
    let mut files = BTreeMap::<&str, Vec<_>>::new();
    for step in program.steps.values() {
        let own = line(&step.name.text, signature(&step.params), &step.doc);
        files.entry(program.sources.name(step.name.span.file)).or_default().push((step.name.span.start, own));
    }
    for function in program.functions.values() {
        let params = Vec::from_iter(function.params.iter().map(|param| format!("`{}`", param.text))).join(", ");
        let own = line(&format!("{}()", function.name.text), params, &function.doc);
        files.entry(program.sources.name(function.name.span.file)).or_default().push((function.name.span.start, own));
    }
    const HEAD: &str = "| Name | Parameters | Gives |\n|---|---|---|\n";
    let mut text = format!("## Primitives\n\n{HEAD}");
    for primitive in primitive::ALL {
        text += &line(primitive.name, signature(&Param::of(primitive)), primitive.doc);
    }
    for (file, mut lines) in files {
        lines.sort();
        _ = write!(
            text,
            "\n## `{}`\n\n{HEAD}{}",
            file.trim_start_matches(prefix),
            String::from_iter(lines.into_iter().map(|line| line.1))
        );
    }
    text
}
