//! Starts an engine's process, directly or by forking a standby, and later ends it with all its children.

mod endpoint;
mod group;
mod leftovers;
mod output;
mod socket;
mod standby;
mod table;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream as BlockingStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use endpoint::Endpoint;
use group::ProcessGroup;
use leftovers::Leftovers;
pub(crate) use output::{EngineOutput, OutputClock};
use serde::Deserialize;
use socket::SocketFolder;
pub(crate) use socket::remove_abandoned;
pub(crate) use standby::{Standby, StandbyState, Standbys};
pub(crate) use table::{GroupId, members, oom_kills, physical_memory};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use weightlift::internal::Lease;

use crate::engines::{Environment, Install, Job};
use crate::secrets::Secrets;

/// Runs python/weightlift/_serve/launcher.py. The current folder is first dropped from the module path, or a folder
/// there with an engine's name would be imported in its place.
const LAUNCHER_SCRIPT: &str =
    "import sys; sys.path[:] = filter(None, sys.path); from weightlift._serve.launcher import main; main()";

/// A message from the Python launcher, sent as one line of JSON.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum LauncherMessage {
    /// The process with this id has finished its imports.
    Imported(i32),
    /// A standby's child has ended with this wait status. Only the standby can know that, so it sends this.
    Ended(i32),
}

/// The socket over which the manager talks to a Python launcher.
struct LauncherChannel(Lines<BufReader<UnixStream>>);

impl LauncherChannel {
    /// Also returns the end to give to the launcher.
    fn new() -> io::Result<(Self, OwnedFd)> {
        let (manager_end, child_end) = BlockingStream::pair()?;
        manager_end.set_nonblocking(true)?;
        Ok((Self(BufReader::new(UnixStream::from_std(manager_end)?).lines()), child_end.into()))
    }

    async fn receive(&mut self) -> Option<LauncherMessage> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }

    fn stream(&mut self) -> &mut UnixStream {
        self.0.get_mut().get_mut()
    }
}

/// One attempt at running an engine. Dropping it kills all its processes.
pub(crate) struct Process {
    /// This is dropped first, since it can tell the engine's files only while the group lives.
    leftovers: Leftovers,
    group: ProcessGroup,
    folder: SocketFolder,
    secrets: Arc<Secrets>,
    pub(crate) output: EngineOutput,
    /// The pipe that the engine prints to. It is given away at the start, so that it closes when the engine ends.
    output_writer: Option<io::PipeWriter>,
    /// The engine's first process, unless it was forked from a standby.
    child: Option<Child>,
    channel: Option<LauncherChannel>,
    /// The id of a Python engine's first process, once it has finished its imports.
    pid: Option<i32>,
    /// How a forked engine ended, once its standby has said.
    status: Option<ExitStatus>,
    /// The parent of a forked engine, which must outlive it to say how it ended.
    standby: Option<Arc<Standby>>,
    /// Keeps the config and the tokenizer with which the engine was started, if it may go on to serve other models.
    pub(crate) config_lease: Option<Lease>,
}

impl Process {
    /// Prepares for an engine, but starts none yet. Its output will be logged under `name`.
    pub(crate) fn new(name: &str, environment: &Environment) -> io::Result<Self> {
        let secrets = Arc::new(Secrets::of(&environment.0));
        let folder = SocketFolder::new()?;
        let (output, output_writer) = EngineOutput::new(name, Arc::clone(&secrets))?;
        let group = ProcessGroup::new(folder.path())?;
        Ok(Self {
            leftovers: Leftovers::watch(group.id, folder.path()),
            group,
            folder,
            secrets,
            output,
            output_writer: Some(output_writer),
            child: None,
            channel: None,
            pid: None,
            status: None,
            standby: None,
            config_lease: None,
        })
    }

    pub(crate) fn group(&self) -> GroupId {
        self.group.id
    }

    fn take_output_writer(&mut self) -> io::Result<io::PipeWriter> {
        self.output_writer.take().ok_or_else(|| io::Error::other("it was started twice"))
    }

    fn spawn(&mut self, mut command: Command, environment: &Environment, input: Stdio) -> io::Result<()> {
        let output_writer = self.take_output_writer()?;
        environment.apply(&mut command);
        command.stdin(input).stdout(output_writer.try_clone()?).stderr(output_writer).process_group(self.group.id.0);
        let child = self.child.insert(command.spawn()?);
        self.leftovers.set_first_process(child.id().map(|pid| pid as i32));
        Ok(())
    }

    fn spawn_python(&mut self, install: &Install, environment: &Environment, mode: &str) -> io::Result<()> {
        let (channel, child_end) = LauncherChannel::new()?;
        let mut command = Command::new(&install.program);
        command.args(["-c", LAUNCHER_SCRIPT, mode, install.engine.into(), env!("CARGO_PKG_VERSION")]);
        self.channel = Some(channel);
        self.spawn(command, environment, child_end.into())
    }

    /// Starts a Python engine on its imports, which need no model.
    pub(crate) fn begin(&mut self, install: &Install, environment: &Environment) -> io::Result<()> {
        self.spawn_python(install, environment, "plain")
    }

    /// Starts a Python engine's launcher to fetch the compile caches for a job, and to do nothing else.
    pub(crate) fn begin_prefetch(&mut self, install: &Install, environment: &Environment) -> io::Result<()> {
        self.spawn_python(install, environment, "prefetch")
    }

    /// Starts a Python engine as a child of `standby`, which has done the imports already.
    pub(crate) fn fork(&mut self, standby: Arc<Standby>) -> io::Result<()> {
        let (channel, child_end) = LauncherChannel::new()?;
        standby.fork(self.group.id, child_end, self.take_output_writer()?.into())?;
        self.channel = Some(channel);
        self.standby = Some(standby);
        Ok(())
    }

    /// Waits for the imports, and returns whether the process lived to finish them.
    pub(crate) async fn imported(&mut self) -> bool {
        let Some(channel) = &mut self.channel else { return false };
        match channel.receive().await {
            Some(LauncherMessage::Imported(pid)) => self.pid = Some(pid),
            Some(LauncherMessage::Ended(status)) => self.status = Some(ExitStatus::from_raw(status)),
            None => {}
        }
        self.pid.is_some()
    }

    /// Sends `job` to a Python engine that has finished its imports. Otherwise, starts `program` with it.
    pub(crate) async fn run(&mut self, program: &Path, environment: &Environment, job: &Job) -> io::Result<()> {
        if let Some(channel) = &mut self.channel {
            // A process that has died is reported by `ended`.
            let _ = channel.stream().write_all((serde_json::to_string(job)? + "\n").as_bytes()).await;
            return Ok(());
        }
        let mut command = Command::new(program);
        command.args(&job.args);
        self.spawn(command, environment, Stdio::null())
    }

    /// Waits for the engine's first process to end. Returns `None` if its status could not be learnt.
    pub(crate) async fn ended(&mut self) -> Option<ExitStatus> {
        if let Some(child) = &mut self.child {
            return child.wait().await.ok();
        }
        let Some(channel) = &mut self.channel else { return std::future::pending().await };
        while self.status.is_none() {
            match channel.receive().await {
                Some(LauncherMessage::Ended(status)) => self.status = Some(ExitStatus::from_raw(status)),
                Some(LauncherMessage::Imported(pid)) => self.pid = Some(pid),
                None => break,
            }
        }
        // If the standby died first, its child runs on, and can only be watched for in /proc.
        while self.status.is_none() && members(self.group.id).iter().any(|member| Some(member.pid) == self.pid) {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        self.status
    }

    /// Notes the shared memory that the engine has made so far, so that it is removed even if the engine is killed.
    pub(crate) async fn note_shared_memory(&self) {
        self.leftovers.look().await;
    }

    /// Ends every process, and returns when their memory is free. They get `grace` to end by themselves.
    pub(crate) async fn end(&mut self, grace: Duration) {
        self.output_writer = None;
        self.leftovers.look().await;
        if !grace.is_zero() && (self.child.is_some() || self.pid.is_some()) {
            self.group.terminate();
            let _ = tokio::time::timeout(grace, self.ended()).await;
            self.leftovers.look().await;
        }
        // If a standby forks after this, its child finds the channel closed and exits.
        self.channel = None;
        // This keeps a second call from waiting out the grace period again.
        self.pid = None;
        self.group.kill(self.child.take()).await;
        self.leftovers.remove();
        self.output.finish().await;
    }
}
