//! The layout since torch 1.6: a zip archive of `data.pkl` and a record for each storage, none compressed.

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::ops::Range;

use rawzip::{CompressionMethod, ErrorKind, ReaderAt, ZipLocator};

use super::{Archive, Stored, pickle};
use crate::base::error::ErrorCode;
use crate::base::limits;
use crate::base::text::{Size, shown};
use crate::format::reader::{ByteReader, lossy};
use crate::format::{ParseStop, Parsed, View, corrupt, cut_short, fail, too_large, unsupported};

/// The directory's end is within this many bytes of the file's, whatever comment follows it.
const TAIL: u64 = 66 << 10;
/// The fixed part of the header in front of each record.
const HEADER: u64 = 30;

struct ZipRecord {
    name: Vec<u8>,
    header: u64,
    len: u64,
    crc32: u32,
    compressed: bool,
    has_descriptor: bool,
    /// Where the next record or the directory starts.
    next: u64,
}

pub(super) fn read(view: &View) -> Parsed<Archive<'_>> {
    let records = directory(view)?;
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
    let headers = records.iter().filter(|_| !predictable).map(|record| record.header..record.header + HEADER);
    view.require([data].into_iter().chain(byte_order).map(|record| record.header..record.next).chain(headers))?;
    let place = |record: &ZipRecord| match record.predicted() {
        _ if record.compressed => {
            let hint =
                "it was repacked after `torch.save`; pack it with `zip -0`, or load it with torch and save it again";
            Err(fail(ErrorCode::Unsupported, format_args!("has the compressed record `{}`", lossy(&record.name)), hint))
        }
        Some(range) if predictable => Ok(range),
        _ => record.located(view),
    };
    let bytes = |record: &ZipRecord| place(record).and_then(|range| view.get(range.start, record.len));

    let big_endian = match byte_order.map(bytes).transpose()? {
        None | Some(b"little") => false,
        Some(b"big") => true,
        Some(other) => return Err(unsupported(format_args!("has the unknown byte order `{}`", lossy(other)))),
    };
    let text = bytes(data)?;
    if data.crc32().is_some_and(|crc32| crc32 != crc32fast::hash(text)) {
        return Err(corrupt("its data.pkl does not match its CRC-32"));
    }
    let pickle = pickle::read(&mut ByteReader::over(text, "its pickle"))?;
    let mut storages = HashMap::new();
    for storage in &pickle.storages {
        if let Some(record) = by_name.get(&[b"data/", storage.key].concat()[..]) {
            storages.insert(storage.key, Stored { range: place(record)?, crc32: record.crc32() });
        }
    }
    Ok(Archive { pickle, storages, big_endian })
}

/// Whether torch's own writer laid the archive out, so that the directory alone says where each record's bytes are.
/// That saves a request for each tensor.
fn is_from_torch(view: &View, records: &[ZipRecord]) -> Parsed<bool> {
    let Some(first) = records.first().filter(|_| records.iter().all(|record| record.predicted().is_some())) else {
        return Ok(false);
    };
    // It pads each header with an extra field of its own, which has this id.
    let extra_field = view.get(first.header + HEADER + first.name.len() as u64, 2)?;
    Ok(extra_field == b"FB" && first.predicted() == Some(first.located(view)?))
}

impl ZipRecord {
    /// torch can be told to skip its CRCs, and then writes zeros.
    fn crc32(&self) -> Option<u32> {
        Some(self.crc32).filter(|&crc32| crc32 != 0)
    }

    /// Where torch would have put the bytes: aligned to 64, with only a descriptor between them and the next record.
    fn predicted(&self) -> Option<Range<u64>> {
        let descriptor = match self.len {
            0 => 0,
            _ if !self.has_descriptor => return None,
            len if len.max(self.header) >= u32::MAX.into() => 24,
            _ => 16,
        };
        let start = self.next.checked_sub(descriptor)?.checked_sub(self.len)?;
        let extra = start.checked_sub(self.header + HEADER + self.name.len() as u64)?;
        (start.is_multiple_of(64) && extra <= u16::MAX.into()).then_some(start..start + self.len)
    }

    /// Where the record's own header puts the bytes.
    fn located(&self, view: &View) -> Parsed<Range<u64>> {
        let mut header = ByteReader::over(view.get(self.header, HEADER)?, "a record's header");
        let (signature, _, name, extra) = (header.array()?, header.take(22u8)?, header.u16()?, header.u16()?);
        let start = self.header + HEADER + u64::from(name) + u64::from(extra);
        if &signature != b"PK\x03\x04" || start.saturating_add(self.len) > self.next {
            return Err(self.misplaced());
        }
        Ok(start..start + self.len)
    }

    fn misplaced(&self) -> ParseStop {
        corrupt(format_args!("the record `{}` is not where its directory says", lossy(&self.name)))
    }
}

/// The records in file order, each with room for its header.
fn directory(view: &View) -> Parsed<Vec<ZipRecord>> {
    let tail = TAIL.min(view.size());
    view.get(view.size() - tail, tail)?;
    let source = ZipInput { view, halt: Cell::new(None) };
    let invalid = |error: rawzip::Error| {
        let damaged = || corrupt(format_args!("its zip directory is not valid: {}", shown(&error.to_string())));
        source.halt.take().unwrap_or_else(damaged)
    };
    // A record of the directory has three fields of up to 64 KiB.
    let mut buffer = vec![0; 200 << 10];
    let located = ZipLocator::new().max_search_space(tail).locate_in_reader(&source, &mut buffer[..1024], view.size());
    // The search passes over some reads that fail, and guesses instead.
    if let Some(halt) = source.halt.take() {
        return Err(halt);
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
        if record.header.saturating_add(HEADER).saturating_add(record.len) > next {
            return Err(record.misplaced());
        }
        record.next = std::mem::replace(&mut next, record.header);
    }
    Ok(records)
}

/// Serves the view to the zip library, which reads nothing but the directory and what follows it.
struct ZipInput<'a> {
    view: &'a View,
    /// Why a read failed, which the library's errors cannot carry.
    halt: Cell<Option<ParseStop>>,
}

impl ReaderAt for ZipInput<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let offset = offset.min(self.view.size());
        let known = self.view.known_from(offset);
        if known.is_empty()
            && let Err(halt) = self.view.get(offset, self.view.size() - offset)
        {
            self.halt.set(Some(halt));
            return Err(io::ErrorKind::WouldBlock.into());
        }
        io::Read::read(&mut &*known, buffer)
    }
}
