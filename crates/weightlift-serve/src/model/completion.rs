//! Makes the weights whole in the cache after their engine has become ready, so that they can start in an outage.
//!
//! An engine that loads while the weights are fetched can be ready first, since it may not need every tensor.

use std::sync::{Arc, Weak};
use std::time::Duration;

use weightlift::internal::Lease;
use weightlift::{Checkpoint, LoadOptions};

use super::cache;
use crate::log;

/// The pause before each attempt. Room in the cache may come only when the version before has drained.
const PAUSES: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(30), Duration::from_secs(330)];
const RUN_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// It gives up when the run that holds `lease` ends. `name` is the model's, for the log.
pub(super) fn complete_in_background(
    name: &str,
    checkpoint: Arc<Checkpoint>,
    options: LoadOptions,
    lease: Weak<Lease>,
) {
    let name = name.to_owned();
    let complete = async move {
        let mut cause = String::new();
        for pause in PAUSES {
            tokio::time::sleep(pause).await;
            let Err(error) = checkpoint.source_files().prefetch(&options).await else {
                return options.reporter.iter().for_each(|reporter| cache::log_sharing(&reporter.report(), &name));
            };
            cause = error.message().into();
        }
        log::warn(&name, format!("it cannot start during an outage, since the cache has only a part of it: {cause}"));
    };
    let run_ended = async move {
        while lease.strong_count() > 0 {
            tokio::time::sleep(RUN_CHECK_INTERVAL).await;
        }
    };
    tokio::spawn(async {
        tokio::select! {
            () = complete => {}
            () = run_ended => {}
        }
    });
}
