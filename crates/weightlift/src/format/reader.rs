//! Reads the fields of a binary header in turn.

use super::{Parsed, View, corrupt};
use crate::base::text::shown;

/// A cursor over a header's bytes, which checks the bounds of each read.
pub(super) struct ByteReader<'a> {
    bytes: &'a [u8],
    position: usize,
    past_end: PastEnd<'a>,
    pub(super) big_endian: bool,
}

/// What it means to read past the end of a reader's bytes.
enum PastEnd<'a> {
    /// The bytes are the start of this file, so the reader asks for more. The number estimates where the header ends.
    ReadMore(&'a View, u64),
    /// The bytes are complete, so the file is corrupt. The text names them in the error.
    Corrupt(&'static str),
}

/// Defines, for each number type, a method of that name which reads one number in the reader's byte order.
macro_rules! numbers {
    ($($type:ident)*) => {$(
        pub(super) fn $type(&mut self) -> Parsed<$type> {
            let bytes = self.array()?;
            Ok(if self.big_endian { $type::from_be_bytes(bytes) } else { $type::from_le_bytes(bytes) })
        }
    )*};
}

impl<'a> ByteReader<'a> {
    /// Reads a header of unknown length at the start of a file. See [`View::longer_head`] for `likely_end`.
    pub(super) fn at_start(view: &'a View, likely_end: u64) -> Self {
        Self { bytes: view.head(), position: 0, past_end: PastEnd::ReadMore(view, likely_end), big_endian: false }
    }

    /// Reads `bytes`, which are complete. `what` names them in the error for reading past their end.
    pub(super) fn over(bytes: &'a [u8], what: &'static str) -> Self {
        Self { bytes, position: 0, past_end: PastEnd::Corrupt(what), big_endian: false }
    }

    pub(super) fn position(&self) -> u64 {
        self.position as u64
    }

    /// Checks that `len` more bytes are available, without taking them. `len` may come unchecked from the file.
    pub(super) fn require(&self, len: u64) -> Parsed<()> {
        if len <= (self.bytes.len() - self.position) as u64 {
            return Ok(());
        }
        Err(match self.past_end {
            PastEnd::ReadMore(view, likely_end) => view.longer_head(self.position().saturating_add(len), likely_end),
            PastEnd::Corrupt(what) => corrupt(format_args!("{what} ends too early")),
        })
    }

    pub(super) fn take(&mut self, len: impl Into<u64>) -> Parsed<&'a [u8]> {
        let start = self.position;
        let len: u64 = len.into();
        self.require(len)?;
        self.position += len as usize;
        Ok(&self.bytes[start..self.position])
    }

    pub(super) fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        Ok(self.take(N as u64)?.try_into().expect("that many bytes were taken"))
    }

    /// Takes a length-prefixed run of bytes. `read_length` reads the prefix.
    pub(super) fn length_prefixed<N: Into<u64>>(
        &mut self,
        read_length: fn(&mut Self) -> Parsed<N>,
    ) -> Parsed<&'a [u8]> {
        let len = read_length(self)?;
        self.take(len)
    }

    /// Takes a line, and returns it without its newline.
    pub(super) fn line(&mut self) -> Parsed<&'a [u8]> {
        let rest = &self.bytes[self.position..];
        let len = rest.iter().position(|&byte| byte == b'\n').unwrap_or(rest.len());
        Ok(&self.take(len as u64 + 1)?[..len])
    }

    numbers!(u8 i8 u16 i16 u32 i32 u64 i64 f32 f64);
}

/// Decodes a name, which must be UTF-8.
pub(super) fn name(bytes: &[u8]) -> Parsed<&str> {
    str::from_utf8(bytes).map_err(|_| corrupt(format_args!("the name `{}` is not UTF-8", lossy(bytes))))
}

/// Turns bytes from a file into short, printable text for a message.
pub(super) fn lossy(bytes: &[u8]) -> String {
    shown(&String::from_utf8_lossy(&bytes[..bytes.len().min(2000)]))
}
