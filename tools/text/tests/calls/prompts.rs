//! What a template cannot write is put in a form that it can, and the rest is left alone.

use hipc_text::{Call, Chat, Message};
use serde_json::json;

use crate::families::Model;

const EACH: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}";
const END: &str = "{% endfor %}";
const CALLS: &str =
    r#"{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>#{{ c.id }}{% endfor %}"#;

fn prompt(template: &str, chat: &Chat) -> String {
    let tokenizer = Model::new(template, "<tool_call> </tool_call>").tokenizer;
    tokenizer.decode(&tokenizer.encode_chat(chat).unwrap().tokens).unwrap()
}

fn talk(turns: &[(&str, &str)]) -> Chat {
    Vec::from_iter(turns.iter().map(|(role, text)| Message::new(role, text))).into()
}

/// Two calls, whose results come in the other order.
fn with_tools() -> Chat {
    let mut chat = talk(&[("user", "Q"), ("assistant", ""), ("tool", "two"), ("tool", "one")]);
    let call = |id: &str| {
        (id.to_owned(), Call { name: "f".into(), arguments: json!({ "n": id }).as_object().unwrap().clone() })
    };
    chat.messages[1].calls = vec![call("1"), call("2")];
    chat.messages[2].call_id = Some("2".into());
    chat.messages[3].call_id = Some("1".into());
    Chat { tools: vec![json!({ "type": "function", "function": { "name": "f" } })], ..chat }
}

fn refusing(condition: &str) -> String {
    format!("{EACH}{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}")
}

#[test]
fn every_system_message_reaches_the_model() {
    let chat = talk(&[("system", "A"), ("system", "B"), ("user", "Q"), ("system", "C")]);
    for (template, wanted) in [
        (EACH.to_owned(), "[system]A[system]B[user]Q[system]C"),
        (refusing("m.role == 'system' and not loop.first"), "[system]A\n\nB[user]Q[user]C"),
        (refusing("m.role == 'system' or (loop.previtem and loop.previtem.role == m.role)"), "[user]A\n\nB\n\nQ\n\nC"),
        (EACH.replace("messages", "messages if m.role != 'system'"), "[user]A\n\nB[user]Q[user]C"),
    ] {
        assert_eq!(prompt(&(template + END), &chat), wanted);
    }
}

#[test]
fn a_template_with_no_tools_is_taught_a_format() {
    let text = prompt(&format!("{EACH}{END}"), &with_tools());
    let (system, rest) = text.split_once("[user]Q").unwrap();
    assert!(
        system.starts_with("[system]") && system.contains(r#"{"name": "f"}"#) && system.contains("<tool_call>"),
        "{system}"
    );
    let call = |n| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"n\": \"{n}\"}}}}\n</tool_call>");
    let result = |text| format!("<tool_response>\n{text}\n</tool_response>");
    assert_eq!(rest, format!("[assistant]{}\n{}[user]{}\n\n{}", call(1), call(2), result("two"), result("one")));
}

#[test]
fn past_calls_are_given_as_the_template_wants_them() {
    let picky = refusing("m.tool_calls and (m.tool_calls | length > 1 or m.tool_calls[0].id | length != 9)");
    let text = prompt(
        &format!("{{{{ tools[0].function.name if tools }}}}{picky}{CALLS}{{{{ m.tool_call_id }}}}{END}"),
        &with_tools(),
    );
    let pair = |n: usize, result| {
        let id = format!("call0000{}", n - 1);
        format!(
            r#"[assistant]<tool_call>{{"name": "f", "arguments": {{"n": "{n}"}}}}</tool_call>#{id}[tool]{result}{id}"#
        )
    };
    assert_eq!(text, format!("f[user]Q{}{}", pair(1, "one"), pair(2, "two")));
}

#[test]
fn an_effort_becomes_the_templates_own_switch_or_its_nearest_word() {
    let switch = "{{ 'off' if thinking is false else 'on' }}";
    let words =
        "{% set e = reasoning_effort | default('low') %}{{ e if e in ['low', 'xhigh'] else raise_exception('no') }}";
    for (setting, wanted) in [
        (switch, ["off", "on", "on", "on"]),
        (words, ["low", "low", "xhigh", "xhigh"]),
        ("{{ reasoning_effort }}", ["low", "low", "high", "high"]),
        ("", [""; 4]),
    ] {
        let asked = |effort: &str| Chat { effort: Some(effort.into()), ..talk(&[("user", "")]) };
        let found =
            ["none", "minimal", "high", "max"].map(|effort| prompt(&format!("{setting}{EACH}{END}"), &asked(effort)));
        assert_eq!(found, wanted.map(|word| format!("{word}[user]")));
    }
}

#[test]
fn a_last_message_is_continued_from_its_very_end() {
    let template = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}<|im_end|>{% endfor %}";
    let chat = Chat { continues: true, ..talk(&[("user", "Q"), ("assistant", "It is ")]) };
    assert_eq!(prompt(template, &chat), "[user]Q<|im_end|>[assistant]It is ");
}
