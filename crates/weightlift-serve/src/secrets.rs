//! Takes secrets out of what an engine prints.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{LazyLock, Mutex};

use regex_lite::Regex;
use serde_json::Value;

use crate::support::lock;

const HIDDEN: &str = "***";
/// A shorter value, such as `1` or `true`, is a setting. Hiding it wherever it occurs would mangle the text.
const MIN_SECRET_LENGTH: usize = 6;

/// Matches the upper-case name of a secret. Words such as `KEY` count at the end of any word, as in `APIKEY`. Short
/// ones such as `PAT` count only by themselves.
static SECRET_NAME: LazyLock<Regex> = LazyLock::new(|| {
    let word_endings = "KEYS?|TOKEN|TOKENS$|SECRETS?|PASSWORDS?|PASSWD|PASSPHRASES?|CREDENTIALS?|\
                CONNECTION_?STRING|AUTHORIZATION|SIGNATURE";
    crate::support::regex(&format!(r"({word_endings}|(^|_)(PASS|AUTH|PAT|SAS|SIG|DSN|COOKIE)|_PWD)\d*($|_)"))
});
/// Names that look like a secret's, but are those of paths, numbers or special tokens, which a diagnosis may need.
static HARMLESS_NAME: LazyLock<Regex> = LazyLock::new(|| {
    crate::support::regex(
        "(_FILE|_PATH|_DIR|_SOCK|_THRESHOLD|_IDS|(MISSING|UNEXPECTED|UNKNOWN)_KEYS?|APPLICATION_CREDENTIALS|\
         (BOS|EOS|PAD|UNK)_TOKEN|(MAX|MIN|NUM|SPECIAL|ADDED|STOP)_([A-Z_]+_)?TOKENS)$",
    )
});
/// Whatever comes before the `@` in a web address, which may be a token with no password.
static WEB_URL_USER: LazyLock<Regex> = LazyLock::new(|| crate::support::regex(r"(?i)(https?://)[^/\s]*@"));
/// A user and password in a URL of any scheme. A user alone does not count, since `abfss://container@account` is no
/// secret. A password may contain a slash, but digits before a slash are taken for a port.
static URL_PASSWORD: LazyLock<Regex> =
    LazyLock::new(|| crate::support::regex(r#"(\w://)[^/\s:@\[]*:([^/\s]*|\d*[^\d\s/'"][^\s@'"]*)@"#));
static WEB_URL_QUERY: LazyLock<Regex> =
    LazyLock::new(|| crate::support::regex(r#"(?i)(https?://[^\s?'"]*\?)[^\s'"]+"#));
static AUTHORIZATION: LazyLock<Regex> =
    LazyLock::new(|| crate::support::regex(r#"(?i)(authorization["']?[:=]\s*["']?\w+ |\bbearer )[\w.~+/=-]{8,}"#));
/// The name of a variable, a flag, a keyword argument, a header or a field, up to its value.
static NAME_BEFORE_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    crate::support::regex(r#"\b((?i:(?:missing|unexpected|unknown) )?[A-Za-z][\w-]*)(\\?["']:\s*|:\s*|=| = )"#)
});
/// Text in quotes, or a list of such texts whose closing bracket may be on a later line.
static QUOTED_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    let text = r#"(?:"(?:[^"\\]|\\.)*"|'[^']*'|\\".*?\\")"#;
    crate::support::regex(&format!(r"^(?:{text}|[\[(]\s*(?:{text}[,\s]*)+[\])]?)"))
});
static VALUE_AFTER_COLON: LazyLock<Regex> = LazyLock::new(|| crate::support::regex(r#"^[^\s'"]{5,}[^\s,'"]"#));
static VALUE_AFTER_EQUALS: LazyLock<Regex> =
    LazyLock::new(|| crate::support::regex(r#"^[^\s;&'"()=][^\s;&'"()]{4,}[^\s,;&'"()]"#));

/// Whether `name` shows `value` to be a secret. A name such as `SPEC_TOKENS` does not, if the value is a number.
fn is_secret(name: &str, value: &str) -> bool {
    let name = name.to_ascii_uppercase().replace(['-', '.', ' '], "_");
    let is_count = name.ends_with("TOKENS") && !value.contains(char::is_alphabetic);
    SECRET_NAME.is_match(&name) && !HARMLESS_NAME.is_match(&name) && !is_count
}

/// Hides each value that follows the name of a secret.
fn hide_after_names(line: &str) -> String {
    let mut hidden = String::new();
    let mut copied_up_to = 0;
    for found in NAME_BEFORE_VALUE.captures_iter(line) {
        let start = found.get(0).map_or(0, |whole| whole.end());
        if start <= copied_up_to || !is_secret(&found[1], &line[start..]) {
            continue;
        }
        let unquoted = if found[2].contains(':') { &VALUE_AFTER_COLON } else { &VALUE_AFTER_EQUALS };
        let value = QUOTED_VALUE.find(&line[start..]).or_else(|| unquoted.find(&line[start..]));
        if let Some(value) = value.filter(|value| is_secret(&found[1], value.as_str())) {
            let quote = if found[2].contains(['"', '\'']) { "\"" } else { "" };
            hidden.extend([&line[copied_up_to..start], quote, HIDDEN, quote]);
            copied_up_to = start + value.end();
        }
    }
    hidden + &line[copied_up_to..]
}

/// The secrets that any config has given as storage options.
static REGISTERED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Hides `secret` in the output of every engine that starts from now on.
pub(crate) fn register(secret: &str) {
    lock(&REGISTERED).insert(secret.into());
}

/// The secret values that an engine may know. All that it prints passes through this, apart from its answers.
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    /// Collects the secrets in the manager's own environment and in `env`, and the registered ones.
    pub(crate) fn of(env: &BTreeMap<String, String>) -> Self {
        let inherited =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let mut values = Vec::new();
        for secret in lock(&REGISTERED).iter() {
            let lines = secret.lines().map(str::trim).map(String::from);
            values.extend(lines.chain([secret.escape_default().collect()]));
        }
        for (name, value) in inherited.chain(env.clone()) {
            values.extend(URL_PASSWORD.captures_iter(&value).map(|found| found[2].to_owned()));
            // Output is filtered line by line, and may quote a value with escapes.
            for line in value.lines().map(str::trim).filter(|_| is_secret(&name, &value)) {
                // A variable may list several keys, of which an engine might print just one.
                for part in line.split([',', ';', ' ', '\t', '[', ']', '"', '\'']).chain([line]) {
                    values.extend([part.into(), part.escape_default().collect()]);
                }
            }
        }
        values.retain(|value| value.len() >= MIN_SECRET_LENGTH);
        // The longest come first, so that a secret that contains another is hidden whole.
        values.sort_by(|a, b| (b.len(), b).cmp(&(a.len(), a)));
        values.dedup();
        Self(values)
    }

    /// Hides the known secrets, and anything else that is written the way secrets are.
    pub(crate) fn hide(&self, line: &str) -> String {
        let hidden = hide_in_urls(&self.0.iter().fold(line.to_owned(), |line, secret| line.replace(secret, HIDDEN)));
        hide_after_names(&AUTHORIZATION.replace_all(&hidden, format!("${{1}}{HIDDEN}")))
    }

    /// As `hide`, but a JSON body stays valid JSON. A body with no secret is left exactly as it is.
    pub(crate) fn hide_in_reply(&self, body: &str) -> String {
        let Ok(mut value) = serde_json::from_str::<Value>(body) else { return self.hide(body) };
        if self.hide_in_value("", &mut value) { value.to_string() } else { body.into() }
    }

    /// Hides the secrets in `value`, which belongs to the field `name`. Returns whether it changed anything.
    fn hide_in_value(&self, name: &str, value: &mut Value) -> bool {
        let changed = match value {
            Value::String(text) => {
                let hidden = if is_secret(name, text) { HIDDEN.into() } else { self.hide(text) };
                return std::mem::replace(text, hidden) != *text;
            }
            Value::Array(items) => items.iter_mut().map(|item| self.hide_in_value(name, item)).filter(|&it| it).count(),
            Value::Object(fields) => {
                fields.iter_mut().map(|(name, field)| self.hide_in_value(name, field)).filter(|&it| it).count()
            }
            _ => 0,
        };
        changed > 0
    }

    /// Hides the whole value, if its name is that of a secret.
    pub(crate) fn hide_named(&self, name: &str, value: &str) -> String {
        if let Some((flag, value)) = value.split_once('=').filter(|_| value.starts_with("--")) {
            return format!("{flag}={}", self.hide_named(flag, value));
        }
        if is_secret(name, value) && !value.starts_with("--") && !value.is_empty() {
            HIDDEN.into()
        } else {
            self.hide(value)
        }
    }
}

/// Hides the user and password in each URL, and the query of each web address.
pub(crate) fn hide_in_urls(text: &str) -> String {
    if !text.contains("://") {
        return text.into();
    }
    let no_user = format!("${{1}}{HIDDEN}@");
    let text = URL_PASSWORD.replace_all(text, &no_user);
    WEB_URL_QUERY.replace_all(&WEB_URL_USER.replace_all(&text, &no_user), format!("${{1}}{HIDDEN}")).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_hidden_however_they_are_written() {
        let variables = [
            ("API_KEYS", "one-of-two,two-of-two"),
            ("HF_TOKENS", "hf_listed"),
            ("SPEC_TOKENS", "131072"),
            ("APIKEY", "first-value"),
            ("PGPASSWORD", "second\"value"),
            ("CACHE", "redis://u:third-value@h"),
        ];
        let secrets = Secrets::of(&variables.map(|(name, value)| (name.into(), value.into())).into());
        for (line, expected) in [
            (r#"first-value, second\"value or third-value"#, "***, *** or ***"),
            ("two-of-two or hf_listed, at 131072", "*** or ***, at 131072"),
            ("{'api_key': ['abcdefgh', 'ijklmnop'], 'n': 1}", "{'api_key': \"***\", 'n': 1}"),
            ("Args(api_key=['abcdefgh'], n=1) KEYS=abcdefgh,ijklmnop n=1", "Args(api_key=***, n=1) KEYS=*** n=1"),
            ("error: password: p@ss(word), x-api-key: abcdefgh", "error: password: ***, x-api-key: ***"),
            (r#"body "{\"token\": \"abcdefgh\"}", secret = 'a b'"#, r#"body "{\"token\": "***"}", secret = ***"#),
            ("postgres://me:p/w@db:5432/x amqp://:pw@mq", "postgres://***@db:5432/x amqp://***@mq"),
            (
                "Config(hf_token='abcdefgh', seed=12345678) X_AUTH=abcdefgh",
                "Config(hf_token=***, seed=12345678) X_AUTH=***",
            ),
            ("Authorization: Basic dXNlcjpwYXNz {'x-api-key': 'k'}", "Authorization: Basic *** {'x-api-key': \"***\"}"),
        ] {
            assert_eq!(secrets.hide(line), expected);
        }
        for plain in [
            "hf://org/name@main abfss://box@account/m tcp://host:29500/a@b",
            "max_tokens=1000000 eos_token='<|end|>'",
            "prompt_tokens: 1000000 and Missing keys: ['lm_head.weight'] KeyError: 'lm_head'",
        ] {
            assert_eq!(secrets.hide(plain), plain);
        }
    }

    #[test]
    fn a_reply_stays_json() {
        let reply = r#"{"error": {"code": 500, "message": "cannot get \"https://a/b?sig=1\""}}"#;
        let hidden = Secrets(Vec::new()).hide_in_reply(reply);
        assert_eq!(
            serde_json::from_str::<Value>(&hidden).unwrap()["error"]["message"],
            "cannot get \"https://a/b?***\""
        );
    }
}
