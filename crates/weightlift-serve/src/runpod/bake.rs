//! `weightlift runpod bake`: puts a model into an image.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::Serialize;
use weightlift::internal::{PullOptions, printable};
use weightlift::{Checkpoint, Error, ErrorCode, LoadOptions, OpenOptions, Result};

use super::layers::{Layers, baked_path};
use crate::config::default_name;

/// The contents of the baked file.
#[derive(Serialize)]
pub struct Baked(BTreeMap<&'static str, String>);

pub(super) async fn bake(root: &Path) -> Result<Baked> {
    let mut layers = Layers::default();
    layers.environment();
    let mut take = |name| layers.variables.take(name).map(|given| given.value);
    let missing = || Error::new(ErrorCode::BadConfig, "MODEL_NAME is not set", "set it to the model to bake");
    let (model, revision, token) = (take("MODEL").ok_or_else(missing)?, take("REVISION"), take("HF_TOKEN"));
    let (tokenizer, tokenizer_revision) = (take("TOKENIZER"), take("TOKENIZER_REVISION"));

    let pull = async |source: &str, revision: Option<String>, kind: &str| {
        let (mut options, weights) = (OpenOptions::default(), kind == "models");
        let source = super::model::here(source);
        (options.revision, options.weightless) = (revision, !weights);
        let token = token.clone().filter(|_| super::model::is_on_hub(&source));
        options.storage_options.extend(token.map(|token| ("token".into(), token)));
        // Named as in the Hub's cache, which tells a worker what clients call the model.
        let folder =
            crate::config::resolve_path(&format!("{kind}--{}", default_name(&source).replace('/', "--")), root);
        let folder = std::path::absolute(&folder).unwrap_or(folder);
        let (opened, how) =
            (Checkpoint::open_async(&source, &options).await?, PullOptions { weights, ..PullOptions::careful(false) });
        if opened.pull(&folder, how, &LoadOptions::default()).await?.files.is_empty() {
            let message = format!("{} has no tokenizer", crate::secrets::hide_in_urls(&source));
            return Err(Error::new(ErrorCode::NotFound, message, "check TOKENIZER_NAME"));
        }
        Ok(folder.to_string_lossy().into_owned())
    };
    let folder = pull(&model, revision.clone(), "models").await?;
    let own = |name: &String| *name == model && (tokenizer_revision.is_none() || tokenizer_revision == revision);
    let tokenizer = match tokenizer.unwrap_or(model.clone()) {
        name if own(&name) => folder.clone(),
        name => pull(&name, tokenizer_revision.clone(), "tokenizers").await?,
    };
    let quantization = take("QUANTIZATION").map(|name| ("QUANTIZATION", name));
    Ok(Baked([("MODEL_NAME", folder), ("TOKENIZER_NAME", tokenizer)].into_iter().chain(quantization).collect()))
}

impl Baked {
    pub(super) fn file(&self) -> String {
        serde_json::to_string_pretty(&self.0).unwrap_or_default() + "\n"
    }
}

impl fmt::Display for Baked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "wrote {}", printable(&baked_path().to_string_lossy()))?;
        self.0.iter().try_for_each(|(name, value)| writeln!(f, "  {name}={}", printable(value)))
    }
}
