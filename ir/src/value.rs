//! What an expression evaluates to while a program expands.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use serde_json::Value as Json;

use crate::id::NodeId;

/// A fault whose diagnostic has been recorded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reported;

/// A result whose fault, if it has one, needs no further report.
pub(crate) type Outcome<T> = Result<T, Reported>;

/// The result of an expression.
#[derive(Clone, Debug)]
pub(crate) enum Value {
    /// With the config key whose absence gave it, if one did.
    None(Option<Rc<str>>),
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Rc<str>),
    List(Rc<[Value]>),
    /// A part of the config, with its path.
    Table(Rc<str>, Rc<BTreeMap<String, Value>>),
    Array(Array),
}

/// One row's numbers, with their shape.
#[derive(Clone, Debug)]
pub(crate) struct Array {
    pub shape: Vec<usize>,
    pub data: Data,
    /// Inside `Experts` there is one copy for each chosen expert, along a first axis that programs do not see.
    pub copies: usize,
    /// For ids, a number that they are all below.
    pub below: Option<usize>,
}

/// An array's numbers, or the node that will compute them.
#[derive(Clone, Debug)]
pub(crate) enum Data {
    Known(Rc<[f64]>),
    Node(NodeId),
}

impl Array {
    pub fn known(shape: Vec<usize>, items: impl IntoIterator<Item = f64>) -> Self {
        Self { shape, data: Data::Known(items.into_iter().collect()), copies: 1, below: None }
    }

    /// The whole result of a node.
    pub fn of_node(node: NodeId, shape: Vec<usize>, copies: usize) -> Self {
        Self { shape, data: Data::Node(node), copies, below: None }
    }

    pub fn scalar(value: f64) -> Self {
        Self::known(Vec::new(), [value])
    }

    /// Elements in one copy.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The shape with another length for its last axis.
    pub fn with_width(&self, width: usize) -> Vec<usize> {
        [&self.shape[..self.shape.len().saturating_sub(1)], &[width]].concat()
    }

    pub fn as_scalar(&self) -> Option<f64> {
        match &self.data {
            Data::Known(items) if self.shape.is_empty() => Some(items[0]),
            _ => None,
        }
    }
}

impl Value {
    pub const NONE: Value = Value::None(None);

    pub fn from_config(json: &Json, path: &str) -> Value {
        let inside = |key: &dyn fmt::Display| if path.is_empty() { key.to_string() } else { format!("{path}.{key}") };
        match json {
            Json::Null => Value::None(Some(path.into())),
            Json::Bool(flag) => Value::Bool(*flag),
            Json::Number(number) => {
                number.as_i64().map_or(Value::Float(number.as_f64().unwrap_or(f64::NAN)), Value::Int)
            }
            Json::String(text) => Value::Text(text.as_str().into()),
            Json::Array(items) => Value::List(items.iter().map(|item| Value::from_config(item, path)).collect()),
            Json::Object(entries) => {
                // This is how transformers writes a number that JSON lacks.
                if let Some(Ok(number)) = json["__float__"].as_str().map(str::parse) {
                    return Value::Float(number);
                }
                let entries = entries.iter().map(|(key, item)| (key.clone(), Value::from_config(item, &inside(key))));
                Value::Table(path.into(), Rc::new(entries.collect()))
            }
        }
    }

    pub fn shape(sizes: &[usize]) -> Value {
        Value::List(sizes.iter().map(|&size| Value::Int(size as i64)).collect())
    }

    /// A table's entry. `none` has every key, so that a path may go on past a gap.
    pub fn key(&self, key: &str) -> Option<Value> {
        let absent =
            |path: &str| Value::None(Some(if path.is_empty() { key.into() } else { format!("{path}.{key}").into() }));
        match self {
            Value::None(path) => Some(path.as_deref().map_or(Value::NONE, absent)),
            Value::Table(path, entries) => {
                if let Some(value) = entries.get(key) {
                    return Some(value.clone());
                }
                // A number may be spelt otherwise, such as `07` for `7`.
                let spells_it = |name: &str| key.parse::<u64>().is_ok_and(|number| name.parse() == Ok(number));
                let respelt = entries.iter().find(|(name, _)| spells_it(name));
                Some(respelt.map_or_else(|| absent(path), |(_, value)| value.clone()))
            }
            _ => None,
        }
    }

    /// A list's items, or a text's characters.
    pub fn items(&self) -> Option<Rc<[Value]>> {
        match self {
            Value::List(items) => Some(items.clone()),
            Value::Text(text) => {
                Some(text.chars().map(|character| Value::Text(character.to_string().into())).collect())
            }
            _ => None,
        }
    }

    /// How many items a list has, characters a text, or entries a table. `none` has no items.
    pub fn len(&self) -> Option<usize> {
        match self {
            Value::None(_) => Some(0),
            Value::List(items) => Some(items.len()),
            Value::Text(text) => Some(text.chars().count()),
            Value::Table(_, entries) => Some(entries.len()),
            _ => None,
        }
    }

    /// Whether a list has an item, a text a piece, or a table a key, be its value null. `none` has nothing.
    pub fn contains(&self, wanted: &Value) -> Option<bool> {
        match (self, wanted) {
            (Value::List(items), _) => Some(items.iter().any(|item| item.equals(wanted))),
            (Value::Table(_, entries), Value::Text(key)) => Some(entries.contains_key(&**key)),
            (Value::Text(text), Value::Text(piece)) => Some(text.contains(&**piece)),
            (Value::None(_), _) => Some(false),
            _ => None,
        }
    }

    pub fn is_none(&self) -> bool {
        matches!(self, Value::None(_))
    }

    pub fn as_number(&self) -> Option<f64> {
        match *self {
            Value::Int(number) => Some(number as f64),
            Value::Float(number) => Some(number),
            _ => None,
        }
    }

    pub fn as_int(&self) -> Option<i64> {
        match *self {
            Value::Int(number) => Some(number),
            Value::Float(number) if number.fract() == 0.0 && number.abs() < 9e15 => Some(number as i64),
            _ => None,
        }
    }

    pub fn as_size(&self) -> Option<usize> {
        usize::try_from(self.as_int()?).ok().filter(|&size| size > 0)
    }

    pub fn as_shape(&self) -> Option<Vec<usize>> {
        if let Value::List(sizes) = self { sizes.iter().map(Value::as_size).collect() } else { None }
    }

    /// An absent flag is false.
    pub fn as_bool(&self) -> Option<bool> {
        match *self {
            Value::Bool(flag) => Some(flag),
            Value::None(_) => Some(false),
            _ => None,
        }
    }

    pub fn as_text(&self) -> Option<String> {
        if let Value::Text(text) = self { Some(text.to_string()) } else { None }
    }

    pub fn as_array(&self) -> Option<Array> {
        match self {
            Value::Array(array) => Some(array.clone()),
            Value::Bool(flag) => Some(Array::scalar(f64::from(*flag))),
            Value::List(items) if !items.is_empty() => {
                Some(Array::known(vec![items.len()], items.iter().map(Value::as_number).collect::<Option<Vec<_>>>()?))
            }
            _ => self.as_number().map(Array::scalar),
        }
    }

    pub fn equals(&self, other: &Value) -> bool {
        match (self, other) {
            (Value::None(_), Value::None(_)) => true,
            (Value::Bool(a), Value::Bool(b)) => a == b,
            (Value::Text(a), Value::Text(b)) => a == b,
            (Value::List(a), Value::List(b)) => a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| a.equals(b)),
            _ => self.as_number().is_some_and(|number| Some(number) == other.as_number()),
        }
    }

    /// Its items at every depth, and the bytes of its texts. The count stops soon after it passes `most`.
    pub fn size_up_to(&self, most: usize) -> usize {
        let mut size = 1;
        match self {
            Value::Text(text) => size += text.len(),
            Value::List(items) => {
                for item in items.iter() {
                    if size > most {
                        break;
                    }
                    size += item.size_up_to(most - size);
                }
            }
            _ => {}
        }
        size
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Value {
        array.as_scalar().map_or(Value::Array(array), Value::Float)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::None(None) => f.write_str("none"),
            Value::None(Some(path)) => write!(f, "none (the config has no `{path}`)"),
            Value::Bool(flag) => write!(f, "{flag}"),
            Value::Int(number) => write!(f, "{number}"),
            Value::Float(number) => write!(f, "{number:?}"),
            Value::Text(text) => write!(f, "'{}'", text.escape_debug()),
            Value::List(items) if items.len() > 8 => write!(f, "a list of {} items", items.len()),
            Value::List(items) => write!(f, "[{}]", items.iter().map(Value::to_string).collect::<Vec<_>>().join(", ")),
            Value::Table(path, _) => write!(f, "the config's table `{path}`"),
            Value::Array(array) => write!(f, "an array of shape {:?}", array.shape),
        }
    }
}
