//! The entry points of the fuzz targets. Each panics if its parser breaks a promise.

use crate::discover::resolve::Index;
use crate::fetch::verify::blocks::audit as audit_block_manifest;
use crate::format::{Format, audit};

pub fn safetensors(file: &[u8]) {
    let _ = audit::parse(Format::Safetensors, file);
}

pub fn pytorch(file: &[u8]) {
    let _ = audit::parse(Format::Pytorch, file);
}

pub fn gguf(file: &[u8]) {
    let _ = audit::parse(Format::Gguf, file);
}

pub fn tensorizer(file: &[u8]) {
    let _ = audit::parse(Format::Tensorizer, file);
}

pub fn block_manifest(file: &[u8]) {
    audit_block_manifest(file);
}

pub fn index(file: &[u8]) {
    if let Err(error) = Index::parse(file, "index") {
        assert!(!error.hint().is_empty() && !error.message().contains(char::is_control), "{error}");
    }
}
