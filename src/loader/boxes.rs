//! A table of boxes that the caller gives, in the place of a grid or of random crops.

use std::{fmt, sync::Arc};

use super::crop::{Crop, Edges};
use crate::error::{Result, bail};

/// A box may begin at most this far outside the data, so that the sum of an origin and a length cannot overflow.
const FURTHEST_ORIGIN: u64 = 1 << 61;

/// A table with a row for each sample: its position, or the number of its source, and then the origin of its box in
/// the order of [`LoaderBuilder::crop`](super::LoaderBuilder::crop).
///
/// ```
/// use zarrdirect::{Boxes, Loader};
///
/// let boxes = Boxes::from([[0, 128, 640], [0, 512, 96], [3, 0, 0]]);
/// let builder = Loader::builder("scenes/*.zarr").each_source().crop("y", 256).crop("x", 256).boxes(boxes);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Boxes {
    columns: usize,
    values: Arc<[i64]>,
}

impl Boxes {
    /// Makes a table of `values` in row-major order, with `columns` of them in each row.
    ///
    /// # Panics
    ///
    /// Panics if `columns` is 0, or if the values do not fill whole rows.
    pub fn new(columns: usize, values: impl Into<Arc<[i64]>>) -> Self {
        let values = values.into();
        assert!(columns > 0 && values.len() % columns == 0, "{} values make no rows of {columns}", values.len());
        Self { columns, values }
    }

    /// The number of rows.
    pub(super) fn len(&self) -> usize {
        self.values.len() / self.columns
    }

    /// The position of each row.
    pub(super) fn positions(&self) -> impl Iterator<Item = i64> {
        self.values.iter().step_by(self.columns).copied()
    }

    /// The origin of a row's box.
    #[inline]
    pub(super) fn origin(&self, row: usize) -> &[i64] {
        &self.values[row * self.columns + 1..(row + 1) * self.columns]
    }

    /// Checks that each row names one of `length` positions, and a box that `crop` allows there.
    pub(super) fn check(&self, length: u64, crop: &Crop) -> Result<()> {
        if self.len() > 0 && self.columns != 1 + crop.sizes.len() {
            bail!(
                InvalidArgument,
                "boxes has {} columns, but needs {}: a position, and an origin along each cropped dimension",
                self.columns,
                1 + crop.sizes.len()
            );
        }
        for (row, position) in self.positions().enumerate() {
            let Some(position) = u64::try_from(position).ok().filter(|&position| position < length) else {
                bail!(Selection, "row {row} of boxes names position {position}, but there are {length} positions");
            };
            let origin = self.origin(row);
            let extents = crop.extents_at(position);
            for (dimension, &start) in origin.iter().enumerate() {
                let alignment = crop.alignment_of(dimension);
                let is_inside =
                    start >= 0 && (start as u64).saturating_add(crop.sizes[dimension]) <= extents[dimension];
                if !is_inside && (crop.edges != Edges::Pad || start.unsigned_abs() > FURTHEST_ORIGIN) {
                    let advice = if crop.edges == Edges::Pad { "" } else { "; edges=\"pad\" fills what lies outside" };
                    bail!(
                        Selection,
                        "row {row} of boxes is out of range: a box of {:?} at {origin:?} reaches outside position \
                         {position}, whose cropped dimensions have the lengths {extents:?}{advice}",
                        crop.sizes
                    );
                }
                if !start.unsigned_abs().is_multiple_of(alignment) {
                    bail!(
                        InvalidArgument,
                        "row {row} of boxes has the origin {origin:?}, but a field's `scale` needs a multiple of \
                         {alignment} in the place of {start}"
                    );
                }
            }
        }
        Ok(())
    }
}

impl<const COLUMNS: usize> From<Vec<[i64; COLUMNS]>> for Boxes {
    fn from(rows: Vec<[i64; COLUMNS]>) -> Self {
        Self::new(COLUMNS, rows.into_flattened())
    }
}

impl<const COLUMNS: usize, const ROWS: usize> From<[[i64; COLUMNS]; ROWS]> for Boxes {
    fn from(rows: [[i64; COLUMNS]; ROWS]) -> Self {
        Self::new(COLUMNS, rows.as_flattened())
    }
}

/// A function that gives the table of each epoch.
#[derive(Clone)]
pub struct BoxesByEpoch(pub Arc<dyn Fn(u64) -> Result<Boxes> + Send + Sync>);

impl fmt::Debug for BoxesByEpoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BoxesByEpoch")
    }
}
