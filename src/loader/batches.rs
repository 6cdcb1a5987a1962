//! The iterator of a loader, which makes one *pass* over an epoch.

use std::{
    sync::{Arc, MutexGuard, TryLockError},
    thread,
    time::{Duration, Instant},
};

use super::{
    Batch,
    control::{Core, PassQueue},
    order::Cursor,
    prefetch::{Isolation, Prefetcher},
    progress::Progress,
    sampler::cursor_after,
    strategy::Strategy,
    submit::BatchDevice,
};
use crate::{
    ErrorKind, Tensor,
    error::{Error, Result, bail},
    runtime::interrupted,
};

/// How often an iterator checks whether another thread's iterator, which it waits for, has got its batch.
const TURN_TICK: Duration = Duration::from_millis(1);

/// An iterator over the batches of an epoch, which [`Loader::iter`](super::Loader::iter) gives.
///
/// An error comes in the place of the batch that it concerns, and the loader's state stays before that batch. Asking
/// again skips it.
pub struct Batches {
    core: Arc<Core>,
    strategy: Arc<Strategy>,
    /// Where the pass began.
    start: Cursor,
    ticket: u64,
    /// How many batches have been given or skipped.
    passed: u64,
    /// How many batches are still to come.
    left: u64,
    /// The next batch, once it has been waited for and until it is given.
    ready: Option<Batch>,
    /// The token by which a queue knows this pass, until the pass ends.
    token: Option<Arc<()>>,
    has_had_a_queue: bool,
    /// Whether a batch has failed, after which this pass loads each tile by a request of its own.
    has_failed: bool,
    progress: Option<Progress>,
    /// Why the epoch could not begin. It is then the only item.
    failure: Option<Error>,
}

impl Batches {
    pub(super) fn new(core: Arc<Core>) -> Self {
        let (strategy, cursor, ticket) = core.control.update(|control| {
            if !control.resumes {
                control.move_to(control.cursor.next_epoch());
            }
            control.resumes = false;
            control.ticket += 1;
            (control.strategy().clone(), control.cursor.clone(), control.ticket)
        });
        let left = strategy.order.batches_after(&cursor);
        let all = strategy.order.batches(cursor.ranks).max(left);
        let progress = (core.progress && cursor.ranks.rank == 0).then(|| Progress::new(cursor.epoch, all - left, all));
        let mut batches = Self {
            core: core.clone(),
            strategy,
            start: cursor,
            ticket,
            passed: 0,
            left,
            ready: None,
            token: Some(Arc::new(())),
            has_had_a_queue: false,
            has_failed: false,
            progress,
            failure: None,
        };
        if let (1.., Ok(mut queues)) = (left, core.queues.get().try_lock()) {
            // What fails here fails again when the first batch is asked for.
            drop(batches.prefetcher(&mut queues, 0));
        }
        batches
    }

    /// An iterator that gives only `error`, and leaves the loader where it is.
    pub(super) fn failed(core: Arc<Core>, error: Error) -> Self {
        let (strategy, cursor) = core.control.read(|control| (control.strategy().clone(), control.cursor.clone()));
        Self {
            core,
            strategy,
            start: cursor,
            // No iterator that moves the cursor has this ticket.
            ticket: u64::MAX,
            passed: 0,
            left: 0,
            ready: None,
            token: None,
            has_had_a_queue: false,
            has_failed: false,
            progress: None,
            failure: Some(error),
        }
    }

    /// Waits for the next batch without moving past it, for a caller that may be interrupted while it converts it.
    #[doc(hidden)]
    pub fn peek(&mut self) -> Option<Result<&Batch>> {
        if self.left == 0 {
            self.end();
            return self.failure.take().map(Err);
        }
        if self.ready.is_none() {
            match self.wait() {
                Ok(batch) => self.ready = Some(batch),
                Err(error) if error.kind() == ErrorKind::Interrupted => return Some(Err(error)),
                Err(error) => {
                    self.discard();
                    return Some(Err(error));
                }
            }
        }
        self.ready.as_ref().map(Ok)
    }

    /// Moves past the next batch as if it had failed, so the loader's state stays before it.
    #[doc(hidden)]
    pub fn discard(&mut self) {
        self.step(1);
    }

    /// Moves past the next batches, at most those that are left, as if they had been given. They are not read.
    #[doc(hidden)]
    pub fn pass_over(&mut self, count: u64) {
        self.step(count);
        self.core.control.update(|control| {
            if control.ticket == self.ticket && count > 0 {
                control.cursor = self.cursor();
                control.resumes = false;
            }
        });
    }

    /// How many samples this rank's last batch of the pass has, and how many ranks end the pass with padding.
    #[doc(hidden)]
    pub fn last_batch(&self) -> (u64, u64) {
        self.strategy.order.last_batch(&self.cursor())
    }

    fn step(&mut self, count: u64) {
        let count = count.min(self.left);
        if count > 0 {
            self.passed += count;
            self.left -= count;
            self.ready = None;
        }
    }

    /// The position of the next batch.
    fn cursor(&self) -> Cursor {
        cursor_after(&self.strategy.order, &self.start, self.passed)
    }

    /// Ends the pass, and moves the loader to the next epoch.
    fn end(&mut self) {
        self.progress = None;
        self.release_queue();
        self.core.control.update(|control| {
            if control.ticket == self.ticket {
                control.move_to(self.start.next_epoch());
            }
        });
    }

    /// Leaves this pass's queue to the next pass, or stops it if the loader has another.
    fn release_queue(&mut self) {
        if let (Some(token), Ok(mut queues)) = (self.token.take(), self.core.queues.get().try_lock())
            && queues.len() > 1
        {
            queues.retain(|queue| !queue.is_of(&token));
        }
    }

    /// The prefetcher that serves this pass, whose queue is then the last of `queues`. If one must be started, it does
    /// not bundle its first `suspects` batches.
    ///
    /// A new pass takes over the latest queue with what it has decoded, since the earlier pass has usually been left. If
    /// that one goes on after all, it starts a queue of its own.
    fn prefetcher<'a>(&mut self, queues: &'a mut Vec<PassQueue>, suspects: usize) -> Result<&'a mut Prefetcher> {
        if self.core.is_closed() {
            queues.clear();
            bail!(InvalidArgument, "the loader is closed");
        }
        let token = self.token.as_ref().expect("a pass with batches left has not ended");
        let found = queues.iter().position(|queue| queue.is_of(token));
        let found = found.or_else(|| queues.iter().position(PassQueue::is_abandoned));
        let found = found.or_else(|| queues.len().checked_sub(1).filter(|_| !self.has_had_a_queue));
        let mut old = found.map(|number| queues.remove(number).prefetcher);
        queues.retain(|queue| !queue.is_abandoned());
        self.has_had_a_queue = true;
        let cursor = self.cursor();
        let prefetcher = match old.take_if(|prefetcher| prefetcher.serves(&self.strategy, &cursor)) {
            Some(prefetcher) => prefetcher,
            None => {
                let upload = |device| BatchDevice::upload(&self.core.schema, device);
                let destinations = self.core.devices()?.into_iter().map(upload).collect::<Result<_>>()?;
                let isolation = Isolation { batches: suspects, tiles: self.has_failed };
                Box::new(Prefetcher::start(self.strategy.clone(), destinations, cursor, isolation, old.map(|old| *old)))
            }
        };
        Ok(&mut queues.push_mut(PassQueue { pass: Arc::downgrade(token), prefetcher }).prefetcher)
    }

    /// Waits for the next batch, and counts it in the statistics.
    fn wait(&mut self) -> Result<Batch> {
        let asked = Instant::now();
        let core = self.core.clone();
        let mut queues = turn(&core)?;
        let mut suspects = 0;
        let (batch, depth) = loop {
            let prefetcher = self.prefetcher(&mut queues, suspects)?;
            let result = prefetcher.next();
            let depth = prefetcher.depth();
            if core.is_closed() {
                queues.clear();
            }
            let failure = match result {
                Ok(batch) => break (batch, depth),
                Err(failure) if failure.error.kind() == ErrorKind::Interrupted => return Err(failure.error),
                Err(failure) => failure,
            };
            // Nothing that a failure may have touched is used again.
            queues.pop();
            self.has_failed = true;
            // Work that several batches shared is done again for each alone, so that the error comes in its own place.
            suspects = failure.suspects;
            if suspects == 0 {
                return Err(failure.error);
            }
        };
        let streams = core.control.update(|control| {
            control.meter.count(&batch, asked);
            control.meter.depth = depth;
            control.streams.clone()
        });
        for stream in streams {
            // SAFETY: whoever gave the stream to the loader vouches for it.
            batch.tensors().for_each(|tensor| unsafe { tensor.record_stream(stream) });
        }
        if let Some(progress) = &mut self.progress {
            progress.advance(batch.tensors().map(Tensor::nbytes).sum(), asked.elapsed(), self.left - 1);
        }
        Ok(batch)
    }
}

/// Locks the queues once no other thread is waiting for a batch. An interrupt ends the wait.
fn turn(core: &Core) -> Result<MutexGuard<'_, Vec<PassQueue>>> {
    loop {
        match core.queues.get().try_lock() {
            Ok(queues) => return Ok(queues),
            Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => thread::sleep(TURN_TICK),
        }
        interrupted()?;
    }
}

impl Iterator for Batches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        if let Err(error) = self.peek()? {
            return Some(Err(error));
        }
        let batch = self.ready.take();
        self.pass_over(1);
        batch.map(Ok)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (usize::try_from(self.left).unwrap_or(usize::MAX), usize::try_from(self.left).ok())
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        self.release_queue();
    }
}

impl std::iter::FusedIterator for Batches {}

impl std::fmt::Debug for Batches {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Batches(epoch {}, {} left)", self.start.epoch, self.left)
    }
}
