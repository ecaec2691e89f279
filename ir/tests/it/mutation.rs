//! Any text is either refused with an error or lowered to a verified tape.

use hipc_kernels::Target;

use crate::common::{BLOCK, SM_90, compile, rows, tape};

const PIECES: [&str; 24] = [
    "",
    "(",
    ")",
    "[",
    "]",
    "{",
    "}",
    "\"",
    "'",
    "\\",
    ",",
    ":",
    "-",
    "0",
    "7",
    "1e99",
    "99999999999999999999",
    "é",
    "x",
    "none",
    "token",
    "[0]",
    " ** ",
    "/*",
];

#[test]
fn no_mutation_panics() {
    // Whole words, and every other character alone.
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let words = BLOCK.as_bytes().chunk_by(|a, b| (is_word(a) && is_word(b)) || (*a == b' ' && *b == b' '));
    let words: Vec<_> = words.map(|word| str::from_utf8(word).unwrap()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    let mut refused = 0;
    for _ in 0..3000 {
        let mut mutant = words.clone();
        for _ in 0..random.usize(1..3) {
            let from: &[&str] = if random.bool() { &PIECES } else { &words };
            mutant[random.usize(..words.len())] = from[random.usize(..from.len())];
        }
        let text = mutant.concat();
        let outcome = std::panic::catch_unwind(|| {
            compile(&text).map(|graph| [tape(&graph, SM_90, rows(1)), tape(&graph, Target::Cpu, rows(4))])
        });
        match outcome {
            Ok(Ok(_)) => accepted += 1,
            Ok(Err(report)) => {
                assert!(report.0.starts_with("error: ") && report.0.contains("block.ron"), "{report}");
                refused += 1;
            }
            Err(_) => panic!("this text made the compiler panic:\n{text}"),
        }
    }
    assert!(accepted > 30 && refused > 30, "{accepted} accepted, {refused} refused");
}
