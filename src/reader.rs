//! Opens stores, and reads their arrays.
//!
//! One read passes through [`Array::select`], which makes a request; [`engine`], which gives it to an executor;
//! [`crate::plan`] and [`crate::fetch`], which find its pieces; and [`crate::cpu`], which decodes them.

mod array;
mod binding;
mod coordinates;
mod dataset;
pub(crate) mod engine;
mod hierarchy;
mod join;
mod latch;
pub mod objects;
mod open;
mod read;
mod verify;

pub use array::Array;
pub(crate) use binding::Binding;
pub use dataset::{Dataset, Node};
pub use open::{OpenOptions, Sources, open};
pub use read::{PendingRead, ReadBuilder};
