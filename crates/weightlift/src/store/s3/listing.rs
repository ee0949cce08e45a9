//! Lists a bucket, also through the gateways whose listings are older than S3's, absent or wrong.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use reqwest::header::HeaderMap;
use url::Url;

use super::S3;
use super::connection::{Answer, Call};
use super::refusal::Refusal;
use crate::base::error::{Error, ErrorCode, Result};
use crate::store::net::{self, Service, Validators, xml};
use crate::store::{self, Listing, Object, Version, WRONG_LISTING_HINT};

const LOOKUPS_AT_ONCE: usize = 32;

/// Whether the server refuses this kind of listing, rather than the caller or the bucket.
fn lacks_listing(refusal: &Refusal) -> bool {
    match refusal.status() {
        405 | 501 => true,
        400 => matches!(refusal.code(), "" | "InvalidArgument" | "InvalidRequest" | "NotImplemented"),
        // It has taken the request for that of an object with no name.
        404 => matches!(refusal.code(), "" | "NoSuchKey"),
        _ => false,
    }
}

impl S3 {
    async fn ask_for_page(&self, folder: &str, page: Option<&str>, is_v1: bool) -> Result<Answer> {
        let locate = |bucket: &Url| xml::list_url(bucket, folder, page, is_v1);
        self.exchange(&Call { method: Method::GET, locate: &locate, headers: HeaderMap::new(), payload: None }).await
    }

    /// One page as the server gives it, or `None` if it has neither version of `ListObjects`.
    pub(super) async fn list_page(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>> {
        let is_v1 = self.lists_v1.load(Relaxed);
        let mut answer = self.ask_for_page(folder, page, is_v1).await?;
        if !is_v1 && page.is_none() && answer.as_ref().is_err_and(|refusal| lacks_listing(refusal)) {
            answer = self.ask_for_page(folder, None, true).await?;
            self.lists_v1.fetch_or(answer.is_ok(), Relaxed);
        }
        match answer {
            Ok(response) => xml::listing(response, folder).await.map(Some),
            // A writer must know what it would replace.
            Err(refusal) if lacks_listing(&refusal) && page.is_none() && !self.connection.writes => Ok(None),
            Err(refusal) => Err(refusal.explain(&self.connection, folder)),
        }
    }

    /// The file as it describes itself.
    async fn head(&self, path: &str) -> Result<Object> {
        let response = self.send(Method::HEAD, path, None, HeaderMap::new()).await?;
        let size = net::header(&response, "content-length").and_then(|size| size.parse().ok()).ok_or_else(|| {
            let message = format!("the server does not say how long {} is", self.url(path));
            Error::new(ErrorCode::Io, message, "check for a proxy that rewrites replies")
        })?;
        Ok(Object { path: path.into(), size, version: Version::Http(Validators::of(&response).into()) })
    }

    /// Replaces what the listing says of each file with what the file does.
    pub(super) async fn with_own_etags(&self, listing: Listing) -> Result<Listing> {
        let lookups = listing.files.into_iter().map(|listed| async move {
            match self.head(&listed.path).await {
                Err(error) if error.code() == ErrorCode::NotFound => Ok(None),
                // That matters only if the file is read, and then the read says why.
                Err(error) if error.fault().is_none() => {
                    Ok(Some(Object { version: Validators::listed(None), ..listed }))
                }
                outcome => outcome.map(Some),
            }
        });
        let files = stream::iter(lookups.collect::<Vec<_>>()).buffered(LOOKUPS_AT_ONCE);
        let files: Vec<_> = files.try_collect().await?;
        Ok(Listing { files: files.into_iter().flatten().collect(), ..listing })
    }

    /// The error for a file that differs from `listed` while the listing still does not. Had the file been replaced,
    /// the listing would have changed with it.
    pub(super) async fn find_wrong_listing(&self, listed: &Object) -> Option<Error> {
        let is_as_listed = |object: &Object| (object.tag(), object.size) == (listed.tag(), listed.size);
        if self.connection.settings.endpoint.is_none() || self.connection.settings.ignore_listed_etags {
            return None;
        }
        self.head(&listed.path).await.ok().filter(|own| !is_as_listed(own))?;
        let (folder, _) = store::split(&listed.path);
        let mut paging = store::Paging::default();
        let mut page = None;
        loop {
            let listing = self.list_page(folder, page.as_deref()).await.ok()??;
            if let Some(again) = listing.files.iter().find(|file| file.path == listed.path) {
                let message =
                    format!("the server lists {} with another ETag or size than it has", self.url(&listed.path));
                return is_as_listed(again).then(|| Error::new(ErrorCode::Io, message, WRONG_LISTING_HINT));
            }
            page = Some(paging.after(&listing, &self.url(folder)).ok()??);
        }
    }
}
