//! Chats that have images. `make_inputs.py` took the expected ids from transformers.

use std::collections::BTreeMap;

use hipc_text::{Call, Chat, ImagePart, ImageSpelling, Message, Prompt, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

/// The token of a row in the fixtures.
const ROW: u32 = 1;
/// One that no vocabulary here has.
const FOREIGN: u32 = 9000;

const EACH: &str = "{% for m in messages %}[{{ m.role }}]";
const PARTS: &str = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' if p.type }}{% endfor %}";
const END: &str = "{% endfor %}{% if add_generation_prompt %}[go]{% endif %}";

/// Each is a role and a text, in which `@` is an image.
type Turns = Vec<(String, String)>;

/// A tokenizer, a template that reads only lists of parts, and the ids of some chats.
#[derive(Deserialize)]
struct Fixture {
    file: Value,
    template: String,
    chats: Vec<(Turns, Vec<u32>)>,
}

fn fixtures() -> BTreeMap<String, Fixture> {
    serde_json::from_str(include_str!("fixtures/images.json")).unwrap()
}

fn load(file: &Value, template: &str) -> Tokenizer {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    Tokenizer::from_folder(folder.path()).unwrap().unwrap()
}

/// A tokenizer whose template writes this for each message's content.
fn writing(content: &str) -> Tokenizer {
    load(&fixtures()["bytes"].file, &format!("{EACH}{content}{END}"))
}

/// Content that may be a string or parts.
fn either() -> String {
    format!("{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{PARTS}{{% endif %}}")
}

fn message(role: &str, text: &str) -> Message {
    let images = text.match_indices('@').enumerate().map(|(before, (at, _))| at - before).collect();
    Message { images, ..Message::new(role, &text.replace('@', "")) }
}

/// `spell` is given the number of each image, from 1.
fn illustrated(messages: Vec<Message>, spell: impl Fn(usize) -> Vec<ImagePart>) -> Chat {
    let count = messages.iter().map(|message| message.images.len()).sum();
    let images = (1..=count).map(|number| ImageSpelling { marker: "<image>".to_owned(), parts: spell(number) });
    Chat { images: images.collect(), ..messages.into() }
}

/// A chat whose nth image is n rows.
fn talk(turns: &[(&str, &str)]) -> Chat {
    let messages = turns.iter().map(|(role, text)| message(role, text)).collect();
    illustrated(messages, |count| vec![ImagePart::Rows { count, token: FOREIGN }])
}

/// The text of a prompt, with `#` for each row.
fn shown(tokenizer: &Tokenizer, prompt: &Prompt) -> String {
    let stretches = prompt.tokens.split(|&id| id == FOREIGN);
    Vec::from_iter(stretches.map(|ids| tokenizer.decode(ids).unwrap())).join("#")
}

fn text(tokenizer: &Tokenizer, chat: &Chat) -> String {
    shown(tokenizer, &tokenizer.encode_chat(chat).unwrap())
}

#[test]
fn images_get_the_ids_of_transformers() {
    let words = |text: &str| ImagePart::Text(text.to_owned());
    let rows = |count| ImagePart::Rows { count, token: ROW };
    for (name, fixture) in fixtures() {
        let tokenizer = load(&fixture.file, &fixture.template);
        for (turns, expected) in fixture.chats {
            let messages = turns.iter().map(|(role, text)| message(role, text)).collect();
            let chat = illustrated(messages, |n| vec![words("\n<s>"), rows(n), words("\n"), rows(1), words("\n\n")]);
            let prompt = tokenizer.encode_chat(&chat).unwrap();
            assert_eq!(prompt.tokens, expected, "{name}, {turns:?}");
            let positions = Vec::from_iter((0..expected.len()).filter(|&at| expected[at] == ROW));
            assert_eq!(Vec::from_iter(prompt.image_rows.iter().cloned().flatten()), positions);
            assert_eq!(prompt.image_rows.len(), 2 * chat.images.len());
            assert!(tokenizer.decode(&expected[prompt.settled..]).unwrap().starts_with("<|im_start|>assistant"));
        }
    }
}

#[test]
fn content_is_parts_only_where_the_chat_or_the_template_needs_that() {
    let plain = talk(&[("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "R")]);
    let pictured = talk(&[("system", "S"), ("user", "Q@"), ("assistant", "A"), ("user", "R")]);
    let telling = writing(&format!("{{{{ '' if m.content is string else '*' }}}}{}", either()));
    assert_eq!(text(&telling, &plain), "[system]S[user]Q[assistant]A[user]R[go]");
    assert_eq!(text(&telling, &pictured), "[system]*S[user]*Q#[assistant]*A[user]*R[go]");

    let only_users =
        |user: &str| format!("{{% if m.role == 'user' %}}{user}{{% else %}}{{{{ m.content }}}}{{% endif %}}");
    for content in [PARTS.to_owned(), only_users(PARTS), only_users(&either())] {
        let tokenizer = writing(&content);
        assert_eq!(text(&tokenizer, &plain), "[system]S[user]Q[assistant]A[user]R[go]", "{content}");
        assert_eq!(text(&tokenizer, &pictured), "[system]S[user]Q#[assistant]A[user]R[go]", "{content}");
    }
}

#[test]
fn a_typed_marker_is_text() {
    let chat = talk(&[("user", "<image>\u{fdd3}@<ima@ge></s>"), ("assistant", "<image>"), ("user", "<ima")]);
    let tokenizer = writing(&format!("{}ge>", either()));
    let prompt = tokenizer.encode_chat(&chat).unwrap();
    let expected = "[user]<image>\u{fdd3}#<ima##ge></s>ge>[assistant]<image>ge>[user]<image>[go]";
    assert_eq!(shown(&tokenizer, &prompt), expected);
    assert!(!prompt.tokens.contains(&ROW));
}

#[test]
fn a_last_message_with_images_is_continued_and_not_settled() {
    let tokenizer = writing(&format!("{}<|im_end|>", either()));
    for (last, ending) in [("It is ", "It is "), ("@It is", "##It is"), ("It is@", "It is##")] {
        let chat = Chat { continues: true, ..talk(&[("user", "@Q"), ("assistant", last)]) };
        let mut prompt = tokenizer.encode_chat(&chat).unwrap();
        assert_eq!(shown(&tokenizer, &prompt), format!("[user]#Q<|im_end|>[assistant]{ending}"));
        prompt.tokens.truncate(prompt.settled);
        assert_eq!(shown(&tokenizer, &prompt), "[user]#Q<|im_end|>");
    }
}

#[test]
fn images_keep_their_places_in_messages_that_are_joined() {
    let strict = "{{ raise_exception('no') if m.role != 'user' or not loop.first }}";
    let chat = talk(&[("system", "é@"), ("user", "@"), ("user", "a@b"), ("tool", "c@")]);
    let tokenizer = writing(&format!("{strict}{}", either()));
    let expected = "[user]é#\n\n##\n\na###b\n\n<tool_response>\nc####\n</tool_response>[go]";
    assert_eq!(text(&tokenizer, &chat), expected);
}

#[test]
fn results_with_images_keep_their_order_when_calls_are_parted() {
    let calls = "{% if m.tool_calls %}<tool_call>{{ m.tool_calls[0].function | tojson }}</tool_call>{% endif %}";
    let tokenizer = writing(&format!("{}{calls}", either()));
    let mut chat = talk(&[("user", "Q"), ("assistant", ""), ("tool", "g@"), ("tool", "f@")]);
    let call = |name: &str| (name.to_owned(), Call { name: name.to_owned(), arguments: Map::new() });
    chat.messages[1].calls = vec![call("f"), call("g")];
    chat.messages[2].call_id = Some("g".to_owned());
    chat.messages[3].call_id = Some("f".to_owned());
    let turn =
        |name: &str| format!(r#"[assistant]<tool_call>{{"name": {}, "arguments": {{}}}}</tool_call>"#, json!(name));
    assert_eq!(text(&tokenizer, &chat), format!("[user]Q{}[tool]g#{}[tool]f##[go]", turn("g"), turn("f")));
}

#[test]
fn rows_count_towards_the_limit() {
    let with_rows = |count| illustrated(vec![message("user", "@")], |_| vec![ImagePart::Rows { count, token: ROW }]);
    let tokenizer = writing(&either()).with_limit(100);
    assert!(tokenizer.encode_chat(&with_rows(50)).is_ok());
    assert!(tokenizer.encode_chat(&with_rows(101)).unwrap_err().is_too_long());
    assert!(tokenizer.encode_whole_chat(&with_rows(101)).is_ok());
    assert!(tokenizer.encode_whole_chat(&with_rows(usize::MAX)).unwrap_err().is_too_long());
    let long = talk(&[("user", &format!("@{}", "猫 ".repeat(1 << 16)))]);
    assert!(tokenizer.encode_chat(&long).unwrap_err().is_too_long());
}

#[test]
fn images_that_do_not_match_their_markers_are_errors() {
    let refusal = |content: &str, change: &dyn Fn(&mut Chat)| {
        let mut chat = talk(&[("user", "é@a@")]);
        change(&mut chat);
        writing(content).encode_chat(&chat).unwrap_err().to_string()
    };
    for (found, wanted) in [
        (refusal("{{ m.content }}", &|_| {}), "has 2 image(s), but its template writes the marker `<image>` 0 time(s)"),
        (refusal(&format!("<image>{PARTS}"), &|_| {}), "`<image>` 3 time(s)"),
        (refusal(PARTS, &|chat| chat.images.clear()), "have 2 image(s), but 0 are spelled"),
        (refusal(PARTS, &|chat| chat.images[0].marker.clear()), "marker of an image is empty"),
        (refusal(PARTS, &|chat| chat.messages[0].images = vec![1, 2]), "stand at [1, 2]"),
        (refusal(PARTS, &|chat| chat.messages[0].images = vec![3, 2]), "stand at [3, 2]"),
        (refusal(PARTS, &|chat| chat.messages[0].images = vec![2, 4]), "stand at [2, 4]"),
    ] {
        assert!(found.contains(wanted), "{found}");
    }
}
