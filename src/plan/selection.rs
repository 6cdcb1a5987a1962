//! Selections, which say what elements of an array a caller asks for.

use std::{
    ops::{Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeTo},
    str::FromStr,
};

use smallvec::SmallVec;

use super::{AxisSelection, Indices};
use crate::error::{Error, Result, bail, error};

/// What is taken along one dimension. Negative numbers count from the end, as in NumPy.
///
/// An `i64`, a range of them and a `Vec` of them convert by themselves, so literals need no wrapping. For other integer
/// types, use [`Index::at`], [`Index::range`] and [`Index::list`].
///
/// ```
/// use zarrdirect::{Index, Selection};
///
/// let (row, width): (usize, u64) = (3, 64);
/// assert_eq!(Selection::from((Index::at(row), Index::range(..width))), Selection::from((3, ..64)));
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Index {
    /// One position. The dimension is dropped.
    At(i64),
    /// Python's `start:stop:step`.
    Slice {
        /// The first position, or `None` for the end that `step` leads away from.
        start: Option<i64>,
        /// The position at which to stop, or `None` for the end that `step` leads to.
        stop: Option<i64>,
        /// The distance between positions, which is not 0.
        step: i64,
    },
    /// These positions, in this order, repeats included. Each list applies to its own dimension.
    List(Vec<i64>),
    /// The positions that are true, of as many as the dimension has.
    Mask(Vec<bool>),
    /// Everything, along as many dimensions as the other indices leave.
    Ellipsis,
}

type PerAxis<T> = SmallVec<[T; 4]>;

const ALL: Index = Index::Slice { start: None, stop: None, step: 1 };

/// An [`Index`] for each leading dimension. Dimensions that are not named are taken whole.
///
/// Make one from an index, a tuple of indices, or NumPy's notation:
///
/// ```
/// use zarrdirect::Selection;
///
/// assert_eq!(Selection::from((10..14, .., vec![3, 0, 3])), "10:14, :, [3, 0, 3]".parse()?);
/// # Ok::<(), zarrdirect::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Selection(pub(crate) SmallVec<[Index; 2]>);

impl Selection {
    /// The whole array.
    pub fn all() -> Self {
        Self::default()
    }

    /// Turns selections that are each one position of the first dimension into one index list, which gives the same
    /// result as stacking them.
    pub(crate) fn of_rows(selections: &[Self]) -> Option<Self> {
        let row = |selection: &Self| if let [Index::At(row)] = selection.0[..] { Some(row) } else { None };
        selections.iter().map(row).collect::<Option<Vec<_>>>().filter(|rows| !rows.is_empty()).map(Self::from)
    }

    /// Checks the selection against an array's `shape`. It returns the indices along each dimension, which have no
    /// place in an output yet, and the shape of the result.
    pub(crate) fn resolve(&self, shape: &[u64]) -> Result<(PerAxis<AxisSelection>, PerAxis<u64>)> {
        let named = self.0.iter().filter(|index| **index != Index::Ellipsis).count();
        if self.0.len() - named > 1 {
            bail!(Selection, "a selection can hold only one ellipsis");
        }
        let Some(unnamed) = shape.len().checked_sub(named) else {
            bail!(Selection, "the selection has {named} indices, but the array has {} dimensions", shape.len());
        };
        let (before, after) =
            self.0.split_at(self.0.iter().position(|index| *index == Index::Ellipsis).unwrap_or(named));
        let indices = before.iter().chain(std::iter::repeat_n(&ALL, unnamed)).chain(after.iter().skip(1));
        let mut axes = SmallVec::new();
        let mut result = SmallVec::new();
        for (axis, (index, &length)) in indices.zip(shape).enumerate() {
            let indices = index.resolve(axis, length)?;
            if !matches!(index, Index::At(_)) {
                result.push(indices.len());
            }
            axes.push(AxisSelection::new(indices));
        }
        Ok((axes, result))
    }
}

/// An integer as an `i64`. One that is too large for that becomes the nearest, which is out of any array's bounds too.
fn saturated(number: impl TryInto<i128>) -> i64 {
    number.try_into().unwrap_or(i128::MAX).clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

impl Index {
    /// One position, of any integer type. The dimension is dropped.
    pub fn at(position: impl TryInto<i128>) -> Self {
        Self::At(saturated(position))
    }

    /// A range of positions, of any integer type. As in NumPy, the part that lies outside the dimension is left out.
    pub fn range<T: TryInto<i128> + Copy>(range: impl RangeBounds<T>) -> Self {
        // The position after -1 is the end of the dimension, and not 0.
        let after = |position: T| match saturated(position) {
            -1 => i64::MAX,
            position => position.saturating_add(1),
        };
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(saturated(start)),
            Bound::Excluded(&start) => Some(after(start)),
            Bound::Unbounded => None,
        };
        let stop = match range.end_bound() {
            Bound::Included(&last) => Some(after(last)),
            Bound::Excluded(&stop) => Some(saturated(stop)),
            Bound::Unbounded => None,
        };
        Self::Slice { start, stop, step: 1 }
    }

    /// These positions, of any integer type, in this order and with their repeats.
    pub fn list(positions: impl IntoIterator<Item = impl TryInto<i128>>) -> Self {
        Self::List(positions.into_iter().map(saturated).collect())
    }

    /// The indices that this takes from a dimension of `length`. `axis` is the dimension's number, for errors.
    pub(crate) fn resolve(&self, axis: usize, length: u64) -> Result<Indices> {
        let signed = length as i64;
        let position = |index: i64| match if index < 0 { index + signed } else { index } {
            position if (0..signed).contains(&position) => Ok(position as u64),
            _ => Err(error!(Selection, "index {index} is out of bounds for dimension {axis} of length {length}")),
        };
        Ok(match *self {
            Self::At(index) => Indices::range(position(index)?, 1, 1),
            Self::Ellipsis | ALL => Indices::range(0, length, 1),
            Self::List(ref list) => {
                Indices::list(&list.iter().map(|&index| position(index)).collect::<Result<Vec<_>>>()?)
            }
            Self::Mask(ref mask) if mask.len() as u64 == length => {
                Indices::list(&(0..length).filter(|&index| mask[index as usize]).collect::<Vec<_>>())
            }
            Self::Mask(ref mask) => {
                bail!(Selection, "the mask has {} values for dimension {axis} of length {length}", mask.len())
            }
            Self::Slice { step: 0, .. } => bail!(InvalidArgument, "a slice's step cannot be zero"),
            Self::Slice { start, stop, step } => {
                let (low, high) = if step > 0 { (0, signed) } else { (-1, signed - 1) };
                let bound = |index: i64| (if index < 0 { index + signed } else { index }).clamp(low, high);
                let (from, to) = if step > 0 { (low, high) } else { (high, low) };
                let start = start.map_or(from, bound);
                let stop = stop.map_or(to, bound);
                let distance = ((stop - start) * step.signum()).max(0) as u64;
                Indices::range(start.max(0) as u64, distance.div_ceil(step.unsigned_abs()), step)
            }
        })
    }
}

impl From<i64> for Index {
    fn from(index: i64) -> Self {
        Self::At(index)
    }
}

impl From<Range<i64>> for Index {
    fn from(range: Range<i64>) -> Self {
        Self::Slice { start: Some(range.start), stop: Some(range.end), step: 1 }
    }
}

impl From<RangeFrom<i64>> for Index {
    fn from(range: RangeFrom<i64>) -> Self {
        Self::Slice { start: Some(range.start), stop: None, step: 1 }
    }
}

impl From<RangeTo<i64>> for Index {
    fn from(range: RangeTo<i64>) -> Self {
        Self::Slice { start: None, stop: Some(range.end), step: 1 }
    }
}

impl From<RangeFull> for Index {
    fn from(_: RangeFull) -> Self {
        ALL
    }
}

impl From<Vec<i64>> for Index {
    fn from(list: Vec<i64>) -> Self {
        Self::List(list)
    }
}

impl<T: Into<Index>> From<T> for Selection {
    fn from(index: T) -> Self {
        Self::from_iter([index.into()])
    }
}

impl FromIterator<Index> for Selection {
    fn from_iter<I: IntoIterator<Item = Index>>(indices: I) -> Self {
        Self(indices.into_iter().collect())
    }
}

macro_rules! from_tuples {
    ($(($($index:ident)+))+) => {$(
        impl<$($index: Into<Index>),+> From<($($index,)+)> for Selection {
            #[allow(non_snake_case)]
            fn from(($($index,)+): ($($index,)+)) -> Self {
                Self::from_iter([$($index.into()),+])
            }
        }
    )+};
}

from_tuples!((A B) (A B C) (A B C D) (A B C D E) (A B C D E F));

impl FromStr for Selection {
    type Err = Error;

    /// Parses what stands between NumPy's brackets, such as `10:14, ..., [3, 0], ::-1`.
    fn from_str(text: &str) -> Result<Self> {
        let mut in_list = false;
        let parts = text.split(|c| {
            in_list = (in_list || c == '[') && c != ']';
            c == ',' && !in_list
        });
        let mut parts: Vec<&str> = parts.map(str::trim).collect();
        parts.pop_if(|last| last.is_empty());
        let parse = |part| {
            parse_index(part).ok_or_else(|| {
                error!(
                    Selection,
                    "{part:?} is not an index; write 5, -1, 2:10, ::2, [3, 0, 3] or ..., with commas between"
                )
            })
        };
        parts.into_iter().map(parse).collect()
    }
}

fn parse_index(text: &str) -> Option<Index> {
    let number = |text: &str| text.trim().parse::<i64>().ok();
    let optional = |text: &str| if text.trim().is_empty() { Some(None) } else { number(text).map(Some) };
    if let Some(list) = text.strip_prefix('[') {
        return list
            .strip_suffix(']')?
            .trim()
            .split_terminator(',')
            .map(number)
            .collect::<Option<_>>()
            .map(Index::List);
    }
    match text.split(':').collect::<Vec<_>>()[..] {
        ["..."] => Some(Index::Ellipsis),
        [index] => number(index).map(Index::At),
        [start, stop] => Some(Index::Slice { start: optional(start)?, stop: optional(stop)?, step: 1 }),
        [start, stop, step] => {
            Some(Index::Slice { start: optional(start)?, stop: optional(stop)?, step: optional(step)?.unwrap_or(1) })
        }
        _ => None,
    }
}
