//! Sorts a folder's files into families, and records why each was chosen or skipped.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::known::all;
use super::names::{self, Family, FileRole, Kind, Tier};
use super::{Choice, FileInfo, Folder, FolderListing, Index, Resolution, Resolved, SourceFacts, WeightFile};
use crate::base::error::{Error, ErrorCode, Warning};
use crate::base::text::{Size, abridged_list, rows, shown};
use crate::store::{self, Object};

/// The files that were found in one folder, grouped into families.
pub(super) struct FolderSurvey<'a> {
    pub(super) known: &'a SourceFacts,
    folder: String,
    /// Every file that was found, by its path from the folder.
    files: BTreeMap<String, Arc<Object>>,
    pub(super) subfolders: Vec<String>,
    pub(super) families: BTreeMap<Family, FamilyFiles>,
    /// Every GGUF family, including those whose files are still in pieces or being downloaded.
    ggufs: BTreeSet<Family>,
}

/// The names of a family's files.
#[derive(Default)]
pub(super) struct FamilyFiles {
    pub(super) index: Option<String>,
    pub(super) pieces: Vec<(FileRole, String)>,
}

/// The files chosen from a survey.
#[derive(Default)]
pub(super) struct WeightSet {
    pub(super) files: Vec<WeightFile>,
    pub(super) index: Option<(String, Arc<Index>)>,
    pub(super) warnings: Vec<Warning>,
    /// Why these files were chosen, where there is more to say than that their family won.
    pub(super) why: Option<String>,
    /// The names of the files that the option `extras` would have added.
    pub(super) skipped_extras: BTreeSet<String>,
}

impl<'a> FolderSurvey<'a> {
    /// A survey with no files in it yet.
    pub(super) fn empty(known: &'a SourceFacts, folder: &str) -> Self {
        Self {
            known,
            folder: folder.into(),
            files: BTreeMap::new(),
            subfolders: Vec::new(),
            families: BTreeMap::new(),
            ggufs: BTreeSet::new(),
        }
    }

    /// Surveys a folder by listing it or, if that cannot be done, by trying the usual names.
    ///
    /// It returns `None` if nothing shows that the folder exists.
    pub(super) fn of(known: &'a SourceFacts, folder: &str, choice: &Choice) -> Resolved<Option<Self>> {
        let mut survey = Self::empty(known, folder);
        match known.folder(folder)? {
            Folder::Absent(_) => return Ok(None),
            Folder::Listed(FolderListing { files, folders }) => {
                files.values().for_each(|file| survey.add(Arc::clone(file)));
                survey.subfolders = folders.iter().map(|path| survey.name_of(path).into()).collect();
                // An object store has no empty folders, so there an empty listing means that the prefix is wrong.
                return Ok(Some(survey).filter(|_| folder.is_empty() || files.len() + folders.len() > 0));
            }
            Folder::Unlistable(_) => {
                survey.probe(&[choice.variant.as_deref()])?;
                // Look for other variants: a lone one is loaded, and the error for an absent one names those that
                // exist.
                if !survey.files.is_empty() && survey.families.is_empty() {
                    survey.probe(&[None, Some("fp16"), Some("bf16")])?;
                }
            }
        }
        Ok(Some(survey).filter(|survey| !survey.files.is_empty()))
    }

    /// Adds whichever of the usual file names exist for these variants.
    fn probe(&mut self, variants: &[Option<&str>]) -> Resolved<()> {
        let names: BTreeSet<_> = variants.iter().flat_map(|variant| names::usual(*variant)).collect();
        let found = all(names.iter().map(|name| self.known.file(&self.path_of(name))))?;
        found.into_iter().flatten().for_each(|file| self.add(file));
        Ok(())
    }

    /// `Some` if the folder could not be listed, so that only the usual names were tried. It holds the store's denial,
    /// if any.
    pub(super) fn unlisted(&self) -> Option<Option<&Error>> {
        match self.known.folder(&self.folder) {
            Ok(Folder::Unlistable(refusal)) => Some(refusal.as_ref()),
            _ => None,
        }
    }

    pub(super) fn add(&mut self, file: Arc<Object>) {
        let name = self.name_of(&file.path).to_owned();
        if self.files.contains_key(&name) {
            return;
        }
        match names::classify(&name) {
            Kind::Weights(weights) => {
                self.families.entry(weights.family).or_default().pieces.push((weights.role, name.clone()))
            }
            Kind::Index(family) => self.families.entry(family).or_default().index = Some(name.clone()),
            Kind::Partial | Kind::Cut | Kind::Other(_) => {}
        }
        self.ggufs.extend(names::gguf_family(&name));
        self.files.insert(name, file);
    }

    /// Whether the family is a draft, for speculative decoding, of some GGUF model in the survey.
    pub(super) fn is_draft(&self, family: &Family) -> bool {
        family.has_draft_mark() && self.ggufs.iter().any(|model| family.is_draft_of(model))
    }

    /// Turns a path in the store into a path from the folder. [`Self::path_of`] does the reverse.
    pub(super) fn name_of<'p>(&self, path: &'p str) -> &'p str {
        path[self.folder.len()..].trim_start_matches('/')
    }

    pub(super) fn path_of(&self, name: &str) -> String {
        store::join(&self.folder, name)
    }

    pub(super) fn url(&self, name: &str) -> String {
        self.known.url(&self.path_of(name))
    }

    pub(super) fn file(&self, name: &str) -> Option<&Arc<Object>> {
        self.files.get(name)
    }

    /// Looks files up at the source, since the survey may not have come across them.
    pub(super) fn find(&self, names: &[String]) -> Resolved<Vec<Option<Arc<Object>>>> {
        match names {
            [name] => Ok(vec![self.known.file(&self.path_of(name))?]),
            _ => self.known.files(&names.iter().map(|name| self.path_of(name)).collect::<Vec<_>>()),
        }
    }

    /// Builds an error whose message ends with a list of the folder's contents.
    ///
    /// If an unfinished download or a file in pieces may be the cause, the hint says so.
    pub(super) fn error(&self, code: ErrorCode, message: String, hint: impl AsRef<str>) -> Error {
        let mut files: Vec<_> =
            self.files.iter().map(|(name, file)| (names::classify(name), name, file.size)).collect();
        files.sort_by_key(|(kind, ..)| matches!(kind, Kind::Other(_)));
        let partial = abridged_list(self.files.keys().filter(|name| names::is_unfinished_weights(name)));
        let cut: Vec<_> = files.iter().filter(|file| matches!(file.0, Kind::Cut)).map(|file| file.1.as_str()).collect();
        let listed = files.iter().map(|(kind, name, size)| {
            let what = match kind {
                Kind::Weights(weights) => weights.family.format.name(),
                other => reason(other, None),
            };
            format!("{}  {}  ({what})", shown(name), Size(*size))
        });
        let listed = rows(listed.chain(self.subfolders.iter().map(|name| format!("{}/", shown(name)))));
        let message = if listed.is_empty() { message } else { format!("{message}\nthe folder holds:{listed}") };
        match code {
            ErrorCode::NoWeights | ErrorCode::MissingShards if !partial.is_empty() => Error::new(
                code,
                message,
                format!("a download has not finished ({partial}); wait for it, or run it again"),
            ),
            ErrorCode::NoWeights if !cut.is_empty() => {
                let joined = join_hint(cut.iter().copied().find_map(names::whole_of).unwrap_or_default());
                let hint = if self.families.is_empty() { joined } else { format!("{joined}; or {}", hint.as_ref()) };
                Error::new(code, message, hint)
            }
            _ => Error::new(code, message, hint),
        }
    }

    /// Builds the resolution, with `set` as chosen and every other file as skipped.
    ///
    /// `why` is the reason for the choice, unless the set has its own.
    pub(super) fn conclude(&self, set: WeightSet, why: &str, is_conclusive: bool) -> Resolution {
        let why = set.why.as_deref().unwrap_or(why);
        let chosen = set.files.iter().map(|file| {
            let reason = if file.extra { "an extra, as asked" } else { why };
            FileInfo { name: file.name.clone(), size: file.object.size, chosen: true, reason: reason.into() }
        });
        let mut files: Vec<_> = chosen.collect();
        let taken: HashSet<_> = set.files.iter().map(|file| file.name.as_str()).collect();
        let family = set.files.first().and_then(|file| match names::parse(&file.name) {
            Kind::Weights(weights) => Some(weights.family),
            _ => None,
        });
        for (name, file) in self.files.iter().filter(|(name, _)| !taken.contains(name.as_str())) {
            let reason = match &set.index {
                Some((index, _)) if index == name => "the index of the chosen files",
                _ if set.skipped_extras.contains(name) => "an extra, which `extras` would load",
                _ => reason(&names::classify(name), family.as_ref()),
            };
            files.push(FileInfo { name: name.clone(), size: file.size, chosen: false, reason: reason.into() });
        }
        let entered: HashSet<_> = taken.iter().filter_map(|name| Some(name.split_once('/')?.0)).collect();
        for name in self.subfolders.iter().filter(|name| !entered.contains(name.as_str())) {
            files.push(FileInfo { name: format!("{name}/"), size: 0, chosen: false, reason: "a subfolder".into() });
        }
        let WeightSet { files: chosen, index, warnings, .. } = set;
        let is_conclusive = is_conclusive && warnings.is_empty();
        Resolution { url: self.url(""), chosen, index, files, warnings, is_conclusive, ..Resolution::default() }
    }
}

/// A hint that tells the user how to join the parts of the file `whole`.
pub(super) fn join_hint(whole: &str) -> String {
    let name = shown(store::split(whole).1).replace('\'', r"'\''");
    format!("join the parts in order, as `cat '{name}'?* > joined && mv joined '{name}'` does, and load the result")
}

/// Why a file of this kind is skipped, given the family that was `chosen`, if any.
fn reason(kind: &Kind, chosen: Option<&Family>) -> &'static str {
    match (kind, chosen) {
        (Kind::Other(reason), _) => reason,
        (Kind::Partial, _) => "a partial download",
        (Kind::Cut, _) => "a part of a file that was cut in pieces",
        (Kind::Weights(weights), Some(chosen)) if weights.family.is_draft_of(chosen) => names::DRAFT,
        (Kind::Index(_), None) => "an index",
        (Kind::Index(_), Some(_)) => "an index of other files",
        (Kind::Weights(weights), _) if weights.family.tier() == Tier::Adapter => "an adapter",
        (Kind::Weights(weights), Some(chosen)) if weights.family.format != chosen.format => "weights in another format",
        (Kind::Weights(weights), Some(chosen)) if weights.family.variant_name() != chosen.variant_name() => {
            "another variant"
        }
        (Kind::Weights(weights), Some(chosen)) if weights.family == *chosen => match weights.role {
            FileRole::Rank { .. } => "saved for another rank",
            _ => "left from another save",
        },
        (Kind::Weights(weights), _) if weights.family.tier() == Tier::Consolidated => "a consolidated copy",
        (Kind::Weights(_), _) => "another set of weights",
    }
}
