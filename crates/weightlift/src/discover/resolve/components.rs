//! Chooses the weights of a model whose components each have a folder: a diffusers pipeline, or a
//! sentence-transformers model with no weights at its top.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::known::all;
use super::survey::FolderSurvey;
use super::{Choice, Folder, Index, Resolution, Resolved, SourceFacts, folder, parse_config};
use crate::base::error::{Error, ErrorCode, Warning};
use crate::base::text::abridged_list;
use crate::store::{self, normalize_relative_path};

/// The file in which diffusers lists a pipeline's components.
pub(crate) const PIPELINE_INDEX: &str = "model_index.json";
/// The size limit for a list of components. A web server may answer any name with a large file.
const MAX_LIST_BYTES: u64 = 1 << 20;
const MAX_COMPONENTS: usize = 64;
/// Words in the class names of components that have no weights, although they may have a config.json.
const WEIGHTLESS_CLASSES: [&str; 5] = ["Tokenizer", "Processor", "FeatureExtractor", "Scheduler", "Guid"];

/// The folder of one component.
#[derive(Clone)]
pub(crate) struct Component {
    /// Its path from the model's folder.
    pub(crate) folder: String,
    /// The path of its weights' index, from the model's folder.
    pub(crate) index: Option<String>,
}

/// Each component's folder, with whether a config.json there calls for weights.
type Listed = BTreeMap<String, bool>;

/// Chooses the weights of every component. It returns `None` unless the model in `folder` is made of such.
pub(super) fn resolve(known: &SourceFacts, folder: &str, choice: &Choice) -> Resolved<Option<Resolution>> {
    known.folder(folder)?;
    let lists = all([PIPELINE_INDEX, "modules.json"].map(|name| read_list(known, folder, name)))?;
    let is_pipeline = lists[0].is_object();
    let listed = if is_pipeline { of_pipeline(&lists[0]) } else { of_modules(known, folder, &lists[1], choice)? };
    if listed.len() > MAX_COMPONENTS {
        let message = format!("{} names more components than the limit of {MAX_COMPONENTS}", known.url(folder));
        return Err(Error::new(ErrorCode::TooLarge, message, "take them one at a time with `subfolder`").into());
    }
    let surveys = all(listed.keys().map(|name| FolderSurvey::of(known, &store::join(folder, name), choice)))?;
    let families = || surveys.iter().flatten().flat_map(|survey| survey.families.keys());
    if !families().any(|family| choice.allows_format(family)) {
        return Ok(None);
    }

    // As in diffusers, a variant applies to the components that have it. It is an error only if none has.
    let is_variant_present = families().any(|family| choice.allows(family));
    let plain = Choice { variant: None, ..choice.clone() };
    let is_listed = matches!(known.folder(folder)?, Folder::Listed(_));
    let mut absent = Vec::new();
    let mut parts = Vec::new();
    for ((name, needs_weights), survey) in listed.iter().zip(surveys) {
        match survey {
            Some(survey) if !survey.families.is_empty() || (*needs_weights && survey.file("config.json").is_some()) => {
                let takes_variant = !is_variant_present || survey.families.keys().any(|family| choice.allows(family));
                let part = folder::resolve(survey, if takes_variant { choice } else { &plain });
                parts.push(part.map(|part| (name, within(name, part))));
            }
            // Without a listing, only a component with weights has files whose absence can be seen.
            None if is_pipeline && (is_listed || *needs_weights) => absent.push(name),
            _ => {}
        }
    }
    let parts = all(parts)?;

    let mut whole = Resolution { url: known.url(folder), ..Resolution::default() };
    for name in listed.keys() {
        let index = parts.iter().find(|(own, _)| *own == name).and_then(|(_, part)| part.index_name());
        whole.components.push(Component { folder: name.clone(), index: index.map(String::from) });
    }
    if !absent.is_empty() {
        let message =
            format!("{} has no folder for {}, which {PIPELINE_INDEX} names", whole.url, abridged_list(absent));
        whole.warnings.push(Warning::new("missing_component", message));
    }
    whole.parts = parts.into_iter().map(|(_, part)| part).collect();
    whole.chosen = whole.parts.iter().flat_map(|part| part.chosen.clone()).collect();
    Ok(Some(whole))
}

/// The JSON in a small file. It is null for one that is absent or invalid, which is left for its library to report.
fn read_list(known: &SourceFacts, folder: &str, name: &str) -> Resolved<Value> {
    let Some(file) = known.file(&store::join(folder, name))?.filter(|file| file.size <= MAX_LIST_BYTES) else {
        return Ok(Value::Null);
    };
    Ok(parse_config(known.text(&file)?).unwrap_or_default())
}

/// The components in a pipeline's index, where each is written `"folder": ["library", "Class"]`.
fn of_pipeline(index: &Value) -> Listed {
    let entries = index.as_object().into_iter().flatten().filter(|(name, _)| !name.starts_with('_'));
    let component = |(name, value): (&String, &Value)| {
        let [Value::String(_), Value::String(class)] = &value.as_array()?[..] else { return None };
        Some((normalize_relative_path(name)?, !WEIGHTLESS_CLASSES.iter().any(|word| class.contains(word))))
    };
    entries.filter_map(component).collect()
}

/// The modules of a sentence-transformers model. There are none if its top has weights, which then are the model's.
fn of_modules(known: &SourceFacts, folder: &str, modules: &Value, choice: &Choice) -> Resolved<Listed> {
    let Some(modules) = modules.as_array() else { return Ok(Listed::new()) };
    if FolderSurvey::of(known, folder, choice)?.is_some_and(|top| !top.families.is_empty()) {
        return Ok(Listed::new());
    }
    // A `Router` lists its own modules' folders as the keys of `types`.
    let router = read_list(known, folder, "router_config.json")?;
    let routed = router["types"].as_object().into_iter().flatten().map(|(name, _)| name.as_str());
    let paths = modules.iter().filter_map(|module| module["path"].as_str()).chain(routed);
    Ok(paths.filter_map(normalize_relative_path).map(|name| (name, false)).collect())
}

/// Renames a component's files by their paths from the model's folder.
fn within(folder: &str, mut part: Resolution) -> Resolution {
    let path = |name: &String| store::join(folder, name);
    part.chosen.iter_mut().for_each(|file| file.name = path(&file.name));
    part.files.iter_mut().for_each(|file| file.name = format!("{folder}/{}", file.name));
    part.index = part.index.map(|(name, index)| {
        let index = Index { files: index.files.iter().map(path).collect(), tensors: index.tensors.clone() };
        (path(&name), Arc::new(index))
    });
    part
}
