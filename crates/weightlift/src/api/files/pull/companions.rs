//! The files that an engine needs beside the weights: config, tokenizer, chat template and the model's own code.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::projector;
use super::references::{self, References};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::runtime::blocking;
use crate::discover::open::{Origin, sidecars};
use crate::discover::resolve::{CONTROL_SUFFIXES, PIPELINE_INDEX, USUAL_COMPANIONS};
use crate::fetch::transfer::Transfer;
use crate::fetch::verify::{blocks, sums};
use crate::format::{Format, has_weights_suffix, openvino};
use crate::store::{self, Listing, Medium, Object};

/// The suffixes of companion files.
pub(super) const SUFFIXES: [&str; 8] = [".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".spm", ".codes"];
/// How the names of files that are left over from training start. Those are not copied.
const TRAINING_PREFIXES: [&str; 6] = ["trainer_", "train_", "training_", "eval_", "all_results", "requirements"];
/// The size limit for a companion file, several times that of the largest tokenizer. A larger file is taken to be data.
const MAX_COMPANION_BYTES: u64 = 256 << 20;
/// The names that are tried beside a GGUF model, where its folder cannot be listed.
const USUAL_PROJECTORS: [&str; 3] = ["mmproj-F16.gguf", "mmproj-BF16.gguf", "mmproj-model-f16.gguf"];
/// The names that are tried in a module's folder, where that cannot be listed.
const MODULE_FILES: [&str; 3] = ["config.json", "model.safetensors", "pytorch_model.bin"];
/// The names that are tried in a component's folder besides the usual ones, where that cannot be listed.
const COMPONENT_FILES: [&str; 2] = ["scheduler_config.json", "video_preprocessor_config.json"];
/// The folders of a repository that hold other copies of the model, or no part of it.
const NON_CODE_FOLDERS: [&str; 10] =
    ["original", "onnx", "openvino", "coreml", "runs", "logs", "wandb", "examples", "tests", "__pycache__"];
/// The limit on how many folders are listed, and on how many referenced files are looked up.
const MAX_FOLDERS: usize = 256;
/// How many levels of subfolders are listed.
const MAX_DEPTH: usize = 6;

/// What lies beside the weights, by name from the model's folder.
pub(crate) struct Companions {
    /// The files to copy, including the index of the chosen files.
    pub(crate) needed: BTreeMap<String, Arc<Object>>,
    /// The file or index that config.json names as the weights.
    pub(crate) configured_weights: Option<String>,
    /// The `mmproj` of a GGUF model.
    pub(crate) projector: Option<(String, Arc<Object>)>,
    /// The other files that were seen, and the folders that were not entered, which end with `/`.
    pub(crate) left_out: Vec<String>,
}

/// The files and folders that have been seen so far, by name from the model's folder.
struct SourceTree<'a> {
    transfer: &'a Arc<Transfer>,
    root: &'a str,
    files: BTreeMap<String, Arc<Object>>,
    /// Each folder's name, with whether it has been listed.
    folders: BTreeMap<String, bool>,
}

impl SourceTree<'_> {
    /// Lists these folders and adds their contents. Returns false if any of them cannot be listed.
    async fn list_folders(&mut self, folders: Vec<String>) -> Result<bool> {
        let paths: Vec<_> = folders.iter().map(|folder| store::join(self.root, folder)).collect();
        let listings = try_join_all(paths.iter().map(|path| list(self.transfer, path)).collect::<Vec<_>>()).await?;
        let is_listed = listings.iter().all(Option::is_some);
        self.folders.extend(folders.into_iter().map(|folder| (folder, true)));
        for Listing { files, folders, .. } in listings.into_iter().flatten() {
            self.add_listing(files.into_iter().map(Arc::new), &folders);
        }
        Ok(is_listed)
    }

    fn add_listing<'f>(
        &mut self,
        files: impl Iterator<Item = Arc<Object>>,
        folders: impl IntoIterator<Item = &'f String>,
    ) {
        files.for_each(|file| self.add(file));
        for folder in folders {
            self.folders.entry(self.name_of(folder)).or_insert(false);
        }
    }

    /// Lists the folders that are `wanted`, and in turn those of their subfolders that are too.
    async fn descend(&mut self, wanted: impl Fn(&str) -> bool) -> Result<()> {
        for _ in 0..MAX_DEPTH {
            let room = MAX_FOLDERS.saturating_sub(self.folders.values().filter(|&&is_listed| is_listed).count());
            let next = self.folders.iter().filter(|&(name, &is_listed)| !is_listed && wanted(name));
            let next: Vec<_> = next.map(|(name, _)| name.clone()).take(room).collect();
            if next.is_empty() {
                break;
            }
            self.list_folders(next).await?;
        }
        Ok(())
    }

    /// Adds whichever of these files exist.
    async fn probe(&mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let paths: Vec<_> = names.into_iter().map(|name| store::join(self.root, name.as_ref())).collect();
        let found = try_join_all(paths.iter().map(|path| self.transfer.probe(path)).collect::<Vec<_>>()).await?;
        found.into_iter().flatten().for_each(|file| self.add(Arc::new(file)));
        Ok(())
    }

    fn add(&mut self, file: Arc<Object>) {
        self.files.insert(self.name_of(&file.path), file);
    }

    fn name_of(&self, path: &str) -> String {
        path[self.root.len()..].trim_start_matches('/').to_owned()
    }

    fn projector(&self, model: &str) -> Option<(String, Arc<Object>)> {
        let name = projector::choose(model, self.files.keys().map(String::as_str))?;
        Some((name.to_owned(), Arc::clone(&self.files[name])))
    }

    /// Reads the configs that have been seen, and the files among `others`.
    async fn configs(&self, others: &[&str]) -> Result<BTreeMap<String, Vec<u8>>> {
        let is_wanted = |name: &str| references::is_config(name) || others.contains(&name);
        let configs = self.files.iter().filter(|(name, file)| is_wanted(name) && file.size <= 1 << 20);
        let (names, reads): (Vec<_>, Vec<_>) = configs.map(|(name, file)| (name, self.transfer.whole(file))).unzip();
        Ok(names.into_iter().cloned().zip(try_join_all(reads).await?).collect())
    }

    /// What the configs that have been seen refer to.
    async fn references(&self) -> Result<References> {
        let mut found = References::default();
        self.configs(&[]).await?.iter().for_each(|(name, text)| found.add(name, text));
        Ok(found)
    }
}

/// Reads those of `names` that lie beside the weights.
///
/// From a listing it also reads the configs that [`find`] begins with. That then takes them from the cache, so the two
/// together make no more round trips than it does alone.
pub(crate) async fn read_configs(
    transfer: &Arc<Transfer>,
    origin: &Origin,
    names: &[&str],
) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut tree = SourceTree { transfer, root: &origin.folder, files: BTreeMap::new(), folders: BTreeMap::new() };
    match &origin.listing {
        Some(listing) => listing.files.values().cloned().for_each(|file| tree.add(file)),
        None => tree.probe(names).await?,
    }
    tree.files.retain(|name, _| !origin.source_is_file || names.contains(&name.as_str()));
    let configs = tree.configs(names).await?;
    transfer.flush_cache().await;
    Ok(configs)
}

/// Finds the files beside the weights that an engine needs. It fails if a download of one of them has not
/// finished, or if an upload has begun since the weights were opened.
pub(crate) async fn find(transfer: &Arc<Transfer>, origin: &Origin) -> Result<Companions> {
    let is_openvino = origin.files.iter().any(|file| file.format == Some(Format::OpenVino));
    let own = origin.index.as_deref().into_iter().chain(openvino::COMPANIONS.into_iter().filter(|_| is_openvino));
    // These are tried where a folder cannot be listed. If the source names a file, only these and the files that they
    // refer to are taken from beside it.
    let lists = [PIPELINE_INDEX, "router_config.json"].into_iter().filter(|_| !origin.components.is_empty());
    let indexes = origin.components.iter().filter_map(|component| component.index.as_deref());
    let usual: BTreeSet<_> = own.chain(USUAL_COMPANIONS).chain(lists).chain(indexes).collect();
    let mut tree = SourceTree { transfer, root: &origin.folder, files: BTreeMap::new(), folders: BTreeMap::new() };
    let is_listed = match &origin.listing {
        Some(listing) => {
            tree.add_listing(listing.files.values().cloned(), &listing.folders);
            true
        }
        None => tree.list_folders(vec![String::new()]).await?,
    };
    let gguf = origin.files.first().filter(|file| file.format == Some(Format::Gguf));
    if !is_listed {
        tree.probe(usual.iter().chain(gguf.iter().flat_map(|_| &USUAL_PROJECTORS))).await?;
    }
    let mut projector = gguf.and_then(|model| tree.projector(&model.name));
    let mut seen: Vec<_> = tree.files.values().cloned().collect();
    let mut left_out = Vec::new();
    if let Some(model) = gguf.filter(|_| projector.is_none() && origin.root != origin.folder) {
        let (root, own) = store::split(&origin.folder);
        let mut above = SourceTree { transfer, root, files: BTreeMap::new(), folders: BTreeMap::new() };
        if !above.list_folders(vec![String::new()]).await? {
            above.probe(USUAL_PROJECTORS).await?;
        }
        // Quantisations that each have a folder share the projector above them. A folder with any other name may hold
        // another model.
        projector = above.projector(&model.name).filter(|_| projector::names_no_model(own));
        let is_left_out =
            |name: &&String| projector::is_projector(name) && projector.as_ref().is_none_or(|(own, _)| own != *name);
        left_out.extend(above.files.keys().filter(is_left_out).map(|name| format!("../{name}")));
        seen.extend(above.files.into_values());
    }
    // A listing of a bucket is of one moment. Elsewhere, the manifest has to be looked up after the other files.
    let manifest = match tree.files.get(blocks::NAME) {
        listed if is_listed && transfer.store.usual_medium() == Medium::Network => listed.cloned(),
        _ => transfer.stat_once(&store::join(&origin.folder, blocks::NAME)).await.ok().flatten().map(Arc::new),
    };
    if let Some(manifest) = manifest {
        origin.manifests.check_unchanged(transfer, &manifest).await?;
    }
    if origin.source_is_file {
        tree.files.retain(|name, _| usual.contains(name.as_str()));
    }

    let named = tree.references().await?;
    let is_component = |folder: &str| origin.components.iter().any(|component| component.folder == folder);
    let is_module = |folder: &str| {
        let (parent, own) = store::split(folder);
        named.has_folder(folder)
            || is_component(folder)
            || (!origin.source_is_file && is_part_of_model(folder))
            || (is_component(parent) && is_part_of_model(own))
    };
    let is_code = |folder: &str| {
        let is_other =
            |part: &str| NON_CODE_FOLDERS.contains(&part) || part.starts_with('.') || part.starts_with("checkpoint-");
        named.has_code && !origin.source_is_file && !folder.split('/').any(is_other)
    };
    tree.descend(|folder| is_module(folder) || is_code(folder) || named.leads_through(folder)).await?;
    if !is_listed || origin.source_is_file {
        let guessed = named
            .folders
            .iter()
            .filter(|_| !is_listed)
            .flat_map(|folder| MODULE_FILES.iter().map(move |name| store::join(folder, name)));
        let names = named.files.iter().cloned().chain(guessed).take(MAX_FOLDERS);
        tree.probe(names.collect::<Vec<_>>()).await?;
    }
    for component in origin.components.iter().filter(|_| !is_listed) {
        let names = USUAL_COMPANIONS.iter().chain(&COMPONENT_FILES).map(|name| store::join(&component.folder, name));
        tree.probe(names.collect::<Vec<_>>()).await?;
    }

    let has_code = |folder: &str| {
        let top = folder.split('/').next().unwrap_or(folder);
        tree.files.keys().any(|name| name.ends_with(".py") && name.split('/').next() == Some(top))
    };
    let is_needed = |name: &str, file: &Object| match store::split(name) {
        _ if usual.contains(name) || named.files.contains(name) => true,
        ("", _) => is_companion(file),
        // Its weights have been chosen already.
        (folder, _) if is_component(folder) => is_companion(file),
        (folder, own) if is_module(folder) => {
            // A module has weights of its own, often in both formats.
            let has_safetensors = tree.files.contains_key(&store::join(folder, "model.safetensors"));
            let is_weights = own.ends_with(".safetensors") || own.ends_with(".safetensors.index.json");
            is_companion(file) || is_weights || (own.starts_with("pytorch_model") && !has_safetensors)
        }
        (folder, _) => is_code(folder) && is_companion(file) && has_code(folder),
    };
    let mut found =
        Companions { needed: BTreeMap::new(), configured_weights: named.weights.clone(), projector, left_out };
    for (name, file) in &tree.files {
        // A copy gets a block manifest of its own, which lists just the files that it has.
        if store::split(name).1 == blocks::NAME {
            continue;
        }
        let is_taken = origin.files.iter().any(|weights| weights.object.path == file.path)
            || found.projector.as_ref().is_some_and(|(projector, _)| projector == name);
        if !is_taken && is_needed(name, file) {
            found.needed.insert(name.clone(), Arc::clone(file));
        } else if !is_taken && !name.starts_with('.') && name != sums::NAME {
            found.left_out.push(name.clone());
        }
    }
    let holds_weights = |folder: &str| origin.files.iter().any(|file| store::split(&file.name).0 == folder);
    let unseen = tree.folders.iter().filter(|&(name, &is_listed)| !is_listed && !name.starts_with('.'));
    found.left_out.extend(
        unseen.filter(|(name, _)| !origin.source_is_file && !holds_weights(name)).map(|(name, _)| format!("{name}/")),
    );

    let taken = || found.needed.values().chain(found.projector.iter().map(|(_, file)| file));
    if !is_listed {
        let weights = taken().filter(|file| has_weights_suffix(&file.path));
        let paths: Vec<_> = weights.map(|file| format!("{}.aria2", file.path)).collect();
        let controls = try_join_all(paths.iter().map(|path| transfer.probe(path)).collect::<Vec<_>>()).await?;
        seen.extend(controls.into_iter().flatten().map(Arc::new));
    }
    let paths: BTreeSet<_> =
        taken().flat_map(|file| CONTROL_SUFFIXES.map(|suffix| format!("{}{suffix}", file.path))).collect();
    let seen: BTreeMap<_, _> = seen.iter().chain(tree.files.values()).map(|file| (&file.path, file)).collect();
    let controls = paths.iter().filter_map(|path| seen.get(path).copied().cloned()).collect();
    sidecars::check_finished(transfer, controls).await?;
    Ok(found)
}

/// By path, the error for each of the model's files that looks half-downloaded.
///
/// Only the chosen weights' headers are read, so in the other `objects` any large hole counts.
pub(crate) async fn holes(origin: &Origin, objects: &[Arc<Object>]) -> Result<HashMap<String, Error>> {
    let is_beside = |object: &&Arc<Object>| origin.files.iter().all(|file| file.object.path != object.path);
    let beside: Vec<_> = objects.iter().filter(is_beside).cloned().collect();
    let mut holes = origin.holes.clone();
    blocking(move || {
        for object in beside {
            let hole = store::local::find_hole(&object, (0..object.size).step_by(1 << 20));
            holes.extend(hole.map(|error| (object.path.clone(), error)));
        }
        Ok(holes)
    })
    .await
}

/// Lists a folder. It returns `None` if the store has no listings or denies this one.
async fn list(transfer: &Transfer, folder: &str) -> Result<Option<Listing>> {
    match transfer.list(folder).await {
        Err(error) if error.code() == ErrorCode::AccessDenied => Ok(None),
        outcome => outcome,
    }
}

/// Whether a file's name and size suggest a config, a tokenizer, a template or code.
fn is_companion(file: &Object) -> bool {
    let name = store::split(&file.path).1.to_ascii_lowercase();
    let is_kind = SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) || name.starts_with("tokenizer.model.");
    let is_other = name.starts_with('.')
        || name.contains(".index.")
        || TRAINING_PREFIXES.iter().any(|start| name.starts_with(start));
    is_kind && !is_other && file.size <= MAX_COMPANION_BYTES
}

/// Whether a folder holds further chat templates, the model's own `generate`, or a numbered layer of a
/// sentence-transformers model (`1_Pooling`).
fn is_part_of_model(folder: &str) -> bool {
    matches!(folder, "additional_chat_templates" | "custom_generate")
        || folder.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok())
}
