//! An unsuccessful reply from S3.

use reqwest::Response;

use crate::store::net::xml;

/// An unsuccessful reply, with what its body said.
pub(super) struct Refusal {
    pub(super) response: Response,
    pub(super) reply: xml::ErrorReply,
    /// Whether the request had credentials.
    pub(super) is_signed: bool,
    /// Whether it comes from a server that the endpoint redirected to.
    pub(super) is_redirected: bool,
}

impl Refusal {
    pub(super) async fn read(mut response: Response, is_signed: bool) -> Box<Self> {
        let reply = xml::ErrorReply::read(&mut response).await;
        Box::new(Self { response, reply, is_signed, is_redirected: false })
    }

    pub(super) fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub(super) fn code(&self) -> &str {
        self.reply.code.as_deref().unwrap_or_default()
    }

    pub(super) fn is_stale_token(&self) -> bool {
        matches!(self.code(), "ExpiredToken" | "TokenRefreshRequired" | "InvalidToken" | "InvalidTokenId")
    }
}
