//! Chooses one set of weight files from a listing and a few small files, with a reason for every file.
//!
//! It does no I/O: it names the facts that it lacks, and is called again once they are known.

mod catalog;
mod choice;
mod companions;
mod components;
mod folder;
mod index;
mod known;
mod names;
mod quant;
mod record;
mod sets;
mod survey;
mod trainers;

use std::sync::Arc;

pub(crate) use catalog::Catalog;
pub(crate) use choice::Choice;
pub(crate) use companions::{
    OTHER_LIBRARIES_STEMS, USUAL_COMPANIONS, USUAL_STEMS, has_standard_stem, is_index, is_loaded_by_default,
    is_self_contained,
};
pub(crate) use components::{Component, PIPELINE_INDEX};
pub(crate) use index::Index;
pub use index::parse_config;
pub(crate) use known::{Fact, Folder, FolderListing, Need, SourceFacts};
pub(crate) use names::CONTROL_SUFFIXES;
use names::Kind;
pub use record::FileInfo;
use survey::{FolderSurvey, WeightSet};

use crate::base::error::{Error, ErrorCode, Warning};
use crate::base::text::{decode_text, shown};
use crate::format::{Format, openvino};
use crate::store::{self, Object};

/// Why `resolve` stopped without a result.
pub(crate) enum Unresolved {
    /// The caller must fetch these, add them to the [`SourceFacts`], and call again.
    Need(Vec<Need>),
    Fail(Error),
}

impl From<Error> for Unresolved {
    fn from(error: Error) -> Self {
        Self::Fail(error)
    }
}

/// The result of a step that may lack facts, or fail.
type Resolved<T> = Result<T, Unresolved>;

/// A file of tensors that is chosen, or is likely to be.
#[derive(Clone)]
pub(crate) struct WeightFile {
    /// Its path from the source's folder.
    pub(crate) name: String,
    pub(crate) object: Arc<Object>,
    /// `None` if neither its name nor the options give its format.
    pub(crate) format: Option<Format>,
    /// Whether it is loaded beside the model's own files because of the option `extras`.
    pub(crate) extra: bool,
}

/// The chosen weight files, and the reason that each file in the folder was chosen or skipped.
#[derive(Default)]
pub(crate) struct Resolution {
    /// The folder's URL, for messages.
    pub(crate) url: String,
    pub(crate) chosen: Vec<WeightFile>,
    /// The name and contents of the index that maps tensors to the chosen files.
    index: Option<(String, Arc<Index>)>,
    /// Every file that was considered, chosen or not.
    files: Vec<FileInfo>,
    warnings: Vec<Warning>,
    /// Whether config.json says that `lm_head.weight` is not tied to the embeddings.
    has_untied_head: bool,
    /// Whether the same files would be chosen whatever other files the source had.
    is_conclusive: bool,
    /// The components of a model that was opened with all of them.
    pub(crate) components: Vec<Component>,
    /// One for each of those that has weights. `chosen` then has the files of all, in the same order.
    parts: Vec<Resolution>,
}

impl Resolution {
    /// The name of the index that maps tensors to the chosen files.
    pub(crate) fn index_name(&self) -> Option<&str> {
        self.index.as_ref().map(|(name, _)| name.as_str())
    }
}

/// Whether a weight file's name says that it was saved for one rank.
pub(crate) fn is_for_one_rank(name: &str) -> bool {
    matches!(names::parse(name), Kind::Weights(names::ParsedName { role: names::FileRole::Rank { .. }, .. }))
}

/// Chooses the weight files for the file or folder at `path`. In a folder, it looks in `subfolder`.
pub(crate) fn resolve(known: &SourceFacts, path: &str, subfolder: &str, choice: &Choice) -> Resolved<Resolution> {
    let could_be_file = subfolder.is_empty() && !path.is_empty();
    let looks_like_file = matches!(names::parse(store::split(path).1), Kind::Weights(_) | Kind::Index(_));
    if could_be_file
        && looks_like_file
        && let Some(object) = known.file(path)?
    {
        return given_file(known, object, choice);
    }
    let root = match &choice.revision {
        Some(_) => snapshot(known, path, choice)?.ok_or_else(|| {
            let message = format!("`revision` is given, but {} is not on the Hub or in its cache", known.url(path));
            Error::invalid(message, "leave `revision` out")
        })?,
        None if store::split(&known.url(path)).1.starts_with("models--") || subfolder.is_empty() => {
            snapshot(known, path, choice)?.unwrap_or_else(|| path.into())
        }
        None => path.into(),
    };
    let folder = store::join(&root, subfolder);
    if choice.format == Some(Format::OpenVino) {
        return openvino_weights(known, &folder);
    }
    if choice.components
        && let Some(whole) = components::resolve(known, &folder, choice)?
    {
        return Ok(whole);
    }
    if let Some(survey) = FolderSurvey::of(known, &folder, choice)? {
        return folder::resolve(survey, choice);
    }
    match if could_be_file { known.file(path)? } else { None } {
        Some(object) => given_file(known, object, choice),
        None => Err(known.why_absent(&folder).into()),
    }
}

/// Resolves a source that names a file.
///
/// A weight file is used as given. An index, or one GGUF split, selects the whole set that it belongs to.
fn given_file(known: &SourceFacts, object: Arc<Object>, choice: &Choice) -> Resolved<Resolution> {
    let (folder, name) = store::split(&object.path);
    let url = known.url(&object.path);
    if let Some(whole) = names::whole_of(name).filter(|_| choice.format.is_none()) {
        let message = format!("{url} is one part of {}, which was cut in pieces", shown(whole));
        return Err(Error::new(ErrorCode::Unsupported, message, survey::join_hint(whole)).into());
    }
    if let Some(layout @ trainers::TrainerLayout::Dcp) = trainers::layout_of(name) {
        let message = format!("{url} belongs to {}", layout.description());
        return Err(Error::new(ErrorCode::Unsupported, message, layout.hint()).into());
    }
    let mut survey = FolderSurvey::empty(known, folder);
    survey.add(Arc::clone(&object));
    let set = sets::named(&survey, name, choice.format)?;
    Ok(survey.conclude(set, "given as the source", true))
}

fn openvino_weights(known: &SourceFacts, folder: &str) -> Resolved<Resolution> {
    let find = |name| known.file(&store::join(folder, name));
    let found = match find(openvino::WEIGHTS)? {
        None if find(openvino::PLAIN_GRAPH)?.is_some() => {
            find(openvino::PLAIN_WEIGHTS)?.map(|object| (openvino::PLAIN_WEIGHTS, object))
        }
        found => found.map(|object| (openvino::WEIGHTS, object)),
    };
    let Some((name, object)) = found else {
        let message = format!("{} has no {}", known.url(folder), openvino::WEIGHTS);
        return Err(Error::new(ErrorCode::NoWeights, message, "export the model with optimum-cli").into());
    };
    let file = WeightFile { name: name.into(), object, format: Some(Format::OpenVino), extra: false };
    let set = WeightSet { files: vec![file], ..Default::default() };
    Ok(FolderSurvey::empty(known, folder).conclude(set, "the weights of an OpenVINO model", true))
}

/// The path of the snapshot for the chosen revision, if `path` is a repository's folder in the Hub's cache.
fn snapshot(known: &SourceFacts, path: &str, choice: &Choice) -> Resolved<Option<String>> {
    let Folder::Listed(FolderListing { folders, .. }) = known.folder(path)? else { return Ok(None) };
    let has = |name| folders.contains(&store::join(path, name));
    if !has("snapshots") || !(has("refs") || has("blobs")) {
        return Ok(None);
    }
    let revision = crate::store::source::clean_path(choice.revision.as_deref().unwrap_or("main"))?;
    let commit = match known.file(&store::join(path, &format!("refs/{revision}")))? {
        Some(reference) => decode_text(known.text(&reference)?).unwrap_or_default().trim().to_owned(),
        None => revision.clone(),
    };
    let snapshot = store::join(path, &format!("snapshots/{commit}"));
    let Folder::Listed(FolderListing { folders: snapshots, .. }) = known.folder(&store::join(path, "snapshots"))?
    else {
        return Ok(None);
    };
    if snapshots.contains(&snapshot) {
        return Ok(Some(snapshot));
    }
    let message = format!("the cache folder {} has no snapshot for `{}`", known.url(path), shown(&revision));
    let commits = snapshots.iter().map(|path| store::split(path).1);
    let hint = format!("set `revision` to one of {}", crate::base::text::abridged_list(commits));
    Err(Error::new(ErrorCode::NotFound, message, hint).into())
}
