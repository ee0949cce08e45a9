//! Identifies a file from its first bytes.

use super::Format;
use crate::base::error::{Error, ErrorCode};
use crate::base::text::decode_text;

/// Returns the format whose signature starts `head`, if any does.
pub(super) fn format_of(head: &[u8]) -> Option<Format> {
    match head {
        [b'G', b'G', b'U', b'F', ..] => Some(Format::Gguf),
        [b'|', b'T', b'Z', b'R', b'|', ..] => Some(Format::Tensorizer),
        // safetensors starts with a length, whose low bytes can match the short signatures below, so it comes first.
        [_, _, _, _, 0, 0, 0, 0, json @ ..] if json.trim_ascii_start().starts_with(b"{") => Some(Format::Safetensors),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => Some(Format::Pytorch),
        _ => None,
    }
}

/// Returns an error that says what a file really is, if its first bytes show that: a Git LFS pointer, an HTML page, an
/// archive or another format, say. `expected` names the format that the file should have had.
pub(crate) fn wrong_file_type(head: &[u8], expected: &str) -> Option<Error> {
    const DOWNLOAD_AGAIN: &str = "download or save the file again";
    const SAVED_ERROR_PAGE: &str =
        "a server's error or login page was probably saved in its place; download it again with access";
    const UNPACK: &str = "unpack it first";
    const RENAME: &str = "give it the extension of its real format";
    let head = &head[..head.len().min(4096)];
    let text = decode_text(head).unwrap_or_else(|| String::from_utf8_lossy(head));
    let text = text.trim_start().to_ascii_lowercase();
    let is_text = !text.contains(|c: char| c.is_control() && !c.is_whitespace());
    let is_tar = head.get(257..262) == Some(b"ustar");
    let (what, hint) = match (format_of(head), head) {
        (None, _) if is_text && text.starts_with("version ") => {
            let hint = "run `git lfs install` and `git lfs pull` in its repository";
            return Some(Error::new(
                ErrorCode::LfsPointer,
                "is a Git LFS pointer, not the file that it stands for",
                hint,
            ));
        }
        (Some(Format::Pytorch), [b'P', ..]) => ("a zip archive, perhaps from torch.save", RENAME),
        (Some(Format::Pytorch), _) => ("a pickle, perhaps from torch.save", RENAME),
        (Some(Format::Gguf), _) => ("a GGUF file", RENAME),
        (Some(Format::Tensorizer), _) => ("a tensorizer file", RENAME),
        (Some(Format::Safetensors), _) => ("a safetensors file", RENAME),
        (_, []) => ("empty", DOWNLOAD_AGAIN),
        (_, [0, 5, 0x16, 7, ..]) => ("a macOS sidecar (AppleDouble)", "use the file of the same name without `._`"),
        (_, [0x1f, 0x8b, ..]) => ("compressed with gzip", UNPACK),
        (_, [0x28, 0xb5, 0x2f, 0xfd, ..]) => ("compressed with zstd", UNPACK),
        _ if [b"lmgg", b"fmgg", b"tjgg", b"algg"].iter().any(|magic| head.starts_with(*magic)) => {
            let hint = "get the model as GGUF, or convert it with llama.cpp's convert_llama_ggml_to_gguf.py";
            return Some(Error::new(ErrorCode::Unsupported, "is in GGML, the format that came before GGUF", hint));
        }
        _ if is_tar && text.split('\0').any(|field| field == "sys_info") => {
            let hint = "if you trust it, load it with `torch.load(weights_only=False)` and save its tensors again";
            return Some(Error::new(ErrorCode::Unsupported, "is in the tar format of torch 0.1.9 and earlier", hint));
        }
        _ if is_tar => ("a tar archive", UNPACK),
        _ if head.iter().all(|&byte| byte == 0) => {
            ("all zeros at its start, as if it was never written", DOWNLOAD_AGAIN)
        }
        _ if !is_text => return None,
        _ if text.starts_with('<') && text.contains("html") => ("an HTML page", SAVED_ERROR_PAGE),
        _ if text.starts_with('<') => ("an XML document", SAVED_ERROR_PAGE),
        _ if text.starts_with(['{', '[']) => ("a JSON document", SAVED_ERROR_PAGE),
        _ if head.len() >= 8 => ("plain text", SAVED_ERROR_PAGE),
        _ => return None,
    };
    Some(Error::new(ErrorCode::NotACheckpoint, format!("is not a {expected} file: it is {what}"), hint))
}
