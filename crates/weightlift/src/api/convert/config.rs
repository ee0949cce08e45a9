//! Corrects the dtype and the weights' name in a model's `config.json`.
//!
//! The text is edited in place. A JSON library would reorder the keys, and refuse the `Infinity` that Python writes.

use std::ops::Range;

use crate::format::dtype::Dtype;

const FLOATS: [&[u8]; 4] = [b"float16", b"bfloat16", b"float32", b"float64"];

/// A member of an object, at any depth.
struct Member<'a> {
    key: &'a [u8],
    /// The offset of its value's first byte.
    value: usize,
}

/// Sets every `dtype` and `torch_dtype` that names a float, those of sub-models too, and `transformers_weights` if the
/// config has that. `weights` must need no escaping.
pub(super) fn corrected(config: &[u8], dtype: Option<Dtype>, weights: &str) -> Vec<u8> {
    let mut edited = Vec::new();
    let mut copied = 0;
    for member in members(config) {
        let Some(old) = string_at(config, member.value) else { continue };
        let new = match (member.key, dtype) {
            (b"dtype" | b"torch_dtype", Some(dtype)) if FLOATS.contains(&&config[old.clone()]) => torch_name(dtype),
            (b"transformers_weights", _) => weights,
            _ => continue,
        };
        edited.extend([&config[copied..old.start], new.as_bytes()].concat());
        copied = old.end;
    }
    edited.extend(&config[copied..]);
    edited
}

fn torch_name(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::F16 => "float16",
        Dtype::BF16 => "bfloat16",
        _ => "float32",
    }
}

/// Whether the model or one of its parts is quantized.
pub(super) fn is_quantized(config: &[u8]) -> bool {
    // The second is the older name in compressed-tensors, and the third is MLX's and Mistral's.
    let is_key = |key: &[u8]| matches!(key, b"quantization_config" | b"compression_config" | b"quantization");
    members(config).any(|member| is_key(member.key) && config.get(member.value) == Some(&b'{'))
}

fn members(json: &[u8]) -> impl Iterator<Item = Member<'_>> {
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            let text = string_at(json, at + json[at..].iter().position(|&byte| byte == b'"')?)?;
            at = text.end + 1;
            if let Some(rest) = json[at..].trim_ascii_start().strip_prefix(b":") {
                return Some(Member { key: &json[text], value: json.len() - rest.trim_ascii_start().len() });
            }
        }
    })
}

/// The range between the quotes of the string that starts at `start`, if one does.
fn string_at(json: &[u8], start: usize) -> Option<Range<usize>> {
    json.get(start).filter(|&&byte| byte == b'"')?;
    let mut end = start + 1;
    loop {
        match json.get(end)? {
            b'"' => return Some(start + 1..end),
            b'\\' => end += 2,
            _ => end += 1,
        }
    }
}
