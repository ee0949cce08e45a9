//! Typed access to a TOML document, in which every error has a line and a column.
//!
//! No error quotes a value, since any of them may be a secret.

use std::ops::Range;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use weightlift::internal::parse_size;
use weightlift::{Error, ErrorCode, Result};

use crate::failure::nearest;

/// The text of a config file in any syntax, for making errors that point into it.
#[derive(Clone, Copy)]
pub(crate) struct Document<'a> {
    /// The file's name, as errors show it.
    pub(crate) name: &'a str,
    pub(crate) text: &'a str,
}

impl<'a> Document<'a> {
    /// An error whose message starts with the line and column of the byte at `offset`.
    pub(crate) fn error(self, offset: usize, message: impl AsRef<str>, hint: impl AsRef<str>) -> Error {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        Error::new(ErrorCode::BadConfig, format!("{}:{line}:{column}: {}", self.name, message.as_ref()), hint)
    }

    /// A syntax error at `offset`. If that line has curly quotes, they are blamed. Otherwise `hint` is called with it.
    pub(crate) fn syntax_error(self, offset: usize, message: &str, hint: impl FnOnce(&str) -> &'static str) -> Error {
        let start = self.text[..self.text.floor_char_boundary(offset)].rfind('\n').map_or(0, |end| end + 1);
        let line = self.text[start..].lines().next().unwrap_or_default();
        if line.contains(['“', '”', '‘', '’']) {
            return self.error(offset, message, "write straight quotes in place of the curly ones");
        }
        self.error(offset, message, hint(line))
    }

    /// Parses the text as TOML.
    pub(super) fn parse(self) -> Result<Spanned<DeValue<'a>>> {
        let table = DeTable::parse(self.text).map_err(|error| {
            let message = format!("syntax error: {}", error.message().replace('\n', "; "));
            self.syntax_error(error.span().map_or(0, |span| span.start), &message, |line| {
                if line.contains(['\u{a0}', '\u{200b}', '\u{feff}']) {
                    "this line has an invisible character that is not a plain space; type it again"
                } else if error.message().contains("duplicate") {
                    "give each key and each table once"
                } else if line.contains('\\') {
                    "write text that has backslashes in 'single quotes'"
                } else {
                    "write TOML, as in `[models.chat]` and `source = \"s3://models/llama\"`, with text in quotes"
                }
            })
        })?;
        Ok(Spanned::new(table.span(), DeValue::Table(table.into_inner())))
    }

    pub(super) fn root(self, value: &'a Spanned<DeValue<'a>>) -> TomlEntry<'a> {
        TomlEntry { document: self, key: "", key_offset: 0, value: value.get_ref(), span: value.span() }
    }
}

/// A key and its value, with their positions in the document. An item of a list has the list's key.
#[derive(Clone)]
pub(super) struct TomlEntry<'a> {
    document: Document<'a>,
    pub(super) key: &'a str,
    key_offset: usize,
    value: &'a DeValue<'a>,
    span: Range<usize>,
}

impl<'a> TomlEntry<'a> {
    pub(super) fn key_error(&self, message: impl AsRef<str>, hint: impl AsRef<str>) -> Error {
        self.document.error(self.key_offset, message, hint)
    }

    pub(super) fn value_error(&self, message: impl AsRef<str>, hint: impl AsRef<str>) -> Error {
        self.document.error(self.span.start, message, hint)
    }

    fn type_error(&self, kind: &str, example: &str) -> Error {
        self.value_error(format!("`{}` must be {kind}", self.key), format!("write it like {example}"))
    }

    pub(super) fn is_table(&self) -> bool {
        matches!(self.value, DeValue::Table(_))
    }

    /// The error for a key that is not among `known`. `place` is a phrase such as "in [server]".
    pub(super) fn unknown_key(&self, place: &str, known: &[&str]) -> Error {
        let all = known.join(", ");
        let hint = match nearest(self.key, known.iter().copied()) {
            Some(near) => format!("did you mean `{near}`? The keys are {all}"),
            None => format!("the keys are {all}"),
        };
        self.key_error(format!("unknown key `{}` {place}", self.key), hint)
    }

    /// The entries of this table, in the file's order.
    pub(super) fn table(&self) -> Result<Vec<Self>> {
        let DeValue::Table(table) = self.value else { return Err(self.type_error("a table", "[models.chat]")) };
        let entries = table.iter().map(|(key, value)| Self {
            document: self.document,
            key: key.get_ref(),
            key_offset: key.span().start,
            value: value.get_ref(),
            span: value.span(),
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|entry| entry.key_offset);
        Ok(entries)
    }

    /// The items of this list. `example` is shown in the error if it is not a list.
    pub(super) fn list(&self, example: &str) -> Result<Vec<Self>> {
        let DeValue::Array(items) = self.value else { return Err(self.type_error("a list", example)) };
        Ok(items.iter().map(|item| Self { value: item.get_ref(), span: item.span(), ..self.clone() }).collect())
    }

    /// The value as trimmed text, which may not be empty.
    pub(super) fn text(&self) -> Result<&'a str> {
        match self.value {
            DeValue::String(text) if !text.trim().is_empty() && !text.contains('\0') => Ok(text.trim()),
            _ => Err(self.type_error("text that is not empty", "\"this\", in quotes")),
        }
    }

    /// The value as untrimmed text. A number or a boolean is accepted too, as it was written.
    pub(super) fn scalar(&self) -> Result<&'a str> {
        match self.value {
            DeValue::String(text) if !text.contains('\0') => Ok(text),
            DeValue::Integer(number) if number.radix() == 10 => Ok(number.as_str()),
            DeValue::Float(number) => Ok(number.as_str()),
            DeValue::Boolean(on) => Ok(if *on { "true" } else { "false" }),
            _ => Err(self.type_error("text or a number", "\"this\", in quotes")),
        }
    }

    /// Parses the trimmed, lower-case value. If that fails, the error says that it must be `kind`, like `example`.
    fn parse_scalar<T>(&self, kind: &str, example: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let scalar = self.scalar().ok().map(|scalar| scalar.trim().to_ascii_lowercase());
        scalar.and_then(|scalar| parse(&scalar)).ok_or_else(|| self.type_error(kind, example))
    }

    pub(super) fn boolean(&self) -> Result<bool> {
        self.parse_scalar("true or false", "true", |scalar| scalar.parse().ok())
    }

    pub(super) fn number(&self, min: u32, max: u32) -> Result<u32> {
        let kind = format!("a whole number from {min} to {max}");
        self.parse_scalar(&kind, &min.to_string(), |scalar| scalar.parse().ok().filter(|n| (min..=max).contains(n)))
    }

    pub(super) fn size(&self) -> Result<u64> {
        self.parse_scalar("a size above zero", "\"512MiB\" or \"1.5GB\"", |scalar| parse_size("", scalar).ok())
    }

    pub(super) fn duration(&self) -> Result<Duration> {
        self.parse_scalar("a time", "\"30s\", \"5m\" or \"1h30m\"", weightlift::internal::duration)
    }

    pub(super) fn nonzero_duration(&self) -> Result<Duration> {
        match self.duration()? {
            Duration::ZERO => Err(self.value_error(format!("`{}` is zero", self.key), "give a time above zero")),
            time => Ok(time),
        }
    }

    pub(super) fn duration_or_never(&self) -> Result<Option<Duration>> {
        let parse = |scalar: &str| {
            if scalar == "never" { Some(None) } else { weightlift::internal::duration(scalar).map(Some) }
        };
        self.parse_scalar("a time", "\"30s\", \"5m\", \"1h30m\" or \"never\"", parse)
    }
}
