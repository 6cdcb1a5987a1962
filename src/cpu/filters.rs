//! The [numcodecs filters](https://numcodecs.readthedocs.io/en/stable/filter/index.html), with NumPy's arithmetic.

use bytemuck::{Pod, cast_slice_mut};
use half::f16;

use super::{Isa, convert::convert};
use crate::{
    DataType,
    error::{Result, bail},
    memory::Buffer,
    plan::Conversion,
    zarr::codec::{Filter, FilterKind},
};

/// Bytes that `decoded` bytes are after the filter.
pub fn encoded_bytes(filter: &Filter, decoded: u64) -> u64 {
    match filter.kind {
        FilterKind::PackBits => 1 + decoded.div_ceil(8),
        _ => (decoded / filter.decoded.0.size() as u64).saturating_mul(filter.encoded.0.size() as u64),
    }
}

/// Undoes a filter, unless that gives more than `most` bytes.
pub fn decode(isa: Isa, filter: &Filter, input: &[u8], most: u64) -> Result<Buffer> {
    if input.len() as u64 > encoded_bytes(filter, most) {
        bail!(Corrupt, "its filters widen it to more than {most} bytes");
    }
    let Filter { kind, decoded: (decoded, foreign), encoded: (encoded, swap) } = *filter;
    let load = |to| convert(isa, &Conversion { swap, ..Conversion::cast(encoded, to) }, input);
    let values = match kind {
        FilterKind::PackBits => return unpack_bits(input),
        FilterKind::Cast => load(decoded)?,
        FilterKind::Delta => {
            let mut values = load(decoded)?;
            accumulate(decoded, &mut values)?;
            values
        }
        FilterKind::FixedScaleOffset { scale, offset } => {
            // Dividing gives NumPy's float64, unless the values are floats already.
            let compute = if encoded.is_float() { encoded } else { DataType::Float64 };
            let mut values = load(compute)?;
            match compute {
                DataType::Float64 => update(&mut values, |value: f64| value / scale + offset),
                DataType::Float32 => update(&mut values, |value: f32| value / scale as f32 + offset as f32),
                _ => update(&mut values, |value: f16| value / f16::from_f64(scale) + f16::from_f64(offset)),
            }
            convert(isa, &Conversion::cast(compute, decoded), &values)?
        }
    };
    if foreign {
        convert(isa, &Conversion { swap: true, ..Conversion::cast(decoded, decoded) }, &values)
    } else {
        Ok(values)
    }
}

fn update<T: Pod>(values: &mut [u8], mut change: impl FnMut(T) -> T) {
    cast_slice_mut(values).iter_mut().for_each(|value| *value = change(*value));
}

/// Replaces each value by the sum up to it.
fn accumulate(dtype: DataType, values: &mut [u8]) -> Result<()> {
    fn sums<T: Pod>(values: &mut [u8], add: impl Fn(T, T) -> T) {
        let mut sum = None;
        update(values, |value| *sum.insert(sum.map_or(value, |sum| add(sum, value))));
    }
    match dtype.component() {
        _ if dtype == DataType::Complex64 => sums(values, |a: [f32; 2], b| [a[0] + b[0], a[1] + b[1]]),
        _ if dtype == DataType::Complex128 => sums(values, |a: [f64; 2], b| [a[0] + b[0], a[1] + b[1]]),
        DataType::Bool => sums(values, |a: u8, b| a | b),
        DataType::Int8 | DataType::UInt8 => sums(values, u8::wrapping_add),
        DataType::Int16 | DataType::UInt16 => sums(values, u16::wrapping_add),
        DataType::Int32 | DataType::UInt32 => sums(values, u32::wrapping_add),
        DataType::Int64 | DataType::UInt64 => sums(values, u64::wrapping_add),
        DataType::Float16 => sums(values, |a: f16, b| a + b),
        DataType::Float32 => sums(values, |a: f32, b| a + b),
        DataType::Float64 => sums(values, |a: f64, b| a + b),
        _ => bail!(Unsupported, "the delta filter cannot be read for {dtype}"),
    }
    Ok(())
}

/// The first byte says how many bits pad the last. The bits follow, the highest of each byte first.
fn unpack_bits(input: &[u8]) -> Result<Buffer> {
    let count = input.split_first().and_then(|(&padding, bytes)| (8 * bytes.len()).checked_sub(padding.into()));
    let Some(count) = count else { bail!(Corrupt, "it is too short for its packed bits") };
    let mut values = Buffer::new(count)?;
    values.iter_mut().enumerate().for_each(|(index, value)| *value = input[1 + index / 8] >> (7 - index % 8) & 1);
    Ok(values)
}
