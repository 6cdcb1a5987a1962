//! Times that a coordinate spells out, as text or in the digits of a number. Their differences are no durations.

use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime};

use crate::reader::Label;

/// A coordinate spells its times if at least this part of its labels do. Other numbers do so only by chance.
const LEAST_SPELLED: f64 = 0.99;

/// Seconds since 1970 for each label, if they spell dates. One that does not is NaN.
pub fn times(labels: &[Label]) -> Option<Vec<f64>> {
    let times: Vec<f64> = labels.iter().map(|label| seconds(label).unwrap_or(f64::NAN)).collect();
    let is_missing = |label: &&Label| match label {
        Label::Number(number) => number.is_nan(),
        Label::Integer(_) => false,
        Label::Text(text) => matches!(text.as_str(), "" | "NaT"),
    };
    let present = labels.len() - labels.iter().filter(is_missing).count();
    let spelled = times.iter().filter(|time| !time.is_nan()).count();
    (spelled as f64 >= LEAST_SPELLED * present as f64).then_some(times)
}

/// Seconds since 1970 at a date such as `"2020-01-31T18"`, 2020013118 or 20200131.75.
pub fn seconds(label: &Label) -> Option<f64> {
    match label {
        Label::Number(number) => {
            let digits = format!("{:.0}", number.floor());
            // CDO writes the time of day as a fraction of the day.
            let is_whole = number.fract() == 0.0 || digits.len() == 8;
            Some(since_1970(from_digits(&digits).filter(|_| is_whole)?) + number.fract() * 86_400.0)
        }
        Label::Integer(_) => None,
        Label::Text(text) => {
            let zoned = text.parse::<DateTime<FixedOffset>>().ok().map(|time| time.naive_utc());
            let plain = || text.replacen([' ', '_'], "T", 1).parse().ok();
            let partial = || from_digits(&text.replace(|c: char| !c.is_ascii_digit(), ""));
            zoned.or_else(plain).or_else(partial).map(since_1970)
        }
    }
}

fn since_1970(time: NaiveDateTime) -> f64 {
    (time.and_utc() - DateTime::UNIX_EPOCH).as_seconds_f64()
}

/// The time of a year and its day, or of a year and then two digits for each of the month, day, hour, minute and second.
fn from_digits(digits: &str) -> Option<NaiveDateTime> {
    let year = digits.get(..4)?.parse().ok().filter(|year| (1700..2400).contains(year))?;
    let field = |at: usize, absent: u32| digits.get(at..at + 2).map_or(Some(absent), |field| field.parse().ok());
    let day = match digits.len() {
        7 => NaiveDate::from_yo_opt(year, digits[4..].parse().ok()?),
        6 | 8 | 10 | 12 | 14 => NaiveDate::from_ymd_opt(year, field(4, 1)?, field(6, 1)?),
        _ => None,
    };
    day?.and_hms_opt(field(8, 0)?, field(10, 0)?, field(12, 0)?)
}
