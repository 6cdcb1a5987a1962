//! Plans a read, as plain data that either executor can run. Nothing here does I/O.
//!
//! Planning has three stages, each a pure function. [`Selection`]s become [`Read`]s, which say where each selected
//! element goes. The [`Planner`] cuts reads at chunk borders into [`Placement`]s and groups them by chunk, so that a
//! chunk is decoded once however many reads need it. Once shard indexes and Blosc tables are known, [`pieces`] finds
//! the byte ranges to read, and the pieces in them that decode alone.

mod conversion;
mod granularity;
mod grouping;
pub mod pieces;
mod placement;
mod planner;
mod ranges;
mod read;
mod selection;

pub use conversion::{Conversion, NanReplacement, Normalisation, same_bits};
pub use granularity::{Unit, granularity};
pub use grouping::{ObjectRead, Plan};
pub use placement::{Axis, Offsets, Placement};
pub use planner::Planner;
pub use ranges::merged;
pub use read::{AxisSelection, Indices, Read};
pub use selection::{Index, Selection};
