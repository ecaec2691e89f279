//! Thoughts and tool calls. The replies are written as the published templates of Gemma 4, Qwen3 and Qwen3.5 write them.

use hipc_text::{Answer, Chat, Expected, MadeCall, Message, Piece, Prompt, Reply, Said, Tokenizer, Tool};
use serde_json::{Value, json};

/// The markers of each family, as its template spells them, then the generation prompt that a test chooses.
const GEMMA: &str = r#"{# <|channel> <channel|> <|tool_call>call: <|"|> <tool_call|> #}"#;
const QWEN3: &str = "{# <think> </think> <tool_call> arguments </tool_call> #}";
const QWEN35: &str = "{# <think> </think> <tool_call> <parameter= arguments </tool_call> #}";
const TURN: &str = "{{ messages[0].content }}{% if add_generation_prompt %}<|im_start|>OPENING{% endif %}";

struct Family {
    tokenizer: Tokenizer,
    prompt: Prompt,
}

impl Family {
    fn new(markers: &str, opening: &str) -> Self {
        let fixture: Value = serde_json::from_str(include_str!("fixtures/qwen2.json")).unwrap();
        let mut keys = fixture["gguf"].as_object().unwrap().clone();
        let hidden = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>"].map(|text| (text, 3));
        for (text, kind) in hidden.into_iter().chain([("<tool_call>", 4), ("</tool_call>", 4)]) {
            keys["tokenizer.ggml.tokens"].as_array_mut().unwrap().push(json!(text));
            keys["tokenizer.ggml.token_type"].as_array_mut().unwrap().push(json!(kind));
        }
        keys["tokenizer.chat_template"] = json!(format!("{markers}{}", TURN.replace("OPENING", opening)));
        let tokenizer = Tokenizer::from_gguf("tiny.gguf", &keys).unwrap().unwrap();
        // The user's own markers must not count.
        let prompt = tokenizer.encode_chat(&Chat::from(vec![Message::new("user", "<think><|channel>")])).unwrap();
        Self { tokenizer, prompt }
    }

    fn read(&self, text: &str, expected: &Expected) -> (String, String, Vec<Value>) {
        self.read_ids(&self.tokenizer.encode(text).unwrap(), expected)
    }

    /// The reasoning, the content, and each call as its name and arguments.
    fn read_ids(&self, ids: &[u32], expected: &Expected) -> (String, String, Vec<Value>) {
        let mut reply = Reply::new(&self.tokenizer, &self.prompt, expected.clone());
        let mut pieces: Vec<Piece> = ids.iter().flat_map(|&id| reply.push(id).unwrap()).collect();
        pieces.extend(reply.finish(false));
        let Said { reasoning, content, calls, .. } = Said::from_iter(pieces);
        let call = |call: &MadeCall| json!([call.name, serde_json::from_str::<Value>(&call.arguments).unwrap()]);
        (reasoning, content, calls.iter().map(call).collect())
    }
}

fn parameters() -> Value {
    json!({
        "type": "object",
        "properties": {
            "city": { "type": "string", "maxLength": 24 },
            "days": { "type": "integer", "minimum": 1, "maximum": 9 },
            "exact": { "type": "boolean" },
            "stops": { "type": "array", "items": { "$ref": "#/$defs/stop" }, "maxItems": 2 },
            "unit": { "anyOf": [{ "enum": ["c", "celsius"] }, { "type": "null" }] },
            "zip": { "type": "string", "pattern": "^\\d{5}$" },
        },
        "required": ["days"],
        "$defs": {
            "stop": {
                "type": "object",
                "properties": { "at": { "enum": [1.5, "noon"] }, "next": { "$ref": "#/$defs/stop" } },
                "additionalProperties": false,
            },
        },
        "additionalProperties": false,
    })
}

fn expecting(answer: Answer) -> Expected {
    // Only a reply that a grammar holds is read with no room for slips.
    let strict = !matches!(answer, Answer::Text);
    let tool = |name: &str, parameters| Tool { name: name.to_owned(), parameters, strict };
    let none = json!({ "type": "object", "properties": {}, "additionalProperties": false });
    Expected {
        thoughts: true,
        answer,
        tools: vec![tool("plan", parameters()), tool("plan_b", none)],
        ..Expected::default()
    }
}

fn calls() -> Vec<Value> {
    let arguments = json!({
        "city": " São \"P\", {a:\\}\n", "days": 3, "exact": true, "stops": [{ "at": 1.5, "next": { "at": "noon" } }, {}],
        "unit": null, "zip": "12345",
    });
    vec![json!(["plan", arguments]), json!(["plan_b", {}])]
}

/// Each family's markers, a thought, and `calls()`.
const WRITTEN: [(&str, &str, &str); 3] = [
    (
        GEMMA,
        "<|channel>thought\nIt is far.\n\nAsk.\n<channel|>",
        "<|tool_call>call:plan{city:<|\"|> São \"P\", {a:\\}\n<|\"|>,days:3,exact:true,stops:[{at:1.5,next:{at:<|\"|>noon<|\"|>}},{}],\
         unit:null,zip:<|\"|>12345<|\"|>}<tool_call|><|tool_call>call:plan_b{}<tool_call|>",
    ),
    (
        QWEN3,
        "<think>\nIt is far.\n\nAsk.\n</think>\n\n",
        "<tool_call>\n{\"name\": \"plan\", \"arguments\": {\"city\": \" São \\\"P\\\", {a:\\\\}\\n\", \"days\": 3, \"exact\": true, \
         \"stops\": [{\"at\": 1.5, \"next\": {\"at\": \"noon\"}}, {}], \"unit\": null, \"zip\": \"12345\"}}\n</tool_call>\n\
         <tool_call>\n{\"name\": \"plan_b\", \"arguments\": {}}\n</tool_call>",
    ),
    (
        QWEN35,
        "<think>\nIt is far.\n\nAsk.\n</think>\n\n",
        "<tool_call>\n<function=plan>\n<parameter=city>\n São \"P\", {a:\\}\n\n</parameter>\n<parameter=days>\n3\n</parameter>\n\
         <parameter=exact>\ntrue\n</parameter>\n<parameter=stops>\n[{\"at\": 1.5, \"next\": {\"at\": \"noon\"}}, {}]\n</parameter>\n\
         <parameter=unit>\nnull\n</parameter>\n<parameter=zip>\n12345\n</parameter>\n</function>\n</tool_call>\n\
         <tool_call>\n<function=plan_b>\n</function>\n</tool_call>",
    ),
];

#[test]
fn each_family_gives_its_thought_content_and_calls() {
    for (markers, thought, written) in WRITTEN {
        let read =
            Family::new(markers, "").read(&format!("{thought}Let me see.\n\n{written}"), &expecting(Answer::Text));
        assert_eq!(read, ("It is far.\n\nAsk.".to_owned(), "Let me see.".to_owned(), calls()), "{markers}");
    }
}

#[test]
fn a_generation_prompt_may_open_or_close_the_thought() {
    let expected = expecting(Answer::Text);
    for (markers, opening, text, reasoning, content) in [
        (QWEN35, "<think>\n", "hm\n</think>\n\nhello\n", "hm", "hello\n"),
        (QWEN35, "<think>\n", "never closed ", "never closed", ""),
        (QWEN35, "<think>\n\n</think>\n\n", " hello", "", " hello"),
        (GEMMA, "<|channel>thought\n", "thought\nhm<channel|>hello", "thought\nhm", "hello"),
        (GEMMA, "", "<|channel>thought\n<channel|>hello", "", "hello"),
    ] {
        assert_eq!(Family::new(markers, opening).read(text, &expected), (reasoning.into(), content.into(), vec![]));
    }
}

#[test]
fn what_is_not_expected_stays_text() {
    let (_, thought, written) = WRITTEN[1];
    let text = format!("{thought}{written}\n");
    assert_eq!(Family::new(QWEN3, "").read(&text, &Expected::default()), (String::new(), text, vec![]));
    assert_eq!(Family::new("", "").tokenizer.call_marker(), None);
}

#[test]
fn a_malformed_or_unfinished_call_is_content() {
    for (markers, text) in [
        (GEMMA, "a <|tool_call>call:plan{city:<|\"|>x<tool_call|>"),
        (GEMMA, "<|tool_call>call:plan{days:3"),
        (QWEN3, "<tool_call>\n{\"name\": \"plan\", \"arguments\": [1]}\n</tool_call> b"),
        (QWEN35, "<tool_call>\n<function=plan>\n<parameter=days>\n3"),
        (GEMMA, &format!("<|tool_call>call:plan{{a:{}{}}}<tool_call|>", "[".repeat(9999), "]".repeat(9999))),
    ] {
        assert_eq!(Family::new(markers, "").read(text, &expecting(Answer::Text)), (String::new(), text.into(), vec![]));
    }
}

#[test]
fn common_slips_are_forgiven() {
    let call = json!(["plan", { "city": "a, b: </parameter>.", "exact": true }]);
    for (markers, text) in [
        (GEMMA, r#"<|tool_call>call:plan{ "city": "a, b: </parameter>.", <|"|>exact<|"|>: True }<tool_call|>"#),
        (
            QWEN3,
            r#"<tool_call>{"arguments": "{\"city\": \"a, b: </parameter>.\", \"exact\": true}", "name": "plan"}</tool_call>"#,
        ),
        (
            QWEN35,
            "<think>hm<tool_call><function=plan><parameter=city>a, b: </parameter>.</parameter> \
             <parameter=exact>\nTrue\n</parameter></function></tool_call>",
        ),
    ] {
        assert_eq!(
            Family::new(markers, "").read(text, &expecting(Answer::Text)).2,
            std::slice::from_ref(&call),
            "{text}"
        );
    }
}

#[test]
fn stop_strings_apply_to_content_and_one_call_ends_a_reply() {
    let (markers, thought, written) = WRITTEN[2];
    let family = Family::new(markers, "");
    let stopping = Expected { stops: vec!["\n".to_owned()], ..expecting(Answer::Text) };
    let read = family.read(&format!("{thought}one \ntwo{written}"), &stopping);
    assert_eq!(read, ("It is far.\n\nAsk.".to_owned(), "one ".to_owned(), vec![]));
    assert_eq!(family.read(written, &Expected { one_call: true, ..expecting(Answer::Text) }).2, calls()[..1]);
}

#[cfg(feature = "grammar")]
mod grammars {
    use hipc_text::{Grammar, Grammars};

    use super::*;

    const STOP: u32 = 3;
    /// More than the tokenizer has, as in a padded model.
    const VOCABULARY: u32 = 333;

    impl Family {
        fn grammar(&self, expected: &Expected) -> Result<Grammar, hipc_text::Error> {
            let grammars = Grammars::new(&self.tokenizer, VOCABULARY as usize, &[STOP]).unwrap();
            grammars.compile(&self.tokenizer, &self.prompt, expected)
        }

        fn accepts(&self, text: &str, expected: &Expected) -> bool {
            let ids = [self.tokenizer.encode(text).unwrap(), vec![STOP]].concat();
            let mut grammar = self.grammar(expected).unwrap();
            (0..ids.len()).all(|at| allowed(&mut grammar, &ids[..at]).contains(&ids[at]))
        }
    }

    fn allowed(grammar: &mut Grammar, reply: &[u32]) -> Vec<u32> {
        let words = grammar.allowed(reply).unwrap();
        (0..VOCABULARY).filter(|&id| words[id as usize / 32] >> (id % 32) & 1 == 1).collect()
    }

    fn with_parameters(parameters: Value, strict: bool) -> Expected {
        Expected { tools: vec![Tool { name: "f".to_owned(), parameters, strict }], ..expecting(Answer::Absent) }
    }

    #[test]
    fn a_required_call_takes_what_the_templates_write_and_no_departure_from_the_schema() {
        let required = expecting(Answer::Absent);
        for (markers, thought, written) in WRITTEN {
            let family = Family::new(markers, "");
            assert!(family.accepts(written, &required), "{markers}");
            assert!(family.accepts(&format!("{thought}{written}"), &required), "{markers}");
            assert!(family.accepts(&format!("{thought}Well.{written}"), &expecting(Answer::Text)), "{markers}");
            assert!(family.accepts("No tool.", &expecting(Answer::Text)), "{markers}");
            assert!(!family.accepts(thought, &required) && !family.accepts("No tool.", &required), "{markers}");
            assert!(!family.accepts(written, &Expected { one_call: true, ..required.clone() }), "{markers}");
            let long = "São".repeat(5);
            for (right, wrong) in [
                ("plan_b", "plan_c"),
                ("days", "date"),
                ("12345", "1234"),
                ("noon", "moon"),
                ("true", "1"),
                ("São", &long),
            ] {
                assert!(!family.accepts(&written.replace(right, wrong), &required), "{markers} takes {wrong}");
            }
        }
    }

    #[test]
    fn any_walk_through_a_grammar_is_read_as_calls_that_fit() {
        let expected = expecting(Answer::Absent);
        let mut random = fastrand::Rng::with_seed(1);
        for (markers, ..) in WRITTEN {
            let family = Family::new(markers, "<think></think><|channel><channel|>");
            let mut planned = 0;
            for _ in 0..60 {
                let mut grammar = family.grammar(&expected).unwrap();
                let mut reply = Vec::new();
                while let Some(id) = random.choice(allowed(&mut grammar, &reply)).filter(|&id| id != STOP) {
                    reply.push(id);
                }
                let (_, content, calls) = family.read_ids(&reply, &expected);
                assert!(content.is_empty() && !calls.is_empty(), "{markers}: {content}");
                for arguments in calls.iter().filter(|call| call[0] == "plan").map(|call| &call[1]) {
                    let text = |key: &str| arguments.get(key).map(|value| value.as_str().unwrap());
                    assert!((1..=9).contains(&arguments["days"].as_i64().unwrap()), "{arguments}");
                    assert!(text("city").is_none_or(|city| city.chars().count() <= 24), "{arguments}");
                    assert!(text("zip").is_none_or(|zip| zip.len() == 5 && zip.parse::<u32>().is_ok()), "{arguments}");
                    assert!([json!(null), json!("c"), json!("celsius")].contains(&arguments["unit"]), "{arguments}");
                    assert!(arguments.get("stops").is_none_or(|stops| stops.as_array().unwrap().len() <= 2));
                    planned += 1;
                }
            }
            assert!(planned > 20, "{markers}: {planned}");
        }
    }

    #[test]
    fn values_of_any_type_and_long_strings_can_be_written() {
        let schema = json!({ "properties": {
            "a": {}, "b": { "type": "string", "maxLength": 5000 }, "c": { "type": "array", "maxItems": 1 },
            "d": { "type": "string", "maxLength": 0 },
        } });
        for (markers, text) in [
            (GEMMA, r#"<|tool_call>call:f{a:{k:[1,<|"|><|"|>]},b:<|"|>x<|"|>,c:[null],d:<|"|><|"|>}<tool_call|>"#),
            (
                QWEN35,
                "<tool_call>\n<function=f>\n<parameter=a>\n{\"k\": [1, \"\"]}\n</parameter>\n<parameter=b>\nx\n</parameter>\n\
                 <parameter=c>\n[null]\n</parameter>\n<parameter=d>\n\n</parameter>\n</function>\n</tool_call>",
            ),
        ] {
            let family = Family::new(markers, "");
            let expected = with_parameters(schema.clone(), true);
            assert!(family.accepts(text, &expected), "{text}");
            assert_eq!(
                family.read(text, &expected).2,
                [json!(["f", { "a": { "k": [1, ""] }, "b": "x", "c": [null], "d": "" }])]
            );
        }
    }

    #[test]
    fn a_model_with_no_format_of_its_own_writes_only_declared_arguments() {
        let expected = with_parameters(json!({ "properties": { "a": { "type": "integer" } } }), false);
        let call =
            |inside: &str| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {{{inside}}}}}\n</tool_call>");
        let accepted = |markers| {
            ["\"a\": 1", "\"a\": 1, \"b\": 2"].map(|inside| Family::new(markers, "").accepts(&call(inside), &expected))
        };
        assert_eq!([accepted(""), accepted(QWEN3)], [[true, false], [true, true]]);
    }

    #[test]
    fn an_enumeration_may_be_large() {
        let names: Vec<String> = (0..3000).map(|count| format!("n{count}")).chain([String::new()]).collect();
        let expected = with_parameters(json!({ "properties": { "a": { "enum": names } } }), true);
        for (markers, text) in [
            (GEMMA, r#"<|tool_call>call:f{a:<|"|>NAME<|"|>}<tool_call|>"#),
            (QWEN35, "<tool_call>\n<function=f>\n<parameter=a>\nNAME\n</parameter>\n</function>\n</tool_call>"),
        ] {
            let accepts = |name| Family::new(markers, "").accepts(&text.replace("NAME", name), &expected);
            assert_eq!(["", "n29", "n2999", "n3000"].map(accepts), [true, true, true, false], "{markers}");
        }
    }

    #[test]
    fn the_bounds_of_a_typed_language_are_taken() {
        let family = Family::new(QWEN3, "");
        let cases = [
            (
                json!({ "type": "integer", "minimum": i64::MIN, "maximum": i64::MAX }),
                "9223372036854775807",
                "9223372036854775808",
            ),
            (json!({ "type": "integer", "minimum": i64::MIN }), "-9000000000000000000", "-9223372036854775809"),
            (json!({ "type": "integer", "minimum": 0, "maximum": u64::MAX }), "42", "-1"),
            (json!({ "type": ["integer", "null"], "exclusiveMinimum": i64::MIN, "maximum": i64::MAX }), "-42", "0.5"),
            (json!({ "type": "number", "minimum": f64::MIN, "maximum": f64::MAX }), "-42.5", "true"),
            (json!({ "type": "number", "minimum": 0, "maximum": f32::MAX }), "1234.5", "-1"),
            (json!({ "type": "string", "maxLength": i32::MAX }), "\"fog\"", "1"),
            (json!({ "type": "array", "items": { "type": "null" }, "maxItems": i32::MAX }), "[null]", "[1]"),
        ];
        for (bounded, right, wrong) in cases {
            let schema = json!({ "type": "object", "properties": { "enum": bounded }, "required": ["enum"] });
            let expected = Expected { answer: Answer::Json { schema, strict: true }, ..Expected::default() };
            assert!(family.accepts(&format!("{{\"enum\":{right}}}"), &expected), "{bounded}");
            assert!(!family.accepts(&format!("{{\"enum\":{wrong}}}"), &expected), "{bounded}");
        }
    }

    #[test]
    fn json_follows_an_open_thought_with_bounded_white_space() {
        let schema = json!({ "type": "object", "properties": { "a": { "type": "integer" } }, "required": ["a"] });
        let expected =
            Expected { thoughts: true, answer: Answer::Json { schema, strict: true }, ..Expected::default() };
        let family = Family::new(QWEN35, "<think>\n");
        assert!(family.accepts("hm\n</think>\n\n{\n  \"a\": 1\n}", &expected));
        assert!(family.accepts("</think>{\"a\":1}", &expected));
        for wrong in ["{\"a\": 1}", "</think>{\"a\": 1.5}", "</think>{\n\n\"a\": 1}", "</think>{\"a\": 1} and"] {
            assert!(!family.accepts(wrong, &expected), "{wrong}");
        }
    }

    #[test]
    fn what_cannot_be_enforced_is_named_unless_the_tool_is_lenient() {
        let unique = json!({ "properties": { "a": { "type": "array", "uniqueItems": true } } });
        for (markers, ..) in WRITTEN {
            let family = Family::new(markers, "");
            assert!(family.grammar(&with_parameters(unique.clone(), false)).is_ok(), "{markers}");
            let absent = json!({ "properties": { "a": { "$ref": "#/$defs/gone" } } });
            let peeking = json!({ "properties": { "a": { "type": "string", "pattern": "(?=a)" } } });
            for (schema, part) in [(&unique, "uniqueItems"), (&peeking, "look-around"), (&absent, "gone")] {
                let error = family.grammar(&with_parameters(schema.clone(), true)).err().unwrap().to_string();
                assert!(error.contains(part) && !error.contains('\n'), "{markers}: {error}");
            }
        }
        let peeking = json!({ "properties": { "a": { "type": "string", "pattern": "(?=a)", "maxLength": 1 } } });
        let family = Family::new(QWEN3, "");
        let call = |value: &str| {
            format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"a\": \"{value}\"}}}}\n</tool_call>")
        };
        assert_eq!(
            ["b", "bb"].map(|value| family.accepts(&call(value), &with_parameters(peeking.clone(), false))),
            [true, false]
        );

        let deep = (0..40).fold(json!({}), |inner, _| json!({ "type": "object", "properties": { "a": inner } }));
        let error = Family::new(GEMMA, "").grammar(&with_parameters(deep, false)).err().unwrap();
        assert!(error.cause().contains("more than 32 deep"), "{error}");
    }
}
