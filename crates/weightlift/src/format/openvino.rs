//! The weights of an OpenVINO model, which the model manager's worker reads. Only its graph says where tensors lie.

use super::{Entry, ParseStop, Parsed, Table, View, impostor};
use crate::base::error::ErrorCode;
use crate::format::dtype::Dtype;

pub(crate) const WEIGHTS: &str = "openvino_model.bin";
pub(crate) const COMPANIONS: [&str; 5] = [
    "openvino_detokenizer.bin",
    "openvino_detokenizer.xml",
    "openvino_model.xml",
    "openvino_tokenizer.bin",
    "openvino_tokenizer.xml",
];

/// The whole file is one tensor of bytes, named `weights`.
pub(super) fn parse(view: &View) -> Parsed<Table> {
    let size = view.size();
    // Raw weights can start with any bytes, so only what is too small to be a model is judged by them.
    match impostor(view.head(), "weights") {
        Some(error) if error.code() == ErrorCode::LfsPointer || size < 4096 => Err(ParseStop::Fail(error)),
        _ => {
            let (name, shape) = ("weights".into(), vec![size]);
            let entry = Entry { name, dtype: Dtype::U8, shape, nbytes: size, range: 0..size, encoding: None };
            Ok(Table { entries: vec![entry], ..Table::default() })
        }
    }
}
