//! Reads the time coordinate of the sample dimension, and finds its gaps and the overlaps of its stores.

mod cadence;
mod spelled;

use std::{collections::HashSet, ops::Range};

use cadence::{Cadence, Precision};
use serde_json::Value;

use super::sources::SampleDimension;
use crate::{
    Array, DataType, Error, ErrorKind,
    error::{Result, bail, error},
    limits,
    reader::{
        Label, TimeScale,
        engine::{Engine, Settings},
    },
    runtime::warn,
    zarr::document::Object,
};

/// Times are read in blocks of this many, and the first block decides the regular step.
const BLOCK: u64 = 1 << 21;

/// Where fewer positions than this are in use, their neighbours help to decide the regular step, so that a short split
/// has the step of the whole data.
const LEAST_JUDGED: u64 = 256;

/// A store with this many steps, none of them regular, has a step of its own and not merely gaps.
const OWN_STEPS: u64 = 4;

/// A dimension with one of these words in its name is time, also where its coordinate has no units.
const TIME_WORDS: [&str; 7] = ["time", "times", "timestamp", "date", "dates", "datetime", "year"];

/// What the time coordinate says about a loader's samples. Without a coordinate, all the lists are empty.
#[derive(Default)]
pub struct TimeFacts {
    /// The positions that do not follow the one before them in time, as far as offsets could cross them.
    pub breaks: Vec<u64>,
    /// The positions that anemoi stores list as `missing_dates`.
    pub missing: Vec<u64>,
    /// The first time of each store, which is NaN for an empty one.
    pub start_times: Vec<f64>,
}

impl TimeFacts {
    /// Reads what is needed of the time coordinate by samples that read the `used` positions.
    pub fn read(dim: &SampleDimension, used: Range<u64>, needs_breaks: bool, warns_of_repeats: bool) -> Result<Self> {
        let facts = || {
            let timeline = Timeline::open(dim)?;
            let spelled = if needs_breaks { spelled_times(dim, timeline.as_ref())? } else { None };
            let breaks = match (spelled, &timeline) {
                (Some(times), _) => times.breaks(),
                (None, Some(timeline)) if needs_breaks => timeline.breaks(used.clone())?,
                (None, _) => Vec::new(),
            };
            let Some(timeline) = timeline else { return Ok(Self { breaks, ..Self::default() }) };
            if warns_of_repeats {
                timeline.warn_of_repeats(used);
            }
            let start_times = timeline.stores.iter().map(|store| store.first).collect();
            Ok::<_, Error>(Self { breaks, missing: timeline.missing_dates()?, start_times })
        };
        facts().or_else(|error| match error.kind() {
            ErrorKind::Interrupted => Err(error),
            _ if dim.array.array.group_attributes().is_some_and(|group| listed_missing(group).next().is_some()) => {
                Err(error.within("looking for its missing dates"))
            }
            _ if needs_breaks => Err(error.within("looking for gaps in time, which gaps=\"cross\" does without")),
            // The samples do not depend on the coordinate, so a lasting fault in it is no reason to refuse them.
            ErrorKind::Unsupported | ErrorKind::Metadata | ErrorKind::Corrupt | ErrorKind::Limit => Ok(Self::default()),
            _ => Err(error),
        })
    }
}

/// Reads the positions that anemoi stores list as `missing_dates`.
pub fn missing_dates(dim: &SampleDimension) -> Result<Vec<u64>> {
    Timeline::open(dim)?.map_or(Ok(Vec::new()), |timeline| timeline.missing_dates())
}

/// The time of every position along a dimension.
pub struct Times {
    pub values: Vec<f64>,
    precision: Precision,
}

impl Times {
    /// Reads the whole time coordinate, if there is one.
    pub fn read(dim: &SampleDimension) -> Result<Option<Self>> {
        let timeline = Timeline::open(dim)?;
        match (spelled_times(dim, timeline.as_ref())?, timeline) {
            (None, Some(_)) if dim.length() > limits::TIMES => {
                bail!(Limit, "the time coordinate has {} entries, past the limit of {}", dim.length(), limits::TIMES)
            }
            (None, Some(timeline)) => {
                Ok(Some(Self { values: timeline.read_times(0..dim.length())?, precision: timeline.precision }))
            }
            (spelled, _) => Ok(spelled),
        }
    }

    /// Whether the times are in seconds, and not in the numbers of a coordinate without units.
    pub fn are_in_seconds(&self) -> bool {
        self.precision.in_seconds
    }

    /// The usual step, and how far two times may lie apart and still count as the same.
    pub fn usual_step(&self) -> (f64, f64) {
        cadence::usual_step(&self.values, self.precision)
    }

    /// Whether both have the same time at a position, but for rounding.
    pub fn agrees_at(&self, other: &Self, position: usize) -> bool {
        let [own, theirs] = [self, other].map(|times| times.values[position]);
        let is_close = (own - theirs).abs() <= self.precision.rounding + other.precision.rounding;
        self.are_in_seconds() == other.are_in_seconds() && (is_close || (own.is_nan() && theirs.is_nan()))
    }

    /// The time of a position, for an error.
    pub fn shown_at(&self, position: usize) -> String {
        let time = self.values[position];
        let date = chrono::DateTime::from_timestamp_millis((time * 1e3).round() as i64);
        date.filter(|_| self.are_in_seconds() && time.is_finite())
            .map_or(time.to_string(), |date| format!("{:?}", date.naive_utc()))
    }

    fn breaks(&self) -> Vec<u64> {
        let cadence = Cadence::of(&self.values, self.precision);
        cadence.map(|cadence| cadence.breaks(&self.values).collect()).unwrap_or_default()
    }
}

/// The time coordinate of joined stores.
struct Timeline {
    stores: Vec<StoreTimes>,
    precision: Precision,
}

/// One store's part of a time coordinate.
struct StoreTimes {
    array: Array,
    scale: TimeScale,
    positions: Range<u64>,
    first: f64,
    last: f64,
}

impl Timeline {
    /// Finds the coordinate, if there is one, and reads the first and last time of each store.
    fn open(dim: &SampleDimension) -> Result<Option<Self>> {
        let Some(mut stores) = find_coordinate(dim)? else { return Ok(None) };
        let ends = |store: &StoreTimes| {
            let places = if store.positions.is_empty() { Vec::new() } else { vec![0, -1] };
            store.array.select(places).dtype(DataType::Float64).submit()
        };
        let reads = stores.iter().map(ends).collect::<Result<Vec<_>>>()?;
        let mut precision = Precision { rounding: 0.0, in_seconds: stores.iter().all(|store| store.scale.in_seconds) };
        for (store, read) in stores.iter_mut().zip(reads) {
            let &[first, last] = read.result()?.as_slice::<f64>()? else { continue };
            store.first = store.scale.time(first);
            store.last = store.scale.time(last);
            let epsilon =
                if store.array.dtype() == DataType::Float32 { f32::EPSILON.into() } else { 2.0 * f64::EPSILON };
            // A fill value is no time, and says nothing of the precision.
            let largest = [first, last].into_iter().map(f64::abs).filter(|value| *value < 9e18).fold(0.0, f64::max);
            let rounding = epsilon * largest * store.scale.unit + 2.0 * f64::EPSILON * store.scale.origin.abs();
            precision.rounding = precision.rounding.max(rounding);
        }
        Ok(Some(Self { stores, precision }))
    }

    /// Whether the coordinate has no units, and begins with a number whose digits are a date.
    fn may_be_spelled(&self) -> bool {
        let first = self.stores.iter().map(|store| store.first).find(|first| !first.is_nan());
        !self.precision.in_seconds && first.is_some_and(|first| spelled::seconds(&Label::Number(first)).is_some())
    }

    /// The stores that hold any of these positions.
    fn stores_at(&self, positions: Range<u64>) -> impl Iterator<Item = (&StoreTimes, Range<u64>)> + Clone {
        let own = move |store: &StoreTimes| {
            positions.start.max(store.positions.start)..positions.end.min(store.positions.end)
        };
        self.stores.iter().map(move |store| (store, own(store))).filter(|(_, own)| !own.is_empty())
    }

    /// Reads the times of these positions.
    fn read_times(&self, positions: Range<u64>) -> Result<Vec<f64>> {
        let mut reads = Vec::new();
        for (store, own) in self.stores_at(positions) {
            let places = (own.start - store.positions.start) as i64..(own.end - store.positions.start) as i64;
            reads.push((store.scale, store.array.select(places).dtype(DataType::Float64).submit()?));
        }
        let mut times = Vec::new();
        for (scale, read) in reads {
            times.extend(read.result()?.as_slice::<f64>()?.iter().map(|&value| scale.time(value)));
        }
        Ok(times)
    }

    /// Reads the times of each store that lists missing dates, and finds the positions of those dates.
    fn missing_dates(&self) -> Result<Vec<u64>> {
        let mut positions = Vec::new();
        for store in &self.stores {
            let parse = |date: &Value| {
                let seconds = date.as_str().and_then(|text| spelled::seconds(&Label::Text(text.into())));
                let refused =
                    || error!(InvalidArgument, "the missing_dates of its group hold {date}, which is no date");
                seconds.map(|seconds| seconds.round() as i64).ok_or_else(|| store.array.with_location(refused()))
            };
            let listed = store.array.group_attributes().into_iter().flat_map(listed_missing);
            let missing = listed.map(parse).collect::<Result<HashSet<_>>>()?;
            if !missing.is_empty() {
                let times = store.positions.clone().zip(self.read_times(store.positions.clone())?);
                positions.extend(times.filter(|(_, time)| missing.contains(&(time.round() as i64))).map(|(at, _)| at));
            }
        }
        Ok(positions)
    }

    /// Reads the times of the `used` positions, and finds the breaks among them.
    fn breaks(&self, used: Range<u64>) -> Result<Vec<u64>> {
        let margin = LEAST_JUDGED.saturating_sub(used.end - used.start);
        let mut start = used.start.saturating_sub(margin);
        let end = used.end + margin;
        let mut times = self.read_times(start..end.min(start + BLOCK))?;
        if margin > 0 && self.has_one_step(&times[(used.start - start) as usize..(used.end - start) as usize]) {
            return Ok(Vec::new());
        }
        let Some(cadence) = Cadence::of(&times, self.precision) else {
            // Irregular times have no gaps, but where they rise within each store, stores can still overlap.
            let overlaps = self.overlaps(used).map(|(_, later)| later.positions.start);
            return Ok(if self.rise_within_stores(&times, start) { overlaps.collect() } else { Vec::new() });
        };
        let mut breaks = Vec::new();
        loop {
            breaks.extend(cadence.breaks(&times).map(|place| start + place));
            if (times.len() as u64) < BLOCK {
                break;
            }
            start += BLOCK - 1;
            times = self.read_times(start..end.min(start + BLOCK))?;
        }
        for (store, own) in self.stores_at(used).filter(|_| self.stores.len() > 1) {
            let broken = breaks.partition_point(|&at| at < own.end) - breaks.partition_point(|&at| at <= own.start);
            if broken as u64 >= OWN_STEPS.max(own.end - own.start - 1) {
                return Err(self.other_step(store, cadence));
            }
        }
        Ok(breaks)
    }

    /// Whether these times are regular throughout, and enough to tell.
    fn has_one_step(&self, times: &[f64]) -> bool {
        let cadence = Cadence::of(times, self.precision).filter(|_| times.len() as u64 > OWN_STEPS);
        cadence.is_some_and(|cadence| cadence.breaks(times).next().is_none())
    }

    /// Whether the times from position `start` on rise within each store, by enough steps for that to be no chance.
    fn rise_within_stores(&self, times: &[f64], start: u64) -> bool {
        let stores = self.stores_at(start..start + times.len() as u64);
        let rises = |(_, own): (_, Range<u64>)| {
            times[(own.start - start) as usize..(own.end - start) as usize].is_sorted_by(|a, b| a < b)
        };
        times.len() > 2 * stores.clone().count() && stores.into_iter().all(rises)
    }

    /// The error that no step of a store is the regular one.
    fn other_step(&self, store: &StoreTimes, cadence: Cadence) -> Error {
        let unit = if self.precision.in_seconds { " s" } else { "" };
        let mean = (store.last - store.first) / (store.positions.end - store.positions.start - 1) as f64;
        store.array.with_location(error!(
            InvalidArgument,
            "its mean step is {mean}{unit}, but the other stores' is {}{unit}, so an offset would mean another \
             duration in it; keep to stores of one step with `indices`",
            cadence.step
        ))
    }

    /// The pairs of neighbouring stores at these positions in which the later does not begin after the earlier ends.
    fn overlaps(&self, positions: Range<u64>) -> impl Iterator<Item = (&StoreTimes, &StoreTimes)> {
        let stores = self.stores_at(positions).map(|(store, _)| store);
        let rise = |store: &StoreTimes| store.first <= store.last;
        stores.clone().zip(stores.skip(1)).filter(move |(a, b)| rise(a) && rise(b) && b.first <= a.last)
    }

    /// Warns where two stores hold the same dates. That is right for the members of an ensemble, and else a mistake.
    fn warn_of_repeats(&self, positions: Range<u64>) {
        let repeats = self.overlaps(positions).find(|(earlier, later)| earlier.first <= later.last);
        if let Some((earlier, later)) = repeats.filter(|_| self.precision.in_seconds) {
            let [earlier, later] = [earlier, later].map(|store| &store.array.joined.parts[0].source.location);
            warn(format!(
                "{later} overlaps {earlier} in time, and the steps that both hold are samples twice; `exclude` leaves some out"
            ));
        }
    }
}

/// Reads the dimension's labels as times, if its `timeline` has no units or is absent, and the labels spell dates.
fn spelled_times(dim: &SampleDimension, timeline: Option<&Timeline>) -> Result<Option<Times>> {
    if !timeline.map_or_else(|| is_named_as_time(dim), Timeline::may_be_spelled) {
        return Ok(None);
    }
    let values = dim.array.array.joined_labels(dim.axis)?.and_then(|labels| spelled::times(&labels));
    Ok(values.map(|values| Times { values, precision: Precision { rounding: 0.0, in_seconds: true } }))
}

/// Whether the data's group is known to be one that anemoi wrote.
fn is_of_anemoi(dim: &SampleDimension) -> bool {
    let marks = ["variables", "name_to_index", "missing_dates"];
    dim.array.array.group_attributes().is_some_and(|group| marks.iter().any(|name| group.contains_key(*name)))
}

/// The entries of an anemoi group's `missing_dates`.
fn listed_missing(group: &Object) -> impl Iterator<Item = &Value> {
    group.get("missing_dates").and_then(Value::as_array).into_iter().flatten()
}

/// Whether the name of the dimension says that it is time.
fn is_named_as_time(dim: &SampleDimension) -> bool {
    dim.label().to_lowercase().split('_').any(|word| TIME_WORDS.contains(&word))
}

/// The first array beside the data that holds a time for each position: the dimension's own coordinate, an auxiliary
/// one, or anemoi's `dates`. Its first and last times are not yet read.
fn find_coordinate(sample_dim: &SampleDimension) -> Result<Option<Vec<StoreTimes>>> {
    let SampleDimension { array: data, axis } = sample_dim;
    let dim = data.dims[*axis].as_deref();
    let auxiliary =
        data.array.joined.metadata.attributes.get("coordinates").and_then(Value::as_str).unwrap_or_default();
    // The group of an array that was opened alone has not been read, so only anemoi's name for its array tells.
    let may_have_dates = is_of_anemoi(sample_dim) || (data.group.is_none() && data.path == "data");
    let engine = Engine::new(Settings { decode_cf: false, ..data.array.engine.settings.for_coordinates() })?;
    for name in dim.into_iter().chain(auxiliary.split_whitespace()).chain(may_have_dates.then_some("dates")) {
        let named_as_time = Some(name) == dim && is_named_as_time(sample_dim);
        let scale_of = |array: &Array| {
            let runs_along = matches!(array.dims(), [own] if own.is_none() || dim.is_none() || own.as_deref() == dim);
            TimeScale::new(&array.joined.metadata, array.dtype(), named_as_time).filter(|_| runs_along)
        };
        let copies = match data.array.beside(name, &engine) {
            Err(error) if error.kind() == ErrorKind::Unsupported && !data.neighbour_holds_numbers(name) => continue,
            copies => copies?,
        };
        let mut stores = Vec::new();
        let mut start = 0;
        for (part, copy) in data.array.joined.parts_along(*axis).zip(copies) {
            let length = part.source.layout.shape[*axis];
            let copy = copy.filter(|copy| copy.shape() == [length]);
            match copy.as_ref().and_then(scale_of).zip(copy) {
                Some((scale, array)) => {
                    stores.push(StoreTimes {
                        array,
                        scale,
                        positions: start..start + length,
                        first: f64::NAN,
                        last: f64::NAN,
                    });
                }
                None if stores.is_empty() => break,
                None => {
                    let cause =
                        error!(Metadata, "its store lacks {name:?} with a time for each position, which the first has");
                    return Err(part.source.location.with_location(cause));
                }
            }
            start += length;
        }
        if !stores.is_empty() {
            return Ok(Some(stores));
        }
    }
    Ok(None)
}
