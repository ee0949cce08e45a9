//! Finds the `mmproj` file that lets a GGUF model see images or hear audio.

use crate::store;

/// The words of a file's name that identify its model, leaving out the quantisation, split numbers and `mmproj`.
fn model_words(name: &str) -> Vec<String> {
    let is_generic = |word: &&str| {
        let after = ["q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"].map(|prefix| word.strip_prefix(prefix));
        let is_quant = after.into_iter().flatten().any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
        let is_split = word.len() == 5 && word.bytes().all(|byte| byte.is_ascii_digit());
        is_quant || is_split || matches!(*word, "" | "gguf" | "mmproj" | "model" | "ggml" | "of" | "ud" | "i1")
    };
    let name = store::split(name).1.to_ascii_lowercase().replace("mmproj_", "mmproj-").replace("_mmproj", "-mmproj");
    name.split(['-', '.']).filter(|word| !is_generic(word)).map(String::from).collect()
}

/// Whether a name has no word that identifies a model, as with `Q4_K_M`.
pub(super) fn names_no_model(name: &str) -> bool {
    model_words(name).is_empty()
}

pub(super) fn is_projector(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name.ends_with(".gguf") && name.contains("mmproj")
}

/// The projector for `model` among the files of its folder. Of several precisions, it takes the usual F16.
///
/// A folder may hold unrelated models, so a projector with no model in its name counts only if there is one model.
pub(super) fn choose<'a>(model: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let ggufs = names.filter(|name| name.to_ascii_lowercase().ends_with(".gguf") && !name.starts_with('.'));
    let (projectors, models): (Vec<_>, Vec<_>) = ggufs.partition(|name| is_projector(name));
    let own = model_words(model);
    let has_all = |whole: &[String], part: &[String]| part.iter().all(|word| whole.contains(word));
    let is_same_model = |other: &&str| {
        let other = model_words(other);
        has_all(&other, &own) || other.iter().any(|word| word.starts_with("imatrix"))
    };
    let is_only_model = models.iter().all(is_same_model);
    let fits = |name: &&str| {
        let words = model_words(name);
        is_only_model || (!words.is_empty() && has_all(&own, &words))
    };
    let rank = |name: &&str| {
        let lower = name.to_ascii_lowercase();
        let words = model_words(name);
        let precision =
            ["f16", "bf16", "q8_0", "f32"].map(|wanted| !lower.split(['-', '.']).any(|word| word == wanted));
        (!has_all(&own, &words), std::cmp::Reverse(words.len()), precision)
    };
    projectors.into_iter().filter(fits).min_by_key(rank)
}
