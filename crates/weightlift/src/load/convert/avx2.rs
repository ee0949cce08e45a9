//! Converts sixteen values at a time, on processors with AVX2 and F16C.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::{Conversion, overflow_threshold};
use crate::format::dtype::Dtype;

const LANES: usize = 16;
// Tags for the const generics below, which cannot take a `Dtype`.
const F32: u8 = 0;
const F16: u8 = 1;
const BF16: u8 = 2;

/// Converts as many whole groups of [`LANES`] values as `target` holds, from `source` or else in place.
///
/// Returns how many values it converted, and whether a finite one became infinite. Returns `None`, and does nothing, if
/// the processor or the pair of types is not supported.
pub(super) fn convert(conversion: Conversion, source: Option<&[u8]>, target: &mut [u8]) -> Option<(usize, bool)> {
    let kernel = match (conversion.from, conversion.to) {
        _ if !is_x86_feature_detected!("avx2") || !is_x86_feature_detected!("f16c") => return None,
        (Dtype::F32, Dtype::F16) => kernel::<F32, F16>,
        (Dtype::F32, Dtype::BF16) => kernel::<F32, BF16>,
        (Dtype::F16, Dtype::F32) => kernel::<F16, F32>,
        (Dtype::F16, Dtype::BF16) => kernel::<F16, BF16>,
        (Dtype::BF16, Dtype::F32) => kernel::<BF16, F32>,
        (Dtype::BF16, Dtype::F16) => kernel::<BF16, F16>,
        _ => return None,
    };
    let count = target.len() / conversion.sizes(LANES).1 * LANES;
    let (read, written) = conversion.sizes(count);
    assert!(source.map_or(read == written, |source| source.len() >= read));
    let target = target.as_mut_ptr();
    let source = source.map_or(target.cast_const(), <[u8]>::as_ptr);
    // SAFETY: the processor has both features, both buffers hold `count` values, and for a conversion in place the two
    // types have the same size.
    Some((count, unsafe { kernel(source, target, count, overflow_threshold(conversion.to)) }))
}

/// Converts `count` values, and returns whether a finite one had a magnitude of `limit` or more.
///
/// # Safety
/// Both pointers must be valid for `count` values, a multiple of [`LANES`]. They may be equal, but must not overlap
/// otherwise.
#[target_feature(enable = "avx2,f16c")]
unsafe fn kernel<const FROM: u8, const TO: u8>(source: *const u8, target: *mut u8, count: usize, limit: f32) -> bool {
    let size = |kind| if kind == F32 { 4 } else { 2 };
    // Adding this to a magnitude's bits makes infinities and NaNs negative, so a signed maximum ignores them.
    let shift = 0x0080_0000;
    let mut largest = _mm256_setzero_si256();
    for at in (0..count).step_by(LANES) {
        // SAFETY: these sixteen values are within both buffers, and are all read before any is written.
        unsafe {
            // The processor's own prefetching stops at each 4 KiB boundary.
            _mm_prefetch::<_MM_HINT_T0>(source.wrapping_add(at * size(FROM) + 2048).cast());
            let wide = [load::<FROM>(source.add(at * size(FROM))), load::<FROM>(source.add((at + 8) * size(FROM)))];
            for bits in wide {
                largest = _mm256_max_epi32(largest, _mm256_add_epi32(magnitude(bits), _mm256_set1_epi32(shift)));
            }
            store::<TO>(wide, target.add(at * size(TO)));
        }
    }
    let last_safe = (limit.to_bits() - 1).cast_signed() + shift;
    _mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, _mm256_set1_epi32(last_safe))) != 0
}

#[target_feature(enable = "avx2")]
fn magnitude(bits: __m256i) -> __m256i {
    _mm256_and_si256(bits, _mm256_set1_epi32(i32::MAX))
}

/// Loads eight values, and returns their bits as f32.
#[target_feature(enable = "avx2,f16c")]
unsafe fn load<const FROM: u8>(source: *const u8) -> __m256i {
    // SAFETY: the caller guarantees that `source` points to eight values.
    unsafe {
        match FROM {
            F16 => _mm256_castps_si256(_mm256_cvtph_ps(_mm_loadu_si128(source.cast()))),
            BF16 => _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(source.cast()))),
            _ => _mm256_loadu_si256(source.cast()),
        }
    }
}

/// Stores sixteen f32 values as the type `TO`.
#[target_feature(enable = "avx2,f16c")]
unsafe fn store<const TO: u8>([first, second]: [__m256i; 2], target: *mut u8) {
    let to_f16 = |bits| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(bits));
    // SAFETY: the caller guarantees that `target` has room for sixteen values.
    unsafe {
        match TO {
            F16 => target.cast::<[__m128i; 2]>().write_unaligned([to_f16(first), to_f16(second)]),
            BF16 => {
                let interleaved = _mm256_packus_epi32(to_bf16(first), to_bf16(second));
                _mm256_storeu_si256(target.cast(), _mm256_permute4x64_epi64::<0b11_01_10_00>(interleaved));
            }
            _ => target.cast::<[__m256i; 2]>().write_unaligned([first, second]),
        }
    }
}

/// Rounds eight f32 values to bf16. Each result is in the low half of its lane.
#[target_feature(enable = "avx2")]
fn to_bf16(bits: __m256i) -> __m256i {
    let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
    let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7FFF));
    let is_nan = _mm256_cmpgt_epi32(magnitude(bits), _mm256_set1_epi32(0x7F80_0000));
    let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x0040_0000));
    _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, is_nan))
}
