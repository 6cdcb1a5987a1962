//! The options of a handle that the GPU executor follows.

use std::time::Duration;

use crate::{Decode, Io};

/// The options of `open` that say how a read reaches a GPU.
#[derive(Debug, Clone, Copy)]
pub struct GpuOptions {
    pub decode: Decode,
    pub io: Io,
    pub timeout: Duration,
}
