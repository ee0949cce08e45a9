//! The manager's use of the node cache: the folders that engines are given, and the lease that keeps them there.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weightlift::internal::{Lease, ModelFolder, Size, SourceFiles, refuse_url};
use weightlift::{Checkpoint, LoadOptions, OpenOptions, Report, Warning};

use crate::engines::{Engine, Source};
use crate::failure::Result;
use crate::spec::Server;
use crate::{hints, log};

/// Makes this user's private root in the cache folder, before an engine can make it with a looser mode.
///
/// It fails if the root belongs to another user. If it merely cannot be made, whatever writes there first says so.
pub(crate) fn make_private(cache: &Path) -> weightlift::Result<()> {
    refuse_url("the cache folder", cache)?;
    let mut options = OpenOptions::default();
    options.cache_dir = Some(cache.into());
    Lease::new(&options).map(drop)
}

/// The cache as one run of one model uses it. All that the run puts there stays until the last clone of `lease` is
/// gone.
#[derive(Clone)]
pub(super) struct LeasedCache {
    pub(super) dir: PathBuf,
    limit: Option<u64>,
    pub(super) shared: Option<String>,
    pub(super) lease: Arc<Lease>,
}

impl LeasedCache {
    pub(super) async fn new(server: &Server) -> Result<Self> {
        let mut options = OpenOptions::default();
        options.cache_dir = Some(server.cache_dir.clone());
        options.cache_limit = server.cache_limit;
        let lease = unblock(move || Lease::new(&options)).await?;
        let shared = server.shared_cache.clone();
        Ok(Self { dir: server.cache_dir.clone(), limit: server.cache_limit, shared, lease: Arc::new(lease) })
    }

    pub(super) async fn hold_compile_cache(&self, engine: Engine) -> Result<()> {
        let lease = Arc::clone(&self.lease);
        unblock(move || {
            lease.hold_compile_cache(engine.driver().name());
            Ok(())
        })
        .await
    }

    /// Returns a lease of its own on a folder that `config_folder` has made, and on nothing else.
    pub(super) async fn lease_folder(&self, folder: &Path) -> Result<Lease> {
        let (options, folder) = (self.open_options(&Source::default()), folder.to_owned());
        unblock(move || Lease::new(&options).inspect(|lease| lease.hold_model_folder(&folder))).await
    }

    /// The options that open `source` through this cache.
    pub(super) fn open_options(&self, source: &Source) -> OpenOptions {
        let mut options = source.open_options();
        options.cache_dir = Some(self.dir.clone());
        options.cache_limit = self.limit;
        options.shared_cache = self.shared.clone();
        options
    }

    /// The same source, for an engine whose loader must keep to this cache's limit, and use the same shared cache.
    pub(super) fn with_limit(&self, source: &Source) -> Source {
        Source { cache_limit: self.limit, shared_cache: self.shared.clone(), ..source.clone() }
    }

    /// A folder with the config, the tokenizer and whatever else lies beside the weights.
    pub(super) async fn config_folder(&self, files: &SourceFiles, options: &LoadOptions) -> Result<ConfigFolder> {
        if let Some(path) = files.local_folder() {
            return Ok(ConfigFolder { version: local_config_version(&path), path });
        }
        let folder = files.small_files_folder(&self.lease, options).await?;
        Ok(ConfigFolder::of(&folder))
    }

    /// Evicts what no longer fits. Deleting large files takes time, so the start does not wait for it.
    pub(super) fn enforce_limit_in_background(&self, model_name: &str) {
        let lease = Arc::clone(&self.lease);
        let model_name = model_name.to_owned();
        tokio::task::spawn_blocking(move || match lease.enforce_limit() {
            Ok(excess) => excess.into_iter().for_each(|excess| log::warn(&model_name, hints::reword(&excess))),
            Err(error) => log::warn(&model_name, format!("{}; {}", error.message(), hints::reword(error.hint()))),
        });
    }
}

/// Fetches, checks and links the folder's weights, and logs any damage that it repairs.
pub(super) async fn complete(
    checkpoint: &Checkpoint,
    folder: &Arc<ModelFolder>,
    options: &LoadOptions,
    model_name: &str,
) -> Result<()> {
    let warnings = checkpoint.source_files().complete_folder(folder, options).await?;
    for warning in warnings.iter().filter(|warning| !is_about_sharing(warning)) {
        log::warn(model_name, hints::reword(warning.message()));
    }
    Ok(())
}

fn is_about_sharing(warning: &Warning) -> bool {
    warning.code().starts_with("shared_cache_")
}

/// Logs what the shared cache has done for a fetch of weights, or why it has not.
pub(super) fn log_sharing(report: &Report, model_name: &str) {
    for warning in report.warnings.iter().filter(|warning| is_about_sharing(warning)) {
        log::warn(model_name, hints::reword(warning.message()));
    }
    if report.bytes_from_shared + report.bytes_to_shared > 0 {
        let [from, to] = [report.bytes_from_shared, report.bytes_to_shared].map(Size);
        log::info(model_name, format!("{from} of the weights came from the shared cache, and {to} were added to it"));
    }
}

pub(super) struct ConfigFolder {
    pub(super) path: PathBuf,
    /// Changes when any file beside the weights does. It is empty if there is none.
    pub(super) version: String,
}

impl ConfigFolder {
    pub(super) fn of(folder: &ModelFolder) -> Self {
        Self { path: folder.path.clone(), version: folder.companions_digest.clone().unwrap_or_default() }
    }
}

/// Text that changes when a config, a tokenizer or the like does in a folder on this machine.
fn local_config_version(folder: &Path) -> String {
    const KINDS: [&str; 7] = ["json", "jinja", "txt", "model", "py", "xml", "bin"];
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_projector = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().contains("mmproj"));
    let is_kind = |path: &Path| path.extension().is_some_and(|suffix| KINDS.iter().any(|kind| suffix == *kind));
    let files = files.filter(|path| is_kind(path) || is_projector(path));
    let describe = |path: PathBuf| {
        let found = path.metadata().ok()?;
        Some(format!("{} {} {}.{}\n", path.display(), found.len(), found.mtime(), found.mtime_nsec()))
    };
    let mut lines: Vec<_> = files.filter_map(describe).collect();
    lines.sort();
    lines.concat()
}

/// Runs work on the cache's disk, which may be slow, without holding up the manager's other tasks.
pub(super) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> weightlift::Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    Ok(outcome.unwrap_or_else(|error| Err(weightlift::Error::bug(format!("a worker failed: {error}"))))?)
}
