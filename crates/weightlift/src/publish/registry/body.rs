//! Makes one request's body of parts that are read at once, and so are ready in any order.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame};
use tokio::sync::{mpsc, watch};

use crate::base::error::Result;
use crate::base::segments::Segments;
use crate::store::write::FRAME_BYTES;

/// Returns the two ends of a body, which ends when every feeder has been dropped. `count` is told of the bytes that the
/// connection takes, and `is_starved` is set while it waits for more.
pub(super) fn ordered(
    count: impl Fn(u64) + Send + Sync + Unpin + 'static,
    is_starved: Arc<AtomicBool>,
) -> (Feeder, reqwest::Body) {
    let (sender, frames) = mpsc::channel(4);
    (Feeder { sender, next_offset: watch::Sender::new(0) }, reqwest::Body::wrap(Frames { frames, count, is_starved }))
}

#[derive(Clone)]
pub(super) struct Feeder {
    sender: mpsc::Sender<Bytes>,
    next_offset: watch::Sender<u64>,
}

impl Feeder {
    /// Waits until all that comes before `offset` has been sent, and then sends `bytes`.
    pub(super) async fn feed(self, offset: u64, mut bytes: Segments) -> Result<()> {
        let end = offset + bytes.len() as u64;
        drop(self.next_offset.subscribe().wait_for(|&next| next == offset).await);
        while let Some(frame) = bytes.take_front(FRAME_BYTES) {
            if self.sender.send(frame).await.is_err() {
                // The request has failed, and its own error says why.
                std::future::pending::<()>().await;
            }
        }
        self.next_offset.send_replace(end);
        Ok(())
    }
}

struct Frames<F> {
    frames: mpsc::Receiver<Bytes>,
    count: F,
    is_starved: Arc<AtomicBool>,
}

impl<F: Fn(u64) + Unpin> Body for Frames<F> {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let next = self.frames.poll_recv(context);
        self.is_starved.store(next.is_pending(), Relaxed);
        let bytes = ready!(next);
        Poll::Ready(bytes.inspect(|bytes| (self.count)(bytes.len() as u64)).map(|bytes| Ok(Frame::data(bytes))))
    }
}
