//! Finds the quantisation in the name of a GGUF file.

use std::ops::Range;

/// The letters before the number of bits in the name of a quantisation, such as the `q` of `Q4_K_M`.
pub(super) const PREFIXES: [&str; 8] = ["q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"];
/// Short words that describe a model, and so are no part of a quantisation that they follow.
const MODEL_WORDS: [&str; 4] = ["it", "qat", "hf", "sft"];

fn is_quant(word: &str) -> bool {
    let lower = word.to_ascii_lowercase();
    let mut rests = PREFIXES.iter().filter_map(|prefix| lower.strip_prefix(prefix));
    rests.any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

/// Whether a word that follows a quantisation and an underscore is a part of it, as `K` and `XXS` are.
///
/// New ones keep being invented, so any short word is, unless it is a size, a version or known to be something else.
fn is_modifier(word: &str) -> bool {
    let lower = word.to_ascii_lowercase();
    let number = lower.strip_suffix('b').or_else(|| lower.strip_prefix('v'));
    let is_size_or_version = number.is_some_and(|number| number.parse::<u8>().is_ok());
    word.len() <= 3 && !is_size_or_version && !MODEL_WORDS.contains(&lower.as_str())
}

/// Where the words of a name are. A quantisation is one word, with its underscores.
fn word_ranges(name: &str) -> Vec<Range<usize>> {
    let mut words: Vec<Range<usize>> = Vec::new();
    let mut start = 0;
    for word in name.split(['-', '_', '.', '/', ' ']) {
        let end = start + word.len();
        match words.last_mut() {
            _ if word.is_empty() => {}
            Some(last) if &name[last.end..start] == "_" && is_quant(&name[last.clone()]) && is_modifier(word) => {
                last.end = end;
            }
            _ => words.push(start..end),
        }
        start = end + 1;
    }
    words
}

/// The words of a name, in lower case.
pub(super) fn words(name: &str) -> Vec<String> {
    word_ranges(name).into_iter().map(|word| name[word].to_ascii_lowercase()).collect()
}

/// The last quantisation in a name. Unsloth's mark `UD` before it is included, since the plain one is another file.
pub(super) fn find(name: &str) -> Option<&str> {
    let words = word_ranges(name);
    let at = words.iter().rposition(|word| is_quant(&name[word.clone()]))?;
    let mark = words[..at].last().filter(|word| name[word.start..word.end].eq_ignore_ascii_case("ud"));
    Some(&name[mark.unwrap_or(&words[at]).start..words[at].end])
}
