//! Who may use the server: its key and, where it has none, the names under which a web page may reach it.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use subtle::ConstantTimeEq;
use wildmatch::WildMatch;

use super::cors::Origin;
use super::error::{ApiError, Result};

/// What the user has said of who may use the server.
pub struct Access {
    pub api_key: Option<String>,
    /// Patterns for the server's own names, besides `localhost`.
    pub hosts: Vec<String>,
    /// The sites whose pages may call it.
    pub origins: Vec<Origin>,
}

/// The checks that a request passes first.
pub(super) struct Gate {
    api_key: Option<String>,
    /// Absent if any name will do.
    hosts: Option<Vec<WildMatch>>,
}

impl Gate {
    /// A server on the loopback address is guarded by nothing but that, unless it has a key. A web page can get round it
    /// by DNS rebinding: its own name comes to mean this machine, and the browser takes the server for the page's site.
    pub fn new(access: &Access, is_local: bool) -> Self {
        let patterns = access.hosts.iter().map(|host| without_port(host).unwrap_or_else(|| host.clone()));
        let patterns = patterns.chain(["localhost".into(), "*.localhost".into()]);
        let hosts = patterns.map(|pattern| WildMatch::new_case_insensitive(&pattern)).collect();
        Self { hosts: (is_local && access.api_key.is_none()).then_some(hosts), api_key: access.api_key.clone() }
    }

    /// Compares in constant time, so that the delay of a refusal does not tell how much of a key was right.
    pub fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let given = [bearer_token(headers), headers.get("x-api-key").and_then(|key| key.to_str().ok())];
        let is_given = |key: &String| given.iter().flatten().any(|given| key.as_bytes().ct_eq(given.as_bytes()).into());
        if self.api_key.as_ref().is_none_or(is_given) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }

    /// Only a browser is refused, so a proxy may pass on its own name.
    pub fn check_host(&self, headers: &HeaderMap) -> Result<()> {
        let (Some(hosts), Some(given)) = (&self.hosts, headers.get(header::HOST)) else { return Ok(()) };
        let name = given.to_str().ok().and_then(without_port).unwrap_or_default();
        // An address cannot be rebound.
        let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if is_address || hosts.iter().any(|host| host.matches(&name)) || !is_from_a_browser(headers) {
            return Ok(());
        }
        let message = format!("a web page may not reach this server as `{name}`, unless --allow-host names that");
        Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message))
    }
}

/// A host's name, without a port or a final dot.
fn without_port(host: &str) -> Option<String> {
    Some(host.parse::<Authority>().ok()?.host().trim_end_matches('.').to_owned())
}

/// A browser gives every POST an `Origin`. A page's GET may have nothing but the name of the browser's engine.
fn is_from_a_browser(headers: &HeaderMap) -> bool {
    let agent = headers.get(header::USER_AGENT).and_then(|agent| agent.to_str().ok()).unwrap_or("");
    let names_an_engine = ["AppleWebKit/", "Gecko/"].iter().any(|engine| agent.contains(engine));
    names_an_engine || ["origin", "referer", "sec-fetch-site"].iter().any(|&name| headers.contains_key(name))
}

/// The `KEY` of `Authorization: Bearer KEY`.
fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let value = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = value.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}
