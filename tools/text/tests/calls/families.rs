//! Formats of tool calls, written out apart from `dialects.json`, with a tokenizer and a template for each.

use hipc_text::{Chat, Expected, Message, Piece, Prompt, Reply, Said, Tokenizer, Tool};
use serde_json::{Value, json};

/// How a format writes arguments.
#[derive(Clone, Copy, PartialEq)]
pub enum Arguments {
    Json,
    Python,
    /// With this token for a quote.
    Quoted(&'static str),
    /// What stands before a key, between it and its value, and after that.
    Tagged([&'static str; 3]),
}

/// One format. In its texts `¦` parts what a model may lose or repeat alone, and `NAME` is the function's.
pub struct Format {
    pub name: &'static str,
    pub tokens: &'static str,
    pub open: &'static str,
    pub head: &'static str,
    pub arguments: Arguments,
    pub tail: &'static str,
    pub close: &'static str,
    /// What stands between two calls. Absent if a reply has one.
    pub between: Option<&'static str>,
}

const PLAIN: Format = Format {
    name: "",
    tokens: "",
    open: "",
    head: "",
    arguments: Arguments::Json,
    tail: "",
    close: "",
    between: Some(""),
};

pub const FORMATS: [Format; 13] = [
    Format {
        name: "Qwen3",
        tokens: "<tool_call> </tool_call>",
        head: "<tool_call>¦\n¦{\"name\": \"NAME\", \"arguments\": ",
        tail: "¦}¦\n¦</tool_call>",
        between: Some("\n"),
        ..PLAIN
    },
    Format {
        name: "Qwen3.5",
        tokens: "<tool_call> </tool_call>",
        head: "<tool_call>¦\n¦<function=NAME>¦\n",
        arguments: Arguments::Tagged(["<parameter=", ">¦\n¦", "¦\n¦</parameter>¦\n"]),
        tail: "</function>¦\n¦</tool_call>",
        between: Some("\n"),
        ..PLAIN
    },
    Format {
        name: "Gemma 4",
        tokens: "<|tool_call> <tool_call|> <|\"|>",
        head: "<|tool_call>¦call:NAME",
        arguments: Arguments::Quoted("<|\"|>"),
        tail: "<tool_call|>",
        ..PLAIN
    },
    Format {
        name: "Llama 3",
        tokens: "<|python_tag|>",
        head: "{\"name\": \"NAME\", \"parameters\": ",
        tail: "}",
        between: None,
        ..PLAIN
    },
    Format { name: "Devstral", tokens: "[TOOL_CALLS] [ARGS]", head: "[TOOL_CALLS]NAME¦[ARGS]", ..PLAIN },
    Format {
        name: "Granite 3",
        tokens: "<|tool_call|>",
        open: "<|tool_call|>¦[",
        head: "{\"name\": \"NAME\", \"arguments\": ",
        tail: "}",
        close: "]",
        between: Some(", "),
        ..PLAIN
    },
    Format {
        name: "Command A",
        tokens: "<|START_ACTION|> <|END_ACTION|>",
        open: "<|START_ACTION|>¦[¦\n",
        head: "{\"tool_call_id\": \"0\", \"tool_name\": \"NAME\", \"parameters\": ",
        tail: "}",
        close: "\n¦]¦<|END_ACTION|>",
        between: Some(",¦\n"),
        ..PLAIN
    },
    Format {
        name: "GLM 4.7",
        tokens: "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        head: "<tool_call>NAME",
        arguments: Arguments::Tagged(["<arg_key>", "¦</arg_key>¦<arg_value>¦", "¦</arg_value>"]),
        tail: "</tool_call>",
        ..PLAIN
    },
    Format {
        name: "DeepSeek V3.1",
        tokens: "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>",
        open: "<｜tool▁calls▁begin｜>",
        head: "<｜tool▁call▁begin｜>NAME¦<｜tool▁sep｜>",
        tail: "<｜tool▁call▁end｜>",
        close: "<｜tool▁calls▁end｜>",
        ..PLAIN
    },
    Format {
        name: "Kimi K2",
        tokens: "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|> \
            <|tool_call_argument_begin|>",
        open: "<|tool_calls_section_begin|>",
        head: "<|tool_call_begin|>¦functions.NAME:0¦<|tool_call_argument_begin|>",
        tail: "<|tool_call_end|>",
        close: "<|tool_calls_section_end|>",
        ..PLAIN
    },
    Format {
        name: "LFM2",
        tokens: "<|tool_call_start|> <|tool_call_end|>",
        open: "<|tool_call_start|>¦[",
        head: "NAME",
        arguments: Arguments::Python,
        close: "]¦<|tool_call_end|>",
        between: Some(", "),
        ..PLAIN
    },
    Format {
        name: "MiniMax M2",
        tokens: "<minimax:tool_call> </minimax:tool_call>",
        open: "<minimax:tool_call>¦\n",
        head: "<invoke name=¦\"¦NAME¦\"¦>¦\n",
        arguments: Arguments::Tagged(["<parameter name=\"", "¦\"¦>", "¦</parameter>¦\n"]),
        tail: "</invoke>¦\n",
        close: "</minimax:tool_call>",
        ..PLAIN
    },
    Format {
        name: "gpt-oss",
        tokens: "<|channel|> <|message|> <|constrain|> <|start|> <|end|>",
        head: "<|channel|>commentary to=functions.NAME¦ ¦<|constrain|>¦json<|message|>",
        between: None,
        ..PLAIN
    },
];

/// A part of a call's text.
#[derive(Clone)]
pub enum Atom {
    /// A marker, a quote, a bracket or white space.
    Structure(String),
    /// A name or a value.
    Data(String),
}

impl Atom {
    pub fn text(&self) -> &str {
        let (Self::Structure(text) | Self::Data(text)) = self;
        text
    }
}

pub fn joined(atoms: &[Atom]) -> String {
    atoms.iter().map(Atom::text).collect()
}

fn structure(atoms: &mut Vec<Atom>, text: &str, name: &str) {
    for part in text.split('¦').filter(|part| !part.is_empty()) {
        atoms.push(if part == "NAME" {
            Atom::Data(name.to_owned())
        } else {
            Atom::Structure(part.replace("NAME", name))
        });
    }
}

impl Format {
    pub fn named(name: &str) -> &'static Self {
        FORMATS.iter().find(|format| format.name == name).unwrap()
    }

    pub fn write(&self, calls: &[(&str, Value)]) -> Vec<Atom> {
        let mut atoms = Vec::new();
        structure(&mut atoms, self.open, "");
        for (nth, (name, arguments)) in calls.iter().enumerate() {
            structure(&mut atoms, self.between.filter(|_| nth > 0).unwrap_or_default(), "");
            structure(&mut atoms, self.head, name);
            self.write_arguments(&mut atoms, arguments);
            structure(&mut atoms, self.tail, name);
        }
        structure(&mut atoms, self.close, "");
        atoms
    }

    fn write_arguments(&self, atoms: &mut Vec<Atom>, arguments: &Value) {
        let Arguments::Tagged([before, between, after]) = self.arguments else {
            return self.write_value(atoms, arguments, true);
        };
        for (key, value) in arguments.as_object().unwrap() {
            atoms.push(Atom::Data(format!("{before}{key}")));
            structure(atoms, between, "");
            atoms.push(Atom::Data(value.as_str().map_or(value.to_string(), str::to_owned)));
            structure(atoms, after, "");
        }
    }

    fn write_value(&self, atoms: &mut Vec<Atom>, value: &Value, is_outermost: bool) {
        let is_call = is_outermost && self.arguments == Arguments::Python;
        match (value, self.arguments) {
            (Value::String(text), Arguments::Quoted(quote)) => {
                atoms.extend([Atom::Structure(quote.into()), Atom::Data(text.clone()), Atom::Structure(quote.into())]);
            }
            (Value::String(_), _) => {
                let json = value.to_string();
                let quote = Atom::Structure("\"".into());
                atoms.extend([quote.clone(), Atom::Data(json[1..json.len() - 1].into()), quote]);
            }
            (Value::Array(items), _) => {
                structure(atoms, "[", "");
                for (nth, item) in items.iter().enumerate() {
                    structure(atoms, if nth > 0 { "," } else { "" }, "");
                    self.write_value(atoms, item, false);
                }
                structure(atoms, "]", "");
            }
            (Value::Object(members), _) => {
                structure(atoms, if is_call { "(" } else { "{" }, "");
                for (nth, (key, item)) in members.iter().enumerate() {
                    structure(atoms, if nth > 0 { "," } else { "" }, "");
                    atoms.push(Atom::Data(match self.arguments {
                        Arguments::Quoted(_) => format!("{key}:"),
                        _ if is_call => format!("{key}="),
                        _ => format!("\"{key}\": "),
                    }));
                    self.write_value(atoms, item, false);
                }
                structure(atoms, if is_call { ")" } else { "}" }, "");
            }
            (Value::Bool(true), Arguments::Python) => atoms.push(Atom::Data("True".into())),
            _ => atoms.push(Atom::Data(value.to_string())),
        }
    }

    /// A template that writes past calls of one string argument in this format, which is all that hipc knows it by.
    fn template(&self) -> String {
        let call = joined(&self.write(&[("{{ f.name }}", json!({ "KEY": "VALUE" }))])).replace("{{{", "{{ '{' }}{{");
        let call =
            call.replace("KEY", "{{ f.arguments | first }}").replace("VALUE", "{{ f.arguments.values() | first }}");
        let call = call.replace("{{{", "{{ '{' }}{{");
        format!(
            "{{{{ tools | tojson }}}}{{% for m in messages %}}<|im_start|>{{{{ m.content }}}}\
             {{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{call}{{% endfor %}}<|im_end|>{{% endfor %}}\
             {{# <think> </think> #}}"
        )
    }

    pub fn model(&self) -> Model {
        Model::new(&self.template(), self.tokens)
    }
}

/// A tokenizer whose every marker is a token, and a prompt for it.
pub struct Model {
    pub tokenizer: Tokenizer,
    pub prompt: Prompt,
}

impl Model {
    pub fn new(template: &str, tokens: &str) -> Self {
        let fixture: Value = serde_json::from_str(include_str!("../fixtures/qwen2.json")).unwrap();
        let mut keys = fixture["gguf"].as_object().unwrap().clone();
        for token in tokens.split_whitespace() {
            keys["tokenizer.ggml.tokens"].as_array_mut().unwrap().push(json!(token));
            // In a GGUF file, 3 is a special token and 4 one that is shown.
            keys["tokenizer.ggml.token_type"].as_array_mut().unwrap().push(json!(if token.contains('|') {
                3
            } else {
                4
            }));
        }
        keys["tokenizer.chat_template"] = json!(template);
        let tokenizer = Tokenizer::from_gguf("tiny.gguf", &keys).unwrap().unwrap();
        let prompt = tokenizer.encode_chat(&Chat::from(vec![Message::new("user", "Go")])).unwrap();
        Self { tokenizer, prompt }
    }

    pub fn pieces(&self, text: &str, expected: &Expected, has_cut: bool) -> Vec<Piece> {
        let mut reply = Reply::new(&self.tokenizer, &self.prompt, expected.clone());
        let ids = self.tokenizer.encode(text).unwrap();
        let mut pieces = Vec::from_iter(ids.into_iter().flat_map(|id| reply.push(id).unwrap()));
        pieces.extend(reply.finish(has_cut));
        pieces
    }

    pub fn read(&self, text: &str) -> Said {
        Said::from_iter(self.pieces(text, &expected(), false))
    }
}

pub fn expected() -> Expected {
    let parameters = json!({
        "type": "object",
        "properties": {
            "path": { "type": "string" },
            "text": { "type": "string" },
            "count": { "type": "integer" },
            "ratio": { "type": "number" },
            "note": { "type": "string" },
            "names": { "type": "array", "items": { "type": "string" } },
            "options": { "type": "object", "properties": { "dry": { "type": "boolean" } } },
        },
        "required": ["path", "text"],
    });
    let tool = |name: &str| Tool { name: name.to_owned(), parameters: parameters.clone(), strict: false };
    Expected { thoughts: true, tools: vec![tool("save"), tool("send")], ..Expected::default() }
}

/// Each call as its name and its arguments.
pub fn calls(said: &Said) -> Vec<(&str, Value)> {
    said.calls.iter().map(|call| (call.name.as_str(), serde_json::from_str(&call.arguments).unwrap())).collect()
}
