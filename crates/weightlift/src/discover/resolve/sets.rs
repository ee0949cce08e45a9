//! Finds the one complete set of files in a family.
//!
//! A *family* is the files that are saves of the same weights in one format, such as `model.safetensors`,
//! `model-00001-of-00002.safetensors` and `model.safetensors.index.json`.
//!
//! Nothing here does I/O. A `Resolved` error is either a failure or a request for more facts about the source, after
//! which the caller runs the whole resolution again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::names::{self, Family, FileRole, Kind, Tier};
use super::survey::{FamilyFiles, FolderSurvey, WeightSet};
use super::{Choice, Resolved, Unresolved, WeightFile};
use crate::base::error::{Error, ErrorCode, Warning};
use crate::base::text::{abridged_list, count, shown};
use crate::format::Format;
use crate::store::Object;

/// No real GGUF set has more splits, since its count is stored in 16 bits.
const MAX_SPLITS: u32 = u16::MAX as u32;

/// Describes a weight file. Its format comes from its name, or else is `default_format`.
pub(super) fn weight_file(name: &str, object: &Arc<Object>, default_format: Option<Format>) -> WeightFile {
    let format = match names::parse(name) {
        Kind::Weights(weights) => Some(weights.family.format),
        _ => default_format,
    };
    WeightFile { name: name.into(), object: Arc::clone(object), format, extra: false }
}

/// The set that the existing file `name` selects: all files of an index, all splits of a GGUF, or else the file itself.
pub(super) fn named(survey: &FolderSurvey<'_>, name: &str, format: Option<Format>) -> Resolved<WeightSet> {
    let object = survey.file(name).expect("the caller found the file");
    match names::parse(name) {
        Kind::Index(family) => indexed(survey, name, family.format)?
            .map_err(|absent| missing_files_error(survey, name, &absent, absent.len())),
        Kind::Weights(names::ParsedName {
            family: Family { format: Format::Gguf, .. },
            role: FileRole::Shard { count, .. },
        }) if (1..=MAX_SPLITS).contains(&count) => {
            let splits: Vec<_> = (1..=count).map(|number| names::sibling(name, number)).collect();
            let files = gather(survey, name, &splits, Format::Gguf)?
                .map_err(|absent| missing_files_error(survey, name, &absent, absent.len()))?;
            Ok(WeightSet { files, ..WeightSet::default() })
        }
        _ => Ok(WeightSet { files: vec![weight_file(name, object, format)], ..WeightSet::default() }),
    }
}

/// Looks up the files `names`, which the file `listed_by` requires.
///
/// It fails if only some of them are absent. If all are, the inner `Err` holds their names, for the caller to decide.
fn gather(
    survey: &FolderSurvey<'_>,
    listed_by: &str,
    names: &[String],
    format: Format,
) -> Resolved<Result<Vec<WeightFile>, Vec<String>>> {
    let mut files = Vec::new();
    let mut absent = Vec::new();
    for (name, found) in names.iter().zip(survey.find(names)?) {
        match found {
            Some(object) => files.push(weight_file(name, &object, Some(format))),
            None => absent.push(name.clone()),
        }
    }
    match (files.is_empty(), absent.is_empty()) {
        (_, true) => Ok(Ok(files)),
        (true, false) => Ok(Err(absent)),
        (false, false) => Err(missing_files_error(survey, listed_by, &absent, names.len())),
    }
}

/// The error for the `absent` files among the `total` that the file `listed_by` requires.
fn missing_files_error(survey: &FolderSurvey<'_>, listed_by: &str, absent: &[String], total: usize) -> Unresolved {
    let denied = absent.iter().any(|name| survey.known.was_denied(&survey.path_of(name)));
    let message = format!(
        "{} calls for {}, and lacks {}{}",
        survey.url(listed_by),
        count(total, "file"),
        abridged_list(absent),
        if denied { " (or access is denied, which this store does not tell apart)" } else { "" },
    );
    survey
        .error(
            ErrorCode::MissingShards,
            message,
            "a download or upload was probably interrupted; copy the missing files",
        )
        .into()
}

/// The set that the index `name` lists. If none of its files exists, the inner `Err` holds their names.
fn indexed(survey: &FolderSurvey<'_>, name: &str, format: Format) -> Resolved<Result<WeightSet, Vec<String>>> {
    let index = survey.known.index(survey.file(name).expect("the survey found the index"))??;
    let mut names = index.files.clone();
    names.sort();
    let why = Some(format!("named by {}", shown(name)));
    Ok(gather(survey, name, &names, format)?.map(|files| WeightSet {
        files,
        index: Some((name.into(), index)),
        why,
        ..WeightSet::default()
    }))
}

/// The set to load from a family that has been chosen.
pub(super) fn of_family(survey: &FolderSurvey<'_>, family: &Family, choice: &Choice) -> Resolved<WeightSet> {
    let members = &survey.families[family];
    let Some(index) = members.index.as_deref().filter(|_| !matches_world_size(members, choice)) else {
        return unindexed(survey, family, choice);
    };
    let absent = match indexed(survey, index, family.format)? {
        Ok(set) => return reject_competing_file(survey, set, index, members),
        Err(absent) => absent,
    };

    // An index none of whose files exist is left from an earlier save. The fallback must have the same tensor names, so
    // it is either the family's other files or the same weights in PyTorch's format.
    let if_complete = |found: Resolved<WeightSet>| match found {
        Err(Unresolved::Fail(error)) if error.code() == ErrorCode::MissingShards => None,
        found => Some(found),
    };
    let own = (!members.pieces.is_empty()).then(|| unindexed(survey, family, choice)).and_then(if_complete);
    let twin = family.pytorch_twin().filter(|twin| survey.families.contains_key(twin) && choice.allows(twin));
    let fallback = own.or_else(|| if_complete(of_family(survey, &twin?, choice)));
    let mut set = fallback.ok_or_else(|| orphaned_index_error(survey, family, index, &absent))??;
    let used = abridged_list(set.files.iter().map(|file| &file.name));
    let message =
        format!("none of the files that {} names exists, so it is ignored; loading {used}", survey.url(index));
    // This replaces the fallback's warning that there is no index, which would contradict it.
    set.warnings = vec![Warning::new("stale_index", message)];
    Ok(set)
}

/// The error for an index none of whose files exist.
///
/// Conversions to another format or variant often keep the original's index, so the hint mentions any other weights.
fn orphaned_index_error(survey: &FolderSurvey<'_>, family: &Family, index: &str, absent: &[String]) -> Unresolved {
    let has_others = survey.families.iter().any(|(other, members)| other != family && !members.pieces.is_empty());
    match missing_files_error(survey, index, absent, absent.len()) {
        Unresolved::Fail(error) if has_others => {
            let hint = format!("{}; or choose other weights with `format` or `variant`", error.hint());
            error.with_hint(hint).into()
        }
        unresolved => unresolved,
    }
}

/// Returns the indexed `set`, unless the family also has a single file that the index does not list.
///
/// transformers would load the single file and vLLM the index's shards, so neither choice is safe.
fn reject_competing_file(
    survey: &FolderSurvey<'_>,
    set: WeightSet,
    index: &str,
    members: &FamilyFiles,
) -> Resolved<WeightSet> {
    let competes = |(role, name): &&(FileRole, String)| {
        *role == FileRole::Whole && set.files.iter().all(|file| file.name != *name)
    };
    let Some((_, single)) = members.pieces.iter().find(competes) else { return Ok(set) };
    let message =
        format!("{} holds both {} and the complete shards of {}", survey.url(""), shown(single), shown(index));
    Err(survey
        .error(ErrorCode::Ambiguous, message, "give the one that you mean as the source, or remove the older")
        .into())
}

/// The names of the family's per-rank files, by rank and then by part.
fn ranks(members: &FamilyFiles) -> BTreeMap<u32, BTreeMap<u32, &str>> {
    let mut ranks: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
    for (role, name) in &members.pieces {
        if let FileRole::Rank { rank, part } = role {
            ranks.entry(*rank).or_default().insert(*part, name.as_str());
        }
    }
    ranks
}

/// Whether the family was saved for as many ranks as the caller's job has.
fn matches_world_size(members: &FamilyFiles, choice: &Choice) -> bool {
    choice.shard.as_ref().is_some_and(|shard| ranks(members).len() == shard.world_size() as usize)
}

/// The shards of a family whose names have the same `-of-N`.
struct NumberedShards<'a> {
    /// The `N` in their names.
    count: u32,
    /// Each shard's number and name.
    shards: Vec<(u32, &'a str)>,
}

impl<'a> NumberedShards<'a> {
    /// One file name for each save among the shards, which must be sorted.
    ///
    /// There are several saves if one number is spelt in several ways, as in `-1-of-2` and `-00001-of-00002`.
    fn saves(&self) -> Vec<&'a str> {
        let longest_run = self.shards.chunk_by(|a, b| a.0 == b.0).rev().max_by_key(|same| same.len());
        longest_run.unwrap_or_default().iter().map(|(_, name)| *name).collect()
    }

    /// The names of the first 1,000 absent shards. The count comes from a file's name, so it may be huge.
    fn absent(&self) -> Vec<String> {
        let present: BTreeSet<_> = self.shards.iter().map(|(number, _)| *number).collect();
        let absent = (1..=self.count).filter(|number| !present.contains(number)).take(1000);
        absent.map(|number| names::sibling(self.shards[0].1, number)).collect()
    }
}

/// Chooses a set by file names alone: one rank's files, a single file, or a complete series of numbered shards.
fn unindexed(survey: &FolderSurvey<'_>, family: &Family, choice: &Choice) -> Resolved<WeightSet> {
    let members = &survey.families[family];
    let set_of = |names: Vec<&str>| {
        let files = names.into_iter().filter_map(|name| Some(weight_file(name, survey.file(name)?, None))).collect();
        WeightSet { files, ..WeightSet::default() }
    };
    let mut singles = Vec::new();
    let mut numbered = BTreeMap::new();
    for (role, name) in &members.pieces {
        match *role {
            FileRole::Whole => singles.push(name.as_str()),
            FileRole::Shard { count, number } => {
                numbered
                    .entry(count)
                    .or_insert(NumberedShards { count, shards: Vec::new() })
                    .shards
                    .push((number, name));
            }
            FileRole::Rank { .. } => {}
        }
    }
    if matches_world_size(members, choice) || (singles.is_empty() && numbered.is_empty()) {
        return of_rank(survey, &ranks(members), choice).map(set_of);
    }
    if !singles.is_empty() {
        numbered.retain(|_, group| group.absent().is_empty());
    }
    // Where a standard name comes with several extensions, transformers and diffusers read only the `.bin`.
    if family.tier() == Tier::StandardPytorch && singles.iter().any(|name| name.ends_with(".bin")) {
        singles.retain(|name| name.ends_with(".bin"));
    }
    numbered.values_mut().for_each(|group| group.shards.sort_unstable());
    let saves: Vec<_> = singles.iter().copied().chain(numbered.values().flat_map(NumberedShards::saves)).collect();
    if saves.len() > 1 {
        let message =
            format!("{} holds several saves and no index to choose by: {}", survey.url(""), abridged_list(saves));
        return Err(survey.error(ErrorCode::Ambiguous, message, "remove the older files").into());
    }
    let Some((_, group)) = numbered.pop_first() else { return Ok(set_of(singles)) };
    let absent = group.absent();
    if !absent.is_empty() {
        return Err(missing_files_error(survey, group.shards[0].1, &absent, group.count as usize));
    }
    let mut set = set_of(group.shards.iter().map(|(_, name)| *name).collect());
    if family.format != Format::Gguf {
        let message =
            format!("{} has no index, so all {} of the set are loaded", survey.url(""), count(set.files.len(), "file"));
        set.warnings.push(Warning::new("no_index", message));
    }
    Ok(set)
}

/// The names of the files for the caller's rank. It fails unless the caller's world size is the one that was saved.
fn of_rank<'a>(
    survey: &FolderSurvey<'_>,
    ranks: &BTreeMap<u32, BTreeMap<u32, &'a str>>,
    choice: &Choice,
) -> Result<Vec<&'a str>, Unresolved> {
    let world_size = ranks.last_key_value().map_or(0, |(rank, _)| u64::from(*rank) + 1);
    let Some(shard) = choice.shard.as_ref().filter(|shard| u64::from(shard.world_size()) == world_size) else {
        let message = format!("{} holds files saved for each of {world_size} ranks", survey.url(""));
        let hint = match choice.shard.as_ref().map(|shard| shard.world_size()) {
            None => format!("say which to load with `shard`, whose world size must be {world_size}"),
            Some(given) => format!("`shard` has a world size of {given}, and it must be {world_size} for these files"),
        };
        return Err(survey.error(ErrorCode::Ambiguous, message, hint).into());
    };
    let lacks = |what: String| -> Error {
        survey.error(ErrorCode::MissingShards, format!("{} lacks {what}", survey.url("")), "copy the missing files")
    };
    let parts = ranks.get(&shard.rank()).ok_or_else(|| lacks(format!("the files of rank {}", shard.rank())))?;
    // Every rank saves the same number of parts.
    let last = ranks.values().filter_map(|parts| parts.keys().last()).max().copied().unwrap_or(0);
    match (0..=last).find(|part| !parts.contains_key(part)) {
        Some(part) => Err(lacks(format!("part {part} of rank {}", shard.rank())).into()),
        None => Ok(parts.values().copied().collect()),
    }
}
