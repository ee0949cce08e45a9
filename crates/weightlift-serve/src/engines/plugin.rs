//! The two flags with which vLLM and SGLang are told to read their weights through weightlift's plugin.

use serde_json::{Map, Value};
use weightlift::ErrorCode;

use super::{Args, Launch};
use crate::failure::{Failure, Result};

const LOAD_FORMAT: &str = "--load-format";
const LOADER_CONFIG: &str = "--model-loader-extra-config";

/// False if the user has chosen one of the engine's own loaders.
pub(super) fn uses_plugin(launch: &Launch) -> bool {
    Args(&launch.args).value(&[LOAD_FORMAT]).is_none_or(|format| format == "weightlift")
}

/// The loader's options in the model's `args`, which override the manager's.
pub(super) fn user_loader_config(launch: &Launch) -> Result<Map<String, Value>> {
    serde_json::from_str(Args(&launch.args).value(&[LOADER_CONFIG]).unwrap_or("{}")).map_err(|error| {
        let message = format!("the value of {LOADER_CONFIG} is not a JSON object: {error}");
        Failure::new(ErrorCode::BadConfig, message, "write it like '{\"concurrency\": 32}'")
    })
}

/// The model's `args`, and then the flags that choose the plugin and give it `options`, if it is used.
pub(super) fn with_loader_flags(launch: &Launch, mut options: Map<String, Value>) -> Result<Vec<String>> {
    if !uses_plugin(launch) {
        return Ok(launch.args.clone());
    }
    options.extend(user_loader_config(launch)?);
    let mut args = Args(&Args(&launch.args).without(LOADER_CONFIG)).without(LOAD_FORMAT);
    args.extend([LOAD_FORMAT.into(), "weightlift".into(), LOADER_CONFIG.into(), Value::Object(options).to_string()]);
    Ok(args)
}
