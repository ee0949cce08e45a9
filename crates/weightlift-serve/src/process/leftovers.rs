//! Finds the files that an engine makes in /dev/shm, and removes them when it ends.
//!
//! vLLM and SGLang leave some there at every stop, which would hold memory until the machine restarts. Whose a file is
//! can be told only while its maker lives, so each is looked at soon after it appears. The engine's are written down,
//! for the group's watchdog or the next manager to remove if this one is killed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tokio_util::task::AbortOnDropHandle;

use super::table::process_ids;
use super::{GroupId, members};
use crate::support::lock;

pub(super) const FOLDER: &str = "/dev/shm";
/// The file in an engine's own folder that lists its files, with a line `STAMP NAME` for each.
pub(super) const RECORD: &str = "shared-memory";

/// The starts of names in which the maker's process id follows: OpenMP's and torch's.
const PREFIXES_OF_PIDS: [&str; 2] = ["__KMP_REGISTERED_LIB_", "torch_"];
/// The starts of the names that Python, joblib, NCCL, SGLang and vLLM generate. A file with another name is never
/// removed, since an engine may also map a model, or the memory of a server beside it.
const PREFIXES: [&str; 9] = [
    "psm_",
    "sem.mp-",
    "sem.loky-",
    "nccl-",
    "sgl_shm_",
    "sglang_loads_",
    "vllm_offload_",
    "vllm_ec_",
    "VLLM_OBJECT_STORAGE_SHM_BUFFER",
];
/// What vLLM has in the names of the buffers between its ranks on a CPU.
const RANK_BUFFER: &str = "-cpushm";

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// A file may be mapped a while after it is made, so it is looked at again after these numbers of intervals.
const RETRIES: [u32; 5] = [0, 2, 10, 50, 600];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct SharedFile {
    name: String,
    inode: u64,
    /// When it was made, in nanoseconds since 1970, or 0 if the system does not say.
    created: u128,
}

impl SharedFile {
    /// Its line in the record, which a later file of the same name does not match.
    fn line(&self) -> String {
        format!("{}-{} {}\n", self.inode, self.created, self.name)
    }

    fn maker(&self) -> Option<i32> {
        PREFIXES_OF_PIDS.iter().find_map(|prefix| self.name.strip_prefix(prefix)?.split('_').next()?.parse().ok())
    }

    fn remove(&self) {
        let _ = fs::remove_file(Path::new(FOLDER).join(&self.name));
    }
}

/// This user's files whose names are of a kind that engines make.
fn files() -> BTreeSet<SharedFile> {
    let describe = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok().filter(|name| !name.contains(char::is_control))?;
        let is_known =
            PREFIXES.iter().chain(&PREFIXES_OF_PIDS).any(|it| name.starts_with(it)) || name.contains(RANK_BUFFER);
        let metadata = is_known.then(|| entry.metadata().ok())??;
        let created = metadata.created().ok().and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        let file = SharedFile { name, inode: metadata.ino(), created: created.unwrap_or_default().as_nanos() };
        (metadata.is_file() && metadata.uid() == rustix::process::geteuid().as_raw()).then_some(file)
    };
    fs::read_dir(FOLDER).into_iter().flatten().flatten().filter_map(describe).collect()
}

/// The inodes in /dev/shm that these processes have mapped. Names would not do, since a semaphore is mapped under a
/// temporary one.
fn mapped_by(pids: impl Iterator<Item = i32>) -> BTreeSet<u64> {
    let mut inodes = BTreeSet::new();
    for maps in pids.filter_map(|pid| fs::read(format!("/proc/{pid}/maps")).ok()) {
        let maps = String::from_utf8_lossy(&maps);
        let shared = maps.lines().filter(|line| line.contains(" /dev/shm/"));
        inodes.extend(shared.filter_map(|line| line.split_whitespace().nth(4)?.parse::<u64>().ok()));
    }
    inodes
}

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Engine,
    Other,
    /// It has been seen for so many intervals, and the engine has not been found to use it.
    Unknown(u32),
}

/// Whose each file is.
struct Ownership {
    group: GroupId,
    first_process: Option<i32>,
    record: PathBuf,
    /// The text of the record.
    recorded: String,
    owners: BTreeMap<SharedFile, Owner>,
}

impl Ownership {
    /// Lists the folder again, which is quick, and returns whether the owner of any file is due to be looked for.
    fn refresh(&mut self) -> bool {
        let owner = |file: &SharedFile| match self.owners.get(file) {
            None => Owner::Unknown(0),
            Some(Owner::Unknown(intervals)) => Owner::Unknown(intervals.saturating_add(1)),
            Some(owner) => *owner,
        };
        self.owners = files().into_iter().map(|file| (owner(&file), file)).map(|(owner, file)| (file, owner)).collect();
        self.write_record();
        self.owners.values().any(|owner| matches!(owner, Owner::Unknown(intervals) if RETRIES.contains(intervals)))
    }

    /// Takes a file for the engine's if one of its processes is named in it, or if they alone have mapped it.
    fn find_owners(&mut self) {
        let mut unknown = self.owners.iter_mut().filter(|(_, owner)| matches!(owner, Owner::Unknown(_))).peekable();
        if unknown.peek().is_none() {
            return;
        }
        let pids: Vec<_> = members(self.group).iter().map(|member| member.pid).chain(self.first_process).collect();
        let (mut inside, mut outside) = (None, None);
        for (file, owner) in unknown {
            if let Some(maker) = file.maker() {
                *owner = if pids.contains(&maker) { Owner::Engine } else { Owner::Other };
            } else if inside.get_or_insert_with(|| mapped_by(pids.iter().copied())).contains(&file.inode) {
                // The group is asked of each process anew, since the engine may have forked meanwhile.
                let others = || mapped_by(process_ids().filter(|pid| self.group.excludes(*pid)));
                *owner =
                    if outside.get_or_insert_with(others).contains(&file.inode) { Owner::Other } else { Owner::Engine };
            }
        }
        self.write_record();
    }

    fn look(&mut self) {
        self.refresh();
        self.find_owners();
    }

    fn engines_files(&self) -> impl Iterator<Item = &SharedFile> {
        self.owners.iter().filter(|(_, owner)| **owner == Owner::Engine).map(|(file, _)| file)
    }

    fn write_record(&mut self) {
        let text: String = self.engines_files().map(SharedFile::line).collect();
        let next = self.record.with_extension("next");
        if text != self.recorded && fs::write(&next, &text).and_then(|()| fs::rename(&next, &self.record)).is_ok() {
            self.recorded = text;
        }
    }
}

/// Watches for the files of one process group. Dropping it removes them.
pub(super) struct Leftovers {
    ownership: Arc<Mutex<Ownership>>,
    watcher: Option<AbortOnDropHandle<()>>,
}

impl Leftovers {
    /// `folder` is the engine's own, in which the record is kept. Files that are there already are not the engine's.
    pub(super) fn watch(group: GroupId, folder: &Path) -> Self {
        let owners = files().into_iter().map(|file| (file, Owner::Other)).collect();
        let ownership =
            Ownership { group, first_process: None, record: folder.join(RECORD), recorded: String::new(), owners };
        let ownership = Arc::new(Mutex::new(ownership));
        let shared = Arc::clone(&ownership);
        let watcher = tokio::spawn(async move {
            loop {
                tokio::time::sleep(LOOK_INTERVAL).await;
                if lock(&shared).refresh() {
                    let shared = Arc::clone(&shared);
                    let _ = tokio::task::spawn_blocking(move || lock(&shared).find_owners()).await;
                }
            }
        });
        Self { ownership, watcher: Some(AbortOnDropHandle::new(watcher)) }
    }

    /// Notes the engine's first process, so that a file with its id is found even if it dies at once.
    pub(super) fn set_first_process(&self, pid: Option<i32>) {
        lock(&self.ownership).first_process = pid;
    }

    /// Looks at the newest files now, which must be done before the processes are ended.
    pub(super) async fn look(&self) {
        // After the removal, the group's id may belong to another.
        if self.watcher.is_some() {
            let ownership = Arc::clone(&self.ownership);
            let _ = tokio::task::spawn_blocking(move || lock(&ownership).look()).await;
        }
    }

    /// Removes the files that were found, and stops watching.
    pub(super) fn remove(&mut self) {
        if self.watcher.take().is_some() {
            let mut ownership = lock(&self.ownership);
            ownership.refresh();
            ownership.engines_files().for_each(SharedFile::remove);
        }
    }
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        if self.watcher.is_some() {
            lock(&self.ownership).look();
        }
        self.remove();
    }
}

/// Removes the files that are recorded in the folder of an engine whose manager has gone.
pub(super) fn remove_recorded(folder: &Path) {
    let record = fs::read_to_string(folder.join(RECORD)).unwrap_or_default();
    let lines: BTreeSet<_> = record.split_inclusive('\n').collect();
    files().iter().filter(|file| lines.contains(file.line().as_str())).for_each(SharedFile::remove);
}
