//! Errors, in OpenAI's shape and in Anthropic's.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Bytes of a message or a field's name, either of which may quote the request.
const LONGEST: usize = 600;
const TOO_LONG: &str = "context_length_exceeded";

/// Why a request failed, as its client is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ApiError {
    status: u16,
    code: String,
    message: String,
    /// The request's field that is at fault, if one is.
    param: Option<String>,
    /// Whether the engine has given up, so that the same request might succeed once the model is loaded again.
    #[serde(skip)]
    pub is_passing: bool,
}

/// A result whose error goes to the client.
pub type Result<T> = std::result::Result<T, ApiError>;

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status: status.as_u16(), code: code.into(), message: shortened(message), param: None, is_passing: false }
    }

    /// A fault in the request's field `param`.
    pub fn field(code: &'static str, param: &str, cause: impl Display) -> Self {
        let param = shortened(param);
        let message = format!("`{param}`: {cause}");
        Self { param: Some(param), ..Self::new(StatusCode::BAD_REQUEST, code, message) }
    }

    pub fn invalid(param: &str, cause: impl Display) -> Self {
        Self::field("invalid_value", param, cause)
    }

    pub fn unsupported(param: &str, cause: impl Display) -> Self {
        Self::field("unsupported_parameter", param, cause)
    }

    pub fn too_long(param: &str, cause: impl Display) -> Self {
        Self::field(TOO_LONG, param, cause)
    }

    /// The request's model `does` another thing than its route asks, for which there is another `route`.
    pub fn wrong_model(id: &str, does: &str, route: &str) -> Self {
        Self::field("unsupported_model", "model", format!("`{id}` {does}; use {route}"))
    }

    /// The prompt in `param` could not be encoded.
    pub fn text(param: &str, error: &hipc_text::Error) -> Self {
        if error.is_too_long() { Self::too_long(param, error.cause()) } else { Self::invalid(param, error.cause()) }
    }

    /// The scheduler will not take the prompt in `param`.
    pub fn refused(param: &str, error: &hipc_dispatch::Error) -> Self {
        match error {
            hipc_dispatch::Error::Context { .. } => Self::too_long(param, error),
            _ => Self::invalid(param, error),
        }
    }

    /// A request has failed after it began. Only its schema can be at fault by then.
    pub fn failed(error: hipc_dispatch::Error) -> Self {
        match error {
            hipc_dispatch::Error::Usage(cause) => Self::new(StatusCode::BAD_REQUEST, "constraint_failed", cause),
            _ => Self::internal(error),
        }
    }

    pub fn passing_if(self, is_passing: bool) -> Self {
        Self { is_passing, ..self }
    }

    pub fn internal(cause: impl Display) -> Self {
        tracing::warn!("a request has failed: {cause}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "generation_failed", cause)
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.status).expect("it was made from a status")
    }

    pub fn body(&self) -> Value {
        let kind = match self.status() {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }

    /// As Anthropic's protocol has it.
    pub fn body_for_messages(&self) -> Value {
        let kind = match self.status() {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // Agents look for these words, and then shorten their history.
        let opening = if self.code == TOO_LONG { "prompt is too long: " } else { "" };
        json!({ "type": "error", "error": { "type": kind, "message": format!("{opening}{}", self.message) } })
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status(), Json(self.body())).into_response();
        let advice = match self.status() {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        if let Some((name, value)) = advice {
            response.headers_mut().insert(name, value);
        }
        // The outer layer logs it, and gives it the shape of the route's protocol.
        response.extensions_mut().insert(self);
        response
    }
}

/// Cuts the middle out of a text that is longer than [`LONGEST`].
pub fn shortened(text: impl Display) -> String {
    let text = text.to_string();
    if text.len() <= LONGEST {
        return text;
    }
    let head = text.floor_char_boundary(LONGEST / 2);
    let tail = text.ceil_char_boundary(text.len() - LONGEST / 2);
    format!("{}…{}", &text[..head], &text[tail..])
}
