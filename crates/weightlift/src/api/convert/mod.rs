//! Rewrites a checkpoint as safetensors, perhaps in another float type, while it is uploaded.
//!
//! Each new file takes its tensors from one file of the source, through a stream of its own, so the source is verified
//! as in any load.

mod config;
mod feed;

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::sync::Arc;

use feed::Feed;

use crate::api::checkpoint::Checkpoint;
use crate::api::save::joined::Joined;
use crate::api::save::{MAX_SHARD_SIZE, TensorData, WeightsFile, shards};
use crate::base::digest::sha256_hex;
use crate::base::error::{Error, ErrorCode, Result};
use crate::discover::resolve::{OTHER_LIBRARIES_STEMS, is_index};
use crate::format::Format;
use crate::format::dtype::Dtype;
use crate::format::value::Value;
use crate::publish::{OutputFile, PublishOptions, Published};
use crate::request::options::LoadOptions;
use crate::request::select::SliceRequest;
use crate::request::tensor::TensorInfo;

/// About how much of a large tensor is read at once, where it can be read in pieces.
const PIECE_BYTES: u64 = 16 << 20;
/// The files in which ModelOpt, GPTQ and AWQ describe a quantization, which the config then need not mention.
const QUANTIZATION_FILES: [&str; 3] = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"];

/// What a push makes of the weights, which it writes as safetensors. No part of the stable interface.
#[derive(Debug, Clone, Copy, Default)]
pub struct Conversion {
    /// F32, F16 or BF16, to which floats of 16 bits or more are converted.
    pub dtype: Option<Dtype>,
    /// The most bytes of tensors in one file. The default is 1 GB.
    pub max_shard_size: Option<u64>,
}

#[doc(hidden)]
impl Checkpoint {
    /// Like [`Checkpoint::push`], but writes the weights as safetensors.
    pub async fn push_converted(
        self: Arc<Self>,
        conversion: Conversion,
        destination: &OsStr,
        read: &LoadOptions,
        write: &PublishOptions,
    ) -> Result<Published> {
        if self.format() == Format::Safetensors && conversion.dtype.is_none() && conversion.max_shard_size.is_none() {
            return self.push(destination, read, write).await;
        }
        let reporter = Some(read.reporter.clone().unwrap_or_else(|| self.reporter()));
        let read = LoadOptions { reporter, ..read.clone() };
        let mut contents = self.push_contents(&read).await?;
        // The stream and the upload share the limit.
        let memory_limit = Some(contents.session.settings.memory_limit.div_ceil(2));
        let options = LoadOptions { memory_limit, progress: Some(false), ..read };
        let converting = Converter { checkpoint: self, conversion, options }.apply(contents.files);
        contents.files = contents.session.threads.spawn(converting).await??;
        contents.publish(destination, &PublishOptions { memory_limit, ..write.clone() }).await
    }
}

/// One conversion of one checkpoint.
struct Converter {
    checkpoint: Arc<Checkpoint>,
    conversion: Conversion,
    /// How to read the source.
    options: LoadOptions,
}

impl Converter {
    /// Given the files of a plain copy, returns those of the converted one. It reads no weights yet.
    async fn apply(self, mut files: Vec<OutputFile>) -> Result<Vec<OutputFile>> {
        self.check_source()?;
        let (mut converted, mut extras) = self.weights(&files)?;
        let index_or_only_file = converted.last().map_or("", |file| &file.name);
        correct_configs(&mut files, self.conversion.dtype, index_or_only_file).await?;
        converted.append(&mut extras);
        let origin = &self.checkpoint.source_files().origin;
        let replaced: HashSet<_> =
            origin.files.iter().map(|file| &file.name).chain(converted.iter().map(|file| &file.name)).collect();
        // The only index beside the weights is their own, which names the old files.
        files.retain(|file| {
            let is_old_index =
                Some(&file.name) == origin.index.as_ref() || (is_index(&file.name) && !file.name.contains('/'));
            !is_old_index && !replaced.contains(&file.name)
        });
        converted.append(&mut files);
        Ok(converted)
    }

    fn check_source(&self) -> Result<()> {
        let what = match self.checkpoint.format() {
            Format::Gguf => "a GGUF model, whose names, layouts and types are llama.cpp's own",
            Format::OpenVino => "an OpenVINO model",
            _ if self.checkpoint.source_files().options.shard.is_some() => "one rank's part of a model",
            _ => return Ok(()),
        };
        let hint = "push it as it is, without --format and --dtype";
        Err(Error::new(ErrorCode::Unsupported, format!("cannot convert {what}"), hint))
    }

    /// The model's new weight files followed by their index, and the new extras. `copies` has the old files.
    fn weights(&self, copies: &[OutputFile]) -> Result<(Vec<OutputFile>, Vec<OutputFile>)> {
        let origin = &self.checkpoint.source_files().origin;
        let first = origin.files.first().map_or("", |file| &file.name);
        let stem = OTHER_LIBRARIES_STEMS.into_iter().find(|stem| first.starts_with(stem)).unwrap_or("model");
        let tensors =
            self.checkpoint.selected(&LoadOptions { dtype: self.conversion.dtype, ..self.options.clone() })?;
        let (mut model, mut extras) = (Vec::new(), Vec::new());
        for tensors in tensors.chunk_by(|a, b| a.file() == b.file()) {
            let name = tensors[0].file();
            if origin.files.iter().any(|file| file.extra && file.name == name) {
                extras.push(self.file(tensors.to_vec())?.named(name.into())?);
                continue;
            }
            // A file that only its own hash can verify must be read by one stream. PEFT reads no shards.
            let is_hashed = copies.iter().any(|file| file.name == name && file.sha256.is_some());
            let has_own_hashes = tensors.iter().all(|info| info.nbytes() == 0 || info.entry().has_hash());
            let stays_whole = (is_hashed && !has_own_hashes) || stem == "adapter_model";
            let max_bytes = self.conversion.max_shard_size.unwrap_or(MAX_SHARD_SIZE);
            for run in shards::split(tensors.to_vec(), if stays_whole { u64::MAX } else { max_bytes }, |t| t.nbytes()) {
                model.push(self.file(run)?);
            }
        }
        if model.is_empty() {
            return Err(Error::new(ErrorCode::NoWeights, "the checkpoint holds no tensor", "push it as it is"));
        }
        Ok((shards::with_index(stem, model)?, extras))
    }

    /// A new file of these tensors, which are all from one file of the source.
    fn file(&self, mut tensors: Vec<TensorInfo>) -> Result<WeightsFile> {
        shards::align(&mut tensors, |info| (info.dtype(), info.nbytes()));
        let pieces: Vec<_> = tensors.iter().map(|info| self.pieces(info)).collect();
        let slices = pieces.iter().flatten().map(|(slice, _)| slice.clone()).collect();
        let options = LoadOptions { slices: Some(slices), dtype: self.conversion.dtype, ..self.options.clone() };
        let feed = Feed::new(Arc::clone(&self.checkpoint), options)?;
        let mut positions = 0..;
        let data = |(info, pieces): (&TensorInfo, Vec<(SliceRequest, u64)>)| {
            let parts = pieces.iter().zip(&mut positions).map(|((_, size), position)| feed.piece(position, *size));
            TensorData::from_content(info.name().into(), info.dtype(), info.shape(), Arc::new(Joined::new(parts)))
        };
        let tensors = tensors.iter().zip(pieces).map(data).collect::<Result<_>>()?;
        Ok(WeightsFile { tensors, metadata: self.metadata() })
    }

    /// The slices in which a tensor is read, each with its size.
    ///
    /// In the other formats a tensor has a hash or a cipher of its own, or may overlap others, and so is read whole.
    fn pieces(&self, info: &TensorInfo) -> Vec<(SliceRequest, u64)> {
        let slice = |axes| SliceRequest { name: info.name().into(), axes, dtype: None };
        let is_divisible = self.checkpoint.format() == Format::Safetensors && info.dtype().block().0 == 1;
        match info.shape().first() {
            _ if info.nbytes() == 0 => Vec::new(),
            Some(&rows) if is_divisible && info.nbytes() > PIECE_BYTES => {
                let row_bytes = info.nbytes() / rows;
                let step = (PIECE_BYTES / row_bytes).max(1);
                let piece = |first: u64| {
                    let count = step.min(rows - first);
                    (slice(vec![(first, count, 1)]), count * row_bytes)
                };
                (0..rows).step_by(step as usize).map(piece).collect()
            }
            _ => vec![(slice(Vec::new()), info.nbytes())],
        }
    }

    /// The source's metadata, as far as it is text.
    fn metadata(&self) -> BTreeMap<String, String> {
        let text = |(key, value): (&String, &Value)| match value {
            Value::Text(text) => Some((key.clone(), text.clone())),
            _ => None,
        };
        self.checkpoint.metadata().iter().filter_map(text).collect()
    }
}

/// Makes the model's config name the new `dtype` and `weights`. It fails to change the dtype of a quantized model.
async fn correct_configs(files: &mut [OutputFile], dtype: Option<Dtype>, weights: &str) -> Result<()> {
    for file in files {
        let is_quantized = match file.name.as_str() {
            // The second is Mistral's.
            "config.json" | "params.json" => {
                let size = file.content.size();
                let text = if size == 0 { Vec::new() } else { file.content.read(0..size).await?.to_vec() };
                file.verify(&sha256_hex(&text)).await?;
                *file = OutputFile::from_bytes(&file.name, config::corrected(&text, dtype, weights));
                config::is_quantized(&text)
            }
            name => QUANTIZATION_FILES.contains(&name),
        };
        if is_quantized && dtype.is_some() {
            let message = format!(
                "cannot convert a model that its {} shows to be quantized, since that would change its scales",
                file.name
            );
            return Err(Error::new(ErrorCode::Unsupported, message, "push it without --dtype"));
        }
    }
    Ok(())
}
