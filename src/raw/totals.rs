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

static STATE: PerProcess<Mutex<State>> = PerProcess::new();

/// What a transfer is counted under.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// A local file, by system calls.
    Posix,
    /// A local file, with at least a part by cuFile.
    CuFile,
    /// A local file that its caller treats as mapped.
    Mapped,
    /// An object on a server.
    Http,
}

/// Transfers that have ended.
#[derive(Debug, Clone, Copy, Default)]
pub struct TransferCount {
    /// How many there were.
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

/// All that has happened since the process began.
#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    /// By [`Route`], reads and then writes.
    pub tallies: [[TransferCount; 2]; 4],
    /// The time in which any transfer was under way.
    pub busy: Duration,
}

#[derive(Default)]
struct State {
    totals: Totals,
    running: usize,
    /// When `totals.busy` was last brought up to date.
    updated: Option<Instant>,
}

impl State {
    fn advance(&mut self) -> Instant {
        let now = Instant::now();
        if let Some(before) = self.updated.replace(now).filter(|_| self.running > 0) {
            self.totals.busy += now - before;
        }
        now
    }
}

impl Totals {
    /// The totals at this moment.
    pub fn now() -> Self {
        let mut state = lock(STATE.get());
        state.advance();
        state.totals
    }
}

/// One transfer, which counts as failed if it is dropped before it ends.
pub(super) struct Operation {
    direction: Direction,
    route: Route,
    bytes: u64,
    began: Instant,
    generation: u64,
    used_cufile: AtomicBool,
    ended: AtomicBool,
}

impl Operation {
    pub fn begin(direction: Direction, route: Route, bytes: usize) -> Self {
        let mut state = lock(STATE.get());
        let began = state.advance();
        state.running += 1;
        let (used_cufile, ended) = Default::default();
        Self { direction, route, bytes: bytes as u64, began, generation: generation(), used_cufile, ended }
    }

    pub fn used_cufile(&self) {
        self.used_cufile.store(true, Relaxed);
    }

    /// Counts the transfer, the first time.
    pub fn end(&self, succeeded: bool) {
        if self.ended.swap(true, Relaxed) || self.generation != generation() {
            return;
        }
        let mut state = lock(STATE.get());
        let duration = state.advance() - self.began;
        state.running -= 1;
        let route = if self.used_cufile.load(Relaxed) { Route::CuFile } else { self.route };
        let tally = &mut state.totals.tallies[route as usize][self.direction as usize];
        tally.count += 1;
        tally.failed += u64::from(!succeeded);
        tally.requested += self.bytes;
        tally.moved += if succeeded { self.bytes } else { 0 };
        tally.duration += duration;
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.end(false);
    }
}
