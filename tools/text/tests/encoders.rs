//! The inputs of encoders, from folders and from GGUF metadata. `make_inputs.py` took the expected ids from transformers.

use hipc_text::{Defaults, Encoded, Length, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

const FIXTURES: &str = include_str!("fixtures/encoders.json");
const NAMES: [&str; 7] = ["bert", "bert-cased", "xlm-roberta", "roberta", "modern-bert", "gemma", "qwen"];
const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";

/// A text, as a string and how often it is repeated.
type Repeated = (String, usize);

/// What every tokenizer was given.
#[derive(Deserialize)]
struct Input {
    text: Repeated,
    pair: Option<Repeated>,
    most: usize,
}

/// One tokenizer in both forms, and what it gave for each input.
#[derive(Deserialize)]
struct Fixture {
    file: Value,
    gguf: Map<String, Value>,
    cases: Vec<Encoded>,
}

fn part<T: serde::de::DeserializeOwned>(name: &str) -> T {
    serde_json::from_value(serde_json::from_str::<Value>(FIXTURES).unwrap()[name].take()).unwrap()
}

impl Fixture {
    fn folder(&self) -> Result<Tokenizer, hipc_text::Error> {
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("tokenizer.json"), self.file.to_string()).unwrap();
        Tokenizer::from_folder(folder.path()).map(Option::unwrap)
    }

    fn gguf(&self) -> Result<Tokenizer, hipc_text::Error> {
        Tokenizer::from_gguf("tiny.gguf", &self.gguf).map(Option::unwrap)
    }

    fn without(mut self, names: &[&str]) -> Self {
        for name in names {
            self.gguf.remove(&format!("tokenizer.ggml.{name}")).unwrap();
        }
        self
    }

    fn check(&self, tokenizer: &Tokenizer, name: &str) {
        let inputs: Vec<Input> = part("inputs");
        assert_eq!(inputs.len(), self.cases.len());
        for (at, (input, expected)) in inputs.iter().zip(&self.cases).enumerate() {
            let text = input.text.0.repeat(input.text.1);
            let pair = input.pair.as_ref().map(|(pair, times)| pair.repeat(*times));
            let found = tokenizer.encode_input(&text, pair.as_deref(), cut_to(input.most)).unwrap();
            assert_eq!(&found, expected, "{name}, {tokenizer:?}, input {at}");
        }
    }
}

fn fixture(name: &str) -> Fixture {
    part(name)
}

fn cut_to(most: usize) -> Length {
    Length { most, cuts: true }
}

fn within(most: usize) -> Length {
    Length { most, cuts: false }
}

#[test]
fn folders_and_gguf_metadata_give_the_inputs_of_transformers() {
    for name in NAMES {
        let fixture = fixture(name);
        fixture.check(&fixture.folder().unwrap(), name);
        fixture.check(&fixture.gguf().unwrap(), name);
    }
}

#[test]
fn older_gguf_files_that_lack_keys_give_the_same() {
    let switches = ["normalizer.lowercase", "add_bos_token", "add_eos_token", "add_sep_token"];
    let ids = ["bos_token_id", "eos_token_id", "seperator_token_id", "unknown_token_id"];
    for (name, lacking) in [
        ("bert", &switches[..]),
        ("bert", &ids),
        ("bert-cased", &switches),
        ("xlm-roberta", &["add_eos_token", "add_sep_token"]),
        ("roberta", &["add_sep_token"]),
    ] {
        let fixture = fixture(name).without(lacking);
        fixture.check(&fixture.gguf().unwrap(), name);
    }
}

#[test]
fn an_architecture_may_decide_how_texts_are_paired() {
    let mut fixture = fixture("modern-bert");
    fixture.gguf["tokenizer.ggml.pre"] = json!("olmo");
    fixture.gguf.insert("general.architecture".to_owned(), json!("modern-bert"));
    fixture.check(&fixture.gguf().unwrap(), "olmo");
}

#[test]
fn a_folder_that_is_written_as_gguf_keys_keeps_its_closing_token() {
    let fixture = fixture("qwen");
    let defaults = Defaults { stop_tokens: vec![3], ..Defaults::default() };
    let keys = fixture.folder().unwrap().export("any", 400, &defaults).unwrap().keys;
    fixture.check(&Tokenizer::from_gguf("written.gguf", &keys).unwrap().unwrap(), "qwen");
}

#[test]
fn a_prompt_gets_no_closing_token() {
    assert_eq!(fixture("qwen").gguf().unwrap().encode("hello").unwrap().len(), 1);
    assert_eq!(fixture("gemma").gguf().unwrap().encode("").unwrap(), [0]);
}

#[test]
fn a_long_input_that_may_not_be_cut_is_refused_with_its_count() {
    let tokenizer = fixture("bert").folder().unwrap();
    assert_eq!(tokenizer.encode_input("the cat", Some("hello"), within(6)).unwrap().tokens.len(), 6);
    let error = tokenizer.encode_input("the cat", Some("hello"), within(5)).unwrap_err();
    assert!(error.is_too_long());
    assert_eq!(error.cause(), "it has 6 tokens, and the limit is 5 tokens");
    assert!(tokenizer.encode_input("", Some(""), cut_to(2)).unwrap_err().is_too_long());
    assert_eq!(tokenizer.encode_input("the cat", None, within(usize::MAX)).unwrap().tokens.len(), 4);
}

#[test]
fn only_the_start_of_a_huge_text_is_read() {
    // With no token for it, an unknown character is an error wherever it is read.
    let mut fixture = fixture("bert");
    fixture.file["model"]["unk_token"] = json!("absent");
    let tokenizer = fixture.folder().unwrap();
    assert!(!tokenizer.encode_input("🦀", None, within(8)).unwrap_err().is_too_long());
    for filler in ["the cat ", "        "] {
        let huge = filler.repeat(1 << 22) + "🦀";
        let expected = tokenizer.encode_input(&filler.repeat(9), None, cut_to(8)).unwrap();
        assert_eq!(tokenizer.encode_input(&huge, None, cut_to(8)).unwrap(), expected);
        assert!(tokenizer.encode_input("a", Some(&huge), within(8)).unwrap_err().is_too_long());
    }
}

#[test]
fn an_input_with_no_tokens_is_an_error() {
    let tokenizer = fixture("qwen").without(&["add_eos_token"]).gguf().unwrap();
    assert_eq!(tokenizer.encode_input("", None, cut_to(8)).unwrap_err().cause(), "it has no tokens");
}

#[test]
fn a_post_processor_that_names_an_absent_token_is_refused() {
    let mut fixture = fixture("bert");
    fixture.file["post_processor"]["pair"][0]["SpecialToken"]["id"] = json!("absent");
    assert!(fixture.folder().unwrap_err().to_string().contains("tokenizer.json"));
}

#[test]
fn missing_parts_of_a_gguf_vocabulary_are_named() {
    let error = fixture("xlm-roberta").without(&["scores"]).gguf().unwrap_err();
    assert!(error.cause().contains("`tokenizer.ggml.scores`: is missing"), "{error}");
    let mut fixture = fixture("bert").without(&["bos_token_id"]);
    fixture.gguf["tokenizer.ggml.tokens"][2] = json!("[other]");
    assert!(fixture.gguf().unwrap_err().cause().contains("no token is spelled `[CLS]`"));
}

#[test]
fn a_damaged_table_of_replacements_is_refused_or_harmless() {
    let mut fixture = fixture("xlm-roberta");
    let whole = fixture.gguf[CHARSMAP].as_array().unwrap().clone();
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for round in 0..500 {
        let mut table = whole.clone();
        if round % 10 == 0 {
            table.truncate(random.usize(1..whole.len()));
        }
        for _ in 0..round % 4 {
            let at = random.usize(..table.len());
            table[at] = json!(random.u8(..));
        }
        fixture.gguf[CHARSMAP] = table.into();
        match fixture.gguf() {
            Ok(tokenizer) => _ = tokenizer.encode_input("\tcafe\u{301} 猫\nﬁ\u{200b}", None, cut_to(99)).unwrap(),
            Err(error) => {
                assert!(error.cause().contains(CHARSMAP), "{error}");
                refused += 1;
            }
        }
    }
    assert!(refused > 0);
}
