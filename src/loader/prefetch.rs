//! The third stage of a batch: the queue of batches under way, between the background and the caller.
//!
//! The [`producer`] runs as one long task on the pool. That task is older than every job that it starts, so it runs first
//! whenever the caller wakes it. The caller only takes finished batches, and is the one who notices errors and stalls.

mod producer;

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, PoisonError},
    time::{Duration, Instant},
};

use producer::Producer;
pub use producer::{BatchFailure, Isolation};
use tokio::sync::Notify;

use super::{
    Batch,
    depth::{QueueDepth, Visit},
    order::Cursor,
    sampler::Delivered,
    strategy::Strategy,
    submit::{AwaitedLoad, BatchDevice, FinishedBundle, RunningBundle},
};
use crate::{
    error::{Result, bail},
    runtime::{JobHandle, ThreadQuota, interrupted, lock, yield_now},
};

/// How often a wait looks for an interrupt.
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

/// How often a waiting caller checks whether storage is the cause of its wait.
const SAMPLING_PERIOD: Duration = Duration::from_millis(5);

/// The caller wakes the producer once one part in this many of the queue is empty, so that bundles share wake-ups.
const REFILL_SHARE: usize = 4;

/// Keeps batches under way, and hands them over in order. Dropping it stops all of its work.
pub struct Prefetcher {
    producer_job: JobHandle<()>,
    handover: Arc<Handover>,
    strategy: Arc<Strategy>,
    /// The bundle that the caller is waiting for, once it has left the queue.
    head: Option<RunningBundle>,
    /// The batches of the last bundle that the caller has yet to take, each with the cursor after it.
    ready: std::vec::IntoIter<(Batch, Cursor)>,
    /// The cursor that came with the last batch that the caller took.
    next_cursor: Cursor,
    /// The depth counts a bundle as one batch, as the queue does.
    depth: QueueDepth,
}

/// What the caller and the producer's task share.
struct Handover {
    /// This is `None` once a new prefetcher has taken over.
    producer: Mutex<Option<Producer>>,
    queue: Mutex<BundleQueue>,
    on_bundle: Condvar,
    on_room: Notify,
}

struct BundleQueue {
    bundles: VecDeque<Result<RunningBundle, BatchFailure>>,
    /// How many bundles are started and not yet wholly delivered.
    under_way: usize,
    /// How many bundles may be under way.
    depth: usize,
    delivered: Delivered,
}

impl Prefetcher {
    /// Starts to read the batches from `cursor` on. It stops a `previous` prefetcher, and takes over its decoded tiles.
    pub fn start(
        strategy: Arc<Strategy>,
        destinations: Vec<BatchDevice>,
        cursor: Cursor,
        isolation: Isolation,
        previous: Option<Self>,
    ) -> Self {
        let engine = &strategy.schema.engine;
        let samples = strategy.order.batching.size * strategy.bundle;
        let bytes = strategy.schema.sample_bytes().saturating_mul(samples);
        let depth = QueueDepth::new(bytes, engine.context().budget.bytes()).of_bundles(strategy.bundle);
        let depth = if strategy.schema.has_high_latency { depth.for_remote(bytes, samples) } else { depth };
        let previous = previous.and_then(Self::stop);
        // SAFETY: `stop` has dropped every job of the previous producer.
        let producer = unsafe { Producer::new(strategy.clone(), destinations, cursor.clone(), isolation, previous) };
        let delivered = Delivered { samples: 0, epoch: cursor.epoch };
        let handover = Arc::new(Handover {
            producer: Mutex::new(Some(producer)),
            queue: Mutex::new(BundleQueue { bundles: VecDeque::new(), under_way: 0, depth: depth.batches, delivered }),
            on_bundle: Condvar::new(),
            on_room: Notify::new(),
        });
        let work = keep_full(handover.clone());
        let producer_job = JobHandle::start(&engine.context().quota, engine.settings.timeout, work).borrowing(true);
        Self { producer_job, handover, strategy, head: None, ready: Default::default(), next_cursor: cursor, depth }
    }

    /// Drops every job but the tile loads, and gives up the producer unless it has panicked halfway through a batch.
    fn stop(self) -> Option<Producer> {
        let handover = self.handover.clone();
        drop(self);
        handover.producer.lock().ok()?.take()
    }

    /// Whether the next batch is the one at this cursor. If so, its epoch counts as begun.
    pub fn serves(&mut self, strategy: &Arc<Strategy>, cursor: &Cursor) -> bool {
        if !Arc::ptr_eq(&self.strategy, strategy) || self.next_cursor != *cursor {
            return false;
        }
        if std::mem::replace(&mut lock(&self.handover.queue).delivered.epoch, cursor.epoch) != cursor.epoch {
            self.handover.on_room.notify_one();
        }
        true
    }

    /// How many batches are kept under way at present.
    pub fn depth(&self) -> usize {
        self.depth.batches * self.strategy.bundle as usize
    }

    /// Waits for the next batch. After an interrupt it may be called again, but after any other error it may not.
    pub fn next(&mut self) -> Result<Batch, BatchFailure> {
        let seen = if self.ready.len() == 0 { Some(self.wait_for_bundle()?) } else { None };
        let (batch, cursor) = self.ready.next().expect("a bundle has at least one batch");
        self.next_cursor = cursor;
        let mut queue = lock(&self.handover.queue);
        if let Some((io_wait, took)) = seen.filter(|_| queue.delivered.samples > 0) {
            let middle = queue.bundles.get((queue.depth / 2).saturating_sub(1)).and_then(|bundle| bundle.as_ref().ok());
            let visit = match io_wait {
                Some(io_wait) => Visit::Waited { io_wait },
                None => Visit::Ready { with_plenty: middle.is_some_and(|bundle| bundle.job.has_ended()) },
            };
            self.depth.observe(visit, took);
        }
        queue.delivered.samples += batch.samples() as u64;
        queue.under_way -= usize::from(self.ready.len() == 0);
        queue.depth = self.depth.batches;
        let refill = queue.under_way + queue.depth.div_ceil(REFILL_SHARE) <= queue.depth;
        drop(queue);
        if refill {
            self.handover.on_room.notify_one();
        }
        Ok(batch)
    }

    /// Makes the next bundle's batches ready. It gives the time spent waiting for I/O, if the caller had to wait at
    /// all, and the time that the bundle's job took.
    fn wait_for_bundle(&mut self) -> Result<(Option<Duration>, Duration), BatchFailure> {
        let mut has_waited = false;
        let head = match self.head.take() {
            Some(head) => head,
            None => self.pop(&mut has_waited)??,
        };
        let head = self.head.insert(head);
        has_waited |= !head.job.has_ended();
        let quota = &self.strategy.schema.engine.context().quota;
        let mut io_wait = Duration::ZERO;
        for AwaitedLoad { load, is_wholly_needed } in head.loads.iter().filter(|awaited| !awaited.load.is_filled()) {
            io_wait += wait(&load.job, quota)?;
            load.job.result().map_err(|error| BatchFailure::among(error, head.batches, !is_wholly_needed))?;
        }
        io_wait += wait(&head.job, quota)?;
        let finished = head.job.take().map_err(|error| BatchFailure::among(error, head.batches, false));
        let FinishedBundle { batches, took } = finished?;
        self.head = None;
        self.ready = batches.into_iter();
        Ok((has_waited.then_some(io_wait), took))
    }

    /// Waits for the queue's first entry.
    fn pop(&self, has_waited: &mut bool) -> Result<Result<RunningBundle, BatchFailure>> {
        loop {
            let queue = lock(&self.handover.queue);
            *has_waited |= queue.bundles.is_empty();
            let found =
                self.handover.on_bundle.wait_timeout_while(queue, INTERRUPT_PERIOD, |queue| queue.bundles.is_empty());
            if let Some(bundle) = found.unwrap_or_else(PoisonError::into_inner).0.bundles.pop_front() {
                return Ok(bundle);
            }
            interrupted()?;
            if self.producer_job.is_done() {
                self.producer_job.result()?;
                bail!(Internal, "the loader's background task has stopped");
            }
        }
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        // The producer's task shares the queue, and is itself dropped only when a pool thread next reaches it.
        self.producer_job.cancel();
        let bundles = std::mem::take(&mut lock(&self.handover.queue).bundles);
        drop(bundles);
    }
}

/// Waits for a job. It gives how long the job was seen to wait for something outside the pool while threads were idle.
fn wait<T>(job: &JobHandle<T>, quota: &ThreadQuota) -> Result<Duration> {
    let mut io_wait = Duration::ZERO;
    let mut since_interrupt_check = Duration::ZERO;
    while !job.is_done() {
        let start = Instant::now();
        let is_waiting_for_io = job.is_waiting_outside() && quota.has_room();
        job.ends_within(SAMPLING_PERIOD);
        let waited = start.elapsed();
        io_wait += waited * u32::from(is_waiting_for_io);
        since_interrupt_check += waited;
        if since_interrupt_check >= INTERRUPT_PERIOD {
            since_interrupt_check = Duration::ZERO;
            interrupted()?;
        }
    }
    Ok(io_wait)
}

/// The producer's task, which starts bundles whenever the queue has room.
async fn keep_full(handover: Arc<Handover>) -> Result<()> {
    loop {
        let (delivered, has_room) = {
            let queue = lock(&handover.queue);
            (queue.delivered, queue.under_way < queue.depth)
        };
        let start_next = |producer: &mut Producer| producer.start_next(delivered).transpose();
        let Some(bundle) = has_room.then(|| lock(&handover.producer).as_mut().and_then(start_next)).flatten() else {
            lock(&handover.producer).iter_mut().for_each(|producer| producer.prefetch_next_window(delivered));
            handover.on_room.notified().await;
            continue;
        };
        let has_failed = bundle.is_err();
        {
            let mut queue = lock(&handover.queue);
            queue.bundles.push_back(bundle);
            queue.under_way += 1;
        }
        handover.on_bundle.notify_one();
        if has_failed {
            return std::future::pending().await;
        }
        yield_now().await;
    }
}

#[cfg(test)]
mod tests;
