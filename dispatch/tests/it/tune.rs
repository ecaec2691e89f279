//! A tuning changes no bit; the search keeps only what wins; and what it has kept serves later loads.

use hipc_arch::Quantization;
use hipc_dispatch::tune::{Timing, Trials, candidates, search};
use hipc_dispatch::{Card, Knob, Settings, Thresholds, Tuning};

use crate::support::*;

const DEFAULTS: Tuning = Tuning::default_for(Card { multiprocessors: 132, shared_bytes: 228 << 10 });

/// Every knob at its least, on a card of few and small multiprocessors.
fn least() -> Tuning {
    let small = Tuning::default_for(Card { multiprocessors: 1, shared_bytes: 100 << 10 });
    Knob::ALL.into_iter().fold(small, |tuning, knob| knob.turn(tuning, knob.values[0]).unwrap())
}

#[test]
fn no_card_and_no_knob_changes_a_bit() {
    let mut model = built_in("qwen3-moe");
    assert!(Quantization::Q4_0.apply(&mut model));
    let text = tokens(&model, 71, 1);
    let mut engine = engine(&model, &Settings { thresholds: Thresholds::default(), ..settings(gpu(), 71) });
    let most =
        Knob::ALL.into_iter().fold(DEFAULTS, |tuning, knob| knob.turn(tuning, *knob.values.last().unwrap()).unwrap());
    let [usual, least, most] = [DEFAULTS, least(), most].map(|tuning| {
        engine.tune(tuning);
        logits(&mut engine, &text, 70)
    });
    assert!(same_bits(&least, &usual) && same_bits(&most, &usual));
}

#[test]
fn a_kept_tuning_serves_the_same_model_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let settings = Settings { tuning_cache: Some(folder.path().join("tuning")), ..settings(gpu(), 4) };
    let load = |config| engine(&built_in(config), &settings);
    let first = load("llama");
    let defaults = first.tuning().unwrap();
    let tuned = Tuning { card: defaults.card, ..least() };
    let file = first.keep_tuning(tuned).unwrap();

    let second = load("llama");
    assert_eq!(second.tuning(), Some(tuned));
    assert_eq!(second.compiler().family_hash().unwrap(), first.compiler().family_hash().unwrap());
    assert_eq!(load("qwen3-moe").tuning(), Some(defaults));
    std::fs::write(file, "{}").unwrap();
    assert_eq!(load("llama").tuning(), Some(defaults));
}

#[test]
fn a_kept_tuning_serves_the_model_with_any_drafter() {
    let folder = tempfile::tempdir().unwrap();
    let settings = Settings { tuning_cache: Some(folder.path().to_owned()), ..settings(gpu(), 40) };
    for (target, drafter) in DRAFTERS {
        let alone = engine(&built_in(target), &settings);
        let tuned = Tuning { card: alone.tuning().unwrap().card, ..least() };
        alone.keep_tuning(tuned).unwrap();
        assert_eq!(engine(&drafted(target, drafter), &settings).tuning(), Some(tuned), "{drafter}");
    }
}

/// A card whose times are made up. Its timed launches take no notice of `tiled_warps`.
struct MadeUp<F>(F);

impl<F: FnMut(Tuning) -> Timing> Trials for MadeUp<F> {
    fn differ(&self, first: Tuning, second: Tuning) -> bool {
        Tuning { tiled_warps: second.tiled_warps, ..first } != second
    }

    fn time(&mut self, tuning: Tuning) -> hipc_dispatch::Result<Timing> {
        Ok(self.0(tuning))
    }
}

fn timing(seconds: [f64; 2]) -> Timing {
    Timing { seconds: seconds.into(), bits: "the same".into() }
}

#[test]
fn the_search_keeps_what_is_faster_at_no_cost_elsewhere() {
    let time = |tuning: Tuning| {
        let mut seconds = [1.0, 1.0];
        seconds[0] -= 0.05 * tuning.matmul_blocks as f64;
        // Too small a gain, and a gain that another batch pays for.
        seconds[1] -= 0.001 * tuning.attention_depth as f64;
        if tuning.tiled_depth == 2 {
            seconds = [seconds[0] * 1.1, seconds[1] * 0.5];
        }
        timing(seconds)
    };
    let mut told = 0;
    let tuned = search(DEFAULTS, &mut MadeUp(time), || told += 1).unwrap();
    assert_eq!(tuned.tuning, Tuning { matmul_blocks: 4, ..DEFAULTS });
    assert_eq!([told, tuned.tried.len()], [candidates(), candidates() - 1]);
    assert!(tuned.tuned_seconds[0] < tuned.default_seconds[0]);
}

#[test]
fn a_card_that_only_warms_up_keeps_its_defaults() {
    let mut runs = 0;
    let time = |_| {
        runs += 1;
        timing([if runs == 1 { 2.0 } else { 1.0 }; 2])
    };
    assert_eq!(search(DEFAULTS, &mut MadeUp(time), || {}).unwrap().tuning, DEFAULTS);
}

#[test]
fn a_setting_that_changes_a_bit_is_named() {
    let time = |tuning: Tuning| Timing { seconds: vec![1.0], bits: (tuning.attention_depth == 8).to_string() };
    let error = search(DEFAULTS, &mut MadeUp(time), || {}).unwrap_err().to_string();
    assert!(error.starts_with("attention-depth 8 gives other logits"), "{error}");
}
