//! Where the S3 server is: from `storage_options`, then the environment, then the AWS profile.

use std::collections::HashMap;
use std::path::PathBuf;

use aws_config::profile::ProfileSet;
use aws_runtime::env_config::EnvConfigValue;
use aws_types::os_shim_internal::Env;
use url::Url;

use super::region::{is_region, partition};
use crate::base::env;
use crate::base::error::{Error, Result};
use crate::base::setting::parse_switch;
use crate::base::text::shown;
use crate::store::{StorageOptions, net};

pub(super) struct S3Settings {
    pub(super) endpoint: Option<Url>,
    /// Whether the bucket goes in the host name rather than the path. `None` chooses automatically.
    pub(super) virtual_host: Option<bool>,
    /// Whether AWS is reached at its FIPS hosts.
    pub(super) fips: bool,
    /// Whether AWS is reached at the hosts that have IPv6 addresses too.
    pub(super) dual_stack: bool,
    pub(super) region: String,
    pub(super) ca_bundle: Option<PathBuf>,
    pub(super) requester_pays: bool,
    /// Whether each listed file is asked for its own ETag and size.
    pub(super) ignore_listed_etags: bool,
}

impl S3Settings {
    pub(super) fn new(options: &StorageOptions, profiles: &ProfileSet) -> Result<Self> {
        let in_profile = |name| profiles.get(name).map(String::from);
        let nested = in_profile("s3").unwrap_or_default();
        let under_s3 = |wanted: &str| {
            let mut pairs = nested.lines().filter_map(|line| line.split_once('='));
            pairs.find(|(name, _)| name.trim() == wanted).map(|(_, value)| value.trim().to_owned())
        };
        let is_on = |variable: env::Variable, key: &'static str| {
            let text = variable.text().or_else(|| under_s3(key)).or_else(|| profiles.get(key).map(String::from));
            text.is_some_and(|text| matches!(parse_switch(key, &text), Ok(true)))
        };

        // A blank variable, which a template often leaves, must not hide the next place to look.
        let variables = [env::AWS_ENDPOINT_URL, env::Variable("AWS_ENDPOINT_URL_S3")];
        let variables = variables.into_iter().filter_map(|variable| Some((variable.0.to_owned(), variable.text()?)));
        let variables = Env::from(variables.collect::<HashMap<_, _>>());
        let configured = EnvConfigValue::new().env(env::AWS_ENDPOINT_URL.0).profile("endpoint_url").service_id("s3");
        let configured = configured.load(&variables, Some(profiles)).map(|(value, _)| value.into_owned());
        let is_ignored = is_on(env::AWS_IGNORE_CONFIGURED_ENDPOINT_URLS, "ignore_configured_endpoint_urls");
        let configured = configured.filter(|text| !text.trim().is_empty() && !is_ignored);
        let endpoint = options.text("endpoint_url").or(configured).map(|text| net::endpoint("the S3 endpoint", &text));

        let region =
            options.text("region").or_else(|| env::AWS_REGION.text()).or_else(|| env::AWS_DEFAULT_REGION.text());
        let region = region.or_else(|| in_profile("region")).filter(|region| region != "aws-global");
        let region = region.unwrap_or_else(|| "us-east-1".into());
        if !is_region(&region) {
            return Err(Error::invalid(
                format!("`{}` is not an AWS region", shown(&region)),
                "write one such as us-east-1",
            ));
        }

        let virtual_host = match options.text("addressing_style").or_else(|| under_s3("addressing_style")).as_deref() {
            None | Some("auto") => None,
            Some(style @ ("virtual" | "path")) => Some(style == "virtual"),
            Some(other) => {
                return Err(Error::invalid(
                    format!("addressing_style is `{}`", shown(other)),
                    "write auto, path or virtual",
                ));
            }
        };

        let ca_bundle =
            options.text("ca_bundle").or_else(|| env::AWS_CA_BUNDLE.text()).or_else(|| in_profile("ca_bundle"));
        Ok(Self {
            endpoint: endpoint.transpose()?,
            virtual_host,
            fips: is_on(env::AWS_USE_FIPS_ENDPOINT, "use_fips_endpoint"),
            dual_stack: is_on(env::AWS_USE_DUALSTACK_ENDPOINT, "use_dualstack_endpoint"),
            region,
            ca_bundle: ca_bundle.map(Into::into),
            requester_pays: options.switch("requester_pays")?,
            ignore_listed_etags: options.switch("ignore_listed_etags")?,
        })
    }

    /// Names the scope in which a bucket's name is unique: the endpoint or, on AWS, the partition (a group of regions).
    pub(super) fn server(&self) -> &str {
        self.endpoint.as_ref().map_or(partition(&self.region).0, Url::as_str)
    }
}
