//! The settings of a transfer, and the storage at its other end.

use std::{sync::Arc, time::Duration};

use super::{RawFile, RemoteFile};
use crate::io::{
    Direction,
    sys::{self, FOLIO},
};

/// A smaller portion would be mostly overhead, and a larger one would delay an interrupt.
const PORTION_BYTES: (usize, usize) = (64 << 10, 32 << 20);

/// The settings of how a transfer is carried out. None of them changes which bytes are moved.
#[derive(Debug, Clone, Copy)]
pub struct Tuning {
    /// The bytes that a task moves at a time.
    pub task_bytes: usize,
    /// The least number of tasks.
    pub tasks: usize,
    /// The most bytes of one pinned buffer.
    pub pinned_bytes: usize,
    /// A shorter range goes through pinned memory even where there is cuFile.
    pub cufile_bytes: usize,
    /// Whether reads bypass the page cache where they can.
    pub direct_reads: bool,
    /// Whether writes bypass the page cache where they can.
    pub direct_writes: bool,
    /// How long the transfer may make no progress.
    pub timeout: Duration,
}

impl Tuning {
    pub(super) fn portion_bytes(&self, storage: &Storage, on_host: bool) -> usize {
        let asked = match (storage, on_host) {
            // A remote store cuts a long read itself, and knows not to if its server ignores `Range`.
            (Storage::Remote(_), true) => return isize::MAX as usize,
            (Storage::Local(_), true) => self.task_bytes,
            (_, false) => self.task_bytes.min(self.pinned_bytes),
        };
        bounded(asked)
    }

    /// Returns whether a transfer of `len` bytes should bypass the page cache.
    pub(super) fn is_direct(&self, direction: Direction, len: usize) -> bool {
        match direction {
            Direction::Read => self.direct_reads,
            Direction::Write => self.direct_writes && len >= FOLIO,
        }
    }

    /// Returns the bytes that one host function moves in a transfer on a stream.
    pub(super) fn part_bytes(&self) -> usize {
        bounded(self.pinned_bytes)
    }
}

fn bounded(portion_bytes: usize) -> usize {
    portion_bytes.clamp(PORTION_BYTES.0, PORTION_BYTES.1).next_multiple_of(sys::DIRECT_ALIGNMENT)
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
