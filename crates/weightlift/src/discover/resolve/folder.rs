//! Chooses among the families in a folder.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::index::{Config, bad_index};
use super::known::{UNLISTED, all};
use super::names::{self, Family, Kind, Tier};
use super::survey::{FolderSurvey, Set};
use super::trainers::{self, TrainerLayout};
use super::{Choice, Folder, Need, Resolution, Resolved, Unresolved, sets};
use crate::base::error::{Error, ErrorCode, Warning};
use crate::base::text::{Size, rows, shown, some_of};
use crate::format::Format;
use crate::store::{self, inside_folder};

/// How many subfolders are searched for GGUF files, or for something to suggest.
const MOST_SUBFOLDERS: usize = 256;

pub(super) fn resolve(mut survey: FolderSurvey<'_>, choice: &Choice) -> Resolved<Resolution> {
    prefetch(&survey, choice)?;
    let config = read_config(&survey, "config.json")?;
    let configured = config.transformers_weights.as_deref().filter(|name| match names::parse(name) {
        Kind::Weights(names::ParsedName { family, .. }) | Kind::Index(family) => choice.allows(&family),
        _ => choice.variant.is_none() && choice.format.is_none(),
    });
    let (mut set, why, unrivalled) = match configured {
        Some(written) => (configured_set(&mut survey, written)?, "named by config.json", true),
        None => {
            let family = choose(&mut survey, choice)?;
            let mut set = sets::of_family(&survey, &family, choice)?;
            set.warnings.extend(oddity(&survey, &family, choice)?);
            let as_asked = choice.mistral || (family.format == Format::Gguf && choice.variant.is_some());
            let first_of_its_format = family.tier() == Tier::StandardPytorch && choice.format.is_some();
            let why =
                if family.tier() < Tier::Adapter { "the first set by precedence" } else { "the only set that fits" };
            (set, why, family.tier() == Tier::Standard || as_asked || first_of_its_format)
        }
    };
    add_extras(&survey, &mut set, choice)?;
    let resolution = survey.conclude(set, why, unrivalled && !choice.extras);
    Ok(Resolution { untied: config.tie_word_embeddings == false, ..resolution })
}

/// The families that the options allow and that no other outranks.
fn leaders<'s>(survey: &'s FolderSurvey<'_>, choice: &Choice) -> Vec<&'s Family> {
    // An adapter is no substitute for a model that lacks the format or variant asked for.
    let has_model = survey.families.keys().any(|family| family.tier() < Tier::Adapter);
    let is_outdone = |adapter: &Family| {
        let safetensors = Family { format: Format::Safetensors, ..adapter.clone() };
        has_model
            || (safetensors != *adapter && survey.families.contains_key(&safetensors) && choice.allows(&safetensors))
    };
    let competes = |family: &&Family| {
        choice.allows(family) && !survey.is_draft(family) && !(family.tier() == Tier::Adapter && is_outdone(family))
    };
    let allowed = || survey.families.keys().filter(competes);
    let precedence = |family: &Family| family.precedence(survey.file("adapter_config.json").is_some());
    let best = allowed().map(precedence).min();
    allowed().filter(|family| Some(precedence(family)) == best).collect()
}

/// Asks for the config, the likely index and the likely headers together.
fn prefetch(survey: &FolderSurvey<'_>, choice: &Choice) -> Resolved<()> {
    let leaders = leaders(survey, choice);
    let indexes = leaders.iter().filter_map(|family| survey.file(survey.families[family].index.as_ref()?));
    let config = survey.file("config.json").map(|config| survey.known.text(config).map(drop));
    let outcome = all(indexes.map(|index| survey.known.index(index).map(drop)).chain(config));
    let Err(Unresolved::Need(mut needs)) = outcome else { return outcome.map(drop) };
    if let [family] = leaders[..] {
        let pieces =
            survey.families[family].pieces.iter().filter(|(piece, _)| !matches!(piece, names::FileRole::Rank { .. }));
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

fn configured_set(survey: &mut FolderSurvey<'_>, written: &str) -> Resolved<Set> {
    let said = format!("{} names `{}` as the weights", survey.url("config.json"), shown(written));
    let name = inside_folder(written).ok_or_else(|| bad_index(format!("{said}, which is outside its folder")))?;
    let Some(file) = survey.known.file(&survey.path_of(&name))? else {
        let hint = "copy that file, or remove `transformers_weights` from the config";
        return Err(survey.error(ErrorCode::MissingShards, format!("{said}, which does not exist"), hint).into());
    };
    survey.add(file);
    sets::named(survey, &name, None)
}

fn choose(survey: &mut FolderSurvey<'_>, choice: &Choice) -> Resolved<Family> {
    let mut inner = Subfolders::default();
    let has_config = survey.file("adapter_config.json").is_some();
    if leaders(survey, choice).first().is_none_or(|family| family.precedence(has_config).0 == Tier::Other) {
        inner = search_subfolders(survey)?;
        forget_indexed(survey, choice)?;
        refuse_trainers_parts(survey, choice, &inner)?;
    }
    match leaders(survey, choice)[..] {
        [family] => Ok(family.clone()),
        [] => Err(no_weights(survey, choice, &inner.with_weights).into()),
        ref several => Err(ambiguous(survey, several).into()),
    }
}

/// What the subfolders hold, apart from GGUF files.
#[derive(Default)]
struct Subfolders {
    with_weights: Vec<String>,
    /// Those that hold a trainer's checkpoint in parts.
    in_parts: Vec<(String, TrainerLayout)>,
}

/// Adds the GGUF files one folder down, and says what else is there.
fn search_subfolders(survey: &mut FolderSurvey<'_>) -> Resolved<Subfolders> {
    let known = survey.known;
    let visible = survey.subfolders.iter().filter(|name| !name.starts_with('.'));
    let names: Vec<_> = visible.take(MOST_SUBFOLDERS).cloned().collect();
    let mut found = Subfolders::default();
    for (name, folder) in names.iter().zip(all(names.iter().map(|name| known.folder(&survey.path_of(name))))?) {
        let Folder::Listed { files, .. } = folder else { continue };
        let off_limits = name == "original" || name == "onnx" || name.starts_with("checkpoint-");
        let mut best = None;
        for file in files.values() {
            match names::classify(survey.name_of(&file.path)) {
                Kind::Weights(weights) if weights.family.format == Format::Gguf && !off_limits => {
                    survey.add(Arc::clone(file))
                }
                Kind::Weights(_) => {
                    let Kind::Weights(alone) = names::parse(store::split(&file.path).1) else { continue };
                    best = Some(alone.family.tier().min(best.unwrap_or(Tier::Other)));
                }
                Kind::Cut if !off_limits => survey.add(Arc::clone(file)),
                Kind::Partial if !off_limits && names::gguf_family(survey.name_of(&file.path)).is_some() => {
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

/// In a trainer's checkpoint that was saved in parts, an oddly named file is one rank's part or some other state.
fn refuse_trainers_parts(survey: &FolderSurvey<'_>, choice: &Choice, inner: &Subfolders) -> Resolved<()> {
    let leaders = leaders(survey, choice);
    // No trainer writes these formats, so such a file was converted from the parts.
    if leaders.iter().any(|family| matches!(family.format, Format::Gguf | Format::Tensorizer)) {
        return Ok(());
    }
    // A model often lies beside its earlier checkpoints, or beside the original that it was converted from.
    let is_own = |(name, _): &&(String, TrainerLayout)| match leaders[..] {
        [] => inner.with_weights.is_empty() && survey.families.is_empty(),
        _ => {
            name != "original"
                && !name.starts_with("checkpoint")
                && leaders.iter().all(|it| it.format == Format::Pytorch)
        }
    };
    let (name, layout) = match (trainers::layout_around(survey)?, inner.in_parts.iter().find(is_own)) {
        (Some(layout), _) => ("", layout),
        (None, Some((name, layout))) => (name.as_str(), *layout),
        (None, None) => return Ok(()),
    };
    let code = if leaders.len() > 1 { ErrorCode::Ambiguous } else { ErrorCode::NoWeights };
    let message = format!("{} belongs to {}", survey.url(name), layout.description());
    Err(survey.error(code, message, layout.hint()).into())
}

/// Files that an oddly named index calls for are its shards, not sets of their own.
fn forget_indexed(survey: &mut FolderSurvey<'_>, choice: &Choice) -> Resolved<()> {
    let indexes =
        leaders(survey, choice).into_iter().filter_map(|family| survey.file(survey.families[family].index.as_ref()?));
    let indexes = all(indexes.map(|index| survey.known.index(index)))?;
    let named: HashSet<_> = indexes.iter().flatten().flat_map(|index| &index.files).collect();
    survey
        .families
        .retain(|_, members| members.index.is_some() || !members.pieces.iter().all(|(_, name)| named.contains(name)));
    Ok(())
}

fn no_weights(survey: &FolderSurvey<'_>, choice: &Choice, inner: &[String]) -> Error {
    if let Some(Some(refusal)) = survey.unlisted() {
        let hint = format!("give the weight file or its index as the source; or {}", refusal.hint());
        let message = format!("{}, and no usual name leads to the weights asked for", refusal.message());
        return survey.error(refusal.code(), message, hint);
    }
    let in_format: Vec<_> = survey.families.keys().filter(|family| choice.allows_format(family)).collect();
    let (what, hint) = match (&choice.variant, choice.format) {
        (Some(variant), _) if !in_format.is_empty() => {
            let models = in_format.iter().filter(|family| !survey.is_draft(family));
            let present: BTreeSet<_> = models.filter_map(|family| family.variant_name()).collect();
            let hint = if present.is_empty() {
                "leave `variant` out".into()
            } else {
                format!("set `variant` to {}", some_of(present))
            };
            (format!("weights of the variant `{}`", shown(variant)), hint)
        }
        (_, Some(format)) if !survey.families.is_empty() => {
            let name = if choice.mistral { "mistral" } else { format.name() };
            (format!("weights in the {name} format"), "leave `format` out, or set it to one that is there".into())
        }
        _ if survey.unlisted().is_some() => ("weights under their usual names".into(), UNLISTED.into()),
        _ if !inner.is_empty() => {
            ("weights at its top".into(), format!("set `subfolder` to one that has them: {}", some_of(inner)))
        }
        _ => ("weights".into(), "give the folder that holds the .safetensors, .bin, .tensors or .gguf files".into()),
    };
    survey.error(ErrorCode::NoWeights, format!("{} has no {what}", survey.url("")), hint)
}

fn ambiguous(survey: &FolderSurvey<'_>, families: &[&Family]) -> Error {
    let sets = families.iter().map(|family| {
        let members = &survey.families[family];
        let names = || members.pieces.iter().map(|(_, name)| name);
        let size = names().filter_map(|name| survey.file(name)).fold(0u64, |sum, file| sum.saturating_add(file.size));
        let variant = family.variant_name().map(|name| format!("  variant {}", shown(name))).unwrap_or_default();
        format!(
            "{}  {}{variant}",
            shown(members.index.iter().chain(names()).next().map_or("", |name| name)),
            Size(size)
        )
    });
    let message = format!("{} holds {} sets of weights:{}", survey.url(""), families.len(), rows(sets));
    let by_variant = families.iter().any(|family| family.variant_name().is_some());
    let hint = if by_variant {
        "choose one with `variant`, or give its file as the source"
    } else {
        "give one file as the source"
    };
    survey.error(ErrorCode::Ambiguous, message, hint)
}

/// A warning if the chosen family may not be what the caller expects.
fn oddity(survey: &FolderSurvey<'_>, family: &Family, choice: &Choice) -> Resolved<Option<Warning>> {
    let url = survey.url("");
    if family.tier() == Tier::Adapter {
        let config = read_config(survey, "adapter_config.json")?;
        let base = config.base_model_name_or_path.as_str().map_or("its base model".into(), shown);
        let others = survey.families.iter().filter(|(other, _)| other.tier() == Tier::Other && !other.may_be_extra());
        let others = some_of(others.flat_map(|(_, members)| &members.pieces).map(|(_, name)| name));
        let others = if others.is_empty() { others } else { format!("; it is loaded, and {others} beside it is not") };
        let message = format!("{url} holds an adapter, which needs the weights of {base}{others}");
        return Ok(Some(Warning::new("adapter_only", message)));
    }
    let unasked = family.variant.as_deref().filter(|_| choice.variant.is_none());
    Ok(unasked.map(|variant| {
        Warning::new("variant_only", format!("{url} holds only the variant {}, so that is loaded", shown(variant)))
    }))
}

fn add_extras(survey: &FolderSurvey<'_>, set: &mut Set, choice: &Choice) -> Resolved<()> {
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
            set.passed_extras.extend(members.pieces.iter().map(|(_, name)| name.clone()));
        }
    }
    let mut seen = HashSet::new();
    set.files.retain(|file| seen.insert(file.name.clone()));
    if !set.passed_extras.is_empty() {
        let message =
            format!("{} also holds {}; set `extras` to load that too", survey.url(""), some_of(&set.passed_extras));
        set.warnings.push(Warning::new("extra_weights", message));
    }
    Ok(())
}
