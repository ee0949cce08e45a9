//! The body of an upload, which counts its bytes as the connection takes them.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use reqwest::Request;
use reqwest::header::CONTENT_LENGTH;

use crate::base::segments::Segments;

/// Small enough that the count moves on a slow link, and large enough to cost few system calls.
pub(crate) const FRAME_BYTES: usize = 256 << 10;

/// Bytes to send. Cloning it copies none of them.
#[derive(Clone, Default)]
pub(crate) struct Payload {
    pub(crate) bytes: Segments,
    /// Grows as the bytes are sent, which tells a slow upload from a stalled one.
    pub(crate) sent: Arc<AtomicU64>,
    /// The CRC-32 of the bytes, if it is known already.
    #[cfg_attr(not(feature = "s3"), expect(dead_code))]
    pub(crate) crc32: Option<u32>,
}

impl Payload {
    /// Makes this the body of `request`.
    #[cfg_attr(not(any(feature = "s3", feature = "gcs", feature = "azure")), expect(dead_code))]
    pub(crate) fn attach(&self, request: &mut Request) {
        request.headers_mut().insert(CONTENT_LENGTH, self.bytes.len().into());
        *request.body_mut() = Some(reqwest::Body::wrap(self.clone()));
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        Self { bytes: bytes.into(), ..Self::default() }
    }
}

impl From<String> for Payload {
    fn from(text: String) -> Self {
        Bytes::from(text).into()
    }
}

impl Body for Payload {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let frame = self.bytes.take_front(FRAME_BYTES);
        self.sent.fetch_add(frame.as_ref().map_or(0, Bytes::len) as u64, Ordering::Relaxed);
        Poll::Ready(frame.map(|frame| Ok(Frame::data(frame))))
    }

    fn is_end_stream(&self) -> bool {
        self.bytes.len() == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.bytes.len() as u64)
    }
}
