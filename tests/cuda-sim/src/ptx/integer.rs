//! Integer, bit and predicate arithmetic.

use super::opcode::{Class, Opcode, Type};
use super::{Compute, each_lane};

/// Evaluates `$body` with `$T` as the Rust integer for a PTX type.
macro_rules! with_integer {
    ($type:expr, $T:ident => $body:expr) => {
        with_integer!($type, $T => $body; (16, false) u16, (16, true) i16, (32, false) u32, (32, true) i32,
            (64, false) u64, (64, true) i64)
    };
    ($type:expr, $T:ident => $body:expr; $($key:tt $rust:ty),*) => {
        match ($type.bits, $type.is_signed()) {
            $($key => {
                type $T = $rust;
                $body
            })*
            _ => return None,
        }
    };
}

/// Evaluates to a [`Compute`] over the sources, each read as `$T`.
macro_rules! typed {
    ($type:expr, $T:ident, |$a:ident, $b:ident| $body:expr) => {
        with_integer!($type, $T => each_lane(|a, b, _, _| {
            let $a = a as $T;
            let $b = b as $T;
            ($body) as u64
        }))
    };
}

/// An instruction whose result is the same for every type, since the bits above a value's width mean nothing.
fn untyped(name: &str) -> Option<Compute> {
    Some(match name {
        "add" => each_lane(|a, b, _, _| a.wrapping_add(b)),
        "sub" => each_lane(|a, b, _, _| a.wrapping_sub(b)),
        "neg" => each_lane(|a, _, _, _| a.wrapping_neg()),
        "and" => each_lane(|a, b, _, _| a & b),
        "or" => each_lane(|a, b, _, _| a | b),
        "xor" => each_lane(|a, b, _, _| a ^ b),
        "not" => each_lane(|a, _, _, _| !a),
        "shl" => each_lane(|a, b, _, _| a.checked_shl(b as u32).unwrap_or(0)),
        "lop3" => each_lane(|a, b, c, table| {
            let term = |row: u64| {
                let pick = |value: u64, bit: u64| if row & bit != 0 { value } else { !value };
                pick(a, 4) & pick(b, 2) & pick(c, 1)
            };
            (0..8).filter(|row| table >> row & 1 != 0).fold(0, |result, row| result | term(row))
        }),
        _ => return None,
    })
}

#[allow(clippy::unnecessary_cast, reason = "the macros cast every type alike")]
pub fn decode(opcode: &mut Opcode, ty: Type) -> Option<Compute> {
    let bits = ty.bits;
    let unsigned = Type { class: Class::Unsigned, bits };
    Some(match opcode.name {
        "mul" | "mad" => multiply(opcode, ty)?,
        // Division by zero gives an unspecified value, and does not trap.
        "div" => typed!(ty, T, |a, b| if b == 0 { !0 } else { a.wrapping_div(b) }),
        "rem" => typed!(ty, T, |a, b| if b == 0 { !0 } else { a.wrapping_rem(b) }),
        "min" => typed!(ty, T, |a, b| a.min(b)),
        "max" => typed!(ty, T, |a, b| a.max(b)),
        "abs" => each_lane(move |a, _, _, _| ty.integer(a).unsigned_abs() as u64),
        "sad" => each_lane(move |a, b, c, _| (ty.integer(a).abs_diff(ty.integer(b)) as u64).wrapping_add(c)),
        "shr" => with_integer!(ty, T => each_lane(|a, b, _, _| (a as T).unbounded_shr(b as u32) as u64)),
        "popc" => each_lane(move |a, _, _, _| unsigned.extend(a).count_ones().into()),
        "clz" => each_lane(move |a, _, _, _| (unsigned.extend(a).leading_zeros() - (64 - bits)).into()),
        "brev" => each_lane(move |a, _, _, _| a.reverse_bits() >> (64 - bits)),
        "bfind" => {
            let as_shift = opcode.take("shiftamt");
            each_lane(move |a, _, _, _| {
                let value = ty.integer(a);
                let top = (if value < 0 { !value } else { value }).checked_ilog2();
                top.map_or(u32::MAX, |top| if as_shift { bits - 1 - top } else { top }).into()
            })
        }
        "fns" => each_lane(|bits, base, offset, _| nth_set_bit(bits as u32, base as u32, offset as i32).into()),
        "bfe" if ty == unsigned && bits == 32 => each_lane(|a, start, length, _| {
            let field = u64::from(a as u32) >> (start & 0xff).min(32);
            field & !(u64::MAX << (length & 0xff).min(32))
        }),
        "bfe" => each_lane(move |a, start, length, _| {
            let field = ty.integer(a) >> (start & 0xff).min(127);
            let length = (length & 0xff).min(64) as u32;
            if length == 0 { 0 } else { Type { bits: length, ..ty }.extend(field as u64) }
        }),
        "bfi" => each_lane(|field, base, start, length| {
            let start = start as u32 & 0xff;
            let length = length as u32 & 0xff;
            let mask = (!u64::MAX.unbounded_shl(length)).unbounded_shl(start);
            base & !mask | field.unbounded_shl(start) & mask
        }),
        "prmt" => each_lane(|a, b, selectors, _| {
            (0..4).fold(0, |result, index| {
                let selector = selectors >> (4 * index);
                let byte = (pair(a, b) >> (8 * (selector & 7))) as u8;
                let byte = if selector & 8 != 0 { (byte as i8 >> 7) as u8 } else { byte };
                result | u64::from(byte) << (8 * index)
            })
        }),
        "shf" => {
            let left = opcode.take_any(&["l", "r"])? == "l";
            let clamp = opcode.take_any(&["clamp", "wrap"])? == "clamp";
            each_lane(move |a, b, count, _| {
                let count = if clamp { (count as u32).min(32) } else { count as u32 & 31 };
                if left { pair(a, b) << count >> 32 } else { pair(a, b) >> count }
            })
        }
        "dp4a" => {
            let types = [ty, opcode.take_type()?].map(|ty| Type { bits: 8, ..ty });
            each_lane(move |a, b, sum, _| {
                let product =
                    |byte: u32| types[0].extend(a >> (8 * byte)).wrapping_mul(types[1].extend(b >> (8 * byte)));
                (0..4).map(product).fold(sum, u64::wrapping_add)
            })
        }
        "setp" => match opcode.take_any(&["eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"])? {
            "eq" => typed!(ty, T, |a, b| a == b),
            "ne" => typed!(ty, T, |a, b| a != b),
            "lt" | "lo" => typed!(ty, T, |a, b| a < b),
            "le" | "ls" => typed!(ty, T, |a, b| a <= b),
            "gt" | "hi" => typed!(ty, T, |a, b| a > b),
            _ => typed!(ty, T, |a, b| a >= b),
        },
        name => untyped(name)?,
    })
}

fn pair(low: u64, high: u64) -> u64 {
    low & 0xffff_ffff | high << 32
}

/// `fns`: counts set bits upwards or downwards from `base`, which is included. An offset of 0 tests `base` alone.
fn nth_set_bit(bits: u32, base: u32, offset: i32) -> u32 {
    let is_set = |place: &u32| bits.unbounded_shr(*place) & 1 != 0;
    let skipped = offset.unsigned_abs().saturating_sub(1) as usize;
    let found = match offset {
        0 => Some(base).filter(is_set),
        1.. => (base..32).filter(is_set).nth(skipped),
        _ => (0..=base.min(31)).rev().filter(is_set).nth(skipped),
    };
    found.unwrap_or(u32::MAX)
}

/// `mul` is `mad` with nothing to add: an absent source reads as zero.
#[allow(clippy::unnecessary_cast, reason = "the macro casts every type alike")]
fn multiply(opcode: &mut Opcode, ty: Type) -> Option<Compute> {
    Some(match opcode.take_any(&["lo", "hi", "wide"])? {
        "hi" => {
            each_lane(move |a, b, c, _| ((ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits) as u64).wrapping_add(c))
        }
        _ => {
            with_integer!(ty, T => each_lane(|a, b, c, _| (a as T as u64).wrapping_mul(b as T as u64).wrapping_add(c)))
        }
    })
}

/// The new value that an `atom`, `red` or `redux` makes of the old one and its operands.
pub type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

pub fn update(opcode: &mut Opcode, ty: Type) -> Option<Update> {
    if ty.is_float() {
        return None;
    }
    let number = move |value| ty.integer(value);
    Some(match opcode.take_any(&["add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"])? {
        "add" => Box::new(|old, b, _| old.wrapping_add(b)),
        "min" => Box::new(move |old, b, _| number(old).min(number(b)) as u64),
        "max" => Box::new(move |old, b, _| number(old).max(number(b)) as u64),
        "and" => Box::new(|old, b, _| old & b),
        "or" => Box::new(|old, b, _| old | b),
        "xor" => Box::new(|old, b, _| old ^ b),
        "exch" => Box::new(|_, b, _| b),
        "cas" => Box::new(move |old, b, c| if number(old) == number(b) { c } else { old }),
        "inc" => Box::new(move |old, b, _| if number(old) >= number(b) { 0 } else { old + 1 }),
        _ => Box::new(move |old, b, _| if number(old) == 0 || number(old) > number(b) { b } else { old - 1 }),
    })
}
