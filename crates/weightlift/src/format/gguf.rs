//! GGUF: typed metadata, a table of tensors, then their aligned data.

use std::collections::BTreeMap;

use super::reader::{self, ByteReader};
use super::{
    ENTRY_BYTES, Encoding, Entry, Format, Parsed, Table, VALUE_BYTES, View, check_apart, check_dimensions, corrupt,
    foreign, nbytes, too_large, unsupported,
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
    /// From zero.
    number: i128,
    count: i128,
    /// In all the files together.
    tensors: Option<i128>,
}

pub(super) fn parse(view: &View) -> Parsed<Table> {
    // A header that outgrows the first read holds a vocabulary, and those take up to 16 MiB.
    let mut reader = ByteReader::at_start(view, (view.size() / 64).min(16 << 20));
    if &reader.array()? != b"GGUF" {
        return Err(foreign(Format::Gguf));
    }
    let mut version = reader.u32()?;
    if version & 0xffff == 0 {
        (version, reader.big_endian) = (version.swap_bytes(), true);
    }
    if !(2..=3).contains(&version) {
        return Err(unsupported(format_args!("is GGUF version {version}, and only 2 and 3 can be read")));
    }
    let (tensors, fields) = (reader.u64()?, reader.u64()?);
    if tensors > limits::TENSORS as u64 {
        return Err(too_large("the number of tensors", limits::TENSORS));
    }
    let metadata = Fields { reader: &mut reader, values: 0, parsed: 0 }.read(fields)?;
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
    let data = reader.position().next_multiple_of(alignment);
    for Entry { range, nbytes, .. } in &mut entries {
        // Nothing pads a file up to a last tensor that is empty.
        let most = if *nbytes == 0 { view.size() } else { u64::MAX };
        *range = range.start.saturating_add(data).min(most)..range.end.saturating_add(data).min(most);
    }
    check_apart(entries.iter().map(|entry| (entry.range.clone(), &*entry.name)), view.size())?;
    Ok(Table { entries, split: split(&metadata), metadata, ..Table::default() })
}

/// Reads an entry, whose range counts from the start of the data.
fn entry(reader: &mut ByteReader<'_>) -> Parsed<Entry> {
    let name = reader::name(reader.sized(ByteReader::u64)?)?;
    let dimensions = reader.u32()?;
    check_dimensions(name, dimensions as usize)?;
    let mut shape = (0..dimensions).map(|_| reader.u64()).collect::<Parsed<Vec<_>>>()?;
    shape.reverse();
    let (code, start) = (reader.u32()?, reader.u64()?);
    let dtype = dtype(code)
        .ok_or_else(|| unsupported(format_args!("has `{}` in the unknown ggml type {code}", shown(name))))?;
    let (block, row) = (dtype.block().0, shape.last().copied().unwrap_or(1));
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

struct Fields<'r, 'a> {
    reader: &'r mut ByteReader<'a>,
    /// How many values the file has announced so far, and how many of them have been read.
    values: u64,
    parsed: usize,
}

impl Fields<'_, '_> {
    fn read(mut self, fields: u64) -> Parsed<BTreeMap<String, Value>> {
        self.admit(fields)?;
        let mut metadata = BTreeMap::new();
        for _ in 0..fields {
            let (key, kind) = (reader::name(self.reader.sized(ByteReader::u64)?)?, self.reader.u32()?);
            if metadata.insert(key.into(), self.value(kind, 0)?).is_some() {
                return Err(corrupt(format_args!("its metadata has `{}` twice", shown(key))));
            }
        }
        Ok(metadata)
    }

    fn admit(&mut self, values: u64) -> Parsed<()> {
        self.values = self.values.saturating_add(values);
        if self.values > limits::METADATA_VALUES as u64 {
            return Err(too_large("the values in metadata", limits::METADATA_VALUES));
        }
        self.reader.expect(values)
    }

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
            // Some vocabularies hold pieces of characters.
            8 => Value::Text(String::from_utf8_lossy(reader.sized(ByteReader::u64)?).into()),
            9 if depth == limits::NESTING => return Err(too_large("the nesting of metadata", limits::NESTING)),
            9 => {
                let (kind, len) = (reader.u32()?, reader.u64()?);
                self.admit(len)?;
                Value::List((0..len).map(|_| self.value(kind, depth + 1)).collect::<Parsed<_>>()?)
            }
            10 => Value::Int(reader.u64()?.into()),
            11 => Value::Int(reader.i64()?.into()),
            12 => Value::Float(reader.f64()?),
            _ => return Err(corrupt(format_args!("its metadata has a value of the unknown type {kind}"))),
        })
    }
}

fn split(metadata: &BTreeMap<String, Value>) -> Option<Split> {
    let number = |key| match metadata.get(key) {
        Some(&Value::Int(number)) => Some(number),
        _ => None,
    };
    // Merging splits leaves a count of zero behind.
    let count = number("split.count").filter(|&count| count > 0)?;
    Some(Split { number: number("split.no").unwrap_or(0), count, tensors: number("split.tensors.count") })
}

/// Checks that files which say that they are splits make up one whole model.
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
            let (held, of) = (count(table.entries.len(), "tensor"), tensors.map(|all| format!(" of {all}")));
            format!("{} is split {} of {all}, with {held}{}", shown(name), number + 1, of.unwrap_or_default())
        }
        None => format!("{} is not a split", shown(name)),
    };
    Err(Error::new(code, format!("{folder} {problem}{}", rows(files.iter().map(describe))), hint))
}
