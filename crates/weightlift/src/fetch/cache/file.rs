//! One version of one remote file in the cache.
//!
//! ```text
//! files/KEY/
//!   data             the file, sparse, with each byte at its own offset
//!   checksums        which chunks of it are present, and their checksums; see `record.rs`
//!   about.json       its URL, its size and its model
//!   verified.json    shows that it has matched its SHA-256; see `proof.rs`
//!   complete         a link to `data`, made once all of it has been checked
//!   START-END.claim  locked by the process that is fetching that range; see `claim.rs`
//! ```

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Once, OnceLock};

use super::eviction::discard;
use super::layout::{Area, BLOCK, EntryDescription, EntryId, link_atomically, private_file};
use super::lease::{Lease, SMALL_WRITE};
use super::legacy::LegacyFile;
use super::proof::Proof;

const DATA: &str = "data";
const COMPLETE: &str = "complete";

/// It need not be on the disk yet. Making one does no I/O, but its methods block.
pub(crate) struct CachedFile {
    pub(super) key: String,
    pub(super) about: EntryDescription,
    pub(super) lease: Arc<Lease>,
    folder: PathBuf,
    /// Held while a block is written. The kernel lets one buffered write at a time into a file, and threads that
    /// contend for that spin, and each seem to have a slow disk.
    pub(super) write_turn: Mutex<()>,
    leased: Once,
    legacy: OnceLock<Option<LegacyFile>>,
    proof: OnceLock<Option<Proof>>,
}

impl CachedFile {
    pub(super) fn new(lease: &Arc<Lease>, key: String, about: EntryDescription) -> Self {
        Self {
            folder: lease.root.entry(&EntryId::new(Area::Files, &key)),
            key,
            about,
            lease: Arc::clone(lease),
            write_turn: Mutex::default(),
            leased: Once::new(),
            legacy: OnceLock::new(),
            proof: OnceLock::new(),
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.about.size
    }

    /// The entry's folder. Every access goes through this, so none can come before the lease.
    pub(super) fn folder(&self) -> &Path {
        self.leased.call_once(|| {
            self.lease.hold(&EntryId::new(Area::Files, &self.key));
            // A power cut can leave the description empty.
            if self.folder.is_dir() {
                let _ = self.about.create_entry(&self.folder);
            }
        });
        &self.folder
    }

    pub(super) fn data_path(&self) -> PathBuf {
        self.folder().join(DATA)
    }

    /// The blocks that version 1 of the layout still holds of this file.
    pub(super) fn legacy(&self) -> Option<&LegacyFile> {
        self.folder();
        self.legacy.get_or_init(|| LegacyFile::find(&self.lease.root, &self.key)).as_ref()
    }

    /// Opens a file of the entry for writing. It makes the file, and the entry too if that is new or was removed.
    pub(super) fn open_for_writing(&self, path: &Path) -> io::Result<File> {
        let open = || private_file().create(true).open(path);
        match open() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.about.create_entry(self.folder())?;
                open()
            }
            outcome => outcome,
        }
    }

    pub(super) fn open_data_for_writing(&self) -> io::Result<File> {
        let data = self.open_for_writing(&self.data_path())?;
        if data.metadata()?.len() != self.size() {
            data.set_len(self.size())?;
        }
        Ok(data)
    }

    /// Notes that every block has just been checked, and returns the path from the root that model folders link to.
    ///
    /// They do not link to `data` itself. Where locks do not work, the entry may be evicted and then filled again by
    /// another process, and an engine must find nothing rather than a file with holes.
    pub(super) fn mark_complete(&self) -> io::Result<PathBuf> {
        self.lease.evict_if_full(SMALL_WRITE, || {
            // No checksum covers bytes past the end, and an empty file has no block to bring it into being.
            if !self.data_path().metadata().is_ok_and(|data| data.len() == self.size()) {
                self.open_data_for_writing()?;
            }
            link_atomically(&self.folder().join(COMPLETE), Path::new(DATA))
        })?;
        Ok(Path::new(&EntryId::new(Area::Files, &self.key).relative_path()).join(COMPLETE))
    }

    /// The proof as it was when this was first called, which blocks.
    pub(crate) fn proof(&self) -> Option<&Proof> {
        let read = || {
            // A migration copies the proof before it removes the old one, so this order cannot miss both.
            let old = self.legacy().and_then(|legacy| Proof::read(legacy.folder()));
            let proof = Proof::read(self.folder()).or(old)?;
            (proof.blocks.len() as u64 == self.size().div_ceil(BLOCK)).then_some(proof)
        };
        self.proof.get_or_init(read).as_ref()
    }

    /// Without it the next load hashes the file again, so a failure is not reported.
    pub(super) fn store_proof(&self, proof: &Proof) {
        let _ = proof.write(self.folder());
    }

    /// Copies a proof that only version 1 of the layout has.
    pub(super) fn migrate_proof(&self) -> io::Result<()> {
        match self.proof() {
            Some(proof) if !Proof::exists(self.folder()) => proof.write(self.folder()),
            _ => Ok(()),
        }
    }

    /// Removes the entry, although it is leased, because its bytes are wrong.
    pub(super) fn discard(&self) {
        let folders = self.legacy().map(LegacyFile::folder).into_iter().chain([self.folder()]);
        folders.for_each(|folder| _ = discard(&self.lease.root, folder));
    }
}
