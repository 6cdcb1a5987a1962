//! Running totals of this process's transfers.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::{
    io::Direction,
    runtime::{PerProcess, generation, lock},
};

static STATE: PerProcess<Mutex<RunningTotals>> = PerProcess::new();

/// The kind of storage access that a transfer is counted under.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TransferRoute {
    /// A local file, by system calls.
    Posix,
    /// A local file, with at least a part by cuFile.
    CuFile,
    /// A local file that its caller treats as mapped.
    Mapped,
    /// An object on a server.
    Http,
}

/// The counts of transfers that have ended.
#[derive(Debug, Clone, Copy, Default)]
pub struct TransferCount {
    /// The number of transfers.
    pub count: u64,
    /// How many of them failed or were cancelled.
    pub failed: u64,
    /// The bytes that they asked for.
    pub requested: u64,
    /// The bytes of those that succeeded.
    pub moved: u64,
    /// Their durations, added up.
    pub duration: Duration,
}

/// The counts of all transfers since the process began.
#[derive(Debug, Clone, Copy, Default)]
pub struct TransferTotals {
    /// The counts for each [`TransferRoute`], of reads and then of writes.
    pub by_route: [[TransferCount; 2]; 4],
    /// The time in which any transfer was under way.
    pub busy: Duration,
}

#[derive(Default)]
struct RunningTotals {
    totals: TransferTotals,
    running: usize,
    /// When `totals.busy` was last brought up to date.
    updated: Option<Instant>,
}

impl RunningTotals {
    fn advance(&mut self) -> Instant {
        let now = Instant::now();
        if let Some(before) = self.updated.replace(now).filter(|_| self.running > 0) {
            self.totals.busy += now - before;
        }
        now
    }
}

impl TransferTotals {
    /// Returns the totals at this moment.
    pub fn now() -> Self {
        let mut state = lock(STATE.get());
        state.advance();
        state.totals
    }
}

/// Counts one transfer in the totals. If this is dropped before [`Self::end`], the transfer counts as failed.
pub(super) struct CountedTransfer {
    direction: Direction,
    route: TransferRoute,
    bytes: u64,
    began: Instant,
    generation: u64,
    used_cufile: AtomicBool,
    ended: AtomicBool,
}

impl CountedTransfer {
    pub fn begin(direction: Direction, route: TransferRoute, bytes: usize) -> Self {
        let mut state = lock(STATE.get());
        let began = state.advance();
        state.running += 1;
        let (used_cufile, ended) = Default::default();
        Self { direction, route, bytes: bytes as u64, began, generation: generation(), used_cufile, ended }
    }

    pub fn used_cufile(&self) {
        self.used_cufile.store(true, Relaxed);
    }

    /// Adds the transfer to the totals. Only the first call has an effect.
    pub fn end(&self, succeeded: bool) {
        if self.ended.swap(true, Relaxed) || self.generation != generation() {
            return;
        }
        let mut state = lock(STATE.get());
        let duration = state.advance() - self.began;
        state.running -= 1;
        let route = if self.used_cufile.load(Relaxed) { TransferRoute::CuFile } else { self.route };
        let counts = &mut state.totals.by_route[route as usize][self.direction as usize];
        counts.count += 1;
        counts.failed += u64::from(!succeeded);
        counts.requested += self.bytes;
        counts.moved += if succeeded { self.bytes } else { 0 };
        counts.duration += duration;
    }
}

impl Drop for CountedTransfer {
    fn drop(&mut self) {
        self.end(false);
    }
}
