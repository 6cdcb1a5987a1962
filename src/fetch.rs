//! Opens the objects of a plan, reads their shard indexes and Blosc tables, and finds their pieces.
//!
//! This is the part of a read that both executors share. [`openings`] says which objects to open, and
//! [`ObjectPieces::open`] opens one. The module also defines the [`Request`] that they serve, and the [`Guards`] that
//! notice an array which changes while it is read.

mod context;
pub mod documents;
mod guard;
mod locate;
mod opening;
mod request;
mod request_guards;
mod stats;

pub use context::{RangeKey, ReadContext};
pub use guard::{MetadataGuard, Provenance};
pub use locate::ObjectPieces;
pub use opening::{Opening, openings};
pub use request::{Gather, Request, Source, Target};
pub use request_guards::Guards;
pub use stats::{Counters, LocalStats, Stats};
