//! What a wave holds.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Instant,
};

use super::{
    shared::Shared,
    slab::{Slab, Staging, Upload},
};
use crate::{
    cpu,
    error::Result,
    fetch::{LocalStats, ObjectPieces, RangeKey},
    memory::Buffer,
    plan::pieces::{Piece, PieceKind},
    runtime::{
        lock,
        trace::{self, Track},
    },
};

/// What a wave's queued work uses.
pub struct WaveResources {
    pub shared: Arc<Shared>,
    pub slab: Arc<Slab>,
    /// Each keeps its slab too, which for tables that did not fit is another one.
    staging: Mutex<Vec<Arc<Staging>>>,
    /// See [`crate::Tensor::begin_writes`].
    pub writes: Mutex<Vec<Arc<()>>>,
    /// Last, so that the wave counts until its slab is back in the pool.
    _counted: Arc<()>,
}

impl WaveResources {
    pub fn new(shared: Arc<Shared>, slab: Slab) -> Self {
        Self {
            _counted: shared.gpu.count_wave(),
            shared,
            slab: Arc::new(slab),
            staging: Mutex::default(),
            writes: Mutex::default(),
        }
    }

    /// Keeps `staging` until the wave's queued work is done.
    pub fn keep(&self, staging: Arc<Staging>) -> Arc<Staging> {
        lock(&self.staging).push(staging.clone());
        staging
    }

    /// New staging for `part` of the slab, in a buffer of at least `least` bytes.
    pub async fn stage(&self, part: Range<usize>, least: usize) -> Result<Arc<Staging>> {
        Ok(self.keep(Staging::new(&self.slab, part, least).await.map_err(|error| self.shared.with_location(error))?))
    }
}

/// Which of a piece's bytes the slab holds.
#[derive(Clone)]
pub enum Holds {
    /// Its stored bytes, at these offsets. Their staging is absent if cuFile has passed the host by.
    Stored(Range<usize>, Option<Arc<Staging>>),
    Decoded,
}

/// A piece, and its place in the slab.
#[derive(Clone)]
pub struct StagedPiece {
    /// Its object, which has been closed.
    pub object: Arc<ObjectPieces>,
    pub piece: Piece,
    pub holds: Holds,
    /// The offset of the room for its decoded bytes.
    pub decoded: usize,
    /// Whether the GPU is to be credited with it.
    pub by_gpu: bool,
    /// This is true for one piece of each chunk, so that the statistics count each chunk once.
    pub counts: bool,
}

/// Something with a status of its own.
pub enum Item {
    Piece(StagedPiece),
    Absent { object: Arc<ObjectPieces>, chunk: usize },
    Gather { gather: usize, placement: usize },
}

/// What a read leaves for its wave to do.
#[derive(Default)]
pub struct Filled {
    pub items: Vec<Item>,
    /// Parts of the slab that are too small for an upload of their own.
    pub uploads: Vec<Upload>,
}

impl StagedPiece {
    /// Where in the slab all of its decoded bytes lie.
    pub fn decoded_room(&self) -> Range<usize> {
        self.decoded..self.decoded + self.piece.decoded_bytes(&self.object.plan)
    }

    /// Where in the slab the decoded bytes that are needed lie.
    pub fn needed(&self) -> Range<usize> {
        let first = self.piece.decoded_range(&self.object.plan).start;
        self.decoded + self.piece.needed.start - first..self.decoded + self.piece.needed.end - first
    }

    /// Decodes `stored` into the piece's room in `staging`, and keeps a copy in the cache under `key`.
    ///
    /// # Safety
    ///
    /// Nothing else uses that room.
    pub unsafe fn decode_on_cpu(
        &self,
        shared: &Shared,
        stored: &[u8],
        staging: &Arc<Staging>,
        key: Option<RangeKey>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the room.
        let room = unsafe { staging.region(self.decoded_room()) };
        // SAFETY: as above.
        let decoded = unsafe { room.part(0, room.len()) };
        if self.piece.kind == PieceKind::Raw {
            decoded.copy_from_slice(stored);
            return Ok(());
        }
        let start = Instant::now();
        cpu::decode_piece(&self.object, &self.piece, stored, decoded)?;
        let elapsed = trace::record("decode", Track::Thread, start, decoded.len() as u64);
        let way = shared.way(&self.object.source);
        way.codec.into_iter().for_each(|codec| way.rates.add_cpu(codec, decoded.len(), elapsed));
        let tally = LocalStats { bytes_decoded: decoded.len() as u64, decode: elapsed, ..LocalStats::default() };
        self.object.source.counters.add(tally);
        if let Some((cache, key)) = shared.context.decoded.as_ref().zip(key) {
            cache.insert(key, Arc::new(Buffer::from_slice(decoded)?), decoded.len());
        }
        Ok(())
    }
}
