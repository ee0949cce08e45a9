//! The XML of S3's protocol: `ListObjectsV2` and error replies.

use percent_encoding::percent_decode_str;
use reqwest::Response;
use serde::Deserialize;
use url::Url;

use super::listing::{direct_children, not_a_listing, parse_xml, prefix};
use super::{Validators, encode};
use crate::base::error::Result;
use crate::store::{Listing, Object};

/// The fields of an error reply that are safe to show. The others may repeat keys and signatures.
#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ErrorReply {
    pub(crate) code: Option<String>,
    pub(crate) region: Option<String>,
}

impl ErrorReply {
    pub(crate) async fn read(response: &mut Response) -> Self {
        let bytes = super::read_body(response).await.unwrap_or_default();
        quick_xml::de::from_reader(&*bytes).unwrap_or_default()
    }
}

/// The `ListObjectsV2` URL for one page of `folder`.
pub(crate) fn list_url(bucket: &Url, folder: &str, page: Option<&str>) -> Url {
    let page = page.map(|token| format!("continuation-token={}&", encode(token))).unwrap_or_default();
    let mut url = bucket.clone();
    // XML cannot carry every character that a key can, so keys are asked for encoded.
    url.set_query(Some(&format!(
        "{page}delimiter=%2F&encoding-type=url&list-type=2&prefix={}",
        encode(&prefix(folder))
    )));
    url
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct S3ListingPage {
    /// Every server gives the bucket's name, so requiring it keeps a web page from passing as an empty listing.
    #[serde(rename = "Name")]
    _bucket: String,
    #[serde(default)]
    contents: Vec<Content>,
    #[serde(default)]
    common_prefixes: Vec<CommonPrefix>,
    encoding_type: Option<String>,
    #[serde(default)]
    is_truncated: bool,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Content {
    key: String,
    size: u64,
    e_tag: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CommonPrefix {
    prefix: String,
}

/// Parses a `ListObjectsV2` reply for `folder`.
pub(crate) async fn listing(mut response: Response, folder: &str) -> Result<Listing> {
    let page: S3ListingPage = parse_xml(&mut response).await?;
    let prefix = prefix(folder);
    let encoded = page.encoding_type.as_deref() == Some("url");
    let decode =
        |key: String| if encoded { percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into() } else { key };
    let files = page.contents.into_iter().map(|content| Object {
        path: decode(content.key),
        size: content.size,
        version: Validators::listed(content.e_tag.as_deref()),
    });
    let folders = page.common_prefixes.into_iter().map(|common| decode(common.prefix));
    let next_page = page.next_continuation_token.filter(|token| page.is_truncated && !token.is_empty());
    if page.is_truncated && next_page.is_none() {
        return Err(not_a_listing(&response, "it is cut short, with no way to ask for the rest"));
    }
    Ok(direct_children(&prefix, files, folders, next_page))
}
