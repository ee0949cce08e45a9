//! Writes to S3: conditional puts, and multipart uploads with a CRC-32 for each part.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use quick_xml::escape::escape;
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Call, S3};
use crate::base::error::{Error, ErrorCode, Fault, Result};
use crate::base::text::shown;
use crate::store::net::{self, Remote, checksum};
use crate::store::write::{Condition, MultipartUpload, Payload, WritableFolder, Writer};
use crate::store::{self, StorageOptions, Store};

const CHECKSUM: &str = "x-amz-checksum-crc32";

pub(in crate::store) async fn connect(bucket: &str, key: &str, options: &StorageOptions) -> Result<WritableFolder> {
    let store = Arc::new(Remote::new(S3::new(bucket, options, true).await?));
    let [checksums, conditional_writes, conditional_removals] = [true; 3].map(AtomicBool::new);
    let writer = S3Writer { store: Arc::clone(&store), checksums, conditional_writes, conditional_removals };
    Ok(WritableFolder { store, writer: Arc::new(writer), path: key.into() })
}

/// Each switch is a feature that is used until the server says that it lacks it, as some that speak S3 do.
struct S3Writer {
    store: Arc<Remote<S3>>,
    checksums: AtomicBool,
    conditional_writes: AtomicBool,
    conditional_removals: AtomicBool,
}

/// Headers that a request can do without, with the switch that turns them off.
type Optional<'a> = (&'a AtomicBool, HeaderMap);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedUpload {
    key: String,
    upload_id: String,
}

impl S3Writer {
    /// Sends a request for `path`. If the server lacks a feature, it finds out which of `optional` that is.
    async fn call(
        &self,
        method: Method,
        path: &str,
        query: Option<&str>,
        optional: &[Optional<'_>],
        payload: Option<&Payload>,
    ) -> Result<Response> {
        let usable: Vec<_> = optional.iter().filter(|(on, headers)| on.load(Relaxed) && !headers.is_empty()).collect();
        // Each bit stands for one of them. Counting up tries every choice, with none left out first and all last.
        let mut left_out = 0u32;
        loop {
            let is_left_out = |index: usize| left_out & (1 << index) != 0;
            let used = usable.iter().enumerate().filter(|(index, _)| !is_left_out(*index));
            let mut headers = HeaderMap::new();
            used.for_each(|(_, (_, some))| headers.extend(some.clone()));
            let has_more_choices = !headers.is_empty();
            if method != Method::DELETE {
                headers.extend(self.store.service.connection.customer_key.clone());
            }
            let locate = |bucket: &url::Url| {
                let mut url = net::append_path(bucket, path);
                url.set_query(query);
                url
            };
            let call = Call { method: method.clone(), locate: &locate, headers, payload };
            match self.store.service.call(path, &call).await {
                Err(error) if error.code() == ErrorCode::Unsupported && has_more_choices => left_out += 1,
                Err(error) => return Err(error),
                Ok(response) => {
                    // Only a success shows what the server lacks. Other requests read the switches meanwhile.
                    let lacked = usable.iter().enumerate().filter(|(index, _)| is_left_out(*index));
                    lacked.for_each(|(_, (on, _))| on.store(false, Relaxed));
                    return Ok(response);
                }
            }
        }
    }

    fn checksum(&self, name: &'static str, value: &str) -> Optional<'_> {
        let mut headers = HeaderMap::new();
        if let Ok(value) = HeaderValue::from_str(value) {
            headers.insert(name, value);
        }
        (&self.checksums, headers)
    }

    fn etag(&self, path: &str, etag: Option<&str>) -> Result<String> {
        Ok(etag.ok_or_else(|| self.odd_reply(path))?.trim_matches('"').into())
    }

    async fn parse<T: DeserializeOwned>(&self, path: &str, mut response: Response) -> Result<T> {
        quick_xml::de::from_reader(&*net::read_body(&mut response).await?).map_err(|_| self.odd_reply(path))
    }

    fn odd_reply(&self, path: &str) -> Error {
        let message = format!("the server did not answer the upload of {} as S3 does", self.store.url(path));
        Error::new(ErrorCode::Io, message, "check that the endpoint is the store's API, not its web console")
    }
}

fn upload_query(upload: &MultipartUpload) -> String {
    format!("uploadId={}", net::encode(&upload.id))
}

#[async_trait]
impl Writer for S3Writer {
    fn lacks_conditions(&self) -> bool {
        !self.conditional_writes.load(Relaxed)
    }

    async fn put(&self, path: &str, payload: Payload, condition: &Condition) -> Result<String> {
        let checksum = self.checksum(CHECKSUM, &checksum::crc32(&payload.bytes, payload.crc32));
        let optional = [(&self.conditional_writes, condition.headers()), checksum];
        let response = self.call(Method::PUT, path, None, &optional, Some(&payload)).await?;
        self.etag(path, net::header(&response, "etag"))
    }

    async fn remove(&self, path: &str, condition: &Condition) -> Result<()> {
        let optional = [(&self.conditional_removals, condition.headers())];
        self.call(Method::DELETE, path, None, &optional, None).await.map(drop)
    }

    async fn begin(&self, path: &str) -> Result<MultipartUpload> {
        #[derive(Deserialize)]
        struct Begun {
            #[serde(rename = "UploadId")]
            id: String,
        }
        let optional = [self.checksum("x-amz-checksum-algorithm", "CRC32")];
        let response = self.call(Method::POST, path, Some("uploads="), &optional, Some(&Payload::default())).await?;
        Ok(MultipartUpload { path: path.into(), id: self.parse::<Begun>(path, response).await?.id })
    }

    /// The receipt is the part's entry in the request that completes the upload.
    async fn put_part(&self, upload: &MultipartUpload, index: u64, _: u64, payload: Payload) -> Result<String> {
        let number = index + 1;
        let crc32 = checksum::crc32(&payload.bytes, payload.crc32);
        let query = format!("partNumber={number}&{}", upload_query(upload));
        let optional = [self.checksum(CHECKSUM, &crc32)];
        let response = self.call(Method::PUT, &upload.path, Some(&query), &optional, Some(&payload)).await?;
        let etag = self.etag(&upload.path, net::header(&response, "etag"))?;
        // A server that ignores the checksum does not repeat it, and may refuse it in the list of parts.
        let checked = net::header(&response, CHECKSUM).map(|_| format!("<ChecksumCRC32>{crc32}</ChecksumCRC32>"));
        let checked = checked.unwrap_or_default();
        Ok(format!("<Part>{checked}<ETag>\"{}\"</ETag><PartNumber>{number}</PartNumber></Part>", escape(&etag)))
    }

    async fn complete(&self, upload: &MultipartUpload, receipts: &[String], condition: &Condition) -> Result<String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Completed {
            e_tag: Option<String>,
            code: Option<String>,
        }
        let path = &upload.path;
        let parts = format!(
            "<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">{}</CompleteMultipartUpload>",
            receipts.concat()
        );
        let optional = [(&self.conditional_writes, condition.headers())];
        let response =
            self.call(Method::POST, path, Some(&upload_query(upload)), &optional, Some(&parts.into())).await?;
        // S3 sends status 200 before it has done the work, so a failure may come in the body.
        let Completed { e_tag, code } = self.parse(path, response).await?;
        let Some(code) = code else { return self.etag(path, e_tag.as_deref()) };
        let message = format!("the server failed to join the parts of {} ({})", self.store.url(path), shown(&code));
        Err(match code.as_str() {
            "PreconditionFailed" | "ConditionalRequestConflict" => Error::changed(self.store.url(path)),
            "InternalError" | "SlowDown" | "ServiceUnavailable" => Error::from_fault(Fault::Transient, message),
            _ => Error::new(ErrorCode::Io, message, "try again; the server's log may say more"),
        })
    }

    async fn abort(&self, upload: &MultipartUpload) -> Result<()> {
        self.call(Method::DELETE, &upload.path, Some(&upload_query(upload)), &[], None).await.map(drop)
    }

    /// It asks for one key at a time, since MinIO takes the prefix for a whole key. One page holds 1,000 uploads.
    async fn unfinished(&self, path: &str) -> Result<Vec<MultipartUpload>> {
        #[derive(Deserialize)]
        struct Listed {
            #[serde(default, rename = "Upload")]
            uploads: Vec<ListedUpload>,
        }
        // A directory bucket takes only a folder as the prefix.
        let is_directory = self.store.service.connection.bucket.is_directory();
        let prefix = if is_directory { store::folder_prefix(store::split(path).0) } else { path.into() };
        let locate = |bucket: &url::Url| {
            let mut url = bucket.clone();
            url.set_query(Some(&format!("prefix={}&uploads=", net::encode(&prefix))));
            url
        };
        let call = Call { method: Method::GET, locate: &locate, headers: HeaderMap::new(), payload: None };
        let response = self.store.service.call(path, &call).await?;
        let uploads = self.parse::<Listed>(path, response).await?.uploads.into_iter().filter(|found| found.key == path);
        Ok(uploads.map(|found| MultipartUpload { path: found.key, id: found.upload_id }).collect())
    }
}
