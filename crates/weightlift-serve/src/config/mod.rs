//! Makes a [`Setup`] from weightlift.toml, or from the flags of `weightlift serve SOURCE`.

mod document;
mod models;
mod single;
mod source;

use std::io::Read;
use std::path::{Path, PathBuf};

pub(crate) use document::Document;
use document::TomlEntry;
pub use single::SingleModel;
pub(crate) use single::default_name;
use weightlift::internal::{SharedCache, Size, decode_text, expand_home, refuse_url};
use weightlift::{Error, ErrorCode, Result};

use crate::env;
use crate::spec::{MAX_CONNECTIONS, Server, Setup};

const MAX_FILE_SIZE: u64 = 4 << 20;
const TABLES: [&str; 3] = ["server", "engines", "models"];
const SERVER_KEYS: [&str; 20] = [
    "host",
    "port",
    "cache_dir",
    "cache_limit",
    "shared_cache",
    "memory",
    "api_keys",
    "admin_key",
    "max_body",
    "max_body_memory",
    "max_connections",
    "client_timeout",
    "keep_alive",
    "access_log",
    "max_queue",
    "max_wait",
    "swap_grace",
    "swap_weights",
    "stall_timeout",
    "drain_timeout",
];

/// The server's settings before any config file is applied: the defaults, with the keys in the environment.
pub(crate) fn default_server() -> Server {
    let api_keys = env::text(env::API_KEY).into_iter().collect();
    let admin_key = env::text(env::ADMIN_KEY);
    let here = std::env::current_dir().unwrap_or_default();
    let shared_cache = env::text(env::SHARED_CACHE).map(|text| resolve_shared_cache(&text, &here));
    Server { api_keys, admin_key, shared_cache, ..Server::new(env::cache_dir()) }
}

/// Reads a config file of any syntax as text, with `\n` for each line end.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let name = path.to_string_lossy();
    let refuse = |message: &str, hint| Error::new(ErrorCode::BadConfig, format!("{name} {message}"), hint);
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&format!("cannot be read: {error}"), "give the path of a file that you may read"))?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Err(refuse("is larger than 4 MiB", "give the path of the config, and not a model's"));
    }
    let text = decode_text(&bytes).ok_or_else(|| refuse("is not UTF-8 text", "save it as UTF-8"))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub(crate) fn read(path: &Path) -> Result<Setup> {
    let name = path.to_string_lossy();
    let text = read_text(path)?;
    let folder = std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.to_owned())).unwrap_or_default();
    parse(Document { name: &name, text: &text }, &folder)
}

/// Relative paths in the document are taken from `folder`.
fn parse(document: Document<'_>, folder: &Path) -> Result<Setup> {
    let value = document.parse()?;
    let tables = document.root(&value).table()?;
    if let Some(entry) = tables.iter().find(|entry| !TABLES.contains(&entry.key)) {
        // A key that is known inside a table was probably written above that table's heading.
        let proper_table = [(&models::KEYS[..], "[models.NAME]"), (&SERVER_KEYS[..], "[server]")]
            .into_iter()
            .find(|(keys, _)| keys.contains(&entry.key) && !entry.is_table());
        return Err(match proper_table {
            Some((_, table)) => {
                entry.key_error(format!("`{}` is in no table", entry.key), format!("put it under {table}"))
            }
            None => entry.unknown_key("at the top", &TABLES),
        });
    }
    let table = |key| tables.iter().find(|entry| entry.key == key).map_or(Ok(Vec::new()), TomlEntry::table);
    let server = read_server(&table("server")?, folder)?;
    let models = models::read_models(&table("models")?, &models::read_engines(&table("engines")?, folder)?, folder)?;
    if models.is_empty() {
        return Err(document.error(0, "there is no model", "add a table such as [models.chat], with a `source`"));
    }
    Ok(Setup { server, models, warnings: Vec::new() })
}

fn read_server(entries: &[TomlEntry<'_>], folder: &Path) -> Result<Server> {
    let mut server = default_server();
    for entry in entries {
        match entry.key {
            "host" => server.host = entry.text()?.into(),
            "port" => server.port = entry.number(0, u16::MAX.into())? as u16,
            "cache_dir" => {
                let is_local = refuse_url("`cache_dir`", Path::new(entry.text()?));
                is_local.map_err(|error| entry.value_error(error.message(), error.hint()))?;
                server.cache_dir = resolve_path(entry.text()?, folder);
            }
            "cache_limit" => server.cache_limit = Some(entry.size()?),
            "shared_cache" => {
                let is_valid = SharedCache::check_location(entry.text()?);
                is_valid.map_err(|error| entry.value_error(error.message(), error.hint()))?;
                server.shared_cache = Some(resolve_shared_cache(entry.text()?, folder));
            }
            "memory" => server.memory = Some(entry.size()?),
            "api_keys" => {
                for key in entry.list("[\"one key\", \"another\"]")? {
                    server.api_keys.push(key.text()?.into());
                }
            }
            "admin_key" => server.admin_key = Some(entry.text()?.into()),
            "max_body" => server.max_body = entry.size()?,
            "max_body_memory" => server.max_body_memory = Some(entry.size()?),
            "max_connections" => server.max_connections = entry.number(1, MAX_CONNECTIONS as u32)? as usize,
            "client_timeout" => server.client_timeout = entry.nonzero_duration()?,
            "keep_alive" => server.keep_alive = entry.nonzero_duration()?,
            "access_log" => server.access_log = entry.boolean()?,
            "max_queue" => server.max_queue = entry.number(1, 1_000_000)? as usize,
            "max_wait" => server.max_wait = entry.nonzero_duration()?,
            "swap_grace" => server.swap_grace = entry.duration()?,
            "swap_weights" => server.swap_weights = entry.boolean()?,
            "stall_timeout" => server.stall_timeout = entry.nonzero_duration()?,
            "drain_timeout" => {
                server.drain_timeout = entry.duration()?;
                server.shutdown_timeout = server.drain_timeout;
            }
            _ => return Err(entry.unknown_key("in [server]", &SERVER_KEYS)),
        }
    }
    if let Some(entry) = entries.iter().find(|it| it.key == "max_body_memory" && server.body_memory() < server.max_body)
    {
        let message = format!("`max_body_memory` is less than `max_body`, which is {}", Size(server.max_body));
        return Err(entry.value_error(message, "raise it, or lower `max_body`"));
    }
    Ok(server)
}

/// Expands `~` in a path, and takes a relative one from `folder`.
pub(crate) fn resolve_path(text: &str, folder: &Path) -> PathBuf {
    folder.join(expand_home(text.into())).components().collect()
}

/// Makes a shared folder's path absolute, since an engine may run in another folder. A URL is left as it is.
pub(crate) fn resolve_shared_cache(text: &str, folder: &Path) -> String {
    let is_url = refuse_url("", Path::new(text)).is_err();
    if is_url { text.into() } else { resolve_path(text, folder).to_string_lossy().into() }
}

/// Makes a local source absolute, since an engine may run in another folder. URLs and Hub ids are left as they are,
/// but for the address of a page on the Hub, which becomes an `hf://` URL.
///
/// Text such as `org/name` is a Hub id unless `folder` has something at that path.
pub(crate) fn resolve_source(text: &str, folder: &Path) -> String {
    let local = resolve_path(text, folder);
    let is_hub_id = text.matches('/').count() == 1 && !text.starts_with(['.', '/', '~']) && !text.ends_with('/');
    let is_hub_page = text.contains("://") || (text.matches('/').count() > 1 && local.symlink_metadata().is_err());
    if let Some(url) = weightlift::internal::hub_url(text).filter(|_| is_hub_page && !text.starts_with("hf://")) {
        url
    } else if text.contains("://") || (is_hub_id && local.symlink_metadata().is_err()) {
        text.into()
    } else {
        local.to_string_lossy().into()
    }
}

/// As [`resolve_source`], for a source in an argument or a variable. There a lone word may be a Hub id, such as `gpt2`.
pub(crate) fn resolve_argument(text: &str) -> String {
    if !text.contains('/') && weightlift::internal::is_on_hub(text.as_ref()) {
        return format!("hf://{text}");
    }
    resolve_source(text, &std::env::current_dir().unwrap_or_default())
}
