//! The ways in which people name a model on the Hub: by its id, after `hf://`, or by the address of its page.

use std::fmt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use url::Url;
use wildmatch::WildMatch;

use super::clean_path;
use crate::base::env;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;
use crate::format::has_weights_suffix;
use crate::store::net;

const HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];
/// The first parts of the paths of repositories that are not models.
const OTHER_KINDS: [&str; 4] = ["datasets", "spaces", "kernels", "buckets"];
/// The pages of a repository whose address goes on with a revision.
const VIEWS: [&str; 3] = ["tree", "blob", "commit"];
/// The ids that have no owner. They are from the Hub's first years, and no new one can be made.
const OWNERLESS_IDS: [&str; 25] = [
    "albert-*-v?",
    "bert-base-*",
    "bert-large-*",
    "camembert-base",
    "ctrl",
    "distilbert-base-*",
    "distilgpt2",
    "distilroberta-base",
    "gpt2",
    "gpt2-large",
    "gpt2-medium",
    "gpt2-xl",
    "openai-gpt",
    "roberta-base*",
    "roberta-large*",
    "t5-11b",
    "t5-3b",
    "t5-base",
    "t5-large",
    "t5-small",
    "transfo-xl-wt103",
    "xlm-?lm-*",
    "xlm-roberta-base",
    "xlm-roberta-large*",
    "xlnet-*-cased",
];

/// A path in a model's repository on the Hugging Face Hub.
#[derive(Clone, Default)]
pub(crate) struct HubSource {
    /// `org/name`, or a name alone for the Hub's oldest models.
    pub(crate) repo: String,
    /// What follows a colon in the name, as in `org/name:Q4_K_M`.
    pub(crate) variant: Option<String>,
    pub(crate) revision: Option<String>,
    pub(crate) path: String,
    /// Whether it was written with no scheme, and so may be a mistyped local path.
    pub(in crate::store) bare: bool,
    pub(crate) cache: HubCache,
}

/// Where to look for the files that `huggingface_hub` has downloaded. No part of the stable interface.
#[derive(Clone, Default)]
pub enum HubCache {
    /// In the folder that its variables name.
    #[default]
    Usual,
    /// In this folder if it has the repository, and otherwise in the usual one.
    Preferred(PathBuf),
    /// Nowhere.
    Ignored,
}

impl HubSource {
    /// Parses `[org/]name[:variant]`.
    fn of_id(text: &str) -> Option<Self> {
        let (repo, variant) = text.split_once(':').map_or((text, None), |(repo, variant)| (repo, Some(variant)));
        let is_valid = repo.splitn(2, '/').all(is_name) && variant.is_none_or(is_name);
        // Ollama's `latest` asks for no quant in particular.
        let variant = variant.filter(|variant| *variant != "latest").map(String::from);
        is_valid.then(|| Self { repo: repo.into(), variant, ..Self::default() })
    }

    /// Parses text with no scheme: an id, or the address of a page, such as Ollama's `hf.co/org/name:Q4_K_M`.
    ///
    /// A lone word is nearly always a folder, whose name is no business of the Hub's. So only known ids count.
    pub(super) fn of_bare(text: &str) -> Option<Self> {
        let source = match text.split_once('/') {
            Some((host, _)) if HOSTS.contains(&host) => Self::of_page(&Url::parse(&format!("https://{text}")).ok()?),
            None if names_a_file(text) || !OWNERLESS_IDS.iter().any(|id| WildMatch::new(id).matches(text)) => None,
            _ => Self::of_id(text),
        };
        source.map(|source| Self { bare: true, ..source })
    }

    /// Parses the address of a model's page, on the Hub or on the mirror that `HF_ENDPOINT` names.
    ///
    /// A link with `/resolve/` is no page. It gives the file itself, as any web server's does.
    pub(super) fn of_page(url: &Url) -> Option<Self> {
        let parts = path_on_hub(url)?.split('/').filter(|part| !part.is_empty());
        let parts: Vec<_> = parts.map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
        let parts: Vec<&str> = parts.iter().map(|part| &**part).collect();
        let (id, revision, path) = match &parts[..] {
            [] | [_, _, "resolve", ..] => return None,
            [kind, ..] if OTHER_KINDS.contains(kind) => return None,
            [org, name, view, revision, path @ ..] if VIEWS.contains(view) => {
                (format!("{org}/{name}"), Some(*revision), path.join("/"))
            }
            [name, view, revision, path @ ..] if VIEWS.contains(view) => {
                ((*name).to_owned(), Some(*revision), path.join("/"))
            }
            [.., last] if names_a_file(last) && !last.contains(':') => return None,
            id => (id.join("/"), None, String::new()),
        };
        Some(Self { revision: revision.map(String::from), path: clean_path(&path).ok()?, ..Self::of_id(&id)? })
    }

    /// Adds to an error about the repository that the source was first looked for on this machine, if it was.
    pub(crate) fn mention_local_path(&self, error: Error) -> Error {
        if self.bare { error.map_message(|why| format!("{why}, and no local path has that name")) } else { error }
    }

    /// Parses `[org/]name[:variant][@revision][/path]`, the text after `hf://`.
    ///
    /// Two names are an owner's and a model's, so a path follows an id with no owner only after a variant or revision.
    pub(super) fn of_url(text: &str) -> Result<Self> {
        if let Some((kind, _)) = text.split_once('/').filter(|(kind, _)| OTHER_KINDS.contains(kind)) {
            let message = format!("hf://{kind}/ does not name a model's repository");
            return Err(Error::new(ErrorCode::Unsupported, message, "download the files, and load them from the disk"));
        }
        let text = text.strip_prefix("models/").unwrap_or(text).trim_end_matches('/');
        let mut slashes = text.match_indices('/').map(|(at, _)| at).enumerate();
        let end = slashes.find(|&(count, at)| count == 1 || text[..at].contains(['@', ':']));
        let (name, path) = end.map_or((text, ""), |(_, at)| (&text[..at], &text[at + 1..]));
        let (id, revision, path) = match name.split_once('@') {
            None => (name, None, path),
            // A pull request's ref is the one revision that may be written with plain slashes.
            Some((id, "refs")) if path.starts_with("pr/") => {
                let (number, path) = path[3..].split_once('/').unwrap_or((&path[3..], ""));
                (id, Some(format!("refs/pr/{number}")), path)
            }
            Some((id, revision)) => (id, Some(percent_decode_str(revision).decode_utf8_lossy().into_owned()), path),
        };
        let source = Self::of_id(id).ok_or_else(|| {
            Error::invalid(format!("`{}` is not a Hub id", shown(id)), "write hf://org/name[:quant][@revision][/path]")
        })?;
        Ok(Self { revision, path: clean_path(path)?, ..source })
    }
}

/// Writes the `hf://` URL that means the same.
impl fmt::Display for HubSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let variant = self.variant.as_ref().map(|variant| format!(":{variant}")).unwrap_or_default();
        let revision = self.revision.as_ref().map(|revision| format!("@{}", net::encode(revision))).unwrap_or_default();
        f.write_str(&crate::store::join(&format!("hf://{}{variant}{revision}", self.repo), &self.path))
    }
}

/// The URL's path from the root of the Hub or of its mirror, if it is on one of those and has no login of its own.
fn path_on_hub(url: &Url) -> Option<&str> {
    if !url.username().is_empty() || url.password().is_some() {
        return None;
    }
    if url.port().is_none() && url.host_str().is_some_and(|host| HOSTS.contains(&host)) {
        return Some(url.path());
    }
    let mirror = env::HF_ENDPOINT.parse(net::endpoint).ok()??;
    let path = url.path().strip_prefix(mirror.path().trim_end_matches('/'))?;
    (mirror.origin() == url.origin() && path.starts_with('/')).then_some(path)
}

fn names_a_file(name: &str) -> bool {
    has_weights_suffix(name) || name.ends_with(".json")
}

/// Whether the Hub allows this as the name of an owner or a model.
fn is_name(name: &str) -> bool {
    (1..=96).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        && name.trim_matches(['-', '.']) == name
        && !name.contains("--")
        && !name.contains("..")
}
