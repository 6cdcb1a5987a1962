//! The GPU executor.
//!
//! Compressed bytes go from storage to the device, through pinned memory or cuFile, and are decoded and assembled
//! there. They go in [`wave`]s, each on a stream of its own, so one is read while another is uploaded and a third is
//! decoded. What the GPU cannot decode, or flags as odd or damaged, the CPU decodes into pinned memory; it is
//! assembled by the same kernel.
//!
//! A read passes through [`setup`], [`pack`], [`fill`], [`wave`] and [`launch`], in that order.

mod assemble;
mod choose;
mod contents;
mod convert;
mod crc;
mod decode;
mod decoder;
mod device;
mod direct;
mod fill;
mod health;
mod kernels;
mod launch;
mod nvcomp;
mod options;
mod pack;
mod rates;
mod read;
mod schedule;
mod setup;
mod shared;
mod sizes;
mod slab;
mod stream;
mod tables;
#[cfg(test)]
mod tests;
mod tiled;
mod wave;
mod way;

pub use choose::describe;
pub use decoder::{Codec, Decoder};
pub use device::{Gpu, current_ordinal, default_ordinal};
pub use health::{Feature, Outcome};
pub use options::Options;
pub use pack::GpuExecutor;
pub use setup::Prepared;
