//! What a load did, and where its time went.

use std::time::Duration;

use crate::base::error::Warning;

/// The figures of one load, together with those of opening its checkpoint.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Report {
    /// Tensors handed out.
    pub tensors: u64,
    /// Bytes in those tensors.
    pub bytes: u64,
    /// Bytes read from the source, headers and repeats included.
    pub bytes_read: u64,
    /// Bytes read from the node cache instead.
    pub bytes_cached: u64,
    /// Bytes read from the shared cache instead.
    pub bytes_from_shared: u64,
    /// Bytes added to the shared cache.
    pub bytes_to_shared: u64,
    /// Those of the bytes read that went to a GPU by GPUDirect Storage.
    pub bytes_gds: u64,
    /// Listings, lookups and reads, repeats included.
    pub requests: u64,
    /// Requests that were retried after a transient failure.
    pub retries: u64,
    /// Extra requests that were sent to race a slow or stalled one.
    pub hedges: u64,
    /// Reads that the node cache served.
    pub cache_hits: u64,
    /// The time spent finding the files.
    pub resolve: Duration,
    /// The further time spent reading their headers.
    pub headers: Duration,
    /// The time spent reading tensors. For a stream, that includes the caller's time between them.
    pub read: Duration,
    /// Whether the load has ended, and every tensor was compared with a hash.
    pub verified: bool,
    /// What most likely held the load back, once it has begun.
    pub limited_by: Option<Bottleneck>,
    /// Warnings about the load. Those about the source are in [`Checkpoint::warnings`](crate::Checkpoint::warnings).
    pub warnings: Vec<Warning>,
}

macro_rules! bottlenecks {
    ($($variant:ident = $name:literal: $meaning:literal,)*) => {
        /// What limited the speed of a load.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Bottleneck {
            $(#[doc = $meaning] $variant,)*
        }

        impl Bottleneck {
            /// The name that the command and Python show, such as `network`.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// What it means and what would help, in words that may change.
            #[doc(hidden)]
            pub fn advice(self) -> &'static str {
                match self {
                    $(Self::$variant => $meaning,)*
                }
            }
        }
    };
}

bottlenecks! {
    Opening = "opening": "finding the files and reading their headers took longer than reading the tensors",
    Caller = "caller": "the tensors were ready before the program asked for them",
    Throttling = "throttling": "the source asked for fewer requests; with `cache_dir` set, it gets fewer",
    Faults = "faults": "many requests failed or lagged; check the network and the source's health",
    Hashing = "hashing": "each file is hashed on one core; more, smaller files are hashed side by side",
    Cpu = "cpu": "every core was busy; more cores would help",
    MemoryLimit = "memory_limit": "reads waited for room; raise `memory_limit`",
    Network = "network": "the link or the source set the pace; set `cache_dir` to speed up later loads",
    Disk = "disk": "the disk or mount set the pace",
    Memory = "memory": "the files were in the page cache, so copying them set the pace",
}
