//! Writes calls in a dialect's own form, for a template that cannot.

use serde_json::Value;

use crate::Call;
use crate::dialect::pattern::Filling;
use crate::dialect::rows::Envelope;
use crate::dialect::{Calls, Dialect, Syntax};
use crate::schema::type_name;
use crate::tojson::spaced_json;

impl Dialect {
    /// The text of a reply that makes these calls.
    pub fn write_calls(&self, calls: &[&Call]) -> String {
        let format = &self.calls;
        let size = if format.between.is_some() { calls.len().max(1) } else { 1 };
        let sections = calls.chunks(size).enumerate().map(|(nth, calls)| section(format, calls, nth * size));
        let next = format.next.as_ref().map_or("\n".to_owned(), |next| next.write(Filling::default()));
        self.marks.spell(&Vec::from_iter(sections).join(&next))
    }
}

/// `first` is the number of its first call.
fn section(format: &Calls, calls: &[&Call], first: usize) -> String {
    let written = calls.iter().zip(first..).map(|(call, number)| one(format, call, &number.to_string()));
    let between = format.between.as_ref().map(|between| between.write(Filling::default())).unwrap_or_default();
    let mut body = Vec::from_iter(written).join(&between);
    if let Syntax::Envelope(Envelope { listed: true, .. }) = format.syntax {
        body = format!("[{body}]");
    }
    let filling = Filling { name: &calls[0].name, ..Filling::default() };
    format.opens[0].write(filling) + &body + &format.close.write(filling)
}

fn one(format: &Calls, call: &Call, id: &str) -> String {
    let filling = Filling { name: &call.name, id, ..Filling::default() };
    let object = Value::from(call.arguments.clone());
    let arguments = match &format.syntax {
        Syntax::Json => spaced_json(&object),
        Syntax::Envelope(envelope) => format!("{}{}}}", envelope.opening(&call.name, id), spaced_json(&object)),
        Syntax::Quoted { quote } => quoted(&object, &quote.write(filling)),
        Syntax::Python => {
            let members = call.arguments.iter().map(|(key, value)| format!("{key}={}", python(value)));
            format!("({})", Vec::from_iter(members).join(", "))
        }
        Syntax::Tagged(tags) => {
            let member = |(key, value): (&String, &Value)| {
                let filling = Filling { key, kind: type_name(value), ..filling };
                let text = value.as_str().map_or_else(|| spaced_json(value), str::to_owned);
                let (open, close) = (tags.open.write(filling), tags.close.write(filling));
                format!("{open}{pad}{text}{pad}{close}{after}", pad = tags.pad, after = tags.after)
            };
            call.arguments.iter().map(member).collect()
        }
    };
    let head = format.heads.first().map(|head| head.write(filling)).unwrap_or_default();
    head + &arguments + &format.tail.write(filling)
}

impl Envelope {
    /// Its text before the arguments. The name and the id need no escapes.
    pub fn opening(&self, name: &str, id: &str) -> String {
        let id = self.id.as_ref().map(|key| format!("\"{key}\": \"{id}\", ")).unwrap_or_default();
        match &self.keys {
            Some([name_key, arguments_key]) => format!("{{{id}\"{name_key}\": \"{name}\", \"{arguments_key}\": "),
            None => format!("{{{id}\"{name}\": "),
        }
    }
}

fn quoted(value: &Value, quote: &str) -> String {
    match value {
        Value::String(text) => format!("{quote}{text}{quote}"),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(|item| quoted(item, quote))).join(",")),
        Value::Object(fields) => {
            let mut members = Vec::from_iter(fields.iter().map(|(key, item)| format!("{key}:{}", quoted(item, quote))));
            members.sort_by_key(|member| member.to_lowercase());
            format!("{{{}}}", members.join(","))
        }
        _ => value.to_string(),
    }
}

fn python(value: &Value) -> String {
    match value {
        Value::Null => "None".to_owned(),
        Value::Bool(flag) => if *flag { "True" } else { "False" }.to_owned(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(python)).join(", ")),
        Value::Object(fields) => {
            let members = fields.iter().map(|(key, item)| format!("{}: {}", Value::from(key.as_str()), python(item)));
            format!("{{{}}}", Vec::from_iter(members).join(", "))
        }
        _ => value.to_string(),
    }
}
