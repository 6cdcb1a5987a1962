//! Pooled host, pinned and device buffers, the budget that bounds them, and caches of a bounded size.

mod budget;
mod buffer;
mod cache;
mod cuda;
mod region;
mod staging;
mod transfer;

pub use budget::{Budget, Lease};
pub use buffer::Buffer;
pub use cache::Cache;
pub use cuda::{CudaBuffer, Side, Usage, has_consumer, pass_fence, release_idle, release_idle_pinned};
pub use region::{Region, RegionMut};
pub use staging::{staging, staging_mut};
pub use transfer::{download, upload};
