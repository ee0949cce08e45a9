//! Fields of a request that an engine accepts and does not act on, so that a client would get a wrong answer unawares.
//!
//! Fields that have no bearing on the answer, such as `user` and `store`, are not among them.

use serde_json::Value;

pub(crate) struct IgnoredField {
    pub(crate) name: &'static str,
    /// The values, as JSON, that ask for what the engine does anyway. Null is always one.
    pub(crate) harmless: &'static [&'static str],
}

pub(super) const fn ignored(name: &'static str, harmless: &'static [&'static str]) -> IgnoredField {
    IgnoredField { name, harmless }
}

/// OpenAI's fields that several engines ignore.
impl IgnoredField {
    pub(super) const AUDIO: Self = ignored("audio", &[]);
    pub(super) const BACKGROUND: Self = ignored("background", &["false"]);
    pub(super) const BEST_OF: Self = ignored("best_of", &["1"]);
    pub(super) const CONTEXT_MANAGEMENT: Self = ignored("context_management", &["[]"]);
    pub(super) const CONVERSATION: Self = ignored("conversation", &[]);
    pub(super) const ECHO: Self = ignored("echo", &["false"]);
    pub(super) const FUNCTIONS: Self = ignored("functions", &["[]"]);
    pub(super) const FUNCTION_CALL: Self = ignored("function_call", &[r#""none""#, r#""auto""#]);
    pub(super) const MAX_TOOL_CALLS: Self = ignored("max_tool_calls", &[]);
    pub(super) const MODALITIES: Self = ignored("modalities", &[r#"["text"]"#]);
    pub(super) const MODERATION: Self = ignored("moderation", &[]);
    pub(super) const REASONING: Self = ignored("reasoning", &["{}"]);
    pub(super) const REASONING_EFFORT: Self = ignored("reasoning_effort", &[]);
    pub(super) const STORED_PROMPT: Self = ignored("prompt", &[]);
    pub(super) const TEXT: Self = ignored("text", &["{}", r#"{"format": {"type": "text"}}"#]);
    pub(super) const TRUNCATION: Self = ignored("truncation", &[r#""disabled""#]);
    pub(super) const VERBOSITY: Self = ignored("verbosity", &[r#""medium""#]);
    pub(super) const WEB_SEARCH: Self = ignored("web_search_options", &[]);

    /// `value` is JSON, or the plain text of a form's field.
    pub(crate) fn is_harmless(&self, value: &[u8]) -> bool {
        // No harmless value is long, and a long one is not worth parsing.
        if value.len() > 256 {
            return false;
        }
        let value: Value = serde_json::from_slice(value).unwrap_or_else(|_| String::from_utf8_lossy(value).into());
        let equals = |other: Value| value == other || (value.is_number() && value.as_f64() == other.as_f64());
        value.is_null() || self.harmless.iter().any(|text| serde_json::from_str(text).is_ok_and(equals))
    }
}
