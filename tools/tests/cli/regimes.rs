//! RoPE scalings that have two regimes. The seeded cases hold the short one to transformers, and these hold the long one to the
//! short one of a config that has the long one's frequencies.

use std::fs;

use serde_json::{Value, json};

use crate::seeded::Seeded;
use crate::support::{hipc, list};

fn config(case: &Seeded) -> Value {
    serde_json::from_slice(&fs::read(case.weights.path("config.json")).unwrap()).unwrap()
}

fn logits(case: &Seeded, options: &[&str]) -> Vec<f64> {
    case.logits(&[&["--device", "reference"], options].concat()).unwrap().rows("logits").concat()
}

fn largest_difference(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

#[test]
fn longrope_is_short_and_ends_at_the_original_context_unless_more_is_asked_for() {
    let case = Seeded::build("phi3.longrope");
    let mut table = config(&case)["rope_parameters"].clone();
    let original = table["original_max_position_embeddings"].as_u64().unwrap() as usize;
    let short = logits(&case, &[]);
    assert_eq!(logits(&case, &["--context", &original.to_string()]), short);
    let long = logits(&case, &["--context", &(original + 1).to_string()]);
    assert!(largest_difference(&long, &short) > 0.01);

    let too_many = list(&vec![5; original + 1]);
    let limit = format!("context of {original}");
    hipc(&["run", "auto", case.weights.root(), "--tokens", &too_many]).refuses(&[&limit, "a longer --context"]);

    let hash = |options: &[&str]| hipc(&[&["tape", "auto", case.weights.root(), "--hash"], options].concat()).text();
    assert_ne!(hash(&["--context", &(original + 1).to_string()]), hash(&[]));

    table["short_factor"] = table["long_factor"].clone();
    case.weights.set_config("rope_parameters", table);
    assert_eq!(logits(&case, &[]), long);
}

#[test]
fn dynamic_ntk_takes_the_base_for_the_context_that_is_asked_for() {
    let case = Seeded::build("llama.dynamic");
    let config = config(&case);
    let number = |value: &Value| value.as_f64().unwrap();
    let own = number(&config["max_position_embeddings"]);
    let stretched = logits(&case, &["--context", &(3.0 * own).to_string()]);
    assert!(largest_difference(&stretched, &logits(&case, &[])) > 0.01);

    let factor = number(&config["rope_parameters"]["factor"]);
    let width = number(&config["head_dim"]);
    let theta =
        number(&config["rope_parameters"]["rope_theta"]) * (3.0 * factor - (factor - 1.0)).powf(width / (width - 2.0));
    case.weights.set_config("rope_parameters", json!({"rope_type": "default", "rope_theta": theta}));
    assert!(largest_difference(&stretched, &logits(&case, &[])) < 1e-4);
}

#[test]
fn a_table_of_positions_that_starts_at_an_offset_limits_the_context() {
    let case = Seeded::build("opt");
    let positions = config(&case)["max_position_embeddings"].as_u64().unwrap();
    let refusal = case.logits(&["--context", &(positions + 1).to_string()]).err().unwrap();
    assert!(refusal.contains(&format!("table of {positions} positions")), "{refusal}");
}
