//! Opens the objects of a plan, reads their shard indexes and Blosc tables, and finds their pieces.
//!
//! This is the part of a read that both executors share. [`openings`] says which objects to open, and
//! [`ObjectPieces::open`] opens one. The module also defines the [`Request`] that they serve, and the [`Guards`] that
//! notice an array which changes while it is read.

mod context;
pub mod documents;
mod guard;
mod guarded;
mod locate;
mod opening;
mod request;
mod stats;

pub use context::{Context, RangeKey};
pub use guard::{MetadataGuard, Provenance};
pub use guarded::Guards;
pub use locate::ObjectPieces;
pub use opening::{Opening, openings};
pub use request::{Gather, Request, Source, Target};
pub use stats::{Counters, LocalStats, Stats};
