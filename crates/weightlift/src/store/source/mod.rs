//! Parses a source: a local path, a URL or a Hub id.

pub(crate) mod reference;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use reference::Reference;
use url::Url;

use crate::base::env::expand_home;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;

const FORMS_HINT: &str = "give a path, file://, s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, \
                          http(s)://, oci://registry/name[:tag], hf://org/name[@revision][/path] or a Hub id";

/// The only domains that a source may name, since the machine's Azure credentials are sent there.
const AZURE_CLOUDS: [&str; 3] = ["core.windows.net", "core.chinacloudapi.cn", "core.usgovcloudapi.net"];

/// A parsed source. It has no `Debug`, since a URL may hold a secret.
#[derive(Clone)]
pub(crate) enum Source {
    Local(PathBuf),
    #[cfg_attr(not(feature = "s3"), allow(dead_code))]
    S3 {
        bucket: String,
        key: String,
    },
    #[cfg_attr(not(feature = "gcs"), allow(dead_code))]
    Gcs {
        bucket: String,
        key: String,
    },
    #[cfg_attr(not(feature = "azure"), allow(dead_code))]
    Azure(AzureSource),
    Http(Url),
    Hub(HubSource),
    Oci(Reference),
}

/// A path in a model's repository on the Hugging Face Hub.
#[derive(Clone)]
pub(crate) struct HubSource {
    pub(crate) repo: String,
    pub(crate) revision: Option<String>,
    pub(crate) path: String,
    /// Whether it was written with no scheme, and so may be a mistyped local path.
    pub(crate) bare: bool,
}

/// A path in an Azure container.
#[derive(Clone)]
#[cfg_attr(not(feature = "azure"), allow(dead_code))]
pub(crate) struct AzureSource {
    /// The scheme and the authority, as the user wrote them.
    pub(crate) root: String,
    pub(crate) container: String,
    pub(crate) account: Option<String>,
    /// The domain of the account's cloud.
    pub(crate) suffix: Option<&'static str>,
    pub(crate) path: String,
}

impl Source {
    /// Parses a source. Text with no scheme is a local path, unless it has the form `org/name` and no such path exists.
    pub(crate) fn parse(source: &OsStr) -> Result<Self> {
        let Some(text) = source.to_str() else { return Ok(Self::Local(source.into())) };
        if text.trim().is_empty() || text.contains('\0') {
            return Err(Error::invalid("the source is empty or holds a NUL character", FORMS_HINT));
        }
        let is_scheme = |s: &str| !s.is_empty() && s.chars().all(|c| c.is_ascii_alphanumeric() || "+-".contains(c));
        let Some((scheme, rest)) = text.trim_start().split_once("://").filter(|(scheme, _)| is_scheme(scheme)) else {
            return Ok(if is_hub_id(text) && Path::new(text).symlink_metadata().is_err() {
                Self::Hub(HubSource { repo: text.into(), revision: None, path: String::new(), bare: true })
            } else {
                Self::Local(expand_home(text.into()))
            });
        };
        match scheme.to_ascii_lowercase().as_str() {
            "file" => parse_file_url(rest),
            "s3" | "s3a" => bucket_and_key(rest).map(|(bucket, key)| Self::S3 { bucket, key }),
            "gs" | "gcs" => bucket_and_key(rest).map(|(bucket, key)| Self::Gcs { bucket, key }),
            "az" | "azure" | "abfs" | "abfss" | "wasb" | "wasbs" => parse_azure_url(scheme, rest).map(Self::Azure),
            "http" | "https" => Url::parse(text)
                .map(Self::Http)
                .map_err(|error| Error::invalid(format!("the source is not a valid URL: {error}"), FORMS_HINT)),
            "oci" => Reference::parse(rest).map(Self::Oci),
            "hf" => parse_hub_url(rest).map(Self::Hub),
            _ => Err(Error::new(
                ErrorCode::Unsupported,
                format!("{scheme}:// is not a known kind of source"),
                FORMS_HINT,
            )),
        }
    }
}

/// Whether the source names a repository on the Hub.
pub fn is_on_hub(source: &OsStr) -> bool {
    matches!(Source::parse(source), Ok(Source::Hub(_)))
}

/// The source as it may be shown: a web address loses its user, password and query, and all else stays as written.
pub fn without_secrets(source: OsString) -> OsString {
    let has_secrets = |url: &Url| {
        !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some()
    };
    match Source::parse(&source) {
        Ok(Source::Http(url)) if has_secrets(&url) => {
            format!("{}{}", url.origin().ascii_serialization(), url.path()).into()
        }
        Ok(_) => source,
        // A source that does not parse may hold a secret anywhere, so none of it is shown.
        Err(_) => "an invalid source".into(),
    }
}

fn parse_file_url(rest: &str) -> Result<Source> {
    let path = rest.strip_prefix("localhost").unwrap_or(rest);
    if !path.starts_with('/') {
        return Err(Error::invalid(format!("file://{} is not absolute", shown(rest)), "write file:///absolute/path"));
    }
    // Programs percent-encode these URLs, but people paste a raw path after the scheme. So the path is decoded only if
    // it does not exist as written.
    let decoded = percent_decode_str(path).decode_utf8().ok().filter(|_| !Path::new(path).exists());
    Ok(Source::Local(decoded.as_deref().unwrap_or(path).into()))
}

fn bucket_and_key(rest: &str) -> Result<(String, String)> {
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    if bucket.is_empty() || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) {
        return Err(Error::invalid(
            "the source does not start with a bucket's name",
            "write scheme://bucket/prefix, and give the endpoint and credentials in the environment or \
             `storage_options`",
        ));
    }
    Ok((bucket.into(), clean_path(key)?))
}

/// Parses `container[@account[.host]]/path`, the text after an Azure scheme.
fn parse_azure_url(scheme: &str, rest: &str) -> Result<AzureSource> {
    if rest.split_once('?').is_some_and(|(_, query)| query.split('&').any(|field| field.starts_with("sig="))) {
        let hint = "give it as the storage option `sas_token` or in AZURE_STORAGE_SAS_TOKEN";
        return Err(Error::invalid("the source ends in a SAS", hint));
    }
    let malformed = || {
        Error::invalid(
            "the source does not start with a container's name, or with container@account",
            "write az://container/prefix or abfss://container@account.dfs.core.windows.net/prefix; any other host \
             goes in the storage option `endpoint_url`",
        )
    };
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let lower = authority.to_ascii_lowercase();
    let (container, host) = lower.split_once('@').map_or((&*lower, None), |(container, host)| (container, Some(host)));
    let (account, suffix) = match host.and_then(|host| host.split_once('.')) {
        Some((account, domain)) => {
            let cloud = domain.strip_prefix("blob.").or_else(|| domain.strip_prefix("dfs."));
            (Some(account), Some(AZURE_CLOUDS.into_iter().find(|known| Some(*known) == cloud).ok_or_else(malformed)?))
        }
        None => (host, None),
    };
    // `$root` and `$web` are containers too.
    if !is_name(container.trim_start_matches('$')) || !account.is_none_or(is_name) {
        return Err(malformed());
    }
    Ok(AzureSource {
        root: format!("{scheme}://{authority}"),
        container: container.into(),
        account: account.map(String::from),
        suffix,
        path: clean_path(path)?,
    })
}

/// Drops trailing slashes. Refuses `.` and `..`, which no URL can carry to a server.
pub(crate) fn clean_path(path: &str) -> Result<String> {
    if path.split('/').any(|part| part == "." || part == "..") {
        return Err(Error::invalid(format!("`{}` has a `.` or `..` part", shown(path)), "write the path without it"));
    }
    Ok(path.trim_end_matches('/').into())
}

/// Parses `org/name[@revision][/path]`, the text after `hf://`.
fn parse_hub_url(rest: &str) -> Result<HubSource> {
    if let Some((kind @ ("datasets" | "spaces" | "kernels" | "buckets"), _)) = rest.split_once('/') {
        let message = format!("hf://{kind}/ does not name a model's repository");
        return Err(Error::new(ErrorCode::Unsupported, message, "download the files, and load them from the disk"));
    }
    let rest = rest.strip_prefix("models/").unwrap_or(rest);
    let mut parts = rest.trim_end_matches('/').splitn(3, '/');
    let org = parts.next().unwrap_or("");
    let name = parts.next().unwrap_or("");
    let path = parts.next().unwrap_or("");
    let (repo, revision, path) = match name.split_once('@') {
        None => (name, None, path),
        // A pull request's ref is the one revision that may be written with plain slashes.
        Some((name, "refs")) if path.starts_with("pr/") => {
            let (number, path) = path[3..].split_once('/').unwrap_or((&path[3..], ""));
            (name, Some(format!("refs/pr/{number}")), path)
        }
        Some((name, revision)) => (name, Some(percent_decode_str(revision).decode_utf8_lossy().into_owned()), path),
    };
    let repo = format!("{org}/{repo}");
    if !is_hub_id(&repo) {
        return Err(Error::invalid(
            format!("`{}` is not a Hub id", shown(&repo)),
            "write hf://org/name[@revision][/path]",
        ));
    }
    Ok(HubSource { repo, revision, path: clean_path(path)?, bare: false })
}

fn is_hub_id(text: &str) -> bool {
    let is_name = |name: &str| {
        (1..=96).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
            && name.trim_matches(['-', '.']) == name
            && !name.contains("--")
            && !name.contains("..")
    };
    text.split_once('/').is_some_and(|(org, name)| is_name(org) && is_name(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> String {
        match Source::parse(text.as_ref()) {
            Ok(Source::Local(path)) => format!("local {}", path.display()),
            Ok(Source::S3 { bucket, key }) => format!("s3 {bucket} {key}"),
            Ok(Source::Gcs { bucket, key }) => format!("gcs {bucket} {key}"),
            Ok(Source::Azure(AzureSource { container, account, suffix, path, .. })) => {
                format!("azure {container} {} {} {path}", account.unwrap_or_default(), suffix.unwrap_or_default())
            }
            Ok(Source::Hub(hub)) => format!("hub {} {} {}", hub.repo, hub.revision.unwrap_or_default(), hub.path),
            Ok(_) => "other".into(),
            Err(error) => error.code().to_string(),
        }
    }

    #[test]
    fn sources_are_classified_by_their_syntax() {
        for (text, meaning) in [
            ("org/name", "hub org/name  "),
            ("src/lib.rs", "local src/lib.rs"),
            ("./org/name", "local ./org/name"),
            ("../name", "local ../name"),
            ("a/b/c", "local a/b/c"),
            ("file:///no/a%20b", "local /no/a b"),
            ("file://relative", "invalid_argument"),
            ("S3://bucket/a%20b+c?d#e//", "s3 bucket a%20b+c?d#e"),
            ("s3://key:secret@bucket/x", "invalid_argument"),
            ("s3://bucket/a/../b", "invalid_argument"),
            ("gs://my_bucket/a b/", "gcs my_bucket a b"),
            ("az://models/a@b?c", "azure models   a@b?c"),
            ("azure://$web@ours", "azure $web ours  "),
            ("abfss://models@Ours.dfs.core.windows.net/a/", "azure models ours core.windows.net a"),
            ("wasbs://models@ours.blob.core.chinacloudapi.cn/a", "azure models ours core.chinacloudapi.cn a"),
            ("az://models@ours.blob.example.com/a", "invalid_argument"),
            ("az://ours:key@models/a", "invalid_argument"),
            ("az://models/a?sv=1&sig=secret", "invalid_argument"),
            ("hf://org/name@v1/unet/", "hub org/name v1 unet"),
            ("hf://org/name@refs/pr/7/a/b", "hub org/name refs/pr/7 a/b"),
            ("hf://org/name@a%2Fb", "hub org/name a/b "),
            ("hf://models/org/name@v1", "hub org/name v1 "),
            ("hf://datasets/org/name", "unsupported"),
            ("hf://org", "invalid_argument"),
            ("ftp://host/x", "unsupported"),
            ("", "invalid_argument"),
        ] {
            assert_eq!(parsed(text), meaning, "{text}");
        }
    }
}
