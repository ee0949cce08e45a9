//! Saves tensors from memory as safetensors.

pub(crate) mod joined;
pub(crate) mod shards;
mod staging;
mod tensor;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;

pub use shards::{MAX_SHARD_SIZE, WeightsFile};
pub use staging::{PieceRequest, Staging};
pub use tensor::TensorData;

use crate::base::error::{Error, Result};
use crate::base::text::shown;
use crate::publish::{OutputFile, PublishOptions, Published, publish};

/// How [`save`] lays a model out, and how it writes it.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct SaveOptions {
    /// The most bytes of tensors in one file. A larger tensor gets a file of its own. The default is 1 GB.
    pub max_shard_size: Option<u64>,
    /// The text in each file's header. `format` is `pt` unless it is given.
    pub metadata: BTreeMap<String, String>,
    /// Further files by name, such as `config.json`, which become visible together with the weights.
    pub files: BTreeMap<String, Vec<u8>>,
    /// Whether to overwrite, the destination's credentials, and the limits.
    pub publish: PublishOptions,
}

impl fmt::Debug for SaveOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SaveOptions")
            .field("max_shard_size", &self.max_shard_size)
            .field("files", &self.files.keys())
            .field("publish", &self.publish)
            .finish_non_exhaustive()
    }
}

/// Writes tensors as safetensors to a folder or a URL, straight from their memory.
///
/// Tensors that fit one shard go to `model.safetensors`, and others to numbered shards with an index.
///
/// ```no_run
/// use weightlift::{Dtype, SaveOptions, TensorData};
///
/// let bias = TensorData::new("bias", Dtype::F32, &[1], 0.5f32.to_le_bytes())?;
/// let mut options = SaveOptions::default();
/// options.files.insert("config.json".into(), b"{}".into());
/// weightlift::save([bias], "s3://models/tiny", &options)?;
/// # Ok::<(), weightlift::Error>(())
/// ```
pub fn save(
    tensors: impl IntoIterator<Item = TensorData>,
    destination: impl AsRef<OsStr>,
    options: &SaveOptions,
) -> Result<Published> {
    pollster::block_on(save_async(tensors, destination, options))
}

/// [`save`] for async code. Dropping its future aborts the upload.
pub async fn save_async(
    tensors: impl IntoIterator<Item = TensorData>,
    destination: impl AsRef<OsStr>,
    options: &SaveOptions,
) -> Result<Published> {
    if options.max_shard_size == Some(0) {
        return Err(Error::invalid("max_shard_size is zero", "give a size above zero, or none for the default"));
    }
    let max_bytes = options.max_shard_size.unwrap_or(MAX_SHARD_SIZE);
    let runs = shards::split(tensors.into_iter().collect(), max_bytes, TensorData::nbytes);
    if runs.is_empty() {
        return Err(Error::invalid("there are no tensors to save", "give at least one"));
    }
    let shards = runs.into_iter().map(|tensors| WeightsFile { tensors, metadata: options.metadata.clone() });
    let weights = shards::with_index("model", shards.collect())?;
    publish(with_files(weights, options)?, destination.as_ref(), &options.publish).await
}

/// Like [`save_async`], for a caller that has divided the tensors into named files. No part of the stable interface.
///
/// With `is_whole_model`, the config and the tokenizer of a model that is replaced are removed with it.
pub async fn save_files(
    weights: Vec<(String, WeightsFile)>,
    destination: &OsStr,
    options: &SaveOptions,
    is_whole_model: bool,
) -> Result<Published> {
    let weights = weights.into_iter().map(|(name, file)| file.named(name)).collect::<Result<_>>()?;
    let publishing = PublishOptions { is_whole_model, ..options.publish.clone() };
    publish(with_files(weights, options)?, destination, &publishing).await
}

fn with_files(mut weights: Vec<OutputFile>, options: &SaveOptions) -> Result<Vec<OutputFile>> {
    if let Some(taken) = weights.iter().find(|file| options.files.contains_key(&file.name)) {
        let message = format!("`files` has `{}`, which the weights are written to", shown(&taken.name));
        return Err(Error::invalid(message, "leave it out, or give it another name"));
    }
    weights.extend(options.files.iter().map(|(name, bytes)| OutputFile::from_bytes(name, bytes.clone())));
    Ok(weights)
}
