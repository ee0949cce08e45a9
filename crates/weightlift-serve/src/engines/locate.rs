//! Finds an engine's program or interpreter, without importing the engine.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use serde::Deserialize;
use weightlift::ErrorCode;

use super::{Engine, PythonPackage, Runtime};
use crate::engines::Launch;
use crate::env;
use crate::failure::{Failure, Result};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROBE_SCRIPT: &str = include_str!("probe.py");
/// Long enough for an interpreter on a cold network mount.
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

/// An installation of an engine on this machine.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Install {
    pub(crate) engine: Engine,
    /// The engine's program, or the interpreter of a Python engine.
    pub(crate) program: PathBuf,
    /// A Python package's version, or the time at which a program was last modified.
    pub(crate) version: String,
    /// Whether a Python engine has no bytecode, and no right to write any beside its source.
    pub(crate) lacks_bytecode: bool,
}

impl Install {
    /// Whether it runs on NVIDIA GPUs where there are any.
    pub(crate) fn uses_gpus(&self) -> bool {
        self.engine.driver().uses_gpus(self)
    }
}

/// What `probe.py` prints.
#[derive(Deserialize)]
struct ProbeReport {
    /// The modules that the interpreter lacks.
    missing: Vec<String>,
    /// The version of the first module that was asked about.
    version: String,
    /// The version of weightlift, or nothing if it runs from a source tree.
    weightlift: String,
    lacks_bytecode: bool,
}

/// Looks where the config says that the engine is, or else in the usual places.
pub(crate) async fn locate(engine: Engine, launch: &Launch) -> Result<Install> {
    match engine.driver().runtime() {
        Runtime::Python(package) => locate_package(engine, &package, launch).await,
        Runtime::Native { program: name, .. } => {
            let program = configured_program(engine, name, launch)?.or_else(|| env::which(name));
            let program = program.ok_or_else(|| not_on_path(engine, name))?;
            let version = format!("{:?}", program.metadata().and_then(|found| found.modified()).ok());
            Ok(Install { engine, program, version, lacks_bytecode: false })
        }
    }
}

/// The program at the engine's `path` in the config, if that is set. The path may also be a folder that holds it.
fn configured_program(engine: Engine, name: &str, launch: &Launch) -> Result<Option<PathBuf>> {
    let Some(path) = launch.settings_for(engine).path else { return Ok(None) };
    match [path.clone(), path.join("bin").join(name), path.join(name)].into_iter().find(|place| place.is_file()) {
        Some(program) => Ok(Some(program)),
        None => Err(not_installed(engine, format!("{engine} is not at {}: there is no {name}", path.display()), None)),
    }
}

async fn locate_package(engine: Engine, package: &PythonPackage, launch: &Launch) -> Result<Install> {
    let candidates = match configured_program(engine, "python", launch)? {
        Some(python) => vec![python],
        None => interpreters(engine),
    };
    let modules = [&[package.module], package.other_modules, &["weightlift"]].concat();
    let mut first_failure = None;
    for python in candidates {
        let shown = python.display();
        let failure = match probe(&python, &modules, launch).await {
            Err(reason) => not_installed(engine, format!("{shown} does not run as Python: {reason}"), None),
            Ok(report) if report.missing.iter().any(|module| module == package.module) => {
                not_installed(engine, format!("{engine} is not installed for {shown}"), Some(&python))
            }
            // An interpreter that has the engine is the one that the user means, even if it lacks something else.
            Ok(report) => return install_from(engine, package, python, report),
        };
        first_failure.get_or_insert(failure);
    }
    Err(first_failure.unwrap_or_else(|| not_on_path(engine, "python")))
}

/// Accepts an interpreter that has the engine, if that is new enough, and it also has the other modules and the
/// manager's weightlift.
fn install_from(engine: Engine, package: &PythonPackage, python: PathBuf, report: ProbeReport) -> Result<Install> {
    let shown = python.display();
    let message = if !report.missing.is_empty() {
        format!("{engine} also needs {}, which {shown} lacks", report.missing.join(", "))
    } else if let Some(oldest) = oldest_allowed(package).filter(|oldest| is_older(&report.version, oldest)) {
        format!("{shown} has {engine} {}, and serving needs {oldest} or later", report.version)
    } else if !report.weightlift.is_empty() && report.weightlift != VERSION {
        format!("{shown} has weightlift {}, and the manager is {VERSION}", report.weightlift)
    } else {
        return Ok(Install { engine, program: python, version: report.version, lacks_bytecode: report.lacks_bytecode });
    };
    Err(not_installed(engine, message, Some(&python)))
}

fn oldest_allowed(package: &PythonPackage) -> Option<&'static str> {
    Some(package.requirements.split(' ').next()?.trim_matches('\'').split_once(">=")?.1)
}

/// Compares the leading numbers of two versions. An unknown version, as a source tree has, is not older than any.
fn is_older(version: &str, other: &str) -> bool {
    let numbers = |text: &str| text.split('.').map_while(|part| part.parse().ok()).collect::<Vec<u64>>();
    !version.is_empty() && numbers(version) < numbers(other)
}

fn not_on_path(engine: Engine, program: &str) -> Failure {
    not_installed(engine, format!("{engine} is not installed: {program} is not on PATH"), None)
}

/// A failure whose hint says how to install the engine, for `python` if that is given.
fn not_installed(engine: Engine, message: String, python: Option<&Path>) -> Failure {
    let commands = match engine.driver().runtime() {
        Runtime::Python(package) => {
            let pip = python.map_or("pip".into(), |python| format!("{} -m pip", python.display()));
            format!("{pip} install {} weightlift=={VERSION}", package.requirements)
        }
        Runtime::Native { install_commands, .. } => install_commands.join("` or `"),
    };
    let hint = format!("run `{commands}`, or say where it is with --engine-path or `path` in [engines.{engine}]");
    Failure::new(ErrorCode::EngineMissing, message, hint)
}

/// The interpreters to try: the one that runs the manager, the one beside the engine's command, and the one on `PATH`.
fn interpreters(engine: Engine) -> Vec<PathBuf> {
    let command = env::which(engine.name()).and_then(|command| command.canonicalize().ok());
    let beside_command = command.map(|command| command.with_file_name("python"));
    let all = [env::text(env::PYTHON).map(PathBuf::from), beside_command, env::which("python3")];
    let mut found: Vec<_> = all.into_iter().flatten().filter(|python| python.is_file()).collect();
    found.dedup_by(|a, b| a.parent() == b.parent());
    found
}

/// An interpreter that has both weightlift and `package`, from among those that would be tried for `engine`.
pub(crate) async fn python_with(package: &str, engine: Engine) -> Result<PathBuf> {
    for python in interpreters(engine) {
        let report = probe(&python, &[package, "weightlift"], &Launch::default()).await;
        if report.is_ok_and(|report| report.missing.is_empty()) {
            return Ok(python);
        }
    }
    let message = format!("no Python here has both {package} and weightlift");
    Err(Failure::new(ErrorCode::EngineMissing, message, format!("run `pip install {package} weightlift=={VERSION}`")))
}

/// Asks an interpreter which of `modules` it has. The error says why it did not answer.
async fn probe(python: &Path, modules: &[&str], launch: &Launch) -> Result<ProbeReport, String> {
    let mut command = tokio::process::Command::new(python);
    command.args(["-c", PROBE_SCRIPT]).args(modules).stdin(Stdio::null()).kill_on_drop(true);
    env::withheld().iter().for_each(|name| _ = command.env_remove(name));
    command.envs(&launch.env);
    let output = tokio::time::timeout(PROBE_TIMEOUT, command.output()).await.map_err(|_| "it gave no answer")?;
    let output = output.map_err(|error| error.to_string())?;
    let last_line = |bytes: &[u8]| String::from_utf8_lossy(bytes).lines().last().unwrap_or_default().to_owned();
    let report = serde_json::from_str(&last_line(&output.stdout));
    report.map_err(|_| format!("{} {}", output.status, last_line(&output.stderr)))
}
