//! Serves the status page as one document, which loads nothing else.

use axum::http::header;
use axum::response::{IntoResponse, Response};

const PAGE: &str = concat!(
    include_str!("../page/page.html"),
    "<style>\n",
    include_str!("../page/page.css"),
    "</style>\n<script>\n",
    include_str!("../page/page.js"),
    "</script>\n"
);
/// Trusted types make the browser refuse any text that a script would turn into markup.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
                              img-src data:; connect-src 'self'; frame-ancestors 'none'; form-action 'none'; \
                              base-uri 'none'; require-trusted-types-for 'script'";

pub(in crate::http) async fn page() -> Response {
    let headers =
        [(header::CONTENT_TYPE, "text/html; charset=utf-8"), (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY)];
    (headers, PAGE).into_response()
}
