//! Chooses between the Hub and the user's cached copy of a model.

use std::time::Duration;

use super::{OpenMode, Opened, open_in_store};
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::runtime::blocking;
use crate::base::text::shown;
use crate::request::options::{OpenOptions, Tuning};
use crate::store::hub::{cached_snapshot, is_commit, is_hidden, is_offline};
use crate::store::source::{HubSource, Source};

/// How long to keep trying the Hub when a complete cached copy could stand in.
const TIMEOUT_WITH_A_COPY: Duration = Duration::from_secs(3);

/// Moves the option `revision` into the source, and returns where the user's cache has that, if it does.
async fn look_up(source: &mut HubSource, options: &mut OpenOptions) -> Result<Option<Source>> {
    // A leading slash would lead out of the cache's folder.
    source.path = source.path.trim_start_matches('/').into();
    source.revision.take_if(|revision| revision.is_empty());
    match (options.revision.take().filter(|revision| !revision.is_empty()), &source.revision) {
        (Some(given), Some(written)) if given != *written => {
            let message = format!("the source says revision `{}`, and the option `{}`", shown(written), shown(&given));
            return Err(Error::invalid(message, "give it once"));
        }
        (given, _) => source.revision = given.or(source.revision.take()),
    }
    source.revision.as_deref().map(crate::store::source::clean_path).transpose()?;
    let lookup = source.clone();
    let snapshot = blocking(move || Ok(cached_snapshot(&lookup))).await?;
    Ok(snapshot.map(|snapshot| Source::Local(snapshot.join(&source.path))))
}

/// In offline mode only the cached copy counts. This explains the error if it is absent or incomplete.
fn offline<T>(source: &HubSource, cached: Option<Result<T>>) -> Result<T> {
    let revision = source.revision.as_ref().map(|name| format!(" --revision {}", shown(name))).unwrap_or_default();
    let hint = format!("unset HF_HUB_OFFLINE, or run `hf download {}{revision}` first", source.repo);
    let absent = || Err(Error::new(ErrorCode::NotFound, format!("{} is not in the Hub's cache", source.repo), ""));
    cached.unwrap_or_else(absent).map_err(|error| match error.code() {
        ErrorCode::NotFound | ErrorCode::NoWeights | ErrorCode::MissingShards => {
            error.map_message(|said| format!("offline mode is on, and {said}")).with_hint(hint)
        }
        _ => error,
    })
}

/// Where to list the model's folders.
pub(super) async fn place(mut source: HubSource, options: &mut OpenOptions) -> Result<Source> {
    let cached = look_up(&mut source, options).await?;
    if is_offline() { offline(&source, cached.map(Ok)) } else { Ok(Source::Hub(source)) }
}

pub(super) async fn open(
    mut source: HubSource,
    mut options: OpenOptions,
    search: OpenMode,
    tuning: Tuning,
) -> Result<Opened> {
    let cached = match look_up(&mut source, &mut options).await? {
        Some(snapshot) => Some(open_in_store(snapshot, &options, search, tuning).await),
        None => None,
    };
    if is_offline() {
        return offline(&source, cached);
    }

    let Some(Ok(mut cached)) = cached else {
        return open_in_store(Source::Hub(source), &options, search, tuning).await;
    };
    // The Hub's cache may hold only some of a commit's files, from which another set of weights would be chosen than
    // from the whole repository. So the Hub is skipped only if no other set could have won.
    if source.revision.as_deref().is_some_and(is_commit) && cached.catalog.unrivalled {
        return Ok(cached);
    }
    let brief = Tuning { timeout: tuning.timeout.min(TIMEOUT_WITH_A_COPY), ..tuning };
    match open_in_store(Source::Hub(source), &options, search, brief).await {
        // Images are often built with a token and run without one.
        Err(error) if matches!(error.code(), ErrorCode::Unavailable | ErrorCode::AccessDenied) || is_hidden(&error) => {
            let message = format!("using the cached copy, which may be out of date: {}", error.message());
            cached.catalog.warnings.push(Warning::new("hub_unavailable", message));
            Ok(cached)
        }
        outcome => outcome,
    }
}
