//! GGUF tokenizers against llama.cpp's.
//!
//! The ignored tests read llama.cpp's source tree, whose folder is in `LLAMA_CPP_DIR`:
//! `cargo test -p hipc-text --test llama_cpp -- --include-ignored`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use hipc_arch::Checkpoint;
use hipc_text::Tokenizer;
use serde::Deserialize;
use serde_json::{Map, Value, json};

const KINDS: &str = include_str!("../src/kinds.json");
const SPLITS: &str = include_str!("fixtures/splits.json");
const BOS: u32 = 0;

/// What `make_splits.py` saw llama.cpp do.
#[derive(Deserialize)]
struct Splits {
    texts: Vec<String>,
    /// The texts as vocabularies spell them.
    spelled: Vec<String>,
    /// A token that no merge makes.
    whole: String,
    groups: Vec<Group>,
}

/// Names that gave the same results.
#[derive(Deserialize)]
struct Group {
    names: Vec<String>,
    bos: bool,
    whole_pieces: bool,
    /// For each text, the characters in each token. `None` where llama.cpp departs from the model's own tokenizer.
    lengths: Vec<Option<Vec<usize>>>,
}

impl Splits {
    /// Tokens and merges under which each piece of a text becomes one token.
    fn vocabulary(&self) -> (Vec<String>, Vec<String>) {
        let mut parts: BTreeSet<String> = BTreeSet::new();
        for text in &self.spelled {
            let characters: Vec<char> = text.chars().collect();
            for length in 1..=characters.len() {
                parts.extend(characters.windows(length).map(|window| window.iter().collect::<String>()));
            }
        }
        let mut merges = Vec::new();
        for part in &parts {
            for (at, _) in part.char_indices().skip(1) {
                merges.push(format!("{} {}", &part[..at], &part[at..]));
            }
        }
        parts.extend(self.whole.chars().map(String::from));
        parts.insert(self.whole.clone());
        let mut tokens = vec!["<s>".to_owned()];
        tokens.extend(parts);
        (tokens, merges)
    }
}

/// The values of `field`, which is `model` or `pre`, in the rows of `kinds.json`.
fn supported(field: &str) -> BTreeSet<String> {
    let kinds: Value = serde_json::from_str(KINDS).unwrap();
    let mut names = BTreeSet::new();
    for row in kinds["gguf"].as_array().unwrap() {
        match &row[field] {
            Value::String(name) => names.extend([name.clone()]),
            Value::Array(list) => names.extend(list.iter().map(|name| name.as_str().unwrap().to_owned())),
            _ => {}
        }
    }
    names
}

fn source_tree() -> PathBuf {
    PathBuf::from(std::env::var_os("LLAMA_CPP_DIR").expect("LLAMA_CPP_DIR names llama.cpp's source tree"))
}

fn read(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

#[test]
fn every_pre_tokenizer_cuts_text_as_in_llama_cpp() {
    let splits: Splits = serde_json::from_str(SPLITS).unwrap();
    let (tokens, merges) = splits.vocabulary();
    let mut keys = Map::new();
    keys.insert("tokenizer.ggml.model".to_owned(), json!("gpt2"));
    keys.insert("tokenizer.ggml.tokens".to_owned(), json!(tokens));
    keys.insert("tokenizer.ggml.merges".to_owned(), json!(merges));
    keys.insert("tokenizer.ggml.bos_token_id".to_owned(), json!(BOS));

    let mut untried = supported("pre");
    for group in &splits.groups {
        for name in &group.names {
            untried.remove(name);
            keys.insert("tokenizer.ggml.pre".to_owned(), json!(name));
            let tokenizer = Tokenizer::from_gguf("made-up.gguf", &keys).unwrap().unwrap();
            let pieces = |text: &str| -> Vec<String> {
                let ids = tokenizer.encode(text).unwrap();
                ids.into_iter().filter(|&id| id != BOS).map(|id| tokens[id as usize].clone()).collect()
            };
            assert_eq!(tokenizer.encode("").unwrap().contains(&BOS), group.bos, "{name}: BOS");
            assert_eq!(pieces(&splits.whole).len() == 1, group.whole_pieces, "{name}: whole pieces");
            for (text, expected) in splits.texts.iter().zip(&group.lengths) {
                let Some(expected) = expected else { continue };
                let found = pieces(text);
                let lengths: Vec<usize> = found.iter().map(|piece| piece.chars().count()).collect();
                assert_eq!(&lengths, expected, "{name} cuts {text:?} into {found:?}");
            }
        }
    }
    assert_eq!(Vec::from_iter(untried), ["default"], "run make_splits.py for the new names");
}

#[test]
#[ignore = "needs llama.cpp's source tree in LLAMA_CPP_DIR"]
fn every_name_of_llama_cpp_is_supported_or_refused_with_a_reason() {
    let source = read(&source_tree().join("src/llama-vocab.cpp"));
    let kinds: Value = serde_json::from_str(KINDS).unwrap();
    for field in ["model", "pre"] {
        let comparison = format!("tokenizer_{field} == \"");
        let names: Vec<&str> = source.split(&comparison).skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
        assert!(!names.is_empty(), "llama.cpp no longer spells it `{comparison}`");
        let known = supported(field);
        let is_known = |name: &str| {
            known.contains(name) || kinds["refused"].get(name).is_some() || matches!(name, "none" | "no_vocab")
        };
        let unknown: Vec<&str> = names.into_iter().filter(|name| !is_known(name)).collect();
        assert!(unknown.is_empty(), "kinds.json lacks these values of `tokenizer.ggml.{field}`: {unknown:?}");
    }
}

#[test]
#[ignore = "needs llama.cpp's source tree in LLAMA_CPP_DIR"]
fn the_vocabularies_of_llama_cpp_give_the_ids_of_its_cases() {
    let mut tried = 0;
    let mut faults = Vec::new();
    for entry in std::fs::read_dir(source_tree().join("models")).unwrap() {
        let path = entry.unwrap().path();
        let inputs = path.with_extension("gguf.inp");
        if !path.to_string_lossy().ends_with(".gguf") || !inputs.exists() {
            continue;
        }
        let mut keys = Checkpoint::open(&path).unwrap().keys;
        if !supported("model").contains(keys["tokenizer.ggml.model"].as_str().unwrap()) {
            continue;
        }
        // Without this key llama.cpp leaves accents apart, where hipc composes them if the model's own tokenizer does.
        keys.entry("tokenizer.ggml.normalizer.nfc").or_insert(json!(false));
        let tokenizer = Tokenizer::from_gguf(&path.to_string_lossy(), &keys).unwrap().unwrap();
        // The cases have no BOS.
        let opening = tokenizer.encode("").unwrap().len();
        let texts = read(&inputs);
        let outputs = read(&path.with_extension("gguf.out"));
        for (text, line) in texts.split("\n__ggml_vocab_test__\n").zip(outputs.lines()) {
            let expected: Vec<u32> = line.split_whitespace().map(|id| id.parse().unwrap()).collect();
            let found = tokenizer.encode(text).unwrap().split_off(opening);
            if found != expected {
                faults.push(format!("{}: {text:?} gives {found:?}, not {expected:?}", path.display()));
            }
            tried += 1;
        }
    }
    assert!(tried > 0, "there are no cases");
    assert!(faults.is_empty(), "{} of {tried} cases fail:\n{}", faults.len(), faults.join("\n"));
}
