//! `weightlift runpod bake`: copies a model into a container image while that is being built.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::Serialize;
use weightlift::internal::{SourceFiles, is_on_hub, printable};
use weightlift::{Checkpoint, Error, ErrorCode, LoadOptions, OpenOptions, Result};

use super::layers::{Layers, baked_path};
use crate::config::{default_name, resolve_argument};

/// The settings that point a worker to the baked copy. They are saved in a file that the worker reads at its start.
#[derive(Serialize)]
pub struct Baked(BTreeMap<&'static str, String>);

pub(super) async fn bake(root: &Path) -> Result<Baked> {
    let mut layers = Layers::default();
    layers.add_environment();
    let mut take = |name| layers.variables.take(name).map(|setting| setting.value);
    let missing = || Error::new(ErrorCode::BadConfig, "MODEL_NAME is not set", "set it to the model to bake");
    let model = take("MODEL").ok_or_else(missing)?;
    let revision = take("REVISION");
    let token = take("HF_TOKEN");
    let tokenizer = take("TOKENIZER");
    let tokenizer_revision = take("TOKENIZER_REVISION");

    let pull = async |source: &str, revision: Option<String>, kind: &str| {
        let mut options = OpenOptions::default();
        let source = resolve_argument(source);
        options.revision = revision;
        let token = token.clone().filter(|_| is_on_hub(source.as_ref()));
        options.storage_options.extend(token.map(|token| ("token".into(), token)));
        // The folder is named as in the Hub's cache, so that a worker can tell the model's id from it.
        let folder =
            crate::config::resolve_path(&format!("{kind}--{}", default_name(&source).replace('/', "--")), root);
        let folder = std::path::absolute(&folder).unwrap_or(folder);
        let defaults = LoadOptions::default();
        let pulled = if kind == "models" {
            Checkpoint::open_async(&source, &options).await?.pull(&folder, false, &defaults).await?
        } else {
            SourceFiles::without_weights(&source, &options).await?.pull_small_files(&folder, false, &defaults).await?
        };
        if pulled.files.is_empty() {
            let message = format!("{} has no tokenizer", crate::secrets::hide_in_urls(&source));
            return Err(Error::new(ErrorCode::NotFound, message, "check TOKENIZER_NAME"));
        }
        Ok(folder.to_string_lossy().into_owned())
    };
    let folder = pull(&model, revision.clone(), "models").await?;
    let is_models_own =
        |name: &String| *name == model && (tokenizer_revision.is_none() || tokenizer_revision == revision);
    let tokenizer = match tokenizer.unwrap_or(model.clone()) {
        name if is_models_own(&name) => folder.clone(),
        name => pull(&name, tokenizer_revision.clone(), "tokenizers").await?,
    };
    let quantization = take("QUANTIZATION").map(|name| ("QUANTIZATION", name));
    Ok(Baked([("MODEL_NAME", folder), ("TOKENIZER_NAME", tokenizer)].into_iter().chain(quantization).collect()))
}

impl Baked {
    pub(super) fn to_json(&self) -> String {
        serde_json::to_string_pretty(&self.0).unwrap_or_default() + "\n"
    }
}

impl fmt::Display for Baked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "wrote {}", printable(&baked_path().to_string_lossy()))?;
        self.0.iter().try_for_each(|(name, value)| writeln!(f, "  {name}={}", printable(value)))
    }
}
