//! The scratch memory in which each thread decodes. It is reused from piece to piece, so it stays in the core's cache.

use std::cell::RefCell;

use super::{Isa, assemble::AssemblyScratch, compress::Decompressors};
use crate::memory::Buffer;

/// The largest buffer that a thread keeps. A larger one goes back to the shared pool after each use, where the memory
/// budget accounts for it.
pub const KEPT_BYTES: usize = 2 << 20;

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[derive(Default)]
pub struct Scratch {
    /// The buffer that stored bytes are read into.
    pub staging: Buffer,
    pub decoder: Decoder,
    pub assembly: AssemblyScratch,
}

/// The state and the intermediate buffers of decoding.
pub struct Decoder {
    pub(super) state: Decompressors,
    /// The decompressed streams of a Blosc block.
    pub(super) streams: Buffer,
    /// The byte planes of a Blosc block that was bit-shuffled.
    pub(super) planes: Buffer,
    /// Two small Blosc blocks that were decompressed together.
    pub(super) pair: Buffer,
    /// A chunk or a block that was decoded whole.
    pub(super) chunk: Buffer,
}

impl Default for Decoder {
    fn default() -> Self {
        let [streams, planes, pair, chunk] = Default::default();
        Self { state: Decompressors::new(Isa::best()), streams, planes, pair, chunk }
    }
}

/// Runs `work` with this thread's scratch.
pub fn with<T>(work: impl FnOnce(&mut Scratch) -> T) -> T {
    SCRATCH.with_borrow_mut(|scratch| {
        let result = work(scratch);
        let Decoder { streams, planes, chunk, .. } = &mut scratch.decoder;
        for buffer in [&mut scratch.staging, streams, planes, chunk] {
            if buffer.size() > KEPT_BYTES {
                *buffer = Buffer::default();
            }
        }
        result
    })
}
