//! Requests to the Hub, for one repository.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::id::Id;
use super::{cache, is_set, proxy};

/// How long a connection may stay silent.
const SILENCE: Duration = Duration::from_secs(30);
/// The same while it asks for a listing, which a run from the cache waits for.
const LISTING_SILENCE: Duration = Duration::from_secs(10);
const MOST_REDIRECTS: usize = 10;
/// Tries in a row that may fail, and the wait after the first. Each later wait is twice as long.
pub(super) const MOST_TRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// Far above the bytes of one page of a listing, and the pages of any repository.
const LARGEST_PAGE: u64 = 64 << 20;
const MOST_PAGES: usize = 1000;
/// What a file's path must not have as it is, in an address.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub(super) const GATED: &str = "it is gated: accept its licence on its page, and give that account's token in HF_TOKEN";

/// Why a request has failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    /// The Hub gives the same answer for a repository that does not exist, and for another's private one.
    #[error("the Hub has no such model: check its spelling. A private one needs a token in HF_TOKEN ({0})")]
    NoRepository(StatusCode),
    #[error("the repository has no branch, tag or commit of that name")]
    NoRevision,
    #[error("{GATED} ({0})")]
    Gated(StatusCode),
    /// The Hub does not show it to this user, and does not say why.
    #[error("it is private or gated, or its name is misspelt: check that, and the token in HF_TOKEN ({0})")]
    Denied(StatusCode),
    #[error("the Hub does not have it ({0})")]
    Absent(StatusCode),
    /// The proxy that the environment names cannot be used.
    #[error("{0}")]
    Proxy(String),
    /// Another try may fare better.
    #[error("{0}")]
    Passing(String),
}

impl Fault {
    /// What an answer that is no success means.
    fn of(response: &Response<Body>) -> Self {
        let status = response.status();
        let code = response.headers().get("x-error-code").and_then(|code| code.to_str().ok());
        match (code, status) {
            (Some("RepoNotFound"), _) => Self::NoRepository(status),
            (Some("RevisionNotFound"), _) => Self::NoRevision,
            (Some("GatedRepo"), _) => Self::Gated(status),
            (_, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Self::Denied(status),
            (_, StatusCode::NOT_FOUND) => Self::Absent(status),
            _ => Self::Passing(format!("the Hub answered {status}")),
        }
    }
}

impl From<ureq::Error> for Fault {
    fn from(error: ureq::Error) -> Self {
        Self::Passing(error.to_string())
    }
}

/// The commit that a revision names, with its files.
pub(super) struct Listing {
    pub commit: String,
    pub files: Vec<RemoteFile>,
}

/// One file of a commit.
pub(super) struct RemoteFile {
    pub path: String,
    pub bytes: u64,
    /// The name of its contents in the cache: their SHA-256 if it is a large file, and otherwise git's id for them.
    pub blob: String,
    pub is_large: bool,
}

/// The part of a model's description that is read.
#[derive(Deserialize)]
struct Revision {
    sha: String,
}

/// A file or a folder, as the Hub lists it.
#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: String,
    lfs: Option<LargeFile>,
}

/// What a listing adds for a file that git only points to.
#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

/// Bytes of a file, as they arrive.
pub(super) struct Part {
    /// Where in the file they start. A server that takes no ranges starts at 0, whatever it is asked.
    pub start: u64,
    pub bytes: Box<dyn Read>,
}

/// A connection to the Hub, with the user's token.
pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    /// `owner/name`.
    repository: String,
    revision: String,
    token: Option<String>,
}

/// Waits before the next try, after so many have failed in a row.
pub(super) fn back_off(failed: u32) {
    std::thread::sleep(FIRST_WAIT * (1 << (failed - 1)));
}

/// Where a response redirects to, if it does.
fn redirect(from: &Uri, response: &Response<Body>) -> Option<String> {
    if !response.status().is_redirection() {
        return None;
    }
    let location = response.headers().get("location")?.to_str().ok()?;
    let scheme = from.scheme_str()?;
    let host = from.authority()?;
    Some(match location {
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ if location.starts_with("http://") || location.starts_with("https://") => location.to_owned(),
        _ => format!("{scheme}://{host}{}/{location}", from.path().rsplit_once('/')?.0),
    })
}

/// The token in `HF_TOKEN`, or else the one that a login has saved.
fn token() -> Option<String> {
    if is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let word = |text: String| Some(text.trim().to_owned()).filter(|token| !token.is_empty());
    let saved = || {
        let file = cache::variable("HF_TOKEN_PATH").unwrap_or_else(|| cache::home().join("token"));
        std::fs::read_to_string(file).ok().and_then(word)
    };
    std::env::var("HF_TOKEN").ok().and_then(word).or_else(saved)
}

/// The address in a `Link` header that leads to the next page.
fn next_page(response: &Response<Body>) -> Option<String> {
    let links = response.headers().get("link")?.to_str().ok()?;
    let next = links.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(next.split_once('>')?.0.to_owned())
}

fn json<T: DeserializeOwned>(response: Response<Body>) -> Result<T, Fault> {
    let text = response.into_body().with_config().limit(LARGEST_PAGE).read_to_vec()?;
    serde_json::from_slice(&text).map_err(|error| Fault::Passing(format!("the Hub's answer cannot be read: {error}")))
}

impl Client {
    pub fn new(id: &Id) -> Self {
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but the other provider is slow to compile")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("hipc/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Each host has its own proxy, so `get` follows redirects itself.
            .max_redirects(0);
        let endpoint = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            repository: id.repository(),
            revision: id.revision().to_owned(),
            token: token(),
        }
    }

    /// One request, which follows no redirect.
    fn ask(&self, address: &Uri, range: Option<&Range<u64>>, silence: Duration) -> Result<Response<Body>, Fault> {
        let proxy = proxy::for_address(address).map_err(Fault::Proxy)?;
        let silence = Some(silence);
        let config = self.agent.get(address).config().proxy(proxy);
        let mut request = config.timeout_resolve(silence).timeout_connect(silence).timeout_per_read(silence).build();
        // Large files come from other hosts, which must not see the token.
        let is_the_hubs = self
            .endpoint
            .parse::<Uri>()
            .is_ok_and(|hub| hub.scheme() == address.scheme() && hub.authority() == address.authority());
        if is_the_hubs && let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        Ok(request.call()?)
    }

    fn get(&self, url: &str, range: Option<&Range<u64>>, silence: Duration) -> Result<Response<Body>, Fault> {
        let mut url = url.to_owned();
        for _ in 0..MOST_REDIRECTS {
            let address = url.parse().map_err(|_| Fault::Passing(format!("`{url}` is not an address")))?;
            let response = self.ask(&address, range, silence)?;
            if let Some(next) = redirect(&address, &response) {
                url = next;
                continue;
            }
            return if response.status().is_success() { Ok(response) } else { Err(Fault::of(&response)) };
        }
        Err(Fault::Passing(format!("the Hub redirects more than {MOST_REDIRECTS} times")))
    }

    /// Lists the repository, in up to so many tries.
    pub fn list(&self, tries: u32) -> Result<Listing, Fault> {
        for failed in 1..tries {
            match self.list_once() {
                Err(Fault::Passing(_)) => back_off(failed),
                outcome => return outcome,
            }
        }
        self.list_once()
    }

    fn list_once(&self) -> Result<Listing, Fault> {
        let model = format!("{}/api/models/{}", self.endpoint, self.repository);
        let revision = self.revision.replace('/', "%2F");
        let Revision { sha: commit } =
            json(self.get(&format!("{model}/revision/{revision}"), None, LISTING_SILENCE)?)?;
        let mut files = Vec::new();
        let mut url = format!("{model}/tree/{}?recursive=true", utf8_percent_encode(&commit, ESCAPED));
        for _ in 0..MOST_PAGES {
            let response = self.get(&url, None, LISTING_SILENCE)?;
            let next = next_page(&response);
            for entry in json::<Vec<Entry>>(response)?.into_iter().filter(|entry| entry.r#type == "file") {
                let is_large = entry.lfs.is_some();
                let blob = entry.lfs.map_or(entry.oid, |large| large.oid);
                files.push(RemoteFile { path: entry.path, bytes: entry.size, blob, is_large });
            }
            match next {
                Some(next) => url = next,
                None => return Ok(Listing { commit, files }),
            }
        }
        Err(Fault::Passing(format!("its listing has more than {MOST_PAGES} pages")))
    }

    /// Starts to fetch a range of a file, which is not empty.
    pub fn part(&self, commit: &str, file: &RemoteFile, range: Range<u64>) -> Result<Part, Fault> {
        let path = utf8_percent_encode(&file.path, ESCAPED);
        let url = format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.repository);
        let is_whole = range == (0..file.bytes);
        let response = self.get(&url, (!is_whole).then_some(&range), SILENCE)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { range.start } else { 0 };
        Ok(Part { start, bytes: Box::new(response.into_body().into_reader()) })
    }
}
