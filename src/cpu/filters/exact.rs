//! The arithmetic of the `scale_offset` and `cast_value` codecs. Unlike NumPy's, it fails where a type cannot hold a
//! result.

use crate::{
    DataType,
    cpu::{Isa, convert::convert},
    error::{Error, Result, error},
    memory::Buffer,
    plan::Conversion,
    zarr::{
        filter::{OutOfRange, Rounding, ValueCast},
        number::{self, Number, Scalar},
    },
};

/// Replaces each integer by `integer / scale + offset`.
pub fn unscale_integers(dtype: DataType, values: &mut [u8], scale: Number, offset: Number) -> Result<()> {
    for value in values.chunks_exact_mut(dtype.size()) {
        let stored = Number::read(dtype, value);
        let unscaled = || {
            let quotient = stored.integer()? / scale.integer()?;
            (quotient * scale.integer()? == stored.integer()?).then_some(())?;
            Number::Integer(quotient + offset.integer()?).to_scalar(dtype)
        };
        value.copy_from_slice(&unscaled().ok_or_else(|| misfit("scale_offset", stored, dtype))?[..dtype.size()]);
    }
    Ok(())
}

/// Computes `(value - offset) * scale`, rounding each step to `dtype`.
pub fn scale(dtype: DataType, value: Number, scale: Number, offset: Number) -> Result<Scalar> {
    let scaled = || {
        if dtype.is_integer() {
            return Number::Integer((value.integer()? - offset.integer()?).checked_mul(scale.integer()?)?)
                .to_scalar(dtype);
        }
        let shifted = Number::Float(value.float() - offset.float()).to_scalar(dtype)?;
        Number::Float(Number::read(dtype, &shifted).float() * scale.float()).to_scalar(dtype)
    };
    scaled().ok_or_else(|| misfit("scale_offset", value, dtype))
}

/// Casts numbers by the `rules` of one direction of the `cast_value` codec.
pub fn cast(isa: Isa, rules: &ValueCast, from: DataType, to: DataType, input: &[u8]) -> Result<Buffer> {
    let mut output = convert(isa, &Conversion::cast(from, to), input)?;
    let is_lossless = to.is_float() && from.size() < to.size();
    if is_lossless && rules.map.is_empty() {
        return Ok(output);
    }
    for (source, target) in input.chunks_exact(from.size()).zip(output.chunks_exact_mut(to.size())) {
        let number = Number::read(from, source);
        let result = match rules.map.iter().find(|(key, _)| key.is_same(number)) {
            Some((_, mapped)) => *mapped,
            None if is_lossless => continue,
            None => cast_one(rules, number, to).ok_or_else(|| misfit("cast_value", number, to))?,
        };
        target.copy_from_slice(&result[..to.size()]);
    }
    Ok(output)
}

fn cast_one(rules: &ValueCast, number: Number, to: DataType) -> Option<Scalar> {
    if to.is_float() {
        // A cast to a float rounds only values that encoding has clamped or wrapped. Only rounding to the nearest is
        // implemented, so an inexact result in another mode is an error.
        let is_exact = |nearest: &Scalar| Number::read(to, nearest).is_same(number);
        return number.to_scalar(to).filter(|nearest| rules.rounding == Rounding::NearestEven || is_exact(nearest));
    }
    let whole = match (number, rules.rounding) {
        (Number::Integer(_), _) => number,
        (Number::Float(float), Rounding::NearestEven) => Number::Float(float.round_ties_even()),
        (Number::Float(float), Rounding::TowardsZero) => Number::Float(float.trunc()),
        (Number::Float(float), Rounding::TowardsPositive) => Number::Float(float.ceil()),
        (Number::Float(float), Rounding::TowardsNegative) => Number::Float(float.floor()),
        (Number::Float(float), Rounding::NearestAway) => Number::Float(float.round()),
    };
    let range = number::range(to);
    let integer = match rules.out_of_range {
        _ if whole.float().is_nan() => return None,
        OutOfRange::Error => whole.integer()?,
        OutOfRange::Clamp => whole.integer().unwrap_or(whole.float() as i128).clamp(*range.start(), *range.end()),
        OutOfRange::Wrap => number::wrap(to, whole.integer()?),
    };
    Number::Integer(integer).to_scalar(to)
}

fn misfit(codec: &str, number: Number, dtype: DataType) -> Error {
    error!(Corrupt, "the codec {codec:?} cannot make a {dtype} of {}", number.float())
}
