//! Parses sizes, durations and booleans in the forms shared by flags, environment variables and config files.

use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::base::text::shown;

/// Reads a size such as `1GiB`, `1.5 GB`, `512Mi` or `4096`. `setting` names it in an error.
pub fn parse_size(setting: &str, text: &str) -> Result<u64> {
    // `16iB` is a typing error for a larger unit, which would otherwise pass as 16 bytes.
    let lacks_prefix = text.trim_start_matches(|letter: char| !letter.is_alphabetic()).starts_with(['i', 'I']);
    parse_size::parse_size(text.trim()).ok().filter(|&bytes| bytes > 0 && !lacks_prefix).ok_or_else(|| {
        Error::invalid(
            format!("{setting} is `{}`, which is not a size above zero", shown(text)),
            "write a number of bytes, or a size such as 512MiB or 1.5GB",
        )
    })
}

/// The longest time that a setting gives, so that no deadline overflows.
pub(crate) const YEAR: Duration = Duration::from_secs(365 * 86_400);

/// Reads a time such as `1.5s`, `5 min` or `1h30m`. A bare number counts seconds. A time past a year counts as a year.
pub fn duration(text: &str) -> Option<Duration> {
    let text = text.trim().to_ascii_lowercase();
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    duration.map(|duration| duration.min(YEAR))
}

/// Reads a [`duration`] above zero. `setting` names it in an error.
pub fn parse_duration(setting: &str, text: &str) -> Result<Duration> {
    duration(text).filter(|time| !time.is_zero()).ok_or_else(|| {
        Error::invalid(
            format!("{setting} is `{}`, which is not a time above zero", shown(text)),
            "write a number of seconds, such as 30, or a time such as 5m",
        )
    })
}

/// Reads `true`, `yes`, `on` or `1`, or their opposites. `setting` names it in an error.
pub fn parse_switch(setting: &str, text: &str) -> Result<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(Error::invalid(format!("{setting} is `{}`", shown(text)), "write true or false")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_read_as_people_write_them() {
        for (text, millis) in [("30", 30_000), ("1.5s", 1500), ("5 Min", 300_000), ("1h 30m", 5_400_000), ("0", 0)] {
            assert_eq!(duration(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for (text, millis) in [("0.3s", 300), ("250ms", 250), ("1.5 days", 129_600_000), ("1h30m", 5_400_000)] {
            assert_eq!(duration(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "-1", "m", "5 parsecs", "1h30", "1,5s", "inf", "nan"] {
            assert_eq!(duration(text), None, "{text}");
        }
    }

    #[test]
    fn sizes_read_as_people_write_them() {
        let cases = [
            ("4096", 4096),
            ("1e9", 1_000_000_000),
            ("1GiB", 1 << 30),
            (" 1.5 gb ", 1_500_000_000),
            ("512Mi", 512 << 20),
            ("2k", 2000),
        ];
        for (text, bytes) in cases {
            assert_eq!(parse_size("limit", text).unwrap(), bytes, "{text}");
        }
        for text in ["", "0", "-1", "GiB", "1,5GB", "1iB", "nan", "inf", "1 parsec"] {
            assert!(parse_size("limit", text).is_err(), "{text}");
        }
    }
}
