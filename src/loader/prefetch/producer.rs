//! The background half of the prefetcher, which takes batches from the sampler through the planner to running jobs.

use std::sync::Arc;

use crate::{
    Device, Error,
    error::Result,
    loader::{
        buffer::ShuffleBuffer,
        order::Cursor,
        planner::{BatchPlan, BatchPlanner, BufferFull, shares},
        sampler::{BatchSpec, Delivered, Lookahead, Sampler},
        sparse::SparseBuffer,
        strategy::Strategy,
        submit::{AwaitedLoad, BatchDevice, Bundle, RunningBundle},
    },
};

/// The work that is kept apart after a failure, so that each error stays with the batch that it concerns.
#[derive(Debug, Clone, Copy, Default)]
pub struct Isolation {
    /// So many of the first batches are not bundled.
    pub batches: usize,
    /// Whether each tile is loaded by a request of its own.
    pub tiles: bool,
}

/// An error in the place of the next batch.
pub struct BatchFailure {
    pub error: Error,
    /// If the error may be a later batch's, then so many batches must be tried again in isolation. Otherwise it is 0.
    pub suspects: usize,
}

impl BatchFailure {
    /// An error of work that served so many batches, and perhaps later ones too.
    pub fn among(error: Error, batches: usize, may_be_later: bool) -> Self {
        Self { error, suspects: if batches > 1 || may_be_later { batches } else { 0 } }
    }
}

impl From<Error> for BatchFailure {
    fn from(error: Error) -> Self {
        Self { error, suspects: 0 }
    }
}

/// Starts the work of each batch in turn.
pub struct Producer {
    strategy: Arc<Strategy>,
    destinations: Vec<BatchDevice>,
    devices: Vec<Device>,
    sampler: Sampler,
    planner: BatchPlanner,
    buffer: ShuffleBuffer,
    sparse: SparseBuffer,
    /// A batch that the shuffle buffer had no room for, and that is offered to the planner again.
    waiting: Option<BatchSpec>,
    /// The samples that each shard's tensors have memory for, even in a short last batch. Otherwise the pool of buffers
    /// would trade one size for the other in each epoch.
    room: usize,
    isolation: Isolation,
}

impl Producer {
    /// A producer whose first batch is the one at `cursor`. It takes over the decoded tiles of a `previous` one.
    ///
    /// # Safety
    ///
    /// Every job that `previous` has started must have been dropped.
    pub unsafe fn new(
        strategy: Arc<Strategy>,
        destinations: Vec<BatchDevice>,
        cursor: Cursor,
        isolation: Isolation,
        previous: Option<Self>,
    ) -> Self {
        let devices: Vec<Device> = destinations.iter().map(|destination| destination.device).collect();
        let schema = &strategy.schema;
        let (mut planner, buffer, mut sparse) = match previous {
            Some(previous) if Arc::ptr_eq(&previous.strategy, &strategy) && previous.devices == devices => {
                (previous.planner, previous.buffer, previous.sparse)
            }
            _ => (
                BatchPlanner::new(schema.variables.clone(), strategy.buffered.clone(), &devices),
                ShuffleBuffer::new(schema.clone(), strategy.buffered.clone()),
                SparseBuffer::new(schema.clone(), &strategy.sparse),
            ),
        };
        planner.rewind();
        sparse.rewind();
        let lookahead = Lookahead {
            has_shuffle_buffer: !strategy.buffered.is_empty() || !strategy.sparse.is_empty(),
            has_high_latency: schema.has_high_latency,
            is_for_gpu: devices.iter().any(|device| matches!(device, Device::Cuda(_))),
        };
        let order = &strategy.order;
        let room = if order.batches(cursor.ranks) > 1 { order.batching.size as usize / devices.len() } else { 0 };
        let sampler = Sampler::new(order.clone(), cursor, lookahead);
        Self { strategy, destinations, devices, sampler, planner, buffer, sparse, waiting: None, room, isolation }
    }

    /// Starts the next bundle of batches, unless the caller must take more batches first.
    pub fn start_next(&mut self, delivered: Delivered) -> Result<Option<RunningBundle>, BatchFailure> {
        self.buffer.allocate(&self.devices)?;
        self.buffer.collect_loaded(|slot| self.planner.mark_loaded(slot));
        // Bundles double in size from one batch, so that the first batch comes soon.
        let grown = self.sampler.time() / self.strategy.order.batching.size + 1;
        let most = if self.isolation.batches > 0 { 1 } else { self.strategy.bundle.min(grown) as usize };
        let mut bundle = Bundle::default();
        while bundle.len() < most
            && let Some(batch) = self.waiting.take().or_else(|| self.sampler.next(delivered))
        {
            let ends_epoch = batch.ends_epoch;
            match self.planner.plan(&batch, delivered.samples) {
                Ok(plan) => {
                    self.submit(batch, plan, &mut bundle)?;
                    self.isolation.tiles &= !ends_epoch;
                }
                Err(BufferFull) => self.waiting = Some(batch),
            }
            if ends_epoch || self.waiting.is_some() {
                break;
            }
        }
        let batches = bundle.len();
        if batches == 0 {
            return Ok(None);
        }
        self.isolation.batches = self.isolation.batches.saturating_sub(1);
        // SAFETY: the bundle awaits every load of its slots. The planner gives those to no other tile before the caller
        // has had the bundle's batches, or before its job has been dropped.
        let running = unsafe { bundle.start(&self.strategy.schema) };
        running.map(Some).map_err(|error| BatchFailure::among(error, batches, false))
    }

    /// Starts a plan's tile loads, and adds the rest of its work to a bundle.
    fn submit(&mut self, batch: BatchSpec, plan: BatchPlan, bundle: &mut Bundle) -> Result<(), BatchFailure> {
        let earlier = self.buffer.loads_of(&plan.awaited).into_iter();
        bundle.loads.extend(earlier.map(|load| AwaitedLoad { is_wholly_needed: load.slots.len() == 1, load }));
        // SAFETY: the planner has just claimed these slots, which it does only once no load or batch uses them.
        let own = unsafe { self.buffer.start_loads(plan.loads, self.isolation.tiles) };
        bundle.loads.extend(own.into_iter().map(|load| AwaitedLoad { load, is_wholly_needed: true }));
        let sparse = shares(batch.samples.len(), plan.shards.len()).map(|share| self.sparse.plan(&batch, share));
        let shards = plan.shards.into_iter().zip(sparse).collect();
        let added = bundle.add(&self.strategy.schema, batch, shards, &self.destinations, &self.buffer, self.room);
        added.map_err(|error| BatchFailure::among(error, bundle.len() + 1, false))
    }

    /// Starts to load tiles of the next window, as far as the shuffle buffer has room.
    pub fn prefetch_next_window(&mut self, delivered: Delivered) {
        // A batch that waits for room has the first claim to it.
        if self.waiting.is_some() || self.sampler.time() == 0 {
            return;
        }
        self.buffer.collect_loaded(|slot| self.planner.mark_loaded(slot));
        let mut loads = Vec::new();
        self.sampler.visit_next_window(delivered, |sample, needed_until| {
            self.planner.plan_ahead(sample, needed_until, delivered.samples, &mut loads).is_ok()
                && self.sparse.load_ahead(sample, needed_until, delivered.samples)
        });
        // SAFETY: as in `submit`. An error is reported by the first batch that awaits the load.
        unsafe { self.buffer.start_loads(loads, self.isolation.tiles) };
    }
}
