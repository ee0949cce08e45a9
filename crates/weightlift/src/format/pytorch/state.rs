//! Finds the state dict in a pickle, and names its tensors.

use super::census::{TensorCounts, census};
use super::globals::refuse_class;
use super::pickle::{Item, Pickle, Steps, too_deep};
use crate::base::error::ErrorCode;
use crate::base::limits;
use crate::base::memory::headroom;
use crate::base::text::shown;
use crate::format::dtype::Dtype;
use crate::format::{Parsed, check_dimensions, corrupt, fail, header_too_large, reader, unsupported};

/// The keys that trainers keep a model's state under, in order of preference.
const WRAPPERS: [&[u8]; 4] = [b"state_dict", b"model", b"module", b"model_state_dict"];
/// Words in the keys under which trainers keep tensors that are not weights.
const TRAINER_STATE: [&str; 6] = ["optim", "optimizer", "optimizers", "optimiser", "optimisers", "rng"];
/// A set is not the model if another has this many times its elements. A GAN's critic may have five times.
const DWARFS: u64 = 10;

pub(super) struct NamedTensor<'a> {
    pub(super) name: String,
    pub(super) dtype: Dtype,
    pub(super) storage: &'a [u8],
    /// In bytes.
    pub(super) offset: u64,
    pub(super) sizes: Vec<u64>,
    /// In elements, one for each size.
    pub(super) strides: Vec<u64>,
}

#[derive(Default)]
pub(super) struct StateDict<'a> {
    pub(super) tensors: Vec<NamedTensor<'a>>,
    /// Keys whose tensors are not loaded, and might be expected.
    pub(super) left_out: Vec<String>,
    /// The objects of unknown classes, which are skipped.
    pub(super) unbuilt: Vec<String>,
}

pub(super) fn find<'a>(pickle: &Pickle<'a>) -> Parsed<StateDict<'a>> {
    let mut search = StateDictSearch { pickle, steps: Steps::default(), bytes: 0, found: StateDict::default() };
    match pickle.root {
        Item::Dict(dict) if pickle.containers[dict].is_empty() => {}
        root if !search.holds_tensor(root, 0)? => {
            // The weights may be inside such an object, as those of a pickled module are.
            pickle.refuse_unknown()?;
            let hint = "it may be a trainer's settings or state; give the model's own file";
            return Err(fail(ErrorCode::NoWeights, "holds no tensors", hint));
        }
        root @ (Item::Dict(_) | Item::List(_)) => search.unwrap(root)?,
        tensor => search.collect(tensor, "tensor".into(), 0, true)?,
    }
    if search.found.unbuilt.is_empty() {
        // They are attributes of tensors or dicts, and have no key.
        search.found.unbuilt = pickle.unknown.iter().take(1).map(ToString::to_string).collect();
    }
    Ok(search.found)
}

/// A pickle can share one value many times over, so the search has limits of its own.
struct StateDictSearch<'p, 'a> {
    pickle: &'p Pickle<'a>,
    steps: Steps,
    /// About the memory that the findings take.
    bytes: u64,
    found: StateDict<'a>,
}

/// One entry of a dict that may be the state dict or its wrapper.
struct Member<'a> {
    key: Item<'a>,
    value: Item<'a>,
    census: TensorCounts,
    /// Whether a tensor can be reached in it without building an object.
    is_loadable: bool,
    is_trainer_state: bool,
}

impl Member<'_> {
    fn has_key(&self, wanted: &[u8]) -> bool {
        matches!(self.key, Item::Text(key) if key == wanted)
    }

    /// The elements of its tensors, unless they are a trainer's.
    fn weights(&self) -> u64 {
        if self.is_trainer_state { 0 } else { self.census.elements }
    }
}

/// The weights of the members that are tensors themselves, and those of the others.
fn loose_and_nested(members: &[Member<'_>]) -> (u64, u64) {
    let sum = |loose: bool| {
        let members = members.iter().filter(|member| member.value.is_tensor() == loose);
        members.map(Member::weights).fold(0, u64::saturating_add)
    };
    (sum(true), sum(false))
}

fn most_weights(members: &[Member<'_>]) -> u64 {
    members.iter().map(Member::weights).max().unwrap_or(0)
}

/// Whether the members that are tensors themselves are the state dict, so that no set beside them could be the model.
fn is_flat(members: &[Member<'_>]) -> bool {
    let (loose, nested) = loose_and_nested(members);
    let count = members.iter().filter(|member| member.value.is_tensor()).count() as u64;
    let mut sets = members.iter().filter(|member| member.is_loadable && !member.value.is_tensor());
    let is_minor = |set: &Member<'_>| {
        set.weights() == 0 || (set.weights().saturating_mul(DWARFS) <= loose && set.census.tensors <= count)
    };
    loose >= nested.max(1) && sets.all(is_minor)
}

impl<'a> StateDictSearch<'_, 'a> {
    /// Whether a tensor can be reached without building an object.
    fn holds_tensor(&mut self, item: Item<'a>, depth: usize) -> Parsed<bool> {
        self.steps.take(1)?;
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

    /// The entries of `outer` that hold tensors or unknown objects.
    fn members(&mut self, outer: Item<'a>) -> Parsed<Vec<Member<'a>>> {
        let mut members = Vec::new();
        for (key, value) in self.pickle.children(outer) {
            let census = census(self.pickle, value, &mut self.steps)?;
            // This holds plain data to the limit on nesting too.
            let is_loadable = self.holds_tensor(value, 1)?;
            if census.tensors > 0 || census.unknown.is_some() {
                headroom::check_growth(members.len(), size_of::<Member<'_>>())?;
                let is_trainer_state = !value.is_tensor() && (is_trainer_key(key) || census.has_optimizer);
                members.push(Member { key, value, census, is_loadable, is_trainer_state });
            }
        }
        Ok(members)
    }

    /// The position of the member that holds the model, if the others are only kept beside it.
    fn wrapper(&self, members: &[Member<'a>]) -> Parsed<Option<usize>> {
        let sets = members.iter().filter(|member| !member.value.is_tensor()).map(Member::weights);
        let largest = sets.fold(loose_and_nested(members).0, u64::max);
        for wrapper in WRAPPERS {
            let Some(at) = members.iter().position(|member| member.has_key(wrapper)) else { continue };
            let Member { value, census, is_loadable, .. } = &members[at];
            if census.tensors == 0 || census.elements.saturating_mul(DWARFS) < largest {
                continue;
            }
            match (value, is_loadable, census.unknown) {
                (Item::Dict(_), true, _) => return Ok(Some(at)),
                (_, false, Some(class)) => return Err(refuse_class(&self.pickle.unknown[class])),
                _ => {}
            }
        }
        Ok(None)
    }

    fn unwrap(&mut self, mut state: Item<'a>) -> Parsed<()> {
        for _ in 0..limits::NESTING {
            let mut members = self.members(state)?;
            let Some(at) = self.wrapper(&members)? else { return self.take(&members) };
            state = members.remove(at).value;
            members.iter().try_for_each(|member| self.skip(member))?;
        }
        Err(too_deep())
    }

    /// Fails if a member that cannot be loaded may be the model, or a tensor of it.
    fn refuse_unbuilt_weights(&self, members: &[Member<'a>]) -> Parsed<()> {
        let (is_flat, most, nested) = (is_flat(members), most_weights(members), loose_and_nested(members).1);
        for member in members.iter().filter(|member| !member.is_loadable) {
            let is_among = is_flat && matches!(member.value, Item::Unbuilt { .. });
            let is_wrapper = nested == 0 && WRAPPERS.iter().any(|wrapper| member.has_key(wrapper));
            if let Some(class) = member.census.unknown.filter(|_| is_among || is_wrapper || member.weights() == most) {
                return Err(refuse_class(&self.pickle.unknown[class]));
            }
        }
        Ok(())
    }

    /// Takes the state's own tensors if it is flat, and otherwise every tensor, named by its path.
    fn take(&mut self, members: &[Member<'a>]) -> Parsed<()> {
        self.refuse_unbuilt_weights(members)?;
        let (is_flat, most) = (is_flat(members), most_weights(members));
        for member in members {
            if member.is_loadable && (member.value.is_tensor() || !is_flat) {
                let name = self.name("", member.key)?;
                self.note_unbuilt(member)?;
                self.collect(member.value, name, 1, member.weights() == most)?;
            } else {
                self.skip(member)?;
            }
        }
        Ok(())
    }

    /// Notes what is lost with a member that is not loaded.
    fn skip(&mut self, member: &Member<'a>) -> Parsed<()> {
        if member.value.is_tensor() || member.weights() > 0 {
            let label = self.label(member.key)?;
            self.found.left_out.push(label);
        }
        self.note_unbuilt(member)
    }

    fn note_unbuilt(&mut self, member: &Member<'a>) -> Parsed<()> {
        if let Some(class) = member.census.unknown {
            let label = format!("{} ({})", self.label(member.key)?, self.pickle.unknown[class]);
            self.spend(label.len())?;
            self.found.unbuilt.push(label);
        }
        Ok(())
    }

    /// With `is_model`, an unknown object among the tensors is refused, since it may be a tensor of another kind.
    fn collect(&mut self, item: Item<'a>, name: String, depth: usize, is_model: bool) -> Parsed<()> {
        match item {
            Item::Tensor(tensor) => {
                let tensor = &self.pickle.tensors[tensor];
                let (sizes, strides) = (self.numbers(tensor.sizes, &name)?, self.numbers(tensor.strides, &name)?);
                if sizes.len() != strides.len() {
                    return Err(corrupt(format_args!(
                        "`{}` has sizes {sizes:?} and strides {strides:?}",
                        shown(&name)
                    )));
                }
                let (dtype, storage, offset) = (tensor.dtype, tensor.storage, tensor.offset);
                self.found.tensors.push(NamedTensor { name, dtype, storage, offset, sizes, strides });
            }
            Item::Unloadable(how) => return Err(unsupported(format_args!("has `{}` {how}", shown(&name)))),
            _ if depth > limits::NESTING => return Err(too_deep()),
            _ if !self.pickle.unknown.is_empty() => {
                let (prefix, members) = (name + ".", self.members(item)?);
                if is_model {
                    self.refuse_unbuilt_weights(&members)?;
                }
                let most = most_weights(&members);
                for member in &members {
                    if member.is_loadable {
                        let name = self.name(&prefix, member.key)?;
                        let is_model = is_model && member.weights().saturating_mul(DWARFS) >= most;
                        self.collect(member.value, name, depth + 1, is_model)?;
                    } else if member.weights() > 0 {
                        self.spend(prefix.len())?;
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

    fn name(&mut self, prefix: &str, key: Item<'a>) -> Parsed<String> {
        let name = match key {
            Item::Text(key) => [prefix, reader::name(key)?].concat(),
            Item::Int(key) => format!("{prefix}{key}"),
            _ => return Err(unsupported("has a tensor under a key that is neither text nor a whole number")),
        };
        self.spend(name.len() + size_of::<crate::format::Entry>() + size_of::<NamedTensor<'_>>())?;
        Ok(name)
    }

    /// A key of any kind, as a warning names it.
    fn label(&mut self, key: Item<'a>) -> Parsed<String> {
        let label = match key {
            Item::Text(key) => reader::lossy(key),
            Item::Int(key) => key.to_string(),
            _ => "an entry with no name".into(),
        };
        self.spend(label.len() + size_of::<String>()).map(|()| label)
    }

    fn numbers(&mut self, list: usize, name: &str) -> Parsed<Vec<u64>> {
        let items = &self.pickle.containers[list];
        check_dimensions(name, items.len())?;
        self.spend(items.len() * size_of::<u64>())?;
        let number = |item: &Item<'_>| match *item {
            Item::Int(number @ 0..) => Ok(number as u64),
            _ => Err(corrupt(format_args!("`{}` has an impossible size or stride", shown(name)))),
        };
        items.iter().map(number).collect()
    }

    fn spend(&mut self, bytes: usize) -> Parsed<()> {
        const CHECKED_AHEAD: u64 = 4 << 20;
        let before = self.bytes;
        self.bytes += bytes as u64;
        if self.bytes > limits::HEADER_BYTES {
            return Err(header_too_large());
        }
        if before / CHECKED_AHEAD < self.bytes / CHECKED_AHEAD {
            // The table of entries is made from the findings, and is about as large.
            headroom::check(self.bytes + CHECKED_AHEAD)?;
        }
        Ok(())
    }
}

fn is_trainer_key(key: Item<'_>) -> bool {
    let Item::Text(key) = key else { return false };
    let key = reader::lossy(key).to_ascii_lowercase();
    let mut words = key.split(|c: char| !c.is_ascii_alphabetic());
    // An optimizer under a key such as `model_optimizer` is known by its contents.
    !key.contains("model") && words.any(|word| TRAINER_STATE.contains(&word))
}
