//! Models whose layers are dealt out to several cards.

use hipc_arch::Model;
use hipc_dispatch::{Capacity, Compiler, Engine, Request, Sampling, Settings, Speculation, Target};
use hipc_ir::DeviceId;
use hipc_ir::lower::{Options, Placement};
use hipc_ir::tape::{Key, Tape, Work};

use crate::self_check::passes;
use crate::support::*;

fn on_cards(count: usize, context: usize) -> Settings {
    Settings { gpus: cards(count), ..settings(gpu(), context) }
}

fn compiler(model: &Model, placement: Placement, count: usize) -> Compiler {
    let options = Options { placement, ..Options::default() };
    let one = Compiler::new(model.graph.clone(), &*model.weights, Target::Cuda(90), options);
    one.on_equal_cards(&Vec::from_iter(0..count), 64).unwrap()
}

/// The devices in the order in which they run.
fn turns(tape: &Tape) -> Vec<usize> {
    let mut devices = Vec::from_iter(tape.launches.iter().map(|launch| launch.device.0));
    devices.dedup();
    devices
}

#[test]
fn logits_have_the_bits_of_one_card() {
    // The second one's last layers read the caches of an earlier card.
    for (config, count) in
        [("llama", 4), ("gemma4-e", 4), ("gemma4-moe", 2), ("qwen35", 2), ("qwen4", 4), ("deepseek", 2)]
    {
        let model = built_in(config);
        let text = tokens(&model, 7, 1);
        let mut split = engine(&model, &Settings { poison: config == "gemma4-e", ..on_cards(count, 7) });
        assert!(split.compiler().card_count() > 1, "{config}");
        assert!(same_bits(&logits(&mut split, &text, 3), &run(&model, gpu(), &text, 3)), "{config}");
    }
}

#[test]
fn a_prompt_in_many_chunks_gives_the_reply_of_one_card() {
    let model = built_in("qwen35");
    // Chunks of 40 rows call the library, and the third is replayed.
    let prompt = tokens(&model, 4 * 40 + 3, 2);
    let reply = |count| {
        let mut engine = engine(&model, &Settings { batch_rows: Some(40), ..on_cards(count, prompt.len()) });
        let sequence = engine.open(Sampling::GREEDY).unwrap();
        engine.feed(&sequence, &prompt).unwrap();
        engine.logits().unwrap()
    };
    assert!(same_bits(&reply(3), &reply(1)));
}

#[test]
fn every_deal_of_every_model_passes_the_verifier() {
    let models = CONFIGS.map(built_in).into_iter().chain(DRAFTERS.map(|(target, drafter)| drafted(target, drafter)));
    for (nth, model) in models.enumerate() {
        let model = in_format(model, "q4_0");
        let whole = Placement::default();
        let helped = Placement { main_layers: Some(3), host_experts: true, host_tables: true, ..whole };
        for (placement, count) in [(whole, 2), (whole, 3), (whole, 16), (helped, 2), (helped, 4)] {
            let compiler = compiler(&model, placement, count);
            for (rows, wanted, hidden) in [(1, 1, true), (4, 4, false), (512, 1, false)] {
                for draft in [false, model.graph.drafter.is_some()] {
                    let tape = compiler.tape(Key { draft, ..Key::serving(rows, wanted, hidden && !draft) });
                    let tape = tape.unwrap_or_else(|fault| panic!("model {nth} on {count}, {rows} rows: {fault}"));
                    compiler.abridge(&tape, true).unwrap();
                }
            }
        }
    }
}

#[test]
fn every_family_can_be_dealt_out() {
    for (name, model) in seeded_families("bf16") {
        let tape = compiler(&model, Placement::default(), 3).tape(Key::serving(64, 1, false));
        tape.unwrap_or_else(|fault| panic!("{name}: {fault}"));
    }
}

#[test]
fn each_card_runs_once_in_a_forward_and_takes_only_from_the_one_before() {
    // These have rotations, and an n-gram table, that later layers take from before the first.
    for config in ["qwen35", "qwen4"] {
        let compiler = compiler(&built_in(config), Placement::default(), 4);
        let tape = compiler.tape(Key::serving(512, 1, false)).unwrap();
        assert!(compiler.card_count() >= 3);
        assert_eq!(turns(&tape), Vec::from_iter(0..compiler.card_count()), "{config}");
        let is_transfer = |at: usize| matches!(tape.kernels[tape.launches[at].kernel].work, Work::Transfer(_));
        for (at, launch) in tape.launches.iter().enumerate().filter(|&(at, _)| is_transfer(at)) {
            assert_eq!(tape.buffers[launch.args[0]].device, DeviceId(launch.device.0 - 1));
            assert!(is_transfer(at - 1) || tape.launches[at - 1].device != launch.device, "{config}: launch {at}");
        }
    }
}

#[test]
fn a_card_may_be_left_with_no_layer() {
    let model = built_in("llama");
    assert_eq!(engine(&model, &on_cards(8, 4)).compiler().card_count(), model.graph.hidden.len());
}

#[test]
fn taps_move_no_layer() {
    let model = built_in("qwen35");
    let tapped = Model { graph: model.graph.tapping(vec![model.graph.hidden[0]]).into(), ..built_in("qwen35") };
    let placement = Placement { main_layers: Some(2), ..Placement::default() };
    let [plain, tapped] = [&model, &tapped].map(|model| compiler(model, placement, 2));
    assert_eq!(plain.family_hash().unwrap(), tapped.family_hash().unwrap());
}

#[test]
fn the_cards_come_before_the_host() {
    let model = built_in("qwen35");
    let whole = engine(&model, &settings(gpu(), 16)).gpu_bytes();
    let open = |count, gpu_memory| {
        let settings = Settings { gpu_memory: Some(gpu_memory), ..on_cards(count, 16) };
        Engine::new(model.graph.clone(), model.weights.clone(), &settings, &|_, _| {}).unwrap()
    };
    assert!(open(1, whole - 1).compiler().uses_host());
    let split = open(2, whole - 1);
    assert!(!split.compiler().uses_host() && split.compiler().card_count() == 2 && split.gpu_bytes() < whole);
}

/// Two turns of a chat, of which the second starts from the first one's prefix, and how many drafts were accepted.
pub fn chat(model: &Model, settings: &Settings) -> (Vec<u32>, usize) {
    let speculation = Speculation { guess: None, length: Some(3) };
    let mut scheduler =
        scheduler(model, &Settings { batch_rows: Some(4), ..settings.clone() }, Capacity::CHAT, speculation);
    let mut text = tokens(model, 8, 1);
    let mut accepted = 0;
    for turn in 0..2 {
        let reply =
            generate(&mut scheduler, Request::new(text.clone(), Sampling { temperature: 8.0, ..Sampling::GREEDY }, 8));
        assert_eq!(reply.cached > 0, turn > 0);
        accepted += reply.rounds.iter().map(|round| round.accepted).sum::<usize>();
        text.extend(reply.tokens.into_iter().chain([1]));
    }
    (text, accepted)
}

#[test]
fn drafts_and_saved_prefixes_change_no_reply() {
    for (target, drafter) in DRAFTERS {
        let (expected, _) = chat(&built_in(target), &on_cards(1, 40));
        let (found, accepted) = chat(&drafted(target, drafter), &on_cards(3, 40));
        assert!(found == expected && accepted > 0, "{drafter}");
    }
}

#[test]
fn each_card_passes_the_self_check() {
    passes("two cards", &built_in("gemma4-moe"), 4, 0, |settings| settings.gpus = cards(2));
}
