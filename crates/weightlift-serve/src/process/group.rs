//! A process group that cannot outlive the manager.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, waitpgid};
use tokio::process::{Child, Command};

use super::{GroupId, members};

/// Waits for the end of a pipe that only the manager holds, which comes even if that is killed.
const KEEPER: &str = r#"trap '' HUP INT TERM; read -r _; rm -rf -- "$0"; kill -s KILL 0"#;

/// Its leader is a shell that does nothing else, so the group exists before any engine does, and keeps its id.
pub(super) struct Group {
    pub(super) id: GroupId,
    keeper: Child,
}

impl Group {
    /// The keeper also removes `folder`, if the manager is killed before it can.
    pub(super) fn new(folder: &Path) -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", KEEPER]).arg(folder).env_clear().current_dir("/").process_group(0);
        let keeper = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { id: GroupId(keeper.id().ok_or(io::ErrorKind::NotFound)? as i32), keeper })
    }

    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.id.0)
    }

    fn signal(&self, signal: Signal) {
        // Once the keeper is reaped, the id may belong to strangers.
        if let Some(pid) = self.pid().filter(|_| self.keeper.id().is_some()) {
            let _ = kill_process_group(pid, signal);
        }
    }

    pub(super) fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    /// Returns when every member has gone. `child` is the one that the manager started.
    pub(super) async fn kill(&mut self, child: Option<Child>) {
        if self.keeper.id().is_none() {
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
        let _ = self.keeper.wait().await;
        // As a container's first process, the manager inherits the engine's orphans.
        while self.pid().is_some_and(|pid| matches!(waitpgid(pid, WaitOptions::NOHANG), Ok(Some(_)))) {}
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}
