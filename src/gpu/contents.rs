//! What a wave holds.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Instant,
};

use super::{decoder::Decoder, shared::Shared, slab::Slab};
use crate::{
    cpu,
    error::Result,
    fetch::{Located, Place, Tally},
    memory::Buffer,
    plan::pieces::Piece,
    runtime::trace::{self, Track},
    zarr::codec::Compressor,
};

/// What a wave's queued work uses.
pub struct Held {
    pub shared: Arc<Shared>,
    pub slab: Arc<Slab>,
    /// For tables that did not fit the slab.
    pub overflow: Mutex<Vec<Arc<Slab>>>,
    /// See [`crate::Tensor::begin_writes`].
    pub writes: Mutex<Vec<Arc<()>>>,
}

/// Which of a piece's bytes the slab holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holds {
    Stored,
    /// cuFile has passed the host by.
    StoredOnDevice,
    Decoded,
}

/// A piece, and its offsets in the slab.
#[derive(Clone)]
pub struct Part {
    /// Its object, which has been closed.
    pub object: Arc<Located>,
    pub piece: Piece,
    pub stored: Range<usize>,
    pub decoded: usize,
    pub holds: Holds,
    /// Whether the GPU is to be credited with it.
    pub by_gpu: bool,
    /// Whether it stands for its chunk in the counts.
    pub counts: bool,
}

/// Something with a verdict of its own.
pub enum Item {
    Piece(Part),
    Absent { object: Arc<Located>, chunk: usize },
    Gather { gather: usize, placement: usize },
}

impl Part {
    /// Where in the slab the decoded bytes that are needed lie.
    pub fn needed(&self) -> Range<usize> {
        let (first, needed) = (self.piece.decoded_range(&self.object.plan).start, &self.piece.needed);
        self.decoded + needed.start - first..self.decoded + needed.end - first
    }

    /// Whether it is a Zstd frame with a checksum or a dictionary, or without a size. The GPU would refuse it too, but
    /// only after its upload; and some writers make no other kind.
    pub fn is_odd_zstd_frame(&self, slab: &Arc<Slab>) -> bool {
        let is_zstd =
            self.object.source.layout.codec.fast().is_some_and(|chain| chain.compressor == Some(Compressor::Zstd));
        // SAFETY: the read has ended, and nothing writes the stored bytes after it.
        let descriptor = || unsafe { slab.region(self.stored.clone()).as_ptr().add(4).read() };
        is_zstd && self.stored.len() > 4 && (descriptor() & 0x07 != 0 || descriptor() & 0xe0 == 0)
    }

    /// Decodes from the pinned side of the slab to the pinned side, and keeps a copy in the cache under `key`.
    ///
    /// # Safety
    ///
    /// The stored bytes are there, and nothing else uses the decoded ones.
    pub unsafe fn decode_on_cpu(&self, shared: &Shared, slab: &Arc<Slab>, key: Option<Place>) -> Result<()> {
        let (object, len, start) = (&self.object, self.piece.decoded_bytes(&self.object.plan), Instant::now());
        // SAFETY: the caller vouches for both.
        let (stored, decoded) =
            unsafe { (slab.region(self.stored.clone()), slab.region(self.decoded..self.decoded + len)) };
        // SAFETY: as above.
        let (stored, decoded) =
            unsafe { (std::slice::from_raw_parts(stored.as_ptr(), stored.len()), decoded.part(0, len)) };
        cpu::decode_piece(object, &self.piece, stored, decoded)?;
        let (layout, elapsed) = (&object.source.layout, trace::record("decode", Track::Thread, start, len as u64));
        if let Ok(Some(decoder)) = Decoder::of_chunks(&layout.codec, layout.chunk_bytes) {
            shared.gpu.rates.add_cpu(decoder, len, elapsed);
        }
        object.source.counters.add(Tally { bytes_decoded: len as u64, decode: elapsed, ..Tally::default() });
        if let Some((cache, key)) = shared.context.decoded.as_ref().zip(key) {
            cache.insert(key, Arc::new(Buffer::from_slice(decoded)?), len);
        }
        Ok(())
    }
}
