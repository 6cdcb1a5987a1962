//! What a transfer is given besides its memory.

use std::{sync::Arc, time::Duration};

use super::{RawFile, RemoteFile};
use crate::io::{
    Direction,
    sys::{self, FOLIO},
};

/// A smaller batch would be mostly overhead, and a larger one would delay an interrupt.
const BATCH_BYTES: (usize, usize) = (64 << 10, 32 << 20);

/// How a transfer is carried out. None of it changes what is moved.
#[derive(Debug, Clone, Copy)]
pub struct Tuning {
    /// The bytes that a task moves at a time.
    pub task_bytes: usize,
    /// The least number of tasks.
    pub tasks: usize,
    /// The most bytes of one pinned buffer.
    pub pinned_bytes: usize,
    /// A shorter span goes through pinned memory even where there is cuFile.
    pub cufile_bytes: usize,
    /// Whether reads bypass the page cache where they can.
    pub direct_reads: bool,
    /// Whether writes do.
    pub direct_writes: bool,
    /// How long it may make no progress.
    pub timeout: Duration,
}

impl Tuning {
    pub(super) fn batch_bytes(&self, storage: &Storage, on_host: bool) -> usize {
        let asked = match (storage, on_host) {
            // A remote store cuts a long read itself, and knows not to if its server ignores `Range`.
            (Storage::Remote(_), true) => return isize::MAX as usize,
            (Storage::Local(_), true) => self.task_bytes,
            (_, false) => self.task_bytes.min(self.pinned_bytes),
        };
        bounded(asked)
    }

    /// Whether a transfer of `len` bytes should bypass the page cache.
    pub(super) fn is_direct(&self, direction: Direction, len: usize) -> bool {
        match direction {
            Direction::Read => self.direct_reads,
            Direction::Write => self.direct_writes && len >= FOLIO,
        }
    }

    /// The bytes that one host function of a transfer on a stream moves.
    pub(super) fn part_bytes(&self) -> usize {
        bounded(self.pinned_bytes)
    }
}

fn bounded(batch_bytes: usize) -> usize {
    batch_bytes.clamp(BATCH_BYTES.0, BATCH_BYTES.1).next_multiple_of(sys::DIRECT_ALIGNMENT)
}

/// The other end of a transfer.
#[derive(Clone)]
pub enum Storage {
    /// A local file.
    Local(Arc<RawFile>),
    /// An object on a server, which can only be read.
    Remote(Arc<RemoteFile>),
}

impl Storage {
    pub(super) fn name(&self) -> &str {
        match self {
            Self::Local(file) => &file.name,
            Self::Remote(object) => &object.name,
        }
    }
}
