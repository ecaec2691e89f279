//! A container's rules, applied to tensor names. Every pattern matches whole dotted segments.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};

use hipc_ir::syntax::Rule;

use crate::catalog::Catalog;
use crate::known::is_bare_in_gguf;
use crate::module::parts::with_dotted_suffix;

/// What follows `prefix` in `name`, if a segment ends there.
pub(crate) fn after<'a>(name: &'a str, prefix: &str) -> Option<&'a str> {
    let rest = name.strip_prefix(prefix)?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
}

/// Whether `name` starts with the whole segments of `prefix`.
pub(crate) fn has_prefix(name: &str, prefix: &str) -> bool {
    after(name, prefix).is_some()
}

/// Replaces patterns in `name`, given as (from, to). It goes once from the left, and takes the longest pattern at each
/// segment. An empty replacement drops its segments.
fn rename<'a>(name: &str, pairs: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> String {
    let mut rest = name;
    let mut segments = Vec::new();
    while !rest.is_empty() {
        let patterns = pairs.clone().filter(|(from, _)| !from.is_empty());
        let matches = patterns.filter_map(|(from, to)| Some((to, after(rest, from)?)));
        let longest = matches.min_by_key(|(_, tail)| tail.len());
        let unchanged = rest.split_once('.').unwrap_or((rest, ""));
        let (segment, tail) = longest.unwrap_or(unchanged);
        if !segment.is_empty() {
            segments.push(segment);
        }
        rest = tail;
    }
    segments.join(".")
}

/// `name` with `from` replaced, if it has that.
pub(crate) fn replaced(name: &str, from: &str, to: &str) -> Option<String> {
    let new = rename(name, std::iter::once((from, to)));
    if new == name { None } else { Some(new) }
}

/// The program's name for one of a file's, or the prefix that skips it.
pub fn in_program<'a>(rules: &'a [Rule], name: &str) -> Result<String, &'a String> {
    let mut name = name.to_owned();
    for rule in rules {
        match rule {
            Rule::Skip(prefixes) => {
                if let Some(prefix) = prefixes.iter().find(|prefix| has_prefix(&name, prefix)) {
                    return Err(prefix);
                }
            }
            Rule::Rename(pairs) => name = rename(&name, pairs.iter().map(|(from, to)| (from.as_str(), to.as_str()))),
            _ => {}
        }
    }
    Ok(name)
}

/// Every name under which a file may hold one of the program's matrices: its own, and those of what it is cut from.
pub fn in_any_file(rules: &[Rule], name: &str) -> Vec<String> {
    let names = Names::new(rules, None);
    with_wholes(rules, name).map(|name| names.in_file(&name)).collect()
}

/// The name under which a GGUF file with these rules holds one of the program's tensors, if it can hold it alone. Of several
/// spellings, it is the first that the rules list.
pub(crate) fn in_gguf(rules: &[Rule], name: &str) -> Option<String> {
    let pairs = rules.iter().flat_map(|rule| if let Rule::Rename(pairs) = rule { &pairs[..] } else { &[] });
    let spelt = rename(name, pairs.map(|(from, to)| (to.as_str(), from.as_str())));
    let is_read_so = in_program(rules, &spelt).is_ok_and(|read| read == name);
    is_read_so.then(|| if is_bare_in_gguf(&spelt) { spelt } else { format!("{spelt}.weight") })
}

/// The names of the parts that a rule cuts a tensor of this name into, if one does.
pub fn parts(rules: &[Rule], name: &str) -> Option<Vec<String>> {
    rules.iter().find_map(|rule| match rule {
        Rule::Cut { from, into, .. } => into.iter().map(|part| replaced(name, from, part)).collect(),
        _ => None,
    })
}

/// A name, and then those of the tensors that it may be cut from.
pub(crate) fn with_wholes(rules: &[Rule], name: &str) -> impl Iterator<Item = String> {
    let wholes = rules.iter().filter_map(move |rule| match rule {
        Rule::Cut { from, into, .. } => into.iter().find_map(|part| replaced(name, part, from)),
        _ => None,
    });
    std::iter::once(name.to_owned()).chain(wholes)
}

/// A checkpoint's tensors under the program's names.
pub(crate) struct Names<'a> {
    pub rules: &'a [Rule],
    /// From the program's name to the file's.
    pub files: BTreeMap<String, &'a str>,
    /// For each skipped prefix, how many tensors have it.
    pub skipped: BTreeMap<String, usize>,
    /// One line for each two tensors that the rules give the same name.
    pub faults: Vec<String>,
    /// Made when the first tensor is found missing.
    spellings: OnceCell<Spellings>,
}

/// How a file spells its tensors. Those that differ only in a layer's or an expert's number count as one.
struct Spellings {
    /// From the program's name, with `#` for its numbers, to the first such name in the file.
    twins: HashMap<String, String>,
    /// For each rule, those names as it finds them.
    before_rules: Vec<Vec<String>>,
}

impl<'a> Names<'a> {
    pub fn new(rules: &'a [Rule], catalog: Option<&'a Catalog>) -> Self {
        let mut names = Self {
            rules,
            files: BTreeMap::new(),
            skipped: BTreeMap::new(),
            faults: Vec::new(),
            spellings: OnceCell::new(),
        };
        if let Some(catalog) = catalog {
            for original in catalog.tensors.keys().chain(&catalog.unchecked) {
                names.add(original, catalog);
            }
        }
        names
    }

    /// Enters the tensor that the file calls `original`, or counts it as skipped. No rule applies to an extra one.
    fn add(&mut self, original: &'a str, catalog: &Catalog) {
        let rules = if catalog.extra.contains(original) { &[] } else { self.rules };
        let is_quantized =
            |name: &str| catalog.tensors.get(name).is_some_and(|stored| stored.element.float().is_none());
        let dotted = with_dotted_suffix(original, is_quantized);
        let name = match in_program(rules, dotted.as_deref().unwrap_or(original)) {
            Ok(name) => name,
            Err(prefix) => {
                *self.skipped.entry(prefix.clone()).or_default() += 1;
                return;
            }
        };
        if let Some(other) = self.files.insert(name.clone(), original)
            && other != original
        {
            self.faults.push(format!("`{other}` and `{original}` both become `{name}`"));
        }
    }

    /// How the file would most likely spell a tensor that it lacks.
    pub fn in_file(&self, name: &str) -> String {
        if let Some(twin) = self.twin(name) {
            return renumbered(twin, name);
        }
        let mut name = if name.ends_with(".bias") { name.to_owned() } else { format!("{name}.weight") };
        // A rule that renames a segment to itself says that tensors which start so have no prefix.
        let is_bare = |pairs: &[(String, String)]| pairs.iter().any(|(from, to)| from == to && has_prefix(&name, to));
        let is_bare = self.rules.iter().any(|rule| matches!(rule, Rule::Rename(pairs) if is_bare(pairs)));
        for (at, rule) in self.rules.iter().enumerate().rev() {
            if let Rule::Rename(pairs) = rule {
                name = undo_rename(&name, pairs, &self.spellings().before_rules[at], is_bare);
            }
        }
        name
    }

    /// The file's name for the same tensor of another layer or expert, which shows the spelling.
    fn twin(&self, name: &str) -> Option<&str> {
        let twins = &self.spellings().twins;
        twins.get(&without_numbers(name)).or(twins.get(&without_numbers(&format!("{name}.weight")))).map(String::as_str)
    }

    fn spellings(&self) -> &Spellings {
        self.spellings.get_or_init(|| {
            let mut twins = HashMap::new();
            for (name, &file) in &self.files {
                twins.entry(without_numbers(name)).or_insert_with(|| file.to_owned());
            }
            let before =
                |at: usize| twins.values().filter_map(|file| in_program(&self.rules[..at], file).ok()).collect();
            let before_rules = (0..self.rules.len()).map(before).collect();
            Spellings { twins, before_rules }
        })
    }
}

/// What `name` was before a `Rename` with these pairs, which found the file's `others` so. A prefix that the rule drops leaves
/// no trace, so a name that starts with none of the replacements gets the longest such prefix that the others have, unless it
/// `is_bare`.
fn undo_rename(name: &str, pairs: &[(String, String)], others: &[String], is_bare: bool) -> String {
    // A rule that renames none of the file's tensors is for another spelling than this file's.
    let is_used = |(from, _): &(String, String)| others.iter().any(|other| replaced(other, from, "").is_some());
    if !others.is_empty() && !pairs.iter().any(is_used) {
        return name.to_owned();
    }
    let (dropped, kept): (Vec<_>, Vec<_>) = pairs.iter().partition(|(_, to)| to.is_empty());
    // Of several spellings that become one, the file's own comes first.
    let by_use = kept.iter().filter(|pair| is_used(pair)).chain(&kept).map(|(from, to)| (to.as_str(), from.as_str()));
    let restored = rename(name, Vec::from_iter(by_use).into_iter());
    if is_bare || kept.iter().any(|(_, to)| has_prefix(name, to)) {
        return restored;
    }
    let prefixes = dropped.iter().map(|(from, _)| from.as_str());
    let used = prefixes.filter(|prefix| others.iter().any(|other| has_prefix(other, prefix)));
    match used.max_by_key(|prefix| prefix.len()) {
        Some(prefix) => format!("{prefix}.{restored}"),
        None => restored,
    }
}

fn is_number(segment: &str) -> bool {
    segment.bytes().all(|byte| byte.is_ascii_digit())
}

/// `name` with `#` for each segment that is a number.
fn without_numbers(name: &str) -> String {
    let segments: Vec<_> = name.split('.').map(|segment| if is_number(segment) { "#" } else { segment }).collect();
    segments.join(".")
}

/// `twin` with the numbers of `name` in place of its own, in order.
fn renumbered(twin: &str, name: &str) -> String {
    let mut numbers = name.split('.').filter(|segment| is_number(segment));
    let mut segments = Vec::new();
    for segment in twin.split('.') {
        if is_number(segment) {
            segments.push(numbers.next().unwrap_or(segment));
        } else {
            segments.push(segment);
        }
    }
    segments.join(".")
}
