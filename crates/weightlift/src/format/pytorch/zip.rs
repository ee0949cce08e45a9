//! The layout since torch 1.6: a zip archive of `data.pkl` and a record for each storage, none compressed.

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::ops::Range;

use rawzip::{CompressionMethod, ErrorKind, ReaderAt, ZipLocator};

use super::{Archive, StorageLocation, pickle};
use crate::base::error::ErrorCode;
use crate::base::limits;
use crate::base::text::{Size, shown};
use crate::format::reader::{ByteReader, lossy};
use crate::format::{ParseStop, Parsed, View, corrupt, cut_short, fail, too_large, unsupported};

/// The central directory's end record starts within this many bytes of the file's end, even with the longest comment.
const TAIL_BYTES: u64 = 66 << 10;
/// The size of the fixed part of the local header in front of each record.
const LOCAL_HEADER_BYTES: u64 = 30;

/// One file in the archive, as the central directory describes it.
struct ZipRecord {
    name: Vec<u8>,
    /// The file offset of the record's local header.
    header: u64,
    /// The stored size of the record's data.
    len: u64,
    crc32: u32,
    compressed: bool,
    /// Whether a data descriptor, which repeats the sizes and the CRC, follows the data.
    has_descriptor: bool,
    /// The file offset at which the next record or the directory starts.
    next: u64,
}

/// Reads the archive's pickle, and finds where each storage lies.
pub(super) fn read(view: &View) -> Parsed<Archive<'_>> {
    let records = read_directory(view)?;
    // Every record is in one folder, named after the file as it was first saved.
    let is_pickle = |record: &&ZipRecord| record.name.splitn(2, |&byte| byte == b'/').nth(1) == Some(b"data.pkl");
    let Some(data) = records.iter().find(is_pickle) else {
        let hint = "give a file that `torch.save` wrote, or unpack this one";
        return Err(fail(ErrorCode::NotACheckpoint, "is a zip archive with no data.pkl, so not from torch.save", hint));
    };
    let folder = &data.name[..data.name.len() - "data.pkl".len()];
    let mut by_name = HashMap::new();
    for (name, record) in records.iter().filter_map(|record| Some((record.name.strip_prefix(folder)?, record))) {
        if by_name.insert(name, record).is_some() {
            return Err(corrupt(format_args!("it has two records named `{}`", lossy(name))));
        }
    }
    if by_name.contains_key(&b"constants.pkl"[..]) {
        let hint = "load it with `torch.jit.load` if you trust it, and save its `state_dict()`";
        return Err(fail(ErrorCode::Unsupported, "is a TorchScript program, not a state dict", hint));
    }

    let byte_order = by_name.get(&b"byteorder"[..]).copied();
    let predictable = is_from_torch(view, &records)?;
    let headers =
        records.iter().filter(|_| !predictable).map(|record| record.header..record.header + LOCAL_HEADER_BYTES);
    let whole_records = [data].into_iter().chain(byte_order).map(|record| record.header..record.next);
    view.require(whole_records.chain(headers))?;
    let data_range = |record: &ZipRecord| match record.predicted_range() {
        _ if record.compressed => {
            let hint =
                "it was repacked after `torch.save`; pack it with `zip -0`, or load it with torch and save it again";
            Err(fail(ErrorCode::Unsupported, format_args!("has the compressed record `{}`", lossy(&record.name)), hint))
        }
        Some(range) if predictable => Ok(range),
        _ => record.range_from_header(view),
    };
    let contents = |record: &ZipRecord| data_range(record).and_then(|range| view.get(range.start, record.len));

    let big_endian = match byte_order.map(contents).transpose()? {
        None | Some(b"little") => false,
        Some(b"big") => true,
        Some(other) => return Err(unsupported(format_args!("has the unknown byte order `{}`", lossy(other)))),
    };
    let pickle_bytes = contents(data)?;
    if data.crc32().is_some_and(|crc32| crc32 != crc32fast::hash(pickle_bytes)) {
        return Err(corrupt("its data.pkl does not match its CRC-32"));
    }
    let pickle = pickle::read(&mut ByteReader::over(pickle_bytes, "its pickle"))?;
    let mut storages = HashMap::new();
    for storage in &pickle.storages {
        if let Some(record) = by_name.get(&[b"data/", storage.key].concat()[..]) {
            storages.insert(storage.key, StorageLocation { range: data_range(record)?, crc32: record.crc32() });
        }
    }
    Ok(Archive { pickle, storages, big_endian })
}

/// Whether torch's own writer laid the archive out, so that the directory alone says where each record's bytes are.
/// That saves a request for each tensor.
fn is_from_torch(view: &View, records: &[ZipRecord]) -> Parsed<bool> {
    let Some(first) = records.first().filter(|_| records.iter().all(|record| record.predicted_range().is_some()))
    else {
        return Ok(false);
    };
    // torch pads each local header with an extra field whose id is `FB`.
    let extra_field = view.get(first.header + LOCAL_HEADER_BYTES + first.name.len() as u64, 2)?;
    Ok(extra_field == b"FB" && first.predicted_range() == Some(first.range_from_header(view)?))
}

impl ZipRecord {
    /// Returns the record's CRC-32, unless it is zero, which torch writes when it is told to skip its CRCs.
    fn crc32(&self) -> Option<u32> {
        Some(self.crc32).filter(|&crc32| crc32 != 0)
    }

    /// Returns the range at which torch's writer would have put the data: aligned to 64 bytes, with only a descriptor
    /// between it and the next record. Returns `None` if the record does not fit that layout.
    fn predicted_range(&self) -> Option<Range<u64>> {
        let descriptor = match self.len {
            0 => 0,
            _ if !self.has_descriptor => return None,
            len if len.max(self.header) >= u32::MAX.into() => 24,
            _ => 16,
        };
        let start = self.next.checked_sub(descriptor)?.checked_sub(self.len)?;
        let extra = start.checked_sub(self.header + LOCAL_HEADER_BYTES + self.name.len() as u64)?;
        (start.is_multiple_of(64) && extra <= u16::MAX.into()).then_some(start..start + self.len)
    }

    /// Returns the range of the data according to the record's local header, which has to be read for that.
    fn range_from_header(&self, view: &View) -> Parsed<Range<u64>> {
        let mut header = ByteReader::over(view.get(self.header, LOCAL_HEADER_BYTES)?, "a record's header");
        let signature = header.array()?;
        let _other_fields = header.take(22u8)?;
        let name_len = header.u16()?;
        let extra_len = header.u16()?;
        let start = self.header + LOCAL_HEADER_BYTES + u64::from(name_len) + u64::from(extra_len);
        if &signature != b"PK\x03\x04" || start.saturating_add(self.len) > self.next {
            return Err(self.misplaced());
        }
        Ok(start..start + self.len)
    }

    fn misplaced(&self) -> ParseStop {
        corrupt(format_args!("the record `{}` is not where its directory says", lossy(&self.name)))
    }
}

/// Reads the central directory, and returns the records in file order. Fails unless each record has room for its local
/// header and its data before the next.
fn read_directory(view: &View) -> Parsed<Vec<ZipRecord>> {
    let tail = TAIL_BYTES.min(view.size());
    view.get(view.size() - tail, tail)?;
    let source = ZipInput { view, failure: Cell::new(None) };
    let invalid = |error: rawzip::Error| {
        let damaged = || corrupt(format_args!("its zip directory is not valid: {}", shown(&error.to_string())));
        source.failure.take().unwrap_or_else(damaged)
    };
    // The buffer must fit one entry of the directory, which has three fields of up to 64 KiB.
    let mut buffer = vec![0; 200 << 10];
    let located = ZipLocator::new().max_search_space(tail).locate_in_reader(&source, &mut buffer[..1024], view.size());
    // The library ignores some failed reads during its search and guesses instead, so its result cannot be used then.
    if let Some(stop) = source.failure.take() {
        return Err(stop);
    }
    let archive = located.map_err(|(_, error)| match error.kind() {
        ErrorKind::MissingEndOfCentralDirectory | ErrorKind::Eof | ErrorKind::IO(_) => {
            cut_short(format_args!("{} ({} bytes), and no zip directory at its end", Size(view.size()), view.size()))
        }
        _ => invalid(error),
    })?;

    let mut records = Vec::new();
    let mut entries = archive.entries(&mut buffer);
    while let Some(entry) = entries.next_entry().map_err(invalid)? {
        if records.len() == limits::TENSORS {
            return Err(too_large("the number of records", limits::TENSORS));
        }
        crate::base::memory::headroom::check_growth(records.len(), crate::format::ENTRY_BYTES)?;
        records.push(ZipRecord {
            name: entry.file_path().as_ref().into(),
            header: entry.local_header_offset(),
            len: entry.compressed_size_hint(),
            crc32: entry.crc32(),
            compressed: entry.compression_method() != CompressionMethod::STORE,
            has_descriptor: entry.flags().has_data_descriptor(),
            next: 0,
        });
    }
    records.sort_by_key(|record| record.header);
    let mut next = archive.directory_offset().min(view.size());
    for record in records.iter_mut().rev() {
        if record.header.saturating_add(LOCAL_HEADER_BYTES).saturating_add(record.len) > next {
            return Err(record.misplaced());
        }
        record.next = std::mem::replace(&mut next, record.header);
    }
    Ok(records)
}

/// Lets the zip library read from a [`View`]. The library reads only the directory and what follows it.
struct ZipInput<'a> {
    view: &'a View,
    /// Why a read failed. It is kept here because the library's errors cannot carry it.
    failure: Cell<Option<ParseStop>>,
}

impl ReaderAt for ZipInput<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let offset = offset.min(self.view.size());
        let known = self.view.known_from(offset);
        if known.is_empty()
            && let Err(stop) = self.view.get(offset, self.view.size() - offset)
        {
            self.failure.set(Some(stop));
            return Err(io::ErrorKind::WouldBlock.into());
        }
        io::Read::read(&mut &*known, buffer)
    }
}
