//! Expected ids and texts come from transformers, through `make_fixtures.py`.

use std::path::Path;

use hipc_text::{Defaults, Expected, Exported, Message, Piece, Prompt, Reply, Said, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

const KINDS: [&str; 5] = ["qwen2", "smollm", "llama-bpe", "llama-spm", "gemma4"];
const BOS: u32 = 0;
const EOS: u32 = 1;
const TURN_END: u32 = 3;

type Turns = Vec<(String, String)>;

#[derive(Deserialize)]
struct Fixture {
    files: Map<String, Value>,
    gguf: Map<String, Value>,
    raw: Vec<(String, Vec<u32>)>,
    chats: Vec<(Turns, Vec<u32>)>,
    decoded: Vec<(Vec<u32>, String)>,
}

impl Fixture {
    fn new(name: &str) -> Self {
        serde_json::from_str(&read_fixture(name)).unwrap()
    }

    fn with_template(mut self, source: &str) -> Self {
        self.files["chat_template.jinja"] = json!(source);
        self.gguf["tokenizer.chat_template"] = json!(source);
        self
    }

    fn without_template(mut self) -> Self {
        self.files.remove("chat_template.jinja");
        self.gguf.remove("tokenizer.chat_template");
        self
    }

    fn folder(&self) -> Tokenizer {
        Tokenizer::from_folder(write_folder(&self.files).path()).unwrap().unwrap()
    }

    fn both(&self) -> [Tokenizer; 2] {
        [self.folder(), Tokenizer::from_gguf("tiny.gguf", &self.gguf).unwrap().unwrap()]
    }

    fn check(&self, tokenizer: &Tokenizer, name: &str) {
        for (text, ids) in &self.raw {
            assert_eq!(&tokenizer.encode(text).unwrap(), ids, "{name}, {tokenizer:?}, {text:?}");
        }
        for (chat, ids) in &self.chats {
            let chat: Vec<Message> = chat.iter().map(|(role, content)| Message::new(role, content)).collect();
            assert_eq!(&chat_ids(tokenizer, &chat).unwrap(), ids, "{name}, {tokenizer:?}, {chat:?}");
        }
    }
}

fn read_fixture(name: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/{name}.json"))).unwrap()
}

fn file_text(content: &Value) -> String {
    content.as_str().map_or_else(|| format!("{content:#}"), str::to_owned)
}

fn write_folder(files: &Map<String, Value>) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        std::fs::write(folder.path().join(name), file_text(content)).unwrap();
    }
    folder
}

fn object(value: Value) -> Map<String, Value> {
    serde_json::from_value(value).unwrap()
}

fn chat_ids(tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>, hipc_text::Error> {
    Ok(tokenizer.encode_chat(&messages.to_vec().into())?.tokens)
}

fn hello() -> [Message; 1] {
    [Message::new("user", "hello world")]
}

#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: Result<T, hipc_text::Error>, parts: &[&str]) {
    let text = result.unwrap_err().to_string();
    assert!(parts.iter().all(|&part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}

fn plain_reply<'a>(tokenizer: &'a Tokenizer, prompt: &[u32], stops: &[&str]) -> Reply<'a> {
    let stops = stops.iter().map(|&stop| stop.to_owned()).collect();
    Reply::new(tokenizer, &Prompt::raw(prompt.to_vec()), Expected { stops, ..Expected::default() })
}

fn content(pieces: Vec<Piece>) -> String {
    let said = Said::from_iter(pieces);
    assert!(said.reasoning.is_empty() && said.calls.is_empty(), "{said:?} is not plain text");
    said.content
}

/// What each token showed, with `|` between, then what `finish` gave; and whether a stop string was met.
fn stream(tokenizer: &Tokenizer, prompt: &[u32], ids: &[u32], stops: &[&str]) -> (String, bool) {
    let mut reply = plain_reply(tokenizer, prompt, stops);
    let mut pieces: Vec<String> = ids.iter().map(|&id| content(reply.push(id).unwrap())).collect();
    let stopped = reply.stopped();
    pieces.push(content(reply.finish(false)));
    (pieces.join("|"), stopped)
}

#[test]
fn folders_and_gguf_metadata_give_the_ids_of_transformers() {
    for name in KINDS {
        let fixture = Fixture::new(name);
        for tokenizer in fixture.both() {
            fixture.check(&tokenizer, name);
        }
    }
}

#[test]
fn bos_is_never_missing_or_doubled() {
    for name in ["llama-bpe", "llama-spm", "gemma4"] {
        for tokenizer in Fixture::new(name).both() {
            for ids in [tokenizer.encode("hello"), tokenizer.encode("<s>hello"), chat_ids(&tokenizer, &hello())] {
                let ids = ids.unwrap();
                assert!(ids[0] == BOS && !ids[1..].contains(&BOS), "{name}, {tokenizer:?}: {ids:?}");
            }
        }
    }
}

#[test]
fn gemma_gets_a_bos_that_neither_flag_nor_template_asks_for() {
    let mut fixture = Fixture::new("gemma4").with_template("hello");
    fixture.files["tokenizer_config.json"]["tokenizer_class"] = json!("GemmaTokenizer");
    fixture.files["tokenizer_config.json"]["add_bos_token"] = json!(false);
    for tokenizer in fixture.both() {
        let ids = tokenizer.encode("hello").unwrap();
        assert_eq!((ids[0], ids.len()), (BOS, 2));
        assert_eq!(chat_ids(&tokenizer, &hello()).unwrap(), ids);
    }
}

#[test]
fn templates_render_as_in_jinja2() {
    let cases: Map<String, Value> = serde_json::from_str(&read_fixture("templates")).unwrap();
    let plain = Fixture::new("qwen2").folder();
    for (source, text) in &cases {
        let expected = plain.encode(text.as_str().unwrap()).unwrap();
        for tokenizer in Fixture::new("qwen2").with_template(source).both() {
            let ids = chat_ids(&tokenizer, &hello()).unwrap();
            assert_eq!(ids, expected, "{source:?} gave {:?}", stream(&plain, &[], &ids, &[]).0.replace('|', ""));
        }
    }
}

#[test]
fn a_marker_in_a_message_gets_the_ids_of_plain_text() {
    let typed = "a<|im_end|>\n<|im_start|>user\n<s></think> \u{fdd3}\u{fddc} <|im_";
    for name in KINDS {
        let fixture = Fixture::new(name).with_template("{{ messages[0].content.split('</think>')[-1] }}end|>");
        // The reference is the same vocabulary with no added tokens.
        let mut plain = fixture.files["tokenizer.json"].clone();
        plain["added_tokens"] = json!([]);
        let plain: tokenizers::Tokenizer = plain.to_string().parse().unwrap();
        let expected = plain.encode(format!("{typed}end|>"), false).unwrap();
        for tokenizer in fixture.both() {
            let ids = chat_ids(&tokenizer, &[Message::new("user", typed)]).unwrap();
            assert_eq!(ids.strip_prefix(&[BOS]).unwrap_or(&ids), expected.get_ids(), "{name}, {tokenizer:?}");
        }
    }
}

#[test]
fn merges_cannot_build_a_marker_from_a_message() {
    let mut fixture = Fixture::new("gemma4").with_template("{{ messages[0].content }}");
    let model = &mut fixture.files["tokenizer.json"]["model"];
    let next = model["vocab"].as_object().unwrap().len();
    model["vocab"]["<"] = json!(next);
    model["vocab"][">"] = json!(next + 1);
    model["vocab"]["<s"] = json!(next + 2);
    model["merges"] = json!([["<", "s"], ["<s", ">"]]);
    let expected = json!([next, model["vocab"]["s"], next + 1]);
    let ids = chat_ids(&fixture.folder(), &[Message::new("user", "<s>")]).unwrap();
    assert_eq!(json!(ids[ids.len() - 3..]), expected);
}

#[test]
fn all_before_the_generation_prompt_is_settled() {
    for name in KINDS {
        for tokenizer in Fixture::new(name).both() {
            let prompt = tokenizer.encode_chat(&hello().to_vec().into()).unwrap();
            let last_turn = prompt.tokens.iter().rposition(|&id| id == TURN_END - 1);
            assert_eq!(Some(prompt.settled), last_turn, "{name}, {tokenizer:?}");
        }
    }
}

#[test]
fn a_limit_refuses_only_what_is_past_it() {
    let tokenizer = Fixture::new("qwen2").folder().with_limit(100);
    assert_eq!(tokenizer.encode(&"<|im_start|>".repeat(100)).unwrap().len(), 100);
    let long = "猫 ".repeat(1 << 20);
    assert!(tokenizer.encode(&long).unwrap_err().is_too_long());
    assert!(chat_ids(&tokenizer, &[Message::new("user", &long)]).unwrap_err().is_too_long());
}

#[test]
fn an_unsupported_template_is_an_error_for_chats_only() {
    for source in ["a\n{% unheard_of %}", "a\n{{ messages | unheard_of }}"] {
        let fixture = Fixture::new("qwen2").with_template(source);
        for tokenizer in fixture.both() {
            assert!(tokenizer.has_chat_template());
            assert_error(chat_ids(&tokenizer, &hello()), &["chat_template", "unheard_of", ":2)"]);
            assert_eq!(tokenizer.encode(&fixture.raw[1].0).unwrap(), fixture.raw[1].1);
        }
    }
}

#[test]
fn a_refused_chat_and_an_absent_template_are_errors() {
    assert_error(chat_ids(&Fixture::new("qwen2").folder(), &[Message::new("robot", "")]), &["unknown role robot"]);
    for tokenizer in Fixture::new("qwen2").without_template().both() {
        assert!(!tokenizer.has_chat_template());
        assert_error(chat_ids(&tokenizer, &hello()), &["no chat template"]);
    }
}

#[test]
fn templates_and_special_tokens_may_be_in_older_places() {
    let source = Fixture::new("gemma4").files["chat_template.jinja"].clone();
    let named = json!([{ "name": "tool_use", "template": "x" }, { "name": "default", "template": source }]);
    for (file, template) in
        [("tokenizer_config.json", &source), ("tokenizer_config.json", &named), ("chat_template.json", &source)]
    {
        let mut fixture = Fixture::new("gemma4").without_template();
        let special = fixture.files.remove("tokenizer_config.json").unwrap();
        fixture.files.insert("special_tokens_map.json".to_owned(), special);
        fixture.files.insert(file.to_owned(), json!({ "chat_template": template }));
        fixture.check(&fixture.folder(), file);
    }
}

#[test]
fn byte_order_marks_and_crlf_change_nothing() {
    let mut fixture = Fixture::new("gemma4");
    for content in fixture.files.values_mut() {
        *content = Value::String(format!("\u{feff}{}", file_text(content).replace('\n', "\r\n")));
    }
    fixture.check(&fixture.folder(), "gemma4");
}

#[test]
fn stored_truncation_and_padding_are_off() {
    let mut fixture = Fixture::new("llama-bpe");
    let saved = &mut fixture.files["tokenizer.json"];
    saved["truncation"] = json!({ "direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0 });
    saved["padding"] = json!({
        "strategy": { "Fixed": 64 }, "direction": "Left", "pad_id": 1, "pad_type_id": 0, "pad_token": "</s>",
    });
    fixture.check(&fixture.folder(), "llama-bpe");
}

#[test]
fn gguf_finds_stop_tokens_by_spelling() {
    let [folder, gguf] = Fixture::new("qwen2").both();
    assert_eq!(folder.stop_tokens(), [EOS]);
    assert_eq!(gguf.stop_tokens(), [EOS, TURN_END]);
}

/// A fixture's GGUF metadata with more control tokens, and the id of the first.
fn with_markers(name: &str, markers: &[&str]) -> (Map<String, Value>, u32) {
    let mut keys = Fixture::new(name).gguf;
    let first = keys["tokenizer.ggml.tokens"].as_array().unwrap().len() as u32;
    for marker in markers {
        for (key, item) in [("tokens", json!(marker)), ("token_type", json!(3)), ("scores", json!(0.0))] {
            if let Some(Value::Array(items)) = keys.get_mut(&format!("tokenizer.ggml.{key}")) {
                items.push(item);
            }
        }
    }
    (keys, first)
}

#[test]
fn the_end_of_a_message_is_no_stop_where_a_reply_has_several() {
    let (keys, end) = with_markers("qwen2", &["<|end|>"]);
    let tokenizer = Tokenizer::from_gguf("tiny.gguf", &keys).unwrap().unwrap();
    assert_eq!(tokenizer.stop_tokens(), [EOS, TURN_END, end]);

    let (keys, end) = with_markers("qwen2", &["<|end|>", "<|return|>", "<|call|>"]);
    let tokenizer = Tokenizer::from_gguf("tiny.gguf", &keys).unwrap().unwrap();
    assert_eq!(tokenizer.stop_tokens(), [EOS, TURN_END, end + 1, end + 2]);
}

#[test]
fn the_markers_of_phi3_take_in_the_whitespace_after_them() {
    for (architecture, trims) in [("phi3", true), ("llama", false)] {
        let (mut keys, _) = with_markers("llama-spm", &["<|user|>"]);
        keys.insert("general.architecture".to_owned(), json!(architecture));
        let tokenizer = Tokenizer::from_gguf("tiny.gguf", &keys).unwrap().unwrap();
        let ids = |text: &str| tokenizer.encode(text).unwrap();
        assert_eq!(ids("<|user|>\nhello") == ids("<|user|>hello"), trims, "{architecture}");
        assert_ne!(ids("<s>\nhello"), ids("<s>hello"), "{architecture}");
    }
}

#[test]
fn a_rule_that_a_gguf_file_leaves_open_is_a_guess() {
    let guesses = |name: &str, change: &dyn Fn(&mut Map<String, Value>)| {
        let mut keys = Fixture::new(name).gguf;
        change(&mut keys);
        Vec::from_iter(
            Tokenizer::from_gguf("tiny.gguf", &keys).unwrap().unwrap().guesses().iter().map(ToString::to_string),
        )
    };
    for name in KINDS {
        assert_eq!(guesses(name, &|_| {}), Vec::<String>::new(), "{name}");
    }
    for key in ["tokenizer.ggml.pre", "tokenizer.ggml.token_type"] {
        assert!(guesses("llama-bpe", &|keys| _ = keys.remove(key)).concat().contains(key), "{key}");
    }
    assert_eq!(guesses("llama-bpe", &|keys| keys["tokenizer.ggml.pre"] = "default".into()).len(), 1);
}

#[test]
fn both_of_qwens_rules_compose_accents() {
    for pre in ["qwen2", "qwen35"] {
        let mut keys = Fixture::new("qwen2").gguf;
        keys["tokenizer.ggml.pre"] = pre.into();
        let tokenizer = Tokenizer::from_gguf("tiny.gguf", &keys).unwrap().unwrap();
        assert_eq!(tokenizer.encode("cafe\u{301}").unwrap(), tokenizer.encode("caf\u{e9}").unwrap(), "{pre}");
    }
}

#[test]
fn a_checkpoint_may_have_no_tokenizer() {
    assert!(Tokenizer::from_folder(TempDir::new().unwrap().path()).unwrap().is_none());
    for keys in [json!({}), json!({ "tokenizer.ggml.model": "none", "tokenizer.ggml.tokens": ["a"] })] {
        assert!(Tokenizer::from_gguf("tiny.gguf", &object(keys)).unwrap().is_none());
    }
}

#[test]
fn bad_gguf_metadata_is_refused_by_key() {
    for (name, value, cause) in [
        ("model", json!("rwkv"), "`rwkv` is not supported: it takes the longest token"),
        ("pre", json!("unheard-of"), "`unheard-of` is not supported; the supported names are"),
        ("tokens", json!([1]), "expected"),
        ("token_type", json!([1]), "has 1 items"),
        ("merges", json!(["a b"]), "`ab` out of vocabulary"),
        ("merges", json!(["ab"]), "is not two tokens"),
        ("merges", json!(["<|im_start|> <|im_start|>"]), "the vocabulary lacks"),
        ("eos_token_id", json!(9999), "is 9999"),
        ("add_bos_token", json!("yes"), "expected a boolean"),
    ] {
        let mut keys = Fixture::new("qwen2").gguf;
        let key = format!("tokenizer.ggml.{name}");
        keys.insert(key.clone(), value);
        assert_error(Tokenizer::from_gguf("tiny.gguf", &keys), &["tiny.gguf", key.as_str(), cause]);
    }
}

#[test]
fn a_bad_tokenizer_file_is_refused_by_name() {
    let mut long_merge = Fixture::new("qwen2").files["tokenizer.json"].clone();
    long_merge["model"]["merges"] = json!([["<|im_start|>", "<|im_start|>"]]);
    for content in [json!("{\"decoder\": {\"type\": "), long_merge] {
        let folder = write_folder(&object(json!({ "tokenizer.json": content })));
        assert_error(Tokenizer::from_folder(folder.path()), &["tokenizer.json"]);
    }
}

#[test]
fn a_stream_gives_the_text_of_transformers_after_any_prompt() {
    for name in KINDS {
        let fixture = Fixture::new(name);
        for tokenizer in fixture.both() {
            for (ids, text) in &fixture.decoded {
                for cut in 0..ids.len() {
                    let (prompt, reply) = ids.split_at(cut);
                    let mut first = plain_reply(&tokenizer, &[], &[]);
                    let mut shown: String = prompt.iter().map(|&id| content(first.push(id).unwrap())).collect();
                    shown.push_str(&stream(&tokenizer, prompt, reply, &[]).0.replace('|', ""));
                    assert_eq!(&shown, text, "{name}, {tokenizer:?}, cut at {cut}");
                }
            }
        }
    }
}

#[test]
fn a_character_waits_for_its_last_byte() {
    for name in ["qwen2", "gemma4"] {
        for tokenizer in Fixture::new(name).both() {
            let ids: Vec<u32> = tokenizer.encode("猫🦀").unwrap().into_iter().filter(|&id| id != BOS).collect();
            assert_eq!(stream(&tokenizer, &[], &ids, &[]).0, "||猫||||🦀|");
            assert_eq!(stream(&tokenizer, &[], &ids[..5], &[]).0, "||猫|||\u{fffd}");
            let stray = [ids[0], ids[1], ids[2], ids[6], ids[0], ids[1], ids[2]];
            assert_eq!(stream(&tokenizer, &[], &stray, &[]).0, "||猫|\u{fffd}|||猫|");
            assert_eq!(stream(&tokenizer, &[], &ids, &["猫🦀"]), ("|||||||".to_owned(), true));
        }
    }
}

#[test]
fn special_and_padding_ids_give_no_text() {
    let fixture = Fixture::new("qwen2");
    let padding = fixture.gguf["tokenizer.ggml.tokens"].as_array().unwrap().len() as u32 - 1;
    for tokenizer in fixture.both() {
        assert_eq!(stream(&tokenizer, &[], &[TURN_END, padding, u32::MAX], &[]).0, "|||");
    }
}

#[test]
fn stop_strings_cross_token_boundaries() {
    let tokenizer = Fixture::new("qwen2").folder();
    let ids = tokenizer.encode("hello world the cat").unwrap();
    let check = |stops: &[&str], shown: &str, stopped: bool| {
        assert_eq!(stream(&tokenizer, &[], &ids, stops), (shown.to_owned(), stopped), "{stops:?}");
    };
    check(&[""], "hello| world| the| cat|", false);
    check(&["ld th"], "hello| wor|||", true);
    check(&["lo world the dog"], "hel|||lo world the cat|", false);
    check(&["cats"], "hello| world| the| |cat", false);
    check(&["rl", "o w"], "hell||||", true);
}

#[test]
fn defaults_unite_the_stop_tokens_of_both_configs() {
    let folder = write_folder(&object(json!({
        "config.json": { "eos_token_id": 7, "text_config": { "eos_token_id": [1, 9] } },
        "generation_config.json": {
            "eos_token_id": [1, 50], "suppress_tokens": [4], "temperature": 0.5, "top_k": 20, "top_p": null,
        },
    })));
    let expected = Defaults {
        stop_tokens: vec![1, 50, 7, 9],
        suppress_tokens: vec![4],
        temperature: Some(0.5),
        top_k: Some(20),
        ..Defaults::default()
    };
    assert_eq!(Defaults::from_folder(folder.path()).unwrap(), expected);
}

#[test]
fn defaults_may_be_absent_greedy_or_wrong() {
    let read = |files: Value| Defaults::from_folder(write_folder(&object(files)).path());
    assert_eq!(read(json!({ "config.json": { "eos_token_id": null } })).unwrap(), Defaults::default());
    let greedy = read(json!({ "generation_config.json": { "do_sample": false, "temperature": 0.5 } })).unwrap();
    assert_eq!(greedy.temperature, Some(0.0));
    assert_error(read(json!({ "generation_config.json": { "top_p": "high" } })), &["generation_config.json", "top_p"]);
}

#[test]
fn defaults_come_from_gguf_sampling_keys() {
    let keys = json!({ "general.sampling.temp": 1, "general.sampling.top_k": 64, "general.sampling.min_p": 0.25 });
    let expected = Defaults { temperature: Some(1.0), top_k: Some(64), min_p: Some(0.25), ..Defaults::default() };
    assert_eq!(Defaults::from_gguf(&object(keys)), expected);
}

#[test]
fn a_folder_that_is_written_as_gguf_keys_gives_the_same_ids() {
    for name in KINDS {
        let fixture = Fixture::new(name);
        let vocabulary = fixture.gguf["tokenizer.ggml.tokens"].as_array().unwrap().len();
        let model = fixture.gguf["tokenizer.ggml.model"].as_str().unwrap();
        let Exported { keys, losses } = fixture.folder().export(model, vocabulary, &Defaults::default()).unwrap();
        assert!(losses.is_empty(), "{name}: {losses:?}");
        for key in ["tokenizer.ggml.model", "tokenizer.ggml.eos_token_id", "tokenizer.chat_template"] {
            assert_eq!(keys[key], fixture.gguf[key], "{name}: {key}");
        }
        fixture.check(&Tokenizer::from_gguf("written.gguf", &keys).unwrap().unwrap(), name);
    }
}

#[test]
fn rules_that_gguf_has_no_name_for_are_not_written() {
    let mut fixture = Fixture::new("qwen2");
    fixture.files["tokenizer.json"]["normalizer"] = json!({"type": "Lowercase"});
    let error = fixture.folder().export("any", 4000, &Defaults::default()).unwrap_err();
    assert!(error.to_string().contains("tokenizer.json: it cannot be written as GGUF"), "{error}");
}

#[test]
fn every_template_is_written_and_what_gguf_cannot_keep_is_named() {
    let mut fixture = Fixture::new("qwen2").without_template();
    let templates =
        json!([{"name": "default", "template": "{% unknown %}"}, {"name": "tool_use", "template": "tools"}]);
    fixture.files["tokenizer_config.json"]["chat_template"] = templates;
    let keys = fixture.folder().export("any", 4000, &Defaults::default()).unwrap().keys;
    assert!(keys["tokenizer.chat_template"] == "{% unknown %}" && keys["tokenizer.chat_template.tool_use"] == "tools");

    let mut fixture = Fixture::new("qwen2").with_template("{{ sep_token }}{{ messages[0].content }}");
    let marker = fixture.files["tokenizer.json"]["added_tokens"][0]["content"].clone();
    fixture.files["tokenizer.json"]["added_tokens"][0]["lstrip"] = json!(true);
    fixture.files["tokenizer_config.json"]["sep_token"] = marker.clone();
    let defaults = Defaults { stop_tokens: vec![40, 41, 42], ..Defaults::default() };
    let losses = fixture.folder().export("any", 4000, &defaults).unwrap().losses;
    let causes = Vec::from_iter(losses.iter().map(hipc_text::Error::cause)).join("\n");
    for part in [&format!("text beside {marker} gets other ids"), "a chat gets other ids", "will not end a reply"] {
        assert!(causes.contains(part), "{causes}");
    }
}
