//! What a file's name says about it.

use super::quant;
use crate::format::{Format, split_extension};

/// The stems under which transformers and diffusers save safetensors files.
const STANDARD: [&str; 2] = ["model", "diffusion_pytorch_model"];
/// The stems of the same weights as PyTorch files, in the same order.
const STANDARD_PYTORCH: [&str; 2] = ["pytorch_model", "diffusion_pytorch_model"];
/// The stems of adapters, as PEFT, MLX and diffusers name them.
const ADAPTERS: [&str; 3] = ["adapter_model", "adapters", "pytorch_lora_weights"];
/// The suffixes that mark an unfinished download.
const PARTIAL: [&str; 7] = [".incomplete", ".part", ".partial", ".tmp", ".aria2", ".crdownload", ".gstmp"];
/// What aria2, axel and lftp add to a file's name, for the file in which they track its download.
pub(crate) const CONTROL_SUFFIXES: [&str; 3] = [".aria2", ".st", ".lftp-pget-status"];
/// The variants that are recognised after a non-standard stem, where other text after a dot is likely a version number.
const USUAL_VARIANTS: [&str; 7] = ["fp8", "fp16", "bf16", "fp32", "int8", "ema", "non_ema"];
/// Words that mark a draft model for speculative decoding. Only drafts have the first two in their names.
const DRAFT_MARKS: [&str; 4] = ["draft", "dflash", "eagle", "mtp"];

/// What a file is, judged by its name.
pub(super) enum Kind {
    Weights(ParsedName),
    Index(Family),
    /// A download that has not finished.
    Partial,
    /// A part of a weight file that was cut at arbitrary bytes, to fit a host's limit on sizes.
    Cut,
    /// Any other file, with the reason that it is skipped.
    Other(&'static str),
}

/// What a weight file's name says: its family, and which of the family's files it is.
pub(super) struct ParsedName {
    pub(super) family: Family,
    pub(super) role: FileRole,
}

/// Files that are saves of the same weights: a single file, numbered shards and an index may all belong to one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Family {
    pub(super) format: Format,
    pub(super) stem: String,
    pub(super) variant: Option<String>,
}

/// Whether a weight file is a single file, a numbered shard (`K-of-N`) or one rank's part (`-rank-R-part-P`).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FileRole {
    Whole,
    Shard { count: u32, number: u32 },
    Rank { rank: u32, part: u32 },
}

/// Kinds of family, from the most preferred to the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    Standard,
    Consolidated,
    StandardPytorch,
    Adapter,
    Other,
}

/// How closely a family fits the option `variant`, from the best fit to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum VariantMatch {
    WholeName,
    /// It is the family's [`Family::variant_name`].
    Exact,
    /// It is some words of a GGUF's name, as `Q4_K_M` is of `UD-Q4_K_M`.
    Partial,
}

impl Family {
    pub(super) fn tier(&self) -> Tier {
        match (self.format, self.stem.as_str()) {
            (Format::Safetensors, stem) if STANDARD.contains(&stem) => Tier::Standard,
            (Format::Safetensors, "consolidated") => Tier::Consolidated,
            (Format::Pytorch, stem) if STANDARD_PYTORCH.contains(&stem) => Tier::StandardPytorch,
            (_, stem) if ADAPTERS.contains(&stem) => Tier::Adapter,
            _ => Tier::Other,
        }
    }

    /// A sort key, of which the lowest is chosen. A variant under a standard name comes after all the standard names
    /// without one, but before any non-standard name.
    ///
    /// Only `adapter_config.json` shows that a folder holds an adapter. Without it, an adapter ranks as a non-standard
    /// name.
    pub(super) fn precedence(&self, has_adapter_config: bool) -> (Tier, bool, Tier) {
        let tier = Some(self.tier()).filter(|&tier| tier != Tier::Adapter || has_adapter_config).unwrap_or(Tier::Other);
        (tier.max(Tier::StandardPytorch), self.variant.is_some(), tier)
    }

    /// The words of a GGUF's name, in lower case and without trailing digits. Other formats have none.
    fn words(&self) -> Vec<String> {
        let words = self.stem.split(SEPARATORS).filter(|_| self.format == Format::Gguf);
        words.map(|word| word.trim_end_matches(|c: char| c.is_ascii_digit()).to_ascii_lowercase()).collect()
    }

    pub(super) fn has_draft_mark(&self) -> bool {
        self.words().iter().any(|word| DRAFT_MARKS.contains(&word.as_str()))
    }

    /// Whether its name marks it as a draft for speculative decoding with `model`.
    ///
    /// Full models are also called Eagle or MTP, so those words count only in a name that is derived from the model's.
    pub(super) fn is_draft_of(&self, model: &Self) -> bool {
        let own = self.words();
        let theirs = model.words();
        let marks = |words: &[String]| DRAFT_MARKS.map(|mark| words.iter().filter(|word| *word == mark).count());
        if model.format != Format::Gguf || marks(&own) <= marks(&theirs) {
            return false;
        }
        let folders = self.stem.rfind('/').map_or(0, |end| self.stem[..end].split(SEPARATORS).count());
        // What follows a leading mark is the model's name, unless it is a size or a quant.
        let is_name = |word: &str| word.starts_with(char::is_alphabetic) && !quant::PREFIXES.contains(&word);
        let name = match &own[folders..] {
            [mark, name, ..] if DRAFT_MARKS.contains(&mark.as_str()) && is_name(name) => Some(name),
            words => words.first(),
        };
        marks(&own)[..2] > marks(&theirs)[..2] || name.is_some_and(|name| theirs.contains(name))
    }

    /// The family under which the same library saves the same tensors as PyTorch files.
    pub(super) fn pytorch_twin(&self) -> Option<Self> {
        let (_, stem) = STANDARD.iter().zip(STANDARD_PYTORCH).find(|(stem, _)| **stem == self.stem)?;
        let twin = Self { format: Format::Pytorch, stem: stem.into(), variant: self.variant.clone() };
        (self.format == Format::Safetensors).then_some(twin)
    }

    /// Whether it may add tensors to a model, rather than hold the same ones again.
    pub(super) fn may_be_extra(&self) -> bool {
        let is_copy = self.stem.starts_with("consolidated") || STANDARD_PYTORCH.contains(&self.stem.as_str());
        (self.format, self.tier()) == (Format::Safetensors, Tier::Other) && self.variant.is_none() && !is_copy
    }

    /// How it fits the variant `wanted`, ignoring case. For a GGUF, any run of whole words in its name fits.
    pub(super) fn match_variant(&self, wanted: &str) -> Option<VariantMatch> {
        if self.format != Format::Gguf {
            return self.variant.as_deref()?.eq_ignore_ascii_case(wanted).then_some(VariantMatch::Exact);
        }
        let own = quant::words(&self.stem);
        let wanted = quant::words(wanted.strip_suffix(".gguf").unwrap_or(wanted));
        if wanted.is_empty() {
            None
        } else if own == wanted {
            Some(VariantMatch::WholeName)
        } else if self.variant_name().is_some_and(|name| quant::words(name) == wanted) {
            Some(VariantMatch::Exact)
        } else {
            own.windows(wanted.len()).any(|run| run == wanted).then_some(VariantMatch::Partial)
        }
    }

    /// The value of the option `variant` that selects this family. For a GGUF, it is the quantisation.
    pub(super) fn variant_name(&self) -> Option<&str> {
        if self.format == Format::Gguf { quant::find(&self.stem) } else { self.variant.as_deref() }
    }
}

/// The family of a GGUF file, or of the one that `path` will become once it has been joined or downloaded.
pub(super) fn gguf_family(path: &str) -> Option<Family> {
    let whole = match classify(path) {
        Kind::Weights(_) => path,
        Kind::Cut | Kind::Partial => &path[..path.to_ascii_lowercase().rfind(".gguf")? + ".gguf".len()],
        _ => return None,
    };
    let Kind::Weights(ParsedName { family, .. }) = classify(whole) else { return None };
    Some(family).filter(|family| family.format == Format::Gguf)
}

/// Classifies a file that was found in a folder.
///
/// Unlike [`parse`], it rules out names that are never the model whatever their extension, such as `optimizer.pt`.
pub(super) fn classify(path: &str) -> Kind {
    let name = crate::store::split(path).1.to_ascii_lowercase();
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let ends = |suffixes: &[&str]| suffixes.iter().any(|suffix| name.ends_with(suffix));
    if ends(&PARTIAL) {
        Kind::Partial
    } else if name.starts_with('.') {
        Kind::Other("hidden file")
    } else if starts(&["training_args.", "optimizer", "scheduler", "scaler", "rng_state", "pytorch_model_fsdp"])
        && !ends(&[".json"])
        || ends(&["_optim_states.pt"])
    {
        Kind::Other("trainer state")
    } else if starts(&["openvino_"]) && ends(&[".bin"])
        || ends(&[".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite"])
    {
        Kind::Other("weights for another runtime")
    } else if ends(&[".gguf"]) && is_companion(&name) {
        Kind::Other("a GGUF companion, not the model")
    } else if ends(&[".gguf"]) && is_draft(&path.to_ascii_lowercase()) {
        Kind::Other(DRAFT)
    } else if whole_of(path).is_some() {
        Kind::Cut
    } else {
        parse(path)
    }
}

/// Whether this is a partial download that could become weights or their index.
pub(super) fn is_unfinished_weights(name: &str) -> bool {
    // Some downloaders put random text before their suffix, and some keep nothing of the file's name.
    let mut prefixes = name.match_indices(['.', '_']).map(|(end, _)| &name[..end]);
    let is_nameless = name.ends_with(".incomplete") || name.ends_with(".crdownload");
    matches!(classify(name), Kind::Partial)
        && (is_nameless || prefixes.any(|front| matches!(parse(front), Kind::Weights(_) | Kind::Index(_))))
}

/// Whether a GGUF is a projector or an importance matrix, rather than a model.
///
/// `imatrix` in the middle of a name says how a model was quantised. Only at either end does it name the matrix itself.
fn is_companion(name: &str) -> bool {
    name.contains("mmproj") || name.starts_with("imatrix") || name.ends_with(".imatrix.gguf")
}

/// The reason for skipping a draft model.
pub(super) const DRAFT: &str = "a draft for speculative decoding, not the model";

/// Whether a GGUF's name or folder starts with one of the prefixes that llama.cpp gives draft models.
fn is_draft(path: &str) -> bool {
    let (folder, name) = crate::store::split(path);
    let is_marked = |text: &str| ["mtp", "dflash", "eagle3"].contains(&text.split(SEPARATORS).next().unwrap_or(text));
    is_marked(name) || is_marked(folder)
}

/// The name of the weight file that this is a part of, as in `model.gguf.part1of2` or `model.gguf-split-a`.
pub(super) fn whole_of(path: &str) -> Option<&str> {
    let (whole, end) = path.rsplit_once("-split-").or_else(|| path.rsplit_once('.'))?;
    let counter = end.strip_prefix("part").unwrap_or(end).trim_start_matches(['-', '_']);
    // wget names a second download `model.gguf.1`, which is whole.
    let is_numbered = end.starts_with("part") || counter.starts_with('0');
    let is_number = is_numbered && counter.split("of").all(|digits| number(digits).is_some());
    let is_letters = matches!(counter.as_bytes(), [b'a'..=b'z'] | [b'a', b'a'..=b'z']);
    ((is_number || is_letters) && split_extension(whole).is_some()).then_some(whole)
}

/// Parses a name as that of a weight file or an index, by its form alone.
pub(super) fn parse(path: &str) -> Kind {
    const NOT_WEIGHTS: Kind = Kind::Other("not weights");
    if let Some(rest) = path.strip_suffix(".json") {
        let Some((before, after)) = rest.rsplit_once(".index") else { return NOT_WEIGHTS };
        // The variant stands after `index`, before it, or before the extension.
        let (file, variant) = match (after.strip_prefix('.'), before.rsplit_once('.')) {
            (Some(variant), _) => (before, Some(variant)),
            (None, _) if !after.is_empty() => return NOT_WEIGHTS,
            (None, Some((file, variant))) if split_extension(before).is_none() => (file, Some(variant)),
            (None, _) => (before, None),
        };
        let Some((format, stem)) = split_extension(file) else { return NOT_WEIGHTS };
        let family = family(format, stem);
        return Kind::Index(Family { variant: variant.map(String::from).or(family.variant), ..family });
    }
    let Some((format, stem)) = split_extension(path) else { return NOT_WEIGHTS };
    let (stem, role) = match (numbered(stem), ranked(stem)) {
        (Some(Numbering { before, number, count, after, .. }), _) => {
            (format!("{}{after}", before.trim_end_matches(SEPARATORS)), FileRole::Shard { count, number })
        }
        (None, Some((before, role))) => (before.into(), role),
        (None, None) => (stem.into(), FileRole::Whole),
    };
    Kind::Weights(ParsedName { family: family(format, &stem), role })
}

/// The family for a stem, with any variant (as in `model.fp16`) split off.
fn family(format: Format, stem: &str) -> Family {
    // Some uploads name their shards `model.safetensors-00001-of-00002.safetensors`.
    let stem = stem.strip_suffix(".safetensors").unwrap_or(stem);
    let plain = |stem: &str| Family { format, stem: stem.into(), variant: None };
    match stem.rsplit_once('.').filter(|(_, last)| format != Format::Gguf && last.parse::<u32>().is_err()) {
        Some((base, last)) if plain(base).tier() != Tier::Other || USUAL_VARIANTS.contains(&last) => {
            Family { variant: Some(last.into()), ..plain(base) }
        }
        _ => plain(stem),
    }
}

/// Parses ASCII digits. Unlike `str::parse`, it takes no sign.
fn number(digits: &str) -> Option<u32> {
    digits.bytes().all(|byte| byte.is_ascii_digit()).then(|| digits.parse().ok())?
}

const SEPARATORS: [char; 4] = ['-', '_', '.', '/'];

/// A name with `K-of-N` in it, between separators.
struct Numbering<'a> {
    before: &'a str,
    /// How many digits `K` is written with.
    width: usize,
    number: u32,
    count: u32,
    after: &'a str,
}

fn numbered(name: &str) -> Option<Numbering<'_>> {
    let (front, back) = name.rsplit_once("-of-")?;
    let (before, digits) = front.split_at(front.rfind(SEPARATORS).map_or(0, |at| at + 1));
    let (count, after) = back.split_at(back.find(SEPARATORS).unwrap_or(back.len()));
    let numbering = Numbering { before, width: digits.len(), number: number(digits)?, count: number(count)?, after };
    // A folder's name does not number the files in it.
    Some(numbering).filter(|_| !after.contains('/'))
}

/// Splits a stem of the form `NAME-rank-R-part-P` into the name and the role.
fn ranked(stem: &str) -> Option<(&str, FileRole)> {
    let (before, rest) = stem.rsplit_once("-rank-")?;
    let (rank, part) = rest.split_once("-part-")?;
    Some((before, FileRole::Rank { rank: number(rank)?, part: number(part)? }))
}

/// The name of shard `number` in the set that the shard `name` belongs to.
pub(super) fn sibling(name: &str, number: u32) -> String {
    let Numbering { before, width, .. } = numbered(name).expect("only a shard has siblings");
    format!("{before}{number:0width$}{}", &name[before.len() + width..])
}

/// The names to try in a folder that cannot be listed.
pub(super) fn usual(variant: Option<&str>) -> Vec<String> {
    let mut names = ["config.json", "adapter_config.json", "model.tensors", "model.gguf"].map(String::from).to_vec();
    let safetensors = STANDARD.iter().chain(&["consolidated", "adapter_model"]).map(|stem| (stem, "safetensors"));
    for (stem, extension) in safetensors.chain(STANDARD_PYTORCH.iter().map(|stem| (stem, "bin"))) {
        let dotted = variant.map(|variant| format!(".{variant}")).unwrap_or_default();
        names.extend([format!("{stem}{dotted}.{extension}"), format!("{stem}.{extension}.index{dotted}.json")]);
        names.extend(variant.map(|variant| format!("{stem}.{extension}.{variant}.index.json")));
    }
    names
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn a_shards_siblings_are_the_other_numbers_of_its_set(
            name in "(model|é|fp16|[-_./]|-of-){0,4}[0-9]{1,3}-of-[0-9]{1,11}(fp16|é|[-_./]){0,2}\\.(safetensors|gguf)",
            number in any::<u32>(),
        ) {
            if let Kind::Weights(ParsedName { family, role: FileRole::Shard { count, .. } }) = parse(&name) {
                let Kind::Weights(other) = parse(&sibling(&name, number)) else { panic!("{name} has an odd sibling") };
                let role = FileRole::Shard { count, number };
                prop_assert!(other.family == family && other.role == role);
            }
        }
    }
}
