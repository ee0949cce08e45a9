//! Merges pages in Prometheus's text format, and labels each sample with its model.
//!
//! The format wants each family in one piece, and one bad line fails a whole scrape. So lines are sorted into their
//! families, and those that do not parse are left out.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

const TYPES: [&str; 5] = ["counter", "gauge", "histogram", "summary", "untyped"];

struct Family {
    kind: &'static str,
    help: String,
    /// Whole lines.
    samples: String,
}

#[derive(Default)]
pub(super) struct MergedExposition(BTreeMap<String, Family>);

impl MergedExposition {
    /// Adds the samples of one engine. Those of a family that an earlier engine gave another type are left out.
    pub(super) fn add(&mut self, model: &str, page: &str) {
        let model = model.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let (mut helps, mut kinds) = (BTreeMap::new(), BTreeMap::new());
        for line in page.lines().map(str::trim) {
            if let Some((name, help)) = line.strip_prefix("# HELP ").and_then(|rest| rest.split_once(' ')) {
                helps.insert(name, help);
            } else if let Some((name, kind)) = line.strip_prefix("# TYPE ").and_then(|rest| rest.split_once(' ')) {
                kinds.extend(TYPES.into_iter().find(|known| *known == kind).map(|kind| (name, kind)));
            } else if let Some((name, labels, value)) = parse_sample(line)
                && !name.starts_with("weightlift_")
            {
                let whole = ["_bucket", "_sum", "_count"].iter().find_map(|part| name.strip_suffix(part));
                let whole = whole.filter(|whole| matches!(kinds.get(whole), Some(&"histogram" | &"summary")));
                let family_name = whole.unwrap_or(name);
                let kind = kinds.get(family_name).copied().unwrap_or("untyped");
                let family = self.0.entry(family_name.into()).or_insert_with(|| Family {
                    kind,
                    help: helps.get(family_name).copied().unwrap_or_default().into(),
                    samples: String::new(),
                });
                if family.kind == kind {
                    let _ = writeln!(family.samples, "{name}{{model=\"{model}\"{labels}}} {value}");
                }
            }
        }
    }
}

impl fmt::Display for MergedExposition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, Family { kind, help, samples }) in &self.0 {
            if !help.is_empty() {
                writeln!(f, "# HELP {name} {help}")?;
            }
            write!(f, "# TYPE {name} {kind}\n{samples}")?;
        }
        Ok(())
    }
}

/// Returns a sample's name, its labels with a comma before each, and its value. A timestamp is dropped.
fn parse_sample(line: &str) -> Option<(&str, String, &str)> {
    let (name, mut rest) = split_name(line)?;
    let mut labels = String::new();
    if let Some(inside) = rest.trim_start().strip_prefix('{') {
        let mut seen = Vec::new();
        rest = inside.trim_start();
        while !rest.starts_with('}') {
            let (label, after) = split_name(rest)?;
            // Prometheus renames a target's label that clashes with one of its own in the same way.
            let label = if label == "model" { "exported_model" } else { label };
            let (value, after) = split_quoted(after.trim_start().strip_prefix('=')?.trim_start())?;
            if label.contains(':') || label.starts_with("__") || seen.contains(&label) {
                return None;
            }
            seen.push(label);
            labels.extend([",", label, "=", value]);
            rest = after.trim_start_matches([' ', ',']);
        }
        rest = &rest[1..];
    }
    let text = rest.split_whitespace().next()?;
    // C++ prints `-nan` and `inf`, which not every reader takes.
    let value = match text.parse().ok()? {
        f64::INFINITY => "+Inf",
        f64::NEG_INFINITY => "-Inf",
        number if number.is_nan() => "NaN",
        _ => text,
    };
    Some((name, labels, value))
}

fn split_name(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':')?;
    (end > 0 && !text.starts_with(|c: char| c.is_ascii_digit())).then(|| text.split_at(end))
}

/// Splits `text` after the quoted value with which it starts.
fn split_quoted(text: &str) -> Option<(&str, &str)> {
    let mut bytes = text.strip_prefix('"')?.bytes().enumerate();
    loop {
        match bytes.next()? {
            (at, b'"') => return Some(text.split_at(at + 2)),
            (_, b'\\') if !matches!(bytes.next()?.1, b'\\' | b'"' | b'n') => return None,
            _ => {}
        }
    }
}
