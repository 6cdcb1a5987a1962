//! A wave is a set of pieces that share one slab, one stream and one set of kernel launches.
//!
//! Incoming bytes fill the slab from its start, and the bytes that the GPU decodes fill it from its end. Tables and
//! scratch take the middle. Only incoming bytes have pinned staging, which is taken from the pool a few megabytes at a
//! time.

use std::{ops::Range, sync::Arc, time::Instant};

use async_task::Task;

use super::{
    contents::{SlabContent, StagedPiece, WaveInput, WaveItem, WaveResources},
    decode::Timing,
    launch::{Launched, launch},
    request_state::RequestState,
    sizes::FIXED_TABLES,
    slab::{Slab, Staging, Upload},
    slab_read::UPLOAD_GAP,
    tables::SCRATCH_ALIGNMENT,
};
use crate::{
    cpu,
    cuda::GuardedStream,
    error::{Result, error},
    fetch::LocalStats,
    plan::merged,
    runtime::{
        Tasks, blocking, named_wait, spawn,
        trace::{self, Track},
    },
};

/// The size of a staging buffer that short reads share. Pinning more at once would stall other threads' CUDA calls for
/// longer.
const STAGING_BYTES: usize = 4 << 20;

/// The bytes of a slab that a batch of pieces takes.
#[derive(Debug, Clone, Copy, Default)]
pub struct SlabNeed {
    /// The bytes that are uploaded from the host or read by cuFile.
    pub incoming: usize,
    /// The bytes that the GPU's decoders write.
    pub decoded: usize,
    /// An estimate of the tables and the scratch.
    pub tables: usize,
}

impl SlabNeed {
    pub fn total(self) -> usize {
        self.incoming + self.decoded + self.tables
    }
}

/// A wave that is being filled.
pub struct Wave {
    queue: Arc<GuardedStream<WaveResources>>,
    /// The part of the slab that lies between the incoming and the decoded bytes.
    free: Range<usize>,
    /// The bytes of `free` that are reserved for tables and scratch, or that stand for host memory with no copy in the
    /// slab.
    set_aside: usize,
    /// The staging that the next short reads go into.
    staging: Option<Arc<Staging>>,
    /// The items that need no reading.
    known: WaveInput,
    reads: Vec<Task<Result<WaveInput>>>,
}

impl Wave {
    /// Makes an empty wave with a stream of its own. This may block.
    pub fn new(state: Arc<RequestState>, slab: Slab) -> Result<Self> {
        Ok(Self {
            free: 0..slab.len(),
            queue: Arc::new(GuardedStream::new(state.gpu.context, WaveResources::new(state, slab))?),
            set_aside: FIXED_TABLES,
            staging: None,
            known: WaveInput::default(),
            reads: Vec::new(),
        })
    }

    pub fn queue(&self) -> &Arc<GuardedStream<WaveResources>> {
        &self.queue
    }

    /// The largest [`SlabNeed::total`] that still fits, if the incoming bytes start at a multiple of `alignment`.
    pub fn room(&self, alignment: usize) -> usize {
        self.free
            .end
            .saturating_sub(self.set_aside + self.free.start.next_multiple_of(alignment) + 2 * SCRATCH_ALIGNMENT)
    }

    /// Reserves a need for which there is [`Self::room`]. It returns the ranges for the incoming and for the decoded
    /// bytes.
    pub fn reserve(&mut self, need: SlabNeed, alignment: usize) -> [Range<usize>; 2] {
        let start = self.free.start.next_multiple_of(alignment);
        let incoming = start..(start + need.incoming).next_multiple_of(SCRATCH_ALIGNMENT);
        let decoded = self.free.end - need.decoded.next_multiple_of(SCRATCH_ALIGNMENT)..self.free.end;
        self.free = incoming.end..decoded.start;
        self.set_aside += need.tables;
        [incoming, decoded]
    }

    /// Finds or allocates pinned staging for the room that was reserved last.
    pub async fn staging_for(&mut self, room: &Range<usize>) -> Result<Arc<Staging>> {
        let unused = self.staging.as_ref().map_or(0, |staging| staging.covers().end.saturating_sub(room.start));
        if let Some(staging) = self.staging.as_ref().filter(|_| unused >= room.len()) {
            return Ok(staging.clone());
        }
        self.set_aside += unused;
        // In a large slab, a long read gets staging of its own size, and so does a read that takes the last of the
        // room.
        let slab_len = self.queue.slab.len();
        let is_shared =
            slab_len <= STAGING_BYTES || (room.len() < STAGING_BYTES / 4 && self.room(1) >= STAGING_BYTES / 2);
        let staging = self.queue.stage(room.clone(), if is_shared { STAGING_BYTES.min(slab_len) } else { 0 });
        let staging = named_wait(&self.queue.state.name, "", "pinned memory", staging).await?;
        Ok(self.staging.insert(staging).clone())
    }

    /// Adds an item that needs no reading. The wave must have room for its `tables`.
    pub fn add(&mut self, item: WaveItem, tables: usize) {
        self.reserve(SlabNeed { tables, ..SlabNeed::default() }, 1);
        self.known.items.push(item);
    }

    /// Starts a read into room that has been reserved.
    pub fn start(&mut self, read: impl Future<Output = Result<WaveInput>> + Send + 'static) {
        self.reads.push(spawn(read));
    }

    /// Waits for the reads, launches the kernels, and waits for those. Pieces that the GPU refuses are decoded on the
    /// CPU, and assembled by a second launch.
    pub async fn run(self) -> Result<()> {
        let Self { queue, free, known: mut input, reads, .. } = self;
        for read in reads {
            let WaveInput { items, uploads } = read.await?;
            input.items.extend(items);
            input.uploads.extend(uploads);
        }
        let queue = Arc::into_inner(queue).ok_or_else(|| error!(Internal, "a read outlived its wave"))?;
        let state = queue.state.clone();
        state.count(LocalStats { waves: 1, ..LocalStats::default() });
        let (queue, refused, timings) = launch_and_wait(queue, input, free.clone()).await?;
        let start = Instant::now();
        if !refused.is_empty() {
            let (queue, redone) = decode_refused_on_cpu(queue, refused).await?;
            if let Some(StagedPiece { object, piece, .. }) = launch_and_wait(queue, redone, free).await?.1.first() {
                return Err(object.with_location(piece.chunk as usize, error!(Internal, "the GPU refused it decoded")));
            }
        }
        // The time that the CPU spent on refused pieces counts against the decoder, which spent almost none on them.
        let redoing = start.elapsed();
        for timing in timings {
            let elapsed = timing.elapsed().map_err(|error| state.with_location(error))?;
            state.count(LocalStats { gpu_decode: elapsed, ..LocalStats::default() });
            let mut arrays: Vec<_> =
                state.routes.values().filter(|route| route.decoder == Some(timing.decoder)).collect();
            // Joined stores share their rates.
            arrays.sort_unstable_by_key(|route| Arc::as_ptr(&route.rates));
            arrays.dedup_by_key(|route| Arc::as_ptr(&route.rates));
            arrays.iter().for_each(|route| route.rates.add_gpu(timing.decoder, timing.load, elapsed + redoing));
        }
        Ok(())
    }
}

/// Runs `work` on a blocking thread, and then waits until the GPU has done all that it queued.
async fn queue_and_wait<T: Send + 'static>(
    queue: GuardedStream<WaveResources>,
    work: impl FnOnce(&GuardedStream<WaveResources>) -> Result<T> + Send + 'static,
) -> Result<(GuardedStream<WaveResources>, T)> {
    let state = queue.state.clone();
    let run = async move {
        let (queue, result) = blocking(move || work(&queue).map(|result| (queue, result))).await??;
        Ok((queue.finish().await?, result))
    };
    named_wait(&state.name, "", "the GPU", run).await.map_err(|error| state.with_location(error))
}

/// Launches the decoding and assembly of `input`, and waits for it. It returns the pieces that the GPU refused, and how
/// long each decoder took.
async fn launch_and_wait(
    queue: GuardedStream<WaveResources>,
    input: WaveInput,
    free: Range<usize>,
) -> Result<(GuardedStream<WaveResources>, Vec<StagedPiece>, Vec<Timing>)> {
    let WaveInput { items, uploads } = input;
    let work = move |queue: &GuardedStream<WaveResources>| {
        launch(queue, &items, &Upload::joined(uploads, 0), free).map(|launched| (items, launched))
    };
    let start = Instant::now();
    let (queue, (items, mut launched)): (_, (_, Launched)) = queue_and_wait(queue, work).await?;
    trace::record("GPU wave", Track::Overlapping, start, 0);
    let mut refused = Vec::new();
    for (number, (item, mut stats)) in items.into_iter().zip(std::mem::take(&mut launched.item_stats)).enumerate() {
        // SAFETY: the queue is done.
        let status = unsafe { launched.status(number) };
        let (object, chunk) = match item {
            WaveItem::Piece(staged) if let Some(reason) = status.refusal() => {
                let bytes_refused = staged.decoded_room().len() as u64;
                staged.object.source.counters.add(LocalStats {
                    pieces_refused: 1,
                    bytes_refused,
                    ..LocalStats::default()
                });
                staged.object.source.counters.set_gpu_refusal(reason);
                refused.push(staged);
                continue;
            }
            WaveItem::Piece(StagedPiece { object, piece, by_gpu, counts, .. }) => {
                *(if by_gpu { &mut stats.chunks_gpu } else { &mut stats.chunks_cpu }) = counts.into();
                (object, piece.chunk as usize)
            }
            WaveItem::Absent { object, chunk } => (object, chunk),
            WaveItem::Gather { .. } if status.has_time_out_of_range() => return Err(cpu::convert::time_out_of_range()),
            WaveItem::Gather { .. } => continue,
        };
        if status.has_time_out_of_range() {
            return Err(object.with_location(chunk, cpu::convert::time_out_of_range()));
        }
        object.source.counters.add(stats);
    }
    Ok((queue, refused, launched.timings))
}

/// Allocates staging for `parts` of a wave's slab. Parts that lie close together share a buffer.
async fn stage_all(queue: &GuardedStream<WaveResources>, parts: Vec<Range<usize>>) -> Result<Vec<Arc<Staging>>> {
    let mut all = Vec::new();
    for part in merged(parts, UPLOAD_GAP) {
        all.push(queue.stage(part, 0).await?);
    }
    Ok(all)
}

/// The buffer from [`stage_all`] that covers one of its parts.
fn covering(all: &[Arc<Staging>], part: &Range<usize>) -> Arc<Staging> {
    all[all.partition_point(|staging| staging.covers().start <= part.start) - 1].clone()
}

/// Decodes refused pieces on the CPU, which gives their values or the exact error. Stored bytes that only the device
/// has are downloaded first.
async fn decode_refused_on_cpu(
    mut queue: GuardedStream<WaveResources>,
    pieces: Vec<StagedPiece>,
) -> Result<(GuardedStream<WaveResources>, WaveInput)> {
    let only_on_device = |staged: &StagedPiece| match &staged.content {
        SlabContent::Stored(stored, None) => Some(stored.clone()),
        _ => None,
    };
    let on_device: Vec<Range<usize>> = pieces.iter().filter_map(only_on_device).collect();
    let downloaded = stage_all(&queue, on_device.clone()).await?;
    if !on_device.is_empty() {
        let downloaded = downloaded.clone();
        let download = move |queue: &GuardedStream<WaveResources>| {
            // SAFETY: the queue keeps the staging, which is new.
            let one = |part: Range<usize>| unsafe {
                covering(&downloaded, &part).download(part.clone(), part.start, queue.stream())
            };
            on_device.into_iter().try_for_each(one)
        };
        queue = queue_and_wait(queue, download).await?.0;
    }
    let rooms = stage_all(&queue, pieces.iter().map(StagedPiece::decoded_room).collect()).await?;
    let mut tasks = Tasks::new();
    let mut input = WaveInput::default();
    for mut staged in pieces {
        let SlabContent::Stored(stored, source) = std::mem::replace(&mut staged.content, SlabContent::Decoded) else {
            return Err(error!(Internal, "the GPU refused a piece that the CPU had decoded"));
        };
        let source = source.unwrap_or_else(|| covering(&downloaded, &stored));
        let staging = covering(&rooms, &staged.decoded_room());
        staged.by_gpu = false;
        input.uploads.push(Upload { staging: staging.clone(), part: staged.needed() });
        input.items.push(WaveItem::Piece(staged.clone()));
        let state = queue.state.clone();
        tasks.spawn(async move {
            // SAFETY: the queue is idle, and each piece has decoded bytes of its own.
            unsafe { staged.decode_on_cpu(&state, source.region(stored).bytes(), &staging, None) }
        });
    }
    tasks.join().await?;
    Ok((queue, input))
}
