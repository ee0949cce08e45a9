//! The small JSON files beside the weights: an index of shards, and config.json.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeOwned, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::limits;
use crate::base::memory::headroom;
use crate::base::text::{decode_text, shown};
use crate::format::wrong_file_type;
use crate::store::normalize_relative_path;

/// A parsed `*.index.json`, which says which file holds each tensor.
pub(crate) struct Index {
    /// Paths from the index's folder, none of which leaves it.
    pub(super) files: Vec<String>,
    /// For each tensor's name, the position of its file in `files`.
    pub(super) tensors: HashMap<String, usize>,
}

impl Index {
    /// Writes an index as transformers does, given each tensor's name, file and size in bytes.
    pub(crate) fn text<'a>(tensors: impl Iterator<Item = (&'a str, &'a str, u64)>) -> String {
        let mut total_size = 0u64;
        let mut weight_map = BTreeMap::new();
        for (name, file, nbytes) in tensors {
            total_size = total_size.saturating_add(nbytes);
            weight_map.insert(name, file);
        }
        let index = serde_json::json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
        format!("{index:#}\n")
    }

    pub(crate) fn parse(bytes: &[u8], url: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Document {
            weight_map: Index,
        }
        let entries = bytes.iter().filter(|&&byte| byte == b':').count();
        headroom::check_each(entries.min(limits::TENSORS), 160)
            .map_err(|error| error.map_message(|what| format!("{url} {what}")))?;
        let text = text_of(bytes);
        from_json::<Document>(&text).map(|document| document.weight_map).map_err(|error| {
            let why = error.to_string();
            let looks_like_json = text.trim_start().starts_with('{');
            match wrong_file_type(bytes, "JSON").filter(|_| !looks_like_json) {
                Some(error) if error.code() == ErrorCode::LfsPointer => {
                    error.map_message(|what| format!("{url} {what}"))
                }
                Some(error) => bad_index(format!("{url} {}", error.message())),
                None if why.starts_with(TOO_MANY_TENSORS) => Error::new(
                    ErrorCode::TooLarge,
                    format!("{url} {TOO_MANY_TENSORS} of {}", limits::TENSORS),
                    "check where it came from",
                ),
                None => bad_index(format!("{url} is not a valid index: {}", shown(&why))),
            }
        })
    }
}

/// Decodes a file's text, replacing any invalid bytes.
///
/// Those are usually in a field that is not used. In a name, they match no file or tensor, which is reported later.
fn text_of(bytes: &[u8]) -> Cow<'_, str> {
    decode_text(bytes).unwrap_or_else(|| String::from_utf8_lossy(bytes))
}

/// Reads JSON as Python writes it, which may be with `NaN` and `Infinity`.
fn from_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
        .or_else(|error| if error.is_syntax() { serde_json::from_str(&replace_non_finite(text)) } else { Err(error) })
}

/// Reads a model's config as Python would, but for `NaN` and `Infinity`, which become zeros.
pub fn parse_config(bytes: &[u8]) -> serde_json::Result<serde_json::Value> {
    from_json(&text_of(bytes))
}

/// Replaces `NaN` and `Infinity` outside strings with zeros of the same width, so that an error's column stays right.
fn replace_non_finite(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    loop {
        let (outside, quoted) = rest.split_at(rest.find('"').unwrap_or(rest.len()));
        out += &outside.replace("Infinity", "0.000000").replace("NaN", "0.0");
        let mut strings = serde_json::Deserializer::from_str(quoted).into_iter::<IgnoredAny>();
        let Some(Ok(_)) = strings.next() else { return out + quoted };
        out += &quoted[..strings.byte_offset()];
        rest = &quoted[strings.byte_offset()..];
    }
}

const TOO_MANY_TENSORS: &str = "names more tensors than the limit";

pub(super) fn bad_index(message: String) -> Error {
    Error::new(ErrorCode::BadIndex, message, "download or save the model again, so that its index and files agree")
}

impl<'de> Deserialize<'de> for Index {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(WeightMapVisitor)
    }
}

/// Deserialises an index's `weight_map`, storing each file's path only once.
struct WeightMapVisitor;

impl<'de> Visitor<'de> for WeightMapVisitor {
    type Value = Index;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from tensors to files")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Index, A::Error> {
        #[derive(Deserialize)]
        struct Path<'a>(#[serde(borrow)] Cow<'a, str>);

        let mut index = Index { files: Vec::new(), tensors: HashMap::new() };
        let mut positions: HashMap<String, usize> = HashMap::new();
        while let Some((tensor, Path(written))) = entries.next_entry::<String, Path<'_>>()? {
            let position = match positions.get(&*written) {
                Some(&position) => position,
                None => {
                    let outside_error =
                        || de::Error::custom(format_args!("`{written}` is not a file inside its folder"));
                    let normalised = normalize_relative_path(&written).ok_or_else(outside_error)?;
                    let position = *positions.entry(normalised).or_insert_with_key(|path| {
                        index.files.push(path.clone());
                        index.files.len() - 1
                    });
                    *positions.entry(written.into_owned()).or_insert(position)
                }
            };
            if index.tensors.len() == limits::TENSORS {
                return Err(de::Error::custom(TOO_MANY_TENSORS));
            }
            let entry = index.tensors.entry(tensor);
            if let std::collections::hash_map::Entry::Occupied(earlier) = &entry
                && *earlier.get() != position
            {
                return Err(de::Error::custom(format_args!("it puts `{}` in two files", earlier.key())));
            }
            entry.or_insert(position);
        }
        if index.files.is_empty() { Err(de::Error::custom("its weight_map is empty")) } else { Ok(index) }
    }
}

/// The fields of config.json and adapter_config.json that bear on the choice of files.
#[derive(Deserialize, Default)]
pub(super) struct Config {
    pub(super) transformers_weights: Option<String>,
    #[serde(default)]
    pub(super) tie_word_embeddings: serde_json::Value,
    #[serde(default)]
    pub(super) base_model_name_or_path: serde_json::Value,
}

impl Config {
    /// Parses a config. An invalid one counts as empty and is left for the engine to report, unless it seems to say
    /// which weights to load.
    pub(super) fn parse(bytes: &[u8], url: &str) -> Result<Self> {
        let text = text_of(bytes);
        match from_json(&text) {
            Err(error) if text.contains("transformers_weights") => {
                Err(bad_index(format!("{url} names the weights but is not valid: {}", shown(&error.to_string()))))
            }
            config => Ok(config.unwrap_or_default()),
        }
    }
}
