//! CoreWeave's tensorizer: a fixed header, an index, then the tensors, each preceded by a record that describes it.

mod record;

use std::ops::Range;

pub(crate) use record::{Cipher, Hashes, KeyDerivation, Protection};

use super::reader::{self, ByteReader, lossy};
use super::{
    Encoding, Entry, Format, Parsed, Seal, Table, View, check_disjoint, corrupt, nbytes, pytorch, too_large, truncated,
    unsupported, wrong_signature,
};
use crate::base::limits;
use crate::base::text::shown;
use crate::format::dtype::Dtype;

/// The feature flag of a file whose tensors are encrypted.
const ENCRYPTED: u8 = 1;
/// The feature flag of a file whose index entries each start with a version number.
const VERSIONED_INDEX: u8 = 2;

/// The location of the record before a tensor's bytes. The record is read along with those bytes, so that opening a
/// file takes one request.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Record {
    pub(crate) range: Range<u64>,
    pub(super) encrypted: bool,
    /// Whether the sizes in a shape take 64 bits instead of 32.
    long_sizes: bool,
}

pub(super) fn parse(view: &View) -> Parsed<Table> {
    let mut reader = ByteReader::at_start(view, 73 + (256 << 10));
    if &reader.array()? != b"|TZR|" {
        return Err(wrong_signature(Format::Tensorizer));
    }
    let version = reader.u32()?;
    if !(1..=5).contains(&version) {
        return Err(unsupported(format_args!("is tensorizer version {version}, and only 1 to 5 can be read")));
    }
    let [flags, more_flags @ ..] = reader.array::<32>()?;
    if flags > ENCRYPTED | VERSIONED_INDEX || more_flags != [0; 31] {
        return Err(unsupported("uses an unknown feature of tensorizer"));
    }
    let encrypted = version == 3 || (version > 3 && flags & ENCRYPTED != 0);
    let _sizes = reader.take(16u8)?;
    let tensors = reader.u64()?;
    let index_len = reader.u64()?;
    if tensors > limits::TENSORS as u64 {
        return Err(too_large("the number of tensors", limits::TENSORS));
    }
    if tensors == 0 {
        return Err(corrupt("its index is empty, as if its writer was never closed"));
    }
    let index = 0..reader.position().saturating_add(index_len);
    if index.end > view.size() {
        return Err(truncated(view.size(), index.end));
    }
    let mut entries = Vec::new();
    let mut occupied = Vec::new();
    for _ in 0..tensors {
        let entry_version = if flags & VERSIONED_INDEX == 0 { 1 } else { reader.u32()? };
        let long_sizes = match entry_version {
            1 => false,
            5 => true,
            other => return Err(unsupported(format_args!("has an index entry of the unknown version {other}"))),
        };
        let name = name(&mut reader)?;
        let _kind = reader.u8()?;
        let TensorDescription { dtype, big_endian, shape } = TensorDescription::read(&mut reader, &name, long_sizes)?;
        let nbytes = nbytes(&name, dtype, &shape)?;
        let record_start = reader.u64()?;
        let start = reader.u64()?;
        let len = reader.u64()?;
        if reader.position() > index.end {
            return Err(corrupt(format_args!("its index is too short for {tensors} tensors")));
        }
        if !(index.end..start).contains(&record_start) || (len != 0 && len != nbytes) {
            let what = format_args!("`{}` is {dtype} {shape:?}, or {nbytes} bytes", shown(&name));
            return Err(corrupt(format_args!("{what}, but has a record at {record_start} and {len} bytes at {start}")));
        }
        if start - record_start > limits::HEADER_BYTES {
            return Err(super::header_too_large());
        }
        let range = start..start.saturating_add(len);
        crate::base::memory::headroom::check_growth(entries.len(), 2 * super::ENTRY_BYTES)?;
        occupied.push(record_start..range.end);
        let seal = Some(Seal::Tensorizer(Record { range: record_start..start, encrypted, long_sizes }));
        let encoding = Encoding { big_endian, seal, ..Encoding::default() }.boxed();
        entries.push(Entry { name, dtype, shape, nbytes, range, encoding });
    }
    check_disjoint(occupied.into_iter().zip(entries.iter().map(|entry| &*entry.name)), view.size())?;
    Ok(Table { entries, ..Table::default() })
}

/// Reads a name. A path into nested dicts and lists is stored as JSON, and is joined with dots.
fn name(reader: &mut ByteReader<'_>) -> Parsed<String> {
    let name = reader::name(reader.length_prefixed(ByteReader::u16)?)?;
    let Some(path) = name.strip_prefix('\x1e') else { return Ok(name.into()) };
    let step = |step| match step {
        serde_json::Value::String(key) => Some(key),
        other => other.as_u64().map(|position| position.to_string()),
    };
    let steps = serde_json::from_str::<Vec<_>>(path).ok().and_then(|steps| steps.into_iter().map(step).collect());
    let joined = steps.map(|steps: Vec<_>| steps.join("."));
    joined.ok_or_else(|| corrupt(format_args!("`{}` is not a path", shown(path))))
}

/// A tensor's dtype, byte order and shape, which both the index and the tensor's record state.
#[derive(PartialEq)]
struct TensorDescription {
    dtype: Dtype,
    big_endian: bool,
    shape: Vec<u64>,
}

impl TensorDescription {
    fn read(reader: &mut ByteReader<'_>, name: &str, long_sizes: bool) -> Parsed<Self> {
        let text = reader.length_prefixed(ByteReader::u8)?;
        let Some(dtype) = dtype(text) else {
            return Err(unsupported(format_args!("has `{}` in the unknown dtype {}", shown(name), lossy(text))));
        };
        let dimensions = reader.u8()?;
        let size = |_| if long_sizes { reader.u64() } else { reader.u32().map(u64::from) };
        let shape = pytorch::unpacked_shape(dtype, (0..dimensions).map(size).collect::<Parsed<_>>()?);
        Ok(Self { dtype, big_endian: text.starts_with(b">"), shape })
    }
}

/// Parses a dtype in numpy's notation, such as `<f4`. A type that numpy lacks is written as opaque bytes, then a NUL
/// and its name in torch, such as `<V2\0torch.bfloat16`.
fn dtype(text: &[u8]) -> Option<Dtype> {
    let text = str::from_utf8(text).ok()?.strip_prefix(['<', '>', '|'])?;
    if let Some((opaque, name)) = text.split_once('\0') {
        let dtype = pytorch::dtype(name.strip_prefix("torch.")?)?;
        return (opaque.strip_prefix('V')?.parse() == Ok(dtype.element_size())).then_some(dtype);
    }
    let (kind, bytes) = text.split_at_checked(1)?;
    match (kind, bytes.parse::<u8>().ok()?) {
        ("b", 1) => Some(Dtype::BOOL),
        ("u" | "i" | "f" | "c", bytes @ (1 | 2 | 4 | 8 | 16)) => {
            Dtype::from_name(&format!("{}{}", kind.to_ascii_uppercase(), bytes * 8))
        }
        _ => None,
    }
}
