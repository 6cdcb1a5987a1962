//! Spreads the pieces of a request over the threads, and overlaps reading with decoding.
//!
//! Data that the page cache holds is read by the thread that decodes it, into that thread's scratch. Anything else is
//! asked of the I/O back end, and the thread goes on to the next span; whichever thread is free when it arrives
//! decodes it.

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

/// Decoded bytes that make it worth calling on another thread.
const SHARE_BYTES: usize = 256 << 10;

/// Fewer decoded bytes than this are done by the task that read them, since they cost little more than another task.
const AT_ONCE_BYTES: usize = 64 << 10;

/// Decoded bytes after which a task lets an older job, or a waiting caller's interrupt, have its turn.
const TURN_BYTES: u64 = 2 << 20;

/// More stored bytes than this, read at once, would leave the core's cache before they are decoded.
const IN_PARTS_BYTES: u64 = 512 << 10;

/// A gather fetches this much of the placement that is this far ahead.
const GATHER_AHEAD_BYTES: usize = 1024;
const GATHER_AHEAD: usize = 2;

/// Spans of one runner whose tasks are remembered before the finished ones are cleared away.
const REMEMBERED: usize = 1024;

/// A gather's placements in shares, each with its bytes.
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
                // Samples lie far apart, where the CPU's own prefetching starts too late.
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
                writer.write(&view, placement, 0..placement.len(), &mut scratch.tiles)
            })
        })?;
        gather.counters.add(LocalStats { assemble: start.elapsed(), ..LocalStats::default() });
        Ok(())
    }

    fn pieces<'a>(&'a self, located: &'a ObjectPieces) -> PieceRunner<'a> {
        PieceRunner { context: &self.context, located, writers: &self.writers }
    }

    /// Writes what needs no reading: absent chunks, and pieces in the cache, which leave the list.
    async fn write_known(&self, located: &mut ObjectPieces) -> Result<()> {
        let mut stats = LocalStats::default();
        let mut turn = Turn::default();
        for &chunk in &located.absent {
            scratch::with(|scratch| self.pieces(located).fill(chunk, &mut scratch.tiles, &mut stats))?;
            turn.pass(stats.bytes_delivered).await;
        }
        if self.context.decoded.is_some() {
            for piece in std::mem::take(&mut located.pieces) {
                let pieces = self.pieces(located);
                let Some(decoded) = pieces.cached(&piece) else {
                    located.pieces.push(piece);
                    continue;
                };
                scratch::with(|scratch| pieces.assemble_all(&piece, &decoded, &mut scratch.tiles, &mut stats))?;
                stats.cache_hits += 1;
                turn.pass(stats.bytes_delivered).await;
            }
        }
        stats.chunks_cpu = located.pieces.chunk_by(|a, b| a.chunk == b.chunk).count() as u64;
        located.source.counters.add(stats);
        Ok(())
    }

    /// Reads, decodes and assembles all the pieces of one object.
    pub async fn run_object(self: Arc<Self>, mut located: ObjectPieces) -> Result<()> {
        self.write_known(&mut located).await?;
        if located.pieces.is_empty() {
            return Ok(());
        }
        let profile = located.source.location.store.profile();
        let spans = pieces::coalesce(&mut located.pieces, profile.coalescing);
        let bytes: usize = located.pieces.iter().map(|piece| piece.decoded_bytes(&located.plan)).sum();
        let runners = (bytes / SHARE_BYTES).min(spans.len()).min(self.context.quota.threads());
        let is_raw = located.pieces[0].kind == PieceKind::Raw;
        let is_batched = bytes <= AT_ONCE_BYTES * spans.len() && located.stored().prefers_batches();
        let stride = if is_raw || is_batched {
            (SHARE_BYTES * spans.len() / bytes.max(1)).clamp(1, MOST_CACHED_READS)
        } else {
            1
        };
        let object =
            Arc::new(ObjectWork { cpu: self, located, profile, spans, stride, is_batched, next: AtomicUsize::new(0) });
        let mut tasks = Tasks::new();
        (1..runners).for_each(|_| tasks.spawn(object.clone().run()));
        object.clone().run().await?;
        tasks.join().await?;
        object.located.stored().check_unchanged().await
    }
}

/// The spans of one object, which each of its runners takes the next of.
struct ObjectWork {
    cpu: Arc<CpuExecutor>,
    located: ObjectPieces,
    profile: Profile,
    spans: Vec<CoalescedRead>,
    /// How many spans a runner takes at a time. Uncompressed ones may then share a system call.
    stride: usize,
    /// Whether the spans of a stride are small enough to be read as one batch, and the object prefers that.
    is_batched: bool,
    next: AtomicUsize,
}

impl ObjectWork {
    async fn run(self: Arc<Self>) -> Result<()> {
        let mut tasks = Tasks::new();
        let mut stats = LocalStats::default();
        let mut turn = Turn::default();
        let context = &self.cpu.context;
        let mut waits = self.profile.high_latency;
        while let Some(spans @ [_, ..]) = self.spans.get(self.next.fetch_add(self.stride, Relaxed)..) {
            turn.pass(stats.bytes_decoded).await;
            let mut spans = &spans[..spans.len().min(self.stride)];
            if self.is_batched && self.located.stored().prefers_batches() {
                // Boxed, since the tasks that never batch would otherwise carry its size.
                spans = &spans[Box::pin(self.run_batch(spans, &mut stats)).await?..];
                waits |= !self.located.stored().prefers_batches();
            }
            for (span, in_place) in spans.iter().zip(self.read_in_place(spans, &mut stats)) {
                let len = span.stored.end - span.stored.start;
                if in_place == Some(true) || self.run_in_parts(span, &mut stats) {
                    continue;
                }
                let memory = context.budget.lease(len + self.scratch_bytes(span)).await;
                if in_place.is_none()
                    && len <= KEPT_BYTES as u64
                    && scratch::with(|scratch| self.run_cached(span, scratch, &mut stats))?
                {
                    continue;
                }
                waits = true;
                context.quota.note_read(waits);
                let ahead = context.read_ahead(len, &self.profile).await;
                let object = self.clone();
                let span = span.clone();
                tasks.spawn(async move {
                    let _held = (memory, ahead);
                    object.run_waiting(span).await
                });
            }
            if tasks.len() > REMEMBERED {
                tasks.drain_to(REMEMBERED / 2).await?;
            }
        }
        if stats.reads > 0 {
            context.quota.note_read(waits);
        }
        self.located.source.counters.add(stats);
        tasks.join().await
    }

    fn pieces(&self) -> PieceRunner<'_> {
        self.cpu.pieces(&self.located)
    }

    /// The most memory that decoding a span takes, besides its stored bytes.
    fn scratch_bytes(&self, span: &CoalescedRead) -> u64 {
        let fast = self.located.source.layout.codec.fast();
        let copies = |piece: &Piece| match (piece.kind, fast) {
            (PieceKind::Raw, _) => 0,
            (PieceKind::Chunk, None) => 3,
            (PieceKind::Chunk, Some(fast)) if fast.inner_checksum_bytes() > 0 => 2,
            (PieceKind::Chunk, Some(fast)) if fast.shuffle.is_none() && self.pieces().fits_in_place(piece) => 0,
            _ => 1,
        };
        let each = self.located.pieces[span.pieces.clone()]
            .iter()
            .map(|piece| copies(piece) * piece.decoded_bytes(&self.located.plan));
        each.max().unwrap_or(0) as u64
    }

    /// For each span that can go from the page cache straight to its output, whether it did.
    fn read_in_place(&self, spans: &[CoalescedRead], stats: &mut LocalStats) -> [Option<bool>; MOST_CACHED_READS] {
        let mut outcomes = [None; MOST_CACHED_READS];
        let mut reads = SmallVec::<[_; MOST_CACHED_READS]>::new();
        for (span, outcome) in spans.iter().zip(&mut outcomes) {
            if let [piece @ Piece { kind: PieceKind::Raw, .. }] = &self.located.pieces[span.pieces.clone()]
                // SAFETY: this runner has taken the span, and the slice ends with this call.
                && let Some(into) = unsafe { self.pieces().in_place(piece) }
            {
                reads.push(CachedRead { offset: span.stored.start, into, is_done: false });
                *outcome = Some(false);
            }
        }
        if !reads.is_empty() {
            let start = Instant::now();
            self.located.stored().read_each_cached(&mut reads);
            outcomes.iter_mut().flatten().zip(&reads).for_each(|(outcome, read)| *outcome = read.is_done);
            reads.retain(|read| read.is_done);
            let bytes: usize = reads.iter().map(|read| read.into.len()).sum();
            stats.count_cached_reads(reads.len(), bytes, start);
            stats.bytes_decoded += bytes as u64;
            stats.bytes_delivered += bytes as u64;
        }
        outcomes
    }

    /// Does a span that is one large chunk if it can be read as it is decoded, and says whether it did.
    fn run_in_parts(&self, span: &CoalescedRead, stats: &mut LocalStats) -> bool {
        let [piece] = &self.located.pieces[span.pieces.clone()] else { return false };
        span.stored.end - span.stored.start > IN_PARTS_BYTES
            && scratch::with(|scratch| self.pieces().run_from_page_cache(piece, &mut scratch.decoder, stats))
    }

    /// Does the span if the page cache holds it, and says whether it did.
    fn run_cached(
        &self,
        span: &CoalescedRead,
        Scratch { staging, decoder, tiles }: &mut Scratch,
        stats: &mut LocalStats,
    ) -> Result<bool> {
        let staging = staging.first((span.stored.end - span.stored.start) as usize)?;
        let start = Instant::now();
        if !self.located.stored().read_cached(span.stored.start, staging) {
            return Ok(false);
        }
        stats.count_cached_reads(1, staging.len(), start);
        let pieces = &self.located.pieces[span.pieces.clone()];
        self.pieces().run_each(pieces, (span.stored.start, staging), decoder, tiles, stats).map(|()| true)
    }

    /// Reads the first few of `spans`, or all, in one call of a blocking thread. Decodes those, and returns how many.
    async fn run_batch(&self, spans: &[CoalescedRead], stats: &mut LocalStats) -> Result<usize> {
        let len = |span: &CoalescedRead| span.stored.end - span.stored.start;
        let scratch_bytes = spans.iter().map(|span| self.scratch_bytes(span)).max().unwrap_or(0);
        let _memory = self.cpu.context.budget.lease(spans.iter().map(len).sum::<u64>() + scratch_bytes).await;
        let start = Instant::now();
        let ranges = spans.iter().map(|span| span.stored.clone()).collect();
        let (count, bytes) = self.located.stored().read_batch(ranges).await?;
        stats.count_batch(count, spans[..count].iter().map(len).sum::<u64>() as usize, start);
        let mut rest = &bytes[..];
        scratch::with(|Scratch { decoder, tiles, .. }| {
            spans[..count].iter().try_for_each(|span| {
                let stored = rest.split_off(..len(span) as usize).expect("the batch has room for every span");
                let pieces = &self.located.pieces[span.pieces.clone()];
                self.pieces().run_each(pieces, (span.stored.start, stored), decoder, tiles, stats)
            })
        })?;
        Ok(count)
    }

    /// Does a span, however long it takes to arrive. One that holds much work is shared among the threads.
    async fn run_waiting(self: Arc<Self>, span: CoalescedRead) -> Result<()> {
        let bytes = self.located.read(span.stored.clone()).await?;
        let pieces = &self.located.pieces[span.pieces.clone()];
        // A large Blosc frame is read whole where it has a checksum, and its blocks still decode alone.
        let blocks = match pieces {
            [piece] if self.cpu.context.decoded.is_none() && piece.decoded_bytes(&self.located.plan) > KEPT_BYTES => {
                self.pieces()
                    .blocks(piece, &bytes)
                    .map_err(|error| self.located.with_location(piece.chunk as usize, error))?
            }
            _ => None,
        };
        let (pieces, start) = blocks.as_deref().map_or((pieces, span.stored.start), |blocks| (blocks, 0));
        let mut tasks = Tasks::new();
        let mut first = 0;
        let mut share = 0;
        for (number, piece) in pieces.iter().enumerate() {
            share += piece.decoded_bytes(&self.located.plan);
            if share >= if number + 1 < pieces.len() { 4 * SHARE_BYTES } else { AT_ONCE_BYTES } {
                let object = self.clone();
                let pieces = pieces[first..=number].to_vec();
                let bytes = bytes.clone();
                tasks.compute(move || object.run_read(&pieces, start, &bytes));
                (first, share) = (number + 1, 0);
            }
        }
        if first < pieces.len() {
            self.run_read(&pieces[first..], start, &bytes)?;
        }
        tasks.join().await
    }

    /// Does pieces whose `bytes`, from `start` on, have been read.
    fn run_read(&self, pieces: &[Piece], start: u64, bytes: &Bytes) -> Result<()> {
        let mut stats = LocalStats::default();
        scratch::with(|Scratch { decoder, tiles, .. }| {
            self.pieces().run_each(pieces, (start, bytes), decoder, tiles, &mut stats)
        })?;
        self.located.source.counters.add(stats);
        Ok(())
    }
}

/// Yields once for every [`TURN_BYTES`] of work.
#[derive(Default)]
struct Turn(u64);

impl Turn {
    async fn pass(&mut self, done: u64) {
        if done - self.0 >= TURN_BYTES {
            self.0 = done;
            yield_now().await;
        }
    }
}
