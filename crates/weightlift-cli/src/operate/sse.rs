//! Splits a stream of bytes into server-sent events. It does no I/O.

#[derive(Debug, Default, PartialEq)]
pub(super) struct Event {
    /// Its `event` field, or nothing.
    pub(super) kind: String,
    pub(super) data: String,
}

#[derive(Default)]
pub(super) struct EventParser {
    line: Vec<u8>,
    event: Event,
}

impl EventParser {
    /// Takes the next chunk, and returns the events that it completes. Those without data are left out.
    pub(super) fn push(&mut self, chunk: &[u8]) -> Vec<Event> {
        let mut complete = Vec::new();
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(piece);
            if self.line.ends_with(b"\n") {
                let line = std::mem::take(&mut self.line);
                complete.extend(self.push_line(String::from_utf8_lossy(&line).trim_end_matches(['\r', '\n'])));
            }
        }
        complete
    }

    fn push_line(&mut self, line: &str) -> Option<Event> {
        if line.is_empty() {
            let mut event = std::mem::take(&mut self.event);
            return event.data.pop().map(|_newline| event);
        }
        let (field, value) = line.split_once(':').unwrap_or((line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match field {
            "event" => self.event.kind = value.into(),
            "data" => self.event.data.extend([value, "\n"]),
            // Some versions of llama.cpp report an error in a field of this name.
            "error" => self.event = Event { kind: field.into(), data: format!("{value}\n") },
            _ => {}
        }
        None
    }

    /// The size of the event that is not complete yet.
    pub(super) fn buffered_bytes(&self) -> usize {
        self.line.len() + self.event.data.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_wherever_the_chunks_end() {
        let stream = ":\n\nevent: log\ndata: é\r\ndata:two\r\n\r\nid: 1\ndata: {}\n\nerror: no\n\ndata: unfinished\n";
        let expected = [("log", "é\ntwo"), ("", "{}"), ("error", "no")];
        let expected = expected.map(|(kind, data)| Event { kind: kind.into(), data: data.into() });
        for size in 1..=stream.len() {
            let mut parser = EventParser::default();
            let events: Vec<_> = stream.as_bytes().chunks(size).flat_map(|chunk| parser.push(chunk)).collect();
            assert_eq!(events, expected);
        }
    }
}
