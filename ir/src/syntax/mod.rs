//! A program as it is written: steps, functions and containers, with every name resolved.
//!
//! [`Program::parse`] finds all that can be wrong without a checkpoint, in branches that no config takes too.

mod call;
mod container;
mod define;
mod drafter;
mod encodes;
pub(crate) mod expr;
mod names;
mod read;
mod reference;
mod rule;
mod tree;
mod variant;

use std::collections::BTreeMap;

pub(crate) use container::key_path;
pub use container::{Container, ContainerKind};
pub(crate) use drafter::{DrafterPart, DraftsPart};
pub(crate) use encodes::EncodesPart;
use expr::Expr;
pub use reference::reference;
pub use rule::{Rule, ends_in};
pub use tree::Word;

use crate::builtin::Builtin;
pub use crate::diagnostic::File;
use crate::diagnostic::{Report, Sources, Span};
use crate::primitive::control::Control;
use crate::primitive::signature::{ParamType, Primitive};

/// The version of the language that this release reads.
pub const VERSION: i64 = 1;

/// Whether a file is a library, and so no program.
pub fn is_library(file: &File) -> bool {
    match tree::Tree::parse(0, &file.text).map(|tree| tree.kind) {
        Ok(tree::TreeKind::Record(record)) => record.name.text == "Library",
        _ => false,
    }
}

/// What a program's own file says of the checkpoints that it is for. That is never inherited, so it is known without the
/// program's parent or libraries.
pub struct Outline {
    pub model_types: Vec<String>,
    /// Whether it is a drafter or a tower, which serve another program.
    pub serves_another: bool,
}

impl Outline {
    /// For one kind of checkpoint. A file that is not valid RON has none, and a fault that [`Program::parse`] names.
    pub fn of(file: &File, kind: ContainerKind) -> Option<Outline> {
        let tree = tree::Tree::parse(0, file.text.trim_start_matches('\u{feff}')).ok()?;
        let listed = |kind: ContainerKind| tree.field(kind.name())?.field("model_types");
        let from_base = || listed(ContainerKind::Safetensors).filter(|_| kind == ContainerKind::Mlx);
        let items = match listed(kind).or_else(from_base).map(|list| &list.kind) {
            Some(tree::TreeKind::List(items)) => &items[..],
            Some(_) => return None,
            None => &[],
        };
        let text =
            |item: &tree::Tree| if let tree::TreeKind::Text(text) = &item.kind { Some(text.clone()) } else { None };
        let model_types = items.iter().map(text).collect::<Option<_>>()?;
        let is_tower = tree.field("encodes").is_some_and(|encodes| encodes.field("patch").is_some());
        Some(Outline { model_types, serves_another: is_tower || tree.field("drafter").is_some() })
    }
}

/// Another file that a program or library names.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// An entry of `use`.
    Library(&'a str),
    /// The program that it `extends`.
    Parent(&'a str),
}

/// Finds what the file named first asks for, or says why it cannot.
pub type Libraries<'a> = &'a dyn Fn(&str, Wanted) -> Result<File, String>;

/// A program and the libraries that it uses, with no fault that shows without a checkpoint.
#[derive(Debug, Default)]
pub struct Program {
    pub sources: Sources,
    pub doc: String,
    /// The program that it extends, as it names that.
    pub parent: Option<String>,
    pub containers: BTreeMap<ContainerKind, Container>,
    /// For a program with no `gguf` container, that of its nearest ancestor which has one.
    pub(crate) inherited_gguf: Option<Container>,
    pub(crate) span: Span,
    pub(crate) body: Vec<Call>,
    pub(crate) drafter: Option<DrafterPart>,
    pub(crate) encodes: Option<EncodesPart>,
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
    /// It makes a vector of a text, or a score of two.
    Encoder,
    /// It makes rows of an image, for a decoder.
    Tower,
}

impl Program {
    pub fn role(&self) -> Role {
        match (&self.drafter, &self.encodes) {
            (Some(drafter), _) if drafter.inside => Role::Head,
            (Some(_), _) => Role::Drafter,
            (None, Some(encodes)) if encodes.is_image => Role::Tower,
            (None, Some(_)) => Role::Encoder,
            (None, None) => Role::Model,
        }
    }

    /// The container by which its checkpoints are written as GGUF. A family that has none shares its parent's architecture there.
    pub fn gguf_to_write(&self) -> Option<&Container> {
        self.containers.get(&ContainerKind::Gguf).or(self.inherited_gguf.as_ref())
    }

    pub fn parse(file: &File, libraries: Libraries) -> Result<Program, Report> {
        let (program, mut errors) = read::program(file, libraries);
        if !program.containers.is_empty() {
            errors.extend(names::check(&program));
        }
        if errors.is_empty() { Ok(program) } else { Err(program.sources.report(&errors)) }
    }

    /// Whether a definition that has the name of something written in Rust is what a call at `call` means. It is in a
    /// user's files, so that we can add names without breaking them. It is not in ours, which were written for the Rust.
    fn definition_wins(&self, call: Span) -> bool {
        !self.sources.is_built_in(call)
    }

    /// The primitive that a call by this name means, if any.
    pub(crate) fn primitive(&self, name: &Word) -> Option<&'static Primitive> {
        if self.steps.contains_key(&name.text) && self.definition_wins(name.span) {
            return None;
        }
        crate::primitive::named(&name.text)
    }

    /// The defined function that a call by this name means, if any.
    pub(crate) fn function(&self, name: &Word) -> Option<&Function> {
        let function = self.functions.get(&name.text)?;
        let is_contested = Builtin::named(&name.text).is_some() && !Builtin::is_replaceable(&name.text);
        (!is_contested || self.definition_wins(name.span)).then_some(function)
    }

    /// The defined step that a call runs, if it runs no primitive.
    pub(crate) fn step(&self, call: &Call) -> Option<&Step> {
        match call.primitive {
            Some(_) => None,
            None => self.steps.get(&call.name.text),
        }
    }

    /// The argument that `defaults` gives to a call that leaves it out.
    pub(crate) fn default_for(&self, call: &Call, param: &str) -> Option<&Argument> {
        let is_same =
            |given: &&Call| given.name.text == call.name.text && given.primitive.is_some() == call.primitive.is_some();
        self.defaults.iter().filter(is_same).find_map(|given| given.get(param))
    }
}

/// One parameter of a step.
#[derive(Debug)]
pub(crate) struct Param {
    pub name: String,
    pub ty: ParamType,
    pub required: bool,
    pub default: Option<Expr>,
}

impl Param {
    pub fn of(primitive: &Primitive) -> Vec<Param> {
        let params = primitive.params.iter();
        params
            .map(|param| Param { name: param.name.into(), ty: param.ty, required: param.required, default: None })
            .collect()
    }
}

/// A step that a file defines, as calls of other steps.
#[derive(Debug)]
pub(crate) struct Step {
    pub name: Word,
    pub doc: String,
    pub params: Vec<Param>,
    pub require: Vec<Expr>,
    pub body: Vec<Call>,
}

/// A function that a file defines, for expressions to call.
#[derive(Debug)]
pub(crate) struct Function {
    pub name: Word,
    pub doc: String,
    pub params: Vec<Word>,
    pub require: Vec<Expr>,
    pub lets: Vec<(Word, Expr)>,
    pub is: Expr,
}

/// One use of a step, with its arguments as they were written.
#[derive(Debug)]
pub(crate) struct Call {
    pub name: Word,
    /// Absent if it calls a defined step, or a name that nothing has.
    pub primitive: Option<&'static Primitive>,
    pub args: Vec<(String, Argument)>,
}

/// An argument, read as its parameter's type says.
#[derive(Debug)]
pub(crate) enum Argument {
    Expr(Expr),
    Exprs(Vec<Expr>),
    Binding(Word),
    Steps(Vec<Call>),
}

impl Call {
    pub fn get(&self, param: &str) -> Option<&Argument> {
        self.args.iter().find(|(name, _)| name == param).map(|(_, argument)| argument)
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

    pub fn control(&self) -> Option<Control> {
        self.primitive?.control()
    }

    /// Whether this parameter is a formula over an attention's scores.
    pub fn takes_formula(&self, param: &str) -> bool {
        let params = self.primitive.map_or(&[][..], |primitive| primitive.params);
        params.iter().any(|own| own.name == param && own.ty == ParamType::Formula)
    }

    /// Every name that the call binds.
    pub fn bound_names(&self) -> impl Iterator<Item = &str> {
        let others = self.args.iter().filter(|(param, _)| param != "out" && param != "index");
        let others = others.filter_map(|(param, _)| self.binding(param));
        self.out().into_iter().chain(others)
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
