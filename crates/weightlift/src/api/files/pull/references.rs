//! The files and folders that a model's configs name.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::discover::resolve::parse_config;
use crate::store::normalize_relative_path;

/// The paths that were found in a model's configs, relative to the model's folder.
#[derive(Default)]
pub(super) struct References {
    /// Values that look like the names of files. Not all of them exist.
    pub(super) files: BTreeSet<String>,
    /// The folders of modules, such as a sentence-transformers model's.
    pub(super) folders: BTreeSet<String>,
    /// The file or index that config.json names as the weights, in `transformers_weights`.
    pub(super) weights: Option<String>,
    /// Whether the model brings code of its own, which may import more from subfolders.
    pub(super) has_code: bool,
}

/// Whether this is the name of a config, whose values may name other files.
pub(super) fn is_config(name: &str) -> bool {
    name == "modules.json" || (name.ends_with("config.json") && !name.starts_with('.'))
}

impl References {
    /// Adds the references in the config `name`. One that cannot be parsed is ignored, and left for the engine to
    /// report.
    pub(super) fn add(&mut self, name: &str, text: &[u8]) {
        let Ok(config) = parse_config(text) else { return };
        // A sentence-transformers `Router` lists its modules' folders as the keys of `types`.
        let routed = config["types"].as_object().filter(|_| name == "router_config.json");
        self.folders.extend(routed.into_iter().flatten().filter_map(|(folder, _)| normalize_relative_path(folder)));
        if name == "config.json" {
            self.weights = config["transformers_weights"].as_str().and_then(normalize_relative_path);
        }
        self.visit("", &config);
    }

    /// Adds the references anywhere in `value`, which is stored under `key`.
    fn visit(&mut self, key: &str, value: &Value) {
        match value {
            // Tokens and labels are arbitrary text, and `name_or_path` says where the model came from.
            _ if key.ends_with("name_or_path") || key.contains("_token") && !key.contains("_tokenizer") => {}
            _ if matches!(key, "id2label" | "transformers_weights") => {}
            Value::Object(fields) if key == "auto_map" => fields.values().for_each(|class| self.visit(key, class)),
            Value::Object(fields) => fields.iter().for_each(|(key, value)| self.visit(key, value)),
            Value::Array(items) => items.iter().for_each(|item| self.visit(key, item)),
            Value::String(text) if text.len() <= 255 => self.add_string(key, text),
            _ => {}
        }
    }

    /// Records `text` as a Python module, a file or a folder, if it looks like one.
    fn add_string(&mut self, key: &str, text: &str) {
        // `auto_map` and `modules.json` name a class as `module.Class`. After `repo--`, it lies in another repository.
        let is_class =
            matches!(key, "auto_map" | "impl") || (key == "type" && !text.starts_with("sentence_transformers."));
        if let Some((module, _)) = text.rsplit_once('.').filter(|_| is_class && !text.contains("--")) {
            self.has_code = true;
            self.files.extend(normalize_relative_path(&format!("{}.py", module.replace('.', "/"))));
            return;
        }
        let Some(path) = normalize_relative_path(text).filter(|_| !text.contains(char::is_whitespace)) else { return };
        let extension = path.rsplit_once('.').map_or("", |(_, extension)| extension);
        if extension.starts_with(|c: char| c.is_ascii_lowercase()) && extension.chars().all(char::is_alphanumeric) {
            self.files.insert(path);
        } else if ["path", "dir", "folder"].iter().any(|end| key.ends_with(end)) {
            self.folders.insert(path);
        }
    }

    /// Whether `folder` is a module's, or lies inside one.
    pub(super) fn has_folder(&self, folder: &str) -> bool {
        self.folders.iter().any(|named| named == folder || is_inside(folder, named))
    }

    /// Whether a referenced file or folder lies inside `folder`.
    pub(super) fn leads_through(&self, folder: &str) -> bool {
        self.files.iter().chain(&self.folders).any(|named| is_inside(named, folder))
    }
}

fn is_inside(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'))
}
