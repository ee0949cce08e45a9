//! Reads facts about processes and memory from /proc. On a system without it, there appear to be no processes.

use std::fs;

/// The id of a process group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct GroupId(pub(super) i32);

impl GroupId {
    /// Whether this process lives, and is in another group.
    pub(super) fn excludes(self, pid: i32) -> bool {
        stat_fields(pid).is_some_and(|fields| fields.split_whitespace().nth(2) != Some(&self.0.to_string()))
    }
}

/// A process in a group.
pub(crate) struct Member {
    pub(crate) pid: i32,
    /// Seconds on a processor, with those of the children that it has reaped.
    pub(crate) cpu: f64,
    /// Its resident memory in bytes.
    pub(crate) resident: u64,
}

/// The living processes of the group, apart from the watchdog shell that leads it.
pub(crate) fn members(group: GroupId) -> Vec<Member> {
    process_ids().filter(|pid| *pid != group.0).filter_map(|pid| member(pid, group)).collect()
}

pub(super) fn process_ids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// What follows the process's name in its `stat`.
fn stat_fields(pid: i32) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?).rsplit_once(')')?.1.into())
}

fn member(pid: i32, group: GroupId) -> Option<Member> {
    let stat = stat_fields(pid)?;
    // The fields are numbered as in proc(5), where the third follows the name.
    let fields: Vec<_> = stat.split_whitespace().collect();
    let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
    // A process shows as a zombie while its other threads are still giving its memory back.
    if number(5)? != group.0 as u64 || (matches!(*fields.first()?, "Z" | "X") && number(20)? <= 1) {
        return None;
    }
    let ticks: u64 = (14..=17).filter_map(number).sum();
    let cpu = ticks as f64 / rustix::param::clock_ticks_per_second() as f64;
    Some(Member { pid, cpu, resident: number(24)? * rustix::param::page_size() as u64 })
}

impl Member {
    /// Its memory in bytes, with each shared page divided among the processes that share it.
    ///
    /// This is slow, because the kernel visits every page.
    pub(crate) fn memory(&self) -> u64 {
        field(&format!("/proc/{}/smaps_rollup", self.pid), "Pss:").map_or(self.resident, |kib| kib << 10)
    }
}

/// The number after `name` at the start of a line of the file.
fn field(path: &str, name: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The machine's memory, whatever its containers are limited to.
pub(crate) fn physical_memory() -> Option<u64> {
    field("/proc/meminfo", "MemTotal:").map(|kib| kib << 10)
}

/// How many processes the kernel has killed for lack of memory: in this container, or else on the machine.
pub(crate) fn oom_kills() -> u64 {
    let files = ["/sys/fs/cgroup/memory.events", "/proc/vmstat"];
    files.iter().find_map(|path| field(path, "oom_kill ")).unwrap_or(0)
}
