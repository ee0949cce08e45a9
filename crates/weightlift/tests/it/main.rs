//! The tests of the public interface. They share one binary, since linking is slow.

mod api;
mod conformance;
mod cuda;
mod save;
mod shared_cache;
mod stores;
mod support;
