//! The fixtures' expected values, and the distance from them.

use std::fs;
use std::path::PathBuf;

use safetensors::{Dtype, SafeTensors};

use crate::support::{Scratch, header, hipc, list, workspace};

/// Each folder under these that has a `golden.safetensors` is a case.
const CASE_ROOTS: [&str; 2] = ["tools/tests/fixtures", "programs/cases/models"];

/// A few cases of different kinds, for the tests that need not try every one.
pub const CASES: [&str; 6] = ["llama", "gemma4-e", "gemma4-moe", "qwen3-moe", "gguf-llama-q8_0", "mlx-gemma4-e-4bit"];

/// The relative error of the median row and of the worst, for an executor that rounds nothing.
pub const F32_LIMITS: (f64, f64) = (1e-4, 1e-3);

/// A safetensors file.
#[derive(PartialEq)]
pub struct Tensors(Vec<u8>);

impl Tensors {
    pub fn read(path: &str) -> Self {
        Self(fs::read(path).unwrap())
    }

    pub fn names(&self) -> Vec<String> {
        let (header, _) = header(&self.0);
        let mut names: Vec<String> = header.as_object().unwrap().keys().cloned().collect();
        names.retain(|name| name != "__metadata__");
        names.sort();
        names
    }

    pub fn shape(&self, name: &str) -> Vec<usize> {
        let file = SafeTensors::deserialize(&self.0).unwrap();
        file.tensor(name).unwrap().shape().to_vec()
    }

    /// The vectors along an F32 tensor's last axis.
    pub fn rows(&self, name: &str) -> Vec<Vec<f64>> {
        let file = SafeTensors::deserialize(&self.0).unwrap();
        let tensor = file.tensor(name).unwrap();
        assert_eq!(tensor.dtype(), Dtype::F32, "{name}");
        let width = *tensor.shape().last().unwrap();
        let (words, _) = tensor.data().as_chunks::<4>();
        let values: Vec<f64> = words.iter().map(|word| f64::from(f32::from_le_bytes(*word))).collect();
        values.chunks(width).map(<[f64]>::to_vec).collect()
    }

    pub fn ids(&self, name: &str) -> Vec<u32> {
        let file = SafeTensors::deserialize(&self.0).unwrap();
        let tensor = file.tensor(name).unwrap();
        let (words, _) = tensor.data().as_chunks::<8>();
        words.iter().map(|word| u32::try_from(i64::from_le_bytes(*word)).unwrap()).collect()
    }

    /// An entry of the metadata.
    pub fn note(&self, key: &str) -> Option<String> {
        header(&self.0).0["__metadata__"][key].as_str().map(str::to_owned)
    }
}

/// The folders of all cases, in a fixed order.
fn case_folders() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for root in CASE_ROOTS {
        for entry in fs::read_dir(workspace().join(root)).unwrap() {
            let folder = entry.unwrap().path();
            if folder.join("golden.safetensors").exists() {
                folders.push(folder);
            }
        }
    }
    folders.sort();
    folders
}

/// A checkpoint, and what transformers computes from it.
pub struct Case {
    pub weights: String,
    /// What `--draft` takes. A case with a drafter has golden drafts in place of golden logits.
    pub drafter: Option<String>,
    pub golden: Tensors,
}

impl Case {
    pub fn open(name: &str) -> Self {
        let folder = case_folders().into_iter().find(|folder| folder.ends_with(name));
        let folder = folder.unwrap_or_else(|| panic!("there is no case named {name}"));
        Self::read(folder.to_str().unwrap())
    }

    pub fn all() -> Vec<Self> {
        case_folders().iter().map(|folder| Self::read(folder.to_str().unwrap())).collect()
    }

    pub fn without_drafters() -> Vec<Self> {
        Self::all().into_iter().filter(|case| case.drafter.is_none()).collect()
    }

    fn read(folder: &str) -> Self {
        let golden = Tensors::read(&format!("{folder}/golden.safetensors"));
        let weights = match golden.note("weights") {
            Some(file) => format!("{folder}/{file}"),
            None => folder.to_owned(),
        };
        let drafter = match golden.note("draft").as_deref() {
            None => None,
            Some("mtp") => Some(String::from("mtp")),
            Some(inner) => Some(format!("{folder}/{inner}")),
        };
        Self { weights, drafter, golden }
    }

    /// Holds a plain run to the golden, and one that keeps each layer's residual, since that takes another tape.
    pub fn assert_matches(&self, program: &str, device: &str) {
        let found = self.logits(program, &["--device", device]);
        let what = format!("{} with {program} on {device}", self.weights);
        assert_close(&found.rows("logits"), &self.golden.rows("logits"), self.limits(device), &what);
        self.assert_matches_with_residuals(program, device);
    }

    pub fn assert_matches_with_residuals(&self, program: &str, device: &str) {
        let found = self.logits(program, &["--device", device, "--hidden"]);
        // Most quantized cases' goldens have logits alone.
        for tensor in self.golden.names() {
            if tensor.starts_with("hidden.") || tensor == "logits" {
                let what = format!("{tensor} of {} with {program} on {device}, with --hidden", self.weights);
                assert_close(&found.rows(&tensor), &self.golden.rows(&tensor), self.limits(device), &what);
            }
        }
    }

    /// What `hipc logits` writes for the golden's tokens.
    pub fn logits(&self, program: &str, options: &[&str]) -> Tensors {
        self.logits_of(&self.golden.ids("tokens"), program, options)
    }

    pub fn logits_of(&self, tokens: &[u32], program: &str, options: &[&str]) -> Tensors {
        let scratch = Scratch::with(&[]);
        let out = scratch.path("out.safetensors");
        let tokens = list(tokens);
        let words: &[&str] = &["logits", program, &self.weights, "--tokens", &tokens, "--out", &out];
        assert_eq!(hipc(&[words, options].concat()).text(), "");
        Tensors::read(&out)
    }

    pub fn limits(&self, device: &str) -> (f64, f64) {
        if device == "reference" {
            return F32_LIMITS;
        }
        // The CPU rounds the inputs of quantized matmuls to int8, and only a quantized case has limits for that.
        let limits = match self.golden.note("limit.int8") {
            Some(limits) if device == "cpu" => limits,
            _ => self.golden.note("limit.bf16").unwrap(),
        };
        let (median, worst) = limits.split_once(',').unwrap();
        (median.parse().unwrap(), worst.parse().unwrap())
    }
}

/// The relative L2 error of the median row and of the worst.
pub fn errors(found: &[Vec<f64>], expected: &[Vec<f64>]) -> (f64, f64) {
    assert_eq!((found.len(), found[0].len()), (expected.len(), expected[0].len()));
    let mut errors = Vec::new();
    for (found, expected) in found.iter().zip(expected) {
        let distance: f64 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        let size: f64 = expected.iter().map(|b| b.powi(2)).sum();
        assert!(distance.is_finite());
        errors.push((distance / size).sqrt());
    }
    errors.sort_by(f64::total_cmp);
    (errors[errors.len() / 2], errors[errors.len() - 1])
}

#[track_caller]
pub fn assert_close(found: &[Vec<f64>], expected: &[Vec<f64>], limits: (f64, f64), what: &str) {
    let (median, worst) = errors(found, expected);
    assert!(median <= limits.0 && worst <= limits.1, "{what} is off by ({median:e}, {worst:e}), past {limits:?}");
}
