//! The second stage of a batch: what must be loaded, read, gathered and filled to make it.
//!
//! The planner keeps the record of the shuffle buffer's slots, but touches no memory and does no I/O. A plan is plain
//! data, which the prefetcher carries out.

mod tile_cache;

use std::{ops::Range, sync::Arc};

use foldhash::HashSet;
pub use tile_cache::TileCache;

use super::{
    column::{Column, TileKey},
    geometry::{self, Portion, StoredBox},
    sample::Sample,
    sampler::BatchSpec,
    view::{Bounds, Role, Variable},
};
use crate::plan::{AxisSelection, Indices, Offsets, Placement, Read};

/// All the work of one batch.
#[derive(Debug, Default)]
pub struct BatchPlan {
    /// The tiles that this batch brings into the shuffle buffer. Every one of them must be loaded.
    pub loads: Vec<TileLoad>,
    /// The other slots that the batch gathers from, as far as their loads are not known to have ended.
    pub awaited: Vec<SlotId>,
    /// The work for each of the devices that the batch is split among.
    pub shards: Vec<ShardPlan>,
}

/// The work that fills one device's part of a batch. It writes each element of the tensors exactly once.
#[derive(Debug, Default)]
pub struct ShardPlan {
    pub samples: usize,
    pub reads: Vec<DirectRead>,
    pub gathers: Vec<TileGather>,
    /// The parts that lie outside the data. Each placement's `target` is the number of its field.
    pub fills: Vec<Placement>,
}

/// A read from storage straight into a batch.
#[derive(Debug)]
pub struct DirectRead {
    pub variable: usize,
    pub source_index: usize,
    pub read: Read,
}

/// The copies of one variable from the shuffle buffer into a batch.
#[derive(Debug)]
pub struct TileGather {
    pub cache: CacheId,
    pub variable: usize,
    /// The number of the column's format that the variable reads.
    pub format: usize,
    /// Each placement's `source` counts from the start of the first slot, and its `target` is this gather's number.
    pub placements: Vec<Placement>,
}

/// The decoding of one tile into a slot.
#[derive(Debug)]
pub struct TileLoad {
    pub slot: SlotId,
    pub source_index: usize,
    pub tile: Bounds,
}

/// The slots of one buffered column on one device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheId {
    /// The number of the first shard that is on the device.
    pub shard: usize,
    pub column: usize,
}

/// One slot of the shuffle buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SlotId {
    pub cache: CacheId,
    pub number: usize,
}

/// The shuffle buffer has no room for a batch's tiles until the caller takes more batches.
#[derive(Debug, PartialEq, Eq)]
pub struct BufferFull;

/// A part of a batch whose tile has no slot yet.
struct Miss {
    shard: usize,
    gather: usize,
    cache: CacheId,
    key: TileKey,
    source_index: usize,
    tile: Bounds,
    stored: StoredBox,
    needed_until: u64,
}

/// Turns the samples of each batch into a plan.
pub struct BatchPlanner {
    variables: Arc<[Variable]>,
    /// The columns that go through the shuffle buffer.
    columns: Arc<[Column]>,
    /// The variables that are read straight into the batch.
    direct: Vec<usize>,
    /// For each shard, the first shard that is on the same device, whose caches it uses.
    owners: Vec<usize>,
    /// For each shard, a cache for each column.
    caches: Vec<Vec<TileCache>>,
}

impl BatchPlanner {
    /// A planner with an empty shuffle buffer, for batches that are split among `devices`.
    pub fn new(variables: Arc<[Variable]>, columns: Arc<[Column]>, devices: &[impl PartialEq]) -> Self {
        let is_buffered = |number: usize| columns.iter().any(|column| column.variables().any(|own| own == number));
        let direct = (0..variables.len()).filter(|&number| !is_buffered(number)).collect();
        let owners = devices.iter().filter_map(|device| devices.iter().position(|other| other == device)).collect();
        let caches = devices.iter().map(|_| columns.iter().map(|column| TileCache::new(column.slots)).collect());
        Self { caches: caches.collect(), variables, columns, direct, owners }
    }

    /// Plans a batch, now that the caller has had `delivered` samples.
    ///
    /// With [`BufferFull`] no slot has been claimed, and the same batch must be offered again. That never happens to the batch
    /// that the caller takes next, since no slot comes free before it: what finds no slot is read from storage instead.
    pub fn plan(&mut self, batch: &BatchSpec, delivered: u64) -> Result<BatchPlan, BufferFull> {
        let mut plan = BatchPlan::default();
        let mut misses = Vec::new();
        for share in shares(batch.samples.len(), self.owners.len()) {
            plan.shards.push(ShardPlan { samples: share.len(), ..ShardPlan::default() });
            for column in 0..self.columns.len() {
                self.plan_gathers(batch, share.clone(), column, &mut plan, &mut misses);
            }
        }
        if batch.start != delivered && !self.has_room(&misses, delivered) {
            return Err(BufferFull);
        }
        misses.into_iter().for_each(|miss| self.plan_miss(miss, delivered, &mut plan));
        for (shard, share) in plan.shards.iter_mut().zip(shares(batch.samples.len(), self.owners.len())) {
            for &variable in &self.direct {
                shard.add_reads(&self.variables, variable, &batch.samples[share.clone()]);
            }
        }
        Ok(plan)
    }

    /// Adds the gathers of one column to the plan's last shard, which takes this `share` of the batch.
    fn plan_gathers(
        &mut self,
        batch: &BatchSpec,
        share: Range<usize>,
        column: usize,
        plan: &mut BatchPlan,
        misses: &mut Vec<Miss>,
    ) {
        let shard = plan.shards.len() - 1;
        let ShardPlan { gathers, fills, .. } = &mut plan.shards[shard];
        let id = CacheId { shard: self.owners[shard], column };
        let cache = &mut self.caches[id.shard][column];
        let column = &self.columns[column];
        let mut find = |key: &[u64], needed_until| {
            let slot = SlotId { cache: id, number: cache.find(key, needed_until)? };
            if cache.is_loading(slot.number) && plan.awaited.last() != Some(&slot) {
                plan.awaited.push(slot);
            }
            Some(slot.number)
        };
        for &(number, format) in &column.readers {
            let variable = &self.variables[number];
            let gather = gathers.len();
            let stride = column.formats[format].stride;
            let row_tiling = column.row_tiling(variable);
            let mut placements: Vec<Placement> = Vec::with_capacity(share.len() * variable.runs.len());
            let samples = batch.samples[share.clone()].iter().zip(&batch.needed_until[share.clone()]);
            for ((sample, &needed_until), place) in samples.zip(0..) {
                let sample_start = place * variable.sample_elements;
                // Most small samples are one whole row of a tile that has a slot, and are placed as the last one was.
                if let (Some(tiling), Some(last), [run]) = (row_tiling, placements.last(), &variable.runs[..])
                    && let (key, row) = tiling.locate(sample)
                    && let Some(slot) = find(&key, needed_until)
                {
                    let source = (slot as u64 * stride + row * last.len() as u64) as i64;
                    let base = Offsets { source, output: sample_start + run.start.output, ..last.base };
                    placements.push(Placement { base, ..last.clone() });
                    continue;
                }
                for run in &variable.runs {
                    let source_index = variable.source_index(sample, run);
                    let view = &variable.views[source_index];
                    geometry::cut(view, sample, run, sample_start, |portion| match portion {
                        Portion::Outside(fill) => fills.push(Placement { target: variable.output as u32, ..fill }),
                        Portion::Stored(stored) => column.visit_tiles(source_index, view, &stored.bounds, |tile| {
                            let key = column.key(source_index, tile);
                            match find(&key, needed_until) {
                                Some(slot) => placements.push(column.placement(format, slot, tile, stored, gather)),
                                None => misses.push(Miss {
                                    shard,
                                    gather,
                                    cache: id,
                                    key,
                                    source_index,
                                    tile: tile.clone(),
                                    stored: stored.clone(),
                                    needed_until,
                                }),
                            }
                        }),
                    });
                }
            }
            gathers.push(TileGather { cache: id, variable: number, format, placements });
        }
    }

    /// Whether every tile that is missed can claim a slot.
    fn has_room(&mut self, misses: &[Miss], delivered: u64) -> bool {
        let tiles: HashSet<(CacheId, &TileKey)> = misses.iter().map(|miss| (miss.cache, &miss.key)).collect();
        let mut counts = foldhash::HashMap::<CacheId, usize>::default();
        tiles.into_iter().for_each(|(cache, _)| *counts.entry(cache).or_default() += 1);
        counts.into_iter().all(|(cache, count)| self.caches[cache.shard][cache.column].has_room(count, delivered))
    }

    /// Gives a missed tile a slot to be gathered from, or else reads the batch's part of it from storage.
    fn plan_miss(&mut self, miss: Miss, delivered: u64, plan: &mut BatchPlan) {
        let Miss { cache: id, source_index, tile, stored, .. } = miss;
        let cache = &mut self.caches[id.shard][id.column];
        let slot = cache.find(&miss.key, miss.needed_until).or_else(|| {
            let number = cache.claim(miss.key, miss.needed_until, delivered)?;
            plan.loads.push(TileLoad { slot: SlotId { cache: id, number }, source_index, tile: tile.clone() });
            Some(number)
        });
        let shard = &mut plan.shards[miss.shard];
        let TileGather { variable, format, ref mut placements, .. } = shard.gathers[miss.gather];
        match slot {
            Some(slot) => placements.push(self.columns[id.column].placement(format, slot, &tile, &stored, miss.gather)),
            None => {
                let read = stored.within(&tile).read(&self.variables[variable].views[source_index]);
                shard.reads.push(DirectRead { variable, source_index, read });
            }
        }
    }

    /// Claims slots on every device for the tiles of a sample that comes later, and adds them to `loads`, all of which
    /// must be loaded. With [`BufferFull`], some of its tiles have no slot yet.
    pub fn plan_ahead(
        &mut self,
        sample: &Sample,
        needed_until: u64,
        delivered: u64,
        loads: &mut Vec<TileLoad>,
    ) -> Result<(), BufferFull> {
        let mut outcome = Ok(());
        let owners = (0..self.owners.len()).filter(|&shard| self.owners[shard] == shard);
        for (number, column) in self.columns.iter().enumerate() {
            let variables = || column.variables().map(|number| &self.variables[number]);
            // Most small samples are one whole row of a tile that an earlier sample has claimed.
            let is_claimed_row = |variable: &Variable| {
                column.row_tiling(variable).is_some_and(|tiling| {
                    let (key, _) = tiling.locate(sample);
                    owners.clone().all(|shard| self.caches[shard][number].find(&key, needed_until).is_some())
                })
            };
            if variables().all(is_claimed_row) {
                continue;
            }
            let mut claim = |source_index: usize, tile: &Bounds| {
                let key = column.key(source_index, tile);
                for shard in owners.clone() {
                    let id = CacheId { shard, column: number };
                    let cache = &mut self.caches[shard][number];
                    if cache.find(&key, needed_until).is_some() {
                        continue;
                    }
                    match cache.claim(key.clone(), needed_until, delivered) {
                        Some(number) => {
                            loads.push(TileLoad {
                                slot: SlotId { cache: id, number },
                                source_index,
                                tile: tile.clone(),
                            });
                        }
                        None => outcome = Err(BufferFull),
                    }
                }
            };
            for variable in variables() {
                for run in &variable.runs {
                    let source_index = variable.source_index(sample, run);
                    let view = &variable.views[source_index];
                    geometry::cut(view, sample, run, 0, |portion| {
                        if let Portion::Stored(stored) = portion {
                            column.visit_tiles(source_index, view, &stored.bounds, |tile| claim(source_index, tile));
                        }
                    });
                }
            }
        }
        outcome
    }

    /// Records that the load of a slot has succeeded. Until then, the slot goes to no other tile.
    pub fn mark_loaded(&mut self, slot: SlotId) {
        self.caches[slot.cache.shard][slot.cache.column].mark_loaded(slot.number);
    }

    /// Prepares for a new sampler, whose time starts from 0. The tiles stay, but no earlier batch may still read them.
    pub fn rewind(&mut self) {
        self.caches.iter_mut().flatten().for_each(TileCache::rewind);
    }
}

impl ShardPlan {
    /// The plan that reads every variable of these samples straight from storage.
    pub fn direct(variables: &[Variable], samples: &[Sample]) -> Self {
        let mut plan = Self { samples: samples.len(), ..Self::default() };
        (0..variables.len()).for_each(|variable| plan.add_reads(variables, variable, samples));
        plan
    }

    /// Adds the reads and fills that bring one variable of these samples straight from storage.
    fn add_reads(&mut self, variables: &[Variable], number: usize, samples: &[Sample]) {
        let variable = &variables[number];
        if variable.is_sparse {
            return;
        }
        if reads_positions_as_a_list(variable) {
            return self.add_listed_reads(variable, number, samples);
        }
        self.reads.reserve(samples.len() * variable.runs.len());
        for (sample, place) in samples.iter().zip(0..) {
            for run in &variable.runs {
                let source_index = variable.source_index(sample, run);
                let view = &variable.views[source_index];
                geometry::cut(view, sample, run, place * variable.sample_elements, |portion| match portion {
                    Portion::Outside(fill) => self.fills.push(Placement { target: variable.output as u32, ..fill }),
                    Portion::Stored(stored) => {
                        self.reads.push(DirectRead { variable: number, source_index, read: stored.read(view) });
                    }
                });
            }
        }
    }

    /// Adds one read of a list of positions for each run and each orientation, which is far less to plan and to hold
    /// than a read for each sample.
    fn add_listed_reads(&mut self, variable: &Variable, number: usize, samples: &[Sample]) {
        let view = &variable.views[0];
        let can_be_reoriented = view.can_be_reoriented();
        let orientation = |sample: &Sample| can_be_reoriented.then_some((sample.flips, sample.turns));
        let mut places: Vec<(&Sample, i64)> = samples.iter().zip(0..).collect();
        places.sort_by_key(|(sample, _)| orientation(sample));
        for alike in places.chunk_by(|a, b| orientation(a.0) == orientation(b.0)) {
            for run in &variable.runs {
                let entries = alike.iter().map(|(sample, place)| (sample.position_at(run.offsets.start), *place));
                let mut entries: Vec<_> = entries.collect();
                entries.sort_unstable_by_key(|(position, _)| *position);
                geometry::cut(view, alike[0].0, run, 0, |portion| {
                    let Portion::Stored(stored) = portion else {
                        unreachable!("only a cropped sample reaches outside")
                    };
                    let mut read = stored.read(view);
                    let indices = Indices::List(entries[..].into());
                    read.axes[0] = AxisSelection { indices, output_step: variable.sample_elements, stats_step: 0 };
                    self.reads.push(DirectRead { variable: number, source_index: 0, read });
                });
            }
        }
    }
}

/// Whether the samples of a variable are not cropped, and take one position for each run, which is a chunk of its own.
fn reads_positions_as_a_list(variable: &Variable) -> bool {
    let view = &variable.views[0];
    view.has_chunk_per_position
        && view.sample_axis() == Some(0)
        && view.axes[1..].iter().all(|axis| axis.role == Role::Whole)
        && variable.runs.iter().all(|run| run.len() == 1)
}

/// Which of a batch's samples each shard takes. The first shards take one more, where they cannot all be equal.
pub fn shares(samples: usize, shards: usize) -> impl Iterator<Item = Range<usize>> {
    let start = move |shard: usize| shard * (samples / shards) + shard.min(samples % shards);
    (0..shards).map(move |shard| start(shard)..start(shard + 1))
}

#[cfg(test)]
mod tests;
