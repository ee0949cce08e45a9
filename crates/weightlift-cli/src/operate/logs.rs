//! `weightlift logs`.

use std::os::fd::AsFd;
use std::time::{Duration, Instant, UNIX_EPOCH};

use clap::Args;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::unix::pipe;
use weightlift::ErrorCode;

use super::client::{Client, ConnectArgs, EventStream, model_route};
use super::{Exit, Result, print};
use crate::output;

const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);
/// The last second of the year 9999, after which RFC 3339 has no dates.
const LATEST_TIME: f64 = 253_402_300_799.0;

#[derive(Args)]
pub(crate) struct LogsArgs {
    /// The model, or one of its aliases
    name: String,
    /// Go on printing new lines, also when the engine or the manager restarts
    #[arg(long, short = 'f')]
    follow: bool,
    /// Begin with the last N lines [default: all that the manager keeps]
    #[arg(long, short = 'n', value_name = "N")]
    lines: Option<u32>,
    /// Begin each line with its time, in UTC
    #[arg(long, short = 't')]
    timestamps: bool,
    #[command(flatten)]
    connect: ConnectArgs,
}

#[derive(Serialize, Deserialize)]
struct Line {
    /// It grows with each of the model's lines, even across a restart of the manager.
    seq: u64,
    /// In seconds since 1970.
    time: f64,
    level: String,
    text: String,
}

#[derive(Deserialize)]
struct Backlog {
    lines: Vec<Line>,
}

pub(super) async fn run(args: &LogsArgs, json: bool) -> Result<(), Exit> {
    let client = Client::new(&args.connect)?;
    let route = format!("{}/logs?follow={}", model_route("/api/models", &args.name)?, args.follow);
    let limit = args.lines.map(|lines| format!("&lines={lines}")).unwrap_or_default();
    let first_route = format!("{route}{limit}");
    let show = |line: &Line| print(&if json { output::to_json_line(line) } else { line.to_text(args.timestamps) });
    if !args.follow {
        let backlog: Backlog = client.promptly(client.call(Method::GET, &first_route)).await?;
        return backlog.lines.iter().try_for_each(show);
    }
    let follow = async {
        let mut events = client.promptly(client.subscribe(&first_route)).await?;
        let mut next_route = first_route.clone();
        loop {
            // Only a frozen manager ends the command here. After a broken stream, the next request says what is wrong.
            match client.patiently(async { Ok(events.next().await) }).await? {
                Ok(Some(event)) if event.kind == "log" => {
                    let line: Line = client.decode(event.data.as_bytes())?;
                    show(&line)?;
                    next_route = format!("{route}&after={}", line.seq);
                }
                Ok(Some(_)) => {}
                Err(failure) if !failure.is(ErrorCode::Unavailable) => return Err(failure.into()),
                Ok(None) | Err(_) => events = reconnect(&client, &next_route).await?,
            }
        }
    };
    tokio::select! {
        outcome = follow => outcome,
        () = output_closed() => Err(Exit::OutputClosed),
    }
}

/// Gives a manager that restarts the client's timeout to come back.
async fn reconnect<'a>(client: &'a Client, route: &str) -> Result<EventStream<'a>> {
    let began = Instant::now();
    loop {
        tokio::time::sleep(RECONNECT_INTERVAL).await;
        match client.promptly(client.subscribe(route)).await {
            Err(failure) if failure.is(ErrorCode::Unavailable) && began.elapsed() < client.timeout => {}
            outcome => return outcome,
        }
    }
}

/// Returns when standard output is a pipe whose reader has gone, so that `logs -f | grep -m 1` ends on a quiet log.
async fn output_closed() {
    // This neither writes nor changes the descriptor's mode. It fails for a file, which cannot be waited on.
    let watched = std::io::stdout().as_fd().try_clone_to_owned().and_then(pipe::Sender::from_owned_fd_unchecked);
    match watched {
        Ok(pipe) if pipe.ready(Interest::ERROR).await.is_ok() => {}
        _ => std::future::pending().await,
    }
}

impl Line {
    /// The marks are those of the manager's own log.
    fn to_text(&self, with_time: bool) -> String {
        let mark = match self.level.as_str() {
            "engine" => "| ",
            "warning" => "warning: ",
            "error" => "error: ",
            _ => "",
        };
        let time = UNIX_EPOCH + Duration::from_millis((self.time.clamp(0.0, LATEST_TIME) * 1000.0).round() as u64);
        let time = if with_time { format!("{} ", humantime::format_rfc3339_millis(time)) } else { String::new() };
        format!("{time}{mark}{}\n", output::printable_text(&self.text))
    }
}
