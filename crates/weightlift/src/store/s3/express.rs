//! The sessions of S3 Express One Zone: credentials for one directory bucket, which last five minutes.

use std::sync::Arc;
use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_smithy_types::DateTime;
use aws_smithy_types::date_time::Format;
use reqwest::Method;
use reqwest::header::HeaderMap;
use serde::Deserialize;
use url::Url;

use super::connection::{Call, Connection};
use crate::base::error::{Error, ErrorCode, Result};
use crate::store::net;
use crate::store::renewal::Provider;

/// Trades the user's credentials for a session's, with `CreateSession`.
pub(super) struct Sessions(pub(super) Arc<Connection>);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Session {
    credentials: SessionCredentials,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SessionCredentials {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: String,
}

fn parse(xml: &[u8]) -> Option<Credentials> {
    let Session { credentials: issued } = quick_xml::de::from_reader(xml).ok()?;
    let expiry = SystemTime::try_from(DateTime::from_str(&issued.expiration, Format::DateTimeWithOffset).ok()?).ok()?;
    Some(Credentials::new(
        issued.access_key_id,
        issued.secret_access_key,
        Some(issued.session_token),
        Some(expiry),
        "S3",
    ))
}

impl Provider for Sessions {
    type Credentials = Credentials;

    /// It names no mode, so the session allows all that the user's policy does.
    async fn provide(&self) -> Result<Option<Credentials>> {
        let connection = &self.0;
        let locate = |bucket: &Url| {
            let mut url = bucket.clone();
            url.set_query(Some("session="));
            url
        };
        let call = Call { method: Method::GET, locate: &locate, headers: HeaderMap::new(), payload: None };
        let outcome = connection.send(&call, &connection.credentials, false).await?;
        let mut response = outcome.map_err(|refusal| refusal.explain(connection, ""))?;
        parse(&net::read_body(&mut response).await?).map(Some).ok_or_else(|| {
            let message =
                format!("the server of {} did not answer with a session, as S3 Express does", connection.url(""));
            Error::new(ErrorCode::Io, message, "check the endpoint; a name that ends in --x-s3 is a directory bucket's")
        })
    }
}
