//! Engines as processes: started plainly or forked from a standby, watched, and ended with all their children.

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

use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use crate::engines::{Environment, Install, Job};
use crate::secrets::Secrets;
pub(crate) use endpoint::Endpoint;
use group::Group;
use leftovers::Leftovers;
pub(crate) use output::{Output, Pulse};
use socket::SocketFolder;
pub(crate) use standby::{Standby, Standbys, State as StandbyState};
pub(crate) use table::{GroupId, members, oom_kills, physical_memory};

/// The current folder is dropped from the path, or a folder there named `vllm` would be imported.
const BOOT: &str =
    "import sys; sys.path[:] = filter(None, sys.path); from weightlift._serve.launcher import main; main()";

/// What python/weightlift/_serve/launcher.py says, one to a line.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Message {
    /// With the id of the process that has.
    Imported(i32),
    /// With a wait status. Only a standby says this, of its child.
    Ended(i32),
}

struct Channel(Lines<BufReader<UnixStream>>);

impl Channel {
    /// Also returns the other end.
    fn new() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = BlockingStream::pair()?;
        ours.set_nonblocking(true)?;
        Ok((Self(BufReader::new(UnixStream::from_std(ours)?).lines()), theirs.into()))
    }

    async fn receive(&mut self) -> Option<Message> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }

    fn stream(&mut self) -> &mut UnixStream {
        self.0.get_mut().get_mut()
    }
}

/// One attempt at running an engine. Dropping it kills all its processes.
pub(crate) struct Process {
    group: Group,
    folder: SocketFolder,
    leftovers: Leftovers,
    secrets: Arc<Secrets>,
    pub(crate) output: Output,
    /// Given to the first process, and then closed here.
    writer: Option<io::PipeWriter>,
    child: Option<Child>,
    channel: Option<Channel>,
    pid: Option<i32>,
    status: Option<ExitStatus>,
    /// The parent of a forked engine, which must outlive it to say how it ended.
    standby: Option<Arc<Standby>>,
}

impl Process {
    /// Its output is logged under `name`.
    pub(crate) fn new(name: &str, environment: &Environment) -> io::Result<Self> {
        let (secrets, folder) = (Arc::new(Secrets::of(&environment.0)), SocketFolder::new()?);
        let (output, writer) = Output::new(name, Arc::clone(&secrets))?;
        let (child, channel, pid, status, standby) = Default::default();
        let (group, leftovers) = (Group::new(folder.path())?, Leftovers::new());
        Ok(Self {
            group,
            folder,
            leftovers,
            secrets,
            output,
            writer: Some(writer),
            child,
            channel,
            pid,
            status,
            standby,
        })
    }

    pub(crate) fn group(&self) -> GroupId {
        self.group.id
    }

    fn writer(&mut self) -> io::Result<io::PipeWriter> {
        self.writer.take().ok_or_else(|| io::Error::other("it was started twice"))
    }

    fn spawn(&mut self, mut command: Command, environment: &Environment, input: Stdio) -> io::Result<()> {
        let writer = self.writer()?;
        environment.apply(&mut command);
        command.stdin(input).stdout(writer.try_clone()?).stderr(writer).process_group(self.group.id.0);
        self.child = Some(command.spawn()?);
        Ok(())
    }

    fn spawn_python(&mut self, install: &Install, environment: &Environment, mode: &str) -> io::Result<()> {
        let (channel, theirs) = Channel::new()?;
        let mut command = Command::new(&install.program);
        command.args(["-c", BOOT, mode, install.engine.into(), env!("CARGO_PKG_VERSION")]);
        self.channel = Some(channel);
        self.spawn(command, environment, theirs.into())
    }

    /// Starts a Python engine on its imports, which need no model.
    pub(crate) fn begin(&mut self, install: &Install, environment: &Environment) -> io::Result<()> {
        self.spawn_python(install, environment, "plain")
    }

    /// The same, in a child of `standby`.
    pub(crate) fn fork(&mut self, standby: Arc<Standby>) -> io::Result<()> {
        let (channel, theirs) = Channel::new()?;
        standby.fork(self.group.id, theirs, self.writer()?.into())?;
        (self.channel, self.standby) = (Some(channel), Some(standby));
        Ok(())
    }

    /// Waits for the imports, and returns whether the process lived to finish them.
    pub(crate) async fn imported(&mut self) -> bool {
        let Some(channel) = &mut self.channel else { return false };
        match channel.receive().await {
            Some(Message::Imported(pid)) => self.pid = Some(pid),
            Some(Message::Ended(status)) => self.status = Some(ExitStatus::from_raw(status)),
            None => {}
        }
        self.pid.is_some()
    }

    /// Gives a Python engine its arguments, or starts any other with them.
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

    /// Waits for the engine's first process to end. `None` means that nobody saw how it did.
    pub(crate) async fn ended(&mut self) -> Option<ExitStatus> {
        if let Some(child) = &mut self.child {
            return child.wait().await.ok();
        }
        let Some(channel) = &mut self.channel else { return std::future::pending().await };
        while self.status.is_none() {
            match channel.receive().await {
                Some(Message::Ended(status)) => self.status = Some(ExitStatus::from_raw(status)),
                Some(Message::Imported(pid)) => self.pid = Some(pid),
                None => break,
            }
        }
        // If the standby died first, its child goes on without it.
        while self.status.is_none() && members(self.group.id).iter().any(|member| Some(member.pid) == self.pid) {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        self.status
    }

    /// Ends every process, and returns when their memory is free. They get `grace` to end by themselves.
    pub(crate) async fn end(&mut self, grace: Duration) {
        self.writer = None;
        let leftovers = self.leftovers.of(self.group.id);
        if !grace.is_zero() && (self.child.is_some() || self.pid.is_some()) {
            self.group.terminate();
            let _ = tokio::time::timeout(grace, self.ended()).await;
        }
        // A standby that has yet to fork finds the channel closed.
        self.channel = None;
        // A second call has nothing to wait for.
        self.pid = None;
        self.group.kill(self.child.take()).await;
        leftovers.iter().for_each(|path| _ = std::fs::remove_file(path));
        self.output.finish().await;
    }
}
