//! The count, mean, spread and extremes of numbers, computed in `f64` and without NaN.
//!
//! Values are taken a few thousand at a time, in two passes while they are in the core's cache: one finds their mean,
//! and the next their deviations from it. Such results merge without cancellation, however large the mean is.

use super::Isa;

/// This many values are added side by side, which fills a few vector registers.
const LANES: usize = 16;

/// A row is cut into segments of this many values, which stay in the first-level cache for the second pass.
const SEGMENT: usize = 4096;

/// A summary of some numbers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Moments {
    pub count: u64,
    pub mean: f64,
    /// The sum of the squared deviations from the mean.
    pub squares: f64,
    pub min: f64,
    pub max: f64,
}

/// A type that values are read as.
pub trait Float: Copy + PartialOrd + Into<f64> + From<f32> {}
impl Float for f32 {}
impl Float for f64 {}

impl Moments {
    pub const EMPTY: Self = Self { count: 0, mean: 0.0, squares: 0.0, min: f64::INFINITY, max: f64::NEG_INFINITY };

    /// Returns the summary of so many copies of one value.
    #[inline]
    pub fn repeated(value: f64, count: u64) -> Self {
        if value.is_nan() { Self::EMPTY } else { Self { count, mean: value, squares: 0.0, min: value, max: value } }
    }

    /// Adds the numbers that `other` summarises, by the formula of Chan, Golub and LeVeque.
    #[inline]
    pub fn merge(&mut self, other: &Self) {
        if self.count == 0 {
            *self = *other;
        } else if other.count > 0 {
            let count = self.count + other.count;
            let share = other.count as f64 / count as f64;
            let distance = other.mean - self.mean;
            self.squares += other.squares + distance * distance * share * self.count as f64;
            self.mean += distance * share;
            self.min = self.min.min(other.min);
            self.max = self.max.max(other.max);
            self.count = count;
        }
    }

    /// Returns the mean, the standard deviation, the minimum and the maximum, as NumPy's `nanmean` and its kin give
    /// them.
    pub fn finish(&self) -> [f64; 4] {
        let Self { count, mean, squares, min, max } = *self;
        match count {
            0 => [f64::NAN; 4],
            _ if min.is_infinite() || max.is_infinite() => [min + max, f64::NAN, min, max],
            // Rounding must not give a constant a spread, since callers test for a deviation of 0.
            _ if min == max => [min, 0.0, min, max],
            _ => [mean, (squares / count as f64).sqrt(), min, max],
        }
    }

    /// Summarises each row of a matrix whose rows have `width` values.
    pub fn of_rows<T: Float>(isa: Isa, values: &[T], width: usize) -> Vec<Self> {
        let mut rows = vec![Self::EMPTY; values.len() / width];
        for (moments, row) in rows.iter_mut().zip(values.chunks(width)) {
            for segment in row.chunks(SEGMENT) {
                moments.merge(&isa.vectorise(
                    #[inline(always)]
                    || Self::of_segment(segment),
                ));
            }
        }
        rows
    }

    /// Summarises each column of a matrix whose rows have `width` values. It suits a matrix of few rows.
    pub fn of_columns<T: Float>(isa: Isa, values: &[T], width: usize) -> Vec<Self> {
        let mut columns = Vec::with_capacity(width);
        let mut strip = Vec::new();
        for start in (0..width).step_by(LANES) {
            let end = width.min(start + LANES);
            strip.clear();
            strip.extend(values.chunks(width).map(|row| padded(&row[start..end])));
            columns.extend(
                &isa.vectorise(
                    #[inline(always)]
                    || Self::of_strip(&strip),
                )[..end - start],
            );
        }
        columns
    }

    #[inline(always)]
    fn of_segment<T: Float>(segment: &[T]) -> Self {
        let (body, tail) = segment.as_chunks::<LANES>();
        let tail = [padded(tail)];
        let mut sums = Sums::new();
        sums.add(body);
        sums.add(&tail);
        let count: u64 = sums.counts.iter().map(|&count| u64::from(count)).sum();
        let mean = sums.totals.iter().sum::<f64>() / count as f64;
        let squares = [body, &tail].map(|rows| squared_deviations(rows, &[mean; LANES]));
        Self {
            count,
            mean,
            squares: squares.as_flattened().iter().sum(),
            min: sums.minima.into_iter().map(Into::into).fold(f64::INFINITY, f64::min),
            max: sums.maxima.into_iter().map(Into::into).fold(f64::NEG_INFINITY, f64::max),
        }
    }

    #[inline(always)]
    fn of_strip<T: Float>(rows: &[[T; LANES]]) -> [Self; LANES] {
        let mut sums = Sums::new();
        sums.add(rows);
        let means = std::array::from_fn(|lane| sums.totals[lane] / f64::from(sums.counts[lane]));
        let squares = squared_deviations(rows, &means);
        std::array::from_fn(|lane| Self {
            count: sums.counts[lane].into(),
            mean: means[lane],
            squares: squares[lane],
            min: sums.minima[lane].into(),
            max: sums.maxima[lane].into(),
        })
    }
}

/// Returns at most [`LANES`] values, filled up with NaN.
#[inline(always)]
fn padded<T: Float>(values: &[T]) -> [T; LANES] {
    values
        .try_into()
        .unwrap_or_else(|_| std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(f32::NAN.into())))
}

/// What the first pass gathers in each lane.
struct Sums<T> {
    counts: [u32; LANES],
    totals: [f64; LANES],
    minima: [T; LANES],
    maxima: [T; LANES],
}

impl<T: Float> Sums<T> {
    #[inline(always)]
    fn new() -> Self {
        let minima = [f32::INFINITY.into(); LANES];
        let maxima = [f32::NEG_INFINITY.into(); LANES];
        Self { counts: [0; LANES], totals: [0.0; LANES], minima, maxima }
    }

    #[inline(always)]
    fn add(&mut self, rows: &[[T; LANES]]) {
        for row in rows {
            for (lane, &value) in row.iter().enumerate() {
                self.counts[lane] += u32::from(is_number(value));
                self.totals[lane] += if is_number(value) { value } else { 0f32.into() }.into();
                // A comparison with NaN is false, so NaN replaces neither.
                self.minima[lane] = if value < self.minima[lane] { value } else { self.minima[lane] };
                self.maxima[lane] = if value > self.maxima[lane] { value } else { self.maxima[lane] };
            }
        }
    }
}

#[inline(always)]
fn squared_deviations<T: Float>(rows: &[[T; LANES]], means: &[f64; LANES]) -> [f64; LANES] {
    let mut squares = [0.0; LANES];
    for row in rows {
        for (lane, &value) in row.iter().enumerate() {
            let deviation = value.into() - means[lane];
            let square = deviation * deviation;
            squares[lane] += if square > 0.0 { square } else { 0.0 };
        }
    }
    squares
}

#[inline(always)]
fn is_number<T: Float>(value: T) -> bool {
    value.partial_cmp(&value).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the scalar twin, which merges one value at a time.
    fn one_by_one(values: impl Iterator<Item = f64>) -> Moments {
        let mut moments = Moments::EMPTY;
        values.for_each(|value| moments.merge(&Moments::repeated(value, 1)));
        moments
    }

    #[test]
    fn rows_and_columns_agree_with_merging_one_value_at_a_time() {
        let value =
            |at: u32| if at.is_multiple_of(7) { f32::NAN } else { 1e6 + (at.wrapping_mul(2_654_435_761) >> 24) as f32 };
        for (isa, (height, width)) in Isa::available().flat_map(|isa| [(3, 9001), (40, 21), (1, 1)].map(|it| (isa, it)))
        {
            let values: Vec<f32> = (0..(height * width) as u32).map(value).collect();
            let rows = values.chunks(width).map(|row| one_by_one(row.iter().map(|&value| value.into())));
            let columns =
                (0..width).map(|at| one_by_one(values[at..].iter().step_by(width).map(|&value| value.into())));
            let found = [Moments::of_rows(isa, &values, width), Moments::of_columns(isa, &values, width)].concat();
            assert_eq!(found.len(), height + width);
            for (found, expected) in found.iter().zip(rows.chain(columns)) {
                let is_close = |(a, b): (f64, f64)| (a - b).abs() <= 1e-9 * b.abs() || (a.is_nan() && b.is_nan());
                assert_eq!(found.count, expected.count);
                assert!(found.finish().into_iter().zip(expected.finish()).all(is_close), "{found:?} {expected:?}");
            }
        }
    }
}
