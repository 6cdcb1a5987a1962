//! Opens stores, and reads their arrays.
//!
//! One read passes through [`Array::select`], which makes a request, and [`engine`], which starts it as a job. From
//! there [`crate::pipeline`] takes it through planning, fetching and an executor.

mod agreement;
mod alignment;
mod anndata;
mod array;
mod binding;
mod by_label;
mod calendar;
mod close_flag;
mod compare;
mod coordinate;
mod copies;
mod dataset;
mod enclosing;
pub(crate) mod engine;
mod hierarchy;
mod join;
mod label;
mod labels;
pub mod objects;
mod ome;
mod open;
mod pending;
mod read;
mod roots;
mod sel;
pub mod sources;
mod sparse;
mod stored;
mod surroundings;
mod texts;
mod time_scale;
mod units;
mod verify;

pub(crate) use agreement::is_place;
pub use array::Array;
pub(crate) use array::check_alike;
pub(crate) use binding::Binding;
pub(crate) use by_label::located_positions;
pub(crate) use calendar::parse_duration;
pub(crate) use coordinate::{Coordinate, Meaning};
pub use dataset::{Dataset, Node};
pub(crate) use enclosing::{enclosing_store, is_metadata, is_node};
pub(crate) use hierarchy::StoredNode;
pub use label::Label;
pub use open::{OpenOptions, open};
pub use pending::PendingRead;
pub use read::ReadBuilder;
pub use sel::Sel;
pub use sources::Sources;
pub(crate) use sparse::CsrMatrix;
pub(crate) use time_scale::TimeScale;
