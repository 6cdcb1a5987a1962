//! The executor of a request on a GPU. It gives each piece its room in a wave, and starts the piece's read.

use std::{collections::HashSet, ops::Range, sync::Arc};

use tokio::sync::Mutex;

use super::{
    assemble::table_bytes,
    contents::{SlabContent, StagedPiece, WaveItem},
    cufile::{self, CuFileTransport},
    read::RangeRead,
    request_state::RequestState,
    route::{self, DecodeRoute, ITEM_TABLE_BYTES},
    schedule::Waves,
    sizes::whole_table_bytes,
    slab::PAGE,
    slab_read::{SlabRead, Transport, release_object},
    tables::SCRATCH_ALIGNMENT,
    wave::{SlabNeed, Wave},
};
use crate::{
    cuda::CuFileHandle,
    error::Result,
    fetch::{Gather, ObjectPieces, ReadContext, Source},
    plan::pieces::{self, CoalesceLimits, Piece, PieceKind},
};

/// Reads are coalesced up to this size, since no core's cache has to hold bytes that the GPU decodes.
const COALESCED_BYTES: u64 = 2 << 20;

/// Each decoded piece starts at a multiple of this, as the kernels' vector loads need.
const PIECE_ALIGNMENT: usize = 32;

/// A task costs more than a short read. So one task makes an object's reads, up to this many or this many bytes.
const BATCH_READS: usize = 256;
const BATCH_BYTES: usize = 512 << 10;

/// The executor of one request whose outputs are on a GPU.
pub struct GpuExecutor {
    state: Arc<RequestState>,
    direct: Option<CuFileTransport>,
    waves: Mutex<Waves>,
}

impl GpuExecutor {
    pub(super) fn new(waves: Waves, direct: Option<CuFileTransport>) -> Self {
        Self { state: waves.state.clone(), direct, waves: Mutex::new(waves) }
    }

    pub fn context(&self) -> &Arc<ReadContext> {
        &self.state.context
    }

    pub fn sources(&self) -> &[Arc<Source>] {
        &self.state.sources
    }

    /// Whether the caller asked for every local read to go through cuFile.
    pub fn requires_cufile(&self) -> bool {
        self.direct.is_some_and(|direct| direct.required)
    }

    /// Gives each piece of an object its room in a wave, and starts its read. Each wave that fills up is submitted.
    pub async fn start_object(&self, mut object: ObjectPieces) -> Result<()> {
        let mut pieces = std::mem::take(&mut object.pieces);
        let closed = Arc::new(object.closed());
        let route = self.state.route(&object.source);
        for &chunk in &object.absent {
            let placements = &object.plan.placements[object.plan.chunks[chunk].placements.clone()];
            let tables = ITEM_TABLE_BYTES + placements.iter().map(whole_table_bytes).sum::<usize>();
            self.add(WaveItem::Absent { object: closed.clone(), chunk }, tables).await?;
        }
        if pieces.is_empty() {
            return Ok(());
        }
        let direct = self.open_for_cufile(&object, &pieces, route).await?;
        let coalescing = match object.source.location.store.profile().coalescing {
            _ if direct.is_some() => cufile::COALESCING,
            coalescing if route.on_gpu => {
                CoalesceLimits { longest: coalescing.longest.max(COALESCED_BYTES), ..coalescing }
            }
            coalescing => coalescing,
        };
        let mut starts_read = vec![false; pieces.len()];
        pieces::coalesce(&mut pieces, coalescing).into_iter().for_each(|read| starts_read[read.pieces.start] = true);
        if let Some(largest) = pieces.iter().filter_map(Piece::blosc_stream_bytes).max() {
            route.rates.add_stream_size(largest);
        }
        let object = Arc::new(object);
        let mut reader = ObjectReader::new(object.clone(), closed.clone(), route.clone(), direct, &pieces);
        let mut counted = HashSet::new();
        let mut done = 0;
        while done < pieces.len() {
            let waves = &mut *self.waves.lock().await;
            let need = reader.least_need(&pieces[done]);
            if !waves.has_room(need, reader.room_alignment()) {
                waves.submit();
                if reader.route.decoder.is_none() {
                    waves.open_next(need).await?;
                } else if !waves.try_open_next(need).await? {
                    let mut route = route.clone();
                    route.use_cpu("the device has no room for a decoder's scratch".into());
                    reader = ObjectReader::new(object.clone(), closed.clone(), route, None, &pieces);
                    continue;
                }
            }
            let is_first = |chunk| counted.insert(chunk);
            done += reader.start_batch(waves.filling(), &pieces[done..], &starts_read[done..], is_first).await?;
        }
        drop(reader);
        release_object(object).await
    }

    /// Submits the last wave, and waits for them all.
    pub async fn finish(&self) -> Result<()> {
        let mut waves = self.waves.lock().await;
        waves.submit();
        waves.wait_until_running(0).await
    }

    /// Adds an item that needs no reading, and takes only `tables` bytes. It submits the wave first if that is full.
    async fn add(&self, item: WaveItem, tables: usize) -> Result<()> {
        let mut waves = self.waves.lock().await;
        if let Some(item) = waves.try_add(item, tables) {
            waves.submit();
            waves.open_next(tables).await?;
            waves.filling().add(item, tables);
        }
        Ok(())
    }

    /// Adds the request's gathers to waves. Each wave that fills up is submitted.
    pub async fn add_gathers(&self) -> Result<()> {
        for (gather, Gather { placements, .. }) in self.state.gathers.iter().enumerate() {
            for (placement, tables) in placements.iter().map(whole_table_bytes).enumerate() {
                self.add(WaveItem::Gather { gather, placement }, ITEM_TABLE_BYTES + tables).await?;
            }
        }
        Ok(())
    }

    /// Registers the object with cuFile, if its pieces are better read that way and the host need not see them.
    async fn open_for_cufile(
        &self,
        object: &ObjectPieces,
        pieces: &[Piece],
        route: &DecodeRoute,
    ) -> Result<Option<(CuFileTransport, Arc<CuFileHandle>)>> {
        let is_blosc = route::is_blosc(&object.source.layout);
        let needs_host = !route.on_gpu || (is_blosc && pieces.iter().any(|piece| piece.kind == PieceKind::Chunk));
        let Some(direct) = self.direct.filter(|_| !needs_host) else { return Ok(None) };
        let mut sorted = pieces.to_vec();
        let reads = pieces::coalesce(&mut sorted, cufile::COALESCING).len() as u64;
        let bytes: u64 = pieces.iter().map(|piece| piece.stored.end - piece.stored.start).sum();
        Ok(direct.open(object.stored(), bytes / reads).await?.map(|handle| (direct, handle)))
    }
}

/// Starts the reads of one object, a batch at a time.
struct ObjectReader {
    object: Arc<ObjectPieces>,
    /// The same object without its descriptor, which the wave keeps after the reads have ended.
    closed: Arc<ObjectPieces>,
    route: DecodeRoute,
    direct: Option<(CuFileTransport, Arc<CuFileHandle>)>,
    /// Whether the slab gets bytes that the CPU has decoded, instead of stored ones.
    decodes_on_cpu: bool,
    /// An estimate of the bytes that each stream of a whole chunk decodes to.
    stream_bytes: usize,
}

/// The reads that one task will make. They grow as pieces are added.
#[derive(Default)]
struct ReadBatch {
    reads: Vec<RangeRead>,
    /// The index in `reads` of each piece's read.
    piece_reads: Vec<usize>,
    sizes: ReadBatchSizes,
}

/// The bytes that a batch takes as it is stored, once decoded, and in tables.
#[derive(Default, Clone, Copy)]
struct ReadBatchSizes {
    stored: usize,
    decoded: usize,
    tables: usize,
}

impl ObjectReader {
    /// Makes the reader, and records the route in the array's statistics.
    fn new(
        object: Arc<ObjectPieces>,
        closed: Arc<ObjectPieces>,
        route: DecodeRoute,
        direct: Option<(CuFileTransport, Arc<CuFileHandle>)>,
        pieces: &[Piece],
    ) -> Self {
        let Source { layout, counters, .. } = &*object.source;
        let transport = if direct.is_some() { "by cuFile" } else { "into pinned memory" };
        counters.set_gpu_route(format!("{}; read {transport}", route.describe()));
        let decodes_on_cpu = !route.on_gpu && pieces.iter().any(|piece| piece.kind != PieceKind::Raw);
        let stream_bytes = route.stream_bytes(layout, layout.chunk_bytes);
        Self { object, closed, route, direct, decodes_on_cpu, stream_bytes }
    }

    /// The range that must be read to get `wanted`, given the alignment of the object and of cuFile.
    fn aligned(&self, wanted: &Range<u64>) -> Range<u64> {
        let own = self.object.stored().aligned(wanted);
        let page = if self.direct.is_some() { PAGE as u64 } else { 1 };
        own.start - own.start % page..own.end.next_multiple_of(page)
    }

    /// The alignment that the memory of each read must have.
    fn read_alignment(&self) -> usize {
        if self.aligned(&(1..1)).is_empty() { SCRATCH_ALIGNMENT } else { PAGE }
    }

    /// The room that a piece's decoded bytes take. An uncompressed piece that is uploaded as it is stored takes none.
    fn decoded_bytes(&self, piece: &Piece) -> usize {
        if piece.kind == PieceKind::Raw && !self.decodes_on_cpu {
            return 0;
        }
        let checksum = self.object.source.layout.codec.fast().map_or(0, |chain| chain.inner_checksum_bytes());
        (piece.decoded_bytes(&self.object.plan) + checksum).next_multiple_of(PIECE_ALIGNMENT)
    }

    /// Estimates the bytes of tables and scratch that a piece takes.
    fn table_bytes(&self, piece: &Piece) -> usize {
        let plan = &self.object.plan;
        let elements = piece.needed.len() / self.object.source.layout.element.dtype.size();
        let placements = piece.placements.iter().map(|&number| &plan.placements[number as usize]);
        let placing: usize = placements.map(|placement| table_bytes(placement, placement.len().min(elements))).sum();
        let decoded = self.decoded_bytes(piece);
        let streams = decoded.div_ceil(piece.blosc_stream_bytes().unwrap_or(self.stream_bytes).max(1));
        placing + self.route.scratch_bytes(streams.max(1), (piece.stored.end - piece.stored.start) as usize, decoded)
    }

    /// The last read and the sizes that `batch` would have if it took `piece` too, in a new read or in its last one.
    fn sizes_with(&self, batch: &ReadBatch, piece: &Piece, in_new_read: bool) -> (RangeRead, ReadBatchSizes) {
        let (wanted, at) = match batch.reads.last().filter(|_| !in_new_read) {
            Some(last) => (last.wanted.start..last.wanted.end.max(piece.stored.end), last.at),
            None => (piece.stored.clone(), batch.sizes.stored.next_multiple_of(self.read_alignment())),
        };
        let aligned = self.aligned(&wanted);
        let sizes = ReadBatchSizes {
            stored: at + (aligned.end - aligned.start) as usize,
            decoded: batch.sizes.decoded + self.decoded_bytes(piece),
            tables: batch.sizes.tables + self.table_bytes(piece),
        };
        (RangeRead { wanted, aligned, at }, sizes)
    }

    fn need(&self, ReadBatchSizes { stored, decoded, tables }: ReadBatchSizes) -> SlabNeed {
        match self.decodes_on_cpu {
            // The stored bytes stay on the host, but they still count towards the budget.
            true => SlabNeed { incoming: decoded, decoded: 0, tables: tables + stored },
            false => SlabNeed { incoming: stored, decoded, tables },
        }
    }

    /// The bytes of a wave that a batch of only this piece takes.
    fn least_need(&self, piece: &Piece) -> usize {
        self.need(self.sizes_with(&ReadBatch::default(), piece, true).1).total()
    }

    /// The alignment that a batch's room must have in the slab.
    fn room_alignment(&self) -> usize {
        if self.decodes_on_cpu { SCRATCH_ALIGNMENT } else { self.read_alignment() }
    }

    /// Starts a task that reads as many of `pieces` as fit one batch and the wave, and returns their number. The wave
    /// must have room for the first.
    ///
    /// `starts_read` marks the pieces that are too far from the one before to share its read. `is_first` says whether a
    /// piece is the first of its chunk.
    async fn start_batch(
        &self,
        wave: &mut Wave,
        pieces: &[Piece],
        starts_read: &[bool],
        mut is_first: impl FnMut(u32) -> bool,
    ) -> Result<usize> {
        let alignment = self.room_alignment();
        // cuFile's reads block, so they overlap only if each has a task of its own.
        let most_reads = if self.direct.is_some() { 1 } else { BATCH_READS };
        let mut batch = ReadBatch::default();
        for (piece, &starts_read) in pieces.iter().zip(starts_read) {
            let is_new = starts_read || batch.reads.is_empty();
            let (read, sizes) = self.sizes_with(&batch, piece, is_new);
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
            Some((direct, handle)) => Transport::CuFile(direct, handle),
            None if self.decodes_on_cpu => Transport::Decoded(wave.staging_for(&room).await?, batch.sizes.stored),
            None => Transport::Stored(wave.staging_for(&room).await?),
        };
        let mut next = if self.decodes_on_cpu { room.start } else { decoded.start };
        let stage = |(piece, read): (&Piece, usize)| {
            let staged = StagedPiece {
                object: self.closed.clone(),
                piece: piece.clone(),
                content: SlabContent::Decoded,
                decoded: next,
                by_gpu: self.route.on_gpu,
                counts: is_first(piece.chunk),
            };
            next += self.decoded_bytes(piece);
            (staged, read)
        };
        let pieces: Vec<_> = pieces.iter().zip(batch.piece_reads).map(stage).collect();
        let taken = pieces.len();
        let queue = wave.queue().clone();
        wave.start(SlabRead { queue, object: self.object.clone(), transport, room, reads: batch.reads, pieces }.run());
        Ok(taken)
    }
}
