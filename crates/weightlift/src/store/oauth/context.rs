//! Implements the file access, subprocesses and cryptography that reqsign needs.

use std::process::Stdio;

use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{CommandExecute, CommandOutput, Context, Error, FileRead, OsEnv, Result};
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use ring::{digest, hmac};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use crate::base::text::decode_text;

/// A reqsign context that can do everything except send HTTP requests.
pub(crate) fn offline_context() -> Context {
    Context::new()
        .with_env(OsEnv)
        .with_file_read(SystemAccess)
        .with_command_execute(SystemAccess)
        .with_crypto(RingCrypto)
}

/// Reads files and runs programs for reqsign.
#[derive(Debug)]
struct SystemAccess;

impl FileRead for SystemAccess {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        let bytes = tokio::fs::read(path).await;
        let bytes = bytes.map_err(|error| Error::config_invalid(format!("cannot read {path}: {error}")))?;
        Ok(decode_text(&bytes).map(|text| text.into_owned().into()).unwrap_or(bytes))
    }
}

impl CommandExecute for SystemAccess {
    async fn command_execute(&self, program: &str, args: &[&str]) -> Result<CommandOutput> {
        let mut command = tokio::process::Command::new(program);
        let output = command.args(args).stdin(Stdio::null()).kill_on_drop(true).output().await;
        let output = output.map_err(|error| Error::command_unavailable(format!("cannot run {program}: {error}")))?;
        // reqsign would put standard error in a message, and a credential program may write secrets there.
        Ok(CommandOutput { status: output.status.code().unwrap_or(-1), stdout: output.stdout, stderr: Vec::new() })
    }
}

#[derive(Debug)]
struct RingCrypto;

fn to_array<const N: usize>(hash: impl AsRef<[u8]>) -> Result<[u8; N]> {
    hash.as_ref().try_into().map_err(|_| Error::unexpected("a hash has the wrong length"))
}

impl CryptoProvider for RingCrypto {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        to_array(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        to_array(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        to_array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        to_array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }

    fn rsa_pkcs1v15_sha256_sign(&self, private_key_pem: &[u8], message: &[u8]) -> Result<Vec<u8>> {
        let key = match PrivateKeyDer::from_pem_slice(private_key_pem) {
            Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
            Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
            _ => None,
        };
        let unusable =
            || Error::credential_invalid("the private key is not an RSA key of 2048 to 4096 bits in PEM form");
        let key = key.ok_or_else(unusable)?;
        let mut signature = vec![0; key.public().modulus_len()];
        key.sign(&RSA_PKCS1_SHA256, &ring::rand::SystemRandom::new(), message, &mut signature)
            .map_err(|_| unusable())?;
        Ok(signature)
    }
}
