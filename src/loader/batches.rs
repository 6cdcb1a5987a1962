//! One pass of a loader over an epoch.

use std::{
    sync::{Arc, MutexGuard, TryLockError},
    thread,
    time::{Duration, Instant},
};

use super::{Batch, Core, order::Cursor, prefetch::Prefetch, progress::Progress, strategy::Strategy};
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
    progress: Option<Progress>,
}

impl Batches {
    pub(super) fn new(core: Arc<Core>) -> Self {
        let mut control = core.control.lock();
        if !std::mem::replace(&mut control.resumes, false) {
            control.cursor = control.cursor.next_epoch();
        }
        control.ticket += 1;
        let (strategy, cursor, ticket) = (control.strategy.clone(), control.cursor.clone(), control.ticket);
        drop(control);
        let left = strategy.order.batches_after(&cursor);
        let all = strategy.order.batches(cursor.ranks).max(left);
        let progress = (core.progress && cursor.ranks.rank == 0).then(|| Progress::new(cursor.epoch, all - left, all));
        let batches = Self { core, strategy, cursor, ticket, left, progress };
        if let (1.., Ok(mut slot)) = (left, batches.core.prefetch.get().try_lock()) {
            // What fails here fails again when the first batch is asked for.
            drop(batches.prefetch(&mut slot, 0));
        }
        batches
    }

    /// The loader's one queue, made to serve this iterator. It keeps what it has decoded.
    fn prefetch<'a>(&self, slot: &'a mut Option<Prefetch>, alone: usize) -> Result<&'a mut Prefetch> {
        if self.core.control.lock().is_closed {
            *slot = None;
            bail!(InvalidArgument, "the loader is closed");
        }
        if !slot.as_mut().is_some_and(|prefetch| prefetch.serves(&self.strategy, &self.cursor)) {
            let buffers = slot.take().map(|old| old.into_buffers(&self.strategy)).unwrap_or_default();
            *slot =
                Some(Prefetch::start(self.strategy.clone(), self.core.devices()?, self.cursor.clone(), buffers, alone));
        }
        Ok(slot.as_mut().expect("it is there or was put there"))
    }

    /// Waits, open to an interrupt, until no other thread is waiting for a batch.
    fn turn(&self) -> Result<MutexGuard<'_, Option<Prefetch>>> {
        loop {
            match self.core.prefetch.get().try_lock() {
                Ok(slot) => return Ok(slot),
                Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => thread::sleep(TURN_TICK),
            }
            interrupted()?;
        }
    }

    fn advanced(&self) -> Cursor {
        Cursor { taken: self.cursor.taken.saturating_add(self.strategy.order.batching.size), ..self.cursor.clone() }
    }

    fn wait(&self, asked: Instant) -> Result<Batch> {
        let mut slot = self.turn()?;
        let mut alone = 0;
        let (batch, depth) = loop {
            let prefetch = self.prefetch(&mut slot, alone)?;
            let result = prefetch.next(if self.left > 1 { self.advanced() } else { self.cursor.next_epoch() });
            let has_failed = result.as_ref().is_err_and(|error| error.kind() != ErrorKind::Interrupted);
            let depth = prefetch.depth();
            alone = prefetch.suspects();
            // Nothing that a failure may have touched is used again.
            if has_failed || self.core.control.lock().is_closed {
                *slot = None;
            }
            // The batches of a bundle that has failed are read one by one, so that the error comes in its own place.
            if !has_failed || alone == 1 {
                break (result?, depth);
            }
        };
        let mut control = self.core.control.lock();
        control.meter.count(&batch, asked);
        control.meter.depth = depth;
        if control.ticket == self.ticket {
            (control.cursor, control.resumes) = (self.advanced(), false);
        }
        let streams = control.streams.clone();
        drop(control);
        for stream in streams {
            // SAFETY: whoever gave the stream to the loader vouches for it.
            batch.tensors().for_each(|tensor| unsafe { tensor.record_stream(stream) });
        }
        Ok(batch)
    }
}

impl Iterator for Batches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        if self.left == 0 {
            self.progress = None;
            let mut control = self.core.control.lock();
            if control.ticket == self.ticket {
                control.move_to(self.cursor.next_epoch());
            }
            return None;
        }
        let asked = Instant::now();
        let result = self.wait(asked);
        if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
            (self.cursor, self.left) = (self.advanced(), self.left - 1);
        }
        if let (Some(progress), Ok(batch)) = (&mut self.progress, &result) {
            progress.advance(batch.tensors().map(Tensor::nbytes).sum(), asked.elapsed());
        }
        Some(result)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (usize::try_from(self.left).unwrap_or(usize::MAX), usize::try_from(self.left).ok())
    }
}

impl std::iter::FusedIterator for Batches {}

impl std::fmt::Debug for Batches {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Batches(epoch {}, {} left)", self.cursor.epoch, self.left)
    }
}
