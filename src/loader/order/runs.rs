//! Runs of neighbouring samples, and the row of slots that they make in a permuted order.
//!
//! Nearly all runs have one length. Only the others, at the ends of stores and beside gaps, are listed.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};

use crate::loader::{
    progressions::Progression,
    random::{Key, Permutation},
    ranges::AxisTiling,
    samples::Samples,
};

/// A layout remembers at most this many runs. A window's places are consecutive, so up to this many never collide.
const RECENT_RUNS: u64 = 8192;

/// Which samples make a run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunRule {
    /// A run is the samples whose positions lie in one cell.
    Cells(AxisTiling),
    /// A run is this many consecutive samples.
    Samples(u64),
}

/// Runs of one length that follow one another.
struct EqualRuns {
    /// The number of the first run, and of its first sample.
    run: u64,
    sample: u64,
    count: u64,
    len: u64,
}

/// The division of all samples into runs, which are numbered in the order of the samples.
pub struct Runs {
    groups: Vec<EqualRuns>,
    usual_len: u64,
}

impl Runs {
    pub fn new(samples: &Samples, rule: &RunRule) -> Self {
        let mut runs = Self { groups: Vec::new(), usual_len: 1 };
        match (rule, samples.boxes_each()) {
            (RunRule::Cells(tiling), Some(boxes)) => runs.cut(samples, tiling, boxes),
            (RunRule::Cells(_), None) => (0..samples.positions.len())
                .for_each(|entry| runs.push(1, samples.before(entry + 1) - samples.before(entry))),
            (RunRule::Samples(len), _) => {
                runs.push(samples.len() / len, *len);
                runs.push(1, samples.len() % len);
            }
        }
        let mut counts = BTreeMap::new();
        runs.groups.iter().for_each(|group| *counts.entry(group.len).or_insert(0) += group.count);
        runs.usual_len = counts.into_iter().max_by_key(|(_, count)| *count).map_or(1, |(len, _)| len);
        runs
    }

    /// Makes a run of the samples in each cell of `tiling`, where each position has so many `boxes`.
    fn cut(&mut self, samples: &Samples, tiling: &AxisTiling, boxes: u64) {
        // The latest run is not yet pushed, because more positions may fall in its cell.
        let mut open_cell = 0..0;
        let mut open_positions = 0;
        for mut part in samples.positions.parts() {
            let count_below = |part: Progression, end: u64| part.count_below(end.min(i64::MAX as u64) as i64);
            while part.len > 0 {
                let position = part.first as u64;
                if !open_cell.contains(&position) {
                    self.push(1, std::mem::take(&mut open_positions) * boxes);
                    let (len, section) = tiling.section(position);
                    if let Some(each) =
                        positions_in_each_cell(part.step as u64, len, position - tiling.cell(position).start)
                    {
                        // The last cell stays open, since the next part may have positions in it.
                        let whole = (count_below(part, section.end) - 1) / each;
                        self.push(whole, each.saturating_mul(boxes));
                        part = part.slice(whole * each..part.len);
                    }
                    open_cell = tiling.cell(part.first as u64);
                }
                let inside = count_below(part, open_cell.end);
                open_positions += inside;
                part = part.slice(inside..part.len);
            }
        }
        self.push(1, open_positions * boxes);
    }

    /// Appends `count` runs of `len` samples each.
    fn push(&mut self, count: u64, len: u64) {
        match self.groups.last_mut() {
            _ if count == 0 || len == 0 => {}
            Some(last) if last.len == len => last.count += count,
            last => {
                let (run, sample) =
                    last.map_or((0, 0), |last| (last.run + last.count, last.sample + last.count * last.len));
                self.groups.push(EqualRuns { run, sample, count, len });
            }
        }
    }

    /// How many runs there are.
    pub fn count(&self) -> u64 {
        self.groups.last().map_or(0, |last| last.run + last.count)
    }

    /// The length that most runs have.
    pub fn usual_len(&self) -> u64 {
        self.usual_len
    }

    /// The first sample of a run.
    #[inline]
    fn first(&self, run: u64) -> u64 {
        let group = &self.groups[self.groups.partition_point(|group| group.run <= run) - 1];
        group.sample + (run - group.run) * group.len
    }

    /// The samples of the run that holds `sample`.
    pub fn around(&self, sample: u64) -> Range<u64> {
        let group = &self.groups[self.groups.partition_point(|group| group.sample <= sample) - 1];
        let first = sample - (sample - group.sample) % group.len;
        first..first + group.len
    }
}

/// How many positions, `step` apart, lie in each cell of `len` that has any, if that is the same for all. The first lies
/// so far `into` its cell.
fn positions_in_each_cell(step: u64, len: u64, into: u64) -> Option<u64> {
    if step >= len { Some(1) } else { (into < step && len.is_multiple_of(step)).then(|| len / step) }
}

/// The runs of one epoch, laid one after another along its slots. A run's *place* is its number in that order.
pub struct RunLayout {
    permutation: Option<Permutation>,
    usual_len: u64,
    /// The place and the slots of each run of another length, by place.
    unusual: Vec<(u64, Range<u64>)>,
    /// The runs that were looked up last, by the low bits of their places. All the samples of a run ask for it, and the
    /// permutation costs more than the rest of planning a small sample.
    recent: Box<[RecentRun]>,
}

#[derive(Clone, Copy)]
struct RecentRun {
    place: u64,
    first_sample: u64,
}

impl RunLayout {
    /// Lays out the runs in the order that `key` permutes them to, or without a key in their own.
    pub fn new(runs: &Runs, key: Option<Key>) -> Self {
        let permutation = key.map(|key| Permutation::new(key, runs.count()));
        let place = |run| permutation.map_or(run, |permutation| permutation.place_of(run));
        let groups = runs.groups.iter().filter(|group| group.len != runs.usual_len);
        let mut lengths: Vec<(u64, u64)> =
            groups.flat_map(|group| (0..group.count).map(|run| (place(group.run + run), group.len))).collect();
        lengths.sort_unstable();
        let mut next_place = 0;
        let mut next_slot = 0;
        let unusual = lengths.into_iter().map(|(place, len)| {
            let start = next_slot + (place - next_place) * runs.usual_len;
            (next_place, next_slot) = (place + 1, start + len);
            (place, start..start + len)
        });
        let vacant = RecentRun { place: u64::MAX, first_sample: 0 };
        let recent = vec![vacant; runs.count().min(RECENT_RUNS).next_power_of_two() as usize].into();
        Self { permutation, usual_len: runs.usual_len, unusual: unusual.collect(), recent }
    }

    /// The first slot of the run at `place`.
    pub fn start(&self, place: u64) -> u64 {
        match self.unusual[..self.unusual.partition_point(|(other, _)| *other < place)].last() {
            Some((before, slots)) => slots.end + (place - before - 1) * self.usual_len,
            None => place * self.usual_len,
        }
    }

    /// The place of the run that holds `slot`, and how far into that run it is.
    #[inline]
    pub fn place(&self, slot: u64) -> (u64, u64) {
        let (place, start) = match self.unusual[..self.unusual.partition_point(|(_, slots)| slots.start <= slot)].last()
        {
            Some((place, slots)) if slot < slots.end => return (*place, slot - slots.start),
            Some((place, slots)) => (place + 1, slots.end),
            None => (0, 0),
        };
        (place + (slot - start) / self.usual_len, (slot - start) % self.usual_len)
    }

    /// The number of the sample at `slot`.
    #[inline]
    pub fn number(&mut self, runs: &Runs, slot: u64) -> u64 {
        let (place, within) = self.place(slot);
        let entry = place as usize & (self.recent.len() - 1);
        let recent = &mut self.recent[entry];
        if recent.place != place {
            let run = self.permutation.map_or(place, |permutation| permutation.at(place));
            *recent = RecentRun { place, first_sample: runs.first(run) };
        }
        recent.first_sample + within
    }
}
