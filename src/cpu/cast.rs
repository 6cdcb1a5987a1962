//! Casts between any two types, as NumPy's `astype` does them.
//!
//! A cast widens exactly to `i64`, `u64`, `f32` or `f64`, and then narrows with one rounding. That takes a few dozen
//! loops where a loop for every pair would take hundreds.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{f16, slice::HalfFloatSliceExt};

use super::Isa;
use crate::{DataType as T, plan::same_bits};

/// A loop that converts all of its input into an output of as many elements. A caller's memory may be unaligned.
pub type Kernel = fn(Isa, &[u8], &mut [u8]);

/// Applies `convert` to each element, with its number.
#[inline(always)]
pub fn map<A: Pod, B: Pod>(isa: Isa, input: &[u8], output: &mut [u8], mut convert: impl FnMut(usize, A) -> B) {
    isa.vectorise(
        #[inline(always)]
        move || {
            let pairs = input.chunks_exact(size_of::<A>()).zip(output.chunks_exact_mut(size_of::<B>()));
            for (index, (from, to)) in pairs.enumerate() {
                to.copy_from_slice(bytes_of(&convert(index, pod_read_unaligned(from))));
            }
        },
    );
}

macro_rules! kernel {
    (|$value:ident: $from:ty| $convert:expr) => {
        (|isa, input, output| map(isa, input, output, |_, $value: $from| $convert)) as Kernel
    };
}

/// The kernel that reverses the bytes of numbers of this size.
pub fn swap(size: usize) -> Kernel {
    match size {
        2 => kernel!(|value: u16| value.swap_bytes()),
        4 => kernel!(|value: u32| value.swap_bytes()),
        _ => kernel!(|value: u64| value.swap_bytes()),
    }
}

/// The kernels of a cast, each with the size of the elements that it gives.
pub fn kernels(from: T, to: T) -> Vec<(Kernel, usize)> {
    let step = |kernel, gives: T| vec![(kernel, gives.size())];
    let real_from = from.component();
    let real_to = to.component();
    match (from, to) {
        _ if same_bits(from, to) => Vec::new(),
        (T::Complex64, T::Complex128) => step(kernel!(|value: f32| f64::from(value)), to),
        (T::Complex128, T::Complex64) => step(kernel!(|value: f64| value as f32), to),
        (T::Complex64, T::Bool) => step(kernel!(|value: [f32; 2]| u8::from(value != [0.0; 2])), to),
        (T::Complex128, T::Bool) => step(kernel!(|value: [f64; 2]| u8::from(value != [0.0; 2])), to),
        (T::Complex64, _) => [step(kernel!(|value: [u32; 2]| value[0]), real_from), kernels(real_from, to)].concat(),
        (T::Complex128, _) => [step(kernel!(|value: [u64; 2]| value[0]), real_from), kernels(real_from, to)].concat(),
        (_, T::Complex64) => [kernels(from, real_to), step(kernel!(|value: u32| [value, 0]), to)].concat(),
        (_, T::Complex128) => [kernels(from, real_to), step(kernel!(|value: u64| [value, 0]), to)].concat(),
        _ if let Some((kernel, wide)) = widen(real_from, to.is_float()) => {
            [step(kernel, wide), kernels(wide, to)].concat()
        }
        (T::Float32, T::Float16) => step(to_float16, to),
        (T::Float32, T::BFloat16) => step(kernel!(|value: f32| to_bfloat16(value)), to),
        (_, T::Float16 | T::BFloat16) => {
            [step(to_odd_float32(real_from), T::Float32), kernels(T::Float32, to)].concat()
        }
        _ => step(narrow(real_from, real_to), to),
    }
}

/// The kernel that widens a type exactly, and the type that it gives, unless the type is one of the four wide ones.
fn widen(from: T, for_float: bool) -> Option<(Kernel, T)> {
    macro_rules! integer {
        ($from:ty, $float:ty, $wide:expr) => {
            if for_float {
                (kernel!(|value: $from| <$float>::from(value)), $wide)
            } else {
                (kernel!(|value: $from| i64::from(value)), T::Int64)
            }
        };
    }
    Some(match from {
        T::Bool => (kernel!(|value: u8| u8::from(value != 0)), T::UInt8),
        T::Int8 => integer!(i8, f32, T::Float32),
        T::UInt8 => integer!(u8, f32, T::Float32),
        T::Int16 => integer!(i16, f32, T::Float32),
        T::UInt16 => integer!(u16, f32, T::Float32),
        T::Int32 => integer!(i32, f64, T::Float64),
        T::UInt32 => integer!(u32, f64, T::Float64),
        T::Float16 => (from_float16, T::Float32),
        T::BFloat16 => (kernel!(|bits: u16| u32::from(bits) << 16), T::Float32),
        _ => return None,
    })
}

/// The kernel from a wide type to any real type but the 16-bit floats.
fn narrow(from: T, to: T) -> Kernel {
    macro_rules! from {
        ($from:ty) => {
            match to {
                T::Bool => kernel!(|value: $from| u8::from(value != 0 as $from)),
                T::Int8 => kernel!(|value: $from| value as i8),
                T::UInt8 => kernel!(|value: $from| value as u8),
                T::Int16 => kernel!(|value: $from| value as i16),
                T::UInt16 => kernel!(|value: $from| value as u16),
                T::Int32 => kernel!(|value: $from| value as i32),
                T::UInt32 => kernel!(|value: $from| value as u32),
                T::Int64 => kernel!(|value: $from| value as i64),
                T::UInt64 => kernel!(|value: $from| value as u64),
                T::Float32 => kernel!(|value: $from| value as f32),
                _ => kernel!(|value: $from| value as f64),
            }
        };
    }
    match from {
        T::Int64 => from!(i64),
        T::UInt64 => from!(u64),
        T::Float32 => from!(f32),
        _ => from!(f64),
    }
}

/// The kernel that truncates to an `f32`, and sets its last bit if anything was lost. Rounding that result to 16 bits
/// gives what a single rounding would.
fn to_odd_float32(from: T) -> Kernel {
    fn integer(size: u64) -> f32 {
        let lost = 40u32.saturating_sub(size.leading_zeros());
        ((size >> lost | u64::from(size.trailing_zeros() < lost)) << lost) as f32
    }
    fn float(value: f64) -> u32 {
        let nearest = (value as f32).to_bits();
        let back = f64::from(value as f32);
        if back == value || value.is_nan() { nearest } else { (nearest - u32::from(back.abs() > value.abs())) | 1 }
    }
    match from {
        T::Int64 => kernel!(|value: i64| integer(value.unsigned_abs()).copysign(value as f32)),
        T::UInt64 => kernel!(|value: u64| integer(value)),
        _ => kernel!(|value: f64| float(value)),
    }
}

#[inline(always)]
fn to_bfloat16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    ((if value.is_nan() { bits | 0x40_0000 } else { rounded }) >> 16) as u16
}

fn to_float16(isa: Isa, input: &[u8], output: &mut [u8]) {
    match (bytemuck::try_cast_slice(input), bytemuck::try_cast_slice_mut::<_, f16>(output)) {
        (Ok(input), Ok(output)) => output.convert_from_f32_slice(input),
        _ => map(isa, input, output, |_, value| f16::from_f32(value)),
    }
}

fn from_float16(isa: Isa, input: &[u8], output: &mut [u8]) {
    match (bytemuck::try_cast_slice::<_, f16>(input), bytemuck::try_cast_slice_mut(output)) {
        (Ok(input), Ok(output)) => input.convert_to_f32_slice(output),
        _ => map(isa, input, output, |_, value: f16| value.to_f32()),
    }
}
