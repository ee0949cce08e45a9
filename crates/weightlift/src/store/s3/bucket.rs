//! What a bucket's name or an access point's ARN says about where requests go and how they are signed.
//!
//! The host names follow the endpoint rules that AWS publishes with its SDKs.

use url::Url;

use super::region::partition;
use super::settings::S3Settings;
use crate::base::error::{Error, ErrorCode, Result};
use crate::store::net;
use crate::store::source::ARN_HINT;

pub(super) struct Bucket {
    /// The name or the ARN, as the user wrote it.
    pub(super) name: String,
    kind: Kind,
}

enum Kind {
    /// An ordinary bucket, or an access point's alias.
    General,
    /// A bucket of S3 Express One Zone, or an access point of one.
    Directory { zone: String },
    AccessPoint {
        /// The first labels of its host's name.
        labels: String,
        /// The name that requests are signed for.
        service: &'static str,
        region: String,
    },
}

fn is_label(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

fn multi_region_error(name: &str) -> Error {
    let message = format!("{name} is a multi-region access point, and weightlift cannot sign for those (SigV4A)");
    let hint = "give the nearest of its buckets, which `aws s3control list-multi-region-access-points` names";
    Error::new(ErrorCode::Unsupported, message, hint)
}

fn parse_arn(arn: &str) -> Result<Kind> {
    let fields: Vec<_> = arn.split([':', '/']).collect();
    let (labels, service, region) = match fields[..] {
        [_, _, "s3", "", _, "accesspoint", _] => return Err(multi_region_error(arn)),
        _ if !fields.iter().all(|field| is_label(field)) => (String::new(), "", ""),
        [_, _, "s3", region, account, "accesspoint", name] => (format!("{name}-{account}"), "s3", region),
        [_, _, "s3-object-lambda", region, account, "accesspoint", name] => {
            (format!("{name}-{account}"), "s3-object-lambda", region)
        }
        [_, _, "s3-outposts", region, account, "outpost", outpost, "accesspoint", name] => {
            (format!("{name}-{account}.{outpost}"), "s3-outposts", region)
        }
        [_, _, "s3express", .., name] => {
            let message = format!("{arn} belongs to a directory bucket, and those take no ARN");
            return Err(Error::invalid(message, format!("write s3://{name}/prefix")));
        }
        _ => (String::new(), "", ""),
    };
    if labels.is_empty() {
        return Err(Error::invalid(format!("{arn} is not the ARN of an access point"), ARN_HINT));
    }
    Ok(Kind::AccessPoint { labels, service, region: region.into() })
}

impl Bucket {
    pub(super) fn parse(name: &str) -> Result<Self> {
        let in_zone = name.strip_suffix("--x-s3").or_else(|| name.strip_suffix("--xa-s3"));
        let kind = match in_zone.and_then(|rest| rest.rsplit_once("--")) {
            _ if name.starts_with("arn:") => parse_arn(name)?,
            Some((_, zone)) if is_label(name) => Kind::Directory { zone: zone.into() },
            _ => Kind::General,
        };
        Ok(Self { name: name.into(), kind })
    }

    pub(super) fn is_directory(&self) -> bool {
        matches!(self.kind, Kind::Directory { .. })
    }

    /// The region that an ARN names, which wins over any that is configured.
    pub(super) fn own_region(&self) -> Option<&str> {
        if let Kind::AccessPoint { region, .. } = &self.kind { Some(region) } else { None }
    }

    /// The service that its requests are signed for.
    pub(super) fn service(&self) -> &'static str {
        match self.kind {
            Kind::General => "s3",
            Kind::Directory { .. } => "s3express",
            Kind::AccessPoint { service, .. } => service,
        }
    }

    /// The bucket's URL, in virtual-hosted or path style.
    pub(super) fn url(&self, settings: &S3Settings, region: &str) -> Result<Url> {
        let mut url = match &settings.endpoint {
            Some(endpoint) => endpoint.clone(),
            None => net::endpoint("the region", &self.aws_host(settings, region)?)?,
        };
        let (labels, is_in_host) = match &self.kind {
            // A name with a dot would not match AWS's wildcard certificate.
            Kind::General => {
                (&self.name, settings.virtual_host.unwrap_or(settings.endpoint.is_none() && is_label(&self.name)))
            }
            Kind::Directory { .. } => (&self.name, url.domain().is_some()),
            Kind::AccessPoint { labels, .. } => (labels, true),
        };
        if !is_in_host {
            return Ok(net::append_path(&url, &self.name));
        }
        let host = url.domain().map(|domain| format!("{labels}.{domain}"));
        if host.is_some_and(|host| url.set_host(Some(&host)).is_ok()) {
            return Ok(url);
        }
        let hint = match self.kind {
            Kind::General => "set addressing_style to path",
            _ => "give the endpoint by its name, or the access point by its alias",
        };
        Err(Error::invalid("the bucket cannot be part of the endpoint's host name", hint))
    }

    /// AWS's host for this kind of bucket, without the bucket's own part.
    fn aws_host(&self, settings: &S3Settings, region: &str) -> Result<String> {
        let fips = if settings.fips { "-fips" } else { "" };
        let dual_stack = if settings.dual_stack { ".dualstack" } else { "" };
        let front = match &self.kind {
            Kind::General if self.name.ends_with(".mrap") => return Err(multi_region_error(&self.name)),
            Kind::General if self.name.ends_with("--op-s3") => {
                let message = format!("{} is the alias of an access point on an Outpost", self.name);
                return Err(Error::new(ErrorCode::Unsupported, message, "give the access point's ARN"));
            }
            Kind::General => format!("s3{fips}{dual_stack}"),
            Kind::Directory { zone } => format!("s3express{fips}-{zone}{dual_stack}"),
            Kind::AccessPoint { service: "s3", .. } => format!("s3-accesspoint{fips}{dual_stack}"),
            Kind::AccessPoint { service, .. }
                if settings.dual_stack || (settings.fips && *service == "s3-outposts") =>
            {
                let (kind, setting) = if settings.dual_stack {
                    ("dual-stack", "AWS_USE_DUALSTACK_ENDPOINT")
                } else {
                    ("FIPS", "AWS_USE_FIPS_ENDPOINT")
                };
                return Err(Error::invalid(format!("{service} has no {kind} host"), format!("set {setting}=false")));
            }
            Kind::AccessPoint { service, .. } => format!("{service}{fips}"),
        };
        Ok(format!("{front}.{region}.{}", partition(region).1))
    }
}
