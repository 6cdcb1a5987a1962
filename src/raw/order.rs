//! Keeps transfers that touch the same bytes in the order in which they were started.
//!
//! Each transfer takes a [`Turn`] when it starts, which records the bytes of the file and of memory that it uses. It
//! waits for each earlier turn that changes what it uses, or uses what it changes. All others run side by side.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use tokio::sync::oneshot;

use crate::{
    io::Direction,
    runtime::{PerProcess, generation, lock, named_wait},
};

static TABLE: PerProcess<Mutex<TurnTable>> = PerProcess::new();

/// The space that a range of bytes lies in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Space {
    /// The addresses of the host and of all devices.
    Memory,
    /// A file, by whichever path and handle it is reached.
    File { device: u64, inode: u64 },
}

/// Bytes that a transfer uses.
#[derive(Clone)]
pub(super) struct Access {
    pub space: Space,
    pub bytes: Range<u64>,
    pub is_write: bool,
}

impl Access {
    pub fn of_memory(start: *const u8, len: usize, direction: Direction) -> Self {
        let start = start.addr() as u64;
        Self { space: Space::Memory, bytes: start..start + len as u64, is_write: direction == Direction::Read }
    }
}

/// Says what carries a transfer out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Runner {
    /// The transfer is a job, which has its own deadline.
    Job,
    /// The transfer is queued on a caller's CUDA stream.
    Stream,
    /// The transfer has failed, and only its requests that storage has not answered are left.
    Abandoned,
}

struct TurnState {
    runner: Runner,
    /// Dropping these wakes the transfers that wait for this one.
    waiters: Vec<oneshot::Sender<()>>,
}

#[derive(Default)]
struct TurnTable {
    next_number: u64,
    entries: BTreeMap<u64, TurnState>,
    /// The end of each access, keyed by its space, whether it writes, its start and the number of its turn.
    ends: BTreeMap<(Space, bool, u64, u64), u64>,
    /// The longest read and the longest write since the table was last empty, which bound the search for an overlap.
    longest: [u64; 2],
}

impl TurnTable {
    /// Finds a turn before `number` that one of `accesses` must follow. Two transfers on streams never conflict here,
    /// since a stream orders its own, and the caller orders those of different streams.
    fn find_conflict(&self, accesses: &[Access], number: u64, runner: Runner) -> Option<u64> {
        let among = |Access { space, bytes, .. }: &Access, writes: bool| {
            let least_start = bytes.start.saturating_sub(self.longest[usize::from(writes)]);
            let near = self.ends.range((*space, writes, least_start, 0)..(*space, writes, bytes.end, 0));
            let mut overlapping = near.rev().filter(|(_, end)| **end > bytes.start).map(|(key, _)| key.3);
            overlapping
                .find(|other| *other < number && (runner != Runner::Stream || self.entries[other].runner != runner))
        };
        let mut used = accesses.iter().filter(|access| !access.bytes.is_empty());
        used.find_map(|access| among(access, true).or_else(|| access.is_write.then(|| among(access, false))?))
    }
}

/// A transfer's place in the order. Later transfers of the same bytes wait until it is dropped, so every request that
/// may still change those bytes keeps it.
pub(super) struct Turn {
    number: u64,
    accesses: [Access; 2],
    runner: Runner,
    must_wait: bool,
    generation: u64,
}

impl Turn {
    pub fn take(accesses: [Access; 2], runner: Runner) -> Arc<Self> {
        let mut table = lock(TABLE.get());
        let number = table.next_number;
        table.next_number += 1;
        let must_wait = table.find_conflict(&accesses, number, runner).is_some();
        table.entries.insert(number, TurnState { runner, waiters: Vec::new() });
        for Access { space, bytes, is_write } in accesses.iter().filter(|access| !access.bytes.is_empty()) {
            table.ends.insert((*space, *is_write, bytes.start, number), bytes.end);
            let longest = &mut table.longest[usize::from(*is_write)];
            *longest = (bytes.end - bytes.start).max(*longest);
        }
        Arc::new(Self { number, accesses, runner, must_wait, generation: generation() })
    }

    /// Waits for the earlier transfers that this one must follow. A timeout names the file `name`.
    pub async fn wait(&self, name: &str) {
        if self.must_wait {
            wait_for_earlier(name, &self.accesses, self.number, self.runner).await;
        }
    }

    /// Tells the transfers that wait for this one that it has moved on, so that they do not time out.
    pub fn show_progress(&self) {
        self.update(|_| {});
    }

    /// Notes that the transfer has failed. Those that wait for it now wait for storage.
    pub fn abandon(&self) {
        self.update(|entry| entry.runner = Runner::Abandoned);
    }

    fn update(&self, change: impl FnOnce(&mut TurnState)) {
        let is_ours = self.generation == generation();
        let waiters = lock(TABLE.get()).entries.get_mut(&self.number).filter(|_| is_ours).map(|entry| {
            change(entry);
            std::mem::take(&mut entry.waiters)
        });
        // The waiters are woken outside the lock.
        drop(waiters);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if self.generation != generation() {
            return;
        }
        let mut table = lock(TABLE.get());
        for Access { space, bytes, is_write } in &self.accesses {
            table.ends.remove(&(*space, *is_write, bytes.start, self.number));
        }
        let entry = table.entries.remove(&self.number);
        if table.entries.is_empty() {
            table.longest = [0; 2];
        }
        // Its waiters are woken outside the lock.
        drop(table);
        drop(entry);
    }
}

/// Waits for the transfers under way that `access` must follow. It is for a call that takes no turn of its own.
pub(super) async fn wait_for_all(name: &str, access: Access) {
    let number = lock(TABLE.get()).next_number;
    wait_for_earlier(name, &[access], number, Runner::Job).await;
}

async fn wait_for_earlier(name: &str, accesses: &[Access], number: u64, runner: Runner) {
    let next_wait = || {
        let mut table = lock(TABLE.get());
        let conflict = table.find_conflict(accesses, number, runner)?;
        let entry = table.entries.get_mut(&conflict)?;
        let (sender, changed) = oneshot::channel();
        entry.waiters.push(sender);
        Some((entry.runner, changed))
    };
    while let Some((runner, changed)) = next_wait() {
        let _ = match runner {
            // A job that only queues behind another has not stalled, however long that one takes.
            Runner::Job => changed.await,
            Runner::Stream => named_wait(name, "", "an earlier transfer on a CUDA stream", changed).await,
            Runner::Abandoned => {
                named_wait(name, "", "storage to answer an earlier transfer that failed", changed).await
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn a_turn_waits_exactly_if_it_shares_a_byte_with_an_earlier_one_and_either_writes(
            drawn in vec((0..2u64, 0..60u64, 0..20u64, any::<bool>()), 1..12),
        ) {
            let access = |&(inode, start, len, is_write): &(u64, u64, u64, bool)| {
                Access { space: Space::File { device: u64::MAX, inode }, bytes: start..start + len, is_write }
            };
            let accesses: Vec<Access> = drawn.iter().map(access).collect();
            let no_memory = Access::of_memory(std::ptr::null(), 0, Direction::Read);
            let take = |access: &Access| Turn::take([access.clone(), no_memory.clone()], Runner::Job);
            let turns: Vec<_> = accesses.iter().map(take).collect();
            for (index, own) in accesses.iter().enumerate() {
                let conflicts = |other: &Access| {
                    let shares_a_byte = own.bytes.clone().any(|byte| other.bytes.contains(&byte));
                    own.space == other.space && shares_a_byte && (own.is_write || other.is_write)
                };
                prop_assert_eq!(turns[index].must_wait, accesses[..index].iter().any(conflicts));
            }
        }
    }
}
