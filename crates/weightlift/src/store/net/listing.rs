//! What the listings of all object stores have in common.

use reqwest::Response;

use super::redacted;
use crate::base::error::{Error, ErrorCode};
use crate::store::{Listing, Object};

/// Makes a listing of the entries directly under `prefix`, without the markers that some tools write for folders.
pub(crate) fn direct_children(
    prefix: &str,
    files: impl Iterator<Item = Object>,
    folders: impl Iterator<Item = String>,
    next_page: Option<String>,
) -> Listing {
    let is_child = |path: &str| {
        path.strip_prefix(prefix).is_some_and(|name| !matches!(name, "" | "." | "..") && !name.contains('/'))
    };
    let folders = folders.map(|path| path.strip_suffix('/').unwrap_or(&path).to_owned());
    Listing {
        files: files.filter(|file| is_child(&file.path) && !file.path.ends_with("_$folder$")).collect(),
        folders: folders.filter(|path| is_child(path)).collect(),
        next_page,
    }
}

#[cfg(any(feature = "s3", feature = "azure"))]
pub(crate) async fn parse_xml<T: serde::de::DeserializeOwned>(
    response: &mut Response,
) -> crate::base::error::Result<T> {
    let bytes = super::read_body(response).await?;
    quick_xml::de::from_reader(&*bytes).map_err(|error| not_a_listing(response, &error.to_string()))
}

pub(crate) fn not_a_listing(response: &Response, why: &str) -> Error {
    Error::new(
        ErrorCode::Io,
        format!(
            "{} did not answer with a bucket's listing: {}",
            redacted(response.url()),
            crate::base::text::shown(why)
        ),
        "check that the endpoint is the store's API, not its web console",
    )
}
