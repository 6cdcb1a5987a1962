//! Which samples there are, as a pure function of [`SampleRules`].
//!
//! Samples are numbered by *entry*, and within an entry by the box of a grid. An entry is a position that the caller has
//! chosen and whose window is whole, or a row of the caller's table of boxes.

mod choice;
mod durations;
mod mix;
mod windows;

use std::ops::Range;

pub use choice::Choice;
use choice::{check_weights, paired, row_weights, without};
pub use durations::Durations;
pub use mix::{Mix, SourceShuffle};
pub use windows::Windows;

pub use super::sample::Sample;
use super::{
    boxes::Boxes,
    crop::{Crop, Origin, Point},
    progressions::{Progression, Progressions},
    random::Key,
    ranges::{holds, union},
};
use crate::error::{Result, bail};

/// The labels of a sample's keys for its flips and its turns. The first labels place its random box.
const FLIPS_LABEL: u64 = u64::MAX - 1;
const TURNS_LABEL: u64 = u64::MAX - 2;

/// All that decides which samples there are.
#[derive(Debug, Clone)]
pub struct SampleRules {
    pub windows: Windows,
    pub choice: Choice,
    pub crop: Crop,
    /// How many dimensions are flipped at random.
    pub flips: usize,
    /// Whether samples are turned at random.
    pub turns: bool,
    /// Whether the order of the indices does not matter.
    pub is_shuffled: bool,
    /// Whether each box of a grid has its position's weight, instead of sharing it with the position's other boxes.
    pub weighs_each_box: bool,
}

impl SampleRules {
    /// The rules of whole samples that read only their own position.
    pub fn plain(length: u64, choice: Choice) -> Self {
        Self {
            windows: Windows::single(length),
            choice,
            crop: Crop { extents: vec![Point::new()], ..Crop::default() },
            flips: 0,
            turns: false,
            is_shuffled: true,
            weighs_each_box: false,
        }
    }

    /// Whether the entries are sorted by position, because the order in which they were given does not matter.
    fn sorts(&self) -> bool {
        let Choice { weights, source_weights, samples_per_epoch, .. } = &self.choice;
        self.is_shuffled || weights.is_some() || source_weights.is_some() || samples_per_epoch.is_some()
    }
}

/// The samples of a loader, by number.
#[derive(Debug)]
pub struct Samples {
    /// The position of each entry.
    pub positions: Progressions,
    pub windows: Windows,
    pub crop: Crop,
    /// How many samples an epoch draws with replacement.
    pub draws: Option<u64>,
    /// The shares of the sources, if they are mixed by weight.
    pub mix: Option<Mix>,
    /// How many entries are left out only because their offsets cross a break in time.
    pub lost_to_breaks: u64,
    /// The weight of all samples before each entry, and then of all.
    pub masses: Option<Vec<f64>>,
    /// The one epoch that has these samples, if each epoch has a table of its own.
    pub only_epoch: Option<u64>,
    counts: BoxCounts,
    /// The caller's table, and the row of each entry.
    table: Option<(Boxes, Vec<usize>)>,
    flips: usize,
    turns: bool,
}

/// How many samples the entries have.
#[derive(Debug)]
enum BoxCounts {
    Each(u64),
    /// The samples before each entry, and then all.
    Before(Vec<u64>),
}

impl Samples {
    pub fn new(rules: &SampleRules) -> Result<Self> {
        let choice = &rules.choice;
        check_weights("weights", choice.weights.as_deref().unwrap_or_default())?;
        let given = choice.given(rules.windows.length)?;
        let barred = rules.windows.barred(choice)?;
        let crossing = rules.windows.crossing_breaks();
        let mut samples = match &choice.boxes {
            Some(table) => Self::of_table(rules, table, &given, &barred, &crossing)?,
            None => Self::of_positions(rules, &given, &barred, &crossing)?,
        };
        samples.draws = choice.samples_per_epoch.or(samples.draws);
        match samples.draws {
            Some(draws) if draws == 0 || draws > i64::MAX as u64 => {
                bail!(InvalidArgument, "samples_per_epoch must be from 1 to 2^63, not {draws}")
            }
            Some(_) if samples.len() == 0 => bail!(InvalidArgument, "there is no sample to draw"),
            _ => {}
        }
        if let Some(weights) = &choice.source_weights {
            samples.mix = Some(Mix::new(weights, samples.by_source(), samples.per_epoch())?);
            // Without weights of their own, the samples of a source are taken in turn and not drawn.
            samples.draws = samples.draws.filter(|_| samples.masses.is_some());
        }
        Ok(samples)
    }

    /// The samples at the `given` positions that are neither `barred` nor `crossing` a break.
    fn of_positions(
        rules: &SampleRules,
        given: &Progressions,
        barred: &[Range<u64>],
        crossing: &[Range<u64>],
    ) -> Result<Self> {
        let in_bounds = without(given, barred);
        let usable = without(&in_bounds, crossing);
        let lost_to_breaks = in_bounds.len() - usable.len();
        let Some(weights) = &rules.choice.weights else {
            let positions = if rules.sorts() { usable.sorted() } else { usable };
            return Ok(Self { lost_to_breaks, ..Self::of_entries(rules, positions)? });
        };
        let mut weighted = paired(weights, rules.windows.length, given, [&in_bounds, &usable])?;
        weighted.retain(|&(position, weight)| weight > 0.0 && !holds(barred, position) && !holds(crossing, position));
        weighted.sort_by_key(|(position, _)| *position);
        let positions = weighted.iter().map(|entry| Progression::single(entry.0 as i64)).collect();
        let samples = Self::of_entries(rules, positions)?;
        // A factor that all positions share changes only the rounding, which the draws of a seed depend on.
        let crop = &rules.crop;
        let is_scaled = rules.weighs_each_box || weighted.iter().all(|entry| crop.boxes(entry.0) == samples.before(1));
        let scaled =
            weighted.iter().map(|&(position, weight)| (weight, if is_scaled { crop.boxes(position) } else { 1 }));
        let masses = Some(masses(scaled)?);
        Ok(Self { draws: Some(Self::of_entries(rules, usable)?.len()), lost_to_breaks, masses, ..samples })
    }

    /// The rows of a table whose positions are `given`, and neither `barred` nor `crossing` a break.
    fn of_table(
        rules: &SampleRules,
        table: &Boxes,
        given: &Progressions,
        barred: &[Range<u64>],
        crossing: &[Range<u64>],
    ) -> Result<Self> {
        let length = rules.windows.length;
        table.check(length, &rules.crop)?;
        let given = union(given.ranges());
        let mut rows: Vec<(u64, usize)> = table.positions().map(|position| position as u64).zip(0..).collect();
        rows.retain(|&(position, _)| holds(&given, position) && !holds(barred, position));
        let in_bounds = rows.len() as u64;
        rows.retain(|&(position, _)| !holds(crossing, position));
        let usable = rows.len() as u64;
        let weights = rules.choice.weights.as_ref().map(|weights| row_weights(weights, length, table)).transpose()?;
        rows.retain(|&(_, row)| weights.as_ref().is_none_or(|weights| weights[row] > 0.0));
        if rules.sorts() {
            rows.sort_by_key(|&(position, row)| (position, table.origin(row)));
        }
        let positions = rows.iter().map(|&(position, _)| Progression::single(position as i64)).collect();
        Ok(Self {
            draws: weights.is_some().then_some(usable),
            lost_to_breaks: in_bounds - usable,
            masses: weights.map(|weights| masses(rows.iter().map(|&(_, row)| (weights[row], 1)))).transpose()?,
            table: Some((table.clone(), rows.into_iter().map(|(_, row)| row).collect())),
            ..Self::of_entries(rules, positions)?
        })
    }

    /// The samples of entries at these positions, each taken once in an epoch.
    fn of_entries(rules: &SampleRules, positions: Progressions) -> Result<Self> {
        let crop = &rules.crop;
        let counts = if crop.strides.is_none() || crop.extents.len() == 1 {
            BoxCounts::Each(crop.boxes(0))
        } else {
            let mut before = vec![0u64];
            for position in positions.iter() {
                before.push(before[before.len() - 1].saturating_add(crop.boxes(position)));
            }
            BoxCounts::Before(before)
        };
        let samples = Self {
            positions,
            windows: rules.windows.clone(),
            crop: crop.clone(),
            draws: None,
            mix: None,
            lost_to_breaks: 0,
            masses: None,
            only_epoch: None,
            counts,
            table: None,
            flips: rules.flips,
            turns: rules.turns,
        };
        if samples.len() > i64::MAX as u64 {
            bail!(Limit, "there are more than 2^63 samples");
        }
        Ok(samples)
    }

    /// The numbers of the samples of each source that [`Windows::borders`] lists. The entries must be sorted.
    fn by_source(&self) -> Vec<Range<u64>> {
        let first_sample = |position: u64| self.before(self.positions.count_below(position));
        let starts: Vec<u64> =
            self.windows.borders.iter().map(|&start| first_sample(start)).chain([self.len()]).collect();
        starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    /// How many distinct samples there are.
    pub fn len(&self) -> u64 {
        self.before(self.positions.len())
    }

    /// How many samples all ranks take in an epoch.
    pub fn per_epoch(&self) -> u64 {
        self.mix.as_ref().map(|mix| mix.len).or(self.draws).unwrap_or_else(|| self.len())
    }

    /// How many samples come before this entry.
    pub fn before(&self, entry: u64) -> u64 {
        match &self.counts {
            BoxCounts::Each(boxes) => entry.saturating_mul(*boxes),
            BoxCounts::Before(before) => before[entry as usize],
        }
    }

    /// How many samples each entry has, if that is the same for all.
    pub fn boxes_each(&self) -> Option<u64> {
        if let BoxCounts::Each(boxes) = self.counts { Some(boxes) } else { None }
    }

    /// How many samples a position has: the first one's for a grid, and the mean for a table.
    pub fn usual_boxes(&self) -> u64 {
        if self.table.is_none() {
            return self.crop.boxes(0);
        }
        let distinct: u64 = union(self.positions.ranges()).iter().map(|range| range.end - range.start).sum();
        self.len().div_ceil(distinct.max(1)).max(1)
    }

    /// The origins of all entries one after another, if they come from the caller's table.
    pub fn given_origins(&self) -> Option<impl Iterator<Item = i64>> {
        self.table.as_ref().map(|(table, rows)| rows.iter().flat_map(|&row| table.origin(row)).copied())
    }

    /// The entry that a sample belongs to.
    #[inline]
    fn entry(&self, number: u64) -> u64 {
        match &self.counts {
            BoxCounts::Each(boxes) => number / boxes,
            BoxCounts::Before(before) => before.partition_point(|&before| before <= number) as u64 - 1,
        }
    }

    /// The sample of this number. `key` places a random box, and draws the flips and the turns.
    #[inline]
    pub fn get(&self, number: u64, key: Key) -> Sample {
        let entry = self.entry(number);
        let position = self.positions.at(entry);
        let origin = match &self.table {
            Some((table, rows)) => Origin::from_slice(table.origin(rows[entry as usize])),
            None => self.crop.origin(position, number - self.before(entry), key),
        };
        Sample {
            position,
            origin,
            flips: if self.flips == 0 { 0 } else { key.with(FLIPS_LABEL).below(1 << self.flips) as u32 },
            turns: if self.turns { key.with(TURNS_LABEL).below(4) as u8 } else { 0 },
            steps: self.windows.steps(position),
            padding: false,
        }
    }

    /// Draws one of these numbers, each as likely as its weight makes it.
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

/// The running sums of the entries' weights from 0 on, where each weight counts as many times as it says.
fn masses(entries: impl Iterator<Item = (f64, u64)> + Clone) -> Result<Vec<f64>> {
    let heaviest = entries.clone().map(|entry| entry.0).fold(0.0, f64::max);
    if heaviest == 0.0 {
        bail!(InvalidArgument, "no usable sample has a weight above 0");
    }
    let mut masses = vec![0.0];
    for (weight, times) in entries {
        masses.push(masses[masses.len() - 1] + weight / heaviest * times as f64);
    }
    Ok(masses)
}
