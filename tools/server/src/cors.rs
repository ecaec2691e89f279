//! Lets the pages of other sites call the server, if the user has named those sites.

use std::str::FromStr;

use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Method, Uri};

/// How many seconds a browser may remember the answer to a preflight.
const MAX_AGE: &str = "600";

/// A site as browsers name it, such as `http://localhost:5173`, or `*` for all.
#[derive(Clone, Debug)]
pub struct Origin(String);

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "*" {
            return Ok(Self(text.to_owned()));
        }
        let uri =
            text.parse::<Uri>().ok().filter(|uri| uri.path() == "/" && uri.query().is_none() && !text.contains('*'));
        let parts = uri.as_ref().and_then(|uri| uri.scheme_str().zip(uri.authority()));
        let (scheme, authority) =
            parts.ok_or("an origin is a scheme and a host, such as http://localhost:5173, or *")?;
        // Browsers leave a scheme's own port out.
        let is_usual_port = matches!((scheme, authority.port_u16()), ("http", Some(80)) | ("https", Some(443)));
        let host = if is_usual_port { authority.host() } else { authority.as_str() };
        Ok(Self(format!("{scheme}://{host}").to_ascii_lowercase()))
    }
}

/// What one request's response is to say of other sites.
pub(super) struct Grant {
    pub headers: HeaderMap,
    /// Whether the request only asks for leave, which it then has. That needs no key.
    pub is_preflight: bool,
}

pub(super) fn grant(allowed: &[Origin], method: &Method, request: &HeaderMap) -> Grant {
    let mut headers = HeaderMap::new();
    if !allowed.is_empty() {
        headers.insert(header::VARY, HeaderValue::from_static("origin, access-control-request-headers"));
    }
    let is_allowed = |origin: &&HeaderValue| allowed.iter().any(|Origin(own)| own == "*" || *origin == own);
    let Some(origin) = request.get(header::ORIGIN).filter(is_allowed) else {
        return Grant { headers, is_preflight: false };
    };
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
    headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("retry-after"));
    let is_preflight = method == Method::OPTIONS && request.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD);
    if is_preflight {
        headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
        headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static(MAX_AGE));
        headers.insert("access-control-allow-private-network", HeaderValue::from_static("true"));
        if let Some(asked) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
            headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
        }
    }
    Grant { headers, is_preflight }
}
