//! The Zarr format as plain data: what an array's metadata says about where its chunks are and how they are encoded.
//!
//! Nothing here reads a file. See the [v2](https://zarr-specs.readthedocs.io/en/latest/v2/v2.0.html) and
//! [v3](https://zarr-specs.readthedocs.io/en/latest/v3/core/index.html) specifications.

pub mod blosc;
pub mod cf;
mod chain;
pub mod codec;
pub mod document;
pub mod element;
mod extension;
pub mod filter;
pub mod grid;
mod json;
mod layout;
pub mod metadata;
mod narrow;
mod netcdf;
pub mod number;
pub mod predictor;
pub mod shard;
pub mod text;

pub use layout::{Address, Layout};
