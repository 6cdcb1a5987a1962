//! Undoes the filters that turn numbers into other numbers. numcodecs' filters follow NumPy's arithmetic bit for bit.

mod exact;

use std::ops::{Add, Div};

use bytemuck::{Pod, cast_slice_mut};
use half::{bf16, f16};

use super::{Isa, convert::convert};
use crate::{
    DataType,
    error::{Result, bail},
    memory::Buffer,
    plan::Conversion,
    zarr::{
        filter::{Filter, FilterKind},
        number::Number,
    },
};

/// Returns the size that the filter encodes `decoded` bytes to.
pub fn encoded_bytes(filter: &Filter, decoded: u64) -> u64 {
    match filter.kind {
        FilterKind::PackBits => 1 + decoded.div_ceil(8),
        _ => (decoded / filter.decoded.0.size() as u64).saturating_mul(filter.encoded.0.size() as u64),
    }
}

/// Encodes the fill value `fill` with a v3 filter, for a shard that follows the filter in the chain.
pub fn encoded_fill(isa: Isa, filter: &Filter, fill: &[u8]) -> Result<Vec<u8>> {
    let Filter { kind, decoded: (decoded, _), encoded: (encoded, _) } = filter;
    Ok(match kind {
        FilterKind::ScaleOffset { scale, offset } => {
            exact::scale(*decoded, Number::read(*decoded, fill), *scale, *offset)?[..encoded.size()].to_vec()
        }
        FilterKind::CastValue { encode, .. } => exact::cast(isa, encode, *decoded, *encoded, fill)?.to_vec(),
        // zarr-python hands the fill value on unchanged, and leaves out the inner chunks that equal it once encoded.
        _ => convert(isa, &Conversion::cast(*decoded, *encoded), fill)?.to_vec(),
    })
}

/// Undoes a v2 filter, whose input and output are bytes in the order that its types name.
pub fn decode_bytes(isa: Isa, filter: &Filter, input: &[u8], most: u64) -> Result<Buffer> {
    let swap = |(dtype, foreign): (DataType, bool), bytes: &[u8]| {
        foreign.then(|| convert(isa, &Conversion { swap: true, ..Conversion::cast(dtype, dtype) }, bytes)).transpose()
    };
    let values = decode(isa, filter, swap(filter.encoded, input)?.as_deref().unwrap_or(input), most)?;
    Ok(swap(filter.decoded, &values)?.unwrap_or(values))
}

/// Undoes a filter on numbers in this machine's byte order. It fails if the result would be larger than `most` bytes.
pub fn decode(isa: Isa, filter: &Filter, input: &[u8], most: u64) -> Result<Buffer> {
    if input.len() as u64 > encoded_bytes(filter, most) {
        bail!(Corrupt, "its filters widen it to more than {most} bytes");
    }
    let &Filter { ref kind, decoded: (decoded, _), encoded: (encoded, _) } = filter;
    let compute = match kind {
        FilterKind::PackBits => return unpack_bits(input),
        FilterKind::CastValue { decode, .. } => return exact::cast(isa, decode, encoded, decoded, input),
        FilterKind::Cast | FilterKind::ScaleOffset { .. } => decoded,
        FilterKind::Delta => summed_in(encoded, decoded),
        // Dividing gives NumPy's float64, unless the values are floats already.
        FilterKind::FixedScaleOffset { .. } if encoded.is_float() => encoded,
        FilterKind::FixedScaleOffset { .. } => DataType::Float64,
    };
    let mut values = convert(isa, &Conversion::cast(encoded, compute), input)?;
    match *kind {
        FilterKind::Delta => accumulate(compute, &mut values)?,
        FilterKind::FixedScaleOffset { scale, offset } => unscale(compute, &mut values, scale, offset),
        FilterKind::ScaleOffset { scale, offset } if compute.is_float() => {
            unscale(compute, &mut values, scale.float(), offset.float())
        }
        FilterKind::ScaleOffset { scale, offset } => exact::unscale_integers(compute, &mut values, scale, offset)?,
        _ => {}
    }
    if compute == decoded { Ok(values) } else { convert(isa, &Conversion::cast(compute, decoded), &values) }
}

/// Replaces each float by `float / scale + offset`, with every step in its own type.
fn unscale(dtype: DataType, values: &mut [u8], scale: f64, offset: f64) {
    fn typed<T: Pod + Div<Output = T> + Add<Output = T>>(values: &mut [u8], [scale, offset]: [T; 2]) {
        update(values, |value: T| value / scale + offset);
    }
    let factors = [scale, offset];
    match dtype {
        DataType::Float16 => typed(values, factors.map(f16::from_f64_const)),
        DataType::BFloat16 => typed(values, factors.map(bf16::from_f64)),
        DataType::Float32 => typed(values, factors.map(|factor| factor as f32)),
        _ => typed(values, factors),
    }
}

/// Returns the type in which `numpy.cumsum` adds up the differences, which must hold both them and the sums.
fn summed_in(differences: DataType, sums: DataType) -> DataType {
    let is_inexact = |dtype: DataType| dtype.is_float() || dtype.is_complex();
    let float_size =
        |dtype: DataType| if is_inexact(dtype) { dtype.component().size() } else { (2 * dtype.size()).min(8) };
    let size = float_size(differences).max(float_size(sums));
    let inexact = match (differences, sums) {
        (_, DataType::Bool) => return differences,
        _ if differences.is_complex() || sums.is_complex() => DataType::from_kind('c', 2 * size),
        _ if differences.is_float() || sums.is_float() => DataType::from_kind('f', size),
        // Integers wrap to the same sums in any wider type.
        _ => None,
    };
    inexact.filter(|_| differences != sums).unwrap_or(sums)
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

/// Undoes numcodecs' `packbits`. The first byte says how many bits pad the last byte, and the bits follow, the highest
/// of each byte first.
fn unpack_bits(input: &[u8]) -> Result<Buffer> {
    let count = input.split_first().and_then(|(&padding, bytes)| (8 * bytes.len()).checked_sub(padding.into()));
    let Some(count) = count else { bail!(Corrupt, "it is too short for its packed bits") };
    let mut values = Buffer::new(count)?;
    values.iter_mut().enumerate().for_each(|(index, value)| *value = input[1 + index / 8] >> (7 - index % 8) & 1);
    Ok(values)
}
