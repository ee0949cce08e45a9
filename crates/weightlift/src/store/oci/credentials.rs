//! Finds a registry's credentials where `docker login`, `oras login` and `podman login` keep them.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;

use crate::base::env;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::{decode_text, shown};
use crate::store::source::reference::{DOCKER_HUB, Reference, canonical_registry};

/// The name under which Docker keeps the credentials of Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

/// It has no `Debug`, since it holds secrets.
#[derive(Clone)]
pub(super) enum Credentials {
    Anonymous,
    Password {
        username: String,
        password: String,
    },
    /// An OAuth refresh token, which the token service exchanges for an access token.
    IdentityToken(String),
    /// A token that the registry takes as it is.
    RegistryToken(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: Option<BTreeMap<String, SavedLogin>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SavedLogin {
    /// `username:password` in Base64.
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
    registrytoken: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperReply {
    username: String,
    secret: String,
}

/// The credentials from the first file that has any for the repository.
pub(super) async fn find(reference: &Reference) -> Result<Credentials> {
    let docker = env::DOCKER_CONFIG.folder().unwrap_or_else(|| env::expand_home("~/.docker".into()));
    let podman = env::XDG_RUNTIME_DIR.folder().map(|folder| folder.join("containers/auth.json"));
    let paths: [Option<PathBuf>; 3] = [env::REGISTRY_AUTH_FILE.folder(), Some(docker.join("config.json")), podman];
    for path in paths.into_iter().flatten() {
        if let Some(found) = find_in(&path, reference).await? {
            return Ok(found);
        }
    }
    Ok(Credentials::Anonymous)
}

async fn find_in(path: &Path, reference: &Reference) -> Result<Option<Credentials>> {
    let unusable = |why: &str| {
        let message = format!("cannot use {}: {why}", shown(&path.to_string_lossy()));
        Error::new(ErrorCode::AccessDenied, message, "mend that file, or set the storage option `anonymous`")
    };
    let bytes = match tokio::fs::read(path).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        outcome => outcome.map_err(|error| unusable(&error.to_string()))?,
    };
    let text = decode_text(&bytes).ok_or_else(|| unusable("it is not UTF-8 text"))?;
    if text.trim().is_empty() {
        return Ok(None);
    }
    // The parser's own message may quote a secret.
    let config: DockerConfig = serde_json::from_str(&text)
        .map_err(|error| unusable(&format!("line {} is not as Docker writes it", error.line())))?;
    let helpers = config.cred_helpers.unwrap_or_default();
    let helper = entry_for(&helpers, reference).unwrap_or(&config.creds_store);
    if !helper.is_empty()
        && let Some(found) = ask_helper(helper, &reference.registry).await?
    {
        return Ok(Some(found));
    }
    let logins = config.auths.unwrap_or_default();
    let Some(login) = entry_for(&logins, reference) else { return Ok(None) };
    Ok(if !login.registrytoken.is_empty() {
        Some(Credentials::RegistryToken(login.registrytoken.clone()))
    } else if !login.identitytoken.is_empty() {
        Some(Credentials::IdentityToken(login.identitytoken.clone()))
    } else if !login.auth.is_empty() {
        // The program `base64` wraps long lines, which Docker accepts.
        let encoded: String = login.auth.split_whitespace().collect();
        let pair = STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let (username, password) = pair
            .as_ref()
            .and_then(|pair| pair.split_once(':'))
            .ok_or_else(|| unusable("`auth` is not username:password in Base64"))?;
        Some(Credentials::Password { username: username.into(), password: password.into() })
    } else {
        let SavedLogin { username, password, .. } = login;
        (!password.is_empty()).then(|| Credentials::Password { username: username.clone(), password: password.clone() })
    })
}

/// The value whose key fits the repository best. A key is a host, a URL on that host, or a host and a namespace.
fn entry_for<'a, T>(entries: &'a BTreeMap<String, T>, reference: &Reference) -> Option<&'a T> {
    let fit = |key: &str| {
        let url = key.split_once("://").map(|(_, rest)| rest);
        let (host, path) = url.unwrap_or(key).split_once('/').unwrap_or((url.unwrap_or(key), ""));
        let namespace = if url.is_some() { "" } else { path.trim_end_matches('/') };
        let is_inside =
            namespace.is_empty() || format!("{}/", reference.repository).starts_with(&format!("{namespace}/"));
        (canonical_registry(host) == reference.registry && is_inside).then_some((namespace.len(), url.is_none()))
    };
    entries.iter().filter_map(|(key, value)| Some((fit(key)?, value))).max_by_key(|(fit, _)| *fit).map(|(_, it)| it)
}

/// Runs `docker-credential-NAME get`. Its output is never shown, since it may hold a secret.
async fn ask_helper(name: &str, registry: &str) -> Result<Option<Credentials>> {
    let program = format!("docker-credential-{name}");
    let failed = |why: String| {
        let hint = "check that helper, or take it out of Docker's config.json; a public model needs only the storage \
                    option `anonymous`";
        Error::new(ErrorCode::AccessDenied, format!("the credential helper {} {why}", shown(&program)), hint)
    };
    if name.contains('/') {
        return Err(failed("is not a program's name".into()));
    }
    let run = async {
        let mut command = tokio::process::Command::new(&program);
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        let mut child = command.spawn()?;
        if let Some(mut input) = child.stdin.take() {
            // A helper that does not read its input may still answer.
            let _ = input.write_all(if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { registry }.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    let output = run.await.map_err(|error| failed(format!("cannot be run: {error}")))?;
    if !output.status.success() {
        let has_none = String::from_utf8_lossy(&output.stdout).contains("credentials not found");
        return if has_none { Ok(None) } else { Err(failed(format!("failed ({})", output.status))) };
    }
    let HelperReply { username, secret } =
        serde_json::from_slice(&output.stdout).map_err(|_| failed("did not answer with credentials".into()))?;
    Ok(match &*username {
        _ if secret.is_empty() => None,
        "<token>" => Some(Credentials::IdentityToken(secret)),
        _ => Some(Credentials::Password { username, password: secret }),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_key_of_the_same_host_wins() {
        let keys = [DOCKER_HUB_KEY, "https://a.example/v2/", "a.example/team", "a.example:5000", "a.example.org"];
        let entries = keys.map(|key| (key.to_owned(), key)).into();
        for (source, key) in [
            ("docker.io/ai/model", Some(DOCKER_HUB_KEY)),
            ("a.example/team/model", Some("a.example/team")),
            ("a.example/teams/model", Some("https://a.example/v2/")),
            ("a.example:5000/team/model", Some("a.example:5000")),
            ("b.a.example/model", None),
        ] {
            assert_eq!(entry_for(&entries, &Reference::parse(source).unwrap()).copied(), key, "{source}");
        }
    }
}
