//! Lets the threads that hash an upload's files pair up, since one core hashes two streams nearly as fast as one.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use weightlift_sha256::Sha256;

use crate::base::memory::lock;
use crate::base::segments::Segments;

/// How long a thread waits for a partner before it hashes alone. It is about the time that a part takes.
const PARTNER_TIMEOUT: Duration = Duration::from_millis(6);
/// The wait of a thread whose last part had a partner. On busy cores, that one is likely just waiting for its turn.
const STEADY_PARTNER_TIMEOUT: Duration = Duration::from_millis(40);
/// Fewer bytes than this are not worth the wait.
const MIN_PAIRED_BYTES: usize = 1 << 20;

/// Where the threads of one upload meet.
pub(super) struct HashPairs {
    cores: usize,
    /// How many files are being hashed.
    files: AtomicUsize,
    offer: Mutex<Option<Offer>>,
}

/// Work that a waiting thread leaves for the next one that comes.
struct Offer {
    thread: ThreadId,
    sha256: Sha256,
    bytes: Segments,
    reply: mpsc::Sender<Sha256>,
}

/// The SHA-256 of one of the upload's files.
pub(super) struct FileHasher {
    pairs: Arc<HashPairs>,
    sha256: Sha256,
    /// How many of the file's bytes are still to come. While there are any, others may wait for it as a partner.
    remaining: u64,
    was_paired: bool,
}

impl HashPairs {
    pub(super) fn new(cores: usize) -> Arc<Self> {
        Arc::new(Self { cores, files: AtomicUsize::new(0), offer: Mutex::default() })
    }

    /// A paired stream is a little slower, so files pair up only if they lack a core to hash and a core to send each.
    fn are_cores_scarce(&self) -> bool {
        let files = self.files.load(Relaxed);
        files > 1 && 2 * files > self.cores
    }
}

impl FileHasher {
    pub(super) fn new(pairs: &Arc<HashPairs>, size: u64) -> Self {
        pairs.files.fetch_add(usize::from(size > 0), Relaxed);
        Self { pairs: Arc::clone(pairs), sha256: Sha256::default(), remaining: size, was_paired: false }
    }

    /// Adds the file's next bytes. It blocks.
    pub(super) fn update(&mut self, bytes: &Segments) {
        let should_pair = bytes.len() >= MIN_PAIRED_BYTES && self.sha256.gains_from_pairs();
        self.was_paired = should_pair && self.pairs.are_cores_scarce() && self.update_with_partner(bytes);
        if !self.was_paired {
            bytes.iter().for_each(|buffer| self.sha256.update(buffer));
        }
        self.advance(bytes.len() as u64);
    }

    /// Notes that fewer bytes are to come. After the last one, nobody waits for this file.
    fn advance(&mut self, bytes: u64) {
        if (1..=bytes).contains(&self.remaining) {
            self.pairs.files.fetch_sub(1, Relaxed);
            // Dropping an offer lets its thread go on alone.
            *lock(&self.pairs.offer) = None;
        }
        self.remaining = self.remaining.saturating_sub(bytes);
    }

    /// Returns false, having added nothing, if no partner came.
    fn update_with_partner(&mut self, bytes: &Segments) -> bool {
        let mut slot = lock(&self.pairs.offer);
        if let Some(mut partner) = slot.take() {
            drop(slot);
            update_both([&mut self.sha256, &mut partner.sha256], [bytes.clone(), partner.bytes]);
            let _ = partner.reply.send(partner.sha256);
            return true;
        }
        let (thread, (reply, replies)) = (thread::current().id(), mpsc::channel());
        *slot = Some(Offer { thread, sha256: self.sha256.clone(), bytes: bytes.clone(), reply });
        drop(slot);
        let timeout = if self.was_paired { STEADY_PARTNER_TIMEOUT } else { PARTNER_TIMEOUT };
        let updated = replies.recv_timeout(timeout).or_else(|_| {
            // Withdrawing the offer closes the channel. If a partner has taken it, its reply is still to come.
            lock(&self.pairs.offer).take_if(|offer| offer.thread == thread);
            replies.recv()
        });
        updated.map(|sha256| self.sha256 = sha256).is_ok()
    }

    pub(super) fn finish(self) -> Vec<u8> {
        self.sha256.clone().finish()
    }
}

/// Hashes two streams in step, as far as both reach, and then the rest of the longer one.
fn update_both([first, second]: [&mut Sha256; 2], [mut first_bytes, mut second_bytes]: [Segments; 2]) {
    while let Some(step) = first_bytes.front_len().min(second_bytes.front_len()) {
        let [ours, theirs] = [&mut first_bytes, &mut second_bytes].map(|bytes| bytes.take_front(step));
        first.update_pair(&ours.unwrap_or_default(), second, &theirs.unwrap_or_default());
    }
    first_bytes.iter().for_each(|buffer| first.update(buffer));
    second_bytes.iter().for_each(|buffer| second.update(buffer));
}

impl Drop for FileHasher {
    fn drop(&mut self) {
        self.advance(self.remaining);
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use ring::digest::{SHA256, digest};

    use super::*;

    #[test]
    fn each_file_gets_its_own_hash_whether_or_not_it_finds_partners() {
        let pairs = HashPairs::new(1);
        let files = (0u8..).zip([1, 4, 4, 7, 20]).map(|(number, parts)| {
            let part = |index: u8| {
                let lengths = [usize::from(number) * 7, MIN_PAIRED_BYTES, usize::from(index)];
                let buffer = |len| Bytes::from(vec![(number * 32 + index) ^ len as u8; len]).into();
                lengths.into_iter().map(buffer).collect()
            };
            let parts: Vec<Segments> = (0..parts).map(part).collect();
            (FileHasher::new(&pairs, parts.iter().map(|part| part.len() as u64).sum()), parts)
        });
        let files: Vec<_> = files.collect();
        thread::scope(|scope| {
            for (mut hasher, parts) in files {
                scope.spawn(move || {
                    parts.iter().for_each(|part| hasher.update(part));
                    assert_eq!(hasher.finish(), digest(&SHA256, &Segments::from_iter(parts).to_vec()).as_ref());
                });
            }
        });
        assert_eq!(pairs.files.load(Relaxed), 0);
    }
}
