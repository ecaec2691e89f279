//! A container's rules, applied to tensor names. Every pattern matches whole dotted segments.

use std::collections::BTreeMap;

use hipc_ir::syntax::Rule;

use crate::catalog::Catalog;

/// What follows `prefix` in `name`, if a segment ends there.
pub(crate) fn after<'a>(name: &'a str, prefix: &str) -> Option<&'a str> {
    let rest = name.strip_prefix(prefix)?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
}

/// One pass from the left, taking the longest pattern at each segment.
fn rename<'a>(name: &str, pairs: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> String {
    let mut rest = name;
    let mut segments = Vec::new();
    while !rest.is_empty() {
        let matches =
            pairs.clone().filter(|pair| !pair.0.is_empty()).filter_map(|(from, to)| Some((to, after(rest, from)?)));
        let (segment, tail) = matches.min_by_key(|found| found.1.len()).or(rest.split_once('.')).unwrap_or((rest, ""));
        segments.extend(Some(segment).filter(|segment| !segment.is_empty()));
        rest = tail;
    }
    segments.join(".")
}

/// `name` with `from` replaced, if it has that.
pub(crate) fn replaced(name: &str, from: &str, to: &str) -> Option<String> {
    Some(rename(name, std::iter::once((from, to)))).filter(|new| new != name)
}

/// The program's name for one of a file's, or the prefix that skips it.
pub fn in_program<'a>(rules: &'a [Rule], name: &str) -> Result<String, &'a String> {
    rules.iter().try_fold(name.to_owned(), |name, rule| match rule {
        Rule::Skip(prefixes) => prefixes.iter().find(|prefix| after(&name, prefix).is_some()).map_or(Ok(name), Err),
        Rule::Rename(pairs) => Ok(rename(&name, pairs.iter().map(|pair| (pair.0.as_str(), pair.1.as_str())))),
        _ => Ok(name),
    })
}

/// Every name under which a file may hold one of the program's matrices: its own, and those of what it is cut from.
pub fn in_any_file(rules: &[Rule], name: &str) -> Vec<String> {
    let names = Names::new(rules, None);
    with_wholes(rules, name).map(|name| names.in_file(&name)).collect()
}

/// A name, and then those of the tensors that it may be cut from.
pub(crate) fn with_wholes(rules: &[Rule], name: &str) -> impl Iterator<Item = String> {
    let wholes = rules.iter().filter_map(move |rule| match rule {
        Rule::Cut { from, into } => into.iter().find_map(|part| replaced(name, part, from)),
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
    pub faults: Vec<String>,
}

impl<'a> Names<'a> {
    pub fn new(rules: &'a [Rule], catalog: Option<&'a Catalog>) -> Self {
        let mut names = Self { rules, files: BTreeMap::new(), skipped: BTreeMap::new(), faults: Vec::new() };
        for original in catalog.iter().flat_map(|catalog| catalog.tensors.keys().chain(&catalog.unchecked)) {
            match in_program(rules, original) {
                Err(prefix) => *names.skipped.entry(prefix.clone()).or_default() += 1,
                Ok(name) => match names.files.insert(name.clone(), original) {
                    Some(other) if other != original => {
                        names.faults.push(format!("`{other}` and `{original}` both become `{name}`"))
                    }
                    _ => {}
                },
            }
        }
        names
    }

    /// How the file would most likely spell a tensor that it lacks.
    pub fn in_file(&self, name: &str) -> String {
        // A tensor of another layer or expert shows the spelling.
        let is_number = |segment: &str| segment.bytes().all(|byte| byte.is_ascii_digit());
        let pattern = |name: &str| {
            name.split('.').map(|segment| if is_number(segment) { "#" } else { segment }).collect::<Vec<_>>().join(".")
        };
        let wanted = [pattern(name), pattern(&format!("{name}.weight"))];
        if let Some((_, twin)) = self.files.iter().find(|entry| wanted.contains(&pattern(entry.0))) {
            let mut numbers = name.split('.').filter(|segment| is_number(segment));
            return twin
                .split('.')
                .map(|segment| if is_number(segment) { numbers.next().unwrap_or(segment) } else { segment })
                .collect::<Vec<_>>()
                .join(".");
        }
        let name = if name.ends_with(".bias") { name.to_owned() } else { format!("{name}.weight") };
        self.rules.iter().rev().fold(name, |name, rule| {
            let Rule::Rename(pairs) = rule else { return name };
            let (dropped, kept): (Vec<_>, Vec<_>) = pairs.iter().partition(|pair| pair.1.is_empty());
            let restored = rename(&name, kept.iter().map(|pair| (pair.1.as_str(), pair.0.as_str())));
            let used = dropped
                .iter()
                .map(|pair| &pair.0)
                .filter(|prefix| self.files.values().any(|file| after(file, prefix).is_some()));
            match used.max_by_key(|prefix| prefix.len()) {
                Some(prefix) if !kept.iter().any(|pair| after(&name, &pair.1).is_some()) => {
                    format!("{prefix}.{restored}")
                }
                _ => restored,
            }
        })
    }
}
