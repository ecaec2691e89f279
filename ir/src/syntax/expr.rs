//! Expressions: a subset of Python's, parsed by precedence climbing.

use super::Word;
use crate::diagnostic::{Diagnostic, Span};
use crate::limits;

/// An expression, with where it was written.
#[derive(Clone, Debug)]
pub(crate) struct Expr {
    pub span: Span,
    pub kind: ExprKind,
    depth: usize,
}

/// What an expression is.
#[derive(Clone, Debug)]
pub(crate) enum ExprKind {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// Literal text, with no holes.
    Text(String),
    /// The pieces of text that has `{expression}` holes.
    Join(Vec<Expr>),
    Name(String),
    List(Vec<Expr>),
    Field(Box<Expr>, String),
    Index(Box<Expr>, Vec<Subscript>),
    Call(Word, Vec<Expr>),
    Negate(Box<Expr>),
    Not(Box<Expr>),
    Infix(Infix, Box<[Expr; 2]>),
    /// The value if true, the condition, and the value if false.
    Choice(Box<[Expr; 3]>),
}

/// What stands for one axis between square brackets.
#[derive(Clone, Debug)]
pub(crate) enum Subscript {
    At(Expr),
    Slice(Option<Expr>, Option<Expr>),
}

/// An operator with two sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Infix {
    Or,
    And,
    In,
    NotIn,
    Equal,
    NotEqual,
    LessEqual,
    GreaterEqual,
    Less,
    Greater,
    Add,
    Subtract,
    Power,
    Multiply,
    FloorDivide,
    Divide,
    Remainder,
}

const NOT: u8 = 3;
const COMPARE: u8 = 4;
const SIGN: u8 = 7;

/// Spelling and precedence. A spelling stands before any other that it starts with.
const INFIXES: [(&str, Infix, u8); 17] = [
    ("or", Infix::Or, 1),
    ("and", Infix::And, 2),
    ("in", Infix::In, COMPARE),
    ("not in", Infix::NotIn, COMPARE),
    ("==", Infix::Equal, COMPARE),
    ("!=", Infix::NotEqual, COMPARE),
    ("<=", Infix::LessEqual, COMPARE),
    (">=", Infix::GreaterEqual, COMPARE),
    ("<", Infix::Less, COMPARE),
    (">", Infix::Greater, COMPARE),
    ("+", Infix::Add, 5),
    ("-", Infix::Subtract, 5),
    ("**", Infix::Power, 8),
    ("*", Infix::Multiply, 6),
    ("//", Infix::FloorDivide, 6),
    ("/", Infix::Divide, 6),
    ("%", Infix::Remainder, 6),
];

const KEYWORDS: [&str; 10] = ["or", "and", "not", "in", "if", "else", "none", "true", "false", "pi"];

impl Infix {
    pub fn spelling(self) -> &'static str {
        INFIXES.iter().find(|entry| entry.1 == self).map_or("", |entry| entry.0)
    }
}

pub(crate) fn is_name(text: &str) -> bool {
    let first = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    first && text.chars().all(is_word) && !KEYWORDS.contains(&text)
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

impl Expr {
    /// `span` is where `text` stands. If escapes made it longer, every part of the expression gets all of it.
    pub fn parse(text: &str, span: Span) -> Result<Expr, Diagnostic> {
        let mut parser = Parser { text, span, at: 0, nesting: 0 };
        let expr = parser.expression()?;
        if parser.rest().is_empty() { Ok(expr) } else { Err(parser.expected("an operator or the end")) }
    }

    /// Parses literal text with `{expression}` holes.
    pub fn parse_name(text: &str, span: Span) -> Result<Expr, Diagnostic> {
        Parser { text, span, at: 0, nesting: 0 }.template(None)
    }

    pub fn none(span: Span) -> Expr {
        Expr { span, kind: ExprKind::None, depth: 1 }
    }

    pub fn children(&self) -> Vec<&Expr> {
        match &self.kind {
            ExprKind::None
            | ExprKind::Bool(_)
            | ExprKind::Int(_)
            | ExprKind::Float(_)
            | ExprKind::Text(_)
            | ExprKind::Name(_) => Vec::new(),
            ExprKind::Join(items) | ExprKind::List(items) | ExprKind::Call(_, items) => items.iter().collect(),
            ExprKind::Field(inner, _) | ExprKind::Negate(inner) | ExprKind::Not(inner) => vec![inner],
            ExprKind::Infix(_, sides) => sides.iter().collect(),
            ExprKind::Choice(parts) => parts.iter().collect(),
            ExprKind::Index(array, subscripts) => {
                let bounds = subscripts.iter().flat_map(|subscript| match subscript {
                    Subscript::At(index) => [Some(index), None],
                    Subscript::Slice(from, to) => [from.as_ref(), to.as_ref()],
                });
                std::iter::once(&**array).chain(bounds.flatten()).collect()
            }
        }
    }

    /// Each use of a name, with where it stands.
    pub fn names(&self) -> Vec<(&str, Span)> {
        let mut names = Vec::new();
        self.walk(&mut |part| {
            if let ExprKind::Name(name) = &part.kind {
                names.push((name.as_str(), part.span));
            }
        });
        names
    }

    /// Visits this expression and all inside it.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Expr)) {
        visit(self);
        self.children().into_iter().for_each(|child| child.walk(visit));
    }
}

/// An expression that is being parsed.
struct Parser<'a> {
    text: &'a str,
    span: Span,
    at: usize,
    nesting: usize,
}

/// An expression, or the first fault in its text.
type Parsed = Result<Expr, Diagnostic>;

impl<'a> Parser<'a> {
    fn span(&self, start: usize, end: usize) -> Span {
        let exact = self.span.end - self.span.start == self.text.len();
        if exact { Span { start: self.span.start + start, end: self.span.start + end, ..self.span } } else { self.span }
    }

    fn rest(&self) -> &'a str {
        self.text[self.at..].trim_start()
    }

    fn next_start(&self) -> usize {
        self.text.len() - self.rest().len()
    }

    fn sees(&self, token: &str) -> bool {
        self.rest().strip_prefix(token).is_some_and(|after| !(token.ends_with(is_word) && after.starts_with(is_word)))
    }

    fn eat(&mut self, token: &str) -> bool {
        let seen = self.sees(token);
        if seen {
            self.at = self.next_start() + token.len();
        }
        seen
    }

    fn expect(&mut self, token: &str) -> Result<(), Diagnostic> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn expected(&self, what: &str) -> Diagnostic {
        let start = self.next_start();
        let next = self.rest().chars().next();
        let found = next.map_or("the end of the expression".into(), |c| format!("`{c}`"));
        Diagnostic::at(
            self.span(start, start + next.map_or(0, char::len_utf8)),
            format!("expected {what}, found {found}"),
        )
    }

    fn too_deep(&self) -> Diagnostic {
        Diagnostic::at(self.span, format!("this expression nests more than {} deep", limits::EXPRESSION_NESTING))
    }

    fn node(&self, start: usize, kind: ExprKind) -> Parsed {
        let mut expr = Expr { span: self.span(start, self.at), kind, depth: 0 };
        expr.depth = 1 + expr.children().iter().map(|child| child.depth).max().unwrap_or(0);
        if expr.depth > limits::EXPRESSION_NESTING { Err(self.too_deep()) } else { Ok(expr) }
    }

    fn nested(&mut self, parse: impl FnOnce(&mut Self) -> Parsed) -> Parsed {
        self.nesting += 1;
        let parsed = if self.nesting > limits::EXPRESSION_NESTING { Err(self.too_deep()) } else { parse(self) };
        self.nesting -= 1;
        parsed
    }

    fn expression(&mut self) -> Parsed {
        let start = self.next_start();
        let value = self.binding(0)?;
        if !self.eat("if") {
            return Ok(value);
        }
        let condition = self.binding(0)?;
        self.expect("else")?;
        let otherwise = self.nested(Self::expression)?;
        self.node(start, ExprKind::Choice(Box::new([value, condition, otherwise])))
    }

    /// An expression whose operators all bind tighter than `floor`.
    fn binding(&mut self, floor: u8) -> Parsed {
        self.nested(|parser| {
            let start = parser.next_start();
            let mut left = parser.prefixed()?;
            let mut compared = false;
            while let Some(&(spelling, infix, level)) = INFIXES.iter().find(|entry| parser.sees(entry.0)) {
                if level <= floor {
                    break;
                }
                if compared && level == COMPARE {
                    return Err(parser.expected("`and` between two comparisons"));
                }
                compared = level == COMPARE;
                parser.eat(spelling);
                let right = parser.binding(if infix == Infix::Power { SIGN } else { level })?;
                left = parser.node(start, ExprKind::Infix(infix, Box::new([left, right])))?;
            }
            Ok(left)
        })
    }

    fn prefixed(&mut self) -> Parsed {
        let start = self.next_start();
        let kind = if self.eat("not") {
            ExprKind::Not(Box::new(self.binding(NOT)?))
        } else if self.eat("-") {
            ExprKind::Negate(Box::new(self.binding(SIGN)?))
        } else {
            return self.postfixed();
        };
        self.node(start, kind)
    }

    fn postfixed(&mut self) -> Parsed {
        let start = self.next_start();
        let mut value = self.atom()?;
        loop {
            let kind = if self.eat(".") {
                ExprKind::Field(Box::new(value), self.word().ok_or_else(|| self.expected("a key"))?.text)
            } else if self.eat("[") {
                ExprKind::Index(Box::new(value), self.separated("]", Self::subscript)?)
            } else {
                return Ok(value);
            };
            value = self.node(start, kind)?;
        }
    }

    fn subscript(&mut self) -> Result<Subscript, Diagnostic> {
        let from = if self.sees(":") { None } else { Some(self.expression()?) };
        match (self.eat(":"), from) {
            (false, Some(index)) => Ok(Subscript::At(index)),
            (_, from) if self.sees("]") || self.sees(",") => Ok(Subscript::Slice(from, None)),
            (_, from) => Ok(Subscript::Slice(from, Some(self.expression()?))),
        }
    }

    fn separated<T>(&mut self, end: &str, item: fn(&mut Self) -> Result<T, Diagnostic>) -> Result<Vec<T>, Diagnostic> {
        let mut items = Vec::new();
        while !self.eat(end) {
            items.push(item(self)?);
            if !self.eat(",") && !self.sees(end) {
                return Err(self.expected(&format!("`,` or `{end}`")));
            }
        }
        Ok(items)
    }

    fn word(&mut self) -> Option<Word> {
        let start = self.next_start();
        let rest = self.rest();
        let length = rest.find(|c| !is_word(c)).unwrap_or(rest.len());
        self.at = start + length;
        (length > 0).then(|| Word { text: rest[..length].to_owned(), span: self.span(start, self.at) })
    }

    fn atom(&mut self) -> Parsed {
        let start = self.next_start();
        if self.eat("(") {
            let inner = self.expression()?;
            self.expect(")")?;
            return Ok(inner);
        }
        if self.eat("'") {
            let text = self.template(Some('\''))?;
            return self.node(start, text.kind);
        }
        let kind = if self.eat("[") {
            ExprKind::List(self.separated("]", Self::expression)?)
        } else if self.rest().starts_with(|c: char| c.is_ascii_digit()) {
            self.number()?
        } else {
            let word = self.word().ok_or_else(|| self.expected("a value"))?;
            match word.text.as_str() {
                "none" => ExprKind::None,
                "true" => ExprKind::Bool(true),
                "false" => ExprKind::Bool(false),
                "pi" => ExprKind::Float(std::f64::consts::PI),
                text if !is_name(text) => {
                    return Err(Diagnostic::at(word.span, format!("expected a value, found `{text}`")));
                }
                _ if self.eat("(") => ExprKind::Call(word, self.separated(")", Self::expression)?),
                _ => ExprKind::Name(word.text),
            }
        };
        self.node(start, kind)
    }

    fn number(&mut self) -> Result<ExprKind, Diagnostic> {
        let start = self.next_start();
        let rest = self.rest();
        let continues =
            |at: usize, c: char| is_word(c) || c == '.' || (matches!(c, '+' | '-') && rest[..at].ends_with(['e', 'E']));
        let length = rest.char_indices().find(|&(at, c)| !continues(at, c)).map_or(rest.len(), |found| found.0);
        self.at = start + length;
        let digits = rest[..length].replace('_', "");
        let float = || digits.parse().ok().filter(|number: &f64| number.is_finite()).map(ExprKind::Float);
        let number = digits.parse().ok().map(ExprKind::Int).or_else(float);
        number
            .ok_or_else(|| Diagnostic::at(self.span(start, self.at), format!("`{}` is not a number", &rest[..length])))
    }

    /// Text up to the closing quote, or to the end if there is none to look for.
    fn template(&mut self, quote: Option<char>) -> Parsed {
        let start = self.at;
        let mut pieces = Vec::new();
        loop {
            let from = self.at;
            let rest = &self.text[self.at..];
            let length = rest.find(|c| c == '{' || Some(c) == quote).unwrap_or(rest.len());
            self.at += length;
            pieces.push(self.node(from, ExprKind::Text(rest[..length].to_owned()))?);
            if !self.eat("{") {
                break;
            }
            pieces.push(self.expression()?);
            self.expect("}")?;
        }
        if quote.is_some() {
            self.expect("'")?;
        }
        if pieces.len() == 1 { Ok(pieces.remove(0)) } else { self.node(start, ExprKind::Join(pieces)) }
    }
}
