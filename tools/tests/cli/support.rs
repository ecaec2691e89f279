//! Calling the binary, and files to call it on.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

const TEMPORARY: &str = env!("CARGO_TARGET_TMPDIR");

pub fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Token ids as `--tokens` takes them.
pub fn list(ids: &[u32]) -> String {
    ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

pub fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

pub fn hipc(words: &[&str]) -> Outcome {
    hipc_reading(words, b"")
}

/// The GPU of every test: `emulated`, or with `HIPC_TEST_GPU=cuda` the real driver's. A test fails if that is absent.
pub fn gpu() -> &'static str {
    match std::env::var("HIPC_TEST_GPU").as_deref() {
        Err(_) | Ok("emulated") => "emulated",
        Ok("cuda") => "cuda",
        Ok(other) => panic!("HIPC_TEST_GPU is `{other}`, and must be `emulated` or `cuda`"),
    }
}

pub fn hipc_reading(words: &[&str], input: &[u8]) -> Outcome {
    // The stand-in driver runs only the kernels that were compiled under it.
    let cache = std::env::var("STANDIN_CACHE").unwrap_or(format!("{TEMPORARY}/cache"));
    call(&cache, words, input)
}

pub fn hipc_caching_in(cache: &str, words: &[&str]) -> Outcome {
    call(cache, words, b"")
}

fn call(cache: &str, words: &[&str], input: &[u8]) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hipc"));
    command.env("XDG_CACHE_HOME", cache).env("HF_HOME", format!("{TEMPORARY}/hub")).env("HF_HUB_OFFLINE", "1");
    finish(command, words, input)
}

/// Calls the binary with these variables as its whole environment.
#[cfg(feature = "hub")]
pub fn hipc_with_only(variables: &[(&str, &str)], words: &[&str]) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hipc"));
    command.env_clear().envs(variables.iter().copied());
    finish(command, words, b"")
}

fn finish(mut command: Command, words: &[&str], input: &[u8]) -> Outcome {
    command.args(words).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // A command that reads no input may have ended already.
    _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    Outcome {
        line: format!("hipc {}", words.join(" ")),
        code: output.status.code(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

#[must_use]
pub struct Outcome {
    line: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// What a call that must succeed printed.
    #[track_caller]
    pub fn text(&self) -> String {
        assert_eq!(self.code, Some(0), "{}\n{}", self.line, self.stderr);
        self.stdout.clone()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    pub fn prints(&self, parts: &[&str]) {
        self.holds(&self.text(), parts);
    }

    /// A success, with every one of `parts` on stderr.
    #[track_caller]
    pub fn warns(&self, parts: &[&str]) {
        assert_eq!(self.code, Some(0), "{}\n{}", self.line, self.stderr);
        self.holds(&self.stderr, parts);
    }

    /// A fault in the input: status 1, no result, and a message with every one of `parts`.
    #[track_caller]
    pub fn refuses(&self, parts: &[&str]) {
        assert_eq!(self.code, Some(1), "{}\n{}", self.line, self.stderr);
        assert_eq!(self.stdout, "", "{}", self.line);
        assert!(!self.stderr.contains("panicked"), "{}\n{}", self.line, self.stderr);
        self.holds(&self.stderr, parts);
    }

    #[track_caller]
    fn holds(&self, text: &str, parts: &[&str]) {
        for part in parts {
            assert!(text.contains(*part), "{}\ndoes not say {part:?}:\n{text}", self.line);
        }
    }
}

/// A folder that lasts as long as one test.
pub struct Scratch(TempDir);

impl Scratch {
    /// Holds the files of the named fixture folders, side by side.
    pub fn with(fixtures: &[&str]) -> Self {
        fs::create_dir_all(TEMPORARY).unwrap();
        let scratch = Self(tempfile::tempdir_in(TEMPORARY).unwrap());
        for entry in fixtures.iter().flat_map(|name| fs::read_dir(fixture(name)).unwrap()) {
            let entry = entry.unwrap();
            scratch.write(entry.file_name().to_str().unwrap(), fs::read(entry.path()).unwrap());
        }
        scratch
    }

    pub fn root(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.root())
    }

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.root()).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    /// Gives the file's path.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    #[track_caller]
    pub fn replace(&self, name: &str, old: &str, new: &str) {
        let text = fs::read_to_string(self.path(name)).unwrap();
        assert!(text.contains(old), "{name} has no {old:?}");
        self.write(name, text.replace(old, new));
    }

    pub fn set_config(&self, key: &str, value: Value) {
        let mut config: Value = serde_json::from_slice(&fs::read(self.path("config.json")).unwrap()).unwrap();
        config[key] = value;
        self.write("config.json", config.to_string());
    }

    /// Makes the last element of a BF16 tensor of a sharded checkpoint NaN.
    pub fn plant_nan(&self, tensor: &str) {
        self.plant(tensor, 0x7fc0);
    }

    /// The same with any bits.
    pub fn plant(&self, tensor: &str, bits: u16) {
        let index = fs::read(self.path("model.safetensors.index.json")).unwrap();
        let index: Value = serde_json::from_slice(&index).unwrap();
        let shard = index["weight_map"][tensor].as_str().unwrap();
        let mut bytes = fs::read(self.path(shard)).unwrap();
        let (header, start) = header(&bytes);
        let end = start + header[tensor]["data_offsets"][1].as_u64().unwrap() as usize;
        bytes[end - 2..end].copy_from_slice(&bits.to_le_bytes());
        self.write(shard, bytes);
    }
}

/// A safetensors file's header, and where its data starts.
pub fn header(bytes: &[u8]) -> (Value, usize) {
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    (serde_json::from_slice(&bytes[8..start]).unwrap(), start)
}

/// A safetensors file with this header and data.
pub fn tensor_file(header: &Value, data: &[u8]) -> Vec<u8> {
    let text = header.to_string();
    [&(text.len() as u64).to_le_bytes(), text.as_bytes(), data].concat()
}

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The files of the built-in programs, which lie in the folders of `programs` other than that of the libraries.
pub fn program_files() -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(workspace().join("programs")).unwrap() {
        let folder = entry.unwrap().path();
        if folder.is_dir() && !folder.ends_with("steps") {
            files.extend(files_in(&folder, "ron"));
        }
    }
    assert!(!files.is_empty());
    files.sort();
    files
}

/// The files directly in `folder` that have this extension, sorted.
pub fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|path| path.extension().is_some_and(|found| found == extension));
    files.sort();
    files
}
