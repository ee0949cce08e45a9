//! Lets one process fetch a block while the others wait for it.
//!
//! The holder locks a file beside the block, which a crash unlocks, and keeps moving its date, which a stopped process
//! does not.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};

use super::Block;
use super::folder::{is_locked, private_file};
use crate::Result;
use crate::session::blocking;

const POLL: Duration = Duration::from_millis(15);
const PULSE: Duration = Duration::from_millis(500);
/// A holder that shows no pulse for this long is taken for stopped.
const FLAT: Duration = Duration::from_secs(4);

pub(crate) enum Standing {
    Stored,
    Mine(Claim),
    Theirs,
}

/// The default holds no lock, which risks only a second fetch.
#[derive(Default)]
pub(crate) struct Claim(Option<(Arc<File>, PathBuf)>);

impl Block {
    fn claim_path(&self) -> PathBuf {
        self.path().with_extension("claim")
    }

    pub(crate) async fn claim(&self) -> Result<Standing> {
        let block = self.clone();
        blocking(move || {
            let path = block.claim_path();
            let claim = match block.shelf.within(|| private_file().create(true).open(&path)) {
                Ok(file) if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) => return Ok(Standing::Theirs),
                Ok(file) => Claim(Some((Arc::new(file), path))),
                Err(_) => Claim::default(),
            };
            Ok(if block.is_stored() { Standing::Stored } else { Standing::Mine(claim) })
        })
        .await
    }
}

impl Claim {
    /// Runs `work`, showing a pulse meanwhile.
    pub(crate) async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        let pulse = async {
            loop {
                sleep(PULSE).await;
                if let Some(file) = self.0.as_ref().map(|(file, _)| Arc::clone(file)) {
                    let _ = blocking(move || Ok(file.set_modified(SystemTime::now()))).await;
                }
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = pulse => never,
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some((file, path)) = &self.0 {
            let _ = fs::remove_file(path);
            // Closing is not enough while a forked child has the descriptor too.
            let _ = file.unlock();
        }
    }
}

/// Waits until the block's claim is let go, and returns true, or until its holder seems stopped.
pub(super) async fn watch(block: &Block) -> Result<bool> {
    let mut last = (None, Instant::now());
    loop {
        let path = block.claim_path();
        let look = move || Ok(is_locked(&path).then(|| path.metadata().and_then(|found| found.modified()).ok()));
        match blocking(look).await? {
            None => return Ok(true),
            Some(pulse) if pulse != last.0 => last = (pulse, Instant::now()),
            Some(_) if last.1.elapsed() > FLAT => return Ok(false),
            Some(_) => {}
        }
        sleep(POLL).await;
    }
}
