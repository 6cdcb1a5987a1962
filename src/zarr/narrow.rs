//! Stored types that no tensor has, such as `int4` and `float8_e5m2`. Each is read as the nearest wider type, which
//! holds all of its values exactly.

use bytemuck::pod_read_unaligned;
use half::{bf16, f16};

use crate::DataType;

/// The bit patterns of a small float that stand for infinities and NaN.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Specials {
    /// As in IEEE 754: the top exponent holds the infinities and NaN.
    Ieee,
    /// The pattern with all ones after the sign is NaN.
    AllOnes,
    /// Negative zero is NaN.
    NegativeZero,
    None,
}

/// A narrow type of real numbers. Each number is in the low bits of its one or two bytes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Narrow {
    Signed {
        bits: u32,
    },
    Unsigned {
        bits: u32,
    },
    Float {
        exponent: u32,
        mantissa: u32,
        bias: i32,
        specials: Specials,
    },
    /// `float8_e8m0fnu`.
    PowerOfTwo,
    Float16,
    BFloat16,
}

impl Narrow {
    /// Returns the narrow type of this name, and the type that it is read as.
    pub fn from_name(name: &str) -> Option<(Self, DataType)> {
        let float = |exponent, mantissa, bias, specials| Self::Float { exponent, mantissa, bias, specials };
        let real = name.strip_prefix("complex_");
        let narrow = match real.unwrap_or(name) {
            "int2" => return Some((Self::Signed { bits: 2 }, DataType::Int8)),
            "int4" => return Some((Self::Signed { bits: 4 }, DataType::Int8)),
            "uint2" => return Some((Self::Unsigned { bits: 2 }, DataType::UInt8)),
            "uint4" => return Some((Self::Unsigned { bits: 4 }, DataType::UInt8)),
            "float4_e2m1fn" => float(2, 1, 1, Specials::None),
            "float6_e2m3fn" => float(2, 3, 1, Specials::None),
            "float6_e3m2fn" => float(3, 2, 3, Specials::None),
            "float8_e3m4" => float(3, 4, 3, Specials::Ieee),
            "float8_e4m3" => float(4, 3, 7, Specials::Ieee),
            "float8_e4m3fn" => float(4, 3, 7, Specials::AllOnes),
            "float8_e4m3fnuz" => float(4, 3, 8, Specials::NegativeZero),
            "float8_e4m3b11fnuz" => float(4, 3, 11, Specials::NegativeZero),
            "float8_e5m2" => float(5, 2, 15, Specials::Ieee),
            "float8_e5m2fnuz" => float(5, 2, 16, Specials::NegativeZero),
            "float8_e8m0fnu" => Self::PowerOfTwo,
            "float16" if real.is_some() => Self::Float16,
            "bfloat16" if real.is_some() => Self::BFloat16,
            _ => return None,
        };
        Some((narrow, if real.is_some() { DataType::Complex64 } else { DataType::Float32 }))
    }

    /// The stored size of one real number, in bytes.
    pub fn size(self) -> usize {
        if matches!(self, Self::Float16 | Self::BFloat16) { 2 } else { 1 }
    }

    /// Converts stored numbers to the wider type.
    pub fn widen(self, stored: &[u8]) -> Vec<u8> {
        let halves = stored.as_chunks().0.iter().copied();
        match self {
            Self::Signed { bits } => {
                stored.iter().map(|&byte| ((byte << (8 - bits)) as i8 >> (8 - bits)) as u8).collect()
            }
            Self::Unsigned { bits } => stored.iter().map(|&byte| byte & ((1 << bits) - 1)).collect(),
            Self::Float16 => halves.flat_map(|half| f16::from_ne_bytes(half).to_f32().to_ne_bytes()).collect(),
            Self::BFloat16 => halves.flat_map(|half| bf16::from_ne_bytes(half).to_f32().to_ne_bytes()).collect(),
            Self::Float { .. } | Self::PowerOfTwo => {
                let table: [f32; 256] = std::array::from_fn(|byte| self.float(byte as u32));
                stored.iter().flat_map(|&byte| table[usize::from(byte)].to_ne_bytes()).collect()
            }
        }
    }

    /// Converts one number of the wider type to the nearest stored value, or returns `None` if it is out of range.
    pub fn narrow(self, wide: &[u8]) -> Option<Vec<u8>> {
        let bits = match self {
            Self::Signed { bits } | Self::Unsigned { bits } => {
                return Some(vec![wide[0] & ((1 << bits) - 1)]).filter(|stored| self.widen(stored) == wide);
            }
            Self::Float16 => return Some(f16::from_f32(pod_read_unaligned(wide)).to_ne_bytes().into()),
            Self::BFloat16 => return Some(bf16::from_f32(pod_read_unaligned(wide)).to_ne_bytes().into()),
            Self::Float { exponent, mantissa, .. } => 1 + exponent + mantissa,
            Self::PowerOfTwo => 8,
        };
        let wanted: f32 = pod_read_unaligned(wide);
        let held = (0..1 << bits).map(|pattern| (pattern, self.float(pattern)));
        let same =
            held.clone().find(|(_, value)| value.to_bits() == wanted.to_bits() || (value.is_nan() && wanted.is_nan()));
        let finite = held.filter(|(_, value)| value.is_finite());
        let is_in_range = finite.clone().any(|(_, value)| value >= wanted.abs());
        // A tie goes to the pattern with an even last bit.
        let distance =
            |&(pattern, value): &(u32, f32)| ((f64::from(value) - f64::from(wanted)).abs().to_bits(), pattern & 1);
        same.or_else(|| finite.min_by_key(distance).filter(|_| is_in_range)).map(|(pattern, _)| vec![pattern as u8])
    }

    fn float(self, bits: u32) -> f32 {
        let Self::Float { exponent, mantissa, bias, specials } = self else {
            return if bits == 255 { f32::NAN } else { 2f64.powi(bits as i32 - 127) as f32 };
        };
        let top = (1 << exponent) - 1;
        let full = (1 << mantissa) - 1;
        let negative = bits >> (exponent + mantissa) & 1 == 1;
        let power = bits >> mantissa & top;
        let fraction = bits & full;
        let size = match specials {
            Specials::Ieee if power == top && fraction == 0 => f32::INFINITY,
            Specials::Ieee if power == top => f32::NAN,
            Specials::AllOnes if power == top && fraction == full => f32::NAN,
            Specials::NegativeZero if negative && power == 0 && fraction == 0 => f32::NAN,
            _ if power == 0 => fraction as f32 * 2f32.powi(1 - bias - mantissa as i32),
            _ => (fraction + full + 1) as f32 * 2f32.powi(power as i32 - bias - mantissa as i32),
        };
        if negative { -size } else { size }
    }
}
