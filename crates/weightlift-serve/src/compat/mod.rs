//! Drop-in replacements for other model servers.
//!
//! Each translates that server's settings into a `Setup` and adds that server's routes. They are built on the rest of
//! the manager, which never imports them.

pub(crate) mod ovms;
pub(crate) mod runpod;

use std::path::Path;

use weightlift::{Error, ErrorCode, Result};

/// Writes a file under another name and then renames it, so that nobody sees it half written.
fn write_atomically(path: &Path, text: &str) -> Result<()> {
    let temporary = path.with_extension(format!("{}.unfinished", std::process::id()));
    let keep_mode = |()| path.metadata().map_or(Ok(()), |old| std::fs::set_permissions(&temporary, old.permissions()));
    std::fs::write(&temporary, text).and_then(keep_mode).and_then(|()| std::fs::rename(&temporary, path)).map_err(
        |error| {
            let _ = std::fs::remove_file(&temporary);
            let hint = "check that its folder exists, may be written, and has room";
            Error::new(ErrorCode::Io, format!("cannot write {}: {error}", path.display()), hint)
        },
    )
}
