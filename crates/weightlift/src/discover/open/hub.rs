//! Chooses between the Hub and the user's cached copy of a model.

use std::time::Duration;

use super::{OpenMode, Opened, open_in_store};
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::runtime::blocking;
use crate::base::text::shown;
use crate::request::options::{OpenOptions, TransferSettings};
use crate::store::hub::{cached_snapshot, is_absent_or_private, is_commit, is_offline};
use crate::store::source::{HubSource, Source};

/// How long to keep trying the Hub when a complete cached copy can be used instead.
const TIMEOUT_WITH_A_COPY: Duration = Duration::from_secs(3);

/// Moves the option `revision` into `source`, and returns that revision's folder in the Hub's local cache, if it is
/// there.
async fn find_cached_copy(source: &mut HubSource, options: &mut OpenOptions) -> Result<Option<Source>> {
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

/// The outcome in offline mode, given that of using the `cached` copy.
///
/// If the copy is absent or incomplete, the error says that offline mode is on.
fn offline_outcome<T>(source: &HubSource, cached: Option<Result<T>>) -> Result<T> {
    let revision = source.revision.as_ref().map(|name| format!(" --revision {}", shown(name))).unwrap_or_default();
    let hint = format!("unset HF_HUB_OFFLINE, or run `hf download {}{revision}` first", source.repo);
    let absent = || Err(Error::new(ErrorCode::NotFound, format!("{} is not in the Hub's cache", source.repo), ""));
    cached.unwrap_or_else(absent).map_err(|error| match error.code() {
        ErrorCode::NotFound | ErrorCode::NoWeights | ErrorCode::MissingShards => {
            error.map_message(|message| format!("offline mode is on, and {message}")).with_hint(hint)
        }
        _ => error,
    })
}

/// The source to list the model's folders at: the Hub or, in offline mode, the cached copy.
pub(super) async fn source_to_list(mut source: HubSource, options: &mut OpenOptions) -> Result<Source> {
    let cached = find_cached_copy(&mut source, options).await?;
    if is_offline() { offline_outcome(&source, cached.map(Ok)) } else { Ok(Source::Hub(source)) }
}

/// Opens a Hub model.
///
/// The cached copy is used in offline mode, for a commit whose cached files settle the choice, and when the Hub is
/// unavailable or denies access.
pub(super) async fn open(
    mut source: HubSource,
    mut options: OpenOptions,
    mode: OpenMode,
    tuning: TransferSettings,
) -> Result<Opened> {
    let cached = match find_cached_copy(&mut source, &mut options).await? {
        Some(snapshot) => Some(open_in_store(snapshot, &options, mode, tuning).await),
        None => None,
    };
    if is_offline() {
        return offline_outcome(&source, cached);
    }

    let Some(Ok(mut cached)) = cached else {
        return open_in_store(Source::Hub(source), &options, mode, tuning).await;
    };
    // The Hub's cache may hold only some of a commit's files, from which another set of weights would be chosen than
    // from the whole repository. So the Hub is skipped only if no other set could have won.
    if source.revision.as_deref().is_some_and(is_commit) && cached.catalog.is_conclusive {
        return Ok(cached);
    }
    let short_timeout = TransferSettings { timeout: tuning.timeout.min(TIMEOUT_WITH_A_COPY), ..tuning };
    match open_in_store(Source::Hub(source), &options, mode, short_timeout).await {
        // Images are often built with a token and run without one.
        Err(error)
            if matches!(error.code(), ErrorCode::Unavailable | ErrorCode::AccessDenied)
                || is_absent_or_private(&error) =>
        {
            let message = format!("using the cached copy, which may be out of date: {}", error.message());
            cached.catalog.warnings.push(Warning::new("hub_unavailable", message));
            Ok(cached)
        }
        outcome => outcome,
    }
}
