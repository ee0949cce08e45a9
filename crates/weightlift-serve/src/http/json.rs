//! Finds and sets one top-level field of a JSON body, in one pass that builds no tree and leaves the rest as it is.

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
    let not_an_object = |problem: String| {
        bad_request(
            format!("the body is not a JSON object: {problem}"),
            "send one such as {\"model\": \"chat\", \"messages\": []}",
        )
    };
    let (value, count) = without_blocking(body.len(), || {
        let text = str::from_utf8(body).map_err(|_| not_an_object("it is not UTF-8".into()))?;
        let mut parser = serde_json::Deserializer::from_str(text);
        let found = parser.deserialize_map(FieldFinder(key)).and_then(|found| parser.end().map(|()| found));
        // The parser's own message may quote the body.
        found.map_err(|error| not_an_object(format!("see line {}, column {}", error.line(), error.column())))
    })?;
    if count > 1 {
        return Err(bad_request(format!("the body has `{key}` {count} times"), "give it once"));
    }
    Ok(value.map(|value| {
        let start = value.as_ptr().addr() - body.as_ptr().addr();
        start..start + value.len()
    }))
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

/// Reads an object, and gives the last value of this key and how often the key is there.
struct FieldFinder<'a>(&'a str);

impl<'de> Visitor<'de> for FieldFinder<'_> {
    type Value = (Option<&'de str>, usize);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut fields: M) -> Result<Self::Value, M::Error> {
        let (mut value, mut count) = (None, 0);
        while let Some(is_wanted) = fields.next_key_seed(KeyMatcher(self.0))? {
            if is_wanted {
                value = Some(fields.next_value::<&RawValue>()?.get());
                count += 1;
            } else {
                fields.next_value::<IgnoredAny>()?;
            }
        }
        Ok((value, count))
    }
}

/// Reads a key, and gives whether it is this one once its escapes are undone.
struct KeyMatcher<'a>(&'a str);

impl<'de> DeserializeSeed<'de> for KeyMatcher<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<bool, D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for KeyMatcher<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<bool, E> {
        Ok(key == self.0)
    }
}
