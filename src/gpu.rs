//! The GPU executor, which decodes and assembles pieces on the device.
//!
//! Compressed bytes go from storage to the device, through pinned memory or cuFile. They travel in *waves*. A wave is a
//! set of pieces that share one block of device memory (its *slab*), one CUDA stream and one set of kernel launches, so
//! one wave is read while another is uploaded and a third is decoded. If the GPU cannot decode a piece, or flags it as
//! unusual or damaged, the CPU decodes it into pinned memory, and the same kernel assembles it.
//!
//! A request passes through these modules in order. [`setup`] chooses a decoder for each array and sizes the slabs.
//! [`executor`] gives each piece its room in a wave. [`slab_read`] brings its bytes there. [`wave`] waits for a full
//! wave's reads, and [`launch`] queues its kernels.

mod assemble;
mod choose;
mod contents;
mod convert;
mod crc;
mod cufile;
mod decode;
mod decoder;
mod device;
mod executor;
mod fletcher32;
mod health;
mod kernels;
mod launch;
mod nvcomp;
mod options;
mod rates;
mod read;
mod request_state;
mod route;
mod schedule;
mod setup;
mod sizes;
mod slab;
mod slab_read;
mod sparse;
mod stream;
mod tables;
#[cfg(test)]
mod tests;
mod tiled;
mod wave;

pub use choose::describe;
pub use decoder::{Codec, GpuDecoder};
pub use device::{Gpu, current_ordinal, default_ordinal};
pub use executor::GpuExecutor;
pub use health::{CheckOutcome, Feature};
pub use options::GpuOptions;
pub use setup::PreparedRequest;
pub use sparse::{PackedRows, expand_rows, upload_pinned};
