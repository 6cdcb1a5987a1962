//! The [CF conventions](https://cfconventions.org) for packed values, missing values and times, as xarray reads them.

use base64::Engine;
use serde_json::Value;

use super::{
    document,
    metadata::{ArrayMetadata, Format},
};
use crate::{
    DataType, TimeUnit,
    error::{Result, bail, error},
};

/// An array with none of these attributes makes no claim to follow the conventions.
pub const ATTRIBUTES: [&str; 7] =
    ["_ARRAY_DIMENSIONS", "_FillValue", "_Unsigned", "add_offset", "missing_value", "scale_factor", "units"];

const DAY: i64 = 86_400_000_000_000;

const TIME_UNITS: [(&[&str], i64); 7] = [
    (&["day", "d"], DAY),
    (&["hour", "hr", "h"], DAY / 24),
    (&["minute", "min"], 60_000_000_000),
    (&["second", "sec", "s"], 1_000_000_000),
    (&["millisecond", "msec", "ms"], 1_000_000),
    (&["microsecond", "usec", "us"], 1_000),
    (&["nanosecond", "nsec", "ns"], 1),
];

/// How stored numbers become the values that they stand for. The steps apply in the order of the fields.
#[derive(Debug, Clone, PartialEq)]
pub struct Encoding {
    /// The type that the stored bits are taken as, which `_Unsigned` may change.
    pub stored: DataType,
    /// The type that the rest is computed in: `Float32` or `Float64`, or `Int64` where nothing needs a fraction.
    pub compute: DataType,
    /// Values, after the cast to `compute`, that become NaN; or for `Int64` "not a time".
    pub missing: Vec<Missing>,
    /// `value * scale + offset`, each rounded on its own to `compute`.
    pub scale: Option<f64>,
    pub offset: Option<f64>,
    pub time: Option<Time>,
    /// The type of the result.
    pub decoded: DataType,
}

/// A missing value, exact in whichever type it is compared in.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Missing {
    pub float: f64,
    pub integer: Option<i64>,
}

/// A time is `value * unit + origin` nanoseconds, the product cut to a whole number. NaN is "not a time".
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Time {
    pub unit: i64,
    pub origin: i128,
}

impl Encoding {
    /// The array's encoding, or `None` if its values are as stored.
    pub fn new(metadata: &ArrayMetadata, dtype: DataType) -> Result<Option<Self>> {
        if !dtype.is_integer() && !dtype.is_float() {
            return Ok(None);
        }
        let attribute = |name| metadata.attributes.get(name).filter(|value| !value.is_null());
        let number = |name| {
            let parse = |value| match numbers(value)[..] {
                [number] => Ok(number.float),
                _ => Err(error!(Metadata, "the attribute {name:?} is {}, not a number", document::excerpt(value))),
            };
            attribute(name).map(parse).transpose()
        };
        let stored = match attribute("_Unsigned").and_then(Value::as_str) {
            Some("true") if dtype.is_signed() => DataType::from_kind('u', dtype.size()).unwrap_or(dtype),
            Some("false") if dtype.is_unsigned() => DataType::from_kind('i', dtype.size()).unwrap_or(dtype),
            _ => dtype,
        };
        // In v2, xarray keeps `_FillValue` as the array's fill value. For other writers a fill value of 0 is only a
        // default, and 0 is a value like any other.
        let by_xarray = attribute("_ARRAY_DIMENSIONS").is_some();
        let meant = |fill: &&Value| by_xarray || (attribute("_FillValue").is_none() && fill.as_f64() != Some(0.0));
        let fill = metadata.document.get("fill_value").filter(|fill| metadata.format == Format::V2 && !fill.is_null());
        let fill = fill.filter(meant).or(attribute("_FillValue"));
        let fill = fill.into_iter().flat_map(numbers).map(|fill| fill.as_stored(stored));
        let mut missing: Vec<Missing> = fill.chain(attribute("missing_value").into_iter().flat_map(numbers)).collect();
        let declared = !missing.is_empty();
        missing.retain(|missing| !missing.float.is_nan());
        missing.dedup();

        let (scale, offset, time) = (number("scale_factor")?, number("add_offset")?, time(metadata)?);
        let packed = scale.is_some() || offset.is_some();
        let (compute, decoded) = match time {
            Some((_, decoded)) if packed || stored.is_float() || stored == DataType::UInt64 => {
                (DataType::Float64, decoded)
            }
            Some((_, decoded)) => (DataType::Int64, decoded),
            // xarray unpacks floats in their own type where their only missing value is NaN.
            None if packed && stored == DataType::Float32 && declared && missing.is_empty() => (stored, stored),
            None if packed => (DataType::Float64, DataType::Float64),
            None if attribute("dtype").is_some_and(|name| name == "bool") && stored == DataType::Int8 => {
                missing.clear();
                (DataType::Int64, DataType::Bool)
            }
            None if missing.is_empty() && stored == dtype => return Ok(None),
            None if missing.is_empty() => (DataType::Int64, stored),
            None if stored.is_float() && stored.size() <= 4 => (DataType::Float32, stored),
            None if stored.size() <= 2 => (DataType::Float32, DataType::Float32),
            None => (DataType::Float64, DataType::Float64),
        };
        if compute == DataType::Float32 {
            missing.retain(|missing| f64::from(missing.float as f32) == missing.float);
        }
        Ok(Some(Self { stored, compute, missing, scale, offset, time: time.map(|time| time.0), decoded }))
    }
}

impl Missing {
    fn from_float(float: f64) -> Self {
        Self { float, integer: (float as i64 as f64 == float).then_some(float as i64) }
    }

    /// A fill value as the array's own type holds it.
    fn as_stored(self, dtype: DataType) -> Self {
        let spare = 64 - 8 * dtype.size().min(8) as u32;
        match self.integer {
            _ if dtype == DataType::Float32 => Self::from_float(f64::from(self.float as f32)),
            _ if dtype == DataType::Float16 => Self::from_float(half::f16::from_f64(self.float).to_f64()),
            Some(integer) if dtype.is_unsigned() => Self::from_float((((integer as u64) << spare) >> spare) as f64),
            Some(integer) if dtype.is_signed() && spare > 0 => Self::from_float(((integer << spare) >> spare) as f64),
            _ => self,
        }
    }
}

/// The numbers of an attribute. In v3, xarray writes a float's `_FillValue` as its eight bytes in base64.
fn numbers(value: &Value) -> Vec<Missing> {
    let base64 = || {
        let bytes = base64::engine::general_purpose::STANDARD.decode(value.as_str()?).ok()?;
        Some(f64::from_le_bytes(bytes.try_into().ok()?))
    };
    match (value.as_array(), value.as_i64()) {
        (Some(items), _) => items.iter().flat_map(numbers).collect(),
        (_, Some(integer)) => vec![Missing { float: integer as f64, integer: Some(integer) }],
        _ => document::float(value).or_else(base64).map(Missing::from_float).into_iter().collect(),
    }
}

fn time(metadata: &ArrayMetadata) -> Result<Option<(Time, DataType)>> {
    let text = |name| metadata.attributes.get(name).and_then(Value::as_str);
    let Some(units) = text("units") else { return Ok(None) };
    let nanoseconds = |unit: &str| {
        let unit = unit.trim().to_lowercase();
        let named = |names: &[&str]| names.contains(&&*unit) || names.contains(&unit.trim_end_matches('s'));
        TIME_UNITS.iter().find(|(names, _)| named(names)).map(|row| row.1)
    };
    let Some((unit, date)) = units.split_once(" since ") else {
        let unit = nanoseconds(units).filter(|_| text("dtype").is_some_and(|dtype| dtype.starts_with("timedelta64")));
        return Ok(unit.map(|unit| (Time { unit, origin: 0 }, DataType::TimeDelta(TimeUnit::NANOSECOND))));
    };
    let julian_before_1582 = match text("calendar").unwrap_or("standard").to_lowercase().as_str() {
        "standard" | "gregorian" => true,
        "proleptic_gregorian" => false,
        other => bail!(Unsupported, "dates of the calendar {other:?} do not fit datetime64; open without decode_cf"),
    };
    match nanoseconds(unit).zip(parse_date(date, julian_before_1582)) {
        Some((unit, origin)) => Ok(Some((Time { unit, origin }, DataType::DateTime(TimeUnit::NANOSECOND)))),
        None => bail!(Unsupported, "the time units {units:?} cannot be decoded; open without decode_cf"),
    }
}

/// Nanoseconds from 1970 to a date such as `1-1-1`, `2020-01-01T06:00:00Z` or `2020-01-01 06:00:0.5 -6:00`.
fn parse_date(text: &str, julian_before_1582: bool) -> Option<i128> {
    let text = text.trim().trim_end_matches("UTC").trim_end_matches('Z').trim();
    let (date, rest) = text.split_once(['T', ' ']).unwrap_or((text, ""));
    let mut fields = date.split('-').map(|field| field.parse::<u16>().ok().map(i64::from));
    let (year, month, day) = (fields.next()??, fields.next().unwrap_or(Some(1))?, fields.next().unwrap_or(Some(1))?);
    if !(1..=12).contains(&month) || !(1..=31).contains(&day) || year > 9999 || fields.next().is_some() {
        return None;
    }
    // Years are counted from March, so that a leap day is the last of its year.
    let (years, months) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
    let julian = 365 * years + years.div_euclid(4) + (153 * months + 2) / 5 + day - 719_471;
    let skipped = years.div_euclid(100) - years.div_euclid(400) - 2;
    let days = if julian_before_1582 && (year, month, day) < (1582, 10, 15) { julian } else { julian - skipped };

    let (clock, zone) = rest.split_at(rest.find(['+', '-']).unwrap_or(rest.len()));
    let east = match zone.split_at_checked(1) {
        None => 0,
        Some((sign, zone)) => {
            let zone = if zone.len() == 4 && !zone.contains(':') {
                &format!("{}:{}", zone.get(..2)?, zone.get(2..)?)
            } else {
                zone
            };
            parse_clock(zone)? * if sign == "-" { -1 } else { 1 }
        }
    };
    Some(i128::from(days) * i128::from(DAY) + i128::from(parse_clock(clock)? - east))
}

/// Nanoseconds of `h`, `h:m` or `h:m:s.f`.
fn parse_clock(text: &str) -> Option<i64> {
    let (whole, fraction) = text.trim().split_once('.').unwrap_or((text.trim(), ""));
    let mut nanoseconds = i64::from(format!("{fraction:0<9}").get(..9)?.parse::<u32>().ok()?);
    for (field, unit) in whole.split(':').filter(|field| !field.is_empty()).zip([3600, 60, 1]) {
        nanoseconds += i64::from(field.parse::<u8>().ok()?) * unit * 1_000_000_000;
    }
    Some(nanoseconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_count_from_1970_in_their_own_zone_and_calendar() {
        let seconds = |text, julian| parse_date(text, julian).map(|nanoseconds| nanoseconds as f64 / 1e9);
        assert_eq!(seconds("1970-01-01", true), Some(0.0));
        assert_eq!(seconds("2020-03-01T00:00:01.5Z", true), Some(1_583_020_801.5));
        assert_eq!(seconds("1970-1-1 0:0:0 -6:00", true), Some(21_600.0));
        assert_eq!(seconds("1582-10-04", true), seconds("1582-10-14", false));
        assert_eq!(seconds("1-1-3 00:00:0.0", true), seconds("1-1-1", false));
        assert_eq!(seconds("the flood", true), None);
    }
}
