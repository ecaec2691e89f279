//! Renders chat templates as Jinja2 does when transformers sets it up.

use std::collections::BTreeMap;
use std::time::Duration;

use hipc_confine::Limits;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};

use crate::Error;
use crate::keys::Keys;
use crate::tojson::tojson;

/// Spellings by the variable that a template knows them as, such as `bos_token`.
pub(crate) type SpecialTokens = BTreeMap<String, String>;

/// What a template is given, by name.
type Variables = Map<String, serde_json::Value>;

/// Errors give a place as this name and a line number.
const NAME: &str = "chat template";

/// A template is a program, which may loop for hours or double a string until no memory is left.
pub(crate) const LIMITS: Limits = Limits { cpu: Duration::from_secs(2), bytes: 512 << 20 };

/// A run of these marks the end of a message that is to be continued. No hidden character is spelled with so many.
const BREAK_OFF: char = *crate::shield::NIBBLES.end();

/// A chat, as its template writes it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Rendered {
    pub text: String,
    /// The bytes before the generation prompt, which starts where the text parts from the chat rendered without one.
    pub history: usize,
}

impl Rendered {
    fn parting_from(history: &str, text: String) -> Self {
        let shared = text.bytes().zip(history.bytes()).take_while(|(a, b)| a == b).count();
        Self { history: text.floor_char_boundary(shared), text }
    }
}

/// The name of the template that serves plain chats.
pub(crate) const DEFAULT_TEMPLATE: &str = "default";
/// That of the one for chats with tools, if they have their own.
pub(crate) const TOOL_TEMPLATE: &str = "tool_use";

/// The templates that one file or key has, as text.
pub(crate) struct TemplateSources {
    origin: String,
    pub by_name: BTreeMap<String, String>,
}

impl TemplateSources {
    pub fn single(origin: String, source: String) -> Self {
        Self { origin, by_name: BTreeMap::from([(DEFAULT_TEMPLATE.to_owned(), source)]) }
    }

    /// The value of `key` is a string, or a list of named templates.
    pub fn from_key(keys: Keys<'_>, key: &str) -> Result<Option<Self>, Error> {
        /// One item of a list of templates.
        #[derive(Deserialize)]
        struct Named {
            name: String,
            template: String,
        }

        let origin = format!("{}: `{key}`", keys.origin);
        if !keys.map.get(key).is_some_and(serde_json::Value::is_array) {
            return Ok(keys.get(key)?.map(|source| Self::single(origin, source)));
        }
        let templates: Vec<Named> = keys.require(key)?;
        Ok(Some(Self { origin, by_name: templates.into_iter().map(|named| (named.name, named.template)).collect() }))
    }

    pub fn parse(&self, special: &SpecialTokens) -> Templates {
        let parse = |name: &str| Some(ChatTemplate::new(self.origin.clone(), self.by_name.get(name)?, special));
        let missing = || Err(Error::new(&self.origin, "has no template named `default`"));
        Templates { plain: parse(DEFAULT_TEMPLATE).unwrap_or_else(missing), with_tools: parse(TOOL_TEMPLATE) }
    }
}

/// A checkpoint's chat templates. A broken one keeps its error until a chat needs it, so that raw prompts still work.
pub(crate) struct Templates {
    plain: Result<ChatTemplate, Error>,
    with_tools: Option<Result<ChatTemplate, Error>>,
}

impl Templates {
    /// What could not even be read.
    pub fn broken(error: Error) -> Self {
        Self { plain: Err(error), with_tools: None }
    }

    pub fn for_chat(&self, has_tools: bool) -> Result<&ChatTemplate, Error> {
        let template = match &self.with_tools {
            Some(with_tools) if has_tools => with_tools,
            _ => &self.plain,
        };
        template.as_ref().map_err(Error::clone)
    }

    /// The text of all that can be used.
    pub fn sources(&self) -> String {
        [&self.plain].into_iter().chain(&self.with_tools).flatten().map(ChatTemplate::source).collect()
    }

    pub fn open_with_bos(&self) -> bool {
        self.plain.as_ref().is_ok_and(ChatTemplate::opens_with_bos)
    }
}

/// A checkpoint's Jinja template, parsed and ready to render chats.
pub(crate) struct ChatTemplate {
    origin: String,
    source: String,
    environment: Environment<'static>,
}

impl ChatTemplate {
    pub fn new(origin: String, source: &str, special: &SpecialTokens) -> Result<Self, Error> {
        let environment = environment(source, special).map_err(|error| Error::new(&origin, error))?;
        Ok(Self { origin, source: source.to_owned(), environment })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether chats start with `bos_token`, which shows that the model was trained with one. The probe renames the
    /// token, because some configs give the name to the marker that opens every turn.
    pub fn opens_with_bos(&self) -> bool {
        const PROBE: &str = "\u{1}bos\u{1}";
        let chat = json!({
            "messages": [{ "role": "user", "content": "a" }], "tools": null, "documents": null, "bos_token": PROBE,
        });
        let Some(variables) = chat.as_object() else { return false };
        self.render(variables).is_ok_and(|rendered| rendered.text.starts_with(PROBE))
    }

    /// Writes a chat with its generation prompt, within the limits on time and memory.
    pub fn render(&self, variables: &Variables) -> Result<Rendered, Error> {
        self.confined(|| {
            let text = self.render_once(variables, true)?;
            let history = self.render_once(variables, false).unwrap_or_else(|_| text.clone());
            Ok(Rendered::parting_from(&history, text))
        })
    }

    /// The same for a reply that goes on with the last message, whose content is then the end of the text.
    pub fn render_unfinished(&self, mut variables: Variables) -> Result<Rendered, Error> {
        self.confined(|| {
            let messages = variables["messages"].as_array_mut().expect("a chat has a list of messages");
            let mut last = messages.pop().unwrap_or_default();
            let history = self.render_once(&variables, false).unwrap_or_default();

            let ending = String::from_iter([BREAK_OFF; 9]);
            extend_content(&mut last["content"], &ending);
            variables["messages"].as_array_mut().expect("a chat has a list of messages").push(last);
            let whole = self.render_once(&variables, false)?;
            let lost = || Error::new(&self.origin, "it does not write the last message, so that cannot be continued");
            let (text, _) = whole.rsplit_once(&ending).ok_or_else(lost)?;
            Ok(Rendered::parting_from(&history, text.to_owned()))
        })
    }

    fn confined(&self, work: impl FnOnce() -> Result<Rendered, Error>) -> Result<Rendered, Error> {
        match hipc_confine::run(LIMITS, &|| true, work) {
            Ok(done) => done.value,
            Err(stopped) => {
                Err(Error::new(&self.origin, format!("cannot render the chat: {}", LIMITS.explain(&stopped))))
            }
        }
    }

    /// Its cost is unknown, so only confined work may call it.
    pub fn render_once(&self, variables: &Variables, generation_prompt: bool) -> Result<String, Error> {
        let variables = variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        let variables = variables.chain([("add_generation_prompt", Value::from(generation_prompt))]);
        self.environment
            .get_template(NAME)
            .and_then(|template| template.render(Value::from_pairs(variables)))
            .map_err(|error| Error::new(&self.origin, error))
    }
}

/// Adds text at the end of a message's content, which is a string or a list of parts.
fn extend_content(content: &mut serde_json::Value, more: &str) {
    let Some(parts) = content.as_array_mut() else {
        *content = format!("{}{more}", content.as_str().unwrap_or_default()).into();
        return;
    };
    match parts.last_mut().and_then(|part| part.get_mut("text")) {
        Some(text) => extend_content(text, more),
        None => parts.push(json!({ "type": "text", "text": more })),
    }
}

fn environment(source: &str, special: &SpecialTokens) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_sequence);
    for (name, spelling) in special {
        environment.add_global(name.clone(), Value::from(spelling));
    }
    // Jinja2 reads every kind of line ending as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    environment.add_template_owned(NAME, without_generation_tags(&source))?;
    Ok(environment)
}

/// `{% generation %}` only marks text for training. An empty `with` block has the same scope and output.
fn without_generation_tags(source: &str) -> String {
    let mut parts = Vec::new();
    for (index, part) in source.split("{%").enumerate() {
        // Every part but the first starts inside a tag.
        if index > 0 && starts_with_generation_tag(part) {
            parts.push(part.replacen("generation", "with", 1));
        } else {
            parts.push(part.to_owned());
        }
    }
    parts.join("{%")
}

/// Whether the text after a `{%` is the rest of a tag that opens or closes a `generation` block.
fn starts_with_generation_tag(text: &str) -> bool {
    let Some((tag, _)) = text.split_once("%}") else { return false };
    matches!(tag.trim_matches(['-', '+']).trim(), "generation" | "endgeneration")
}

fn raise_exception(message: String) -> Result<Value, minijinja::Error> {
    Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: String) -> Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now())
        .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

/// Python cannot iterate over `None`, and templates guard `tools` with this test.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// In Jinja2 anything with a length and an index is a sequence.
fn is_sequence(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map => true,
        ValueKind::Iterable => value.len().is_some(),
        _ => false,
    }
}
