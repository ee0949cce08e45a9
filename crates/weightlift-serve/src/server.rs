//! The life of the manager itself: listen, follow signals, drain, and leave nothing behind.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use weightlift::Result;

use crate::http::{self, App};
use crate::reload::{Provider, Reloader};
use crate::scheduler::Scheduler;
use crate::{env, log, os_failure, run};

type Routes = Box<dyn FnOnce(&App) -> Router<App> + Send>;

/// What differs between `serve`, `ovms` and `runpod`, once they have a setup.
pub(crate) struct Front {
    pub(crate) routes: Routes,
    /// Within what time a change to the config is followed.
    pub(crate) poll: Option<Duration>,
}

pub(crate) struct Running {
    pub(crate) app: App,
    pub(crate) address: SocketAddr,
    signals: mpsc::UnboundedReceiver<i32>,
    front: JoinHandle<Vec<()>>,
    watcher: Option<JoinHandle<()>>,
}

fn signals() -> Result<mpsc::UnboundedReceiver<i32>> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM]).map_err(|error| os_failure("take signals", &error))?;
    let (sender, receiver) = mpsc::unbounded_channel();
    std::thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));
    Ok(receiver)
}

/// Each request takes two files, and the usual limit is 1024.
fn raise_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(65_536);
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

pub(crate) async fn serve(provider: Provider, front: Front) -> Result<()> {
    until_stopped(Running::start(provider, front).await?).await
}

pub(crate) async fn until_stopped(mut running: Running) -> Result<()> {
    running.stopped().await;
    running.shut_down().await;
    Ok(())
}

impl Running {
    pub(crate) async fn start(provider: Provider, Front { routes, poll }: Front) -> Result<Self> {
        let setup = provider()?;
        raise_file_limit();
        crate::model::make_private(&setup.server.cache_dir)?;
        let (signals, mut listeners, mut addresses) = (signals()?, Vec::new(), Vec::new());
        for host in setup.server.host.split(',') {
            let listener = http::listen(host.trim(), setup.server.port).await?;
            addresses.push(listener.local_addr().map_err(|error| os_failure("listen", &error))?);
            listeners.push(listener);
        }
        let names: Vec<_> = setup.models.iter().map(|model| model.name.as_str()).collect();
        for address in &addresses {
            log::info("", format!("listening on http://{address} for {}", names.join(", ")));
            if !address.ip().is_loopback() && setup.server.api_keys.is_empty() {
                log::warn("", format!("anyone who can reach that address can use the models; set {}", env::API_KEY));
            }
        }

        let scheduler = Scheduler::start(setup.clone(), run::RUNNER).await;
        let reloader = Reloader::new(provider, Arc::clone(&scheduler), setup);
        let watcher = poll.map(|poll| tokio::spawn(Arc::clone(&reloader).watch(poll)));
        let app = App { scheduler, reloader, closed: CancellationToken::new() };
        let routes = routes(&app);
        let serve = |listener| http::serve(listener, app.clone(), routes.clone());
        let front = tokio::spawn(futures_util::future::join_all(listeners.into_iter().map(serve)));
        Ok(Self { app, address: addresses[0], signals, front, watcher })
    }

    /// Waits for SIGTERM or SIGINT, and reloads on SIGHUP meanwhile.
    pub(crate) async fn stopped(&mut self) {
        while self.signals.recv().await == Some(SIGHUP) {
            let _ = self.app.reloader.reload().await;
        }
    }

    pub(crate) async fn shut_down(mut self) {
        log::info("", "shutting down once the requests under way are answered; a second signal ends them");
        self.watcher.iter().for_each(JoinHandle::abort);
        let scheduler = Arc::clone(&self.app.scheduler);
        scheduler.close();
        tokio::select! {
            () = scheduler.emptied() => {}
            () = tokio::time::sleep(scheduler.server().drain_timeout) => {}
            () = self.stopped() => {}
        }
        scheduler.abort();
        // Whatever is left after this is killed as the runtime drops it.
        let _ = tokio::time::timeout(Duration::from_secs(5), scheduler.emptied()).await;
        self.app.closed.cancel();
        let _ = tokio::time::timeout(Duration::from_secs(1), self.front).await;
    }
}
