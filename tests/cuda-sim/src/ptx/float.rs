//! Floating-point arithmetic in `f32` and `f64`, rounded to nearest, and comparisons in every format.

use std::cmp::Ordering;

use super::convert::widen;
use super::opcode::{Opcode, Type};
use super::{Compute, each_lane};

/// A GPU does not carry an `f32` NaN's payload through arithmetic.
pub fn single_bits(value: f32) -> u64 {
    if value.is_nan() { 0x7fff_ffff } else { value.to_bits().into() }
}

macro_rules! arithmetic {
    ($type:expr, |$a:pat_param, $b:pat_param, $c:pat_param| $body:expr) => {
        match $type.bits {
            32 => each_lane(|a, b, c, _| {
                let $a = f32::from_bits(a as u32);
                let $b = f32::from_bits(b as u32);
                let $c = f32::from_bits(c as u32);
                single_bits($body)
            }),
            64 => each_lane(|a, b, c, _| {
                let $a = f64::from_bits(a);
                let $b = f64::from_bits(b);
                let $c = f64::from_bits(c);
                f64::to_bits($body)
            }),
            _ => return None,
        }
    };
}

pub fn decode(opcode: &mut Opcode, ty: Type) -> Option<Compute> {
    let sign = 1 << (ty.bits - 1);
    let rounded = opcode.take("rn");
    Some(match opcode.name {
        "add" => arithmetic!(ty, |a, b, _| a + b),
        "sub" => arithmetic!(ty, |a, b, _| a - b),
        // Without `.rn`, ptxas may fuse a multiplication with an addition, so its result is not defined to the bit.
        "mul" if rounded => arithmetic!(ty, |a, b, _| a * b),
        "div" if rounded => arithmetic!(ty, |a, b, _| a / b),
        "fma" | "mad" if rounded => arithmetic!(ty, |a, b, c| a.mul_add(b, c)),
        "rcp" if rounded => arithmetic!(ty, |a, _, _| a.recip()),
        "sqrt" if rounded => arithmetic!(ty, |a, _, _| a.sqrt()),
        "min" => arithmetic!(ty, |a, b, _| if a == b && b.is_sign_negative() {
            b
        } else if a == b {
            a
        } else {
            a.min(b)
        }),
        "max" => arithmetic!(ty, |a, b, _| if a == b && b.is_sign_positive() {
            b
        } else if a == b {
            a
        } else {
            a.max(b)
        }),
        "abs" => each_lane(move |a, _, _, _| a & !sign),
        "neg" => each_lane(move |a, _, _, _| a ^ sign),
        "copysign" => each_lane(move |a, b, _, _| a & sign | b & !sign),
        "testp" => {
            let test: fn(f64) -> bool = match opcode.take_any(&["finite", "infinite", "number", "notanumber"])? {
                "finite" => f64::is_finite,
                "infinite" => f64::is_infinite,
                "number" => |value| !value.is_nan(),
                _ => f64::is_nan,
            };
            each_lane(move |a, _, _, _| test(widen(ty, a)).into())
        }
        "setp" => compare(opcode, ty)?,
        _ => return None,
    })
}

fn compare(opcode: &mut Opcode, ty: Type) -> Option<Compute> {
    let names = ["eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan"];
    let name = opcode.take_any(&names)?;
    let unordered = name == "nan" || name.ends_with('u');
    let [less, equal, greater] = match &name[..2] {
        "eq" => [false, true, false],
        "ne" => [true, false, true],
        "lt" => [true, false, false],
        "le" => [true, true, false],
        "gt" => [false, false, true],
        "ge" => [false, true, true],
        _ => [name == "num"; 3],
    };
    Some(each_lane(move |a, b, _, _| {
        u64::from(match widen(ty, a).partial_cmp(&widen(ty, b)) {
            Some(Ordering::Less) => less,
            Some(Ordering::Equal) => equal,
            Some(Ordering::Greater) => greater,
            None => unordered,
        })
    }))
}
