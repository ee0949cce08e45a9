//! What the model manager tells the loader inside an engine, apart from the engine's arguments.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::options::{ManifestUse, OpenOptions};
use crate::base::env;
use crate::store::manifest::Manifest;

/// How to open one source. No part of the stable interface.
///
/// It travels in an environment variable, which reaches all of an engine's processes. Arguments would be logged, and
/// this may hold secrets.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    /// The source, exactly as the loader will be given it. Any other is opened as usual.
    pub source: String,
    /// Those that the loader's caller gives override these.
    pub storage_options: BTreeMap<String, String>,
    /// The manifest of the version to open.
    pub manifest: Option<PathBuf>,
    /// Whether the store must not be asked.
    pub offline: bool,
}

impl Handover {
    /// The variable that holds it as JSON.
    pub const VARIABLE: &str = env::HANDOVER.0;

    /// Returns `options` with what this process was told about `source`, if anything.
    pub(crate) fn apply(source: &OsStr, options: &OpenOptions) -> OpenOptions {
        let mut options = options.clone();
        let handover = env::HANDOVER.text().and_then(|text| serde_json::from_str::<Self>(&text).ok());
        let Some(handover) = handover.filter(|handover| source == &*handover.source) else { return options };
        let given = std::mem::replace(&mut options.storage_options, handover.storage_options);
        options.storage_options.extend(given);
        // A rank on another machine finds no manifest, and opens the source itself.
        let text = handover.manifest.and_then(|path| std::fs::read_to_string(path).ok());
        if let Some(manifest) = text.as_deref().and_then(Manifest::from_text) {
            options.manifest = ManifestUse::Replay { manifest: Arc::new(manifest), offline: handover.offline };
        }
        options
    }
}
