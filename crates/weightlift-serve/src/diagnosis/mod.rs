//! Says why an engine ended. What the system reports is trusted first, and then the first error in its log.

mod causes;
mod errors;

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use signal_hook::consts::{SIGHUP, SIGILL, SIGINT, SIGKILL, SIGTERM};
use weightlift::ErrorCode;

use crate::engines::{Cause, Engine};
use crate::failure::Failure;

/// How many lines of the log a failure carries.
const EVIDENCE_LINES: usize = 20;

/// How an engine's run came to an end.
pub(crate) enum Ending {
    /// The process ended. Its status is `None` if the manager could not learn it.
    Exited(Option<ExitStatus>),
    /// The manager gave up on it. This holds the reason, in words that follow the engine's name, and a hint.
    Abandoned(String, &'static str),
}

/// What is known about an engine that has ended.
pub(crate) struct ExitEvidence {
    pub(crate) engine: Engine,
    pub(crate) ending: Ending,
    /// Whether the kernel killed a process for lack of memory while it ran.
    pub(crate) oom_killed: bool,
    pub(crate) log: Vec<String>,
}

pub(crate) struct Diagnosis {
    pub(crate) failure: Failure,
    /// Whether the cause is known. If it is not, and the engine was forked from a standby, a plain start may work.
    pub(crate) is_certain: bool,
}

fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), String::from)
}

pub(crate) fn diagnose(ExitEvidence { engine, ending, oom_killed, log }: ExitEvidence) -> Diagnosis {
    let with_evidence = |mut failure: Failure, lines: &[String], is_certain| {
        failure.evidence = lines[lines.len().saturating_sub(EVIDENCE_LINES)..].to_vec();
        Diagnosis { failure, is_certain }
    };
    let failed = |message: String, hint: &str| Failure::new(ErrorCode::EngineFailed, message, hint).retryable();
    let signal = if let Ending::Exited(Some(status)) = &ending { status.signal() } else { None };
    let errors = errors::find(engine, &log);
    let classifier = causes::Classifier::new(engine);
    let known = errors.iter().find_map(|error| Some((classifier.classify(error)?, error)));

    // The kernel may have killed one of the engine's children, and then the engine exits with no clear error.
    if oom_killed && (signal == Some(SIGKILL) || (signal.is_none() && known.is_none())) {
        let hint = Cause::OUT_OF_MEMORY.hint;
        let failure =
            Failure::new(ErrorCode::OutOfMemory, format!("the kernel killed {engine} for lack of memory"), hint);
        return with_evidence(failure.retryable(), &log, true);
    }
    if let Some(signal @ (SIGHUP | SIGINT | SIGKILL | SIGTERM)) = signal {
        let message = format!("{engine} was killed by {}, which the manager did not send", signal_name(signal));
        let hint = "send the request again; if this recurs, look for a memory watchdog or an operator that kills it";
        return with_evidence(failed(message, hint), &log, true);
    }
    if let Some((failure, error)) = known {
        return with_evidence(failure, &log[..error.end], true);
    }
    let how = match &ending {
        Ending::Abandoned(why, hint) => return with_evidence(failed(format!("{engine} {why}"), hint), &log, false),
        Ending::Exited(None) => "ended".into(),
        Ending::Exited(Some(status)) => match signal {
            Some(signal) => format!("crashed with {}", signal_name(signal)),
            None => format!("exited with status {}", status.code().unwrap_or_default()),
        },
    };
    let hint = match signal {
        Some(SIGILL) => "install a build of the engine that suits this processor",
        _ => "read the engine's last lines, and check that the engine runs this model by itself with the same `args`",
    };
    match errors.iter().find(|error| error.is_exception).or(errors.first()) {
        Some(error) => with_evidence(failed(format!("{engine} {how}: {}", error.text), hint), &log[..error.end], false),
        None => with_evidence(failed(format!("{engine} {how}, and its log shows no cause"), hint), &log, false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engines::drivers;

    fn failure(status: i32, oom_killed: bool, log: &str) -> Failure {
        let ending = Ending::Exited(Some(ExitStatus::from_raw(status)));
        let log = log.lines().map(String::from).collect();
        diagnose(ExitEvidence { engine: drivers::vllm::ENGINE, ending, oom_killed, log }).failure
    }

    const NESTED: &str = r#"WARNING 01-02 03:04:05 [a.py:1] Traceback (most recent call last):
WARNING 01-02 03:04:05 [a.py:1] ModuleNotFoundError: No module named 'optional'
(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] Traceback (most recent call last):
(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9]     raise ValueError("unrecognized arguments")
(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] INNER
(APIServer pid=6) Traceback (most recent call last):
(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above."#;

    #[test]
    fn the_first_exception_is_blamed_and_not_a_warning_or_a_line_of_source() {
        let found = failure(1 << 8, false, &NESTED.replace("INNER", "KeyError: 'rope'"));
        assert_eq!(found.message, "vllm exited with status 1: KeyError: 'rope'");
        assert!(found.retryable && found.evidence.last().unwrap().ends_with("KeyError: 'rope'"));
    }

    #[test]
    fn known_causes_get_their_code() {
        for (inner, code, hint) in [
            ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "out_of_memory", "`memory`"),
            ("OSError: [Errno 28] No space left on device", "io", "free some space"),
            (
                "weightlift._errors.AccessDeniedError: s3://a refuses us\nhint: ask nicely",
                "access_denied",
                "ask nicely",
            ),
            ("weightlift._errors.LfsPointerError: a is a pointer\nhint: pull it", "lfs_pointer", "pull it"),
        ] {
            let found = failure(1 << 8, false, &NESTED.replace("INNER", inner));
            assert_eq!((found.code.as_str(), found.hint.contains(hint)), (code, true), "{found}");
        }
    }

    #[test]
    fn every_engine_gets_the_causes_that_all_share() {
        for engine in Engine::all() {
            let log = vec!["OSError: [Errno 28] No space left on device".into()];
            let found = diagnose(ExitEvidence { engine, ending: Ending::Exited(None), oom_killed: false, log }).failure;
            assert_eq!(found.code, "io", "{engine}");
        }
    }

    #[test]
    fn each_engine_is_understood_in_its_own_words() {
        for (engine, line, code) in [
            ("vllm", "(EngineCore pid=7) ValueError: 2 GiB KV cache is needed", "out_of_memory"),
            ("llama.cpp", "0.00.051.204 E llama_model_load: unknown model architecture: 'new'", "unsupported"),
            ("transformers", "│ No such option: --nope │", "bad_config"),
            ("openvino", "RuntimeError: Unsupported property NOPE by CPU plugin", "bad_config"),
        ] {
            let engine = Engine::parse(engine).unwrap();
            let facts =
                ExitEvidence { engine, ending: Ending::Exited(None), oom_killed: false, log: vec![line.into()] };
            assert_eq!(diagnose(facts).failure.code, code, "{engine}");
        }
    }

    #[test]
    fn the_system_is_trusted_before_the_log() {
        let log = NESTED.replace("INNER", "OSError: [Errno 28] No space left on device");
        assert_eq!(failure(SIGKILL, true, &log).code, "out_of_memory");
        assert!(failure(SIGKILL, false, &log).message.contains("SIGKILL"));
    }
}
