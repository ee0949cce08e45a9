//! A file's header is read when it is opened, before anything is verified, so each verifier compares it again.

use crate::base::error::{Error, ErrorCode};
use crate::fetch::transfer::Transfer;
use crate::store::Object;

/// The error for a file whose header now has other bytes than when it was opened. The cache drops the file.
pub(super) async fn damaged_header(transfer: &Transfer, object: &Object) -> Error {
    transfer.discard_cached(object).await;
    let url = transfer.store.url(&object.path);
    let message = format!("{url} matches its hash, but its header was damaged on the way when it was opened");
    Error::new(ErrorCode::Corrupt, message, "load it again, and check any proxy between here and the source")
}
