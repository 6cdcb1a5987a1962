//! What the numbers of a time coordinate mean, in any of CF's calendars.
//!
//! Calendars and years that `decode_cf` cannot give as `datetime64` work here too.

use serde_json::Value;

use super::calendar::{Calendar, SECOND};
use crate::{
    DataType,
    zarr::{cf::Encoding, metadata::ArrayMetadata},
};

const DAY: f64 = 86_400.0;

/// The rule that turns a stored number into a time, which is `value * unit + origin`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TimeScale {
    pub unit: f64,
    pub origin: f64,
    /// Whether the time is in seconds. A coordinate without units counts in its own numbers.
    pub in_seconds: bool,
    /// The calendar, if the times are dates and not durations.
    pub calendar: Option<Calendar>,
}

impl TimeScale {
    /// Returns the scale of an array that holds times. One that is `named_as_time` needs no units to count as such.
    pub fn new(metadata: &ArrayMetadata, dtype: DataType, named_as_time: bool) -> Option<Self> {
        if let DataType::DateTime(unit) | DataType::TimeDelta(unit) = dtype {
            let base = match unit.base() {
                "Y" => "year",
                "M" => "month",
                "m" => "minute",
                "W" => "week",
                other => other,
            };
            let calendar = matches!(dtype, DataType::DateTime(_)).then_some(Calendar::Gregorian);
            let seconds = seconds_in(base, Calendar::Gregorian)? * f64::from(unit.multiple());
            return Some(Self::seconds(seconds, 0.0, calendar));
        }
        if !dtype.is_integer() && !dtype.is_float() {
            return None;
        }
        let text = |name| metadata.attributes.get(name).and_then(Value::as_str).unwrap_or_default();
        let number = |name| metadata.attributes.get(name).and_then(Value::as_f64);
        let calendar = Calendar::new(text("calendar"));
        let encoding = Encoding::new(metadata, dtype).ok().flatten();
        let holds_dates = encoding.as_ref().is_some_and(|it| matches!(it.decoded, DataType::DateTime(_)));
        let scale = match (encoding.as_ref().and_then(|it| it.time), text("units").split_once(" since ")) {
            (Some(time), _) => {
                // The encoding moves whole units of a distant origin into its offset.
                let moved = encoding.and_then(|it| it.offset).unwrap_or(0.0) - number("add_offset").unwrap_or(0.0);
                let origin = time.origin + moved.round() as i128 * i128::from(time.unit);
                let origin = (origin / SECOND) as f64 + (origin % SECOND) as f64 / 1e9;
                Self::seconds(time.unit as f64 / 1e9, origin, holds_dates.then_some(calendar))
            }
            (None, Some((unit, date))) => {
                Self::seconds(seconds_in(unit, calendar)?, seconds_to(date, calendar)?, Some(calendar))
            }
            (None, None) if named_as_time || text("axis") == "T" || text("standard_name") == "time" => {
                let plain = Self { unit: 1.0, origin: 0.0, in_seconds: false, calendar: None };
                seconds_in(text("units"), calendar).map_or(plain, |unit| Self::seconds(unit, 0.0, None))
            }
            (None, None) => return None,
        };
        let origin = scale.origin + scale.unit * number("add_offset").unwrap_or(0.0);
        Some(Self { unit: scale.unit * number("scale_factor").unwrap_or(1.0), origin, ..scale })
    }

    fn seconds(unit: f64, origin: f64, calendar: Option<Calendar>) -> Self {
        Self { unit, origin, in_seconds: true, calendar }
    }

    /// Returns the time that a stored number stands for.
    pub fn time(self, value: f64) -> f64 {
        value * self.unit + self.origin
    }

    /// Returns the nanoseconds that the stored number `whole + fraction` stands for. Whole units are exact, and months
    /// and years are those of the calendar.
    pub fn nanoseconds(self, whole: i64, fraction: f64) -> i128 {
        let exact = |seconds: f64| {
            (seconds.trunc() as i128).saturating_mul(SECOND).saturating_add((seconds.fract() * 1e9).round() as i128)
        };
        let origin = exact(self.origin);
        let start = match self.months_in_unit() {
            Some((calendar, months)) if whole.unsigned_abs() < 1 << 32 => {
                let [year, month, day] = calendar.date(origin);
                let moved =
                    calendar.midnight([year, month + whole * months, day]) - calendar.midnight([year, month, day]);
                origin.saturating_add(moved)
            }
            _ => exact(self.unit).saturating_mul(whole.into()).saturating_add(origin),
        };
        // A float only comes near a time such as 1/24 of a day, so the digits that it cannot hold are rounded off.
        let uncertainty = 4.0 * f64::EPSILON * (whole as f64).abs().max(1.0) * self.unit * 1e9;
        let grain = 10f64.powf(uncertainty.log10().ceil()).max(1.0);
        start.saturating_add(((fraction * self.unit * 1e9 / grain).round() * grain) as i128)
    }

    /// Returns the calendar and the months in one unit, if dates are counted in months or years.
    fn months_in_unit(self) -> Option<(Calendar, i64)> {
        let calendar = self.calendar?;
        let months = self.unit / seconds_in("month", calendar)?;
        let is_whole = (0.5..1e6).contains(&months) && (months - months.round()).abs() < 1e-9;
        is_whole.then_some((calendar, months.round() as i64))
    }
}

/// Returns the seconds in a unit of time. A month and a year have their mean length.
fn seconds_in(unit: &str, calendar: Calendar) -> Option<f64> {
    let unit = unit.trim().to_lowercase();
    let singular = |name: &str| match name {
        "year" | "yr" | "common_year" => Some(calendar.year_length() * DAY),
        "month" => Some(calendar.year_length() * DAY / 12.0),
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

/// Returns the seconds from 1970 to an origin such as `1850-1-1` or `2006-01-01 12:00:00`.
fn seconds_to(origin: &str, calendar: Calendar) -> Option<f64> {
    let mut fields =
        origin.split(|c: char| !c.is_ascii_digit()).filter_map(|field| field.parse::<u32>().ok()).map(i64::from);
    let date = [fields.next()?, fields.next().unwrap_or(1), fields.next().unwrap_or(1)];
    let clock: i64 = fields.zip([3600, 60, 1]).map(|(field, unit)| field * unit).sum();
    Some((calendar.midnight(date) / SECOND) as f64 + clock as f64)
}
