//! The state that a loader shares with its iterators.

use std::sync::{
    Arc, Mutex, Weak,
    atomic::{AtomicBool, Ordering},
};

use super::{
    fork_safe::ForkSafe, order::Cursor, prefetch::Prefetcher, schema::Schema, stats::Meter, strategy::Strategy,
};
use crate::{Device, error::Result, runtime::PerProcess};

/// Everything that a loader and its iterators have in common.
pub struct Core {
    pub schema: Arc<Schema>,
    pub devices: Vec<Option<Device>>,
    pub progress: bool,
    /// The mutex of this value is never held during a wait.
    pub control: ForkSafe<Control>,
    /// The queue of each pass that is under way, which is usually one. The mutex is held while a batch is waited for.
    pub queues: PerProcess<Mutex<Vec<PassQueue>>>,
    pub closed: AtomicBool,
}

impl Core {
    /// The devices of this process, which in a forked child may not be its parent's.
    pub fn devices(&self) -> Result<Vec<Device>> {
        self.devices.iter().map(|&device| self.schema.engine.device(device)).collect()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }
}

/// A queue of batches, with the token of the pass that it serves.
pub struct PassQueue {
    pub pass: Weak<()>,
    pub prefetcher: Box<Prefetcher>,
}

impl PassQueue {
    pub fn is_of(&self, token: &Arc<()>) -> bool {
        self.pass.as_ptr() == Arc::as_ptr(token)
    }

    /// Whether the queue's pass has ended or been dropped.
    pub fn is_abandoned(&self) -> bool {
        self.pass.strong_count() == 0
    }
}

/// A loader's position, and everything else that changes while it runs.
#[derive(Clone)]
pub struct Control {
    /// The strategy of every epoch but that of `version_1`.
    pub usual: Arc<Strategy>,
    /// The samples and the order that a version 1 state was saved for, until the cursor leaves its epoch.
    pub version_1: Option<Arc<Strategy>>,
    pub cursor: Cursor,
    /// Whether the next iterator goes on from the cursor, instead of beginning the next epoch.
    pub resumes: bool,
    /// The number of the iterator that moves the cursor. Earlier iterators go on, but no longer change the position.
    pub ticket: u64,
    pub meter: Meter,
    /// The CUDA streams that use every batch.
    pub streams: Vec<usize>,
}

impl Control {
    /// The strategy of the cursor's epoch.
    pub fn strategy(&self) -> &Arc<Strategy> {
        self.version_1.as_ref().unwrap_or(&self.usual)
    }

    /// Makes the next iterator go on from `cursor`.
    pub fn move_to(&mut self, cursor: Cursor) {
        self.ticket += u64::from(cursor != self.cursor);
        if cursor.epoch != self.cursor.epoch {
            self.version_1 = None;
        }
        self.cursor = cursor;
        self.resumes = true;
    }
}
