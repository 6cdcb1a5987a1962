//! Gives each piece its room in a wave, and starts its read.

use std::{collections::HashSet, ops::Range, sync::Arc};

use tokio::sync::Mutex;

use super::{
    assemble::table_bytes,
    contents::{Holds, Item, StagedPiece},
    direct::{self, Direct},
    fill::{Fill, Transport, finish_with},
    read::Read,
    schedule::Waves,
    shared::Shared,
    sizes::whole_table_bytes,
    slab::PAGE,
    tables::SCRATCH_ALIGNMENT,
    wave::Need,
    way::{self, DecodeRoute},
};
use crate::{
    cuda::CuFileHandle,
    error::Result,
    fetch::{Executor, Gather, ObjectPieces, Source},
    io::Profile,
    plan::pieces::{self, CoalesceLimits, Piece, PieceKind},
};

/// No core's cache has to hold what the GPU decodes, so its reads are fused up to this size.
const SPAN_BYTES: u64 = 2 << 20;

/// Pieces are decoded to multiples of this, which the kernels' vector loads need.
const PIECE_ALIGNMENT: usize = 32;

/// One task makes short reads of an object until they are so many, or so long together. A task costs more than a row.
const BATCH_READS: usize = 256;
const BATCH_BYTES: usize = 512 << 10;

pub struct Packer {
    shared: Arc<Shared>,
    direct: Option<Direct>,
    waves: Mutex<Waves>,
}

impl Executor for Packer {
    fn whole_frames(&self, profile: &Profile) -> u64 {
        // The host must know where the blocks are, and never sees what cuFile reads.
        if self.direct.is_some_and(|direct| direct.required) && !profile.remote { 0 } else { profile.whole_frames }
    }

    async fn execute(self: Arc<Self>, mut located: ObjectPieces) -> Result<()> {
        let mut pieces = std::mem::take(&mut located.pieces);
        let closed = Arc::new(located.closed());
        let way = self.shared.way(&located.source);
        for &chunk in &located.absent {
            let tables = located.plan.placements[located.plan.chunks[chunk].placements.clone()]
                .iter()
                .map(whole_table_bytes)
                .sum::<usize>()
                + 64;
            self.add(Item::Absent { object: closed.clone(), chunk }, tables).await?;
        }
        if pieces.is_empty() {
            return Ok(());
        }
        let direct = self.open_direct(&located, &pieces, way).await?;
        let coalescing = match located.source.location.store.profile().coalescing {
            _ if direct.is_some() => direct::FUSING,
            coalescing if way.on_gpu => CoalesceLimits { longest: coalescing.longest.max(SPAN_BYTES), ..coalescing },
            coalescing => coalescing,
        };
        let mut starts_read = vec![false; pieces.len()];
        pieces::fuse(&mut pieces, coalescing).into_iter().for_each(|span| starts_read[span.pieces.start] = true);
        if let Some(largest) = pieces.iter().filter_map(blosc_stream_bytes).max() {
            way.rates.add_stream_size(largest);
        }
        let object = Arc::new(located);
        let mut reader = Reader::new(object.clone(), closed.clone(), way.clone(), direct, &pieces);
        let mut counted = HashSet::new();
        let mut done = 0;
        while done < pieces.len() {
            let waves = &mut *self.waves.lock().await;
            let is_first = |chunk| counted.insert(chunk);
            match reader.start_batch(waves, &pieces[done..], &starts_read[done..], is_first).await? {
                Ok(taken) => done += taken,
                Err(_) if reader.way.decoder.is_some() => {
                    let mut way = way.clone();
                    way.use_cpu("the device has no room for a decoder's scratch".into());
                    reader = Reader::new(object.clone(), closed.clone(), way, None, &pieces);
                }
                Err(no_room) => return Err(no_room),
            }
        }
        drop(reader);
        finish_with(object).await
    }
}

/// What each stream of a Blosc block decodes to.
fn blosc_stream_bytes(piece: &Piece) -> Option<usize> {
    let PieceKind::Block { header, index } = piece.kind else { return None };
    let block = header.block(index as usize);
    Some(block.decoded.len() / block.streams)
}

impl Packer {
    pub fn new(waves: Waves, direct: Option<Direct>) -> Self {
        Self { shared: waves.shared.clone(), direct, waves: Mutex::new(waves) }
    }

    /// Runs the last wave, and waits for them all.
    pub async fn finish(&self) -> Result<()> {
        self.waves.lock().await.drain_to(0).await
    }

    /// Adds something that takes only tables.
    async fn add(&self, item: Item, tables: usize) -> Result<()> {
        let mut waves = self.waves.lock().await;
        let wave = waves.with_room(tables, 1).await??;
        wave.reserve(Need { tables, ..Need::default() }, 1);
        wave.add(item);
        Ok(())
    }

    pub async fn add_gathers(&self) -> Result<()> {
        for (gather, Gather { placements, .. }) in self.shared.gathers.iter().enumerate() {
            for (placement, tables) in placements.iter().map(whole_table_bytes).enumerate() {
                self.add(Item::Gather { gather, placement }, tables + 64).await?;
            }
        }
        Ok(())
    }

    async fn open_direct(
        &self,
        located: &ObjectPieces,
        pieces: &[Piece],
        way: &DecodeRoute,
    ) -> Result<Option<(Direct, Arc<CuFileHandle>)>> {
        let is_blosc = way::is_blosc(&located.source.layout);
        let needs_host = !way.on_gpu || (is_blosc && pieces.iter().any(|piece| piece.kind == PieceKind::Chunk));
        let Some(direct) = self.direct.filter(|_| !needs_host) else { return Ok(None) };
        let mut sorted = pieces.to_vec();
        let reads = pieces::fuse(&mut sorted, direct::FUSING).len() as u64;
        let bytes: u64 = pieces.iter().map(|piece| piece.stored.end - piece.stored.start).sum();
        Ok(direct.open(located.stored(), bytes / reads).await?.map(|handle| (direct, handle)))
    }
}

/// Starts the reads of one object.
struct Reader {
    object: Arc<ObjectPieces>,
    closed: Arc<ObjectPieces>,
    way: DecodeRoute,
    direct: Option<(Direct, Arc<CuFileHandle>)>,
    /// Whether decoded bytes are brought into the slab, and not stored ones.
    decodes_on_cpu: bool,
    /// About what each stream of a whole chunk decodes to.
    stream_bytes: usize,
}

/// The reads that one task will make, as pieces are added to them.
#[derive(Default)]
struct Batch {
    reads: Vec<Read>,
    /// For each piece, the index of its read.
    piece_reads: Vec<usize>,
    sizes: BatchSizes,
}

#[derive(Default, Clone, Copy)]
struct BatchSizes {
    stored: usize,
    decoded: usize,
    tables: usize,
}

impl Reader {
    /// It also notes the route in the array's statistics.
    fn new(
        object: Arc<ObjectPieces>,
        closed: Arc<ObjectPieces>,
        way: DecodeRoute,
        direct: Option<(Direct, Arc<CuFileHandle>)>,
        pieces: &[Piece],
    ) -> Self {
        let Source { layout, counters, .. } = &*object.source;
        let transport = if direct.is_some() { "by cuFile" } else { "into pinned memory" };
        counters.set_gpu_route(format!("{}; read {transport}", way.describe()));
        let decodes_on_cpu = !way.on_gpu && pieces.iter().any(|piece| piece.kind != PieceKind::Raw);
        let stream_bytes = way.stream_bytes(layout, layout.chunk_bytes);
        Self { object, closed, way, direct, decodes_on_cpu, stream_bytes }
    }

    fn aligned(&self, wanted: &Range<u64>) -> Range<u64> {
        let own = self.object.stored().aligned(wanted);
        let page = if self.direct.is_some() { PAGE as u64 } else { 1 };
        own.start - own.start % page..own.end.next_multiple_of(page)
    }

    /// What the offset of a read's memory must be a multiple of.
    fn read_alignment(&self) -> usize {
        if self.aligned(&(1..1)).is_empty() { SCRATCH_ALIGNMENT } else { PAGE }
    }

    /// The room for a piece's decoded bytes. An uncompressed piece that is brought in as it is stored needs none.
    fn decoded_bytes(&self, piece: &Piece) -> usize {
        if piece.kind == PieceKind::Raw && !self.decodes_on_cpu {
            return 0;
        }
        piece.decoded_bytes(&self.object.plan).next_multiple_of(PIECE_ALIGNMENT)
    }

    /// About how many bytes of tables and scratch a piece takes.
    fn table_bytes(&self, piece: &Piece) -> usize {
        let plan = &self.object.plan;
        let elements = piece.needed.len() / self.object.source.layout.element.dtype.size();
        let placements = piece.placements.iter().map(|&number| &plan.placements[number as usize]);
        let placing: usize = placements.map(|placement| table_bytes(placement, placement.len().min(elements))).sum();
        let decoded = self.decoded_bytes(piece);
        let streams = decoded.div_ceil(blosc_stream_bytes(piece).unwrap_or(self.stream_bytes).max(1));
        placing + self.way.scratch_bytes(streams.max(1), (piece.stored.end - piece.stored.start) as usize, decoded)
    }

    /// The last read of `batch` and its sizes, once it takes `piece` too: in a new read, or else in its last.
    fn with(&self, batch: &Batch, piece: &Piece, in_new_read: bool) -> (Read, BatchSizes) {
        let (wanted, at) = match batch.reads.last().filter(|_| !in_new_read) {
            Some(last) => (last.wanted.start..last.wanted.end.max(piece.stored.end), last.at),
            None => (piece.stored.clone(), batch.sizes.stored.next_multiple_of(self.read_alignment())),
        };
        let aligned = self.aligned(&wanted);
        let sizes = BatchSizes {
            stored: at + (aligned.end - aligned.start) as usize,
            decoded: batch.sizes.decoded + self.decoded_bytes(piece),
            tables: batch.sizes.tables + self.table_bytes(piece),
        };
        (Read { wanted, aligned, at }, sizes)
    }

    fn need(&self, BatchSizes { stored, decoded, tables }: BatchSizes) -> Need {
        match self.decodes_on_cpu {
            // The stored bytes stay on the host, but count towards the budget all the same.
            true => Need { brought: decoded, decoded: 0, tables: tables + stored },
            false => Need { brought: stored, decoded, tables },
        }
    }

    /// Starts one task's reads of as many of `pieces` as it and a wave have room for, and says how many that is.
    /// `starts_read` tells which pieces are too far from the one before to share its read. `is_first` is asked about
    /// each piece's chunk. The inner error is that the device has no room for the first.
    async fn start_batch(
        &self,
        waves: &mut Waves,
        pieces: &[Piece],
        starts_read: &[bool],
        mut is_first: impl FnMut(u32) -> bool,
    ) -> Result<Result<usize>> {
        let alignment = if self.decodes_on_cpu { SCRATCH_ALIGNMENT } else { self.read_alignment() };
        // cuFile's reads block, and only tasks of their own overlap them.
        let most_reads = if self.direct.is_some() { 1 } else { BATCH_READS };
        let mut batch = Batch::default();
        let wave = match waves.with_room(self.need(self.with(&batch, &pieces[0], true).1).total(), alignment).await? {
            Ok(wave) => wave,
            Err(no_room) => return Ok(Err(no_room)),
        };
        for (piece, &starts_read) in pieces.iter().zip(starts_read) {
            let is_new = starts_read || batch.reads.is_empty();
            let (read, sizes) = self.with(&batch, piece, is_new);
            let is_full = is_new
                && (batch.reads.len() >= most_reads || batch.sizes.stored.max(batch.sizes.decoded) >= BATCH_BYTES);
            if !batch.reads.is_empty() && (is_full || self.need(sizes).total() > wave.room(alignment)) {
                break;
            }
            batch.reads.truncate(batch.reads.len() - usize::from(!is_new));
            batch.piece_reads.push(batch.reads.len());
            batch.reads.push(read);
            batch.sizes = sizes;
        }

        let [room, decoded] = wave.reserve(self.need(batch.sizes), alignment);
        let transport = match self.direct.clone() {
            Some((direct, handle)) => Transport::Direct(direct, handle),
            None if self.decodes_on_cpu => Transport::Decoded(wave.staging_for(&room).await?, batch.sizes.stored),
            None => Transport::Stored(wave.staging_for(&room).await?),
        };
        let mut next = if self.decodes_on_cpu { room.start } else { decoded.start };
        let stage = |(piece, read): (&Piece, usize)| {
            let staged = StagedPiece {
                object: self.closed.clone(),
                piece: piece.clone(),
                holds: Holds::Decoded,
                decoded: next,
                by_gpu: self.way.on_gpu,
                counts: is_first(piece.chunk),
            };
            next += self.decoded_bytes(piece);
            (staged, read)
        };
        let pieces: Vec<_> = pieces.iter().zip(batch.piece_reads).map(stage).collect();
        let taken = pieces.len();
        let queue = wave.queue().clone();
        wave.start(Fill { queue, object: self.object.clone(), transport, room, reads: batch.reads, pieces }.run());
        Ok(Ok(taken))
    }
}
