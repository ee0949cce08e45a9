//! Picks the errors out of an engine's log.

use std::sync::LazyLock;

use regex_lite::Regex;

use crate::engines::Engine;

/// The first line of a Python exception's message, or of one of weightlift's own errors.
static EXCEPTION: LazyLock<Regex> =
    LazyLock::new(|| crate::support::regex(r"^(?:[\w.]*(?:Error|Exception)|error\[\w+\])(?::|$)"));
/// Words that show a line to be an error although it has no level.
static ERROR_WORDS: LazyLock<Regex> = LazyLock::new(|| {
    crate::support::regex(r"(?i)(^|: )error\b|No such option|Invalid value|unexpected extra arg|No space left")
});
/// A line that starts with one of these is not part of the exception before it.
const UNRELATED_STARTS: [&str; 8] =
    ["Traceback", "During handling", "The above", "Process ", "INFO", "[W", "/", "  File "];
/// The most lines after its first that are taken as part of an exception's message.
const MAX_CONTINUATION_LINES: usize = 8;

pub(super) struct LoggedError {
    pub(super) text: String,
    pub(super) is_exception: bool,
    /// The index in the log of the line after its last.
    pub(super) end: usize,
}

/// A line of the log without the prefix that the engine gave it.
struct LogLine<'a> {
    /// The first letter of its severity, such as `E` for an error.
    level: Option<char>,
    text: &'a str,
}

impl<'a> LogLine<'a> {
    fn parse(line: &'a str, prefix: &Regex) -> Self {
        let Some(found) = prefix.captures(line) else { return Self { level: None, text: line } };
        let level = found.name("level").and_then(|level| level.as_str().chars().next());
        Self { level, text: &line[found[0].len()..] }
    }
}

/// The errors in the order printed. Of a chain of exceptions, Python prints the root cause first.
pub(super) fn find(engine: Engine, log: &[String]) -> Vec<LoggedError> {
    let prefix = crate::support::regex(&format!("^(?:{})", engine.driver().log_prefix()));
    let lines: Vec<_> = log.iter().map(|line| LogLine::parse(line, &prefix)).collect();
    let mut errors = Vec::new();
    for (index, &LogLine { level, text }) in lines.iter().enumerate() {
        // Warnings quote exceptions that were handled, and the indented lines of a traceback quote source code.
        if matches!(level, Some('W' | 'I' | 'D')) || text.starts_with("  ") {
            continue;
        }
        if EXCEPTION.is_match(text) {
            let message = exception_message(&lines[index..]);
            errors.push(LoggedError { text: message.join("\n"), is_exception: true, end: index + message.len() });
        } else if (level == Some('E') && !text.starts_with("Traceback")) || ERROR_WORDS.is_match(text) {
            // Some argument parsers draw a box around their errors.
            errors.push(LoggedError {
                text: text.trim_matches(['│', ' ']).into(),
                is_exception: false,
                end: index + 1,
            });
        }
    }
    errors.retain(|error| !error.text.is_empty());
    errors
}

/// The lines of the exception that starts at `lines[0]`. One of weightlift's ends with its hint.
fn exception_message<'a>(lines: &[LogLine<'a>]) -> Vec<&'a str> {
    let mut message = vec![lines[0].text];
    for line in lines[1..].iter().take(MAX_CONTINUATION_LINES) {
        if line.text.starts_with("hint: ") {
            message.push(line.text);
            break;
        }
        let is_unrelated = UNRELATED_STARTS.iter().any(|start| line.text.starts_with(start));
        if line.level != lines[0].level || line.text.is_empty() || is_unrelated {
            break;
        }
        message.push(line.text);
    }
    message
}
