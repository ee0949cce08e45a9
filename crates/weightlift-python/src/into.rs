//! The memory of the caller's own tensors.
#![allow(unsafe_code)]

pub(crate) struct Foreign {
    address: usize,
    len: usize,
}

impl AsMut<[u8]> for Foreign {
    fn as_mut(&mut self) -> &mut [u8] {
        if self.len == 0 {
            return &mut [];
        }
        // SAFETY: the package passes only writable, contiguous host memory that no two targets share. It holds that
        // until the call has returned or the stream is closed, which is after the last write.
        unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.address), self.len) }
    }
}

/// Each target is a tensor's name or position, an address and a length.
pub(crate) fn buffers<K>(targets: Vec<(K, usize, usize)>) -> Vec<(K, Foreign)> {
    targets.into_iter().map(|(key, address, len)| (key, Foreign { address, len })).collect()
}
