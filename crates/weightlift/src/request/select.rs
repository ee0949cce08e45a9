//! Choosing tensors by name.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use wildmatch::WildMatch;

use crate::base::error::{Error, Result};
use crate::base::text::abridged_list;
use crate::format::dtype::Dtype;
use crate::request::tensor::TensorInfo;

/// A request for a slice of one tensor. It is not part of the stable interface.
#[derive(Debug, Clone)]
pub struct SliceRequest {
    /// The tensor's name.
    pub name: String,
    /// The first index, the count and the step along each leading dimension. The rest are whole.
    pub axes: Vec<(u64, u64, u64)>,
    /// The type to convert to, which overrides the load's `dtype`.
    pub dtype: Option<Dtype>,
}

/// Which of a checkpoint's tensors to read.
#[derive(Clone)]
pub struct Select(Rule);

#[derive(Clone)]
enum Rule {
    Patterns(Vec<String>),
    Predicate(Arc<dyn Fn(&TensorInfo) -> bool + Send + Sync>),
}

impl Select {
    /// The tensors that match any of these names or globs, in which `*` is any text and `?` any one character.
    ///
    /// A pattern that matches nothing fails the load, since it is usually a typo.
    pub fn patterns(patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(Rule::Patterns(patterns.into_iter().map(Into::into).collect()))
    }

    /// The tensors for which `predicate` holds.
    pub fn predicate(predicate: impl Fn(&TensorInfo) -> bool + Send + Sync + 'static) -> Self {
        Self(Rule::Predicate(Arc::new(predicate)))
    }

    /// The selected tensors, in the order of `tensors`. Fails if a pattern matches none.
    pub(crate) fn apply(&self, tensors: &[TensorInfo]) -> Result<Vec<TensorInfo>> {
        let patterns = match &self.0 {
            Rule::Predicate(predicate) => {
                return Ok(tensors.iter().filter(|tensor| predicate(tensor)).cloned().collect());
            }
            Rule::Patterns(patterns) => patterns,
        };
        let (globs, names): (HashSet<&str>, _) =
            patterns.iter().map(String::as_str).partition(|p| p.contains(['*', '?']));
        let globs: Vec<_> = globs.into_iter().map(|text| (text, WildMatch::new(text))).collect();
        let mut matched = HashSet::new();
        let mut chosen = Vec::new();
        for tensor in tensors {
            let by_glob = globs.iter().filter(|(_, glob)| glob.matches(tensor.name())).map(|(text, _)| *text);
            let mut hits = by_glob.chain(names.get(tensor.name()).copied()).peekable();
            if hits.peek().is_some() {
                chosen.push(tensor.clone());
                matched.extend(hits);
            }
        }
        let unmatched = patterns.iter().filter(|pattern| !matched.contains(pattern.as_str()));
        let unmatched = abridged_list(unmatched.map(|pattern| format!("`{pattern}`")));
        if unmatched.is_empty() {
            return Ok(chosen);
        }
        Err(Error::invalid(
            format!("no tensor matches {unmatched}"),
            format!(
                "a pattern, whose only wildcards are `*` and `?`, must match a whole name, such as {}",
                abridged_list(tensors.iter().map(TensorInfo::name))
            ),
        ))
    }
}

impl fmt::Debug for Select {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Rule::Patterns(patterns) => f.debug_tuple("Select").field(patterns).finish(),
            Rule::Predicate(_) => f.write_str("Select(predicate)"),
        }
    }
}
