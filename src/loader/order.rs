//! The order of the samples: a pure function of the seed, the epoch and the ranks, which holds no list of them.
//!
//! An epoch is a row of *slots*, one for each sample. Each rank takes one *section* of the row. A uniform shuffle fills
//! the slots by one permutation. A shuffle by chunks lays *runs* of neighbouring samples along the row in a permuted
//! order, groups the runs of each section into *windows*, and permutes the slots within each window. So only one
//! window's chunks are in use at a time. These shuffle windows have nothing to do with the window of offsets that a
//! sample reads. Sources that are mixed by weight fill the slots as [`Mix`] describes.
//!
//! Saved states depend on all of this, so none of it may ever change.

mod runs;
mod share;

use std::{ops::Range, sync::Arc};

pub use runs::RunRule;
use runs::{RunLayout, Runs};
use serde::{Deserialize, Serialize};
use share::RankShare;
pub use share::{Cursor, Ranks, Stage};

use super::{
    random::{Key, Permutation},
    ranges::section_of,
    samples::{Mix, Sample, Samples, SourceShuffle},
};

/// A section's first window holds this part of a full one's runs, and each next one twice as many. So the first batch
/// waits for little, and little is read ahead across the end of an epoch.
const FIRST_WINDOW_SHARE: u64 = 8;

/// The use of a random key, which keeps the keys of one epoch apart.
#[derive(Clone, Copy)]
enum KeyPurpose {
    Samples = 0,
    Runs = 1,
    Windows = 2,
    Crops = 3,
    Sources = 4,
}

/// How samples are grouped, so that those that share chunks are near each other.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grouping {
    pub runs: RunRule,
    /// The greatest number of runs in a window.
    pub window: u64,
}

/// How the slots are filled.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    Sequential,
    Uniform,
    Chunks(Grouping),
}

/// The order of a loader's samples in every epoch.
pub struct Order {
    pub samples: Arc<Samples>,
    pub scheme: Scheme,
    pub seed: u64,
    pub batching: Batching,
    /// The runs and the greatest number of them in a window, if the order has windows.
    groups: Option<(Runs, u64)>,
}

/// How a rank's samples become batches.
#[derive(Debug, Clone, Copy)]
pub struct Batching {
    pub size: u64,
    pub drop_last: bool,
    pub pad: bool,
}

impl Batching {
    /// How many batches these samples make.
    pub fn batches(&self, samples: u64) -> u64 {
        if self.drop_last { samples / self.size } else { samples.div_ceil(self.size) }
    }
}

impl Order {
    /// Makes an order. `reading` divides a sequential order into windows for reading ahead, without changing it. Any
    /// grouping needs samples whose positions are sorted.
    pub fn new(
        samples: Arc<Samples>,
        scheme: Scheme,
        reading: Option<&Grouping>,
        seed: u64,
        batching: Batching,
    ) -> Self {
        let grouping = if let Scheme::Chunks(grouping) = &scheme { Some(grouping) } else { reading };
        let groups = grouping.map(|grouping| (Runs::new(&samples, &grouping.runs), grouping.window));
        // If one window could hold every run, it is better to draw from all samples directly.
        let groups = groups.filter(|(runs, window)| samples.draws.is_none() || *window < runs.count());
        Self { samples, scheme, seed, batching, groups }
    }

    /// How many batches a rank has in a whole epoch.
    pub fn batches(&self, ranks: Ranks) -> u64 {
        self.batches_after(&Cursor::start(0, ranks))
    }

    /// How many batches follow a cursor.
    pub fn batches_after(&self, cursor: &Cursor) -> u64 {
        let share = RankShare::new(self.samples.per_epoch(), &cursor.earlier, cursor.ranks, self.batching);
        self.batching.batches(share.len.saturating_sub(cursor.taken))
    }

    /// The samples in the last of the batches that follow a cursor, and how many ranks end their epoch with padding.
    pub fn last_batch(&self, cursor: &Cursor) -> (u64, u64) {
        let share = RankShare::new(self.samples.per_epoch(), &cursor.earlier, cursor.ranks, self.batching);
        let left = share.len.saturating_sub(cursor.taken);
        let before = self.batching.batches(left).checked_sub(1).map_or(left, |full| full * self.batching.size);
        ((left - before).min(self.batching.size), share.padded_ranks)
    }

    /// The sample of this number, with the random box that it has in this epoch.
    pub fn sample(&self, epoch: u64, number: u64) -> Sample {
        self.samples.get(number, self.key(epoch, KeyPurpose::Crops).with(number))
    }

    /// Whether an epoch holds each sample exactly once.
    fn takes_each_once(&self) -> bool {
        self.samples.draws.is_none() && self.samples.mix.is_none()
    }

    /// The sample in a slot of an epoch that mixes sources by weight, and that began with `world_size` ranks.
    fn mixed_sample(&self, mix: &Mix, epoch: u64, slot: u64, world_size: u64) -> Sample {
        let draw = mix.draw(epoch, slot, world_size);
        let uniform = SourceShuffle {
            fixed_key: self.key(0, KeyPurpose::Sources),
            epoch_key: self.key(epoch, KeyPurpose::Samples),
            block: 1,
            head: 0,
            window: 1,
        };
        let number = match (&self.scheme, &self.groups) {
            _ if self.samples.masses.is_some() => self.samples.draw(draw.samples, uniform.epoch_key.with(slot)),
            (Scheme::Sequential, _) => draw.sample(None),
            (Scheme::Chunks(_), Some((runs, window))) => {
                let block = runs.usual_len();
                let head = (runs.around(draw.samples.start).end - draw.samples.start) % block;
                // The sources divide a window's runs by their shares.
                let window = ((*window as f64 * draw.share) as u64).max(1).saturating_mul(block);
                draw.sample(Some(&SourceShuffle { block, head, window, ..uniform }))
            }
            _ => draw.sample(Some(&uniform)),
        };
        self.samples.get(number, self.key(epoch, KeyPurpose::Crops).with(slot))
    }

    #[inline]
    fn key(&self, epoch: u64, purpose: KeyPurpose) -> Key {
        Key::new(self.seed).with(epoch).with(purpose as u64)
    }
}

/// The samples that one rank takes in one epoch, from a cursor's stage on. They are numbered by *place*, from 0.
pub struct Walk {
    order: Arc<Order>,
    epoch: u64,
    share: RankShare,
    /// The number of ranks with which the epoch began. No window crosses from one of their sections into the next.
    sections: u64,
    layout: Option<RunLayout>,
    /// The window that was looked up last.
    window: Range<u64>,
}

impl Walk {
    pub fn new(order: Arc<Order>, cursor: &Cursor) -> Self {
        let share = RankShare::new(order.samples.per_epoch(), &cursor.earlier, cursor.ranks, order.batching);
        let sections = cursor.earlier.first().map_or(cursor.ranks.world_size, |stage| stage.world_size);
        let key = (order.scheme != Scheme::Sequential).then(|| order.key(cursor.epoch, KeyPurpose::Runs));
        let layout =
            order.groups.as_ref().filter(|_| order.takes_each_once()).map(|(runs, _)| RunLayout::new(runs, key));
        Self { order, epoch: cursor.epoch, share, sections, layout, window: 0..0 }
    }

    /// The places of the batch that follows `taken` of them, unless the epoch is over.
    pub fn batch(&self, taken: u64) -> Option<Range<u64>> {
        let Batching { size, drop_last, .. } = self.order.batching;
        let left = self.share.len.saturating_sub(taken);
        (left >= if drop_last { size } else { 1 }).then(|| taken..taken + size.min(left))
    }

    /// How many samples the rank takes, padding included.
    pub fn len(&self) -> u64 {
        self.share.len
    }

    /// The sample at a place.
    pub fn sample(&mut self, place: u64) -> Sample {
        let (slots, padding) = self.share.slots(place);
        Sample { padding, ..self.fill(slots.start, true) }
    }

    /// The samples at these places. For a uniform order this is faster than one at a time.
    pub fn samples(&mut self, places: Range<u64>) -> Vec<Sample> {
        let Order { samples, scheme, .. } = &*self.order;
        if *scheme != Scheme::Uniform || !self.order.takes_each_once() {
            return places.map(|place| self.sample(place)).collect();
        }
        let mut numbers: Vec<u64> = places.clone().map(|place| self.share.slots(place).0.start).collect();
        Permutation::new(self.order.key(self.epoch, KeyPurpose::Samples), samples.len()).apply(&mut numbers);
        let sample =
            |(number, place)| Sample { padding: place >= self.share.own(), ..self.order.sample(self.epoch, number) };
        numbers.into_iter().zip(places).map(sample).collect()
    }

    /// The sample that `place` would have if its window were not mixed. These samples meet the window's runs one after
    /// another, which is the order in which to load them.
    pub fn unmixed(&mut self, place: u64) -> Sample {
        self.fill(self.share.slots(place).0.start, false)
    }

    /// The first place after `place` that lies in another window, if the order has windows.
    pub fn window_end(&mut self, place: u64) -> Option<u64> {
        // Each source of a mix has windows of its own, which end at different places.
        self.order.groups.as_ref().filter(|_| self.order.samples.mix.is_none())?;
        let slots = self.share.slots(place).0;
        let end = place + (self.window(slots.start).end.min(slots.end) - slots.start);
        Some(if end >= self.share.own() { self.share.len } else { end.min(self.share.len) })
    }

    /// The sample in a slot, with its window `mixed` or not.
    fn fill(&mut self, slot: u64, mixed: bool) -> Sample {
        if let Some(mix) = &self.order.samples.mix {
            return self.order.mixed_sample(mix, self.epoch, slot, self.sections);
        }
        let window = self.order.groups.is_some().then(|| self.window(slot));
        let order = &*self.order;
        let key = |purpose| self.order.key(self.epoch, purpose);
        let samples = &order.samples;
        if samples.draws.is_some() {
            let all = 0..samples.len();
            let own = key(KeyPurpose::Samples).with(slot);
            let number = match order.groups.as_ref().zip(window) {
                None => samples.draw(all, own),
                // A window draws its runs, each as likely as its samples together, and a slot draws from one of them.
                Some(((runs, count), window)) => {
                    let choice = if mixed { own.with(0).below(*count) } else { (slot - window.start) % count };
                    let anchor = samples.draw(all, key(KeyPurpose::Runs).with(window.start).with(choice));
                    samples.draw(runs.around(anchor), own)
                }
            };
            return samples.get(number, key(KeyPurpose::Crops).with(slot));
        }
        let number = match (&order.scheme, order.groups.as_ref().zip(self.layout.as_mut()).zip(window)) {
            (Scheme::Chunks(_), Some((((runs, _), layout), window))) => {
                let mixer = Permutation::new(key(KeyPurpose::Windows).with(window.start), window.end - window.start);
                layout.number(runs, if mixed { window.start + mixer.at(slot - window.start) } else { slot })
            }
            (Scheme::Sequential, _) => slot,
            _ => Permutation::new(key(KeyPurpose::Samples), samples.len()).at(slot),
        };
        order.sample(self.epoch, number)
    }

    /// The slots of the window that holds `slot`.
    fn window(&mut self, slot: u64) -> Range<u64> {
        if let (false, Some((runs, most))) = (self.window.contains(&slot), &self.order.groups) {
            let section = section_of(self.order.samples.per_epoch(), self.sections, slot);
            let window = match &self.layout {
                Some(layout) => {
                    let first = layout.place(section.start).0;
                    let last = layout.place(section.end - 1).0;
                    let places = window_among(last + 1 - first, *most, layout.place(slot).0 - first);
                    layout.start(first + places.start)..layout.start(first + places.end)
                }
                None => {
                    let len = most.saturating_mul(runs.usual_len());
                    let start = slot - (slot - section.start) % len;
                    start..start.saturating_add(len)
                }
            };
            self.window = window.start.max(section.start)..window.end.min(section.end);
        }
        self.window.clone()
    }
}

/// Which of a section's `count` runs share a window with run number `run`.
fn window_among(count: u64, most: u64, run: u64) -> Range<u64> {
    let mut start = 0;
    let mut len = (most / FIRST_WINDOW_SHARE).max(2);
    // The small first windows end where too few runs are left for a window as large to follow.
    while len < most && (count - start) / 2 >= len {
        if run < start + len {
            return start..start + len;
        }
        (start, len) = (start + len, 2 * len);
    }
    let rest = count - start;
    let window = section_of(rest, rest.div_ceil(most), run - start);
    start + window.start..start + window.end
}

#[cfg(test)]
mod tests;
