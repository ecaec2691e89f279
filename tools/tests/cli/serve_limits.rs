//! `hipc serve` under requests and clients that would stall it, fill its memory or reach it from a web page.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};

use crate::server::{Answer, CHAT, COMPLETIONS, JSON, Server, chat, model, schema};

/// It would take minutes to compile.
fn costly_schema() -> Value {
    let patterns = Map::from_iter((0..900).map(|nth| (format!("^k{nth}-"), json!({ "type": "boolean" }))));
    chat(json!({ "response_format": schema(json!({ "type": "object", "patternProperties": patterns })) }))
}

#[track_caller]
fn eventually(what: &str, holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(120), "never: {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn costly_requests_are_refused_while_others_are_served() {
    let model = model();
    let template =
        "{% for i in range(turns or 0) %}{% for j in range(99999) %}{% endfor %}{% endfor %}{{ messages[0].content }}";
    model.write("chat_template.jinja", template);
    let server = Server::start(model, &[]);
    let schemas = [(); 4].map(|()| server.begin(CHAT, &costly_schema()));
    let looping = server.begin(CHAT, &chat(json!({ "chat_template_kwargs": { "turns": 99_999 } })));
    assert_eq!(server.post(CHAT, &chat(json!({}))).status, 200);
    for client in schemas {
        let error = Answer::read(client).refuses(400, "cannot prepare it");
        assert!(error["code"] == "request_too_costly" && error["param"] == "response_format", "{error}");
    }
    assert_eq!(Answer::read(looping).refuses(400, "2 s of CPU time")["param"], "messages");
    let huge = chat(json!({ "chat_template_kwargs": { "zeros": vec![0; 4_000_000] } }));
    server.post(CHAT, &huge).refuses(400, "cannot prepare it");
    assert_eq!(server.get("/health").status, 200);
}

#[test]
fn requests_without_a_seed_get_seeds_of_their_own() {
    let server = Server::start(model(), &[]);
    let request = json!({ "prompt": "a", "temperature": 2, "max_tokens": 32, "ignore_eos": true });
    let [first, second] = [(); 2].map(|()| server.post(COMPLETIONS, &request).json()["choices"][0]["text"].take());
    assert_ne!(first, second);
}

#[test]
fn half_sent_bodies_hold_places_until_another_request_needs_one() {
    let server = Server::start(model(), &["--parallel=1", "--queue=1"]);
    let half_sent =
        [(); 2].map(|()| server.send(&format!("POST {CHAT}"), &format!("{JSON}Content-Length: 8000000\r\n"), ""));
    // The oldest is closed when its place is taken.
    let is_closed = |client: &TcpStream| {
        client.set_nonblocking(true).unwrap();
        !matches!({ client }.read(&mut [0]), Err(error) if error.kind() == std::io::ErrorKind::WouldBlock)
    };
    eventually("a place is taken back", || {
        server.post(CHAT, &chat(json!({}))).status == 200 && half_sent.iter().any(is_closed)
    });
}

#[test]
fn a_reply_that_is_not_read_keeps_its_place_until_another_request_needs_it() {
    for stream in [true, false] {
        let server = Server::start(model(), &["--parallel=1", "--queue=0", "--context=8192"]);
        let long = chat(
            json!({ "max_tokens": 8000, "ignore_eos": true, "logprobs": true, "top_logprobs": 20, "stream": stream }),
        );
        let mut unread = server.begin(CHAT, &long);
        server.await_metric("requests_total{outcome=\"finished\"}", 1);
        eventually("the place is taken back", || server.post(CHAT, &chat(json!({}))).status == 200);
        let mut received = Vec::new();
        _ = unread.read_to_end(&mut received);
        assert!(!String::from_utf8_lossy(&received).contains("\"length\""), "the whole reply was kept");
    }
}

#[test]
fn a_client_that_is_slow_but_steady_keeps_its_place() {
    const STEP: Duration = Duration::from_millis(50);
    let server = Server::start(model(), &["--parallel=1", "--queue=0", "--context=8192"]);
    let long = json!({ "max_tokens": 8000, "ignore_eos": true, "logprobs": true, "top_logprobs": 20, "stream": true });
    let body = chat(long).to_string() + &" ".repeat(1 << 20);
    let mut slow = server.send(&format!("POST {CHAT}"), &format!("{JSON}Content-Length: {}\r\n", body.len()), "");
    // Each half takes longer than a stalled client may hold a place that others ask for.
    for part in body.as_bytes().chunks(16 << 10) {
        slow.write_all(part).unwrap();
        std::thread::sleep(STEP);
        server.post(CHAT, &json!({}));
    }
    let mut received = Vec::new();
    for _ in 0..100 {
        (&slow).take(24 << 10).read_to_end(&mut received).unwrap();
        std::thread::sleep(STEP);
        server.post(CHAT, &json!({}));
    }
    slow.read_to_end(&mut received).unwrap();
    assert!(String::from_utf8_lossy(&received).contains("[DONE]"));
}

#[test]
fn a_client_that_leaves_is_noticed_behind_bytes_that_nothing_reads() {
    let server = Server::endless(&[]);
    let mut client = server.begin_endless(false);
    server.await_metric("requests_running", 1);
    client.write_all(b"\r\n").unwrap();
    drop(client);
    server.await_metric("requests_total{outcome=\"cancelled\"}", 1);
}

#[test]
fn long_log_probabilities_are_the_same_whole_and_streamed() {
    let server = Server::start(model(), &[]);
    let mut request =
        chat(json!({ "max_tokens": 130, "ignore_eos": true, "seed": 1, "logprobs": true, "top_logprobs": 3 }));
    let whole = server.post(CHAT, &request).json()["choices"][0]["logprobs"]["content"].take();
    request["stream"] = true.into();
    let chunks = server.post(CHAT, &request).chunks();
    let entries = chunks.iter().filter_map(|chunk| chunk["choices"][0]["logprobs"]["content"].as_array()).flatten();
    assert!(whole.as_array().unwrap().len() == 130 && entries.eq(whole.as_array().unwrap()));
}

#[test]
fn a_web_page_cannot_reach_a_local_server_under_a_foreign_name() {
    let status = |server: &Server, host: &str, more: &str| {
        Answer::read(server.send("GET /v1/models", &format!("Host: {host}\r\n{more}"), "")).status
    };
    let page = "Origin: http://far.example:8000\r\n";
    let server = Server::start(model(), &["--allow-host", "*.home.example"]);
    for browser in
        [page, "Sec-Fetch-Site: same-origin\r\n", "User-Agent: Mozilla/5.0 (X11) Gecko/20100101 Firefox/140.0\r\n"]
    {
        assert_eq!(status(&server, "far.example:8000", browser), 403, "{browser}");
    }
    assert_eq!(status(&server, "localhost.far.example", page), 403);
    for own in ["localhost:8000", "LOCALHOST.", "app.localhost", "127.0.0.1", "[::1]:8000", "chat.home.example:443"] {
        assert_eq!(status(&server, own, page), 200, "{own}");
    }
    // A proxy, before a client that is no browser.
    assert_eq!(status(&server, "far.example", "Sec-Fetch-Mode: cors\r\n"), 200);
    let with_key = Server::start(model(), &["--api-key=k"]);
    assert_eq!(status(&with_key, "far.example", &format!("{page}Authorization: Bearer k\r\n")), 200);
}

#[test]
fn short_chats_evict_a_long_prompt_only_under_an_explicit_limit() {
    for (flags, kept) in [(&[][..], true), (&["--prefixes=16"], false)] {
        let server = Server::start(model(), flags);
        let cached = |prompt: &str| {
            let reply = server.post(COMPLETIONS, &json!({ "prompt": prompt, "max_tokens": 1 })).json();
            reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
        };
        let long = "fog ".repeat(150);
        cached(&long);
        (0..60).for_each(|nth| _ = cached(&format!("{nth}!")));
        assert_eq!(cached(&long) >= 590, kept, "{flags:?}");
    }
}

#[test]
fn weights_that_are_written_to_give_an_error_and_replaced_ones_the_old_reply() {
    const SHARD: &str = "model-00001-of-00003.safetensors";
    let request = json!({ "prompt": "hello", "max_tokens": 4, "temperature": 0, "logprobs": 0 });
    let server = Server::start(model(), &["--prefixes=0"]);
    let before = server.post(COMPLETIONS, &request).json();
    fs::rename(server.model.write("new", "other weights"), server.model.path(SHARD)).unwrap();
    assert_eq!(server.post(COMPLETIONS, &request).json()["choices"], before["choices"]);

    for emptied in [false, true] {
        let server = Server::start(model(), &[]);
        let length = if emptied { 0 } else { fs::read(server.model.path(SHARD)).unwrap().len() };
        server.model.write(SHARD, vec![0; length]);
        server.post(COMPLETIONS, &request).refuses(500, SHARD);
        server.get("/health").refuses(503, "has failed");
    }
}
