//! Reads the parameters of a route under /api. All are numbers or booleans, so none needs decoding.

use std::str::FromStr;

use axum::http::{StatusCode, Uri};
use weightlift::ErrorCode;

use crate::http::refuse;
use crate::scheduler::Refusal;

pub(super) struct Query<'a>(Vec<(&'a str, &'a str)>);

fn invalid(message: &str, hint: &str) -> Refusal {
    refuse(StatusCode::BAD_REQUEST, ErrorCode::InvalidArgument, message, hint)
}

impl<'a> Query<'a> {
    /// Refuses a parameter that is not one of `known`. The error does not repeat it, since it may be a key.
    pub(super) fn parse(uri: &'a Uri, known: &[&str]) -> Result<Self, Refusal> {
        let pairs = uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
        let pairs: Vec<_> = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect();
        if pairs.iter().any(|(name, _)| !known.contains(name)) {
            return Err(invalid("the query has an unknown parameter", &format!("use only `{}`", known.join("`, `"))));
        }
        Ok(Self(pairs))
    }

    pub(super) fn number(&self, name: &str) -> Result<Option<u64>, Refusal> {
        self.value(name, "a whole number, 0 or more")
    }

    pub(super) fn boolean(&self, name: &str) -> Result<Option<bool>, Refusal> {
        self.value(name, "`true` or `false`")
    }

    fn value<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>, Refusal> {
        let text = self.0.iter().rfind(|(given, _)| *given == name).map(|(_, text)| text);
        let refusal = |_| invalid(&format!("the query's `{name}` is not valid"), &format!("give {expected}"));
        text.map(|text| text.parse().map_err(refusal)).transpose()
    }
}
