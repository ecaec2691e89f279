//! The tensors that make up one module, by the suffixes that each format gives them.

use std::collections::BTreeMap;

use crate::catalog::Stored;
use crate::scheme::Scheme;

/// Suffixes of the tensors that hold a module's codes.
pub(crate) const CODES: [&str; 5] = [".weight", ".weight_packed", ".qweight", ".blocks", ""];
/// Suffixes of the tensors that say what the codes are worth.
pub(crate) const SIDES: [&str; 13] = [
    ".scales",
    ".biases",
    ".global_scale",
    ".weight_scale",
    ".weight_scale_2",
    ".weight_global_scale",
    ".weight_scale_inv",
    ".scale_inv",
    ".scale",
    ".qzeros",
    ".weight_zero_point",
    ".g_idx",
    ".weight_g_idx",
];
/// What is needed only to quantize activations and caches, which hipc does not do in a checkpoint's way; and a shape that the
/// program knows already. A cache's may belong to the attention, and not to one of its matrices.
const NOT_NEEDED: [&str; 16] = [
    "input_scale",
    "input_scale_ub",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "k_zero_point",
    "v_zero_point",
    "k_bias",
    "v_bias",
    "weight_shape",
];
/// Those of them that a checkpoint may have in any scheme, or in none.
const NEVER_NEEDED: [&str; 4] = ["input_scale", "input_global_scale", "k_scale", "v_scale"];

/// The suffixes of the tensors that go with a module, and that nothing reads.
pub(crate) fn ignored(scheme: &Scheme) -> impl Iterator<Item = String> {
    let segments = if scheme.method().is_some() { &NOT_NEEDED[..] } else { &NEVER_NEEDED };
    segments.iter().map(|segment| format!(".{segment}"))
}

/// Whether a tensor's name is that of a scale or a zero point for a cache.
pub(crate) fn is_for_cache(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|last| NOT_NEEDED.contains(&last) && !last.ends_with("bias"))
}

/// Stacked experts are a parameter and not a module, so the parts of their format are joined to their name with `_`. This
/// gives the name with a dot there, if `is_quantized` holds of what comes before.
pub(crate) fn with_dotted_suffix(name: &str, is_quantized: impl Fn(&str) -> bool) -> Option<String> {
    let suffixes = CODES[..4].iter().chain(&SIDES).map(|suffix| &suffix[1..]).chain(NOT_NEEDED);
    let stem_before = |suffix| Some((name.strip_suffix(suffix)?.strip_suffix('_')?, suffix));
    let mut splits = suffixes.filter_map(stem_before).filter(|(stem, _)| !stem.ends_with(".weight"));
    let (stem, suffix) = splits.find(|(stem, _)| is_quantized(stem) || is_quantized(&format!("{stem}_blocks")))?;
    Some(format!("{stem}.{suffix}"))
}

/// A module's tensors. A format takes out the side tensors that it uses.
pub(crate) struct Parts<'a> {
    pub codes: &'a Stored,
    /// By suffix.
    pub sides: BTreeMap<&'static str, &'a Stored>,
    /// Whether their files have values, and not only headers.
    pub have_values: bool,
}

impl Parts<'_> {
    /// The side tensor with the first of these suffixes that is present.
    pub fn take_any(&mut self, suffixes: &[&str]) -> Option<Stored> {
        suffixes.iter().find_map(|&suffix| self.sides.remove(suffix)).cloned()
    }

    /// The same for one that the format needs. `why` explains the need, for when it is missing.
    pub fn take(&mut self, suffixes: &[&str], why: &str) -> Result<Stored, String> {
        let base = CODES.iter().find_map(|suffix| self.codes.name.strip_suffix(suffix)).unwrap_or_default();
        self.take_any(suffixes).ok_or_else(|| format!("`{base}{}` is missing: {why}", suffixes[0]))
    }
}
