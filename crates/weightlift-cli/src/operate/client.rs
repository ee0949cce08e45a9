//! Talks to a manager: its address and keys, the limits on waiting, and the errors when it is not there.

use std::collections::VecDeque;
use std::time::Duration;

use clap::Args;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Method, Request, Response, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use weightlift::ErrorCode;
use weightlift::internal::{HttpClient, Size, parse_duration};
use weightlift_serve::{ADMIN_KEY, API_KEY, variable};

use super::failure::{Failure, Result};
use super::sse::{Event, EventParser};

const URL: &str = "WEIGHTLIFT_URL";
const DEFAULT_URL: &str = "http://127.0.0.1:8000";
/// The most that is read of one reply or one event.
const MAX_REPLY_BYTES: usize = 32 << 20;
/// How often the manager is asked whether it is alive, while a reply is awaited.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub(super) struct ConnectArgs {
    /// The manager's address; keys go in WEIGHTLIFT_ADMIN_KEY and WEIGHTLIFT_API_KEY [default: WEIGHTLIFT_URL, or
    /// http://127.0.0.1:8000]
    #[arg(long)]
    url: Option<String>,
    /// How long the manager may show no sign of life; a slow start or answer is not cut short
    #[arg(long, value_name = "SECONDS", default_value = "10")]
    timeout: String,
}

pub(super) struct Client {
    http: HttpClient,
    /// Routes are appended to it, so it does not end in a slash.
    base: String,
    pub(super) timeout: Duration,
}

/// The route of a model under `prefix`, as in `/api/models`.
pub(super) fn model_route(prefix: &str, name: &str) -> Result<String> {
    // URLs lose these segments, however they are encoded.
    if matches!(name, "" | "." | "..") {
        return Err(Failure::new(ErrorCode::NotFound, format!("there is no model `{name}`"), "run `weightlift ps`"));
    }
    Ok(format!("{prefix}/{}", utf8_percent_encode(name, NON_ALPHANUMERIC)))
}

/// Also accepts `HOST:PORT`, and an OpenAI client's base URL. An error does not repeat the text, which may be secret.
fn base_url(setting: &str, text: &str) -> Result<String> {
    let invalid =
        |problem: &str, hint: &str| Failure::new(ErrorCode::InvalidArgument, format!("{setting} {problem}"), hint);
    let whole = if text.contains("://") { text.into() } else { format!("http://{text}") };
    let url = Url::parse(&whole).ok().filter(|url| matches!(url.scheme(), "http" | "https") && !text.starts_with('/'));
    let url = url.ok_or_else(|| invalid("is not an HTTP address", &format!("write it like {DEFAULT_URL}")))?;
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        let hint = format!("give only the address, and put a key in {ADMIN_KEY} or {API_KEY}");
        return Err(invalid("has a user, a password or a query", &hint));
    }
    let path = url.path().trim_end_matches('/');
    Ok(format!("{}{}", url.origin().ascii_serialization(), path.strip_suffix("/v1").unwrap_or(path)))
}

/// The variables that may hold the key for `route`, the preferred one first. The admin key also serves for inference.
fn key_variables(route: &str) -> &'static [&'static str] {
    match route.split('/').nth(1) {
        Some("api") => &[ADMIN_KEY],
        Some("v1") => &[API_KEY, ADMIN_KEY],
        _ => &[],
    }
}

fn authorization(route: &str) -> Result<Option<HeaderValue>> {
    let found = key_variables(route).iter().find_map(|name| Some((name, variable(name)?)));
    let Some((name, key)) = found else { return Ok(None) };
    let mut header = HeaderValue::from_bytes(format!("Bearer {key}").as_bytes()).map_err(|_| {
        Failure::new(ErrorCode::InvalidArgument, format!("{name} has a control code in it"), "set it to the key alone")
    })?;
    header.set_sensitive(true);
    Ok(Some(header))
}

impl Client {
    pub(super) fn new(args: &ConnectArgs) -> Result<Self> {
        let base = match (&args.url, variable(URL)) {
            (Some(text), _) => base_url("--url", text.trim())?,
            (None, Some(text)) => base_url(URL, &text)?,
            (None, None) => DEFAULT_URL.into(),
        };
        Ok(Self { http: HttpClient::new(None)?, base, timeout: parse_duration("--timeout", &args.timeout)? })
    }

    /// Fails unless `work` ends within the timeout. This is for what a manager answers at once.
    pub(super) async fn promptly<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(self.timeout, work).await.unwrap_or_else(|_| Err(self.silent()))
    }

    /// Waits for `work` for as long as the manager answers probes.
    ///
    /// Any server answers those, so a command first makes sure, `promptly`, that this one is a manager.
    pub(super) async fn patiently<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let frozen = async {
            loop {
                tokio::time::sleep(PROBE_INTERVAL).await;
                // A manager that has ended breaks the connection of `work`, so only silence counts here.
                if tokio::time::timeout(self.timeout, self.send(Method::GET, "/health", None)).await.is_err() {
                    return Err(self.silent());
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            outcome = frozen => outcome,
        }
    }

    /// Returns the reply whatever its status. It has no time limit of its own, nor have the methods that use it.
    pub(super) async fn send(&self, method: Method, route: &str, body: Option<&Value>) -> Result<Response> {
        let url = Url::parse(&format!("{}{route}", self.base));
        let url =
            url.map_err(|error| Failure::new(ErrorCode::InvalidArgument, error.to_string(), "shorten the name"))?;
        let mut request = Request::new(method, url);
        request.headers_mut().extend(authorization(route)?.map(|key| (AUTHORIZATION, key)));
        if let Some(body) = body {
            request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            *request.body_mut() = Some(body.to_string().into());
        }
        self.http.send(request).await.map_err(|error| unreachable(&error))
    }

    /// Makes a request without a body, and returns its JSON reply.
    pub(super) async fn call<T: DeserializeOwned>(&self, method: Method, route: &str) -> Result<T> {
        let response = self.succeed(method, route).await?;
        self.decode(&self.read_body(response).await?)
    }

    pub(super) async fn subscribe(&self, route: &str) -> Result<EventStream<'_>> {
        self.event_stream(self.succeed(Method::GET, route).await?)
    }

    async fn succeed(&self, method: Method, route: &str) -> Result<Response> {
        let response = self.send(method, route, None).await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = self.read_body(response).await?;
        Err(own_refusal(route, status, &body).unwrap_or_else(|| self.foreign_status(status)))
    }

    pub(super) fn event_stream(&self, response: Response) -> Result<EventStream<'_>> {
        if !response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream")) {
            return Err(self.not_a_manager("its reply is not a stream of events"));
        }
        Ok(EventStream { client: self, response, parser: EventParser::default(), parsed: VecDeque::new() })
    }

    pub(super) async fn read_body(&self, mut response: Response) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|_| self.cut_short())? {
            body.extend_from_slice(&chunk);
            self.check_size(body.len())?;
        }
        Ok(body)
    }

    pub(super) fn decode<T: DeserializeOwned>(&self, json: &[u8]) -> Result<T> {
        serde_json::from_slice(json).map_err(|_| self.not_a_manager("its reply is not in the API's format"))
    }

    fn check_size(&self, bytes: usize) -> Result<()> {
        if bytes > MAX_REPLY_BYTES {
            return Err(self.not_a_manager(&format!("its reply is longer than {}", Size(MAX_REPLY_BYTES as u64))));
        }
        Ok(())
    }

    pub(super) fn not_a_manager(&self, evidence: &str) -> Failure {
        let message = format!("{} does not answer as a weightlift manager does: {evidence}", self.base);
        let hint = format!("give the address that `weightlift serve` logs as it starts, with --url or {URL}");
        Failure::new(ErrorCode::Io, message, hint)
    }

    /// The failure for an error reply that a manager did not write.
    fn foreign_status(&self, status: StatusCode) -> Failure {
        if matches!(status.as_u16(), 502..=504) {
            let hint = "check that the manager behind the proxy runs, or give the manager's own address with --url";
            return Failure::new(ErrorCode::Unavailable, format!("{} answered HTTP {status}", self.base), hint);
        }
        self.not_a_manager(&format!("it answered HTTP {status}"))
    }

    fn silent(&self) -> Failure {
        let message = format!("{} has not answered for {} s", self.base, self.timeout.as_secs_f64());
        let hint = "check that a manager is at this address and is not frozen, or raise --timeout";
        Failure::new(ErrorCode::Unavailable, message, hint)
    }

    pub(super) fn cut_short(&self) -> Failure {
        let message = format!("the reply from {} ended early", self.base);
        Failure::new(ErrorCode::Unavailable, message, "check that the manager still runs, and try again")
    }
}

/// The library's hints name the options of a load, so they are replaced.
fn unreachable(error: &weightlift::Error) -> Failure {
    let hint = match error.code() {
        ErrorCode::Unavailable => {
            format!("check that `weightlift serve` runs there, or give its address with --url or {URL}")
        }
        _ if error.hint().contains("SSL_CERT_FILE") => "give the server's CA as a PEM file in SSL_CERT_FILE".into(),
        _ => error.hint().into(),
    };
    Failure::new(error.code(), error.message(), hint)
}

/// Reads an error reply of the manager's own, and rewords a hint that is meant for a client of the API.
pub(super) fn own_refusal(route: &str, status: StatusCode, body: &[u8]) -> Option<Failure> {
    #[derive(Deserialize)]
    struct Refusal {
        error: Failure,
    }
    let mut failure = serde_json::from_slice::<Refusal>(body).ok()?.error;
    failure.hint = match (status, key_variables(route).first()) {
        (StatusCode::UNAUTHORIZED, Some(name)) => format!("set {name} to the key that the manager has"),
        (StatusCode::FORBIDDEN, Some(name)) => format!("set {name} to one key for both the manager and this command"),
        _ if failure.message.starts_with("there is no route") => {
            format!("give the address of a manager of this version, with no path, in --url or {URL}")
        }
        _ => failure.hint.replace("GET /v1/models", "`weightlift ps`").replace("GET /api/models", "`weightlift ps`"),
    };
    Some(failure)
}

pub(super) struct EventStream<'a> {
    client: &'a Client,
    response: Response,
    parser: EventParser,
    parsed: VecDeque<Event>,
}

impl EventStream<'_> {
    /// Returns `None` at the stream's end.
    pub(super) async fn next(&mut self) -> Result<Option<Event>> {
        while self.parsed.is_empty() {
            let Some(chunk) = self.response.chunk().await.map_err(|_| self.client.cut_short())? else { break };
            self.parsed.extend(self.parser.push(&chunk));
            self.client.check_size(self.parser.buffered_bytes())?;
        }
        Ok(self.parsed.pop_front())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_be_written_in_the_usual_ways() {
        for (text, base) in [
            ("localhost:8000", "http://localhost:8000"),
            ("[::1]:80/", "http://[::1]"),
            ("https://example.com/v1/", "https://example.com"),
            ("http://example.com/llm/#chat", "http://example.com/llm"),
        ] {
            assert_eq!(base_url("--url", text).unwrap(), base);
        }
    }

    #[test]
    fn a_bad_address_is_refused_and_not_repeated() {
        for text in ["", "ftp://secret", "/run/secret", "me:secret@host", "http://host/?key=secret", "host:secret"] {
            let failure = base_url("--url", text).unwrap_err();
            assert!(failure.is(ErrorCode::InvalidArgument) && !failure.to_string().contains("secret"), "{text}");
        }
    }
}
