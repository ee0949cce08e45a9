//! The user's Hub token and cache, found where `huggingface_hub` keeps them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::base::digest::{is_hex, is_sha256};
use crate::base::env;
use crate::base::text::decode_text;
use crate::store::source::HubSource;
use crate::store::{Version, local};

pub(crate) fn is_offline() -> bool {
    env::HF_HUB_OFFLINE.text().map_or(env::TRANSFORMERS_OFFLINE, |_| env::HF_HUB_OFFLINE).is_on()
}

pub(crate) fn is_commit(revision: &str) -> bool {
    is_hex(revision, 40)
}

/// Whether this is Git's hash or LFS's. The Hub masks those of a gated repository with stars.
pub(super) fn is_hash(hash: &str) -> bool {
    is_commit(hash) || is_sha256(hash)
}

/// The path in `variable`, with each `$NAME` and `${NAME}` that is set filled in.
fn place(variable: env::Variable) -> Option<PathBuf> {
    let path = variable.path()?;
    let Some(text) = path.to_str() else { return Some(path) };
    let mut pieces = text.split('$');
    let start = pieces.next().unwrap_or("").to_owned();
    let filled = pieces.fold(start, |done, piece| {
        let plain = piece.split_at(piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(piece.len()));
        let (name, rest) = piece.strip_prefix('{').and_then(|braced| braced.split_once('}')).unwrap_or(plain);
        std::env::var(name).map_or_else(|_| format!("{done}${piece}"), |value| format!("{done}{value}{rest}"))
    });
    Some(filled.into())
}

fn home() -> PathBuf {
    let caches = || place(env::XDG_CACHE_HOME).unwrap_or_else(|| env::expand_home("~/.cache".into()));
    place(env::HF_HOME).unwrap_or_else(|| caches().join("huggingface"))
}

fn read_word(path: PathBuf) -> Option<String> {
    Some(decode_text(&fs::read(path).ok()?)?.trim().to_owned()).filter(|word| !word.is_empty())
}

pub(super) fn token() -> Option<String> {
    let saved = || read_word(place(env::HF_TOKEN_PATH).unwrap_or_else(|| home().join("token")));
    let token = env::HF_TOKEN.text().or_else(|| env::HUGGING_FACE_HUB_TOKEN.text()).or_else(saved);
    token.filter(|_| !env::HF_HUB_DISABLE_IMPLICIT_TOKEN.is_on())
}

pub(super) fn repo_cache(repo: &str) -> PathBuf {
    let cache = place(env::HF_HUB_CACHE).or_else(|| place(env::HUGGINGFACE_HUB_CACHE));
    cache.unwrap_or_else(|| home().join("hub")).join(format!("models--{}", repo.replace('/', "--")))
}

/// A file's copy in the repository's `cache`: under its commit or, if another commit brought it, under its `hash`.
pub(super) fn cached_file(cache: &Path, commit: &str, path: &str, hash: &str, size: u64) -> Option<Version> {
    let blob = is_hash(hash).then(|| cache.join("blobs").join(hash));
    let places = std::iter::once(cache.join("snapshots").join(commit).join(path)).chain(blob);
    let copies = places.filter_map(|place| local::describe(place, path));
    copies.filter(|copy| copy.size == size).find_map(|copy| {
        let Version::File(mut stamp) = copy.version else { return None };
        stamp.sha256 = is_sha256(hash).then(|| hash.into());
        Some(Version::File(stamp))
    })
}

/// The cache's folder for the source's revision as it was last seen, if there is one.
pub(crate) fn cached_snapshot(source: &HubSource) -> Option<PathBuf> {
    let cache = repo_cache(&source.repo);
    let revision = source.revision.as_deref().unwrap_or("main");
    let commit = if is_commit(revision) { revision.into() } else { read_word(cache.join("refs").join(revision))? };
    Some(cache.join("snapshots").join(&commit)).filter(|folder| is_commit(&commit) && folder.is_dir())
}
