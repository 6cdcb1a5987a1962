//! Fields that read a CSR matrix.
//!
//! Such a field is resolved and ordered like a dense one, but the planner leaves it out. Its rows are decoded on the
//! host, in tiles that stay sparse, and [`buffer`] keeps those. [`fill`] brings a batch's rows to their device, where
//! they stay sparse or are expanded.

mod buffer;
mod fill;

pub use buffer::{SparseBuffer, SparsePlan};
pub use fill::SparseShard;
