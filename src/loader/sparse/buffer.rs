//! The shuffle buffer's tiles of sparse rows, and the plan that says which row of which tile goes where in a batch.
//!
//! A tile is in host memory, and is shared by reference. So its slot can go to another tile while batches still read
//! it.

use std::{ops::Range, sync::Arc};

use foldhash::HashMap;
use tokio::sync::OnceCell;

use crate::{
    cpu::SparseRows,
    error::Result,
    loader::{
        column::Column, planner::TileCache, ranges::AxisTiling, sample::Sample, sampler::BatchSpec, schema::Schema,
        sparse_source::SparseSource, view::Variable,
    },
    plan::merged,
    runtime::JobHandle,
};

/// Some rows of one store, which the first task that needs them decodes.
pub struct SparseTile {
    source: Arc<SparseSource>,
    store: usize,
    ranges: Vec<Range<u64>>,
    rows: OnceCell<SparseRows>,
}

impl SparseTile {
    fn new(source: &Arc<SparseSource>, store: usize, ranges: Vec<Range<u64>>) -> Arc<Self> {
        Arc::new(Self { source: source.clone(), store, ranges, rows: OnceCell::new() })
    }

    /// Reads the rows, or waits for the task that does. If that one fails or is cancelled, this one tries itself, so
    /// each error reaches the batches that need the tile.
    pub async fn load(&self) -> Result<()> {
        self.rows.get_or_try_init(|| self.source.read(self.store, &self.ranges)).await.map(drop)
    }

    /// Returns the rows, once they are loaded.
    pub fn rows(&self) -> Option<&SparseRows> {
        self.rows.get()
    }
}

/// The rows of one sparse variable in one device's part of a batch.
pub struct SparsePlan {
    pub source: Arc<SparseSource>,
    /// The number of the field's tensor.
    pub output: usize,
    pub tiles: Vec<Arc<SparseTile>>,
    pub rows: Vec<PlannedRow>,
}

#[derive(Clone, Copy)]
pub struct PlannedRow {
    /// The number of the tile in the plan, and that of the row in the tile.
    pub tile: usize,
    pub row: usize,
    /// The element of the dense tensor at which the row begins.
    pub place: u64,
}

impl SparsePlan {
    /// Returns the plans that read every sparse variable of these samples straight from storage.
    pub fn direct(schema: &Schema, samples: &[Sample]) -> Vec<Self> {
        schema.sparse.iter().map(|source| Self::new(schema, source, samples, |_, _| None)).collect()
    }

    /// `buffered` gives the tile for a sample's number and a row, with the tile's first row. The rows for which it has
    /// none are read on their own, in one request for each store.
    fn new(
        schema: &Schema,
        source: &Arc<SparseSource>,
        samples: &[Sample],
        mut buffered: impl FnMut(usize, u64) -> Option<(Arc<SparseTile>, u64)>,
    ) -> Self {
        let variable = &schema.variables[source.variable];
        let mut plan = Self { source: source.clone(), output: variable.output, tiles: Vec::new(), rows: Vec::new() };
        let mut numbers = HashMap::default();
        let mut unbuffered = Vec::new();
        for (number, sample) in samples.iter().enumerate() {
            for (row, place) in rows_of(variable, sample) {
                let place = (number as i64 * variable.sample_elements + place) as u64;
                let Some((tile, first_row)) = buffered(number, row) else {
                    unbuffered.push((row, plan.rows.len()));
                    plan.rows.push(PlannedRow { tile: 0, row: 0, place });
                    continue;
                };
                let tile = *numbers.entry(Arc::as_ptr(&tile)).or_insert_with(|| {
                    plan.tiles.push(tile);
                    plan.tiles.len() - 1
                });
                plan.rows.push(PlannedRow { tile, row: (row - first_row) as usize, place });
            }
        }
        unbuffered.sort_unstable();
        for of_store in unbuffered.chunk_by(|a, b| source.store_of(a.0).0 == source.store_of(b.0).0) {
            let (store, held) = source.store_of(of_store[0].0);
            for (row, repeats) in of_store.chunk_by(|a, b| a.0 == b.0).enumerate() {
                for &(_, planned) in repeats {
                    plan.rows[planned] = PlannedRow { tile: plan.tiles.len(), row, ..plan.rows[planned] };
                }
            }
            let ranges = merged(of_store.iter().map(|(row, _)| row - held.start..row - held.start + 1), 0);
            plan.tiles.push(SparseTile::new(source, store, ranges));
        }
        plan
    }
}

/// Returns the rows that a sample reads, each with the element of the sample at which it begins.
fn rows_of<'a>(variable: &'a Variable, sample: &'a Sample) -> impl Iterator<Item = (u64, i64)> + 'a {
    let step = variable.views[0].axes[0].step.output;
    variable.runs.iter().flat_map(move |run| {
        run.offsets
            .clone()
            .zip(0..)
            .map(move |(offset, number)| (sample.position_at(offset), run.start.output + number * step))
    })
}

/// The tiles of every sparse variable that goes through the shuffle buffer. Dropping it cancels the loads that it
/// began.
pub struct SparseBuffer {
    schema: Arc<Schema>,
    /// For each of the schema's sparse variables, its slots if it has any.
    slots: Vec<Option<Slots>>,
}

struct Slots {
    tiling: AxisTiling,
    record: TileCache,
    /// The tile of each slot, with the job that loads it ahead of its batches.
    tiles: Vec<(Arc<SparseTile>, Option<JobHandle<()>>)>,
}

impl Slots {
    /// Returns the slot of the tile that holds a row, and that tile's first row. A new tile takes the slot of one that
    /// was not needed after `now`.
    fn slot(&mut self, source: &Arc<SparseSource>, row: u64, needed_until: u64, now: u64) -> Option<(usize, u64)> {
        let cell = self.tiling.cell(row);
        if let Some(slot) = self.record.find(&[cell.start], needed_until) {
            return Some((slot, cell.start));
        }
        let slot = self.record.claim([cell.start].into_iter().collect(), needed_until, now)?;
        self.record.mark_loaded(slot);
        let (store, held) = source.store_of(row);
        let rows = cell.start - held.start..cell.end.min(held.end) - held.start;
        let tile = (SparseTile::new(source, store, vec![rows]), None);
        match self.tiles.get_mut(slot) {
            Some(old) => *old = tile,
            None => self.tiles.push(tile),
        }
        Some((slot, cell.start))
    }
}

impl SparseBuffer {
    /// Returns an empty buffer, with the slots of these sparse `columns`.
    pub fn new(schema: Arc<Schema>, columns: &[Column]) -> Self {
        let slots = |source: &Arc<SparseSource>| {
            let column = columns.iter().find(|column| column.variables().any(|own| own == source.variable))?;
            Some(Slots {
                tiling: column.tilings[0][0].clone()?,
                record: TileCache::new(column.slots),
                tiles: Vec::new(),
            })
        };
        Self { slots: schema.sparse.iter().map(slots).collect(), schema }
    }

    /// Plans each sparse variable for this `share` of a batch. No read starts until a plan is filled.
    pub fn plan(&mut self, batch: &BatchSpec, share: Range<usize>) -> Vec<SparsePlan> {
        let plan = |(source, slots): (&Arc<SparseSource>, &mut Option<Slots>)| {
            SparsePlan::new(&self.schema, source, &batch.samples[share.clone()], |number, row| {
                let slots = slots.as_mut()?;
                let (slot, first_row) =
                    slots.slot(source, row, batch.needed_until[share.start + number], batch.start)?;
                Some((slots.tiles[slot].0.clone(), first_row))
            })
        };
        self.schema.sparse.iter().zip(&mut self.slots).map(plan).collect()
    }

    /// Starts to load the tiles of a sample that comes later, now that the caller has had `delivered` samples. The
    /// result is false if one of them has no slot yet.
    pub fn load_ahead(&mut self, sample: &Sample, needed_until: u64, delivered: u64) -> bool {
        let engine = &self.schema.engine;
        for (source, slots) in self.schema.sparse.iter().zip(&mut self.slots) {
            let Some(slots) = slots else { continue };
            for (row, _) in rows_of(&self.schema.variables[source.variable], sample) {
                let Some((slot, _)) = slots.slot(source, row, needed_until, delivered) else { return false };
                let (tile, job) = &mut slots.tiles[slot];
                if job.is_none() && tile.rows().is_none() {
                    let tile = tile.clone();
                    let work = async move { tile.load().await };
                    *job = Some(JobHandle::start_among_peers(&engine.context().quota, engine.settings.timeout, work));
                }
            }
        }
        true
    }

    /// Prepares for a new sampler, whose time starts from 0. The tiles stay.
    pub fn rewind(&mut self) {
        self.slots.iter_mut().flatten().for_each(|slots| slots.record.rewind());
    }
}
