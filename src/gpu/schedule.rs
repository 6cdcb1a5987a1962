//! How large a request's waves are and how many run at once, within its share of the memory budget.

use std::{collections::VecDeque, sync::Arc};

use async_task::Task;

use super::{
    assemble::table_bytes,
    shared::Shared,
    slab::{PAGE, Slab},
    tables::SCRATCH_ALIGNMENT,
    wave::Wave,
    ways::Way,
};
use crate::{
    ErrorKind,
    error::Result,
    fetch::{Context, Gather, Source},
    plan::{Placement, Plan},
    runtime::{lock, spawn, watch},
    zarr::codec::Compressor,
};

/// Waves of one request at once: one being read, one uploaded and one decoded.
const WAVES: usize = 3;

/// The size of a slab, unless the budget is smaller or a piece is larger. It holds a thousand Blosc streams, and two
/// or three such waves fill a large GPU.
const SLAB_BYTES: usize = 256 << 20;
const LEAST_SLAB_BYTES: usize = 1 << 20;

/// The size of this request's slabs: its share of the budget, or less where `first` is all of it and needs less, or
/// more where one chunk may.
pub fn slab_bytes(
    context: &Context,
    sources: &[Arc<Source>],
    ways: &[Way],
    first: Option<&Plan>,
    gathers: &[Gather],
    is_all: bool,
) -> usize {
    let budget = context.budget.bytes() as usize;
    let mut total: usize = gathers.iter().flat_map(|gather| &gather.placements).map(whole_table_bytes).sum();
    let mut largest = 0;
    for (plan, object) in first.iter().flat_map(|plan| plan.objects.iter().map(move |object| (plan, object))) {
        let (way, chain) = (&ways[object.source as usize], sources[object.source as usize].layout.codec.fast());
        let is_cut = chain.is_some_and(|chain| {
            !chain.crc32c && chain.shuffle.is_none() && matches!(chain.compressor, None | Some(Compressor::Blosc))
        });
        for chunk in &plan.chunks[object.chunks.clone()] {
            let placements: usize = plan.placements[chunk.placements.clone()].iter().map(whole_table_bytes).sum();
            let need =
                2 * (chunk.bytes + SCRATCH_ALIGNMENT) + placements + decoder_bytes(way, chunk.bytes, chunk.bytes);
            total += need;
            largest = largest.max(if is_cut { 0 } else { need });
        }
    }
    let size = |bytes: usize| Slab::size_for(bytes + Wave::FIXED_TABLES + 2 * PAGE);
    // A power of two, or three quarters of one, is a size that the pool does not round up.
    let whole = |bytes: usize| {
        [3, 2]
            .map(|parts| (1 << bytes.max(4).ilog2()) / 2 * parts)
            .into_iter()
            .find(|&size| size <= bytes)
            .unwrap_or(bytes)
    };
    let share = whole(budget / WAVES).clamp(LEAST_SLAB_BYTES.min(whole(budget)).max(size(0)), SLAB_BYTES);
    let wanted = if is_all { size(total).next_power_of_two().max(LEAST_SLAB_BYTES).min(share) } else { share };
    wanted.max(size(largest).min(whole(budget)))
}

pub fn whole_table_bytes(placement: &Placement) -> usize {
    table_bytes(placement, placement.len())
}

/// About how many bytes of tables and scratch the decoding of one piece takes.
pub fn decoder_bytes(way: &Way, stored: usize, decoded: usize) -> usize {
    way.decoder.filter(|_| way.on_gpu).map_or(64, |decoder| decoder.scratch_bytes(stored, decoded))
}

/// The waves of one request.
pub struct Waves {
    pub shared: Arc<Shared>,
    slab_bytes: usize,
    open: Option<Wave>,
    /// Oldest first.
    running: VecDeque<Task<Result<()>>>,
    /// Whether the youngest is larger than its lease.
    alone: bool,
}

impl Waves {
    /// `shared` holds one lease of `slab_bytes`.
    pub fn new(shared: Shared, slab_bytes: usize) -> Self {
        Self { shared: Arc::new(shared), slab_bytes, open: None, running: VecDeque::new(), alone: false }
    }

    /// Closes the open wave, and waits until at most `most` are running.
    pub async fn drain_to(&mut self, most: usize) -> Result<()> {
        self.running.extend(self.open.take().map(|wave| spawn(wave.run())));
        while self.running.len() > most {
            self.running.pop_front().expect("there are more than `most`").await?;
        }
        Ok(())
    }

    /// A wave with room for `need` bytes, of which the stored ones start at a multiple of `alignment`.
    pub async fn with_room(&mut self, need: usize, alignment: usize) -> Result<&mut Wave> {
        if self.open.as_ref().is_none_or(|wave| wave.room(alignment) < need) {
            let least = Slab::size_for(need + Wave::FIXED_TABLES + 2 * SCRATCH_ALIGNMENT);
            let slab = self.next_slab(least).await.map_err(|error| self.shared.blame(error))?;
            self.open = Some(Wave::new(self.shared.clone(), slab).map_err(|error| self.shared.blame(error))?);
        }
        Ok(self.open.as_mut().expect("a wave has just been opened"))
    }

    async fn next_slab(&mut self, least: usize) -> Result<Slab> {
        self.drain_to(usize::MAX).await?;
        let leases = {
            let mut leases = lock(&self.shared.leases);
            let wanted = leases.len() <= self.running.len() && leases.len() < WAVES;
            leases.extend(wanted.then(|| self.shared.context.budget.try_lease(self.slab_bytes as u64)).flatten());
            leases.len()
        };
        let was_alone = std::mem::replace(&mut self.alone, least > self.slab_bytes);
        self.drain_to(if was_alone || self.alone { 0 } else { leases - 1 }).await?;
        loop {
            let size = self.slab_bytes.max(least);
            match watch(&self.shared.name, "", "GPU memory", Slab::new(self.shared.gpu.context, size)).await {
                // The model needs the memory more. Fewer waves, and then smaller ones, are only slower.
                Err(error) if error.kind() == ErrorKind::OutOfMemory && !self.running.is_empty() => {
                    self.drain_to(self.running.len() - 1).await?
                }
                Err(error) if error.kind() == ErrorKind::OutOfMemory && size > least => {
                    self.slab_bytes = (size / 2).next_multiple_of(PAGE).min(size - PAGE)
                }
                slab => return slab,
            }
        }
    }
}
