//! Shows the library's `tracing` events.

use std::fmt::Debug;

use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::time::uptime;
use tracing_subscriber::layer::{Context, Layer};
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

/// Prints only the warnings from now on. They say why a load waits, so they cannot be kept until its end.
pub(crate) fn print_warnings(json: bool) {
    let warnings = Targets::new().with_target("weightlift", LevelFilter::WARN);
    let _ = tracing_subscriber::registry().with(WarningPrinter { json }).with(warnings).try_init();
}

struct WarningPrinter {
    json: bool,
}

impl<S: Subscriber> Layer<S> for WarningPrinter {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| message += &format!("{value:?}"));
        if self.json {
            crate::output::note(format_args!("{}", serde_json::json!({"level": "warning", "message": message})));
        } else {
            crate::output::note(format_args!("warning: {message}"));
        }
    }
}
