//! SHA-256 (FIPS 180-4) with x86-64's SHA extensions.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

const BLOCK: usize = 64;
type Block = [u8; BLOCK];
/// The eight words of the hash, as the instructions want them: A, B, E, F and then C, D, G, H, each from the top down.
type State = [[u32; 4]; 2];

/// The standard's K: the first 32 bits of the fractions of the cube roots of the first 64 primes.
const ROUND_CONSTANTS: [u32; 64] = root_fractions(3);
/// The same of the square roots of the first eight.
const INITIAL_WORDS: [u32; 8] = root_fractions(2);

const fn root_fractions<const N: usize>(degree: u32) -> [u32; N] {
    let mut fractions = [0; N];
    let (mut found, mut number) = (0, 1u128);
    while found < N {
        number += 1;
        let mut divisor = 2;
        while !number.is_multiple_of(divisor) {
            divisor += 1;
        }
        if divisor == number {
            // The root times 2^32, found one bit at a time.
            let (mut root, mut bit) = (0u128, 1 << 36);
            while bit > 0 {
                if (root | bit).pow(degree) <= number << (32 * degree) {
                    root |= bit;
                }
                bit >>= 1;
            }
            fractions[found] = root as u32;
            found += 1;
        }
    }
    fractions
}

/// The running hash of one stream. It exists only where the processor has the instructions.
#[derive(Clone)]
pub(crate) struct Stream {
    state: State,
    len: u64,
    /// Starts with the last `len % BLOCK` bytes, which do not fill a block yet.
    partial: Block,
}

impl Stream {
    pub(crate) fn new() -> Option<Self> {
        let [a, b, c, d, e, f, g, h] = INITIAL_WORDS;
        let is_supported = is_x86_feature_detected!("sha") && is_x86_feature_detected!("sse4.1");
        is_supported.then_some(Self { state: [[f, e, b, a], [h, g, d, c]], len: 0, partial: [0; BLOCK] })
    }

    pub(crate) fn update(&mut self, bytes: &[u8]) {
        let blocks = self.take_whole_blocks(bytes);
        compress([self], [blocks]);
    }

    pub(crate) fn update_pair(&mut self, bytes: &[u8], other: &mut Self, other_bytes: &[u8]) {
        let (ours, theirs) = (self.take_whole_blocks(bytes), other.take_whole_blocks(other_bytes));
        let common = ours.len().min(theirs.len());
        compress([self, other], [&ours[..common], &theirs[..common]]);
        compress([self], [&ours[common..]]);
        compress([other], [&theirs[common..]]);
    }

    /// Takes in the bytes before the first whole block and after the last. The caller must compress the blocks between.
    fn take_whole_blocks<'a>(&mut self, mut bytes: &'a [u8]) -> &'a [Block] {
        let filled = (self.len % BLOCK as u64) as usize;
        self.len += bytes.len() as u64;
        if filled > 0 {
            let head;
            (head, bytes) = bytes.split_at(bytes.len().min(BLOCK - filled));
            self.partial[filled..][..head.len()].copy_from_slice(head);
            if filled + head.len() == BLOCK {
                let block = self.partial;
                compress([self], [&[block]]);
            }
        }
        let (blocks, tail) = bytes.as_chunks();
        self.partial[..tail.len()].copy_from_slice(tail);
        blocks
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        // The padding is a set bit, zeros, and the length in bits, which ends a block.
        let bits = self.len * 8;
        let zeros = (self.len + 9).next_multiple_of(BLOCK as u64) - (self.len + 9);
        self.update(&[&[0x80], &[0; BLOCK][..zeros as usize], &bits.to_be_bytes()].concat());
        let [[f, e, b, a], [h, g, d, c]] = self.state;
        [a, b, c, d, e, f, g, h].into_iter().flat_map(u32::to_be_bytes).collect()
    }
}

/// Adds blocks to each stream, the same number to each.
fn compress<const N: usize>(streams: [&mut Stream; N], blocks: [&[Block]; N]) {
    // SAFETY: a `Stream` exists, so the processor has the features.
    unsafe { compress_interleaved(streams.map(|stream| &mut stream.state), blocks) }
}

/// It has plain loops, since the compiler does not inline a closure that needs these features into `map` and the like.
#[target_feature(enable = "sha,sse4.1")]
fn compress_interleaved<const N: usize>(states: [&mut State; N], blocks: [&[Block]; N]) {
    let zero = _mm_setzero_si128();
    let mut lanes = [Lane { abef: zero, cdgh: zero, schedule: [zero; 4] }; N];
    for (lane, [abef, cdgh]) in lanes.iter_mut().zip(&states) {
        (lane.abef, lane.cdgh) = (vector(*abef), vector(*cdgh));
    }
    for index in 0..blocks[0].len() {
        let before = lanes;
        for (lane, blocks) in lanes.iter_mut().zip(blocks) {
            lane.load(&blocks[index]);
        }
        // Written out so that the compiler keeps every lane in registers.
        macro_rules! steps {
            ($($step:literal)*) => { $(for lane in &mut lanes { lane.four_rounds($step) })* };
        }
        steps!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        for (lane, before) in lanes.iter_mut().zip(&before) {
            lane.abef = _mm_add_epi32(lane.abef, before.abef);
            lane.cdgh = _mm_add_epi32(lane.cdgh, before.cdgh);
        }
    }
    for (state, lane) in states.into_iter().zip(&lanes) {
        *state = [words(lane.abef), words(lane.cdgh)];
    }
}

/// One stream's working variables.
#[derive(Clone, Copy)]
struct Lane {
    abef: __m128i,
    cdgh: __m128i,
    /// The next sixteen words of the message schedule.
    schedule: [__m128i; 4],
}

impl Lane {
    /// Starts the schedule with the block's words.
    #[inline]
    #[target_feature(enable = "sha,sse4.1")]
    fn load(&mut self, block: &Block) {
        let from_big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
        for (words, bytes) in self.schedule.iter_mut().zip(block.as_chunks::<16>().0) {
            // SAFETY: it reads the sixteen bytes, and needs no alignment.
            *words = _mm_shuffle_epi8(unsafe { _mm_loadu_si128(bytes.as_ptr().cast()) }, from_big_endian);
        }
    }

    /// Runs the rounds from `4 * step` on, and extends the schedule by four words.
    #[inline]
    #[target_feature(enable = "sha,sse4.1")]
    fn four_rounds(&mut self, step: usize) {
        let [w0, w1, w2, w3] = self.schedule;
        let input = _mm_add_epi32(w0, vector(ROUND_CONSTANTS.as_chunks().0[step]));
        // Two rounds make a new A, B, E and F, and the old ones become C, D, G and H. So the two swap names and back.
        self.cdgh = _mm_sha256rnds2_epu32(self.cdgh, self.abef, input);
        self.abef = _mm_sha256rnds2_epu32(self.abef, self.cdgh, _mm_unpackhi_epi64(input, input));
        let partial = _mm_add_epi32(_mm_sha256msg1_epu32(w0, w1), _mm_alignr_epi8::<4>(w3, w2));
        self.schedule = [w1, w2, w3, _mm_sha256msg2_epu32(partial, w3)];
    }
}

#[inline]
#[target_feature(enable = "sse4.1")]
fn vector(words: [u32; 4]) -> __m128i {
    _mm_setr_epi32(words[0] as i32, words[1] as i32, words[2] as i32, words[3] as i32)
}

#[inline]
#[target_feature(enable = "sse4.1")]
fn words(vector: __m128i) -> [u32; 4] {
    let [first, second] = [_mm_extract_epi32::<0>(vector), _mm_extract_epi32::<1>(vector)];
    [first, second, _mm_extract_epi32::<2>(vector), _mm_extract_epi32::<3>(vector)].map(i32::cast_unsigned)
}
