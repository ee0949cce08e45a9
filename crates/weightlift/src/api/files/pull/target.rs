//! The folder that a pull fills. Nothing is written outside it, whatever the names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::existing::ExistingFile;
use super::outcome::PulledFile;
use crate::base::digest::{sha256_hex, short_digest};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::machine;
use crate::base::runtime::blocking;
use crate::base::text::{Size, shown};
use crate::fetch::verify::blocks::{self, BlockHasher, BlockLayout, BlockManifest, FileChecksums};
use crate::fetch::verify::pull_record::{self, PullRecord, RecordedFile};
use crate::fetch::verify::sums;
use crate::store::local::FileVersion;

/// The folder in which files wait until all of them are complete.
const STAGING: &str = ".weightlift-pull";
/// The folder that damaged files are moved to.
pub(super) const SET_ASIDE: &str = ".weightlift-replaced";

/// A complete file of the model, either in the staging folder or already in place.
pub(super) struct GatheredFile {
    pub(super) file: PulledFile,
    pub(super) version: Option<String>,
    /// Its path in the staging folder, or `None` if it is in place.
    pub(super) staged: Option<PathBuf>,
    /// What `SHA256SUMS` and the block manifest say of it. A file that may be damaged is in neither, since listing it
    /// would make it pass later checks.
    pub(super) listed: Option<Arc<FileChecksums>>,
}

/// What a pull will do with the files that are in its folder already.
#[derive(Default)]
pub(super) struct Changes {
    /// The record that earlier pulls left in the folder.
    pub(super) record: PullRecord,
    /// The entries of the folder's block manifest.
    pub(super) manifest: BTreeMap<String, Arc<FileChecksums>>,
    /// The files that were examined. One that has changed by the end of the pull is not touched.
    pub(super) existing: BTreeMap<String, ExistingFile>,
    /// The wanted files that are there already.
    pub(super) kept: BTreeSet<String>,
    /// The wanted files that are there with the right bytes, though no pull wrote those bytes. With `--overwrite` they
    /// count as the pull's own instead.
    pub(super) adopted: BTreeSet<String>,
    /// The user's own entries in `SHA256SUMS`, which the pull must not contradict.
    pub(super) listed: BTreeMap<String, String>,
    /// Files that are no longer part of the model.
    pub(super) removed: Vec<String>,
    /// Damaged files. They are moved aside rather than deleted, in case the change was deliberate.
    pub(super) set_aside: Vec<String>,
}

/// The folder that a pull writes to, locked against other pulls.
pub(super) struct TargetFolder {
    folder: PathBuf,
    /// The folder itself, opened to hold the lock.
    lock: Option<File>,
}

/// Whether a path stays inside the folder, and is not one that a pull uses for its own bookkeeping.
pub(super) fn is_plain_name(name: &str) -> bool {
    let is_ours = [STAGING, SET_ASIDE, pull_record::NAME, sums::NAME, blocks::NAME]
        .contains(&name.split('/').next().unwrap_or_default());
    !is_ours && crate::store::stays_inside_folder(name)
}

/// Fails for a name that is not plain (see [`is_plain_name`]), or that uses one of `all` the files as a folder.
pub(super) fn check_name_is_safe(name: &str, all: &BTreeSet<String>) -> Result<()> {
    let clashes = name.match_indices('/').any(|(cut, _)| all.contains(&name[..cut]));
    if clashes || !is_plain_name(name) {
        let message = format!("the source has a file named `{}`, which cannot go into a folder", shown(name));
        return Err(Error::new(ErrorCode::Unsupported, message, "rename it at the source"));
    }
    Ok(())
}

impl TargetFolder {
    /// Creates and locks the folder, waiting for any other pull into it, and checks that files of these names can go
    /// in.
    pub(super) async fn lock(folder: PathBuf, names: BTreeSet<String>, source: String) -> Result<Self> {
        let mut target = Self { folder, lock: None };
        while target.lock.is_none() {
            target = blocking(move || target.try_lock().map(|lock| Self { lock, ..target })).await?;
            tokio::time::sleep(Duration::from_millis(if target.lock.is_none() { 100 } else { 0 })).await;
        }
        blocking(move || {
            if fs::canonicalize(&source)
                .is_ok_and(|source| fs::canonicalize(&target.folder).is_ok_and(|folder| folder == source))
            {
                return Err(Error::invalid(format!("{} is the source itself", target.name()), "give another folder"));
            }
            names.iter().map(String::as_str).try_for_each(|name| target.check_name(name, &names))?;
            Ok(target)
        })
        .await
    }

    /// Returns `None` if another pull holds the lock. Where the file system cannot lock, the pull goes on without.
    fn try_lock(&self) -> Result<Option<File>> {
        let folder = fs::create_dir_all(&self.folder).and_then(|()| File::open(&self.folder));
        let folder = folder.map_err(|error| self.failure(&error))?;
        Ok((!matches!(folder.try_lock(), Err(TryLockError::WouldBlock))).then_some(folder))
    }

    fn name(&self) -> String {
        shown(&self.folder.to_string_lossy())
    }

    /// Turns an I/O error in this folder into an error for the user.
    pub(super) fn failure(&self, error: &io::Error) -> Error {
        let (code, hint) = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                (ErrorCode::Io, "free some space; the pull then goes on from here")
            }
            ErrorKind::PermissionDenied => (ErrorCode::AccessDenied, "give a folder that this user may write to"),
            _ => (ErrorCode::Io, "give a folder that can be written to"),
        };
        Error::new(code, format!("cannot write in {}: {error}", self.name()), hint)
    }

    fn check_name(&self, name: &str, all: &BTreeSet<String>) -> Result<()> {
        check_name_is_safe(name, all)?;
        if self.folder.join(name).symlink_metadata().is_ok_and(|found| found.is_dir()) {
            return Err(Error::invalid(format!("{} in {} is a folder", shown(name), self.name()), "move it away"));
        }
        self.check_folder(Path::new(name).parent().unwrap_or(Path::new("")))
    }

    /// Fails if any component of `inner`, a path inside this folder, is a link or a file.
    fn check_folder(&self, inner: &Path) -> Result<()> {
        let mut path = self.folder.clone();
        for part in inner {
            path.push(part);
            if path.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
                let message = format!("{} is a link or a file, where a folder must go", shown(&path.to_string_lossy()));
                return Err(Error::invalid(message, "move it away"));
            }
        }
        Ok(())
    }

    fn make_folder(&self, inner: &Path) -> Result<()> {
        self.check_folder(inner)?;
        fs::create_dir_all(self.folder.join(inner)).map_err(|error| self.failure(&error))
    }

    pub(super) fn make_staging(&self) -> Result<()> {
        self.make_folder(Path::new(STAGING))
    }

    /// Fails if the disk lacks room for `files`, given by name and size.
    ///
    /// It does not count files that are in place with the right size, or bytes that are staged already.
    pub(super) fn check_room(&self, files: Vec<(String, u64)>) -> Result<()> {
        let absent = files
            .iter()
            .filter(|(name, size)| !self.folder.join(name).metadata().is_ok_and(|found| found.len() == *size));
        let staged = fs::read_dir(self.folder.join(STAGING)).into_iter().flatten().flatten();
        let staged: u64 = staged.filter_map(|entry| entry.metadata().ok()).map(|found| found.size()).sum();
        let needed = absent.map(|(_, size)| size).sum::<u64>().saturating_sub(staged);
        match rustix::fs::statvfs(&self.folder).ok().and_then(machine::free_space) {
            Some(free) if free < needed => {
                let message =
                    format!("the model needs {} more in {}, where {} is free", Size(needed), self.name(), Size(free));
                Err(Error::new(ErrorCode::Io, message, "free some space, or give a folder on another disk"))
            }
            _ => Ok(()),
        }
    }

    /// The path in the staging folder for this version of a file.
    pub(super) fn staged(&self, name: &str, version: Option<&str>) -> PathBuf {
        self.folder.join(STAGING).join(short_digest(&format!("{version:?} {name}")))
    }

    /// Writes a generated file into the staging folder.
    pub(super) fn stage_text(&self, name: String, text: &str) -> Result<GatheredFile> {
        let staged = self.write_staged(&name, text.as_bytes()).map_err(|error| self.failure(&error))?;
        let size = text.len() as u64;
        let sha256 = sha256_hex(text.as_bytes());
        let blocks = BlockHasher::new(BlockLayout::new(size, []));
        blocks.update(0, text.as_bytes());
        let listed = Some(Arc::new(blocks.finish(sha256.clone())?));
        Ok(GatheredFile {
            file: PulledFile { name, size, sha256, verified: false, kept: false },
            version: None,
            staged: Some(staged),
            listed,
        })
    }

    fn write_staged(&self, name: &str, bytes: &[u8]) -> io::Result<PathBuf> {
        let path = self.staged(name, None);
        remove(&path)?;
        let mut file = File::create_new(&path)?;
        file.write_all(bytes).and_then(|()| file.sync_data()).map(|()| path)
    }

    /// Moves the files into place, in order. All the old ones are removed first, so that none is ever beside a new one.
    ///
    /// `source` is the digest that identifies their source in the pull record.
    pub(super) fn commit(&self, gathered: &[GatheredFile], changes: &Changes, source: &str) -> Result<()> {
        let moves: Vec<_> =
            gathered.iter().filter_map(|gathered| Some((gathered.staged.as_ref()?, &gathered.file.name))).collect();
        let to_remove: Vec<_> = changes.removed.iter().chain(moves.iter().rev().map(|(_, name)| *name)).collect();
        for name in &to_remove {
            let now = self.folder.join(name).symlink_metadata().ok().map(|found| FileVersion::of(&found));
            if now.is_some() && now != changes.existing.get(*name).map(|found| found.version) {
                let message = format!("{} in {} was written while the pull ran", shown(name), self.name());
                return Err(Error::new(ErrorCode::Changed, message, "pull again; what was fetched is kept for that"));
            }
        }
        let is_listed_otherwise =
            |file: &&PulledFile| changes.listed.get(&file.name).is_some_and(|hash| *hash != file.sha256);
        if let Some(file) = gathered.iter().map(|gathered| &gathered.file).find(is_listed_otherwise) {
            let message = format!(
                "{} in {} has another hash for {}, which no pull wrote",
                sums::NAME,
                self.name(),
                shown(&file.name)
            );
            return Err(Error::invalid(
                message,
                "check the source; then remove that line, or give --overwrite to lose it",
            ));
        }
        for (_, name) in &moves {
            self.make_folder(Path::new(name).parent().unwrap_or(Path::new("")))?;
        }
        for name in &changes.set_aside {
            self.set_aside(name)?;
        }
        let commit = || {
            let (list, record) = self.stage_lists(gathered, changes, source)?;
            let manifest = self.stage_manifest(gathered, changes)?;
            to_remove.iter().try_for_each(|name| remove(&self.folder.join(name)))?;
            // The record moves in before the files, so that it names every file that the pull owns, even after an
            // interruption.
            fs::rename(record, self.folder.join(pull_record::NAME))?;
            fs::rename(list, self.folder.join(sums::NAME))?;
            fs::rename(manifest, self.folder.join(blocks::NAME))?;
            moves.iter().try_for_each(|(from, name)| fs::rename(from, self.folder.join(name)))?;
            fs::remove_dir_all(self.folder.join(STAGING))
        };
        commit().map_err(|error| self.failure(&error))?;
        for name in &changes.removed {
            let folders = Path::new(name).ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty());
            // Only an empty folder can be removed.
            folders.for_each(|folder| drop(fs::remove_dir(self.folder.join(folder))));
        }
        // Not every mount can sync a folder.
        let _ = self.lock.as_ref().map(File::sync_all);
        Ok(())
    }

    /// Moves a file into the [`SET_ASIDE`] folder, under a name that is not taken.
    fn set_aside(&self, name: &str) -> Result<()> {
        self.make_folder(Path::new(SET_ASIDE))?;
        let places =
            (1..).map(|number| self.folder.join(SET_ASIDE).join(format!("{number}-{}", name.replace('/', "-"))));
        let free = places.into_iter().find(|place| place.symlink_metadata().is_err()).unwrap_or_default();
        fs::rename(self.folder.join(name), free).map_err(|error| self.failure(&error))
    }

    /// Writes the new block manifest into the staging folder. It keeps what it said of the other files that stay.
    fn stage_manifest(&self, gathered: &[GatheredFile], changes: &Changes) -> io::Result<PathBuf> {
        let mut files = changes.manifest.clone();
        files.retain(|name, _| !changes.removed.contains(name) && self.folder.join(name).exists());
        for GatheredFile { file, listed, .. } in gathered {
            files.remove(&file.name);
            files.extend(listed.clone().map(|checksums| (file.name.clone(), checksums)));
        }
        self.write_staged(blocks::NAME, BlockManifest::complete_text(&files).as_bytes())
    }

    /// Writes the new `SHA256SUMS` and the new record into the staging folder. Both keep what they said of other files.
    fn stage_lists(
        &self,
        gathered: &[GatheredFile],
        changes: &Changes,
        source: &str,
    ) -> io::Result<(PathBuf, PathBuf)> {
        let stays = |name: &String| !changes.removed.contains(name) && self.folder.join(name).exists();
        let mut hashes = BTreeMap::new();
        let mut record = changes.record.0.clone();
        record.retain(|name, _| stays(name));
        for GatheredFile { file: PulledFile { name, sha256, .. }, version, staged, listed } in gathered {
            let written = match staged {
                Some(path) => {
                    // Backdating ensures that any later write changes the time, however coarse the file system's clock
                    // is.
                    let _ = File::open(path)?.set_modified(SystemTime::now() - Duration::from_secs(2));
                    Some(FileVersion::of(&path.metadata()?))
                }
                None => changes.existing.get(name).map(|found| found.version),
            };
            let source = Some(source.into());
            let adopted = changes.adopted.contains(name);
            let entry = RecordedFile { version: version.clone(), sha256: sha256.clone(), source, written, adopted };
            record.insert(name.clone(), entry);
            hashes.extend(listed.as_ref().map(|_| (name.clone(), sha256.clone())));
        }
        let is_outdated = |name: &str| {
            let is_gone = changes.record.0.contains_key(name) && !record.contains_key(name);
            let gathered_names = gathered.iter().map(|gathered| &gathered.file.name);
            is_gone || changes.removed.iter().chain(gathered_names).any(|own| own == name)
        };
        let earlier = sums::without(&fs::read(self.folder.join(sums::NAME)).unwrap_or_default(), is_outdated);
        let list = self.write_staged(sums::NAME, (earlier + &sums::write(&hashes)).as_bytes())?;
        Ok((list, self.write_staged(pull_record::NAME, &serde_json::to_vec(&record)?)?))
    }
}

/// Removes a file, if it exists.
fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
