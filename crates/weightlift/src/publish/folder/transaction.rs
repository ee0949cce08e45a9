//! Carries out a plan under the commit record.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;

use super::client::FolderClient;
use super::journal::{self, Journal, Note};
use super::names;
use super::plan::{Plan, PlannedFile};
use super::survey::Survey;
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::memory::lock;
use crate::base::segments::Segments;
use crate::discover::resolve::{USUAL_COMPANIONS, is_loaded_by_default};
use crate::fetch::verify::blocks::{self, BlockManifest, FileChecksums};
use crate::fetch::verify::sums;
use crate::publish::content::OutputFile;
use crate::publish::options::{Published, PublishedFile};
use crate::publish::parts::{self, FilePart, PendingChecksums};
use crate::store::write::{self, Condition, MultipartUpload};

/// A file up to this size waits in memory and is written in one request, as long as all of them stay within the total.
const SMALL_FILE_BYTES: u64 = 1 << 20;
const SMALL_FILES_TOTAL_BYTES: u64 = 32 << 20;
/// An entry point must wait in memory, since it is removed meanwhile, which on Azure would discard its parts.
const MAX_ENTRY_POINT_BYTES: u64 = 128 << 20;
/// GCS takes one write a second to one name.
const JOURNAL_INTERVAL: Duration = Duration::from_secs(2);
/// How often a write is tried against a file that a writer who has lost the record still changed.
const MAX_CONFLICTS: usize = 3;

pub(super) struct Transaction {
    pub(super) client: Arc<FolderClient>,
    pub(super) survey: Survey,
    pub(super) plan: Plan,
    /// The text of this writer's unfinished record.
    pub(super) own_record: String,
    /// The tag of that record, once it is in place.
    claim: OnceLock<String>,
    /// What is known of the folder's files now.
    pub(super) journal: Mutex<Journal>,
    /// The tag of the journal that this writer stored last.
    pub(super) journal_tag: Mutex<Option<String>>,
    /// The files that this writer has tried to write or to remove.
    pub(super) touched: Mutex<BTreeSet<String>>,
    held_bytes: AtomicU64,
    /// Used as a one-time signal that [`Self::prepare`] has succeeded. Nothing is cancelled.
    prepared: CancellationToken,
}

/// A file that has been read and, if it has a hash to match, verified, and that is not in place yet.
struct StagedFile {
    file: OutputFile,
    checksums: PendingChecksums,
    body: StagedBody,
}

enum StagedBody {
    Held(Bytes),
    Parts(MultipartUpload, Vec<String>),
}

impl Transaction {
    pub(super) fn new(client: Arc<FolderClient>, survey: Survey, plan: Plan) -> Result<Self> {
        let mut journal = Journal { checksums: survey.current_checksums(), ..survey.journal.clone() };
        journal.files.retain(|name, _| survey.file(name).is_some_and(|file| survey.journal.note(name, file).is_some()));
        journal.pending.extend(plan.written().map(|file| file.name.clone()));
        for PlannedFile { file, kept } in &plan.files {
            if let Some((checksums, object)) = kept.as_ref().zip(survey.file(&file.name)) {
                record(&mut journal, file, checksums, object.tag());
                client.job.advance(object.size);
            }
        }
        Ok(Self {
            own_record: BlockManifest::unfinished_text(&format!("{}-{}", plan.identity, write::random_id()?)),
            client,
            survey,
            plan,
            claim: OnceLock::new(),
            journal: Mutex::new(journal),
            journal_tag: Mutex::default(),
            touched: Mutex::default(),
            held_bytes: AtomicU64::new(0),
            prepared: CancellationToken::new(),
        })
    }

    pub(super) async fn run(&self) -> Result<Published> {
        // A disk stages even these small files, of which no journal tells. What cannot be removed does no harm.
        if self.client.store().local_path("").is_some() {
            join_all([blocks::NAME, journal::NAME, sums::NAME].map(|name| self.client.abort_others(name))).await;
        }
        if self.plan.written().next().is_some() || !self.plan.removed.is_empty() || !self.is_committed() {
            self.replace().await?;
        } else if self.survey.journal_bytes != Some(self.final_journal().text().into_bytes()) {
            self.abort_leftovers().await;
            self.store_journal(&self.final_journal(), Condition::Always).await?;
        }
        if self.client.writer.lacks_conditions() {
            let message = "the server has no conditional writes, so two writers at once may damage each other's model";
            self.client.job.counters.warn(Warning::new("no_conditional_writes", message));
        }
        let checksums = &lock(&self.journal).checksums;
        let files = self.plan.files.iter().map(|PlannedFile { file, kept }| PublishedFile {
            name: file.name.clone(),
            size: file.content.size(),
            sha256: checksums[&file.name].sha256.clone(),
            kept: kept.is_some(),
        });
        let (destination, removed) = (self.client.url(""), self.plan.removed.clone());
        Ok(Published { destination, files: files.collect(), removed, ..Published::default() })
    }

    /// Whether a model that loaded has begun to give way to files that are all in the store.
    pub(super) fn is_swapping(&self) -> bool {
        self.plan.has_model && !lock(&self.touched).is_empty()
    }

    /// Whether the record and `SHA256SUMS` say already what this writer would make them say.
    fn is_committed(&self) -> bool {
        self.survey.sums_bytes == Some(self.sums_text().into_bytes())
            && self.survey.record_bytes == Some(self.manifest_text().into_bytes())
    }

    async fn replace(&self) -> Result<()> {
        let stages_all = self.plan.has_model;
        let staging = async {
            tokio::select! {
                staged = self.stage_all() => Ok(staged),
                () = self.keep_journal() => unreachable!("it never ends"),
            }
        };
        // Files are read and hashed during the preparation, which a failed read must not cut short.
        let staged = tokio::try_join!(self.prepare(stages_all), staging)?.1?;
        if stages_all {
            self.take_record().await?;
            self.withdraw().await?;
        }
        let (entry_points, others) = staged.into_iter().partition(|staged| names::is_entry_point(&staged.file.name));
        self.place_all(others).await?;
        self.place_last(entry_points).await?;
        self.commit().await
    }

    /// Does what must come before the first part is sent.
    async fn prepare(&self, stages_all: bool) -> Result<()> {
        let claiming = async { if stages_all { Ok(()) } else { self.take_record().await } };
        // The journal names the files before any part is sent, so that the next writer can abort what a kill leaves.
        let journal = lock(&self.journal).clone();
        // Until the record is taken, it must not replace the journal of a writer that has been quicker.
        let unchanged = Condition::unchanged(self.survey.file(journal::NAME).map(AsRef::as_ref));
        let (claimed, stored) = tokio::join!(claiming, self.store_journal(&journal, unchanged));
        claimed?;
        match stored {
            Err(error) if error.code() == ErrorCode::Changed => self.store_journal(&journal, Condition::Always).await?,
            outcome => outcome?,
        }
        self.abort_leftovers().await;
        if !stages_all {
            self.withdraw().await?;
        }
        self.prepared.cancel();
        Ok(())
    }

    /// Replaces the record that the survey found by this writer's own.
    async fn take_record(&self) -> Result<()> {
        let found = Condition::unchanged(self.survey.file(blocks::NAME).map(AsRef::as_ref));
        let _ = self.claim.set(self.replace_record(self.own_record.clone(), found).await?);
        Ok(())
    }

    /// Writes the record, and returns its tag.
    async fn replace_record(&self, text: String, condition: Condition) -> Result<String> {
        match self.client.put(blocks::NAME, text.clone().into(), condition).await {
            // The condition also fails if an earlier attempt succeeded, and its reply was lost.
            Err(error) if error.code() == ErrorCode::Changed => {
                let found = self.client.stat(blocks::NAME).await?;
                let is_ours = self.client.read(found.as_ref()).await.ok().flatten() == Some(text.into_bytes());
                found.filter(|_| is_ours).and_then(|found| found.tag()).ok_or_else(|| self.client.lost_race())
            }
            outcome => outcome,
        }
    }

    /// Fails if another writer has taken the record.
    async fn check_record(&self) -> Result<()> {
        let tag = self.client.stat(blocks::NAME).await?.and_then(|found| found.tag());
        if tag.as_ref() == self.claim.get() { Ok(()) } else { Err(self.client.lost_race()) }
    }

    /// Aborts the uploads of earlier writers. If one of those is still running, this also makes it fail.
    async fn abort_leftovers(&self) {
        let aborts = self.survey.journal.pending.iter().map(|name| self.client.abort_others(name));
        if let Err(error) = try_join_all(aborts.collect::<Vec<_>>()).await {
            let error = error.map_message(|why| format!("parts of an earlier upload may remain: {why}"));
            self.client.job.counters.warn(Warning::of("parts_remain", &error));
        }
    }

    /// Removes the replaced model, its entry points first, so that no reader finds its files among the new ones.
    async fn withdraw(&self) -> Result<()> {
        let keeps_parts = self.plan.has_model && self.client.writer.removal_discards_parts();
        let replaced = self.plan.replaced(&self.survey).filter(|name| {
            self.plan.withdraws && (names::is_entry_point(name) || (names::is_weights(name) && !keeps_parts))
        });
        let (first, then): (Vec<_>, Vec<_>) =
            replaced.chain(&self.plan.removed).partition(|name| names::is_entry_point(name));
        for names in [first, then].into_iter().filter(|names| !names.is_empty()) {
            self.check_record().await?;
            try_join_all(names.into_iter().map(|name| self.remove(name)).collect::<Vec<_>>()).await?;
        }
        Ok(())
    }

    async fn remove(&self, name: &str) -> Result<()> {
        let removal = self.client.remove(name, self.touch(name)).await;
        removal.map_err(|error| if error.code() == ErrorCode::Changed { self.client.lost_race() } else { error })?;
        let mut journal = lock(&self.journal);
        journal.files.remove(name);
        journal.checksums.remove(name);
        Ok(())
    }

    /// Notes that a file is about to change, and returns the condition that nobody else has changed it.
    fn touch(&self, name: &str) -> Condition {
        // A file is touched a second time only after it has been withdrawn.
        let is_first = lock(&self.touched).insert(name.into());
        Condition::unchanged(self.survey.file(name).filter(|_| is_first).map(AsRef::as_ref))
    }

    /// Reads and uploads every file, and returns those that are not in place yet.
    async fn stage_all(&self) -> Result<Vec<StagedFile>> {
        let uploads = self.plan.written().map(|file| async {
            let staged = self.stage(file).await?;
            let is_held = matches!(staged.body, StagedBody::Held(_));
            if self.plan.has_model || is_held || names::is_entry_point(&file.name) {
                return Ok(Some(staged));
            }
            self.place_all(vec![staged]).await.map(|()| None)
        });
        let uploads = stream::iter(uploads.collect::<Vec<_>>()).buffer_unordered(self.plan.files_at_once);
        Ok(uploads.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    async fn stage(&self, file: &OutputFile) -> Result<StagedFile> {
        let job = &self.client.job;
        let size = file.content.size();
        let is_small = size <= SMALL_FILE_BYTES && self.held_bytes.fetch_add(size, Relaxed) < SMALL_FILES_TOTAL_BYTES;
        let is_held = size == 0 || is_small || (names::is_entry_point(&file.name) && size <= MAX_ENTRY_POINT_BYTES);
        let staged =
            if is_held { self.hold(file).await.inspect(|_| job.advance(size))? } else { self.upload(file).await? };
        // With nothing to compare it with, the hash can end during the requests that put the file in place.
        if file.has_expected_hash() {
            file.verify(&staged.checksums.clone().await?.sha256).await?;
        }
        Ok(staged)
    }

    /// Reads a file into memory.
    async fn hold(&self, file: &OutputFile) -> Result<StagedFile> {
        let keep = |part: FilePart| async { Ok(part.bytes) };
        let (checksums, parts) =
            parts::consume_parts(&self.client.job, &file.content, write::MIN_PART_BYTES, keep).await?;
        let body = StagedBody::Held(Segments::from_iter(parts).to_vec().into());
        Ok(StagedFile { file: file.clone(), checksums, body })
    }

    /// Sends a file's parts, which stay out of sight until it is placed.
    async fn upload(&self, file: &OutputFile) -> Result<StagedFile> {
        let job = &self.client.job;
        let part_size = write::part_size(&file.name, file.content.size(), self.client.writer.min_part_bytes())?;
        let (client, prepared, name) = (Arc::clone(&self.client), self.prepared.clone(), file.name.clone());
        let begin = async move {
            prepared.cancelled().await;
            client.begin(&name).await
        };
        let begun = begin.boxed().shared();
        let shared = (Arc::clone(&self.client), begun.clone());
        let put_part = move |part: FilePart| {
            let (client, begun) = shared.clone();
            async move {
                let len = part.bytes.len() as u64;
                match client.put_part(&begun.await?, part.offset / part_size, part).await {
                    Err(error) if error.code() == ErrorCode::NotFound => Err(client.lost_race()),
                    outcome => outcome.inspect(|_| client.job.advance(len)),
                }
            }
        };
        let (upload, (checksums, receipts)) =
            tokio::try_join!(begun, parts::consume_parts(job, &file.content, part_size, put_part))?;
        self.client.writer.flush(&upload).await?;
        Ok(StagedFile { file: file.clone(), checksums, body: StagedBody::Parts(upload, receipts) })
    }

    async fn place_all(&self, files: Vec<StagedFile>) -> Result<()> {
        if !files.is_empty() {
            self.check_record().await?;
        }
        try_join_all(files.iter().map(|staged| self.place(staged)).collect::<Vec<_>>()).await.map(drop)
    }

    /// Places the entry points, which make the model visible to other readers, and `SHA256SUMS` with them.
    async fn place_last(&self, mut entry_points: Vec<StagedFile>) -> Result<()> {
        for StagedFile { file, checksums, .. } in &entry_points {
            let checksums = checksums.clone().await?;
            record(&mut lock(&self.journal), file, &checksums, None);
        }
        entry_points.push(self.hold(&OutputFile::from_bytes(sums::NAME, self.sums_text())).await?);
        self.place_all(entry_points).await
    }

    async fn place(&self, StagedFile { file, checksums, body }: &StagedFile) -> Result<()> {
        let mut condition = self.touch(&file.name);
        let mut conflicts = 0;
        let tag = loop {
            let outcome = match body {
                StagedBody::Held(bytes) => self.client.put(&file.name, bytes.clone(), condition).await,
                StagedBody::Parts(upload, receipts) => self.client.complete(upload, receipts, condition).await,
            };
            let code = match outcome {
                Err(error) if matches!(error.code(), ErrorCode::Changed | ErrorCode::NotFound) => error.code(),
                outcome => break Some(outcome?),
            };
            // Either an earlier attempt succeeded and its reply was lost, or another writer has been here.
            let found = self.client.stat(&file.name).await?;
            self.check_record().await?;
            let checksums = checksums.clone().await?;
            if let Some(found) = found.as_ref().filter(|found| found.size == checksums.size())
                && parts::checksums(&self.client.job, &self.client.content(found, file.content.layout())).await?.sha256
                    == checksums.sha256
            {
                break found.tag();
            }
            conflicts += 1;
            if code == ErrorCode::NotFound || !self.plan.may_replace || conflicts == MAX_CONFLICTS {
                return Err(self.client.lost_race());
            }
            condition = Condition::unchanged(found.as_deref());
        };
        if file.name != sums::NAME {
            let checksums = checksums.clone().await?;
            record(&mut lock(&self.journal), file, &checksums, tag);
        }
        if let StagedBody::Parts(upload, _) = body
            && self.client.open_uploads().contains(upload)
        {
            self.client.abort(upload).await?;
        }
        Ok(())
    }

    /// Replaces this writer's record by the complete one, if the folder holds exactly what it should.
    async fn commit(&self) -> Result<()> {
        let journal = self.final_journal();
        let names: Vec<_> = self.plan.files.iter().map(|planned| planned.file.name.clone()).collect();
        let (contents, ()) = tokio::try_join!(self.client.list(&names), self.store_final_journal(&journal))?;
        let is_intact = |name: &String| {
            contents.files.get(name).is_some_and(|file| file.tag().is_none() || journal.note(name, file).is_some())
        };
        let is_intruder = |name: &String| {
            let was_there = self.survey.file(name).is_some() && !self.plan.removed.contains(name);
            // Only a writer that has been overtaken may still bring its config or its template.
            let is_late = self.survey.unfinished_writer().is_some() && USUAL_COMPANIONS.contains(&name.as_str());
            (is_loaded_by_default(name) || is_late) && !was_there && !names.contains(name)
        };
        let record = contents.files.get(blocks::NAME).and_then(|record| record.tag());
        let is_ours = record.is_none() || record.as_ref() == self.claim.get();
        if !is_ours || !names.iter().all(is_intact) || contents.files.keys().any(is_intruder) {
            return Err(self.client.lost_race());
        }
        let claim = self.claim.get().ok_or_else(|| Error::bug("a commit came before its claim"))?;
        self.replace_record(self.manifest_text(), Condition::Is(claim.clone())).await.map(drop)
    }

    fn manifest_text(&self) -> String {
        BlockManifest::complete_text(&lock(&self.journal).checksums)
    }

    /// The entries of the model's files, after those of the other files that stay.
    fn sums_text(&self) -> String {
        let checksums = &lock(&self.journal).checksums;
        let names = self.plan.files.iter().map(|planned| &planned.file.name);
        let ours: BTreeMap<_, _> = names.map(|name| (name, &checksums[name].sha256)).collect();
        let is_dropped = |name: &str| {
            let name = name.to_owned();
            let is_outdated = self.survey.published.contains(&name) && !checksums.contains_key(&name);
            // A writer that was stopped may have removed a file, and not yet its entry.
            let is_gone =
                self.survey.unfinished_writer().is_some() && !name.contains('/') && self.survey.file(&name).is_none();
            ours.contains_key(&name) || self.plan.removed.contains(&name) || is_outdated || is_gone
        };
        let others = self.survey.sums_bytes.as_ref().map(|list| sums::without(list, is_dropped));
        others.unwrap_or_default() + &sums::write(ours)
    }

    fn final_journal(&self) -> Journal {
        Journal { pending: BTreeSet::new(), ..lock(&self.journal).clone() }
    }

    async fn store_journal(&self, journal: &Journal, condition: Condition) -> Result<()> {
        let tag = self.client.put(journal::NAME, journal.text().into(), condition).await?;
        *lock(&self.journal_tag) = Some(tag);
        Ok(())
    }

    /// The condition that the journal is the one that this writer stored last.
    fn own_journal(&self) -> Condition {
        lock(&self.journal_tag).clone().map_or(Condition::Absent, Condition::Is)
    }

    /// Stores the journal, unless a writer that has taken over has stored its own.
    async fn store_final_journal(&self, journal: &Journal) -> Result<()> {
        match self.store_journal(journal, self.own_journal()).await {
            Err(error) if error.code() == ErrorCode::Changed => {
                self.check_record().await?;
                self.store_journal(journal, Condition::Always).await
            }
            outcome => outcome,
        }
    }

    /// Stores the journal as files are placed, so that an upload which resumes need not read them. It never ends.
    async fn keep_journal(&self) {
        self.prepared.cancelled().await;
        let mut stored = lock(&self.journal).clone();
        loop {
            tokio::time::sleep(JOURNAL_INTERVAL).await;
            let journal = lock(&self.journal).clone();
            if journal != stored {
                // The condition keeps a write that is still on its way from replacing the final journal.
                let _ = self.store_journal(&journal, self.own_journal()).await;
            }
            stored = journal;
        }
    }
}

/// Notes a file's checksums and, if it is known, the version at the destination that has them.
fn record(journal: &mut Journal, file: &OutputFile, checksums: &Arc<FileChecksums>, tag: Option<String>) {
    journal.checksums.insert(file.name.clone(), Arc::clone(checksums));
    if let Some(tag) = tag {
        let note = Note { tag, sha256: checksums.sha256.clone(), source: file.content.version() };
        journal.files.insert(file.name.clone(), note);
    }
}
