//! Keeps a load's threads and pinned memory near its GPU, on a machine with several memory nodes.

use std::fs;
use std::path::Path;

use super::Gpu;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct NumaNode {
    pub(super) number: usize,
    /// Those of its processors that this process may use. There may be none.
    pub(crate) cpus: Vec<usize>,
}

impl NumaNode {
    /// `None` if the machine has one node, or does not say which the GPU is on.
    pub(crate) fn of(gpu: &Gpu) -> Option<Self> {
        Self::find(Path::new("/sys"), &gpu.bus_id())
    }

    fn find(sys: &Path, bus_id: &str) -> Option<Self> {
        let read = |path: String| Some(fs::read_to_string(sys.join(path)).ok()?.trim().to_owned());
        let number = read(format!("bus/pci/devices/{}/numa_node", bus_id.to_ascii_lowercase()))?.parse().ok()?;
        let cpus = parse_list(&read(format!("devices/system/node/node{number}/cpulist"))?).unwrap_or_default();
        let is_one_of_several = parse_list(&read("devices/system/node/online".into())?)?.len() > 1;
        is_one_of_several.then(|| Self { number, cpus: cpus.into_iter().filter(|&cpu| is_allowed(cpu)).collect() })
    }

    /// Keeps the calling thread on the node.
    pub(crate) fn enter(&self) {
        #[cfg(target_os = "linux")]
        {
            let mut set = rustix::thread::CpuSet::new();
            self.cpus.iter().for_each(|&cpu| set.set(cpu));
            let _ = rustix::thread::sched_setaffinity(None, &set);
        }
    }

    /// Asks for the node's memory for whole pages that are yet to be touched. Containers may forbid that.
    #[allow(unsafe_code)]
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub(super) fn prefer(&self, pages: &mut [u8]) {
        #[cfg(target_os = "linux")]
        {
            let mut mask = vec![0u64; self.number / 64 + 2];
            mask[self.number / 64] = 1 << (self.number % 64);
            let start = pages.as_mut_ptr();
            let len = pages.len();
            let bits = 64 * mask.len();
            // SAFETY: the pages are ours, the mask has that many bits, and a policy changes no contents.
            unsafe { libc::syscall(libc::SYS_mbind, start, len, libc::MPOL_PREFERRED, mask.as_ptr(), bits, 0) };
        }
    }
}

#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn is_allowed(cpu: usize) -> bool {
    #[cfg(target_os = "linux")]
    return cpu < rustix::thread::CpuSet::MAX_CPU
        && rustix::thread::sched_getaffinity(None).is_ok_and(|set| set.is_set(cpu));
    #[cfg(not(target_os = "linux"))]
    false
}

/// Reads a list such as `0-15,32-47`.
fn parse_list(text: &str) -> Option<Vec<usize>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    Some(text.split(',').map(range).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::base::memory::Scratch;
    use crate::base::runtime::{Threads, blocking};

    fn allowed() -> Vec<usize> {
        (0..1024).filter(|&cpu| is_allowed(cpu)).collect()
    }

    fn find(gpu_node: &str, online: &str, cpus: &str) -> Option<NumaNode> {
        let sys = tempfile::tempdir().unwrap();
        let files = [
            ("bus/pci/devices/0000:3b:00.0/numa_node", gpu_node),
            ("devices/system/node/online", online),
            ("devices/system/node/node1/cpulist", cpus),
        ];
        for (path, text) in files.map(|(path, text)| (sys.path().join(path), text)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        NumaNode::find(sys.path(), "0000:3B:00.0")
    }

    #[test]
    fn a_node_has_the_processors_that_the_process_may_use() {
        let cpu = allowed()[0];
        assert_eq!(find("1", "0-1", &format!("{cpu},1000-1010")), Some(NumaNode { number: 1, cpus: vec![cpu] }));
        assert_eq!(find("1", "0-1", ""), Some(NumaNode { number: 1, cpus: Vec::new() }));
        assert_eq!(find("-1", "0-1", "0"), None);
        assert_eq!(find("1", "1", "0"), None);
    }

    #[test]
    fn readers_run_on_the_node() {
        let cpus = vec![allowed()[0]];
        let node = NumaNode { number: 0, cpus: cpus.clone() };
        let threads = Threads::start(1, move || node.enter()).unwrap();
        let seen = threads.spawn(async { (allowed(), blocking(|| Ok(allowed())).await.unwrap()) });
        assert_eq!(pollster::block_on(seen).unwrap(), (cpus.clone(), cpus));
    }

    #[test]
    fn memory_prefers_the_node() {
        let mut scratch = Scratch::default();
        let pages = scratch.get(2 << 20).unwrap();
        NumaNode { number: 0, cpus: Vec::new() }.prefer(pages);
        let refused = std::io::Error::last_os_error().raw_os_error() == Some(libc::EPERM);
        match fs::read_to_string("/proc/self/numa_maps") {
            Ok(maps) if !refused => assert!(maps.contains(&format!("{:x} prefer:0", pages.as_ptr().addr()))),
            _ => eprintln!("skipped: this system sets no memory policy"),
        }
    }
}
