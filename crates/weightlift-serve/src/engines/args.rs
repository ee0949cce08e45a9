//! Reads and checks the arguments that the user gives an engine.

use weightlift::{Error, ErrorCode};

use super::{Engine, ManagedSetting};

/// A command line. Where a method takes `names`, they are the spellings of one flag, with `-` and never `_`.
#[derive(Clone, Copy)]
pub(crate) struct Args<'a>(pub(crate) &'a [String]);

/// Splits `--max_model_len=8` into `--max-model-len` and `8`. Engines accept `_` for `-` in a flag's name.
fn split_flag(arg: &str) -> (String, Option<&str>) {
    let (name, value) = arg.split_once('=').map_or((arg, None), |(name, value)| (name, Some(value)));
    (name.replace('_', "-"), value)
}

impl<'a> Args<'a> {
    pub(crate) fn has(self, names: &[&str]) -> bool {
        self.0.iter().any(|arg| names.contains(&split_flag(arg).0.as_str()))
    }

    /// The flag's value. If it is given more than once, the last one counts.
    pub(crate) fn value(self, names: &[&str]) -> Option<&'a str> {
        self.0.iter().enumerate().rev().find_map(|(index, arg)| {
            let (name, value) = split_flag(arg);
            names.contains(&name.as_str()).then(|| value.or_else(|| self.0.get(index + 1).map(String::as_str)))?
        })
    }

    /// The flag's value as a number above zero. As in vLLM, `8k` is 8000 and `8K` is 8192.
    pub(crate) fn number(self, names: &[&str]) -> Option<u64> {
        let value = self.value(names)?.trim();
        let digits = value.trim_end_matches(char::is_alphabetic);
        let scale: u64 = match &value[digits.len()..] {
            "" => 1,
            "k" => 1_000,
            "m" => 1_000_000,
            "g" => 1_000_000_000,
            "K" => 1 << 10,
            "M" => 1 << 20,
            "G" => 1 << 30,
            _ => return None,
        };
        Some((digits.parse::<f64>().ok()? * scale as f64) as u64).filter(|number| *number > 0)
    }

    /// The arguments without the flag `name` and its value.
    pub(crate) fn without(self, name: &str) -> Vec<String> {
        let mut kept = Vec::new();
        let mut args = self.0.iter();
        while let Some(arg) = args.next() {
            match split_flag(arg) {
                (found, None) if found == name => drop(args.next()),
                (found, Some(_)) if found == name => {}
                _ => kept.push(arg.clone()),
            }
        }
        kept
    }
}

/// Refuses an argument that sets something the manager controls, or that has a flag and its value in one word.
///
/// Every engine's reserved flags are refused, since a model's engine may not be known until its files are opened.
pub(crate) fn check_argument(arg: &str) -> weightlift::Result<()> {
    let (name, _) = split_flag(arg);
    if let Some((flag, _)) = name.split_once(' ').filter(|_| name.starts_with("--")) {
        let message = format!("the argument that starts with `{flag}` has a space in it");
        let hint = format!("give the flag and its value apart, as in [\"{flag}\", \"VALUE\"]");
        return Err(Error::new(ErrorCode::InvalidArgument, message, hint));
    }
    let mut reserved = Engine::all().flat_map(|engine| engine.driver().flags().reserved);
    let Some((setting, _)) = reserved.find(|(_, flags)| flags.contains(&name.as_str())) else { return Ok(()) };
    let hint = match setting {
        ManagedSetting::Address => "give the manager's own address with --host and --port, before any `--`",
        ManagedSetting::Source => "give the model as the source",
        ManagedSetting::ModelName => "give the name with --name, or as in [models.NAME]",
        ManagedSetting::ApiKey => "set WEIGHTLIFT_API_KEY, or `api_keys` in [server]",
        ManagedSetting::HubToken => "set HF_TOKEN, since arguments can be seen by every user",
        ManagedSetting::Adapters => "list adapters under [models.NAME.adapters]",
        ManagedSetting::Tls => "put a TLS proxy in front instead",
    };
    let message = format!("`{name}` is not passed to an engine, since the manager sees to that");
    Err(Error::new(ErrorCode::InvalidArgument, message, hint))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_in_each_spelling() {
        let words = ["--max-model-len", "1", "--max_model_len=8K", "-tp", "2", "--size", "1.5k"].map(String::from);
        let args = Args(&words);
        assert_eq!(args.number(&["--max-model-len"]), Some(8192));
        assert_eq!(args.number(&["-tp"]), Some(2));
        assert_eq!(args.number(&["--size"]), Some(1500));
        assert_eq!(args.number(&["-pp"]), None);
        assert_eq!(args.without("--max-model-len"), ["-tp", "2", "--size", "1.5k"]);
    }
}
