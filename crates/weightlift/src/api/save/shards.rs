//! Lays tensors out as safetensors files with an index, under the names that transformers gives them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use serde_json::json;

use super::joined::Joined;
use super::tensor::TensorData;
use crate::base::digest::short_digest;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::segments::Segments;
use crate::base::text::{Size, shown};
use crate::discover::resolve::Index;
use crate::fetch::verify::blocks::BlockLayout;
use crate::format::dtype::Dtype;
use crate::publish::{Content, OutputFile};

/// The default limit on the tensors of one shard. Each file is hashed by one thread, so several are faster than one.
pub const MAX_SHARD_SIZE: u64 = 1_000_000_000;
/// The longest header that the safetensors library reads.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// The tensors of one safetensors file, and the text in its header. No part of the stable interface.
pub struct WeightsFile {
    /// The tensors, whose names must differ.
    pub tensors: Vec<TensorData>,
    /// `format` is `pt` unless it is given.
    pub metadata: BTreeMap<String, String>,
}

/// Cuts `items` into runs of at most `max_bytes`. One that is larger than that is a run of its own.
pub(crate) fn split<T>(items: Vec<T>, max_bytes: u64, nbytes: impl Fn(&T) -> u64) -> Vec<Vec<T>> {
    let mut runs: Vec<Vec<T>> = Vec::new();
    let mut filled = 0u64;
    for item in items {
        let size = nbytes(&item);
        match runs.last_mut() {
            Some(run) if filled.saturating_add(size) <= max_bytes || filled == 0 || size == 0 => {
                filled = filled.saturating_add(size);
                run.push(item);
            }
            _ => {
                filled = size;
                runs.push(vec![item]);
            }
        }
    }
    runs
}

/// Orders a file's tensors so that each starts at a multiple of its element's size, as readers that map the file need.
///
/// The format allows no padding, so those whose length would misalign others go last, the widest first. The rest keep
/// their order, which for a conversion is the order in which they arrive.
pub(crate) fn align<T>(tensors: &mut [T], dtype_and_nbytes: impl Fn(&T) -> (Dtype, u64)) {
    let widest = tensors.iter().map(|tensor| dtype_and_nbytes(tensor).0.element_size()).max().unwrap_or(1);
    tensors.sort_by_key(|tensor| {
        let (dtype, nbytes) = dtype_and_nbytes(tensor);
        (nbytes % widest != 0).then_some(Reverse(dtype.element_size()))
    });
}

/// Makes `STEM.safetensors` of a single shard, or else `STEM-00001-of-00002.safetensors` and so on, with their index.
pub(crate) fn with_index(stem: &str, shards: Vec<WeightsFile>) -> Result<Vec<OutputFile>> {
    let count = shards.len();
    let name = |number| match count {
        1 => format!("{stem}.safetensors"),
        _ => format!("{stem}-{number:05}-of-{count:05}.safetensors"),
    };
    let names: Vec<_> = (1..=count).map(name).collect();
    check_unique(shards.iter().flat_map(|shard| &shard.tensors))?;
    let index = (count > 1).then(|| {
        let placed = shards.iter().zip(&names).flat_map(|(shard, file)| {
            shard.tensors.iter().map(move |tensor| (tensor.name.as_str(), file.as_str(), tensor.nbytes()))
        });
        OutputFile::from_bytes(format!("{stem}.safetensors.index.json"), Index::text(placed))
    });
    shards.into_iter().zip(names).map(|(shard, name)| shard.named(name)).chain(index.map(Ok)).collect()
}

fn check_unique<'a>(mut tensors: impl Iterator<Item = &'a TensorData>) -> Result<()> {
    let mut seen = HashSet::new();
    tensors.find(|tensor| !seen.insert(&tensor.name)).map_or(Ok(()), |tensor| {
        let message = format!("two tensors are named `{}`", shown(&tensor.name));
        Err(Error::new(ErrorCode::DuplicateTensor, message, "give each a name of its own"))
    })
}

impl WeightsFile {
    pub(crate) fn named(mut self, name: String) -> Result<OutputFile> {
        align(&mut self.tensors, |tensor| (tensor.dtype, tensor.nbytes()));
        let header = self.header();
        if header.len() > MAX_HEADER_BYTES {
            let message =
                format!("the header of {name} would have {}, and safetensors reads 100 MB", Size(header.len() as u64));
            return Err(Error::new(ErrorCode::TooLarge, message, "lower `max_shard_size`, or shorten the metadata"));
        }
        let versions: Option<String> = self.tensors.iter().map(|tensor| tensor.content.version()).collect();
        let version = versions.map(|versions| short_digest(&(versions + &String::from_utf8_lossy(&header))));
        let header: Arc<dyn Content> = Arc::new(Bytes::from(header));
        let parts = std::iter::once(header).chain(self.tensors.into_iter().map(|tensor| tensor.content));
        Ok(OutputFile { name, content: Arc::new(FileContent { parts: Joined::new(parts), version }), sha256: None })
    }

    /// The length and the JSON with which the file starts, padded to a multiple of eight bytes.
    fn header(&self) -> Vec<u8> {
        let mut metadata = self.metadata.clone();
        // Readers take it to mean that the tensors are laid out as torch does, and some refuse a file without it.
        metadata.entry("format".into()).or_insert_with(|| "pt".into());
        let mut text = format!(r#"{{"__metadata__":{}"#, json!(metadata));
        let mut end = 0u64;
        for TensorData { name, dtype, shape, content } in &self.tensors {
            let start = end;
            end = end.saturating_add(content.size());
            let (name, shape) = (json!(name), json!(shape));
            text += &format!(r#",{name}:{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{start},{end}]}}"#);
        }
        text.push('}');
        let length = text.len().next_multiple_of(8);
        let mut header = [&(length as u64).to_le_bytes(), text.as_bytes()].concat();
        header.resize(8 + length, b' ');
        header
    }
}

/// The bytes of a safetensors file.
struct FileContent {
    /// The header, and then the tensors.
    parts: Joined,
    /// It is known for a conversion, which the same push then need not repeat.
    version: Option<String>,
}

#[async_trait]
impl Content for FileContent {
    fn size(&self) -> u64 {
        self.parts.size()
    }

    async fn read(&self, range: Range<u64>) -> Result<Segments> {
        self.parts.read(range).await
    }

    fn layout(&self) -> Arc<BlockLayout> {
        Arc::new(BlockLayout::new(self.size(), self.parts.ranges().skip(1)))
    }

    fn version(&self) -> Option<String> {
        self.version.clone()
    }

    fn is_sequential(&self) -> bool {
        self.parts.is_sequential()
    }
}
