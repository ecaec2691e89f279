//! Built-in programs, and a user's own.

use std::fs;

use crate::golden::{Case, assert_close};
use crate::support::{Scratch, files_in, fixture, hipc, program_files, workspace};

#[test]
fn every_built_in_file_is_listed_and_printed_as_it_is() {
    let listing = hipc(&["programs"]);
    let page = hipc(&["programs", "--models"]);
    for path in program_files() {
        let name = path.file_stem().unwrap().to_str().unwrap();
        listing.prints(&[&format!("\n  {name} ")]);
        page.prints(&[&format!("| [{name}](")]);
        assert_eq!(hipc(&["programs", name]).text(), fs::read_to_string(&path).unwrap());
    }
    for path in files_in(&workspace().join("programs/steps"), "ron") {
        let name = format!("steps/{}", path.file_name().unwrap().to_str().unwrap());
        listing.prints(&[&name]);
        assert_eq!(hipc(&["programs", &name]).text(), fs::read_to_string(&path).unwrap());
    }
    listing.prints(&["(dense/)", "safetensors, mlx: mixtral"]);
}

#[test]
fn the_page_of_models_is_current() {
    let printed = hipc(&["programs", "--models"]);
    let page = workspace().join("docs/models.md");
    printed.prints(&["[llama](../programs/dense/llama.ron)", "| `reformer` |"]);
    assert_eq!(fs::read_to_string(page).unwrap(), printed.text(), "write it again with `hipc programs --models`");
}

#[test]
fn an_unknown_name_lists_the_known_ones() {
    hipc(&["programs", "lama"]).refuses(&["`lama`", "llama", "gemma4"]);
    hipc(&["check", "lama"]).refuses(&["lama:", "llama", "gemma4"]);
}

#[test]
fn a_printed_program_lowers_as_the_built_in_one() {
    let scratch = Scratch::with(&[]);
    let weights = fixture("gemma4-e");
    let copy = scratch.write("copy.ron", hipc(&["programs", "gemma4"]).text());
    assert_eq!(hipc(&["tape", &copy, &weights, "--hash"]).text(), hipc(&["tape", "auto", &weights, "--hash"]).text());
}

#[test]
fn a_program_by_path_runs_its_own_step_and_library() {
    let case = Case::open("llama");
    let mut tripled = case.golden.rows("logits");
    for logit in tripled.iter_mut().flatten() {
        *logit *= 3.0;
    }
    for device in ["reference", "cpu"] {
        let found = case.logits(&fixture("own/program.ron"), &["--device", device]);
        assert_close(&found.rows("logits"), &tripled, case.limits(device), device);
    }
}
