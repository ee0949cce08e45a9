//! Writes a model to a tag in an OCI registry, as a ModelPack artifact with raw layers.
//!
//! Blobs are named by their hashes and never change, and the tag is written last, in one request. So a reader sees the
//! old model or the new one without any record of an unfinished upload.

mod blobs;
mod body;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use blobs::{BlobUploader, PlannedFile};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::content::OutputFile;
use super::job::Job;
use super::options::{Published, PublishedFile};
use super::{Destination, parts};
use crate::base::error::{Error, Result};
use crate::fetch::verify::blocks::{self, BlockManifest, FileChecksums};
use crate::fetch::verify::sums;
use crate::store::oci::upload::{RegistryWriter, Tagged};
use crate::store::oci::{Blob, modelpack};
use crate::store::source::reference::Reference;

/// Each file has one connection, and a core for its hash.
const FILES_AT_ONCE: usize = 16;

pub(super) struct Tag(RegistryWriter);

impl Tag {
    pub(super) fn connect(reference: &Reference, storage_options: &BTreeMap<String, String>) -> Result<Self> {
        RegistryWriter::connect(reference, storage_options).map(Self)
    }

    async fn push(&self, files: Vec<OutputFile>, uploader: &BlobUploader<'_>, job: &Job) -> Result<Published> {
        let (writer, url) = (&self.0, self.0.url(""));
        let at_once = if files.iter().any(|file| file.content.is_sequential()) { 1 } else { FILES_AT_ONCE };
        let tagged = job.retry(&url, |_| writer.tagged()).await?;
        let sizes = files.iter().map(|file| (&file.name, file.content.size())).collect();
        self.refuse_other_model(job, tagged.as_ref(), sizes, |blob| blob.size)?;

        // Only its hash can show that a file is there already. In an empty repository, that is not worth a second read.
        let may_have_blobs = tagged.is_some() || job.retry(&url, |_| writer.has_tags()).await?;
        let recorded = self.recorded_checksums(job, tagged.as_ref()).await?;
        let plans = files.into_iter().map(|file| async {
            let checksums = match &file.sha256 {
                Some(sha256) => recorded.get(sha256).cloned(),
                None if may_have_blobs => Some(parts::checksums(job, &file.content).await?),
                None => None,
            };
            Ok::<_, Error>(PlannedFile { file, checksums })
        });
        let plans: Vec<_> = stream::iter(plans.collect::<Vec<_>>()).buffered(at_once).try_collect().await?;
        let hashes = || plans.iter().map(|plan| (&plan.file.name, plan.sha256().cloned())).collect();
        self.refuse_other_model(job, tagged.as_ref(), hashes(), |blob| Some(blob.sha256.clone()))?;

        let puts =
            plans.iter().map(|plan| async move { Ok::<_, Error>((plan.file.name.clone(), uploader.put(plan).await?)) });
        let mut written: BTreeMap<_, _> =
            stream::iter(puts.collect::<Vec<_>>()).buffer_unordered(at_once).try_collect().await?;
        let checksums: BTreeMap<_, _> = written.iter().map(|(name, (it, _))| (name.clone(), Arc::clone(it))).collect();
        let manifest = describe(&checksums, uploader).await?;

        // A registry has no conditional write. Looking again leaves only a moment in which to replace a rival unasked.
        let replaced = job.retry(&url, |_| writer.tagged()).await?;
        let hashes = checksums.iter().map(|(name, it)| (name, it.sha256.clone())).collect();
        self.refuse_other_model(job, replaced.as_ref(), hashes, |blob| blob.sha256.clone())?;
        job.retry(&url, |_| writer.put_manifest(&manifest)).await?;

        let removed = replaced.iter().flat_map(model_files).map(|(name, _)| name.clone());
        let files = plans.into_iter().filter_map(|PlannedFile { file, .. }| {
            let (checksums, kept) = written.remove(&file.name)?;
            Some(PublishedFile { name: file.name, size: checksums.size(), sha256: checksums.sha256.clone(), kept })
        });
        Ok(Published {
            destination: format!("{url}@sha256:{}", Blob::of(manifest.as_bytes()).sha256),
            files: files.collect(),
            removed: removed.filter(|name| !checksums.contains_key(name)).collect(),
            ..Published::default()
        })
    }

    /// Fails if the tag may not be replaced, and its files differ from `ours` in their names or what `describe` gives.
    fn refuse_other_model<T: PartialEq>(
        &self,
        job: &Job,
        tagged: Option<&Tagged>,
        ours: BTreeMap<&String, T>,
        describe: impl Fn(&Blob) -> T,
    ) -> Result<()> {
        let Some(tagged) = tagged.filter(|_| !job.overwrite) else { return Ok(()) };
        let theirs: BTreeMap<_, _> = model_files(tagged).map(|(name, blob)| (name, describe(blob))).collect();
        if theirs == ours && !tagged.has_archives {
            return Ok(());
        }
        let hint = "push to another tag, or give `overwrite` (--overwrite) to replace it";
        Err(Error::invalid(format!("{} holds another model", self.0.url("")), hint))
    }

    /// The checksums in the tag's block manifest, by SHA-256. They spare reading the files that have not changed.
    async fn recorded_checksums(
        &self,
        job: &Job,
        tagged: Option<&Tagged>,
    ) -> Result<HashMap<String, Arc<FileChecksums>>> {
        let Some(blob) = tagged.and_then(|tagged| tagged.files.get(blocks::NAME)) else { return Ok(HashMap::new()) };
        let bytes = job.retry(&self.0.url(blocks::NAME), |_| self.0.read_blob(blob)).await?;
        Ok(match bytes.map(|bytes| BlockManifest::parse(&bytes, blocks::NAME)) {
            Some(Ok(BlockManifest::Complete(files))) => files.into_values().map(|it| (it.sha256.clone(), it)).collect(),
            _ => HashMap::new(),
        })
    }
}

fn model_files(tagged: &Tagged) -> impl Iterator<Item = (&String, &Blob)> {
    tagged.files.iter().filter(|(name, _)| ![sums::NAME, blocks::NAME].contains(&name.as_str()))
}

/// Uploads the lists of hashes and the artifact's config, and returns the text of its manifest.
async fn describe(files: &BTreeMap<String, Arc<FileChecksums>>, uploader: &BlobUploader<'_>) -> Result<String> {
    let (list, block_manifest) = tokio::try_join!(
        uploader.put_text(sums::NAME, sums::write(files.iter().map(|(name, it)| (name, &it.sha256)))),
        uploader.put_text(blocks::NAME, BlockManifest::complete_text(files)),
    )?;
    let layers = files.iter().map(|(name, it)| (name.clone(), Blob { sha256: it.sha256.clone(), size: it.size() }));
    let layers = layers.chain([(sums::NAME.into(), list), (blocks::NAME.into(), block_manifest)]).collect();
    let config = uploader.put_text("(config)", modelpack::config(&layers)).await?;
    Ok(modelpack::manifest(&layers, &config))
}

#[async_trait]
impl Destination for Tag {
    async fn write(&self, files: Vec<OutputFile>, job: &Arc<Job>) -> Result<Published> {
        let uploader = BlobUploader::new(&self.0, job);
        let outcome = job.unless_cancelled(self.push(files, &uploader, job)).await;
        uploader.abort_unfinished().await;
        outcome
    }
}
