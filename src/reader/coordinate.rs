//! The labels along one axis of an array, read exactly and with what they mean.

use std::{collections::HashMap, time::Duration};

use super::{
    calendar::Calendar,
    compare::{self, NumericArrays},
    engine::Engine,
    hierarchy::StoredNode,
    join::array_metadata,
    label::{Label, LabelKey},
    labels::{self, AxisLabels},
    surroundings::in_each,
    texts,
    time_scale::TimeScale,
    units,
};
use crate::{
    DataType, ErrorKind,
    error::{Result, bail, error},
    limits,
    zarr::metadata::ArrayMetadata,
};

/// An error shows at most this many labels from the start of a coordinate, and [`LAST_SHOWN`] from its end.
const FIRST_SHOWN: usize = 40;
const LAST_SHOWN: usize = 4;

/// The labels along one axis.
#[derive(Debug, Clone)]
pub struct Coordinate {
    pub labels: Vec<Label>,
    pub meaning: Meaning,
    /// Whether the labels were stored in 32 bits, so that a number must be rounded likewise to match one.
    pub is_float32: bool,
    /// Whether the labels are those of several stores, one after another.
    pub is_joined: bool,
    /// The unit of plain numbers, where it is stated.
    pub unit: Option<String>,
    /// Where the labels come from, in words for an error.
    pub subject: String,
}

/// What the labels of a coordinate stand for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Meaning {
    /// Names, or numbers with no rule of their own.
    Plain,
    /// Degrees east, which repeat every 360.
    Longitude,
    /// Numbers that count a unit of time, which has so many nanoseconds.
    TimeUnits(f64),
    /// Nanoseconds.
    Duration,
    /// Nanoseconds since 1970 in this calendar.
    Date(Calendar),
}

impl Coordinate {
    /// Reads the labels along `axis` in each store, unless some store has none. Each array comes with its group.
    pub fn read_each(engine: &Engine, arrays: &[StoredNode], axis: usize) -> Result<Option<Vec<Self>>> {
        let found = in_each(engine, arrays, move |array| labels::find_along(array, axis))?;
        let Some(found) = found.into_iter().collect::<Option<Vec<_>>>() else { return Ok(None) };
        let stored = found.iter().filter_map(|found| match found {
            AxisLabels::Array { node, .. } => Some(node.clone()),
            AxisLabels::Listed { .. } => None,
        });
        let mut read = Self::read_arrays(engine, &stored.collect::<Vec<_>>())?.into_iter();
        let coordinates = found.into_iter().map(|found| match found {
            AxisLabels::Array { subject, .. } => Some(Self { subject, ..read.next()? }),
            AxisLabels::Listed { subject, labels } => Some(Self { subject, ..Self::plain(labels) }),
        });
        Ok(coordinates.collect())
    }

    /// Reads the same one-dimensional array of numbers or of text in several stores.
    pub fn read_arrays(engine: &Engine, arrays: &[StoredNode]) -> Result<Vec<Self>> {
        for array in arrays {
            if array_metadata(array)?.shape.iter().any(|&length| length > limits::LABELS) {
                let cause = error!(Limit, "it has more than the limit of {} labels", limits::LABELS);
                return Err(array.location.with_location(cause));
            }
        }
        let stored = match NumericArrays::new(engine, arrays, false) {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Self::read_texts(engine, arrays),
            stored => stored?,
        };
        let holds_times = stored.described().any(|(array, dtype)| dtype.is_time() || units::are_of_time(array));
        // Times are decoded here, since `decode_cf` serves only the dates that `datetime64[ns]` holds.
        let numbers = if holds_times { stored } else { NumericArrays::new(engine, arrays, true)? };
        let each = numbers.read_whole()?.into_iter().zip(numbers.described()).zip(arrays);
        each.map(|((values, (array, dtype)), node)| {
            let labels = match values.dtype() {
                DataType::Float64 => values.as_slice::<f64>()?.iter().map(|&value| value.into()).collect(),
                DataType::UInt64 => values.as_slice::<u64>()?.iter().map(|&value| value.into()).collect(),
                _ => values.as_slice::<i64>()?.iter().map(|&value| value.into()).collect(),
            };
            Self::from_numbers(labels, array, dtype).map_err(|error| node.location.with_location(error))
        })
        .collect()
    }

    fn read_texts(engine: &Engine, arrays: &[StoredNode]) -> Result<Vec<Self>> {
        let each = in_each(engine, arrays, texts::read_texts)?.into_iter().zip(arrays);
        let refused = || error!(Unsupported, "its labels cannot be decoded, or are more than {} texts", limits::TEXTS);
        each.map(|(texts, array)| texts.map(Self::plain).ok_or_else(|| array.location.with_location(refused())))
            .collect()
    }

    pub fn plain(labels: Vec<Label>) -> Self {
        Self {
            labels,
            meaning: Meaning::Plain,
            is_float32: false,
            is_joined: false,
            unit: None,
            subject: String::new(),
        }
    }

    fn from_numbers(numbers: Vec<Label>, array: &ArrayMetadata, dtype: DataType) -> Result<Self> {
        let scale = TimeScale::new(array, dtype, true).filter(|scale| scale.in_seconds);
        let unit = units::stated(array);
        if dtype.is_time() || units::are_of_time(array) {
            let Some(scale) = scale else {
                bail!(Unsupported, "its unit of time, {:?}, is unknown", unit.unwrap_or(""))
            };
            let time = |number: &Label| {
                let whole = i64::try_from(number.integer()?).ok().filter(|&whole| whole != i64::MIN)?;
                Some(scale.nanoseconds(whole, number.number()?.fract()).into())
            };
            let times = numbers.iter().map(|number| time(number).unwrap_or(Label::Number(f64::NAN)));
            let meaning = scale.calendar.map_or(Meaning::Duration, Meaning::Date);
            return Ok(Self { meaning, ..Self::plain(times.collect()) });
        }
        let meaning = match scale {
            Some(scale) => Meaning::TimeUnits(scale.unit * 1e9),
            None if is_longitude(array) => Meaning::Longitude,
            None => Meaning::Plain,
        };
        Ok(Self {
            meaning,
            is_float32: dtype == DataType::Float32,
            unit: unit.map(String::from),
            ..Self::plain(numbers)
        })
    }

    /// Returns whether a label of this coordinate means what the same label of the other does.
    pub fn is_comparable(&self, other: &Self) -> bool {
        match (self.meaning, other.meaning) {
            (Meaning::Date(own), Meaning::Date(other)) => own == other || (own.is_civil() && other.is_civil()),
            (Meaning::Date(_) | Meaning::Duration, _) | (_, Meaning::Date(_) | Meaning::Duration) => {
                self.meaning == other.meaning
            }
            _ => self.unit.as_ref().zip(other.unit.as_ref()).is_none_or(|(own, other)| units::are_same(own, other)),
        }
    }

    /// Returns, for each of this coordinate's labels, its position in the other, if it has just one there.
    pub fn positions_in(&self, other: &Self) -> Vec<Option<u64>> {
        let is_float32 = self.is_float32 || other.is_float32;
        let comparable = |label: &Label| match *label {
            // A grid from 0 to 360 and one from -180 to 180 name the same places.
            Label::Number(east) if self.meaning == Meaning::Longitude => rounded(east.rem_euclid(360.0), true),
            Label::Number(number) => rounded(number, is_float32),
            _ => label.clone(),
        };
        let theirs = Self::plain(other.labels.iter().map(comparable).collect());
        let exact = other.index();
        let index = theirs.index();
        let only = |positions: &Vec<u64>| (positions.len() == 1).then(|| positions[0]);
        let find = |label: &Label| match exact.get(&label.key()) {
            Some(positions) => only(positions),
            None => index.get(&comparable(label).key()).and_then(only),
        };
        self.labels.iter().map(find).collect()
    }

    /// Returns whether both have the same labels in the same order, as exactly as their types allow.
    pub fn has_labels_of(&self, other: &Self) -> bool {
        let is_float32 = self.is_float32 != other.is_float32;
        let same = |pair: (&Label, &Label)| match pair {
            (&Label::Number(own), &Label::Number(other)) => {
                rounded(own, is_float32) == rounded(other, is_float32) || (own.is_nan() && other.is_nan())
            }
            (own, other) => own == other,
        };
        self.labels.len() == other.labels.len() && self.labels.iter().zip(&other.labels).all(same)
    }

    /// Returns the coordinate of these positions alone.
    pub fn at(&self, positions: &[u64]) -> Self {
        Self {
            labels: positions.iter().map(|&position| self.labels[position as usize].clone()).collect(),
            ..self.clone()
        }
    }

    /// Returns the positions of each label.
    pub fn index(&self) -> HashMap<LabelKey<'_>, Vec<u64>> {
        let mut index = HashMap::<_, Vec<u64>>::new();
        self.labels.iter().zip(0..).for_each(|(label, position)| index.entry(label.key()).or_default().push(position));
        index
    }

    /// Returns one of the labels, as a caller would write it.
    pub fn spell(&self, label: &Label) -> String {
        match (self.meaning, label.integer(), label) {
            (Meaning::Date(calendar), Some(time), _) => calendar.spell(time),
            (Meaning::Duration, Some(time), _) => {
                let size = Duration::from_nanos(u64::try_from(time.unsigned_abs()).unwrap_or(u64::MAX));
                format!("{}{}", if time < 0 { "-" } else { "" }, humantime::format_duration(size))
            }
            (.., &Label::Number(number)) if self.is_float32 => (number as f32).to_string(),
            _ => label.to_string(),
        }
    }

    /// Returns the labels, or the first and the last of many, for an error.
    pub fn listing(&self) -> String {
        let spelled = |labels: &[Label]| labels.iter().map(|label| self.spell(label)).collect::<Vec<_>>().join(", ");
        match self.labels.len() {
            count if count <= FIRST_SHOWN + LAST_SHOWN => format!("[{}]", spelled(&self.labels)),
            count => {
                let last = spelled(&self.labels[count - LAST_SHOWN..]);
                format!("{count} labels, [{}, ..., {last}]", spelled(&self.labels[..FIRST_SHOWN / 4]))
            }
        }
    }

    /// Returns both coordinates in words, from their first difference on if they are long.
    pub fn describe_difference(&self, other: &Self) -> [String; 2] {
        let spelled =
            |coordinate: &Self| coordinate.labels.iter().map(|label| coordinate.spell(label)).collect::<Vec<_>>();
        compare::describe_lists(&spelled(self), &spelled(other))
    }
}

/// Returns a number as a label, after rounding to 32 bits if it `is_float32`.
pub fn rounded(number: f64, is_float32: bool) -> Label {
    Label::Number(if is_float32 { f64::from(number as f32) } else { number })
}

fn is_longitude(array: &ArrayMetadata) -> bool {
    let is_named = |name: &str| ["lon", "lons", "long", "longitude", "longitudes"].contains(&&*name.to_lowercase());
    let standard_name = array.attributes.get("standard_name").and_then(|name| name.as_str());
    units::stated(array).is_some_and(|unit| units::are_same(unit, "degrees_east"))
        || standard_name.into_iter().chain(array.dimensions.iter().flatten().map(String::as_str)).any(is_named)
}
