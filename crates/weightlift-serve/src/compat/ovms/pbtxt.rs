//! Parses protobuf's text format without a schema. Every field keeps its position in the file, for errors.

use weightlift::{Error, Result};

use crate::config::Document;

const MAX_DEPTH: usize = 32;
pub(super) const QUOTE_JSON_HINT: &str =
    "put the JSON in single quotes: plugin_config: '{\"KV_CACHE_PRECISION\": \"u8\"}'";

pub(super) struct Field {
    /// The name of an extension field includes its brackets, with any spaces removed.
    pub(super) name: String,
    pub(super) name_offset: usize,
    pub(super) value: FieldValue,
    pub(super) value_offset: usize,
}

pub(super) enum FieldValue {
    /// An unquoted value: a number, a boolean or a member of an enum.
    Word(String),
    Text(String),
    Message(Vec<Field>),
}

impl Field {
    /// The fields inside this one, of which there are none unless it is a message.
    pub(super) fn fields(&self) -> &[Field] {
        if let FieldValue::Message(fields) = &self.value { fields } else { &[] }
    }

    /// The trimmed value, unless it is a message.
    pub(super) fn scalar(&self) -> Option<&str> {
        if let FieldValue::Word(text) | FieldValue::Text(text) = &self.value { Some(text.trim()) } else { None }
    }
}

/// Parses the top-level fields. A list, as in `a: [1, 2]`, becomes one field for each item.
pub(super) fn parse(document: Document<'_>) -> Result<Vec<Field>> {
    Parser { document, offset: 0 }.message(None, 0)
}

struct Parser<'a> {
    document: Document<'a>,
    offset: usize,
}

impl<'a> Parser<'a> {
    fn rest(&self) -> &'a str {
        &self.document.text[self.offset..]
    }

    /// Skips space and comments, and returns the next character without consuming it.
    fn peek(&mut self) -> Option<char> {
        loop {
            self.take_while(|c| c.is_whitespace() || c == '\u{feff}');
            if !self.rest().starts_with('#') {
                return self.rest().chars().next();
            }
            self.take_while(|c| c != '\n');
        }
    }

    fn take_while(&mut self, predicate: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let taken = &rest[..rest.find(|c| !predicate(c)).unwrap_or(rest.len())];
        self.offset += taken.len();
        taken
    }

    /// Consumes `delimiter` if it comes next, and returns whether it did.
    fn eat(&mut self, delimiter: char) -> bool {
        let is_there = self.peek() == Some(delimiter);
        self.offset += usize::from(is_there);
        is_there
    }

    fn word(&mut self) -> &'a str {
        self.take_while(|c| c.is_ascii_alphanumeric() || "_.+-".contains(c))
    }

    fn expected(&mut self, what: &str) -> Error {
        let found = self.peek().map_or("the end of the file".into(), |c| format!("`{c}`"));
        self.document.syntax_error(self.offset, &format!("expected {what}, and found {found}"), |line| {
            if line.contains("plugin_config") {
                QUOTE_JSON_HINT
            } else {
                "write each field as `name: value`, with text in quotes, and start comments with #"
            }
        })
    }

    /// Parses fields up to `end`, which is the closing delimiter and the offset of the opening one. With `None`, it
    /// parses to the end of the file.
    fn message(&mut self, end: Option<(char, usize)>, depth: usize) -> Result<Vec<Field>> {
        let mut fields = Vec::new();
        loop {
            match (self.peek(), end) {
                (None, None) => return Ok(fields),
                (None, Some((delimiter, offset))) => {
                    return Err(self.document.error(
                        offset,
                        "this is never closed",
                        format!("add the missing `{delimiter}`"),
                    ));
                }
                (_, Some((delimiter, _))) if self.eat(delimiter) => return Ok(fields),
                _ => self.field(&mut fields, depth)?,
            }
        }
    }

    fn field(&mut self, fields: &mut Vec<Field>, depth: usize) -> Result<()> {
        let name_offset = self.offset;
        let name = self.name()?;
        if !self.eat(':') && !matches!(self.peek(), Some('{' | '<' | '[')) {
            return Err(self.expected(&format!("`:` after `{name}`")));
        }
        let is_list = self.eat('[');
        while !(is_list && self.eat(']')) {
            self.peek();
            let value_offset = self.offset;
            let value = self.value(&name, depth)?;
            fields.push(Field { name: name.clone(), name_offset, value, value_offset });
            if !is_list {
                break;
            }
            if !self.eat(',') && self.peek() != Some(']') {
                return Err(self.expected("`,` or `]`"));
            }
        }
        let _ = self.eat(',') || self.eat(';');
        Ok(())
    }

    fn name(&mut self) -> Result<String> {
        let name: String = if self.eat('[') {
            let inside = self.take_while(|c| c.is_ascii_alphanumeric() || c.is_whitespace() || "_./".contains(c));
            if !self.eat(']') {
                return Err(self.expected("`]`"));
            }
            format!("[{}]", inside.split_whitespace().collect::<String>())
        } else {
            self.word().into()
        };
        if name.is_empty() || name.len() > 200 { Err(self.expected("the name of a field")) } else { Ok(name) }
    }

    fn value(&mut self, name: &str, depth: usize) -> Result<FieldValue> {
        let offset = self.offset;
        if let Some((_, end)) = [('{', '}'), ('<', '>')].into_iter().find(|&(start, _)| self.eat(start)) {
            if matches!(self.peek(), Some('"' | '\'')) {
                let hint = QUOTE_JSON_HINT.replace("plugin_config", name);
                return Err(self.document.error(offset, format!("`{name}` has JSON with no quotes around it"), hint));
            }
            if depth == MAX_DEPTH {
                let what = format!("messages are nested more than {MAX_DEPTH} deep");
                return Err(self.document.error(offset, what, "look for a missing closing brace"));
            }
            return self.message(Some((end, offset)), depth + 1).map(FieldValue::Message);
        }
        if !matches!(self.peek(), Some('"' | '\'')) {
            let word = self.word();
            let expected = format!("a value for `{name}`");
            return if word.is_empty() { Err(self.expected(&expected)) } else { Ok(FieldValue::Word(word.into())) };
        }
        let mut bytes = Vec::new();
        while let Some(quote @ ('"' | '\'')) = self.peek() {
            self.text(quote, &mut bytes)?;
        }
        let not_text =
            || self.document.error(offset, format!("`{name}` is not UTF-8 text"), "write its letters as they are");
        String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).map(FieldValue::Text).ok_or_else(not_text)
    }

    /// Parses one quoted string, and appends it to `bytes`.
    fn text(&mut self, quote: char, bytes: &mut Vec<u8>) -> Result<()> {
        let start = self.offset;
        self.offset += 1;
        loop {
            bytes.extend(self.take_while(|c| c != quote && c != '\\' && c != '\n').bytes());
            let offset = self.offset;
            let next = self.rest().chars().next();
            self.offset += usize::from(next.is_some());
            match next {
                Some('\\') => self.escape(bytes).ok_or_else(|| {
                    self.document.error(offset, "this escape is not known", "in a path, write / or \\\\ for each \\")
                })?,
                Some(c) if c == quote => return Ok(()),
                _ => return Err(self.document.error(start, "this text is never closed", "end it on the same line")),
            }
        }
    }

    /// Parses what follows a backslash, and appends it to `bytes`. Returns `None` if it is not a valid escape.
    fn escape(&mut self, bytes: &mut Vec<u8>) -> Option<()> {
        let kind = self.rest().chars().next()?;
        let (skip, radix, max_digits) = match kind {
            '0'..='7' => (0, 8, 3),
            'x' | 'X' => (1, 16, 2),
            'u' => (1, 16, 4),
            'U' => (1, 16, 8),
            _ => {
                bytes.push(b"\x07\x08\x0c\n\r\t\x0b?\\'\""["abfnrtv?\\'\"".find(kind)?]);
                self.offset += 1;
                return Some(());
            }
        };
        let digits = &self.rest()[skip..];
        let digits = &digits[..digits.chars().take(max_digits).take_while(|c| c.is_digit(radix)).count()];
        let number = u32::from_str_radix(digits, radix).ok()?;
        self.offset += skip + digits.len();
        match kind {
            'u' | 'U' => bytes.extend(char::from_u32(number)?.to_string().bytes()),
            _ => bytes.push(number.try_into().ok()?),
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flat(fields: &[Field]) -> String {
        let show = |field: &Field| match &field.value {
            FieldValue::Word(word) => format!("{}={word}", field.name),
            FieldValue::Text(text) => format!("{}={text:?}", field.name),
            FieldValue::Message(inner) => format!("{}({})", field.name, flat(inner)),
        };
        fields.iter().map(show).collect::<Vec<_>>().join(" ")
    }

    fn read(text: &str) -> String {
        parse(Document { name: "g", text }).map_or_else(|error| error.message().into(), |fields| flat(&fields))
    }

    const ALL: &str = r#"a: 1; b < c: 'x\'' "\x41\101\u00e9" >, # d: 2
        e: [T, -2.5] f [{ }, { g: "é#" }] [x.y / z.W]: { h: [] }"#;

    #[test]
    fn every_form_of_the_format_is_read() {
        assert_eq!(read(ALL), r#"a=1 b(c="x'AAé") e=T e=-2.5 f() f(g="é#") [x.y/z.W]()"#);
    }

    #[test]
    fn an_error_has_its_line_and_column() {
        for (text, start) in [
            ("a {\n  b: {\"c\": 1}\n}", "g:2:6: `b` has JSON"),
            ("a {\n b {\n}", "g:1:3: this is never closed"),
            ("a: 'b\n'", "g:1:4: this text is never closed"),
            ("a: 'C:\\models'", "g:1:7: this escape"),
            ("a = 1", "g:1:3: expected `:` after `a`, and found `=`"),
            ("a: 1 }", "g:1:6: expected the name"),
            (&"a{".repeat(100_000), "g:1:66: messages are nested"),
        ] {
            assert!(read(text).starts_with(start), "{}", read(text));
        }
    }

    #[test]
    fn a_file_with_any_stretch_left_out_is_read_or_refused_with_a_place() {
        let cuts: Vec<_> = ALL.char_indices().map(|(offset, _)| offset).chain([ALL.len()]).collect();
        for (from, to) in cuts.iter().flat_map(|from| cuts.iter().map(move |to| (*from, *to))) {
            if let Err(error) = parse(Document { name: "g", text: &format!("{}{}", &ALL[..from], &ALL[to..]) }) {
                assert!(error.message().starts_with("g:"));
            }
        }
    }
}
