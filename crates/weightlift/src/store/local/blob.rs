//! The hashes that the Hub's cache names its files by.

use std::path::Path;

use crate::base::digest::is_sha256;

/// The SHA-256 of the file at `path`, if its symbolic links go through a repository's `blobs` folder.
///
/// The blob may itself link to `blobs/<2 hex>/<64 hex>`, which repositories share. That name is a hash of another kind.
pub(super) fn sha256(path: &Path) -> Option<String> {
    super::link_chain(path).find_map(|hop| {
        let name = hop.file_name()?.to_str().filter(|name| is_sha256(name))?;
        let folder = hop.parent()?;
        (folder.ends_with("blobs") && folder.with_file_name("snapshots").is_dir()).then(|| name.into())
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_hash_is_the_name_of_the_repositorys_own_blob() {
        let cache = tempfile::tempdir().unwrap();
        let at = |path: &str| cache.path().join(path);
        let sha = "a".repeat(64);
        let xet = "b".repeat(64);
        for folder in ["blobs/bb", "repo/blobs", "repo/snapshots/c"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        fs::write(at(&format!("blobs/bb/{xet}")), "x").unwrap();
        symlink(format!("../../blobs/bb/{xet}"), at(&format!("repo/blobs/{sha}"))).unwrap();
        symlink(format!("../../blobs/{sha}"), at("repo/snapshots/c/model")).unwrap();
        symlink(at("repo/snapshots/c/model"), at("mine")).unwrap();
        fs::write(at(&format!("blobs/{sha}")), "x").unwrap();

        assert_eq!(sha256(&at("mine")), Some(sha.clone()));
        assert_eq!(sha256(&at(&format!("blobs/bb/{xet}"))), None);
        assert_eq!(sha256(&at(&format!("blobs/{sha}"))), None);
    }
}
