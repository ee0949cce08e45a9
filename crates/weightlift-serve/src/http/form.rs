//! Finds a field in a multipart form, without copying the files in it.

use std::ops::Range;

use axum::http::HeaderValue;
use memchr::memmem;

use super::{bad_request, without_blocking};
use crate::scheduler::Refusal;

const LONGEST_PART_HEADERS: usize = 16 << 10;

pub(super) fn is_form(content_type: &HeaderValue) -> bool {
    let kind = b"multipart/form-data";
    content_type.as_bytes().get(..kind.len()).is_some_and(|start| start.eq_ignore_ascii_case(kind))
}

/// Returns where the value of `name` is. A form in which an engine might find another value is refused.
pub(super) fn find(body: &[u8], content_type: &HeaderValue, name: &str) -> Result<Option<Range<usize>>, Refusal> {
    let found = without_blocking(body.len(), || {
        let boundary = parameter(&String::from_utf8_lossy(content_type.as_bytes()), "boundary");
        find_field(body, &boundary.filter(|it| !it.is_empty()).ok_or("needs one `boundary`")?, name)
    });
    found.map_err(|problem| {
        bad_request(format!("the multipart form {problem}"), "send it as `curl -F model=NAME -F file=@PATH` does")
    })
}

fn find_field(body: &[u8], boundary: &str, name: &str) -> Result<Option<Range<usize>>, String> {
    let delimiter = format!("\r\n--{boundary}");
    // Each is the end of one part and the start of what follows. Only the first may lack its line break.
    let first = body.starts_with(&delimiter.as_bytes()[2..]).then_some((0, delimiter.len() - 2));
    let others = memmem::find_iter(body, &delimiter).map(|at| (at, at + delimiter.len()));
    let is_delimiter = |(_, after): &(usize, usize)| matches!(body[*after..], [b'\r', b'\n', ..] | [b'-', b'-', ..]);
    let mut delimiters = first.into_iter().chain(others).filter(is_delimiter);

    let (_, mut start) = delimiters.next().ok_or("does not have its boundary")?;
    let mut found = None;
    while !body[start..].starts_with(b"--") {
        let (end, next) = delimiters.next().ok_or("is cut short")?;
        let part = &body[start..end.min(start + LONGEST_PART_HEADERS)];
        let headers = memmem::find(part, b"\r\n\r\n").ok_or("has a part without headers")?;
        let part_name = part_name(&String::from_utf8_lossy(&part[..headers])).ok_or("needs one name for each part")?;
        if part_name == name && found.replace(start + headers + 4..end).is_some() {
            return Err(format!("has `{name}` more than once"));
        }
        start = next;
    }
    Ok(found)
}

fn part_name(headers: &str) -> Option<String> {
    let fields = headers.split("\r\n").filter_map(|line| line.split_once(':'));
    let mut dispositions = fields.filter(|(name, _)| name.trim().eq_ignore_ascii_case("content-disposition"));
    parameter(dispositions.next()?.1, "name").filter(|_| dispositions.next().is_none())
}

/// The value of `name` in a header such as `form-data; name="model"`, if it is there once and only in that plain form.
fn parameter(header: &str, name: &str) -> Option<String> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let items = header.split(|c| {
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = is_quoted && c == '\\' && !is_escaped;
        c == ';' && !is_quoted
    });
    let pairs = items.filter_map(|item| item.split_once('=')).map(|(key, value)| (key.trim(), value.trim()));
    // RFC 2231 has other spellings, such as `name*` and `name*0`, which some servers read.
    let mut spellings = pairs.filter(|(key, _)| key.split('*').next().is_some_and(|it| it.eq_ignore_ascii_case(name)));
    let (_, value) = spellings.next().filter(|(key, _)| key.len() == name.len() && spellings.next().is_none())?;
    Some(value.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(value).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORM: &str = "--b\r\nContent-Disposition: form-data; filename=\"; name=\\\"model\\\"\"; name=file\r\n\r\n\
                        ; name=\"model\"\r\n\r\nother\r\n--bb\r\n\
                        \r\n--b\r\ncontent-disposition: form-data; NAME=model\r\n\r\nchat\r\n--b--\r\n";

    #[test]
    fn only_a_parts_own_name_counts() {
        assert_eq!(&FORM[find_field(FORM.as_bytes(), "b", "model").unwrap().unwrap()], "chat");
        assert_eq!(find_field(FORM.as_bytes(), "b", "absent"), Ok(None));
    }

    #[test]
    fn a_damaged_form_never_panics() {
        let mut random = fastrand::Rng::with_seed(0);
        let pieces = ["--b", "\r\n", "\r\n--b\r\n", "--", "Content-Disposition: x; name=model", "\"", "é", ";", "\\"];
        for _ in 0..20_000 {
            let form: String = (0..random.usize(..12)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            if let Ok(Some(range)) = find_field(form.as_bytes(), "b", "model") {
                assert!(form.as_bytes().get(range).is_some());
            }
        }
    }
}
