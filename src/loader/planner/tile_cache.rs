//! The record of which tile each slot of the shuffle buffer holds, for one column on one device.
//!
//! Each tile is needed until some time of the sampler. Its slot goes to another tile only once the caller has had every
//! sample before that time, and its load has ended. So no slot is written while a batch reads it.

use std::{cmp::Reverse, collections::BinaryHeap};

use foldhash::HashMap;

use crate::loader::column::TileKey;

/// The slots of one column. The one whose tile has been unneeded longest is reused first.
pub struct TileCache {
    capacity: usize,
    slots: Vec<SlotState>,
    by_key: HashMap<TileKey, usize>,
    /// Each slot's number, by a time that is brought up to its `needed_until` only when it comes first.
    by_time: BinaryHeap<Reverse<(u64, usize)>>,
}

struct SlotState {
    key: TileKey,
    needed_until: u64,
    /// Whether the slot's load has yet to succeed, and so may still write.
    is_loading: bool,
}

impl TileCache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, slots: Vec::new(), by_key: HashMap::default(), by_time: BinaryHeap::new() }
    }

    /// Finds the slot of a tile, and keeps the tile at least `until` that time.
    #[inline]
    pub fn find(&mut self, key: &[u64], until: u64) -> Option<usize> {
        let number = *self.by_key.get(key)?;
        let slot = &mut self.slots[number];
        slot.needed_until = slot.needed_until.max(until);
        Some(number)
    }

    #[inline]
    pub fn is_loading(&self, slot: usize) -> bool {
        self.slots[slot].is_loading
    }

    pub fn mark_loaded(&mut self, slot: usize) {
        self.slots[slot].is_loading = false;
    }

    /// Whether so many more tiles can claim a slot, now that the caller has had `delivered` samples.
    pub fn has_room(&mut self, tiles: usize, delivered: u64) -> bool {
        let lacking = tiles.saturating_sub(self.capacity - self.slots.len());
        let reusable: Vec<usize> = std::iter::from_fn(|| self.pop_reusable(delivered)).take(lacking).collect();
        self.by_time.extend(reusable.iter().map(|&number| Reverse((self.slots[number].needed_until, number))));
        reusable.len() == lacking
    }

    /// Gives a slot to a tile that has none, if one is free. The caller must load it.
    pub fn claim(&mut self, key: TileKey, until: u64, delivered: u64) -> Option<usize> {
        let slot = SlotState { key: key.clone(), needed_until: until, is_loading: true };
        let number = if self.slots.len() < self.capacity {
            self.slots.push(slot);
            self.slots.len() - 1
        } else {
            let number = self.pop_reusable(delivered)?;
            self.by_key.remove(&std::mem::replace(&mut self.slots[number], slot).key);
            number
        };
        self.by_time.push(Reverse((until, number)));
        self.by_key.insert(key, number);
        Some(number)
    }

    /// Starts time again from 0. The tiles stay, but none is needed.
    pub fn rewind(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.needed_until = 0);
        self.by_time = (0..self.slots.len()).map(|number| Reverse((0, number))).collect();
    }

    /// Takes the slot that has been unneeded longest out of `by_time`.
    fn pop_reusable(&mut self, delivered: u64) -> Option<usize> {
        let mut loading = Vec::new();
        let mut found = None;
        while found.is_none() && self.by_time.peek().is_some_and(|first| first.0.0 <= delivered) {
            let Reverse((time, number)) = self.by_time.pop()?;
            match self.slots[number] {
                SlotState { needed_until, .. } if needed_until > time => {
                    self.by_time.push(Reverse((needed_until, number)))
                }
                SlotState { is_loading: true, .. } => loading.push(Reverse((time, number))),
                _ => found = Some(number),
            }
        }
        self.by_time.extend(loading);
        found
    }
}
