//! Parses the text after `oci://`.

use std::fmt;

use url::{Host, Url};

use super::clean_path;
use crate::base::digest::is_sha256;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;

const FORM_HINT: &str = "write oci://registry/name[:tag][@sha256:DIGEST], such as oci://registry.example/org/llama:v1";
pub(in crate::store) const DOCKER_HUB: &str = "docker.io";

/// A path in one artifact or image of a registry.
#[derive(Clone)]
pub(crate) struct Reference {
    /// The host, with its port if one was given.
    pub(in crate::store) registry: String,
    pub(in crate::store) repository: String,
    pub(crate) tag: Option<String>,
    /// `sha256:` and the manifest's hash. It wins over the tag.
    pub(crate) digest: Option<String>,
    pub(crate) path: String,
}

impl Reference {
    /// Parses `registry/name[:tag][@digest][/path]`. A name has slashes too, so a path needs a tag or a digest.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let (registry, rest) = text.trim_end().split_once('/').unwrap_or((text, ""));
        let is_host = |c: char| c.is_ascii_alphanumeric() || "-._:[]".contains(c);
        // The text is not shown, since what stands before an `@` may be a password.
        if rest.is_empty() || !registry.chars().all(is_host) || Url::parse(&format!("https://{registry}")).is_err() {
            let hint = format!("{FORM_HINT}; credentials go in Docker's config.json or in `storage_options`");
            return Err(Error::invalid("oci:// is not followed by a registry's host and a name", hint));
        }
        let (repository, rest) = rest.split_at(rest.find([':', '@']).unwrap_or(rest.len()));
        let repository = repository.trim_end_matches('/');
        let (version, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (tag, digest) = version.split_once('@').map_or((version, None), |(tag, digest)| (tag, Some(digest)));
        let tag = tag.strip_prefix(':');
        if !repository.split('/').all(is_name_part) {
            let message = format!("`{}` is not a repository's name", shown(repository));
            return Err(Error::invalid(message, "use lower-case letters and digits, with . _ - or / between them"));
        }
        if let Some(tag) = tag.filter(|tag| !is_tag(tag)) {
            return Err(Error::invalid(format!("`{}` is not a tag", shown(tag)), FORM_HINT));
        }
        if let Some(digest) = digest {
            sha256_of(digest).map_err(|error| Error::invalid(error.message(), FORM_HINT))?;
        }
        let registry = canonical_registry(registry);
        let namespace = if registry == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        Ok(Self {
            registry,
            repository: format!("{namespace}{repository}"),
            tag: tag.or(digest.is_none().then_some("latest")).map(String::from),
            digest: digest.map(String::from),
            path: clean_path(path.trim_start_matches('/'))?,
        })
    }

    /// The digest or else the tag, by which the manifest is asked for.
    pub(crate) fn version(&self) -> &str {
        self.digest.as_deref().or(self.tag.as_deref()).unwrap_or_default()
    }

    /// The host that serves the registry's API.
    pub(in crate::store) fn api_host(&self) -> &str {
        if self.registry == DOCKER_HUB { "registry-1.docker.io" } else { &self.registry }
    }
}

/// Shows the URL without the path.
impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "oci://{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

/// A registry's host in lower case, with one name for all of Docker Hub's.
pub(in crate::store) fn canonical_registry(host: &str) -> String {
    let host = host.to_ascii_lowercase();
    if matches!(&*host, "index.docker.io" | "registry-1.docker.io") { DOCKER_HUB.into() } else { host }
}

pub(in crate::store) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

/// The hex digits of a digest. Every digest passes through here before it is put in a URL.
pub(in crate::store) fn sha256_of(digest: &str) -> Result<&str> {
    digest.strip_prefix("sha256:").filter(|hex| is_sha256(hex)).ok_or_else(|| {
        let message = format!("`{}` is not a SHA-256 digest", shown(digest));
        Error::new(ErrorCode::Unsupported, message, "push the model again with SHA-256 digests")
    })
}

fn is_name_part(part: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    part.starts_with(is_plain) && part.ends_with(is_plain) && part.chars().all(|c| is_plain(c) || "._-".contains(c))
}

fn is_tag(tag: &str) -> bool {
    (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_parsed_as_docker_does() {
        let digest = format!("sha256:{}", "a".repeat(64));
        let shown = |text: &str| Reference::parse(text).ok().map(|it| format!("{it} {}", it.path));
        for (text, meaning) in [
            ("R.example/a/b", "oci://r.example/a/b:latest "),
            ("localhost:5000/a:V1.0/unet/x/", "oci://localhost:5000/a:V1.0 unet/x"),
            ("[::1]:5000/a/", "oci://[::1]:5000/a:latest "),
            ("index.docker.io/a", "oci://docker.io/library/a:latest "),
            (&format!("r/a@{digest}/x"), &format!("oci://r/a@{digest} x")),
            (&format!("r/a:v1@{digest}"), &format!("oci://r/a:v1@{digest} ")),
        ] {
            assert_eq!(shown(text).as_deref(), Some(meaning), "{text}");
        }
        for text in ["", "r", "r/", "u:p@r/a", "r:x/a", "r/A", "r/a/../b", "r/a:", "r/a:b?c", "r/a@b", "r/a:b/../c"] {
            assert_eq!(shown(text), None, "{text}");
        }
    }
}
