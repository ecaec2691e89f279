//! The Rust API, against the goldens and the command.

use hipc::{Device, Finish, Generation, Model, Options};

use crate::golden::Case;
use crate::support::{Scratch, hipc, ids};

fn on(device: Device) -> Options {
    Options::default().device(device).threads(1)
}

#[test]
fn it_gives_the_golden_tokens_and_logits() {
    let case = Case::open("gemma4-e");
    let prompt = case.golden.ids("prompt");
    let greedy = case.golden.ids("greedy");
    let mut model = Model::load("auto", &case.weights, &on(Device::Reference).draft("ngram")).unwrap();
    let generation = Generation::default().temperature(0.0).max_tokens(greedy.len());
    // A stream that is dropped half way leaves nothing behind.
    assert!(model.generate(&prompt, &generation).unwrap().nth(2).is_some());
    let mut stream = model.generate(&prompt, &generation).unwrap();
    assert_eq!(Vec::from_iter(stream.by_ref().map(|piece| piece.unwrap().token.unwrap())), greedy);
    assert_eq!(stream.finish(), Some(Finish::Length));
    drop(stream);
    let found = model.logits(&case.golden.ids("tokens")).unwrap();
    let expected = case.golden.rows("logits");
    assert_eq!(found.len(), expected.len());
    assert!(
        found
            .concat()
            .iter()
            .zip(expected.concat())
            .all(|(&found, expected)| (f64::from(found) - expected).abs() < 2e-3)
    );
}

#[test]
fn its_text_is_the_commands() {
    let folder = Scratch::with(&["llama", "text"]);
    let run = |more: &[&str]| {
        hipc(&[&["run", "auto", folder.root(), "-p=hi", "-n=30", "--seed=5", "--device=cpu", "--json"], more].concat())
            .json()
    };
    let whole = run(&[]);
    let stop = whole["text"].as_str().unwrap().chars().skip(5).find(char::is_ascii_alphanumeric).unwrap().to_string();
    let mut model = Model::load("auto", folder.root(), &on(Device::Cpu)).unwrap();
    let prompt = model.encode_chat(&[("user", "hi")]).unwrap();
    assert_eq!(prompt, ids(&whole["prompt_tokens"]));
    let generation = Generation::default().seed(5).max_tokens(30);
    for (generation, expected) in [(generation.clone(), whole), (generation.stop(&stop), run(&["--stop", &stop]))] {
        let text = String::from_iter(model.generate(&prompt, &generation).unwrap().map(|piece| piece.unwrap().text));
        assert_eq!(text, expected["text"]);
    }
}

/// Once any subscriber has been set, `tracing` passes no event of the process to the `log` crate.
#[test]
fn a_load_that_warns_sets_no_subscriber() {
    let past_the_models_own = on(Device::Cpu).context(200_000);
    Model::load("auto", &Case::open("llama").weights, &past_the_models_own).unwrap();
    assert!(!tracing::dispatcher::has_been_set());
}

#[test]
fn faults_are_errors_that_name_their_cause() {
    let case = Case::open("llama");
    let says = |error: Option<hipc::Error>, part: &str| assert!(error.unwrap().to_string().contains(part), "{part}");
    says(Model::load("auto", "./absent", &on(Device::Cpu)).err(), "./absent");
    says(Model::load("auto", &case.weights, &on(Device::Cpu).threads(0)).err(), "threads");
    let mut model = Model::load("auto", &case.weights, &on(Device::Cpu).context(8)).unwrap();
    says(model.encode("text").err(), "no tokenizer");
    says(model.generate(&[], &Generation::default()).err(), "no tokens");
    says(model.generate(&[1], &Generation::default().top_p(2.0)).err(), "top-p");
    says(model.logits(&[1; 9]).err(), "context of 8");
    assert_eq!(model.logits(&[1; 8]).unwrap().len(), 8);
}
