//! Finds the files that an engine has made in /dev/shm, so that they can be removed when it stops.
//!
//! vLLM leaves some there at every stop, and they would hold memory until the machine restarts.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::DirEntryExt;
use std::path::PathBuf;

use super::{GroupId, members};

const FOLDER: &str = "/dev/shm";
/// The starts of the names that Python and OpenMP generate. No other program looks for such a file.
const PRIVATE_PREFIXES: [&str; 3] = ["psm_", "sem.mp-", "__KMP_REGISTERED_LIB_"];

fn files() -> impl Iterator<Item = fs::DirEntry> {
    let all = fs::read_dir(FOLDER).into_iter().flatten().flatten();
    all.filter(|file| PRIVATE_PREFIXES.iter().any(|start| file.file_name().to_string_lossy().starts_with(start)))
}

/// Holds the files that were there before the engine started, which are not the engine's.
pub(super) struct Leftovers(HashSet<PathBuf>);

impl Leftovers {
    pub(super) fn new() -> Self {
        Self(files().map(|file| file.path()).collect())
    }

    /// The new files that the group's processes have mapped.
    ///
    /// They are matched by inode, because a semaphore is mapped under a temporary name.
    pub(super) fn of(&self, group: GroupId) -> Vec<PathBuf> {
        let maps =
            members(group).into_iter().filter_map(|it| fs::read_to_string(format!("/proc/{}/maps", it.pid)).ok());
        let maps: String = maps.collect();
        let inode = |line: &str| line.split_whitespace().nth(4)?.parse().ok();
        let mapped: HashSet<u64> = maps.lines().filter(|line| line.contains(" /dev/shm/")).filter_map(inode).collect();
        files()
            .filter(|file| mapped.contains(&file.ino()))
            .map(|it| it.path())
            .filter(|it| !self.0.contains(it))
            .collect()
    }
}
