//! The names in a shared cache. Any change to them, or to what the files hold, needs a new version.
//!
//! ```text
//! weightlift-shared-v1/
//!   files/KEY/about.json         KEY is the file's in the node cache
//!   files/KEY/GROUP/N.block      see `block.rs`
//!   files/KEY/GROUP/N.claim-G    see `claims.rs`
//!   holders/ID                   a load's heartbeat
//!   units/KEY/about.json
//!   units/KEY/data               see `units.rs`
//! ```

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::base::digest::is_hex;

pub(super) const ROOT: &str = "weightlift-shared-v1";
pub(super) const UNITS: &str = "units";
pub(super) const FILES: &str = "files";
pub(super) const HOLDERS: &str = "holders";
/// A folder has this many blocks, so that they and their claims fit in one short page of a listing.
const GROUP_BLOCKS: u64 = 128;

/// The folder of one version of a remote file, from the root.
pub(super) fn file_folder(key: &str) -> String {
    format!("{FILES}/{key}")
}

pub(super) fn group_folder(key: &str, index: u64) -> String {
    format!("{}/{}", file_folder(key), index / GROUP_BLOCKS)
}

pub(super) fn block_name(index: u64) -> String {
    format!("{index}.block")
}

pub(super) fn claim_name(index: u64, generation: u32) -> String {
    format!("{index}.claim-{generation}")
}

/// The index and the generation in a claim's name.
pub(super) fn parse_claim_name(name: &str) -> Option<(u64, u32)> {
    let (index, generation) = name.split_once(".claim-")?;
    Some((index.parse().ok()?, generation.parse().ok()?))
}

pub(super) fn heartbeat_path(holder: &str) -> String {
    format!("{HOLDERS}/{holder}")
}

/// The text of a heartbeat file: the milliseconds since 1970. It must change at each write, since S3's tags follow it.
pub(super) fn heartbeat_text() -> String {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis().to_string()
}

/// When a heartbeat was written, by its holder's clock. Only a prune goes by that.
pub(super) fn parse_heartbeat(text: &[u8]) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_millis(str::from_utf8(text).ok()?.parse().ok()?))
}

/// The folder of one unit, from the root.
pub(super) fn unit_folder(key: &str) -> String {
    format!("{UNITS}/{key}")
}

pub(super) fn about_path(entry: &str) -> String {
    format!("{entry}/about.json")
}

pub(super) fn is_key(name: &str) -> bool {
    is_hex(name, 32)
}

pub(super) fn is_holder_id(name: &str) -> bool {
    is_hex(name, 16)
}

pub(super) fn is_number(name: &str) -> bool {
    name.parse::<u64>().is_ok()
}

/// Whether weightlift makes files of this name. Any other is left alone, such as those that NFS and backups add.
pub(super) fn is_own_file(name: &str) -> bool {
    let is_staged = name.split_once('-').is_some_and(|(path, id)| is_hex(path, 32) && is_hex(id, 16));
    matches!(name, "about.json" | "data")
        || name.strip_suffix(".block").is_some_and(is_number)
        || parse_claim_name(name).is_some()
        || is_holder_id(name)
        || is_staged
}

/// What `cache list` shows of an entry. No read depends on it, and it holds no secret.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct About {
    /// What the entry is listed under.
    pub(super) model: String,
    /// Where a file came from, or what a unit is.
    pub(super) url: String,
    pub(super) size: u64,
    /// Its last use in seconds since 1970, by the clock of that machine. It only decides what is pruned first.
    pub(super) used: u64,
}

impl About {
    /// The file's text, with now as the last use.
    pub(super) fn used_now(self) -> Vec<u8> {
        let used = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        serde_json::to_vec(&Self { used, ..self }).unwrap_or_default()
    }
}
