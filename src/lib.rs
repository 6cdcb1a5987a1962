//! Reads [Zarr](https://zarr.dev) chunks from storage into [DLPack](https://dmlc.github.io/dlpack/latest/) tensors,
//! on the GPU where there is one and on the CPU anywhere else.
//!
//! [`open`] or [`OpenOptions`] gives an [`Array`], or a [`Dataset`] of arrays. A read takes a [`Selection`], as NumPy's
//! brackets do, and gives a [`Tensor`]:
//!
//! ```no_run
//! use zarrdirect::{DataType, Index, OpenOptions};
//!
//! let era5 = OpenOptions::new().dim("time").open("era5/*.zarr")?.into_dataset()?;
//! let t = era5.array("t")?;
//!
//! let steps = t.read((10..14, .., vec![3, 0, 3]))?;
//! let last = t.read(Index::at(t.shape()[0] - 1))?;
//! let batch = t.select_batch([7, 2, 9]).dtype(DataType::BFloat16).read()?;
//! let managed = batch.into_dlpack();
//! # Ok::<(), zarrdirect::Error>(())
//! ```
//!
//! | To do this | Use |
//! |---|---|
//! | Choose a read's device or type, or fill your own buffer | [`Array::select`], which gives a [`ReadBuilder`] |
//! | Read in the background, or from async code | [`ReadBuilder::submit`], which gives a [`PendingRead`] |
//! | Feed a trainer with shuffled batches | [`Loader`] |
//! | Read from a store of your own | [`storage`] |
//! | See where the time goes | [`Array::stats`] and [`Trace`] |
//!
//! No call waits for ever. One that makes no progress for the handle's [`timeout`](OpenOptions::timeout) fails with an
//! [`Error`] that names what it was waiting for.

// The lower layers keep the few helpers that only a feature uses, so that they need no conditions of their own.
#![cfg_attr(not(all(feature = "cli", feature = "remote")), allow(dead_code, unused_imports))]

// The modules are layers, and each imports only from those listed before it.

mod error;
mod limits;

mod dtype;
mod options;
mod runtime;

mod zarr;

mod cuda;
mod plan;

mod memory;

mod io;
mod tensor;

mod fetch;

mod cpu;
mod gpu;

mod pipeline;

mod raw;
mod reader;
pub mod storage;

mod loader;
mod repack;

mod statistics;

#[cfg(feature = "cli")]
mod bench;

#[cfg(feature = "cli")]
mod cli;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
#[doc(hidden)]
pub mod internal;
#[cfg(test)]
mod testing;

pub use dtype::{DataType, TimeUnit};
pub use error::{Error, ErrorKind, Result};
pub use fetch::Stats;
pub use loader::{
    Batch, Batches, Boxes, Csr, Edges, EpisodeEnds, Field, Gaps, Loader, LoaderBuilder, LoaderSource, LoaderState,
    LoaderStats, Offset, Positions, Shuffle, Statistic,
};
pub use options::{Decode, Device, Dim, Io, Join, Missing};
pub use plan::{Index, Selection};
pub use reader::{Array, Dataset, Label, Node, OpenOptions, PendingRead, ReadBuilder, Sel, Sources, open};
pub use repack::{Compression, RepackOptions, RepackReport, RepackedArray, repack};
pub use runtime::trace::Trace;
pub use statistics::{KeptDimension, Statistics, StatisticsBuilder, Summary, statistics};
pub use tensor::{Element, Tensor};
