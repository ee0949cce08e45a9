//! Where the S3 server is: from `storage_options`, then the environment, then the AWS profile.

use std::collections::HashMap;
use std::path::PathBuf;

use aws_config::profile::ProfileSet;
use aws_runtime::env_config::EnvConfigValue;
use aws_types::os_shim_internal::Env;
use url::Url;

use crate::base::env;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;
use crate::store::{StorageOptions, net};

pub(super) struct S3Settings {
    endpoint: Option<Url>,
    /// Whether the bucket goes in the host name rather than the path. `None` chooses automatically.
    virtual_host: Option<bool>,
    pub(super) region: String,
    pub(super) ca_bundle: Option<PathBuf>,
    pub(super) requester_pays: bool,
}

impl S3Settings {
    pub(super) fn new(options: &StorageOptions, profiles: &ProfileSet) -> Result<Self> {
        let in_profile = |name| profiles.get(name).map(String::from);

        // A blank variable, which a template often leaves, must not hide the next place to look.
        let variables = [env::AWS_ENDPOINT_URL, env::Variable("AWS_ENDPOINT_URL_S3")];
        let variables = variables.into_iter().filter_map(|variable| Some((variable.0.to_owned(), variable.text()?)));
        let variables = Env::from(variables.collect::<HashMap<_, _>>());
        let configured = EnvConfigValue::new().env(env::AWS_ENDPOINT_URL.0).profile("endpoint_url").service_id("s3");
        let configured = configured.load(&variables, Some(profiles)).map(|(value, _)| value.into_owned());
        let configured =
            configured.filter(|text| !text.trim().is_empty() && !env::AWS_IGNORE_CONFIGURED_ENDPOINT_URLS.is_on());
        let endpoint = options.text("endpoint_url").or(configured).map(|text| net::endpoint("the S3 endpoint", &text));

        let region =
            options.text("region").or_else(|| env::AWS_REGION.text()).or_else(|| env::AWS_DEFAULT_REGION.text());
        let region = region.or_else(|| in_profile("region")).unwrap_or_else(|| "us-east-1".into());
        if !is_region(&region) {
            return Err(Error::invalid(
                format!("`{}` is not an AWS region", shown(&region)),
                "write one such as us-east-1",
            ));
        }

        let nested = in_profile("s3").unwrap_or_default();
        let mut nested = nested.lines().filter_map(|line| line.split_once('='));
        let nested =
            nested.find(|(name, _)| name.trim() == "addressing_style").map(|(_, style)| style.trim().to_owned());
        let virtual_host = match options.text("addressing_style").or(nested).as_deref() {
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
            region,
            ca_bundle: ca_bundle.map(Into::into),
            requester_pays: options.switch("requester_pays")?,
        })
    }

    /// Names the scope in which a bucket's name is unique: the endpoint or, on AWS, the partition (a group of regions).
    pub(super) fn server(&self) -> &str {
        let partition = ["cn-", "us-gov-", "eusc-"].into_iter().find(|group| self.region.starts_with(group));
        self.endpoint.as_ref().map_or(partition.unwrap_or("aws"), Url::as_str)
    }

    /// The bucket's URL, in virtual-hosted or path style.
    pub(super) fn bucket_url(&self, bucket: &str, region: &str) -> Result<Url> {
        let mut url = match &self.endpoint {
            Some(endpoint) => endpoint.clone(),
            None if bucket.ends_with("--x-s3") || bucket.ends_with(".mrap") => {
                return Err(Error::new(
                    ErrorCode::Unsupported,
                    format!("{bucket} is an S3 Express bucket or a multi-region access point"),
                    "copy the model to a general purpose bucket, or mount this one and load from the mount",
                ));
            }
            None if region.starts_with("cn-") => net::endpoint("the region", &format!("s3.{region}.amazonaws.com.cn"))?,
            None if region.starts_with("eusc-") => net::endpoint("the region", &format!("s3.{region}.amazonaws.eu"))?,
            None => net::endpoint("the region", &format!("s3.{region}.amazonaws.com"))?,
        };
        // A name with a dot would not match AWS's wildcard certificate.
        let fits_host = bucket.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
        if !self.virtual_host.unwrap_or(self.endpoint.is_none() && fits_host) {
            return Ok(net::append_path(&url, bucket));
        }
        let host = url.domain().map(|domain| format!("{bucket}.{domain}"));
        match host.map(|host| url.set_host(Some(&host))) {
            Some(Ok(())) => Ok(url),
            _ => Err(Error::invalid(
                "the bucket cannot be part of the endpoint's host name",
                "set addressing_style to path",
            )),
        }
    }
}

pub(super) fn is_region(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_addressed_as_each_server_expects() {
        for (endpoint, virtual_host, bucket, region, url) in [
            (None, None, "models", "eu-west-1", "https://models.s3.eu-west-1.amazonaws.com/"),
            (None, None, "my.models", "us-east-1", "https://s3.us-east-1.amazonaws.com/my.models"),
            (None, None, "models", "cn-north-1", "https://models.s3.cn-north-1.amazonaws.com.cn/"),
            (None, None, "models", "eusc-de-east-1", "https://models.s3.eusc-de-east-1.amazonaws.eu/"),
            (Some("http://minio:9000/"), None, "models", "auto", "http://minio:9000/models"),
            (Some("store.example"), Some(true), "models", "auto", "https://models.store.example/"),
        ] {
            let endpoint = endpoint.map(|text| net::endpoint("", text).unwrap());
            let settings =
                S3Settings { endpoint, virtual_host, region: region.into(), ca_bundle: None, requester_pays: false };
            assert_eq!(settings.bucket_url(bucket, region).unwrap().as_str(), url);
        }
    }
}
