//! Holds single numbers of any real data type exactly, for fill values and the options of filters.

use std::ops::RangeInclusive;

use bytemuck::pod_read_unaligned;
use half::{bf16, f16};

use crate::DataType;

/// One element in this machine's byte order, padded with zeros.
pub type Scalar = [u8; 16];

/// Pads the bytes of one element to a [`Scalar`].
pub fn scalar(bytes: &[u8]) -> Scalar {
    let mut scalar = Scalar::default();
    scalar[..bytes.len()].copy_from_slice(bytes);
    scalar
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    /// Reads the first real number of `bytes`, which begin with an element of `dtype`.
    #[inline]
    pub fn read(dtype: DataType, bytes: &[u8]) -> Self {
        let dtype = dtype.component();
        let bytes = &bytes[..dtype.size()];
        match dtype {
            DataType::Float16 => Self::Float(pod_read_unaligned::<f16>(bytes).into()),
            DataType::BFloat16 => Self::Float(pod_read_unaligned::<bf16>(bytes).into()),
            DataType::Float32 => Self::Float(pod_read_unaligned::<f32>(bytes).into()),
            DataType::Float64 => Self::Float(pod_read_unaligned(bytes)),
            _ => Self::Integer(wrap(
                dtype,
                match *bytes {
                    [byte] => byte.into(),
                    [_, _] => pod_read_unaligned::<u16>(bytes).into(),
                    [_, _, _, _] => pod_read_unaligned::<u32>(bytes).into(),
                    _ => pod_read_unaligned::<u64>(bytes).into(),
                },
            )),
        }
    }

    /// The nearest `f64`.
    pub fn float(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    /// The number as an integer, if it is whole.
    pub fn integer(self) -> Option<i128> {
        match self {
            Self::Integer(integer) => Some(integer),
            Self::Float(float) => (float.fract() == 0.0 && float.abs() < i128::MAX as f64).then_some(float as i128),
        }
    }

    /// Whether the two numbers are equal. Any two NaNs count as equal.
    pub fn is_same(self, other: Self) -> bool {
        match (self, other) {
            (Self::Float(a), Self::Float(b)) => a == b || (a.is_nan() && b.is_nan()),
            _ => self.integer() == other.integer(),
        }
    }

    /// Converts the number to a real `dtype`, with rounding if that is a float. It returns `None` if the number is out
    /// of range, or has a fraction and `dtype` is an integer.
    #[inline]
    pub fn to_scalar(self, dtype: DataType) -> Option<Scalar> {
        let integer = || self.integer().filter(|integer| range(dtype).contains(integer));
        let stored = match (dtype, self) {
            (DataType::Float16, _) => scalar(&f16::from_f64_const(self.float()).to_ne_bytes()),
            (DataType::BFloat16, _) => scalar(&bf16::from_f64(self.float()).to_ne_bytes()),
            (DataType::Float32, Self::Integer(integer)) => scalar(&(integer as f32).to_ne_bytes()),
            (DataType::Float32, Self::Float(float)) => scalar(&(float as f32).to_ne_bytes()),
            (DataType::Float64, _) => scalar(&self.float().to_ne_bytes()),
            _ if cfg!(target_endian = "little") => scalar(&integer()?.to_le_bytes()[..dtype.size()]),
            _ => scalar(&integer()?.to_be_bytes()[16 - dtype.size()..]),
        };
        (Self::read(dtype, &stored).float().is_finite() == self.float().is_finite()).then_some(stored)
    }
}

/// Returns the range of an integer type.
pub fn range(dtype: DataType) -> RangeInclusive<i128> {
    let count = 1i128 << (8 * dtype.size());
    if dtype.is_signed() { -count / 2..=count / 2 - 1 } else { 0..=count - 1 }
}

/// Wraps `integer` into the range of an integer type, by keeping its low bits.
pub fn wrap(dtype: DataType, integer: i128) -> i128 {
    let spare = 128 - 8 * dtype.size();
    if dtype.is_signed() { integer << spare >> spare } else { ((integer as u128) << spare >> spare) as i128 }
}
