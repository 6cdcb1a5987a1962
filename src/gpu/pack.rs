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
    wave::{Need, Wave},
    way::{self, DecodeRoute},
};
use crate::{
    cuda::CuFileHandle,
    error::Result,
    fetch::{Context, Gather, ObjectPieces, Source},
    plan::pieces::{self, CoalesceLimits, Piece, PieceKind},
};

/// No core's cache has to hold what the GPU decodes, so its reads are fused up to this size.
const SPAN_BYTES: u64 = 2 << 20;

/// Pieces are decoded to multiples of this, which the kernels' vector loads need.
const PIECE_ALIGNMENT: usize = 32;

/// One task makes short reads of an object until they are so many, or so long together. A task costs more than a row.
const BATCH_READS: usize = 256;
const BATCH_BYTES: usize = 512 << 10;

/// The executor of one request whose outputs are on a GPU.
pub struct GpuExecutor {
    shared: Arc<Shared>,
    direct: Option<Direct>,
    waves: Mutex<Waves>,
}

impl GpuExecutor {
    pub(super) fn new(waves: Waves, direct: Option<Direct>) -> Self {
        Self { shared: waves.shared.clone(), direct, waves: Mutex::new(waves) }
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.shared.context
    }

    pub fn sources(&self) -> &[Arc<Source>] {
        &self.shared.sources
    }

    /// Whether the caller asked for every local read to go through cuFile.
    pub fn requires_cufile(&self) -> bool {
        self.direct.is_some_and(|direct| direct.required)
    }

    /// Gives each piece of an object its room in a wave, and starts its read. Each wave that fills up is submitted.
    pub async fn start_object(&self, mut located: ObjectPieces) -> Result<()> {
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
        if let Some(largest) = pieces.iter().filter_map(Piece::blosc_stream_bytes).max() {
            way.rates.add_stream_size(largest);
        }
        let object = Arc::new(located);
        let mut reader = Reader::new(object.clone(), closed.clone(), way.clone(), direct, &pieces);
        let mut counted = HashSet::new();
        let mut done = 0;
        while done < pieces.len() {
            let waves = &mut *self.waves.lock().await;
            let need = reader.least_need(&pieces[done]);
            if !waves.has_room(need, reader.room_alignment()) {
                waves.submit();
                match waves.open_next(need).await? {
                    Ok(()) => {}
                    Err(_) if reader.way.decoder.is_some() => {
                        let mut way = way.clone();
                        way.use_cpu("the device has no room for a decoder's scratch".into());
                        reader = Reader::new(object.clone(), closed.clone(), way, None, &pieces);
                        continue;
                    }
                    Err(no_room) => return Err(no_room),
                }
            }
            let is_first = |chunk| counted.insert(chunk);
            done += reader.start_batch(waves.filling(), &pieces[done..], &starts_read[done..], is_first).await?;
        }
        drop(reader);
        finish_with(object).await
    }

    /// Submits the last wave, and waits for them all.
    pub async fn finish(&self) -> Result<()> {
        let mut waves = self.waves.lock().await;
        waves.submit();
        waves.wait_until_running(0).await
    }

    /// Adds an item that needs no reading, and takes only `tables` bytes. It submits the wave first if that is full.
    async fn add(&self, item: Item, tables: usize) -> Result<()> {
        let mut waves = self.waves.lock().await;
        if let Some(item) = waves.try_add(item, tables) {
            waves.submit();
            waves.open_next(tables).await??;
            waves.filling().add(item, tables);
        }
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
        let streams = decoded.div_ceil(piece.blosc_stream_bytes().unwrap_or(self.stream_bytes).max(1));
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

    /// The bytes of a wave that a batch of only this piece takes.
    fn least_need(&self, piece: &Piece) -> usize {
        self.need(self.with(&Batch::default(), piece, true).1).total()
    }

    /// What the offset of a batch's room in a slab must be a multiple of.
    fn room_alignment(&self) -> usize {
        if self.decodes_on_cpu { SCRATCH_ALIGNMENT } else { self.read_alignment() }
    }

    /// Starts one task's reads of as many of `pieces` as it and a wave have room for, and says how many that is.
    /// `starts_read` tells which pieces are too far from the one before to share its read. `is_first` is asked about
    /// each piece's chunk. The wave must have room for the first piece.
    async fn start_batch(
        &self,
        wave: &mut Wave,
        pieces: &[Piece],
        starts_read: &[bool],
        mut is_first: impl FnMut(u32) -> bool,
    ) -> Result<usize> {
        let alignment = self.room_alignment();
        // cuFile's reads block, and only tasks of their own overlap them.
        let most_reads = if self.direct.is_some() { 1 } else { BATCH_READS };
        let mut batch = Batch::default();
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
        Ok(taken)
    }
}
