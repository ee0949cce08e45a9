//! The XML of `List Blobs`.

use std::collections::HashSet;

use percent_encoding::percent_decode_str;
use reqwest::Response;
use serde::Deserialize;

use crate::base::error::Result;
use crate::store::net::Validators;
use crate::store::net::listing::{direct_children, parse_xml};
use crate::store::{Listing, Object};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AzureListingPage {
    blobs: Blobs,
    next_marker: Option<String>,
}

#[derive(Deserialize)]
struct Blobs {
    #[serde(default, rename = "$value")]
    entries: Vec<ListedItem>,
}

#[derive(Deserialize)]
#[serde(rename_all_fields = "PascalCase")]
enum ListedItem {
    Blob { name: BlobName, properties: BlobProperties },
    BlobPrefix { name: BlobName },
}

#[derive(Deserialize)]
struct BlobName {
    /// Set for a name that XML cannot carry.
    #[serde(default, rename = "@Encoded")]
    encoded: bool,
    #[serde(default, rename = "$text")]
    text: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BlobProperties {
    #[serde(default, rename = "Content-Length")]
    size: u64,
    etag: Option<String>,
    resource_type: Option<String>,
}

impl BlobName {
    fn decode(self) -> String {
        if self.encoded { percent_decode_str(&self.text).decode_utf8_lossy().into() } else { self.text }
    }
}

/// Parses a `List Blobs` reply for `prefix`.
pub(super) async fn read(mut response: Response, prefix: &str) -> Result<Listing> {
    Ok(parse_xml::<AzureListingPage>(&mut response).await?.listing(prefix))
}

impl AzureListingPage {
    fn listing(self, prefix: &str) -> Listing {
        let mut files = Vec::new();
        let mut folders = Vec::new();
        for entry in self.blobs.entries {
            match entry {
                ListedItem::Blob { properties, .. } if properties.resource_type.as_deref() == Some("directory") => {}
                ListedItem::Blob { name, properties: BlobProperties { size, etag, .. } } => {
                    files.push(Object { path: name.decode(), size, version: Validators::listed(etag.as_deref()) });
                }
                ListedItem::BlobPrefix { name } => folders.push(name.decode()),
            }
        }
        // Hadoop and azcopy mark a folder with an empty blob of its name.
        let marked: HashSet<_> = folders.iter().filter_map(|folder| folder.strip_suffix('/')).collect();
        files.retain(|file| file.size > 0 || !marked.contains(file.path.as_str()));
        direct_children(
            prefix,
            files.into_iter(),
            folders.into_iter(),
            self.next_marker.filter(|marker| !marker.is_empty()),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Azurite sends none of these: a byte-order mark, folders among the blobs, encoded names, or directories.
    #[test]
    fn listing_keeps_files_and_folders_apart_in_any_order() {
        let blob = |name, size, more| {
            format!(
                "<Blob>{name}<Properties><Etag>0x1</Etag><Content-Length>{size}</Content-Length>{more}<Content-MD5 /></Properties><OrMetadata /></Blob>"
            )
        };
        let entries = [
            blob("<Name>m/a</Name>", 0, ""),
            "<BlobPrefix><Name>m/a/</Name><Properties><Etag>0x2</Etag></Properties></BlobPrefix>".into(),
            blob("<Name Encoded=\"true\">m%2Fb%EF%BF%BF</Name>", 3, ""),
            blob("<Name>m/c</Name>", 0, "<ResourceType>directory</ResourceType>"),
            blob("<Name>m/d%20&amp;</Name>", 0, "<ResourceType>file</ResourceType>"),
        ];
        let text = format!(
            "\u{feff}<?xml version=\"1.0\"?><EnumerationResults ContainerName=\"c\"><Prefix>m/</Prefix><Blobs>{}</Blobs><NextMarker /></EnumerationResults>",
            entries.concat()
        );
        let listing = quick_xml::de::from_reader::<_, AzureListingPage>(text.as_bytes()).unwrap().listing("m/");
        let files: Vec<_> = listing.files.iter().map(|file| (file.path.as_str(), file.size)).collect();
        assert_eq!(files, [("m/b\u{ffff}", 3), ("m/d%20&", 0)]);
        assert_eq!((listing.folders, listing.next_page), (vec!["m/a".into()], None));
    }
}
