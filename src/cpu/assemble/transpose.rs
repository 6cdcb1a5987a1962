//! Writes a box whose fastest axis in the chunk is not the fastest in the output.
//!
//! A *band* of rows is converted into a buffer that fits the L1 cache, and then written out column by column.

use smallvec::SmallVec;

use super::{
    AssemblyScratch, Row, Writer,
    reorder::{self, SQUARE_BYTES},
};
use crate::{
    cpu::{
        copy,
        view::{View, sized},
    },
    error::Result,
    plan::Offsets,
};

/// A band has this many rows, which is enough for each column to fill whole cache lines of most types.
pub const BAND: usize = 32;

/// Each row of a band has this many elements.
pub const BAND_WIDTH: usize = 128;

/// A transposition prefetches this many columns ahead, each of which is in another cache line.
const PLACES_AHEAD: usize = 32;

impl Writer {
    /// Writes planes whose axis `along` is consecutive in the chunk, and whose axis `across` is consecutive in the
    /// output.
    ///
    /// Low planes share a band. Their places for one column tend to be neighbours, which memory serves three times as
    /// fast as places that lie apart.
    pub(super) fn transpose(
        &self,
        view: &View,
        planes: &[Offsets],
        along: Row,
        across: Row,
        assembly: &mut AssemblyScratch,
    ) -> Result<()> {
        let is_reversed = across.step().is_some_and(|step| step.output < 0);
        for along in along.parts(BAND_WIDTH) {
            for band in across.parts(BAND) {
                // The band holds its rows in the order that they have in the output.
                let row_start = |plane, index| band.at(plane, if is_reversed { band.len - 1 - index } else { index });
                let mut rows = assembly.band.chunks_mut(BAND_WIDTH * self.size);
                for &plane in planes {
                    for (index, row) in (0..band.len).zip(&mut rows) {
                        let row = &mut row[..along.len * self.size];
                        self.produce(view, row_start(plane, index), along, row, &mut assembly.row)?;
                    }
                }
                let corners: SmallVec<[i64; BAND]> = planes.iter().map(|&plane| row_start(plane, 0).output).collect();
                sized!(self.size, N => {
                    let rows = assembly.band.as_chunks::<N>().0.as_chunks::<BAND_WIDTH>().0;
                    match band.len {
                        2 => self.scatter_low::<N, 2>(rows, &corners, along, &mut assembly.columns),
                        3 => self.scatter_low::<N, 3>(rows, &corners, along, &mut assembly.columns),
                        4 => self.scatter_low::<N, 4>(rows, &corners, along, &mut assembly.columns),
                        8 => self.scatter(rows, 8, &corners, along),
                        height if height > 8 && height * N >= SQUARE_BYTES && let Some(step) = along.step() => {
                            for (corner, rows) in corners.iter().zip(rows.chunks_exact(height)) {
                                let corner = corner + along.start as i64 * step.output;
                                self.scatter_squares(rows, corner, step.output, along.len);
                            }
                        }
                        height => self.scatter(rows, height, &corners, along),
                    }
                });
            }
        }
        Ok(())
    }

    /// Writes the columns of a band, which has `height` rows for each of the planes that begin at `corners`. Where the
    /// height is a small constant, a column is a few moves without a loop.
    #[inline(always)]
    fn scatter<const N: usize>(&self, rows: &[[[u8; N]; BAND_WIDTH]], height: usize, corners: &[i64], along: Row) {
        let ahead = along.step().map_or(0, |step| step.output * (PLACES_AHEAD / corners.len()) as i64) as isize;
        for column in 0..along.len.min(BAND_WIDTH) {
            let moved = along.at(Offsets::default(), column).output;
            for (corner, rows) in corners.iter().zip(rows.chunks_exact(height)) {
                // SAFETY: as in `place`. This is written out so that the element size is a constant.
                let output = unsafe { self.output.part((corner + moved) as usize * N, height * N) };
                copy::prefetch_line(output.as_ptr().wrapping_offset(ahead.wrapping_mul(N as isize)));
                output.as_chunks_mut().0.iter_mut().zip(rows).for_each(|(element, row)| *element = row[column]);
            }
        }
    }

    /// Writes the first `width` columns of a tall band, `step` elements apart from `corner` on, a square at a time.
    #[inline(never)]
    fn scatter_squares<const N: usize>(&self, rows: &[[[u8; N]; BAND_WIDTH]], corner: i64, step: i64, width: usize) {
        let side = SQUARE_BYTES / N;
        let address = |column: usize, row: usize| (corner + column as i64 * step + row as i64).wrapping_mul(N as i64);
        for left in (0..width.min(BAND_WIDTH)).step_by(side) {
            for column in left + PLACES_AHEAD / 2..left + PLACES_AHEAD / 2 + side {
                copy::prefetch(self.output.as_ptr().wrapping_offset(address(column, 0) as isize), rows.len() * N);
            }
            for top in (0..rows.len()).step_by(side) {
                // The last square overlaps the one before it, if the height is no multiple of the side.
                let top = top.min(rows.len() - side);
                let square = &rows[top..][..side];
                let load = |row: usize| bytemuck::pod_read_unaligned(square[row][left..][..side].as_flattened());
                reorder::transpose_square::<N>(load, |column, elements| {
                    if left + column < width {
                        // SAFETY: as in `scatter`.
                        unsafe { self.output.part(address(left + column, top) as usize, SQUARE_BYTES) }
                            .copy_from_slice(&elements);
                    }
                });
            }
        }
    }

    /// Does what [`Self::scatter`] does for a very low band. Vectors transpose it first, and a column is then one
    /// store.
    #[inline(never)]
    fn scatter_low<const N: usize, const HEIGHT: usize>(
        &self,
        rows: &[[[u8; N]; BAND_WIDTH]],
        corners: &[i64],
        along: Row,
        columns: &mut [u8],
    ) {
        let Some(Offsets { output: step, .. }) = along.step() else {
            return self.scatter(rows, HEIGHT, corners, along);
        };
        let planes = &mut columns.as_chunks_mut::<N>().0.as_chunks_mut::<HEIGHT>().0.as_chunks_mut::<BAND_WIDTH>().0
            [..corners.len()];
        for (columns, rows) in planes.iter_mut().zip(rows.as_chunks::<HEIGHT>().0) {
            self.isa.vectorise(
                #[inline(always)]
                move || transpose_low(rows, columns),
            );
        }
        let mut moved = along.start as i64 * step;
        let ahead = (step * (PLACES_AHEAD / corners.len() * N) as i64) as isize;
        for column in 0..along.len.min(BAND_WIDTH) {
            for (corner, columns) in corners.iter().zip(&*planes) {
                // SAFETY: as in `scatter`.
                let output = unsafe { self.output.part((corner + moved) as usize * N, HEIGHT * N) };
                copy::prefetch_line(output.as_ptr().wrapping_offset(ahead));
                output.copy_from_slice(columns[column].as_flattened());
            }
            moved += step;
        }
    }
}

#[inline(always)]
fn transpose_low<T: Copy, const HEIGHT: usize>(
    rows: &[[T; BAND_WIDTH]; HEIGHT],
    columns: &mut [[T; HEIGHT]; BAND_WIDTH],
) {
    for (index, column) in columns.iter_mut().enumerate() {
        for (element, row) in column.iter_mut().zip(rows) {
            *element = row[index];
        }
    }
}
