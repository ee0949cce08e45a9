//! Parses a source: a local path, a URL or a Hub id.

mod hub;
pub(crate) mod reference;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

pub use hub::HubCache;
pub(crate) use hub::HubSource;
use percent_encoding::percent_decode_str;
use reference::Reference;
use url::Url;

use crate::base::env::{expand_home, refuse_url};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;

const FORMS_HINT: &str = "give a path, file://, s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, \
                          http(s)://, oci://registry/name[:tag], hf://org/name[@revision][/path] or a Hub id";

pub(super) const ARN_HINT: &str =
    "write s3://arn:aws:s3:REGION:ACCOUNT:accesspoint/NAME/prefix, or for a bucket s3://bucket/prefix";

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
    /// Parses a source. Text with no scheme is a local path, unless no such path exists and it could be a Hub id.
    pub(crate) fn parse(source: &OsStr) -> Result<Self> {
        let parsed = Self::parse_destination(source)?;
        if !matches!(parsed, Self::Local(_)) || Path::new(source).symlink_metadata().is_ok() {
            return Ok(parsed);
        }
        // As an absent path, such a URL would be shown with its password and its query.
        if matches!(&parsed, Self::Local(path) if refuse_url("the source", path).is_err()) {
            let hint = "write two slashes after its scheme; in Python, give it as a string and not as a Path";
            return Err(Error::invalid("the source looks like a URL that has lost a slash", hint));
        }
        Ok(source.to_str().and_then(HubSource::of_bare).map_or(parsed, Self::Hub))
    }

    /// Parses a place to write to. It may not exist yet, so text with no scheme is always a local path.
    pub(crate) fn parse_destination(source: &OsStr) -> Result<Self> {
        let Some(text) = source.to_str() else { return Ok(Self::Local(source.into())) };
        if text.trim().is_empty() || text.contains('\0') {
            return Err(Error::invalid("the source is empty or holds a NUL character", FORMS_HINT));
        }
        let is_scheme = |s: &str| !s.is_empty() && s.chars().all(|c| c.is_ascii_alphanumeric() || "+-".contains(c));
        let Some((scheme, rest)) = text.trim_start().split_once("://").filter(|(scheme, _)| is_scheme(scheme)) else {
            return Ok(Self::Local(expand_home(text.into())));
        };
        match scheme.to_ascii_lowercase().as_str() {
            "file" => parse_file_url(rest),
            "s3" | "s3a" if rest.starts_with("arn:") => arn_and_key(rest).map(|(bucket, key)| Self::S3 { bucket, key }),
            "s3" | "s3a" => bucket_and_key(rest).map(|(bucket, key)| Self::S3 { bucket, key }),
            "gs" | "gcs" => bucket_and_key(rest).map(|(bucket, key)| Self::Gcs { bucket, key }),
            "az" | "azure" | "abfs" | "abfss" | "wasb" | "wasbs" => parse_azure_url(scheme, rest).map(Self::Azure),
            "http" | "https" => Url::parse(text)
                .map(|url| HubSource::of_page(&url).map_or(Self::Http(url), Self::Hub))
                .map_err(|error| Error::invalid(format!("the source is not a valid URL: {error}"), FORMS_HINT)),
            "oci" => Reference::parse(rest).map(Self::Oci),
            "hf" => HubSource::of_url(rest).map(Self::Hub),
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

/// Text that is the same for two sources if the same storage options are meant for both.
///
/// It is `hub` for the Hub, and empty for a local source or an invalid one. It holds no secret.
pub fn store_of(source: &OsStr) -> String {
    match Source::parse(source) {
        Ok(Source::Local(_)) | Err(_) => String::new(),
        Ok(Source::Hub(_)) => "hub".into(),
        Ok(Source::S3 { .. }) => "s3://".into(),
        Ok(Source::Gcs { .. }) => "gs://".into(),
        Ok(Source::Azure(AzureSource { account, suffix, .. })) => {
            format!("az://{}.{}", account.unwrap_or_default(), suffix.unwrap_or(AZURE_CLOUDS[0]))
        }
        Ok(Source::Http(url)) => url.origin().ascii_serialization(),
        Ok(Source::Oci(reference)) => format!("oci://{}", reference.registry),
    }
}

/// The source as an `hf://` URL, if it names a repository on the Hub in any way.
pub fn hub_url(source: &str) -> Option<String> {
    if let Ok(Source::Hub(hub)) = Source::parse(source.as_ref()) { Some(hub.to_string()) } else { None }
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
        Ok(Source::Hub(hub)) if source.to_string_lossy().contains(['?', '#']) => hub.to_string().into(),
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

/// Splits `ARN/key` as the AWS CLI does. The ARN ends with the access point's name.
fn arn_and_key(rest: &str) -> Result<(String, String)> {
    let name_at = [":accesspoint/", ":accesspoint:", "/accesspoint/", "/accesspoint:"]
        .iter()
        .filter_map(|mark| Some(rest.find(mark)? + mark.len()))
        .min();
    let end = name_at.map(|at| rest[at..].find('/').map_or(rest.len(), |slash| at + slash));
    match end.map(|end| rest.split_at(end)) {
        Some((arn, key)) if arn.chars().all(|c| c.is_ascii_alphanumeric() || "-.:/".contains(c)) => {
            Ok((arn.into(), clean_path(key.strip_prefix('/').unwrap_or(key))?))
        }
        _ => Err(Error::invalid("the source starts with an ARN that is not an access point's", ARN_HINT)),
    }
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
            Ok(Source::Hub(hub)) => {
                let variant = hub.variant.map(|variant| format!(" ({variant})")).unwrap_or_default();
                format!("hub {}{variant} {} {}", hub.repo, hub.revision.unwrap_or_default(), hub.path)
            }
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
            (
                "s3://arn:aws:s3:eu-west-1:1:accesspoint/ap/a/accesspoint/b",
                "s3 arn:aws:s3:eu-west-1:1:accesspoint/ap a/accesspoint/b",
            ),
            ("s3://arn:aws:s3:::bucket/a", "invalid_argument"),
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
            ("gpt2", "hub gpt2  "),
            ("bert-base-uncased", "hub bert-base-uncased  "),
            ("gpt2-tuned", "local gpt2-tuned"),
            ("bert-base-tuned.gguf", "local bert-base-tuned.gguf"),
            ("hf://llama", "hub llama  "),
            ("absent.gguf", "local absent.gguf"),
            ("hf://gpt2", "hub gpt2  "),
            ("hf://gpt2@v1/onnx/a", "hub gpt2 v1 onnx/a"),
            ("hf://", "invalid_argument"),
            ("hf://org/name:", "invalid_argument"),
            ("org/name:Q4_K_M", "hub org/name (Q4_K_M)  "),
            ("org/name:latest", "hub org/name  "),
            ("hf://org/name:Q8_0@v1/a:b", "hub org/name (Q8_0) v1 a:b"),
            ("hf.co/org/name:Q8_0", "hub org/name (Q8_0)  "),
            ("https://huggingface.co/org/name/?library=vllm#use", "hub org/name  "),
            ("https://huggingface.co/org/name/tree/refs%2Fpr%2F7/a%20b", "hub org/name refs/pr/7 a b"),
            ("https://huggingface.co/gpt2/blob/main/model.safetensors", "hub gpt2 main model.safetensors"),
            ("https://huggingface.co/org/tree/tree/main", "hub org/tree main "),
            ("https://huggingface.co/org/tree/resolve/main/m.gguf", "other"),
            ("https://huggingface.co/gpt2/resolve/main/model.safetensors", "other"),
            ("https://huggingface.co/datasets/name", "other"),
            ("https://huggingface.co.example/org/name", "other"),
            ("ftp://host/x", "unsupported"),
            ("", "invalid_argument"),
        ] {
            assert_eq!(parsed(text), meaning, "{text}");
        }
    }
}
