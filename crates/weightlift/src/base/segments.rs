//! A run of bytes that lies in several places in memory.

use std::collections::VecDeque;

use bytes::Bytes;

/// Buffers that count as one, such as the tensors in a part of a file. Cloning or joining them copies no bytes.
#[derive(Clone, Default)]
pub(crate) struct Segments {
    /// None of them is empty.
    buffers: VecDeque<Bytes>,
    len: usize,
}

impl Segments {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.buffers.iter().map(|buffer| &buffer[..])
    }

    /// Each buffer with its offset, if the first begins at `start`.
    pub(crate) fn with_offsets(&self, start: u64) -> impl Iterator<Item = (u64, &[u8])> {
        self.iter().scan(start, |next, buffer| Some((std::mem::replace(next, *next + buffer.len() as u64), buffer)))
    }

    /// The length of the first buffer, or `None` if no bytes are left.
    pub(crate) fn front_len(&self) -> Option<usize> {
        self.buffers.front().map(Bytes::len)
    }

    /// Removes up to `max` bytes from the first buffer.
    pub(crate) fn take_front(&mut self, max: usize) -> Option<Bytes> {
        let front = self.buffers.front_mut()?;
        let taken = if front.len() > max { front.split_to(max) } else { self.buffers.pop_front()? };
        self.len -= taken.len();
        Some(taken)
    }

    /// Copies the bytes into one buffer.
    pub(crate) fn to_vec(&self) -> Vec<u8> {
        self.iter().collect::<Vec<_>>().concat()
    }
}

impl From<Bytes> for Segments {
    fn from(bytes: Bytes) -> Self {
        Self { len: bytes.len(), buffers: (!bytes.is_empty()).then_some(bytes).into_iter().collect() }
    }
}

impl FromIterator<Self> for Segments {
    fn from_iter<I: IntoIterator<Item = Self>>(runs: I) -> Self {
        let buffers: VecDeque<_> = runs.into_iter().flat_map(|run| run.buffers).collect();
        Self { len: buffers.iter().map(Bytes::len).sum(), buffers }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_buffers_come_out_in_order_and_never_empty() {
        let mut joined: Segments = ["", "abcde", "", "f"].into_iter().map(|text| Bytes::from(text).into()).collect();
        assert_eq!((joined.len(), joined.to_vec()), (6, b"abcdef".to_vec()));
        assert_eq!(joined.with_offsets(10).collect::<Vec<_>>(), [(10, &b"abcde"[..]), (15, b"f")]);
        assert_eq!(std::iter::from_fn(|| joined.take_front(3)).collect::<Vec<_>>(), ["abc", "de", "f"]);
        assert_eq!(joined.len(), 0);
    }
}
