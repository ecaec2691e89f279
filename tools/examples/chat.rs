//! Streams the answer to one question.
//!
//!     cargo run --release --example chat -- HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

use std::io::Write;

use hipc::{Generation, Model, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, weights, question] = &Vec::from_iter(std::env::args())[..] else {
        return Err("give weights and a question".into());
    };
    let mut model = Model::load("auto", weights, &Options::default())?;
    let prompt = model.encode_chat(&[("user", question)])?;
    for piece in model.generate(&prompt, &Generation::default().temperature(0.0).max_tokens(256))? {
        print!("{}", piece?.text);
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
