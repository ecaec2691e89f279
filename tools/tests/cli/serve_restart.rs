//! `hipc serve --cache-dir`, across restarts.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::server::{CHAT, Server, chat, model};
use crate::support::{Scratch, fixture, hipc};

/// What a server has made of one long chat.
struct Reply {
    choices: Value,
    prompt_tokens: u64,
    cached_tokens: u64,
}

fn ask(server: &Server) -> Reply {
    let messages = json!([{ "role": "user", "content": "All work and no play. ".repeat(25) }]);
    let body =
        chat(json!({ "messages": messages, "seed": 1, "logprobs": true, "top_logprobs": 5, "ignore_eos": true }));
    let mut reply = server.post(CHAT, &body).json();
    Reply {
        choices: reply["choices"].take(),
        prompt_tokens: reply["usage"]["prompt_tokens"].as_u64().unwrap(),
        cached_tokens: reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap(),
    }
}

/// One request to a new server, which is then told to stop. Each has its own copy of the weights.
fn ask_once(model: Scratch, cache: &Scratch, options: &[&str]) -> Reply {
    let mut server = Server::start(model, &[&["--cache-dir", cache.root()], options].concat());
    let reply = ask(&server);
    server.terminate();
    assert!(server.process.wait().unwrap().success());
    reply
}

#[test]
fn a_server_that_was_killed_still_has_its_prompt() {
    let cache = Scratch::with(&[]);
    let plain = ask(&Server::start(model(), &["--prefixes", "0"]));

    let server = Server::start(model(), &["--cache-dir", cache.root()]);
    assert_eq!(ask(&server).cached_tokens, 0);
    let started = Instant::now();
    while !cache.names().iter().any(|name| name.ends_with(".point")) {
        assert!(started.elapsed() < Duration::from_secs(120), "the prefix is never written");
        std::thread::sleep(Duration::from_millis(5));
    }
    // This sends SIGKILL.
    drop(server);

    let restarted = ask_once(model(), &cache, &[]);
    assert_eq!(restarted.cached_tokens, restarted.prompt_tokens - 1);
    assert_eq!(restarted.choices, plain.choices);
}

#[test]
fn a_recurrent_model_goes_on_from_before_the_generation_prompt() {
    let cache = Scratch::with(&[]);
    let [first, second] = [(); 2].map(|()| ask_once(Scratch::with(&["qwen35", "text"]), &cache, &[]));
    assert_eq!(second.cached_tokens, second.prompt_tokens - "\u{3}assistant:".len() as u64);
    assert_eq!(second.choices, first.choices);
}

#[test]
fn whatever_changes_the_weights_or_the_cache_starts_afresh() {
    let cache = Scratch::with(&[]);
    assert_eq!(ask_once(model(), &cache, &[]).cached_tokens, 0);
    let changed = model();
    changed.plant("model.layers.1.mlp.down_proj.weight", 0x3f80);
    assert_eq!(ask_once(changed, &cache, &[]).cached_tokens, 0);
    let adapter = format!("--lora={}", fixture("adapters/llama-all-linear"));
    for option in ["--quantize=q8_0", "--kv=q8", &adapter, &format!("{adapter}:0.5")] {
        assert_eq!(ask_once(model(), &cache, &[option]).cached_tokens, 0, "{option}");
    }
    assert!(ask_once(model(), &cache, &[&adapter]).cached_tokens > 500);
}

#[test]
fn the_size_is_in_gigabytes() {
    let cache = Scratch::with(&[]);
    // A block has 256 tokens in 3 layers, with 2 heads of keys and of values that are padded to 32 of bf16: 197 kB.
    let cached = [(); 2].map(|()| ask_once(model(), &cache, &["--cache-size=0.0003"]).cached_tokens);
    assert_eq!(cached, [0, 256]);
    assert_eq!(cache.names().len(), 1);
}

#[test]
fn a_folder_that_fails_is_a_warning_and_at_the_start_an_error() {
    let scratch = Scratch::with(&[]);
    let folder = scratch.path("prefixes");
    let mut server = Server::start(model(), &["--cache-dir", &folder]);
    // The server may make the folder again, once, as it starts.
    while fs::write(&folder, "in the way").is_err() {
        _ = fs::remove_dir(&folder);
    }
    assert_eq!(ask(&server).cached_tokens, 0);
    assert!(server.await_line("not all prefixes will be kept").contains(&folder));
    assert!(ask(&server).cached_tokens > 500);

    let serve = |options: &[&str]| hipc(&[&["serve", "auto", server.model.root(), "--port=0"], options].concat());
    serve(&["--cache-dir", &folder]).refuses(&[&folder, "cannot keep prefixes"]);
    serve(&["--cache-dir", scratch.root(), "--prefixes=0"]).refuses(&["--cache-dir", "--prefixes 0"]);
    serve(&["--cache-dir", scratch.root(), "--device=reference"]).refuses(&["reference", "on disk"]);
    assert_eq!(serve(&["--cache-size=1"]).code, Some(2));
}
