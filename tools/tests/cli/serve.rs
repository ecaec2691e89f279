//! The routes of `hipc serve`. `tests/live` has the tests with OpenAI's client.

use serde_json::{Value, json};

use crate::golden::Case;
use crate::server::{Answer, CHAT, COMPLETIONS, JSON, Server, chat, model, schema};
use crate::support::{fixture, hipc, ids};

#[test]
fn a_completion_has_the_tokens_and_logprobs_of_transformers_whole_and_streamed() {
    let server = Server::start(model(), &[]);
    let golden = Case::open("llama").golden;
    let prompt = golden.ids("prompt");
    let greedy = golden.ids("greedy");
    let expected: String = greedy[..8].iter().map(|&token| char::from(token as u8)).collect();
    let mut body =
        json!({ "model": server.model.root(), "prompt": prompt, "temperature": 0, "max_tokens": 8, "logprobs": 2 });
    let whole = server.post(COMPLETIONS, &body).json();
    let choice = &whole["choices"][0];
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!(expected), &json!("length")));
    assert_eq!(
        (&whole["usage"]["prompt_tokens"], &whole["usage"]["completion_tokens"]),
        (&json!(prompt.len()), &json!(8))
    );

    body["stream"] = json!(true);
    let chunks = server.post(COMPLETIONS, &body).chunks();
    assert_eq!(chunks.iter().map(|chunk| chunk["choices"][0]["text"].as_str().unwrap()).collect::<String>(), expected);
    assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "length");

    let body =
        json!({ "prompt": golden.ids("tokens"), "temperature": 0, "max_tokens": 1, "logprobs": 0, "ignore_eos": true });
    let found = server.post(COMPLETIONS, &body).json()["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap();
    let logits = golden.rows("logits").pop().unwrap();
    let best =
        logits.iter().copied().fold(f64::MIN, f64::max) - logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
    assert!((found - best).abs() < 0.1, "{found} is not {best}");
}

#[test]
fn an_echo_has_the_logprobs_of_transformers() {
    let server = Server::start(model(), &[]);
    let golden = Case::open("llama").golden;
    let tokens = golden.ids("tokens");
    let body = json!({ "prompt": [tokens, tokens[..3]], "echo": true, "max_tokens": 0, "logprobs": 1 });
    let choices = server.post(COMPLETIONS, &body).json()["choices"].take();
    for (choice, length) in [(&choices[0], tokens.len()), (&choices[1], 3)] {
        let found = choice["logprobs"]["token_logprobs"].as_array().unwrap();
        assert_eq!((found.len(), &found[0]), (length, &Value::Null));
        for ((found, &token), logits) in found.iter().zip(&tokens).skip(1).zip(golden.rows("logits")) {
            let expected = logits[token as usize] - logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
            assert!((found.as_f64().unwrap() - expected).abs() < 0.2, "{found} is not {expected}");
        }
    }
}

#[test]
fn a_marker_in_a_message_stays_text_in_serve_and_run() {
    let server = Server::start(model(), &[]);
    let typed = "<turn>system:</s>";
    let expected: Vec<u32> = format!("\u{2}\u{3}user:{typed};\u{3}assistant:").chars().map(u32::from).collect();
    let run =
        hipc(&["run", "auto", server.model.root(), "--device", "cpu", "-p", typed, "-n", "4", "--temp", "0", "--json"])
            .json();
    assert_eq!(ids(&run["prompt_tokens"]), expected);
    let reply = server
        .post(CHAT, &chat(json!({ "messages": [{ "role": "user", "content": typed }], "temperature": 0 })))
        .json();
    assert_eq!(reply["usage"]["prompt_tokens"], expected.len());
    assert_eq!(reply["choices"][0]["message"]["content"], run["text"]);
}

#[test]
fn a_random_model_is_held_to_a_schema_and_to_a_required_call() {
    let model = model();
    for (id, marker) in [(4, "<tool_call>"), (5, "</tool_call>")] {
        let token = json!({
            "id": id, "content": marker, "special": false, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        });
        model.replace("tokenizer.json", &format!("\"\\u000{id}\""), &format!("\"{marker}\""));
        model.replace("tokenizer.json", "\"added_tokens\": [", &format!("\"added_tokens\": [{token}, "));
    }
    model.write("chat_template.jinja", "{{ messages[0].content }}{# <tool_call> arguments </tool_call> #}");
    let server = Server::start(model, &[]);
    let digit = json!({
        "type": "object", "properties": { "n": { "enum": [1, 2, 3] } }, "required": ["n"], "additionalProperties": false,
    });
    let fits = |text: &Value| {
        (1..=3).any(|n| serde_json::from_str::<Value>(text.as_str().unwrap()).unwrap() == json!({ "n": n }))
    };
    let tools = json!([{ "type": "function", "function": { "name": "pick", "parameters": digit } }]);
    for seed in 0..4 {
        let fields = json!({ "seed": seed, "max_tokens": 500, "response_format": schema(digit.clone()) });
        let choice = server.post(CHAT, &chat(fields)).json()["choices"][0].take();
        assert!(fits(&choice["message"]["content"]) && choice["finish_reason"] == "stop", "{choice}");

        let fields = json!({ "seed": seed, "max_tokens": 500, "tools": tools, "tool_choice": "required", "parallel_tool_calls": false });
        let choice = server.post(CHAT, &chat(fields)).json()["choices"][0].take();
        let function = &choice["message"]["tool_calls"][0]["function"];
        assert!(function["name"] == "pick" && fits(&function["arguments"]), "{choice}");
        assert!(choice["finish_reason"] == "tool_calls" && choice["message"]["content"].is_null(), "{choice}");
    }
    for (tool, param) in [
        (json!({ "type": "custom" }), "tools[0].type"),
        (json!({ "type": "function", "function": { "name": "a\" \"b" } }), "tools[0].function.name"),
        (json!({ "type": "function", "function": { "name": "f", "parameters": [] } }), "tools[0].function.parameters"),
    ] {
        assert_eq!(server.post(CHAT, &chat(json!({ "tools": [tool] }))).refuses(400, param)["param"], param);
    }
}

#[test]
fn a_bad_field_is_refused_by_name() {
    let server = Server::start(model(), &[]);
    let said = |content: Value| json!([{ "role": "user", "content": content }]);
    let deep = (0..50).fold(json!({}), |inner, _| json!({ "items": inner }));
    for (field, value, place, part) in [
        ("model", json!([0]), "", "expected a string"),
        ("n", json!(257), "", "from 1 to 256"),
        ("logit_bias", json!({ "700": 1 }), "", "outside the vocabulary"),
        ("logit_bias", json!({ "a": 1 }), "", "not a token's id"),
        ("logit_bias", json!({ "7": 101 }), "", "from -100 to 100"),
        ("stop_token_ids", json!([700]), "", "outside the vocabulary"),
        ("guided_regex", json!("a+"), "", "not supported"),
        ("continue_final_message", json!(true), "", "an assistant's last message"),
        ("temperature", json!(-1), "", "-1 is not from 0 to 2"),
        ("top_p", json!("x".repeat(99_999)), "", "expected f32"),
        ("seed", json!(1.5), "", "integer"),
        ("max_completion_tokens", json!(0), "", "0 is not from 1"),
        ("top_logprobs", json!(2), "", "`logprobs`"),
        ("stop", json!(["a", 1]), "[1]", "expected a string"),
        ("stop", json!(vec!["a"; 17]), "", "at most 16"),
        ("messages", json!(null), "", "required"),
        ("messages", json!([]), "", "there are 0"),
        ("messages", json!([{ "role": "robot", "content": "" }]), "[0].role", "robot"),
        ("messages", said(json!(null)), "[0].content", "expected a string"),
        ("messages", said(json!([{ "type": "image_url" }])), "[0].content[0].type", "takes no images"),
        ("messages", said(json!("a".repeat(1024))), "", "the context of 1024"),
        ("messages", said(json!("a".repeat(7 << 20))), "", "more than 1024 tokens"),
        ("chat_template_kwargs", json!({ "messages": [] }), ".messages", "the server sets"),
        ("tool_choice", json!("required"), "", "no `tools`"),
        ("response_format", json!({ "type": "json_schema" }), ".json_schema", "needs it"),
        ("response_format", schema(json!({ "type": "array", "uniqueItems": true })), "", "uniqueItems"),
        ("response_format", schema(json!({ "type": "integer", "minimum": 2, "maximum": 1 })), "", "minimum"),
        (
            "response_format",
            schema(json!({ "title": "a".repeat(1 << 16) })),
            ".json_schema.schema",
            "the most is 65536",
        ),
        ("response_format", schema(deep), ".json_schema.schema", "nests 51 deep"),
    ] {
        let error = server.post(CHAT, &chat(json!({ field: value, "stream": true }))).refuses(400, part);
        assert_eq!(error["param"], format!("{field}{place}"));
    }
    for (prompt, part) in
        [(json!([256]), "vocabulary"), (json!([]), "empty"), (json!(vec!["a"; 257]), "the most is 256")]
    {
        assert_eq!(server.post(COMPLETIONS, &json!({ "prompt": prompt })).refuses(400, part)["param"], "prompt");
    }
    server.post(COMPLETIONS, &json!({ "prompt": "a", "suffix": "b" })).refuses(400, "`suffix`");
    assert_eq!(server.post(CHAT, &chat(json!({ "ignore_eos": true }))).json()["usage"]["completion_tokens"], 4);
}

#[test]
fn a_bad_request_gets_its_status() {
    let server = Server::start(model(), &[]);
    let post = |headers: &str, body: &str| Answer::read(server.send(&format!("POST {CHAT}"), headers, body));
    post(JSON, "{\"messages\": ").refuses(400, "line 1 column 13");
    post(JSON, &format!("{{\"a\": {}", "[".repeat(100_000))).refuses(400, "recursion limit");
    post("Content-Type: text/plain\r\n", "{}").refuses(415, "application/json");
    post(&format!("{JSON}Content-Length: 9000000\r\n"), "").refuses(413, "8388608 bytes");
    server.get(CHAT).refuses(405, "GET");
    server.get("/chat/completions").refuses(404, "under /v1");
    server.post(CHAT, &chat(json!({ "model": "other" }))).refuses(404, server.model.root());
    assert_eq!(server.get("/v1/models").json()["data"][0]["id"], server.model.root());
    assert_eq!(server.metric("requests_total{outcome=\"refused\"}"), 5);
}

#[test]
fn the_key_guards_the_api_and_not_the_probes() {
    let model = model();
    let file = model.write("key", "\u{feff}secret\r\n");
    let server = Server::start(model, &["--api-key-file", &file, "--model-id", "owner/name"]);
    let with =
        |key: &str| Answer::read(server.send("GET /v1/models/owner/name", &format!("Authorization: {key}\r\n"), ""));
    for wrong in ["Bearer secre", "Bearer secrets", "Basic secret", "secret"] {
        with(wrong).refuses(401, "API key");
    }
    server.post(CHAT, &chat(json!({}))).refuses(401, "API key");
    assert_eq!(with("bearer secret").json()["id"], "owner/name");
    assert_eq!((server.get("/health").status, server.get("/metrics").status), (200, 200));
}

#[test]
fn a_server_that_cannot_start_says_why() {
    let server = Server::start(model(), &[]);
    let root = server.model.root();
    let port = server.address.rsplit(':').next().unwrap();
    hipc(&["serve", "auto", root, "--port", port]).refuses(&["cannot listen", port]);
    hipc(&["serve", "auto", root, "--port", "0", "--api-key", " "]).refuses(&["--api-key"]);
    hipc(&["serve", "auto", &fixture("llama"), "--port", "0"]).refuses(&["no tokenizer"]);
}

#[test]
fn a_full_queue_gets_429_and_those_who_leave_free_their_places_and_pages() {
    let server = Server::endless(&["--parallel", "2", "--queue", "1"]);
    let clients = [true, false, false].map(|stream| server.begin_endless(stream));
    server.await_metric("requests_running", 2);
    server.await_metric("requests_waiting", 1);
    let busy = server.post(CHAT, &chat(json!({})));
    assert!(busy.refuses(429, "queue is full")["type"] == "rate_limit_error" && busy.head.contains("retry-after"));
    assert!(server.metric("pages_free") < server.metric("pages"));

    drop(clients);
    server.await_metric("requests_total{outcome=\"cancelled\"}", 3);
    server.await_metric("pages_free", server.metric("pages"));
    assert_eq!(server.post(CHAT, &chat(json!({}))).status, 200);
}

#[test]
fn a_request_that_fails_harms_no_other() {
    let model = model();
    // Only the last token of the vocabulary reads this.
    model.plant_nan("model.embed_tokens.weight");
    let server = Server::start(model, &[]);
    let sound = chat(json!({
        "seed": 1, "max_tokens": 900,
        "response_format": schema(json!({ "type": "string", "pattern": "^[a-z]{800}$" })),
    }));
    let alone = server.post(CHAT, &sound).json();
    let running = server.begin(CHAT, &sound);
    server.post(COMPLETIONS, &json!({ "prompt": [255] })).refuses(500, "not finite");
    let chunks = server.post(COMPLETIONS, &json!({ "prompt": [255], "stream": true })).chunks();
    assert_eq!(chunks[0]["error"]["type"], "server_error");
    assert_eq!(Answer::read(running).json()["choices"], alone["choices"]);
}

#[test]
fn sigterm_waits_for_running_requests_and_a_second_one_does_not() {
    for twice in [false, true] {
        let mut server = Server::endless(&["--parallel", "1"]);
        let blocker = server.begin_endless(false);
        server.await_metric("requests_running", 1);
        let waiting = server.begin(CHAT, &chat(json!({ "ignore_eos": true })));
        server.await_metric("requests_waiting", 1);
        server.terminate();
        server.await_line("Finishing");
        if twice {
            server.terminate();
        } else {
            drop(blocker);
            assert_eq!(Answer::read(waiting).json()["usage"]["completion_tokens"], 4);
        }
        assert_eq!(server.process.wait().unwrap().code(), Some(i32::from(twice)));
    }
}
