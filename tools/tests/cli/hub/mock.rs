//! A Hub on this machine, with one repository. It answers as the real one does, or with the faults that a test asks for.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const REPOSITORY: &str = "someone/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// Few enough that a listing has several pages.
const FILES_ON_A_PAGE: usize = 3;

/// What was asked of the Hub.
#[derive(Clone, Debug)]
pub struct Request {
    pub host: String,
    pub path: String,
    pub token: Option<String>,
    /// The first byte of the range, if it asks for one.
    pub from: Option<usize>,
    /// The last, likewise.
    to: Option<usize>,
    /// The bytes of the answer's body.
    pub sent: usize,
}

/// What the Hub has, how it behaves, and what it was asked.
#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// Without this token, every request to the Hub's own host is refused.
    pub token: Option<String>,
    /// A connection is cut after this many bytes of a large file.
    pub cut_after: Option<usize>,
    /// Nothing of a large file is sent from this byte on.
    pub stuck_at: Option<usize>,
    /// It is listed for anyone, but no file is sent.
    pub is_gated: bool,
    pub ignores_ranges: bool,
    pub corrupts_large_files: bool,
    pub is_down: bool,
    /// So many requests from now on are answered as if it were down.
    pub busy_for: usize,
    /// What it sends in place of every small file, as a firewall may.
    pub blocking_page: Option<Vec<u8>>,
    /// The main branch's commit, if not [`COMMIT`].
    pub later_commit: Option<&'static str>,
    pub requests: Vec<Request>,
}

/// A running Hub. Large files come from `localhost`, which a client takes for another host than `127.0.0.1`.
pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

/// The head and body of an HTTP response.
struct Answer {
    status: &'static str,
    headers: String,
    body: Vec<u8>,
    /// How much of the body is sent before the connection closes.
    sent: usize,
}

impl Answer {
    fn new(status: &'static str, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { status, headers: String::new(), sent: body.len(), body }
    }

    fn with_header(self, header: String) -> Self {
        Self { headers: format!("{header}\r\n"), ..self }
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn is_large(path: &str) -> bool {
    path.ends_with(".safetensors") || path.ends_with(".gguf")
}

fn entry(path: &str, bytes: &[u8]) -> Value {
    let git_id = Sha1::new().chain_update(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize();
    let mut entry = json!({"type": "file", "path": path, "size": bytes.len(), "oid": format!("{git_id:x}")});
    if is_large(path) {
        entry["lfs"] = json!({"oid": sha256(bytes)});
    }
    entry
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let after = |start: &str| head.iter().find_map(|line| line.strip_prefix(start));
    Some(Request {
        host: after("host: ").or(after("Host: "))?.split(':').next()?.to_owned(),
        path: after("GET ").or(after("CONNECT "))?.split(' ').next()?.to_owned(),
        token: after("authorization: Bearer ").map(str::to_owned),
        from: after("range: bytes=").map(|range| range.split('-').next().unwrap().parse().unwrap()),
        to: after("range: bytes=").map(|range| range.split_once('-').unwrap().1.parse().unwrap()),
        sent: 0,
    })
}

impl State {
    fn answer(&mut self, request: &Request, port: u16) -> Answer {
        let commit = self.later_commit.unwrap_or(COMMIT);
        if self.is_down || self.busy_for > 0 {
            self.busy_for = self.busy_for.saturating_sub(1);
            return Answer::new("503 Service Unavailable", "");
        }
        if let Some(path) = request.path.strip_prefix("/large/") {
            return self.large_file(&path.replace("%20", " "), request);
        }
        if self.token.is_some() && request.token != self.token {
            return Answer::new("401 Unauthorized", "");
        }
        if let Some(path) = request.path.strip_prefix("/small/") {
            return Answer::new("200 OK", self.blocking_page.as_ref().unwrap_or(&self.files[path]).clone());
        }
        let model = format!("/api/models/{REPOSITORY}");
        let tree = format!("{model}/tree/{commit}?recursive=true");
        let refusal = |status, code: &str| Answer::new(status, "").with_header(format!("x-error-code: {code}"));
        match request.path.strip_prefix(&format!("{model}/revision/")) {
            Some("main" | "refs%2Fpr%2F1") => return Answer::new("200 OK", json!({"sha": commit}).to_string()),
            Some(_) => return refusal("404 Not Found", "RevisionNotFound"),
            None => {}
        }
        if let Some(cursor) = request.path.strip_prefix(&tree) {
            let first = cursor.strip_prefix("&cursor=").map_or(0, |first| first.parse().unwrap());
            return self.page(first, &format!("http://127.0.0.1:{port}{tree}"));
        }
        match request.path.strip_prefix(&format!("/{REPOSITORY}/resolve/{commit}/")) {
            Some(_) if self.is_gated => refusal("403 Forbidden", "GatedRepo"),
            Some(path) if is_large(path) => {
                Answer::new("302 Found", "").with_header(format!("location: http://localhost:{port}/large/{path}"))
            }
            Some(path) => Answer::new("307 Temporary Redirect", "").with_header(format!("location: /small/{path}")),
            None => refusal("401 Unauthorized", "RepoNotFound"),
        }
    }

    fn page(&self, first: usize, tree: &str) -> Answer {
        let files = self.files.iter().skip(first).take(FILES_ON_A_PAGE);
        let mut entries: Vec<Value> = files.map(|(path, bytes)| entry(path, bytes)).collect();
        entries.push(json!({"type": "directory", "path": "folder.gguf", "oid": COMMIT}));
        let answer = Answer::new("200 OK", Value::from(entries).to_string());
        let next = first + FILES_ON_A_PAGE;
        if next >= self.files.len() {
            return answer;
        }
        answer.with_header(format!("link: <{tree}&cursor={next}>; rel=\"next\""))
    }

    fn large_file(&self, path: &str, request: &Request) -> Answer {
        let mut bytes = self.files[path].clone();
        if self.corrupts_large_files {
            *bytes.last_mut().unwrap() ^= 1;
        }
        let from = if self.ignores_ranges { None } else { request.from };
        let start = from.unwrap_or(0);
        bytes.truncate(from.and(request.to).map_or(usize::MAX, |last| last + 1));
        let mut answer = Answer::new(if from.is_some() { "206 Partial Content" } else { "200 OK" }, &bytes[start..]);
        answer.sent = answer.sent.min(self.cut_after.unwrap_or(usize::MAX));
        answer.sent = answer.sent.min(self.stuck_at.unwrap_or(usize::MAX) - start);
        answer
    }
}

impl Hub {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let hub = Self { endpoint: format!("http://127.0.0.1:{port}"), state: state.clone() };
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Some(request) = read_request(&stream) else { continue };
                let mut state = state.lock().unwrap();
                let Answer { status, headers, body, sent } = state.answer(&request, port);
                state.requests.push(Request { sent, ..request });
                let length = body.len();
                let head =
                    format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n");
                // The client may have gone.
                _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
            }
        });
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }
}
