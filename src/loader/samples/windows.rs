//! The *window* of a sample, which is the positions that it reads at all its offsets, and the rules that a window must
//! keep: it stays within the data, its episode and the loader's `sel`, and touches no gap and no excluded position.

use std::{ops::Range, sync::Arc};

use super::{Choice, Durations};
use crate::{
    error::Result,
    loader::{
        ranges::{complement, holds, union},
        sample::Steps,
    },
};

/// A distance beyond the sum of any position and any offset.
const FAR: i128 = 1 << 66;

/// All that the fields and the stores say about windows.
#[derive(Debug, Clone, Default)]
pub struct Windows {
    /// How many positions there are.
    pub length: u64,
    /// The distances from its position at which a sample reads, in rising order.
    pub offsets: Vec<Range<i64>>,
    /// The times by which some of those offsets are looked up, if any were given as durations.
    pub durations: Option<Arc<Durations>>,
    /// The positions that do not follow the one before them by one step in time. No window lies on both sides of one.
    pub breaks: Vec<u64>,
    /// The first positions of sources that are mixed by weight. A window and its position lie on one side of each.
    pub borders: Vec<u64>,
    /// The positions that a store marks as missing.
    pub missing: Vec<u64>,
    /// The positions of each episode, in rising order. Without episodes the whole dimension counts as one.
    pub episodes: Option<Arc<[Range<u64>]>>,
    /// How far a window may reach before and after its episode.
    pub episode_padding: Option<(u64, u64)>,
}

impl Windows {
    /// The windows of samples that read only their own position.
    pub fn single(length: u64) -> Self {
        Self { length, offsets: std::iter::once(0..1).collect(), ..Self::default() }
    }

    /// The positions that have no sample, for any reason but [`Self::breaks`].
    pub fn barred(&self, choice: &Choice) -> Result<Vec<Range<u64>>> {
        let unselected = choice.selected.iter().flat_map(|selected| complement(selected.ranges(), self.length));
        let unselected: Vec<_> = unselected.collect();
        let missing = self.missing.iter().map(|&position| position..position + 1);
        let holes = union(choice.excluded(self.length)?.ranges().chain(missing).chain(unselected.iter().cloned()));
        let mut barred = unselected;
        barred.extend(complement(self.each_episode(), self.length));
        for episode in self.each_episode() {
            if self.durations.is_some() {
                let lacking = episode.clone().filter(|&position| !self.finds_every_step(position, &episode, &holes));
                barred.extend(lacking.map(|position| position..position + 1));
            } else {
                barred.extend(self.touching(&holes, &episode));
                barred.extend(crossing(&self.borders, self.least().min(0), self.most().max(0), &episode));
            }
        }
        Ok(union(barred))
    }

    /// The positions whose windows lie on both sides of a break.
    pub fn crossing_breaks(&self) -> Vec<Range<u64>> {
        union(self.each_episode().flat_map(|episode| crossing(&self.breaks, self.least(), self.most(), &episode)))
    }

    /// How the offsets of the sample at `position` lead to the positions that it reads.
    #[inline]
    pub fn steps(&self, position: u64) -> Steps {
        if self.durations.is_none() && self.episode_padding.is_none() {
            return Steps::Regular;
        }
        let episode = self.episode_at(position).1;
        if self.durations.is_none() {
            let is_inside = |offset| position.checked_add_signed(offset).is_some_and(|at| episode.contains(&at));
            return if is_inside(self.least()) && is_inside(self.most()) {
                Steps::Regular
            } else {
                Steps::Clamped(episode)
            };
        }
        let irregular = |offset: i64| {
            let read = nearest(self.target(position, &episode, offset)?, &episode);
            (position.checked_add_signed(offset) != Some(read)).then_some((offset, read))
        };
        let listed: Vec<_> = self.each_offset().filter_map(irregular).collect();
        if listed.is_empty() { Steps::Regular } else { Steps::Listed(listed.into()) }
    }

    /// The number and the positions of the episode that holds a sample's position.
    pub fn episode_at(&self, position: u64) -> (usize, Range<u64>) {
        let Some(episodes) = &self.episodes else { return (0, 0..self.length) };
        let number = episodes.partition_point(|episode| episode.end <= position);
        (number, episodes[number].clone())
    }

    /// Whether an offset of the sample at `position` lies within its `episode`, so that it repeats no other step.
    pub fn is_inside(&self, position: u64, episode: &Range<u64>, offset: i64) -> bool {
        self.target(position, episode, offset).is_some_and(|target| target == nearest(target, episode).into())
    }

    /// The positions from the least to the greatest that samples at these positions read, where no gap is crossed.
    pub fn reach(&self, positions: Range<u64>) -> Range<u64> {
        let start = positions.start.saturating_add_signed(self.least());
        let end = positions.end.saturating_add_signed(self.most());
        start.min(self.length)..end.min(self.length)
    }

    /// Whether a sample reads more than one position.
    pub fn are_long(&self) -> bool {
        self.least() < self.most()
    }

    fn least(&self) -> i64 {
        self.offsets[0].start
    }

    fn most(&self) -> i64 {
        self.offsets[self.offsets.len() - 1].end - 1
    }

    fn each_offset(&self) -> impl Iterator<Item = i64> {
        self.offsets.iter().cloned().flatten()
    }

    fn each_episode(&self) -> impl Iterator<Item = Range<u64>> {
        let whole = self.episodes.is_none().then_some(0..self.length);
        self.episodes.iter().flat_map(|episodes| episodes.iter().cloned()).chain(whole)
    }

    /// The positions that the windows of an episode may reach, with its padding.
    fn padded(&self, episode: &Range<u64>) -> Range<i128> {
        let (before, after) = self.episode_padding.unwrap_or_default();
        i128::from(episode.start) - i128::from(before)..i128::from(episode.end) + i128::from(after)
    }

    /// The position that an offset asks for, which may lie outside the episode. A duration may find none.
    fn target(&self, position: u64, episode: &Range<u64>, offset: i64) -> Option<i128> {
        match &self.durations {
            Some(durations) => durations.target(position, episode, offset),
            None => Some(i128::from(position) + i128::from(offset)),
        }
    }

    /// The positions of an episode whose windows reach too far outside it, or read one of the `holes`.
    fn touching(&self, holes: &[Range<u64>], episode: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = holes.partition_point(|hole| hole.end <= episode.start);
        // An episode's first and last steps are also read in the place of all that lie beyond them.
        let widened = |hole: &Range<u64>| {
            let start = if hole.start <= episode.start { -FAR } else { hole.start.into() };
            start..if hole.end >= episode.end { FAR } else { hole.end.into() }
        };
        let within = holes[first..].iter().take_while(|hole| hole.start < episode.end).map(widened);
        let padded = self.padded(episode);
        within.chain([-FAR..padded.start, padded.end..FAR]).flat_map(move |hole| {
            let touching =
                move |run: &Range<i64>| hole.start - i128::from(run.end - 1)..hole.end - i128::from(run.start);
            self.offsets.iter().map(move |run| clipped(touching(run), episode))
        })
    }

    /// Whether each offset of the window at `position` leads to a step that may be read.
    fn finds_every_step(&self, position: u64, episode: &Range<u64>, holes: &[Range<u64>]) -> bool {
        let padded = self.padded(episode);
        let source_of = |position: u64| self.borders.partition_point(|&border| border <= position);
        self.each_offset().all(|offset| {
            let target = self.target(position, episode, offset).filter(|target| padded.contains(target));
            let read = target.map(|target| nearest(target, episode));
            read.is_some_and(|read| !holds(holes, read) && source_of(read) == source_of(position))
        })
    }
}

/// The positions of an episode for which one of the rising `points` lies after the offset `least`, and not after `most`.
fn crossing(points: &[u64], least: i64, most: i64, episode: &Range<u64>) -> Vec<Range<u64>> {
    let first = points.partition_point(|&point| point <= episode.start);
    let within = points[first..].iter().take_while(|&&point| point < episode.end).map(|&point| i128::from(point));
    within.map(|point| clipped(point - i128::from(most)..point - i128::from(least), episode)).collect()
}

/// The part of `positions` that lies within an episode.
fn clipped(positions: Range<i128>, episode: &Range<u64>) -> Range<u64> {
    let clip = |position: i128| position.clamp(episode.start.into(), episode.end.into()) as u64;
    clip(positions.start)..clip(positions.end)
}

/// The step of an episode that is nearest to `target`.
fn nearest(target: i128, episode: &Range<u64>) -> u64 {
    target.clamp(episode.start.into(), (episode.end - 1).into()) as u64
}
