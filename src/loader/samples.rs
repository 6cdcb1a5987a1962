//! Which samples there are. They are numbered by position, and within a position by the box of a grid.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    random::Key,
    ranges::{Ranges, merged},
};
use crate::error::{Result, bail, error};

/// A number for each cropped dimension.
pub type Point = SmallVec<[u64; 4]>;

/// One entry of a batch.
#[derive(Debug, Clone, PartialEq)]
pub struct Sample {
    /// Along the sample dimension, or among the sources.
    pub position: u64,
    pub origin: Point,
    /// Whether it only repeats another, so that the ranks stay in step.
    pub padding: bool,
}

/// The boxes that samples are cut to. With no sizes, samples are whole.
#[derive(Debug, Clone)]
pub struct Crop {
    pub sizes: Point,
    /// Those of a grid. Without them each sample has one random box.
    pub strides: Option<Point>,
    /// The lengths of the cropped dimensions: for all positions, or for each.
    pub extents: Vec<Point>,
}

impl Crop {
    fn extents_at(&self, position: u64) -> &Point {
        &self.extents[if self.extents.len() == 1 { 0 } else { position as usize }]
    }

    /// How many boxes of the grid fit along each dimension.
    pub fn grid(&self, position: u64) -> Point {
        let along = self.extents_at(position).iter().zip(&self.sizes).zip(self.strides.iter().flatten());
        along.map(|((extent, size), stride)| (extent - size) / stride + 1).collect()
    }

    /// How many samples a position has.
    pub fn boxes(&self, position: u64) -> u64 {
        self.grid(position).into_iter().fold(1, u64::saturating_mul)
    }

    fn origin(&self, position: u64, mut number: u64, key: Key) -> Point {
        let Some(strides) = &self.strides else {
            let along = self.extents_at(position).iter().zip(&self.sizes).zip(0..);
            return along.map(|((extent, size), axis)| key.with(axis).below(extent - size + 1)).collect();
        };
        let mut origin = self.grid(position);
        for (entry, stride) in origin.iter_mut().zip(strides).rev() {
            (*entry, number) = (number % *entry * stride, number / *entry);
        }
        origin
    }
}

/// What the caller says about positions. Negative ones count from the end.
#[derive(Debug, Clone, Default)]
pub struct Choice {
    pub indices: Option<Vec<Range<i64>>>,
    pub exclude: Vec<Range<i64>>,
    pub weights: Option<Vec<f64>>,
    /// How many samples an epoch draws with replacement.
    pub draws: Option<u64>,
}

#[derive(Debug)]
pub struct Samples {
    pub positions: Ranges,
    pub crop: Crop,
    /// How many samples an epoch draws with replacement.
    pub draws: Option<u64>,
    /// A hash of which samples there are, by which a saved state knows its loader.
    pub fingerprint: u64,
    boxes: Boxes,
    /// The weight of all samples before each entry of `positions`, and then of all.
    masses: Option<Vec<f64>>,
}

#[derive(Debug)]
enum Boxes {
    Each(u64),
    /// The samples before each entry of the positions, and then all.
    Before(Vec<u64>),
}

impl Samples {
    /// The samples of a dimension of this `length`, each of which reads at these rising `offsets` from its position.
    /// Where the order of the indices does not matter, it is `sorted`.
    pub fn new(length: u64, offsets: &[Range<i64>], choice: &Choice, crop: Crop, sorted: bool) -> Result<Self> {
        let given: Ranges = match &choice.indices {
            Some(indices) => from_start("indices", indices, length)?.into_iter().collect(),
            None => std::iter::once(0..length).collect(),
        };
        let barred = barred(length, offsets, &from_start("exclude", &choice.exclude, length)?);
        let usable: Ranges = given.iter().flat_map(|range| without(range, &barred)).collect();
        let Some(weights) = &choice.weights else {
            let positions = if sorted || choice.draws.is_some() { usable.sorted() } else { usable };
            return Self { draws: choice.draws, ..Self::of(positions, crop)? }.finished();
        };
        let mut weighted = weighted(weights, length, &given, &usable, &barred)?;
        let draws = Some(choice.draws.unwrap_or(Self::of(usable, crop.clone())?.len()));
        weighted.sort_by_key(|(position, _)| *position);
        let (mut masses, heaviest) = (vec![0.0], weighted.iter().map(|entry| entry.1).fold(0.0, f64::max));
        for (position, weight) in &weighted {
            masses.push(masses[masses.len() - 1] + weight / heaviest * crop.boxes(*position) as f64);
        }
        let positions = weighted.iter().map(|&(position, _)| position..position + 1).collect();
        Self { draws, masses: Some(masses), ..Self::of(positions, crop)? }.finished()
    }

    fn of(positions: Ranges, crop: Crop) -> Result<Self> {
        let boxes = if crop.strides.is_none() || crop.extents.len() == 1 {
            Boxes::Each(crop.boxes(0))
        } else {
            let mut before = vec![0u64];
            for position in positions.iter().flatten() {
                before.push(before[before.len() - 1].saturating_add(crop.boxes(position)));
            }
            Boxes::Before(before)
        };
        let samples = Self { positions, crop, draws: None, fingerprint: 0, boxes, masses: None };
        if samples.len() > i64::MAX as u64 {
            bail!(Limit, "there are more than 2^63 samples");
        }
        Ok(samples)
    }

    fn finished(mut self) -> Result<Self> {
        let crop = self.crop.sizes.iter().chain(self.crop.strides.iter().flatten()).copied();
        let ends = self.positions.iter().flat_map(|range| [range.start, range.end]);
        self.fingerprint = ends.chain(crop).fold(Key::new(self.len()).with(self.draws.unwrap_or(0)), Key::with).0;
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
        Sample { position, origin: self.crop.origin(position, number - self.before(entry), key), padding: false }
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
        let (first, last) = (self.entry(numbers.start), self.entry(numbers.end - 1));
        let (low, high) = (mass_before(numbers.start, first), mass_before(numbers.end, last));
        let mass = low + (high - low) * key.fraction();
        let entry = (masses.partition_point(|&before| before <= mass) as u64 - 1).min(last);
        let number = self.before(entry).saturating_add(((mass - masses[entry as usize]) / weight(entry)) as u64);
        number.clamp(numbers.start, numbers.end - 1)
    }
}

/// Positions as counted from the start of a dimension of this length.
fn from_start(option: &str, ranges: &[Range<i64>], length: u64) -> Result<Vec<Range<u64>>> {
    let (length, mut positions) = (length as i64, Vec::with_capacity(ranges.len()));
    for range in ranges.iter().filter(|range| !range.is_empty()) {
        if let Some(outside) = [range.start, range.end - 1].into_iter().find(|end| !(-length..length).contains(end)) {
            bail!(Selection, "{option} holds {outside}, which is out of bounds for {length} positions");
        }
        let sides = [range.start.min(0) + length..range.end.min(0) + length, range.start.max(0)..range.end.max(0)];
        positions
            .extend(sides.into_iter().filter(|side| !side.is_empty()).map(|side| side.start as u64..side.end as u64));
    }
    Ok(positions)
}

/// The positions from which some offset leaves the data or touches an excluded position.
fn barred(length: u64, offsets: &[Range<i64>], excluded: &[Range<u64>]) -> Vec<Range<u64>> {
    let beyond = [i128::from(i64::MIN) * 4..0, i128::from(length)..i128::from(i64::MAX) * 4];
    let holes = merged(excluded.iter().map(|range| range.start.into()..range.end.into()).chain(beyond));
    let inside = |position: i128| position.clamp(0, length.into()) as u64;
    merged(holes.iter().flat_map(|hole| {
        offsets
            .iter()
            .map(|span| inside(hole.start - i128::from(span.end - 1))..inside(hole.end - i128::from(span.start)))
    }))
}

/// What is left of a range without these rising, separate ones.
fn without(mut range: Range<u64>, barred: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
    let mut barred = barred[barred.partition_point(|bar| bar.end <= range.start)..].iter();
    std::iter::from_fn(move || {
        let bar = (!range.is_empty()).then(|| barred.next().cloned().unwrap_or(range.end..range.end))?;
        Some(std::mem::replace(&mut range.start, bar.end)..bar.start.min(range.end))
    })
}

/// Each usable position that can be drawn, with its weight.
fn weighted(
    weights: &[f64],
    length: u64,
    given: &Ranges,
    usable: &Ranges,
    barred: &[Range<u64>],
) -> Result<Vec<(u64, f64)>> {
    if let Some(bad) = weights.iter().find(|weight| !(weight.is_finite() && **weight >= 0.0)) {
        bail!(InvalidArgument, "weights must be finite and not negative, but one is {bad}");
    }
    let is_usable = |position| without(position..position + 1, barred).any(|left| !left.is_empty());
    let (count, listed) = (weights.len() as u64, weights.iter().copied());
    let mut weighted: Vec<(u64, f64)> = match count {
        _ if count == given.len() => given.iter().flatten().zip(listed).filter(|entry| is_usable(entry.0)).collect(),
        _ if count == length => {
            usable.iter().flatten().map(|position| (position, weights[position as usize])).collect()
        }
        _ if count == usable.len() => usable.iter().flatten().zip(listed).collect(),
        _ => {
            let indices =
                if given.len() == length { String::new() } else { format!(", or of the {} indices", given.len()) };
            bail!(InvalidArgument, "there are {count} weights; give one for each of the {length} positions{indices}")
        }
    };
    weighted.retain(|(_, weight)| *weight > 0.0);
    (!weighted.is_empty())
        .then_some(weighted)
        .ok_or_else(|| error!(InvalidArgument, "no usable sample has a weight above 0"))
}
