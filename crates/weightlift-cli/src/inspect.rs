//! `weightlift inspect`.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use serde_json::json;
use weightlift::internal::{Size, printable};
use weightlift::{Result, TensorInfo, Value};

use crate::args::SourceArgs;
use crate::{hints, output};

/// The most characters that a column of names is padded to, and that are shown of a metadata value.
const MAX_WIDTH: usize = 80;

/// The result of `inspect`: a checkpoint's files, metadata and tensors.
#[derive(Serialize)]
pub(crate) struct Inspected {
    files: Vec<File>,
    metadata: BTreeMap<String, serde_json::Value>,
    tensors: Vec<Tensor>,
    dtypes: BTreeMap<&'static str, Totals>,
    total: Totals,
    warnings: Vec<serde_json::Value>,
}

#[derive(Serialize)]
struct File {
    name: String,
    size: u64,
    chosen: bool,
    reason: String,
}

#[derive(Serialize)]
struct Tensor {
    name: String,
    dtype: &'static str,
    shape: Vec<u64>,
    nbytes: u64,
    file: String,
}

/// Sums over the tensors of one dtype, or over all tensors.
#[derive(Serialize, Default)]
struct Totals {
    tensors: u64,
    parameters: u64,
    bytes: u64,
}

impl Totals {
    fn add(&mut self, tensor: &TensorInfo) {
        self.tensors += 1;
        self.parameters = self.parameters.saturating_add(tensor.shape().iter().product());
        self.bytes = self.bytes.saturating_add(tensor.nbytes());
    }
}

pub(crate) fn run(args: &SourceArgs) -> Result<Inspected> {
    let checkpoint = args.open()?;
    let mut dtypes = BTreeMap::<_, Totals>::new();
    let mut total = Totals::default();
    for tensor in checkpoint.tensors() {
        dtypes.entry(tensor.dtype().name()).or_default().add(tensor);
        total.add(tensor);
    }
    let files = checkpoint.files().iter().cloned();
    let files = files.map(|file| File { name: file.name, size: file.size, chosen: file.chosen, reason: file.reason });
    let tensors = checkpoint.tensors().iter().map(|tensor| Tensor {
        name: tensor.name().into(),
        dtype: tensor.dtype().name(),
        shape: tensor.shape().into(),
        nbytes: tensor.nbytes(),
        file: tensor.file().into(),
    });
    Ok(Inspected {
        files: files.collect(),
        metadata: checkpoint.metadata().iter().map(|(key, value)| (key.clone(), to_json(value))).collect(),
        tensors: tensors.collect(),
        dtypes,
        total,
        warnings: output::warnings(&checkpoint),
    })
}

fn to_json(value: &Value) -> serde_json::Value {
    match value {
        Value::Bool(value) => json!(value),
        Value::Int(value) => serde_json::Number::from_i128(*value).into(),
        Value::Float(value) => json!(value),
        Value::Text(value) => json!(value),
        Value::List(values) => values.iter().map(to_json).collect(),
        Value::Map(values) => values.iter().map(|(key, value)| (key.as_str(), to_json(value))).collect(),
        _ => serde_json::Value::Null,
    }
}

fn column_width<'a>(names: impl Iterator<Item = &'a String>) -> usize {
    names.map(|name| name.chars().count()).max().unwrap_or(0).min(MAX_WIDTH)
}

impl fmt::Display for Inspected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The longest list comes first, so that the others stay on the screen.
        writeln!(f, "tensors")?;
        let width = column_width(self.tensors.iter().map(|tensor| &tensor.name));
        for Tensor { name, dtype, shape, nbytes, .. } in &self.tensors {
            writeln!(f, "  {:width$}  {dtype:7}  {:>10}  {shape:?}", printable(name), Size(*nbytes))?;
        }
        if !self.metadata.is_empty() {
            writeln!(f, "\nmetadata")?;
        }
        let width = column_width(self.metadata.keys());
        for (key, value) in &self.metadata {
            let text = value.to_string();
            let text = match (value.as_array(), text.char_indices().nth(MAX_WIDTH)) {
                (_, None) => text,
                (Some(values), Some(_)) => format!("a list of {} values", values.len()),
                (None, Some((cut, _))) => format!("{}...", &text[..cut]),
            };
            writeln!(f, "  {:width$}  {}", printable(key), printable(&text))?;
        }
        writeln!(f, "\nfiles")?;
        let width = column_width(self.files.iter().map(|file| &file.name));
        for File { name, size, chosen, reason } in &self.files {
            let size = if name.ends_with('/') { String::new() } else { Size(*size).to_string() };
            writeln!(
                f,
                "  {:7}  {:width$}  {size:>10}  {}",
                if *chosen { "chosen" } else { "skipped" },
                printable(name),
                hints::reword(reason)
            )?;
        }
        writeln!(f, "\n{:13}  {:>8}  {:>15}  {:>10}", "dtype", "tensors", "parameters", "bytes")?;
        for (name, Totals { tensors, parameters, bytes }) in self.dtypes.iter().chain([(&"all", &self.total)]) {
            writeln!(f, "  {name:11}  {tensors:>8}  {parameters:>15}  {:>10}", Size(*bytes))?;
        }
        Ok(())
    }
}
