//! SHA-256 of two streams at once on one core.
//!
//! Each of x86-64's SHA instructions waits for the one before it, so one stream leaves the unit half idle, and a second
//! costs little more. No library does that for streams that arrive in pieces. On other processors this is just `ring`.
//!
//! It is a crate of its own so that debug builds can optimise it.

#[cfg(target_arch = "x86_64")]
mod sha_ni;

use ring::digest::{Context, SHA256};

/// The running hash of one stream.
#[derive(Clone)]
pub struct Sha256(Backend);

#[derive(Clone)]
enum Backend {
    Ring(Box<Context>),
    #[cfg(target_arch = "x86_64")]
    ShaNi(sha_ni::Stream),
}

impl Default for Sha256 {
    fn default() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(stream) = sha_ni::Stream::new() {
            return Self(Backend::ShaNi(stream));
        }
        Self(Backend::Ring(Box::new(Context::new(&SHA256))))
    }
}

impl Sha256 {
    /// Whether [`Self::update_pair`] is faster on this processor than two calls of [`Self::update`].
    pub fn gains_from_pairs(&self) -> bool {
        !matches!(self.0, Backend::Ring(_))
    }

    /// Adds the stream's next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            Backend::Ring(context) => context.update(bytes),
            #[cfg(target_arch = "x86_64")]
            Backend::ShaNi(stream) => stream.update(bytes),
        }
    }

    /// Adds the next bytes of this stream and of another. Their lengths may differ.
    pub fn update_pair(&mut self, bytes: &[u8], other: &mut Self, other_bytes: &[u8]) {
        #[cfg(target_arch = "x86_64")]
        if let (Backend::ShaNi(first), Backend::ShaNi(second)) = (&mut self.0, &mut other.0) {
            return first.update_pair(bytes, second, other_bytes);
        }
        self.update(bytes);
        other.update(other_bytes);
    }

    /// The hash of all the bytes.
    pub fn finish(self) -> Vec<u8> {
        match self.0 {
            Backend::Ring(context) => context.finish().as_ref().into(),
            #[cfg(target_arch = "x86_64")]
            Backend::ShaNi(stream) => stream.finish(),
        }
    }
}

#[cfg(test)]
mod tests {
    use ring::digest::digest;

    use super::*;

    fn random_bytes(random: &mut fastrand::Rng, len: usize) -> Vec<u8> {
        (0..len).map(|_| random.u8(..)).collect()
    }

    #[test]
    fn every_short_length_gives_the_hash_that_ring_does() {
        let bytes = random_bytes(&mut fastrand::Rng::with_seed(1), 300);
        for len in 0..=bytes.len() {
            let mut sha256 = Sha256::default();
            sha256.update(&bytes[..len]);
            assert_eq!(sha256.finish(), digest(&SHA256, &bytes[..len]).as_ref(), "{len} bytes");
        }
    }

    #[test]
    fn any_mixture_of_single_and_paired_pieces_gives_the_hashes_that_ring_does() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..500 {
            let [mut first, mut second] = [Sha256::default(), Sha256::default()];
            let mut streams = [Vec::new(), Vec::new()];
            for _ in 0..random.usize(..8) {
                let pieces = [(); 2].map(|()| {
                    let len = [0, 64, random.usize(..64), random.usize(..1000)][random.usize(..4)];
                    random_bytes(&mut random, len)
                });
                if random.bool() {
                    first.update_pair(&pieces[0], &mut second, &pieces[1]);
                } else {
                    first.update(&pieces[0]);
                    second.update(&pieces[1]);
                }
                streams.iter_mut().zip(pieces).for_each(|(stream, piece)| stream.extend(piece));
            }
            assert_eq!(first.finish(), digest(&SHA256, &streams[0]).as_ref());
            assert_eq!(second.finish(), digest(&SHA256, &streams[1]).as_ref());
        }
    }

    #[test]
    fn a_length_of_more_than_32_bits_is_padded_as_ring_does() {
        let piece = vec![7; 1 << 20];
        let (mut ours, mut theirs) = (Sha256::default(), Context::new(&SHA256));
        // The padding counts bits, of which 512 MiB have 2^32.
        for _ in 0..513 {
            ours.update(&piece);
            theirs.update(&piece);
        }
        assert_eq!(ours.finish(), theirs.finish().as_ref());
    }
}
