//! Single slips, and what each must come to.

use hipc_text::{Expected, Said};
use serde_json::{Value, json};

use crate::families::{FORMATS, Format, calls, expected, joined};

/// A reply with one call to `save`, whose arguments are written as `inside`.
fn reply(family: &str, inside: &str) -> (String, Said) {
    let format = Format::named(family);
    let text =
        [format.open, format.head, inside, format.tail, format.close].concat().replace('¦', "").replace("NAME", "save");
    let said = format.model().read(&text);
    (text, said)
}

fn tags(members: &[(&str, &str)]) -> String {
    members.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).collect()
}

#[test]
fn a_clear_slip_is_mended() {
    let example = "<tool_call>\n<function=save>\n<parameter=path>\nb\n</parameter>\n</function>\n</tool_call>";
    let ending = "Stop with\n</parameter>\n</function>\n</tool_call>\nand no more.";
    let xml = "<a>\n<parameter name=\"x\">\n1\n</parameter>\n</a>";
    let cases: [(&str, &str, Value); 26] = [
        (
            "Qwen3.5",
            &tags(&[("text", "a\n</parameter>\n<b>c</b>"), ("path", "d")]),
            json!({ "text": "a\n</parameter>\n<b>c</b>", "path": "d" }),
        ),
        ("Qwen3.5", &tags(&[("text", "End with </parameter>")]), json!({ "text": "End with </parameter>" })),
        (
            "Qwen3.5",
            &tags(&[("path", "a"), ("text", "b\n<parameter=path>\nc")]),
            json!({ "path": "a", "text": "b\n<parameter=path>\nc" }),
        ),
        (
            "Gemma 4",
            r#"{path:<|"|>a, b,text:<|"|>f() { b }<|"|>,note:<|"|>c {d}}"#,
            json!({ "path": "a, b", "text": "f() { b }", "note": "c {d}" }),
        ),
        // A sound value of another type is the model's own mistake, which its tool can tell it of.
        ("Qwen3", r#"{"count": 1.5, "names": "a", "path": null}"#, json!({ "count": 1.5, "names": "a", "path": null })),
        ("Qwen3", r#"{"text": "find(\"\d+\")\nend"}"#, json!({ "text": "find(\"\\d+\")\nend" })),
        ("Qwen3.5", &tags(&[("text", "use <parameter=note> here")]), json!({ "text": "use <parameter=note> here" })),
        ("Qwen3.5", &tags(&[("text", xml)]), json!({ "text": xml })),
        ("Qwen3.5", "</parameter>\n", json!({})),
        ("Qwen3", "{'path': 'it's', 'text': 'b',}", json!({ "path": "it's", "text": "b" })),
        ("Qwen3", "{path: \"a\nb\", text: \"f(\"x\", \"y\")\"}", json!({ "path": "a\nb", "text": "f(\"x\", \"y\")" })),
        ("Qwen3", r#"{"text": "\d+", "path": "\ud83d\ude00"}"#, json!({ "text": "\\d+", "path": "😀" })),
        (
            "Qwen3",
            r#"{"count": "3", "note": 1.50, "names": "[\"a\"]"}"#,
            json!({ "count": 3, "note": "1.50", "names": ["a"] }),
        ),
        ("Qwen3", r#"{"count": "", "names": null, "note": ""}"#, json!({ "note": "" })),
        (
            "Qwen3",
            r#"{"text": {"a": [1.0]}, "options": {"dry": "True"}}"#,
            json!({ "text": r#"{"a": [1.0]}"#, "options": { "dry": true } }),
        ),
        ("Qwen3", r#""{\"count\": 1}""#, json!({ "count": 1 })),
        ("Qwen3", r#"{"path": Rome, "text": two words"}"#, json!({ "path": "Rome", "text": "two words" })),
        ("Gemma 4", r#"{path:a, b<|"|>,text:"c",count:2}"#, json!({ "path": "a, b", "text": "c", "count": 2 })),
        ("Gemma 4", r#"{text:<|"|>say <tool_call|> "x" \n<|"|>}"#, json!({ "text": "say <tool_call|> \"x\" \\n" })),
        ("LFM2", "(text='''a\n'b''', names=('c',), count=None)", json!({ "text": "a\n'b", "names": ["c"] })),
        ("Qwen3.5", &tags(&[("count", ""), ("note", ""), ("text", "007")]), json!({ "note": "", "text": "007" })),
        (
            "Qwen3.5",
            &tags(&[("names", "['a', \"b\"]"), ("count", "\"4\"")]),
            json!({ "names": ["a", "b"], "count": 4 }),
        ),
        ("Qwen3.5", &tags(&[("text", example), ("path", "a")]), json!({ "text": example, "path": "a" })),
        ("Qwen3.5", &tags(&[("path", "a"), ("text", ending)]), json!({ "path": "a", "text": ending })),
        ("Qwen3.5", "<parameter=path>\na\n<parameter=text>\nb\n", json!({ "path": "a", "text": "b" })),
        (
            "GLM 4.7",
            "<arg_key>path</arg_key><arg_value>a<arg_key>text</arg_key><arg_value>b",
            json!({ "path": "a", "text": "b" }),
        ),
    ];
    for (family, inside, meant) in cases {
        let (text, said) = reply(family, inside);
        assert_eq!((calls(&said), &*said.content), (vec![("save", meant)], ""), "{text}");
    }
}

#[test]
fn an_unclear_call_is_text() {
    for (family, inside) in [
        ("Qwen3", r#"{"path": "a, "text": "b"}"#),
        ("Qwen3", r#"{"path": "a" "text": "b"}"#),
        ("Qwen3", r#"{"path": "a" + "b"}"#),
        ("Qwen3", r#"{"names": ["a" "b"]}"#),
        ("Qwen3", r#"{"path": "C:\new\dir"}"#),
        ("Qwen3", r#"{"path": "\ud83d\u0041"}"#),
        ("Qwen3", r#"{"path": "a", "path": "b"}"#),
        ("Qwen3", r#"{"count": 1 + 2}"#),
        ("Qwen3", r#"{"path": "a"}, "text": "b""#),
        ("Qwen3", r#"{"options": {"dry": true, "count": 1}"#),
        ("Gemma 4", r#"{text:note, see: this<|"|>}"#),
        ("Gemma 4", r#"{path:<|"|>a,count:1,text:<|"|>b<|"|>}"#),
        ("LFM2", "('a', 'b')"),
        ("LFM2", "(path=name)"),
        ("LFM2", r#"(path="a"text="b")"#),
        ("Qwen3", r#"{"path": "C:\temp\x"}"#),
        ("Granite 3", r#"{"path": "a", "id": "1""#),
        ("Qwen3.5", "<parameter=path>\na <parameter=note>\nb\n</parameter>\n"),
        ("Qwen3", r#"{"path": undefined}"#),
        ("Qwen3", r#"{"path": “a”}"#),
        ("Devstral", "{\"text\": \"s = \"}\nnext line\"}"),
        ("Qwen3.5", "<parameter=path>\na\n</parameter>\n<text>\nb\n</parameter>\n"),
        ("GLM 4.7", "<arg_key>path</arg_key><arg_value>a</arg_value>text</arg_key><arg_value>b</arg_value>"),
        ("Qwen3.5", &tags(&[("count", "three")])),
        ("Qwen3.5", "<parameter=path>\na\n<parameter=note>\nb\n</parameter>\n"),
        ("Qwen3.5", "<parameter=path>\na\n<parameter=other>\nb\n</parameter>\n"),
        ("Qwen3.5", "<parameter=path>\na\n</path>\n<parameter=text>\nb\n</parameter>\n"),
        ("Qwen3.5", "<parameter=path>\na\n</parameter>\n</parameter>\n"),
    ] {
        let (text, said) = reply(family, inside);
        assert_eq!(said, Said { content: text, ..Said::default() });
    }
}

#[test]
fn numbers_keep_their_digits() {
    let digits = ["10000000000000000000007", "51.248178375505404000"];
    for format in &FORMATS {
        let text = joined(&format.write(&[("save", json!({ "count": 111, "ratio": 222 }))]));
        let said = format.model().read(&text.replace("111", digits[0]).replace("222", digits[1]));
        assert_eq!(
            said.calls[0].arguments,
            format!(r#"{{"count":{},"ratio":{}}}"#, digits[0], digits[1]),
            "{}",
            format.name
        );
    }
}

#[test]
fn a_call_in_a_thought_counts_only_if_it_ends_the_reply() {
    for format in ["Qwen3", "Qwen3.5", "Gemma 4", "GLM 4.7", "Devstral"].map(Format::named) {
        let model = format.model();
        let meant = vec![("save", json!({ "path": "a", "text": "</think>" }))];
        let call = joined(&format.write(&meant));

        let said = model.read(&format!("<think>I could say {call} here.</think>No."));
        assert_eq!((said.calls.len(), said.reasoning.starts_with("I could say ")), (0, true), "{}", format.name);
        let said = model.read(&format!("<think>Now.\n{call}"));
        assert_eq!((calls(&said), &*said.reasoning, &*said.content), (meant, "Now.", ""), "{}", format.name);
    }
}

#[test]
fn an_answer_may_mention_a_marker_or_be_json() {
    for (family, text) in [
        ("Qwen3", "Write <tool_call> first, and <think> before that."),
        ("Qwen3", r#"Use `<tool_call>{"name": "save", "arguments": {}}</tool_call>` for it."#),
        ("Qwen3", "So:\n```\n<think>\n<tool_call>\n{\"name\": \"save\", \"arguments\": {}}\n</tool_call>\n```"),
        ("GLM 4.7", "A <tool_call> tag</tool_call> opens it."),
        ("Qwen3.5", "<function=other>\n</function>"),
        ("Llama 3", r#"{"name": "Ada", "parameters": {}}"#),
        ("Llama 3", r#"{"name": "save"}"#),
        ("Llama 3", r#"{"name": "save", "parameters": {}} is how it looks."#),
    ] {
        assert_eq!(Format::named(family).model().read(text), Said { content: text.into(), ..Said::default() });
    }
}

#[test]
fn a_stop_string_may_spell_a_special_token() {
    let model = Format::named("Qwen3").model();
    for (stop, content) in
        [("<|im_start|>", "Done.\n"), ("\n<|im_start|>user", "Done."), ("<|im_start|>tool", ""), ("start", "")]
    {
        let expected = Expected { stops: vec![stop.into()], tools: Vec::new(), ..expected() };
        let said = Said::from_iter(model.pieces("Done.\n<|im_start|>user\nMore?", &expected, false));
        let wanted = if content.is_empty() { ("Done.\nuser\nMore?", None) } else { (content, Some(stop)) };
        assert_eq!((&*said.content, said.stop.as_deref()), wanted);
    }
}

#[test]
fn a_thought_may_mention_its_own_close() {
    let model = Format::named("Qwen3").model();
    for (text, reasoning, content) in [
        ("<think>A </think> or <|im_start|> ends it.\n</think>\nHi", "A </think> or <|im_start|> ends it.", "Hi"),
        ("<think>Done. </think> Hi", "Done.", "Hi"),
    ] {
        assert_eq!(model.read(text), Said { reasoning: reasoning.into(), content: content.into(), ..Said::default() });
    }
}

#[test]
fn a_sound_call_is_made_whatever_stands_around_it() {
    let format = Format::named("Qwen3.5");
    let meant = ("save", json!({ "path": "a" }));
    let call = joined(&format.write(std::slice::from_ref(&meant)));
    let broken = call.replace("<function=", "<function ");
    for text in [
        format!("It`s here. {call}"),
        format!("Use ``` to fence.\n{call}"),
        format!("{call}\n{broken}"),
        format!("{broken}\nNo:\n{call}"),
    ] {
        assert_eq!(calls(&format.model().read(&text)), std::slice::from_ref(&meant), "{text}");
    }
}
