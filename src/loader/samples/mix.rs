//! Mixes the samples of several sources by weight, as a pure function of the epoch and the slot.
//!
//! Two questions are answered for each slot of an epoch:
//!
//! 1. Which source fills it? A binary tree deals the slots out, and each fork keeps its two sides within one slot of
//!    their shares. So every stretch of slots has about the right mix, on every rank.
//! 2. Which of that source's samples? Each source has one fixed, endlessly repeated order, and an epoch takes it up
//!    where the last one stopped. What the epoch takes is shuffled anew, in *segments* that hold no sample twice. So a
//!    source is used up before it repeats, both within an epoch and across epochs.
//!
//! Saved states depend on all of this, so none of it may ever change.

use std::ops::Range;

use super::choice::check_weights;
use crate::{
    error::{Result, bail},
    loader::{
        random::{Key, Permutation},
        ranges::{section, section_number},
    },
};

/// The part of its slots that a fork gives to one side is a multiple of 2 to the minus this.
const SHARE_BITS: u32 = 32;

/// The sources of a loader that has `source_weights`.
#[derive(Debug)]
pub struct Mix {
    /// The slots of an epoch.
    pub len: u64,
    /// The sources that have a weight above 0.
    sources: Vec<MixedSource>,
    /// The share of the left side of each fork. The fork that parts the sources before `n` from the rest is `n - 1`.
    forks: Vec<u128>,
}

#[derive(Debug)]
struct MixedSource {
    samples: Range<u64>,
    /// The part of all slots that the source fills.
    share: f64,
}

/// The source that fills a slot, and how far that source's order has come.
pub struct Draw {
    /// The numbers of all the source's samples.
    pub samples: Range<u64>,
    pub share: f64,
    /// The place in the source's order at which the epoch began.
    first: u64,
    /// How many slots of the epoch the source fills.
    count: u64,
    /// Which of those this is, in the order in which the ranks come to them.
    number: u64,
    world_size: u64,
}

/// How the samples of a source are shuffled.
pub struct SourceShuffle {
    /// The key of the source's order, which is the same in every epoch.
    pub fixed_key: Key,
    pub epoch_key: Key,
    /// So many neighbouring samples move together, so that a chunk is decoded once for them.
    pub block: u64,
    /// The samples before the first whole block.
    pub head: u64,
    /// So many samples are then mixed with each other.
    pub window: u64,
}

impl Mix {
    /// Mixes sources that have these `samples` into epochs of `len` slots.
    pub fn new(weights: &[f64], samples: Vec<Range<u64>>, len: u64) -> Result<Self> {
        check_weights("source_weights", weights)?;
        if weights.len() != samples.len() {
            let (count, sources) = (weights.len(), samples.len());
            bail!(InvalidArgument, "there are {count} source_weights; give one for each of the {sources} sources");
        }
        if let Some(empty) = (0..weights.len()).find(|&source| weights[source] > 0.0 && samples[source].is_empty()) {
            bail!(InvalidArgument, "source {empty} has no sample, so its entry in source_weights must be 0");
        }
        let heaviest = weights.iter().copied().fold(0.0, f64::max);
        if heaviest == 0.0 {
            bail!(InvalidArgument, "no source has a weight above 0 in source_weights");
        }
        let total: f64 = weights.iter().map(|weight| weight / heaviest).sum();
        let sources = samples.into_iter().zip(weights);
        let sources = sources.map(|(samples, weight)| MixedSource { samples, share: weight / heaviest / total });
        let sources: Vec<_> = sources.filter(|source| source.share > 0.0).collect();
        let mut mix = Self { len, forks: vec![0; sources.len() - 1], sources };
        mix.set_forks(0..mix.sources.len());
        Ok(mix)
    }

    /// Sets the forks among these sources, and returns their joint share.
    fn set_forks(&mut self, sources: Range<usize>) -> f64 {
        if sources.len() == 1 {
            return self.sources[sources.start].share;
        }
        let middle = sources.start.midpoint(sources.end);
        let left = self.set_forks(sources.start..middle);
        let both = left + self.set_forks(middle..sources.end);
        self.forks[middle - 1] = (left / both * (1u64 << SHARE_BITS) as f64).round() as u128;
        both
    }

    /// How many sources have a weight above 0.
    pub fn source_count(&self) -> u64 {
        self.sources.len() as u64
    }

    /// The numbers that decide the mix, for a state's fingerprint.
    pub fn digest(&self) -> impl Iterator<Item = u64> {
        let starts = self.sources.iter().map(|source| source.samples.start);
        self.forks.iter().map(|&share| (share as f32).to_bits().into()).chain(starts)
    }

    /// Finds the source of a slot, in an epoch that began with `world_size` ranks.
    pub fn draw(&self, epoch: u64, slot: u64, world_size: u64) -> Draw {
        let rank = section_number(self.len, world_size, slot);
        // Only the low half of the epoch counts, so that the products below fit.
        let earlier = u128::from(epoch as u32) * u128::from(self.len);
        // These count the slots that reach the present fork before each of four places.
        let mut counts =
            [slot, 0, self.len, section(self.len, world_size, rank).start].map(|at| earlier + u128::from(at));
        // Each rank has at least this many slots that reach the present fork.
        let mut least = u128::from(self.len / world_size);
        let mut sources = 0..self.sources.len();
        while sources.len() > 1 {
            let middle = sources.start.midpoint(sources.end);
            let share = self.forks[middle - 1];
            let left = |count: u128| (count * share + (1 << (SHARE_BITS - 1))) >> SHARE_BITS;
            if left(counts[0] + 1) > left(counts[0]) {
                counts = counts.map(left);
                least = (least * share) >> SHARE_BITS;
                sources.end = middle;
            } else {
                counts = counts.map(|count| count - left(count));
                least = (least * ((1 << SHARE_BITS) - share)) >> SHARE_BITS;
                sources.start = middle;
            }
        }
        let [before_slot, _, count, before_rank] = counts.map(|count| (count - counts[1]) as u64);
        let least = least as u64;
        let own = before_slot - before_rank;
        // The ranks take turns while each still has a slot. The few slots that are left then follow rank by rank.
        let number = if own < least { own * world_size + rank } else { before_slot + (world_size - 1 - rank) * least };
        let MixedSource { samples, share } = &self.sources[sources.start];
        let first = (counts[1] % u128::from(samples.end - samples.start)) as u64;
        Draw { samples: samples.clone(), share: *share, first, count, number, world_size }
    }
}

impl Draw {
    /// The number of the sample that is drawn. Without a `shuffle` the source's samples come in their own order.
    pub fn sample(&self, shuffle: Option<&SourceShuffle>) -> u64 {
        let len = self.samples.end - self.samples.start;
        let round = self.number / len;
        let round_len = len.min(self.count - round * len);
        // A round over the source has two segments: up to the end of the source's order, and on from its start.
        let to_end = len - self.first;
        let (segment, turn) = match self.number % len {
            turn if turn < to_end => (self.first..self.first + to_end.min(round_len), turn),
            turn => (0..round_len - to_end, turn - to_end),
        };
        // Each rank takes a consecutive part of the segment, so that the ranks decode different chunks.
        let part = section(segment.end - segment.start, self.world_size, turn % self.world_size);
        let part = segment.start + part.start..segment.start + part.end;
        let place = part.start + turn / self.world_size;
        let Some(shuffle) = shuffle else { return self.samples.start + place };

        let key = shuffle.epoch_key.with(self.samples.start).with(round).with(segment.start);
        let window_start = place - (place - part.start) % shuffle.window;
        let window = Permutation::new(key.with(0).with(window_start), shuffle.window.min(part.end - window_start));
        let place = shuffle.move_block(window_start + window.at(place - window_start), segment, key.with(1));
        self.samples.start + shuffle.move_block(place, 0..len, shuffle.fixed_key.with(self.samples.start))
    }
}

impl SourceShuffle {
    /// Where `place` goes when the whole blocks among `places` are permuted. The partial blocks at both ends stay.
    fn move_block(&self, place: u64, places: Range<u64>, key: Key) -> u64 {
        let first = self.head + places.start.saturating_sub(self.head).next_multiple_of(self.block);
        let count = places.end.saturating_sub(first) / self.block;
        let Some(into) = place.checked_sub(first).filter(|into| into / self.block < count) else { return place };
        first + Permutation::new(key, count).at(into / self.block) * self.block + into % self.block
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    fn spread(counts: &[u64]) -> u64 {
        counts.iter().max().unwrap() - counts.iter().min().unwrap()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn every_stretch_has_its_shares_and_a_source_is_used_up_before_it_repeats(
            sources in vec((1..40u64, 0..6u8), 1..6), len in 1..120u64, world_size in 1..5u64, seed: u64,
            blocks in option::of((1..7u64, 0..7u64, 1..12u64)),
        ) {
            let weights: Vec<f64> = sources.iter().map(|source| source.1.into()).collect();
            let total: f64 = weights.iter().sum();
            prop_assume!(total > 0.0);
            let ranges: Vec<_> = sources.iter().zip((0..).step_by(40)).map(|(source, start)| start..start + source.0).collect();
            let mix = Mix::new(&weights, ranges.clone(), len).unwrap();
            let mut ever = [0; 200];
            for epoch in 0..3 {
                let shuffle = blocks.map(|(block, head, window)| SourceShuffle {
                    fixed_key: Key(seed), epoch_key: Key(seed).with(epoch), block, head: head % block, window,
                });
                let mut now = [0; 200];
                for slot in 0..len {
                    let draw = mix.draw(epoch, slot, world_size);
                    let number = draw.sample(shuffle.as_ref());
                    prop_assert!(draw.samples.contains(&number));
                    now[number as usize] += 1;
                    ever[number as usize] += 1;
                    for (range, weight) in ranges.iter().zip(&weights) {
                        let own = range.start as usize..range.end as usize;
                        let drawn = now[own.clone()].iter().sum::<u64>() as f64;
                        prop_assert!((drawn - weight / total * (slot + 1) as f64).abs() <= 3.0);
                        if world_size == 1 || slot + 1 == len {
                            prop_assert!(spread(&now[own.clone()]) <= 1 && spread(&ever[own]) <= 1);
                        }
                    }
                }
            }
        }
    }
}
