//! `cvt`: conversions among integers and the four float formats, each with one exact rounding.

use super::float::single_bits;
use super::opcode::{Class, Opcode, Type};
use super::{Compute, each_lane};

const HALF: Type = Type { class: Class::Float, bits: 16 };
const BRAIN: Type = Type { class: Class::BrainFloat, bits: 16 };
const SINGLE: Type = Type { class: Class::Float, bits: 32 };
const DOUBLE: Type = Type { class: Class::Float, bits: 64 };

#[derive(Clone, Copy, PartialEq, Eq)]
enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

fn take_rounding(opcode: &mut Opcode, names: [&str; 4]) -> Option<Rounding> {
    let name = opcode.take_any(&names)?;
    let index = names.iter().position(|known| *known == name)?;
    Some([Rounding::Nearest, Rounding::Zero, Rounding::Down, Rounding::Up][index])
}

fn fraction_bits(ty: Type) -> u32 {
    match ty {
        HALF => 10,
        BRAIN => 7,
        SINGLE => 23,
        _ => 52,
    }
}

/// The value of a float of any format, which an `f64` holds exactly.
#[inline]
pub fn widen(ty: Type, value: u64) -> f64 {
    match ty {
        DOUBLE => f64::from_bits(value),
        SINGLE => f32::from_bits(value as u32).into(),
        BRAIN => f32::from_bits((value as u32) << 16).into(),
        _ => {
            let fraction = (value & 0x3ff) as f64;
            let magnitude = match value >> 10 & 0x1f {
                0 => fraction / f64::from(1 << 24),
                31 if fraction == 0.0 => f64::INFINITY,
                31 => f64::NAN,
                exponent => (1024.0 + fraction) * f64::from(1 << exponent) / f64::from(1 << 25),
            };
            if value & 0x8000 != 0 { -magnitude } else { magnitude }
        }
    }
}

/// Rounds ±`mantissa` × 2^`exponent` to a format.
fn round(to: Type, rounding: Rounding, negative: bool, mantissa: u64, exponent: i32) -> u64 {
    let sign = u64::from(negative) << (to.bits - 1);
    let Some(top) = mantissa.checked_ilog2() else { return sign };
    let fraction_bits = fraction_bits(to);
    let exponent_bits = to.bits - 1 - fraction_bits;
    let least_exponent = 2 - (1 << (exponent_bits - 1));
    let new_exponent = (exponent + top as i32).max(least_exponent);
    let away = rounding == if negative { Rounding::Down } else { Rounding::Up };

    // The result's mantissa is the upper half of `scaled`, and what is rounded off is the lower half.
    let dropped = new_exponent - fraction_bits as i32 - exponent;
    let scaled = if dropped > 64 { 1 } else { u128::from(mantissa) << (64 - dropped) };
    let kept = scaled >> 64;
    let rest = scaled as u64;
    let raise = match rounding {
        Rounding::Nearest => rest > 1 << 63 || rest == 1 << 63 && kept & 1 == 1,
        _ => away && rest != 0,
    };

    // The mantissa's leading one, and any carry out of it, add to the exponent field.
    let magnitude = (((new_exponent - least_exponent) as u128) << fraction_bits) + kept + u128::from(raise);
    let infinity = ((1 << exponent_bits) - 1) << fraction_bits;
    let limit = if away || rounding == Rounding::Nearest { infinity } else { infinity - 1 };
    sign | magnitude.min(limit) as u64
}

fn narrow(to: Type, rounding: Rounding, value: f64) -> u64 {
    match to {
        DOUBLE => value.to_bits(),
        SINGLE if rounding == Rounding::Nearest || !value.is_finite() => single_bits(value as f32),
        _ if value.is_nan() => 0x7fff,
        _ if value.is_infinite() => round(to, Rounding::Nearest, value < 0.0, 1, 1024),
        _ => {
            let field = (value.to_bits() >> 52 & 0x7ff) as i32;
            let fraction = value.to_bits() & ((1 << 52) - 1);
            let mantissa = fraction | u64::from(field != 0) << 52;
            round(to, rounding, value.is_sign_negative(), mantissa, field.max(1) - 1075)
        }
    }
}

fn to_whole(rounding: Rounding, value: f64) -> f64 {
    match rounding {
        Rounding::Nearest => value.round_ties_even(),
        Rounding::Zero => value.trunc(),
        Rounding::Down => value.floor(),
        Rounding::Up => value.ceil(),
    }
}

pub fn decode(opcode: &mut Opcode) -> Option<Compute> {
    let rounding = take_rounding(opcode, ["rn", "rz", "rm", "rp"]);
    if let Some(pair) = opcode.take_any(&["f16x2", "bf16x2"]) {
        let to = if pair == "f16x2" { HALF } else { BRAIN };
        let from = opcode.take_type()?;
        let rounding = rounding?;
        let half = move |value| narrow(to, rounding, widen(from, value));
        return Some(each_lane(move |high, low, _, _| half(high) << 16 | half(low)));
    }
    let whole = take_rounding(opcode, ["rni", "rzi", "rmi", "rpi"]);
    let to = opcode.take_type()?;
    let from = opcode.take_type()?;
    Some(match (to.is_float(), from.is_float()) {
        (false, false) if opcode.take("sat") => each_lane(move |a, _, _, _| to.saturate(from.integer(a))),
        (false, false) => each_lane(move |a, _, _, _| to.extend(from.extend(a))),
        (false, true) => {
            // The conversion saturates with or without this modifier.
            opcode.take("sat");
            let whole = whole?;
            let of_nan = if from.bits == 64 || to.bits == 64 { to.extend(1 << (to.bits - 1)) } else { 0 };
            each_lane(move |a, _, _, _| match widen(from, a) {
                value if value.is_nan() => of_nan,
                value => to.saturate(to_whole(whole, value) as i128),
            })
        }
        (true, false) => {
            let rounding = rounding?;
            each_lane(move |a, _, _, _| {
                let value = from.integer(a);
                round(to, rounding, value < 0, value.unsigned_abs() as u64, 0)
            })
        }
        (true, true) => {
            let rounding = rounding.unwrap_or(Rounding::Nearest);
            each_lane(move |a, _, _, _| {
                let value = widen(from, a);
                narrow(to, rounding, whole.map_or(value, |whole| to_whole(whole, value)))
            })
        }
    })
}
