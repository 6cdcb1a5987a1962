//! An offset of a field, as the caller gives it.

use crate::{
    error::{Result, error},
    reader::parse_duration,
};

/// A distance from a sample's position along the sample dimension, for [`Field::offsets`](super::Field::offsets).
///
/// Integers count positions. Durations are looked up in the time coordinate, and a sample whose window lacks one of its
/// steps is left out.
///
/// ```
/// use zarrdirect::Field;
///
/// let by_position = Field::new("t").offsets([-1, 0]);
/// let by_time = Field::new("t").offsets(["-6h", "0h"]);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Offset {
    /// A number of positions.
    Steps(i64),
    /// A duration in nanoseconds.
    Nanoseconds(i128),
    /// A duration such as `"-6h"` or `"1h30min"`.
    Text(String),
}

impl Offset {
    /// The number of positions, unless this is a duration.
    pub(super) fn steps(&self) -> Option<i64> {
        if let Self::Steps(steps) = *self { Some(steps) } else { None }
    }

    /// The duration in seconds, unless this counts positions.
    pub(super) fn seconds(&self) -> Result<Option<f64>> {
        let nanoseconds = match self {
            Self::Steps(_) => return Ok(None),
            Self::Nanoseconds(nanoseconds) => *nanoseconds,
            Self::Text(text) => parse_duration(text).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "offsets holds {text:?}, which is no duration such as \"-6h\" or \"30min\"; months and years \
                     differ in length, so count their steps with integers"
                )
            })?,
        };
        Ok(Some(nanoseconds as f64 / 1e9))
    }
}

impl From<i64> for Offset {
    fn from(steps: i64) -> Self {
        Self::Steps(steps)
    }
}

impl From<&str> for Offset {
    fn from(duration: &str) -> Self {
        Self::Text(duration.into())
    }
}

impl From<std::time::Duration> for Offset {
    fn from(duration: std::time::Duration) -> Self {
        Self::Nanoseconds(duration.as_nanos() as i128)
    }
}
