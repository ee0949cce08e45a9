//! Formats sizes, lists and untrusted names for messages, and decodes text files.

use std::fmt::{self, Write};

/// A number of bytes that prints as `1.5 GiB`.
#[derive(Debug, Clone, Copy)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.checked_ilog(1024).unwrap_or(0);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let decimals = usize::from(power > 0);
        f.pad(&format!("{:.decimals$} {unit}", self.0 as f64 / 1024f64.powi(power as i32)))
    }
}

/// Escapes whatever could move a terminal's cursor, change its state or reorder its text.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// Like [`printable`], but keeps newlines.
pub(crate) fn printable_lines(text: &str) -> String {
    text.split('\n').map(printable).collect::<Vec<_>>().join("\n")
}

/// Escapes an untrusted name and truncates it to 400 characters, for use within one line of a message.
pub(crate) fn shown(name: &str) -> String {
    match name.char_indices().nth(400) {
        Some((cut, _)) => printable(&name[..cut]) + "...",
        None => printable(name),
    }
}

/// Formats a number with its noun, as in `1 file` or `2 files`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Joins the first eight names with commas, and says how many more there are.
pub fn abridged_list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    abridge(names, 8, ", ", shown)
}

/// Formats the first 40 rows as indented lines to append to a message, and says how many more there are.
pub(crate) fn rows(rows: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let text = abridge(rows, 40, "\n  ", printable);
    if text.is_empty() { text } else { format!("\n  {text}") }
}

/// Joins the first `max_items` items, each passed through `show`, and adds `and N more` for the rest.
fn abridge(
    items: impl IntoIterator<Item = impl AsRef<str>>,
    max_items: usize,
    separator: &str,
    show: fn(&str) -> String,
) -> String {
    let mut items = items.into_iter();
    let mut text = items.by_ref().take(max_items).map(|item| show(item.as_ref())).collect::<Vec<_>>().join(separator);
    if let more @ 1.. = items.count() {
        let _ = write!(text, "{separator}and {more} more");
    }
    text
}

/// An error and each of its causes, on one line.
pub(crate) fn causes(error: &dyn std::error::Error) -> String {
    let mut parts: Vec<_> = std::iter::successors(Some(error), |e| e.source()).map(|e| e.to_string()).collect();
    parts.dedup();
    shown(&parts.join(": "))
}

/// Decodes a text file as UTF-16 if its byte-order mark says so, and otherwise as UTF-8. The mark is removed.
pub fn decode_text(bytes: &[u8]) -> Option<std::borrow::Cow<'_, str>> {
    let decode_utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok().map(Into::into)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(Into::into),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_are_escaped() {
        assert_eq!(printable("é\x1b[2J\n\u{9b}\u{202e}"), r"é\u{1b}[2J\n\u{9b}\u{202e}");
    }
}
