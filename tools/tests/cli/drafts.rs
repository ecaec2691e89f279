//! The built-in drafters against transformers, draft by draft.
//!
//! A wrong drafter leaves the reply as it is and only slows it down, so the drafts themselves must be compared.

use serde_json::Value;

use crate::golden::Case;
use crate::support::{hipc, ids, list};

/// A draft whose golden logit is this near to the best one is a tie, and so neither right nor wrong.
const TIE: f64 = 1e-3;

/// How a run's drafts compare with the golden ones.
#[derive(Default)]
struct Tally {
    right: usize,
    wrong: Vec<String>,
}

impl Tally {
    /// Counts a round up to its first draft that is not the golden one, since the later ones may depend on that.
    fn add_round(&mut self, newest: usize, drafted: &[u32], golden_logits: &[Vec<f64>]) {
        for (&token, logits) in drafted.iter().zip(golden_logits) {
            let best = logits.iter().copied().fold(f64::MIN, f64::max);
            let shortfall = best - logits[token as usize];
            if shortfall > TIE {
                self.wrong.push(format!("{token} of {drafted:?}, after token {newest}"));
            }
            if shortfall > 0.0 {
                return;
            }
            self.right += 1;
        }
    }
}

fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Continues the golden's prompt greedily, by as many tokens as the golden has.
fn run(case: &Case, program: &str, device: &str, options: &[&str]) -> Value {
    let prompt = list(&case.golden.ids("prompt"));
    let count = case.golden.ids("greedy").len().to_string();
    let words: &[&str] =
        &["run", program, &case.weights, "--tokens", &prompt, "-n", &count, "--temp=0", "--device", device, "--json"];
    hipc(&[words, options].concat()).json()
}

/// The golden's `draft_logits[i]` are those of the round whose newest token is `greedy[i]`.
fn tally_rounds(case: &Case, report: &Value, what: &str) -> Tally {
    let tokens = ids(&report["tokens"]);
    let draft_len = case.golden.shape("draft_logits")[1];
    let logits = case.golden.rows("draft_logits");
    let golden_rounds: Vec<&[Vec<f64>]> = logits.chunks(draft_len).collect();
    // The golden says nothing once rounding has changed the reply, and in its last round the reply's end cuts the drafts.
    let comparable = common_prefix(&tokens, &case.golden.ids("greedy")).min(golden_rounds.len() - 1);

    let mut tally = Tally::default();
    let mut newest = 0;
    for round in report["rounds"].as_array().unwrap() {
        if newest >= comparable {
            break;
        }
        let drafted = ids(&round["drafted"]);
        assert_eq!(drafted.len(), draft_len, "{what}, after token {newest}");
        let accepted = common_prefix(&drafted, &tokens[newest + 1..]);
        assert_eq!(round["accepted"], accepted, "{what}, after token {newest}");
        tally.add_round(newest, &drafted, golden_rounds[newest]);
        newest += accepted + 1;
    }
    tally
}

/// On `reference` every draft must be the golden one. An executor that rounds may miss one, and one more in nine.
pub fn assert_drafts_match(case: &Case, program: &str, device: &str, options: &[&str]) {
    let what = format!("{} with {program} on {device}", case.weights);
    let draft_len = case.golden.shape("draft_logits")[1].to_string();
    let draft: &[&str] = &["--draft", case.drafter.as_deref().unwrap(), "--draft-len", &draft_len];
    let plain = run(case, program, device, &[]);
    let speculative = run(case, program, device, &[draft, options].concat());
    assert_eq!(speculative["tokens"], plain["tokens"], "{what}");
    if device == "reference" {
        assert_eq!(ids(&plain["tokens"]), case.golden.ids("greedy"), "{what}");
    }

    let Tally { right, wrong } = tally_rounds(case, &speculative, &what);
    let excused = if device == "reference" { 0 } else { 1 + right / 8 };
    assert!(right > 0 && wrong.len() <= excused, "{what}: {right} drafts agree, and these do not: {wrong:?}");
}

#[test]
fn every_drafter_drafts_the_golden_tokens() {
    for case in Case::all().iter().filter(|case| case.drafter.is_some()) {
        for device in ["reference", "cpu"] {
            assert_drafts_match(case, "auto", device, &[]);
        }
    }
}

/// No golden has this head's drafts, so this shows only that it loads and runs.
#[test]
fn the_draft_head_of_a_gguf_leaves_the_golden_reply() {
    for name in ["gguf-qwen35-q4_0", "gguf-qwen35-moe-q8_0"] {
        let case = Case::open(name);
        let found = run(&case, "auto", "reference", &["--draft=mtp", "--draft-len=2"]);
        assert_eq!(ids(&found["tokens"]), case.golden.ids("greedy"), "{name}");
        assert_eq!(ids(&found["rounds"][0]["drafted"]).len(), 2, "{name}");
    }
}
