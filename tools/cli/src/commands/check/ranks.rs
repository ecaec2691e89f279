//! What tensor parallelism costs a model: the weights that are held more than once, and the collectives.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use hipc_arch::Model;
use hipc_dispatch::{Compiler, size};
use hipc_ir::graph::shard::Repeat;
use hipc_ir::lower::Options;
use hipc_ir::primitive::collective::Kind;
use hipc_ir::tape::Key;
use serde::Serialize;

/// The report on a sharded model.
#[derive(Serialize)]
pub(super) struct Ranks {
    pub ranks: usize,
    /// What one device would hold.
    weight_bytes: u64,
    /// What the ranks hold beyond that, between them.
    repeated_bytes: u64,
    /// Largest first.
    repeated: Vec<Repeated>,
    /// The caches of which the ranks together hold some heads more than once.
    repeated_caches: Vec<RepeatedCaches>,
    /// Of one decoded token.
    collectives: Vec<Collectives>,
}

/// The matrices of one name, in any layer, that are repeated for one cause.
#[derive(Serialize)]
struct Repeated {
    name: String,
    tensors: usize,
    bytes: u64,
    cause: &'static str,
}

/// The caches that have one count of heads, and one on each rank.
#[derive(Serialize)]
struct RepeatedCaches {
    caches: usize,
    heads: usize,
    heads_on_each_rank: usize,
}

/// All of one kind.
#[derive(Serialize)]
struct Collectives {
    kind: &'static str,
    count: usize,
    /// What each rank puts into them.
    bytes: usize,
}

fn in_words(cause: Repeat) -> &'static str {
    match cause {
        Repeat::TooSmall => "too small to be worth a collective",
        Repeat::SharedRows => "its heads or groups of rows do not divide among the ranks",
        Repeat::SharedColumns => "its groups of columns do not divide among the ranks",
        Repeat::Table => "a table that is not by token",
    }
}

/// A tensor's name, with `*` for each number.
fn in_any_layer(name: &str) -> String {
    Vec::from_iter(name.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part })).join(".")
}

fn repeated(compiler: &Compiler) -> Result<Vec<Repeated>> {
    let mut by_name = BTreeMap::new();
    for repeat in compiler.repeats()? {
        let name = in_any_layer(&compiler.graph.tensors[repeat.tensor].name);
        let first = Repeated { name: name.clone(), tensors: 0, bytes: 0, cause: in_words(repeat.cause) };
        let alike = by_name.entry((name, repeat.cause)).or_insert(first);
        alike.tensors += 1;
        alike.bytes += repeat.bytes;
    }
    let mut all = Vec::from_iter(by_name.into_values());
    all.sort_by_key(|alike| std::cmp::Reverse(alike.bytes));
    Ok(all)
}

fn repeated_caches(compiler: &Compiler) -> Vec<RepeatedCaches> {
    let mut by_heads = BTreeMap::new();
    for (whole, own) in compiler.graph.caches.iter().zip(&compiler.tape_graph().caches) {
        if compiler.options.ranks * own.heads > whole.heads {
            let first = RepeatedCaches { caches: 0, heads: whole.heads, heads_on_each_rank: own.heads };
            by_heads.entry([whole.heads, own.heads]).or_insert(first).caches += 1;
        }
    }
    by_heads.into_values().collect()
}

fn collectives(compiler: &Compiler) -> Result<Vec<Collectives>> {
    let mut by_kind = BTreeMap::<Kind, Collectives>::new();
    for meeting in compiler.tape(Key::serving(1, 1, false))?.meetings() {
        let alike =
            by_kind.entry(meeting.kind).or_insert(Collectives { kind: meeting.kind.name(), count: 0, bytes: 0 });
        alike.count += 1;
        alike.bytes += meeting.bytes;
    }
    Ok(by_kind.into_values().collect())
}

impl Ranks {
    /// Gives nothing for a model that has one rank.
    pub fn of(compiler: &Compiler, model: &Model, context: usize) -> Result<Option<Self>> {
        let ranks = compiler.options.ranks;
        if ranks == 1 {
            return Ok(None);
        }
        let one_rank = Options { ranks: 1, ..compiler.options };
        let whole = Compiler::new(model.graph.clone(), &*model.weights, compiler.target, one_rank);
        let repeated = repeated(compiler)?;
        Ok(Some(Self {
            ranks,
            weight_bytes: whole.footprint(context)?.weights,
            repeated_bytes: repeated.iter().map(|alike| alike.bytes).sum(),
            repeated,
            repeated_caches: repeated_caches(compiler),
            collectives: collectives(compiler)?,
        }))
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "collectives for each token, with the bytes that each rank puts in:")?;
        for Collectives { kind, count, bytes } in &self.collectives {
            writeln!(f, "  {count:>5} {kind} {:>10}", size(*bytes as u64))?;
        }
        for RepeatedCaches { caches, heads, heads_on_each_rank } in &self.repeated_caches {
            let ranks = self.ranks;
            writeln!(
                f,
                "in {caches} cache(s), each of the {ranks} ranks keeps {heads_on_each_rank} of the {heads} K/V head(s)"
            )?;
        }
        if self.repeated.is_empty() {
            return writeln!(f, "no matrix is repeated");
        }
        let percent = 100.0 * self.repeated_bytes as f64 / self.weight_bytes as f64;
        let [repeated, weights] = [self.repeated_bytes, self.weight_bytes].map(size);
        writeln!(f, "repeated, over all ranks: {repeated}, which is {percent:.1}% of the model's {weights}")?;
        for Repeated { name, tensors, bytes, cause } in &self.repeated {
            writeln!(f, "  {:>10} {tensors:>4} x {name}: {cause}", size(*bytes))?;
        }
        Ok(())
    }
}
