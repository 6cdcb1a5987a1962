//! A sample, as the sampler hands it to the planner: where it is, and how it is turned.

use std::{ops::Range, sync::Arc};

use super::crop::Origin;

/// One entry of a batch.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sample {
    /// The sample's position along the sample dimension, or the number of its source.
    pub position: u64,
    /// The first pixel of the sample's box, before any flip or turn. It lies outside the data only with padded edges.
    pub origin: Origin,
    /// Bit `i` is set if dimension `i` of the loader's `flip` is reversed.
    pub flips: u32,
    /// The number of quarter turns that follow the flips, as `k` in `numpy.rot90`.
    pub turns: u8,
    pub steps: Steps,
    /// Whether the sample only repeats another, so that the ranks stay in step.
    pub padding: bool,
}

/// How the offsets of a sample lead to the positions that it reads.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Steps {
    /// Each offset is added to the sample's position.
    #[default]
    Regular,
    /// The window reaches outside this episode, whose nearest step is read instead.
    Clamped(Range<u64>),
    /// These offsets stand for durations that cross a gap in time, and each is paired with the position that it reads.
    /// The list is sorted. Other offsets are added to the sample's position.
    Listed(Arc<[(i64, u64)]>),
}

impl Sample {
    /// The position that this sample reads at one of its offsets.
    #[inline]
    pub fn position_at(&self, offset: i64) -> u64 {
        let regular = self.position.saturating_add_signed(offset);
        match &self.steps {
            Steps::Regular => regular,
            Steps::Clamped(episode) => regular.clamp(episode.start, episode.end - 1),
            Steps::Listed(steps) => {
                steps.binary_search_by_key(&offset, |step| step.0).map_or(regular, |found| steps[found].1)
            }
        }
    }

    /// Whether every offset reads at the sum of the sample's position and that offset.
    #[inline]
    pub fn is_regular(&self) -> bool {
        self.steps == Steps::Regular
    }
}
