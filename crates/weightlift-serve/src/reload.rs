//! Reads the config again, and passes its changes to the scheduler. A bad config leaves the running models alone.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;

use crate::failure::{Failure, Result};
use crate::log;
use crate::scheduler::Scheduler;
use crate::spec::Setup;

/// A function that reads the config as it is now. It may block.
pub(crate) type ConfigReader = Arc<dyn Fn() -> weightlift::Result<Setup> + Send + Sync>;

pub(crate) struct Reloader {
    config_reader: ConfigReader,
    scheduler: Arc<Scheduler>,
    /// The config that the scheduler has. It is locked during a read, so that an older read never follows a newer one.
    applied: Mutex<Setup>,
}

impl Reloader {
    /// `applied` is the config with which the scheduler was started.
    pub(crate) fn new(config_reader: ConfigReader, scheduler: Arc<Scheduler>, applied: Setup) -> Arc<Self> {
        for warning in &applied.warnings {
            log::warn("", warning);
        }
        Arc::new(Self { config_reader, scheduler, applied: Mutex::new(applied) })
    }

    /// Reads and applies the config now, and looks for changes to the files of the models that are running.
    ///
    /// Returns whether the config had changed. It does not wait for the rollouts that follow.
    pub(crate) async fn reload(&self) -> Result<bool> {
        let mut applied = self.applied.lock().await;
        let has_changed = self.apply(self.read().await, &mut applied)?;
        self.scheduler.recheck();
        Ok(has_changed)
    }

    /// Applies each change to the config within `period`, and never returns.
    ///
    /// A change is applied only after two reads in a row have agreed, so that a file that is half written is not used.
    pub(crate) async fn watch(self: Arc<Self>, period: Duration) {
        let mut previous_read = None;
        loop {
            tokio::time::sleep(period / 2).await;
            let mut applied = self.applied.lock().await;
            let read = self.read().await;
            if previous_read.as_ref() == Some(&read) {
                // The scheduler logs the error, and keeps it for the API.
                let _ = self.apply(read.clone(), &mut applied);
            }
            previous_read = Some(read);
        }
    }

    async fn read(&self) -> Result<Setup> {
        let config_reader = Arc::clone(&self.config_reader);
        match tokio::task::spawn_blocking(move || config_reader()).await {
            Ok(read) => Ok(read?),
            Err(error) => Err(Failure::bug(format!("reading the config failed: {error}"))),
        }
    }

    /// Gives the scheduler the config that was read, or the error. Returns whether the config had changed.
    fn apply(&self, read: Result<Setup>, applied: &mut Setup) -> Result<bool> {
        self.scheduler.set_config_error(read.as_ref().err().cloned());
        let setup = read?;
        if setup == *applied {
            return Ok(false);
        }
        for warning in setup.warnings.iter().filter(|warning| !applied.warnings.contains(warning)) {
            log::warn("", warning);
        }
        if setup.server.host != applied.server.host || setup.server.port != applied.server.port {
            log::warn("", "a new `host` or `port` takes effect only after a restart");
        }
        log::info("", "the config was reloaded");
        self.scheduler.apply(setup.clone());
        *applied = setup;
        Ok(true)
    }
}
