//! What a handle asks of the GPU executor.

use std::time::Duration;

use crate::{Decode, Io};

/// The options of a handle that steer its reads to a GPU.
#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub decode: Decode,
    pub io: Io,
    pub timeout: Duration,
}
