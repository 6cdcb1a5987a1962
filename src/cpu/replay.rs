//! Decodes and assembles pieces whose stored bytes are held in memory, so that each stage can be timed without storage.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use super::{Isa, assemble::Writer, piece::PieceRunner, scratch};
use crate::{
    Stats,
    error::Result,
    fetch::{Counters, LocalStats, ObjectPieces, ReadContext, Request},
    io::Bytes,
    plan::pieces::{Piece, PieceKind},
    runtime::{Tasks, yield_now},
};

/// The bytes of one read that are held in memory, and the pieces in them.
pub struct HeldRead {
    pub object: Arc<ObjectPieces>,
    /// The offset in the object at which `bytes` begin.
    pub start: u64,
    pub bytes: Bytes,
    pub pieces: Vec<Piece>,
}

/// Pieces that can be decoded and assembled again and again.
pub struct Replay {
    context: Arc<ReadContext>,
    work: Vec<ReplayItem>,
    /// The index of the first work item that no thread has taken.
    next: AtomicUsize,
}

struct ReplayItem {
    held: HeldRead,
    /// The same pieces without their placements, for timing the decoding alone.
    unplaced: Vec<Piece>,
    writers: Arc<[Writer]>,
}

impl Replay {
    pub fn new(context: Arc<ReadContext>) -> Self {
        Self { context, work: Vec::new(), next: AtomicUsize::new(0) }
    }

    /// Adds the reads that were made for `request`, whose outputs are in host memory.
    ///
    /// # Safety
    ///
    /// The request must be [exclusive](Request#exclusive-writes) for as long as the replay lives.
    pub unsafe fn add(&mut self, request: &Request, reads: Vec<HeldRead>) -> Result<()> {
        // SAFETY: the caller promises that the request is exclusive.
        let writers: Arc<[Writer]> = (request.targets.iter())
            .map(|target| unsafe {
                Writer::new(Isa::best(), request.outputs[target.output].region(), &target.conversion)
            })
            .collect();
        for held in reads {
            let context = &self.context;
            let mut cut = Vec::new();
            let pieces = PieceRunner { context, object: &held.object, writers: &writers };
            for piece in &held.pieces {
                let with_location = |error| held.object.with_location(piece.chunk as usize, error);
                match pieces.blocks(piece, held.of(piece)).map_err(with_location)? {
                    Some(blocks) => cut.extend(blocks.into_iter().map(|block| moved(block, piece.stored.start))),
                    // Such a piece is read straight into its place, so it has nothing to decode or assemble.
                    None if piece.kind == PieceKind::Raw && pieces.fits_in_place(piece) => {}
                    None => cut.push(piece.clone()),
                }
            }
            let encoded = cut.iter().filter(|piece| piece.kind != PieceKind::Raw);
            let unplaced = encoded.map(|piece| Piece { placements: Default::default(), ..piece.clone() }).collect();
            self.work.push(ReplayItem { held: HeldRead { pieces: cut, ..held }, unplaced, writers: writers.clone() });
        }
        Ok(())
    }

    /// Whether any piece needs decoding.
    pub fn decodes(&self) -> bool {
        self.work.iter().any(|work| !work.unplaced.is_empty())
    }

    /// How many threads have work.
    pub fn threads(&self) -> usize {
        self.context.quota.threads().min(self.work.len())
    }

    /// Goes through the pieces once, or until `deadline`. It must be awaited within a job, one call at a time.
    pub async fn run(self: Arc<Self>, assemble: bool, deadline: Instant) -> Result<Stats> {
        let counters = Arc::<Counters>::default();
        let mut tasks = Tasks::new();
        self.next.store(0, Relaxed);
        for _ in 0..self.threads() {
            let replay = self.clone();
            let counters = counters.clone();
            tasks.spawn(async move { replay.run_items(assemble, deadline).await.map(|stats| counters.add(stats)) });
        }
        tasks.join().await?;
        Ok(counters.stats())
    }

    async fn run_items(&self, assemble: bool, deadline: Instant) -> Result<LocalStats> {
        const TURN_BYTES: u64 = 2 << 20;
        let mut stats = LocalStats::default();
        let mut yielded_at = 0;
        while let Some(ReplayItem { held, unplaced, writers }) = self.work.get(self.next.fetch_add(1, Relaxed)) {
            let pieces = PieceRunner { context: &self.context, object: &held.object, writers };
            let list = if assemble { &held.pieces } else { unplaced };
            let stored = (held.start, &held.bytes[..]);
            scratch::with(|scratch| {
                pieces.run_each(list, stored, &mut scratch.decoder, &mut scratch.assembly, &mut stats)
            })?;
            if stats.bytes_decoded - yielded_at >= TURN_BYTES {
                if Instant::now() >= deadline {
                    break;
                }
                yielded_at = stats.bytes_decoded;
                yield_now().await;
            }
        }
        Ok(stats)
    }
}

impl HeldRead {
    fn of(&self, piece: &Piece) -> &[u8] {
        let Range { start, end } = piece.stored;
        &self.bytes[(start - self.start) as usize..(end - self.start) as usize]
    }
}

fn moved(piece: Piece, by: u64) -> Piece {
    Piece { stored: piece.stored.start + by..piece.stored.end + by, ..piece }
}
