//! Decodes TIFF's LZW compression, and undoes its predictors.

use std::{num::Wrapping, ops::Add};

use bytemuck::{Pod, cast_slice_mut};
use weezl::{BitOrder, LzwStatus, decode::Configuration};

use super::{Isa, cast};
use crate::{
    error::{Result, bail, error},
    zarr::predictor::{Predictor, PredictorKind},
};

/// Decodes an LZW stream into the start of `output`, and returns the decoded size.
pub fn lzw(mut input: &[u8], output: &mut [u8]) -> Result<usize> {
    let mut decoder = Configuration::with_tiff_size_switch(BitOrder::Msb, 8).build();
    let mut written = 0;
    // Once the output is full, decoding goes on into this byte, to find out whether the stream holds more.
    let mut spare = [0];
    loop {
        let is_full = written == output.len();
        let step = decoder.decode_bytes(input, if is_full { &mut spare } else { &mut output[written..] });
        if is_full && step.consumed_out > 0 {
            bail!(Corrupt, "its LZW stream holds more than the {written} bytes expected");
        }
        input = &input[step.consumed_in..];
        written += step.consumed_out;
        match step.status.map_err(|_| error!(Corrupt, "its LZW stream is corrupt"))? {
            LzwStatus::Ok => {}
            // Some writers leave out the code that ends a stream.
            LzwStatus::Done | LzwStatus::NoProgress => return Ok(written),
        }
    }
}

/// Turns the `differences` of a chunk of this stored `shape` into its numbers, in this machine's byte order.
///
/// `output` is as long as `differences`, and aligned for the numbers.
pub fn undo_predictor(isa: Isa, predictor: &Predictor, shape: &[usize], differences: &[u8], output: &mut [u8]) {
    let &Predictor { kind, axis, distance, size } = predictor;
    let bands: usize = shape[axis + 1..].iter().product();
    let row_numbers = shape[axis] * bands;
    let stride = distance * bands;
    match kind {
        PredictorKind::Horizontal { swapped: true } if size > 1 => cast::swap(size)(isa, differences, output),
        _ => output.copy_from_slice(differences),
    }
    let mut planes = Vec::new();
    for row in output.chunks_exact_mut(row_numbers * size) {
        match (kind, size) {
            (PredictorKind::FloatingPoint, _) => {
                accumulate::<u8>(row, stride);
                row.clone_into(&mut planes);
                for (significance, plane) in planes.chunks_exact(row_numbers).rev().enumerate() {
                    let byte = if cfg!(target_endian = "little") { significance } else { size - 1 - significance };
                    row.chunks_exact_mut(size).zip(plane).for_each(|(number, &value)| number[byte] = value);
                }
            }
            (PredictorKind::Horizontal { .. }, 1) => accumulate::<u8>(row, stride),
            (PredictorKind::Horizontal { .. }, 2) => accumulate::<u16>(row, stride),
            (PredictorKind::Horizontal { .. }, 4) => accumulate::<u32>(row, stride),
            (PredictorKind::Horizontal { .. }, _) => accumulate::<u64>(row, stride),
        }
    }
}

/// Adds to each number of `row` the finished number that lies `stride` places before it.
fn accumulate<T: Pod>(row: &mut [u8], stride: usize)
where
    Wrapping<T>: Add<Output = Wrapping<T>>,
{
    let numbers: &mut [Wrapping<T>] = cast_slice_mut(row);
    // One band at a time keeps the running sum in a register.
    for band in 0..stride.min(numbers.len()) {
        let mut sum = Wrapping(T::zeroed());
        for number in numbers[band..].iter_mut().step_by(stride) {
            sum = sum + *number;
            *number = sum;
        }
    }
}
