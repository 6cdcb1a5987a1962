//! Arithmetic on boxes and regular grids of them.

use std::ops::Range;

use crate::{Index, Selection};

/// A box of an array, as its range of indices along each axis.
pub type Bounds = Vec<Range<u64>>;

/// Returns the number of elements in a shape, or `u64::MAX` if that overflows.
pub fn elements(shape: &[u64]) -> u64 {
    shape.iter().fold(1, |count, &length| count.saturating_mul(length))
}

/// Returns the shape of a box.
pub fn lengths(bounds: &[Range<u64>]) -> Vec<u64> {
    bounds.iter().map(|range| range.end - range.start).collect()
}

/// Returns the selection that reads a box.
pub fn selection(bounds: &Bounds) -> Selection {
    bounds.iter().map(|range| Index::from(range.start as i64..range.end as i64)).collect()
}

/// Returns the position in `shape` of the element with this number in C order.
pub fn position(mut number: u64, shape: &[u64]) -> Vec<u64> {
    let mut position = vec![0; shape.len()];
    for (index, &length) in position.iter_mut().zip(shape).rev() {
        *index = number % length;
        number /= length;
    }
    position
}

/// Lists the positions in a box, in C order.
pub fn positions(bounds: &[Range<u64>]) -> impl Iterator<Item = Vec<u64>> {
    let shape = lengths(bounds);
    (0..elements(&shape)).map(move |number| {
        position(number, &shape).iter().zip(bounds).map(|(index, range)| range.start + index).collect()
    })
}

/// An array that is cut into cells of one shape. The cells are numbered in C order.
#[derive(Debug, Clone, PartialEq)]
pub struct Grid {
    pub shape: Vec<u64>,
    pub cell: Vec<u64>,
}

impl Grid {
    /// Returns the number of cells along each axis.
    pub fn counts(&self) -> Vec<u64> {
        self.shape.iter().zip(&self.cell).map(|(length, &cell)| length.div_ceil(cell)).collect()
    }

    /// Returns the number of cells.
    pub fn count(&self) -> u64 {
        elements(&self.counts())
    }

    /// Returns the part of the array that a cell covers.
    pub fn bounds(&self, number: u64) -> Bounds {
        let along = |((index, cell), &length): ((u64, &u64), &u64)| index * cell..length.min((index + 1) * cell);
        position(number, &self.counts()).into_iter().zip(&self.cell).zip(&self.shape).map(along).collect()
    }

    /// Returns the key under which Zarr v3 stores a cell.
    pub fn key(&self, number: u64) -> String {
        position(number, &self.counts()).iter().fold("c".into(), |key, index| format!("{key}/{index}"))
    }
}
