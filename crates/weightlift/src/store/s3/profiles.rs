//! The user's AWS config and credentials files.

use std::path::PathBuf;

use aws_config::profile::ProfileSet;
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_types::os_shim_internal::{Env, Fs};

use crate::base::env::{self, Variable};
use crate::base::error::{Error, Result};
use crate::base::runtime::blocking;
use crate::base::text::{causes, decode_text, shown};

/// The AWS profile files, with one profile selected. It has no `Debug`, since the files hold secrets.
pub(super) struct Profiles {
    /// The files' text. We decode it, because AWS's parser refuses a byte-order mark and takes UTF-16 for an empty
    /// file.
    pub(super) files: EnvConfigFiles,
    pub(super) parsed: ProfileSet,
}

impl Profiles {
    /// Reads the files, and selects the profile `named`, or else the environment's, or else `default`.
    pub(super) async fn load(named: Option<String>) -> Result<Self> {
        let name = named.or_else(|| env::AWS_PROFILE.text()).or_else(|| env::AWS_DEFAULT_PROFILE.text());
        let name = name.unwrap_or_else(|| "default".into());
        let path_of =
            |variable: Variable, default: &str| variable.path().unwrap_or_else(|| env::expand_home(default.into()));
        let config = path_of(env::AWS_CONFIG_FILE, "~/.aws/config");
        let credentials = path_of(env::AWS_SHARED_CREDENTIALS_FILE, "~/.aws/credentials");
        let paths = shown(&format!("{} or {}", config.display(), credentials.display()));
        let files = blocking(move || {
            let files = EnvConfigFiles::builder().with_contents(EnvConfigFileKind::Config, read(config)?);
            Ok(files.with_contents(EnvConfigFileKind::Credentials, read(credentials)?).build())
        })
        .await?;
        let parsed = aws_config::profile::load(&Fs::real(), &Env::real(), &files, Some(name.clone().into())).await;
        let parsed = parsed.map_err(|error| {
            let why = std::error::Error::source(&error).map(causes).unwrap_or_default();
            let why = why.find("on line").map_or(&why[..], |at| &why[at..]);
            Error::invalid(format!("cannot parse {paths} {why}"), "mend that line")
        })?;
        if name != "default" && parsed.get_profile(&name).is_none() {
            let message = format!("there is no AWS profile `{}` in {paths}", shown(&name));
            return Err(Error::invalid(message, "check AWS_PROFILE against `aws configure list-profiles`"));
        }
        Ok(Self { files, parsed })
    }
}

/// Reads a file as text. One that cannot be opened counts as empty, as it does for AWS's tools.
fn read(path: PathBuf) -> Result<String> {
    decode_text(&std::fs::read(&path).unwrap_or_default()).map(String::from).ok_or_else(|| {
        Error::invalid(format!("{} is not UTF-8 text", shown(&path.to_string_lossy())), "save it as UTF-8")
    })
}
