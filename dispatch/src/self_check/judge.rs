//! Holds what a GPU's launch wrote against the oracle's result, within limits that any honest rounding keeps.

use std::cmp::Reverse;

use hipc_ir::op::{index, rank};
use hipc_ir::primitive::attend::{Attend, EMPTY_LSE, Output, result_len};
use hipc_ir::primitive::linear::{Expand, Group};
use hipc_ir::primitive::merge::Partials;
use hipc_ir::primitive::program::Source;
use hipc_ir::tape::{Access, CacheShape, Encoding, Kernel, RowType, Type, Work};
use hipc_kernels::layout::Order;
use hipc_kernels::{codec, kv};
use rayon::prelude::*;

use super::oracle::{Argument, Call, Oracle, expanded_row, weight_row};
use super::partials;
use crate::Result;
use crate::noise::{self, Distance};

/// How many times its noise a row may be off.
const MARGIN: f64 = 8.0;
/// The noise of f32 on a real card. Tensor cores cut their sums toward zero, so that error grows with the length of a sum
/// and not with its root. This covers 64,000 terms.
const CARD_F32: f64 = 2.5e-4;
/// The error of an attention score, relative to the largest that its query and key could give.
const SCORE_ROUNDING: f64 = 1.0 / (1 << 22) as f64;
/// A row with fewer values than this may cancel to almost nothing by chance, while its rounding does not.
const SHORT_ROW: usize = 32;
/// Of a kernel that makes a choice for each value, one value in this many may have tipped.
const VALUES_PER_TIP: usize = 1000;

/// How a launch did.
pub(super) enum Judgement {
    Agrees,
    /// The CPU's own result is not finite, as with a damaged weight.
    Unknown,
    Differs {
        /// The difference, in words.
        what: String,
        /// Whether honest rounding can do this on rare inputs, so that only a second time proves a fault.
        may_be_chance: bool,
    },
}

/// One value that a launch stores, row by row.
struct Value {
    name: &'static str,
    found: Vec<Vec<f32>>,
    expected: Vec<Vec<f32>>,
    /// Without it, the two must be equal.
    noise: Option<f64>,
}

/// `outputs` has each argument's bytes after the launch.
///
/// # Safety
/// As for [`Oracle::expect`].
pub(super) unsafe fn judge(oracle: &mut Oracle, call: &Call, outputs: &[Vec<u8>]) -> Result<Judgement> {
    let values = match call.kernel.work {
        Work::Expand(expand) => return Ok(expansion(oracle, call, expand, &outputs[expand.output.param])),
        Work::Group(group) => vec![grouping(call, group, &outputs[group.output.param])],
        Work::Attend(Attend { output: Output::Split(split), gives_lse, .. }) => {
            // SAFETY: the caller vouches for the call.
            let mut arguments = unsafe { oracle.expect(call)? };
            let param = split.partials.param;
            let ty = RowType::f32(result_len(split.layout.heads, split.layout.width, gives_lse));
            let found = partials::merged(split.layout, gives_lse, &outputs[param], call.rows());
            let expected = codec::decode_rows(ty, arguments[param].bytes());
            Value { name: "its result", found, expected, noise: Some(noise::F32) }.apart_from_lse(split.layout)
        }
        _ => {
            // SAFETY: the caller vouches for the call.
            let mut arguments = unsafe { oracle.expect(call)? };
            let stored = |(param, argument)| stored_values(call, param, &outputs[param], argument);
            arguments.iter_mut().enumerate().flat_map(stored).collect()
        }
    };
    let mut inside = noise::together([CARD_F32, noise::inside(call.kernel)]);
    if let Work::Attend(attend) = &call.kernel.work {
        inside = noise::together([inside, SCORE_ROUNDING * largest_score(call, attend)]);
    }
    let mut judgements = values.into_iter().map(|value| value.judge(inside, makes_choices(call.kernel)));
    Ok(judgements.find(|judgement| !matches!(judgement, Judgement::Agrees)).unwrap_or(Judgement::Agrees))
}

fn stored_values(call: &Call, param: usize, found: &[u8], argument: &mut Argument) -> Vec<Value> {
    match (call.kernel.params[param].ty, argument.param.ty, argument.param.access) {
        (Type::Rows(ty), Type::Rows(host), Access::Write) => {
            let is_exact = ty.encoding == Encoding::U32 || call.kernel.traits().gives_indices;
            let noise = (!is_exact).then(|| noise::of_encoding(ty.encoding));
            let found = codec::decode_rows(ty, found);
            let expected = codec::decode_rows(host, argument.bytes());
            vec![Value { name: "its result", found, expected, noise }]
        }
        (Type::State(state), _, _) => {
            let ty = RowType::f32(state.floats);
            let found = codec::decode_rows(ty, found);
            let expected = codec::decode_rows(ty, argument.bytes());
            vec![Value { name: "the state that it leaves", found, expected, noise: Some(0.0) }]
        }
        (Type::Cache(cache), Type::Cache(host), Access::Write) => {
            let [found_keys, found_values] = written_slots(call, &cache, call.order, found);
            let [keys, values] = written_slots(call, &host, Order::Tiles, argument.bytes());
            let noise = Some(noise::of_encoding(noise::cache_encoding(cache.kv)));
            vec![
                Value { name: "a key that it caches", found: found_keys, expected: keys, noise },
                Value { name: "a value that it caches", found: found_values, expected: values, noise },
            ]
        }
        _ => Vec::new(),
    }
}

/// The keys, and the values, in the slots of the launch's rows.
fn written_slots(call: &Call, cache: &CacheShape, order: Order, pages: &[u8]) -> [Vec<Vec<f32>>; 2] {
    let mut keys = Vec::new();
    let mut values = Vec::new();
    for row in (0..call.rows()).map(|row| call.table.row(row)) {
        let Some(slot) = cache.slot_of(call.table, &row) else { continue };
        let mut both = kv::read(cache, order, &pages[slot.page_offset..], slot.in_page);
        values.push(both.split_off(cache.heads * cache.key_width));
        keys.push(both);
    }
    [keys, values]
}

/// A bound on the launch's scores. Some trained models have scores of many thousands, whose last bit moves a softmax.
fn largest_score(call: &Call, attend: &Attend) -> f64 {
    let longest = |rows: &[Vec<f32>], width: usize| {
        let vectors = rows.iter().flat_map(|row| row.chunks(width));
        vectors.map(|vector| noise::together(vector.iter().map(|&value| f64::from(value)))).fold(0.0, f64::max)
    };
    let ty = call.kernel.ty(attend.queries);
    let cache = call.kernel.ty(attend.cache);
    let queries = codec::decode_rows(ty, &call.inputs[attend.queries.param]);
    // The older keys are the trial's own, and small.
    let [keys, _] = written_slots(call, &cache, call.order, &call.inputs[attend.cache.param]);
    f64::from(attend.scale.get().abs()) * longest(&queries, ty.width) * longest(&keys, cache.key_width)
}

/// Whether a last bit can tip its result. A sampler's can too, but only once in some 100,000 draws, and a second draw
/// would often miss a real fault.
fn makes_choices(kernel: &Kernel) -> bool {
    let chooses = |source: &Source| matches!(source, Source::Op(op) if op.can_tip());
    let mut values = kernel.work.programs().flat_map(|program| &program.values);
    kernel.traits().gives_indices || values.any(|value| chooses(&value.source))
}

/// A matrix may not fit the host in f32, so it goes row by row.
fn expansion(oracle: &Oracle, call: &Call, expand: Expand, found: &[u8]) -> Judgement {
    let matrix = call.kernel.ty(expand.weight);
    let weights = oracle.weights();
    let judge_row = |row: usize| {
        let found = vec![expanded_row(found, matrix.columns, row)];
        let expected = vec![weight_row(weights, call, expand.weight.param, matrix.columns, row)];
        Value { name: "a row that it expands", found, expected, noise: Some(noise::BF16) }.judge(0.0, false)
    };
    let judgements = (0..matrix.rows).into_par_iter().map(judge_row);
    judgements.find_first(|judgement| !matches!(judgement, Judgement::Agrees)).unwrap_or(Judgement::Agrees)
}

/// The order within a task is free, so this compares the experts to which the tasks give each pair.
fn grouping(call: &Call, group: Group, found: &[u8]) -> Value {
    let Group { ids, experts, sweep, .. } = group;
    let chosen = call.kernel.ty(ids).width;
    let ids = codec::decode(RowType::f32(call.rows() * chosen), &call.inputs[ids.param]);
    let expected = Vec::from_iter(ids.iter().map(|&id| vec![index(id, experts) as f32]));

    let words = Vec::from_iter(found.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word) as usize));
    let (tasks, sorted) = words.split_at(group.task_list(call.kernel).pairs_at());
    let mut given = vec![Vec::new(); ids.len()];
    for &[expert, first, length] in tasks[1..].as_chunks().0.iter().take(words[0]) {
        for &pair in sorted.iter().skip(first).take(length.min(sweep)) {
            if let Some(experts) = given.get_mut(pair) {
                experts.push(expert as f32);
            }
        }
    }
    Value { name: "its grouping by expert", found: given, expected, noise: None }
}

impl Value {
    /// An attention's results, and then its log-sum-exps if it has any. Either could hide an error in the other.
    fn apart_from_lse(mut self, layout: Partials) -> Vec<Value> {
        // The error of a logarithm is absolute, however near zero it is, so each row gets a one for its scale.
        let cut = |row: &mut Vec<f32>| {
            let log_sums = row.split_off(layout.heads * layout.width).into_iter();
            log_sums.map(|lse| if lse == EMPTY_LSE { 0.0 } else { lse }).chain([1.0]).collect()
        };
        let found = self.found.iter_mut().map(cut).collect();
        let expected = self.expected.iter_mut().map(cut).collect();
        let log_sums = Value { name: "its log-sum-exp", found, expected, noise: self.noise };
        vec![self, log_sums]
    }

    /// `inside` is the noise of the launch's own arithmetic.
    fn judge(mut self, inside: f64, makes_choices: bool) -> Judgement {
        if self.expected.iter().flatten().any(|value| value.is_nan()) {
            return Judgement::Unknown;
        }
        let Some(noise) = self.noise else {
            if self.found == self.expected {
                return Judgement::Agrees;
            }
            return Judgement::Differs {
                what: format!("{} is not the CPU's", self.name),
                may_be_chance: makes_choices,
            };
        };
        if makes_choices {
            self.excuse_tipped();
        }
        // A device may turn an infinity into NaN, as when it scales a block of 8-bit values by it.
        let has_infinity = self.expected.iter().flatten().any(|value| value.is_infinite());
        let error = self.worst_error();
        if has_infinity && !error.is_finite() {
            return Judgement::Unknown;
        }
        let limit = MARGIN * noise::together([noise, inside]);
        if error <= limit {
            return Judgement::Agrees;
        }
        let what = if error.is_finite() {
            format!("{} is {error:.1e} from the CPU's, where rounding explains {limit:.1e}", self.name)
        } else {
            format!("{} is not finite, or was never written", self.name)
        };
        let is_short = self.expected.iter().any(|row| row.len() < SHORT_ROW);
        Judgement::Differs { what, may_be_chance: makes_choices || is_short }
    }

    /// Takes the few finite values that are furthest off as right.
    fn excuse_tipped(&mut self) {
        let pairs = self.found.iter_mut().flatten().zip(self.expected.iter().flatten());
        let mut finite = Vec::from_iter(pairs.filter(|(found, _)| found.is_finite()));
        let excused = finite.len() / VALUES_PER_TIP;
        if excused > 0 {
            finite.select_nth_unstable_by_key(excused, |(found, expected)| Reverse(rank((**found - **expected).abs())));
            finite.into_iter().take(excused).for_each(|(found, expected)| *found = *expected);
        }
    }

    /// The worst row's relative distance. In a long row that would hide one wrong value, so half of the largest
    /// difference counts too, relative to the largest value.
    fn worst_error(&mut self) -> f64 {
        let pairs = self.found.iter_mut().flatten().zip(self.expected.iter_mut().flatten());
        let mut largest_value = 0f32;
        let mut largest_difference = 0f32;
        for (found, expected) in pairs {
            // A mask may be infinite on both sides.
            if expected.is_infinite() && found == expected {
                *found = 0.0;
                *expected = 0.0;
            }
            largest_value = largest_value.max(expected.abs());
            largest_difference = largest_difference.max((*found - *expected).abs());
        }
        let rows = self.found.iter().zip(&self.expected);
        let distances = Vec::from_iter(rows.map(|(found, expected)| Distance::new(found, expected)));
        let usual_size = Distance::usual_size(&distances);
        let one_value = f64::from(largest_difference) / f64::from(largest_value.max(f32::MIN_POSITIVE)) / 2.0;
        distances.iter().map(|distance| distance.error(usual_size)).fold(one_value, f64::max)
    }
}
