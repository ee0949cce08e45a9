//! `weightlift serve --compile`, which fills the compile caches ahead of time by starting each model once.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use weightlift::internal::printable;
use weightlift::{Error, ErrorCode, Result};

use crate::failure::Failure;
use crate::scheduler::{CompileCache, Scheduler};
use crate::spec::Setup;
use crate::{env, run, server};

/// No client is waiting, so a start may take any time as long as it does not stall.
const MAX_WAIT: Duration = Duration::from_secs(24 * 3600);

/// The result of starting each model.
#[derive(Serialize)]
pub struct Compiled {
    models: Vec<ModelStart>,
}

#[derive(Serialize)]
struct ModelStart {
    name: String,
    seconds: Option<f64>,
    /// Where its compiled code was found. It is `None` if the engine keeps none through weightlift.
    compile_cache: Option<CompileCache>,
    error: Option<Failure>,
}

impl Compiled {
    /// Whether any model did not start, or could not store what it compiled.
    pub fn has_errors(&self) -> bool {
        self.models.iter().any(|model| model.error.is_some())
    }
}

/// Starts the models one at a time, exactly as the manager would, but listens nowhere.
pub(crate) async fn compile(mut setup: Setup) -> Result<Compiled> {
    server::prepare(&setup)?;
    let mut signals = server::receive_signals()?;
    setup.server.max_wait = MAX_WAIT;
    for spec in &mut setup.models {
        spec.preload = false;
        spec.launch.env.insert(env::COMPILE_AHEAD.into(), "1".into());
    }
    // The disabled ones stay in the setup, since a model's share of the memory depends on there being others.
    let names: Vec<_> = setup.models.iter().filter(|spec| !spec.disabled).map(|spec| spec.name.clone()).collect();
    let scheduler = Scheduler::start(setup, run::RUNNER).await;
    let start_each = async {
        let mut models = Vec::new();
        for name in names {
            models.push(start_and_stop(&scheduler, name).await);
        }
        Compiled { models }
    };
    let outcome = tokio::select! {
        compiled = start_each => Ok(compiled),
        _ = signals.recv() => Err(Error::new(ErrorCode::Cancelled, "it was interrupted", "run it again to go on")),
    };
    scheduler.abort();
    let _ = tokio::time::timeout(server::ENGINE_EXIT_TIMEOUT, scheduler.wait_until_empty()).await;
    outcome
}

async fn start_and_stop(scheduler: &Arc<Scheduler>, name: String) -> ModelStart {
    let error = scheduler.load(&name).await.err().map(|refusal| refusal.failure);
    let start = scheduler.view(&name).and_then(|mut view| view.starts.pop()).filter(|_| error.is_none());
    scheduler.unload(&name, true).await;
    let seconds = start.as_ref().map(|start| start.seconds);
    ModelStart { name, seconds, compile_cache: start.and_then(|start| start.compile_cache), error }
}

impl fmt::Display for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ModelStart { name, seconds, compile_cache, error } in &self.models {
            write!(f, "{}: ", printable(name))?;
            let what = match compile_cache {
                Some(CompileCache::Miss) => "compiled and stored",
                Some(CompileCache::Shared) => "fetched from the shared cache",
                Some(CompileCache::Local) => "compiled already",
                None => "nothing to store",
            };
            match error {
                Some(failure) => writeln!(f, "{}", failure.to_string().replace('\n', "\n  "))?,
                None => writeln!(f, "{what}; it started in {:.1} s", seconds.unwrap_or_default())?,
            }
        }
        Ok(())
    }
}
