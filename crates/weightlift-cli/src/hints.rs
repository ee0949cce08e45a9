//! Rewords the library's hints, which name options as Python does, so that they name this command's flags.

use weightlift::{Error, Warning};

/// Each phrase of the library's, with what to say in its place. Longer phrases come before those that they contain.
const REWORDINGS: &[(&str, &str)] = &[
    ("set `verify` to false", "give --no-verify"),
    ("`overwrite` (--overwrite)", "--overwrite"),
    ("`decryption_key` or `passphrase`", "--key-file"),
    ("`decryption_key`", "--key-file"),
    ("`passphrase`", "WEIGHTLIFT_PASSPHRASE"),
    ("use `stream` or `select` to hold", "use --select to hold"),
    ("use `stream` or `select`, free", "free"),
    ("use `stream` or `select`, or give", "give"),
    ("use `shard`, `select` or a smaller `dtype`", "use --select"),
    ("`storage_options`", "--storage-option"),
];

/// The options whose flag has the same name, with dashes.
const OPTIONS: &[&str] = &[
    "cache_dir",
    "cache_limit",
    "concurrency",
    "dtype",
    "extras",
    "format",
    "gds",
    "max_shard_size",
    "memory_limit",
    "overwrite",
    "revision",
    "shard",
    "shared_cache",
    "subfolder",
    "timeout",
    "variant",
    "verify",
];

const ABOUT_STORAGE_OPTIONS: &str = "; storage options are the -o NAME=VALUE flags, or -O for a push's destination";

pub(crate) fn reword(text: &str) -> String {
    let text = REWORDINGS.iter().fold(text.to_owned(), |text, (phrase, reworded)| text.replace(phrase, reworded));
    let as_flag =
        |text: String, name: &&str| text.replace(&format!("`{name}`"), &format!("--{}", name.replace('_', "-")));
    let text = OPTIONS.iter().fold(text, as_flag);
    if text.contains("the storage option") { text + ABOUT_STORAGE_OPTIONS } else { text }
}

pub(crate) fn reword_error(error: Error) -> Error {
    Error::new(error.code(), error.message(), reword(error.hint()))
}

/// Rewords the advice that follows a warning's first semicolon. Before it, a name in backticks is a tensor's.
pub(crate) fn reword_warning(warning: &Warning) -> String {
    match warning.message().split_once("; ") {
        Some((finding, advice)) => format!("{finding}; {}", reword(advice)),
        None => warning.message().into(),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_flag_that_a_hint_may_name_exists() {
        let cli = crate::args::Cli::command();
        let flags = cli.get_subcommands().flat_map(clap::Command::get_arguments).filter_map(clap::Arg::get_long);
        let flags: Vec<_> = flags.map(|flag| format!("--{flag}")).collect();
        let phrases = REWORDINGS.iter().map(|(phrase, _)| phrase.to_string());
        for text in phrases.chain(OPTIONS.iter().map(|name| format!("`{name}`"))).map(|text| reword(&text)) {
            assert!(!text.contains('`'), "{text}");
            for flag in text.split(' ').filter(|word| word.starts_with("--")) {
                assert!(flags.iter().any(|known| known == flag), "{flag}");
            }
        }
    }
}
