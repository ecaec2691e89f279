//! Finds the modules that hold each tensor of a contract: directly, as rows of a larger one, or one for each expert.

use std::collections::{HashMap, HashSet};

use hipc_ir::format::Format;
use hipc_ir::graph::{Graph, Tensor};
use hipc_ir::syntax::Rule;

use crate::binding::Bound;
use crate::catalog::Catalog;
use crate::module::{CODES, IGNORED, Module, SIDES, Sides};
use crate::names::{Names, replaced, with_wholes};
use crate::scheme::Scheme;

pub(crate) enum Problem {
    /// The name that the file would have.
    Missing(String),
    /// It is in a shard that could not be opened.
    Unchecked,
    Shape {
        name: String,
        found: Vec<usize>,
        expected: Vec<usize>,
    },
    Format(String),
}

impl Problem {
    /// What is not checked is no fault of the tensor's.
    pub fn message(&self) -> Option<String> {
        match self {
            Problem::Unchecked => None,
            Problem::Missing(name) => Some(format!("`{name}` is missing")),
            Problem::Shape { name, found, expected } => {
                Some(format!("`{name}` has the shape {found:?}, but the program expects {expected:?}"))
            }
            Problem::Format(message) => Some(message.clone()),
        }
    }
}

pub(crate) struct Binder<'a> {
    pub names: &'a Names<'a>,
    pub catalog: &'a Catalog,
    pub scheme: &'a Scheme,
    /// The program's names for the file's tensors that have been accounted for.
    pub claimed: HashSet<&'a str>,
    contract: HashMap<&'a str, &'a Tensor>,
}

/// What a `Cut` counts: one expert's rows, or a vector's elements.
fn extent(tensor: &Tensor) -> usize {
    if tensor.shape.len() == 1 + usize::from(tensor.stacked) {
        tensor.columns()
    } else {
        tensor.rows() / tensor.experts()
    }
}

fn squeezed(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

impl<'a> Binder<'a> {
    pub fn new(graph: &'a Graph, names: &'a Names<'a>, catalog: &'a Catalog, scheme: &'a Scheme) -> Self {
        let contract =
            graph.tensors[graph.first_own_tensor()..].iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
        Self { names, catalog, scheme, claimed: HashSet::new(), contract }
    }

    pub fn bind(&mut self, tensor: &Tensor) -> Result<Bound, Vec<Problem>> {
        let experts = tensor.experts();
        let rows = tensor.rows() / tensor.experts();
        let own = (tensor.name.clone(), 0, extent(tensor));
        let wholes = self.names.rules.iter().filter_map(|rule| self.whole(rule, tensor));
        let present = |name: &str| self.has(name) || (tensor.stacked && self.apart(name, experts).is_some());
        let (name, first, stride) =
            std::iter::once(own.clone()).chain(wholes).find(|whole| present(&whole.0)).unwrap_or(own);
        let mut shape = tensor.shape[usize::from(tensor.stacked)..].to_vec();
        let cut = stride != extent(tensor);
        let vector = shape.len() == 1;
        if cut {
            shape = if vector { vec![stride] } else { vec![stride, tensor.columns()] };
        }
        let found: Vec<_> = match self.apart(&name, experts).filter(|_| tensor.stacked && !self.has(&name)) {
            Some(each) => each.iter().map(|name| self.module(name, &shape, false)).collect(),
            None => vec![self.module(
                &name,
                &[&tensor.shape[..usize::from(tensor.stacked)], &shape].concat(),
                tensor.integers,
            )],
        };
        let mut modules = Vec::<Module>::new();
        let mut problems = Vec::new();
        for result in found {
            match (result, modules.first()) {
                (Ok(module), Some(first)) if module.format != first.format => problems.push(Problem::Format(format!(
                    "`{}` is {}, but `{}` is {}: a layer's experts must share a format",
                    module.codes.name, module.label, first.codes.name, first.label
                ))),
                (Ok(module), _) => modules.push(module),
                (Err(problem), _) => problems.push(problem),
            }
        }
        match modules.first().map(|module| module.format) {
            _ if !problems.is_empty() => Err(problems),
            Some(Format::Float(float)) if vector => {
                let run = cut.then_some(first * float.bytes()..(first + tensor.columns()) * float.bytes());
                Ok(Bound { modules, rows, stride: 1, first: 0, experts, run })
            }
            _ if vector && cut => Err(vec![Problem::Format(format!(
                "`{}` is quantized, so it cannot be cut along its row",
                modules[0].codes.name
            ))]),
            _ => Ok(Bound { modules, rows, stride: if cut { stride } else { rows }, first, experts, run: None }),
        }
    }

    /// The larger tensor that a `Cut` takes this one from: its name, the rows before this one's, and all its rows.
    fn whole(&self, rule: &Rule, tensor: &Tensor) -> Option<(String, usize, usize)> {
        let Rule::Cut { from, into } = rule else { return None };
        let (at, name) =
            into.iter().enumerate().find_map(|(at, part)| Some((at, replaced(&tensor.name, part, from)?)))?;
        let rows = |part: &String| self.contract.get(replaced(&name, from, part)?.as_str()).map(|part| extent(part));
        let sizes = into.iter().map(rows).collect::<Option<Vec<_>>>()?;
        Some((name, sizes[..at].iter().sum(), sizes.iter().sum()))
    }

    /// The name of each expert, if the file has them one by one.
    fn apart(&self, name: &str, experts: usize) -> Option<Vec<String>> {
        self.names.rules.iter().find_map(|rule| {
            let Rule::Stack { from, into } = rule else { return None };
            let pattern = replaced(name, into, from)?;
            let each: Vec<_> = (0..experts).map(|expert| pattern.replace('#', &expert.to_string())).collect();
            each.iter().any(|name| self.has(name)).then_some(each)
        })
    }

    fn has(&self, name: &str) -> bool {
        CODES.iter().chain(&SIDES).any(|suffix| self.names.files.contains_key(&format!("{name}{suffix}")))
    }

    /// Claims a tensor, and gives its name in the file.
    fn claim(&mut self, name: &str, suffix: &str) -> Option<&'a str> {
        let (name, file) = self.names.files.get_key_value(&format!("{name}{suffix}"))?;
        self.claimed.insert(name);
        Some(file)
    }

    fn module(&mut self, name: &str, shape: &[usize], integers: bool) -> Result<Module, Problem> {
        let codes = CODES.iter().find_map(|suffix| self.claim(name, suffix));
        // A program may use such a name for a tensor of its own.
        let free: Vec<_> = SIDES
            .into_iter()
            .filter(|suffix| !self.contract.contains_key(format!("{name}{suffix}").as_str()))
            .collect();
        let sides: Vec<_> = free.into_iter().filter_map(|suffix| Some((suffix, self.claim(name, suffix)?))).collect();
        IGNORED.iter().for_each(|suffix| _ = self.claim(name, suffix));
        let stored = |file: &str| self.catalog.tensors.get(file).ok_or(Problem::Unchecked);
        let codes = match (codes, sides.first()) {
            (Some(codes), _) => stored(codes)?,
            _ if self.catalog.incomplete => return Err(Problem::Unchecked),
            (None, Some((suffix, side))) => {
                return Err(Problem::Format(format!(
                    "`{}.weight` is missing: `{side}` is a scale without its codes",
                    side.trim_end_matches(suffix)
                )));
            }
            (None, None) => return Err(Problem::Missing(self.names.in_file(name))),
        };
        let sides =
            sides.into_iter().map(|(suffix, file)| Ok((suffix, stored(file)?))).collect::<Result<Sides, _>>()?;
        let columns = shape.last().copied().unwrap_or(1);
        let ends_in = |end: &String| name.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        let transposed =
            self.names.rules.iter().any(|rule| matches!(rule, Rule::Transpose(names) if names.iter().any(ends_in)));
        let module = if integers { Module::integers(codes) } else { Module::new(self.scheme, codes, sides, columns) };
        let module = module
            .and_then(|module| if transposed { module.transposed() } else { Ok(module) })
            .map_err(Problem::Format)?;
        // Quantized groups run along the last axis, so that one must match even if its length is 1.
        let rows_fit = matches!(module.format, Format::Float(_)) || module.shape.last() == Some(&columns);
        if squeezed(&module.shape) == squeezed(shape) && rows_fit {
            return Ok(module);
        }
        Err(Problem::Shape { name: codes.name.clone(), found: module.shape, expected: shape.to_vec() })
    }
}

/// What `stored(name)` gives a program: the shape in the file, of the tensor or of the one that it is cut from.
pub(crate) fn stored_shape(names: &Names, catalog: &Catalog, name: &str) -> Option<Vec<usize>> {
    let file = with_wholes(names.rules, name)
        .find_map(|name| CODES.iter().find_map(|suffix| names.files.get(&format!("{name}{suffix}"))))?;
    Some(catalog.tensors.get(*file).map(|stored| stored.shape.clone()).unwrap_or_default())
}
