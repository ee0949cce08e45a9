//! GGUF: typed metadata, a table of tensors, then their aligned data.

use std::collections::BTreeMap;

use super::reader::{self, ByteReader};
use super::{
    ENTRY_BYTES, Encoding, Entry, Format, Parsed, Table, VALUE_BYTES, View, check_dimensions, check_disjoint, corrupt,
    nbytes, too_large, unsupported, wrong_signature,
};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::limits;
use crate::base::memory::headroom;
use crate::base::text::{count, rows, shown};
use crate::format::dtype::Dtype;
use crate::format::value::Value;

/// A file's place in a model that is split over several.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Split {
    /// This file's index among the splits, from zero.
    number: i128,
    /// The number of splits.
    count: i128,
    /// The number of tensors in all the splits together.
    tensors: Option<i128>,
}

pub(super) fn parse(view: &View) -> Parsed<Table> {
    // A header that is longer than the first read holds a vocabulary, which can take up to 16 MiB.
    let mut reader = ByteReader::at_start(view, (view.size() / 64).min(16 << 20));
    if &reader.array()? != b"GGUF" {
        return Err(wrong_signature(Format::Gguf));
    }
    let mut version = reader.u32()?;
    if version & 0xffff == 0 {
        version = version.swap_bytes();
        reader.big_endian = true;
    }
    if !(2..=3).contains(&version) {
        return Err(unsupported(format_args!("is GGUF version {version}, and only 2 and 3 can be read")));
    }
    let tensors = reader.u64()?;
    let fields = reader.u64()?;
    if tensors > limits::TENSORS as u64 {
        return Err(too_large("the number of tensors", limits::TENSORS));
    }
    let metadata = MetadataReader { reader: &mut reader, announced: 0, parsed: 0 }.read(fields)?;
    let alignment = match metadata.get("general.alignment") {
        None => 32,
        Some(&Value::Int(number)) if u32::try_from(number).is_ok_and(u32::is_power_of_two) => number as u64,
        Some(_) => return Err(corrupt("its general.alignment is not a power of two")),
    };
    let mut entries = Vec::new();
    for _ in 0..tensors {
        headroom::check_growth(entries.len(), ENTRY_BYTES)?;
        entries.push(entry(&mut reader)?);
    }
    let data_start = reader.position().next_multiple_of(alignment);
    for Entry { range, nbytes, .. } in &mut entries {
        // An empty last tensor can have an offset past the end of the file, since writers add no padding for it.
        let max_offset = if *nbytes == 0 { view.size() } else { u64::MAX };
        *range = range.start.saturating_add(data_start).min(max_offset)
            ..range.end.saturating_add(data_start).min(max_offset);
    }
    check_disjoint(entries.iter().map(|entry| (entry.range.clone(), &*entry.name)), view.size())?;
    Ok(Table { entries, split: split(&metadata), metadata, ..Table::default() })
}

/// Reads one tensor's entry. Its range counts from the start of the data section, not of the file.
fn entry(reader: &mut ByteReader<'_>) -> Parsed<Entry> {
    let name = reader::name(reader.length_prefixed(ByteReader::u64)?)?;
    let dimensions = reader.u32()?;
    check_dimensions(name, dimensions as usize)?;
    let mut shape = (0..dimensions).map(|_| reader.u64()).collect::<Parsed<Vec<_>>>()?;
    shape.reverse();
    let code = reader.u32()?;
    let start = reader.u64()?;
    let dtype = dtype(code)
        .ok_or_else(|| unsupported(format_args!("has `{}` in the unknown ggml type {code}", shown(name))))?;
    let block = dtype.block().0;
    let row = shape.last().copied().unwrap_or(1);
    if !row.is_multiple_of(block) {
        return Err(corrupt(format_args!(
            "`{}` has rows of {row}, but {dtype} comes in blocks of {block}",
            shown(name)
        )));
    }
    if reader.big_endian && block > 1 {
        return Err(unsupported(format_args!("has `{}` in big-endian {dtype}", shown(name))));
    }
    let nbytes = nbytes(name, dtype, &shape)?;
    let encoding = Encoding { big_endian: reader.big_endian, ..Encoding::default() }.boxed();
    Ok(Entry { name: name.into(), dtype, shape, nbytes, range: start..start.saturating_add(nbytes), encoding })
}

/// Returns the dtype that has this ggml type code.
fn dtype(code: u32) -> Option<Dtype> {
    Some(match code {
        0 => Dtype::F32,
        1 => Dtype::F16,
        2 => Dtype::Q4_0,
        3 => Dtype::Q4_1,
        6 => Dtype::Q5_0,
        7 => Dtype::Q5_1,
        8 => Dtype::Q8_0,
        9 => Dtype::Q8_1,
        10 => Dtype::Q2_K,
        11 => Dtype::Q3_K,
        12 => Dtype::Q4_K,
        13 => Dtype::Q5_K,
        14 => Dtype::Q6_K,
        15 => Dtype::Q8_K,
        16 => Dtype::IQ2_XXS,
        17 => Dtype::IQ2_XS,
        18 => Dtype::IQ3_XXS,
        19 => Dtype::IQ1_S,
        20 => Dtype::IQ4_NL,
        21 => Dtype::IQ3_S,
        22 => Dtype::IQ2_S,
        23 => Dtype::IQ4_XS,
        24 => Dtype::I8,
        25 => Dtype::I16,
        26 => Dtype::I32,
        27 => Dtype::I64,
        28 => Dtype::F64,
        29 => Dtype::IQ1_M,
        30 => Dtype::BF16,
        34 => Dtype::TQ1_0,
        35 => Dtype::TQ2_0,
        39 => Dtype::MXFP4,
        40 => Dtype::NVFP4,
        41 => Dtype::Q1_0,
        _ => return None,
    })
}

/// Reads the header's key-value pairs, within the limits on nesting and on the number of values.
struct MetadataReader<'r, 'a> {
    reader: &'r mut ByteReader<'a>,
    /// The number of values that the file's counts of fields and list items have announced so far.
    announced: u64,
    /// The number of values that have been read.
    parsed: usize,
}

impl MetadataReader<'_, '_> {
    fn read(mut self, fields: u64) -> Parsed<BTreeMap<String, Value>> {
        self.announce(fields)?;
        let mut metadata = BTreeMap::new();
        for _ in 0..fields {
            let key = reader::name(self.reader.length_prefixed(ByteReader::u64)?)?;
            let kind = self.reader.u32()?;
            if metadata.insert(key.into(), self.value(kind, 0)?).is_some() {
                return Err(corrupt(format_args!("its metadata has `{}` twice", shown(key))));
            }
        }
        Ok(metadata)
    }

    /// Counts `values` more values against the limit, and checks that at least one byte remains for each.
    fn announce(&mut self, values: u64) -> Parsed<()> {
        self.announced = self.announced.saturating_add(values);
        if self.announced > limits::METADATA_VALUES as u64 {
            return Err(too_large("the values in metadata", limits::METADATA_VALUES));
        }
        self.reader.require(values)
    }

    /// Reads one value of the GGUF type `kind`, which is nested in `depth` lists.
    fn value(&mut self, kind: u32, depth: usize) -> Parsed<Value> {
        self.parsed += 1;
        headroom::check_growth(self.parsed, VALUE_BYTES)?;
        let reader = &mut *self.reader;
        Ok(match kind {
            0 => Value::Int(reader.u8()?.into()),
            1 => Value::Int(reader.i8()?.into()),
            2 => Value::Int(reader.u16()?.into()),
            3 => Value::Int(reader.i16()?.into()),
            4 => Value::Int(reader.u32()?.into()),
            5 => Value::Int(reader.i32()?.into()),
            6 => Value::Float(reader.f32()?.into()),
            7 => Value::Bool(reader.u8()? != 0),
            // Some vocabularies have tokens that are partial UTF-8 sequences.
            8 => Value::Text(String::from_utf8_lossy(reader.length_prefixed(ByteReader::u64)?).into()),
            9 if depth == limits::NESTING => return Err(too_large("the nesting of metadata", limits::NESTING)),
            9 => {
                let kind = reader.u32()?;
                let len = reader.u64()?;
                self.announce(len)?;
                Value::List((0..len).map(|_| self.value(kind, depth + 1)).collect::<Parsed<_>>()?)
            }
            10 => Value::Int(reader.u64()?.into()),
            11 => Value::Int(reader.i64()?.into()),
            12 => Value::Float(reader.f64()?),
            _ => return Err(corrupt(format_args!("its metadata has a value of the unknown type {kind}"))),
        })
    }
}

/// Returns the file's place in a split model, if its metadata says that it is a split.
fn split(metadata: &BTreeMap<String, Value>) -> Option<Split> {
    let number = |key| match metadata.get(key) {
        Some(&Value::Int(number)) => Some(number),
        _ => None,
    };
    // A file that was merged from splits keeps the key, with a count of zero.
    let count = number("split.count").filter(|&count| count > 0)?;
    Some(Split { number: number("split.no").unwrap_or(0), count, tensors: number("split.tensors.count") })
}

/// Checks that `files` make up one whole model, if any of them is a GGUF split.
pub(crate) fn check_splits(folder: &str, files: &[(&str, &Table)]) -> Result<()> {
    let Some(first) = files.iter().find_map(|(_, table)| table.split) else { return Ok(()) };
    let tensors = files.iter().map(|(_, table)| table.entries.len() as i128).sum();
    let of_one_model = |split: &Split| (split.count, split.tensors) == (first.count, first.tensors);
    let mut numbers: Vec<_> =
        files.iter().map(|(_, table)| table.split.filter(of_one_model).map(|s| s.number)).collect();
    numbers.sort_unstable();
    let (code, problem, hint) = if !numbers.contains(&None) && (files.len() as i128) < first.count {
        let hint = "put all the splits in one folder, named as in `model-00001-of-00003.gguf`";
        (ErrorCode::MissingShards, format!("has only {} of {} splits", files.len(), first.count), hint)
    } else if !numbers.into_iter().eq((0..first.count).map(Some)) || first.tensors.is_some_and(|all| all != tensors) {
        let hint = "the files probably come from different saves; download them all again";
        (ErrorCode::Corrupt, "has splits that do not make up one model".into(), hint)
    } else {
        return Ok(());
    };
    let describe = |(name, table): &(&str, &Table)| match table.split {
        Some(Split { number, count: all, tensors }) => {
            let held = count(table.entries.len(), "tensor");
            let of = tensors.map(|all| format!(" of {all}"));
            format!("{} is split {} of {all}, with {held}{}", shown(name), number + 1, of.unwrap_or_default())
        }
        None => format!("{} is not a split", shown(name)),
    };
    Err(Error::new(code, format!("{folder} {problem}{}", rows(files.iter().map(describe))), hint))
}
