//! Deferred work. An operation runs only when the host waits for something that depends on it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use crate::memory::Memory;
use crate::order::{Actor, Clock, Stamp};
use crate::panel::Panel;

/// The state that running work acts on.
pub struct Machine {
    pub memory: Memory,
    pub panel: Panel,
    /// The error that has poisoned each device's context.
    pub sticky: HashMap<usize, i32>,
}

pub type Work = Box<dyn FnOnce(&mut Machine, &Actor) + Send>;

/// Pinned memory that a pending copy uses, with a hash that shows whether the host has changed it.
struct Guard {
    range: Range<u64>,
    hash: u64,
}

fn hash(memory: &Memory, range: &Range<u64>) -> u64 {
    let size = range.end - range.start;
    require!(memory.holder(range.start, size).is_ok(), "pinned memory at {:#x} was freed under a copy", range.start);
    // SAFETY: the range is in a live allocation of host memory.
    let bytes = unsafe { std::slice::from_raw_parts(range.start as *const u8, size as usize) };
    let mix = |hash: u64, word: u64| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    let (words, tail) = bytes.as_chunks();
    words.iter().map(|word| u64::from_le_bytes(*word)).chain(tail.iter().map(|&byte| byte.into())).fold(0, mix)
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

pub struct Operation {
    pub name: String,
    pub stream: usize,
    pub device: usize,
    pub after: Clock,
    /// The work to run. An operation that has none is a stall.
    pub work: Option<Work>,
    pub pinned: Vec<Range<u64>>,
}

#[derive(Default)]
pub struct Queue {
    pending: BTreeMap<u64, (Operation, Vec<Guard>)>,
    next_number: u64,
}

impl Queue {
    /// Queues an operation, and returns its number and the clock of its end.
    pub fn push(&mut self, memory: &Memory, mut operation: Operation) -> (u64, Clock) {
        let number = self.take_number();
        operation.after.retain(|number| self.pending.contains_key(&number));
        operation.after.raise(operation.stream, number);
        let guards = operation.pinned.drain(..).map(|range| Guard { hash: hash(memory, &range), range }).collect();
        let end = operation.after.clone();
        self.pending.insert(number, (operation, guards));
        (number, end)
    }

    fn take_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number - 1
    }

    /// Whether a pending copy uses any of this pinned memory.
    pub fn is_guarded(&self, range: &Range<u64>) -> bool {
        self.pending.values().flat_map(|(_, guards)| guards).any(|guard| overlap(&guard.range, range))
    }

    fn before<'a>(&'a self, end: &'a Clock) -> impl Iterator<Item = (u64, &'a Operation)> {
        let all = self.pending.iter().map(|(&number, (operation, _))| (number, operation));
        all.filter(|(number, operation)| end.covers(operation.stream, *number))
    }

    pub fn is_done(&self, end: &Clock) -> bool {
        self.before(end).next().is_none()
    }

    pub fn is_stalled(&self, panel: &Panel, end: &Clock) -> bool {
        self.before(end).any(|(_, operation)| operation.work.is_none() || panel.is_on("hang"))
    }

    pub fn resume(&mut self) {
        for (operation, _) in self.pending.values_mut() {
            operation.work.get_or_insert_with(|| Box::new(|_, _| {}));
        }
    }

    /// The clock at which all of a device's pending work has ended.
    pub fn end_of_device(&self, device: usize) -> Clock {
        let mut end = Clock::default();
        let all = self.pending.values().map(|(operation, _)| operation);
        all.filter(|operation| operation.device == device).for_each(|operation| end.join(&operation.after));
        end
    }

    /// Runs the operations that come before `end`, and no others.
    pub fn run_until(&mut self, machine: &mut Machine, end: &Clock) {
        for number in self.before(end).map(|(number, _)| number).collect::<Vec<_>>() {
            let (operation, guards) = self.pending.remove(&number).expect("it is pending");
            let Operation { name, stream, device, after, work, .. } = operation;
            if machine.sticky.contains_key(&device) {
                continue;
            }
            let actor = self.actor(name, stream, number, device, after);
            for guard in guards {
                require!(
                    hash(&machine.memory, &guard.range) == guard.hash,
                    "{}: the pinned buffer at {:#x} was reused early: the host changed it without waiting for the copy",
                    actor.stamp,
                    guard.range.start
                );
            }
            work.expect("the caller has checked for stalls")(machine, &actor);
            self.accept_writes(&mut machine.memory);
        }
    }

    /// Returns an actor for work that the host does at once, on no stream.
    pub fn host_actor(&mut self, name: &str, device: usize) -> Actor {
        let number = self.take_number();
        self.actor(name.to_owned(), 0, number, device, Clock::default())
    }

    fn actor(&self, name: String, stream: usize, number: u64, device: usize, after: Clock) -> Actor {
        let oldest = self.pending.iter().find(|(_, (operation, _))| operation.work.is_some());
        let horizon = oldest.map_or(number, |(&oldest, _)| oldest.min(number));
        Actor { stamp: Arc::new(Stamp { name, stream, number, known_from: self.next_number }), after, device, horizon }
    }

    /// Bytes that an operation wrote to pinned memory do not count as changed by the host. If that write races, the
    /// shadow reports it.
    pub fn accept_writes(&mut self, memory: &mut Memory) {
        let written = std::mem::take(&mut memory.host_writes);
        if !written.is_empty() {
            let guards = self.pending.values_mut().flat_map(|(_, guards)| guards);
            for guard in guards.filter(|guard| written.iter().any(|range| overlap(range, &guard.range))) {
                guard.hash = hash(memory, &guard.range);
            }
        }
    }
}
