//! A GPU's attention against f64, at real head sizes, for any mix of rows.

use std::ops::Range;

use hipc_arch::Model;
use hipc_dispatch::{Engine, Feed, Sampling, Sequence, Settings, Thresholds, Want};
use hipc_ir::format::Format;
use hipc_ir::lower::Options;
use hipc_ir::tape::Kv;
use hipc_kernels::codec::{from_bf16, to_bf16};

use crate::support::*;

const TOKENS: usize = 50;

/// The shape of one attention.
#[derive(Clone, Copy, Debug)]
struct Heads {
    queries: usize,
    keys: usize,
    width: usize,
    window: Option<usize>,
}

/// Those of Gemma 4 E4B, 12B and 26B-A4B, and of Qwen3.5-27B and 35B-A3B.
const PUBLISHED: [Heads; 7] = [
    Heads { queries: 8, keys: 2, width: 256, window: Some(512) },
    Heads { queries: 8, keys: 2, width: 512, window: None },
    Heads { queries: 16, keys: 8, width: 256, window: Some(1024) },
    Heads { queries: 16, keys: 1, width: 512, window: None },
    Heads { queries: 16, keys: 2, width: 512, window: None },
    Heads { queries: 24, keys: 4, width: 256, window: None },
    Heads { queries: 16, keys: 2, width: 256, window: None },
];
/// Widths that are no whole stages, and groups that are no whole tiles.
const ODD: [Heads; 3] = [
    Heads { queries: 6, keys: 2, width: 80, window: Some(70) },
    Heads { queries: 19, keys: 1, width: 38, window: None },
    Heads { queries: 2, keys: 2, width: 576, window: None },
];

/// Which rows a tape attends for.
#[derive(Clone, Copy, PartialEq)]
enum Attending {
    /// Those that want logits, so a long past costs little.
    Wanted,
    /// All, because the result also feeds a cache.
    All,
}

/// An element of a token's queries, keys or values. Queries and keys are long enough for a few keys to stand out.
fn element(table: u64, token: usize, column: usize) -> f32 {
    let mut random = fastrand::Rng::with_seed(table << 40 | (token as u64) << 20 | column as u64);
    from_bf16(to_bf16(4.0 * random.f32() - 2.0))
}

/// One attention, whose queries, keys and values are looked up, and whose result is the logits.
struct Case {
    heads: Heads,
    engine: Engine,
    kv: Kv,
    /// Each open sequence, with its tokens.
    sequences: Vec<(Sequence, Vec<u32>)>,
    random: fastrand::Rng,
}

impl Case {
    fn model(Heads { queries, keys, width, window }: Heads, attending: Attending) -> Model {
        let look_up = |name: &str, heads: usize| {
            format!(
                r#"Lookup(in: "token", out: "{name}", weight: "{name}", shape: "[{TOKENS}, {heads} * {width}]"),
                Map(out: "{name}", is: "reshape({name}, [{heads}, {width}])"),"#
            )
        };
        let tables = [look_up("q", queries), look_up("k", keys), look_up("v", keys)].concat();
        let window = window.map_or("none".into(), |window| window.to_string());
        let end = match attending {
            Attending::Wanted => r#"Logits(in: "a")"#,
            Attending::All => {
                r#"Map(out: "b", is: "reshape(a[:8], [1, 8])"), CacheWrite(cache: "later", keys: "b", values: "b"),
                Attend(in: "b", out: "b", cache: "later", scale: 1, window: 1), Logits(in: "concat(b, a[8:])")"#
            }
        };
        let steps = format!(
            r#"{tables} CacheWrite(cache: "kv", keys: "k", values: "v"),
            Attend(in: "q", out: "a", cache: "kv", scale: "1 / sqrt({width})", window: "{window}"), {end}"#
        );
        let tables = ["q", "k", "v"].into_iter().zip(0..);
        tables.fold(program(&steps, Format::BF16), |model, (name, table)| {
            plant(model, name, move |token, column| element(table, token, column))
        })
    }

    fn new(heads: Heads, attending: Attending, lowering: Options) -> Self {
        let usual = settings(gpu(), 2400);
        let thresholds = Thresholds::default();
        let settings = Settings { sequences: 40, cache_tokens: Some(8192), lowering, thresholds, ..usual };
        let engine = engine(&Self::model(heads, attending), &settings);
        Self {
            heads,
            engine,
            kv: lowering.kv.unwrap_or(Kv::Bf16),
            sequences: Vec::new(),
            random: fastrand::Rng::with_seed(1),
        }
    }

    /// Opens a sequence for each length of a past.
    fn open(&mut self, pasts: &[usize]) {
        for &past in pasts {
            let sequence = self.engine.open(Sampling::GREEDY).unwrap();
            let tokens = Vec::from_iter((0..past).map(|_| self.random.u32(..TOKENS as u32)));
            // One size of batch keeps the tapes few.
            for tokens in tokens.chunks(16) {
                self.engine.run_batch(&[Feed { sequence: &sequence, tokens, want: Want::Nothing }], false).unwrap();
            }
            self.sequences.push((sequence, tokens));
        }
    }

    /// What the last of these tokens sees.
    fn expected(&self, tokens: &[u32]) -> Vec<f32> {
        let Heads { queries, keys, width, window } = self.heads;
        let seen = &tokens[tokens.len().saturating_sub(window.unwrap_or(usize::MAX))..];
        let count = |token: usize| seen.iter().filter(|&&other| other as usize == token).count() as f64;
        let vector = |table: u64, token: usize, columns: Range<usize>| {
            let mut vector = Vec::from_iter(columns.map(|column| element(table, token, column)));
            if self.kv == Kv::Q8 && table > 0 {
                hipc_kernels::kv::round(&mut vector);
            }
            Vec::from_iter(vector.into_iter().map(f64::from))
        };
        let mut result = Vec::new();
        for head in 0..queries {
            let shared = head / (queries / keys);
            let columns = shared * width..(shared + 1) * width;
            let query = vector(0, tokens[tokens.len() - 1] as usize, head * width..(head + 1) * width);
            let mut sums = vec![0.0; width];
            let mut total = 0.0;
            // Equal tokens have equal keys.
            for token in 0..TOKENS {
                let score: f64 = query.iter().zip(vector(1, token, columns.clone())).map(|(q, k)| q * k).sum();
                let weight = count(token) * (score / (width as f64).sqrt()).exp();
                total += weight;
                sums.iter_mut().zip(vector(2, token, columns.clone())).for_each(|(sum, value)| *sum += weight * value);
            }
            result.extend(sums.iter().map(|sum| (sum / total) as f32));
        }
        result
    }

    /// Feeds the first sequences so many rows each, checks every row that is wanted, and gives their logits.
    #[track_caller]
    fn step(&mut self, feeds: &[(usize, Want)]) -> Vec<f32> {
        for ((_, tokens), &(rows, _)) in self.sequences.iter_mut().zip(feeds) {
            tokens.extend((0..rows).map(|_| self.random.u32(..TOKENS as u32)));
        }
        let mut batch = Vec::new();
        let mut expected = Vec::new();
        for ((sequence, tokens), &(rows, want)) in self.sequences.iter().zip(feeds) {
            batch.push(Feed { sequence, tokens: &tokens[tokens.len() - rows..], want });
            let wanted = match want {
                Want::Nothing => 0,
                Want::Last => rows.min(1),
                Want::All => rows,
            };
            expected.extend((tokens.len() - wanted..tokens.len()).map(|last| self.expected(&tokens[..=last])));
        }
        self.engine.run_batch(&batch, false).unwrap();
        let found = self.engine.logits().unwrap();
        let worst = errors(&found, &expected.concat(), expected.len())[expected.len() - 1];
        // The softmax's weights are rounded to bf16, or to the sum of two.
        let limit = if self.kv.is_wide() { 2e-5 } else { 3e-3 };
        assert!(worst < limit, "{:?}, {feeds:?}: {worst}", self.heads);
        found
    }
}

/// One deep row; 17 sequences at unlike depths; and a short turn at depth beside two of those.
fn check_wanted_rows(heads: Heads, lowering: Options) {
    let mut case = Case::new(heads, Attending::Wanted, lowering);
    case.open(&[1100, 63, 64, 127, 200]);
    case.open(&Vec::from_iter(0..12));
    case.step(&[(1, Want::All)]);
    case.step(&[(1, Want::All); 17]);
    case.step(&[(0, Want::All), (1, Want::All), (3, Want::Nothing), (5, Want::Last), (33, Want::All)]);
}

#[test]
fn the_widest_and_the_most_shared_heads_agree_with_f64() {
    check_wanted_rows(PUBLISHED[0], Options::default());
    check_wanted_rows(PUBLISHED[3], Options::default());
}

#[test]
#[ignore = "it takes minutes with no GPU, so .ci/slow runs it"]
fn published_geometries_attend_as_f64_does() {
    for heads in PUBLISHED {
        check_wanted_rows(heads, Options::default());
        for kv in [Kv::Q8, Kv::F16] {
            check_wanted_rows(heads, Options { kv: Some(kv), ..Options::default() });
        }
    }
}

#[test]
fn odd_heads_agree_with_f64_on_any_page_and_in_eight_bits() {
    let pages = [(32, Kv::Q8), (128, Kv::Bf16), (64, Kv::Q8)];
    for (heads, (page, kv)) in ODD.into_iter().zip(pages) {
        check_wanted_rows(heads, Options { page, kv: Some(kv), ..Options::default() });
    }
}

#[test]
fn odd_heads_agree_with_f64_in_a_wide_cache() {
    for (heads, (page, kv)) in ODD.into_iter().zip([(32, Kv::F32), (128, Kv::F16)]) {
        check_wanted_rows(heads, Options { page, kv: Some(kv), ..Options::default() });
    }
}

/// A prompt's last row stands apart from its others in the table, and more than 32 runs take the plan a second round.
#[test]
fn a_prompt_may_join_many_sequences_that_decode() {
    let heads = Heads { queries: 4, keys: 2, width: 64, window: Some(100) };
    let mut case = Case::new(heads, Attending::All, Options::default());
    case.open(&[150]);
    case.open(&Vec::from_iter(0..35));
    let mut feeds = [(1, Want::All); 36];
    feeds[0] = (45, Want::Last);
    feeds[33] = (21, Want::All);
    feeds[34] = (7, Want::Nothing);
    case.step(&feeds);
}

/// The rows of a tile begin in different chunks of a window, and have more chunks than splits.
#[test]
fn rows_that_share_a_tile_get_the_bits_that_they_get_alone() {
    let heads = Heads { queries: 2, keys: 1, width: 32, window: Some(200) };
    let model = Case::model(heads, Attending::Wanted);
    let text = tokens(&model, 340, 1);
    for attention_splits in [3, 128] {
        let mut settings = settings(gpu(), 340);
        settings.thresholds.attention_splits = attention_splits;
        settings.lowering.exact = true;
        let mut engine = engine(&model, &settings);
        let alone = logits(&mut engine, &text, 1);
        for rows in [13, 100] {
            assert!(same_bits(&logits(&mut engine, &text, rows), &alone), "{attention_splits} splits, {rows} rows");
        }
    }
}

/// A page keeps what its last sequence has left in it.
#[test]
fn values_that_a_row_does_not_see_may_be_anything() {
    let heads = Heads { queries: 2, keys: 1, width: 32, window: None };
    let model = plant(Case::model(heads, Attending::Wanted), "v", |token, _| if token == 0 { f32::NAN } else { 1.0 });
    for kv in [Kv::Bf16, Kv::F16, Kv::F32, Kv::Q8] {
        let mut settings = settings(gpu(), 16);
        settings.lowering.kv = Some(kv);
        let mut engine = engine(&model, &settings);
        let spoiling = engine.open(Sampling::GREEDY).unwrap();
        engine.run_batch(&[Feed { sequence: &spoiling, tokens: &[0; 16], want: Want::Nothing }], false).unwrap();
        engine.close(spoiling);
        assert!(logits(&mut engine, &[1, 2, 3], 1).iter().all(|value| (value - 1.0).abs() < 0.01), "{kv:?}");
    }
}
