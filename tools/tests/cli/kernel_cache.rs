//! Whatever has happened to the folder of compiled kernels, a run gives the same result.

use std::fs;

use crate::support::{Scratch, gpu, hipc_caching_in};

/// It has three kernels.
const PROGRAM: &str = r#"Program(version: 1, safetensors: (model_types: []),
    steps: [Lookup(in: "token", out: "x", weight: "table", shape: "[30, 30]"), Logits()])"#;

#[test]
fn a_gpu_compiles_a_damaged_entry_again() {
    let scratch = Scratch::with(&[]);
    let program = scratch.write("own.ron", PROGRAM);
    let config = scratch.write("config.json", "{}");
    let diff = ["diff", &program, &config, "--random=bf16", "--device", gpu(), "-n", "1"];
    let run = || hipc_caching_in(scratch.root(), &diff).text();
    let expected = run();
    let entries = fs::read_dir(scratch.path("hipc/kernels")).unwrap();
    let entries = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    assert_eq!(entries.len(), 3);

    let [sound, other] = [0, 1].map(|nth| fs::read(&entries[nth]).unwrap());
    let mut flipped = sound.clone();
    flipped[sound.len() / 2] ^= 1;
    for damaged in [&[][..], &sound[..sound.len() / 2], &vec![0; sound.len()], &flipped, &other] {
        fs::write(&entries[0], damaged).unwrap();
        assert_eq!(run(), expected);
        assert_ne!(fs::read(&entries[0]).unwrap(), damaged);
    }
    // This one can be neither read nor replaced.
    fs::remove_file(&entries[0]).unwrap();
    fs::create_dir(&entries[0]).unwrap();
    assert_eq!(run(), expected);
}
