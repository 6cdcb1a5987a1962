//! Happens-before between operations on streams.
//!
//! Operations are numbered as they are queued, and run only when the host waits for them. So an operation that has run
//! is before everything queued afterwards, and a clock need only name work that is still pending.

use std::sync::Arc;

/// For each stream, the number of its last operation that is known to come first.
#[derive(Clone, Default)]
pub struct Clock(Vec<(usize, u64)>);

impl Clock {
    pub fn covers(&self, stream: usize, number: u64) -> bool {
        self.0.iter().any(|&(known, last)| known == stream && number <= last)
    }

    pub fn raise(&mut self, stream: usize, number: u64) {
        match self.0.iter_mut().find(|(known, _)| *known == stream) {
            Some((_, last)) => *last = number.max(*last),
            None => self.0.push((stream, number)),
        }
    }

    pub fn join(&mut self, other: &Self) {
        other.0.iter().for_each(|&(stream, number)| self.raise(stream, number));
    }

    pub fn retain(&mut self, is_pending: impl Fn(u64) -> bool) {
        self.0.retain(|&(_, number)| is_pending(number));
    }
}

/// What memory remembers of an operation that has run.
pub struct Stamp {
    pub name: String,
    pub stream: usize,
    pub number: u64,
    /// The number of the first operation queued after this one ran.
    pub known_from: u64,
}

impl std::fmt::Display for Stamp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (operation {}, stream {:#x})", self.name, self.number, self.stream)
    }
}

/// The operation that is running.
pub struct Actor {
    pub stamp: Arc<Stamp>,
    pub after: Clock,
    pub device: usize,
    /// The lowest number among this operation and the pending ones. An operation that was known to have run by then can
    /// no longer race with anything.
    pub horizon: u64,
}

impl Actor {
    pub fn follows(&self, other: &Stamp) -> bool {
        other.known_from <= self.stamp.number || self.after.covers(other.stream, other.number)
    }
}
