//! Finds the classic models that OVMS's earlier graphs for embeddings and reranking run: a tokenizer, and the model.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use weightlift::{Error, ErrorCode, Result};

use super::options::OptionValues;
use crate::config::{read_text, resolve_path};

/// A classic model, as the config or a subconfig lists it.
#[derive(Clone, Deserialize)]
pub(super) struct ClassicModel {
    pub(super) name: String,
    /// Once it has been read, this is resolved.
    pub(super) base_path: Option<PathBuf>,
    pub(super) target_device: Option<String>,
    pub(super) plugin_config: Option<Value>,
    pub(super) model_version_policy: Option<Value>,
}

/// The models of a subconfig. A missing file has none, as in OVMS.
pub(super) fn read(path: &Path) -> Result<Vec<ClassicModel>> {
    #[derive(Deserialize)]
    struct Subconfig {
        model_config_list: Vec<Item>,
    }
    #[derive(Deserialize)]
    struct Item {
        config: ClassicModel,
    }
    if !path.is_file() {
        return Ok(Vec::new());
    }
    let file: Subconfig = serde_json::from_str(&read_text(path)?).map_err(|error| {
        let hint = "write strict JSON, as in {\"model_config_list\": [{\"config\": {\"name\": \"a\"}}]}";
        Error::new(ErrorCode::BadConfig, format!("{}: {error}", path.display()), hint)
    })?;
    let resolve = |Item { config }| {
        let given = config.base_path.as_deref().map(Path::to_string_lossy).unwrap_or_default().replace('\\', "/");
        let relative = if given.trim().is_empty() { config.name.trim() } else { given.trim() };
        ClassicModel { base_path: Some(resolve_path(relative, path.parent().unwrap_or(path))), ..config }
    };
    Ok(file.model_config_list.into_iter().map(resolve).collect())
}

impl ClassicModel {
    /// The model that a session node with these options names. `subconfig` is for messages.
    pub(super) fn of_session<'a>(session: &OptionValues, models: &'a [Self], subconfig: &Path) -> Result<&'a Self> {
        let name = session.get("servable_name").and_then(Value::as_str).unwrap_or_default();
        models.iter().find(|model| model.name.trim() == name).ok_or_else(|| {
            let message =
                format!("the graph runs `{name}`, which neither {} nor the config lists", subconfig.display());
            Error::new(ErrorCode::NotFound, message, "list it there, or export the model again")
        })
    }

    /// The folder of the version that the session names, or else of the latest that the model's policy allows.
    pub(super) fn version_folder(&self, session: &OptionValues) -> Result<PathBuf> {
        let base = self.base_path.clone().unwrap_or_default();
        let named = session.get("servable_version").and_then(|it| it.as_str()?.parse::<u64>().ok()).filter(|n| *n > 0);
        let allowed = self.model_version_policy.as_ref().and_then(|policy| policy["specific"]["versions"].as_array());
        let is_wanted = |version: &u64| {
            named.is_none_or(|named| named == *version) && allowed.is_none_or(|all| all.contains(&(*version).into()))
        };
        let entries = std::fs::read_dir(&base).into_iter().flatten().flatten();
        let versions = entries.filter_map(|it| Some((it.file_name().to_str()?.parse::<u64>().ok()?, it.path())));
        versions.filter(|(version, _)| is_wanted(version)).max().map(|(_, folder)| folder).ok_or_else(|| {
            let message = format!("{} has no folder for the version of `{}` to serve", base.display(), self.name);
            Error::new(ErrorCode::NotFound, message, "put the model in a local folder such as 1 there")
        })
    }
}

/// The graph of the tokenizer in a version's folder.
pub(super) fn tokenizer_file(folder: &Path) -> Result<PathBuf> {
    let mut candidates = ["model.xml", "openvino_tokenizer.xml"].into_iter().map(|name| folder.join(name));
    candidates.find(|path| path.is_file() && path.with_extension("bin").is_file()).ok_or_else(|| {
        let message = format!("{} has no model.xml with a model.bin", folder.display());
        Error::new(ErrorCode::NotFound, message, "export the tokenizer again with `convert_tokenizer`")
    })
}
