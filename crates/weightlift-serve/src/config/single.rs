//! Makes a [`Setup`] from the flags of `weightlift serve SOURCE`.

use std::path::PathBuf;

use weightlift::{Error, ErrorCode, Result};

use crate::engines;
use crate::engines::{Engine, EngineSettings, Launch, Source};
use crate::spec::{ModelSpec, Setup, name_problem};

/// One model, which starts at once and is never stopped for being idle.
#[derive(Clone)]
pub struct SingleModel {
    /// A path, a URL or a Hub id.
    pub source: String,
    /// What requests call the model. The default is taken from the source.
    pub name: Option<String>,
    /// A variant or a GGUF quant.
    pub variant: Option<String>,
    /// The engine's name. The default depends on the format of the files and on what is installed.
    pub engine: Option<String>,
    /// Where that engine is installed.
    pub engine_path: Option<PathBuf>,
    /// Passed to the engine.
    pub args: Vec<String>,
}

impl SingleModel {
    pub(crate) fn setup(&self) -> Result<Setup> {
        let invalid = |message: &str, hint: &str| Error::new(ErrorCode::InvalidArgument, message, hint);
        let here = std::env::current_dir().unwrap_or_default();
        let uri = match self.source.trim() {
            "" => return Err(invalid("the source is empty", "give a path, a URL or a Hub id")),
            text => super::resolve_argument(text),
        };
        let name = self.name.clone().unwrap_or_else(|| default_name(&uri));
        if let Some(problem) = name_problem(&name) {
            return Err(invalid(&format!("the name `{name}` {problem}"), "give another with --name"));
        }
        self.args.iter().try_for_each(|arg| engines::check_argument(arg))?;
        let engine = self.engine.as_deref().map(Engine::parse).transpose()?;
        let path = self.engine_path.as_ref().map(|path| super::resolve_path(&path.to_string_lossy(), &here));
        let launch = Launch {
            source: Source { uri, variant: self.variant.clone(), ..Source::default() },
            engine,
            engine_settings: engine
                .map(|engine| (engine, EngineSettings { path, standby: None }))
                .into_iter()
                .collect(),
            args: self.args.clone(),
            ..Launch::default()
        };
        let model = ModelSpec { name, preload: true, launch, ..ModelSpec::default() };
        Ok(Setup { server: super::default_server(), models: vec![model], warnings: Vec::new() })
    }
}

/// The name of a model that is given none: its Hub id, or else the last part of its path.
pub(crate) fn default_name(uri: &str) -> String {
    let (scheme, rest) = uri.split_once("://").unwrap_or((if uri.starts_with('/') { "file" } else { "hf" }, uri));
    let name = match scheme.to_ascii_lowercase().as_str() {
        "hf" => rest.split('@').next().unwrap_or(rest).split('/').take(2).collect::<Vec<_>>().join("/"),
        web => {
            // A web address that has lost a slash has become a local path.
            let has_query = web.starts_with("http") || rest.contains(":/");
            let path = if has_query { rest.split(['?', '#']).next().unwrap_or(rest) } else { rest };
            let last = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
            let last = last.split_once("@sha256:").map_or(last, |(image, _digest)| image);
            // What comes before an `@` in a bare host is a password.
            last.rsplit('@').next().unwrap_or_default().into()
        }
    };
    name.strip_suffix(".gguf").map_or(name.clone(), String::from)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_follows_from_the_source_and_holds_no_secret() {
        for (uri, name) in [
            ("org/name", "org/name"),
            ("hf://org/name@v1/inner", "org/name"),
            ("s3://models/llama/", "llama"),
            ("/models/tiny.gguf", "tiny"),
            ("oci://registry.example/team/llama:v1@sha256:beb8", "llama:v1"),
            ("oci://registry.example/team/llama:v1@sha256:beb8/q4.gguf", "q4"),
            ("/work/https:/user:secret@example.com/tiny?signature=secret", "tiny"),
            ("https://example.com/a/tiny.gguf?signature=a/secret", "tiny"),
            ("https://user:secret@example.com", "example.com"),
        ] {
            assert_eq!(super::default_name(uri), name);
        }
    }
}
