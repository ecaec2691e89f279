//! A RON file as a tree in which every value knows its span.

use std::fmt;

use ron::value::RawValue;
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::diagnostic::{Diagnostic, Span};
use crate::limits;

/// One RON value, with where it was written.
#[derive(Clone, Debug)]
pub(crate) struct Tree {
    pub span: Span,
    pub kind: TreeKind,
}

/// What a RON value is.
#[derive(Clone, Debug)]
pub(crate) enum TreeKind {
    /// A string's contents.
    Text(String),
    /// A number or bool, as it was written.
    Bare(String),
    List(Vec<Tree>),
    Map(Vec<(Tree, Tree)>),
    Record(Record),
}

/// `Name`, `Name(field: value)` or `Name(item)`. The name may be left out.
#[derive(Clone, Debug, Default)]
pub(crate) struct Record {
    pub name: Word,
    pub fields: Vec<(Word, Tree)>,
    pub items: Vec<Tree>,
}

/// A name, with where it was written.
#[derive(Clone, Debug, Default)]
pub struct Word {
    pub text: String,
    pub span: Span,
}

impl Tree {
    pub fn parse(file: usize, text: &str) -> Result<Tree, Diagnostic> {
        let reader = Reader { file, text };
        reader.check_nesting()?;
        reader.tree(reader.decode(text)?)
    }

    /// The value of a record's field.
    pub fn field(&self, name: &str) -> Option<&Tree> {
        let TreeKind::Record(record) = &self.kind else { return None };
        record.fields.iter().find(|field| field.0.text == name).map(|field| &field.1)
    }

    /// Roughly the bytes that a copy of it takes.
    pub fn size(&self) -> usize {
        let inside: usize = match &self.kind {
            TreeKind::Text(text) | TreeKind::Bare(text) => text.len(),
            TreeKind::List(items) => items.iter().map(Tree::size).sum(),
            TreeKind::Map(pairs) => pairs.iter().map(|(key, value)| key.size() + value.size()).sum(),
            TreeKind::Record(record) => {
                record.fields.iter().map(|field| &field.1).chain(&record.items).map(Tree::size).sum()
            }
        };
        size_of::<Tree>() + inside
    }

    pub fn describe(&self) -> String {
        match &self.kind {
            TreeKind::Text(text) => format!("the string {text:?}"),
            TreeKind::Bare(text) => format!("`{text}`"),
            TreeKind::List(_) => "a list".into(),
            TreeKind::Map(_) => "a map".into(),
            TreeKind::Record(record) if record.name.text.is_empty() => "`(..)`".into(),
            TreeKind::Record(record) => format!("`{}`", record.name.text),
        }
    }
}

/// The file from which trees are made.
struct Reader<'a> {
    file: usize,
    text: &'a str,
}

impl<'a> Reader<'a> {
    /// `part` is a slice of the file, so its address gives its place.
    fn span(&self, part: &str) -> Span {
        let start = part.as_ptr().addr() - self.text.as_ptr().addr();
        Span { file: self.file, start, end: start + part.len() }
    }

    /// The RON parser looks ahead at every bracket, so depth is refused before it starts.
    fn check_nesting(&self) -> Result<(), Diagnostic> {
        let mut depth = 0usize;
        let mut rest = self.text;
        while let Some(first) = rest.chars().next() {
            let past = |end: &str, from: usize| rest[from..].find(end).map_or(rest.len(), |at| from + at + end.len());
            let taken = match first {
                '/' if rest.starts_with("//") => past("\n", 2),
                '/' if rest.starts_with("/*") => past("*/", 2),
                'r' if rest[1..].trim_start_matches('#').starts_with('"') => {
                    let hashes = rest[1..].len() - rest[1..].trim_start_matches('#').len();
                    past(&format!("\"{}", "#".repeat(hashes)), hashes + 2)
                }
                '"' => {
                    let mut escaped = false;
                    let closes = |c: char| {
                        let literal = std::mem::take(&mut escaped);
                        escaped = !literal && c == '\\';
                        !literal && c == '"'
                    };
                    rest[1..].find(closes).map_or(rest.len(), |at| at + 2)
                }
                _ => first.len_utf8(),
            };
            match first {
                '(' | '[' | '{' => depth += 1,
                ')' | ']' | '}' => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth > limits::FILE_NESTING {
                let message = format!("brackets nest more than {} deep", limits::FILE_NESTING);
                return Err(Diagnostic::at(self.span(&rest[..1]), message));
            }
            rest = &rest[taken..];
        }
        Ok(())
    }

    fn decode<T: Deserialize<'a>>(&self, part: &'a str) -> Result<T, Diagnostic> {
        ron::from_str(part).map_err(|error| {
            let place = error.span.end;
            let line: usize = part.split_inclusive('\n').take(place.line - 1).map(str::len).sum();
            let column = part[line..].char_indices().nth(place.col - 1).map_or(part.len() - line, |found| found.0);
            let at = line + column;
            Diagnostic::at(self.span(&part[at..at]), format!("this is not valid RON: {}", error.code))
        })
    }

    fn trees(&self, raws: Vec<&'a RawValue>) -> Result<Vec<Tree>, Diagnostic> {
        raws.into_iter().map(|raw| self.tree(raw)).collect()
    }

    fn tree(&self, raw: &'a RawValue) -> Result<Tree, Diagnostic> {
        let text = raw.trim().get_ron();
        let (name, rest) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
        let named = name.starts_with(char::is_alphabetic) && !matches!(name, "true" | "false");
        let kind = if text.starts_with('"') || (name == "r" && rest.starts_with(['"', '#'])) {
            TreeKind::Text(self.decode(text)?)
        } else if text.starts_with('[') {
            TreeKind::List(self.trees(self.decode(text)?)?)
        } else if text.starts_with('{') {
            let Entries(entries) = self.decode(text)?;
            let pairs = entries.into_iter().map(|(key, value)| Ok((self.tree(key)?, self.tree(value)?)));
            TreeKind::Map(pairs.collect::<Result<_, _>>()?)
        } else if named || text.starts_with('(') {
            TreeKind::Record(self.record(name, rest)?)
        } else {
            TreeKind::Bare(text.to_owned())
        };
        Ok(Tree { span: self.span(text), kind })
    }

    fn record(&self, name: &'a str, rest: &'a str) -> Result<Record, Diagnostic> {
        let mut record = Record { name: Word { text: name.to_owned(), span: self.span(name) }, ..Record::default() };
        if rest.is_empty() {
            return Ok(record);
        }
        let Inside { fields, items } = self.decode(rest)?;
        for (field, raw) in fields {
            // The parser does not say where a field's name is: it is the last one before the value.
            let start = self.text[..self.span(raw.get_ron()).start].rfind(&field).unwrap_or(0);
            let span = Span { file: self.file, start, end: start + field.len() };
            record.fields.push((Word { text: field, span }, self.tree(raw)?));
        }
        record.items = self.trees(items)?;
        Ok(record)
    }
}

/// A map's entries, in order and with repeats.
struct Entries<'a>(Vec<(&'a RawValue, &'a RawValue)>);

impl<'a> Deserialize<'a> for Entries<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Entries<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

/// What stands between a record's round brackets.
#[derive(Default)]
struct Inside<'a> {
    fields: Vec<(String, &'a RawValue)>,
    items: Vec<&'a RawValue>,
}

impl<'a> Deserialize<'a> for Inside<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Inside::default())
    }
}

impl<'a> Visitor<'a> for Inside<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("arguments in round brackets")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self.items.push(item);
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.fields.push(field);
        }
        Ok(self)
    }
}
