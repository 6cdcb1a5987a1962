//! Parsing the values of response headers.

use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

use chrono::{DateTime, NaiveDateTime};
use http::{
    HeaderMap, HeaderName,
    header::{DATE, RETRY_AFTER},
};

/// The two obsolete forms of a date, which RFC 9110 tells a client to accept.
const OLD_DATES: [&str; 2] = ["%A, %d-%b-%y %H:%M:%S GMT", "%a %b %e %H:%M:%S %Y"];

pub fn header(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// Parses the range and the object's length from text such as `bytes 0-9/100`.
pub fn content_range(text: &str) -> Option<(Range<u64>, u64)> {
    let (range, len) = text.trim().strip_prefix("bytes")?.trim_start_matches([' ', '=']).split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let first: u64 = first.parse().ok()?;
    let last: u64 = last.parse().ok()?;
    let len: u64 = len.parse().ok()?;
    (first <= last && last < len).then(|| (first..last + 1, len))
}

pub fn http_date(text: &str) -> Option<SystemTime> {
    let old = || OLD_DATES.iter().find_map(|form| NaiveDateTime::parse_from_str(text, form).ok());
    DateTime::parse_from_rfc2822(text).ok().map(Into::into).or_else(|| Some(old()?.and_utc().into()))
}

/// Returns how long the server asks the client to wait. A date is compared with the server's own clock, if it shows
/// that.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = header(headers, RETRY_AFTER)?;
    if let Ok(seconds) = text.parse() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let now = header(headers, DATE).and_then(http_date).unwrap_or_else(SystemTime::now);
    http_date(text)?.duration_since(now).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_range_within_its_object_is_understood() {
        assert_eq!(content_range("bytes 0-9/100"), Some((0..10, 100)));
        for text in ["bytes 5-4/100", "bytes 0-100/100", "bytes 0-9/*", "bytes */100", "lines 0-9/100", ""] {
            assert_eq!(content_range(text), None, "{text}");
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_on_the_servers_clock() {
        for (text, milliseconds) in [
            ("7", Some(7000)),
            ("0.5", Some(500)),
            ("Thu, 02 Jan 2020 03:04:35 GMT", Some(30_000)),
            ("Thursday, 02-Jan-20 03:04:35 GMT", Some(30_000)),
            ("Thu Jan  2 03:04:35 2020", Some(30_000)),
            ("Wed, 01 Jan 2020 03:04:35 GMT", None),
            ("-1", None),
            ("soon", None),
        ] {
            let pairs = [(DATE, "Thu, 02 Jan 2020 03:04:05 GMT"), (RETRY_AFTER, text)];
            let headers = pairs.into_iter().map(|(name, value)| (name, value.parse().unwrap())).collect();
            assert_eq!(retry_after(&headers).map(|pause| pause.as_millis()), milliseconds, "{text}");
        }
    }
}
