//! Works out how the numbers of a CF time variable become dates or durations.

use serde_json::Value;

use super::origin::{self, DAY, OriginCalendar, SECOND};
use crate::{
    DataType, TimeUnit,
    error::{Result, bail, error},
    zarr::{
        document::{self, Object},
        metadata::ArrayMetadata,
    },
};

const DATES: DataType = DataType::DateTime(TimeUnit::NANOSECOND);
const DURATIONS: DataType = DataType::TimeDelta(TimeUnit::NANOSECOND);

/// Each row holds a unit's length in nanoseconds, its code in NumPy, its symbol, and its names, which may also be
/// plural.
const UNITS: [(i64, &str, &str, &[&str]); 8] = [
    (7 * DAY, "W", "", &["week"]),
    (DAY, "D", "d", &["day"]),
    (3600 * SECOND, "h", "h", &["hour", "hr"]),
    (60 * SECOND, "m", "", &["minute", "min"]),
    (SECOND, "s", "s", &["second", "sec"]),
    (1_000_000, "ms", "ms", &["millisecond", "millisec", "msec"]),
    (1_000, "us", "us", &["microsecond", "microsec", "usec"]),
    (1, "ns", "ns", &["nanosecond", "nsec"]),
];

/// The scale of a time variable. A value stands for `value * unit + origin` nanoseconds, with the product truncated to
/// a whole number. NaN stands for "not a time".
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Time {
    /// If this is set, the integers count periods of this many months since 1970, and are first converted to days.
    pub months: Option<i64>,
    pub unit: i64,
    pub origin: i128,
}

impl Time {
    /// Returns the scale that the attributes describe, and the type that the numbers decode to.
    pub(super) fn from_attributes(attributes: &Object) -> Result<Option<(Self, DataType)>> {
        let text = |name| attributes.get(name).and_then(Value::as_str);
        let Some(units) = text("units") else { return Ok(None) };
        let Some((unit, origin)) = split_at_since(units) else {
            let unit = parse_unit(units).filter(|_| text("dtype").is_some_and(|name| name.starts_with("timedelta64")));
            return Ok(unit.map(|unit| (Self { months: None, unit, origin: 0 }, DURATIONS)));
        };
        let calendar = calendar(attributes)?;
        let refuse = |cause| error!(Unsupported, "the time units {units:?} {cause}; open without decode_cf");
        let unit = parse_unit(unit).ok_or_else(|| refuse("do not count a known unit of fixed length"))?;
        let origin = origin::parse(origin, calendar)
            .ok_or_else(|| refuse("have an origin that is ambiguous, or is no date and time of their calendar"))?;
        Ok(Some((Self { months: None, unit, origin }, DATES)))
    }

    /// Returns the scale that converts a stored time type to nanoseconds, and the resulting type. It returns `None` if
    /// no conversion is needed.
    pub(super) fn from_type(dtype: DataType) -> Result<Option<(Self, DataType)>> {
        let (stored, decoded) = match dtype {
            DataType::DateTime(unit) => (unit, DATES),
            DataType::TimeDelta(unit) => (unit, DURATIONS),
            _ => return Ok(None),
        };
        let multiple = i64::from(stored.multiple());
        let (months, unit) = match stored.base() {
            _ if dtype == decoded => return Ok(None),
            "Y" if decoded == DATES => (Some(12 * multiple), Some(DAY)),
            "M" if decoded == DATES => (Some(multiple), Some(DAY)),
            base => (None, UNITS.iter().find(|row| row.1 == base).and_then(|row| row.0.checked_mul(multiple))),
        };
        let unit =
            unit.ok_or_else(|| error!(Unsupported, "{dtype} cannot be given in nanoseconds; open without decode_cf"))?;
        Ok(Some((Self { months, unit, origin: 0 }, decoded)))
    }
}

/// Splits units such as `hours since 2020-01-01` into the unit and the origin.
fn split_at_since(units: &str) -> Option<(&str, &str)> {
    let start = units.to_ascii_lowercase().find("since")?;
    Some((&units[..start], &units[start + "since".len()..]))
}

fn parse_unit(text: &str) -> Option<i64> {
    // In UDUNITS, `Ms` is a million seconds.
    let text = Some(text.trim()).filter(|text| !["", "Ms"].contains(text))?.to_lowercase();
    let singular = text.strip_suffix('s').unwrap_or(&text);
    UNITS.iter().find(|(_, _, symbol, names)| *symbol == text || names.contains(&singular)).map(|row| row.0)
}

fn calendar(attributes: &Object) -> Result<OriginCalendar> {
    let Some(name) = attributes.get("calendar").filter(|name| !name.is_null()) else {
        if attributes.contains_key("month_lengths") {
            bail!(Unsupported, "dates with their own \"month_lengths\" do not fit datetime64; open without decode_cf");
        }
        return Ok(OriginCalendar::Standard);
    };
    match name.as_str().map(|name| name.trim().to_lowercase()).as_deref() {
        Some("standard" | "gregorian") => Ok(OriginCalendar::Standard),
        Some("proleptic_gregorian") => Ok(OriginCalendar::ProlepticGregorian),
        _ => bail!(
            Unsupported,
            "dates of the calendar {} do not fit datetime64; open without decode_cf",
            document::excerpt(name)
        ),
    }
}

/// The attributes that the bounds of a time coordinate inherit from it, unless they have their own.
const INHERITED: [&str; 2] = ["units", "calendar"];

/// Whether [`as_time_bounds`] could change the array, so that its group is worth reading.
pub fn may_be_time_bounds(array: &ArrayMetadata) -> bool {
    let has_other_units = array.attributes.get("units").is_some() && !has_time_units(array);
    array.shape.last() == Some(&2)
        && !has_other_units
        && INHERITED.iter().any(|name| !array.attributes.contains_key(*name))
}

/// If one of `siblings` is a time coordinate that names the array `name` as its bounds, returns that array's metadata
/// with the coordinate's units and calendar.
pub fn as_time_bounds<'a>(
    name: &str,
    array: &ArrayMetadata,
    siblings: impl IntoIterator<Item = &'a ArrayMetadata>,
) -> Option<ArrayMetadata> {
    let names_it = |sibling: &ArrayMetadata| {
        ["bounds", "climatology"].iter().any(|key| sibling.attributes.get(*key).is_some_and(|named| named == name))
    };
    let coordinate = siblings.into_iter().find(|sibling| names_it(sibling) && has_time_units(sibling))?;
    let mut bounds = array.clone();
    for (key, value) in INHERITED.iter().filter_map(|key| coordinate.attributes.get_key_value(*key)) {
        bounds.attributes.entry(key).or_insert_with(|| value.clone());
    }
    Some(bounds)
}

fn has_time_units(array: &ArrayMetadata) -> bool {
    array.attributes.get("units").and_then(Value::as_str).and_then(split_at_since).is_some()
}
