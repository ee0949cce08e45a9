//! The record before each tensor, which holds its hashes and how it was encrypted.

use super::{Record, TensorDescription};
use crate::base::error::Result;
use crate::base::limits;
use crate::base::text::{Size, shown};
use crate::format::reader::ByteReader;
use crate::format::{Entry, ParseStop, Parsed, corrupt, too_large, unsupported};

/// What a record provides for verifying and decrypting its tensor.
#[derive(Default)]
pub(crate) struct Protection {
    pub(crate) hashes: Hashes,
    pub(crate) cipher: Option<Cipher>,
}

/// A tensor's expected hashes. Each covers `prefix` followed by the tensor's decrypted bytes.
#[derive(Default)]
pub(crate) struct Hashes {
    pub(crate) prefix: Vec<u8>,
    pub(crate) crc32: Option<u32>,
    pub(crate) sha256: Option<[u8; 32]>,
}

/// The parameters of a tensor's encryption, which is XSalsa20-Poly1305 over each chunk of its bytes. The nonce counts
/// up from one chunk to the next.
pub(crate) struct Cipher {
    /// The size of a chunk in bytes. It is never zero.
    pub(crate) chunk: usize,
    pub(crate) nonce: [u8; 24],
    /// The authentication tag of each chunk.
    pub(crate) macs: Vec<[u8; 16]>,
    /// How the key is derived from a passphrase, if it is.
    pub(crate) derivation: Option<KeyDerivation>,
}

/// The Argon2id parameters that derive a key from a passphrase.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct KeyDerivation {
    pub(crate) passes: u64,
    pub(crate) memory: u64,
    pub(crate) salt: [u8; 16],
}

impl KeyDerivation {
    /// Adds this derivation's cost, passes times memory, to `spent`, which is its file's running total. Fails if the
    /// derivation's memory or the total exceeds its limit.
    pub(crate) fn charge(&self, spent: &mut u64) -> Result<()> {
        *spent = spent.saturating_add(self.passes.saturating_mul(self.memory));
        if self.memory > limits::KEY_MEMORY {
            Err(too_large("the memory that deriving a key takes", Size(limits::KEY_MEMORY)).into_error())
        } else if *spent > limits::KEY_WORK {
            Err(too_large("passes times memory in deriving its keys", Size(limits::KEY_WORK)).into_error())
        } else {
            Ok(())
        }
    }
}

impl Record {
    /// Parses `bytes`, the contents of this record's range, and checks them against `entry`.
    ///
    /// An error's message has no subject, since the caller puts the file's name in front of it.
    pub(crate) fn parse(&self, bytes: &[u8], entry: &Entry) -> Result<Protection> {
        self.read(bytes, entry).map_err(ParseStop::into_error)
    }

    fn read(&self, bytes: &[u8], entry: &Entry) -> Parsed<Protection> {
        let damaged = |how: &str| corrupt(format_args!("the record of `{}` {how}", shown(&entry.name)));
        let disagrees = || damaged("disagrees with the index");
        let stored_len = entry.range.end - entry.range.start;
        let mut reader = ByteReader::over(bytes, "a tensor's record");
        let len = reader.u64()?;
        let _module_and_kind = reader.take(3u8)?;
        if len != bytes.len() as u64 || super::name(&mut reader)? != entry.name {
            return Err(disagrees());
        }
        let indexed =
            TensorDescription { dtype: entry.dtype, big_endian: entry.is_big_endian(), shape: entry.shape.clone() };
        if TensorDescription::read(&mut reader, &entry.name, self.long_sizes)? != indexed {
            return Err(disagrees());
        }

        // The hashes cover the record too, with their own values zeroed and the description of the encryption left out.
        let list_start = reader.position() as usize + 2;
        let mut list = ByteReader::over(reader.length_prefixed(ByteReader::u16)?, "a tensor's list of hashes");
        let mut hashes = Hashes { prefix: bytes[..reader.position() as usize].into(), ..Hashes::default() };
        for _ in 0..list.u8()? {
            let kind = list.u8()?;
            let value = list.length_prefixed(ByteReader::u8)?;
            let end = list_start + list.position() as usize;
            hashes.prefix[end - value.len()..end].fill(0);
            match (kind, value.try_into(), value.try_into()) {
                (0, Ok(crc32), _) => hashes.crc32 = Some(u32::from_le_bytes(crc32)),
                (1, _, Ok(sha256)) => hashes.sha256 = Some(sha256),
                _ => return Err(damaged("has a hash of an unknown kind")),
            }
        }
        if hashes.crc32.is_none() && hashes.sha256.is_none() {
            return Err(damaged("has no hash"));
        }
        let encryption = if self.encrypted { reader.length_prefixed(ByteReader::u64)? } else { &[] };
        let rest = &bytes[reader.position() as usize..];
        if !rest.ends_with(&stored_len.to_le_bytes()) {
            return Err(disagrees());
        }
        hashes.prefix.extend(rest);
        if !entry.is_encrypted() {
            return Ok(Protection { hashes, cipher: None });
        }
        let cipher = cipher(encryption, stored_len)?.ok_or_else(|| damaged("does not say how it is encrypted"))?;
        Ok(Protection { hashes, cipher: Some(cipher) })
    }
}

/// Parses the description of a tensor's encryption. Returns `None` unless its sections describe one cipher that covers
/// exactly `stored_len` bytes.
fn cipher(bytes: &[u8], stored_len: u64) -> Parsed<Option<Cipher>> {
    const WHAT: &str = "the description of a tensor's encryption";
    let mut sections = ByteReader::over(bytes, WHAT);
    let mut ciphers = Vec::new();
    let mut derivation = None;
    for _ in 0..sections.u16()? {
        let mut section = ByteReader::over(sections.length_prefixed(ByteReader::u64)?, WHAT);
        match section.u16()? {
            1 => derivation = Some(read_derivation(&mut section)?),
            2 => {
                let chunk = section.u64()?;
                let nonce = section.array()?;
                let mac_count = section.u64()?;
                ciphers.push((chunk.min(stored_len), nonce, section.take(mac_count.saturating_mul(16))?));
            }
            3 => ciphers.push((stored_len, section.array()?, section.take(16u8)?)),
            other => return Err(unsupported(format_args!("is encrypted by the unknown method {other}"))),
        }
    }
    let [(chunk @ 1.., nonce, macs)] = ciphers[..] else { return Ok(None) };
    let macs = macs.as_chunks().0.to_vec();
    let has_mac_per_chunk = macs.len() as u64 == stored_len.div_ceil(chunk);
    Ok(has_mac_per_chunk.then_some(Cipher { chunk: chunk as usize, nonce, macs, derivation }))
}

fn read_derivation(section: &mut ByteReader<'_>) -> Parsed<KeyDerivation> {
    const PWHASH: u16 = 1;
    const ARGON2ID: i32 = 2;
    let method = section.u16()?;
    let passes = section.u64()?;
    let memory = section.u64()?;
    let algorithm = section.i32()?;
    match (method, algorithm, section.length_prefixed(ByteReader::u16)?.try_into()) {
        (PWHASH, ARGON2ID, Ok(salt)) => Ok(KeyDerivation { passes, memory, salt }),
        _ => Err(unsupported("derives its key by something other than Argon2id")),
    }
}
