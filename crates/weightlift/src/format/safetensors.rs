//! safetensors: an eight-byte length, a JSON header of that length, then the tensors with no gaps between them.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::json::JsonGuard;
use super::{
    ENTRY_BYTES, Entry, Format, ParseStop, Parsed, Table, View, corrupt, nbytes, too_large, truncated, unsupported,
    wrong_signature,
};
use crate::base::limits;
use crate::base::memory::headroom;
use crate::base::text::shown;
use crate::format::dtype::Dtype;
use crate::format::value::Value;

/// The most bytes of a header that are read before checking that it starts as valid JSON.
const MAX_UNCHECKED_BYTES: u64 = 16 << 20;

pub(super) fn parse(view: &View) -> Parsed<Table> {
    let length = u64::from_le_bytes(view.get(0, 8)?.try_into().expect("eight bytes were asked for"));
    if view.head()[8..].trim_ascii_start().first().is_some_and(|&first| first != b'{') {
        return Err(wrong_signature(Format::Safetensors));
    }
    let invalid =
        |error: serde_json::Error| corrupt(format_args!("its header is not valid: {}", shown(&error.to_string())));
    let json = match view.get(8, length) {
        // The rest may be hundreds of megabytes, which is not worth reading unless its start is JSON.
        Err(ParseStop::Need(rest)) if length > MAX_UNCHECKED_BYTES => {
            let start = &view.head()[8..];
            return Err(match serde_json::from_slice::<IgnoredAny>(start) {
                Err(error) if !error.is_eof() => invalid(error),
                _ if (start.len() as u64) < MAX_UNCHECKED_BYTES => view.longer_head(0, 8 + MAX_UNCHECKED_BYTES),
                _ => ParseStop::Need(rest),
            });
        }
        json => json?,
    };
    let mut reader = serde_json::Deserializer::from_slice(json);
    let guard = JsonGuard::default();
    let table = reader.deserialize_map(HeaderVisitor { guard: &guard, data_start: 8 + length });
    let table = table.and_then(|table| reader.end().map(|()| table));
    let mut table = table.map_err(|error| guard.failure.take().unwrap_or_else(|| invalid(error)))?;
    drop_duplicates(&mut table.entries)?;
    check_layout(&mut table.entries, 8 + length, view.size())?;
    Ok(table)
}

/// Removes entries that repeat another exactly. Fails if two different entries have the same name.
fn drop_duplicates(entries: &mut Vec<Entry>) -> Parsed<()> {
    entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    entries.dedup();
    match entries.windows(2).find(|pair| pair[0].name == pair[1].name) {
        Some(pair) => Err(corrupt(format_args!("its header has two different entries for `{}`", shown(&pair[0].name)))),
        None => Ok(()),
    }
}

/// Checks that the tensors cover the file from `data_start` to its end, with no gap and no overlap.
fn check_layout(entries: &mut [Entry], data_start: u64, size: u64) -> Parsed<()> {
    entries.sort_by_key(|entry| entry.range.start);
    let mut end = data_start;
    let mut previous = "";
    for Entry { name, range, .. } in entries.iter().filter(|entry| entry.nbytes > 0) {
        if range.start < end {
            return Err(corrupt(format_args!("`{}` and `{}` overlap", shown(previous), shown(name))));
        }
        if range.start > end {
            return Err(corrupt(format_args!(
                "{} bytes before `{}` belong to no tensor",
                range.start - end,
                shown(name)
            )));
        }
        end = range.end;
        previous = name;
    }
    if end > size {
        return Err(truncated(size, end));
    }
    if end < size {
        return Err(corrupt(format_args!("it has {size} bytes, but its last tensor ends at {end}")));
    }
    match entries.last().filter(|entry| entry.range.end > size) {
        Some(entry) => Err(corrupt(format_args!("`{}` lies past the end of the file", shown(&entry.name)))),
        None => Ok(()),
    }
}

/// Deserializes the header's top-level object into a [`Table`].
struct HeaderVisitor<'a> {
    guard: &'a JsonGuard,
    /// The file offset that the header's `data_offsets` count from.
    data_start: u64,
}

impl<'de> Visitor<'de> for HeaderVisitor<'_> {
    type Value = Table;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Table, A::Error> {
        let mut table = Table::default();
        while let Some(name) = fields.next_key::<String>()? {
            if name == "__metadata__" {
                match fields.next_value_seed(self.guard.value())? {
                    Value::Map(metadata) => table.metadata = metadata,
                    Value::Null => {}
                    other => table.metadata = [(name, other)].into(),
                }
                continue;
            }
            if table.entries.len() == limits::TENSORS {
                return Err(self.guard.stop(too_large("the number of tensors", limits::TENSORS)));
            }
            headroom::check_growth(table.entries.len(), ENTRY_BYTES)
                .map_err(|error| self.guard.stop::<A::Error>(error.into()))?;
            let described: HeaderEntry<'_> = fields.next_value().map_err(|error: A::Error| {
                self.guard.stop::<A::Error>(corrupt(format_args!(
                    "the entry for `{}` is not valid: {}",
                    shown(&name),
                    shown(&error.to_string())
                )))
            })?;
            let entry = described.into_entry(name, self.data_start);
            table.entries.push(entry.map_err(|reason| self.guard.stop::<A::Error>(reason))?);
        }
        Ok(table)
    }
}

/// One tensor, as the JSON header describes it.
#[derive(Deserialize)]
struct HeaderEntry<'a> {
    #[serde(borrow)]
    dtype: Cow<'a, str>,
    #[serde(deserialize_with = "shape")]
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

/// Whether safetensors defines `dtype`. It has the 4-bit and 6-bit floats, and every unpacked type but `C128`.
pub(crate) fn is_safetensors_dtype(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F4 | Dtype::F6_E2M3 | Dtype::F6_E3M2) || (dtype.block().0 == 1 && dtype != Dtype::C128)
}

impl HeaderEntry<'_> {
    /// Checks the dtype, shape and offsets, and makes an entry whose range counts from the start of the file.
    fn into_entry(self, name: String, data_start: u64) -> Parsed<Entry> {
        let Self { dtype, shape, data_offsets: (start, end) } = self;
        let Some(dtype) = Dtype::from_name(&dtype).filter(|&dtype| is_safetensors_dtype(dtype)) else {
            return Err(unsupported(format_args!("has `{}` in the unknown dtype {}", shown(&name), shown(&dtype))));
        };
        let nbytes = nbytes(&name, dtype, &shape)?;
        match data_start.checked_add(end) {
            Some(file_end) if end.checked_sub(start) == Some(nbytes) => {
                Ok(Entry { name, dtype, shape, nbytes, range: file_end - nbytes..file_end, encoding: None })
            }
            _ => Err(corrupt(format_args!(
                "`{}` is {dtype} {shape:?}, or {nbytes} bytes, but lies at {start}..{end}",
                shown(&name)
            ))),
        }
    }
}

/// Deserializes a shape. To bound memory it keeps at most one dimension more than the limit, which is enough for the
/// caller to refuse the shape.
fn shape<'de, D: Deserializer<'de>>(json: D) -> Result<Vec<u64>, D::Error> {
    struct ShapeVisitor;
    impl<'de> Visitor<'de> for ShapeVisitor {
        type Value = Vec<u64>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of sizes")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut sizes: A) -> Result<Vec<u64>, A::Error> {
            let shape = std::iter::from_fn(|| sizes.next_element().transpose()).take(limits::DIMENSIONS + 1);
            let shape: Vec<u64> = shape.collect::<Result<_, _>>()?;
            while shape.len() > limits::DIMENSIONS && sizes.next_element::<IgnoredAny>()?.is_some() {}
            Ok(shape)
        }
    }
    json.deserialize_seq(ShapeVisitor)
}
