//! A tensor's description, and a tensor with its bytes.

use std::fmt;
use std::sync::Arc;

use crate::base::memory::Block;
use crate::format::Entry;
use crate::format::dtype::Dtype;
use crate::store::Object;

/// A tensor as its file's header describes it. Cheap to clone.
#[derive(Clone)]
pub struct TensorInfo {
    table: Arc<FileTable>,
    row: usize,
}

/// A weight file and all the entries in its header.
pub(crate) struct FileTable {
    /// The file's path, relative to the source.
    pub(crate) name: String,
    pub(crate) object: Arc<Object>,
    pub(crate) entries: Vec<Entry>,
}

impl TensorInfo {
    /// Describes each tensor in `table`, in the order of its entries.
    pub(crate) fn all_in(table: &Arc<FileTable>) -> impl Iterator<Item = Self> {
        (0..table.entries.len()).map(|row| Self { table: Arc::clone(table), row })
    }

    pub(crate) fn entry(&self) -> &Entry {
        &self.table.entries[self.row]
    }

    pub(crate) fn object(&self) -> &Arc<Object> {
        &self.table.object
    }

    /// The name, unique in its checkpoint.
    pub fn name(&self) -> &str {
        &self.entry().name
    }

    /// The type of the elements.
    pub fn dtype(&self) -> Dtype {
        self.entry().dtype
    }

    /// The number of values along each dimension, outermost first.
    pub fn shape(&self) -> &[u64] {
        &self.entry().shape
    }

    /// The size in memory.
    pub fn nbytes(&self) -> u64 {
        self.entry().nbytes
    }

    /// The path, relative to the source, of the file that holds the tensor.
    pub fn file(&self) -> &str {
        &self.table.name
    }

    /// The shape of the array that holds it: for a packed type, the last dimension counts bytes.
    #[doc(hidden)]
    pub fn array_shape(&self) -> Vec<u64> {
        self.entry().array_shape()
    }
}

impl fmt::Debug for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {} {:?} in {:?}", self.name(), self.dtype(), self.shape(), self.file())
    }
}

/// A tensor in memory of its own, which is freed when it is dropped.
pub struct Tensor {
    pub(crate) info: TensorInfo,
    pub(crate) block: Block,
}

impl Tensor {
    /// The name, type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The elements: row-major, little-endian and aligned to their size at least.
    pub fn bytes(&self) -> &[u8] {
        self.block.as_ref()
    }

    /// The elements, to change in place.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.block.as_mut()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info.fmt(f)
    }
}
