//! Standbys: processes that have done a Python engine's imports, and hold no model or device.
//!
//! An engine that is forked from one starts without waiting for its imports.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Serialize;
use tokio_util::task::AbortOnDropHandle;

use super::{GroupId, Process};
use crate::engines::{Environment, Install};
use crate::log;
use crate::support::lock;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StandbyState {
    /// It is doing the imports.
    Starting,
    Ready,
    /// It died after its imports, and will be replaced when one is next needed.
    Stopped,
    /// It died during its imports. It is not replaced, since another would do the same.
    Failed,
}

/// A standby process, which is killed when this is dropped.
pub(crate) struct Standby {
    pub(crate) group: GroupId,
    socket: OwnedFd,
    state: Arc<Mutex<StandbyState>>,
    _watcher: AbortOnDropHandle<()>,
}

impl Standby {
    fn start(install: &Install, environment: &Environment) -> io::Result<Self> {
        let name = format!("{} standby", install.engine);
        let mut process = Process::new(&name, environment)?;
        process.spawn_python(install, environment, "standby")?;
        let socket = process.channel.as_mut().ok_or(io::ErrorKind::NotFound)?.stream().as_fd().try_clone_to_owned()?;
        let group = process.group();
        let state = Arc::new(Mutex::new(StandbyState::Starting));
        let began = Instant::now();
        let shared = Arc::clone(&state);
        let watch = async move {
            let imported = process.imported().await;
            if imported {
                *lock(&shared) = StandbyState::Ready;
                log::info(&name, format!("ready in {:.1} s", began.elapsed().as_secs_f64()));
                process.ended().await;
            }
            *lock(&shared) = if imported { StandbyState::Stopped } else { StandbyState::Failed };
            process.end(Duration::ZERO).await;
            log::warn(&name, if imported { "it has died" } else { "it did not start, so engines start without it" });
        };
        Ok(Self { group, socket, state, _watcher: AbortOnDropHandle::new(tokio::spawn(watch)) })
    }

    pub(crate) fn state(&self) -> StandbyState {
        *lock(&self.state)
    }

    pub(crate) fn is_alive(&self) -> bool {
        matches!(self.state(), StandbyState::Starting | StandbyState::Ready)
    }

    /// Asks for a child in `group` that talks to the manager over `channel` and prints to `output`.
    ///
    /// The request waits in the socket until the imports are done.
    pub(super) fn fork(&self, group: GroupId, channel: OwnedFd, output: OwnedFd) -> io::Result<()> {
        let files = [channel.as_fd(), output.as_fd()];
        let mut space = [MaybeUninit::uninit(); 64];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(&self.socket, &[IoSlice::new(&group.0.to_le_bytes())], &mut control, SendFlags::empty())?;
        Ok(())
    }
}

/// The standbys in use. Models share one only if their installation and environment are the same, because imports read
/// environment variables.
#[derive(Default)]
pub(crate) struct Standbys(Mutex<BTreeMap<(Install, Environment), Weak<Standby>>>);

impl Standbys {
    /// Returns the standby for this installation and environment, and starts one if there is none.
    pub(crate) fn get(&self, install: &Install, environment: &Environment) -> io::Result<Arc<Standby>> {
        let mut all = lock(&self.0);
        all.retain(|_, standby| standby.strong_count() > 0);
        let known = all.entry((install.clone(), environment.clone())).or_default();
        if let Some(standby) = known.upgrade().filter(|standby| standby.state() != StandbyState::Stopped) {
            return Ok(standby);
        }
        let standby = Arc::new(Standby::start(install, environment)?);
        *known = Arc::downgrade(&standby);
        Ok(standby)
    }
}
