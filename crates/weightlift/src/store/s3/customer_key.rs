//! Server-side encryption with a key that the caller keeps (SSE-C).

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use md5::{Digest, Md5};
use reqwest::header::{HeaderMap, HeaderValue};

use super::settings::S3Settings;
use crate::base::error::{Error, Result};
use crate::store::StorageOptions;

const KEY_BYTES: usize = 32;

/// The headers that carry the option `sse_customer_key`. There are none without it.
pub(super) fn headers(options: &StorageOptions, settings: &S3Settings) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    let Some(text) = options.text("sse_customer_key") else { return Ok(headers) };
    if settings.endpoint.as_ref().is_some_and(|endpoint| endpoint.scheme() != "https") {
        let message = "sse_customer_key would be sent in the clear, since the S3 endpoint is plain HTTP";
        return Err(Error::invalid(message, "use an https:// endpoint"));
    }
    // boto3 takes 32 characters as the key itself. In base64 a key has 44, so the two cannot be confused.
    let key = if text.len() == KEY_BYTES { Some(text.into_bytes()) } else { STANDARD.decode(text).ok() };
    let key = key.filter(|key| key.len() == KEY_BYTES).ok_or_else(|| {
        Error::invalid(
            "sse_customer_key is not a key of 256 bits",
            "give its 32 bytes in base64, as `base64 FILE` does",
        )
    })?;
    for (name, value) in [
        ("x-amz-server-side-encryption-customer-algorithm", "AES256".into()),
        ("x-amz-server-side-encryption-customer-key", STANDARD.encode(&key)),
        ("x-amz-server-side-encryption-customer-key-md5", STANDARD.encode(Md5::digest(&key))),
    ] {
        let mut value = HeaderValue::try_from(value).map_err(|_| Error::bug("base64 is not valid in a header"))?;
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    Ok(headers)
}
