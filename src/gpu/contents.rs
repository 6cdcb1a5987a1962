//! The contents of a wave: its items, and the resources that its queued work uses.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Instant,
};

use super::{
    request_state::RequestState,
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

/// The resources that must stay alive until a wave's queued work is done.
pub struct WaveResources {
    pub state: Arc<RequestState>,
    pub slab: Arc<Slab>,
    /// The pinned buffers. Each keeps its slab alive too, which is a second slab if the tables did not fit the first.
    staging: Mutex<Vec<Arc<Staging>>>,
    /// The tokens from [`crate::Tensor::begin_writes`], which tell the owner of a lent output that writes are queued.
    pub writes: Mutex<Vec<Arc<()>>>,
    /// This field is dropped last, so that the wave counts as live until its slab is back in the pool.
    _counted: Arc<()>,
}

impl WaveResources {
    pub fn new(state: Arc<RequestState>, slab: Slab) -> Self {
        Self {
            _counted: state.gpu.count_wave(),
            state,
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

    /// Allocates staging for `part` of the slab, in a buffer of at least `least` bytes.
    pub async fn stage(&self, part: Range<usize>, least: usize) -> Result<Arc<Staging>> {
        Ok(self.keep(Staging::new(&self.slab, part, least).await.map_err(|error| self.state.with_location(error))?))
    }
}

/// The form in which the slab holds a piece.
#[derive(Clone)]
pub enum SlabContent {
    /// The slab holds the stored bytes at these offsets. They have no staging if cuFile read them straight to the
    /// device.
    Stored(Range<usize>, Option<Arc<Staging>>),
    /// The slab holds bytes that the CPU has decoded.
    Decoded,
}

/// A piece, and its place in the slab.
#[derive(Clone)]
pub struct StagedPiece {
    /// The piece's object, without its descriptor.
    pub object: Arc<ObjectPieces>,
    pub piece: Piece,
    pub content: SlabContent,
    /// The offset in the slab of the room for the piece's decoded bytes.
    pub decoded: usize,
    /// Whether the statistics count the piece as decoded on the GPU.
    pub by_gpu: bool,
    /// This is true for one piece of each chunk, so that the statistics count each chunk once.
    pub counts: bool,
}

/// One unit of a wave's work, for which the kernels report a status.
pub enum WaveItem {
    Piece(StagedPiece),
    Absent { object: Arc<ObjectPieces>, chunk: usize },
    Gather { gather: usize, placement: usize },
}

/// The work that finished reads hand to their wave.
#[derive(Default)]
pub struct WaveInput {
    pub items: Vec<WaveItem>,
    /// The parts of the slab that are yet to be uploaded, because each was too small for an upload of its own.
    pub uploads: Vec<Upload>,
}

impl StagedPiece {
    /// The range of the slab for all of the piece's decoded bytes.
    pub fn decoded_room(&self) -> Range<usize> {
        self.decoded..self.decoded + self.piece.decoded_bytes(&self.object.plan)
    }

    /// The range of the slab for those decoded bytes that are needed.
    pub fn needed(&self) -> Range<usize> {
        let first = self.piece.decoded_range(&self.object.plan).start;
        self.decoded + self.piece.needed.start - first..self.decoded + self.piece.needed.end - first
    }

    /// Decodes `stored` into the piece's room in `staging`, and keeps a copy in the cache under `key`.
    ///
    /// # Safety
    ///
    /// Nothing else may use that room during the call.
    pub unsafe fn decode_on_cpu(
        &self,
        state: &RequestState,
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
        let route = state.route(&self.object.source);
        route.codec.into_iter().for_each(|codec| route.rates.add_cpu(codec, decoded.len(), elapsed));
        let stats = LocalStats { bytes_decoded: decoded.len() as u64, decode: elapsed, ..LocalStats::default() };
        self.object.source.counters.add(stats);
        if let Some((cache, key)) = state.context.decoded.as_ref().zip(key) {
            cache.insert(key, Arc::new(Buffer::from_slice(decoded)?), decoded.len());
        }
        Ok(())
    }
}
