//! Tells the versions of a file apart by its bytes, for a server that gives neither an ETag nor a date.
//!
//! One reply holds one version. So a load reads such a file in one reply from its start, and whatever earlier replies
//! gave, as the header or before a connection broke, must come again unchanged.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use crc32fast::Hasher;

use crate::memory::lock;
use crate::store::Object;

/// What one reply has given so far.
#[derive(Clone)]
struct Given {
    range: Range<u64>,
    crc: Hasher,
}

/// The replies for one file since it was looked up.
#[derive(Default)]
struct Replies {
    of: Weak<Object>,
    replies: Vec<Arc<Mutex<Given>>>,
}

/// By path.
#[derive(Default)]
pub(super) struct History(Mutex<HashMap<String, Replies>>);

/// Compares one reply with the earlier ones, and records it for the later.
pub(super) struct Comparison {
    own: Arc<Mutex<Given>>,
    /// The ranges that this reply has not passed yet, each with its CRC then, and its CRC so far now.
    earlier: Vec<(Range<u64>, u32, Hasher)>,
}

impl History {
    /// For a reply that begins at `start`.
    pub(super) fn compare(&self, object: &Arc<Object>, start: u64) -> Comparison {
        let mut files = lock(&self.0);
        let Replies { of, replies } = files.entry(object.path.clone()).or_default();
        if !of.ptr_eq(&Arc::downgrade(object)) {
            (*of, *replies) = (Arc::downgrade(object), Vec::new());
        }
        let earlier = replies.iter().map(|given| lock(given).clone());
        let earlier = earlier.filter(|given| given.range.start >= start && !given.range.is_empty());
        let earlier = earlier.map(|Given { range, crc }| (range, crc.finalize(), Hasher::new())).collect();
        let own = Arc::new(Mutex::new(Given { range: start..start, crc: Hasher::new() }));
        replies.push(Arc::clone(&own));
        Comparison { own, earlier }
    }
}

impl Comparison {
    /// Takes the reply's next bytes. Returns false if they show that the file has changed.
    pub(super) fn agrees(&mut self, bytes: &[u8]) -> bool {
        let mut own = lock(&self.own);
        let (start, end) = (own.range.end, own.range.end + bytes.len() as u64);
        let mut agrees = true;
        self.earlier.retain_mut(|(range, then, now)| {
            if range.start < end {
                now.update(&bytes[range.start.saturating_sub(start) as usize..(range.end.min(end) - start) as usize]);
            }
            agrees &= range.end > end || now.clone().finalize() == *then;
            range.end > end
        });
        if agrees {
            own.crc.update(bytes);
            own.range.end = end;
        }
        agrees
    }

    /// Where the last short range ends that the reply has begun to compare, such as the header's.
    pub(super) fn pending_end(&self) -> u64 {
        let at = lock(&self.own).range.end;
        let begun =
            self.earlier.iter().map(|(range, ..)| range).filter(|range| range.start < at && range.end <= 1 << 20);
        begun.map(|range| range.end).fold(at, u64::max)
    }
}
