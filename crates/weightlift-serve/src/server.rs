//! Starts the manager, handles its signals, and shuts it down.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use weightlift::Result;

use crate::http::{self, App};
use crate::reload::{ConfigReader, Reloader};
use crate::scheduler::Scheduler;
use crate::spec::Setup;
use crate::support::os_failure;
use crate::{env, log, memory, run};

/// Each request takes two file descriptors, and the usual limit is only 1024.
const WANTED_FILE_LIMIT: u64 = 65_536;
/// How long a shutdown waits for the engines to exit. Any that are left are killed as the runtime drops their tasks.
pub(crate) const ENGINE_EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long it then waits for the last replies to be sent.
const LAST_REPLIES_TIMEOUT: Duration = Duration::from_secs(1);

type BuildRoutes = Box<dyn FnOnce(&App) -> Router<App> + Send>;

/// What differs between the commands `serve`, `ovms` and `runpod`, apart from where their config comes from.
pub(crate) struct Frontend {
    pub(crate) routes: BuildRoutes,
    /// The time within which a change to the config is applied, or `None` to reload only when asked to.
    pub(crate) poll: Option<Duration>,
}

/// A manager that is serving. Dropping it stops every model at once, where `shut_down` lets requests finish.
pub(crate) struct Manager {
    pub(crate) app: App,
    /// The first of the addresses on which it listens.
    pub(crate) address: SocketAddr,
    signals: mpsc::UnboundedReceiver<i32>,
    http_servers: JoinHandle<Vec<()>>,
    config_watcher: Option<JoinHandle<()>>,
}

/// Serves until SIGTERM or SIGINT, and then shuts down.
pub(crate) async fn serve(config_reader: ConfigReader, frontend: Frontend) -> Result<()> {
    until_stopped(Manager::start(config_reader, frontend).await?).await
}

/// Waits for SIGTERM or SIGINT, and then shuts down.
pub(crate) async fn until_stopped(mut manager: Manager) -> Result<()> {
    manager.stopped().await;
    manager.shut_down().await;
    Ok(())
}

impl Manager {
    pub(crate) async fn start(config_reader: ConfigReader, frontend: Frontend) -> Result<Self> {
        let setup = config_reader()?;
        prepare(&setup)?;
        let signals = receive_signals()?;
        let mut listeners = Vec::new();
        let mut addresses = Vec::new();
        for host in setup.server.host.split(',') {
            let listener = http::listen(host.trim(), setup.server.port).await?;
            addresses.push(listener.local_addr().map_err(|error| os_failure("listen", &error))?);
            listeners.push(listener);
        }
        log_addresses(&addresses, &setup);

        let scheduler = Scheduler::start(setup.clone(), run::RUNNER).await;
        let reloader = Reloader::new(config_reader, Arc::clone(&scheduler), setup);
        let config_watcher = frontend.poll.map(|period| tokio::spawn(Arc::clone(&reloader).watch(period)));
        let app = App::new(scheduler, reloader);
        let routes = (frontend.routes)(&app);
        let servers = listeners.into_iter().map(|listener| http::serve(listener, app.clone(), routes.clone()));
        let http_servers = tokio::spawn(futures_util::future::join_all(servers));
        Ok(Self { app, address: addresses[0], signals, http_servers, config_watcher })
    }

    /// Waits for SIGTERM or SIGINT, and reloads the config on each SIGHUP meanwhile.
    pub(crate) async fn stopped(&mut self) {
        while self.signals.recv().await == Some(SIGHUP) {
            let _ = self.app.reloader.reload().await;
        }
    }

    /// Lets the requests under way finish, until `shutdown_timeout` or a second signal, and then stops every model.
    pub(crate) async fn shut_down(mut self) {
        log::info("", "shutting down once the requests under way are answered; a second signal ends them");
        if let Some(watcher) = &self.config_watcher {
            watcher.abort();
        }
        let scheduler = Arc::clone(&self.app.scheduler);
        scheduler.close();
        tokio::select! {
            () = scheduler.wait_until_empty() => {}
            () = tokio::time::sleep(scheduler.server().shutdown_timeout) => {}
            () = self.stopped() => {}
        }
        scheduler.abort();
        let _ = tokio::time::timeout(ENGINE_EXIT_TIMEOUT, scheduler.wait_until_empty()).await;
        self.app.closed.cancel();
        let _ = tokio::time::timeout(LAST_REPLIES_TIMEOUT, &mut self.http_servers).await;
    }
}

impl Drop for Manager {
    /// Without this, the scheduler would take each run that the ending runtime drops for a failure, and start another.
    fn drop(&mut self) {
        self.app.scheduler.abort();
    }
}

/// Readies this process and its folders for running engines.
pub(crate) fn prepare(setup: &Setup) -> Result<()> {
    raise_file_limit();
    crate::model::make_private(&setup.server.cache_dir)?;
    setup.server.shared_cache.as_deref().map(weightlift::internal::SharedCache::check_location).transpose()?;
    crate::process::remove_abandoned();
    Ok(())
}

pub(crate) fn receive_signals() -> Result<mpsc::UnboundedReceiver<i32>> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM]).map_err(|error| os_failure("take signals", &error))?;
    let (sender, receiver) = mpsc::unbounded_channel();
    std::thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));
    Ok(receiver)
}

fn raise_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(WANTED_FILE_LIMIT);
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

fn log_addresses(addresses: &[SocketAddr], setup: &Setup) {
    let names: Vec<_> = setup.models.iter().map(|model| model.name.as_str()).collect();
    for address in addresses {
        log::info("", format!("listening on http://{address} for {}", names.join(", ")));
        if !address.ip().is_loopback() && setup.server.api_keys.is_empty() {
            log::warn("", format!("anyone who can reach that address can use the models; set {}", env::API_KEY));
        }
    }
}

/// Runs a command's work on a new runtime, and then flushes the log.
pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> Result<T> {
    memory::share_one_heap();
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
    let runtime = runtime.map_err(|error| os_failure("start its threads", &error))?;
    let outcome = runtime.block_on(work);
    // A read from a dead network mount may never return, so the runtime's threads are not waited for without limit.
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    log::flush();
    Ok(outcome)
}
