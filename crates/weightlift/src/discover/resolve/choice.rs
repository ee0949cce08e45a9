//! Validates the options that say which files to load.

use super::names::{Family, VariantMatch};
use crate::base::error::{Error, Result};
use crate::base::text::shown;
use crate::format::Format;
use crate::request::options::OpenOptions;
use crate::request::shard::Shard;

/// The [`OpenOptions`] that affect which files are chosen, after validation.
#[derive(Clone)]
pub(crate) struct Choice {
    pub(super) revision: Option<String>,
    /// The folder that the caller has already gone into, for hints.
    pub(super) subfolder: String,
    pub(super) variant: Option<String>,
    pub(super) format: Option<Format>,
    /// Whether the format `mistral` was asked for, which allows only safetensors files named `consolidated`.
    pub(super) mistral: bool,
    pub(super) extras: bool,
    pub(super) shard: Option<Shard>,
    pub(super) components: bool,
}

impl Choice {
    pub(crate) fn new(options: &OpenOptions) -> Result<Self> {
        let text = |option: &Option<String>| {
            option.as_deref().map(str::trim).filter(|text| !text.is_empty()).map(String::from)
        };
        let name = text(&options.format).map(|name| name.to_ascii_lowercase());
        let format = match name.as_deref() {
            None => None,
            Some("safetensors" | "mistral") => Some(Format::Safetensors),
            Some("pytorch") => Some(Format::Pytorch),
            Some("tensorizer") => Some(Format::Tensorizer),
            Some("gguf") => Some(Format::Gguf),
            // Only the model manager uses this one. It is no part of the stable interface.
            Some("openvino") => Some(Format::OpenVino),
            Some(other) => {
                let hint = "write safetensors, mistral, pytorch, tensorizer or gguf";
                return Err(Error::invalid(format!("`{}` is not a format", shown(other)), hint));
            }
        };
        Ok(Self {
            revision: text(&options.revision),
            subfolder: text(&options.subfolder).unwrap_or_default().trim_matches('/').into(),
            variant: text(&options.variant),
            format,
            mistral: name.as_deref() == Some("mistral"),
            extras: options.extras,
            shard: options.shard.clone(),
            components: options.components,
        })
    }

    pub(super) fn allows_format(&self, family: &Family) -> bool {
        self.format.is_none_or(|format| format == family.format) && (!self.mistral || family.stem == "consolidated")
    }

    /// Whether the family has both the format and the variant that were asked for.
    pub(super) fn allows(&self, family: &Family) -> bool {
        self.allows_format(family) && (self.variant.is_none() || self.match_variant(family).is_some())
    }

    /// How the family fits the variant, or `None` if it does not or none was asked for.
    pub(super) fn match_variant(&self, family: &Family) -> Option<VariantMatch> {
        family.match_variant(self.variant.as_ref()?)
    }
}
