//! Parses a file in memory, and panics if a parser breaks an invariant. The property tests and the fuzzers use it.

use std::collections::HashSet;

use super::{Entry, Format, ParseStop, Seal, Table, View};
use crate::base::error::Result;
use crate::base::limits;
use crate::base::text::printable_lines;

/// Parses `file` both whole and in pieces, and asserts that the results agree and are well formed.
pub(crate) fn parse(format: Format, file: &[u8]) -> Result<Table> {
    let whole = feed(format, file, file.len());
    let piecemeal = feed(format, file, file.len().min(16));
    match (&whole, &piecemeal) {
        (Ok(whole), Ok(piecemeal)) => {
            assert_eq!(whole.entries, piecemeal.entries);
            assert!(whole.entries.is_sorted_by_key(|entry| (entry.range.start, entry.range.end)));
            let mut names = HashSet::new();
            for entry in &whole.entries {
                assert!(names.insert(&entry.name));
                check_entry(entry, file);
            }
        }
        (Err(error), Err(_)) => {
            assert!(!error.hint().is_empty() && !error.message().contains('\n'), "{error}");
            assert_eq!(error.message(), printable_lines(error.message()));
        }
        _ => panic!("the result depends on how the file is read: {whole:?} and {piecemeal:?}"),
    }
    whole
}

/// Runs the parser on the first `head_len` bytes, and then gives it only the ranges that it asks for.
fn feed(format: Format, file: &[u8], head_len: usize) -> Result<Table> {
    let mut view = View::new(file.len() as u64, file[..head_len].into());
    for _ in 0..16 {
        match super::parse(Some(format), &view) {
            Ok(table) => return Ok(table),
            Err(ParseStop::Fail(error)) => return Err(error),
            Err(ParseStop::Need(ranges)) => {
                for range in ranges {
                    view.insert(range.start, file[range.start as usize..range.end as usize].into());
                }
            }
        }
    }
    panic!("the parser keeps asking for more");
}

/// Asserts that an entry's range, shape, strides and seal agree with one another and with the file.
fn check_entry(entry: &Entry, file: &[u8]) {
    let stored = file[entry.range.start as usize..entry.range.end as usize].len() as u64;
    assert!(entry.shape.len() <= limits::DIMENSIONS);
    assert_eq!(entry.dtype.nbytes(&entry.shape), Some(entry.nbytes));
    match entry.strides() {
        None => assert!(stored == entry.nbytes || stored == 0),
        Some(strides) => {
            let shape = entry.array_shape();
            assert_eq!(shape.len(), strides.len());
            let last: u64 = shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum();
            assert_eq!(last + entry.dtype.element_size(), stored);
        }
    }
    if let Some(Seal::Tensorizer(record)) = entry.seal()
        && let Ok(protection) = record.parse(&file[record.range.start as usize..record.range.end as usize], entry)
    {
        assert!(protection.hashes.crc32.is_some() || protection.hashes.sha256.is_some());
        assert_eq!(protection.cipher.is_some(), entry.is_encrypted());
        if let Some(cipher) = protection.cipher {
            assert_eq!(cipher.macs.len(), (stored as usize).div_ceil(cipher.chunk));
        }
    }
}
