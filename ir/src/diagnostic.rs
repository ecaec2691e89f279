//! Source files, spans, and errors that print as rustc's do.

use std::collections::HashSet;
use std::fmt;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// Errors shown in one report. The rest are only counted.
const MOST_SHOWN: usize = 50;

/// A range of bytes in one of a program's files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    pub(crate) file: usize,
    pub(crate) start: usize,
    pub(crate) end: usize,
}

impl Span {
    /// The opening bracket, which marks a long value without printing it.
    pub(crate) fn first_byte(self) -> Span {
        Span { end: self.start + 1, ..self }
    }
}

/// The text of a program and of the libraries that it uses.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    files: Vec<File>,
}

/// The name and text of a program or library.
#[derive(Clone, Debug)]
pub struct File {
    pub name: String,
    pub text: String,
    /// Whether it comes with hipc. Such a file keeps its primitives, whatever a user's file defines.
    pub is_built_in: bool,
}

impl Sources {
    pub(crate) fn add(&mut self, file: File) -> usize {
        self.files.push(file);
        self.files.len() - 1
    }

    /// Puts these files before those of `later`, and gives how far that moves each of its spans.
    pub(crate) fn put_before(&self, later: &mut Sources) -> usize {
        later.files.splice(..0, self.files.iter().cloned());
        self.files.len()
    }

    pub(crate) fn name(&self, file: usize) -> &str {
        &self.files[file].name
    }

    pub(crate) fn is_built_in(&self, span: Span) -> bool {
        self.files[span.file].is_built_in
    }

    pub fn text(&self, span: Span) -> &str {
        &self.files[span.file].text[span.start..span.end]
    }

    /// `file:line`.
    pub fn place(&self, span: Span) -> String {
        let File { name, text, .. } = &self.files[span.file];
        format!("{name}:{}", text[..span.start].matches('\n').count() + 1)
    }

    /// Prints the diagnostics. Those of one cause at one place, as in every layer of a model, are shown once.
    pub fn report(&self, diagnostics: &[Diagnostic]) -> Report {
        let mut seen = HashSet::new();
        let distinct: Vec<_> = diagnostics.iter().filter(|d| seen.insert(d.identity())).collect();
        let mut blocks: Vec<_> = distinct.iter().take(MOST_SHOWN).map(|d| self.render(d)).collect();
        if distinct.len() > MOST_SHOWN {
            blocks.push(format!("error: and {} more", distinct.len() - MOST_SHOWN));
        }
        Report(blocks.join("\n\n"))
    }

    pub fn render(&self, diagnostic: &Diagnostic) -> String {
        let mut group = annotate_snippets::Group::with_title(Level::ERROR.primary_title(&diagnostic.message));
        for (at, (span, label)) in diagnostic.labels.iter().enumerate() {
            let kind = if at == 0 { AnnotationKind::Primary } else { AnnotationKind::Context };
            let File { name, text, .. } = &self.files[span.file];
            let mark =
                kind.span(span.start..text.ceil_char_boundary(span.end)).label((!label.is_empty()).then_some(label));
            group = group.element(Snippet::source(text).path(name).annotation(mark));
        }
        let notes = diagnostic.notes.iter().map(|note| Level::NOTE.message(note));
        let help = diagnostic.help.iter().map(|help| Level::HELP.message(help));
        Renderer::plain().term_width(160).render(&[group.elements(notes.chain(help))])
    }
}

/// One fault, with the places that explain it. The first label is where it was found.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    message: String,
    labels: Vec<(Span, String)>,
    notes: Vec<String>,
    help: Option<String>,
}

impl Diagnostic {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), labels: Vec::new(), notes: Vec::new(), help: None }
    }

    pub fn at(span: Span, message: impl Into<String>) -> Self {
        Self::new(message).label(span, "")
    }

    pub fn label(mut self, span: Span, text: impl Into<String>) -> Self {
        self.labels.push((span, text.into()));
        self
    }

    pub fn note(mut self, text: impl Into<String>) -> Self {
        self.notes.push(text.into());
        self
    }

    pub fn help(mut self, text: impl Into<String>) -> Self {
        self.help = Some(text.into());
        self
    }

    /// Offers the known name that is closest to `name`, if one is close.
    pub fn suggest<S: AsRef<str>>(self, name: &str, known: impl IntoIterator<Item = S>) -> Self {
        match closest(name, known) {
            Some(near) => self.help(format!("did you mean `{near}`?")),
            None => self,
        }
    }

    /// Layers differ in their numbers alone.
    fn identity(&self) -> (Vec<Span>, String) {
        (self.labels.iter().map(|label| label.0).collect(), self.message.replace(|c: char| c.is_ascii_digit(), ""))
    }
}

/// The known name that `name` is most likely a misspelling of.
pub fn closest<S: AsRef<str>>(name: &str, known: impl IntoIterator<Item = S>) -> Option<String> {
    let most = (name.len() / 3).clamp(1, 3);
    let name = name.to_lowercase();
    let distance = |other: &str| strsim::damerau_levenshtein(&name, &other.to_lowercase());
    let similar = known.into_iter().filter(|other| other.as_ref().len().abs_diff(name.len()) <= most);
    let (distance, near) = similar.map(|other| (distance(other.as_ref()), other.as_ref().to_owned())).min()?;
    (distance <= most).then_some(near)
}

/// Printed diagnostics, each starting with `error:`.
#[derive(Clone, thiserror::Error)]
#[error("{0}")]
pub struct Report(pub String);

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
