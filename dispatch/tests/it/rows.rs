//! A row's bits do not depend on what shares its step, nor on how the step is run.

use hipc_dispatch::{DeviceKind, Error, Feed, Isa, Overlap, Sampling, Settings, Want};

use crate::support::*;

#[test]
fn the_cpu_gives_the_same_bits_for_any_rows_threads_and_instruction_set() {
    for config in CONFIGS {
        let model = built_in(config);
        let tokens = tokens(&model, 150, 1);
        let single = run(&model, DeviceKind::Cpu, &tokens, 1);

        for (isa, threads) in Isa::available().into_iter().zip([3, 2, 1, 5].into_iter().cycle()) {
            let mut engine = engine(&model, &Settings { isa, threads, ..settings(DeviceKind::Cpu, 150) });
            for rows in [1, 2, 3, 5, 8, 9, 16, 17, 150] {
                assert!(same_bits(&logits(&mut engine, &tokens, rows), &single), "{config}: {rows} rows, {isa:?}");
            }
        }
    }
}

#[test]
fn a_gpu_gives_the_same_bits_up_to_sixteen_rows_and_beyond_if_exact() {
    for config in ["llama", "gemma4-moe", "qwen4"] {
        let model = built_in(config);
        let tokens = tokens(&model, 34, 2);
        let mut settings = settings(gpu(), 34);
        settings.lowering.exact = true;
        let mut exact = engine(&model, &settings);
        let single = logits(&mut exact, &tokens, 1);
        assert!(same_bits(&logits(&mut exact, &tokens, 34), &single), "{config}");
        for rows in [2, 3, 5, 8, 9, 16] {
            assert!(same_bits(&run(&model, gpu(), &tokens, rows), &single), "{config}: {rows} rows");
        }
    }
}

#[test]
fn a_graph_captured_early_serves_every_position_and_a_later_sequence() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[50, 32]"),
        Attention(scope: "a", heads: 2, kv_heads: 1, head_dim: 16, freq: "frequencies(100, 16)", window: 70),
        Attention(scope: "b", heads: 2, kv_heads: 1, head_dim: 16, freq: "frequencies(100, 16)"), Logits()"#;
    let model = program(steps, hipc_ir::format::Format::BF16);
    let long = tokens(&model, 200, 3);
    let short = tokens(&model, 5, 4);
    let [replayed, direct] = [true, false].map(|graphs| {
        let mut engine = engine(&model, &Settings { graphs, batch_rows: Some(1), ..settings(gpu(), 200) });
        [logits(&mut engine, &long, 1), logits(&mut engine, &short, 1)].concat()
    });
    assert!(same_bits(&replayed, &direct));
    let expected = [&long, &short].map(|tokens| run(&model, DeviceKind::Reference, tokens, 1)).concat();
    assert!(errors(&replayed, &expected, 205)[204] < 0.02);
    // Prefill takes other kernels over the same boundaries.
    assert!(errors(&run(&model, gpu(), &long, 90), &expected[..200 * 32], 200)[199] < 0.02);
}

#[test]
fn pruned_prefill_gives_the_last_row_of_a_full_one() {
    let model = built_in("gemma4-e");
    let tokens = tokens(&model, 45, 5);
    let width = model.graph.vocabulary();
    for (device, batch_rows) in [(DeviceKind::Cpu, 20), (gpu(), 16)] {
        let mut engine = engine(&model, &Settings { batch_rows: Some(batch_rows), ..settings(device, 45) });
        let all = logits(&mut engine, &tokens, 16);
        let sequence = engine.open(Sampling::GREEDY).unwrap();
        engine.feed(&sequence, &tokens).unwrap();
        assert!(same_bits(&engine.logits().unwrap(), &all[44 * width..]), "{device:?}");
    }
}

#[test]
fn sequences_in_one_step_do_not_affect_each_other() {
    let model = built_in("gemma4-moe");
    let texts = [tokens(&model, 60, 6), tokens(&model, 27, 7), tokens(&model, 3, 8)];
    let width = model.graph.vocabulary();
    for device in all_devices() {
        let mut settings = Settings { sequences: 3, ..settings(device, 60) };
        settings.lowering.exact = true;
        let mut engine = engine(&model, &settings);
        let alone = texts.each_ref().map(|tokens| logits(&mut engine, tokens, 16));
        let sequences = [(); 3].map(|()| engine.open(Sampling::GREEDY).unwrap());
        for step in 0..3 {
            let part = |nth: usize| step * texts[nth].len() / 3..(step + 1) * texts[nth].len() / 3;
            let feeds = [(0, Want::Last), (1, Want::Nothing), (2, Want::All)].map(|(nth, want)| Feed {
                sequence: &sequences[nth],
                tokens: &texts[nth][part(nth)],
                want,
            });
            assert_eq!(engine.run_batch(&feeds, false).unwrap().len(), 2);
            let expected = [0, 2].map(|nth| &alone[nth][(part(nth).end - 1) * width..][..width]).concat();
            assert!(same_bits(&engine.logits().unwrap(), &expected), "{device:?}, step {step}");
        }
    }
}

#[test]
fn reusing_buffers_changes_nothing_while_dead_ones_hold_nan() {
    let model = built_in("gemma4-moe");
    let tokens = tokens(&model, 6, 9);
    for device in tape_devices() {
        let [reused, apart] = [true, false].map(|reuse| {
            let mut settings = Settings { poison: true, ..settings(device, 6) };
            settings.lowering.reuse_buffers = reuse;
            // Five rows and then one: with and without prologues.
            logits(&mut engine(&model, &settings), &tokens, 5)
        });
        assert!(same_bits(&reused, &apart) && same_bits(&reused, &run(&model, device, &tokens, 5)), "{device:?}");
    }
}

#[test]
fn refused_tokens_leave_the_sequence_as_it_was() {
    let model = built_in("llama");
    let mut engine = engine(&model, &settings(DeviceKind::Cpu, 4));
    let sequence = engine.open(Sampling::GREEDY).unwrap();
    assert!(matches!(engine.feed(&sequence, &[1, 251]), Err(Error::Token { token: 251, vocabulary: 251 })));
    assert!(matches!(engine.feed(&sequence, &[1; 5]), Err(Error::Context { length: 5, context: 4 })));
    assert!(matches!(engine.open(Sampling::GREEDY), Err(Error::Usage(_))));
    assert_eq!(engine.length(&sequence), 0);
}

#[test]
fn stressed_overlap_gives_the_bits_of_serial_launches() {
    let model = built_in("gemma4-moe");
    let text = tokens(&model, 3, 1);
    let [stressed, serial] = [Overlap::Stressed, Overlap::Off]
        .map(|overlap| logits(&mut engine(&model, &Settings { overlap, ..settings(gpu(), 3) }), &text, 1));
    assert!(same_bits(&stressed, &serial));
}
