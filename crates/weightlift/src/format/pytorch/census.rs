//! Counts what a value of a pickle holds, inside objects of unknown classes too.

use std::collections::HashSet;

use super::pickle::{Item, Pickle, Steps};
use crate::format::Parsed;

#[derive(Default)]
pub(super) struct Census {
    pub(super) tensors: u64,
    /// The elements of those tensors, apart from scalars, which are a trainer's counters and scores.
    pub(super) elements: u64,
    /// The first unknown class, as a position in [`Pickle::unknown`].
    pub(super) unknown: Option<usize>,
    /// Whether the value is an optimizer's state dict, or a list of them.
    pub(super) has_optimizer: bool,
}

/// Each container is visited once, since objects often refer back to their parents.
pub(super) fn census<'a>(pickle: &Pickle<'a>, value: Item<'a>, steps: &mut Steps) -> Parsed<Census> {
    let (mut found, mut seen, mut waiting) = (Census::default(), HashSet::new(), Vec::new());
    let mut next = Some(value);
    while let Some(item) = next {
        steps.take(1)?;
        if let Item::Unbuilt { class, .. } = item {
            found.unknown.get_or_insert(class);
        }
        match item {
            Item::Tensor(tensor) => {
                let sizes = pickle.containers[pickle.tensors[tensor].sizes].iter().take(crate::limits::DIMENSIONS);
                let sizes = sizes.map(|size| if let Item::Int(size @ 0..) = *size { size as u64 } else { 1 });
                found.tensors += 1;
                found.elements = found.elements.saturating_add(sizes.reduce(u64::saturating_mul).unwrap_or(0));
            }
            Item::Unloadable(_) => {
                (found.tensors, found.elements) = (found.tensors + 1, found.elements.saturating_add(1))
            }
            Item::Dict(inner) | Item::List(inner) | Item::Unbuilt { parts: inner, .. } if seen.insert(inner) => {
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
