//! The processors, memory and disk space that this process may use.

use std::fs;
use std::path::{Path, PathBuf};

/// The number of usable cores, taking the affinity mask and the cgroup's CPU quota into account.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// How much more memory the process can allocate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FreeMemory {
    pub(crate) bytes: u64,
    /// The cgroup's limit, when that is the tighter bound.
    pub(crate) cgroup_limit: Option<u64>,
}

/// The memory that can still be allocated, counting the page cache as free. `None` if the system does not report it.
pub(crate) fn free_memory() -> Option<FreeMemory> {
    free_memory_under(Path::new("/"))
}

/// The free and the total bytes of memory, both capped by the cgroup's limit.
pub fn memory() -> Option<(u64, u64)> {
    let host = field(&fs::read_to_string("/proc/meminfo").ok()?, "MemTotal:")? * 1024;
    let groups = cgroup_folders(Path::new("/")).unwrap_or_default();
    let total = groups.iter().filter_map(|folder| cgroup_free(folder)?.cgroup_limit).fold(host, u64::min);
    Some((free_memory()?.bytes.min(total), total))
}

/// Reads a size from /proc/self/status, such as `VmSize:`, in bytes.
pub(crate) fn process_status_bytes(name: &str) -> Option<u64> {
    Some(field(&fs::read_to_string("/proc/self/status").ok()?, name)? * 1024)
}

/// The smallest free memory among the host and the process's cgroups. `root` is `/` except in tests.
fn free_memory_under(root: &Path) -> Option<FreeMemory> {
    let meminfo = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let host = (field(&meminfo, "MemAvailable:")? + field(&meminfo, "SwapFree:").unwrap_or(0)) * 1024;
    let host = host + zfs_cache(root).unwrap_or(0);
    let groups = cgroup_folders(root).unwrap_or_default();
    let bounds = groups.iter().filter_map(|folder| cgroup_free(folder));
    bounds.chain([FreeMemory { bytes: host, cgroup_limit: None }]).min_by_key(|free| free.bytes)
}

/// The reclaimable bytes of ZFS's own cache (the ARC). It shrinks under memory pressure as the page cache does, but
/// `MemAvailable` does not include it.
fn zfs_cache(root: &Path) -> Option<u64> {
    let stats = fs::read_to_string(root.join("proc/spl/kstat/zfs/arcstats")).ok()?;
    field(&stats, "size")?.checked_sub(field(&stats, "c_min")?)
}

/// The folders of this process's memory cgroup and of its visible ancestors, under cgroup v1 or v2.
fn cgroup_folders(root: &Path) -> Option<Vec<PathBuf>> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let mut folders = Vec::new();
    for line in memberships.lines() {
        let mut fields = line.splitn(3, ':').skip(1);
        let mount = match fields.next()? {
            "" => root.join("sys/fs/cgroup"),
            controllers if controllers.split(',').any(|name| name == "memory") => root.join("sys/fs/cgroup/memory"),
            _ => continue,
        };
        // A container often has its own group mounted at the top, while the path is still the host's.
        folders.extend(Path::new(fields.next()?.trim_start_matches('/')).ancestors().map(|path| mount.join(path)));
    }
    Some(folders)
}

/// The memory left under one cgroup's limit, counting reclaimable caches as free. `None` if it states no limit.
fn cgroup_free(folder: &Path) -> Option<FreeMemory> {
    let number = |name| fs::read_to_string(folder.join(name)).ok()?.trim().parse::<u64>().ok();
    let (limit, used, prefix) = match number("memory.max") {
        Some(limit) => (limit, number("memory.current")?, ""),
        None => (number("memory.limit_in_bytes")?, number("memory.usage_in_bytes")?, "total_"),
    };
    let stat = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let reclaimable = ["active_file", "inactive_file", "slab_reclaimable"];
    let cache = reclaimable.iter().filter_map(|name| field(&stat, &format!("{prefix}{name}"))).sum();
    Some(FreeMemory { bytes: limit.saturating_sub(used.saturating_sub(cache)), cgroup_limit: Some(limit) })
}

/// The last number on the line that starts with `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.rev().find_map(|word| word.parse().ok()))?
    })
}

/// The bytes that this user may still write on a disk. It is `None` for a mount that reports no size.
pub(crate) fn free_space(disk: rustix::fs::StatVfs) -> Option<u64> {
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free(files: &[(&str, &str)]) -> FreeMemory {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", "MemTotal: 64 kB\nMemAvailable: 10 kB\n")].iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        free_memory_under(root.path()).unwrap()
    }

    #[test]
    fn an_ancestors_limit_counts_and_page_cache_is_free() {
        let found = free(&[
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "1000\n"),
            ("sys/fs/cgroup/pod/memory.current", "990\n"),
            ("sys/fs/cgroup/pod/memory.stat", "file 800\nshmem 100\ninactive_file 500\nactive_file 200\n"),
        ]);
        assert_eq!(found, FreeMemory { bytes: 710, cgroup_limit: Some(1000) });
    }

    #[test]
    fn a_version_1_group_mounted_at_the_top_counts() {
        let found = free(&[
            ("proc/self/cgroup", "5:cpu:/docker/x\n4:memory:/docker/x\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "900\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 400\n"),
        ]);
        assert_eq!(found, FreeMemory { bytes: 500, cgroup_limit: Some(1000) });
    }

    #[test]
    fn the_cache_of_zfs_is_free_down_to_its_floor() {
        let stats = "name  type data\nc_min  4  1000\nsize  4  5000\ndata_size  4  70\n";
        assert_eq!(free(&[("proc/spl/kstat/zfs/arcstats", stats)]).bytes, 10240 + 4000);
    }

    #[test]
    fn without_a_limit_the_host_decides() {
        assert_eq!(free(&[("proc/self/cgroup", "0::/\n")]), FreeMemory { bytes: 10240, cgroup_limit: None });
    }
}
