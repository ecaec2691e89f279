//! Promises that the project makes about its own files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{Scratch, hipc, workspace};

/// The files under `folder` with one of these endings, but for tests, build outputs and hidden folders.
fn files(folder: &Path, endings: &[&str]) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_string_lossy().into_owned();
        if name.starts_with('.') || name == "tests" || name == "target" {
            continue;
        }
        if path.is_dir() {
            found.extend(files(&path, endings));
        } else if endings.iter().any(|&ending| name.ends_with(ending)) {
            found.push(path);
        }
    }
    found
}

#[test]
fn every_whole_program_in_the_docs_is_well_formed() {
    let mut pages = files(&workspace().join("docs"), &[".md"]);
    pages.push(workspace().join("README.md"));
    let scratch = Scratch::with(&[]);
    let mut checked = 0;
    for page in pages {
        let text = fs::read_to_string(&page).unwrap();
        let blocks = text.split("```ron").skip(1).map(|rest| rest.split_once("```").unwrap().0.trim_start());
        for block in blocks.filter(|block| block.starts_with("Program(")) {
            let name = format!("{}.ron", page.file_name().unwrap().to_string_lossy());
            hipc(&["check", &scratch.write(&name, block)]).prints(&["ok"]);
            checked += 1;
        }
    }
    assert!(checked > 0, "the docs show no whole program");
}

#[test]
fn no_source_names_a_model() {
    // Whole spellings, because ignoring case would find a model in cuBLAS's `GemmAlgo`.
    let names = "gemma Gemma GEMMA qwen Qwen QWEN llama Llama LLaMA LLAMA deepseek Deepseek DeepSeek DEEPSEEK";
    let sources = files(workspace(), &[".rs", ".cu", ".cuh", ".h"]);
    assert!(sources.iter().any(|path| path.ends_with("tools/src/main.rs")));
    for path in sources {
        let text = fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for name in names.split(' ') {
            assert!(!code.contains(name), "{} names {name}", path.display());
        }
    }
}

/// The names that follow `crate::` in a source file: `a` of `crate::a::b`, and `a` and `c` of `crate::{a::b, c}`.
fn names_from_the_root(code: &str) -> Vec<&str> {
    let first_word = |text: &'_ str| text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        let items =
            path.strip_prefix('{').map_or(vec![path], |list| list.split(';').next().unwrap().split(',').collect());
        names.extend(items.into_iter().map(str::trim).map(|item| &item[..first_word(item)]));
    }
    names
}

/// For each top-level module of a crate, the other ones that it uses, directly or through the root's `pub use`.
fn imports(source: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let exports: Vec<&str> = root.split("pub use ").skip(1).map(|rest| rest.split(';').next().unwrap()).collect();
    let module_of = |name: &str| {
        let is_in = |export: &&&str| export.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name);
        let is_module = root.contains(&format!("mod {name};"));
        let exporter = exports.iter().find(is_in).map(|export| export.split("::").next().unwrap());
        if is_module { Some(name.to_owned()) } else { exporter.map(str::to_owned) }
    };
    let mut imports = BTreeMap::<String, BTreeSet<String>>::new();
    for path in files(source, &[".rs"]) {
        let top = path.strip_prefix(source).unwrap().iter().next().unwrap();
        let module = top.to_str().unwrap().trim_end_matches(".rs");
        let text = fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let code: String = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        let used = names_from_the_root(&code).into_iter().filter_map(module_of).filter(|used| used != module);
        imports.entry(module.to_owned()).or_default().extend(used);
    }
    imports
}

#[test]
fn the_modules_of_ir_and_arch_import_in_no_circle() {
    for source in ["ir/src", "arch/src"] {
        let mut left = imports(&workspace().join(source));
        assert!(left.values().filter(|used| !used.is_empty()).count() > 5, "{source}: {left:?}");
        while let Some((lowest, _)) = left.iter().find(|(_, used)| used.iter().all(|name| !left.contains_key(name))) {
            left.remove(&lowest.clone());
        }
        assert!(left.is_empty(), "there is a circle among these modules of {source}: {left:#?}");
    }
}

#[test]
fn the_runtime_has_no_command_line_and_prints_nothing() {
    let runtime = workspace().join("tools/runtime");
    for path in files(&runtime, &[".rs", ".toml"]) {
        let text = fs::read_to_string(&path).unwrap();
        for word in ["clap", "indicatif", "hipc-cli", "stdout()", "stderr()"] {
            assert!(!text.contains(word), "{} has `{word}`", path.display());
        }
    }
}
