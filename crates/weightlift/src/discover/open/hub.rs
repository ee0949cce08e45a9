//! Chooses between the Hub, the copy of a model in the Hub's cache, and the one in the node cache.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;

use super::{OpenMode, Opened, connect, open_in_store};
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::runtime::blocking;
use crate::base::text::shown;
use crate::fetch::cache::Lease;
use crate::request::options::{ManifestUse, OpenOptions, TransferSettings};
use crate::store::hub::{cached_snapshot, is_absent_or_private, is_commit, is_offline, ref_written_at};
use crate::store::source::{HubSource, Source};

/// How long to keep trying the Hub when a complete cached copy can be used instead.
const TIMEOUT_WITH_A_COPY: Duration = Duration::from_secs(3);

/// Gives `source` the options `revision` and `hub_cache`, and the options the variant that `source` names.
pub(super) fn merge_options(source: &mut HubSource, options: &mut OpenOptions) -> Result<()> {
    if let Some(written) = &source.variant {
        let given = options.variant.as_deref().unwrap_or("").trim();
        if !given.is_empty() && !given.eq_ignore_ascii_case(written) {
            let message = format!("the source says variant `{written}`, and the option `{}`", shown(given));
            return Err(Error::invalid(message, "give it once"));
        }
        options.variant = Some(written.clone());
    }
    source.cache = options.hub_cache.clone();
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
async fn find_hub_copy(source: &HubSource) -> Result<Option<Source>> {
    let lookup = source.clone();
    let snapshot = blocking(move || Ok(cached_snapshot(&lookup))).await?;
    Ok(snapshot.map(|snapshot| Source::Local(snapshot.join(&source.path))))
}

/// Whether the options have a manifest of this source, which settles the version that is opened.
async fn has_manifest(source: &HubSource, options: &OpenOptions, mode: OpenMode) -> Result<bool> {
    Ok(matches!(options.manifest, ManifestUse::Replay { .. })
        && connect(&Source::Hub(source.clone()), options, mode).await?.replay.is_some())
}

/// The latest version that is whole in the node cache.
struct NodeCopy {
    /// The options that open it without the Hub.
    options: OpenOptions,
    /// Whether the Hub's own cache has the revision at the same commit.
    is_same_commit: bool,
    /// Whether the node cache saw the revision later than the Hub's own cache did.
    is_newer: bool,
}

async fn find_node_copy(source: &HubSource, options: &OpenOptions, mode: OpenMode) -> Option<NodeCopy> {
    options.cache().ok()??;
    let versions = connect(&Source::Hub(source.clone()), options, mode).await.ok()?.known_versions?;
    let mut options = options.clone();
    let source = source.clone();
    let find = move || {
        let lease = Arc::new(Lease::new(&options)?);
        let Some(manifest) = versions.latest(&lease) else { return Ok(None) };
        let snapshot = cached_snapshot(&source);
        let is_same_commit = snapshot.zip(manifest.commit.as_ref()).is_some_and(|(path, hash)| path.ends_with(hash));
        let is_newer = versions.recorded_at(&lease) > ref_written_at(&source);
        options.manifest = ManifestUse::Replay { manifest: Arc::new(manifest), offline: true };
        Ok(Some(NodeCopy { options, is_same_commit, is_newer }))
    };
    blocking(find).await.ok()?
}

/// The copies that offline mode may use. If there are two, they are of the same commit.
struct OfflineCopies {
    /// The folder in the Hub's own cache, which may have only some of the commit's files.
    snapshot: Option<Source>,
    /// The options that open the version in the node cache.
    node: Option<OpenOptions>,
}

/// Chooses the commit that offline mode takes: that of the cache which saw the revision last, unless that is the Hub's
/// own cache and it lacks the model.
///
/// One load may list the folder and then open its files one by one, on several ranks. So that all of those get the same
/// commit, the choice does not depend on the options `file` and `shard`.
async fn offline_copies(
    source: &HubSource,
    options: &OpenOptions,
    mode: OpenMode,
    tuning: TransferSettings,
) -> Result<OfflineCopies> {
    let snapshot = find_hub_copy(source).await?;
    let Some(node) = find_node_copy(source, options, mode).await else {
        return Ok(OfflineCopies { snapshot, node: None });
    };
    if node.is_same_commit {
        return Ok(OfflineCopies { snapshot, node: Some(node.options) });
    }
    if let Some(snapshot) = snapshot.filter(|_| !node.is_newer) {
        let whole_model = OpenOptions { file: None, shard: None, ..options.clone() };
        let opened = open_in_store(snapshot.clone(), &whole_model, mode, tuning).await;
        // Weights that are ambiguous without a file or a rank are there, all the same.
        if opened.err().is_none_or(|error| error.code() == ErrorCode::Ambiguous) {
            return Ok(OfflineCopies { snapshot: Some(snapshot), node: None });
        }
    }
    Ok(OfflineCopies { snapshot: None, node: Some(node.options) })
}

/// The outcome in offline mode, given that of using the `cached` copy.
///
/// If the copy is absent or incomplete, the error says that offline mode is on.
fn offline_outcome<T>(source: &HubSource, options: &OpenOptions, cached: Option<Result<T>>) -> Result<T> {
    let revision = source.revision.as_ref().map(|name| format!(" --revision {}", shown(name))).unwrap_or_default();
    let switch = if is_offline() { "unset HF_HUB_OFFLINE" } else { "leave `local_files_only` out" };
    let switch =
        if is_offline() && options.local_files_only { &format!("{switch} and `local_files_only`") } else { switch };
    let hint = format!("{switch}, or run `hf download {}{revision}` or `weightlift cache fill` first", source.repo);
    let absent = || {
        let message = format!("{} is not in the Hub's cache", source.repo);
        Err(source.mention_local_path(Error::new(ErrorCode::NotFound, message, "")))
    };
    cached.unwrap_or_else(absent).map_err(|error| match error.code() {
        ErrorCode::NotFound | ErrorCode::NoWeights | ErrorCode::MissingShards => {
            error.map_message(|message| format!("offline mode is on, and {message}")).with_hint(hint)
        }
        _ => error,
    })
}

/// The source to list the model's folders at: the Hub or, in offline mode, a cached copy.
pub(super) async fn source_to_list(
    mut source: HubSource,
    options: &mut OpenOptions,
    tuning: TransferSettings,
) -> Result<Source> {
    merge_options(&mut source, options)?;
    if !(is_offline() || options.local_files_only) || has_manifest(&source, options, OpenMode::Weights).await? {
        return Ok(Source::Hub(source));
    }
    let OfflineCopies { snapshot, node } = offline_copies(&source, options, OpenMode::Weights, tuning).await?;
    // A manifest has the whole listing, where the Hub's cache may have only some of the files.
    if let Some(replaying) = node {
        *options = replaying;
        return Ok(Source::Hub(source));
    }
    offline_outcome(&source, options, snapshot.map(Ok))
}

/// Opens a Hub model.
///
/// The copy in the Hub's cache is used for a commit whose cached files settle the choice, and when the Hub is
/// unavailable or denies access. For offline mode, see [`offline_copies`].
pub(super) async fn open(
    mut source: HubSource,
    mut options: OpenOptions,
    mode: OpenMode,
    tuning: TransferSettings,
) -> Result<Opened> {
    merge_options(&mut source, &mut options)?;
    if has_manifest(&source, &options, mode).await? {
        return open_in_store(Source::Hub(source), &options, mode, tuning).await;
    }
    let open_snapshot = |snapshot: Option<Source>| {
        OptionFuture::from(snapshot.map(|snapshot| open_in_store(snapshot, &options, mode, tuning)))
    };
    if is_offline() || options.local_files_only {
        let OfflineCopies { snapshot, node } = offline_copies(&source, &options, mode, tuning).await?;
        return match (open_snapshot(snapshot).await, node) {
            (None | Some(Err(_)), Some(options)) => open_in_store(Source::Hub(source), &options, mode, tuning).await,
            (cached, _) => offline_outcome(&source, &options, cached),
        };
    }

    let Some(Ok(mut cached)) = open_snapshot(find_hub_copy(&source).await?).await else {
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
