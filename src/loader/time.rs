//! Reads the time coordinate of the sample dimension, and finds its gaps and the overlaps of its stores.

mod cadence;
mod spelled;

use std::ops::Range;

use cadence::{Cadence, Precision};
use serde_json::Value;

use super::{
    Gaps,
    schema::{SampleDimension, Schema},
};
use crate::{
    Array, DataType, Error, ErrorKind,
    error::{Result, error},
    reader::{
        Label, TimeScale,
        engine::{Engine, Settings},
    },
    runtime::warn,
};

/// Times are read this many at once, and the first so many decide the regular step.
const BLOCK: u64 = 1 << 21;

/// Where fewer positions than this are in use, their neighbours decide it too, so that a short split has the data's step.
const LEAST_JUDGED: u64 = 256;

/// This many equal steps in a row are a step of their own, and not gaps.
const OWN_STEPS: u64 = 4;

/// A dimension with one of these words in its name is time, also where its coordinate has no units.
const TIME_WORDS: [&str; 7] = ["time", "times", "timestamp", "date", "dates", "datetime", "year"];

/// What the time coordinate says about a loader's samples. Without one, both lists are empty.
#[derive(Default)]
pub struct TimeFacts {
    /// The positions that do not follow the one before them in time, as far as offsets could cross them.
    pub breaks: Vec<u64>,
    /// The first time of each store, which is NaN for an empty one.
    pub start_times: Vec<f64>,
}

impl TimeFacts {
    /// Reads what samples at these `positions` need of the time coordinate.
    pub fn read(schema: &Schema, positions: Range<u64>, gaps: Gaps) -> Result<Self> {
        let Some(dim) = &schema.sample_dim else { return Ok(Self::default()) };
        let is_window = !matches!(&schema.offsets[..], [only] if only.end - only.start == 1);
        let needs_breaks = is_window && gaps == Gaps::Skip;
        let facts = || {
            let used = schema.reach(positions);
            let timeline = Timeline::open(dim)?;
            let may_be_spelled = timeline.as_ref().map_or_else(|| is_named_as_time(dim), Timeline::may_be_spelled);
            let spelled = if needs_breaks && may_be_spelled { spelled_breaks(dim)? } else { None };
            let breaks = match (spelled, &timeline) {
                (None, Some(timeline)) if needs_breaks => timeline.breaks(used.clone())?,
                (spelled, _) => spelled.unwrap_or_default(),
            };
            if let (Some(timeline), Gaps::Skip) = (&timeline, gaps) {
                timeline.warn_of_repeats(used);
            }
            let start_times = timeline.iter().flat_map(|timeline| &timeline.stores).map(|store| store.first).collect();
            Ok::<_, Error>(Self { breaks, start_times })
        };
        facts().or_else(|error| match error.kind() {
            ErrorKind::Interrupted => Err(error),
            _ if needs_breaks => Err(error.within("looking for gaps in time, which gaps=\"cross\" does without")),
            // The samples do not depend on the coordinate, so what is lastingly wrong with it is no reason to refuse them.
            ErrorKind::Unsupported | ErrorKind::Metadata | ErrorKind::Corrupt | ErrorKind::Limit => Ok(Self::default()),
            _ => Err(error),
        })
    }
}

/// The time coordinate of joined stores.
struct Timeline {
    stores: Vec<StoreTimes>,
    precision: Precision,
}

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

    /// The breaks among these positions.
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

    /// The neighbours among the stores at these positions of which the later does not begin after the earlier's end.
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

/// Reads the dimension's labels, and finds their breaks if they spell dates.
fn spelled_breaks(SampleDimension { array: data, axis }: &SampleDimension) -> Result<Option<Vec<u64>>> {
    let times = data.array.joined_labels(*axis)?.and_then(|labels| spelled::times(&labels));
    let breaks = |times: Vec<f64>| {
        let cadence = Cadence::of(&times, Precision { rounding: 0.0, in_seconds: true });
        cadence.map(|cadence| cadence.breaks(&times).collect()).unwrap_or_default()
    };
    Ok(times.map(breaks))
}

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
    let is_of_anemoi = data
        .array
        .group_attributes()
        .is_some_and(|group| ["variables", "name_to_index"].iter().any(|name| group.contains_key(*name)));
    let engine = Engine::new(Settings { decode_cf: false, ..data.array.engine.settings.for_coordinates() })?;
    for name in dim.into_iter().chain(auxiliary.split_whitespace()).chain(is_of_anemoi.then_some("dates")) {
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
