//! `weightlift cache`.

use std::ffi::OsStr;
use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Serialize, Serializer};
use weightlift::internal::{
    FileUsage, ModelUsage, Prune, SharedCache, SharedUsage, Size, SourceFiles, Usage, block_on, count, printable,
};
use weightlift::{Error, ErrorCode, OpenOptions, Result};

use crate::args::{CacheArgs, FillArgs, ListArgs, PruneArgs};
use crate::report::Figures;

/// The result of `cache list`: what the cache holds.
#[derive(Serialize)]
pub(crate) struct CacheListing {
    folder: String,
    /// A shared cache has none.
    limit: Option<u64>,
    bytes: u64,
    models: Vec<ModelRow>,
    files: Vec<FileRow>,
    /// Whether the text output has a row for each file instead of each model. JSON always has both.
    #[serde(skip)]
    shows_files: bool,
}

/// The result of `cache prune`: what was removed, and what is left.
#[derive(Serialize)]
pub(crate) struct Pruned {
    #[serde(flatten)]
    left: CacheListing,
    removed: Vec<FileRow>,
    removed_models: Vec<ModelRow>,
    /// The bytes that were not removed because they are in use.
    in_use: u64,
}

#[derive(Serialize)]
struct ModelRow {
    name: String,
    size: u64,
    bytes: u64,
    used: LastUse,
    in_use: bool,
}

#[derive(Serialize)]
struct FileRow {
    url: String,
    size: u64,
    bytes: u64,
    used: LastUse,
}

/// When an entry was last used. It is displayed as an age, and serialised as seconds since 1970.
struct LastUse(SystemTime);

fn usage(args: &CacheArgs) -> Result<Usage> {
    let mut options = args.add_to(OpenOptions::default())?;
    options.cache_dir.get_or_insert_with(weightlift_serve::cache_dir);
    Usage::of(&options)
}

/// Only the flag names it, so that a variable which is set for loads cannot turn a prune on what all machines use.
fn shared_cache(place: Option<&str>) -> Result<Option<SharedCache>> {
    let Some(place) = place else { return Ok(None) };
    SharedCache::check_location(place)?;
    let mut options = OpenOptions::default();
    options.shared_cache = Some(place.into());
    block_on(SharedCache::open(&options))
}

pub(crate) fn list(args: &ListArgs) -> Result<CacheListing> {
    let listing = match shared_cache(args.shared_cache.as_deref())? {
        Some(cache) => CacheListing::of_shared(&cache, &block_on(cache.usage())?),
        None => CacheListing::new(&usage(&args.cache)?),
    };
    Ok(CacheListing { shows_files: args.files, ..listing })
}

pub(crate) fn prune(args: &PruneArgs) -> Result<Pruned> {
    let what = match &args.source {
        Some(source) => Prune::Model(listed_names(source)),
        None if args.all => Prune::All,
        None => Prune::ToLimit,
    };
    let (removed, left) = if let Some(cache) = shared_cache(args.shared_cache.as_deref())? {
        let limit = args.cache.add_to(OpenOptions::default())?.cache_limit;
        if matches!(what, Prune::ToLimit) && limit.is_none() {
            let hint = "give a model, --all, or a size to prune it to with --cache-limit";
            return Err(Error::new(ErrorCode::InvalidArgument, "a shared cache has no limit of its own", hint));
        }
        let (removed, usage) = block_on(cache.prune(what, limit.unwrap_or(u64::MAX)))?;
        (removed, CacheListing::of_shared(&cache, &usage))
    } else {
        let mut usage = usage(&args.cache)?;
        (usage.prune(&what)?, CacheListing::new(&usage))
    };
    Ok(Pruned {
        left,
        removed: removed.files.into_iter().map(FileRow::from).collect(),
        removed_models: removed.models.into_iter().map(ModelRow::from).collect(),
        in_use: removed.spared,
    })
}

/// The names that the cache may list a model from this source under.
///
/// The first may be shown in a message, so it never holds a secret.
fn listed_names(source: &OsStr) -> Vec<String> {
    let text = source.to_string_lossy();
    let canonical = block_on(SourceFiles::cached_name(source, &OpenOptions::default()));
    // If this machine is not set up for the store, the model can still be named exactly as it is listed.
    let canonical = canonical.unwrap_or_else(|_| "that source".into());
    vec![canonical, text.trim_end_matches('/').into()]
}

impl CacheListing {
    fn new(usage: &Usage) -> Self {
        Self {
            folder: usage.folder.to_string_lossy().into(),
            limit: Some(usage.limit),
            bytes: usage.stored(),
            models: usage.models().into_iter().map(ModelRow::from).collect(),
            files: usage.files().into_iter().map(FileRow::from).collect(),
            shows_files: false,
        }
    }

    fn of_shared(cache: &SharedCache, usage: &SharedUsage) -> Self {
        Self {
            folder: cache.url(),
            limit: None,
            bytes: usage.stored(),
            models: usage.models().into_iter().map(ModelRow::from).collect(),
            files: usage.files().into_iter().map(FileRow::from).collect(),
            shows_files: false,
        }
    }

    fn write_total(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = self.limit.map(|limit| format!(" of at most {}", Size(limit))).unwrap_or_default();
        writeln!(f, "{} holds {}{limit}", printable(&self.folder), Size(self.bytes))
    }
}

impl From<ModelUsage> for ModelRow {
    fn from(ModelUsage { name, size, stored, used, in_use }: ModelUsage) -> Self {
        Self { name, size, bytes: stored, used: LastUse(used), in_use }
    }
}

impl From<FileUsage> for FileRow {
    fn from(FileUsage { url, size, stored, used }: FileUsage) -> Self {
        Self { url, size, bytes: stored, used: LastUse(used) }
    }
}

impl Serialize for LastUse {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.serialize_u64(self.0.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs())
    }
}

impl fmt::Display for LastUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("used {} ago", crate::output::age(self.0.elapsed().unwrap_or_default().as_secs())))
    }
}

/// Writes one row of a listing. The full `size` is shown only if the cache holds fewer `bytes` than that.
fn write_row(
    f: &mut fmt::Formatter<'_>,
    bytes: u64,
    size: u64,
    last_use: &dyn fmt::Display,
    name: &str,
) -> fmt::Result {
    let of = if bytes < size { format!("of {}", Size(size)) } else { String::new() };
    writeln!(f, "  {:>10} {of:<13}  {last_use:<16}  {name}", Size(bytes))
}

impl fmt::Display for ModelRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_row(f, self.bytes, self.size, if self.in_use { &"in use" } else { &self.used }, &self.name)
    }
}

impl fmt::Display for CacheListing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.shows_files {
            self.files.iter().try_for_each(|file| write_row(f, file.bytes, file.size, &file.used, &file.url))?;
        } else {
            self.models.iter().try_for_each(|model| model.fmt(f))?;
        }
        self.write_total(f)
    }
}

impl fmt::Display for Pruned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let freed = self.removed_models.iter().map(|model| model.bytes).sum();
        writeln!(f, "removed {}, {}", count(self.removed.len(), "file"), Size(freed))?;
        self.removed_models.iter().try_for_each(|model| model.fmt(f))?;
        if self.in_use > 0 {
            writeln!(
                f,
                "kept {} that a load or an engine is using; prune again once that has ended",
                Size(self.in_use)
            )?;
        }
        self.left.write_total(f)
    }
}

/// The result of `cache fill`.
#[derive(Serialize)]
pub(crate) struct Filled {
    #[serde(flatten)]
    figures: Figures,
    #[serde(skip)]
    is_stored: bool,
}

pub(crate) fn fill(args: &FillArgs) -> Result<Filled> {
    let options = args.verify.add_to(args.read.options()?);
    let checkpoint = args.source.open_whole()?;
    let files = checkpoint.source_files();
    block_on(files.fill(&options))?;
    let report = checkpoint.report();
    let is_in_node_cache = files.has_cache() && files.local_folder().is_none();
    let is_stored = is_in_node_cache || report.bytes_to_shared + report.bytes_from_shared > 0;
    Ok(Filled { figures: Figures::of(&checkpoint), is_stored })
}

impl fmt::Display for Filled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { figures, is_stored } = self;
        if *is_stored {
            writeln!(f, "cached the weights in {:.2} s", figures.seconds)?;
        } else {
            writeln!(
                f,
                "cached nothing: files that are small, local or in the shared cache's store are read in place"
            )?;
        }
        figures.fmt(f)
    }
}
