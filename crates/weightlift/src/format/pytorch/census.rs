//! Counts what a value of a pickle holds, inside objects of unknown classes too.

use std::collections::HashSet;

use super::pickle::{Item, Pickle, Steps};
use crate::format::Parsed;

#[derive(Default)]
pub(super) struct TensorCounts {
    /// numpy's arrays count too, though they are never built.
    pub(super) tensors: u64,
    /// The elements of those tensors, apart from scalars, which are a trainer's counters and scores.
    pub(super) elements: u64,
    /// The first unknown class, as a position in [`Pickle::unknown`].
    pub(super) unknown: Option<usize>,
    /// Whether the value is an optimizer's state dict, or a list of them.
    pub(super) has_optimizer: bool,
}

impl TensorCounts {
    fn add(&mut self, sizes: &[Item<'_>]) {
        let sizes = sizes.iter().take(crate::base::limits::DIMENSIONS);
        let sizes = sizes.map(|size| if let Item::Int(size @ 0..) = *size { size as u64 } else { 1 });
        self.tensors += 1;
        self.elements = self.elements.saturating_add(sizes.reduce(u64::saturating_mul).unwrap_or(0));
    }
}

/// The sizes of the numpy array that `items` describe, if weights could be of its type.
fn array_sizes<'p, 'a>(pickle: &'p Pickle<'a>, items: &[Item<'a>]) -> Option<&'p [Item<'a>]> {
    // An array's state, or from protocol 5 on the arguments of `_frombuffer`.
    let (&[Item::Int(1), Item::List(sizes), Item::Unbuilt { class, parts }, _, _]
    | &[_, Item::Unbuilt { class, parts }, Item::List(sizes), Item::Text(_), ..]) = items
    else {
        return None;
    };
    // Wide integers are indices, labels or a random generator's state.
    let could_be_weights = match pickle.children(*pickle.containers[parts].first()?).next()?.1 {
        Item::Text(code) => matches!(code, [b'f' | b'c' | b'V', ..] | [b'i' | b'u', b'1' | b'2']),
        _ => true,
    };
    (pickle.unknown[class].name == b"dtype" && could_be_weights).then(|| &pickle.containers[sizes][..])
}

/// Each container is visited once, since objects often refer back to their parents.
pub(super) fn census<'a>(pickle: &Pickle<'a>, value: Item<'a>, steps: &mut Steps) -> Parsed<TensorCounts> {
    let (mut found, mut seen, mut waiting) = (TensorCounts::default(), HashSet::new(), Vec::new());
    let mut next = Some(value);
    while let Some(item) = next {
        steps.take(1)?;
        if let Item::Unbuilt { class, .. } = item {
            found.unknown.get_or_insert(class);
        }
        match item {
            Item::Tensor(tensor) => found.add(&pickle.containers[pickle.tensors[tensor].sizes]),
            Item::Unloadable(_) => {
                (found.tensors, found.elements) = (found.tensors + 1, found.elements.saturating_add(1))
            }
            Item::Dict(inner) | Item::List(inner) | Item::Unbuilt { parts: inner, .. } if seen.insert(inner) => {
                if let Some(sizes) = array_sizes(pickle, &pickle.containers[inner]) {
                    found.add(sizes);
                }
                waiting.extend(pickle.containers[inner].iter().rev());
            }
            _ => {}
        }
        next = waiting.pop();
    }
    let is_optimizer = |item| pickle.children(item).take(8).any(|(key, _)| matches!(key, Item::Text(b"param_groups")));
    let first_of_list = pickle.children(value).next().filter(|_| matches!(value, Item::List(_)));
    found.has_optimizer = is_optimizer(value) || first_of_list.is_some_and(|(_, first)| is_optimizer(first));
    Ok(found)
}
