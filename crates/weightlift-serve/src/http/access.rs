//! Middleware that checks keys and, where there are none, refuses requests that a web page made in a user's browser.

use std::net::{IpAddr, SocketAddr};

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use weightlift::ErrorCode;

use super::{App, refuse};
use crate::env;
use crate::scheduler::Refusal;
use crate::spec::Server;

fn header_text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| str::from_utf8(value.as_bytes()).unwrap_or_default().trim())
}

/// Fails unless the request has one of `keys`, as a bearer token or in `x-api-key`. `kind` names the key in the error.
fn require_key<'a>(headers: &HeaderMap, keys: impl Iterator<Item = &'a String>, kind: &str) -> Result<(), Refusal> {
    let bearer = header_text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    let given: Vec<_> = bearer.into_iter().chain(header_text(headers, "x-api-key")).collect();
    if keys.into_iter().any(|key| given.iter().any(|given| given.as_bytes().ct_eq(key.as_bytes()).into())) {
        return Ok(());
    }
    let message = if given.is_empty() { format!("this route needs {kind}") } else { format!("that is not {kind}") };
    Err(refuse(StatusCode::UNAUTHORIZED, ErrorCode::AccessDenied, message, "send it as `Authorization: Bearer KEY`"))
}

/// Whether a browser sent the request for a page on another site. Any page can send requests to a local port.
fn is_from_another_site(headers: &HeaderMap) -> bool {
    let host = header_text(headers, header::HOST);
    header_text(headers, header::ORIGIN)
        .is_some_and(|origin| origin.split_once("://").map(|(_, authority)| authority) != host)
}

/// Whether a `Host` header is `localhost` or a local address. Any other name that leads to the loopback address may be
/// DNS rebinding, in which a site points its own name here.
fn is_loopback_host(host: &str) -> bool {
    let name = host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or(host, |(name, _)| name);
    let is_own = |address: IpAddr| address.is_loopback() || address.is_unspecified();
    name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse().is_ok_and(is_own)
}

/// A refusal that tells the user to set the key in `variable`.
fn forbid(message: &str, variable: &str) -> Refusal {
    let hint = format!("set {variable} for the server, and send that key as `Authorization: Bearer KEY`");
    refuse(StatusCode::FORBIDDEN, ErrorCode::AccessDenied, message, hint)
}

/// Guards the routes that run a model. If API keys are set, one of them or the admin key is needed.
pub(crate) async fn inference(
    State(app): State<App>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let server = app.scheduler.server();
    let headers = request.headers();
    let is_from_local_page = peer.ip().to_canonical().is_loopback() && headers.contains_key(header::ORIGIN);
    let is_dns_rebinding = is_from_local_page && !header_text(headers, header::HOST).is_none_or(is_loopback_host);
    if !server.api_keys.is_empty() {
        require_key(headers, server.api_keys.iter().chain(&server.admin_key), "an API key")?;
    } else if is_dns_rebinding || is_from_another_site(headers) {
        return Err(forbid("without keys, requests from other web origins are refused", env::API_KEY));
    }
    Ok(next.run(request).await)
}

/// Guards the routes under /api. They need the admin key or, if no keys are set at all, a client on this machine.
pub(super) async fn administration(
    State(app): State<App>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let server = app.scheduler.server();
    let headers = request.headers();
    let is_proxied = ["forwarded", "x-forwarded-for", "x-real-ip"].iter().any(|name| headers.contains_key(*name));
    let is_local =
        peer.ip().to_canonical().is_loopback() && header_text(headers, header::HOST).is_none_or(is_loopback_host);
    if server.admin_key.is_some() {
        require_key(headers, server.admin_key.iter(), "the admin key")?;
    } else if !server.api_keys.is_empty() {
        return Err(forbid("with API keys set, administration needs a key of its own", env::ADMIN_KEY));
    } else if !is_local || is_proxied || is_from_another_site(headers) {
        return Err(forbid("without keys, administration is only for this machine and this page", env::ADMIN_KEY));
    }
    Ok(next.run(request).await)
}

/// Whether a request that [`administration`] let in under the settings `then` may go on under the settings `now`.
pub(super) fn is_still_admin(headers: &HeaderMap, then: &Server, now: &Server) -> bool {
    match now.admin_key {
        Some(_) => require_key(headers, now.admin_key.iter(), "the admin key").is_ok(),
        None => then.admin_key.is_none() && now.api_keys.is_empty(),
    }
}
