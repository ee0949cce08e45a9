//! Says which version of a model's files was opened, in words that users can compare with their store.

use weightlift::internal::{SourceFiles, printable, short_digest};

/// How many hex digits of a commit or a digest are shown.
const SHORT_HASH: usize = 12;
/// The length of an MD5 with a part count, as S3 gives for a multipart upload.
const MAX_ETAG_CHARS: usize = 38;

/// `companions` changes with the config, the tokenizer and the like, and is empty if there are none.
///
/// Returns `None` if the source gives its files no versions.
pub(super) fn version_label(files: &SourceFiles, companions: &str) -> Option<String> {
    let weights = files.fingerprint()?;
    if let Some(commit) = files.commit() {
        if let Some(hash) = commit.strip_prefix("sha256:") {
            return Some(format!("digest sha256:{}", &hash[..hash.floor_char_boundary(SHORT_HASH)]));
        }
        return Some(format!("commit {}", &commit[..commit.floor_char_boundary(SHORT_HASH)]));
    }
    // Remote files are known by their versions alone, so that every machine shows the same digest for them.
    let digest = short_digest(&format!("{}\n{companions}", files.versions().unwrap_or(weights)));
    let digest = &digest[..SHORT_HASH];
    let kind = if files.name().starts_with("gs://") { "generation" } else { "ETag" };
    let shown = |etag: &String| printable(&etag.chars().take(MAX_ETAG_CHARS).collect::<String>());
    Some(match files.file_versions().unwrap_or_default().as_slice() {
        [] => format!("digest {digest}"),
        [only] if companions.is_empty() && shown(only) == *only => format!("{kind} {only}"),
        [only] => format!("digest {digest} ({kind} {})", shown(only)),
        [first, rest @ ..] => format!("digest {digest} ({kind}s {} and {} more)", shown(first), rest.len()),
    })
}
