//! Which samples there are. They are numbered by position, and within a position by the box of a grid.

use std::ops::Range;

pub use super::sample::Sample;
use super::{
    crop::{Crop, Point},
    progressions::{Progression, Progressions},
    random::Key,
    ranges::merged,
};
use crate::error::{Result, bail};

/// What the caller says about positions. Negative ones count from the end.
#[derive(Debug, Clone, Default)]
pub struct Choice {
    pub indices: Option<Vec<Progression>>,
    pub exclude: Vec<Progression>,
    pub weights: Option<Vec<f64>>,
    /// How many samples an epoch draws with replacement.
    pub draws: Option<u64>,
}

impl Choice {
    /// The positions that `indices` names along a dimension of this length, or all.
    pub fn given(&self, length: u64) -> Result<Progressions> {
        match &self.indices {
            Some(indices) => from_start("indices", indices, length),
            None => Ok(std::iter::once(Progression::from(0..length as i64)).collect()),
        }
    }
}

/// All that decides which samples there are.
#[derive(Debug, Clone)]
pub struct SampleRules {
    /// How many positions there are.
    pub length: u64,
    /// The distances from its position at which a sample reads, in rising order.
    pub offsets: Vec<Range<i64>>,
    /// The positions that are not one step in time after the position before them. No sample reads on both sides.
    pub breaks: Vec<u64>,
    pub choice: Choice,
    pub crop: Crop,
    /// Whether the order of the indices does not matter.
    pub is_shuffled: bool,
    /// Whether each box of a grid has its position's weight, instead of sharing it with the position's other boxes.
    pub weighs_each_box: bool,
}

impl SampleRules {
    /// The rules of whole samples that read only their own position.
    pub fn plain(length: u64, choice: Choice) -> Self {
        Self {
            length,
            offsets: std::iter::once(0..1).collect(),
            breaks: Vec::new(),
            choice,
            crop: Crop { extents: vec![Point::new()], ..Crop::default() },
            is_shuffled: true,
            weighs_each_box: false,
        }
    }

    /// The positions from which some offset leaves the data or touches an excluded position.
    fn barred(&self) -> Result<Vec<Range<u64>>> {
        let excluded = from_start("exclude", &self.choice.exclude, self.length)?;
        let beyond = [i128::from(i64::MIN) * 4..0, i128::from(self.length)..i128::from(i64::MAX) * 4];
        let holes = merged(excluded.ranges().map(|range| range.start.into()..range.end.into()).chain(beyond));
        Ok(merged(holes.iter().flat_map(|hole| {
            let touching = |span: &Range<i64>| hole.start - i128::from(span.end - 1)..hole.end - i128::from(span.start);
            self.offsets.iter().map(move |span| self.inside(touching(span)))
        })))
    }

    /// The positions whose offsets lie on both sides of a break.
    fn crossing(&self) -> Vec<Range<u64>> {
        let least = i128::from(self.offsets[0].start);
        let most = i128::from(self.offsets[self.offsets.len() - 1].end - 1);
        merged(self.breaks.iter().map(|&at| self.inside(i128::from(at) - most..i128::from(at) - least)))
    }

    fn inside(&self, positions: Range<i128>) -> Range<u64> {
        let clamped = |position: i128| position.clamp(0, self.length.into()) as u64;
        clamped(positions.start)..clamped(positions.end)
    }
}

#[derive(Debug)]
pub struct Samples {
    pub positions: Progressions,
    pub crop: Crop,
    /// How many samples an epoch draws with replacement.
    pub draws: Option<u64>,
    /// How many positions are left out only because their offsets cross a break in time.
    pub lost_to_breaks: u64,
    /// The weight of all samples before each entry of `positions`, and then of all.
    pub masses: Option<Vec<f64>>,
    boxes: Boxes,
}

#[derive(Debug)]
enum Boxes {
    Each(u64),
    /// The samples before each entry of the positions, and then all.
    Before(Vec<u64>),
}

impl Samples {
    pub fn new(rules: &SampleRules) -> Result<Self> {
        let SampleRules { length, choice, crop, .. } = rules;
        let given = choice.given(*length)?;
        let barred = rules.barred()?;
        let crossing = rules.crossing();
        let in_bounds = without(&given, &barred);
        let usable = without(&in_bounds, &crossing);
        let lost_to_breaks = in_bounds.len() - usable.len();
        let Some(weights) = &choice.weights else {
            let positions = if rules.is_shuffled || choice.draws.is_some() { usable.sorted() } else { usable };
            return Self { draws: choice.draws, lost_to_breaks, ..Self::of(positions, crop)? }.checked();
        };
        let mut weighted = paired(weights, *length, &given, [&in_bounds, &usable])?;
        weighted.retain(|&(position, weight)| weight > 0.0 && !holds(&barred, position) && !holds(&crossing, position));
        if weighted.is_empty() {
            bail!(InvalidArgument, "no usable sample has a weight above 0");
        }
        weighted.sort_by_key(|(position, _)| *position);
        let samples = Self::of(weighted.iter().map(|entry| Progression::single(entry.0 as i64)).collect(), crop)?;
        // A factor that all positions share changes only the rounding, which the draws of a seed depend on.
        let is_scaled = rules.weighs_each_box || weighted.iter().all(|entry| crop.boxes(entry.0) == samples.before(1));
        let heaviest = weighted.iter().map(|entry| entry.1).fold(0.0, f64::max);
        let mut masses = vec![0.0];
        for (position, weight) in weighted {
            let scale = if is_scaled { crop.boxes(position) } else { 1 };
            masses.push(masses[masses.len() - 1] + weight / heaviest * scale as f64);
        }
        let draws = Some(choice.draws.unwrap_or(Self::of(usable, crop)?.len()));
        Self { draws, lost_to_breaks, masses: Some(masses), ..samples }.checked()
    }

    fn of(positions: Progressions, crop: &Crop) -> Result<Self> {
        let boxes = if crop.strides.is_none() || crop.extents.len() == 1 {
            Boxes::Each(crop.boxes(0))
        } else {
            let mut before = vec![0u64];
            for position in positions.iter() {
                before.push(before[before.len() - 1].saturating_add(crop.boxes(position)));
            }
            Boxes::Before(before)
        };
        let samples = Self { positions, crop: crop.clone(), draws: None, lost_to_breaks: 0, masses: None, boxes };
        if samples.len() > i64::MAX as u64 {
            bail!(Limit, "there are more than 2^63 samples");
        }
        Ok(samples)
    }

    fn checked(self) -> Result<Self> {
        match self.draws {
            Some(draws) if draws == 0 || draws > i64::MAX as u64 => {
                bail!(InvalidArgument, "samples_per_epoch must be from 1 to 2^63, not {draws}")
            }
            Some(_) if self.len() == 0 => bail!(InvalidArgument, "there is no sample to draw"),
            _ => Ok(self),
        }
    }

    pub fn len(&self) -> u64 {
        self.before(self.positions.len())
    }

    /// How many samples all ranks take in an epoch.
    pub fn per_epoch(&self) -> u64 {
        self.draws.unwrap_or_else(|| self.len())
    }

    /// How many samples come before this entry of the positions.
    pub fn before(&self, entry: u64) -> u64 {
        match &self.boxes {
            Boxes::Each(boxes) => entry.saturating_mul(*boxes),
            Boxes::Before(before) => before[entry as usize],
        }
    }

    /// How many samples each position has, if that is the same for all.
    pub fn boxes_each(&self) -> Option<u64> {
        if let Boxes::Each(boxes) = self.boxes { Some(boxes) } else { None }
    }

    /// The entry of the positions that a sample belongs to.
    #[inline]
    fn entry(&self, number: u64) -> u64 {
        match &self.boxes {
            Boxes::Each(boxes) => number / boxes,
            Boxes::Before(before) => before.partition_point(|&before| before <= number) as u64 - 1,
        }
    }

    /// The sample of this number. `key` places a random box.
    #[inline]
    pub fn get(&self, number: u64, key: Key) -> Sample {
        let entry = self.entry(number);
        let position = self.positions.at(entry);
        Sample { position, origin: self.crop.origin(position, number - self.before(entry), key), ..Sample::default() }
    }

    /// One of these numbers, each as likely as its weight makes it.
    pub fn draw(&self, numbers: Range<u64>, key: Key) -> u64 {
        let Some(masses) = &self.masses else { return numbers.start + key.below(numbers.end - numbers.start) };
        let weight = |entry: u64| {
            let boxes = self.before(entry + 1) - self.before(entry);
            (masses[entry as usize + 1] - masses[entry as usize]) / boxes as f64
        };
        let mass_before =
            |number: u64, entry| masses[entry as usize] + weight(entry) * (number - self.before(entry)) as f64;
        let first = self.entry(numbers.start);
        let last = self.entry(numbers.end - 1);
        let low = mass_before(numbers.start, first);
        let high = mass_before(numbers.end, last);
        let mass = low + (high - low) * key.fraction();
        let entry = (masses.partition_point(|&before| before <= mass) as u64 - 1).min(last);
        let number = self.before(entry).saturating_add(((mass - masses[entry as usize]) / weight(entry)) as u64);
        number.clamp(numbers.start, numbers.end - 1)
    }
}

/// Positions as counted from the start of a dimension of this length.
fn from_start(option: &str, parts: &[Progression], length: u64) -> Result<Progressions> {
    let length = length as i64;
    let parts = parts.iter().filter(|part| part.len > 0);
    let mut ends = parts.clone().flat_map(|part| [part.first, part.last()]);
    if let Some(outside) = ends.find(|end| !(-length..length).contains(end)) {
        bail!(Selection, "{option} holds {outside}, which is out of bounds for {length} positions");
    }
    let by_sign = |part: Progression| {
        let negative = part.count_below(0);
        let from_end = Progression { first: part.first.wrapping_add(length), len: negative, ..part };
        vec![from_end, part.slice(negative..part.len)]
    };
    Ok(parts.flat_map(|part| part.split_rising(by_sign)).collect())
}

/// Whether a position is in one of these rising, separate ranges.
fn holds(ranges: &[Range<u64>], position: u64) -> bool {
    ranges.get(ranges.partition_point(|range| range.end <= position)).is_some_and(|range| range.start <= position)
}

/// The positions that are in none of these rising, separate ranges.
fn without(positions: &Progressions, barred: &[Range<u64>]) -> Progressions {
    let between_bars = |part: Progression| {
        let mut pieces = Vec::new();
        let mut place = 0;
        while place < part.len {
            let next = barred.get(barred.partition_point(|bar| bar.end <= part.at(place) as u64));
            let bar = next
                .map_or(part.len..part.len, |bar| part.count_below(bar.start as i64)..part.count_below(bar.end as i64));
            pieces.push(part.slice(place..bar.start.max(place)));
            place = bar.end;
        }
        pieces
    };
    positions.parts().flat_map(|part| part.split_rising(between_bars)).collect()
}

/// Each weight with its position. There is one for each `given` position, for each position of the dimension, or for
/// each of one of the `narrowed` lists of the given ones.
fn paired(weights: &[f64], length: u64, given: &Progressions, narrowed: [&Progressions; 2]) -> Result<Vec<(u64, f64)>> {
    if let Some(bad) = weights.iter().find(|weight| !(weight.is_finite() && **weight >= 0.0)) {
        bail!(InvalidArgument, "weights must be finite and not negative, but one is {bad}");
    }
    let count = weights.len() as u64;
    if count == length && count != given.len() {
        return Ok(given.iter().map(|position| (position, weights[position as usize])).collect());
    }
    let Some(positions) = std::iter::once(given).chain(narrowed).find(|positions| positions.len() == count) else {
        let indices =
            if given.len() == length { String::new() } else { format!(", or of the {} indices", given.len()) };
        bail!(InvalidArgument, "there are {count} weights; give one for each of the {length} positions{indices}")
    };
    Ok(positions.iter().zip(weights.iter().copied()).collect())
}
