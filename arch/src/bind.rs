//! Finds the modules that hold each tensor of a contract: directly, as rows of a larger one, or one for each expert.

use std::collections::{BTreeMap, HashMap, HashSet};

use hipc_ir::TensorId;
use hipc_ir::format::Format;
use hipc_ir::graph::{Graph, Op, Tensor};
use hipc_ir::syntax::{Rule, ends_in};

use crate::binding::{Bound, Elements};
use crate::catalog::{Catalog, Stored};
use crate::module::Module;
use crate::module::parts::{self, CODES, Parts, SIDES};
use crate::names::{Names, replaced, with_wholes};
use crate::scheme::Scheme;

/// Why a tensor of the contract could not be bound.
pub(crate) enum Problem {
    /// The name that the file would have.
    Missing(String),
    /// It is in a shard that could not be opened.
    Unchecked,
    /// It is there, in another shape than the program's.
    Shape { name: String, found: Vec<usize>, expected: Vec<usize> },
    /// Its dtype, its side tensors or its values are wrong, as this message says.
    Format(String),
}

impl Problem {
    /// What to tell the user. An unchecked tensor has no message, because the fault is its shard's.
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

/// Binds a contract's tensors one at a time, and keeps track of which of the file's tensors they use.
pub(crate) struct Binder<'a> {
    graph: &'a Graph,
    pub names: &'a Names<'a>,
    pub catalog: &'a Catalog,
    pub scheme: &'a Scheme,
    /// The program's names for the file's tensors that have been accounted for.
    pub claimed: HashSet<&'a str>,
    /// Whether a tied head may stand for an embedding that is absent, as it may in a whole model.
    pub takes_tied_head: bool,
    /// The tensors that the program needs, by name.
    contract: HashMap<&'a str, &'a Tensor>,
    /// Of the matrices that a `Transpose` lists, the last that was square, and the last that fitted only as it is stored.
    turned_square: Option<String>,
    not_turned: Option<String>,
}

/// The tensor that holds the rows of one in the contract: that one itself, or a larger one that it is cut from. For a
/// vector, the numbers count elements.
struct Source {
    /// In the program's spelling.
    name: String,
    /// The rows before those that are wanted.
    first: usize,
    /// From each wanted row to the next.
    step: usize,
    /// All its rows, for one expert.
    stride: usize,
    /// Why it cannot be cut so, if it cannot.
    fault: Option<String>,
}

/// Which of a file's tensors have the rows of one in the contract, whatever their shapes.
pub(crate) struct Found<'a> {
    /// The file's name for the whole, or for each expert that it has.
    pub files: Vec<Option<&'a str>>,
    /// These three are a [`Source`]'s.
    pub first: usize,
    pub step: usize,
    pub stride: usize,
}

/// What a `Cut` counts: one expert's rows, or a vector's elements.
pub(crate) fn extent(tensor: &Tensor) -> usize {
    if tensor.shape.len() == 1 + usize::from(tensor.stacked) { tensor.columns() } else { tensor.expert_rows() }
}

/// A shape without its axes of length 1.
fn squeezed(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

impl<'a> Binder<'a> {
    pub fn new(graph: &'a Graph, names: &'a Names<'a>, catalog: &'a Catalog, scheme: &'a Scheme) -> Self {
        let own = &graph.tensors[graph.first_own_tensor()..];
        let contract = own.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
        Self {
            graph,
            names,
            catalog,
            scheme,
            claimed: HashSet::new(),
            takes_tied_head: false,
            contract,
            turned_square: None,
            not_turned: None,
        }
    }

    /// Finds where a tensor's rows are, or else every problem with it.
    pub fn bind(&mut self, tensor: &Tensor) -> Result<Bound, Vec<Problem>> {
        let tensor = &tensor.as_stored();
        let experts = tensor.experts();
        let rows = tensor.rows() / experts;
        let Source { name, first, step, stride, fault } = self.source(tensor);
        let cut = stride != extent(tensor);
        let expert_shape = &tensor.shape[usize::from(tensor.stacked)..];
        let vector = expert_shape.len() == 1;
        let shape = match (cut, vector) {
            (false, _) => expert_shape.to_vec(),
            (true, true) => vec![stride],
            (true, false) => vec![stride, tensor.columns()],
        };
        let modules = self.modules(tensor, &name, &shape)?;
        if let Some(fault) = fault {
            return Err(vec![Problem::Format(fault)]);
        }
        if vector && let Some(Format::Float(float)) = modules.first().map(|module| module.format) {
            let elements = cut.then_some(Elements { bytes: float.bytes(), first, step, count: tensor.columns() });
            return Ok(Bound { modules, rows, stride: 1, first: 0, step: 1, experts, elements });
        }
        if vector && cut {
            let message = format!("`{}` is quantized, so it cannot be cut along its row", modules[0].codes.name);
            return Err(vec![Problem::Format(message)]);
        }
        let stride = if cut { stride } else { rows };
        Ok(Bound { modules, rows, stride, first, step, experts, elements: None })
    }

    /// Looks for a tensor by its names alone, and claims nothing.
    pub fn find(&self, tensor: &Tensor) -> Option<Found<'a>> {
        let Source { name, first, step, stride, .. } = self.source(tensor);
        let file_of =
            |name: &str| CODES.iter().find_map(|suffix| self.names.files.get(&format!("{name}{suffix}")).copied());
        let files = match file_of(&name) {
            Some(whole) => vec![Some(whole)],
            None if tensor.stacked => self.apart(&name, tensor.experts())?.iter().map(|name| file_of(name)).collect(),
            None => return None,
        };
        Some(Found { files, first, step, stride })
    }

    /// The first that the file has: the tensor itself, or one that it is cut from. If the file has none of them, it is
    /// the tensor itself that will be reported as missing.
    fn source(&self, tensor: &Tensor) -> Source {
        let present = |name: &str| self.has(name) || (tensor.stacked && self.apart(name, tensor.experts()).is_some());
        if !present(&tensor.name) {
            for rule in self.names.rules {
                if let Some(whole) = self.whole(rule, tensor)
                    && present(&whole.name)
                {
                    return whole;
                }
            }
        }
        let name = self.tied_head(tensor).unwrap_or(&tensor.name);
        Source { name: name.to_owned(), first: 0, step: 1, stride: extent(tensor), fault: None }
    }

    /// The name under which a file has an embedding that it lacks under its own: that of the head which is tied to it. A
    /// tool that keeps one of two names for shared memory may keep either.
    fn tied_head(&self, tensor: &Tensor) -> Option<&'a str> {
        let graph = self.graph;
        if self.has(&tensor.name) || !self.takes_tied_head {
            return None;
        }
        let is_it = |id: TensorId| graph.tensors[id].name == tensor.name;
        let is_table = graph.ids().any(|id| matches!(graph[id].op, Op::Lookup(table) if is_it(table)));
        let is_head = graph.ids().any(|id| matches!(graph[id].op, Op::Linear(matrix) if is_it(matrix)));
        let has_its_rows = |name: &&String| {
            stored_shape(self.names, self.catalog, name)
                .is_some_and(|shape| shape.len() == 2 && shape[0] == tensor.rows())
        };
        graph.unused.iter().find(has_its_rows).filter(|_| is_table && is_head).map(String::as_str)
    }

    /// The larger tensor that this one is taken from, if the rule is a `Cut` and the contract has all of its parts.
    fn whole(&self, rule: &Rule, tensor: &Tensor) -> Option<Source> {
        let Rule::Cut { from, into, interleaved } = rule else { return None };
        let (at, name) =
            into.iter().enumerate().find_map(|(at, part)| Some((at, replaced(&tensor.name, part, from)?)))?;
        let mut sizes = Vec::new();
        for part in into {
            let part_name = replaced(&name, from, part)?;
            let part_tensor = self.contract.get(part_name.as_str())?;
            sizes.push(extent(&part_tensor.as_stored()));
        }
        let stride = sizes.iter().sum();
        if *interleaved {
            let are_alike = sizes.iter().all(|&size| size == sizes[0]);
            let fault = (!are_alike)
                .then(|| format!("`{name}` cannot be cut into parts that alternate: they have {sizes:?} rows"));
            return Some(Source { name, first: at, step: sizes.len(), stride, fault });
        }
        Some(Source { name, first: sizes[..at].iter().sum(), step: 1, stride, fault: None })
    }

    /// The name of each expert, if the file has them one by one.
    fn apart(&self, name: &str, experts: usize) -> Option<Vec<String>> {
        for rule in self.names.rules {
            let Rule::Stack { from, into } = rule else { continue };
            let Some(pattern) = replaced(name, into, from) else { continue };
            let each: Vec<_> = (0..experts).map(|expert| pattern.replace('#', &expert.to_string())).collect();
            if each.iter().any(|name| self.has(name)) {
                return Some(each);
            }
        }
        None
    }

    /// Whether the file has any tensor of the module `name`.
    fn has(&self, name: &str) -> bool {
        CODES.iter().chain(&SIDES).any(|suffix| self.names.files.contains_key(&format!("{name}{suffix}")))
    }

    /// The modules of a tensor's source `name`: one, or one for each expert. `shape` is that of one expert.
    fn modules(&mut self, tensor: &Tensor, name: &str, shape: &[usize]) -> Result<Vec<Module>, Vec<Problem>> {
        if tensor.stacked
            && !self.has(name)
            && let Some(each) = self.apart(name, tensor.experts())
        {
            return self.expert_modules(&each, shape);
        }
        let expert_axis = &tensor.shape[..usize::from(tensor.stacked)];
        let mut full_shape = [expert_axis, shape].concat();
        // The blocks of a grouped matrix may lie one above another, with no axis of their own.
        let has_no_axis = |stored: Vec<usize>| squeezed(&stored).len() < squeezed(&full_shape).len();
        if tensor.blocks.is_some() && stored_shape(self.names, self.catalog, name).is_some_and(has_no_axis) {
            full_shape = [&[tensor.experts() * shape[0]], &shape[1..]].concat();
        }
        match self.module(name, &full_shape, tensor.integers) {
            Ok(module) => Ok(vec![module]),
            Err(problem) => Err(vec![problem]),
        }
    }

    /// The modules of experts that are stored one by one. They must share a format.
    fn expert_modules(&mut self, names: &[String], shape: &[usize]) -> Result<Vec<Module>, Vec<Problem>> {
        let mut modules = Vec::<Module>::new();
        let mut problems = Vec::new();
        for name in names {
            match (self.module(name, shape, false), modules.first()) {
                (Ok(module), Some(first)) if module.format != first.format => problems.push(Problem::Format(format!(
                    "`{}` is {}, but `{}` is {}: a layer's experts must share a format",
                    module.codes.name, module.label, first.codes.name, first.label
                ))),
                (Ok(module), _) => modules.push(module),
                (Err(problem), _) => problems.push(problem),
            }
        }
        if problems.is_empty() { Ok(modules) } else { Err(problems) }
    }

    /// The module `name`, which must have this shape, axes of length 1 aside.
    fn module(&mut self, name: &str, shape: &[usize], integers: bool) -> Result<Module, Problem> {
        let parts = self.claim_module(name)?;
        let codes = parts.codes;
        let columns = shape.last().copied().unwrap_or(1);
        let found = if integers { Module::integers(codes) } else { Module::new(self.scheme, parts, columns) };
        let mut module = found.map_err(Problem::Format)?;
        let is_transposed = self.is_listed(name, |rule| if let Rule::Transpose(ends) = rule { ends } else { &[] });
        let is_transposed = is_transposed && !module.has_fixed_axes;
        if self.is_listed(name, |rule| if let Rule::Reshape(ends) = rule { ends } else { &[] }) {
            module.reshape(shape, is_transposed);
        }
        if is_transposed {
            module = self.turned(module, shape).map_err(Problem::Format)?;
        }
        // Quantized groups run along the last axis, so that one must match even if its length is 1.
        let rows_fit = matches!(module.format, Format::Float(_)) || module.shape.last() == Some(&columns);
        if squeezed(&module.shape) == squeezed(shape) && rows_fit {
            return Ok(module);
        }
        Err(Problem::Shape { name: codes.name.clone(), found: module.shape, expected: shape.to_vec() })
    }

    /// A module that a `Transpose` lists. Some families have files of both kinds, so a matrix that fits only as it is stored
    /// stays so. In such a file, nothing says which way a square one lies.
    fn turned(&mut self, module: Module, shape: &[usize]) -> Result<Module, String> {
        let is_square = matches!(shape, [.., rows, columns] if rows == columns);
        let stays = !is_square && module.shape == shape;
        if is_square {
            self.turned_square = Some(module.codes.name.clone());
        } else if stays {
            self.not_turned = Some(module.codes.name.clone());
        }
        match (&self.turned_square, &self.not_turned) {
            (Some(square), Some(other)) if is_square || stays => Err(format!(
                "`{other}` is not transposed as the program expects, so the square `{square}` may lie either way"
            )),
            _ if stays => Ok(module),
            _ => module.transposed(),
        }
    }

    /// Claims all tensors of the module `name`.
    fn claim_module(&mut self, name: &str) -> Result<Parts<'a>, Problem> {
        let codes_file = CODES.iter().find_map(|suffix| self.claim(name, suffix));
        let mut side_files: Vec<(&'static str, &'a str)> = Vec::new();
        for suffix in SIDES {
            // A program may use such a name for a tensor of its own.
            let in_contract = self.contract.contains_key(format!("{name}{suffix}").as_str());
            if !in_contract && let Some(file) = self.claim(name, suffix) {
                side_files.push((suffix, file));
            }
        }
        for suffix in parts::ignored(self.scheme) {
            self.claim(name, &suffix);
        }
        let codes = match (codes_file, side_files.first()) {
            (Some(file), _) => self.stored(file)?,
            _ if self.catalog.incomplete => return Err(Problem::Unchecked),
            (None, Some(&(suffix, side))) => {
                let base = side.trim_end_matches(suffix);
                let message = format!("`{base}.weight` is missing: `{side}` is a scale without its codes");
                return Err(Problem::Format(message));
            }
            (None, None) => return Err(Problem::Missing(self.names.in_file(name))),
        };
        let mut sides = BTreeMap::new();
        for (suffix, file) in side_files {
            sides.insert(suffix, self.stored(file)?);
        }
        Ok(Parts { codes, sides, have_values: !self.catalog.lacks_values })
    }

    /// Claims a tensor, and gives its name in the file.
    fn claim(&mut self, name: &str, suffix: &str) -> Option<&'a str> {
        let (name, file) = self.names.files.get_key_value(&format!("{name}{suffix}"))?;
        self.claimed.insert(name);
        Some(file)
    }

    /// The tensor with this name in the file. A name without one belongs to a shard that could not be opened.
    fn stored(&self, file: &str) -> Result<&'a Stored, Problem> {
        self.catalog.tensors.get(file).ok_or(Problem::Unchecked)
    }

    /// Whether the last segments of `name` are among those that `endings` gives for some rule.
    fn is_listed(&self, name: &str, endings: fn(&Rule) -> &[String]) -> bool {
        self.names.rules.iter().flat_map(endings).any(|ending| ends_in(name, ending))
    }
}

/// What `stored(name)` gives a program: the shape in the file, of the tensor or of the one that it is cut from. The shape
/// is empty if the tensor's shard could not be opened.
pub(crate) fn stored_shape(names: &Names, catalog: &Catalog, name: &str) -> Option<Vec<usize>> {
    let codes_of = |name: String| CODES.iter().find_map(|suffix| names.files.get(&format!("{name}{suffix}")));
    let file = with_wholes(names.rules, name).find_map(codes_of)?;
    match catalog.tensors.get(*file) {
        Some(stored) => Some(stored.shape.clone()),
        None => Some(Vec::new()),
    }
}

/// What `differs(one, other)` gives a program: whether the file has both, with other values or other scales.
pub(crate) fn differ(names: &Names, catalog: &Catalog, one: &str, other: &str) -> bool {
    let part = |name: &str, suffix: &str| catalog.tensors.get(*names.files.get(&format!("{name}{suffix}"))?);
    let is_stored = |name: &str| CODES.iter().any(|suffix| part(name, suffix).is_some());
    let is_same = |suffix: &&str| match (part(one, suffix), part(other, suffix)) {
        (Some(own), Some(its)) => own.equals(its),
        (own, its) => own.is_none() && its.is_none(),
    };
    is_stored(one) && is_stored(other) && !CODES.iter().chain(&SIDES).all(is_same)
}
