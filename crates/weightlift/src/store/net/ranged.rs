//! Reads ranges over HTTP, and checks each reply's range, size and version rather than trusting the server.

use std::ops::Range;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use reqwest::header::{HeaderMap, IF_MATCH, RANGE};
use reqwest::{Method, Response, StatusCode};

use super::client::next_chunk;
use super::unversioned::{COMPARE_BYTES, Comparison, ReplyHistory};
use super::{Service, header};
use crate::base::error::{Error, ErrorCode, Fault, Result};
use crate::base::memory::lock;
use crate::store::{Feed, FileIdentity, Listing, Medium, Object, Store, Version};

/// The HTTP validators of a remote file, `ETag` and `Last-Modified`, which tell its versions apart.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Validators {
    etag: Option<String>,
    modified: Option<String>,
}

impl Validators {
    pub(crate) fn of(response: &Response) -> Self {
        let text = |name| header(response, name).filter(|value| !value.is_empty()).map(String::from);
        Self { etag: text("etag"), modified: text("last-modified") }
    }

    /// The version for an ETag from a listing. Some servers list an ETag without its quotes, or list none.
    #[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
    pub(crate) fn listed(etag: Option<&str>) -> Version {
        let quoted = |etag: &str| if etag.ends_with('"') { etag.into() } else { format!("\"{etag}\"") };
        let etag = etag.filter(|etag| !etag.trim_matches('"').is_empty());
        let known = etag.map(|etag| Self { etag: Some(quoted(etag)), modified: None });
        Version::Http(known.map_or_else(Default::default, Into::into))
    }

    /// Whether the two name the same version, by ETag or else by date. `None` if they have neither in common.
    fn same_version_as(&self, other: &Self) -> Option<bool> {
        let bare = |etag: &str| etag.trim_start_matches("W/").trim_matches('"').to_owned();
        let by_etag = self.etag.as_deref().zip(other.etag.as_deref()).map(|(a, b)| bare(a) == bare(b));
        by_etag.or_else(|| self.modified.as_ref().zip(other.modified.as_ref()).map(|(a, b)| a == b))
    }

    /// The ETag if it is strong, which promises that it changes whenever any byte does.
    pub(crate) fn strong(&self) -> Option<&str> {
        self.etag.as_deref().filter(|etag| !etag.starts_with("W/"))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.etag.is_none() && self.modified.is_none()
    }
}

/// A reply that is being read.
struct ReplyBody {
    response: Response,
    /// The range of the file that has not been delivered yet. It starts with `unread`.
    range: Range<u64>,
    /// Bytes that have been received, and are ready to deliver.
    unread: Bytes,
    /// Whether the reply covers the whole file.
    is_whole: bool,
    /// Checks the bytes against earlier replies. Set only for a file with no version.
    comparison: Option<Comparison>,
    /// Received bytes that follow `unread`, and have not been compared yet.
    uncompared: BytesMut,
}

/// A partly read reply, kept open so that the same load's next read of the file can resume it.
///
/// Any load may resume the reply for a file with no version, which could otherwise only be read again from its start.
struct ParkedReply {
    /// The process that opened the reply. A forked child cannot use its parent's connection.
    process: u32,
    /// Identifies the load that parked it, by its byte counter. It has no strong references once that load has ended.
    load: Weak<AtomicU64>,
    object: Arc<Object>,
    body: ReplyBody,
}

/// A few are enough, since a load reads its files in order and seldom comes back to an older reply.
const MAX_PARKED: usize = 16;
/// How long a new request waits before the parked replies of ended loads are closed. A server that takes longer may
/// serve one reply at a time, and be blocked on a parked one.
const PARKED_REPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// A [`Store`] that reads from a [`Service`] with ranged requests.
pub(crate) struct Remote<S> {
    pub(crate) service: S,
    /// Whether the server answered the last request for part of a file with status 200.
    ignores_ranges: AtomicBool,
    /// Whether to leave out `If-Match`, since some caching proxies honour a range only without it. Each reply's ETag is
    /// still compared.
    omit_if_match: AtomicBool,
    parked: Mutex<Vec<ParkedReply>>,
    history: ReplyHistory,
}

impl<S: Service> Remote<S> {
    pub(crate) fn new(service: S) -> Self {
        Self {
            service,
            ignores_ranges: AtomicBool::new(false),
            omit_if_match: AtomicBool::new(false),
            parked: Mutex::default(),
            history: ReplyHistory::default(),
        }
    }

    /// As [`Store::read`], for a file whose bytes start at `base` in `object`.
    pub(crate) async fn read_from(&self, object: &Arc<Object>, base: u64, feed: Arc<Feed>) -> Result<()> {
        let wanted = base + feed.range.start..base + feed.range.end;
        let mut body = match self.open_body(object, &feed, &wanted).await {
            Err(error) if error.code() == ErrorCode::Changed => {
                return Err(self.service.explain_change(object).await.unwrap_or(error));
            }
            body => body?,
        };
        let end = wanted.end.min(body.range.end);
        while body.range.start < end {
            if body.unread.is_empty() {
                body.unread = self.next_bytes(&mut body, object, &feed).await?;
            }
            let is_before_file = body.range.start < base;
            let stop = if is_before_file { base } else { end };
            let bytes = body.unread.split_to(body.unread.len().min((stop - body.range.start) as usize));
            // `next_bytes` has already counted the bytes that it compared.
            match body.comparison {
                Some(_) => feed.sink.write(body.range.start, &bytes),
                None if is_before_file => feed.count(bytes.len() as u64),
                None => feed.write(body.range.start - base, &bytes),
            }
            body.range.start += bytes.len() as u64;
        }
        // For a file with no version, only a reply for the whole file is parked. The rest of one block is not worth
        // evicting another reply for.
        if !body.range.is_empty() && (body.comparison.is_none() || body.is_whole) {
            let mut parked = lock(&self.parked);
            let process = std::process::id();
            let object = Arc::clone(object);
            parked.insert(0, ParkedReply { process, load: feed.load(), object, body });
            parked.truncate(MAX_PARKED);
        }
        Ok(())
    }

    /// Returns a reply that holds the start of `wanted`: a parked one if possible, or else a new one.
    async fn open_body(&self, object: &Arc<Object>, feed: &Feed, wanted: &Range<u64>) -> Result<ReplyBody> {
        if let Some(body) = self.unpark(object, feed, wanted.start) {
            return Ok(body);
        }
        // With no ETag or date, only checksums of earlier replies can show that the file is unchanged. The range is
        // widened to what they cover, and must come in one reply.
        let needs_checksums = feed.medium == Medium::Sequential && object.is_unversioned();
        let range = if needs_checksums { self.history.verifiable_range(object, wanted) } else { wanted.clone() };
        let mut request = pin!(self.request(object, &range));
        let mut body = match tokio::time::timeout(PARKED_REPLY_TIMEOUT, &mut request).await {
            Ok(body) => body,
            Err(_) => {
                lock(&self.parked).retain(|parked| parked.load.strong_count() > 0);
                request.await
            }
        }?;
        if needs_checksums && !body.is_whole && body.range != range {
            return Err(server_fault(
                &self.url(&object.path),
                "gives no ETag or date, and will not send it in one reply",
            ));
        }
        let compare = || self.history.compare(object, body.range.start, needs_checksums || body.is_whole);
        body.comparison = object.is_unversioned().then(compare);
        Ok(body)
    }

    /// Takes a parked reply that the feed can resume, if there is one. Those that no load can use are dropped.
    fn unpark(&self, object: &Arc<Object>, feed: &Feed, start: u64) -> Option<ReplyBody> {
        let mut parked = lock(&self.parked);
        parked.retain(|reply| {
            reply.process == std::process::id() && (reply.load.strong_count() > 0 || reply.body.comparison.is_some())
        });
        let holds_start = |body: &ReplyBody| body.range.contains(&start);
        let at = parked.iter().position(|reply| {
            Arc::ptr_eq(&reply.object, object)
                && if reply.body.comparison.is_some() {
                    holds_start(&reply.body)
                } else {
                    reply.load.ptr_eq(&feed.load())
                }
        })?;
        Some(parked.remove(at).body).filter(holds_start)
    }

    /// Receives the reply's next bytes.
    ///
    /// For a file with no version, it also counts them in the feed as they arrive, and compares them with earlier
    /// replies.
    async fn next_bytes(&self, body: &mut ReplyBody, object: &Object, feed: &Feed) -> Result<Bytes> {
        let ended =
            || Error::from_fault(Fault::Transient, format!("a reply for {} ended early", self.url(&object.path)));
        let Some(comparison) = &mut body.comparison else {
            return next_chunk(&mut body.response).await?.ok_or_else(ended);
        };
        let len = COMPARE_BYTES.min(body.range.end - body.range.start) as usize;
        while body.uncompared.len() < len {
            let chunk = next_chunk(&mut body.response).await?.ok_or_else(ended)?;
            feed.count(chunk.len() as u64);
            body.uncompared.extend_from_slice(&chunk);
        }
        let piece = body.uncompared.split_to(len).freeze();
        if comparison.agrees(body.range.start, &piece) {
            Ok(piece)
        } else {
            Err(Error::changed(self.url(&object.path)))
        }
    }

    /// Requests `range`, and checks that the reply holds its start and is of the version that `object` names.
    ///
    /// The reply may hold more or less than `range`. If the object has no validators yet, it gets the reply's.
    async fn request(&self, object: &Object, range: &Range<u64>) -> Result<ReplyBody> {
        let name = || self.service.url(&object.path);
        let pinned = if let Version::Http(pinned) = &object.version { Some(pinned) } else { None };
        let mut headers = range_header(range);
        let strong = pinned.and_then(|pinned| pinned.get()?.strong());
        let strong = strong.filter(|_| !self.omit_if_match.load(Ordering::Relaxed));
        headers.extend(strong.and_then(|etag| Some((IF_MATCH, etag.parse().ok()?))));
        let response = match self.service.send(Method::GET, &object.path, Some(object), headers).await {
            Err(error) if error.code() == ErrorCode::NotFound && pinned.is_some() => Err(Error::changed(name())),
            outcome => outcome,
        }?;

        let (sent, size) =
            range_and_size(&response).ok_or_else(|| server_fault(&name(), "sent a range that makes no sense"))?;
        let mut seen = Validators::of(&response);
        let same_version = pinned.and_then(|pinned| pinned.get()?.same_version_as(&seen));
        if let Some(how) = describe_wrong_body(&response, range, object.size, same_version) {
            return Err(server_fault(&name(), how));
        }
        if size.is_some_and(|size| size != object.size) {
            return Err(Error::changed(name()));
        }
        let sent = sent.unwrap_or(0..object.size);
        if !sent.contains(&range.start) || sent.end > object.size {
            return Err(server_fault(&name(), &format!("sent bytes {sent:?} when asked for {range:?}")));
        }
        if let Some(pinned) = pinned {
            let pinned = pinned.get_or_init(|| seen.clone());
            // A matching date does not prove the version of a file that has an ETag, since dates are too coarse.
            let unproven = same_version.is_none() || (pinned.etag.is_some() && seen.etag.is_none());
            let needs_head = unproven && same_version != Some(false) && *pinned != seen && !pinned.is_empty();
            if needs_head {
                // The server may have ignored `If-Match`. If HEAD shows that the file is unchanged now, it was also
                // unchanged when the reply began. A server that refuses HEAD is trusted to have checked the condition.
                seen = self.head(&object.path).await?;
            }
            if pinned.same_version_as(&seen) == Some(false) {
                return Err(Error::changed(name()));
            }
        }
        if *range != (0..object.size) {
            if response.status() == StatusCode::OK && strong.is_some() && seen.etag.is_some() {
                drop(response);
                self.omit_if_match.store(true, Ordering::Relaxed);
                return Box::pin(self.request(object, range)).await;
            }
            self.ignores_ranges.store(response.status() == StatusCode::OK, Ordering::Relaxed);
        }
        let is_whole = sent == (0..object.size);
        Ok(ReplyBody {
            response,
            range: sent,
            unread: Bytes::new(),
            is_whole,
            comparison: None,
            uncompared: BytesMut::new(),
        })
    }

    /// The validators from a HEAD request. They are empty if the server refuses it, as it does for a signed URL.
    async fn head(&self, path: &str) -> Result<Validators> {
        match self.service.send(Method::HEAD, path, None, HeaderMap::new()).await {
            Ok(response) => Ok(Validators::of(&response)),
            Err(error) if error.fault().is_some() => Err(error),
            Err(_) => Ok(Validators::default()),
        }
    }

    /// Whether a file that is labelled as HTML starts as HTML does. Some servers give everything that label.
    async fn starts_as_html(&self, path: &str, size: Option<u64>) -> Result<bool> {
        let start = range_header(&(0..size.unwrap_or(u64::MAX).clamp(1, 256)));
        let mut response = self.service.send(Method::GET, path, None, start).await?;
        let start = next_chunk(&mut response).await?.unwrap_or_default();
        let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start).trim_ascii_start();
        Ok(text.len() >= 8 && text.starts_with(b"<") && !text.contains(&0))
    }
}

#[async_trait]
impl<S: Service> Store for Remote<S> {
    fn url(&self, path: &str) -> String {
        self.service.url(path)
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>> {
        self.service.list(folder, page).await
    }

    /// Requests the first byte. Unlike HEAD, a GET works on signed URLs, and its error replies have a body that gives
    /// the reason.
    async fn stat(&self, path: &str) -> Result<Option<Object>> {
        let object = |size, version| Some(Object { path: path.into(), size, version: Version::Http(version) });
        let mut response = match self.service.send(Method::GET, path, None, range_header(&(0..1))).await {
            Err(error) if error.code() == ErrorCode::NotFound => return Ok(None),
            // Status 416, for a file with no first byte, arrives as `Changed`. So do other refusals, such as 412.
            Err(error) if error.code() == ErrorCode::Changed => {
                let mut whole = self.service.send(Method::GET, path, None, HeaderMap::new()).await?;
                let is_empty = next_chunk(&mut whole).await?.is_none();
                return if is_empty { Ok(object(0, Default::default())) } else { Err(error) };
            }
            outcome => outcome?,
        };
        let size = range_and_size(&response).and_then(|(_, size)| size);
        if is_html(&response) && size != Some(0) && self.starts_as_html(path, size).await? {
            return Err(Error::new(
                ErrorCode::NotACheckpoint,
                format!("{} is an HTML page, not a weight file or a folder that holds one", self.url(path)),
                "give the direct link to the weight file or its index; a login page needs credentials, and a model \
                 on the Hub is hf://org/name",
            ));
        }
        let size = size.ok_or_else(|| server_fault(&self.url(path), "does not say how long the file is"))?;
        let mut validators = Validators::of(&response);
        if response.status() == StatusCode::PARTIAL_CONTENT {
            // Reading the body lets the connection be reused.
            super::read_body(&mut response).await?;
        }
        if validators.etag.is_none() {
            let from_head = self.head(path).await?;
            if validators.same_version_as(&from_head) == Some(false) {
                return Err(Error::changed(self.url(path)));
            }
            validators = Validators { etag: from_head.etag, modified: validators.modified.or(from_head.modified) };
        }
        Ok(object(size, validators.into()))
    }

    /// A server may send less than was asked for. That is a success, and the caller asks for the rest.
    async fn read(&self, object: &Arc<Object>, feed: Arc<Feed>) -> Result<()> {
        self.read_from(object, 0, feed).await
    }

    async fn medium(&self, _: &Arc<Object>, _: Range<u64>) -> Medium {
        if self.ignores_ranges.load(Ordering::Relaxed) { Medium::Sequential } else { Medium::Network }
    }

    fn identity(&self, object: &Object) -> Option<FileIdentity> {
        let version = match &object.version {
            Version::Http(pinned) => pinned.get()?.strong()?.trim_matches('"').into(),
            Version::Commit(version) => format!("{} {}", version.commit, version.listed_hash),
            _ => return None,
        };
        Some(FileIdentity::new(&self.service.address(&object.path)?, object.size, version))
    }

    fn site(&self) -> Option<String> {
        self.service.site()
    }

    fn address(&self, path: &str) -> Option<String> {
        self.service.address(path)
    }
}

fn range_header(range: &Range<u64>) -> HeaderMap {
    format!("bytes={}-{}", range.start, range.end - 1).parse().ok().map(|value| (RANGE, value)).into_iter().collect()
}

/// Returns the range that a reply holds (`None` for the whole file), and the file's size if the reply gives it.
///
/// Returns `None` if the headers are malformed or inconsistent.
fn range_and_size(response: &Response) -> Option<(Option<Range<u64>>, Option<u64>)> {
    let length = header(response, "content-length").and_then(|text| text.parse().ok());
    let Some(text) = header(response, "content-range") else {
        return (response.status() == StatusCode::OK).then_some((None, length));
    };
    let (range, size) = text.strip_prefix("bytes")?.trim_start_matches([' ', '=']).split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let range = first.parse::<u64>().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
    let consistent = !range.is_empty() && length.is_none_or(|length| length == range.end - range.start);
    consistent.then_some((Some(range), size.parse().ok()))
}

fn is_html(response: &Response) -> bool {
    header(response, "content-type").is_some_and(|kind| kind.starts_with("text/html"))
}

/// Says how a successful reply holds something other than the file's bytes, if it does.
///
/// `same_version` is whether the reply's validators match the expected ones, or `None` if they cannot be compared.
fn describe_wrong_body(
    response: &Response,
    asked: &Range<u64>,
    size: u64,
    same_version: Option<bool>,
) -> Option<&'static str> {
    let length = header(response, "content-length").and_then(|text| text.parse::<u64>().ok());
    let whole = header(response, "content-range").is_none();
    let coding = header(response, "content-encoding").unwrap_or_default().to_ascii_lowercase();
    // A reply's length is checked against the range and the file's size. If it fits, `Content-Encoding` is only
    // metadata that was stored with the file.
    if length.is_none() && ["gzip", "br", "deflate", "zstd"].iter().any(|name| coding.contains(name)) {
        Some("compressed a reply although it was asked not to")
    } else if !whole || length == Some(size) {
        None
    } else if is_html(response) && same_version != Some(true) {
        Some("sent an HTML page in place of the file")
    } else if length == Some(asked.end - asked.start) && same_version != Some(false) {
        Some("sent a part of the file without saying which")
    } else {
        None
    }
}

fn server_fault(file: &str, how: &str) -> Error {
    Error::new(
        ErrorCode::Io,
        format!("the server of {file} {how}"),
        "check for a proxy that rewrites replies, or download the file and load it from disk",
    )
}
