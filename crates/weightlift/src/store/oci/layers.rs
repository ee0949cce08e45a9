//! Decides how each layer of a manifest is read, by the conventions of the tool that packed it. It does no I/O.

use serde::{Deserialize, Serialize};

use super::manifest::{Descriptor, OciManifest};
use crate::base::digest::{sha256_hex, short_digest};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;
use crate::store::normalize_relative_path;
use crate::store::source::reference::sha256_of;

/// The annotations that name a layer's file: ModelPack's, its earlier one, and oras's.
pub(super) const NAME_ANNOTATIONS: [&str; 3] =
    ["org.cncf.model.filepath", "org.cnai.model.filepath", "org.opencontainers.image.title"];
/// oras sets this on a folder, which it packs as a gzipped tar.
const ORAS_FOLDER: &str = "io.deis.oras.content.unpack";
const IMAGE_CONFIGS: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];
/// The media types that mean what they say. oras calls any file a tar, unless it is told otherwise.
const MODEL_MEDIA_TYPES: [&str; 4] = [
    "application/vnd.cncf.model.",
    "application/vnd.cnai.model.",
    "application/vnd.kitops.",
    "application/vnd.docker.ai.",
];
/// The names for layers that have none, by media type. Several of one type are numbered as shards.
const DEFAULT_NAMES: [(&str, &str); 13] = [
    ("application/vnd.docker.ai.gguf.v3", "model.gguf"),
    ("application/vnd.docker.ai.gguf.v3.lora", ADAPTER),
    ("application/vnd.docker.ai.gguf.v3.mmproj", PROJECTOR),
    ("application/vnd.docker.ai.mmproj", PROJECTOR),
    ("application/vnd.docker.ai.safetensors", "model.safetensors"),
    ("application/vnd.docker.ai.chat.template.jinja", "chat_template.jinja"),
    ("application/vnd.docker.ai.license", "LICENSE"),
    ("application/vnd.ollama.image.model", "model.gguf"),
    ("application/vnd.ollama.image.adapter", ADAPTER),
    ("application/vnd.ollama.image.projector", PROJECTOR),
    ("application/vnd.ollama.image.template", "template"),
    ("application/vnd.ollama.image.params", "params"),
    ("application/vnd.ollama.image.license", "LICENSE"),
];
const PROJECTOR: &str = "mmproj.gguf";
/// It does not end in `.gguf`, so that it is never taken for the model.
const ADAPTER: &str = "adapter.lora";

/// A layer's bytes in the registry.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub(crate) sha256: String,
    pub(crate) size: u64,
}

impl Blob {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self { sha256: sha256_hex(bytes), size: bytes.len() as u64 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Compression {
    Gzip,
    Zstd,
}

/// A layer that is a tar archive.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Archive {
    pub(crate) blob: Blob,
    pub(crate) compression: Option<Compression>,
    /// Whether it is part of a container's file system, of which only `/models` matters.
    pub(crate) in_image: bool,
}

impl Archive {
    /// The name under which the cache keeps what it holds.
    pub(crate) fn cache_key(&self) -> String {
        let compression = self.compression.map_or("none", |it| if it == Compression::Gzip { "gzip" } else { "zstd" });
        short_digest(&format!("layer\n{}\n{compression}\n{}", self.blob.sha256, self.in_image))
    }
}

pub(super) enum Layer {
    File { path: String, blob: Blob },
    Archive(Archive),
}

/// The layers that may hold a part of the model, lowest first. `url` names the artifact in errors.
pub(super) fn classify(manifest: &OciManifest, url: &str) -> Result<Vec<Layer>> {
    let all = manifest.layers.as_deref().unwrap_or_default();
    let is_model_type = |layer: &Descriptor| MODEL_MEDIA_TYPES.iter().any(|start| layer.media_type.starts_with(start));
    let in_image = manifest.artifact_type.is_none()
        && manifest.config.as_ref().is_some_and(|config| IMAGE_CONFIGS.contains(&&*config.media_type))
        && all.iter().any(|layer| tar_type(layer).is_some() && !is_model_type(layer) && given_name(layer).is_none());
    let mut layers = Vec::new();
    for (position, layer) in all.iter().enumerate() {
        if is_model_type(layer) && layer.media_type.contains(".dataset.") {
            continue;
        }
        let blob = Blob { sha256: sha256_of(&layer.digest)?.into(), size: layer.size };
        let name = given_name(layer);
        let is_described = in_image || name.is_none() || is_model_type(layer);
        let archive = match layer.annotation(ORAS_FOLDER) {
            Some("true") => Some(Some(Compression::Gzip)),
            _ => tar_type(layer).filter(|_| is_described),
        };
        if let Some(compression) = archive {
            layers.push(Layer::Archive(Archive { blob, compression, in_image }));
        } else if in_image
            || (is_model_type(layer) && ["+gzip", "+zstd"].iter().any(|it| layer.media_type.ends_with(it)))
        {
            let message = format!("{url} has a layer of the type {}", shown(&layer.media_type));
            return Err(Error::new(ErrorCode::Unsupported, message, "pack it again with raw or tar layers"));
        } else if let Some(name) = file_name(all, position) {
            let path = normalize_relative_path(&name).ok_or_else(|| outside_its_folder(url, &name))?;
            layers.push(Layer::File { path, blob });
        }
    }
    Ok(layers)
}

pub(super) fn outside_its_folder(url: &str, name: &str) -> Error {
    let message = format!("{url} holds `{}`, which is outside its folder", shown(name));
    Error::new(ErrorCode::Corrupt, message, "do not trust it; if it is your own, pack it again with relative paths")
}

fn given_name(layer: &Descriptor) -> Option<&str> {
    NAME_ANNOTATIONS.iter().find_map(|name| layer.annotation(name))
}

fn file_name(all: &[Descriptor], position: usize) -> Option<String> {
    let layer = &all[position];
    let default = DEFAULT_NAMES.iter().find(|(media_type, _)| *media_type == layer.media_type).map(|(_, name)| *name);
    // A projector and an adapter are told from the model by their names, so those are ours to choose.
    if let Some(name) = given_name(layer).filter(|_| !matches!(default, Some(PROJECTOR | ADAPTER))) {
        return Some(name.into());
    }
    let count = |layers: &[Descriptor]| layers.iter().filter(|other| other.media_type == layer.media_type).count();
    Some(match (default?.split_once('.'), count(all)) {
        (Some((stem, suffix)), total @ 2..) => format!("{stem}-{:05}-of-{total:05}.{suffix}", count(&all[..=position])),
        _ => default?.into(),
    })
}

/// `Some` if the media type says that the layer is a tar archive, with its compression if it has any.
fn tar_type(layer: &Descriptor) -> Option<Option<Compression>> {
    match layer.media_type.rsplit_once(".tar")?.1 {
        "" => Some(None),
        "+gzip" | ".gzip" => Some(Some(Compression::Gzip)),
        "+zstd" | ".zstd" => Some(Some(Compression::Zstd)),
        _ => None,
    }
}
