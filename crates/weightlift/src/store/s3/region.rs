//! The names of AWS's regions, and the partitions that they belong to.

/// The groups of regions that have a domain or a namespace of their own, by how their regions' names start.
const PARTITIONS: [(&str, &str); 7] = [
    ("cn-", "amazonaws.com.cn"),
    ("us-gov-", "amazonaws.com"),
    ("eusc-", "amazonaws.eu"),
    ("us-iso-", "c2s.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov"),
    ("eu-isoe-", "cloud.adc-e.uk"),
    ("us-isof-", "csp.hci.ic.gov"),
];

/// The name and the domain of a region's partition.
pub(super) fn partition(region: &str) -> (&'static str, &'static str) {
    PARTITIONS.into_iter().find(|(start, _)| region.starts_with(start)).unwrap_or(("aws", "amazonaws.com"))
}

pub(super) fn is_region(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}
