//! Reading bytes from storage: the [`Store`] trait, its implementations, and the back ends that read local files.

pub mod backend;
pub mod conformance;
mod in_memory;
mod local;
pub mod location;
mod mount;
mod opened;
pub mod page_cache;
pub mod references;
pub mod relay;
#[cfg_attr(not(feature = "remote"), path = "io/without_remote.rs")]
pub mod remote;
mod request;
#[cfg(target_os = "linux")]
mod scatter;
mod store;
pub mod sys;
#[cfg(all(target_os = "linux", feature = "tokio-uring"))]
mod tokio_uring;
#[cfg(target_os = "linux")]
mod uring;
mod zip;

pub use in_memory::MemoryObject;
pub use opened::{Bytes, Opened};
pub use request::Direction;
pub use store::{
    CachedRead, Caching, Extent, Extents, FirstRead, MOST_CACHED_READS, Object, OpenHint, Profile, Store, Version,
};

#[cfg(test)]
mod tests;
