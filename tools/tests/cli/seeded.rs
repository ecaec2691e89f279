//! Every seeded case against transformers. Their weights follow from their names, as `programs/cases/seed.py` describes.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde_json::{Map, Value, json};

use crate::golden::{F32_LIMITS, Tensors};
use crate::support::{Scratch, files_in, hipc, ids, list, tensor_file, workspace};

/// On a rounding executor, the median row and the worst may be off by these multiples of the case's noise.
const HEADROOM: (f64, f64) = (3.0, 8.0);
const LEAST_NOISE: f64 = 0.005;
/// Rounding can flip a top-k, and later rows inherit the change. The median of such a case has more headroom.
const FLIP_HEADROOM: f64 = 5.0;
/// In such a case, one row in so many may be off by any amount.
const EXCUSED_SHARE: usize = 3;

/// The mean and the deviation of a sum of four 16-bit numbers.
const SUM_MEAN: f64 = 131_070.0;
const SUM_DEVIATION: f64 = 37_837.0;

fn folder() -> PathBuf {
    workspace().join("programs/cases/seeded")
}

/// A case, with its checkpoint in a folder that lasts as long as this value.
pub struct Seeded {
    pub name: String,
    pub weights: Scratch,
    pub tokens: Vec<u32>,
    case: Value,
}

impl Seeded {
    /// A name is a model type, or `<type>.<variant>`.
    pub fn build(name: &str) -> Self {
        let text = fs::read(folder().join(format!("{name}.json")));
        let text = text.unwrap_or_else(|_| panic!("there is no seeded case named {name}"));
        let case: Value = serde_json::from_slice(&text).unwrap();
        let weights = Scratch::with(&[]);
        weights.write("config.json", case["config"].to_string());
        weights.write("model.safetensors", checkpoint(&case));
        Self { name: name.to_owned(), weights, tokens: ids(&case["tokens"]), case }
    }

    /// Builds each case in its turn.
    pub fn all() -> impl Iterator<Item = Self> {
        let files = files_in(&folder(), "json");
        assert!(!files.is_empty());
        files.into_iter().map(|file| Self::build(file.file_stem().unwrap().to_str().unwrap()))
    }

    /// What `hipc logits` writes for the case's tokens, or its complaint.
    pub fn logits(&self, options: &[&str]) -> Result<Tensors, String> {
        let scratch = Scratch::with(&[]);
        let out = scratch.path("out.safetensors");
        let tokens = list(&self.tokens);
        let words: &[&str] = &["logits", "auto", self.weights.root(), "--tokens", &tokens, "--out", &out];
        let outcome = hipc(&[words, options].concat());
        if outcome.code == Some(0) { Ok(Tensors::read(&out)) } else { Err(outcome.stderr) }
    }

    /// Holds the logits that `device` gave to those of transformers.
    pub fn compare(&self, found: &Tensors, device: &str) -> Result<(), String> {
        let shape = found.shape("logits");
        let expected = [self.tokens.len(), self.case["width"].as_u64().unwrap() as usize];
        if shape != expected {
            return Err(format!("the logits are {shape:?}, not {expected:?}"));
        }
        let rows = found.rows("logits");
        if !rows.iter().flatten().all(|logit| logit.is_finite()) {
            return Err(String::from("the logits are not finite"));
        }
        let errors = self.sorted_errors(&rows);
        let (limits, excused) = self.limits(device, errors.len());
        let median = errors[errors.len() / 2];
        let worst = errors[errors.len() - 1 - excused];
        if median > limits.0 || worst > limits.1 {
            return Err(format!("the logits are off by ({median:.1e}, {worst:.1e}), past {limits:.4?}"));
        }
        Ok(())
    }

    /// The relative L2 error of each row that the case keeps, over the columns that it keeps.
    fn sorted_errors(&self, rows: &[Vec<f64>]) -> Vec<f64> {
        let kept: BTreeMap<usize, Vec<f64>> = serde_json::from_value(self.case["logits"].clone()).unwrap();
        let mut errors = Vec::new();
        for (row, expected) in kept {
            let width = rows[row].len();
            let found = (0..expected.len()).map(|index| rows[row][(row + index * width / expected.len()) % width]);
            let distance: f64 = found.zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let size: f64 = expected.iter().map(|b| b.powi(2)).sum();
            errors.push((distance / size).sqrt());
        }
        errors.sort_by(f64::total_cmp);
        errors
    }

    /// The limits for the median row and for the worst, and how many of the `rows` are excused from the second.
    fn limits(&self, device: &str, rows: usize) -> ((f64, f64), usize) {
        if device == "reference" {
            return (F32_LIMITS, 0);
        }
        let noise = self.case["noise"].as_f64().unwrap().max(LEAST_NOISE);
        if self.case["top_k"].as_bool().unwrap() {
            return ((FLIP_HEADROOM * noise, HEADROOM.1 * noise), rows / EXCUSED_SHARE);
        }
        ((HEADROOM.0 * noise, HEADROOM.1 * noise), 0)
    }
}

/// The bytes of a case's safetensors file.
fn checkpoint(case: &Value) -> Vec<u8> {
    let mut header = Map::new();
    let mut data: Vec<u8> = Vec::new();
    let mut add = |name: String, dtype: &str, shape: &[usize], bytes: Vec<u8>| {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(name, json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets }));
        data.extend(bytes);
    };
    for (name, entry) in case["stored"].as_object().unwrap() {
        let (dtype, shape, values): (String, Vec<usize>, Vec<Value>) = serde_json::from_value(entry.clone()).unwrap();
        let bytes: Vec<u8> = match dtype.as_str() {
            "I64" => values.iter().flat_map(|value| value.as_i64().unwrap().to_le_bytes()).collect(),
            "F32" => values.iter().flat_map(|value| (value.as_f64().unwrap() as f32).to_le_bytes()).collect(),
            other => panic!("{name} is stored as {other}"),
        };
        add(name.clone(), &dtype, &shape, bytes);
    }
    for (pattern, entry) in case["drawn"].as_object().unwrap() {
        let (shape, mean, deviation): (Vec<usize>, f64, f64) = serde_json::from_value(entry.clone()).unwrap();
        let count: usize = shape.iter().product();
        for name in expand(pattern) {
            let values = noise(&name).take(count).map(|unit| (mean + deviation * unit) as f32);
            let bytes: Vec<u8> = values.flat_map(|value| bf16(value).to_le_bytes()).collect();
            add(name, "BF16", &shape, bytes);
        }
    }
    tensor_file(&Value::Object(header), &data)
}

/// The names that a pattern such as `layers.{0,2}.weight` stands for.
pub fn expand(pattern: &str) -> Vec<String> {
    let Some((before, rest)) = pattern.split_once('{') else {
        return vec![pattern.to_owned()];
    };
    let (numbers, after) = rest.split_once('}').unwrap();
    numbers.split(',').flat_map(|number| expand(&format!("{before}{number}{after}"))).collect()
}

/// Nearly normal values. Each sums the four quarters of one output of SplitMix64, seeded with the name's FNV-1a hash.
fn noise(name: &str) -> impl Iterator<Item = f64> + use<> {
    let mut state: u64 = 0xcbf2_9ce4_8422_2325;
    for byte in name.bytes() {
        state = (state ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    }
    std::iter::repeat_with(move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = state;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^= bits >> 31;
        let sum: u64 = (0..4_u32).map(|quarter| (bits >> (16 * quarter)) & 0xffff).sum();
        (sum as f64 - SUM_MEAN) / SUM_DEVIATION
    })
}

/// The nearest BF16 number to a finite one, with ties to even.
fn bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    ((bits + 0x7fff + ((bits >> 16) & 1)) >> 16) as u16
}

/// Tries every case before it fails, so that one family's fault does not hide another's.
#[track_caller]
pub fn assert_every_case(check: impl Fn(&Seeded) -> Result<(), String>) {
    let mut faults = Vec::new();
    for case in Seeded::all() {
        if let Err(fault) = check(&case) {
            faults.push(format!("{}: {fault}", case.name));
        }
    }
    assert!(faults.is_empty(), "{} seeded cases fail:\n{}", faults.len(), faults.join("\n"));
}

#[test]
fn no_case_gets_a_warning() {
    assert_every_case(|case| {
        let outcome = hipc(&["check", "auto", case.weights.root()]);
        if outcome.code == Some(0) && outcome.stderr.is_empty() { Ok(()) } else { Err(outcome.stderr) }
    });
}

#[test]
fn reference_matches_every_case() {
    assert_every_case(|case| case.compare(&case.logits(&["--device", "reference"])?, "reference"));
}

#[test]
fn cpu_matches_every_case_in_a_prefill() {
    assert_every_case(|case| case.compare(&case.logits(&["--device", "cpu"])?, "cpu"));
}

#[test]
fn cpu_matches_every_case_with_the_same_bits_for_one_row_and_for_five() {
    assert_every_case(|case| {
        let one = case.logits(&["--device", "cpu", "--rows", "1"])?;
        let five = case.logits(&["--device", "cpu", "--rows", "5"])?;
        if one != five {
            return Err(String::from("--rows 1 and --rows 5 give different bits"));
        }
        case.compare(&one, "cpu")
    });
}

#[test]
fn a_small_change_to_the_model_fails_its_case() {
    let case = Seeded::build("llama");
    case.weights.set_config("rms_norm_eps", json!(0.0101));
    let found = case.logits(&["--device", "reference"]).unwrap();
    assert!(case.compare(&found, "reference").is_err());
}
