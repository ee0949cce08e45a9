//! Layer 8: writes a set of files to a destination, so that a reader sees all of them or an error.

mod content;
mod file_names;
mod folder;
mod hash_pairs;
mod job;
mod options;
mod parts;
mod registry;
mod sources;
mod stored;

use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, mpsc};

use async_trait::async_trait;
pub(crate) use content::{Content, OutputFile};
pub(crate) use job::Job;
pub use options::{PublishOptions, Published, PublishedFile};
pub(crate) use sources::SourcePlaces;
pub(crate) use stored::{StoredFile, StoredFiles};
use tokio_util::sync::CancellationToken;

use crate::base::error::{Error, Result};
use crate::base::runtime::Threads;
use crate::format::has_weights_suffix;
use crate::request::report::{Progress, Report};
use crate::store::source::Source;

/// A place that a model can be written to, such as a folder in a bucket or a tag in a registry.
#[async_trait]
pub(crate) trait Destination: Send + Sync {
    /// Writes the files, whose names have been checked, so that no reader sees a mixture of them and earlier ones.
    ///
    /// It does its work inside [`Job::unless_cancelled`], and then removes what a failure left.
    async fn write(&self, files: Vec<OutputFile>, job: &Arc<Job>) -> Result<Published>;
}

/// Writes `files` to the folder or URL `destination`. It runs on threads of its own, so any executor may poll it.
///
/// Dropping the future stops the upload, and blocks while what it left is removed, for a few seconds at most.
pub(crate) async fn publish(
    files: Vec<OutputFile>,
    destination: &OsStr,
    options: &PublishOptions,
) -> Result<Published> {
    let destination = parse_destination(destination)?;
    file_names::check_names(&files)?;
    let settings = options.settings()?;
    let stop = CancellationToken::new();
    let job = Arc::new(Job::new(options, &settings, stop.clone()));
    let threads = Threads::start(settings.tuning.cores.min(32), || {})?;
    let total = files.iter().map(|file| file.content.size()).sum();
    let _progress = settings.progress.then(|| Progress::show_upload(&threads, Arc::clone(&job.counters), total));
    let options = options.clone();
    let (running, ended) = mpsc::channel();
    let mut task = threads.spawn(async move {
        let _running = running;
        let connect = async {
            Ok::<Box<dyn Destination>, _>(match &destination {
                Source::Oci(reference) => Box::new(registry::Tag::connect(reference, &options.storage_options)?),
                _ => Box::new(folder::Folder::connect(&destination, &options, &job).await?),
            })
        };
        let mut published = job.unless_cancelled(connect).await?.write(files, &job).await?;
        let mut report = Report::default();
        job.counters.add_to(&mut report);
        published.warnings.extend(report.warnings);
        Ok(published)
    });
    let _stop_on_drop = StopOnDrop { stop, ended };
    (&mut task).await?
}

/// Parses a destination as a source is parsed, with messages that say which of the two is wrong.
fn parse_destination(destination: &OsStr) -> Result<Source> {
    let parsed = Source::parse_destination(destination).map_err(|error| {
        let error = error.map_message(|message| {
            message.replace("the source", "the destination").replace("kind of source", "kind of destination")
        });
        if error.hint().contains("hf://") { error.with_hint(crate::store::write::FORMS_HINT) } else { error }
    })?;
    // A bucket can have both a file and a folder of that name, and a load would then give the file.
    let names_file = has_weights_suffix(&destination.to_string_lossy()) && !Path::new(destination).is_dir();
    if names_file && !matches!(parsed, Source::Oci(_)) {
        let hint = "give the folder that the files go into; if that has such a name, end it with a slash";
        return Err(Error::invalid("the destination is named like a file of weights", hint));
    }
    Ok(parsed)
}

/// Cancels an upload, and waits until its task has ended, which closes the channel.
struct StopOnDrop {
    stop: CancellationToken,
    ended: mpsc::Receiver<()>,
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.stop.cancel();
        let _ = self.ended.recv_timeout(job::CLEAN_UP_TIMEOUT);
    }
}
