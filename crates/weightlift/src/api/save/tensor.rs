//! A tensor that is to be saved, and the reading of its bytes from memory.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::limits;
use crate::base::memory::Block;
use crate::base::runtime::blocking;
use crate::base::segments::Segments;
use crate::base::text::shown;
use crate::format::dtype::Dtype;
use crate::format::layout::Layout;
use crate::format::safetensors::is_safetensors_dtype;
use crate::publish::Content;
use crate::request::tensor::Tensor;

/// A named tensor for [`save`](crate::save). It shares its memory, and so is cheap to clone.
#[derive(Clone)]
pub struct TensorData {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<u64>,
    /// The elements, row-major and little-endian.
    pub(crate) content: Arc<dyn Content>,
}

impl TensorData {
    /// A tensor whose elements are all of `memory`, row-major and little-endian.
    ///
    /// `memory` is not copied. It is dropped once the last clone has been, and nothing reads it any more.
    pub fn new(
        name: impl Into<String>,
        dtype: Dtype,
        shape: &[u64],
        memory: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Self> {
        Self::from_content(name.into(), dtype, shape, Arc::new(Bytes::from_owner(memory)))
    }

    /// A view of `memory`, such as a transposed or an expanded tensor. `offset` and `strides` count elements.
    ///
    /// The elements are put in order as they are written, a few megabytes at a time.
    pub fn view(
        name: impl Into<String>,
        dtype: Dtype,
        shape: &[u64],
        memory: impl AsRef<[u8]> + Send + 'static,
        offset: u64,
        strides: &[u64],
    ) -> Result<Self> {
        let name = name.into();
        let nbytes = checked_size(&name, dtype, shape)?;
        let wrong = |what: &str, hint| Error::invalid(format!("the view `{}` {what}", shown(&name)), hint);
        if dtype.block().0 > 1 {
            return Err(wrong("is of a type that packs several values in a byte", "give its bytes in row-major order"));
        }
        if strides.len() != shape.len() {
            return Err(wrong("has more or fewer strides than dimensions", "give one stride for each dimension"));
        }
        if nbytes == 0 {
            return Self::new(name, dtype, shape, [0; 0]);
        }
        let memory = Bytes::from_owner(memory);
        let element = dtype.element_size();
        let reach = |last: u64, (size, stride): (&u64, &u64)| last.saturating_add(stride.saturating_mul(size - 1));
        let end = shape.iter().zip(strides).fold(offset, reach).saturating_add(1).saturating_mul(element);
        if end > memory.len() as u64 {
            return Err(wrong("reaches past the end of its memory", "count `offset` and `strides` in elements"));
        }
        let strides: Vec<_> = strides.iter().map(|stride| stride.saturating_mul(element)).collect();
        let layout = Layout::new((offset * element) as usize, shape, &strides, element);
        let content: Arc<dyn Content> = match layout.contiguous(&memory) {
            Some(bytes) => Arc::new(memory.slice_ref(bytes)),
            None => Arc::new(Strided { memory, layout }),
        };
        Self::from_content(name, dtype, shape, content)
    }

    /// Checks that safetensors can hold the tensor, and that `content` has its size.
    pub(crate) fn from_content(name: String, dtype: Dtype, shape: &[u64], content: Arc<dyn Content>) -> Result<Self> {
        let (needed, given) = (checked_size(&name, dtype, shape)?, content.size());
        if given != needed {
            let message = format!("`{}` is {dtype} {shape:?}, or {needed} bytes, but has {given}", shown(&name));
            return Err(Error::invalid(message, "give exactly its elements, or use `TensorData::view`"));
        }
        Ok(Self { name, dtype, shape: shape.to_vec(), content })
    }

    pub(crate) fn nbytes(&self) -> u64 {
        self.content.size()
    }
}

/// It fails for a type that safetensors lacks, such as GGUF's quantized ones.
impl TryFrom<Tensor> for TensorData {
    type Error = Error;

    fn try_from(tensor: Tensor) -> Result<Self> {
        let info = tensor.info;
        Self::new(info.name(), info.dtype(), info.shape(), tensor.block)
    }
}

impl fmt::Debug for TensorData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {} {:?}", self.name, self.dtype, self.shape)
    }
}

/// The size in bytes of a tensor, if safetensors can hold it under this name.
pub(super) fn checked_size(name: &str, dtype: Dtype, shape: &[u64]) -> Result<u64> {
    if name.is_empty() || name == "__metadata__" {
        return Err(Error::invalid(format!("a tensor cannot be named `{name}`"), "give it another name"));
    }
    let name = shown(name);
    if !is_safetensors_dtype(dtype) {
        let hint = match dtype {
            Dtype::C128 => "convert it to complex64, or save its real and imaginary parts",
            _ => "keep it in its own format, or save its bytes as U8",
        };
        return Err(Error::new(ErrorCode::Unsupported, format!("`{name}` is {dtype}, which safetensors lacks"), hint));
    }
    if shape.len() > limits::DIMENSIONS {
        let message = format!("`{name}` has {} dimensions, and the limit is {}", shape.len(), limits::DIMENSIONS);
        return Err(Error::new(ErrorCode::TooLarge, message, "merge some of its dimensions"));
    }
    dtype.nbytes(shape).ok_or_else(|| {
        let message = format!("`{name}` is {dtype} {shape:?}, which is too large, or not a whole number of bytes");
        Error::invalid(message, "check its shape, which counts values")
    })
}

/// Elements that are gathered from their places in `memory` for each read.
struct Strided {
    memory: Bytes,
    layout: Layout,
}

#[async_trait]
impl Content for Strided {
    fn size(&self) -> u64 {
        self.layout.len() as u64
    }

    async fn read(&self, range: Range<u64>) -> Result<Segments> {
        let range = range.start as usize..range.end as usize;
        let (memory, pieces) = (self.memory.clone(), self.layout.part(range.clone()));
        blocking(move || {
            let mut gathered = Block::alone(range.len())?;
            let mut rest = gathered.as_mut();
            for piece in pieces {
                piece.gather(&memory, rest.split_off_mut(..piece.len()).unwrap_or_default());
            }
            Ok(Bytes::from_owner(gathered).into())
        })
        .await
    }
}
