//! Decrypts tensors in place, with a key that is given or derived from a passphrase.

use std::collections::HashMap;

use dryoc::classic::crypto_pwhash::{PasswordHashAlgorithm, crypto_pwhash};
use dryoc::classic::crypto_secretbox::{Key, crypto_secretbox_open_detached};
use tokio::sync::Mutex;

use super::span::Memory;
use super::workers::{JOB_BYTES, Workers};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::machine;
use crate::base::runtime::blocking;
use crate::base::text::{Size, shown};
use crate::format::{Cipher, KeyDerivation};
use crate::request::options::Decryption;
use crate::request::tensor::TensorInfo;

/// A load's key or passphrase, and the keys that have been derived from it.
///
/// Its error messages have no subject ("is encrypted"); the caller puts the file's URL in front of them.
pub(super) struct Keyring {
    secret: Option<Decryption>,
    derived: Mutex<DerivedKeys>,
}

#[derive(Default)]
struct DerivedKeys {
    keys: HashMap<KeyDerivation, Key>,
    /// The cost of the derivations so far, by file name. `KeyDerivation::charge` limits it.
    spent: HashMap<String, u64>,
}

fn access_denied(what: impl AsRef<str>, hint: &str) -> Error {
    Error::new(ErrorCode::AccessDenied, what, hint)
}

impl Keyring {
    pub(super) fn new(secret: Option<Decryption>) -> Self {
        Self { secret, derived: Mutex::default() }
    }

    /// Returns the key or the passphrase. Fails if there is neither, or if the key has the wrong length.
    pub(super) fn secret(&self) -> Result<&Decryption> {
        match &self.secret {
            None => Err(access_denied(
                "is encrypted",
                "give its `decryption_key` or `passphrase`, or set WEIGHTLIFT_PASSPHRASE",
            )),
            Some(Decryption::Key(key)) if key.len() != size_of::<Key>() => Err(Error::invalid(
                format!("needs a key of 32 bytes, and the one given has {}", key.len()),
                "give the raw bytes of the key, not its hex or base64; text goes in `passphrase`",
            )),
            Some(secret) => Ok(secret),
        }
    }

    /// Returns the key that was given, or else the one that `derivation` makes from the passphrase.
    async fn key(&self, derivation: Option<KeyDerivation>, file: &str) -> Result<Key> {
        let (passphrase, derivation) = match (self.secret()?, derivation) {
            (Decryption::Key(key), _) => return Ok(key[..].try_into().expect("its length was checked")),
            (Decryption::Passphrase(passphrase), Some(derivation)) => (passphrase.clone(), derivation),
            (Decryption::Passphrase(_), None) => {
                return Err(access_denied("was encrypted with a key, not a passphrase", "give its `decryption_key`"));
            }
        };
        // The lock is held throughout, so that a key is derived once and only one derivation's memory is in use.
        let mut derived = self.derived.lock().await;
        if let Some(key) = derived.keys.get(&derivation) {
            return Ok(*key);
        }
        derivation.charge(derived.spent.entry(file.into()).or_default())?;
        let key = blocking(move || derive(&passphrase, derivation)).await?;
        Ok(*derived.keys.entry(derivation).or_insert(key))
    }

    /// Decrypts a tensor in place. `memory` must hold exactly the tensor's stored bytes.
    pub(super) async fn decrypt(
        &self,
        mut memory: Memory,
        cipher: Cipher,
        tensor: &TensorInfo,
        workers: &Workers,
    ) -> Result<Memory> {
        let Cipher { chunk, mut nonce, macs, derivation } = cipher;
        let key = self.key(derivation, tensor.file()).await?;
        let mut remaining = memory.as_mut().len();
        let mut jobs = Vec::new();
        for macs in macs.chunks(JOB_BYTES.div_ceil(chunk)) {
            let next_nonce = std::iter::repeat_with(|| {
                let current = nonce;
                dryoc::utils::increment_bytes(&mut nonce);
                current
            });
            let macs_and_nonces: Vec<_> = macs.iter().copied().zip(next_nonce).collect();
            let tensor = tensor.clone();
            let len = remaining.min(macs.len() * chunk);
            remaining -= len;
            jobs.push((len, move |bytes: &mut [u8]| {
                let mut ciphertext = Vec::new();
                for (bytes, (mac, nonce)) in bytes.chunks_mut(chunk).zip(&macs_and_nonces) {
                    bytes[..].clone_into(&mut ciphertext);
                    crypto_secretbox_open_detached(bytes, &ciphertext, mac, nonce, &key).map_err(|_| {
                        let what = format!("cannot be decrypted: the secret does not open `{}`", shown(tensor.name()));
                        access_denied(what, "check the key or passphrase; if it is right, the file is damaged")
                    })?;
                }
                Ok(())
            }));
        }
        workers.run_split(memory, jobs).await
    }
}

/// Derives a key from a passphrase with Argon2id. It blocks.
fn derive(passphrase: &[u8], KeyDerivation { passes, memory, salt }: KeyDerivation) -> Result<Key> {
    if let Some(free) = machine::free_memory().filter(|free| free.bytes < memory) {
        let what = format!("needs {} to derive its key, but only {} is free", Size(memory), Size(free.bytes));
        return Err(Error::new(ErrorCode::OutOfMemory, what, "give the process more memory, or give the key itself"));
    }
    let mut key = Key::default();
    crypto_pwhash(&mut key, passphrase, &salt, passes, memory as usize, PasswordHashAlgorithm::Argon2id13).map_err(
        |error| Error::new(ErrorCode::Corrupt, format!("is damaged: no key can be derived: {error}"), "copy it again"),
    )?;
    Ok(key)
}
