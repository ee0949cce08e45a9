//! A process group that cannot outlive the manager.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, waitpgid};
use tokio::process::{Child, Command};

use super::{GroupId, leftovers, members};

/// Waits for its standard input to close. Only the manager holds the other end of that pipe, so it closes however the
/// manager ends, even by SIGKILL. Then it removes the files of the folder `$2` that the record `$1` lists, removes the
/// engine's folder `$0`, and kills its own process group.
const WATCHDOG_SCRIPT: &str = r#"trap '' HUP INT TERM; read -r _
cat -- "$0/$1" | while read -r _ name; do rm -f -- "$2/$name"; done
rm -rf -- "$0"; kill -s KILL 0"#;

/// A process group whose leader is the watchdog shell. So the group exists before any engine joins it, and its id
/// stays reserved after the engine has gone.
pub(super) struct ProcessGroup {
    pub(super) id: GroupId,
    watchdog: Child,
}

impl ProcessGroup {
    /// The watchdog also removes `folder` and the shared memory that is recorded there, if the manager is killed.
    pub(super) fn new(folder: &Path) -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", WATCHDOG_SCRIPT]).arg(folder).args([leftovers::RECORD, leftovers::FOLDER]);
        command.env_clear().current_dir("/").process_group(0);
        let watchdog = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { id: GroupId(watchdog.id().ok_or(io::ErrorKind::NotFound)? as i32), watchdog })
    }

    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.id.0)
    }

    fn signal(&self, signal: Signal) {
        // Once the watchdog has been reaped, the system may give its id to an unrelated process.
        if let Some(pid) = self.pid().filter(|_| self.watchdog.id().is_some()) {
            let _ = kill_process_group(pid, signal);
        }
    }

    pub(super) fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    /// Kills every member, and returns when all have gone. `child` is the one that the manager started and must reap.
    pub(super) async fn kill(&mut self, child: Option<Child>) {
        if self.watchdog.id().is_none() {
            return;
        }
        self.signal(Signal::KILL);
        if let Some(mut child) = child {
            let _ = child.start_kill();
            let _ = child.wait().await;
        }
        while !members(self.id).is_empty() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let _ = self.watchdog.wait().await;
        // As a container's first process, the manager inherits the engine's orphans.
        while self.pid().is_some_and(|pid| matches!(waitpgid(pid, WaitOptions::NOHANG), Ok(Some(_)))) {}
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}
