//! The queue of batches under way, between the scheduler in the background and the caller.
//!
//! The scheduler is one long task on the pool. It is older than every job that it starts, so it runs first whenever
//! the caller wakes it. The caller only takes finished batches, and is the one who notices errors and stalls.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, PoisonError},
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{
    Batch,
    buffer::Buffer,
    depth::{Depth, Visit},
    order::Cursor,
    schedule::{Made, Scheduled, Scheduler, Taken},
    strategy::Strategy,
};
use crate::{
    Device,
    error::{Result, bail},
    runtime::{JobHandle, ThreadQuota, interrupted, lock, yield_now},
};

/// How often a wait looks for an interrupt.
const TICK: Duration = Duration::from_millis(50);

/// How often the cause of a wait is looked for.
const LOOK: Duration = Duration::from_millis(5);

/// The scheduler is woken once this part of the queue is empty, so that small batches share a wake-up.
const REFILL_SHARE: usize = 4;

/// Tiny batches that the scheduler makes itself before it yields, which wakes another thread, and before it wakes the
/// caller. Either costs about as much as making one.
const MADE_IN_A_TURN: usize = 64;
const MADE_UNANNOUNCED: usize = 8;

/// Dropping it stops all of its work.
pub struct Prefetch {
    // First, so that the scheduler has stopped before the rest is dropped.
    driver: JobHandle<()>,
    shared: Arc<Shared>,
    scheduler: Arc<Mutex<Scheduler>>,
    strategy: Arc<Strategy>,
    /// What is waited for, once it has left the queue.
    head: Option<Scheduled>,
    /// The batches of the last job that the caller has yet to take.
    ready: std::vec::IntoIter<Batch>,
    /// Where the caller is if it goes on as expected.
    cursor: Cursor,
    /// It counts a bundle as one batch, as the queue does.
    depth: Depth,
}

struct Shared {
    queue: Mutex<Queue>,
    on_batch: Condvar,
    on_room: Notify,
}

struct Queue {
    batches: VecDeque<Result<Scheduled>>,
    /// The batches that are started and not yet delivered.
    under_way: usize,
    depth: usize,
    taken: Taken,
}

impl Prefetch {
    /// Starts at `cursor`, with the tiles that `buffers` hold already. See [`Scheduler::new`] for `alone`.
    pub fn start(
        strategy: Arc<Strategy>,
        devices: Arc<[Device]>,
        cursor: Cursor,
        buffers: Vec<Buffer>,
        alone: usize,
    ) -> Self {
        let engine = &strategy.schema.engine;
        let size = strategy.order.batching.size * strategy.bundle;
        let batch_bytes = strategy.schema.sample_bytes().saturating_mul(size);
        let depth = Depth::new(batch_bytes, engine.context().budget.bytes()).of_bundles(strategy.bundle);
        let depth = if strategy.schema.is_remote { depth.for_remote(batch_bytes, size) } else { depth };
        let taken = Taken { samples: 0, epoch: cursor.epoch };
        let queue = Mutex::new(Queue { batches: VecDeque::new(), under_way: 0, depth: depth.batches, taken });
        let shared = Arc::new(Shared { queue, on_batch: Condvar::new(), on_room: Notify::new() });
        let scheduler = Arc::new(Mutex::new(Scheduler::new(strategy.clone(), devices, cursor.clone(), buffers, alone)));
        let work = drive(shared.clone(), scheduler.clone());
        let driver = JobHandle::start(&engine.context().quota, engine.settings.timeout, work).borrowing(true);
        Self { driver, shared, scheduler, strategy, head: None, ready: Default::default(), cursor, depth }
    }

    /// Stops, and gives up the buffers if they can serve `strategy`.
    pub fn into_buffers(self, strategy: &Arc<Strategy>) -> Vec<Buffer> {
        let scheduler = self.scheduler.clone();
        let is_same = Arc::ptr_eq(&self.strategy, strategy);
        drop(self);
        if is_same { lock(&scheduler).take_buffers() } else { Vec::new() }
    }

    /// Whether the next batch is that of this cursor. If so, its epoch counts as begun.
    pub fn serves(&mut self, strategy: &Arc<Strategy>, cursor: &Cursor) -> bool {
        if !Arc::ptr_eq(&self.strategy, strategy) || self.cursor != *cursor {
            return false;
        }
        if std::mem::replace(&mut lock(&self.shared.queue).taken.epoch, cursor.epoch) != cursor.epoch {
            self.shared.on_room.notify_one();
        }
        true
    }

    pub fn depth(&self) -> usize {
        self.depth.batches * self.strategy.bundle as usize
    }

    /// How many batches the last error may belong to.
    pub fn suspects(&self) -> usize {
        self.head.as_ref().map_or(1, |head| head.batches)
    }

    /// Waits for the next batch, after which the caller is at `following`. An interrupt loses nothing.
    pub fn next(&mut self, following: Cursor) -> Result<Batch> {
        let seen = if self.ready.len() == 0 { Some(self.wait_for_job()?) } else { None };
        let batch = self.ready.next().expect("a job gives at least one batch");
        let mut queue = lock(&self.shared.queue);
        if let Some((waited, took)) = seen.filter(|_| queue.taken.samples > 0) {
            let middle = queue.batches.get((queue.depth / 2).saturating_sub(1)).and_then(|batch| batch.as_ref().ok());
            let visit = match waited {
                Some(on_latency) => Visit::Waited { on_latency },
                None => Visit::Ready { with_plenty: middle.is_some_and(|batch| batch.job.has_ended()) },
            };
            self.depth.observe(visit, took);
        }
        queue.taken.samples += batch.samples() as u64;
        queue.under_way -= usize::from(self.ready.len() == 0);
        (queue.depth, self.cursor) = (self.depth.batches, following);
        let refill = queue.under_way + queue.depth.div_ceil(REFILL_SHARE) <= queue.depth;
        drop(queue);
        if refill {
            self.shared.on_room.notify_one();
        }
        Ok(batch)
    }

    /// Makes the next job's batches ready. Gives the wait on latency if there was any wait, and the job's own time.
    fn wait_for_job(&mut self) -> Result<(Option<Duration>, Duration)> {
        let mut waited = false;
        let head = match self.head.take() {
            Some(head) => head,
            None => self.pop(&mut waited)?,
        };
        let head = self.head.insert(head);
        waited |= !head.job.has_ended();
        let quota = &self.strategy.schema.engine.context().quota;
        let mut on_latency = Duration::ZERO;
        for load in head.loads.iter().filter(|load| !load.is_filled()) {
            on_latency += wait(&load.job, quota)?;
            load.job.result()?;
        }
        on_latency += wait(&head.job, quota)?;
        let Made { batches, took } = head.job.take()?;
        (self.head, self.ready) = (None, batches.into_iter());
        Ok((waited.then_some(on_latency), took))
    }

    fn pop(&self, waited: &mut bool) -> Result<Scheduled> {
        loop {
            let queue = lock(&self.shared.queue);
            *waited |= queue.batches.is_empty();
            let found = self.shared.on_batch.wait_timeout_while(queue, TICK, |queue| queue.batches.is_empty());
            if let Some(batch) = found.unwrap_or_else(PoisonError::into_inner).0.batches.pop_front() {
                return batch;
            }
            interrupted()?;
            if self.driver.is_done() {
                self.driver.result()?;
                bail!(Internal, "the loader's scheduler has stopped");
            }
        }
    }
}

impl Drop for Prefetch {
    fn drop(&mut self) {
        // The scheduler's task shares the queue, and is itself dropped only once a thread comes by.
        self.driver.cancel();
        let batches = std::mem::take(&mut lock(&self.shared.queue).batches);
        drop(batches);
    }
}

/// Waits for a job, and gives how long it was seen to wait for something outside the pool while threads were idle.
fn wait<T>(job: &JobHandle<T>, quota: &ThreadQuota) -> Result<Duration> {
    let mut latent = Duration::ZERO;
    let mut unchecked = Duration::ZERO;
    while !job.is_done() {
        let start = Instant::now();
        let is_latent = job.is_waiting_outside() && quota.has_room();
        job.ends_within(LOOK);
        let waited = start.elapsed();
        (latent, unchecked) = (latent + waited * u32::from(is_latent), unchecked + waited);
        if unchecked >= TICK {
            unchecked = Duration::ZERO;
            interrupted()?;
        }
    }
    Ok(latent)
}

/// Keeps the queue full.
async fn drive(shared: Arc<Shared>, scheduler: Arc<Mutex<Scheduler>>) -> Result<()> {
    let mut made_here = 0usize;
    loop {
        let (taken, has_room) = {
            let queue = lock(&shared.queue);
            (queue.taken, queue.under_way < queue.depth)
        };
        let Some(batch) = has_room.then(|| lock(&scheduler).next(taken).transpose()).flatten() else {
            shared.on_batch.notify_one();
            lock(&scheduler).scout(taken);
            shared.on_room.notified().await;
            continue;
        };
        let failed = batch.is_err();
        let is_made = batch.as_ref().is_ok_and(|batch| batch.job.has_ended());
        {
            let mut queue = lock(&shared.queue);
            queue.batches.push_back(batch);
            queue.under_way += 1;
        }
        made_here += usize::from(is_made);
        if !is_made || made_here.is_multiple_of(MADE_UNANNOUNCED) {
            shared.on_batch.notify_one();
        }
        if failed {
            return std::future::pending().await;
        }
        if !is_made || made_here.is_multiple_of(MADE_IN_A_TURN) {
            yield_now().await;
        }
    }
}
