//! Writes block blobs, with an MD5 for each block.

use std::sync::Arc;

use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, Response};

use super::Azure;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::runtime::blocking;
use crate::store::net::{self, Remote, checksum};
use crate::store::source::AzureSource;
use crate::store::write::{Condition, MultipartUpload, Payload, WritableFolder, Writer, random_id};
use crate::store::{StorageOptions, Store};

pub(in crate::store) fn connect(source: &AzureSource, options: &StorageOptions) -> Result<WritableFolder> {
    let store = Arc::new(Remote::new(Azure { writes: true, ..Azure::new(source, options)? }));
    Ok(WritableFolder { store: Arc::clone(&store) as _, writer: store, path: source.path.clone() })
}

impl Remote<Azure> {
    /// Sends a PUT for `path`, with the checksum of its body.
    async fn send_put(
        &self,
        path: &str,
        query: Option<&str>,
        mut headers: HeaderMap,
        body: Payload,
    ) -> Result<Response> {
        let mut url = net::append_path(&self.service.container, path);
        url.set_query(query);
        let bytes = body.bytes.clone();
        if let Ok(md5) = HeaderValue::from_str(&blocking(move || Ok(checksum::md5(&bytes))).await?) {
            headers.insert("content-md5", md5);
        }
        self.service.call(Method::PUT, url, path, headers, Some(&body)).await
    }

    fn etag(&self, path: &str, response: &Response) -> Result<String> {
        net::header(response, "etag").map(|etag| etag.trim_matches('"').into()).ok_or_else(|| {
            let message = format!("the server did not answer the upload of {} as Azure does", self.url(path));
            Error::new(ErrorCode::Io, message, "check that the endpoint is that of Blob Storage")
        })
    }
}

#[async_trait]
impl Writer for Remote<Azure> {
    fn removal_discards_parts(&self) -> bool {
        true
    }

    async fn put(&self, path: &str, payload: Payload, condition: &Condition) -> Result<String> {
        let mut headers = condition.headers();
        headers.insert("x-ms-blob-type", HeaderValue::from_static("BlockBlob"));
        self.etag(path, &self.send_put(path, None, headers, payload).await?)
    }

    async fn remove(&self, path: &str, condition: &Condition) -> Result<()> {
        let url = net::append_path(&self.service.container, path);
        self.service.call(Method::DELETE, url, path, condition.headers(), None).await.map(drop)
    }

    async fn begin(&self, path: &str) -> Result<MultipartUpload> {
        Ok(MultipartUpload { path: path.into(), id: random_id()? })
    }

    /// The receipt is the block's id. It holds the upload's, since all the writers of a blob share one set of blocks.
    async fn put_part(&self, upload: &MultipartUpload, index: u64, _: u64, payload: Payload) -> Result<String> {
        // All the ids of a blob must have one length. 36 bytes is that of the UUIDs which other tools use.
        let id = STANDARD.encode(format!("{}{index:020}", upload.id));
        let query = net::query(&[("blockid", &id), ("comp", "block")]);
        self.send_put(&upload.path, Some(&query), HeaderMap::new(), payload).await.map(|_| id)
    }

    async fn complete(&self, upload: &MultipartUpload, receipts: &[String], condition: &Condition) -> Result<String> {
        let blocks: String = receipts.iter().map(|id| format!("<Latest>{id}</Latest>")).collect();
        let list = format!("<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>{blocks}</BlockList>");
        let response = self.send_put(&upload.path, Some("comp=blocklist"), condition.headers(), list.into()).await?;
        self.etag(&upload.path, &response)
    }

    /// Azure has no call for this. It discards unused blocks when the blob is next written, or after a week.
    async fn abort(&self, _: &MultipartUpload) -> Result<()> {
        Ok(())
    }

    async fn unfinished(&self, _: &str) -> Result<Vec<MultipartUpload>> {
        Ok(Vec::new())
    }
}
