//! Writes to Google Cloud Storage. Its JSON API has no multipart uploads, so each part is a temporary object, and
//! `compose` joins them.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use serde::Deserialize;
use serde_json::json;
use url::Url;

use super::{Gcs, number};
use crate::base::error::{Error, ErrorCode, Result};
use crate::store::net::{self, Remote, checksum};
use crate::store::write::{
    Condition, MIN_PART_BYTES, MultipartUpload, Payload, STAGING, WritableFolder, Writer, random_id, staging_prefix,
};
use crate::store::{Listing, StorageOptions, Store, join, split};

/// The most objects that one `compose` joins.
const MAX_COMPOSED: usize = 32;
/// How many requests at once join or remove the parts of one file.
const REQUESTS_AT_ONCE: usize = 32;
const BINARY: &str = "application/octet-stream";

pub(in crate::store) async fn connect(bucket: &str, key: &str, options: &StorageOptions) -> Result<WritableFolder> {
    let store = Arc::new(Remote::new(Gcs::new(bucket, options, true).await?));
    let writer = GcsWriter { store: Arc::clone(&store), staging: join(key, STAGING) };
    Ok(WritableFolder { store, writer: Arc::new(writer), path: key.into() })
}

/// The id of each of its uploads is a folder in `staging`, which holds the parts.
struct GcsWriter {
    store: Arc<Remote<Gcs>>,
    staging: String,
}

#[derive(Deserialize)]
struct Written {
    #[serde(deserialize_with = "number")]
    generation: u64,
    crc32c: Option<String>,
}

/// The condition as a field of a query.
fn generation_match(condition: &Condition) -> (&str, &str) {
    let generation = match condition {
        Condition::Always => "",
        Condition::Absent => "0",
        Condition::Is(generation) => generation,
    };
    ("ifGenerationMatch", generation)
}

impl GcsWriter {
    /// Sends a request that makes an object, and names `path` in any error.
    async fn post(&self, url: Url, query: &[(&str, &str)], path: &str, kind: &str, body: Payload) -> Result<Written> {
        let headers = HeaderValue::from_str(kind).into_iter().map(|kind| (CONTENT_TYPE, kind)).collect();
        let mut response = self.store.service.request(Method::POST, url, query, path, headers, Some(&body)).await?;
        serde_json::from_slice(&net::read_body(&mut response).await?).map_err(|_| {
            let message = format!("the server did not answer the upload of {} as GCS does", self.store.url(path));
            Error::new(ErrorCode::Io, message, "check that the endpoint serves the JSON API of Cloud Storage")
        })
    }

    fn upload_url(&self) -> Url {
        self.store.service.locate("upload/storage/v1", None)
    }

    async fn compose(&self, sources: &[String], path: &str, condition: &Condition) -> Result<Written> {
        let mut url = self.store.service.locate("storage/v1", Some(path));
        url.set_path(&format!("{}/compose", url.path()));
        let sources: Vec<_> = sources.iter().map(|name| json!({"name": name})).collect();
        let body = json!({"destination": {"contentType": BINARY}, "sourceObjects": sources}).to_string();
        self.post(url, &[generation_match(condition)], path, "application/json", body.into()).await
    }

    async fn list_all(&self, folder: &str) -> Result<Listing> {
        let mut all = Listing::default();
        let mut paging = crate::store::Paging::default();
        loop {
            let page = self.store.list(folder, all.next_page.as_deref()).await?.unwrap_or_default();
            all.next_page = paging.after(&page, &self.store.url(folder))?;
            all.files.extend(page.files);
            all.folders.extend(page.folders);
            if all.next_page.is_none() {
                return Ok(all);
            }
        }
    }
}

#[async_trait]
impl Writer for GcsWriter {
    /// Each part costs a second request to remove it.
    fn min_part_bytes(&self) -> u64 {
        2 * MIN_PART_BYTES
    }

    /// The checksum goes with the bytes, so that a damaged file never becomes visible.
    async fn put(&self, path: &str, payload: Payload, condition: &Condition) -> Result<String> {
        let boundary = random_id()? + &random_id()?;
        let metadata = json!({"crc32c": checksum::crc32c(&payload.bytes)});
        let head = format!(
            "--{boundary}\r\nContent-Type: application/json\r\n\r\n{metadata}\r\n\
             --{boundary}\r\nContent-Type: {BINARY}\r\n\r\n"
        );
        let [head, tail] = [head, format!("\r\n--{boundary}--")].map(|text| Payload::from(text).bytes);
        let bytes = [head, payload.bytes, tail].into_iter().collect();
        let query = [("name", path), ("uploadType", "multipart"), generation_match(condition)];
        let kind = format!("multipart/related; boundary={boundary}");
        Ok(self
            .post(self.upload_url(), &query, path, &kind, Payload { bytes, crc32: None, ..payload })
            .await?
            .generation
            .to_string())
    }

    async fn remove(&self, path: &str, condition: &Condition) -> Result<()> {
        let gcs = &self.store.service;
        let url = gcs.locate("storage/v1", Some(path));
        gcs.request(Method::DELETE, url, &[generation_match(condition)], path, HeaderMap::new(), None).await.map(drop)
    }

    async fn begin(&self, path: &str) -> Result<MultipartUpload> {
        Ok(MultipartUpload { path: path.into(), id: join(&self.staging, &(staging_prefix(path) + &random_id()?)) })
    }

    /// The receipt is the name of the part's object.
    async fn put_part(&self, upload: &MultipartUpload, index: u64, _: u64, payload: Payload) -> Result<String> {
        let name = format!("{}/{index}", upload.id);
        let crc32c = checksum::crc32c(&payload.bytes);
        let query = [("name", name.as_str()), ("uploadType", "media")];
        if self.post(self.upload_url(), &query, &upload.path, BINARY, payload).await?.crc32c != Some(crc32c) {
            return Err(checksum::mismatch(&self.store.url(&upload.path)));
        }
        Ok(name)
    }

    async fn complete(&self, upload: &MultipartUpload, receipts: &[String], condition: &Condition) -> Result<String> {
        let mut sources = receipts.to_vec();
        while sources.len() > MAX_COMPOSED {
            let groups = sources.chunks(MAX_COMPOSED).map(|group| async move {
                let name = format!("{}-joined", group[0]);
                self.compose(group, &name, &Condition::Always).await.map(|_| name)
            });
            sources = stream::iter(groups.collect::<Vec<_>>()).buffered(REQUESTS_AT_ONCE).try_collect().await?;
        }
        Ok(self.compose(&sources, &upload.path, condition).await?.generation.to_string())
    }

    fn keeps_parts(&self) -> bool {
        true
    }

    async fn abort(&self, upload: &MultipartUpload) -> Result<()> {
        let removals = self.list_all(&upload.id).await?.files.into_iter().map(|part| async move {
            match self.remove(&part.path, &Condition::Always).await {
                Err(error) if error.code() == ErrorCode::NotFound => Ok(()),
                outcome => outcome,
            }
        });
        stream::iter(removals.collect::<Vec<_>>()).buffer_unordered(REQUESTS_AT_ONCE).try_collect().await
    }

    async fn unfinished(&self, path: &str) -> Result<Vec<MultipartUpload>> {
        let prefix = staging_prefix(path);
        let ids = self.list_all(&self.staging).await?.folders.into_iter().filter(|id| split(id).1.starts_with(&prefix));
        Ok(ids.map(|id| MultipartUpload { path: path.into(), id }).collect())
    }
}
