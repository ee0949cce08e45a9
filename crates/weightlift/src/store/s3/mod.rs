//! Amazon S3 and the servers that speak its protocol.

mod bucket;
mod connection;
mod credentials;
mod customer_key;
mod errors;
mod express;
mod listing;
mod profiles;
mod providers;
mod refusal;
mod region;
mod settings;
mod signature;
pub(super) mod write;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use async_trait::async_trait;
use connection::{Answer, Call, Connection};
use express::Sessions;
use profiles::Profiles;
use providers::Providers;
use refusal::Refusal;
use reqwest::header::{HeaderMap, IF_MATCH, RANGE};
use reqwest::{Method, Response};
use settings::S3Settings;
use url::Url;

use super::net::{self, Redirects, Remote, Service};
use super::renewal::Renewing;
use super::{Listing, Object, StorageOptions, Store};
use crate::base::error::{Error, Result};

pub(super) async fn connect(bucket: &str, options: &StorageOptions) -> Result<Arc<dyn Store>> {
    Ok(Arc::new(Remote::new(S3::new(bucket, options, false).await?)))
}

/// One bucket on an S3 server.
struct S3 {
    connection: Arc<Connection>,
    /// For a directory bucket, the credentials that stand in for the user's.
    sessions: Option<Renewing<Sessions>>,
    redirects: Redirects,
    /// Whether the server has refused `ListObjectsV2`, and answered the older `ListObjects`.
    lists_v1: AtomicBool,
}

impl S3 {
    async fn new(bucket: &str, options: &StorageOptions, writes: bool) -> Result<Self> {
        let connection = Arc::new(Connection::new(bucket, options, writes).await?);
        Ok(Self {
            sessions: connection.bucket.is_directory().then(|| Renewing::new(Sessions(Arc::clone(&connection)))),
            redirects: Redirects::new(connection.client.clone(), None),
            lists_v1: AtomicBool::new(false),
            connection,
        })
    }

    /// Sends a signed request. A gateway may redirect a read, which is followed with no credential or key.
    async fn exchange(&self, call: &Call<'_>) -> Result<Answer> {
        let answer = match &self.sessions {
            Some(sessions) => self.connection.send(call, sessions, true).await?,
            None => self.connection.send(call, &self.connection.credentials, false).await?,
        };
        let refusal = match answer {
            Err(refusal) if matches!(call.method, Method::GET | Method::HEAD) => refusal,
            answer => return Ok(answer),
        };
        let kept =
            [RANGE, IF_MATCH].into_iter().filter_map(|name| Some((name.clone(), call.headers.get(name)?.clone())));
        let kept: HeaderMap = kept.collect();
        Ok(match self.redirects.follow_anonymously(&call.method, &refusal.response, &kept).await? {
            None => Err(refusal),
            Some(response) if response.status().is_success() => Ok(response),
            Some(response) => {
                let mut refusal = Refusal::read(response, false).await;
                refusal.is_redirected = true;
                Err(refusal)
            }
        })
    }

    /// Sends a request, and turns an unsuccessful reply into an error that names `path`.
    async fn call(&self, path: &str, call: &Call<'_>) -> Result<Response> {
        self.exchange(call).await?.map_err(|refusal| refusal.explain(&self.connection, path))
    }
}

#[async_trait]
impl Service for S3 {
    fn url(&self, path: &str) -> String {
        self.connection.url(path)
    }

    fn site(&self) -> Option<String> {
        Some(format!("s3\n{}\n{}", self.connection.settings.server(), self.connection.region()))
    }

    fn address(&self, path: &str) -> Option<String> {
        Some(format!("{}\n{}/{path}", self.connection.settings.server(), self.connection.bucket.name))
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>> {
        match self.list_page(folder, page).await? {
            Some(listing) if self.connection.settings.ignore_listed_etags => {
                self.with_own_etags(listing).await.map(Some)
            }
            listing => Ok(listing),
        }
    }

    async fn send(&self, method: Method, path: &str, _: Option<&Object>, headers: HeaderMap) -> Result<Response> {
        let locate = |bucket: &Url| net::append_path(bucket, path);
        let plain = Call { method, locate: &locate, headers, payload: None };
        if !self.connection.customer_key.is_empty() {
            let mut headers = plain.headers.clone();
            headers.extend(self.connection.customer_key.clone());
            match self.exchange(&Call { method: plain.method.clone(), headers, ..plain }).await? {
                // S3 refuses a key for an object that has none, as a model's config may not.
                Err(refusal) if refusal.status() == 400 => {}
                answer => return answer.map_err(|refusal| refusal.explain(&self.connection, path)),
            }
        }
        self.call(path, &plain).await
    }

    async fn explain_change(&self, object: &Object) -> Option<Error> {
        self.find_wrong_listing(object).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn identity(endpoint: &str, bucket: &str, path: &str, etag: Option<&str>) -> Option<String> {
        let options = [("endpoint_url", endpoint), ("anonymous", "true"), ("profile", "default")];
        let options = StorageOptions::new(&options.map(|(name, value)| (name.into(), value.into())).into()).unwrap();
        let object = Object { path: path.into(), size: 1, version: net::Validators::listed(etag) };
        connect(bucket, &options).await.unwrap().identity(&object).map(|identity| identity.digest())
    }

    #[tokio::test]
    async fn an_identity_is_a_server_a_key_and_a_strong_tag() {
        let here = "http://127.0.0.1:1";
        let there = "http://127.0.0.1:2";
        let first = identity(here, "b", "k", Some("1")).await.unwrap();
        assert_eq!(identity(here, "b", "k", Some("\"1\"")).await.unwrap(), first);
        for (endpoint, bucket, key, etag) in
            [(there, "b", "k", "1"), (here, "c", "k", "1"), (here, "b", "l", "1"), (here, "b", "k", "2")]
        {
            assert_ne!(identity(endpoint, bucket, key, Some(etag)).await.unwrap(), first);
        }
        for etag in [None, Some(""), Some("W/\"1\"")] {
            assert_eq!(identity(here, "b", "k", etag).await, None);
        }
    }
}
