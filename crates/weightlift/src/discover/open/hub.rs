//! Chooses between the Hub, the copy of a model in the Hub's cache, and the one in the node cache.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::{OpenMode, Opened, connect, open_in_store};
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::runtime::blocking;
use crate::base::text::shown;
use crate::fetch::cache::Lease;
use crate::request::options::{ManifestUse, OpenOptions, TransferSettings};
use crate::store::hub::{cached_snapshot, is_absent_or_private, is_commit, is_offline, ref_written_at};
use crate::store::manifest::Manifest;
use crate::store::source::{HubSource, Source};

/// How long to keep trying the Hub when a complete cached copy can be used instead.
const TIMEOUT_WITH_A_COPY: Duration = Duration::from_secs(3);

/// Moves the option `revision` into `source`.
pub(super) fn move_revision(source: &mut HubSource, options: &mut OpenOptions) -> Result<()> {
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
    Ok(())
}

/// The revision's folder in the Hub's local cache, if it is there.
async fn find_cached_copy(source: &HubSource) -> Result<Option<Source>> {
    let lookup = source.clone();
    let snapshot = blocking(move || Ok(cached_snapshot(&lookup))).await?;
    Ok(snapshot.map(|snapshot| Source::Local(snapshot.join(&source.path))))
}

/// Whether the options have a manifest of this source, which settles the version that is opened.
async fn has_manifest(source: &HubSource, options: &OpenOptions, mode: OpenMode) -> Result<bool> {
    Ok(matches!(options.manifest, ManifestUse::Replay { .. })
        && connect(&Source::Hub(source.clone()), options, mode).await?.replay.is_some())
}

/// The options that open the latest version which is whole in the node cache, if there is one.
///
/// `has_hub_copy` says that the Hub's own cache has a usable copy. That wins, unless the branch has moved on from it.
async fn from_node_cache(
    source: &HubSource,
    options: &OpenOptions,
    mode: OpenMode,
    has_hub_copy: bool,
) -> Option<OpenOptions> {
    options.cache().ok()??;
    let versions = connect(&Source::Hub(source.clone()), options, mode).await.ok()?.known_versions?;
    let mut options = options.clone();
    let source = source.clone();
    let find = move || {
        let lease = Arc::new(Lease::new(&options)?);
        let is_newer = |manifest: &Manifest| {
            let is_other = |copy: PathBuf| manifest.commit.as_ref().is_some_and(|commit| !copy.ends_with(commit));
            cached_snapshot(&source).is_some_and(is_other) && versions.recorded_at(&lease) > ref_written_at(&source)
        };
        let latest = versions.latest(&lease).filter(|manifest| !has_hub_copy || is_newer(manifest));
        Ok(latest.map(|manifest| {
            options.manifest = ManifestUse::Replay { manifest: Arc::new(manifest), offline: true };
            options
        }))
    };
    blocking(find).await.ok()?
}

/// The outcome in offline mode, given that of using the `cached` copy.
///
/// If the copy is absent or incomplete, the error says that offline mode is on.
fn offline_outcome<T>(source: &HubSource, cached: Option<Result<T>>) -> Result<T> {
    let revision = source.revision.as_ref().map(|name| format!(" --revision {}", shown(name))).unwrap_or_default();
    let hint = format!(
        "unset HF_HUB_OFFLINE, or run `hf download {}{revision}` or `weightlift cache fill` first",
        source.repo
    );
    let absent = || Err(Error::new(ErrorCode::NotFound, format!("{} is not in the Hub's cache", source.repo), ""));
    cached.unwrap_or_else(absent).map_err(|error| match error.code() {
        ErrorCode::NotFound | ErrorCode::NoWeights | ErrorCode::MissingShards => {
            error.map_message(|message| format!("offline mode is on, and {message}")).with_hint(hint)
        }
        _ => error,
    })
}

/// The source to list the model's folders at: the Hub or, in offline mode, a cached copy.
pub(super) async fn source_to_list(mut source: HubSource, options: &mut OpenOptions) -> Result<Source> {
    move_revision(&mut source, options)?;
    if !is_offline() || has_manifest(&source, options, OpenMode::Weights).await? {
        return Ok(Source::Hub(source));
    }
    // A manifest has the whole listing, where the Hub's cache may have only some of the files.
    if let Some(replaying) = from_node_cache(&source, options, OpenMode::Weights, false).await {
        *options = replaying;
        return Ok(Source::Hub(source));
    }
    offline_outcome(&source, find_cached_copy(&source).await?.map(Ok))
}

/// Opens a Hub model.
///
/// The copy in the Hub's cache is used in offline mode, for a commit whose cached files settle the choice, and when the
/// Hub is unavailable or denies access. Offline mode takes the node cache's version if that copy is absent or older.
pub(super) async fn open(
    mut source: HubSource,
    mut options: OpenOptions,
    mode: OpenMode,
    tuning: TransferSettings,
) -> Result<Opened> {
    move_revision(&mut source, &mut options)?;
    if has_manifest(&source, &options, mode).await? {
        return open_in_store(Source::Hub(source), &options, mode, tuning).await;
    }
    let cached = match find_cached_copy(&source).await? {
        Some(snapshot) => Some(open_in_store(snapshot, &options, mode, tuning).await),
        None => None,
    };
    if is_offline() {
        if let Some(options) = from_node_cache(&source, &options, mode, matches!(cached, Some(Ok(_)))).await {
            return open_in_store(Source::Hub(source), &options, mode, tuning).await;
        }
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
    let short_timeout = tuning.with_max_timeout(Some(TIMEOUT_WITH_A_COPY));
    match open_in_store(Source::Hub(source), &options, mode, short_timeout).await {
        // Images are often built with a token and run without one.
        Err(error)
            if matches!(error.code(), ErrorCode::Unavailable | ErrorCode::AccessDenied)
                || is_absent_or_private(&error) =>
        {
            let message = format!("using the cached copy, which may be out of date: {}", error.message());
            cached.catalog.warnings.push(Warning::new("hub_unavailable", message));
            cached.origin.hub_error = Some(error);
            Ok(cached)
        }
        outcome => outcome,
    }
}
