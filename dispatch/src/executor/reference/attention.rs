//! The plain loops that define `Attend` and `ChooseKeys`.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use hipc_ir::CacheId;
use hipc_ir::graph::Cache;
use hipc_ir::op::{index, rank};
use hipc_ir::primitive::attend::{self, EMPTY_LSE};
use hipc_ir::primitive::choose_keys::{self, Rules};
use hipc_ir::primitive::score::{Formula, Table, Term, Variable};
use hipc_ir::table::Row;

use super::primitives::{At, Memory, dot};

/// A cache, as one row has it.
#[derive(Clone, Copy)]
pub(super) struct Keys<'a> {
    pub id: CacheId,
    pub cache: Cache,
    pub row: &'a Row,
    pub memory: &'a Memory,
}

impl<'a> Keys<'a> {
    fn entry(self, entry: usize) -> &'a [f32] {
        &self.memory.caches[&At::new(self.id, self.row, entry)]
    }

    fn key(self, entry: usize, head: usize) -> &'a [f32] {
        &self.entry(entry)[head * self.cache.key_width..][..self.cache.key_width]
    }

    fn value(self, entry: usize, head: usize) -> &'a [f32] {
        let Cache { heads, key_width, value_width, latent_width, .. } = self.cache;
        if latent_width > 0 {
            return &self.key(entry, head)[..latent_width];
        }
        &self.entry(entry)[heads * key_width + head * value_width..][..value_width]
    }
}

/// Whether a list that a `ChooseKeys` gave has an entry.
fn lists(list: &[f32], entry: usize) -> bool {
    list[1..=list[0] as usize].binary_search_by(|key| key.total_cmp(&(entry as f32))).is_ok()
}

pub(super) fn attend(node: &attend::Node, inputs: attend::Inputs<&[f32]>, keys: Keys) -> Vec<f32> {
    let mut results = Vec::new();
    let mut log_sums = Vec::new();
    for (head, query) in inputs.queries.chunks(keys.cache.key_width).enumerate() {
        let kv_head = head / (node.heads / keys.cache.heads);
        let list = inputs.only.map(|all| &all[kv_head % node.lists * all.len() / node.lists..]);
        let visible = keys.row.keys(keys.cache.every, node.window, node.most_ahead());
        let entries = Vec::from_iter(visible.filter(|&entry| list.is_none_or(|list| lists(list, entry))));
        if entries.is_empty() {
            results.resize(results.len() + keys.cache.read_width(), 0.0);
            log_sums.push(EMPTY_LSE);
            continue;
        }
        let score_of = |&entry: &usize| {
            let score = node.scale.get() * dot(query, keys.key(entry, kv_head));
            let variable = |variable| match variable {
                Variable::Score => score,
                Variable::Head => head as f32,
                Variable::QueryPosition => keys.row.rope_position as f32,
                Variable::KeyPosition => entry as f32,
            };
            node.formula.as_ref().map_or(score, |formula| evaluate(formula, variable, &inputs))
        };
        let scores = Vec::from_iter(entries.iter().map(score_of));
        let largest = scores.iter().copied().fold(f32::MIN, f32::max);
        let weights = Vec::from_iter(scores.iter().map(|score| (score - largest).exp()));
        let total: f32 = weights.iter().sum();
        let values = Vec::from_iter(entries.iter().map(|&entry| keys.value(entry, kv_head)));
        for at in 0..keys.cache.read_width() {
            let mixed: f32 = values.iter().zip(&weights).map(|(value, weight)| weight * value[at]).sum();
            results.push(mixed / total);
        }
        log_sums.push(largest + total.ln());
    }
    if node.gives_lse {
        results.extend(log_sums);
    }
    results
}

fn evaluate(formula: &Formula, variable: impl Fn(Variable) -> f32, inputs: &attend::Inputs<&[f32]>) -> f32 {
    let mut values = Vec::<f32>::new();
    for &term in formula.0.iter() {
        values.push(match term {
            Term::Variable(own) => variable(own),
            Term::Number(number) => number.get(),
            Term::Unary(op, operand) => op.apply(values[operand].into()) as f32,
            Term::Binary(op, left, right) => op.apply(values[left].into(), values[right].into()) as f32,
            Term::Select { condition, yes, no } => values[if values[condition] != 0.0 { yes } else { no }],
            Term::Load { table, index: at } => {
                let table = if table == Table::Row { inputs.row } else { inputs.constants }.unwrap_or_default();
                table[index(values[at], table.len())]
            }
        });
    }
    values[values.len() - 1]
}

pub(super) fn choose_keys(rules: Rules, inputs: choose_keys::Inputs<&[f32]>, keys: Keys) -> Vec<f32> {
    let end = keys.row.keys(keys.cache.every, None, 0).end;
    let candidates = rules.candidates(end);
    let entries_of = |nth: usize| nth * rules.group..end.min((nth + 1) * rules.group);
    let queries = Vec::from_iter(inputs.queries.chunks(keys.cache.key_width).enumerate());
    let mut all_lists = Vec::new();
    for (choice, queries) in queries.chunks(queries.len() / rules.choices).enumerate() {
        let key_score = |entry: usize| {
            let of_head = |&(head, query): &(usize, &[f32])| {
                let product = dot(query, keys.key(entry, choice % keys.cache.heads));
                inputs.weights.map_or(1.0, |weights| weights[head])
                    * if rules.rectifies { product.max(0.0) } else { product }
            };
            rank(queries.iter().map(of_head).sum())
        };
        let standing = |nth: usize| match entries_of(nth) {
            _ if nth < rules.first || nth + rules.last >= candidates => u32::MAX,
            entries if inputs.among.is_some_and(|among| !lists(among, entries.start)) => 0,
            entries if rules.by_best => entries.map(key_score).max().unwrap_or(0),
            entries if entries.len() == rules.group => key_score(entries.end - 1),
            _ => rank(0.0),
        };
        let mut groups = Vec::from_iter(0..candidates);
        groups.sort_by_cached_key(|&nth| Reverse(standing(nth)));
        let chosen = groups.into_iter().take(rules.count).flat_map(entries_of);
        let entries = BTreeSet::from_iter(chosen.chain(candidates * rules.group..end));

        all_lists.push(entries.len() as f32);
        all_lists.extend(entries.into_iter().map(|entry| entry as f32));
        all_lists.resize((choice + 1) * rules.list_len(), 0.0);
    }
    all_lists
}
