//! The user's Hub token and cache, found where `huggingface_hub` keeps them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::base::digest::{is_hex, is_sha256};
use crate::base::env;
use crate::base::text::decode_text;
use crate::store::source::{HubCache, HubSource};
use crate::store::{Version, local};

/// Whether `HF_HUB_OFFLINE` is on or, if that is not set, `TRANSFORMERS_OFFLINE`.
pub(crate) fn is_offline() -> bool {
    env::HF_HUB_OFFLINE.text().map_or(env::TRANSFORMERS_OFFLINE, |_| env::HF_HUB_OFFLINE).is_on()
}

/// Whether `revision` is a full commit hash, rather than a branch or a tag.
pub(crate) fn is_commit(revision: &str) -> bool {
    is_hex(revision, 40)
}

/// Whether `hash` is a Git SHA-1 or an LFS SHA-256. The Hub masks the hashes of a gated repository with stars.
pub(super) fn is_hash(hash: &str) -> bool {
    is_commit(hash) || is_sha256(hash)
}

/// The path in `variable`, with each `$NAME` and `${NAME}` that is set filled in.
fn expanded_path(variable: env::Variable) -> Option<PathBuf> {
    let path = variable.path()?;
    let Some(text) = path.to_str() else { return Some(path) };
    let mut pieces = text.split('$');
    let start = pieces.next().unwrap_or("").to_owned();
    let filled = pieces.fold(start, |done, piece| {
        let name_len = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(piece.len());
        let plain = piece.split_at(name_len);
        let (name, rest) = piece.strip_prefix('{').and_then(|braced| braced.split_once('}')).unwrap_or(plain);
        std::env::var(name).map_or_else(|_| format!("{done}${piece}"), |value| format!("{done}{value}{rest}"))
    });
    Some(filled.into())
}

fn home() -> PathBuf {
    let caches = || expanded_path(env::XDG_CACHE_HOME).unwrap_or_else(|| env::expand_home("~/.cache".into()));
    expanded_path(env::HF_HOME).unwrap_or_else(|| caches().join("huggingface"))
}

/// A text file's trimmed contents, or `None` if it is blank or unreadable.
fn read_trimmed(path: PathBuf) -> Option<String> {
    Some(decode_text(&fs::read(path).ok()?)?.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The token from the environment or else from the file that `hf auth login` saves, unless implicit tokens are
/// disabled.
pub(super) fn token() -> Option<String> {
    let saved = || read_trimmed(expanded_path(env::HF_TOKEN_PATH).unwrap_or_else(|| home().join("token")));
    let token = env::HF_TOKEN.text().or_else(|| env::HUGGING_FACE_HUB_TOKEN.text()).or_else(saved);
    token.filter(|_| !env::HF_HUB_DISABLE_IMPLICIT_TOKEN.is_on())
}

/// The repository's folder in the Hub cache. It may not exist.
pub(super) fn repo_cache(source: &HubSource) -> PathBuf {
    let name = format!("models--{}", source.repo.replace('/', "--"));
    match &source.cache {
        HubCache::Preferred(folder) if folder.join(&name).join("snapshots").is_dir() => return folder.join(name),
        // Nothing can exist under this path.
        HubCache::Ignored => return Path::new("/dev/null").join(name),
        HubCache::Preferred(_) | HubCache::Usual => {}
    }
    let cache = expanded_path(env::HF_HUB_CACHE).or_else(|| expanded_path(env::HUGGINGFACE_HUB_CACHE));
    cache.unwrap_or_else(|| home().join("hub")).join(name)
}

/// Finds a copy of a file, of the right size, in the repository's `cache`.
///
/// It looks in the commit's snapshot, and then for a blob named `hash`, which another commit may have downloaded.
pub(super) fn cached_file(cache: &Path, commit: &str, path: &str, hash: &str, size: u64) -> Option<Version> {
    let blob = is_hash(hash).then(|| cache.join("blobs").join(hash));
    let candidates = std::iter::once(cache.join("snapshots").join(commit).join(path)).chain(blob);
    let copies = candidates.filter_map(|candidate| local::describe(candidate, path));
    copies.filter(|copy| copy.size == size).find_map(|copy| {
        let Version::File(mut stamp) = copy.version else { return None };
        stamp.sha256 = is_sha256(hash).then(|| hash.into());
        Some(Version::File(stamp))
    })
}

/// The cached snapshot folder of the commit that the source's revision last resolved to, if there is one.
pub(crate) fn cached_snapshot(source: &HubSource) -> Option<PathBuf> {
    let cache = repo_cache(source);
    let revision = source.revision.as_deref().unwrap_or("main");
    let commit = if is_commit(revision) { revision.into() } else { read_trimmed(cache.join("refs").join(revision))? };
    Some(cache.join("snapshots").join(&commit)).filter(|folder| is_commit(&commit) && folder.is_dir())
}

/// When the Hub's cache learnt which commit the source's branch or tag is at.
pub(crate) fn ref_written_at(source: &HubSource) -> Option<std::time::SystemTime> {
    let path = repo_cache(source).join("refs").join(source.revision.as_deref().unwrap_or("main"));
    path.metadata().ok()?.modified().ok()
}
