//! The regular step of a time coordinate, and which steps break it.

/// A coordinate is regular if half of its steps lie within this part of their median. A step that does is never a break.
const CLOSE: f64 = 0.05;

/// A step is no break while it lies within this many times the median deviation, as those of a jittering clock do.
const JITTER: f64 = 8.0;

const NANOSECOND: f64 = 1e-9;
const DAY: f64 = 86_400.0;

/// Steps from this length on follow the calendar, as dekads, months and years do, and may differ by [`CALENDAR_SLACK`].
const CALENDAR_STEP: f64 = 8.0 * DAY;
const CALENDAR_SLACK: f64 = 3.0 * DAY;

/// How exactly a coordinate tells its times.
#[derive(Debug, Clone, Copy)]
pub struct Precision {
    /// The most that the rounding of stored numbers adds to a step.
    pub rounding: f64,
    /// Whether times are in seconds. Otherwise nothing tells how much a calendar may vary their steps.
    pub in_seconds: bool,
}

/// The regular step of a time coordinate.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cadence {
    /// The usual step, which is negative where time runs backwards.
    pub step: f64,
    /// How far a step may differ from the usual one and still be regular.
    tolerance: f64,
}

impl Cadence {
    /// The cadence of these times, unless their steps are irregular, or too short for their precision.
    pub fn of(times: &[f64], precision: Precision) -> Option<Self> {
        let steps: Vec<f64> = steps(times).filter(|step| step.is_finite()).collect();
        let count = |wanted: fn(&&f64) -> bool| steps.iter().filter(wanted).count();
        let direction = if count(|step| **step < 0.0) > count(|step| **step > 0.0) { -1.0 } else { 1.0 };
        let step = lower_median(steps.iter().map(|step| step * direction))?;
        let deviation = lower_median(steps.iter().map(|own| (own * direction - step).abs()))?;
        if step <= 2.0 * precision.rounding || deviation > CLOSE * step + precision.rounding {
            return None;
        }
        let calendar = match precision.in_seconds {
            true if step < CALENDAR_STEP => 0.0,
            true => CALENDAR_SLACK,
            false => step,
        };
        let tolerance = (CLOSE * step).max(JITTER * deviation).max(calendar) + precision.rounding;
        Some(Self { step: step * direction, tolerance: tolerance.min(step / 2.0) })
    }

    /// The places of the times that do not follow the one before them by a regular step. A NaN follows none.
    pub fn breaks(self, times: &[f64]) -> impl Iterator<Item = u64> {
        let is_regular = move |step: f64| (step - self.step).abs() <= self.tolerance;
        steps(times).zip(1..).filter(move |(step, _)| !is_regular(*step)).map(|(_, place)| place)
    }
}

/// The usual step of any times, regular or not, and how far two of them may lie apart and still count as the same.
pub fn usual_step(times: &[f64], precision: Precision) -> (f64, f64) {
    let step = lower_median(steps(times).filter(|step| step.is_finite() && *step != 0.0)).unwrap_or(1.0);
    let deviations = steps(times).map(|own| (own - step).abs()).filter(|deviation| deviation.is_finite());
    // A clock may jitter, but months and irregular times differ for real.
    let is_jitter = |deviation: &f64| *deviation <= CLOSE * step.abs() && step.abs() < CALENDAR_STEP;
    let jitter = lower_median(deviations).filter(is_jitter).unwrap_or(0.0);
    (step, (JITTER * jitter + 2.0 * precision.rounding + NANOSECOND).min(step.abs() / 2.0))
}

fn steps(times: &[f64]) -> impl Iterator<Item = f64> {
    times.windows(2).map(|pair| pair[1] - pair[0])
}

fn lower_median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}
