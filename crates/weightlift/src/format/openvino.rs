//! The weights file of an OpenVINO model, which the model manager's worker reads.
//!
//! The file has no header: only the model's XML graph says where each tensor lies.

use super::{Entry, ParseStop, Parsed, Table, View, wrong_file_type};
use crate::base::error::ErrorCode;
use crate::format::dtype::Dtype;

/// The name of the weights file.
pub(crate) const WEIGHTS: &str = "openvino_model.bin";
/// The names of the weights and of the graph in a version's folder of OpenVINO Model Server.
pub(crate) const PLAIN_WEIGHTS: &str = "model.bin";
pub(crate) const PLAIN_GRAPH: &str = "model.xml";
/// The model's other OpenVINO files: its graph, tokenizer and detokenizer.
pub(crate) const COMPANIONS: [&str; 6] = [
    PLAIN_GRAPH,
    "openvino_detokenizer.bin",
    "openvino_detokenizer.xml",
    "openvino_model.xml",
    "openvino_tokenizer.bin",
    "openvino_tokenizer.xml",
];

/// Describes the whole file as one tensor of bytes, named `weights`.
pub(super) fn parse(view: &View) -> Parsed<Table> {
    let size = view.size();
    // Raw weights can start with any bytes. So a file that looks like something else is refused only if it is a Git LFS
    // pointer, or too small to be a model.
    match wrong_file_type(view.head(), "weights") {
        Some(error) if error.code() == ErrorCode::LfsPointer || size < 4096 => Err(ParseStop::Fail(error)),
        _ => {
            let entry = Entry {
                name: "weights".into(),
                dtype: Dtype::U8,
                shape: vec![size],
                nbytes: size,
                range: 0..size,
                encoding: None,
            };
            Ok(Table { entries: vec![entry], ..Table::default() })
        }
    }
}
