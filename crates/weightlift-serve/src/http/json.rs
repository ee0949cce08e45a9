//! Finds and sets top-level fields of a JSON body, in one pass that builds no tree and leaves the rest as it is.

use std::fmt;
use std::ops::Range;

use serde::Deserializer;
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::body::RequestBody;
use super::{bad_request, without_blocking};
use crate::scheduler::Refusal;

/// Returns where the value of `key` is. A key that is there twice is refused, since an engine might take the other.
pub(crate) fn find(body: &[u8], key: &str) -> Result<Option<Range<usize>>, Refusal> {
    Ok(find_each(body, &[key])?.pop().flatten())
}

/// As `find`, for each of `keys`.
pub(super) fn find_each(body: &[u8], keys: &[&str]) -> Result<Vec<Option<Range<usize>>>, Refusal> {
    let not_an_object = |problem: String| {
        bad_request(
            format!("the body is not a JSON object: {problem}"),
            "send one such as {\"model\": \"chat\", \"messages\": []}",
        )
    };
    let found = without_blocking(body.len(), || {
        let text = str::from_utf8(body).map_err(|_| not_an_object("it is not UTF-8".into()))?;
        let mut parser = serde_json::Deserializer::from_str(text);
        let found = parser.deserialize_map(FieldFinder(keys)).and_then(|found| parser.end().map(|()| found));
        // The parser's own message may quote the body.
        found.map_err(|error| not_an_object(format!("see line {}, column {}", error.line(), error.column())))
    })?;
    if let Some((key, (_, count))) = keys.iter().zip(&found).find(|(_, (_, count))| *count > 1) {
        return Err(bad_request(format!("the body has `{key}` {count} times"), "give it once"));
    }
    let range_of = |value: &str| {
        let start = value.as_ptr().addr() - body.as_ptr().addr();
        start..start + value.len()
    };
    Ok(found.into_iter().map(|(value, _)| value.map(range_of)).collect())
}

/// The text of the field `model`, unless that is absent or null.
pub(crate) fn model(body: &[u8]) -> Result<Option<String>, Refusal> {
    let name = find(body, "model")?.map_or(Ok(None), |range| serde_json::from_slice(&body[range]));
    name.map_err(|_| bad_request("`model` is not a string", "give a name that GET /v1/models lists"))
}

pub(super) fn set(body: &mut RequestBody, key: &str, value: &Value) -> Result<(), Refusal> {
    match find(body, key)? {
        Some(range) => body.replace(range, &value.to_string()),
        None => {
            let brace = body.trim_ascii_end().len() - 1;
            let comma = if body[..brace].trim_ascii_end().ends_with(b"{") { "" } else { "," };
            body.replace(brace..brace, &format!("{comma}{}:{value}", Value::from(key)));
        }
    }
    Ok(())
}

/// Reads an object, and gives for each of these keys its last value and how often it is there.
struct FieldFinder<'a>(&'a [&'a str]);

impl<'de> Visitor<'de> for FieldFinder<'_> {
    type Value = Vec<(Option<&'de str>, usize)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut fields: M) -> Result<Self::Value, M::Error> {
        let mut found = vec![(None, 0); self.0.len()];
        while let Some(wanted) = fields.next_key_seed(KeyMatcher(self.0))? {
            if let Some(index) = wanted {
                found[index] = (Some(fields.next_value::<&RawValue>()?.get()), found[index].1 + 1);
            } else {
                fields.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found)
    }
}

/// Reads a key, and gives its position among these once its escapes are undone.
struct KeyMatcher<'a>(&'a [&'a str]);

impl<'de> DeserializeSeed<'de> for KeyMatcher<'_> {
    type Value = Option<usize>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for KeyMatcher<'_> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<Self::Value, E> {
        Ok(self.0.iter().position(|wanted| *wanted == key))
    }
}
