//! Joins the chosen files' tables into one list of tensors, letting the index decide between copies.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::index::bad_index;
use super::{FileInfo, Index, Resolution};
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::limits;
use crate::base::memory::headroom;
use crate::base::text::{count, rows, shown, some_of};
use crate::format::value::Value;
use crate::format::{Table, check_splits};
use crate::request::tensor::{FileTable, TensorInfo};

pub(crate) struct Catalog {
    /// In file order.
    pub(crate) tensors: Vec<TensorInfo>,
    pub(crate) files: Vec<FileInfo>,
    pub(crate) metadata: BTreeMap<String, Value>,
    pub(crate) warnings: Vec<Warning>,
    /// Whether no further files in the source could have changed the choice.
    pub(crate) unrivalled: bool,
}

impl Catalog {
    /// `tables` has one table for each chosen file.
    pub(crate) fn assemble(resolution: Resolution, tables: Vec<Table>) -> Result<Self> {
        let Resolution { url, chosen, index, files, mut warnings, untied, unrivalled } = resolution;
        let total: usize = tables.iter().map(|table| table.entries.len()).sum();
        if total > limits::TENSORS {
            let message = format!("{url} has {total} tensors, which is past the limit of {}", limits::TENSORS);
            return Err(Error::new(ErrorCode::TooLarge, message, "load its files one at a time"));
        }
        headroom::check_each(total, 256).map_err(|error| error.map_message(|what| format!("{url} {what}")))?;
        check_splits(&url, &chosen.iter().map(|file| &*file.name).zip(&tables).collect::<Vec<_>>())?;
        let index = index.as_ref().map(|(name, index)| (name.as_str(), &**index));
        let mut metadata = BTreeMap::new();
        let mut tensors = Vec::with_capacity(total);
        let mut unindexed = Vec::new();
        let mut in_place = 0;
        let mut elsewhere = false;
        for (file, table) in chosen.into_iter().zip(tables) {
            if !table.left_out.is_empty() {
                let (file, keys) = (shown(&file.name), some_of(&table.left_out));
                let message =
                    format!("{file} in {url} has tensors outside its state dict, which are not loaded: {keys}");
                warnings.push(Warning::new("skipped_tensors", message));
            }
            if !table.unbuilt.is_empty() {
                let (file, objects) = (shown(&file.name), some_of(&table.unbuilt));
                let message = format!("{file} in {url} has objects beside its tensors, which are skipped: {objects}");
                warnings.push(Warning::new("skipped_objects", message));
            }
            for (key, value) in table.metadata {
                metadata.entry(key).or_insert(value);
            }
            let table = Arc::new(FileTable { name: file.name, object: file.object, entries: table.entries });
            for tensor in TensorInfo::all_in(&table) {
                match index.and_then(|(_, index)| Some(&index.files[*index.tensors.get(tensor.name())?])) {
                    Some(home) if home == tensor.file() => in_place += 1,
                    Some(_) => elsewhere = true,
                    None => unindexed.push((tensors.len(), file.extra)),
                }
                tensors.push(tensor);
            }
        }
        unique(&url, unindexed.iter().map(|&(position, _)| &tensors[position]))?;

        if let Some((name, index)) = index {
            let strays: Vec<_> =
                unindexed.iter().filter(|(_, extra)| !extra).map(|&(at, _)| tensors[at].name()).collect();
            if !strays.is_empty() {
                let message =
                    format!("{} in {url} does not name {}, which is loaded anyway", shown(name), some_of(strays));
                warnings.push(Warning::new("unindexed_tensor", message));
            }
            if in_place < index.tensors.len() || elsewhere {
                let place = format!("{} in {url}", shown(name));
                warnings.extend(settle(&mut tensors, index, &place, untied)?);
            }
        }
        Ok(Self { tensors, files, metadata, warnings, unrivalled })
    }
}

/// Fails if two of these tensors share a name.
fn unique<'a>(url: &str, tensors: impl Iterator<Item = &'a TensorInfo>) -> Result<()> {
    let mut files = HashMap::new();
    let twice = tensors.filter_map(|tensor| {
        let first = files.insert(tensor.name(), tensor.file())?;
        Some(format!("`{}` is in {} and {}", shown(tensor.name()), shown(first), shown(tensor.file())))
    });
    let twice: Vec<_> = twice.collect();
    if twice.is_empty() {
        return Ok(());
    }
    let message = format!(
        "{url} stores {} twice, and nothing says which copy counts{}",
        count(twice.len(), "tensor"),
        rows(twice)
    );
    Err(Error::new(
        ErrorCode::DuplicateTensor,
        message,
        "the files probably come from different saves; save the model again",
    ))
}

/// Drops stale copies, and accounts for each tensor that is not where the index says.
fn settle(tensors: &mut Vec<TensorInfo>, index: &Index, place: &str, untied: bool) -> Result<Option<Warning>> {
    let home = |name: &str| index.tensors.get(name).map(|&file| index.files[file].as_str());
    // For each indexed name: whether its own file has it, and how many copies there are.
    let mut copies: HashMap<&str, (bool, usize)> =
        index.tensors.keys().map(|name| (name.as_str(), (false, 0))).collect();
    for tensor in tensors.iter() {
        if let Some((at_home, count)) = copies.get_mut(tensor.name()) {
            (*at_home, *count) = (*at_home || home(tensor.name()) == Some(tensor.file()), *count + 1);
        }
    }
    tensors.retain(|tensor| {
        copies.get(tensor.name()).is_none_or(|(at_home, _)| !at_home || home(tensor.name()) == Some(tensor.file()))
    });

    let mut astray: Vec<_> =
        copies.into_iter().filter(|(_, (at_home, _))| !at_home).map(|(name, (_, count))| (name, count)).collect();
    astray.sort_unstable();
    // safetensors cannot store one tensor under two names, so savers drop a tied head and may forget the index.
    let is_harmless =
        |(name, copies): &&(&str, usize)| *copies == 1 || (*copies == 0 && *name == "lm_head.weight" && !untied);
    let describe = |(name, copies): &(&str, usize)| {
        let found = match copies {
            0 => "no other file".into(),
            _ => count(*copies, "other file"),
        };
        format!("`{}` is not in {}, and is in {found}", shown(name), shown(home(name).unwrap_or_default()))
    };
    let (harmless, lost): (Vec<_>, Vec<_>) = astray.iter().partition(is_harmless);
    if !lost.is_empty() {
        return Err(bad_index(format!("{place} disagrees with its files{}", rows(lost.into_iter().map(describe)))));
    }
    let message = format!("{place} is out of date{}", rows(harmless.iter().copied().map(describe)));
    Ok((!harmless.is_empty()).then(|| Warning::new("stale_index", message)))
}
