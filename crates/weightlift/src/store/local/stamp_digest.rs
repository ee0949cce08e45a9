//! The stored form of a local file's version.

use super::Stamp;
use crate::base::digest::short_digest;

impl Stamp {
    /// A digest that changes whenever the file does. Pulled folders store it, so the text that it is made from must
    /// never change.
    pub(crate) fn digest(&self) -> String {
        let Self { path, size, modified: (seconds, nanoseconds), inode, sha256 } = self;
        let sha256 = sha256.as_ref().map_or("None".into(), |hash| format!("Some(\"{hash}\")"));
        let version = format!("size: {size}, modified: ({seconds}, {nanoseconds}), inode: {inode}, sha256: {sha256}");
        short_digest(&format!("Stamp {{ path: {path:?}, {version} }}"))
    }
}
