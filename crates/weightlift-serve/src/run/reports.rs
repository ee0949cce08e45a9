//! Hears from an engine's workers how their start is going, and divides `load` on the timeline by that.
//!
//! Each report is one datagram from python/weightlift/_serve/reports.py, to a socket beside the engine's own.

use std::collections::BTreeMap;
use std::path::Path;
use std::pin::pin;

use serde::Deserialize;
use tokio::net::UnixDatagram;

use crate::engines::Job;
use crate::env;
use crate::failure::Phase;
use crate::scheduler::{CompileCache, PhaseGuard, RunHandle};

/// It is no longer than the name of the engine's socket, whose path is known to fit.
const SOCKET_NAME: &str = "report.sock";
const MAX_REPORT_BYTES: usize = 256;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Report {
    /// The worker has left its last phase for this one, or for none.
    Phase(Option<WorkerPhase>),
    CompileCache(CompileCache),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
enum WorkerPhase {
    Weights,
    Compile,
    WarmUp,
}

impl From<WorkerPhase> for Phase {
    fn from(phase: WorkerPhase) -> Self {
        match phase {
            WorkerPhase::Weights => Self::Weights,
            WorkerPhase::Compile => Self::Compile,
            WorkerPhase::WarmUp => Self::WarmUp,
        }
    }
}

/// It has no socket if none could be made, and `load` then stays undivided.
pub(super) struct Reports(Option<UnixDatagram>);

impl Reports {
    /// Listens in the private folder of `engine_socket`, and adds the address to `job`.
    pub(super) fn listen(engine_socket: &Path, job: &mut Job) -> Self {
        let path = engine_socket.with_file_name(SOCKET_NAME);
        job.env.insert(env::REPORTS.into(), path.to_string_lossy().into());
        Self(UnixDatagram::bind(&path).ok())
    }

    /// Records the reports until `work` has ended.
    pub(super) async fn during(self, handle: &RunHandle, work: impl Future<Output = ()>) {
        let Some(socket) = self.0 else { return work.await };
        let mut work = pin!(work);
        let mut workers = Workers { handle, phases: BTreeMap::new(), shown: None };
        let mut buffer = [0; MAX_REPORT_BYTES];
        loop {
            tokio::select! {
                biased;
                Ok(length) = socket.recv(&mut buffer) => workers.record(&buffer[..length]),
                () = &mut work => return,
            }
        }
    }
}

struct Workers<'a> {
    handle: &'a RunHandle,
    /// The phase that each is in, by its process id.
    phases: BTreeMap<u32, WorkerPhase>,
    shown: Option<(WorkerPhase, PhaseGuard<'a>)>,
}

impl Workers<'_> {
    /// The timeline shows the phase of the worker that is furthest behind, since the others wait for it.
    fn record(&mut self, datagram: &[u8]) {
        match serde_json::from_slice(datagram) {
            Ok((worker, Report::Phase(Some(phase)))) => drop(self.phases.insert(worker, phase)),
            Ok((worker, Report::Phase(None))) => drop(self.phases.remove(&worker)),
            Ok((_, Report::CompileCache(found))) => self.handle.found_compile_cache(found),
            Err(_) => {}
        }
        let earliest = self.phases.values().copied().min();
        if earliest != self.shown.as_ref().map(|(phase, _)| *phase) {
            self.shown = None;
            self.shown = earliest.map(|phase| (phase, self.handle.begin_phase(phase.into())));
        }
    }
}
