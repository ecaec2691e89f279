//! Promises that the project makes about its own files.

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
