//! Chooses the store that a destination names.

use std::collections::BTreeMap;

use super::source::Source;
use super::write::{FORMS_HINT, WritableFolder};
use crate::base::error::{Error, ErrorCode, Result};

/// Connects to a destination with the settings and credentials that a read of it would use. It makes no request.
pub(crate) async fn connect(destination: &Source, options: &BTreeMap<String, String>) -> Result<WritableFolder> {
    #[cfg_attr(not(any(feature = "s3", feature = "gcs", feature = "azure")), expect(unused_variables))]
    let storage = super::StorageOptions::new(options)?;
    match destination {
        Source::Local(path) => super::local::write::connect(path),
        #[cfg(feature = "s3")]
        Source::S3 { bucket, key } => super::s3::write::connect(bucket, key, &storage).await,
        #[cfg(feature = "gcs")]
        Source::Gcs { bucket, key } => super::gcs::write::connect(bucket, key, &storage).await,
        #[cfg(feature = "azure")]
        Source::Azure(source) => super::azure::write::connect(source, &storage),
        _ => {
            Err(Error::new(ErrorCode::Unsupported, "a model cannot be written to that kind of destination", FORMS_HINT))
        }
    }
}
