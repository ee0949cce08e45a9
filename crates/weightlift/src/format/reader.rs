//! Reads the fields of a binary header in turn.

use super::{Parsed, View, corrupt};
use crate::base::text::shown;

pub(super) struct ByteReader<'a> {
    bytes: &'a [u8],
    at: usize,
    beyond: Beyond<'a>,
    pub(super) big_endian: bool,
}

/// What lies past the bytes.
enum Beyond<'a> {
    /// More of the file, of which about this much is likely to be header.
    File(&'a View, u64),
    /// Nothing: they are the whole of the thing with this name.
    End(&'static str),
}

macro_rules! numbers {
    ($($type:ident)*) => {$(
        pub(super) fn $type(&mut self) -> Parsed<$type> {
            let bytes = self.array()?;
            Ok(if self.big_endian { $type::from_be_bytes(bytes) } else { $type::from_le_bytes(bytes) })
        }
    )*};
}

impl<'a> ByteReader<'a> {
    /// Reads a header of unknown length at the start of a file. See [`View::longer_head`] for `likely`.
    pub(super) fn at_start(view: &'a View, likely: u64) -> Self {
        Self { bytes: view.head(), at: 0, beyond: Beyond::File(view, likely), big_endian: false }
    }

    /// Reads `bytes`, which errors call `what`.
    pub(super) fn over(bytes: &'a [u8], what: &'static str) -> Self {
        Self { bytes, at: 0, beyond: Beyond::End(what), big_endian: false }
    }

    pub(super) fn position(&self) -> u64 {
        self.at as u64
    }

    /// Stops unless `len` more bytes are at hand. `len` may come straight from the file.
    pub(super) fn expect(&self, len: u64) -> Parsed<()> {
        if len <= (self.bytes.len() - self.at) as u64 {
            return Ok(());
        }
        Err(match self.beyond {
            Beyond::File(view, likely) => view.longer_head(self.position().saturating_add(len), likely),
            Beyond::End(what) => corrupt(format_args!("{what} ends too early")),
        })
    }

    pub(super) fn take(&mut self, len: impl Into<u64>) -> Parsed<&'a [u8]> {
        let (start, len) = (self.at, len.into());
        self.expect(len)?;
        self.at += len as usize;
        Ok(&self.bytes[start..self.at])
    }

    pub(super) fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        Ok(self.take(N as u64)?.try_into().expect("that many bytes were taken"))
    }

    /// Takes a run of bytes that follows its length.
    pub(super) fn sized<N: Into<u64>>(&mut self, length: fn(&mut Self) -> Parsed<N>) -> Parsed<&'a [u8]> {
        let len = length(self)?;
        self.take(len)
    }

    /// Takes a line, and returns it without its end.
    pub(super) fn line(&mut self) -> Parsed<&'a [u8]> {
        let rest = &self.bytes[self.at..];
        let len = rest.iter().position(|&byte| byte == b'\n').unwrap_or(rest.len());
        Ok(&self.take(len as u64 + 1)?[..len])
    }

    numbers!(u8 i8 u16 i16 u32 i32 u64 i64 f32 f64);
}

pub(super) fn name(bytes: &[u8]) -> Parsed<&str> {
    str::from_utf8(bytes).map_err(|_| corrupt(format_args!("the name `{}` is not UTF-8", lossy(bytes))))
}

/// Bytes from a file, fit to stand in a message.
pub(super) fn lossy(bytes: &[u8]) -> String {
    shown(&String::from_utf8_lossy(&bytes[..bytes.len().min(2000)]))
}
