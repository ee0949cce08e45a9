//! Lets one process fetch a block while the others wait for it.
//!
//! The fetching process locks a claim file, which the system unlocks if that process dies. It also keeps moving the
//! file's date, as a heartbeat, so that the others notice if it has been stopped.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};

use super::block::CacheBlock;
use super::layout::is_locked;
use crate::base::error::Result;
use crate::base::runtime::blocking;

const POLL: Duration = Duration::from_millis(15);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// A holder that shows no heartbeat for this long is taken to be stopped.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) enum ClaimStatus {
    /// The block is in the cache, so nobody needs to fetch it.
    Stored,
    Acquired(BlockClaim),
    HeldElsewhere,
}

/// The right to fetch a block. The default holds no lock, which risks only a second fetch.
#[derive(Default)]
pub(crate) struct BlockClaim(Option<ClaimFile>);

struct ClaimFile {
    file: Arc<File>,
    path: PathBuf,
}

impl CacheBlock {
    fn claim_path(&self) -> PathBuf {
        self.file.folder().join(format!("{}-{}.claim", self.range.start, self.range.end))
    }

    pub(crate) async fn claim(&self) -> Result<ClaimStatus> {
        let block = self.clone();
        blocking(move || {
            let path = block.claim_path();
            let claim = match block.file.open_for_writing(&path) {
                Ok(file) if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) => {
                    return Ok(ClaimStatus::HeldElsewhere);
                }
                Ok(file) => BlockClaim(Some(ClaimFile { file: Arc::new(file), path })),
                Err(_) => BlockClaim::default(),
            };
            Ok(if block.is_stored() { ClaimStatus::Stored } else { ClaimStatus::Acquired(claim) })
        })
        .await
    }
}

impl BlockClaim {
    /// Runs `work`, and keeps up the heartbeat meanwhile.
    pub(crate) async fn with_heartbeat<T>(&self, work: impl Future<Output = T>) -> T {
        let heartbeat = async {
            loop {
                sleep(HEARTBEAT).await;
                if let Some(file) = self.0.as_ref().map(|claim| Arc::clone(&claim.file)) {
                    let _ = blocking(move || Ok(file.set_modified(SystemTime::now()))).await;
                }
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = heartbeat => never,
        }
    }
}

impl Drop for ClaimFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // Closing is not enough while a forked child has the descriptor too.
        let _ = self.file.unlock();
    }
}

/// Returns true once the block's claim is released, or false once its holder seems to be stopped.
pub(super) async fn wait_for_release(block: &CacheBlock) -> Result<bool> {
    let mut last_heartbeat = None;
    let mut seen_at = Instant::now();
    loop {
        let block = block.clone();
        let look = move || {
            let path = block.claim_path();
            Ok(is_locked(&path).then(|| path.metadata().and_then(|found| found.modified()).ok()))
        };
        match blocking(look).await? {
            None => return Ok(true),
            Some(heartbeat) if heartbeat != last_heartbeat => {
                last_heartbeat = heartbeat;
                seen_at = Instant::now();
            }
            Some(_) if seen_at.elapsed() > HEARTBEAT_TIMEOUT => return Ok(false),
            Some(_) => {}
        }
        sleep(POLL).await;
    }
}
