//! Corrects the dtype in a model's `config.json`.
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

/// Sets every `dtype` and `torch_dtype` that names a float, those of sub-models too.
pub(super) fn with_dtype(config: &[u8], dtype: Dtype) -> Vec<u8> {
    let name: &[u8] = match dtype {
        Dtype::F16 => b"float16",
        Dtype::BF16 => b"bfloat16",
        _ => b"float32",
    };
    let mut edited = Vec::new();
    let mut copied = 0;
    for member in members(config).filter(|member| matches!(member.key, b"dtype" | b"torch_dtype")) {
        if let Some(old) = string_at(config, member.value).filter(|old| FLOATS.contains(&&config[old.clone()])) {
            edited.extend([&config[copied..old.start], name].concat());
            copied = old.end;
        }
    }
    edited.extend(&config[copied..]);
    edited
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
