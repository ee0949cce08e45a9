//! Reads JSON values within the limits on depth and count.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::{ParseStop, VALUE_BYTES, too_large};
use crate::base::limits;
use crate::base::memory::headroom;
use crate::format::value::Value;

/// The state that one JSON document's visitors share: the count of values, and the reason for a failure.
#[derive(Default)]
pub(super) struct JsonGuard {
    /// Why a visitor stopped. It is kept here because serde's errors can carry only text.
    pub(super) failure: Cell<Option<ParseStop>>,
    value_count: Cell<usize>,
}

impl JsonGuard {
    /// Records `reason`, and returns a placeholder error that makes serde stop.
    pub(super) fn stop<E: de::Error>(&self, reason: ParseStop) -> E {
        self.failure.set(Some(reason));
        E::custom("stopped")
    }

    /// Returns a seed that reads one value, of any kind, within the limits.
    pub(super) fn value(&self) -> ValueSeed<'_> {
        ValueSeed { guard: self, depth: 0 }
    }
}

/// Deserializes a [`Value`], and fails past the limits on nesting and on the number of values.
#[derive(Clone, Copy)]
pub(super) struct ValueSeed<'a> {
    guard: &'a JsonGuard,
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for ValueSeed<'_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        if self.depth > limits::NESTING {
            return Err(self.guard.stop(too_large("the nesting of metadata", limits::NESTING)));
        }
        if self.guard.value_count.replace(self.guard.value_count.get() + 1) >= limits::METADATA_VALUES {
            return Err(self.guard.stop(too_large("the values in metadata", limits::METADATA_VALUES)));
        }
        headroom::check_growth(self.guard.value_count.get(), VALUE_BYTES)
            .map_err(|error| self.guard.stop::<D::Error>(error.into()))?;
        json.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> Visitor<'de> for ValueSeed<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Int(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(Value::Int(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Float(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(Value::Text(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut map = BTreeMap::new();
        while let Some(key) = fields.next_key()? {
            map.insert(key, fields.next_value_seed(self)?);
        }
        Ok(Value::Map(map))
    }
}
