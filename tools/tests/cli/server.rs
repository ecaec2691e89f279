//! A running `hipc serve`, and plain HTTP to it. The tokenizer's ids are code points.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::Scratch;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const JSON: &str = "Content-Type: application/json\r\n";

pub struct Server {
    pub process: Child,
    log: BufReader<ChildStderr>,
    pub address: String,
    pub model: Scratch,
}

pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

pub fn model() -> Scratch {
    Scratch::with(&["llama", "text"])
}

impl Server {
    pub fn start(model: Scratch, options: &[&str]) -> Self {
        let mut process = Command::new(env!("CARGO_BIN_EXE_hipc"))
            .args(["serve", "auto", model.root(), "--port", "0", "--device", "cpu", "--threads", "1"])
            .args(options)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let log = BufReader::new(process.stderr.take().unwrap());
        let mut server = Self { process, log, address: String::new(), model };
        let line = server.await_line("http://");
        server.address = line.split_once("http://").unwrap().1.trim_end_matches("/v1").to_owned();
        server
    }

    /// A model whose replies can be too long ever to end by themselves.
    pub fn endless(options: &[&str]) -> Self {
        let model = model();
        model.set_config("max_position_embeddings", json!(200_000));
        Self::start(model, &[&["--context", "200000", "--prefixes", "0"], options].concat())
    }

    pub fn await_line(&mut self, part: &str) -> String {
        let lines = (&mut self.log).lines().map(Result::unwrap);
        lines.inspect(|line| println!("{line}")).find(|line| line.contains(part)).expect("the server has ended")
    }

    /// HTTP/1.0 gets a body that simply ends with the connection.
    pub fn send(&self, line: &str, headers: &str, body: &str) -> TcpStream {
        let mut connection = TcpStream::connect(&self.address).unwrap();
        let length = if body.is_empty() { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
        connection.write_all(format!("{line} HTTP/1.0\r\n{headers}{length}\r\n{body}").as_bytes()).unwrap();
        connection
    }

    pub fn get(&self, path: &str) -> Answer {
        Answer::read(self.send(&format!("GET {path}"), "", ""))
    }

    pub fn begin(&self, path: &str, body: &Value) -> TcpStream {
        self.send(&format!("POST {path}"), JSON, &body.to_string())
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        Answer::read(self.begin(path, body))
    }

    pub fn begin_endless(&self, stream: bool) -> TcpStream {
        self.begin(COMPLETIONS, &json!({ "prompt": "a", "max_tokens": 200_000, "ignore_eos": true, "stream": stream }))
    }

    pub fn metric(&self, name: &str) -> u64 {
        let text = self.get("/metrics").body;
        text.lines().find_map(|line| line.strip_prefix(&format!("hipc_{name} "))).unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn await_metric(&self, name: &str, value: u64) {
        let started = Instant::now();
        while self.metric(name) != value {
            assert!(started.elapsed() < Duration::from_secs(120), "{name} is never {value}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn terminate(&self) {
        // SAFETY: `kill` takes no pointer, and the id is that of a child that has not been waited for.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, libc::SIGTERM) }, 0);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

impl Answer {
    pub fn read(mut connection: TcpStream) -> Self {
        let mut text = String::new();
        connection.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_owned(), body: body.to_owned() }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn chunks(&self) -> Vec<Value> {
        let events = self.body.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("{}", self.body));
        let data = events.split_terminator("\n\n").filter_map(|event| event.strip_prefix("data: "));
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    /// Gives the error's object.
    #[track_caller]
    pub fn refuses(&self, status: u16, part: &str) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        let error = serde_json::from_str::<Value>(&self.body).unwrap()["error"].take();
        assert!(error["message"].as_str().unwrap().contains(part), "{error} does not say {part:?}");
        assert!(error["type"].is_string() && error["code"].is_string() && self.body.len() < 2000, "{error}");
        error
    }
}

/// A short chat, with more fields.
pub fn chat(fields: Value) -> Value {
    let mut body = json!({ "messages": [{ "role": "user", "content": "hi" }], "max_tokens": 4 });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

pub fn schema(schema: Value) -> Value {
    json!({ "type": "json_schema", "json_schema": { "name": "any", "schema": schema } })
}
