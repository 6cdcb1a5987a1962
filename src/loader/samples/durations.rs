//! Offsets that are given as durations, and the look-up of the step that lies so long after another.
//!
//! Each duration gets the integer offset that it has where the times are regular. The rest of the loader plans with
//! that offset, and only the samples beside a gap list the positions that they really read.

use std::ops::Range;

use crate::error::{Result, bail};

/// The times of a dimension, and the durations that are looked up in them.
#[derive(Debug)]
pub struct Durations {
    /// The time of each position in seconds, negated if the times fall.
    times: Vec<f64>,
    /// The positions whose time is not after that of the one before, as where stores overlap. No look-up passes one.
    restarts: Vec<u64>,
    /// The usual step, which is negative if the times fall.
    step: f64,
    /// How far a time may lie from the one that is wanted.
    tolerance: f64,
    /// Each distinct duration, in the order of their offsets.
    entries: Vec<DurationOffset>,
}

#[derive(Debug)]
struct DurationOffset {
    offset: i64,
    seconds: f64,
    /// Whether some field has the same offset as a count of positions, so that both must lead to one step.
    is_also_counted: bool,
}

impl Durations {
    /// Gives an offset to each of the durations in `seconds`, and refuses one that no two `times` lie apart. `counted`
    /// holds the offsets that fields give as counts of positions.
    pub fn new(mut times: Vec<f64>, step: f64, tolerance: f64, mut seconds: Vec<f64>, counted: &[i64]) -> Result<Self> {
        times.iter_mut().for_each(|time| *time *= step.signum());
        let rises = |position: usize| times[position] > times[position - 1];
        let restarts = (1..times.len()).filter(|&position| !rises(position)).map(|position| position as u64).collect();
        seconds.sort_by(|a, b| a.abs().total_cmp(&b.abs()).then(a.total_cmp(b)));
        seconds.dedup();
        let mut entries: Vec<DurationOffset> = Vec::new();
        for seconds in seconds.into_iter().filter(|seconds| *seconds != 0.0) {
            let sign = (seconds / step).signum() as i64;
            let steps = ((seconds / step).abs().round() as i64).min(times.len() as i64);
            // Among irregular times two durations may be about as many steps long, and each needs an offset of its own.
            let shorter = entries.iter().rfind(|entry| entry.offset.signum() == sign).map_or(0, |entry| entry.offset);
            let offset = sign * steps.max(shorter.abs() + 1);
            entries.push(DurationOffset { offset, seconds, is_also_counted: counted.contains(&offset) });
        }
        entries.sort_by_key(|entry| entry.offset);
        let durations = Self { times, restarts, step, tolerance, entries };
        durations.entries.iter().try_for_each(|entry| durations.check(entry))?;
        Ok(durations)
    }

    /// Refuses a duration that falls between two steps from every position, as five hours do in six-hourly data.
    fn check(&self, entry: &DurationOffset) -> Result<()> {
        let all = 0..self.times.len() as u64;
        let is_found = |target: i128| u64::try_from(target).is_ok_and(|target| all.contains(&target));
        let is_whole = ((entry.seconds / self.step).round() * self.step - entry.seconds).abs() <= self.tolerance;
        if !is_whole && !all.clone().any(|position| self.find(position, &all, entry).is_some_and(is_found)) {
            bail!(
                InvalidArgument,
                "offsets holds {}, but no two times lie so far apart; their usual step is {}",
                shown(entry.seconds),
                shown(self.step.abs())
            );
        }
        Ok(())
    }

    /// The offset that stands for one of the durations.
    pub fn offset_of(&self, seconds: f64) -> i64 {
        self.entries.iter().find(|entry| entry.seconds == seconds).map_or(0, |entry| entry.offset)
    }

    /// The durations in seconds, unless the times are so regular that the offsets alone say the same.
    pub fn unless_regular(&self) -> Option<impl Iterator<Item = f64>> {
        let is_regular =
            self.times.windows(2).all(|pair| (pair[1] - pair[0] - self.step.abs()).abs() <= self.tolerance);
        (!is_regular).then(|| self.entries.iter().map(|entry| entry.seconds))
    }

    /// The position that an offset asks for, if the data has that step. Outside the `episode` it is counted in usual steps.
    pub fn target(&self, position: u64, episode: &Range<u64>, offset: i64) -> Option<i128> {
        let counted = i128::from(position) + i128::from(offset);
        let Ok(number) = self.entries.binary_search_by_key(&offset, |entry| entry.offset) else { return Some(counted) };
        let entry = &self.entries[number];
        self.find(position, episode, entry).filter(|&found| !entry.is_also_counted || found == counted)
    }

    fn find(&self, position: u64, episode: &Range<u64>, entry: &DurationOffset) -> Option<i128> {
        let later = self.restarts.partition_point(|&restart| restart <= position);
        let start = self.restarts[..later].last().map_or(0, |&restart| restart).max(episode.start);
        let end = self.restarts.get(later).map_or(u64::MAX, |&restart| restart).min(episode.end);
        let rising = &self.times[start as usize..end as usize];
        let wanted = self.times[position as usize] + entry.seconds * self.step.signum();
        let is_wanted = |place: &usize| rising.get(*place).is_some_and(|time| (time - wanted).abs() <= self.tolerance);
        let usual = (position - start).checked_add_signed(entry.offset).map(|place| place as usize).filter(is_wanted);
        let place = usual.unwrap_or_else(|| rising.partition_point(|&time| time < wanted - self.tolerance));
        let steps_to = |time: f64| ((time - wanted) / self.step).abs().round().clamp(1.0, u64::MAX as f64) as i128;
        match place {
            _ if is_wanted(&place) => Some(i128::from(start) + place as i128),
            _ if wanted.is_nan() => None,
            0 if start == episode.start => Some(i128::from(start) - steps_to(rising[0])),
            _ if place == rising.len() && end == episode.end => Some(i128::from(end - 1) + steps_to(rising[place - 1])),
            _ => None,
        }
    }
}

/// A duration in the largest unit of which it is a whole number.
fn shown(seconds: f64) -> String {
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min")];
    let (unit, name) = units.into_iter().find(|(unit, _)| seconds % unit == 0.0).unwrap_or((1.0, "s"));
    format!("{}{name}", seconds / unit)
}
