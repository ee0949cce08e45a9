//! `--source_model`: downloads a model into the repository, and writes its graph there.

use std::path::{Path, PathBuf};

use weightlift::internal::refuse_url;
use weightlift::{Checkpoint, Error, ErrorCode, LoadOptions, OpenOptions, Result};

use super::flags::invalid;
use super::graph::Servable;
use super::{OvmsFlags, absolute};
use crate::spec::name_problem;
use crate::{env, log};

/// The folder of the repository, as it was given.
pub(super) fn path(flags: &OvmsFlags) -> Result<PathBuf> {
    let given = flags.model_repository_path.clone().or(env::text("OVMS_MODEL_REPOSITORY_PATH").map(Into::into));
    given.ok_or_else(|| invalid("the models have no folder", "give --model_repository_path"))
}

/// Downloads the model unless it is there already. Also returns the text of a graph made from the flags, if that is to
/// be used in place of the graph in the model's folder.
pub(super) async fn pull(source: &str, flags: &OvmsFlags) -> Result<(Servable, Option<String>)> {
    let source = source.trim();
    let repository = path(flags)?;
    refuse_url("the repository to download into", &repository)?;
    let draft = flags.graph.draft_source_model.as_deref().map(str::trim);
    let names = [Some(source), draft, flags.gguf_filename.as_deref()].into_iter().flatten();
    if let Some((name, problem)) = names.into_iter().find_map(|name| Some((name, name_problem(name)?))) {
        return Err(invalid(format!("`{name}` {problem}"), "give a Hub id, such as OpenVINO/Qwen3-8B-int4-ov"));
    }

    let servable =
        Servable::new(flags.model_name.as_deref().unwrap_or(source), absolute(&repository).join(source), None);
    let folder = servable.base();
    let file = flags.gguf_filename.as_deref();
    let models_path = file.map_or("./".into(), |file| format!("./{}", file.rsplit('/').next().unwrap_or(file)));
    let draft_folder = draft.map(|draft| draft.replace('/', "-"));
    let graph = flags.graph.render(&models_path, draft_folder.as_deref())?;
    // The graph is written last, so a download that was cut short has none, and is resumed.
    let is_downloaded =
        servable.graph_file().is_some() && folder.join(&models_path).exists() && !flags.overwrite_models;
    if !is_downloaded {
        download(source, file, folder, flags.overwrite_models).await?;
    }
    if let Some((draft, inside)) = draft.zip(draft_folder).filter(|(_, it)| !is_downloaded || !folder.join(it).exists())
    {
        download(draft, None, &folder.join(inside), flags.overwrite_models).await?;
    }
    if servable.graph_file().is_none() || flags.overwrite_models {
        crate::compat::write_atomically(&folder.join("graph.pbtxt"), &graph)?;
        return Ok((servable, None));
    }
    // The graph that is there may have been edited, or be OVMS's own.
    let flags_describe_graph = flags.graph != Default::default() || file.is_some();
    if flags_describe_graph {
        log::warn(source, "its graph.pbtxt is left as it is; --overwrite_models writes the flags into it");
    }
    Ok((servable, flags_describe_graph.then_some(graph)))
}

async fn download(source: &str, file: Option<&str>, folder: &Path, overwrite: bool) -> Result<()> {
    log::info(source, format!("downloading into {}", folder.display()));
    let mut options = OpenOptions::default();
    options.file = file.map(String::from);
    options.format = file.is_none().then(|| "openvino".into());
    let opened = Checkpoint::open_async(format!("hf://{source}"), &options).await.map_err(|error| {
        let hint =
            "give a model in OpenVINO's format, or --gguf_filename; `optimum-cli export openvino` converts others";
        if error.code() == ErrorCode::NoWeights { Error::new(error.code(), error.message(), hint) } else { error }
    })?;
    let pulled = opened.pull(folder, overwrite, &LoadOptions::default()).await;
    let reworded = |error: Error| {
        Error::new(error.code(), error.message(), error.hint().replace("--overwrite", "--overwrite_models"))
    };
    pulled.map(drop).map_err(reworded)
}
