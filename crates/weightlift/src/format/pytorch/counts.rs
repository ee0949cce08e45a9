//! Counts the tensors in a value of a pickle, including those inside objects of unknown classes.

use std::collections::HashSet;

use super::pickle::{Item, Pickle, StepBudget};
use crate::format::Parsed;

/// A summary of the tensors in one value, from which the search for the state dict judges whether it is the model.
#[derive(Default)]
pub(super) struct TensorCounts {
    /// The number of tensors. numpy's arrays count too, though they are never loaded.
    pub(super) tensors: u64,
    /// The number of elements in those tensors. Scalars add none, since they are a trainer's counters and scores.
    pub(super) elements: u64,
    /// The first unknown class in the value, as an index into [`Pickle::unknown`].
    pub(super) unknown: Option<usize>,
    /// Whether the value is an optimizer's state dict, or a list of them.
    pub(super) has_optimizer: bool,
}

impl TensorCounts {
    /// Counts one tensor of these sizes.
    fn add(&mut self, sizes: &[Item<'_>]) {
        let sizes = sizes.iter().take(crate::base::limits::DIMENSIONS);
        let sizes = sizes.map(|size| if let Item::Int(size @ 0..) = *size { size as u64 } else { 1 });
        self.tensors += 1;
        self.elements = self.elements.saturating_add(sizes.reduce(u64::saturating_mul).unwrap_or(0));
    }
}

/// Returns the sizes of the numpy array that `items` describe, if they describe one whose dtype could hold weights.
fn array_sizes<'p, 'a>(pickle: &'p Pickle<'a>, items: &[Item<'a>]) -> Option<&'p [Item<'a>]> {
    // The items are either an array's state or, from protocol 5 on, the arguments of `_frombuffer`.
    let (&[Item::Int(1), Item::List(sizes), Item::Unbuilt { class, parts }, _, _]
    | &[_, Item::Unbuilt { class, parts }, Item::List(sizes), Item::Text(_), ..]) = items
    else {
        return None;
    };
    // Integers of more than two bytes are not weights: they are indices, labels or a random generator's state.
    let could_be_weights = match pickle.children(*pickle.containers[parts].first()?).next()?.1 {
        Item::Text(code) => matches!(code, [b'f' | b'c' | b'V', ..] | [b'i' | b'u', b'1' | b'2']),
        _ => true,
    };
    (pickle.unknown[class].name == b"dtype" && could_be_weights).then(|| &pickle.containers[sizes][..])
}

/// Counts the tensors in `value`. Each container is visited once, since objects often refer back to their parents.
pub(super) fn count_tensors<'a>(pickle: &Pickle<'a>, value: Item<'a>, steps: &mut StepBudget) -> Parsed<TensorCounts> {
    let mut counts = TensorCounts::default();
    let mut seen = HashSet::new();
    let mut pending = Vec::new();
    let mut next = Some(value);
    while let Some(item) = next {
        steps.spend(1)?;
        if let Item::Unbuilt { class, .. } = item {
            counts.unknown.get_or_insert(class);
        }
        match item {
            Item::Tensor(tensor) => counts.add(&pickle.containers[pickle.tensors[tensor].sizes]),
            Item::Unloadable(_) => {
                counts.tensors += 1;
                counts.elements = counts.elements.saturating_add(1);
            }
            Item::Dict(inner) | Item::List(inner) | Item::Unbuilt { parts: inner, .. } if seen.insert(inner) => {
                if let Some(sizes) = array_sizes(pickle, &pickle.containers[inner]) {
                    counts.add(sizes);
                }
                pending.extend(pickle.containers[inner].iter().rev());
            }
            _ => {}
        }
        next = pending.pop();
    }
    let is_optimizer = |item| pickle.children(item).take(8).any(|(key, _)| matches!(key, Item::Text(b"param_groups")));
    let first_of_list = pickle.children(value).next().filter(|_| matches!(value, Item::List(_)));
    counts.has_optimizer = is_optimizer(value) || first_of_list.is_some_and(|(_, first)| is_optimizer(first));
    Ok(counts)
}
