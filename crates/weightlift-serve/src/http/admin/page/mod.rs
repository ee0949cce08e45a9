//! Serves the status page. Its files are compiled in as they are, and it loads nothing from anywhere else.

use axum::Router;
use axum::http::header;
use axum::routing::{MethodRouter, get};

use crate::http::App;

macro_rules! named_files {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!($name))),*] };
}

const STYLES: &[(&str, &str)] = &named_files!["base.css", "details.css", "list.css"];
const SCRIPTS: &[(&str, &str)] = &named_files![
    "actions.js",
    "api.js",
    "cards.js",
    "details.js",
    "dom.js",
    "errors.js",
    "events.js",
    "filter.js",
    "format.js",
    "header.js",
    "keyboard.js",
    "log.js",
    "main.js",
    "memory.js",
    "place.js",
    "prompt.js",
    "prompt_limit.js",
    "prompt_request.js",
    "row.js",
    "schedule.js",
    "session.js",
    "sign_in.js",
    "status.js",
    "storage.js",
    "timeline.js",
];

/// Trusted types make the browser refuse any text that a script would turn into markup.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; \
                              connect-src 'self'; frame-ancestors 'none'; form-action 'none'; base-uri 'none'; \
                              require-trusted-types-for 'script'";

/// These need no key, since the files say nothing about the server.
pub(in crate::http) fn routes() -> Router<App> {
    let mut router = Router::new().route("/", file("text/html; charset=utf-8", include_str!("index.html")));
    for (kind, files) in [("text/css; charset=utf-8", STYLES), ("text/javascript; charset=utf-8", SCRIPTS)] {
        for (name, text) in files {
            router = router.route(&format!("/page/{name}"), file(kind, text));
        }
    }
    router
}

fn file(kind: &'static str, text: &'static str) -> MethodRouter<App> {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // After an upgrade, a browser must not mix the files of two releases.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    get((headers, text))
}
