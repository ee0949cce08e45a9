//! Shows the library's `tracing` events.

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::time::uptime;
use tracing_subscriber::prelude::*;

/// A filter that passes only weightlift's own events. Events from the cloud SDKs can contain credentials.
pub fn own_events() -> Targets {
    Targets::new().with_target("weightlift", LevelFilter::DEBUG)
}

/// Prints each event on standard error from now on, with the seconds since this call.
pub(crate) fn print_events() {
    let printer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_timer(uptime()).with_target(false);
    // A closed standard error must not end the load.
    let _ = tracing_subscriber::registry().with(printer.log_internal_errors(false)).with(own_events()).try_init();
}
