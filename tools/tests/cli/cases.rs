//! Every case against its golden, and a case for everything that is built in.

use std::collections::BTreeSet;
use std::fs;

use crate::embed::EncoderCase;
use crate::golden::Case;
use crate::images::TowerCase;
use crate::seeded::Seeded;
use crate::spelt::Spelt;
use crate::support::{hipc, program_files, workspace};

/// What no case covers. The GGUF cases hold a draft head, but their goldens have no drafts. No file of mlx-lm's has been tried
/// with these `mlx` sections, of which Falcon-H1's only refuses.
const WITHOUT_A_GOLDEN: [&str; 4] = ["falcon-h1 in mlx", "qwen3-vl-moe in mlx", "qwen35-mtp in gguf", "qwen4 in mlx"];

/// A built-in program, as its file declares it.
struct BuiltIn {
    name: String,
    is_drafter: bool,
    is_tower: bool,
    /// The containers that have a section. Without one, `mlx` follows the rules of `safetensors`.
    containers: Vec<&'static str>,
}

fn built_in_programs() -> Vec<BuiltIn> {
    let mut programs = Vec::new();
    for path in program_files() {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let text = fs::read_to_string(&path).unwrap();
        let has_section = |section: &str| text.contains(&format!("{section}: ("));
        // A section that lists no model type says only how the family is written.
        let is_only_written =
            |kind: &str| text.split_whitespace().collect::<String>().contains(&format!("{kind}:(model_types:[],"));
        let is_read = |kind: &&str| has_section(kind) && !(*kind == "gguf" && is_only_written(kind));
        let containers = Vec::from_iter(["safetensors", "mlx", "gguf"].into_iter().filter(is_read));
        assert!(!containers.is_empty(), "no container was found in {name}");
        programs.push(BuiltIn {
            name,
            is_drafter: has_section("drafter"),
            is_tower: text.contains("encodes: Image("),
            containers,
        });
    }
    programs
}

/// The program and container that a case tests, as `qwen3 in gguf`.
fn covered_by(weights: &str, drafter: Option<&str>, programs: &[BuiltIn]) -> String {
    let check: &[&str] = &["check", "auto", weights, "--json"];
    let report = hipc(check).json();
    let container = report["container"].as_str().unwrap();
    let Some(drafter) = drafter else {
        return format!("{} in {container}", report["program"].as_str().unwrap());
    };
    // The report does not name the drafter's program, so each is tried. A case's drafter has its target's container.
    for program in programs.iter().filter(|program| program.is_drafter) {
        let options: &[&str] = &["--draft", drafter, "--draft-program", &program.name];
        if hipc(&[check, options].concat()).code == Some(0) {
            return format!("{} in {container}", program.name);
        }
    }
    panic!("no built-in drafter fits {weights}");
}

/// The same for the tower of these weights.
fn tower_covered_by(weights: &str, programs: &[BuiltIn]) -> String {
    let towers = programs.iter().filter(|program| program.is_tower);
    let mut checks = towers.map(|program| hipc(&["check", &program.name, weights, "--json"]));
    let report = checks.find(|check| check.code == Some(0)).expect("a built-in tower fits").json();
    format!("{} in {}", report["program"].as_str().unwrap(), report["container"].as_str().unwrap())
}

#[test]
fn reference_matches_every_golden() {
    for case in Case::without_drafters() {
        case.assert_matches("auto", "reference");
    }
}

#[test]
fn cpu_matches_every_golden() {
    for case in Case::without_drafters() {
        case.assert_matches("auto", "cpu");
    }
}

#[test]
fn every_built_in_program_has_a_case_in_each_of_its_containers() {
    let programs = built_in_programs();
    let mut covered = BTreeSet::new();
    for case in Case::all() {
        covered.insert(covered_by(&case.weights, case.drafter.as_deref(), &programs));
    }
    for case in Seeded::all() {
        covered.insert(covered_by(case.weights.root(), None, &programs));
    }
    for spelt in Spelt::all() {
        covered.insert(covered_by(spelt.weights.root(), None, &programs));
    }
    for case in EncoderCase::all() {
        covered.insert(covered_by(&case.weights, None, &programs));
    }
    for case in TowerCase::all() {
        covered.insert(tower_covered_by(&case.weights, &programs));
    }
    let tried_in_mlx = Vec::from_iter(covered.iter().filter_map(|pair| pair.strip_suffix(" in mlx")));
    let claimed: Vec<String> =
        serde_json::from_slice(&fs::read(workspace().join("programs/tried-in-mlx.json")).unwrap()).unwrap();
    assert_eq!(claimed, tried_in_mlx, "programs/tried-in-mlx.json must list the programs that have a case in MLX");
    let mut uncovered = Vec::new();
    for program in &programs {
        for container in &program.containers {
            let pair = format!("{} in {container}", program.name);
            if !covered.contains(&pair) {
                uncovered.push(pair);
            }
        }
    }
    uncovered.sort();
    assert_eq!(uncovered, WITHOUT_A_GOLDEN, "docs/contributing.md says how to add a case");
}
