//! Signs requests with AWS's Signature Version 4.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{self as sigv4, SignableBody, SignableRequest, SigningSettings};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::Request;
use reqwest::header::HeaderValue;

use crate::base::error::{Error, Result};

/// What a signature is made for.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub(super) service: &'static str,
    pub(super) region: &'a str,
    /// Whether the credentials are those of an S3 Express session, whose token has a header of its own.
    pub(super) is_session: bool,
}

pub(super) fn sign(request: &mut Request, credentials: &Credentials, scope: Scope<'_>) -> Result<()> {
    try_sign(request, credentials.clone(), scope)
        .ok_or_else(|| Error::invalid("the AWS credentials hold a character that no key has", "copy them again"))
}

fn try_sign(request: &mut Request, credentials: Credentials, scope: Scope<'_>) -> Option<()> {
    let mut settings = SigningSettings::default();
    settings.percent_encoding_mode = sigv4::PercentEncodingMode::Single;
    settings.uri_path_normalization_mode = sigv4::UriPathNormalizationMode::Disabled;
    settings.payload_checksum_kind = sigv4::PayloadChecksumKind::XAmzSha256;
    settings.session_token_name_override = scope.is_session.then_some("x-amz-s3session-token");
    let identity = credentials.into();
    let params = SigningParams::builder().identity(&identity).region(scope.region).name(scope.service);
    let params = params.time(SystemTime::now()).settings(settings).build().ok()?.into();
    // Proxies and CDNs may rewrite `Range` and `If-Match`, so only the headers that must be signed are.
    let signed = request.headers().iter().filter(|(name, _)| name.as_str().starts_with("x-amz-"));
    let signed = signed.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
    // An upload's signed checksum stands for its body, which saves hashing that a second time.
    let body = if request.body().is_some() { SignableBody::UnsignedPayload } else { SignableBody::empty() };
    let signable = SignableRequest::new(request.method().as_str(), request.url().as_str(), signed, body);
    let (instructions, _) = sigv4::sign(signable.ok()?, &params).ok()?.into_parts();
    for header in instructions.into_parts().0 {
        let mut value = HeaderValue::from_str(header.value()).ok()?;
        value.set_sensitive(true);
        request.headers_mut().insert(header.name(), value);
    }
    Some(())
}
