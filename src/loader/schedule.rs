//! Walks the order ahead of the caller, and starts the jobs that make each batch.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::try_join_all};

use super::{
    Batch,
    buffer::{Buffer, Clock, Hindrance, Load},
    order::{Cursor, Walk},
    strategy::Strategy,
};
use crate::{Device, error::Result, fetch::Request, runtime::JobHandle};

/// Before the caller begins an epoch, at most this part of it is started, since it may be the one that never comes. A
/// caller who has had several epochs is allowed this part of all but one of them.
const NEXT_EPOCH_SHARE: u64 = 16;

/// The second of those parts for an object store, where each epoch would otherwise begin with a wait for the network.
const NEXT_REMOTE_EPOCH_SHARE: u64 = 4;

/// Samples of the next window that are prepared for each one of this window. Early windows double in size, and the
/// next should be there a little before it is needed.
const SCOUTING_PACE: u64 = 3;

/// Threads lose more by sharing a batch of up to this size than the caller gains, so each takes one of its own.
const SMALL_BATCH_BYTES: u64 = 2 << 20;

/// Gathering a batch of up to this size costs less than handing it to another thread, so the scheduler does it.
const TINY_BATCH_BYTES: u64 = 128 << 10;

/// A batch under way, or a bundle of them.
pub struct Scheduled {
    pub batches: usize,
    /// The tiles that it waits for. An error of theirs is its own.
    pub loads: Vec<Arc<Load>>,
    pub job: JobHandle<Made>,
}

/// What the job gives.
pub struct Made {
    pub batches: Vec<Batch>,
    pub took: Duration,
}

/// Consecutive batches that are planned, and not yet filled.
#[derive(Default)]
struct Bundle {
    batches: Vec<Batch>,
    /// For each device, one for each batch.
    requests: Vec<Vec<Request>>,
    loads: Vec<Arc<Load>>,
}

/// How far the caller is.
#[derive(Debug, Clone, Copy)]
pub struct Taken {
    pub samples: u64,
    /// The latest epoch that it has begun.
    pub epoch: u64,
}

pub struct Scheduler {
    strategy: Arc<Strategy>,
    devices: Arc<[Device]>,
    /// One for each distinct device that has been used.
    buffers: Vec<Buffer>,
    /// The next batch.
    cursor: Cursor,
    walk: Walk,
    /// The next epoch's, once it is needed.
    following: Option<Walk>,
    /// The samples scheduled so far, which is the buffers' time.
    scheduled: u64,
    /// The times at which the window in use began and ends.
    window: Range<u64>,
    /// The time up to which tiles have been prepared.
    scouted: u64,
    /// How many more batches are not to be bundled.
    alone: usize,
}

impl Scheduler {
    /// The first batches, as many as `alone`, get a job each.
    pub fn new(
        strategy: Arc<Strategy>,
        devices: Arc<[Device]>,
        cursor: Cursor,
        mut buffers: Vec<Buffer>,
        alone: usize,
    ) -> Self {
        buffers.iter_mut().for_each(Buffer::rewind);
        let walk = Walk::new(strategy.order.clone(), &cursor);
        Self {
            strategy,
            devices,
            buffers,
            cursor,
            walk,
            following: None,
            scheduled: 0,
            window: 0..0,
            scouted: 0,
            alone,
        }
    }

    /// Gives up the buffers, for another scheduler to go on with.
    pub fn take_buffers(&mut self) -> Vec<Buffer> {
        std::mem::take(&mut self.buffers)
    }

    /// Starts the next batch or bundle, unless the caller must go on first.
    pub fn next(&mut self, taken: Taken) -> Result<Option<Scheduled>> {
        // Bundles double in size from one batch, so that the first comes soon.
        let grown = self.scheduled / self.strategy.order.batching.size + 1;
        let most = if self.alone > 0 { 1 } else { self.strategy.bundle.min(grown) as usize };
        let mut bundle = Bundle::default();
        if !self.plan(taken, &mut bundle)? {
            return Ok(None);
        }
        self.alone = self.alone.saturating_sub(1);
        // A batch that cannot be planned is the first of the next bundle, and fails there.
        while bundle.batches.len() < most
            && self.walk.batch(self.cursor.taken).is_some()
            && self.plan(taken, &mut bundle).unwrap_or(false)
        {}
        start(&self.strategy, bundle).map(Some)
    }

    /// Adds the next batch to a bundle, and says whether it did.
    fn plan(&mut self, taken: Taken, bundle: &mut Bundle) -> Result<bool> {
        let Some(places) = self.places(taken) else { return Ok(false) };
        let count = places.end - places.start;
        let now = self.scheduled;
        let samples = self.walk.samples(places.clone());
        let mut until = Vec::new();
        let mut window = self.window.clone();
        if !self.strategy.held.is_empty() {
            for (place, time) in places.clone().zip(now..) {
                if time >= window.end {
                    window = time..time + self.walk.window_end(place).unwrap_or(places.end) - place;
                }
                until.push(window.end.max(now + count));
            }
        }
        let clock = Clock { delivered: taken.samples, is_next: taken.samples == now };
        let mut loads = Vec::new();
        let schema = &self.strategy.schema;
        let size = self.strategy.order.batching.size;
        // A short last batch takes the memory of a full one, or the pool would trade one size for the other each epoch.
        let full = if self.walk.len() > size { size as usize / self.devices.len() } else { 0 };
        let mut requests = Vec::with_capacity(self.devices.len());
        for (device, share) in shares(&self.devices, samples.len()) {
            let mut request = Request::default();
            let own = &samples[share.clone()];
            if !until.is_empty() {
                let buffer = buffer_on(&mut self.buffers, &self.strategy, device)?;
                match buffer.gather(&self.strategy, (own, &until[share]), clock, &mut request, &mut loads) {
                    Err(Hindrance::Full) => return Ok(false),
                    Err(Hindrance::Failed(error)) => return Err(error),
                    Ok(()) => {}
                }
            }
            self.strategy.direct.iter().try_for_each(|&variable| schema.read_directly(&mut request, variable, own))?;
            request.outputs = schema.allocate(device, own.len(), full)?;
            requests.push(request);
        }
        let shards = requests.iter().map(|request| &request.outputs[..]);
        bundle.batches.push(Batch::new(schema.names.clone(), samples.len(), shards, schema.positions(&samples)?));
        bundle.loads.append(&mut loads);
        bundle.requests.resize_with(requests.len(), Vec::new);
        bundle.requests.iter_mut().zip(requests).for_each(|(all, own)| all.push(own));
        self.cursor.taken = self.cursor.taken.saturating_add(size);
        (self.scheduled, self.window) = (now + count, window);
        Ok(true)
    }

    /// The places of the next batch, which may be the first of the next epoch.
    fn places(&mut self, taken: Taken) -> Option<Range<u64>> {
        if self.walk.batch(self.cursor.taken).is_none() && !self.is_early(taken) {
            self.cursor = self.cursor.next_epoch();
            self.walk = self.following.take().unwrap_or_else(|| Walk::new(self.strategy.order.clone(), &self.cursor));
        }
        let places = self.walk.batch(self.cursor.taken)?;
        if self.is_early(taken) && places.start > 0 {
            let first_window = if self.strategy.held.is_empty() { None } else { self.walk.window_end(0) };
            let at_first = first_window.unwrap_or(u64::MAX).min(self.walk.len() / NEXT_EPOCH_SHARE);
            let share = if self.strategy.schema.is_remote { NEXT_REMOTE_EPOCH_SHARE } else { NEXT_EPOCH_SHARE };
            let earned = taken.samples.saturating_sub(self.walk.len()) / share;
            return (places.end <= at_first.max(earned)).then_some(places);
        }
        Some(places)
    }

    /// Whether the next batch is of an epoch that the caller has not begun.
    fn is_early(&self, taken: Taken) -> bool {
        self.cursor.epoch == taken.epoch.wrapping_add(1)
    }

    /// Starts to load the tiles of the next window, at the pace at which this one is used.
    pub fn scout(&mut self, taken: Taken) {
        if self.buffers.is_empty() || self.is_early(taken) {
            return;
        }
        let first = self.cursor.taken.saturating_add(self.window.end.saturating_sub(self.scheduled));
        let (walk, first) = match first < self.walk.len() {
            true => (&mut self.walk, first),
            false => (
                self.following.get_or_insert_with(|| Walk::new(self.strategy.order.clone(), &self.cursor.next_epoch())),
                0,
            ),
        };
        let Some(len) = (first < walk.len()).then(|| walk.window_end(first)).flatten().map(|end| end - first) else {
            return;
        };
        let start = self.window.end;
        self.scouted = self.scouted.max(start);
        while self.scouted < start + len.min((self.scheduled - self.window.start).saturating_mul(SCOUTING_PACE)) {
            let sample = walk.unmixed(first + self.scouted - start);
            // What fails here fails again, and is reported, when its batch is planned.
            if self
                .buffers
                .iter_mut()
                .any(|buffer| buffer.prepare(&self.strategy, &sample, start + len, taken.samples).is_err())
            {
                return;
            }
            self.scouted += 1;
        }
    }
}

fn buffer_on<'a>(buffers: &'a mut Vec<Buffer>, strategy: &Strategy, device: Device) -> Result<&'a mut Buffer> {
    let number = buffers.iter().position(|buffer| buffer.device == device).unwrap_or(buffers.len());
    if number == buffers.len() {
        buffers.push(Buffer::new(strategy, device)?);
    }
    Ok(&mut buffers[number])
}

/// Which of a batch's `count` samples each device takes. The first take one more, where they cannot all be equal.
fn shares(devices: &[Device], count: usize) -> impl Iterator<Item = (Device, Range<usize>)> {
    let start = move |number: usize| number * (count / devices.len()) + number.min(count % devices.len());
    devices.iter().enumerate().map(move |(number, device)| (*device, start(number)..start(number + 1)))
}

/// Starts the job that runs a bundle's requests once its loads are done.
fn start(strategy: &Strategy, Bundle { batches, requests, loads }: Bundle) -> Result<Scheduled> {
    let engine = &strategy.schema.engine;
    let started = Instant::now();
    let count = batches.len();
    let bytes = strategy.schema.sample_bytes().saturating_mul(strategy.order.batching.size * count as u64);
    let is_gathered = |request: &Request| {
        request.reads.is_empty() && !request.outputs.iter().any(|output| matches!(output.device(), Device::Cuda(_)))
    };
    let is_tiny = bytes <= TINY_BATCH_BYTES && loads.is_empty() && requests.iter().flatten().all(is_gathered);
    // SAFETY: each variable of each sample has its own part of its batch's outputs. The gathers run after the loads
    // of their slots, which are not reused before the batch is delivered.
    let executions: Vec<_> = requests.into_iter().map(|own| unsafe { engine.execute(Request::merged(own)) }).collect();
    let filled: Vec<_> = loads.iter().map(|load| load.filled()).collect();
    let mut work = Box::pin(async move {
        // The youngest tends to end last, so starting there suspends about once.
        for filled in filled.into_iter().rev() {
            filled.await;
        }
        try_join_all(executions).await.map(|_| Made { batches, took: started.elapsed() })
    });
    let quota = &engine.context().quota;
    let timeout = engine.settings.timeout;
    let job = match is_tiny.then(|| (&mut work).now_or_never()).flatten() {
        Some(made) => JobHandle::finished(quota, made?),
        None if bytes <= SMALL_BATCH_BYTES => JobHandle::start_among_peers(quota, timeout, work),
        None => JobHandle::start(quota, timeout, work),
    };
    // A cancelled gather must have stopped reading its slots before the buffer serves another scheduler.
    Ok(Scheduled { batches: count, loads, job: job.borrowing(true) })
}
