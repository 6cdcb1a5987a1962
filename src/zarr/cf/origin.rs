//! Parses the date that a CF time counts from, as in `hours since 1992-10-8 15:15:42.5 -6:00`.
//!
//! Only the forms that have one meaning in CF and UDUNITS are accepted. An offset without a time of day is not: UDUNITS
//! reads it as the time of day, and cftime as a time zone.

use std::ops::RangeInclusive;

use chrono::{Datelike, NaiveDate, NaiveTime, Timelike};

pub const SECOND: i64 = 1_000_000_000;
pub const DAY: i64 = 86_400 * SECOND;

#[derive(Clone, Copy, PartialEq)]
pub enum OriginCalendar {
    /// The calendar that is Julian up to 4 October 1582, and Gregorian from the next day, 15 October.
    Standard,
    ProlepticGregorian,
}

/// Returns the nanoseconds from 1970 to the origin, or `None` if the text is malformed or names a day or time that does
/// not exist.
pub fn parse(text: &str, calendar: OriginCalendar) -> Option<i128> {
    let text = text.trim().to_ascii_uppercase();
    let named_utc = ["UTC", "GMT", "Z"].iter().find_map(|name| text.strip_suffix(name));
    let text = named_utc.unwrap_or(&text).trim_end();
    let (date, rest) = text.split_once(['T', '_', ' ', '\t']).unwrap_or((text, ""));
    let rest = rest.trim_start();
    let (clock, zone) = rest.split_at(rest.find(['+', '-', ' ', '\t']).unwrap_or(rest.len()));
    let zone = zone.trim_start();
    let east = if zone.is_empty() { 0 } else { parse_zone(zone)? };
    if east != 0 && (clock.is_empty() || named_utc.is_some()) {
        return None;
    }
    let time_of_day = if clock.is_empty() { 0 } else { parse_clock(clock)? };
    let [year, month, day] = parse_date(date, rest.is_empty())?;
    let days = days_since_1970(year as i32, month, day, calendar)?;
    Some(i128::from(days) * i128::from(DAY) + i128::from(time_of_day - east))
}

/// Parses `text` as a number, if it consists only of digits and their number is within `count`.
fn digits(text: &str, count: RangeInclusive<usize>) -> Option<u32> {
    (count.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())).then(|| text.parse().ok())?
}

/// Parses `y-m-d`, `yyyy/m/d` or `yyyymmdd`. If `may_be_short` is set, it also accepts `y-m` and `y`.
fn parse_date(text: &str, may_be_short: bool) -> Option<[u32; 3]> {
    if let Some(packed) = digits(text, 8..=8) {
        return Some([packed / 10_000, packed / 100 % 100, packed % 100]);
    }
    let separator = if text.find('/') == Some(4) { '/' } else { '-' };
    let (year, month, day) = match text.split(separator).collect::<Vec<_>>()[..] {
        [year, month, day] => (year, month, day),
        [year, month] if may_be_short => (year, month, "1"),
        [year] if may_be_short => (year, "1", "1"),
        _ => return None,
    };
    Some([digits(year, 1..=4)?, digits(month, 1..=2)?, digits(day, 1..=2)?])
}

/// Parses `h`, `h:m`, `h:m:s.f`, `hhmm` or `hhmmss.f` as nanoseconds since midnight.
fn parse_clock(text: &str) -> Option<i64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let fields = match digits(whole, 4..=6) {
        Some(packed) if whole.len() == 4 => vec![packed / 100, packed % 100],
        Some(packed) if whole.len() == 6 => vec![packed / 10_000, packed / 100 % 100, packed % 100],
        _ => whole.split(':').map(|field| digits(field, 1..=2)).collect::<Option<_>>()?,
    };
    let nanoseconds = digits(format!("{fraction:0<9}").get(..9)?, 9..=9)?;
    let time = match fields[..] {
        _ if !fraction.bytes().all(|byte| byte.is_ascii_digit()) => None,
        [hour] if nanoseconds == 0 => NaiveTime::from_hms_opt(hour, 0, 0),
        [hour, minute] if nanoseconds == 0 => NaiveTime::from_hms_opt(hour, minute, 0),
        [hour, minute, second] => NaiveTime::from_hms_opt(hour, minute, second),
        _ => None,
    };
    Some(i64::from(time?.num_seconds_from_midnight()) * SECOND + i64::from(nanoseconds))
}

/// Parses a sign followed by `h`, `h:m`, `hmm` or `hhmm` as nanoseconds east of Greenwich. Only zero may lack the sign.
fn parse_zone(text: &str) -> Option<i64> {
    let size = text.strip_prefix(['+', '-']).unwrap_or(text).trim_start();
    let (hours, minutes) = match digits(size, 3..=4) {
        Some(packed) => (packed / 100, packed % 100),
        None => {
            let (hours, minutes) = size.split_once(':').unwrap_or((size, "0"));
            (digits(hours, 1..=2)?, digits(minutes, 1..=2)?)
        }
    };
    let size = i64::from(NaiveTime::from_hms_opt(hours, minutes, 0)?.num_seconds_from_midnight()) * SECOND;
    match text.as_bytes()[0] {
        b'+' => Some(size),
        b'-' => Some(-size),
        _ => (size == 0).then_some(0),
    }
}

fn days_since_1970(year: i32, month: u32, day: u32, calendar: OriginCalendar) -> Option<i32> {
    /// The day of 1 January of the Julian year 1, counted from 1970.
    const JULIAN_START: i32 = -719_164;

    if calendar == OriginCalendar::ProlepticGregorian || (year, month, day) >= (1582, 10, 15) {
        return Some(NaiveDate::from_ymd_opt(year, month, day)?.to_epoch_days());
    }
    if year == 0 || (year, month, day) > (1582, 10, 4) {
        return None;
    }
    // Every fourth Julian year is a leap year, so it has the months of one of the years 2000 to 2003.
    let day_of_year = NaiveDate::from_ymd_opt(2000 + year % 4, month, day)?.ordinal0();
    Some(JULIAN_START + 365 * (year - 1) + (year - 1) / 4 + day_of_year as i32)
}

#[cfg(test)]
mod tests {
    use super::{OriginCalendar::*, *};

    #[test]
    fn the_standard_calendar_is_julian_before_its_reform() {
        for (julian, gregorian) in [("1582-10-04", "1582-10-14"), ("1500-02-29", "1500-03-10"), ("1-1-3", "1-1-1")] {
            assert_eq!(parse(julian, Standard).unwrap(), parse(gregorian, ProlepticGregorian).unwrap());
        }
        for absent in ["1582-10-10", "0-1-1"] {
            assert!(parse(absent, Standard).is_none() && parse(absent, ProlepticGregorian).is_some());
        }
    }
}
