//! One pass of a loader over an epoch.

use std::{
    sync::{Arc, MutexGuard, TryLockError},
    thread,
    time::{Duration, Instant},
};

use super::{
    Batch,
    control::{Core, PassQueue},
    order::Cursor,
    prefetch::Prefetch,
    progress::Progress,
    strategy::Strategy,
};
use crate::{
    ErrorKind, Tensor,
    error::{Result, bail},
    runtime::interrupted,
};

/// How often an iterator looks whether another thread's has had its batch.
const TURN_TICK: Duration = Duration::from_millis(1);

/// The batches of an epoch.
///
/// An error comes in the place of the batch that it concerns, and the loader's state stays before that batch. Asking
/// again skips it.
pub struct Batches {
    core: Arc<Core>,
    strategy: Arc<Strategy>,
    cursor: Cursor,
    ticket: u64,
    /// How many batches are still to come.
    left: u64,
    /// The next batch, once it has been waited for and until it is given.
    ready: Option<Batch>,
    /// The token by which a queue knows this pass, until the pass ends.
    token: Option<Arc<()>>,
    has_had_a_queue: bool,
    progress: Option<Progress>,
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
            cursor,
            ticket,
            left,
            ready: None,
            token: Some(Arc::new(())),
            has_had_a_queue: false,
            progress,
        };
        if let (1.., Ok(mut queues)) = (left, core.queues.get().try_lock()) {
            // What fails here fails again when the first batch is asked for.
            drop(batches.prefetch(&mut queues, 0));
        }
        batches
    }

    /// Waits for the next batch without moving past it, for a caller that may be interrupted while it converts it.
    #[doc(hidden)]
    pub fn peek(&mut self) -> Option<Result<&Batch>> {
        if self.left == 0 {
            self.end();
            return None;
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

    /// Moves past the next batch as past one that has failed: the loader's state stays before it.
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
                control.cursor = self.cursor.clone();
                control.resumes = false;
            }
        });
    }

    /// The samples in this rank's last batch of the pass, and how many ranks end the pass with padding.
    #[doc(hidden)]
    pub fn last_batch(&self) -> (u64, u64) {
        self.strategy.order.last_batch(&self.cursor)
    }

    fn step(&mut self, count: u64) {
        let count = count.min(self.left);
        if count > 0 {
            self.cursor = self.after(count);
            self.left -= count;
            self.ready = None;
        }
    }

    /// The cursor after this many more batches.
    fn after(&self, batches: u64) -> Cursor {
        let samples = self.strategy.order.batching.size.saturating_mul(batches);
        Cursor { taken: self.cursor.taken.saturating_add(samples), ..self.cursor.clone() }
    }

    fn end(&mut self) {
        self.progress = None;
        self.release_queue();
        self.core.control.update(|control| {
            if control.ticket == self.ticket {
                control.move_to(self.cursor.next_epoch());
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

    /// The queue that serves this pass, which is then the last of `queues`.
    ///
    /// A new pass takes over the latest queue with what it has decoded, since the earlier pass has usually been left. If
    /// that one goes on after all, it starts a queue of its own.
    fn prefetch<'a>(&mut self, queues: &'a mut Vec<PassQueue>, alone: usize) -> Result<&'a mut Prefetch> {
        if self.core.is_closed() {
            queues.clear();
            bail!(InvalidArgument, "the loader is closed");
        }
        let token = self.token.as_ref().expect("a pass with batches left has not ended");
        let found = queues.iter().position(|queue| queue.is_of(token));
        let found = found.or_else(|| queues.iter().position(PassQueue::is_abandoned));
        let found = found.or_else(|| queues.len().checked_sub(1).filter(|_| !self.has_had_a_queue));
        let mut old = found.map(|number| queues.remove(number).prefetch);
        queues.retain(|queue| !queue.is_abandoned());
        self.has_had_a_queue = true;
        let prefetch = match old.take_if(|prefetch| prefetch.serves(&self.strategy, &self.cursor)) {
            Some(prefetch) => prefetch,
            None => {
                let buffers = old.map(|old| old.into_buffers(&self.strategy)).unwrap_or_default();
                Box::new(Prefetch::start(
                    self.strategy.clone(),
                    self.core.devices()?,
                    self.cursor.clone(),
                    buffers,
                    alone,
                ))
            }
        };
        Ok(&mut queues.push_mut(PassQueue { pass: Arc::downgrade(token), prefetch }).prefetch)
    }

    fn wait(&mut self) -> Result<Batch> {
        let asked = Instant::now();
        let core = self.core.clone();
        let following = if self.left > 1 { self.after(1) } else { self.cursor.next_epoch() };
        let mut queues = turn(&core)?;
        let mut alone = 0;
        let (batch, depth) = loop {
            let prefetch = self.prefetch(&mut queues, alone)?;
            let result = prefetch.next(following.clone());
            let has_failed = result.as_ref().is_err_and(|error| error.kind() != ErrorKind::Interrupted);
            let depth = prefetch.depth();
            alone = prefetch.suspects();
            // Nothing that a failure may have touched is used again.
            if has_failed {
                queues.pop();
            }
            if core.is_closed() {
                queues.clear();
            }
            // The batches of a bundle that has failed are read one by one, so that the error comes in its own place.
            if !has_failed || alone == 1 {
                break (result?, depth);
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

/// Waits, open to an interrupt, until no other thread is waiting for a batch.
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
        write!(f, "Batches(epoch {}, {} left)", self.cursor.epoch, self.left)
    }
}
