//! A wave: the pieces that share one slab, one stream and one set of launches.
//!
//! Stored bytes fill the slab from below and decoded bytes from above; tables and nvCOMP's scratch take the middle.
//! Each piece has its two places on both sides of the slab. So whichever processor decodes it, and even if the CPU
//! must redo what the GPU refused, it needs no more memory.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Instant,
};

use async_task::Task;

use super::{
    contents::{Held, Holds, Item, Part},
    launch::{Launched, launch},
    shared::Shared,
    slab::Slab,
    tables::SCRATCH_ALIGNMENT,
};
use crate::{
    cpu,
    cuda::Queue,
    error::{Result, error},
    fetch::Tally,
    runtime::{
        Tasks, blocking, spawn,
        trace::{self, Track},
        watch,
    },
};

/// What a read leaves for its wave to do.
#[derive(Default)]
pub struct Filled {
    pub items: Vec<Item>,
    /// Parts of the slab that are too small for an upload of their own.
    pub uploads: Vec<Range<usize>>,
}

/// Bytes of a slab that something takes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Need {
    pub stored: usize,
    pub decoded: usize,
    /// An estimate.
    pub tables: usize,
}

impl Need {
    pub fn total(self) -> usize {
        self.stored + self.decoded + self.tables
    }
}

/// A wave that is being filled.
pub struct Wave {
    queue: Arc<Queue<Held>>,
    free: Range<usize>,
    /// Bytes of `free` that are set aside for tables.
    tables: usize,
    known: Filled,
    reads: Vec<Task<Result<Filled>>>,
}

impl Wave {
    /// Tables that every wave has, however few its pieces.
    pub const FIXED_TABLES: usize = 8 << 10;

    /// It may block.
    pub fn new(shared: Arc<Shared>, slab: Slab) -> Result<Self> {
        let (context, free) = (shared.gpu.context, 0..slab.len());
        let queue = Queue::new(
            context,
            Held { shared, slab: Arc::new(slab), overflow: Mutex::default(), writes: Mutex::default() },
        )?;
        Ok(Self {
            queue: Arc::new(queue),
            free,
            tables: Self::FIXED_TABLES,
            known: Filled::default(),
            reads: Vec::new(),
        })
    }

    pub fn queue(&self) -> &Arc<Queue<Held>> {
        &self.queue
    }

    /// The most that a [`Need`] may total, where its stored bytes start at a multiple of `alignment`.
    pub fn room(&self, alignment: usize) -> usize {
        (self.free.end - self.tables)
            .saturating_sub(self.free.start.next_multiple_of(alignment) + 2 * SCRATCH_ALIGNMENT)
    }

    /// Takes what there is [`Self::room`] for, and gives the places of the stored and of the decoded bytes.
    pub fn reserve(&mut self, need: Need, alignment: usize) -> [Range<usize>; 2] {
        let start = self.free.start.next_multiple_of(alignment);
        let stored = start..(start + need.stored).next_multiple_of(SCRATCH_ALIGNMENT);
        let decoded = self.free.end - need.decoded.next_multiple_of(SCRATCH_ALIGNMENT)..self.free.end;
        (self.free, self.tables) = (stored.end..decoded.start, self.tables + need.tables);
        [stored, decoded]
    }

    /// Adds something that needs no reading.
    pub fn add(&mut self, item: Item) {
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
        queue.shared.count(Tally { waves: 1, ..Tally::default() });
        let (queue, refused) = pass(queue, filled, free.clone()).await?;
        if refused.is_empty() {
            return Ok(());
        }
        let (queue, redone) = redo(queue, refused).await?;
        match pass(queue, redone, free).await?.1.first() {
            Some(part) => {
                Err(part.object.blame(part.piece.chunk as usize, error!(Internal, "the GPU refused it decoded")))
            }
            None => Ok(()),
        }
    }
}

/// Runs `work`, which queues something and may block, and waits until the queue has done it.
async fn run_queued<T: Send + 'static>(
    queue: Queue<Held>,
    work: impl FnOnce(&Queue<Held>) -> Result<T> + Send + 'static,
) -> Result<(Queue<Held>, T)> {
    let shared = queue.shared.clone();
    let run = async move {
        let (queue, result) = blocking(move || work(&queue).map(|result| (queue, result))).await??;
        Ok((queue.finish().await?, result))
    };
    watch(&shared.name, "", "the GPU", run).await.map_err(|error| shared.blame(error))
}

/// Decodes and places what the GPU can, and gives the rest.
async fn pass(queue: Queue<Held>, filled: Filled, free: Range<usize>) -> Result<(Queue<Held>, Vec<Part>)> {
    let Filled { items, uploads } = filled;
    let work =
        move |queue: &Queue<Held>| launch(queue, &items, merged(uploads, 0), free).map(|launched| (items, launched));
    let start = Instant::now();
    let (queue, (items, mut launched)): (_, (_, Launched)) = run_queued(queue, work).await?;
    trace::record("GPU wave", Track::Overlapping, start, 0);
    let (shared, mut refused) = (&queue.shared, Vec::new());
    for (number, (item, mut tally)) in items.into_iter().zip(std::mem::take(&mut launched.tallies)).enumerate() {
        // SAFETY: the queue is done.
        let verdict = unsafe { launched.verdict(number) };
        let (object, chunk) = match item {
            Item::Piece(part) if !verdict.is_placed() => {
                refused.push(part);
                continue;
            }
            Item::Piece(Part { object, piece, by_gpu, counts, .. }) => {
                *(if by_gpu { &mut tally.chunks_gpu } else { &mut tally.chunks_cpu }) = counts.into();
                (object, piece.chunk as usize)
            }
            Item::Absent { object, chunk } => (object, chunk),
            Item::Gather { .. } if verdict.has_time_out_of_range() => return Err(cpu::convert::time_out_of_range()),
            Item::Gather { .. } => continue,
        };
        if verdict.has_time_out_of_range() {
            return Err(object.blame(chunk, cpu::convert::time_out_of_range()));
        }
        object.source.counters.add(tally);
    }
    for timing in &launched.timings {
        let elapsed = timing.elapsed()?;
        shared.count(Tally { gpu_decode: elapsed, ..Tally::default() });
        // A refused stream takes no time, and would flatter its decoder.
        if refused.is_empty() {
            shared.gpu.rates.add_gpu(timing.decoder, timing.load, elapsed);
        }
    }
    Ok((queue, refused))
}

/// Decodes refused pieces on the CPU, which finds their values or says exactly what is wrong.
async fn redo(mut queue: Queue<Held>, parts: Vec<Part>) -> Result<(Queue<Held>, Filled)> {
    let on_device = parts.iter().filter(|part| part.holds == Holds::StoredOnDevice);
    let on_device = merged(on_device.map(|part| part.stored.clone()).collect(), 0);
    if !on_device.is_empty() {
        let download = move |queue: &Queue<Held>| {
            // SAFETY: the queue keeps the slab, and nothing else uses the pinned side of these bytes.
            on_device
                .into_iter()
                .try_for_each(|part| unsafe { queue.slab.download(part.clone(), part.start, queue.stream()) })
        };
        queue = run_queued(queue, download).await?.0;
    }
    let (mut tasks, mut filled) = (Tasks::new(), Filled::default());
    for mut part in parts {
        part.object.source.counters.add(Tally { pieces_refused: 1, ..Tally::default() });
        let (own, shared, slab) = (part.clone(), queue.shared.clone(), queue.slab.clone());
        // SAFETY: the queue is idle, and each piece has decoded bytes of its own.
        tasks.spawn(async move { unsafe { own.decode_on_cpu(&shared, &slab, None) } });
        (part.holds, part.by_gpu) = (Holds::Decoded, false);
        filled.uploads.push(part.needed());
        filled.items.push(Item::Piece(part));
    }
    tasks.join().await?;
    Ok((queue, filled))
}

/// Sorts ranges, and joins those that are at most `gap` apart.
pub fn merged(mut ranges: Vec<Range<usize>>, gap: usize) -> Vec<Range<usize>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let joins = next.start <= last.end + gap;
        last.end = if joins { last.end.max(next.end) } else { last.end };
        joins
    });
    ranges
}
