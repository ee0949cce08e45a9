//! Reads and writes `SHA256SUMS` files.

use std::collections::BTreeMap;

use crate::base::digest::is_sha256;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::{decode_text, shown};
use crate::format::has_weights_suffix;

pub(crate) const NAME: &str = "SHA256SUMS";
const SIGNATURE_START: &str = "-----BEGIN PGP SIGNATURE-----";

/// Parses a list in the GNU or BSD form into lower-case hex hashes by file name. `url` names the list in errors.
pub(crate) fn parse(bytes: &[u8], url: &str) -> Result<BTreeMap<String, String>> {
    let corrupt = |why: String| {
        Error::new(
            ErrorCode::Corrupt,
            format!("{url} {why}"),
            format!("write it again with `sha256sum FILES > {NAME}`, or set `verify` to false"),
        )
    };
    let text = decode_text(bytes).ok_or_else(|| corrupt("is not text".into()))?;
    let mut sums = BTreeMap::new();
    let has_entries = has_entries(bytes);
    for (index, line) in text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()).enumerate() {
        // Publishers often sign the list in place. The signature is not checked.
        if line == SIGNATURE_START {
            break;
        }
        if ["#", "-----BEGIN PGP SIGNED MESSAGE-----", "Hash: "].iter().any(|start| line.starts_with(start)) {
            continue;
        }
        // Other text, such as a title, is skipped as `sha256sum` skips it. But text with no entry at all is an error.
        if has_entries && !looks_like_entry(line) {
            continue;
        }
        let (name, hash) = parse_line(line)
            .ok_or_else(|| corrupt(format!("has no hash and name in entry {}: `{}`", index + 1, shown(line))))?;
        if sums.insert(name.clone(), hash.clone()).is_some_and(|earlier| earlier != hash) {
            return Err(corrupt(format!("gives two hashes for {}", shown(&name))));
        }
    }
    Ok(sums)
}

/// Whether any line looks like an entry, valid or not.
pub(super) fn has_entries(bytes: &[u8]) -> bool {
    decode_text(bytes).is_some_and(|text| text.split(['\n', '\r']).map(str::trim).any(looks_like_entry))
}

/// Whether a line seems intended as an entry, so that failing to parse it is an error rather than a line to skip.
fn looks_like_entry(line: &str) -> bool {
    let has_hex_run =
        |text: &str, min_len| text.split(|c: char| !c.is_ascii_hexdigit()).any(|run| run.len() >= min_len);
    let (first, rest) = line.split_once([' ', '\t']).unwrap_or((line, ""));
    let is_gnu = has_hex_run(first, 16) || (has_hex_run(first, first.len().max(1)) && rest.starts_with([' ', '*']));
    let is_bsd = line.starts_with("SHA") && line.contains('(') && line.contains('=');
    let lacks_hash = line.split_whitespace().count() <= 2 && has_weights_suffix(line);
    !line.starts_with(['{', '<']) && (is_gnu || is_bsd || lacks_hash || has_hex_run(line, 64))
}

/// Whether the list contains a PGP signature.
pub(crate) fn is_signed(bytes: &[u8]) -> bool {
    decode_text(bytes).is_some_and(|text| text.contains(SIGNATURE_START))
}

/// The text of a list without the entries whose names are `dropped`.
///
/// Only the entries of a signed list are kept, and a list that cannot be parsed gives an empty text.
pub(crate) fn without(bytes: &[u8], dropped: impl Fn(&str) -> bool) -> String {
    let text = parse(bytes, "").ok().and_then(|_| decode_text(bytes));
    let is_signed = is_signed(bytes);
    let is_kept = |line: &&str| parse_line(line.trim()).map_or(!is_signed, |(name, _)| !dropped(&name));
    let lines = text.iter().flat_map(|text| text.lines()).flat_map(|line| line.split('\r'));
    lines.filter(is_kept).flat_map(|line| [line, "\n"]).collect()
}

/// Parses `HASH  NAME` (GNU) or `SHA256 (NAME) = HASH` (BSD) into the name and the hash. A leading backslash means that
/// the name is escaped.
fn parse_line(line: &str) -> Option<(String, String)> {
    let (escaped, line) = line.strip_prefix('\\').map_or((false, line), |rest| (true, rest));
    let (name, hash) = match line.strip_prefix("SHA256").or_else(|| line.strip_prefix("SHA2-256")) {
        Some(rest) => {
            let (name, hash) = rest.trim_start().strip_prefix('(')?.rsplit_once(')')?;
            (name, hash.trim_start().strip_prefix('=')?.trim_start())
        }
        None => {
            let (hash, name) = line.split_once([' ', '\t'])?;
            (name.trim_start().strip_prefix('*').unwrap_or(name.trim_start()), hash)
        }
    };
    let unescape = |part: &str| part.replace("\\n", "\n").replace("\\r", "\r");
    let name = if escaped { name.split("\\\\").map(unescape).collect::<Vec<_>>().join("\\") } else { name.into() };
    let hash = hash.to_ascii_lowercase();
    is_sha256(&hash).then(|| (name.trim_start_matches("./").trim_start_matches(".\\").into(), hash))
}

/// Formats pairs of name and hash as `sha256sum` would.
pub(crate) fn write<'a>(sums: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    let line = |(name, hash): (&String, &String)| {
        let escaped = name.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r");
        format!("{}{hash}  {escaped}\n", if escaped == *name { "" } else { "\\" })
    };
    sums.into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_form_reads_alike() {
        let hash = "ab".repeat(32);
        let upper = hash.to_uppercase();
        let forms = [
            format!("{hash}  a b.bin\n"),
            format!("\u{feff}# made by hand\r\n\r\n{upper} *./a b.bin  \r\n"),
            format!("{hash}\ta b.bin"),
            format!(
                "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{hash}  a b.bin\n-----BEGIN PGP SIGNATURE-----\n\nAA=="
            ),
            format!("SHA256 (a b.bin) = {hash}\nSHA2-256(a b.bin)= {hash}"),
        ];
        for form in forms {
            assert_eq!(parse(form.as_bytes(), "x").unwrap(), [("a b.bin".into(), hash.clone())].into(), "{form}");
        }
    }

    #[test]
    fn odd_names_survive_a_round_trip() {
        let sums = BTreeMap::from([("a\\n\nb".to_owned(), "0".repeat(64)), ("plain".into(), "1".repeat(64))]);
        assert_eq!(parse(write(&sums).as_bytes(), "x").unwrap(), sums);
    }

    #[test]
    fn a_short_hash_or_two_for_one_file_is_refused() {
        for text in ["abc  file".to_owned(), format!("{}  f\n{}  f", "0".repeat(64), "1".repeat(64))] {
            assert_eq!(parse(text.as_bytes(), "x").unwrap_err().code(), ErrorCode::Corrupt);
        }
    }
}
