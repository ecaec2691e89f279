//! A program as it is written: steps, functions and containers, with every name resolved.
//!
//! [`Program::parse`] finds all that can be wrong without a checkpoint, in branches that no config takes too.

mod call;
mod container;
mod define;
mod drafter;
pub(crate) mod expr;
mod names;
mod primitive;
mod read;
mod reference;
mod tree;

use std::collections::BTreeMap;

pub use container::{Container, ContainerKind, Rule};
pub(crate) use drafter::{DrafterPart, DraftsPart};
use expr::Expr;
pub(crate) use primitive::Primitive;
pub use reference::reference;
pub use tree::Word;

use crate::diagnostic::{Report, Sources, Span};

/// The version of the language that this release reads.
pub const VERSION: i64 = 1;

/// The name and text of a program or library.
#[derive(Clone, Debug)]
pub struct File {
    pub name: String,
    pub text: String,
}

impl File {
    pub fn is_library(&self) -> bool {
        matches!(tree::Tree::parse(0, &self.text), Ok(tree::Tree { kind: tree::TreeKind::Record(record), .. }) if record.name.text == "Library")
    }
}

/// Finds the library that the file named first asks for in `use`, or says why it cannot.
pub type Libraries<'a> = &'a dyn Fn(&str, &str) -> Result<File, String>;

#[derive(Debug, Default)]
pub struct Program {
    pub sources: Sources,
    pub doc: String,
    pub containers: BTreeMap<ContainerKind, Container>,
    pub(crate) span: Span,
    pub(crate) body: Vec<Call>,
    pub(crate) drafter: Option<DrafterPart>,
    pub(crate) defaults: Vec<Call>,
    pub(crate) steps: BTreeMap<String, Step>,
    pub(crate) functions: BTreeMap<String, Function>,
}

/// What a program is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Model,
    /// It drafts for another model, from a checkpoint of its own.
    Drafter,
    /// It drafts from tensors in its target's checkpoint.
    Head,
}

impl Program {
    pub fn role(&self) -> Role {
        self.drafter.as_ref().map_or(Role::Model, |drafter| if drafter.inside { Role::Head } else { Role::Drafter })
    }
    pub fn parse(file: &File, libraries: Libraries) -> Result<Program, Report> {
        let (program, mut errors) = read::program(file, libraries);
        if !program.containers.is_empty() {
            errors.extend(names::check(&program));
        }
        if errors.is_empty() { Ok(program) } else { Err(program.sources.report(&errors)) }
    }

    /// The argument that `defaults` gives to a call that leaves it out.
    pub(crate) fn default_for(&self, call: &Call, param: &str) -> Option<&Argument> {
        self.defaults.iter().filter(|given| given.name.text == call.name.text).find_map(|given| given.get(param))
    }
}

/// How to read an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Int,
    Float,
    Bool,
    Text,
    Shape,
    /// Anything known at compile time, such as a table of the config.
    Any,
    /// An expression over one row's arrays.
    Value,
    /// Literal text with holes.
    Name,
    Names,
    /// A name that the call binds.
    Binding,
    Steps,
}

#[derive(Debug)]
pub(crate) struct Param {
    pub name: String,
    pub ty: Type,
    pub required: bool,
    pub default: Option<Expr>,
}

#[derive(Debug)]
pub(crate) struct Step {
    pub name: Word,
    pub doc: String,
    pub params: Vec<Param>,
    pub require: Vec<Expr>,
    pub body: Vec<Call>,
}

#[derive(Debug)]
pub(crate) struct Function {
    pub name: Word,
    pub doc: String,
    pub params: Vec<Word>,
    pub require: Vec<Expr>,
    pub lets: Vec<(Word, Expr)>,
    pub is: Expr,
}

#[derive(Debug)]
pub(crate) struct Call {
    pub name: Word,
    pub primitive: Option<Primitive>,
    pub args: Vec<(String, Argument)>,
}

#[derive(Debug)]
pub(crate) enum Argument {
    Expr(Expr),
    Exprs(Vec<Expr>),
    Binding(Word),
    Steps(Vec<Call>),
}

impl Call {
    pub fn get(&self, param: &str) -> Option<&Argument> {
        self.args.iter().find(|arg| arg.0 == param).map(|arg| &arg.1)
    }

    pub fn expr(&self, param: &str) -> Option<&Expr> {
        if let Some(Argument::Expr(expr)) = self.get(param) { Some(expr) } else { None }
    }

    pub fn steps(&self, param: &str) -> &[Call] {
        if let Some(Argument::Steps(calls)) = self.get(param) { calls } else { &[] }
    }

    pub fn binding(&self, param: &str) -> Option<&str> {
        if let Some(Argument::Binding(word)) = self.get(param) { Some(&word.text) } else { None }
    }

    /// The name that the call binds to its result: `out`, else the name that `in` reads, else `x`.
    pub fn out(&self) -> Option<&str> {
        if self.primitive.is_some_and(|primitive| !primitive.has_result()) {
            return None;
        }
        self.binding("out").or(match self.expr("in").map(|input| &input.kind) {
            Some(expr::ExprKind::Name(name)) => Some(name),
            Some(_) => None,
            None => Some("x"),
        })
    }
}
