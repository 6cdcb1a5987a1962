//! Host memory: pooled buffers, the budget that bounds them, and caches of a bounded size.

mod budget;
mod buffer;
mod cache;
mod region;

pub use budget::{Budget, Lease};
pub use buffer::Buffer;
pub use cache::Cache;
pub use region::Region;
