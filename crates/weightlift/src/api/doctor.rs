//! Examines this machine and a source for whatever would slow or stop a load, and suggests fixes.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::api::checkpoint::Checkpoint;
use crate::api::shared_cache::SharedCache;
use crate::base::env::{Variable, expand_home};
use crate::base::error::{Error, Result};
use crate::base::machine;
use crate::base::text::{Size, count, shown};
use crate::fetch::cache::Usage;
use crate::load::cuda;
use crate::request::options::{Gds, LoadOptions, OpenOptions};
use crate::store::local;

/// How long a source is read for, to see its speed.
const SPEED_TEST_DURATION: Duration = Duration::from_secs(2);

/// The result of one check.
#[derive(Debug, Clone, serde::Serialize)]
pub struct Finding {
    /// What it is about, such as `huge pages`.
    pub topic: &'static str,
    /// `ok`; `skipped` if there was nothing to try; `warning` if loads work but could be faster; or `error`.
    pub status: &'static str,
    /// What was found.
    pub detail: String,
    /// What to change.
    pub fix: Option<String>,
}

fn ok(topic: &'static str, detail: impl Into<String>) -> Finding {
    Finding { topic, status: "ok", detail: detail.into(), fix: None }
}

fn skipped(topic: &'static str, detail: impl Into<String>) -> Finding {
    Finding { status: "skipped", ..ok(topic, detail) }
}

fn warning(topic: &'static str, detail: impl Into<String>, fix: &str) -> Finding {
    Finding { status: "warning", fix: Some(fix.into()), ..ok(topic, detail) }
}

fn failure(topic: &'static str, error: &Error) -> Finding {
    Finding { status: "error", ..warning(topic, format!("{} [{}]", error.message(), error.code()), error.hint()) }
}

/// Checks this machine and, if one is given, a source. Without a source, it makes no request.
pub fn diagnose(source: Option<&OsStr>, options: &OpenOptions) -> Vec<Finding> {
    let local_path = source.map(|source| expand_home(source.into())).filter(|path| path.exists());
    let mut findings = vec![
        ok("processors", count(machine::cores(), "core")),
        memory(),
        huge_pages(fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").ok()),
        descriptors(),
        direct_io(local_path.as_deref().unwrap_or(Path::new("."))),
        cache(options),
        shared_cache(options, source.is_some()),
        credentials(),
    ];
    match options.tuning().and_then(|tuning| LoadOptions::default().settings(tuning)) {
        Ok(settings) => findings.extend(gpus(local_path.as_deref(), settings.gds)),
        Err(error) => findings.push(failure("settings", &error)),
    }
    if let Some(source) = source {
        let examined = examine(source, options, &mut findings);
        findings.extend(examined.err().map(|error| failure("source", &error)));
    }
    findings
}

fn memory() -> Finding {
    let Some(free) = machine::free_memory() else {
        return skipped("memory", "the system does not say how much is free");
    };
    let limit = free.cgroup_limit.map(|limit| format!(" under the cgroup's limit of {}", Size(limit)));
    ok("memory", format!("{} free{}", Size(free.bytes), limit.unwrap_or_default()))
}

/// Checks transparent huge pages. `setting` is the kernel's list of modes, with the active one in brackets.
fn huge_pages(setting: Option<String>) -> Finding {
    match setting.as_deref().and_then(|text| text.split(['[', ']']).nth(1)) {
        Some(mode @ ("always" | "madvise")) => ok("huge pages", format!("on ({mode})")),
        _ => warning(
            "huge pages",
            "off, so filling memory takes about three times the processor time",
            "on the host, run `echo madvise > /sys/kernel/mm/transparent_hugepage/enabled`",
        ),
    }
}

fn gpus(local_path: Option<&Path>, gds: Gds) -> Vec<Finding> {
    if let Some(reason) = cuda::doctor::why_absent() {
        return vec![skipped("cuda", reason)];
    }
    let file = local_path.and_then(readable_file_in);
    let finding = |(topic, found): (_, Result<String>)| match found {
        Ok(detail) => ok(topic, detail),
        Err(error) => failure(topic, &error),
    };
    cuda::doctor::diagnose(file.as_deref(), gds).into_iter().map(finding).collect()
}

fn descriptors() -> Finding {
    match rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        Some(limit @ ..1024) => {
            warning("open files", format!("at most {limit}, which limits connections"), "run `ulimit -n 4096`")
        }
        limit => ok("open files", limit.map_or("no limit".into(), |limit| format!("at most {limit}"))),
    }
}

/// Any file that can be opened in the folder `local_path`, or `local_path` itself if it is such a file.
fn readable_file_in(local_path: &Path) -> Option<PathBuf> {
    let inside = fs::read_dir(local_path).into_iter().flatten().flatten().map(|entry| entry.path());
    inside.chain([local_path.into()]).find(|path| path.is_file() && fs::File::open(path).is_ok())
}

fn direct_io(local_path: &Path) -> Finding {
    let name = shown(&std::path::absolute(local_path).unwrap_or(local_path.into()).to_string_lossy());
    match readable_file_in(local_path) {
        None => skipped("direct I/O", format!("{name} has no file to try it on")),
        Some(file) if local::open_direct(&file).is_some() => ok("direct I/O", format!("offered in {name}")),
        Some(_) => warning(
            "direct I/O",
            format!("not offered in {name}, so uncached files cost more processor time"),
            "keep models on ext4, XFS or another mount that takes O_DIRECT",
        ),
    }
}

fn cache(options: &OpenOptions) -> Finding {
    if matches!(options.cache(), Ok(None)) {
        return ok("cache", "off; with WEIGHTLIFT_CACHE_DIR set, the loads on this machine share one fetch");
    }
    let usage = match Usage::of(options) {
        Ok(usage) => usage,
        Err(error) => return failure("cache", &error),
    };
    let folder = shown(&usage.folder.to_string_lossy());
    let nearest = usage.folder.ancestors().find(|path| path.exists());
    if nearest.is_some_and(|path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_err()) {
        return warning(
            "cache",
            format!("{folder} cannot be written to"),
            "set `cache_dir` to a folder that this user may write to",
        );
    }
    ok("cache", format!("{} of {} used in {folder}", Size(usage.stored()), Size(usage.limit)))
}

/// It is tried only if `may_ask`, since without a source no request is made.
fn shared_cache(options: &OpenOptions, may_ask: bool) -> Finding {
    const TOPIC: &str = "shared cache";
    let cache = match pollster::block_on(SharedCache::open(options)) {
        Ok(Some(cache)) => cache,
        Ok(None) => return ok(TOPIC, "off; with WEIGHTLIFT_SHARED_CACHE set, several machines share one fetch"),
        Err(error) => return failure(TOPIC, &error),
    };
    let url = cache.url();
    match may_ask.then(|| pollster::block_on(cache.examine())) {
        None => skipped(TOPIC, format!("{url}; give a source to try it")),
        Some(Ok(Ok(true))) => ok(TOPIC, format!("{url} can be read and written")),
        Some(Ok(Ok(false))) => warning(
            TOPIC,
            format!("{url} has no conditional writes, so machines that start together may each fetch a block"),
            "use a store that honours `If-None-Match`, or run `weightlift cache fill` before they start",
        ),
        Some(Ok(Err(error))) => warning(TOPIC, format!("it can only be read: {}", error.message()), error.hint()),
        Some(Err(error)) => failure(TOPIC, &error),
    }
}

/// Lists the variables and files that hold credentials. A cloud machine's own role shows only when a source is opened.
fn credentials() -> Finding {
    const VARIABLES: [&str; 16] = [
        "AWS_ACCESS_KEY_ID",
        "AWS_PROFILE",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "AZURE_STORAGE_CONNECTION_STRING",
        "AZURE_STORAGE_ACCOUNT_KEY",
        "AZURE_STORAGE_KEY",
        "AZURE_STORAGE_SAS_TOKEN",
        "AZURE_CLIENT_SECRET",
        "AZURE_FEDERATED_TOKEN_FILE",
        "DOCKER_CONFIG",
        "REGISTRY_AUTH_FILE",
        "HF_TOKEN",
        "HUGGING_FACE_HUB_TOKEN",
    ];
    const FILES: [&str; 6] = [
        "~/.aws/credentials",
        "~/.aws/config",
        "~/.config/gcloud/application_default_credentials.json",
        "~/.azure/azureProfile.json",
        "~/.cache/huggingface/token",
        "~/.docker/config.json",
    ];
    let variables = VARIABLES.into_iter().filter(|name| Variable(name).text().is_some());
    let found: Vec<_> = variables.chain(FILES.into_iter().filter(|path| expand_home(path.into()).exists())).collect();
    ok(
        "credentials",
        if found.is_empty() { "none set; a machine's own role may still apply".into() } else { found.join(", ") },
    )
}

/// Opens the source and reads from it briefly, adding findings on its contents, its warnings and its speed.
fn examine(source: &OsStr, options: &OpenOptions, findings: &mut Vec<Finding>) -> Result<()> {
    // A read that is cut short would leave claims for other machines to wait for.
    let options = OpenOptions { shared_cache: Some(String::new()), ..options.clone() };
    let checkpoint = Checkpoint::open(source, &options)?;
    let opening = checkpoint.report();
    let files = checkpoint.files().iter().filter(|file| file.chosen).count();
    let bytes = checkpoint.tensors().iter().map(|tensor| tensor.nbytes()).fold(0, u64::saturating_add);
    let tensors = count(checkpoint.tensors().len(), "tensor");
    let seconds = (opening.resolve + opening.headers).as_secs_f64();
    findings.push(ok(
        "source",
        format!("{tensors}, {}, in {}; opened in {seconds:.2} s", Size(bytes), count(files, "file")),
    ));
    for found in checkpoint.warnings() {
        findings.push(warning("source", found.message(), "`weightlift inspect` shows what is loaded"));
    }
    if let Some(free) = machine::free_memory().filter(|free| free.bytes < bytes) {
        let detail = format!("the model needs {}, and {} is free", Size(bytes), Size(free.bytes));
        findings.push(warning("memory", detail, "use `stream` or `select`, or give the process more memory"));
    }

    let began = Instant::now();
    let quiet = LoadOptions { progress: Some(false), ..LoadOptions::default() };
    for tensor in checkpoint.stream(&quiet)? {
        if tensor.map(|_| began.elapsed())? > SPEED_TEST_DURATION {
            break;
        }
    }
    let report = checkpoint.report();
    let read = report.bytes_read + report.bytes_cached - opening.bytes_read - opening.bytes_cached;
    let rate = read as f64 / report.read.as_secs_f64() / 1e9;
    let advice = report.limited_by.map_or("", |limit| limit.advice());
    findings.push(ok("speed", format!("{rate:.2} GB/s over {}: {advice}", Size(read))));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn huge_pages_that_are_off_or_absent_come_with_a_fix() {
        assert_eq!(huge_pages(Some("always [madvise] never\n".into())).status, "ok");
        for setting in [Some("always madvise [never]\n".into()), None] {
            assert!(huge_pages(setting).fix.unwrap().contains("echo madvise"));
        }
    }
}
