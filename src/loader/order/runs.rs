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

/// Which samples make a run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunRule {
    /// Those whose positions lie in one cell.
    Cells(AxisTiling),
    /// This many, one after another.
    Samples(u64),
}

/// Runs of one length that follow one another.
struct Stretch {
    /// The first run, and its first sample.
    run: u64,
    sample: u64,
    count: u64,
    len: u64,
}

pub struct Runs {
    stretches: Vec<Stretch>,
    usual_len: u64,
}

impl Runs {
    pub fn new(samples: &Samples, rule: &RunRule) -> Self {
        let mut runs = Self { stretches: Vec::new(), usual_len: 1 };
        match (rule, samples.boxes_each()) {
            (RunRule::Cells(cuts), Some(boxes)) => runs.cut(samples, cuts, boxes),
            (RunRule::Cells(_), None) => (0..samples.positions.len())
                .for_each(|entry| runs.push(1, samples.before(entry + 1) - samples.before(entry))),
            (RunRule::Samples(len), _) => {
                runs.push(samples.len() / len, *len);
                runs.push(1, samples.len() % len);
            }
        }
        let mut counts = BTreeMap::new();
        runs.stretches.iter().for_each(|stretch| *counts.entry(stretch.len).or_insert(0) += stretch.count);
        runs.usual_len = counts.into_iter().max_by_key(|(_, count)| *count).map_or(1, |(len, _)| len);
        runs
    }

    fn cut(&mut self, samples: &Samples, cuts: &AxisTiling, boxes: u64) {
        // The cell of the run that is not yet pushed, and its positions so far.
        let mut open = 0..0;
        let mut held = 0;
        for mut part in samples.positions.parts() {
            let count_below = |part: Progression, end: u64| part.count_below(end.min(i64::MAX as u64) as i64);
            while part.len > 0 {
                let position = part.first as u64;
                if !open.contains(&position) {
                    self.push(1, std::mem::take(&mut held) * boxes);
                    let (len, section) = cuts.section(position);
                    if let Some(each) =
                        positions_in_each_cell(part.step as u64, len, position - cuts.cell(position).start)
                    {
                        // The last cell stays open, since the next part may have positions in it.
                        let whole = (count_below(part, section.end) - 1) / each;
                        self.push(whole, each.saturating_mul(boxes));
                        part = part.slice(whole * each..part.len);
                    }
                    open = cuts.cell(part.first as u64);
                }
                let inside = count_below(part, open.end);
                held += inside;
                part = part.slice(inside..part.len);
            }
        }
        self.push(1, held * boxes);
    }

    fn push(&mut self, count: u64, len: u64) {
        match self.stretches.last_mut() {
            _ if count == 0 || len == 0 => {}
            Some(last) if last.len == len => last.count += count,
            last => {
                let (run, sample) =
                    last.map_or((0, 0), |last| (last.run + last.count, last.sample + last.count * last.len));
                self.stretches.push(Stretch { run, sample, count, len });
            }
        }
    }

    pub fn count(&self) -> u64 {
        self.stretches.last().map_or(0, |last| last.run + last.count)
    }

    pub fn usual_len(&self) -> u64 {
        self.usual_len
    }

    /// The first sample of a run.
    #[inline]
    fn first(&self, run: u64) -> u64 {
        let stretch = &self.stretches[self.stretches.partition_point(|stretch| stretch.run <= run) - 1];
        stretch.sample + (run - stretch.run) * stretch.len
    }

    /// The run that holds a sample.
    pub fn around(&self, sample: u64) -> Range<u64> {
        let stretch = &self.stretches[self.stretches.partition_point(|stretch| stretch.sample <= sample) - 1];
        let first = sample - (sample - stretch.sample) % stretch.len;
        first..first + stretch.len
    }
}

/// How many positions, `step` apart, lie in each cell of `len` that has any, if that is the same for all. The first lies
/// so far `into` its cell.
fn positions_in_each_cell(step: u64, len: u64, into: u64) -> Option<u64> {
    if step >= len { Some(1) } else { (into < step && len.is_multiple_of(step)).then(|| len / step) }
}

/// The runs, laid along the slots. Each has a *place* there.
pub struct Tape {
    permutation: Option<Permutation>,
    usual_len: u64,
    /// The place and the slots of each run of another length, by place.
    unusual: Vec<(u64, Range<u64>)>,
}

impl Tape {
    /// Without a key, the runs keep their order.
    pub fn new(runs: &Runs, key: Option<Key>) -> Self {
        let permutation = key.map(|key| Permutation::new(key, runs.count()));
        let place = |run| permutation.map_or(run, |permutation| permutation.place_of(run));
        let stretches = runs.stretches.iter().filter(|stretch| stretch.len != runs.usual_len);
        let mut lengths: Vec<(u64, u64)> = stretches
            .flat_map(|stretch| (0..stretch.count).map(|run| (place(stretch.run + run), stretch.len)))
            .collect();
        lengths.sort_unstable();
        let mut next_place = 0;
        let mut next_slot = 0;
        let unusual = lengths.into_iter().map(|(place, len)| {
            let start = next_slot + (place - next_place) * runs.usual_len;
            (next_place, next_slot) = (place + 1, start + len);
            (place, start..start + len)
        });
        Self { permutation, usual_len: runs.usual_len, unusual: unusual.collect() }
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

    /// The sample at `slot`.
    #[inline]
    pub fn number(&self, runs: &Runs, slot: u64) -> u64 {
        let (place, within) = self.place(slot);
        runs.first(self.permutation.map_or(place, |permutation| permutation.at(place))) + within
    }
}
