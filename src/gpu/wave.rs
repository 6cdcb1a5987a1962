//! A wave: the pieces that share one slab, one stream and one set of launches.
//!
//! What the host brings in fills the slab from below, and what the GPU decodes fills it from above; tables and scratch
//! take the middle. Only what is brought in has pinned staging, which is taken from the pool a few megabytes at a time.

use std::{ops::Range, sync::Arc, time::Instant};

use async_task::Task;

use super::{
    contents::{Filled, Holds, Item, StagedPiece, WaveResources},
    decode::Timing,
    fill::UPLOAD_GAP,
    launch::{Launched, launch},
    shared::Shared,
    sizes::FIXED_TABLES,
    slab::{Slab, Staging, Upload},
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

/// The size of the staging that short reads share. Pinning more at once would stall other threads' CUDA calls longer.
const STAGING_BYTES: usize = 4 << 20;

/// Bytes of a slab that something takes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Need {
    /// What comes from the host or from cuFile.
    pub brought: usize,
    /// What the GPU decodes to.
    pub decoded: usize,
    /// An estimate, with scratch.
    pub tables: usize,
}

impl Need {
    pub fn total(self) -> usize {
        self.brought + self.decoded + self.tables
    }
}

/// A wave that is being filled.
pub struct Wave {
    queue: Arc<GuardedStream<WaveResources>>,
    free: Range<usize>,
    /// Bytes of `free` that are set aside: for tables and scratch, and for host memory that has no twin in the slab.
    set_aside: usize,
    /// The staging that the next short reads go into.
    staging: Option<Arc<Staging>>,
    known: Filled,
    reads: Vec<Task<Result<Filled>>>,
}

impl Wave {
    /// It may block.
    pub fn new(shared: Arc<Shared>, slab: Slab) -> Result<Self> {
        Ok(Self {
            free: 0..slab.len(),
            queue: Arc::new(GuardedStream::new(shared.gpu.context, WaveResources::new(shared, slab))?),
            set_aside: FIXED_TABLES,
            staging: None,
            known: Filled::default(),
            reads: Vec::new(),
        })
    }

    pub fn queue(&self) -> &Arc<GuardedStream<WaveResources>> {
        &self.queue
    }

    /// The most that a [`Need`] may total, where what is brought in starts at a multiple of `alignment`.
    pub fn room(&self, alignment: usize) -> usize {
        self.free
            .end
            .saturating_sub(self.set_aside + self.free.start.next_multiple_of(alignment) + 2 * SCRATCH_ALIGNMENT)
    }

    /// Takes what there is [`Self::room`] for, and gives the places of what is brought in and of what is decoded.
    pub fn reserve(&mut self, need: Need, alignment: usize) -> [Range<usize>; 2] {
        let start = self.free.start.next_multiple_of(alignment);
        let brought = start..(start + need.brought).next_multiple_of(SCRATCH_ALIGNMENT);
        let decoded = self.free.end - need.decoded.next_multiple_of(SCRATCH_ALIGNMENT)..self.free.end;
        self.free = brought.end..decoded.start;
        self.set_aside += need.tables;
        [brought, decoded]
    }

    /// Staging for the room that was reserved last.
    pub async fn staging_for(&mut self, room: &Range<usize>) -> Result<Arc<Staging>> {
        let unused = self.staging.as_ref().map_or(0, |staging| staging.covers().end.saturating_sub(room.start));
        if let Some(staging) = self.staging.as_ref().filter(|_| unused >= room.len()) {
            return Ok(staging.clone());
        }
        self.set_aside += unused;
        // In a large slab a long read gets staging of its own size, and so does the last of the room.
        let slab_len = self.queue.slab.len();
        let is_shared =
            slab_len <= STAGING_BYTES || (room.len() < STAGING_BYTES / 4 && self.room(1) >= STAGING_BYTES / 2);
        let staging = self.queue.stage(room.clone(), if is_shared { STAGING_BYTES.min(slab_len) } else { 0 });
        let staging = named_wait(&self.queue.shared.name, "", "pinned memory", staging).await?;
        Ok(self.staging.insert(staging).clone())
    }

    /// Adds an item that needs no reading. The wave must have room for its `tables`.
    pub fn add(&mut self, item: Item, tables: usize) {
        self.reserve(Need { tables, ..Need::default() }, 1);
        self.known.items.push(item);
    }

    /// Starts a read into room that has been reserved.
    pub fn start(&mut self, read: impl Future<Output = Result<Filled>> + Send + 'static) {
        self.reads.push(spawn(read));
    }

    /// Waits for the reads, and then decodes and places everything.
    pub async fn run(self) -> Result<()> {
        let Self { queue, free, known: mut filled, reads, .. } = self;
        for read in reads {
            let Filled { items, uploads } = read.await?;
            filled.items.extend(items);
            filled.uploads.extend(uploads);
        }
        let queue = Arc::into_inner(queue).ok_or_else(|| error!(Internal, "a read outlived its wave"))?;
        let shared = queue.shared.clone();
        shared.count(LocalStats { waves: 1, ..LocalStats::default() });
        let (queue, refused, timings) = pass(queue, filled, free.clone()).await?;
        let start = Instant::now();
        if !refused.is_empty() {
            let (queue, redone) = redo(queue, refused).await?;
            if let Some(StagedPiece { object, piece, .. }) = pass(queue, redone, free).await?.1.first() {
                return Err(object.with_location(piece.chunk as usize, error!(Internal, "the GPU refused it decoded")));
            }
        }
        // What the CPU had to do again counts against the decoder, which spent next to no time on it.
        let redoing = start.elapsed();
        for timing in timings {
            let elapsed = timing.elapsed().map_err(|error| shared.with_location(error))?;
            shared.count(LocalStats { gpu_decode: elapsed, ..LocalStats::default() });
            let mut arrays: Vec<_> = shared.ways.values().filter(|way| way.decoder == Some(timing.decoder)).collect();
            // Joined stores share their rates.
            arrays.sort_unstable_by_key(|way| Arc::as_ptr(&way.rates));
            arrays.dedup_by_key(|way| Arc::as_ptr(&way.rates));
            arrays.iter().for_each(|way| way.rates.add_gpu(timing.decoder, timing.load, elapsed + redoing));
        }
        Ok(())
    }
}

/// Runs `work`, which queues something and may block, and waits until the queue has done it.
async fn run_queued<T: Send + 'static>(
    queue: GuardedStream<WaveResources>,
    work: impl FnOnce(&GuardedStream<WaveResources>) -> Result<T> + Send + 'static,
) -> Result<(GuardedStream<WaveResources>, T)> {
    let shared = queue.shared.clone();
    let run = async move {
        let (queue, result) = blocking(move || work(&queue).map(|result| (queue, result))).await??;
        Ok((queue.finish().await?, result))
    };
    named_wait(&shared.name, "", "the GPU", run).await.map_err(|error| shared.with_location(error))
}

/// Decodes and places what the GPU can, and gives the rest, and how long each decoder took.
async fn pass(
    queue: GuardedStream<WaveResources>,
    filled: Filled,
    free: Range<usize>,
) -> Result<(GuardedStream<WaveResources>, Vec<StagedPiece>, Vec<Timing>)> {
    let Filled { items, uploads } = filled;
    let work = move |queue: &GuardedStream<WaveResources>| {
        launch(queue, &items, &Upload::joined(uploads, 0), free).map(|launched| (items, launched))
    };
    let start = Instant::now();
    let (queue, (items, mut launched)): (_, (_, Launched)) = run_queued(queue, work).await?;
    trace::record("GPU wave", Track::Overlapping, start, 0);
    let mut refused = Vec::new();
    for (number, (item, mut tally)) in items.into_iter().zip(std::mem::take(&mut launched.tallies)).enumerate() {
        // SAFETY: the queue is done.
        let status = unsafe { launched.status(number) };
        let (object, chunk) = match item {
            Item::Piece(staged) if let Some(reason) = status.refusal() => {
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
            Item::Piece(StagedPiece { object, piece, by_gpu, counts, .. }) => {
                *(if by_gpu { &mut tally.chunks_gpu } else { &mut tally.chunks_cpu }) = counts.into();
                (object, piece.chunk as usize)
            }
            Item::Absent { object, chunk } => (object, chunk),
            Item::Gather { .. } if status.has_time_out_of_range() => return Err(cpu::convert::time_out_of_range()),
            Item::Gather { .. } => continue,
        };
        if status.has_time_out_of_range() {
            return Err(object.with_location(chunk, cpu::convert::time_out_of_range()));
        }
        object.source.counters.add(tally);
    }
    Ok((queue, refused, launched.timings))
}

/// Staging for `parts` of a wave's slab, in which near ones share a buffer.
async fn stage_all(queue: &GuardedStream<WaveResources>, parts: Vec<Range<usize>>) -> Result<Vec<Arc<Staging>>> {
    let mut all = Vec::new();
    for part in merged(parts, UPLOAD_GAP) {
        all.push(queue.stage(part, 0).await?);
    }
    Ok(all)
}

/// Which of the results of [`stage_all`] covers one of its parts.
fn covering(all: &[Arc<Staging>], part: &Range<usize>) -> Arc<Staging> {
    all[all.partition_point(|staging| staging.covers().start <= part.start) - 1].clone()
}

/// Decodes refused pieces on the CPU, which finds their values or says exactly what is wrong.
async fn redo(
    mut queue: GuardedStream<WaveResources>,
    pieces: Vec<StagedPiece>,
) -> Result<(GuardedStream<WaveResources>, Filled)> {
    let only_on_device = |staged: &StagedPiece| match &staged.holds {
        Holds::Stored(stored, None) => Some(stored.clone()),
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
        queue = run_queued(queue, download).await?.0;
    }
    let rooms = stage_all(&queue, pieces.iter().map(StagedPiece::decoded_room).collect()).await?;
    let mut tasks = Tasks::new();
    let mut filled = Filled::default();
    for mut staged in pieces {
        let Holds::Stored(stored, source) = std::mem::replace(&mut staged.holds, Holds::Decoded) else {
            return Err(error!(Internal, "the GPU refused a piece that the CPU had decoded"));
        };
        let source = source.unwrap_or_else(|| covering(&downloaded, &stored));
        let staging = covering(&rooms, &staged.decoded_room());
        staged.by_gpu = false;
        filled.uploads.push(Upload { staging: staging.clone(), part: staged.needed() });
        filled.items.push(Item::Piece(staged.clone()));
        let shared = queue.shared.clone();
        tasks.spawn(async move {
            // SAFETY: the queue is idle, and each piece has decoded bytes of its own.
            unsafe { staged.decode_on_cpu(&shared, source.region(stored).bytes(), &staging, None) }
        });
    }
    tasks.join().await?;
    Ok((queue, filled))
}
