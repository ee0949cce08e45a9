//! Has a small process fetch an engine's compile caches from the shared cache, while the engine does its imports.

use std::io;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use crate::engines::{Environment, StartContext};
use crate::process::Process;

/// Dropping the result ends the process. A failure is ignored, since the engine fetches what it still lacks.
pub(super) fn begin(
    context: &StartContext<'_>,
    environment: &Environment,
) -> Option<AbortOnDropHandle<io::Result<()>>> {
    let install = context.model.install.clone();
    if context.model.source.shared_cache.is_none() || !install.engine.driver().shares_compile_caches(context.launch) {
        return None;
    }
    let job = install.engine.job(context).ok()?;
    let mut process = Process::new(context.name, environment).ok()?;
    let environment = environment.clone();
    Some(AbortOnDropHandle::new(tokio::spawn(async move {
        process.begin_prefetch(&install, &environment)?;
        process.run(&install.program, &environment, &job).await?;
        process.ended().await;
        process.end(Duration::ZERO).await;
        Ok(())
    })))
}
