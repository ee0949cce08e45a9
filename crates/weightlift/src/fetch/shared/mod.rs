//! The shared cache: a bucket prefix or a folder that several machines use, as a second tier behind the node cache.
//!
//! `layout.rs` shows what is where. Machines never talk to each other. All that they need of the store is that a file
//! appears whole, and that only one writer can create it. Nothing is trusted without its checksum.

mod client;
mod layout;
mod location;
mod units;

pub(crate) use client::Client;
pub(crate) use location::Location;
