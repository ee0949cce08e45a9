//! Chooses among the families in a folder.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::index::{Config, bad_index};
use super::known::{UNLISTED, all};
use super::names::{self, Family, Kind, Tier, VariantMatch};
use super::survey::{FolderSurvey, WeightSet};
use super::trainers::{self, TrainerLayout};
use super::{Choice, Folder, FolderListing, Need, Resolution, Resolved, Unresolved, sets};
use crate::base::error::{Error, ErrorCode, Warning};
use crate::base::text::{Size, abridged_list, rows, shown};
use crate::format::Format;
use crate::store::{self, normalize_relative_path};

/// How many subfolders are searched for GGUF files, or for something to suggest.
const MAX_SUBFOLDERS: usize = 256;

/// Chooses the weight files in a surveyed folder: those that config.json names, or else those of the best family.
pub(super) fn resolve(mut survey: FolderSurvey<'_>, choice: &Choice) -> Resolved<Resolution> {
    prefetch(&survey, choice)?;
    let config = read_config(&survey, "config.json")?;
    let configured = config.transformers_weights.as_deref().filter(|name| match names::parse(name) {
        Kind::Weights(names::ParsedName { family, .. }) | Kind::Index(family) => choice.allows(&family),
        _ => choice.variant.is_none() && choice.format.is_none(),
    });
    let (mut set, why, is_conclusive) = match configured {
        Some(written) => (configured_set(&mut survey, written)?, "named by config.json", true),
        None => {
            let family = choose(&mut survey, choice)?;
            let mut set = sets::of_family(&survey, &family, choice)?;
            set.warnings.extend(unexpected_choice_warning(&survey, &family, choice)?);
            let is_exact = choice.match_variant(&family).is_some_and(|fit| fit < VariantMatch::Partial);
            let as_asked = choice.mistral || (family.format == Format::Gguf && is_exact);
            let first_of_its_format = family.tier() == Tier::StandardPytorch && choice.format.is_some();
            let why = if family.tier() < Tier::Adapter {
                "preferred to any other weights here"
            } else {
                "the only set that fits"
            };
            (set, why, family.tier() == Tier::Standard || as_asked || first_of_its_format)
        }
    };
    add_extras(&survey, &mut set, choice)?;
    let resolution = survey.conclude(set, why, is_conclusive && !choice.extras);
    Ok(Resolution { has_untied_head: config.tie_word_embeddings == false, ..resolution })
}

/// The families with the best precedence among those that the options allow. More than one means a tie.
fn best_families<'s>(survey: &'s FolderSurvey<'_>, choice: &Choice) -> Vec<&'s Family> {
    // An adapter is no substitute for a model that lacks the format or variant asked for.
    let has_model = survey.families.keys().any(|family| family.tier() < Tier::Adapter);
    let is_superseded = |adapter: &Family| {
        let safetensors = Family { format: Format::Safetensors, ..adapter.clone() };
        has_model
            || (safetensors != *adapter && survey.families.contains_key(&safetensors) && choice.allows(&safetensors))
    };
    let competes = |family: &&Family| {
        choice.allows(family) && !survey.is_draft(family) && !(family.tier() == Tier::Adapter && is_superseded(family))
    };
    let allowed = || survey.families.keys().filter(competes);
    let has_adapter_config = survey.file("adapter_config.json").is_some();
    let precedence = |family: &Family| (family.precedence(has_adapter_config), choice.match_variant(family));
    let best = allowed().map(precedence).min();
    allowed().filter(|family| Some(precedence(family)) == best).collect()
}

/// Asks for the config, the likely index and the likely headers together, so that they share one round trip.
fn prefetch(survey: &FolderSurvey<'_>, choice: &Choice) -> Resolved<()> {
    let best_families = best_families(survey, choice);
    let indexes = best_families.iter().filter_map(|family| survey.file(survey.families[family].index.as_ref()?));
    let config = survey.file("config.json").map(|config| survey.known.text(config).map(drop));
    let outcome = all(indexes.map(|index| survey.known.index(index).map(drop)).chain(config));
    let Err(Unresolved::Need(mut needs)) = outcome else { return outcome.map(drop) };
    if let [family] = best_families[..] {
        let pieces =
            survey.families[family].pieces.iter().filter(|(role, _)| !matches!(role, names::FileRole::Rank { .. }));
        needs.extend(
            pieces.filter_map(|(_, name)| Some(Need::Header(sets::weight_file(name, survey.file(name)?, None)))),
        );
    }
    Err(Unresolved::Need(needs))
}

fn read_config(survey: &FolderSurvey<'_>, name: &str) -> Resolved<Config> {
    let Some(file) = survey.file(name) else { return Ok(Config::default()) };
    Ok(Config::parse(survey.known.text(file)?, &survey.url(name))?)
}

/// The set that config.json names. `written` is the value of its `transformers_weights`.
fn configured_set(survey: &mut FolderSurvey<'_>, written: &str) -> Resolved<WeightSet> {
    let context = format!("{} names `{}` as the weights", survey.url("config.json"), shown(written));
    let name =
        normalize_relative_path(written).ok_or_else(|| bad_index(format!("{context}, which is outside its folder")))?;
    let Some(file) = survey.known.file(&survey.path_of(&name))? else {
        let hint = "copy that file, or remove `transformers_weights` from the config";
        return Err(survey.error(ErrorCode::MissingShards, format!("{context}, which does not exist"), hint).into());
    };
    survey.add(file);
    sets::named(survey, &name, None)
}

/// Picks the family to load. It looks into subfolders only if the folder has no weights under a standard name.
fn choose(survey: &mut FolderSurvey<'_>, choice: &Choice) -> Resolved<Family> {
    let mut subfolders = Subfolders::default();
    let has_config = survey.file("adapter_config.json").is_some();
    if best_families(survey, choice).first().is_none_or(|family| family.precedence(has_config).0 == Tier::Other) {
        subfolders = search_subfolders(survey)?;
        drop_indexed_families(survey, choice)?;
        reject_trainer_parts(survey, choice, &subfolders)?;
    }
    match best_families(survey, choice)[..] {
        [family] => Ok(family.clone()),
        [] => Err(no_weights_error(survey, choice, &subfolders.with_weights).into()),
        ref several => Err(ambiguity_error(survey, several, choice).into()),
    }
}

/// What the subfolders hold, apart from GGUF files.
#[derive(Default)]
struct Subfolders {
    /// The names of those that hold weights.
    with_weights: Vec<String>,
    /// Those that hold a checkpoint which a trainer saved in parts.
    in_parts: Vec<(String, TrainerLayout)>,
}

/// Adds the GGUF files in the direct subfolders to the survey, and returns what else those folders hold.
fn search_subfolders(survey: &mut FolderSurvey<'_>) -> Resolved<Subfolders> {
    let known = survey.known;
    let visible = survey.subfolders.iter().filter(|name| !name.starts_with('.'));
    let names: Vec<_> = visible.take(MAX_SUBFOLDERS).cloned().collect();
    let mut found = Subfolders::default();
    for (name, folder) in names.iter().zip(all(names.iter().map(|name| known.folder(&survey.path_of(name))))?) {
        let Folder::Listed(FolderListing { files, .. }) = folder else { continue };
        let is_excluded = name == "original" || name == "onnx" || name.starts_with("checkpoint-");
        let mut best = None;
        for file in files.values() {
            match names::classify(survey.name_of(&file.path)) {
                Kind::Weights(weights) if weights.family.format == Format::Gguf && !is_excluded => {
                    survey.add(Arc::clone(file))
                }
                Kind::Weights(_) => {
                    let Kind::Weights(parsed) = names::parse(store::split(&file.path).1) else { continue };
                    best = Some(parsed.family.tier().min(best.unwrap_or(Tier::Other)));
                }
                Kind::Cut if !is_excluded => survey.add(Arc::clone(file)),
                Kind::Partial if !is_excluded && names::gguf_family(survey.name_of(&file.path)).is_some() => {
                    survey.add(Arc::clone(file))
                }
                _ => {}
            }
        }
        match trainers::layout_in(folder).filter(|_| best.is_none_or(|tier| tier == Tier::Other)) {
            Some(layout) => found.in_parts.push((name.clone(), layout)),
            None => found.with_weights.extend(best.map(|_| name.clone())),
        }
    }
    Ok(found)
}

/// Fails if the folder holds a checkpoint that a trainer saved in parts.
///
/// In such a folder, a file with a non-standard name is one rank's part or some other state, and not the model.
fn reject_trainer_parts(survey: &FolderSurvey<'_>, choice: &Choice, subfolders: &Subfolders) -> Resolved<()> {
    let best_families = best_families(survey, choice);
    // No trainer writes these formats, so such a file was converted from the parts.
    if best_families.iter().any(|family| matches!(family.format, Format::Gguf | Format::Tensorizer)) {
        return Ok(());
    }
    // Whether a subfolder's parts belong to this checkpoint. A whole model often lies beside its earlier checkpoints,
    // or beside the original that it was converted from.
    let is_own = |(name, _): &&(String, TrainerLayout)| match best_families[..] {
        [] => subfolders.with_weights.is_empty() && survey.families.is_empty(),
        _ => {
            name != "original"
                && !name.starts_with("checkpoint")
                && best_families.iter().all(|it| it.format == Format::Pytorch)
        }
    };
    let (name, layout) = match (trainers::layout_around(survey)?, subfolders.in_parts.iter().find(is_own)) {
        (Some(layout), _) => ("", layout),
        (None, Some((name, layout))) => (name.as_str(), *layout),
        (None, None) => return Ok(()),
    };
    let code = if best_families.len() > 1 { ErrorCode::Ambiguous } else { ErrorCode::NoWeights };
    let message = format!("{} belongs to {}", survey.url(name), layout.description());
    Err(survey.error(code, message, layout.hint()).into())
}

/// Drops the families whose files are all listed in a leading family's index: they are its shards, not sets of their
/// own.
fn drop_indexed_families(survey: &mut FolderSurvey<'_>, choice: &Choice) -> Resolved<()> {
    let indexes = best_families(survey, choice)
        .into_iter()
        .filter_map(|family| survey.file(survey.families[family].index.as_ref()?));
    let indexes = all(indexes.map(|index| survey.known.index(index)))?;
    let named: HashSet<_> = indexes.iter().flatten().flat_map(|index| &index.files).collect();
    survey
        .families
        .retain(|_, members| members.index.is_some() || !members.pieces.iter().all(|(_, name)| named.contains(name)));
    Ok(())
}

/// The error for a folder with no weights that the options allow. `subfolders` names the subfolders that hold weights.
fn no_weights_error(survey: &FolderSurvey<'_>, choice: &Choice, subfolders: &[String]) -> Error {
    if let Some(Some(refusal)) = survey.unlisted() {
        let hint = format!("give the weight file or its index as the source; or {}", refusal.hint());
        let message = format!("{}, and no usual name leads to the weights asked for", refusal.message());
        return survey.error(refusal.code(), message, hint);
    }
    let in_format: Vec<_> = survey.families.keys().filter(|family| choice.allows_format(family)).collect();
    let (what, hint) = match (&choice.variant, choice.format) {
        (Some(variant), _) if !in_format.is_empty() => {
            let models = in_format.iter().filter(|family| !survey.is_draft(family) && !choice.allows(family));
            let present: BTreeSet<_> = models.filter_map(|family| family.variant_name()).collect();
            let hint = if present.is_empty() {
                "leave `variant` out".into()
            } else {
                format!("set `variant` to {}", abridged_list(present))
            };
            (format!("weights of the variant `{}`", shown(variant)), hint)
        }
        (_, Some(format)) if !survey.families.is_empty() => {
            let name = if choice.mistral { "mistral" } else { format.name() };
            (format!("weights in the {name} format"), "leave `format` out, or set it to one that is there".into())
        }
        _ if survey.unlisted().is_some() => ("weights under their usual names".into(), UNLISTED.into()),
        _ if !subfolders.is_empty() => (
            "weights at its top".into(),
            format!(
                "set `subfolder` to one that has them: {}",
                abridged_list(subfolders.iter().map(|name| store::join(&choice.subfolder, name)))
            ),
        ),
        _ => ("weights".into(), "give the folder that holds the .safetensors, .bin, .tensors or .gguf files".into()),
    };
    survey.error(ErrorCode::NoWeights, format!("{} has no {what}", survey.url("")), hint)
}

/// The error for several families of equal precedence.
fn ambiguity_error(survey: &FolderSurvey<'_>, families: &[&Family], choice: &Choice) -> Error {
    let variants: Vec<_> = families.iter().map(|family| variant_that_selects(family, families)).collect();
    let sets = families.iter().zip(&variants).map(|(family, variant)| {
        let members = &survey.families[family];
        let names = || members.pieces.iter().map(|(_, name)| name);
        let size = names().filter_map(|name| survey.file(name)).fold(0u64, |sum, file| sum.saturating_add(file.size));
        let variant = variant.map(|name| format!("  variant {}", shown(name))).unwrap_or_default();
        format!(
            "{}  {}{variant}",
            shown(members.index.iter().chain(names()).next().map_or("", |name| name)),
            Size(size)
        )
    });
    let message = format!("{} holds {} sets of weights:{}", survey.url(""), families.len(), rows(sets));
    let hint = match (variants.iter().any(Option::is_some), &choice.variant) {
        (false, _) => "give one file as the source".into(),
        (true, None) => "choose one with `variant`, or give its file as the source".into(),
        (true, Some(given)) => format!(
            "`{}` fits them all; give a longer `variant` from this list, or one file as the source",
            shown(given)
        ),
    };
    Error::new(ErrorCode::Ambiguous, message, hint)
}

/// A value of the option `variant` that tells `family` from the rest of `families`: its quant, or else its whole name.
fn variant_that_selects<'f>(family: &'f Family, families: &[&Family]) -> Option<&'f str> {
    let selects = |variant: &&str| {
        let Some(own) = family.match_variant(variant) else { return false };
        families.iter().all(|other| *other == family || other.match_variant(variant).is_none_or(|fit| fit > own))
    };
    [family.variant_name()?, family.stem.as_str()].into_iter().find(selects)
}

/// A warning if the chosen family may not be what the caller expects.
fn unexpected_choice_warning(survey: &FolderSurvey<'_>, family: &Family, choice: &Choice) -> Resolved<Option<Warning>> {
    let url = survey.url("");
    if family.tier() == Tier::Adapter {
        let config = read_config(survey, "adapter_config.json")?;
        let base = config.base_model_name_or_path.as_str().map_or("its base model".into(), shown);
        let others = survey.families.iter().filter(|(other, _)| other.tier() == Tier::Other && !other.may_be_extra());
        let others = abridged_list(others.flat_map(|(_, members)| &members.pieces).map(|(_, name)| name));
        let others = if others.is_empty() { others } else { format!("; it is loaded, and {others} beside it is not") };
        let message = format!("{url} holds an adapter, which needs the weights of {base}{others}");
        return Ok(Some(Warning::new("adapter_only", message)));
    }
    let unasked = family.variant.as_deref().filter(|_| choice.variant.is_none());
    Ok(unasked.map(|variant| {
        Warning::new("variant_only", format!("{url} holds only the variant {}, so that is loaded", shown(variant)))
    }))
}

/// Adds the safetensors files that may hold further tensors to `set` if the option `extras` is on, or else warns of
/// them.
fn add_extras(survey: &FolderSurvey<'_>, set: &mut WeightSet, choice: &Choice) -> Resolved<()> {
    // GGUF names its tensors in its own way, so nothing in another format completes it.
    if set.files.iter().any(|file| file.format == Some(Format::Gguf)) {
        return Ok(());
    }
    let taken: HashSet<_> = set.files.iter().map(|file| file.name.clone()).collect();
    let is_taken = |family: &Family| survey.families[family].pieces.iter().any(|(_, name)| taken.contains(name));
    let stems: HashSet<_> =
        survey.families.keys().filter(|family| is_taken(family)).map(|family| &family.stem).collect();
    let extras = survey.families.iter().filter(|(family, members)| {
        family.may_be_extra() && !stems.contains(&family.stem) && !members.pieces.is_empty()
    });
    for (family, members) in extras {
        if choice.extras {
            let files =
                sets::of_family(survey, family, choice)?.files.into_iter().filter(|file| !taken.contains(&file.name));
            set.files.extend(files.map(|file| super::WeightFile { extra: true, ..file }));
        } else {
            set.skipped_extras.extend(members.pieces.iter().map(|(_, name)| name.clone()));
        }
    }
    let mut seen = HashSet::new();
    set.files.retain(|file| seen.insert(file.name.clone()));
    if !set.skipped_extras.is_empty() {
        let message = format!(
            "{} also holds {}; set `extras` to load that too",
            survey.url(""),
            abridged_list(&set.skipped_extras)
        );
        set.warnings.push(Warning::new("extra_weights", message));
    }
    Ok(())
}
