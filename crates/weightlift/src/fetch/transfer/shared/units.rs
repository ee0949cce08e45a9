//! Units: bytes that are published once under a key, such as what an engine has compiled.
//!
//! A unit's file holds its bytes, and then the SHA-256 of its `KEY` and those bytes. So one that was copied from under
//! another key does not match either.

use ring::digest::{Context, Digest, SHA256, SHA256_OUTPUT_LEN};

use super::SharedClient;
use super::client::TOUCH_TIMEOUT;
use super::layout::{About, about_path, unit_folder};
use crate::base::digest::short_digest;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::{Loan, Part};
use crate::base::runtime::blocking;
use crate::base::text::Size;
use crate::fetch::transfer;
use crate::store::write::Condition;

/// A unit is held in memory, and is sent in one request.
const MAX_UNIT_BYTES: u64 = 2 << 30;
/// What `cache list` shows all units under, as it does in the node cache.
const LISTED_AS: &str = "(compile caches)";

fn data_path(key: &str) -> String {
    format!("{}/data", unit_folder(key))
}

fn checksum(key: &str, bytes: &[u8]) -> Digest {
    let mut context = Context::new(&SHA256);
    context.update(key.as_bytes());
    context.update(bytes);
    context.finish()
}

/// The bytes in a unit's file, if they match its checksum.
fn unseal(key: &str, mut stored: Vec<u8>) -> Option<Vec<u8>> {
    let expected = stored.split_off(stored.len().checked_sub(SHA256_OUTPUT_LEN)?);
    (checksum(key, &stored).as_ref() == expected).then_some(stored)
}

impl SharedClient {
    pub(crate) async fn has_unit(&self, key: &str) -> Result<bool> {
        Ok(self.stat(&data_path(&short_digest(key))).await?.is_some())
    }

    pub(crate) async fn get_unit(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let key = short_digest(key);
        let (entry, path) = (unit_folder(&key), data_path(&key));
        let Some(object) = self.stat(&path).await? else { return Ok(None) };
        let read = async {
            transfer::readable(&object)?;
            if object.size > MAX_UNIT_BYTES + SHA256_OUTPUT_LEN as u64 {
                return Ok(None);
            }
            let (loan, window) = Loan::new(vec![0; object.size as usize]);
            let parts = vec![Part { offset: 0, window }];
            transfer::finish(self.transfer.start(&object, parts, object.usual_medium(), object.size).await).await?;
            blocking(move || Ok(unseal(&key, loan.reclaim()?))).await
        };
        let record_use = async {
            if let Ok(Some(about)) = self.about(&entry).await {
                self.touch(&entry, about).await;
            }
        };
        match tokio::join!(read, tokio::time::timeout(TOUCH_TIMEOUT, record_use)).0 {
            // It was pruned meanwhile.
            Err(error) if error.code() == ErrorCode::Changed => Ok(None),
            Ok(None) => {
                // Units are only ever created, so a sound one can take its place only once it has gone.
                let hint = match self.remove(&path, Condition::unchanged(Some(&*object))).await {
                    Ok(()) => "it has been removed, and will be made again",
                    Err(_) => "remove it, so that it can be made again",
                };
                Err(Error::new(ErrorCode::Corrupt, format!("{} does not match its checksum", self.url(&path)), hint))
            }
            outcome => outcome,
        }
    }

    pub(crate) async fn remove_unit(&self, key: &str) -> Result<()> {
        self.remove_entry(&unit_folder(&short_digest(key))).await
    }

    pub(crate) async fn put_unit(&self, key: &str, description: &str, mut bytes: Vec<u8>) -> Result<bool> {
        let size = bytes.len() as u64;
        if size > MAX_UNIT_BYTES {
            let message = format!("{description} has {}, past the limit of {}", Size(size), Size(MAX_UNIT_BYTES));
            return Err(Error::new(ErrorCode::TooLarge, message, "it cannot be shared, so each machine makes its own"));
        }
        // The condition below would refuse it only after the upload, and some stores ignore conditions.
        if self.has_unit(key).await? {
            return Ok(false);
        }
        let key = short_digest(key);
        let (entry, path) = (unit_folder(&key), data_path(&key));
        let about = About { model: LISTED_AS.into(), url: description.into(), size, used: 0 };
        self.put(&about_path(&entry), about.used_now().into(), Condition::Always).await?;
        let seal = move || {
            let checksum = checksum(&key, &bytes);
            bytes.extend_from_slice(checksum.as_ref());
            Ok(bytes)
        };
        self.put(&path, blocking(seal).await?.into(), Condition::Absent).await
    }
}
