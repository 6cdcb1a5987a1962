//! Dates in the calendars of the CF conventions, and the texts that spell dates and durations.
//!
//! A *time* here is a count of nanoseconds from the start of 1970 in its own calendar.

use std::ops::RangeInclusive;

pub const SECOND: i128 = 1_000_000_000;
pub const DAY: i128 = 86_400 * SECOND;

/// The first day of the Gregorian calendar.
const REFORM: [i64; 3] = [1582, 10, 15];

/// A rule for the lengths of months and years.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Calendar {
    /// Julian before October 1582, and Gregorian since.
    Standard,
    /// Gregorian at all dates, as in NumPy.
    Gregorian,
    Julian,
    NoLeap,
    AllLeap,
    ThirtyDayMonths,
}

impl Calendar {
    /// Returns the calendar that a `calendar` attribute names.
    pub fn new(name: &str) -> Self {
        match name.trim().to_lowercase().as_str() {
            "proleptic_gregorian" => Self::Gregorian,
            "julian" => Self::Julian,
            "noleap" | "no_leap" | "365_day" => Self::NoLeap,
            "all_leap" | "366_day" => Self::AllLeap,
            "360_day" | "360" => Self::ThirtyDayMonths,
            _ => Self::Standard,
        }
    }

    /// Returns whether today's dates are those of everyday life.
    pub fn is_civil(self) -> bool {
        matches!(self, Self::Standard | Self::Gregorian)
    }

    /// Returns the mean number of days in a year.
    pub fn year_length(self) -> f64 {
        match self {
            Self::Standard | Self::Gregorian => 365.2425,
            Self::Julian => 365.25,
            Self::NoLeap => 365.0,
            Self::AllLeap => 366.0,
            Self::ThirtyDayMonths => 360.0,
        }
    }

    /// Returns the time at which a day begins. A month past 12 falls in a later year.
    pub fn midnight(self, [year, month, day]: [i64; 3]) -> i128 {
        let date = [year + (month - 1).div_euclid(12), (month - 1).rem_euclid(12) + 1, day];
        i128::from(self.day_number(date) - self.day_number([1970, 1, 1])) * DAY
    }

    fn day_number(self, date: [i64; 3]) -> i64 {
        let [year, month, day] = date;
        // Years are counted from March, so that a leap day is the last of its year.
        let (years, months) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
        let leap_days = match self {
            // The Julian and the Gregorian dates coincide in the third century, where this count is 2 ahead.
            Self::Standard if date < REFORM => years.div_euclid(4) - 2,
            Self::Standard | Self::Gregorian => years.div_euclid(4) - years.div_euclid(100) + years.div_euclid(400),
            Self::Julian => years.div_euclid(4),
            Self::NoLeap => 0,
            Self::AllLeap => years,
            Self::ThirtyDayMonths => return 360 * years + 30 * months + day,
        };
        365 * years + leap_days + (153 * months + 2) / 5 + day
    }

    /// Returns the year, month and day on which a time falls. Times beyond a million years are cut to that.
    pub fn date(self, time: i128) -> [i64; 3] {
        let time = time.clamp(-365_000_000 * DAY, 365_000_000 * DAY);
        let near = 1970 + ((time / DAY) as f64 / self.year_length()) as i64;
        let has_begun = |date| self.midnight(date) <= time;
        let year = (near - 40..near + 40).rfind(|&year| has_begun([year, 1, 1])).unwrap_or(near);
        let month = (1..=12).rfind(|&month| has_begun([year, month, 1])).unwrap_or(1);
        [year, month, (1..=31).rfind(|&day| has_begun([year, month, day])).unwrap_or(1)]
    }

    /// Returns a time in ISO 8601, without the parts at its end that are zero.
    pub fn spell(self, time: i128) -> String {
        let [year, month, day] = self.date(time);
        let date = format!("{}{:04}-{month:02}-{day:02}", if year < 0 { "-" } else { "" }, year.abs());
        let seconds = time.rem_euclid(DAY) / SECOND;
        let clock = format!("{:02}:{:02}", seconds / 3600, seconds / 60 % 60);
        match (seconds, time.rem_euclid(SECOND)) {
            (0, 0) => date,
            (_, 0) if seconds % 60 == 0 => format!("{date}T{clock}"),
            (_, 0) => format!("{date}T{clock}:{:02}", seconds % 60),
            (_, fraction) => format!("{date}T{clock}:{:02}.{fraction:09}", seconds % 60),
        }
    }

    /// Returns the times that a date in ISO 8601 covers: a whole month for `2020-02`, and an hour for `2020-02-29T06`.
    /// The result is `None` if the text is no date of this calendar.
    pub fn period(self, text: &str) -> Option<RangeInclusive<i128>> {
        let text = text.trim();
        let (date, clock) = text.split_once(['T', ' ']).map_or((text, None), |(date, clock)| (date, Some(clock)));
        let fields = date_fields(date)?;
        let date = [0, 1, 2].map(|place| fields.get(place).copied().unwrap_or(1));
        let start = Some(self.midnight(date)).filter(|&start| self.date(start) == date)?;
        let [year, month, _] = date;
        match (fields.len(), clock) {
            (1, None) => Some(start..=self.midnight([year + 1, 1, 1]) - 1),
            (2, None) => Some(start..=self.midnight([year, month + 1, 1]) - 1),
            (3, None) => Some(start..=start + DAY - 1),
            (3, Some(clock)) => {
                let (clock, zone) = clock.split_at(clock.find(['+', '-', 'Z']).unwrap_or(clock.len()));
                let east = match zone.split_at_checked(1) {
                    None | Some(("Z", "")) => 0,
                    Some(("+", offset)) => time_of_day(offset)?.0,
                    Some(("-", offset)) => -time_of_day(offset)?.0,
                    Some(_) => return None,
                };
                let (since_midnight, length) = time_of_day(clock.trim())?;
                let start = start + since_midnight - east;
                Some(start..=start + length - 1)
            }
            _ => None,
        }
    }
}

/// Returns the number that a text of so many digits spells.
fn digits(text: &str, count: RangeInclusive<usize>) -> Option<i64> {
    (count.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())).then(|| text.parse().ok())?
}

/// Returns the year, and the month and the day where they are given, of `yyyy-mm-dd`, `yyyy/mm/dd` or `yyyymmdd`.
fn date_fields(text: &str) -> Option<Vec<i64>> {
    if let Some(packed) = digits(text, 8..=8) {
        return Some(vec![packed / 10_000, packed / 100 % 100, packed % 100]);
    }
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let mut fields = text.split(['-', '/']);
    let year = digits(fields.next()?, 4..=5).map(|year| sign * year);
    [year].into_iter().chain(fields.map(|field| digits(field, 1..=2))).collect()
}

/// Returns the nanoseconds since midnight at `hh`, `hh:mm`, `hh:mm:ss` or `hh:mm:ss.f`, and those of its last field.
fn time_of_day(text: &str) -> Option<(i128, i128)> {
    let (whole, fraction) = text.split_once('.').map_or((text, None), |(whole, fraction)| (whole, Some(fraction)));
    let mut units = [(3600, 24), (60, 60), (1, 60)].into_iter();
    let mut time = 0;
    let mut length = 0;
    for field in whole.split(':') {
        let (seconds, limit) = units.next()?;
        length = seconds * SECOND;
        time += i128::from(digits(field, 1..=2).filter(|&count| count < limit)?) * length;
    }
    let Some(fraction) = fraction else { return Some((time, length)) };
    let count = digits(fraction, 1..=9).filter(|_| length == SECOND)?;
    // As in pandas, a fraction is a count of milliseconds, microseconds or nanoseconds.
    let scale = |digits: usize| 10i128.pow(9 - digits as u32);
    Some((time + i128::from(count) * scale(fraction.len()), scale(fraction.len().next_multiple_of(3))))
}

/// Returns the nanoseconds of a duration such as `6h`, `-1D` or `1h 30min`. Months and years have no fixed length, and
/// are none.
pub fn parse_duration(text: &str) -> Option<i128> {
    let text = text.trim();
    let (sign, size) = text.strip_prefix('-').map_or((1, text.trim_start_matches('+')), |size| (-1, size));
    let mut units = size.split(|c: char| !c.is_alphabetic());
    if units.any(|unit| unit == "M" || unit == "MS" || ["mo", "y"].iter().any(|it| unit.to_lowercase().starts_with(it)))
    {
        return None;
    }
    Some(sign * humantime::parse_duration(&size.to_lowercase()).ok()?.as_nanos() as i128)
}

#[cfg(test)]
mod tests {
    use super::{Calendar::*, *};

    #[test]
    fn each_day_is_spelled_as_a_date_that_covers_it() {
        for calendar in [Standard, Gregorian, Julian, NoLeap, AllLeap, ThirtyDayMonths] {
            for day in (-141_500..-141_400).chain(10_900..11_400).chain([-800_000, 2_000_000]) {
                let text = calendar.spell(day * DAY);
                assert_eq!(calendar.period(&text), Some(day * DAY..=(day + 1) * DAY - 1), "{text} in {calendar:?}");
            }
        }
    }

    #[test]
    fn a_day_exists_only_in_some_calendars() {
        assert!(Standard.period("2001-02-29").is_none() && AllLeap.period("2001-02-29").is_some());
        assert!(ThirtyDayMonths.period("2000-01-31").is_none() && ThirtyDayMonths.period("2000-02-30").is_some());
        assert!(Standard.period("1582-10-10").is_none() && Gregorian.period("1582-10-10").is_some());
        assert_eq!(Standard.midnight([1582, 10, 4]) + DAY, Standard.midnight(REFORM));
    }

    #[test]
    fn durations_have_a_sign_and_units_of_fixed_length() {
        for (text, seconds) in [("6h", 21_600), ("-1D", -86_400), ("1h30min", 5400), ("+2 days", 172_800), ("0h", 0)] {
            assert_eq!(parse_duration(text), Some(seconds * SECOND), "{text}");
        }
        for text in ["", "6", "1M", "1 month", "1Y", "h"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }
}
