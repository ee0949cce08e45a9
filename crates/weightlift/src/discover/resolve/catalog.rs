//! Joins the chosen files' tables into one list of tensors. Where several files hold a tensor, the index picks one.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::index::bad_index;
use super::{FileInfo, Index, Resolution};
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::limits;
use crate::base::memory::headroom;
use crate::base::text::{abridged_list, count, rows, shown};
use crate::format::value::Value;
use crate::format::{Table, check_splits};
use crate::request::tensor::{FileTable, TensorInfo};

/// What a checkpoint holds, according to its headers and its index.
pub(crate) struct Catalog {
    /// Every tensor, in file order.
    pub(crate) tensors: Vec<TensorInfo>,
    /// Every file that was considered, chosen or not.
    pub(crate) files: Vec<FileInfo>,
    pub(crate) metadata: BTreeMap<String, Value>,
    pub(crate) warnings: Vec<Warning>,
    /// Whether the same files would be chosen whatever other files the source had.
    pub(crate) is_conclusive: bool,
}

impl Catalog {
    /// Builds the catalog, and checks the tensors against the index. `tables` has one table for each chosen file.
    pub(crate) fn assemble(resolution: Resolution, tables: Vec<Table>) -> Result<Self> {
        let Resolution { url, chosen, index, files, mut warnings, has_untied_head, is_conclusive, parts, .. } =
            resolution;
        if !parts.is_empty() {
            return Self::of_components(parts, tables, warnings);
        }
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
        let mut matching_index = 0;
        let mut any_misplaced = false;
        for (file, table) in chosen.into_iter().zip(tables) {
            if !table.left_out.is_empty() {
                let file = shown(&file.name);
                let keys = abridged_list(&table.left_out);
                let message =
                    format!("{file} in {url} has tensors outside its state dict, which are not loaded: {keys}");
                warnings.push(Warning::new("skipped_tensors", message));
            }
            if !table.unbuilt.is_empty() {
                let file = shown(&file.name);
                let objects = abridged_list(&table.unbuilt);
                let message = format!("{file} in {url} has objects beside its tensors, which are skipped: {objects}");
                warnings.push(Warning::new("skipped_objects", message));
            }
            for (key, value) in table.metadata {
                metadata.entry(key).or_insert(value);
            }
            let table = Arc::new(FileTable { name: file.name, object: file.object, entries: table.entries });
            for tensor in TensorInfo::all_in(&table) {
                match index.and_then(|(_, index)| Some(&index.files[*index.tensors.get(tensor.name())?])) {
                    Some(indexed_file) if indexed_file == tensor.file() => matching_index += 1,
                    Some(_) => any_misplaced = true,
                    None => unindexed.push((tensors.len(), file.extra)),
                }
                tensors.push(tensor);
            }
        }
        check_unique_names(&url, unindexed.iter().map(|&(position, _)| &tensors[position]))?;

        if let Some((name, index)) = index {
            let unindexed_names: Vec<_> =
                unindexed.iter().filter(|(_, extra)| !extra).map(|&(at, _)| tensors[at].name()).collect();
            if !unindexed_names.is_empty() {
                let message = format!(
                    "{} in {url} does not name {}, which is loaded anyway",
                    shown(name),
                    abridged_list(unindexed_names)
                );
                warnings.push(Warning::new("unindexed_tensor", message));
            }
            if matching_index < index.tensors.len() || any_misplaced {
                let index_label = format!("{} in {url}", shown(name));
                warnings.extend(reconcile_with_index(&mut tensors, index, &index_label, has_untied_head)?);
            }
        }
        Ok(Self { tensors, files, metadata, warnings, is_conclusive })
    }

    /// Checks each component by itself, and lists the tensors of all. Two components may use the same name.
    fn of_components(parts: Vec<Resolution>, tables: Vec<Table>, warnings: Vec<Warning>) -> Result<Self> {
        let mut whole =
            Self { tensors: Vec::new(), files: Vec::new(), metadata: BTreeMap::new(), warnings, is_conclusive: false };
        let mut tables = tables.into_iter();
        for part in parts {
            let own_tables = tables.by_ref().take(part.chosen.len()).collect();
            let Self { tensors, files, warnings, .. } = Self::assemble(part, own_tables)?;
            whole.tensors.extend(tensors);
            whole.files.extend(files);
            whole.warnings.extend(warnings);
        }
        Ok(whole)
    }
}

/// Fails if two of these tensors share a name.
fn check_unique_names<'a>(url: &str, tensors: impl Iterator<Item = &'a TensorInfo>) -> Result<()> {
    let mut files = HashMap::new();
    let duplicates = tensors.filter_map(|tensor| {
        let first = files.insert(tensor.name(), tensor.file())?;
        Some(format!("`{}` is in {} and {}", shown(tensor.name()), shown(first), shown(tensor.file())))
    });
    let duplicates: Vec<_> = duplicates.collect();
    if duplicates.is_empty() {
        return Ok(());
    }
    let message = format!(
        "{url} stores {} twice, and nothing says which copy counts{}",
        count(duplicates.len(), "tensor"),
        rows(duplicates)
    );
    Err(Error::new(
        ErrorCode::DuplicateTensor,
        message,
        "the files probably come from different saves; save the model again",
    ))
}

/// Drops stale copies of tensors that are also in the file that the index names, and reports those that are not there.
///
/// Such a tensor gives a warning if exactly one other file has it, or if it is a tied `lm_head.weight` that no file
/// has. Otherwise it is an error. `index_label` names the index in messages.
fn reconcile_with_index(
    tensors: &mut Vec<TensorInfo>,
    index: &Index,
    index_label: &str,
    has_untied_head: bool,
) -> Result<Option<Warning>> {
    let indexed_file = |name: &str| index.tensors.get(name).map(|&file| index.files[file].as_str());
    // For each tensor in the index: whether the file that the index names has it, and how many copies there are.
    let mut copies: HashMap<&str, (bool, usize)> =
        index.tensors.keys().map(|name| (name.as_str(), (false, 0))).collect();
    for tensor in tensors.iter() {
        if let Some((in_indexed_file, count)) = copies.get_mut(tensor.name()) {
            *in_indexed_file |= indexed_file(tensor.name()) == Some(tensor.file());
            *count += 1;
        }
    }
    tensors.retain(|tensor| {
        copies
            .get(tensor.name())
            .is_none_or(|(in_indexed_file, _)| !in_indexed_file || indexed_file(tensor.name()) == Some(tensor.file()))
    });

    let mut misplaced: Vec<_> = copies
        .into_iter()
        .filter(|(_, (in_indexed_file, _))| !in_indexed_file)
        .map(|(name, (_, count))| (name, count))
        .collect();
    misplaced.sort_unstable();
    // safetensors cannot store one tensor under two names, so savers drop a tied head, but may leave it in the index.
    let is_harmless = |(name, copies): &&(&str, usize)| {
        *copies == 1 || (*copies == 0 && *name == "lm_head.weight" && !has_untied_head)
    };
    let describe = |(name, copies): &(&str, usize)| {
        let found = match copies {
            0 => "no other file".into(),
            _ => count(*copies, "other file"),
        };
        format!("`{}` is not in {}, and is in {found}", shown(name), shown(indexed_file(name).unwrap_or_default()))
    };
    let (harmless, unresolved): (Vec<_>, Vec<_>) = misplaced.iter().partition(is_harmless);
    if !unresolved.is_empty() {
        return Err(bad_index(format!(
            "{index_label} disagrees with its files{}",
            rows(unresolved.into_iter().map(describe))
        )));
    }
    let message = format!("{index_label} is out of date{}", rows(harmless.iter().copied().map(describe)));
    Ok((!harmless.is_empty()).then(|| Warning::new("stale_index", message)))
}
