//! Opens stores, and reads their arrays.
//!
//! One read passes through [`Array::select`], which makes a request; [`engine`], which gives it to an executor;
//! [`crate::plan`] and [`crate::fetch`], which find its pieces; and [`crate::cpu`], which decodes them.

mod agreement;
mod array;
mod binding;
mod close_flag;
mod compare;
mod copies;
mod dataset;
pub(crate) mod engine;
mod hierarchy;
mod join;
mod labels;
pub mod objects;
mod ome;
mod open;
mod read;
mod surroundings;
mod texts;
mod units;
mod verify;

pub use array::Array;
pub(crate) use array::check_alike;
pub(crate) use binding::Binding;
pub use dataset::{Dataset, Node};
pub(crate) use labels::Label;
pub use open::{OpenOptions, Sources, open};
pub use read::{PendingRead, ReadBuilder};
