//! Converts floats from one type to another, rounding as torch does: to the nearest, with ties to even.

#[cfg(target_arch = "x86_64")]
mod avx2;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::format::dtype::Dtype;

/// How many values are converted at a time. They stay in the L1 cache between widening and narrowing.
const BATCH: usize = 1024;

/// A conversion between float types. `from` is F64, F32, F16 or BF16, and `to` is one of the last three.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Conversion {
    pub(crate) from: Dtype,
    pub(crate) to: Dtype,
}

impl Conversion {
    /// Fills `target` with the values of `source`. Returns whether a finite one became infinite.
    pub(crate) fn apply(self, source: &[u8], target: &mut [u8]) -> bool {
        #[cfg(target_arch = "x86_64")]
        if let Some((count, overflowed)) = avx2::convert(self, Some(source), target) {
            let (read, written) = self.sizes(count);
            return overflowed | self.portable(&source[read..], &mut target[written..]);
        }
        self.portable(source, target)
    }

    /// Like `apply`, but converts in place. The two types must have the same size.
    pub(crate) fn in_place(self, bytes: &mut [u8]) -> bool {
        #[cfg(target_arch = "x86_64")]
        let (count, mut overflowed) = avx2::convert(self, None, bytes).unwrap_or_default();
        #[cfg(not(target_arch = "x86_64"))]
        let (count, mut overflowed) = (0, false);
        for batch in bytes[self.sizes(count).1..].chunks_mut(BATCH) {
            let copy = &mut [0; BATCH][..batch.len()];
            copy.copy_from_slice(batch);
            overflowed |= self.portable(copy, batch);
        }
        overflowed
    }

    /// The size in bytes of `count` values, before and after the conversion.
    pub(crate) fn sizes(self, count: usize) -> (usize, usize) {
        (count * self.from.element_size() as usize, count * self.to.element_size() as usize)
    }

    /// Like `apply`, for any processor: widens each batch to f32, then narrows it to the target type.
    fn portable(self, source: &[u8], target: &mut [u8]) -> bool {
        let (read, written) = self.sizes(BATCH);
        let mut wide = [0.0; BATCH];
        let mut overflowed = false;
        for (source, target) in source.chunks(read).zip(target.chunks_mut(written)) {
            let wide = &mut wide[..source.len() / self.sizes(1).0];
            overflowed |= widen(self, source, wide);
            let overflows = |value: &f32| (overflow_threshold(self.to)..f32::INFINITY).contains(&value.abs());
            overflowed |= wide.iter().fold(false, |any, value| any | overflows(value));
            narrow(wide, self.to, target);
        }
        overflowed
    }
}

/// The least magnitude that rounds to infinity.
fn overflow_threshold(to: Dtype) -> f32 {
    match to {
        Dtype::F16 => 65520.0,
        Dtype::BF16 => f32::from_bits(0x7F7F_8000),
        _ => f32::INFINITY,
    }
}

/// Fills `target` by decoding each `N` bytes of `source` with `read`.
fn read_each<const N: usize, T>(source: &[u8], target: &mut [T], mut read: impl FnMut([u8; N]) -> T) {
    target.iter_mut().zip(source.as_chunks().0).for_each(|(value, bytes)| *value = read(*bytes));
}

/// Converts the values in `source` to f32. Returns whether one was too large even for f32.
fn widen(Conversion { from, to }: Conversion, source: &[u8], wide: &mut [f32]) -> bool {
    let mut overflowed = false;
    match from {
        Dtype::F64 => read_each(source, wide, |bytes| {
            let value = f64::from_le_bytes(bytes);
            overflowed |= value.is_finite() & (value as f32).is_infinite();
            if to == Dtype::F32 { value as f32 } else { round_to_odd(value) }
        }),
        Dtype::BF16 => read_each(source, wide, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
        Dtype::F16 => {
            let halves = &mut [f16::ZERO; BATCH][..wide.len()];
            read_each(source, halves, f16::from_le_bytes);
            halves.convert_to_f32_slice(wide);
        }
        _ => read_each(source, wide, f32::from_le_bytes),
    }
    overflowed
}

/// Rounds to f32, setting the last bit if the result is inexact. Rounding that result to a narrower type gives the same
/// value as rounding `value` to it directly.
fn round_to_odd(value: f64) -> f32 {
    let near = value as f32;
    if !near.is_finite() || f64::from(near) == value {
        return near;
    }
    f32::from_bits((near.to_bits() - u32::from(f64::from(near).abs() > value.abs())) | 1)
}

/// Writes f32 values to `target` as the type `to`.
fn narrow(wide: &[f32], to: Dtype, target: &mut [u8]) {
    fn write<const N: usize>(values: impl Iterator<Item = [u8; N]>, target: &mut [u8]) {
        target.as_chunks_mut().0.iter_mut().zip(values).for_each(|(bytes, value)| *bytes = value);
    }
    match to {
        Dtype::BF16 => write(wide.iter().map(|&value| bf16::from_f32(value).to_le_bytes()), target),
        Dtype::F16 => {
            let halves = &mut [f16::ZERO; BATCH][..wide.len()];
            halves.convert_from_f32_slice(wide);
            write(halves.iter().map(|half| half.to_le_bytes()), target);
        }
        _ => write(wide.iter().map(|value| value.to_le_bytes()), target),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The Python tests compare whichever path this machine takes with torch. This ties the other to it.
    #[test]
    fn the_portable_path_agrees_with_the_vector_one() {
        let floats = [Dtype::F32, Dtype::F16, Dtype::BF16];
        let lows = [0u16, 0x0FFF, 0x1000, 0x7FFF, 0x8000, 0x8001];
        let bits = (0..=u16::MAX).flat_map(|high| lows.map(|low| [low.to_le_bytes(), high.to_le_bytes()]));
        let source: Vec<u8> = bits.flatten().flatten().collect();
        for (from, to) in floats.into_iter().flat_map(|from| floats.map(|to| (from, to))) {
            let conversion = Conversion { from, to };
            let (read, written) = conversion.sizes(40);
            for source in source.chunks_exact(read).filter(|_| from != to) {
                let (mut vector, mut portable) = (vec![0; written], vec![0; written]);
                assert_eq!(conversion.apply(source, &mut vector), conversion.portable(source, &mut portable));
                assert_eq!(vector, portable, "{conversion:?}");
            }
        }
    }
}
