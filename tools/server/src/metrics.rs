//! Counters, in the text format of Prometheus.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hipc_dispatch::Stats;

use super::locked;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The upper bounds of a histogram's buckets.
const SECONDS: [f64; 13] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0, 600.0];

/// How a request ended.
#[derive(Clone, Copy)]
pub enum Outcome {
    Finished,
    Cancelled,
    Failed,
    /// The request was at fault.
    Refused,
    /// The queue was full.
    Busy,
}

/// The labels of [`Outcome`], in its order.
const OUTCOMES: [&str; 5] = ["finished", "cancelled", "failed", "refused", "busy"];

/// Everything that `/metrics` reports.
#[derive(Default)]
pub struct Metrics {
    /// The figures of each scheduler that has run, as it last published them. A model has one place here.
    stats: Mutex<Vec<Published>>,
    outcomes: [AtomicU64; OUTCOMES.len()],
    pub first_token: Histogram,
    pub duration: Histogram,
}

/// One model's figures: those of its scheduler, and the counts of the ones that it had before.
#[derive(Clone, Copy, Default)]
struct Published {
    present: Stats,
    past: Stats,
}

/// Times that any thread may add to, counted in the buckets of [`SECONDS`].
#[derive(Default)]
pub struct Histogram(Mutex<Observed>);

/// A histogram's counts and sum.
#[derive(Default)]
struct Observed {
    /// For each bound, how many times were at most that long.
    within: [u64; SECONDS.len()],
    count: u64,
    sum: f64,
}

impl Metrics {
    pub fn new(models: usize) -> Self {
        Self { stats: Mutex::new(vec![Published::default(); models]), ..Self::default() }
    }

    pub fn publish(&self, model: usize, stats: Stats) {
        locked(&self.stats)[model].present = stats;
    }

    /// Keeps the counts of a model that has been unloaded.
    pub fn retire(&self, model: usize) {
        let Published { present, past } = &mut locked(&self.stats)[model];
        let last = std::mem::take(present);
        *past =
            sum(*past, Stats { running: 0, waiting: 0, prefixes: 0, pages: 0, free_pages: 0, cached_pages: 0, ..last });
    }

    pub fn is_idle(&self, model: usize) -> bool {
        let stats = locked(&self.stats)[model].present;
        stats.running + stats.waiting == 0
    }

    pub fn count(&self, outcome: Outcome) {
        self.outcomes[outcome as usize].fetch_add(1, Relaxed);
    }

    pub fn render(&self) -> String {
        let stats =
            locked(&self.stats).iter().flat_map(|model| [model.present, model.past]).fold(Stats::default(), sum);
        let gauges = [
            ("requests_running", "Requests that are being computed", stats.running),
            ("requests_waiting", "Requests that wait for a place or for pages", stats.waiting),
            ("prefixes", "Saved prefixes", stats.prefixes),
            ("pages", "Pages in the cache", stats.pages),
            ("pages_free", "Pages that nothing holds", stats.free_pages),
            ("pages_cached", "Pages that only saved prefixes hold", stats.cached_pages),
        ];
        let counters = [
            ("preemptions_total", "Times that a running request gave up its pages", stats.preemptions),
            ("prompt_tokens_total", "Tokens of prompts", stats.prompt_tokens),
            ("cached_tokens_total", "Tokens of prompts that a saved prefix had", stats.cached_tokens),
            ("generated_tokens_total", "Tokens of replies", stats.generated_tokens),
            ("pictures_total", "Images, or tiles of them, that a tower has run on", stats.pictures),
            ("drafted_tokens_total", "Tokens that the drafter proposed", stats.drafted),
            ("accepted_tokens_total", "Proposed tokens that the model agreed with", stats.accepted),
        ];
        let mut text = heading("requests_total", "counter", "Requests that have ended");
        for (label, count) in OUTCOMES.iter().zip(&self.outcomes) {
            text += &format!("hipc_requests_total{{outcome=\"{label}\"}} {}\n", count.load(Relaxed));
        }
        for (name, help, value) in gauges {
            text += &format!("{}hipc_{name} {value}\n", heading(name, "gauge", help));
        }
        for (name, help, value) in counters {
            text += &format!("{}hipc_{name} {value}\n", heading(name, "counter", help));
        }
        text += &self.first_token.render("first_token_seconds", "From a request's arrival to its first token");
        text + &self.duration.render("request_seconds", "From a request's arrival to its last token")
    }
}

impl Histogram {
    pub fn observe(&self, time: Duration) {
        let mut observed = locked(&self.0);
        let seconds = time.as_secs_f64();
        for (count, bound) in observed.within.iter_mut().zip(SECONDS) {
            if seconds <= bound {
                *count += 1;
            }
        }
        observed.count += 1;
        observed.sum += seconds;
    }

    fn render(&self, name: &str, help: &str) -> String {
        let Observed { within, count, sum } = *locked(&self.0);
        let mut text = heading(name, "histogram", help);
        for (bound, count) in SECONDS.iter().zip(within) {
            text += &format!("hipc_{name}_bucket{{le=\"{bound}\"}} {count}\n");
        }
        text += &format!("hipc_{name}_bucket{{le=\"+Inf\"}} {count}\n");
        text += &format!("hipc_{name}_sum {sum}\n");
        text += &format!("hipc_{name}_count {count}\n");
        text
    }
}

fn sum(a: Stats, b: Stats) -> Stats {
    Stats {
        running: a.running + b.running,
        waiting: a.waiting + b.waiting,
        prefixes: a.prefixes + b.prefixes,
        pages: a.pages + b.pages,
        free_pages: a.free_pages + b.free_pages,
        cached_pages: a.cached_pages + b.cached_pages,
        preemptions: a.preemptions + b.preemptions,
        prompt_tokens: a.prompt_tokens + b.prompt_tokens,
        cached_tokens: a.cached_tokens + b.cached_tokens,
        generated_tokens: a.generated_tokens + b.generated_tokens,
        pictures: a.pictures + b.pictures,
        drafted: a.drafted + b.drafted,
        accepted: a.accepted + b.accepted,
    }
}

fn heading(name: &str, kind: &str, help: &str) -> String {
    format!("# HELP hipc_{name} {help}.\n# TYPE hipc_{name} {kind}\n")
}
