//! Takes secrets out of the errors in a stream of server-sent events, and leaves its answers as they are.

use serde_json::Value;

use crate::secrets::Secrets;

/// Buffers each event until it is complete, which delays nothing, since no client acts on part of an event.
#[derive(Default)]
pub(super) struct EventFilter {
    unfinished: Vec<u8>,
}

impl EventFilter {
    /// Takes the next chunk of the stream, and returns the filtered events that it completes.
    pub(super) fn push(&mut self, chunk: &[u8], secrets: &Secrets) -> Vec<u8> {
        let mut passed = Vec::with_capacity(chunk.len());
        for line in chunk.split_inclusive(|&byte| byte == b'\n') {
            self.unfinished.extend_from_slice(line);
            if self.unfinished.ends_with(b"\n\n") || self.unfinished.ends_with(b"\n\r\n") {
                passed.extend(self.flush(secrets));
            }
        }
        passed
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.unfinished.len()
    }

    /// Filters and returns whatever is buffered, as if it were a whole event.
    pub(super) fn flush(&mut self, secrets: &Secrets) -> Vec<u8> {
        let event = std::mem::take(&mut self.unfinished);
        let text = String::from_utf8_lossy(&event);
        if !text.lines().any(marks_error) {
            return event;
        }
        let hide = |line: &str| {
            let content = line.trim_end_matches(['\r', '\n']);
            let value = ["data:", "error:"].iter().find_map(|field| content.strip_prefix(field));
            let value = value.map_or(content, str::trim_start);
            let field = &content[..content.len() - value.len()];
            format!("{field}{}{}", secrets.hide_in_reply(value), &line[content.len()..])
        };
        text.split_inclusive('\n').map(hide).collect::<String>().into()
    }
}

/// Whether this line shows its event to be an error.
fn marks_error(line: &str) -> bool {
    let is_failure = |kind: &str| matches!(kind.rsplit('.').next(), Some("error" | "failed"));
    match line.split_once(':').unwrap_or((line, "")) {
        ("event", kind) => is_failure(kind.trim()),
        // This spares most tokens from being parsed as JSON.
        ("data", data) if !data.contains("error") && !data.contains("failed\"") => false,
        ("data", data) => match serde_json::from_str::<Value>(data) {
            Ok(value) => {
                let mut kinds = ["object", "type", "status"].iter().filter_map(|key| value[key].as_str());
                !value["error"].is_null() || !value["response"]["error"].is_null() || kinds.any(is_failure)
            }
            // An engine that does not escape its message sends an error that is not valid JSON.
            Err(_) => data.contains("\"error\""),
        },
        ("" | "id" | "retry", _) => false,
        // Any other line is a nonstandard `error:` field, or the rest of a message that has line breaks in it.
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_filtered_and_tokens_are_not_wherever_the_chunks_end() {
        let secrets = Secrets::of(&[("APIKEY".into(), "made-up-secret".into())].into());
        let token = "data: {\"error\":null,  \"text\":\"an error: password: swordfish é\"}\n\n";
        for error in [
            "data: {\"error\":{\"message\":\"$\"}}\n\n",
            "data:{\"message\":\"$\",\"object\":\"error\"}\r\n\r\n",
            "data: {\"message\":\"$\"}\nevent: response.failed\n\n",
            "data: {\"response\":{\"output\":\"$\"},\"type\":\"response.failed\"}\n\n",
            "event: error\ndata: $\n\n",
            "error: {\"message\":\"$\"}\n\n",
            "data: {\"error\": \"a \"$\"\n\nand $\"}\n\n",
        ] {
            let [sent, expected] = ["made-up-secret", "***"].map(|it| [token, &error.replace('$', it), token].concat());
            for size in 1..=sent.len() {
                let mut filter = EventFilter::default();
                let passed = sent.as_bytes().chunks(size).flat_map(|chunk| filter.push(chunk, &secrets));
                assert_eq!(String::from_utf8(passed.collect()).unwrap(), expected);
            }
        }
    }
}
