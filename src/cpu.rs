//! The CPU executor, and the decoders that it uses.
//!
//! A thread reads a piece, decodes it into scratch memory that stays in its cache, and writes it once, to its place in
//! the output. If the elements need no change, it reads or decodes straight into that place.

mod assemble;
mod blosc;
mod blosclz;
mod cast;
pub mod chunk;
mod compress;
pub mod convert;
mod copy;
mod executor;
mod filters;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod general;
mod isa;
mod lz4;
mod moments;
mod piece;
mod replay;
mod scratch;
mod sparse;
mod tiff;
mod unshuffle;
mod verify;
mod view;
mod zstd;

pub use executor::CpuExecutor;
pub use isa::Isa;
pub use moments::Moments;
pub use piece::decode_piece;
pub use replay::{HeldRead, Replay};
pub use sparse::{ColumnMap, SparseRows};
pub use verify::verify;
