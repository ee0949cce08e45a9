//! The XML of S3's protocol: both versions of `ListObjects`, and error replies.

use percent_encoding::percent_decode_str;
use reqwest::Response;
use serde::Deserialize;
use url::Url;

use super::listing::{direct_children, not_a_listing, parse_xml};
use super::{Validators, encode};
use crate::base::error::Result;
use crate::store::{Listing, Object, folder_prefix};

/// Starts the name of a page that is asked for by `marker`, as the first version of `ListObjects` does.
const MARKER: char = '\0';

/// The fields of an error reply that are used.
#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ErrorReply {
    pub(crate) code: Option<String>,
    pub(crate) region: Option<String>,
    /// It may repeat keys and signatures, so it is never shown.
    message: Option<String>,
}

impl ErrorReply {
    /// Whether its message holds `words`, which are in lower case.
    pub(crate) fn mentions(&self, words: &str) -> bool {
        self.message.as_ref().is_some_and(|message| message.to_ascii_lowercase().contains(words))
    }

    pub(crate) async fn read(response: &mut Response) -> Self {
        let bytes = super::read_body(response).await.unwrap_or_default();
        quick_xml::de::from_reader(&*bytes).unwrap_or_default()
    }
}

/// The URL for one page of `folder`. With `is_v1`, it is that of `ListObjects` rather than `ListObjectsV2`.
pub(crate) fn list_url(bucket: &Url, folder: &str, page: Option<&str>, is_v1: bool) -> Url {
    let marker = page.and_then(|page| page.strip_prefix(MARKER));
    let fields = match (marker, page) {
        (Some(marker), _) => format!("marker={}&", encode(marker)),
        (None, Some(token)) => format!("continuation-token={}&list-type=2&", encode(token)),
        (None, None) if is_v1 => String::new(),
        (None, None) => "list-type=2&".into(),
    };
    let mut url = bucket.clone();
    // XML cannot carry every character that a key can, so keys are asked for encoded.
    url.set_query(Some(&format!("delimiter=%2F&encoding-type=url&{fields}prefix={}", encode(&folder_prefix(folder)))));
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
    next_marker: Option<String>,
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

/// Parses a listing of `folder` in either version, since a server that lacks the second may answer with the first.
pub(crate) async fn listing(mut response: Response, folder: &str) -> Result<Listing> {
    let page: S3ListingPage = parse_xml(&mut response).await?;
    let prefix = folder_prefix(folder);
    let encoded = page.encoding_type.as_deref() == Some("url");
    let decode =
        |key: String| if encoded { percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into() } else { key };
    let last_key = page.contents.iter().map(|content| &content.key);
    let last_key = last_key.chain(page.common_prefixes.iter().map(|common| &common.prefix)).cloned().map(decode).max();
    let marker = page.next_marker.filter(|marker| !marker.is_empty()).map(decode).or(last_key);
    let files = page.contents.into_iter().map(|content| Object {
        path: decode(content.key),
        size: content.size,
        version: Validators::listed(content.e_tag.as_deref()),
    });
    let folders = page.common_prefixes.into_iter().map(|common| decode(common.prefix));
    let token = page.next_continuation_token.filter(|token| !token.is_empty());
    let next_page = token.or(marker.map(|marker| format!("{MARKER}{marker}"))).filter(|_| page.is_truncated);
    if page.is_truncated && next_page.is_none() {
        return Err(not_a_listing(&response, "it is cut short, with no way to ask for the rest"));
    }
    Ok(direct_children(&prefix, files, folders, next_page))
}
