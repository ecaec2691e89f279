//! Prints how many bits each token of a text costs.
//!
//!     cargo run --release --example surprise -- openai-community/gpt2 "The cat sat on the mat."

use hipc::{Model, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, weights, text] = &Vec::from_iter(std::env::args())[..] else {
        return Err("give weights and a text".into());
    };
    let mut model = Model::load("auto", weights, &Options::default())?;
    let tokens = model.encode(text)?;
    for (logits, &next) in model.logits(&tokens)?.iter().zip(tokens.iter().skip(1)) {
        let odds: f64 = logits.iter().map(|logit| f64::from(logit - logits[next as usize]).exp()).sum();
        println!("token {next}: {:.1} bits", odds.log2());
    }
    Ok(())
}
