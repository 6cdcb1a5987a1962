//! Divides an epoch's slots among the ranks, and divides the unseen ones anew when the number of ranks changes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Batching;
use crate::loader::ranges::{Ranges, section};

/// This process's rank, and the number of ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ranks {
    pub rank: u64,
    pub world_size: u64,
}

/// A part of an epoch in which each of `world_size` ranks took `taken` samples, or all that it had.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stage {
    pub world_size: u64,
    pub taken: u64,
}

/// A rank's position in its epoch. Ranks that have taken the same number of batches differ only in `ranks.rank`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cursor {
    pub epoch: u64,
    /// The stages of this epoch under other numbers of ranks.
    pub earlier: Vec<Stage>,
    pub ranks: Ranks,
    /// The samples that this rank has taken in the present stage. A short batch counts as a full one.
    pub taken: u64,
}

impl Cursor {
    /// The cursor before the first batch of an epoch.
    pub fn start(epoch: u64, ranks: Ranks) -> Self {
        Self { epoch, earlier: Vec::new(), ranks, taken: 0 }
    }

    pub fn next_epoch(&self) -> Self {
        Self::start(self.epoch.wrapping_add(1), self.ranks)
    }

    /// Lets these ranks take what is left of the epoch.
    pub fn hand_to(&mut self, ranks: Ranks) {
        if ranks.world_size != self.ranks.world_size && self.taken > 0 {
            self.earlier.push(Stage { world_size: self.ranks.world_size, taken: std::mem::take(&mut self.taken) });
        }
        self.ranks = ranks;
    }
}

/// The slots that one rank takes in the present stage of an epoch.
pub struct RankShare {
    slots: Ranges,
    /// The slot that is repeated as padding.
    spare: u64,
    /// How many samples the rank may take, padding included.
    pub len: u64,
    /// How many ranks end the epoch with a sample of padding.
    pub padded_ranks: u64,
}

impl RankShare {
    pub fn new(slots: u64, earlier: &[Stage], ranks: Ranks, batching: Batching) -> Self {
        let left = earlier.iter().fold(std::iter::once(0..slots).collect(), |left: Ranges, stage| {
            let sections = (0..stage.world_size).map(|rank| section(left.len(), stage.world_size, rank));
            sections.flat_map(|section| left.slice(section.start.saturating_add(stage.taken)..section.end)).collect()
        });
        let slots: Ranges = left.slice(section(left.len(), ranks.world_size, ranks.rank)).collect();
        let len = match batching {
            Batching { pad: false, .. } => slots.len(),
            Batching { drop_last: true, .. } => left.len() / ranks.world_size,
            _ => left.len().div_ceil(ranks.world_size),
        };
        // The padding repeats a sample of the batch before: that is likely still decoded, and is not in the last batch.
        let spare = match (slots.len(), left.len()) {
            (_, 0) => 0,
            (0, all) => left.at(ranks.rank % all),
            (own, _) => slots.at(own.saturating_sub(batching.size)),
        };
        let padded_ranks = if batching.pad { (len * ranks.world_size).saturating_sub(left.len()) } else { 0 };
        Self { slots, spare, len, padded_ranks }
    }

    /// How many of the rank's samples are not padding.
    pub fn own(&self) -> u64 {
        self.slots.len()
    }

    /// The slot at `place` with those that follow it without a gap, and whether it is padding.
    #[inline]
    pub fn slots(&self, place: u64) -> (Range<u64>, bool) {
        if place < self.own() { (self.slots.from(place), false) } else { (self.spare..self.spare + 1, true) }
    }
}
