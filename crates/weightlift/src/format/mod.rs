//! Layer 2: turns a file's header into a table of tensors. Parsers do no I/O: they name the bytes that they still need.

#[cfg(any(test, fuzzing))]
pub(crate) mod audit;
pub(crate) mod dtype;
mod entry;
mod gguf;
mod json;
pub(crate) mod layout;
pub(crate) mod openvino;
mod part;
mod pytorch;
mod reader;
pub(crate) mod safetensors;
mod sniff;
mod tensorizer;
#[cfg(test)]
mod tests;
pub(crate) mod value;
mod view;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::ops::Range;

use entry::Encoding;
pub(crate) use entry::{Entry, Seal};
pub(crate) use gguf::check_splits;
pub(crate) use part::Axis;
pub(crate) use sniff::wrong_file_type;
pub(crate) use tensorizer::{Cipher, Hashes, KeyDerivation, Protection};
pub(crate) use view::View;

use crate::base::error::{Error, ErrorCode};
use crate::base::limits;
use crate::base::text::{Size, shown};
use crate::format::dtype::Dtype;
use crate::format::value::Value;

/// The formats of weight files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Format {
    Safetensors,
    Pytorch,
    Tensorizer,
    Gguf,
    OpenVino,
}

impl Format {
    /// The format's name, as the option `format` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Pytorch => "pytorch",
            Self::Tensorizer => "tensorizer",
            Self::Gguf => "gguf",
            Self::OpenVino => "openvino",
        }
    }
}

/// The tensors and metadata that one file's header describes.
#[derive(Debug, Default)]
pub(crate) struct Table {
    /// What the file was parsed as. [`parse`] sets it.
    pub(crate) format: Option<Format>,
    /// The tensors, sorted by their offsets in the file.
    pub(crate) entries: Vec<Entry>,
    pub(crate) metadata: BTreeMap<String, Value>,
    /// The keys of a pickle whose tensors are not loaded, and so are not among the entries.
    pub(crate) left_out: Vec<String>,
    /// The objects of a pickle that were skipped because their classes are unknown, each with its class's name.
    pub(crate) unbuilt: Vec<String>,
    /// The file's place in a GGUF model that is split over several files.
    split: Option<gguf::Split>,
}

impl Table {
    /// Returns, in ascending order, the offsets at which a tensor starts at or after the end of all earlier ones. The
    /// first tensor's offset is not among them.
    pub(crate) fn boundaries(&self) -> impl Iterator<Item = u64> + Clone {
        let stored = self.entries.iter().map(|entry| &entry.range).filter(|range| !range.is_empty());
        let boundary = |end: &mut u64, range: &Range<u64>| {
            let previous_end = std::mem::replace(end, range.end.max(*end));
            Some((previous_end > 0 && range.start >= previous_end).then_some(range.start))
        };
        stored.scan(0, boundary).flatten()
    }
}

/// Why a parser stopped.
#[derive(Debug)]
pub(crate) enum ParseStop {
    /// The parser needs these ranges of the file. The caller adds them to the view and parses again.
    Need(Vec<Range<u64>>),
    /// The file cannot be parsed. The message has no subject ("is damaged: ..."), since the caller puts the file's name
    /// in front of it.
    Fail(Error),
}

impl ParseStop {
    /// Returns the error of a parser that was given all its bytes, and so cannot have asked for more.
    fn into_error(self) -> Error {
        match self {
            Self::Fail(error) => error,
            Self::Need(_) => unreachable!("only a view asks for more"),
        }
    }
}

impl From<Error> for ParseStop {
    fn from(error: Error) -> Self {
        Self::Fail(error)
    }
}

/// An estimate of the memory that one entry of a table takes, with its name and shape.
const ENTRY_BYTES: usize = 256;
/// An estimate of the memory that one value of metadata takes.
const VALUE_BYTES: usize = 64;

type Parsed<T> = Result<T, ParseStop>;

/// Parses a file's header as `format`, which the caller knows from the file's name.
///
/// Without a `format`, the file's first bytes decide, and safetensors is the default.
pub(crate) fn parse(format: Option<Format>, view: &View) -> Parsed<Table> {
    let format = format.or_else(|| sniff::format_of(view.head())).unwrap_or(Format::Safetensors);
    let parsed = match format {
        Format::Safetensors => safetensors::parse(view),
        Format::Pytorch => pytorch::parse(view).and_then(check_unique_names),
        Format::Tensorizer => tensorizer::parse(view).and_then(check_unique_names),
        Format::Gguf => gguf::parse(view).and_then(check_unique_names),
        Format::OpenVino => openvino::parse(view),
    };
    match parsed {
        Ok(mut table) => {
            table.format = Some(format);
            table.entries.sort_by_key(|entry| (entry.range.start, entry.range.end));
            Ok(table)
        }
        Err(ParseStop::Fail(error)) if sniff::format_of(view.head()) != Some(format) => {
            Err(ParseStop::Fail(wrong_file_type(view.head(), format.name()).unwrap_or(error)))
        }
        Err(stop) => Err(stop),
    }
}

/// Fails if two tensors have the same name.
fn check_unique_names(table: Table) -> Parsed<Table> {
    let mut names = HashSet::with_capacity(table.entries.len());
    match table.entries.iter().find(|entry| !names.insert(&entry.name)) {
        Some(entry) => Err(corrupt(format_args!("it has two tensors named `{}`", shown(&entry.name)))),
        None => Ok(table),
    }
}

/// Checks that the named ranges lie within the file, and that no two overlap.
fn check_disjoint<'a>(ranges: impl Iterator<Item = (Range<u64>, &'a str)>, size: u64) -> Parsed<()> {
    let mut ranges: Vec<_> = ranges.collect();
    if let Some(end) = ranges.iter().map(|(range, _)| range.end).max().filter(|&end| end > size) {
        return Err(truncated(size, end));
    }
    ranges.retain(|(range, _)| !range.is_empty());
    ranges.sort_by_key(|(range, _)| range.start);
    match ranges.windows(2).find(|pair| pair[0].0.end > pair[1].0.start) {
        Some(pair) => Err(corrupt(format_args!("`{}` and `{}` overlap", shown(pair[0].1), shown(pair[1].1)))),
        None => Ok(()),
    }
}

fn fail(code: ErrorCode, what: impl fmt::Display, hint: &str) -> ParseStop {
    ParseStop::Fail(Error::new(code, what.to_string(), hint))
}

fn corrupt(why: impl fmt::Display) -> ParseStop {
    fail(ErrorCode::Corrupt, format_args!("is damaged: {why}"), "download or save the file again")
}

/// The error for a file that has fewer bytes than its header needs.
fn truncated(has: u64, needs: u64) -> ParseStop {
    cut_short(format_args!("{} of {} ({has} of {needs} bytes)", Size(has), Size(needs)))
}

/// The error for a truncated file. `has` completes "it has ...".
fn cut_short(has: impl fmt::Display) -> ParseStop {
    let what = format_args!("is cut short: it has {has}");
    fail(ErrorCode::Truncated, what, "a download or upload was probably interrupted; copy the file again")
}

fn unsupported(what: impl fmt::Display) -> ParseStop {
    fail(ErrorCode::Unsupported, what, "upgrade weightlift, or save the model as safetensors with a known dtype")
}

fn too_large(what: &str, limit: impl fmt::Display) -> ParseStop {
    let what = format_args!("is past the limit of {limit} on {what}");
    fail(ErrorCode::TooLarge, what, "no real model comes near that limit, so check where the file came from")
}

fn header_too_large() -> ParseStop {
    too_large("a header's size", Size(limits::HEADER_BYTES))
}

/// The error for a file that does not start with the signature of `format`.
fn wrong_signature(format: Format) -> ParseStop {
    let what = format_args!("does not start as a {} file does", format.name());
    fail(ErrorCode::NotACheckpoint, what, "check that it is the right file, and not encrypted or compressed")
}

fn check_dimensions(name: &str, dimensions: usize) -> Parsed<()> {
    if dimensions > limits::DIMENSIONS {
        return Err(too_large(&format!("the dimensions of `{}`", shown(name)), limits::DIMENSIONS));
    }
    Ok(())
}

/// Returns the size of a tensor in bytes. Fails if its shape has too many dimensions or is impossible.
fn nbytes(name: &str, dtype: Dtype, shape: &[u64]) -> Parsed<u64> {
    check_dimensions(name, shape.len())?;
    dtype
        .nbytes(shape)
        .ok_or_else(|| corrupt(format_args!("`{}` has the impossible shape {dtype} {shape:?}", shown(name))))
}

/// The format that a path's extension stands for, in any letter case, and the path without the extension.
pub(crate) fn split_extension(path: &str) -> Option<(Format, &str)> {
    let (stem, extension) = path.rsplit_once('.')?;
    let format = match extension.to_ascii_lowercase().as_str() {
        // torch's tutorials name their checkpoints `.pth.tar`, though those are no tar archives.
        "tar" => {
            let (stem, inner) = stem.rsplit_once('.')?;
            return matches!(&*inner.to_ascii_lowercase(), "pth" | "pt").then_some((Format::Pytorch, stem));
        }
        "safetensors" | "sft" => Format::Safetensors,
        "bin" | "pt" | "pth" | "ckpt" => Format::Pytorch,
        "tensors" => Format::Tensorizer,
        "gguf" => Format::Gguf,
        _ => return None,
    };
    Some((format, stem))
}

/// Whether a file's name has one of the extensions of weight files, in any letter case.
pub fn has_weights_suffix(name: &str) -> bool {
    split_extension(name).is_some()
}

/// Whether a file's name has GGUF's extension, in any letter case.
pub fn has_gguf_suffix(name: &str) -> bool {
    matches!(split_extension(name), Some((Format::Gguf, _)))
}
