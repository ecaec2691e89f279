//! The steps of a program that `extends` another: its parent's, with some calls replaced.
//!
//! This works on trees, before any call is read, so a call that is inherited is checked as if the variant had written it.

use std::collections::{BTreeMap, BTreeSet};

use super::Word;
use super::read::{Fields, Reader};
use super::tree::{Record, Tree, TreeKind};
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::primitive::control::PART;

/// The fields of a call that hold other calls.
const INNER_CALLS: [&str; 3] = ["steps", "then", "else"];
/// In a replacement, the call that is replaced.
const INHERITED: &str = "Inherited";

/// One `replace`, on its way through a parent's steps.
struct Replacing<'t> {
    /// By the name of a step or of a part.
    replacements: BTreeMap<String, &'t [Tree]>,
    /// Every name that could have been replaced.
    seen: BTreeSet<String>,
    /// The bytes that have been copied. Past the limit, no more are.
    copied: usize,
}

impl Reader<'_> {
    /// The steps of the last program of a lineage.
    pub(super) fn inherited_steps(&mut self, lineage: &[Fields]) -> Option<Tree> {
        let mut steps = lineage[0]["steps"].clone();
        for fields in &lineage[1..] {
            steps = match (fields.get("steps"), fields.get("replace")) {
                (Some(_), Some(replace)) => {
                    let message = "this program has `steps` of its own, so it has none to replace";
                    return self.fail(Diagnostic::at(replace.span.first_byte(), message));
                }
                (Some(&own), None) => own.clone(),
                (None, Some(replace)) => self.replace(steps, replace)?,
                (None, None) => steps,
            };
        }
        Some(steps)
    }

    fn replace(&mut self, mut steps: Tree, replace: &Tree) -> Option<Tree> {
        let entries = self.entries(replace);
        let replacements = entries.iter().map(|(name, calls)| (name.text.clone(), self.list(calls))).collect();
        let mut replacing = Replacing { replacements, seen: BTreeSet::new(), copied: 0 };
        each_call(&mut steps, &mut |call| replacing.replace(call));
        if replacing.copied > limits::COPIED_BYTES {
            let message = format!("these replacements come to more than {} bytes", limits::COPIED_BYTES);
            return self.fail(Diagnostic::at(replace.span.first_byte(), message));
        }
        for (Word { text, span }, _) in entries.iter().filter(|(name, _)| !replacing.seen.contains(&name.text)) {
            let known = Vec::from_iter(replacing.seen.iter().map(|name| format!("`{name}`"))).join(", ");
            let unknown = Diagnostic::at(*span, format!("the parent's steps have no `{text}` to replace"));
            self.fail::<()>(unknown.note(format!("they have {known}")).suggest(text, &replacing.seen));
        }
        Some(steps)
    }
}

/// Puts what `change` gives in the place of each call of a list, inner calls first.
fn each_call(list: &mut Tree, change: &mut dyn FnMut(Tree) -> Vec<Tree>) {
    let TreeKind::List(calls) = &mut list.kind else { return };
    for mut call in std::mem::take(calls) {
        if let TreeKind::Record(record) = &mut call.kind {
            for (_, inner) in record.fields.iter_mut().filter(|field| INNER_CALLS.contains(&field.0.text.as_str())) {
                each_call(inner, change);
            }
        }
        calls.extend(change(call));
    }
}

impl Replacing<'_> {
    fn replace(&mut self, call: Tree) -> Vec<Tree> {
        let TreeKind::Record(record) = &call.kind else { return vec![call] };
        let part = match call.field("name").map(|name| &name.kind) {
            Some(TreeKind::Text(name)) if record.name.text == PART.name => Some(name),
            _ => None,
        };
        let name = part.unwrap_or(&record.name.text);
        self.seen.insert(name.clone());
        let Some(&replacement) = self.replacements.get(name) else { return vec![call] };
        if self.copied > limits::COPIED_BYTES {
            return Vec::new();
        }

        // A part keeps its name round its new steps, for the variants of this variant. Its old steps have no name.
        let mut inherited = record.clone();
        if part.is_some() {
            inherited.fields.retain(|field| field.0.text != "name");
        }
        let mut calls = Tree { span: call.span, kind: TreeKind::List(replacement.to_vec()) };
        self.copied += calls.size();
        each_call(&mut calls, &mut |own| self.fill_in(own, &inherited));
        if part.is_some() {
            let mut renewed = record.clone();
            renewed.fields.retain(|field| field.0.text == "name");
            renewed.fields.push((Word { text: "steps".into(), span: record.name.span }, calls));
            return vec![Tree { span: call.span, kind: TreeKind::Record(renewed) }];
        }
        match calls.kind {
            TreeKind::List(calls) if self.copied <= limits::COPIED_BYTES => calls,
            _ => Vec::new(),
        }
    }

    /// One call of a replacement, as it runs: `Inherited(..)` is the replaced call, with those arguments laid over its own.
    fn fill_in(&mut self, call: Tree, inherited: &Record) -> Vec<Tree> {
        let changes = match &call.kind {
            TreeKind::Record(record) if record.name.text == INHERITED => record,
            _ => return vec![call],
        };
        if self.copied > limits::COPIED_BYTES {
            return Vec::new();
        }
        let mut record = inherited.clone();
        record.fields.retain(|field| changes.fields.iter().all(|change| change.0.text != field.0.text));
        record.fields.extend(changes.fields.iter().cloned());
        record.items.extend(changes.items.iter().cloned());
        let filled = Tree { span: call.span, kind: TreeKind::Record(record) };
        self.copied += filled.size();
        vec![filled]
    }
}
