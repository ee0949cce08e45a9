//! The shared cache: a bucket prefix or a folder that several machines use, as a second tier behind the node cache.
//!
//! `layout.rs` shows what is where. Machines never talk to each other. All that they need of the store is that a file
//! appears whole, and that only one writer can create it. Nothing is trusted without its checksum: claims only save
//! work, so no kill, prune or store without conditions can give a wrong byte.
//!
//! A load's [`SharedTier`] reads a block that is there (`read.rs`), or claims, fetches and uploads it
//! (`contribute.rs`). While it waits for another machine's block it does the same for later ones (`upcoming.rs`), which
//! divides the work. It never waits much longer than the origin would take (`deadlines.rs`).

mod block;
mod claims;
mod client;
mod connection;
mod contribute;
mod deadlines;
mod layout;
mod listings;
mod location;
mod read;
mod routing;
mod tier;
mod units;
mod upcoming;
mod usage;

use block::{SharedBlock, SharedFile};
pub(crate) use client::SharedClient;
pub(crate) use connection::SharedConnection;
pub(crate) use location::SharedLocation;
pub(crate) use tier::SharedTier;
pub use usage::SharedUsage;
