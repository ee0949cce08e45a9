//! Follows redirects, and remembers where they led.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, RANGE};
use reqwest::{Method, Request, Response};
use url::Url;

use super::{Client, header, redacted};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::lock;

const MAX_REDIRECTS: usize = 10;

/// Sends requests, follows their redirects, and caches the final URL of each GET so that later ones go straight there.
pub(crate) struct Redirects {
    client: Client,
    /// Sent only to the origin that a request starts at.
    authorization: Option<HeaderValue>,
    targets: Mutex<HashMap<Url, RedirectTarget>>,
}

/// What is known of where a URL redirects.
#[derive(Clone)]
enum RedirectTarget {
    /// The final URL, and the headers of the redirects that led to it. `untried_since` is when it was learned, until it
    /// has served a second request.
    Known { target: Url, untried_since: Option<Instant>, earlier: RedirectHeaders },
    /// The server signs each target for one request only.
    SingleUse,
}

impl Redirects {
    pub(crate) fn new(client: Client, authorization: Option<HeaderValue>) -> Self {
        Self { client, authorization, targets: Mutex::default() }
    }

    /// Whether any GET has been redirected.
    pub(crate) fn has_followed_any(&self) -> bool {
        !lock(&self.targets).is_empty()
    }

    /// Whether the server has been found to redirect each GET of `url` to a new target.
    pub(crate) fn is_single_use(&self, url: &Url) -> bool {
        matches!(lock(&self.targets).get(url), Some(RedirectTarget::SingleUse))
    }

    /// Sends a request, and returns the reply at the end of its redirects, whatever its status.
    pub(crate) async fn send(&self, method: Method, url: &Url, headers: HeaderMap) -> Result<Response> {
        self.send_as(self.authorization.as_ref(), method, url, headers).await
    }

    /// As [`Self::send`], with credentials that change from one request to another.
    pub(crate) async fn send_as(
        &self,
        authorization: Option<&HeaderValue>,
        method: Method,
        url: &Url,
        headers: HeaderMap,
    ) -> Result<Response> {
        // A signature covers the method, so only a GET can reuse the target of an earlier GET.
        if method != Method::GET {
            return self.follow(authorization, &method, url, url, &headers).await;
        }
        let known = lock(&self.targets).get(url).cloned();
        let mut single_use = matches!(known, Some(RedirectTarget::SingleUse));
        if let Some(RedirectTarget::Known { target, untried_since, earlier }) = known {
            match self.follow(authorization, &method, url, &target, &headers).await {
                // The target's signature may have expired. If it did so within seconds and never worked again, it was
                // good for one request only.
                Ok(response) if matches!(response.status().as_u16(), 400..=404 | 410) => {
                    single_use = untried_since.is_some_and(|since| since.elapsed() < Duration::from_secs(5));
                }
                Ok(mut response) if !response.status().is_server_error() => {
                    if let Some(RedirectTarget::Known { untried_since, .. }) = lock(&self.targets).get_mut(url) {
                        *untried_since = None;
                    }
                    response.extensions_mut().insert(earlier);
                    return Ok(response);
                }
                // Forget the target, so that a retry can be redirected to a healthier server.
                failed => {
                    lock(&self.targets).remove(url);
                    return failed;
                }
            }
        }
        let response = self.follow(authorization, &method, url, url, &headers).await?;
        if response.status().is_success() && response.url().as_str() != without_user(url).as_str() {
            let earlier = response.extensions().get().cloned().unwrap_or_default();
            let untried_since = Some(Instant::now());
            let known = RedirectTarget::Known { target: response.url().clone(), untried_since, earlier };
            lock(&self.targets).insert(url.clone(), if single_use { RedirectTarget::SingleUse } else { known });
        }
        Ok(response)
    }

    /// Follows a redirect that another client got, with only `headers`. Returns `None` if `reply` is no redirect.
    #[cfg(feature = "s3")]
    pub(crate) async fn follow_anonymously(
        &self,
        method: &Method,
        reply: &Response,
        headers: &HeaderMap,
    ) -> Result<Option<Response>> {
        let Some(target) = target_of(reply) else { return Ok(None) };
        refuse_downgrade(reply.url(), &target)?;
        self.follow(None, method, reply.url(), &target, headers).await.map(Some)
    }

    /// Follows redirects, starting at `from`. `origin` is the URL that the credentials belong to.
    async fn follow(
        &self,
        authorization: Option<&HeaderValue>,
        method: &Method,
        origin: &Url,
        from: &Url,
        headers: &HeaderMap,
    ) -> Result<Response> {
        let mut url = without_user(from);
        let mut earlier = RedirectHeaders::default();
        for _ in 0..MAX_REDIRECTS {
            let mut request = Request::new(method.clone(), url.clone());
            *request.headers_mut() = headers.clone();
            if let Some(authorization) = authorization.filter(|_| may_authorize(origin, &url)) {
                request.headers_mut().insert(AUTHORIZATION, authorization.clone());
            }
            let mut response = self.send_hop(request).await?;
            let Some(next) = target_of(&response) else {
                response.extensions_mut().insert(earlier);
                return Ok(response);
            };
            earlier.0.push(std::mem::take(response.headers_mut()));
            refuse_downgrade(&url, &next)?;
            url = without_user(&next);
        }
        let message = format!("{} redirects more than {MAX_REDIRECTS} times", redacted(origin));
        Err(Error::new(ErrorCode::Io, message, "check the address; a page that needs a login often does this"))
    }

    /// Sends one request. If the reply is a Hub redirect for a range, it asks again without the range.
    ///
    /// The Hub signs a link for just the range that was requested, and limits how many links it gives. A link that was
    /// requested without a range serves every range.
    async fn send_hop(&self, request: Request) -> Result<Response> {
        let unranged = request.try_clone();
        let response = self.client.send(request).await?;
        let is_hub_link = |response: &Response| {
            response.status().is_redirection()
                && ["x-linked-etag", "x-xet-hash"].iter().any(|name| header(response, name).is_some())
        };
        if let Some(mut unranged) = unranged.filter(|_| is_hub_link(&response))
            && unranged.headers_mut().remove(RANGE).is_some()
        {
            return Ok(Some(self.client.send(unranged).await?).filter(is_hub_link).unwrap_or(response));
        }
        Ok(response)
    }
}

/// Where a reply redirects to, if it does.
pub(super) fn target_of(response: &Response) -> Option<Url> {
    response.url().join(header(response, "location").filter(|_| response.status().is_redirection())?).ok()
}

fn refuse_downgrade(from: &Url, to: &Url) -> Result<()> {
    if to.scheme() == "https" || (to.scheme(), from.scheme()) == ("http", "http") {
        return Ok(());
    }
    let message = format!("{} redirects to {}, which is less secure", redacted(from), redacted(to));
    Err(Error::new(ErrorCode::Io, message, "use that address itself if you trust it"))
}

/// The headers of the redirects that led to a reply.
#[derive(Clone, Default)]
struct RedirectHeaders(Vec<HeaderMap>);

/// A header of the first reply that has it, among the redirects and the reply that they led to.
pub(crate) fn first_header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    let earlier = response.extensions().get::<RedirectHeaders>().into_iter().flat_map(|earlier| &earlier.0);
    earlier.chain([response.headers()]).find_map(|headers| headers.get(name))?.to_str().ok()
}

/// Whether the credentials for `origin` may be sent to `url`: it is the same origin, or the same host upgraded to HTTPS
/// on the default ports.
fn may_authorize(origin: &Url, url: &Url) -> bool {
    let upgraded = url.scheme() == "https" && url.host() == origin.host() && url.port().or(origin.port()).is_none();
    url.origin() == origin.origin() || upgraded
}

/// `url` without its user, password and fragment.
fn without_user(url: &Url) -> Url {
    let mut url = url.clone();
    let _ = url.set_username("");
    let _ = url.set_password(None);
    url.set_fragment(None);
    url
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_stay_with_their_host() {
        for (from, to, sent) in [
            ("http://a.example/x", "https://a.example/y", true),
            ("https://a.example/x", "https://a.example:8443/x", false),
            ("http://a.example:8000/x", "https://a.example/x", false),
            ("https://a.example/x", "https://cdn.a.example/x", false),
        ] {
            assert_eq!(may_authorize(&from.parse().unwrap(), &to.parse().unwrap()), sent, "{from} to {to}");
        }
    }
}
