//! Selections by label, and the search that turns one into positions as xarray's `sel` does. Nothing here does I/O.

use std::{
    cmp::Ordering,
    ops::{RangeFrom, RangeInclusive, RangeToInclusive},
};

use super::{
    calendar::{DAY, parse_duration},
    coordinate::{Coordinate, Meaning, rounded},
    label::Label,
};
use crate::{
    Error, Index,
    error::{Result, bail, error},
};

/// What is taken along one dimension, by its labels.
///
/// ```
/// use zarrdirect::Sel;
///
/// let one_level = Sel::from(850);
/// let channels = Sel::from(["GFP", "DAPI"]);
/// let years = Sel::from("1979"..="2019");
/// let across_the_seam = Sel::from(300.0..=45.0);
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Sel {
    /// The position of this label. The dimension is dropped, unless the label is a partial date or is repeated.
    One(Label),
    /// The positions of these labels, in this order.
    List(Vec<Label>),
    /// The positions from one label to another, both included. The ends follow the coordinate's own direction, and
    /// need not be among its labels. A slice of longitudes may cross the seam of the grid.
    Slice {
        /// The first label, or `None` for the start of the dimension.
        start: Option<Label>,
        /// The last label, or `None` for the end of the dimension.
        stop: Option<Label>,
        /// The number of positions from one that is taken to the next.
        step: i64,
    },
}

impl<T: Into<Label>> From<T> for Sel {
    fn from(label: T) -> Self {
        Self::One(label.into())
    }
}

impl<T: Into<Label>> From<Vec<T>> for Sel {
    fn from(labels: Vec<T>) -> Self {
        Self::List(labels.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<Label>, const N: usize> From<[T; N]> for Sel {
    fn from(labels: [T; N]) -> Self {
        Vec::from(labels).into()
    }
}

impl<T: Into<Label>> From<RangeInclusive<T>> for Sel {
    fn from(range: RangeInclusive<T>) -> Self {
        let (start, stop) = range.into_inner();
        Self::Slice { start: Some(start.into()), stop: Some(stop.into()), step: 1 }
    }
}

impl<T: Into<Label>> From<RangeFrom<T>> for Sel {
    fn from(range: RangeFrom<T>) -> Self {
        Self::Slice { start: Some(range.start.into()), stop: None, step: 1 }
    }
}

impl<T: Into<Label>> From<RangeToInclusive<T>> for Sel {
    fn from(range: RangeToInclusive<T>) -> Self {
        Self::Slice { start: None, stop: Some(range.end.into()), step: 1 }
    }
}

/// The least and the greatest label that a caller's label stands for. They differ for a partial date.
struct LabelBounds {
    least: Label,
    greatest: Label,
}

impl Coordinate {
    /// Returns the positions that `sel` takes.
    pub fn locate(&self, sel: &Sel) -> Result<Index> {
        let positions = match sel {
            Sel::One(label) => {
                let covered = self.interpret(label)?;
                let is_partial = self.is_partial(&covered);
                let greatest = if is_partial { &covered.greatest } else { &covered.least };
                match self.positions_between(Some(&covered.least), Some(greatest)) {
                    positions if positions.is_empty() => return Err(self.absent(label)),
                    positions if positions.len() == 1 && !is_partial => return Ok(Index::At(positions[0])),
                    positions => positions,
                }
            }
            Sel::List(labels) => self.locate_list(labels)?,
            Sel::Slice { step: 0, .. } => bail!(InvalidArgument, "a slice's step cannot be zero"),
            Sel::Slice { start, stop, step } => {
                let (first, last) = if *step > 0 { (start, stop) } else { (stop, start) };
                let mut positions = self.locate_slice(first.as_ref(), last.as_ref())?;
                if *step < 0 {
                    positions.reverse();
                }
                positions.into_iter().step_by(step.unsigned_abs() as usize).collect()
            }
        };
        let start = positions.first().copied().unwrap_or(0);
        let range = start..start + positions.len() as i64;
        Ok(if positions.iter().copied().eq(range.clone()) { range.into() } else { Index::List(positions) })
    }

    /// Returns the error that a label is not among these.
    pub fn absent(&self, label: impl std::fmt::Display) -> Error {
        error!(UnknownName, "there is no label {label} in {}, which has {}", self.subject, self.listing())
    }

    /// Brings a caller's label to the form that this coordinate's labels have.
    fn interpret(&self, label: &Label) -> Result<LabelBounds> {
        let exactly = |label: Label| LabelBounds { least: label.clone(), greatest: label };
        let is_text = |label: &Label| matches!(label, Label::Text(_));
        let covered = match (self.meaning, label) {
            (Meaning::Date(calendar), Label::Text(text)) => calendar
                .period(text)
                .map(|period| LabelBounds { least: (*period.start()).into(), greatest: (*period.end()).into() }),
            (Meaning::Duration, Label::Text(text)) => parse_duration(text).map(|time| exactly(time.into())),
            (Meaning::TimeUnits(unit), Label::Text(text)) => {
                parse_duration(text).map(|time| exactly(rounded(time as f64 / unit, self.is_float32)))
            }
            (Meaning::Date(_) | Meaning::Duration, _) => None,
            _ if self.labels.first().is_some_and(|own| is_text(own) != is_text(label)) => None,
            (_, &Label::Number(number)) => Some(exactly(rounded(number, self.is_float32))),
            _ => Some(exactly(label.clone())),
        };
        covered.ok_or_else(|| match self.meaning {
            Meaning::Date(_) => {
                self.absent(label).within("it is no date of the store's calendar, such as \"2020-01-31T06\"")
            }
            Meaning::Duration => self.absent(label).within("it is no duration, such as \"6h\""),
            _ => self.absent(label),
        })
    }

    /// Returns whether a date is spelled less finely than the coordinate's dates are, so that it stands for a range of
    /// them. In a model's own calendar, xarray takes every spelled date for a range.
    fn is_partial(&self, covered: &LabelBounds) -> bool {
        let (Meaning::Date(calendar), Some(least), Some(greatest)) =
            (self.meaning, covered.least.integer(), covered.greatest.integer())
        else {
            return false;
        };
        let length = greatest - least + 1;
        let times = || self.labels.iter().filter_map(Label::integer);
        length > DAY || (length > 1 && !calendar.is_civil()) || times().any(|time| time % length != 0)
    }

    /// Returns the positions whose labels lie between these, both included.
    fn positions_between(&self, least: Option<&Label>, greatest: Option<&Label>) -> Vec<i64> {
        let is_inside = |label: &Label| {
            least.is_none_or(|least| label.compare(least).is_some_and(Ordering::is_ge))
                && greatest.is_none_or(|greatest| label.compare(greatest).is_some_and(Ordering::is_le))
        };
        self.labels.iter().zip(0..).filter(|(label, _)| is_inside(label)).map(|(_, position)| position).collect()
    }

    fn locate_list(&self, labels: &[Label]) -> Result<Vec<i64>> {
        let index = self.index();
        let mut positions = Vec::with_capacity(labels.len());
        for label in labels {
            let covered = self.interpret(label)?;
            let found = index.get(&covered.least.key()).ok_or_else(|| self.absent(label))?;
            // Joined stores may each have the label, as the members of an ensemble do.
            if found.len() > 1 && !self.is_joined {
                bail!(InvalidArgument, "{} has the label {label} more than once, at {found:?}", self.subject);
            }
            positions.extend(found.iter().map(|&position| position as i64));
        }
        Ok(positions)
    }

    fn locate_slice(&self, start: Option<&Label>, stop: Option<&Label>) -> Result<Vec<i64>> {
        let first = start.map(|label| self.interpret(label)).transpose()?;
        let last = stop.map(|label| self.interpret(label)).transpose()?;
        let is_sorted =
            |in_order: fn(Ordering) -> bool| self.labels.is_sorted_by(|a, b| a.compare(b).is_some_and(in_order));
        let rises = is_sorted(Ordering::is_le);
        let falls = !rises && is_sorted(Ordering::is_ge);
        if self.meaning == Meaning::Longitude
            && let Some((start, stop)) = start.and_then(Label::number).zip(stop.and_then(Label::number))
            && let Some(positions) = self.locate_across_seam(start, stop, falls, rises || falls)?
        {
            return Ok(positions);
        }
        let is_text = matches!(self.labels.first(), Some(Label::Text(_)));
        if rises
            || falls
            || matches!(self.meaning, Meaning::Date(_) | Meaning::Longitude)
            || (self.is_joined && !is_text)
        {
            let (lower, upper) = if falls { (last, first) } else { (first, last) };
            return Ok(
                self.positions_between(lower.as_ref().map(|it| &it.least), upper.as_ref().map(|it| &it.greatest))
            );
        }
        // Without an order, only a label that is there says where the slice ends.
        let end = |label: Option<&Label>| {
            let found = label.map(|label| self.locate_list(std::slice::from_ref(label))).transpose();
            found.map_err(|error| error.within("the labels are not sorted, so a slice must end at two of them"))
        };
        let start = end(start)?.map_or(0, |found| found[0]);
        let stop = end(stop)?.map_or(self.labels.len() as i64 - 1, |found| found[found.len() - 1]);
        Ok((start..=stop).collect())
    }

    /// Returns the positions of the longitudes from `start` to `stop`, eastwards or else `westwards`. The result is
    /// `None` for an ordinary slice, whose ends are in order and in the convention of a grid that `is_sorted`.
    fn locate_across_seam(&self, start: f64, stop: f64, westwards: bool, is_sorted: bool) -> Result<Option<Vec<i64>>> {
        let sign = if westwards { -1.0 } else { 1.0 };
        let has_any = |test: fn(f64) -> bool| self.labels.iter().filter_map(Label::number).any(test);
        let west = if has_any(|east| east > 180.0) { 0.0 } else { -180.0 };
        let east = if has_any(|east| east < 0.0) { 180.0 } else { 360.0 };
        let both_lie_in = |range: RangeInclusive<f64>| range.contains(&start) && range.contains(&stop);
        if (is_sorted && sign * start <= sign * stop && both_lie_in(west..=east)) || !both_lie_in(-360.0..=720.0) {
            return Ok(None);
        }
        let tolerance = if self.is_float32 { 4e-5 } else { 1e-9 };
        let first = sign * start;
        let last = if sign * stop < first { sign * stop + 360.0 } else { sign * stop };
        let degrees: Vec<f64> = self.labels.iter().map(|label| sign * label.number().unwrap_or(f64::NAN)).collect();
        let unwound = |own: f64| {
            let is_inside = |turn: &f64| (first - tolerance..=last + tolerance).contains(&(own + turn));
            [0.0, 360.0, -360.0].into_iter().find(is_inside).map(|turn| (own + turn, turn != 0.0))
        };
        let mut taken: Vec<_> = degrees.iter().zip(0..).filter_map(|(&own, at)| Some((unwound(own)?, at))).collect();
        taken.sort_by(|((a, _), _), ((b, _), _)| a.total_cmp(b));
        // A grid may repeat its first column at its end. The copy that needs no turn is kept.
        taken.dedup_by(|later, kept| {
            let is_copy = later.0.0 - kept.0.0 <= tolerance;
            if is_copy && kept.0.1 {
                *kept = *later;
            }
            is_copy
        });
        let steps = degrees.windows(2).map(|pair| (pair[1] - pair[0]).rem_euclid(360.0));
        let widest = steps.fold(0.0, f64::max);
        if taken.windows(2).any(|pair| pair[1].0.0 - pair[0].0.0 > 1.5 * widest) {
            bail!(
                InvalidArgument,
                "the slice from {start} to {stop} crosses the seam, but {} does not go round the globe: it has {}",
                self.subject,
                self.listing()
            );
        }
        Ok(Some(taken.into_iter().map(|(_, position)| position).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn longitudes(degrees: impl Iterator<Item = i32>, sel: RangeInclusive<i32>) -> Result<Index> {
        let plain = Coordinate::plain(degrees.map(Label::from).collect());
        Coordinate { meaning: Meaning::Longitude, ..plain }.locate(&sel.into())
    }

    #[test]
    #[expect(clippy::reversed_empty_ranges, reason = "these ranges cross the seam")]
    fn a_slice_of_longitudes_crosses_the_seam_of_either_convention() {
        let eastern = || (0..360).step_by(60);
        assert_eq!(longitudes(eastern(), 240..=60).unwrap(), Index::List(vec![4, 5, 0, 1]));
        assert_eq!(longitudes(eastern(), -120..=60).unwrap(), Index::List(vec![4, 5, 0, 1]));
        assert_eq!(longitudes((-180..180).step_by(60), 240..=60).unwrap(), Index::from(1..5));
        assert_eq!(longitudes((0..=360).step_by(60), 300..=60).unwrap(), Index::List(vec![5, 6, 1]));
        assert_eq!(longitudes((0..=360).step_by(60), 0..=60).unwrap(), Index::from(0..2));
        assert!(longitudes((0..100).step_by(10), 80..=20).is_err());
    }
}
