//! Finds the state dict in a pickle, and names its tensors.

use super::counts::{TensorCounts, count_tensors};
use super::globals::refuse_class;
use super::pickle::{Item, Pickle, StepBudget, too_deep};
use crate::base::error::ErrorCode;
use crate::base::limits;
use crate::base::memory::headroom;
use crate::base::text::shown;
use crate::format::dtype::Dtype;
use crate::format::{Parsed, check_dimensions, corrupt, fail, header_too_large, reader, unsupported};

/// The keys that trainers keep a model's state under, in order of preference.
const WRAPPER_KEYS: [&[u8]; 4] = [b"state_dict", b"model", b"module", b"model_state_dict"];
/// Words that mark a key as holding a trainer's state, whose tensors are not weights.
const TRAINER_STATE_WORDS: [&str; 6] = ["optim", "optimizer", "optimizers", "optimiser", "optimisers", "rng"];
/// A group of tensors is taken not to be the model if another has this many times its elements. The ratio must exceed
/// five, since a GAN's critic may be five times the size of its generator.
const DOMINANCE_RATIO: u64 = 10;

/// A tensor of the state dict, with its full dotted name.
pub(super) struct NamedTensor<'a> {
    pub(super) name: String,
    pub(super) dtype: Dtype,
    /// The key of the storage.
    pub(super) storage: &'a [u8],
    /// The offset of the first element in the storage, in bytes.
    pub(super) offset: u64,
    pub(super) sizes: Vec<u64>,
    /// The stride of each dimension, in elements.
    pub(super) strides: Vec<u64>,
}

/// The tensors that were found in a pickle, and what was skipped.
#[derive(Default)]
pub(super) struct StateDict<'a> {
    pub(super) tensors: Vec<NamedTensor<'a>>,
    /// The keys whose tensors are not loaded, although a user might expect them to be.
    pub(super) left_out: Vec<String>,
    /// The objects of unknown classes, which are skipped.
    pub(super) unbuilt: Vec<String>,
}

/// Finds the model's tensors in a pickle. Fails if it has none, or if they may be inside an object of an unknown class.
pub(super) fn find<'a>(pickle: &Pickle<'a>) -> Parsed<StateDict<'a>> {
    let mut search =
        StateDictSearch { pickle, steps: StepBudget::default(), memory_used: 0, found: StateDict::default() };
    match pickle.root {
        Item::Dict(dict) if pickle.containers[dict].is_empty() => {}
        root if !search.holds_tensor(root, 0)? => {
            // The weights may be inside an object of an unknown class, as those of a pickled module are.
            pickle.refuse_unknown()?;
            let hint = "it may be a trainer's settings or state; give the model's own file";
            return Err(fail(ErrorCode::NoWeights, "holds no tensors", hint));
        }
        root @ (Item::Dict(_) | Item::List(_)) => search.collect_state_dict(root)?,
        tensor => search.collect(tensor, "tensor".into(), 0, true)?,
    }
    if search.found.unbuilt.is_empty() {
        // Any unknown objects that the search did not meet are attributes of tensors or dicts, and so have no key.
        search.found.unbuilt = pickle.unknown.iter().take(1).map(ToString::to_string).collect();
    }
    Ok(search.found)
}

/// The state of a search for a pickle's tensors.
///
/// A small pickle can refer to one value many times over, so the search has its own limits on steps and memory.
struct StateDictSearch<'p, 'a> {
    pickle: &'p Pickle<'a>,
    steps: StepBudget,
    /// An estimate of the bytes of memory that `found` takes.
    memory_used: u64,
    found: StateDict<'a>,
}

/// One key and value of a dict or list that may be the state dict, or may wrap it.
struct Member<'a> {
    key: Item<'a>,
    value: Item<'a>,
    counts: TensorCounts,
    /// Whether a tensor can be reached in the value without building an object of an unknown class.
    is_loadable: bool,
    /// Whether the value is the state of an optimizer or a random generator, and so not weights.
    is_trainer_state: bool,
}

impl Member<'_> {
    fn has_key(&self, wanted: &[u8]) -> bool {
        matches!(self.key, Item::Text(key) if key == wanted)
    }

    /// Returns the number of weights in the value: the elements of its tensors, or zero for a trainer's state.
    fn weights(&self) -> u64 {
        if self.is_trainer_state { 0 } else { self.counts.elements }
    }
}

/// Returns the number of weights in the members that are tensors themselves, and the number in all other members.
fn direct_and_nested_weights(members: &[Member<'_>]) -> (u64, u64) {
    let sum = |direct: bool| {
        let members = members.iter().filter(|member| member.value.is_tensor() == direct);
        members.map(Member::weights).fold(0, u64::saturating_add)
    };
    (sum(true), sum(false))
}

/// Returns the number of weights in the member that has the most.
fn largest_weights(members: &[Member<'_>]) -> u64 {
    members.iter().map(Member::weights).max().unwrap_or(0)
}

/// Whether the members that are tensors themselves make up the state dict, because no nested group of tensors beside
/// them is large enough to be the model.
fn is_flat(members: &[Member<'_>]) -> bool {
    let (direct, nested) = direct_and_nested_weights(members);
    let count = members.iter().filter(|member| member.value.is_tensor()).count() as u64;
    let mut groups = members.iter().filter(|member| member.is_loadable && !member.value.is_tensor());
    let is_minor = |group: &Member<'_>| {
        group.weights() == 0
            || (group.weights().saturating_mul(DOMINANCE_RATIO) <= direct && group.counts.tensors <= count)
    };
    direct >= nested.max(1) && groups.all(is_minor)
}

impl<'a> StateDictSearch<'_, 'a> {
    /// Whether a tensor can be reached from `item` without building an object of an unknown class.
    fn holds_tensor(&mut self, item: Item<'a>, depth: usize) -> Parsed<bool> {
        self.steps.spend(1)?;
        if depth > limits::NESTING {
            return Err(too_deep());
        }
        for (_, child) in self.pickle.children(item) {
            if self.holds_tensor(child, depth + 1)? {
                return Ok(true);
            }
        }
        Ok(item.is_tensor())
    }

    /// Returns the entries of the dict or list `outer` that hold tensors or unknown objects.
    fn members(&mut self, outer: Item<'a>) -> Parsed<Vec<Member<'a>>> {
        let mut members = Vec::new();
        for (key, value) in self.pickle.children(outer) {
            let counts = count_tensors(self.pickle, value, &mut self.steps)?;
            // This call also applies the limit on nesting to values that hold no tensors.
            let is_loadable = self.holds_tensor(value, 1)?;
            if counts.tensors > 0 || counts.unknown.is_some() {
                headroom::check_growth(members.len(), size_of::<Member<'_>>())?;
                let is_trainer_state = !value.is_tensor() && (is_trainer_key(key) || counts.has_optimizer);
                members.push(Member { key, value, counts, is_loadable, is_trainer_state });
            }
        }
        Ok(members)
    }

    /// Returns the index of the member that holds the model under one of [`WRAPPER_KEYS`], unless another group of
    /// tensors is far larger. Fails if that member's tensors are all inside objects of unknown classes.
    fn find_wrapper(&self, members: &[Member<'a>]) -> Parsed<Option<usize>> {
        let groups = members.iter().filter(|member| !member.value.is_tensor()).map(Member::weights);
        let largest = groups.fold(direct_and_nested_weights(members).0, u64::max);
        for wrapper in WRAPPER_KEYS {
            let Some(at) = members.iter().position(|member| member.has_key(wrapper)) else { continue };
            let Member { value, counts, is_loadable, .. } = &members[at];
            if counts.tensors == 0 || counts.elements.saturating_mul(DOMINANCE_RATIO) < largest {
                continue;
            }
            match (value, is_loadable, counts.unknown) {
                (Item::Dict(_), true, _) => return Ok(Some(at)),
                (_, false, Some(class)) => return Err(refuse_class(&self.pickle.unknown[class])),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Descends from `state` through any wrapper dicts, noting what is skipped beside them, and collects the tensors of
    /// the innermost.
    fn collect_state_dict(&mut self, mut state: Item<'a>) -> Parsed<()> {
        for _ in 0..limits::NESTING {
            let mut members = self.members(state)?;
            let Some(at) = self.find_wrapper(&members)? else { return self.collect_members(&members) };
            state = members.remove(at).value;
            members.iter().try_for_each(|member| self.skip(member))?;
        }
        Err(too_deep())
    }

    /// Fails if a member that cannot be loaded may be the model, or a tensor of it.
    fn refuse_unbuilt_weights(&self, members: &[Member<'a>]) -> Parsed<()> {
        let is_flat = is_flat(members);
        let largest = largest_weights(members);
        let (_, nested) = direct_and_nested_weights(members);
        for member in members.iter().filter(|member| !member.is_loadable) {
            let is_among_tensors = is_flat && matches!(member.value, Item::Unbuilt { .. });
            let is_wrapper = nested == 0 && WRAPPER_KEYS.iter().any(|wrapper| member.has_key(wrapper));
            let may_be_weights = is_among_tensors || is_wrapper || member.weights() == largest;
            if let Some(class) = member.counts.unknown.filter(|_| may_be_weights) {
                return Err(refuse_class(&self.pickle.unknown[class]));
            }
        }
        Ok(())
    }

    /// Collects the tensors of the state dict that has these members. If it is flat, only the members that are tensors
    /// themselves are taken. Otherwise every tensor is, and is named by its path.
    fn collect_members(&mut self, members: &[Member<'a>]) -> Parsed<()> {
        self.refuse_unbuilt_weights(members)?;
        let is_flat = is_flat(members);
        let largest = largest_weights(members);
        for member in members {
            if member.is_loadable && (member.value.is_tensor() || !is_flat) {
                let name = self.name("", member.key)?;
                self.note_unbuilt(member)?;
                self.collect(member.value, name, 1, member.weights() == largest)?;
            } else {
                self.skip(member)?;
            }
        }
        Ok(())
    }

    /// Records the weights and the unknown objects of a member that is not loaded, for the warnings.
    fn skip(&mut self, member: &Member<'a>) -> Parsed<()> {
        if member.value.is_tensor() || member.weights() > 0 {
            let label = self.label(member.key)?;
            self.found.left_out.push(label);
        }
        self.note_unbuilt(member)
    }

    /// Records the member's key and its first unknown class, if it holds any.
    fn note_unbuilt(&mut self, member: &Member<'a>) -> Parsed<()> {
        if let Some(class) = member.counts.unknown {
            let label = format!("{} ({})", self.label(member.key)?, self.pickle.unknown[class]);
            self.charge_memory(label.len())?;
            self.found.unbuilt.push(label);
        }
        Ok(())
    }

    /// Collects the tensors in `item`, each named by its dotted path from `name`.
    ///
    /// With `is_model`, an unknown object among the tensors is refused, since it may be a tensor of another kind.
    fn collect(&mut self, item: Item<'a>, name: String, depth: usize, is_model: bool) -> Parsed<()> {
        match item {
            Item::Tensor(tensor) => {
                let tensor = &self.pickle.tensors[tensor];
                let sizes = self.numbers(tensor.sizes, &name)?;
                let strides = self.numbers(tensor.strides, &name)?;
                if sizes.len() != strides.len() {
                    return Err(corrupt(format_args!(
                        "`{}` has sizes {sizes:?} and strides {strides:?}",
                        shown(&name)
                    )));
                }
                self.found.tensors.push(NamedTensor {
                    name,
                    dtype: tensor.dtype,
                    storage: tensor.storage,
                    offset: tensor.offset,
                    sizes,
                    strides,
                });
            }
            Item::Unloadable(how) => return Err(unsupported(format_args!("has `{}` {how}", shown(&name)))),
            _ if depth > limits::NESTING => return Err(too_deep()),
            _ if !self.pickle.unknown.is_empty() => {
                let prefix = name + ".";
                let members = self.members(item)?;
                if is_model {
                    self.refuse_unbuilt_weights(&members)?;
                }
                let largest = largest_weights(&members);
                for member in &members {
                    if member.is_loadable {
                        let name = self.name(&prefix, member.key)?;
                        let is_model = is_model && member.weights().saturating_mul(DOMINANCE_RATIO) >= largest;
                        self.collect(member.value, name, depth + 1, is_model)?;
                    } else if member.weights() > 0 {
                        self.charge_memory(prefix.len())?;
                        let label = self.label(member.key)?;
                        self.found.left_out.push(format!("{prefix}{label}"));
                    }
                }
            }
            _ => {
                let prefix = name + ".";
                for (key, value) in self.pickle.children(item) {
                    if self.holds_tensor(value, depth + 1)? {
                        let name = self.name(&prefix, key)?;
                        self.collect(value, name, depth + 1, is_model)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns `prefix` followed by `key`, as a tensor's name. Fails unless the key is text or an integer.
    fn name(&mut self, prefix: &str, key: Item<'a>) -> Parsed<String> {
        let name = match key {
            Item::Text(key) => [prefix, reader::name(key)?].concat(),
            Item::Int(key) => format!("{prefix}{key}"),
            _ => return Err(unsupported("has a tensor under a key that is neither text nor a whole number")),
        };
        self.charge_memory(name.len() + size_of::<crate::format::Entry>() + size_of::<NamedTensor<'_>>())?;
        Ok(name)
    }

    /// Returns the text by which a warning names a key, which may be of any type.
    fn label(&mut self, key: Item<'a>) -> Parsed<String> {
        let label = match key {
            Item::Text(key) => reader::lossy(key),
            Item::Int(key) => key.to_string(),
            _ => "an entry with no name".into(),
        };
        self.charge_memory(label.len() + size_of::<String>()).map(|()| label)
    }

    /// Returns the sizes or strides in the container `list`, for the tensor `name`.
    fn numbers(&mut self, list: usize, name: &str) -> Parsed<Vec<u64>> {
        let items = &self.pickle.containers[list];
        check_dimensions(name, items.len())?;
        self.charge_memory(items.len() * size_of::<u64>())?;
        let number = |item: &Item<'_>| match *item {
            Item::Int(number @ 0..) => Ok(number as u64),
            _ => Err(corrupt(format_args!("`{}` has an impossible size or stride", shown(name)))),
        };
        items.iter().map(number).collect()
    }

    /// Counts `bytes` more memory for the results. Fails past the limit on a header's size, or if memory is running
    /// short.
    fn charge_memory(&mut self, bytes: usize) -> Parsed<()> {
        const CHECK_INTERVAL: u64 = 4 << 20;
        let before = self.memory_used;
        self.memory_used += bytes as u64;
        if self.memory_used > limits::HEADER_BYTES {
            return Err(header_too_large());
        }
        if before / CHECK_INTERVAL < self.memory_used / CHECK_INTERVAL {
            // The table of entries is made from these results, and needs about as much memory again.
            headroom::check(self.memory_used + CHECK_INTERVAL)?;
        }
        Ok(())
    }
}

/// Whether a key names the state of an optimizer or a random generator.
fn is_trainer_key(key: Item<'_>) -> bool {
    let Item::Text(key) = key else { return false };
    let key = reader::lossy(key).to_ascii_lowercase();
    let mut words = key.split(|c: char| !c.is_ascii_alphabetic());
    // A key that mentions the model is not judged by name. An optimizer under `model_optimizer` is recognised by its
    // contents instead.
    !key.contains("model") && words.any(|word| TRAINER_STATE_WORDS.contains(&word))
}
