//! Converts S3's unsuccessful replies to our errors.

use super::connection::Connection;
use super::refusal::Refusal;
use crate::base::error::{Error, ErrorCode, Fault};
use crate::store::net;

impl Refusal {
    /// The error for a request for `path`.
    pub(super) fn explain(&self, connection: &Connection, path: &str) -> Error {
        let what = connection.url(path);
        let code = self.code();
        let detail = self.reply.code.as_deref();
        let server = self.response.url().origin().ascii_serialization();
        let denied =
            |hint: &str| Error::new(ErrorCode::AccessDenied, format!("access to {what} is denied ({code})"), hint);
        let or_endpoint = match connection.settings.endpoint {
            Some(_) => "and that the endpoint is the right server",
            None => "and for a server other than AWS, set AWS_ENDPOINT_URL",
        };
        match code {
            "NoSuchBucket" | "NoSuchAccessPoint" => Error::new(
                ErrorCode::NotFound,
                format!("there is no bucket {} at {server}", connection.bucket.name),
                format!("create it, or check its spelling, {or_endpoint}"),
            ),
            _ if self.is_redirected => {
                let hint = "credentials follow no redirect; have the gateway sign its redirects or serve the bytes \
                            itself, or make that server the endpoint";
                net::status_error(&self.response, &format!("{what} (redirected to {server})"), detail, hint)
            }
            "InvalidAccessKeyId" => denied(&format!("check the key's id (AWS_ACCESS_KEY_ID), {or_endpoint}")),
            "SignatureDoesNotMatch" => denied("check AWS_SECRET_ACCESS_KEY, and that no proxy rewrites requests"),
            "RequestTimeTooSkewed" => denied("set this machine's clock"),
            "InvalidObjectState" => denied("the object is archived; restore it first"),
            "PermanentRedirect" | "IllegalLocationConstraintException" => Error::invalid(
                format!("{what} is not served by {server}, for the region {} ({code})", connection.region()),
                "change the region, or any endpoint, to the bucket's own",
            ),
            "InvalidRequest" | "InvalidArgument" if self.reply.mentions("a form of server side encryption") => {
                Error::new(
                    ErrorCode::AccessDenied,
                    format!("{what} is encrypted with a customer's key (SSE-C)"),
                    if connection.customer_key.is_empty() {
                        "give that key as the storage option `sse_customer_key`"
                    } else {
                        "`sse_customer_key` is not the key that it was written with"
                    },
                )
            }
            "RequestTimeout" => Error::from_fault(Fault::Transient, format!("the server timed out on {what}")),
            // Some servers send these with status 400 or 403, and AWS's SDKs go by the code.
            "SlowDown"
            | "Throttling"
            | "ThrottlingException"
            | "RequestLimitExceeded"
            | "RequestThrottled"
            | "BandwidthLimitExceeded"
            | "PriorRequestNotComplete"
                if !matches!(self.status(), 429 | 503) =>
            {
                Error::from_fault(Fault::Throttled(None), format!("the server of {what} is busy ({code})"))
            }
            "BadDigest" | "XAmzContentChecksumMismatch" => net::checksum::mismatch(&what),
            "ConditionalRequestConflict" => Error::changed(what),
            "IncompleteBody" | "OperationAborted" => {
                Error::from_fault(Fault::Transient, format!("the server broke off the upload of {what}"))
            }
            _ if connection.writes && self.status() == 501 => Error::new(
                ErrorCode::Unsupported,
                format!("the server lacks a part of S3 that the upload of {what} needs (HTTP 501)"),
                "check that the endpoint is an S3 server that takes multipart uploads",
            ),
            _ if self.is_stale_token() => denied("the session token is expired or wrong; log in again"),
            _ => net::status_error(&self.response, &what, detail, &self.access_hint(connection)),
        }
    }

    /// How to get access, without what the caller has already given.
    fn access_hint(&self, connection: &Connection) -> String {
        if connection.anonymous {
            return "the request had no credentials; leave the storage option `anonymous` out".into();
        }
        if !self.is_signed {
            return "the request had no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, \
                    or give the machine a role (a container on EC2 needs a metadata hop limit of 2)"
                .into();
        }
        if connection.bucket.is_directory() {
            let mode = if connection.writes { " in the mode ReadWrite" } else { "" };
            return format!("allow s3express:CreateSession on the bucket{mode}");
        }
        let mut hint = String::from(if connection.writes {
            "allow s3:PutObject, s3:GetObject, s3:DeleteObject, s3:ListBucket, s3:AbortMultipartUpload and \
             s3:ListBucketMultipartUploads, and kms:GenerateDataKey and kms:Decrypt for a KMS key"
        } else {
            "allow s3:GetObject and s3:ListBucket, and kms:Decrypt for a KMS key"
        });
        for (applies, more) in [
            (connection.bucket.own_region().is_some(), "; both the access point's policy and the bucket's must"),
            (!connection.customer_key.is_empty(), "; check that `sse_customer_key` is the object's own key"),
            (
                !connection.settings.requester_pays,
                "; for a requester-pays bucket, set the storage option `requester_pays`",
            ),
            (!connection.writes, "; for a public bucket, set the storage option `anonymous`"),
        ] {
            hint += if applies { more } else { "" };
        }
        hint
    }
}
