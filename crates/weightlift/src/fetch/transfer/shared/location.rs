//! Where a shared cache is.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::layout::ROOT;
use crate::base::env::refuse_url;
use crate::base::error::{Error, Result};
use crate::request::options::OpenOptions;
use crate::store::source::Source;
use crate::store::write::WritableFolder;
use crate::store::{destination, join};

const FORMS_HINT: &str = "give a folder, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix";

/// The folder of this version of the layout, inside the place that `shared_cache` names.
#[derive(Clone)]
pub(crate) struct SharedLocation(Source);

impl SharedLocation {
    /// The shared cache that the options or the environment name, if any.
    pub(crate) fn of(options: &OpenOptions) -> Result<Option<Self>> {
        options.shared_cache().as_deref().map(Self::parse).transpose()
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        // The text is not repeated, since a URL may hold a secret.
        let refusal = || Error::invalid("shared_cache is neither a folder nor a prefix in a bucket", FORMS_HINT);
        let in_folder = |folder: PathBuf| {
            let hint = "write a URL with two slashes; in Python, give it as a str rather than a Path";
            refuse_url("shared_cache", &folder).map_err(|_| refusal().with_hint(hint))?;
            Ok::<_, Error>(Source::Local(std::path::absolute(&folder).unwrap_or(folder).join(ROOT)))
        };
        Ok(Self(match Source::parse_destination(text.trim().as_ref()).map_err(|_| refusal())? {
            Source::Local(folder) => in_folder(folder)?,
            Source::S3 { bucket, key } => Source::S3 { bucket, key: join(&key, ROOT) },
            Source::Gcs { bucket, key } => Source::Gcs { bucket, key: join(&key, ROOT) },
            Source::Azure(mut source) => {
                source.path = join(&source.path, ROOT);
                Source::Azure(source)
            }
            _ => return Err(refusal()),
        }))
    }

    /// Makes a client with the machine's own endpoint and credentials. It makes no request.
    ///
    /// A model's `storage_options` are not used: they are for another store, which must not be sent its secrets.
    pub(crate) async fn connect(&self) -> Result<WritableFolder> {
        destination::connect(&self.0, &BTreeMap::new()).await
    }
}
