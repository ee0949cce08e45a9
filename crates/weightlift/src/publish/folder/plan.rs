//! Decides which files are uploaded, which are there already, and which must go. It changes nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::client::FolderClient;
use super::names;
use super::survey::Survey;
use crate::base::digest::short_digest;
use crate::base::error::{Error, Result, Warning};
use crate::base::text::{abridged_list, rows, shown};
use crate::discover::resolve::{
    PIPELINE_INDEX, USUAL_COMPANIONS, has_standard_stem, is_for_one_rank, is_loaded_by_default, is_self_contained,
};
use crate::fetch::verify::blocks::{self, BlockManifest, FileChecksums};
use crate::fetch::verify::sums;
use crate::publish::content::OutputFile;
use crate::publish::job::Job;
use crate::publish::parts;
use crate::store;

const FILES_AT_ONCE: usize = 16;
/// How much of two files is compared before either is read whole. Two fine-tunes differ almost everywhere.
const SAMPLE_BYTES: u64 = 64 << 10;
/// Ends the identity of an upload that replaces files. One that resumes it inherits the leave to do so.
const REPLACING: &str = "-replacing";

pub(super) struct Plan {
    pub(super) files: Vec<PlannedFile>,
    /// The files of the replaced model that the new one lacks.
    pub(super) removed: Vec<String>,
    /// Whether the files that are replaced must go before any new one appears, since readers could mix the two.
    pub(super) withdraws: bool,
    /// Whether the folder may hold a model that loads.
    pub(super) has_model: bool,
    /// Whether files that differ from the new ones may be replaced.
    pub(super) may_replace: bool,
    /// Starts with a digest that is the same for each attempt at the same upload.
    pub(super) identity: String,
    /// How many files may be read at once.
    pub(super) files_at_once: usize,
}

pub(super) struct PlannedFile {
    pub(super) file: OutputFile,
    /// Its checksums, if it is there already.
    pub(super) kept: Option<Arc<FileChecksums>>,
}

impl Plan {
    /// Fails, naming the files, if it would replace another model's without leave to.
    pub(super) async fn make(client: &FolderClient, survey: &Survey, files: Vec<OutputFile>) -> Result<Self> {
        if let Some(file) = files.iter().find(|file| survey.contents.folders.contains(&file.name)) {
            return Err(Error::invalid(format!("{} is a folder", client.url(&file.name)), "move it away"));
        }
        let versions: Vec<_> =
            files.iter().map(|file| file.sha256.clone().or_else(|| file.content.version())).collect();
        let described = files.iter().zip(&versions).map(|(file, version)| (&file.name, file.content.size(), version));
        let identity = short_digest(&serde_json::json!(described.collect::<Vec<_>>()).to_string());
        let resumed = survey.unfinished_writer().and_then(|writer| writer.strip_prefix(&identity));
        let resumes = resumed.is_some();
        // Whether the folder may hold what is left of another model.
        let continues_swap = survey.unfinished_writer().is_some() && resumed.is_none_or(|it| it.starts_with(REPLACING));
        // Without a version for each file, another model of the same shape would pass for this one.
        let may_replace = client.job.overwrite || (resumes && continues_swap && versions.iter().all(Option::is_some));
        if survey.unfinished_writer().is_some() && !resumes && !may_replace {
            return Err(Error::invalid(
                format!("an upload of another model to {} is unfinished", client.url("")),
                "wait for it if it is running, write to another folder, or give `overwrite` (--overwrite) to take over",
            ));
        }

        let files_at_once = if files.iter().any(|file| file.content.is_sequential()) { 1 } else { FILES_AT_ONCE };
        let comparisons = files
            .into_iter()
            .map(|file| async { Ok::<_, Error>(PlannedFile { kept: find_copy(client, survey, &file).await?, file }) });
        let files = stream::iter(comparisons.collect::<Vec<_>>()).buffered(files_at_once).try_collect().await?;
        let has_weights = survey.contents.files.keys().any(|name| names::is_weights(name));
        let has_model = survey.unfinished_writer().is_none() && has_weights;
        let mut plan =
            Self { files, removed: Vec::new(), withdraws: false, has_model, may_replace, identity, files_at_once };
        let takes_folder = plan.takes_folder(survey, continues_swap);
        let strangers = plan.find_stale(survey, &client.job, continues_swap, takes_folder);
        if !may_replace {
            plan.refuse_conflicts(client, survey, if takes_folder { &strangers } else { &[] })?;
        }
        if !strangers.is_empty() {
            let (names, folder) = (abridged_list(&strangers), client.url(""));
            let message =
                format!("{folder} also holds {names}, which an engine may load with the new weights, or instead");
            client.job.counters.warn(Warning::new("other_weights", message));
        }
        let replaces = plan.replaced(survey).count() + plan.removed.len() > 0;
        if replaces || continues_swap {
            plan.identity += REPLACING;
        }
        plan.withdraws = replaces && plan.written().count() + plan.removed.len() > 1;
        for PlannedFile { file, kept } in &mut plan.files {
            kept.take_if(|_| plan.withdraws && takes_folder && names::is_entry_point(&file.name));
        }
        Ok(plan)
    }

    /// The files that are to be uploaded.
    pub(super) fn written(&self) -> impl Iterator<Item = &OutputFile> {
        self.files.iter().filter(|planned| planned.kept.is_none()).map(|planned| &planned.file)
    }

    /// The names of the files that are there with other bytes.
    pub(super) fn replaced<'a>(&'a self, survey: &'a Survey) -> impl Iterator<Item = &'a String> {
        self.written().map(|file| &file.name).filter(|name| survey.file(name).is_some())
    }

    /// Whether the new model becomes the one that an engine finds in the folder, rather than one that lies beside it.
    fn takes_folder(&self, survey: &Survey, continues_swap: bool) -> bool {
        let mut ours = self.files.iter().map(|planned| &planned.file.name);
        ours.any(|name| names::is_weights(name) && !is_self_contained(name))
            // The weights that are there would otherwise get the new model's config or tokenizer.
            || self.replaced(survey).any(|name| !is_self_contained(name))
            || (continues_swap && survey.journal.pending.iter().any(|name| !is_self_contained(name)))
    }

    /// Fills in `removed`. It returns the weights that stay although an engine may load them, since nothing shows
    /// that they are part of the replaced model.
    fn find_stale(&mut self, survey: &Survey, job: &Job, continues_swap: bool, takes_folder: bool) -> Vec<String> {
        let ours: BTreeSet<_> = self.files.iter().map(|planned| planned.file.name.as_str()).collect();
        let changes_weights = continues_swap || self.written().any(|file| names::is_weights(&file.name));
        let has_ranks = ours.iter().any(|name| is_for_one_rank(name));
        let sets: BTreeSet<_> = ours.iter().map(|name| names::unsharded(name)).collect();
        let others = survey.contents.files.keys().filter(|name| !ours.contains(name.as_str()));
        let others: Vec<_> = others.filter(|name| !(has_ranks && is_for_one_rank(name))).collect();

        let mut removed = Vec::new();
        let mut strangers = Vec::new();
        let replaces_any = continues_swap || self.replaced(survey).next().is_some();
        // A model that only lies beside another may change the files that they share, and keep its own weights.
        let has_default_weights = ours.iter().any(|name| is_loaded_by_default(name));
        let has_rivals = changes_weights || (replaces_any && !has_default_weights);
        // Each of a pipeline's components is a model in a folder of its own.
        let weights = ours.iter().filter(|name| ours.contains(PIPELINE_INDEX) && names::is_weights(name));
        let components: BTreeSet<_> = weights.map(|name| store::split(name).0).collect();
        for &name in others.iter().filter(|name| has_rivals && names::is_weights(name)) {
            let (folder, own) = store::split(name);
            let in_model = if components.contains(folder) { own } else { name.as_str() };
            let is_rival = is_loaded_by_default(in_model);
            let is_known = has_standard_stem(in_model) || survey.published.contains(name);
            if (takes_folder && is_rival && is_known) || sets.contains(&names::unsharded(name)) {
                removed.push(name.clone());
            } else if is_rival {
                strangers.push(name.clone());
            }
        }
        // An engine would take the replaced model's template or tokenizer for this one's. So it would a file that has
        // left the source since the same weights were last pushed.
        let replaces = replaces_any || !removed.is_empty() || (job.overwrite && !changes_weights);
        if replaces && job.is_whole_model && takes_folder && names::CONFIGS.iter().any(|name| ours.contains(name)) {
            let is_companion = |name: &str| match name {
                _ if USUAL_COMPANIONS.contains(&name) => changes_weights || survey.published.contains(name),
                _ if is_loaded_by_default(name) || is_self_contained(name) => false,
                // Weights such as `ema.pt` are in the way only of a model that is no more the default than they are.
                _ if names::is_weights(name) && !name.contains('/') && has_default_weights => false,
                _ => survey.published.contains(name),
            };
            let companions = others.into_iter().filter(|name| is_companion(name) && !removed.contains(name));
            removed.extend(companions.cloned().collect::<Vec<_>>());
        }
        self.removed = removed;
        strangers
    }

    fn refuse_conflicts(&self, client: &FolderClient, survey: &Survey, strangers: &[String]) -> Result<()> {
        let mut conflicts: Vec<_> = self.replaced(survey).map(|name| (name.as_str(), "differs")).collect();
        conflicts.extend(self.removed.iter().map(|name| (name.as_str(), "is not part of the new model")));
        let strangers = strangers.iter().filter(|_| survey.record.is_none());
        conflicts.extend(strangers.map(|name| (name.as_str(), "could be loaded in place of the new weights")));
        if matches!(survey.record, Some(BlockManifest::Foreign | BlockManifest::Later(_))) {
            conflicts.push((blocks::NAME, "is not a block manifest that this version can read"));
        }
        if survey.sums_bytes.as_ref().is_some_and(|list| sums::is_signed(list) || sums::parse(list, "").is_err()) {
            conflicts.push((sums::NAME, "is signed or damaged, and cannot be added to"));
        }
        if conflicts.is_empty() {
            return Ok(());
        }
        let each = rows(conflicts.iter().map(|(name, why)| format!("{}  {why}", shown(name))));
        Err(Error::invalid(
            format!("{} holds another model{each}", client.url("")),
            "write to an empty folder, or give `overwrite` (--overwrite) to replace or remove those files",
        ))
    }
}

/// The checksums of the file at the destination, if it has the bytes of `file`. It reads as little as it can.
async fn find_copy(client: &FolderClient, survey: &Survey, file: &OutputFile) -> Result<Option<Arc<FileChecksums>>> {
    let OutputFile { name, content, .. } = file;
    let size = content.size();
    let Some(object) = survey.file(name).filter(|object| object.size == size) else { return Ok(None) };
    let there = client.content(object, content.layout());
    let note = survey.journal.note(name, object);
    let noted = note.and_then(|note| survey.journal.checksums.get(name).filter(|known| known.sha256 == note.sha256));
    let same_source = note.filter(|note| note.source.is_some() && note.source == content.version());
    let sha256 = file.sha256.clone().or_else(|| same_source.map(|note| note.sha256.clone()));
    match (&sha256, note) {
        (Some(sha256), Some(note)) if *sha256 != note.sha256 => return Ok(None),
        (Some(_), Some(_)) => {}
        _ if size > SAMPLE_BYTES && !content.is_sequential() => {
            let sample = size / 2..size.min(size / 2 + SAMPLE_BYTES);
            let (ours, theirs) = tokio::try_join!(content.read(sample.clone()), there.read(sample))?;
            if ours.to_vec() != theirs.to_vec() {
                return Ok(None);
            }
        }
        _ => {}
    }
    let ours = async {
        if let Some(sha256) = sha256 {
            Ok(sha256)
        } else {
            Ok(parts::checksums(&client.job, content).await?.sha256.clone())
        }
    };
    let theirs = async {
        if let Some(noted) = noted { Ok(Arc::clone(noted)) } else { parts::checksums(&client.job, &there).await }
    };
    let (ours, theirs) = tokio::try_join!(ours, theirs)?;
    if ours != theirs.sha256 {
        return Ok(None);
    }
    file.verify(&ours).await.map(|()| Some(theirs))
}
