//! Fetches an artifact's OCI manifest, by way of any index, and checks it against its digest.

use std::collections::BTreeMap;

use reqwest::Method;
use reqwest::header::{ACCEPT, HeaderMap, HeaderValue};
use serde::Deserialize;

use super::repository::Repository;
use crate::base::digest::sha256_hex;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;
use crate::store::net::{self, Service};
use crate::store::source::reference::sha256_of;

const MEDIA_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, \
                           application/vnd.docker.distribution.manifest.v2+json, \
                           application/vnd.docker.distribution.manifest.list.v2+json";
/// How many indexes may lead to a manifest.
const MAX_INDEXES: usize = 4;

/// A manifest, which has layers, or an index, which has manifests.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct OciManifest {
    pub(super) artifact_type: Option<String>,
    pub(super) config: Option<Descriptor>,
    pub(super) layers: Option<Vec<Descriptor>>,
    manifests: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    #[serde(default)]
    pub(super) media_type: String,
    pub(super) digest: String,
    pub(super) size: u64,
    annotations: Option<BTreeMap<String, String>>,
    platform: Option<Platform>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
}

impl Descriptor {
    pub(super) fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }
}

/// Returns the digest that `version`, a tag or a digest, stands for, and the manifest that this leads to.
pub(super) async fn resolve(repository: &Repository, version: &str) -> Result<(String, OciManifest)> {
    let (digest, mut manifest) = fetch(repository, version).await?;
    for _ in 0..MAX_INDEXES {
        let Some(chosen) = manifest.manifests.as_deref().and_then(choose) else { break };
        sha256_of(&chosen.digest)?;
        manifest = fetch(repository, &chosen.digest).await?.1;
    }
    if manifest.layers.is_none() {
        let message = format!("{} leads to no manifest with layers", repository.url(""));
        return Err(Error::new(ErrorCode::Unsupported, message, "push the model again, as an OCI artifact or image"));
    }
    Ok((digest, manifest))
}

/// Fetches one manifest or index, and returns it with its digest.
async fn fetch(repository: &Repository, version: &str) -> Result<(String, OciManifest)> {
    let url = repository.url("");
    let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(MEDIA_TYPES))]);
    let response = repository.request(Method::GET, &format!("manifests/{version}"), headers).await?;
    let mut response = repository.check(response, &url).await.map_err(|error| match error.code() {
        ErrorCode::NotFound => error.with_hint("check its name, and its tag; `oras repo tags` lists those"),
        _ => error,
    })?;
    let bytes = net::read_body(&mut response).await?;
    let found = format!("sha256:{}", sha256_hex(&bytes));
    let expected = [Some(version), net::first_header(&response, "docker-content-digest")];
    if let Some(expected) = expected.into_iter().flatten().find(|it| sha256_of(it).is_ok() && *it != found) {
        let message = format!(
            "the manifest of {url} does not match its digest\n  it should be {expected}\n  its bytes give {found}"
        );
        return Err(Error::new(ErrorCode::Corrupt, message, "check any proxy or mirror, or push the model again"));
    }
    let manifest = serde_json::from_slice(&bytes).map_err(|error| {
        let message = format!("{url} did not answer with an OCI manifest: {}", shown(&error.to_string()));
        Error::new(ErrorCode::Io, message, "check that the host is a registry, and not its web console")
    })?;
    Ok((found, manifest))
}

/// The manifest for this machine or else the first, since weights are the same on every platform.
fn choose(manifests: &[Descriptor]) -> Option<&Descriptor> {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    // Build attestations are listed under the platform `unknown`.
    let usable = manifests.iter().filter(|it| it.platform.as_ref().is_none_or(|platform| platform.os != "unknown"));
    usable.min_by_key(|it| match &it.platform {
        Some(platform) => (platform.os != "linux", platform.architecture != architecture),
        None => (false, true),
    })
}
