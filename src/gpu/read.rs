//! Reads a batch of ranges of one object into host memory.

use std::{ops::Range, sync::Arc, time::Instant};

use futures_util::future::try_join_all;

use crate::{
    error::Result,
    fetch::{LocalStats, ObjectPieces, ReadContext},
    io::{CachedRead, MOST_CACHED_READS},
    memory::{Region, RegionMut},
    runtime::Tasks,
};

/// One thread copies from the page cache much more slowly than PCIe moves data. So a long read of a local file is
/// shared among threads, in parts of this size.
const PART_BYTES: u64 = 2 << 20;

/// One range of an object, and its place in a batch's memory.
#[derive(Clone)]
pub struct RangeRead {
    /// The bytes that are needed.
    pub wanted: Range<u64>,
    /// The aligned range around those bytes, all of which may be read.
    pub aligned: Range<u64>,
    /// The offset in the batch's memory of the first aligned byte.
    pub at: usize,
}

impl RangeRead {
    /// The offsets in the batch's memory of a `range` of the object that lies within this read.
    pub fn offsets(&self, range: &Range<u64>) -> Range<usize> {
        let offset = |position: u64| self.at + (position - self.aligned.start) as usize;
        offset(range.start)..offset(range.end)
    }

    fn parts(&self) -> impl Iterator<Item = Self> {
        let borders =
            (self.wanted.start / PART_BYTES..self.wanted.end.div_ceil(PART_BYTES)).map(|part| part * PART_BYTES);
        borders.map(|start| {
            let wanted = start.max(self.wanted.start)..self.wanted.end.min(start + PART_BYTES);
            Self { wanted, ..self.clone() }
        })
    }
}

/// Makes all of `reads` into `memory`.
///
/// # Safety
///
/// Nothing else may use `memory` meanwhile, and the places of the reads in it must not overlap.
pub async unsafe fn read_all(
    context: &Arc<ReadContext>,
    object: &Arc<ObjectPieces>,
    reads: &[RangeRead],
    memory: &Region,
) -> Result<()> {
    let is_local = !object.source.location.store.profile().remote;
    let (long, short): (Vec<RangeRead>, Vec<RangeRead>) =
        reads.iter().cloned().partition(|read| is_local && read.wanted.end - read.wanted.start >= 2 * PART_BYTES);
    let mut tasks = Tasks::new();
    for part in long.iter().flat_map(RangeRead::parts) {
        let context = context.clone();
        let object = object.clone();
        let memory = memory.clone();
        // SAFETY: the parts of a read meet at multiples of every alignment, so they do not overlap either.
        tasks.spawn(async move { unsafe { read_here(&context, &object, &[part], &memory).await } });
    }
    // SAFETY: the caller vouches for the memory.
    unsafe { read_here(context, object, &short, memory) }.await?;
    tasks.join().await
}

/// Does what [`read_all`] does, without starting tasks. Reads that the page cache can serve share system calls.
async unsafe fn read_here(
    context: &ReadContext,
    object: &ObjectPieces,
    reads: &[RangeRead],
    memory: &Region,
) -> Result<()> {
    let opened = object.stored();
    let mut waiting = Vec::new();
    for group in reads.chunks(MOST_CACHED_READS) {
        let start = Instant::now();
        let cached_read = |read: &RangeRead| {
            let place = read.offsets(&read.wanted);
            // SAFETY: the place is this read's alone.
            let into = unsafe { memory.part(place.start, place.len()) };
            CachedRead { offset: read.wanted.start, into, is_done: false }
        };
        let mut cached: Vec<CachedRead> = group.iter().map(cached_read).collect();
        opened.read_each_cached(&mut cached);
        let done = cached.iter().filter(|read| read.is_done);
        let mut stats = LocalStats::default();
        stats.count_cached_reads(done.clone().count(), done.map(|read| read.into.len()).sum(), start);
        object.source.counters.add(stats);
        waiting.extend(group.iter().zip(&cached).filter(|(_, cached)| !cached.is_done).map(|(read, _)| read));
    }
    let profile = object.source.location.store.profile();
    let wait = async |read: &RangeRead| {
        let len = read.wanted.end - read.wanted.start;
        let _ahead = context.read_ahead(len, &profile).await;
        let start = Instant::now();
        // SAFETY: the place is this read's alone.
        let place = unsafe { RegionMut::new(memory.slice(read.offsets(&opened.aligned(&read.wanted)))) };
        opened.read_into(&read.wanted, place).await?;
        let mut stats = LocalStats::default();
        stats.count_read(len as usize, start);
        object.source.counters.add(stats);
        Result::Ok(())
    };
    let mut waits = Vec::new();
    for read in waiting {
        waits.push(wait(read));
    }
    try_join_all(waits).await.map(drop)
}
