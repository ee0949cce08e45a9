//! Interprets a pickle as plain data. The opcodes are those of Python's `pickletools`, protocols 1 to 5.
//!
//! Values refer to each other by index, so a shared value is never copied, and cycles and deep nesting are harmless.

use super::globals::{self, Global, GlobalName};
use crate::base::error::ErrorCode;
use crate::base::limits;
use crate::base::memory::headroom;
use crate::format::dtype::Dtype;
use crate::format::reader::ByteReader;
use crate::format::{ParseStop, Parsed, corrupt, too_large, unsupported};

/// One value of a pickle. Containers, storages and tensors are indices into the lists of its [`Pickle`].
#[derive(Debug, Clone, Copy)]
pub(super) enum Item<'a> {
    None,
    /// An integer, or a bool as 0 or 1.
    Int(i64),
    /// An integer of more than eight bytes, in little-endian order.
    Long(&'a [u8]),
    Text(&'a [u8]),
    /// A list or a tuple, as an index into [`Pickle::containers`].
    List(usize),
    /// A dict, as an index into [`Pickle::containers`]. Keys and values alternate in its container.
    Dict(usize),
    Global(Global),
    Storage(usize),
    Tensor(usize),
    /// A tensor that cannot be loaded. The text describes it in the error, as in "as a sparse tensor".
    Unloadable(&'static str),
    /// An unknown class or function, or the object that calling it would make. The object is never built.
    Unbuilt {
        /// An index into [`Pickle::unknown`].
        class: usize,
        /// The object's arguments, state and items, as an index into [`Pickle::containers`].
        parts: usize,
    },
    /// A value that holds no weights.
    Other,
}

impl Item<'_> {
    pub(super) fn is_tensor(self) -> bool {
        matches!(self, Self::Tensor(_) | Self::Unloadable(_))
    }
}

/// A flat array of elements that tensors are views of. Its bytes are outside the pickle, and are found by its key.
pub(super) struct Storage<'a> {
    pub(super) key: &'a [u8],
    /// `None` for a dtype that cannot be loaded.
    dtype: Option<Dtype>,
    pub(super) elements: u64,
    pub(super) nbytes: u64,
    /// The offset in bytes at which this view of the storage starts. Only files from before torch 0.4.1 have views.
    start: u64,
}

/// A tensor as the pickle describes it: a strided view of a storage.
pub(super) struct PickledTensor<'a> {
    pub(super) dtype: Dtype,
    /// The key of the storage.
    pub(super) storage: &'a [u8],
    /// The offset of the first element in the storage, in bytes.
    pub(super) offset: u64,
    /// The list of sizes, as an index into [`Pickle::containers`].
    pub(super) sizes: usize,
    /// The list of strides in elements, as an index into [`Pickle::containers`].
    pub(super) strides: usize,
}

/// A parsed pickle: its top-level value, and the lists that its values index into.
pub(super) struct Pickle<'a> {
    pub(super) root: Item<'a>,
    pub(super) containers: Vec<Vec<Item<'a>>>,
    pub(super) storages: Vec<Storage<'a>>,
    pub(super) tensors: Vec<PickledTensor<'a>>,
    /// The globals that the pickle names and that are not in the allowlist.
    pub(super) unknown: Vec<GlobalName<'a>>,
}

impl<'a> Pickle<'a> {
    /// Returns the keys and values of a dict, or the indices and items of a list. Other values have no children.
    pub(super) fn children(&self, item: Item<'a>) -> impl Iterator<Item = (Item<'a>, Item<'a>)> + use<'_, 'a> {
        let (pairs, items): (&[_], &[_]) = match item {
            Item::Dict(dict) => (self.containers[dict].as_chunks().0, &[]),
            Item::List(list) => (&[], &self.containers[list]),
            _ => (&[], &[]),
        };
        pairs.iter().map(|&[key, value]| (key, value)).chain((0..).map(Item::Int).zip(items.iter().copied()))
    }

    /// Fails if the pickle names any unknown class or function.
    pub(super) fn refuse_unknown(&self) -> Parsed<()> {
        self.unknown.first().map_or(Ok(()), |class| Err(globals::refuse_class(class)))
    }
}

/// Counts the opcodes run, or the values visited, against [`limits::PICKLE_STEPS`].
#[derive(Default)]
pub(super) struct StepBudget(usize);

impl StepBudget {
    /// Counts `steps` more. Fails past the limit, or if memory is running short.
    pub(super) fn spend(&mut self, steps: usize) -> Parsed<()> {
        self.0 += steps;
        if self.0 > limits::PICKLE_STEPS {
            return Err(too_large("the steps in a pickle", limits::PICKLE_STEPS));
        }
        // A step adds at most one value to the stack, the memo or a container.
        Ok(headroom::check_growth(self.0, size_of::<Item<'_>>())?)
    }
}

pub(super) fn too_deep() -> ParseStop {
    too_large("the nesting of a pickle", limits::NESTING)
}

fn malformed(what: &str) -> ParseStop {
    corrupt(format_args!("its pickle has {what}"))
}

/// Reads one pickle, and leaves the reader just past it.
pub(super) fn read<'a>(reader: &mut ByteReader<'a>) -> Parsed<Pickle<'a>> {
    let pickle = Pickle { root: Item::None, containers: vec![], storages: vec![], tensors: vec![], unknown: vec![] };
    let mut unpickler =
        Unpickler { pickle, stack: Vec::new(), marks: Vec::new(), memo: Vec::new(), steps: StepBudget::default() };
    loop {
        unpickler.steps.spend(1)?;
        match reader.u8()? {
            b'.' => return Ok(Pickle { root: unpickler.pop()?, ..unpickler.pickle }),
            opcode => match unpickler.step(opcode, reader) {
                Ok(item) => unpickler.stack.extend(item),
                // An opcode may fail only because an unknown global was not run, so that global is reported first.
                Err(ParseStop::Fail(error)) if matches!(error.code(), ErrorCode::Corrupt | ErrorCode::Unsupported) => {
                    return unpickler.pickle.refuse_unknown().and(Err(ParseStop::Fail(error)));
                }
                Err(stop) => return Err(stop),
            },
        }
    }
}

/// The stack machine that runs a pickle's opcodes.
struct Unpickler<'a> {
    /// The result so far.
    pickle: Pickle<'a>,
    stack: Vec<Item<'a>>,
    /// The height of the stack at each open `MARK` opcode. Items below the last mark cannot be popped.
    marks: Vec<usize>,
    /// The values that the pickle has numbered, in order to refer to them again.
    memo: Vec<Option<Item<'a>>>,
    steps: StepBudget,
}

impl<'a> Unpickler<'a> {
    /// Runs one opcode, and returns what it pushes.
    fn step(&mut self, opcode: u8, reader: &mut ByteReader<'a>) -> Parsed<Option<Item<'a>>> {
        Ok(Some(match opcode {
            b'N' => Item::None,
            0x88 => Item::Int(1),
            0x89 => Item::Int(0),
            b'K' => Item::Int(reader.u8()?.into()),
            b'M' => Item::Int(reader.u16()?.into()),
            b'J' => Item::Int(reader.i32()?.into()),
            b'I' | b'L' => {
                let digits = str::from_utf8(reader.line()?).unwrap_or_default().trim_end_matches('L');
                digits.parse().map_or(Item::Other, Item::Int)
            }
            0x8a => decode_long(reader.length_prefixed(ByteReader::u8)?),
            0x8b => decode_long(reader.length_prefixed(ByteReader::u32)?),
            0x8c | b'U' => Item::Text(reader.length_prefixed(ByteReader::u8)?),
            b'X' | b'T' => Item::Text(reader.length_prefixed(ByteReader::u32)?),
            0x8d => Item::Text(reader.length_prefixed(ByteReader::u64)?),
            // A float, bytes, and sets.
            b'G' => reader.take(8u8).map(|_| Item::Other)?,
            b'C' => reader.length_prefixed(ByteReader::u8).map(|_| Item::Other)?,
            b'B' => reader.length_prefixed(ByteReader::u32).map(|_| Item::Other)?,
            0x8e | 0x96 => reader.length_prefixed(ByteReader::u64).map(|_| Item::Other)?,
            0x8f => Item::Other,
            0x91 => self.pop_marked().map(|_| Item::Other)?,

            b')' | b']' => Item::List(self.add_container(Vec::new())),
            b'}' => Item::Dict(self.add_container(Vec::new())),
            b't' | b'l' => self.pop_marked().map(|items| Item::List(self.add_container(items)))?,
            b'd' => self.pop_marked().and_then(check_pairs).map(|items| Item::Dict(self.add_container(items)))?,
            0x85..=0x87 => {
                self.pop_many(usize::from(opcode - 0x84)).map(|items| Item::List(self.add_container(items)))?
            }

            b'2' => self.top()?,
            b'h' => self.memo_get(reader.u8()?.into())?,
            b'j' => self.memo_get(reader.u32()? as usize)?,

            b'c' => self.global(reader.line()?, reader.line()?)?,
            0x93 => match self.pop_many(2)?[..] {
                [Item::Text(module), Item::Text(name)] => self.global(module, name)?,
                _ => return Err(globals::refuse("a global whose name is computed")),
            },
            0x82..=0x84 => return Err(globals::refuse("a global from the extension registry")),
            b'i' => {
                let class = self.global(reader.line()?, reader.line()?)?;
                let arguments = self.pop_marked()?;
                let arguments = Item::List(self.add_container(arguments));
                self.call(class, arguments)?
            }
            b'o' => {
                let mut arguments = self.pop_marked()?.into_iter();
                let class = arguments.next().ok_or_else(|| malformed("an object with no class"))?;
                let arguments = Item::List(self.add_container(arguments.collect()));
                self.call(class, arguments)?
            }
            0x92 => match self.pop_many(3)?[..] {
                [Item::Unbuilt { class, .. }, arguments, keywords] => self.unbuilt(class, vec![arguments, keywords]),
                _ => return Err(malformed("a call with keywords")),
            },
            b'R' | 0x81 => {
                let arguments = self.pop()?;
                let callee = self.pop()?;
                self.call(callee, arguments)?
            }
            b'Q' => self.pop().and_then(|id| self.storage(id))?,
            _ => return self.step_without_push(opcode, reader).map(|()| None),
        }))
    }

    /// Runs an opcode that pushes nothing.
    fn step_without_push(&mut self, opcode: u8, reader: &mut ByteReader<'a>) -> Parsed<()> {
        match opcode {
            0x80 => match reader.u8()? {
                ..=5 => Ok(()),
                protocol => Err(unsupported(format_args!("is a pickle of the unknown protocol {protocol}"))),
            },
            // `FRAME` only announces how many bytes follow.
            0x95 => reader.u64().map(drop),
            b'(' if self.marks.len() == limits::NESTING => Err(too_deep()),
            b'(' => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            b'0' => self.pop().map(drop).or_else(|_| self.pop_marked().map(drop)),
            b'1' | 0x90 => self.pop_marked().map(drop),
            b'q' => self.memo_put(reader.u8()?.into()),
            b'r' => self.memo_put(reader.u32()? as usize),
            0x94 => self.memo_put(self.memo.len()),
            b'a' | b'e' | b's' | b'u' => {
                let items = match opcode {
                    b'a' => self.pop_many(1)?,
                    b's' => self.pop_many(2)?,
                    _ => self.pop_marked()?,
                };
                match (opcode, self.top()?) {
                    (b'a' | b'e', Item::List(list)) => self.pickle.containers[list].extend(items),
                    (b's' | b'u', Item::Dict(dict)) => self.pickle.containers[dict].extend(check_pairs(items)?),
                    (_, Item::Unbuilt { parts, .. }) => self.pickle.containers[parts].extend(items),
                    _ => return Err(malformed("items for something that holds none")),
                }
                Ok(())
            }
            // `BUILD` sets an object's state. It is ignored for a dict, since a state dict has a `_metadata` attribute,
            // and refused for a tensor, since the state could replace the tensor's storage.
            b'b' => match (self.pop()?, self.top()?) {
                (_, Item::Dict(_) | Item::Other) => Ok(()),
                (state, Item::Unbuilt { parts, .. }) => {
                    self.pickle.containers[parts].push(state);
                    Ok(())
                }
                _ => Err(unsupported("is a pickle that sets an object's state")),
            },
            b'F' | b'S' | b'V' | b'P' | b'g' | b'p' => Err(unsupported("is a pickle of protocol 0, which is text")),
            _ => Err(malformed(&format!("the unknown opcode {opcode:#04x}"))),
        }
    }

    /// Stores `items` as a new container, and returns its index.
    fn add_container(&mut self, items: Vec<Item<'a>>) -> usize {
        self.pickle.containers.push(items);
        self.pickle.containers.len() - 1
    }

    /// Returns the value for a global, and records the global if it is unknown. Fails if it is dangerous.
    fn global(&mut self, module: &'a [u8], name: &'a [u8]) -> Parsed<Item<'a>> {
        let global = GlobalName { module, name };
        if let Some(known) = globals::find(&global)? {
            return Ok(Item::Global(known));
        }
        self.pickle.unknown.push(global);
        Ok(self.unbuilt(self.pickle.unknown.len() - 1, Vec::new()))
    }

    fn unbuilt(&mut self, class: usize, parts: Vec<Item<'a>>) -> Item<'a> {
        Item::Unbuilt { class, parts: self.add_container(parts) }
    }

    /// Returns the height of the stack without its top `count` items. Fails if fewer lie above the last mark.
    fn height_without(&self, count: usize) -> Parsed<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack.len().checked_sub(count).filter(|&height| height >= floor).ok_or_else(|| malformed("too few values"))
    }

    fn top(&self) -> Parsed<Item<'a>> {
        Ok(self.stack[self.height_without(1)?])
    }

    fn pop(&mut self) -> Parsed<Item<'a>> {
        self.height_without(1).map(|top| self.stack.remove(top))
    }

    fn pop_many(&mut self, count: usize) -> Parsed<Vec<Item<'a>>> {
        self.height_without(count).map(|height| self.stack.drain(height..).collect())
    }

    /// Pops the last mark, and returns the items above it.
    fn pop_marked(&mut self) -> Parsed<Vec<Item<'a>>> {
        let mark = self.marks.pop().ok_or_else(|| malformed("an end with no start"))?;
        Ok(self.stack.drain(mark..).collect())
    }

    /// Stores the top of the stack in the memo.
    fn memo_put(&mut self, slot: usize) -> Parsed<()> {
        // Picklers number their values in order, so the steps so far bound the memo's size.
        if slot > self.steps.0 + usize::from(u8::MAX) {
            return Err(malformed("a value that is numbered out of turn"));
        }
        if slot >= self.memo.len() {
            self.memo.resize(slot + 1, None);
        }
        self.memo[slot] = Some(self.top()?);
        Ok(())
    }

    fn memo_get(&self, slot: usize) -> Parsed<Item<'a>> {
        self.memo.get(slot).copied().flatten().ok_or_else(|| malformed("a reference to nothing"))
    }

    /// Returns the items of a list or tuple, and fails for any other value.
    fn items(&self, list: Item<'a>) -> Parsed<&[Item<'a>]> {
        match list {
            Item::List(list) => Ok(&self.pickle.containers[list]),
            _ => Err(malformed("something else where a tuple belongs")),
        }
    }

    /// Returns the value that calling `callee` would make, without running any code.
    fn call(&mut self, callee: Item<'a>, arguments: Item<'a>) -> Parsed<Item<'a>> {
        use Item::{Global as Named, List, Tensor, Unloadable};
        // A known function with an unknown argument makes something unknown too, such as a subclass of `Tensor`.
        let class_of = |item| if let Item::Unbuilt { class, .. } = item { Some(class) } else { None };
        let unknown = class_of(callee)
            .or_else(|| self.pickle.children(arguments).take(8).find_map(|(_, argument)| class_of(argument)));
        if let Some(class) = unknown {
            // A subclass of `Tensor` wraps the call that makes its data. That call is evaluated, so that the data
            // counts as weights.
            let data = match (callee, self.items(arguments)) {
                (
                    Named(Global::WithAttributes),
                    Ok(&[inner @ Named(Global::Tensor | Global::TypedTensor), _, data, _]),
                ) => self.call(inner, data)?,
                _ => arguments,
            };
            return Ok(self.unbuilt(class, vec![data]));
        }
        let Named(callee) = callee else { return Err(malformed("a call of something that is not a function")) };
        Ok(match (callee, self.items(arguments)?) {
            (Global::OrderedDict, []) => Item::Dict(self.add_container(Vec::new())),
            // Python 2 passes the items as an argument, in a list of pairs.
            (Global::OrderedDict, &[list]) => {
                let pair = |&pair| match *self.items(pair)? {
                    [key, value] => Ok([key, value]),
                    _ => Err(malformed("a key with no value")),
                };
                let items = self.items(list)?.iter().map(pair).collect::<Parsed<Vec<_>>>()?.into_flattened();
                self.steps.spend(items.len())?;
                Item::Dict(self.add_container(items))
            }
            (Global::Size, &[sizes @ List(_)]) => sizes,
            (Global::Tensor, &[storage, offset, sizes, strides, ref rest @ ..]) => {
                self.tensor([storage, offset, sizes, strides], None, rest.get(2).copied())?
            }
            (Global::TypedTensor, &[storage, offset, sizes, strides, _, _, dtype, ref rest @ ..]) => {
                self.tensor([storage, offset, sizes, strides], Some(dtype), rest.first().copied())?
            }
            (Global::Parameter, &[tensor @ (Tensor(_) | Unloadable(_)), ..]) => tensor,
            (Global::DeviceTensor, &[Tensor(tensor), Named(Global::Dtype(dtype)), ..])
                if self.pickle.tensors[tensor].dtype == dtype =>
            {
                Tensor(tensor)
            }
            (Global::DeviceTensor, _) => Unloadable("in another dtype than it is stored in"),
            (Global::WithAttributes, &[inner, _, arguments, _]) if !matches!(inner, Named(Global::WithAttributes)) => {
                self.call(inner, arguments)?
            }
            (Global::Unloadable(how), _) => Unloadable(how),
            (Global::Inert, _) => Item::Other,
            _ => return Err(malformed("a call with the wrong arguments")),
        })
    }

    /// Records a tensor. `view` holds its storage, offset, sizes and strides, `dtype` overrides the storage's dtype,
    /// and `flags` is the dict in which torch marks a pending conjugation or negation.
    fn tensor(&mut self, view: [Item<'a>; 4], dtype: Option<Item<'a>>, flags: Option<Item<'a>>) -> Parsed<Item<'a>> {
        let [Item::Storage(storage), Item::Int(offset @ 0..), Item::List(sizes), Item::List(strides)] = view else {
            return Err(malformed("a tensor without a storage, an offset, sizes and strides"));
        };
        let storage = &self.pickle.storages[storage];
        let dtype = match (dtype, storage.dtype) {
            (Some(Item::Global(Global::Dtype(dtype))), _) | (None, Some(dtype)) => dtype,
            _ => return Ok(Item::Unloadable("in a dtype that cannot be loaded")),
        };
        if matches!(flags, Some(Item::Dict(flags)) if !self.pickle.containers[flags].is_empty()) {
            return Ok(Item::Unloadable("as a view that is still to be conjugated or negated"));
        }
        let offset = (offset as u64).saturating_mul(dtype.element_size()).saturating_add(storage.start);
        self.pickle.tensors.push(PickledTensor { dtype, storage: storage.key, offset, sizes, strides });
        Ok(Item::Tensor(self.pickle.tensors.len() - 1))
    }

    /// Resolves a persistent id, which is how torch refers to a storage outside the pickle.
    fn storage(&mut self, id: Item<'a>) -> Parsed<Item<'a>> {
        use Item::{Global as Named, Int, Text};
        let invalid = || malformed("a storage that is not valid");
        // The older layout saves the class of a module with its source.
        if let &[Text(b"module"), class @ Item::Unbuilt { .. }, ..] = self.items(id)? {
            return Ok(class);
        }
        let &[
            Text(b"storage"),
            Named(Global::Storage(dtype, size)),
            Text(key),
            _device,
            Int(elements @ 0..),
            ref view @ ..,
        ] = self.items(id)?
        else {
            return Err(invalid());
        };
        // Before torch 0.4.1, a storage could be a view of another.
        let start = match *view {
            [] | [Item::None] => 0,
            [view] => match *self.items(view)? {
                [_key, Int(start @ 0..), _elements] => start,
                _ => return Err(invalid()),
            },
            _ => return Err(invalid()),
        };
        // Real keys are short numbers. A long one would be slow, since it is hashed for each tensor that uses it.
        if key.len() > 255 {
            return Err(invalid());
        }
        let nbytes = (elements as u64).saturating_mul(size.into());
        let start = (start as u64).saturating_mul(size.into());
        self.pickle.storages.push(Storage { key, dtype, elements: elements as u64, nbytes, start });
        Ok(Item::Storage(self.pickle.storages.len() - 1))
    }
}

/// Returns `items` if they can be alternating keys and values, and fails if their number is odd.
fn check_pairs(items: Vec<Item<'_>>) -> Parsed<Vec<Item<'_>>> {
    if items.len().is_multiple_of(2) { Ok(items) } else { Err(malformed("a key with no value")) }
}

/// Decodes a little-endian, two's complement integer. One of more than eight bytes is left as [`Item::Long`].
fn decode_long(bytes: &[u8]) -> Item<'_> {
    let mut wide = [if bytes.last().is_some_and(|&last| last >= 0x80) { 0xff } else { 0 }; 8];
    let Some(low) = wide.get_mut(..bytes.len()) else { return Item::Long(bytes) };
    low.copy_from_slice(bytes);
    Item::Int(i64::from_le_bytes(wide))
}
