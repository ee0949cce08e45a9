//! Describes a model's files as a CNCF ModelPack artifact with raw layers.
//!
//! Nothing here depends on the time or the destination, so the same files always give the same digest.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::layers::{Blob, NAME_ANNOTATIONS};
use crate::format::has_weights_suffix;

pub(super) const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// The text of the artifact's config blob.
pub(crate) fn config(files: &BTreeMap<String, Blob>) -> String {
    let formats = [(".safetensors", "safetensors"), (".gguf", "gguf"), (".bin", "pt"), (".pt", "pt")];
    let format = formats.iter().find(|(suffix, _)| files.keys().any(|name| name.ends_with(suffix)));
    let digests: Vec<_> = files.values().map(|blob| format!("sha256:{}", blob.sha256)).collect();
    let config = format.map_or(json!({}), |(_, format)| json!({ "format": format }));
    json!({ "descriptor": {}, "config": config, "modelfs": { "type": "layers", "diffIds": digests } }).to_string()
}

/// The text of the artifact's manifest.
pub(crate) fn manifest(files: &BTreeMap<String, Blob>, config: &Blob) -> String {
    let layer = |(name, blob): (&String, &Blob)| {
        let kind = match name {
            _ if has_weights_suffix(name) => "weight",
            _ if name.ends_with(".py") => "code",
            _ => "weight.config",
        };
        let mut layer = descriptor(&format!("application/vnd.cncf.model.{kind}.v1.raw"), blob);
        // With oras's name for the file too, `oras pull` gives a folder that any loader reads.
        let [modelpack, _, oras] = NAME_ANNOTATIONS;
        layer["annotations"] = json!({ modelpack: name, oras: name });
        layer
    };
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "artifactType": "application/vnd.cncf.model.manifest.v1+json",
        "config": descriptor("application/vnd.cncf.model.config.v1+json", config),
        "layers": files.iter().map(layer).collect::<Vec<_>>(),
    });
    manifest.to_string()
}

fn descriptor(media_type: &str, blob: &Blob) -> Value {
    json!({ "mediaType": media_type, "digest": format!("sha256:{}", blob.sha256), "size": blob.size })
}
