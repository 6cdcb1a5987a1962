//! The executor of a request on the CPU. It spreads the pieces over the threads, and overlaps reading with decoding.
//!
//! Bytes that the page cache holds are read by the thread that decodes them, into that thread's scratch. For any other
//! read the thread asks the I/O back end and goes on to the next one. Whichever thread is free when the bytes arrive
//! decodes them.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use smallvec::SmallVec;

use super::{
    Isa,
    assemble::Writer,
    copy::prefetch,
    piece::PieceRunner,
    scratch::{self, KEPT_BYTES, Scratch},
    view::View,
};
use crate::{
    Tensor,
    error::Result,
    fetch::{Gather, LocalStats, ObjectPieces, ReadContext, Target},
    io::{Bytes, CachedRead, MOST_CACHED_READS, Profile},
    plan::{
        Placement,
        pieces::{self, CoalescedRead, Piece, PieceKind},
    },
    runtime::{Tasks, yield_now},
};

/// The decoded bytes that make a task on another thread worthwhile.
const SHARE_BYTES: usize = 256 << 10;

/// The task that made a read also decodes it if it gives fewer bytes than this, since another task would cost about as
/// much.
const AT_ONCE_BYTES: usize = 64 << 10;

/// A task yields after decoding this many bytes, so that an older job can run and a waiting caller can be interrupted.
const YIELD_BYTES: u64 = 2 << 20;

/// A larger chunk is read in parts if it can be, since its stored bytes would leave the core's cache before they were
/// decoded.
const IN_PARTS_BYTES: u64 = 512 << 10;

/// A gather prefetches this many bytes of the placement that is `GATHER_AHEAD` further on.
const GATHER_AHEAD_BYTES: usize = 1024;
const GATHER_AHEAD: usize = 2;

/// The most tasks that a runner keeps handles to. Beyond that it waits for the older half.
const MOST_TASKS: usize = 1024;

/// Divides a gather's placements into shares for one task each, and gives the bytes of each share.
fn shares(gather: Gather) -> Vec<(Arc<Gather>, Range<usize>, usize)> {
    let gather = Arc::new(gather);
    let mut shares = Vec::new();
    let mut first = 0;
    let mut bytes = 0;
    let size = gather.input.dtype().size();
    let count = gather.placements.len();
    for (number, placement) in gather.placements.iter().enumerate() {
        bytes += placement.len() * size;
        if bytes >= SHARE_BYTES || number + 1 == count {
            shares.push((gather.clone(), first..number + 1, bytes));
            (first, bytes) = (number + 1, 0);
        }
    }
    shares
}

/// The executor of one request whose outputs are in host memory.
pub struct CpuExecutor {
    context: Arc<ReadContext>,
    /// One writer for each of the request's targets.
    writers: Vec<Writer>,
}

impl CpuExecutor {
    /// # Safety
    ///
    /// The outputs and targets must be those of an [exclusive](crate::fetch::Request#exclusive-writes) request, and the
    /// executor may be given only that request's gathers and objects, each once.
    pub unsafe fn new(context: Arc<ReadContext>, outputs: &[Tensor], targets: &[Target]) -> Self {
        let isa = Isa::best();
        // SAFETY: the caller promises that the request is exclusive.
        let writer = |target: &Target| unsafe { Writer::new(isa, outputs[target.output].region(), &target.conversion) };
        Self { context, writers: targets.iter().map(writer).collect() }
    }

    /// Runs a small amount of gathering on this thread, and starts tasks for the rest.
    pub fn start_gathers(self: &Arc<Self>, gathers: Vec<Gather>) -> Result<Tasks> {
        let mut tasks = Tasks::new();
        let mut here = Vec::new();
        let mut room = SHARE_BYTES;
        for (gather, share, bytes) in gathers.into_iter().flat_map(shares) {
            if let Some(left) = room.checked_sub(bytes) {
                here.push((gather, share));
                room = left;
            } else {
                let executor = self.clone();
                tasks.compute(move || executor.run_gather(&gather, share));
            }
        }
        here.into_iter().try_for_each(|(gather, share)| self.run_gather(&gather, share))?;
        Ok(tasks)
    }

    fn run_gather(&self, gather: &Gather, share: Range<usize>) -> Result<()> {
        // SAFETY: the input is only read, and only in the parts that its placements span.
        let (input, size, start) = (unsafe { gather.input.region() }, gather.input.dtype().size(), Instant::now());
        scratch::with(|scratch| {
            let placements = &gather.placements[share];
            placements.iter().enumerate().try_for_each(|(number, placement)| {
                // Samples lie far apart, so the CPU's own prefetching would start too late.
                if let Some(coming) = placements.get(number + GATHER_AHEAD).map(Placement::hull) {
                    prefetch(
                        input.as_ptr().wrapping_add(coming.start * size),
                        (coming.len() * size).min(GATHER_AHEAD_BYTES),
                    );
                }
                let hull = placement.hull();
                let writer = &self.writers[placement.target as usize];
                // SAFETY: whoever asks for a gather keeps writers away from those parts, if not from the rest.
                let view = View::plain(unsafe { input.read(hull.start * size, hull.len() * size) }, size, hull.start);
                writer.write(&view, placement, 0..placement.len(), &mut scratch.assembly)
            })
        })?;
        gather.counters.add(LocalStats { assemble: start.elapsed(), ..LocalStats::default() });
        Ok(())
    }

    fn pieces<'a>(&'a self, object: &'a ObjectPieces) -> PieceRunner<'a> {
        PieceRunner { context: &self.context, object, writers: &self.writers }
    }

    /// Writes what needs no reading, which is the absent chunks and the cached pieces. Cached pieces are removed from
    /// the list.
    async fn write_known(&self, object: &mut ObjectPieces) -> Result<()> {
        let mut stats = LocalStats::default();
        let mut yield_point = YieldPoint::default();
        for &chunk in &object.absent {
            scratch::with(|scratch| self.pieces(object).fill(chunk, &mut scratch.assembly, &mut stats))?;
            yield_point.yield_if_due(stats.bytes_delivered).await;
        }
        if self.context.decoded.is_some() {
            for piece in std::mem::take(&mut object.pieces) {
                let pieces = self.pieces(object);
                let Some(decoded) = pieces.cached(&piece) else {
                    object.pieces.push(piece);
                    continue;
                };
                scratch::with(|scratch| pieces.assemble_all(&piece, &decoded, &mut scratch.assembly, &mut stats))?;
                stats.cache_hits += 1;
                yield_point.yield_if_due(stats.bytes_delivered).await;
            }
        }
        stats.chunks_cpu = object.pieces.chunk_by(|a, b| a.chunk == b.chunk).count() as u64;
        object.source.counters.add(stats);
        Ok(())
    }

    /// Reads, decodes and assembles all the pieces of one object.
    pub async fn run_object(self: Arc<Self>, mut object: ObjectPieces) -> Result<()> {
        self.write_known(&mut object).await?;
        if object.pieces.is_empty() {
            return Ok(());
        }
        let profile = object.source.location.store.profile();
        let reads = pieces::coalesce(&mut object.pieces, profile.coalescing);
        let bytes: usize = object.pieces.iter().map(|piece| piece.decoded_bytes(&object.plan)).sum();
        let runners = (bytes / SHARE_BYTES).min(reads.len()).min(self.context.quota.threads());
        let is_raw = object.pieces[0].kind == PieceKind::Raw;
        let is_batched = bytes <= AT_ONCE_BYTES * reads.len() && object.stored().prefers_batches();
        let stride = if is_raw || is_batched {
            (SHARE_BYTES * reads.len() / bytes.max(1)).clamp(1, MOST_CACHED_READS)
        } else {
            1
        };
        let work = Arc::new(ObjectWork {
            executor: self,
            object,
            profile,
            reads,
            stride,
            is_batched,
            next: AtomicUsize::new(0),
        });
        let mut tasks = Tasks::new();
        (1..runners).for_each(|_| tasks.spawn(work.clone().run()));
        work.clone().run().await?;
        tasks.join().await?;
        work.object.stored().check_unchanged().await
    }
}

/// The coalesced reads of one object. Several *runner* tasks share them, and each takes the next ones that are left.
struct ObjectWork {
    executor: Arc<CpuExecutor>,
    object: ObjectPieces,
    profile: Profile,
    reads: Vec<CoalescedRead>,
    /// How many reads a runner takes at a time. Uncompressed ones can then share a system call.
    stride: usize,
    /// Whether the reads of a stride are small enough to be read as one batch, and the object prefers that.
    is_batched: bool,
    next: AtomicUsize,
}

impl ObjectWork {
    /// The loop of one runner. It finishes the reads that need no waiting itself, and starts a task for each of the
    /// others.
    async fn run(self: Arc<Self>) -> Result<()> {
        let mut tasks = Tasks::new();
        let mut stats = LocalStats::default();
        let mut yield_point = YieldPoint::default();
        let context = &self.executor.context;
        let mut waits = self.profile.high_latency;
        while let Some(reads @ [_, ..]) = self.reads.get(self.next.fetch_add(self.stride, Relaxed)..) {
            yield_point.yield_if_due(stats.bytes_decoded).await;
            let mut reads = &reads[..reads.len().min(self.stride)];
            if self.is_batched && self.object.stored().prefers_batches() {
                // The future is boxed, since the tasks that never batch would otherwise carry its size.
                reads = &reads[Box::pin(self.run_batch(reads, &mut stats)).await?..];
                waits |= !self.object.stored().prefers_batches();
            }
            for (read, in_place) in reads.iter().zip(self.read_in_place(reads, &mut stats)) {
                let len = read.stored.end - read.stored.start;
                if in_place == Some(true) || self.run_in_parts(read, &mut stats) {
                    continue;
                }
                let memory = context.budget.lease(len + self.scratch_bytes(read)).await;
                if in_place.is_none()
                    && len <= KEPT_BYTES as u64
                    && scratch::with(|scratch| self.run_cached(read, scratch, &mut stats))?
                {
                    continue;
                }
                waits = true;
                context.quota.note_read(waits);
                let ahead = context.read_ahead(len, &self.profile).await;
                let work = self.clone();
                let read = read.clone();
                tasks.spawn(async move {
                    let _held = (memory, ahead);
                    work.run_waiting(read).await
                });
            }
            if tasks.len() > MOST_TASKS {
                tasks.drain_to(MOST_TASKS / 2).await?;
            }
        }
        if stats.reads > 0 {
            context.quota.note_read(waits);
        }
        self.object.source.counters.add(stats);
        tasks.join().await
    }

    fn pieces(&self) -> PieceRunner<'_> {
        self.executor.pieces(&self.object)
    }

    /// The most memory that it takes to decode the pieces of a read, besides their stored bytes.
    fn scratch_bytes(&self, read: &CoalescedRead) -> u64 {
        let fast = self.object.source.layout.codec.fast();
        let copies = |piece: &Piece| match (piece.kind, fast) {
            (PieceKind::Raw, _) => 0,
            (PieceKind::Chunk, None) => 3,
            (PieceKind::Chunk, Some(fast)) if fast.inner_checksum_bytes() > 0 => 2,
            (PieceKind::Chunk, Some(fast)) if fast.shuffle.is_none() && self.pieces().fits_in_place(piece) => 0,
            _ => 1,
        };
        let each = self.object.pieces[read.pieces.clone()]
            .iter()
            .map(|piece| copies(piece) * piece.decoded_bytes(&self.object.plan));
        each.max().unwrap_or(0) as u64
    }

    /// Copies uncompressed pieces from the page cache straight to their outputs. For each read it returns whether that
    /// worked, or `None` if the read is not of that kind.
    fn read_in_place(&self, reads: &[CoalescedRead], stats: &mut LocalStats) -> [Option<bool>; MOST_CACHED_READS] {
        let mut outcomes = [None; MOST_CACHED_READS];
        let mut copies = SmallVec::<[_; MOST_CACHED_READS]>::new();
        for (read, outcome) in reads.iter().zip(&mut outcomes) {
            if let [piece @ Piece { kind: PieceKind::Raw, .. }] = &self.object.pieces[read.pieces.clone()]
                // SAFETY: this runner has taken the read, and the slice ends with this call.
                && let Some(into) = unsafe { self.pieces().in_place(piece) }
            {
                copies.push(CachedRead { offset: read.stored.start, into, is_done: false });
                *outcome = Some(false);
            }
        }
        if !copies.is_empty() {
            let start = Instant::now();
            self.object.stored().read_each_cached(&mut copies);
            outcomes.iter_mut().flatten().zip(&copies).for_each(|(outcome, copy)| *outcome = copy.is_done);
            copies.retain(|copy| copy.is_done);
            let bytes: usize = copies.iter().map(|copy| copy.into.len()).sum();
            stats.count_cached_reads(copies.len(), bytes, start);
            stats.bytes_decoded += bytes as u64;
            stats.bytes_delivered += bytes as u64;
        }
        outcomes
    }

    /// Decodes a read of one large chunk while reading it from the page cache, if that is possible, and says whether it
    /// was.
    fn run_in_parts(&self, read: &CoalescedRead, stats: &mut LocalStats) -> bool {
        let [piece] = &self.object.pieces[read.pieces.clone()] else { return false };
        read.stored.end - read.stored.start > IN_PARTS_BYTES
            && scratch::with(|scratch| self.pieces().run_from_page_cache(piece, &mut scratch.decoder, stats))
    }

    /// Reads, decodes and assembles a read's pieces if the page cache holds them, and says whether it did.
    fn run_cached(
        &self,
        read: &CoalescedRead,
        Scratch { staging, decoder, assembly }: &mut Scratch,
        stats: &mut LocalStats,
    ) -> Result<bool> {
        let staging = staging.first((read.stored.end - read.stored.start) as usize)?;
        let start = Instant::now();
        if !self.object.stored().read_cached(read.stored.start, staging) {
            return Ok(false);
        }
        stats.count_cached_reads(1, staging.len(), start);
        let pieces = &self.object.pieces[read.pieces.clone()];
        self.pieces().run_each(pieces, (read.stored.start, staging), decoder, assembly, stats).map(|()| true)
    }

    /// Makes some or all of `reads` in one call of a blocking thread, decodes them, and returns how many it made.
    async fn run_batch(&self, reads: &[CoalescedRead], stats: &mut LocalStats) -> Result<usize> {
        let len = |read: &CoalescedRead| read.stored.end - read.stored.start;
        let scratch_bytes = reads.iter().map(|read| self.scratch_bytes(read)).max().unwrap_or(0);
        let _memory = self.executor.context.budget.lease(reads.iter().map(len).sum::<u64>() + scratch_bytes).await;
        let start = Instant::now();
        let ranges = reads.iter().map(|read| read.stored.clone()).collect();
        let (count, bytes) = self.object.stored().read_batch(ranges).await?;
        stats.count_batch(count, reads[..count].iter().map(len).sum::<u64>() as usize, start);
        let mut rest = &bytes[..];
        scratch::with(|Scratch { decoder, assembly, .. }| {
            reads[..count].iter().try_for_each(|read| {
                let stored = rest.split_off(..len(read) as usize).expect("the batch has room for every read");
                let pieces = &self.object.pieces[read.pieces.clone()];
                self.pieces().run_each(pieces, (read.stored.start, stored), decoder, assembly, stats)
            })
        })?;
        Ok(count)
    }

    /// Waits for a read, and then decodes and assembles its pieces. If that is much work, other threads share it.
    async fn run_waiting(self: Arc<Self>, read: CoalescedRead) -> Result<()> {
        let bytes = self.object.read(read.stored.clone()).await?;
        let pieces = &self.object.pieces[read.pieces.clone()];
        // A large Blosc frame with a checksum is read whole, but its blocks can still be decoded in parallel.
        let blocks = match pieces {
            [piece]
                if self.executor.context.decoded.is_none() && piece.decoded_bytes(&self.object.plan) > KEPT_BYTES =>
            {
                self.pieces()
                    .blocks(piece, &bytes)
                    .map_err(|error| self.object.with_location(piece.chunk as usize, error))?
            }
            _ => None,
        };
        let (pieces, start) = blocks.as_deref().map_or((pieces, read.stored.start), |blocks| (blocks, 0));
        let mut tasks = Tasks::new();
        let mut first = 0;
        let mut share = 0;
        for (number, piece) in pieces.iter().enumerate() {
            share += piece.decoded_bytes(&self.object.plan);
            if share >= if number + 1 < pieces.len() { 4 * SHARE_BYTES } else { AT_ONCE_BYTES } {
                let work = self.clone();
                let pieces = pieces[first..=number].to_vec();
                let bytes = bytes.clone();
                tasks.compute(move || work.run_read(&pieces, start, &bytes));
                (first, share) = (number + 1, 0);
            }
        }
        if first < pieces.len() {
            self.run_read(&pieces[first..], start, &bytes)?;
        }
        tasks.join().await
    }

    /// Decodes and assembles pieces from `bytes`, which were read from the offset `start` of the object.
    fn run_read(&self, pieces: &[Piece], start: u64, bytes: &Bytes) -> Result<()> {
        let mut stats = LocalStats::default();
        scratch::with(|Scratch { decoder, assembly, .. }| {
            self.pieces().run_each(pieces, (start, bytes), decoder, assembly, &mut stats)
        })?;
        self.object.source.counters.add(stats);
        Ok(())
    }
}

/// Makes a task yield once for every [`YIELD_BYTES`] of work.
#[derive(Default)]
struct YieldPoint(u64);

impl YieldPoint {
    async fn yield_if_due(&mut self, done: u64) {
        if done - self.0 >= YIELD_BYTES {
            self.0 = done;
            yield_now().await;
        }
    }
}
