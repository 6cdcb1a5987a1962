//! What the numbers of a time coordinate mean, in any of CF's calendars.
//!
//! Only the distances between times matter here, so calendars that `decode_cf` cannot give as dates work too.

use serde_json::Value;

use crate::{
    DataType,
    zarr::{cf::Encoding, metadata::ArrayMetadata},
};

const DAY: f64 = 86_400.0;
const GREGORIAN_YEAR: f64 = 365.2425;

/// A time is `value * unit + origin`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TimeScale {
    pub unit: f64,
    pub origin: f64,
    /// Whether that is in seconds. A coordinate without units counts in its own numbers.
    pub in_seconds: bool,
}

impl TimeScale {
    /// The scale of an array that holds times. One that is `named_as_time` needs no units to count as such.
    pub fn new(metadata: &ArrayMetadata, dtype: DataType, named_as_time: bool) -> Option<Self> {
        if let DataType::DateTime(unit) | DataType::TimeDelta(unit) = dtype {
            let base = match unit.base() {
                "Y" => "year",
                "M" => "month",
                "m" => "minute",
                "W" => "week",
                other => other,
            };
            return Some(Self::seconds(seconds_in(base, GREGORIAN_YEAR)? * f64::from(unit.multiple()), 0.0));
        }
        if !dtype.is_integer() && !dtype.is_float() {
            return None;
        }
        let text = |name| metadata.attributes.get(name).and_then(Value::as_str).unwrap_or_default();
        let number = |name| metadata.attributes.get(name).and_then(Value::as_f64);
        let calendar = Calendar::new(text("calendar"));
        let decoded = Encoding::new(metadata, dtype).ok().flatten().and_then(|encoding| encoding.time);
        let scale = match (decoded, text("units").split_once(" since ")) {
            (Some(time), _) => Self::seconds(time.unit as f64 / 1e9, time.origin as f64 / 1e9),
            (None, Some((unit, date))) => {
                Self::seconds(seconds_in(unit, calendar.year_length())?, calendar.seconds_to(date)?)
            }
            (None, None) if named_as_time || text("axis") == "T" || text("standard_name") == "time" => {
                let plain = Self { unit: 1.0, origin: 0.0, in_seconds: false };
                seconds_in(text("units"), calendar.year_length()).map_or(plain, |unit| Self::seconds(unit, 0.0))
            }
            (None, None) => return None,
        };
        let origin = scale.origin + scale.unit * number("add_offset").unwrap_or(0.0);
        Some(Self { unit: scale.unit * number("scale_factor").unwrap_or(1.0), origin, ..scale })
    }

    fn seconds(unit: f64, origin: f64) -> Self {
        Self { unit, origin, in_seconds: true }
    }

    pub fn time(self, value: f64) -> f64 {
        value * self.unit + self.origin
    }
}

/// Seconds in a unit of time, where a year has so many days.
fn seconds_in(unit: &str, year: f64) -> Option<f64> {
    let unit = unit.trim().to_lowercase();
    let singular = |name: &str| match name {
        "year" | "yr" | "common_year" => Some(year * DAY),
        "month" => Some(year * DAY / 12.0),
        "week" => Some(7.0 * DAY),
        "day" | "d" => Some(DAY),
        "hour" | "hr" | "h" => Some(3600.0),
        "minute" | "min" => Some(60.0),
        "second" | "sec" | "s" => Some(1.0),
        "millisecond" | "msec" | "ms" => Some(1e-3),
        "microsecond" | "usec" | "us" => Some(1e-6),
        "nanosecond" | "nsec" | "ns" => Some(1e-9),
        _ => None,
    };
    singular(&unit).or_else(|| singular(unit.strip_suffix('s')?))
}

#[derive(Clone, Copy)]
enum Calendar {
    Gregorian,
    Julian,
    NoLeap,
    AllLeap,
    ThirtyDayMonths,
}

impl Calendar {
    fn new(name: &str) -> Self {
        match name.to_lowercase().as_str() {
            "julian" => Self::Julian,
            "noleap" | "no_leap" | "365_day" => Self::NoLeap,
            "all_leap" | "366_day" => Self::AllLeap,
            "360_day" => Self::ThirtyDayMonths,
            _ => Self::Gregorian,
        }
    }

    /// The mean number of days in a year.
    fn year_length(self) -> f64 {
        match self {
            Self::Gregorian => GREGORIAN_YEAR,
            Self::Julian => 365.25,
            Self::NoLeap => 365.0,
            Self::AllLeap => 366.0,
            Self::ThirtyDayMonths => 360.0,
        }
    }

    /// Seconds from 1970 to a date such as `1850-1-1` or `2006-01-01 12:00:00`.
    fn seconds_to(self, date: &str) -> Option<f64> {
        let mut fields =
            date.split(|c: char| !c.is_ascii_digit()).filter_map(|field| field.parse::<u32>().ok()).map(i64::from);
        let year = fields.next()?;
        let month = fields.next().unwrap_or(1);
        let days = self.day_number(year, month, fields.next().unwrap_or(1)) - self.day_number(1970, 1, 1);
        let clock: i64 = fields.zip([3600, 60, 1]).map(|(field, unit)| field * unit).sum();
        Some(days as f64 * DAY + clock as f64)
    }

    fn day_number(self, year: i64, month: i64, day: i64) -> i64 {
        // Years are counted from March, so that a leap day is the last of its year.
        let (years, months) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
        let leap_days = match self {
            Self::Gregorian => years.div_euclid(4) - years.div_euclid(100) + years.div_euclid(400),
            Self::Julian => years.div_euclid(4),
            Self::NoLeap => 0,
            Self::AllLeap => years,
            Self::ThirtyDayMonths => return 360 * years + 30 * months + day,
        };
        365 * years + leap_days + (153 * months + 2) / 5 + day
    }
}
