//! The chat page, which is in the binary. Its files are in `tools/server/page`.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The page can load nothing from elsewhere, and runs no script but its own files.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// One file of the page.
struct Asset {
    path: &'static str,
    media_type: &'static str,
    text: &'static str,
}

/// A file that is served under its own name.
macro_rules! asset {
    ($name:literal, $media_type:expr) => {
        Asset {
            path: concat!("/page/", $name),
            media_type: $media_type,
            text: include_str!(concat!("../page/", $name)),
        }
    };
}

const ASSETS: [Asset; 10] = [
    Asset { path: "/", ..asset!("index.html", "text/html; charset=utf-8") },
    asset!("style.css", "text/css; charset=utf-8"),
    asset!("icon.svg", "image/svg+xml"),
    asset!("main.js", SCRIPT),
    asset!("api.js", SCRIPT),
    asset!("images.js", SCRIPT),
    asset!("markdown.js", SCRIPT),
    asset!("store.js", SCRIPT),
    asset!("settings.js", SCRIPT),
    asset!("transcript.js", SCRIPT),
];

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    ASSETS.into_iter().fold(Router::new(), |router, Asset { path, media_type, text }| {
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
