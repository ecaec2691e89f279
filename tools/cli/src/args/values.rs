//! Parsers of single values.

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use hipc_arch::Quantization;

pub const QUANTIZATIONS: [(&str, Quantization); 3] =
    [("q8_0", Quantization::Q8_0), ("q4_0", Quantization::Q4_0), ("f32", Quantization::F32)];

/// A parser for one of a few named values.
pub fn one_of<T: Copy + Send + Sync + 'static>(
    values: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    let find = |name: String| {
        values.iter().find(|value| value.0.eq_ignore_ascii_case(&name)).map(|value| value.1).ok_or("unknown value")
    };
    PossibleValuesParser::new(values.iter().map(|value| value.0)).try_map(find)
}

pub fn count(range: std::ops::RangeInclusive<usize>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(*range.start() as u64..=*range.end() as u64)
}

pub fn between(low: f32, high: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        text.parse()
            .ok()
            .filter(|value| (low..=high).contains(value))
            .ok_or(format!("expected a number from {low} to {high}"))
    }
}

/// The bytes in a count of gigabytes, which may have a fraction.
pub fn gigabytes(text: &str) -> Result<u64, String> {
    between(0.0, 1e6)(text).map(|gigabytes| (f64::from(gigabytes) * 1e9) as u64)
}

/// Token ids between commas or spaces, with or without square brackets.
#[derive(Clone)]
pub struct TokenList(pub Vec<i128>);

impl std::str::FromStr for TokenList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ids = text
            .trim()
            .trim_matches(['[', ']'])
            .split(|c: char| c == ',' || c.is_whitespace())
            .filter(|id| !id.is_empty());
        let ids =
            ids.map(|id| id.parse().map_err(|_| format!("`{id}` is not a token id"))).collect::<Result<Vec<_>, _>>()?;
        if ids.is_empty() { Err("there is no token id".into()) } else { Ok(Self(ids)) }
    }
}
