//! Compiles a [`Conversion`] to the steps that `kernels/convert.cuh` runs. They give the bits that `cpu::convert`
//! gives.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use bytemuck::{Pod, Zeroable};

use super::tables::Tables;
use crate::{
    DataType as T,
    cuda::Context,
    error::Result,
    memory::{self, CudaBuffer, Side},
    plan::{Conversion, Normalisation, same_bits},
    runtime::lock,
    zarr::cf::Encoding,
};

/// The operation of one step. The order is that of `Operation` in the kernel, which explains each.
#[derive(Clone, Copy)]
enum Opcode {
    SwapBytes,
    ExtendSign,
    KeepBits,
    HasBits,
    F16ToF32,
    Bf16ToF32,
    F32ToF16,
    F32ToBf16,
    F32ToF64,
    I64ToF64,
    U64ToF64,
    F64ToF32,
    I64ToF32,
    U64ToF32,
    F64ToOddF32,
    I64ToOddF32,
    U64ToOddF32,
    F64ToSigned,
    F64ToUnsigned,
    MissingI64,
    MissingF32,
    MissingF64,
    MultiplyF32,
    MultiplyF64,
    AddF32,
    AddF64,
    I64ToTime,
    F64ToTime,
    NormaliseF32,
    NormaliseF64,
    MarkMissing,
    BlankMarked,
    RefuseNegative,
    MonthsToDays,
    MarkNan,
}

use Opcode::*;

/// The mirror of `Conversion` in the kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ConversionEntry {
    steps: u64,
    step_count: u32,
    source_size: u32,
    output_size: u32,
    source_parts: u32,
    output_parts: u32,
    passes: u32,
}

/// Adds a conversion's steps to the tables, and gives their address. `normalisation` is the address of the buffer that
/// [`Normalisations::get`] gives.
pub fn lay_out(tables: &mut Tables, conversion: &Conversion, normalisation: u64, of_fill_value: bool) -> u64 {
    let from = conversion.from;
    let to = conversion.to;
    let mut steps = Program(Vec::new());
    let mut dtype = from.component();
    if conversion.swap && !of_fill_value {
        steps.push(SwapBytes, unused_bits(dtype));
    }
    if let Some(cf) = &conversion.cf {
        steps.decode(cf, tables);
        dtype = cf.decoded.component();
    }
    if conversion.normalise.is_some() {
        steps.cast(dtype, conversion.normalised_in());
        dtype = conversion.normalised_in();
        steps.push(if dtype == T::Float32 { NormaliseF32 } else { NormaliseF64 }, normalisation);
    }
    if let Some(replacement) = conversion.nan_replacement() {
        steps.cast(dtype, replacement.dtype);
        dtype = replacement.dtype;
        steps.push(MarkNan, replacement.infinity);
        steps.push(BlankMarked, replacement.value);
    }
    steps.cast(dtype, to.component());
    let parts = |dtype: T| 1 + u32::from(dtype.is_complex());
    let entry = ConversionEntry {
        steps: tables.push(&steps.0),
        step_count: steps.0.len() as u32,
        source_size: from.component().size() as u32,
        output_size: to.component().size() as u32,
        source_parts: parts(from),
        output_parts: parts(to),
        passes: parts(if to == T::Bool { from } else { to }),
    };
    tables.push(&[entry])
}

fn unused_bits(dtype: T) -> u64 {
    64 - 8 * dtype.size() as u64
}

/// The steps of a conversion. Each step is an operand and an opcode.
struct Program(Vec<[u64; 2]>);

impl Program {
    fn push(&mut self, operation: Opcode, operand: u64) {
        self.0.push([operand, operation as u64]);
    }

    fn decode(&mut self, cf: &Encoding, tables: &mut Tables) {
        let integers = cf.missing.iter().filter_map(|missing| missing.integer).map(|missing| missing as u64);
        if cf.masks_before_cast() {
            integers.clone().for_each(|missing| self.push(MarkMissing, missing));
        }
        self.cast(cf.stored, cf.compute);
        if cf.masks_before_cast() {
            self.push(BlankMarked, f64::NAN.to_bits());
        }
        let mut float = |[single, double]: [Opcode; 2], number: f64| match cf.compute {
            T::Float32 => self.push(single, (number as f32).to_bits().into()),
            _ => self.push(double, number.to_bits()),
        };
        if cf.compute.is_float() {
            let unmasked = cf.missing.iter().filter(|_| !cf.masks_before_cast());
            unmasked.for_each(|missing| float([MissingF32, MissingF64], missing.float));
            cf.scale.into_iter().for_each(|scale| float([MultiplyF32, MultiplyF64], scale));
            cf.offset.into_iter().for_each(|offset| float([AddF32, AddF64], offset));
        } else {
            integers.for_each(|missing| self.push(MissingI64, missing));
        }
        match cf.time {
            Some(time) => {
                if cf.compute == T::Int64 && cf.stored == T::UInt64 {
                    self.push(RefuseNegative, 0);
                }
                time.months.into_iter().for_each(|months| self.push(MonthsToDays, months as u64));
                let time = tables.push(&[time.unit, time.origin as i64, (time.origin >> 64) as i64]);
                self.push(if cf.compute == T::Int64 { I64ToTime } else { F64ToTime }, time);
            }
            None => self.cast(cf.compute, cf.decoded),
        }
    }

    /// Adds a cast between real types. It widens exactly to one of four types, and then narrows with one rounding.
    fn cast(&mut self, from: T, to: T) {
        if same_bits(from, to) {
            return;
        }
        let all_bits = |dtype| u64::MAX >> unused_bits(dtype);
        if to == T::Bool {
            return self.push(HasBits, all_bits(from) >> u64::from(from.is_float()));
        }
        let (widening, wide) = match from {
            T::Bool => (Some(HasBits), T::Int64),
            T::Int8 | T::Int16 | T::Int32 => (Some(ExtendSign), T::Int64),
            T::UInt8 | T::UInt16 | T::UInt32 => (None, T::Int64),
            T::Float16 => (Some(F16ToF32), T::Float32),
            T::BFloat16 => (Some(Bf16ToF32), T::Float32),
            wide => (None, wide),
        };
        widening.into_iter().for_each(|step| self.push(step, if from == T::Bool { 0xff } else { unused_bits(from) }));
        let by_wide = |[signed, unsigned, float32, float64]: [Option<Opcode>; 4]| match wide {
            T::Int64 => signed,
            T::UInt64 => unsigned,
            T::Float32 => float32,
            _ => float64,
        };
        let (first, second) = match to {
            T::Float64 => (by_wide([Some(I64ToF64), Some(U64ToF64), Some(F32ToF64), None]), None),
            T::Float32 => (by_wide([Some(I64ToF32), Some(U64ToF32), None, Some(F64ToF32)]), None),
            T::Float16 | T::BFloat16 => {
                let last = if to == T::Float16 { F32ToF16 } else { F32ToBf16 };
                (by_wide([Some(I64ToOddF32), Some(U64ToOddF32), None, Some(F64ToOddF32)]), Some(last))
            }
            _ if wide.is_float() => (
                (wide == T::Float32).then_some(F32ToF64),
                Some(if to.is_signed() { F64ToSigned } else { F64ToUnsigned }),
            ),
            _ => (None, None),
        };
        let greatest = all_bits(to) >> u64::from(to.is_signed());
        first.into_iter().chain(second).for_each(|step| self.push(step, greatest));
        if to.is_integer() && to.size() < 8 {
            self.push(KeepBits, all_bits(to));
        }
    }
}

/// The tables of means and deviations that are on one device. A table may be as large as a sample, so each is uploaded
/// once, and kept for as long as the host's copy lives.
#[derive(Default)]
pub struct Normalisations(Mutex<Vec<Uploaded>>);

type Uploaded = (Weak<Normalisation>, T, Arc<CudaBuffer>);

impl Normalisations {
    /// The table as pairs of `dtype`, if it is on the device already.
    pub fn get(&self, table: &Arc<Normalisation>, dtype: T) -> Option<Arc<CudaBuffer>> {
        let mut known = lock(&self.0);
        known.retain(|(host, ..)| host.strong_count() > 0);
        known
            .iter()
            .find(|entry| entry.0.as_ptr() == Arc::as_ptr(table) && entry.1 == dtype)
            .map(|entry| entry.2.clone())
    }

    /// Uploads a table as pairs of `dtype`, and blocks until it is there.
    pub fn upload(
        &self,
        context: &'static Context,
        table: &Arc<Normalisation>,
        dtype: T,
        timeout: Duration,
    ) -> Result<Arc<CudaBuffer>> {
        let numbers = table.mean.iter().zip(&table.std).flat_map(|(&mean, &std)| [mean, std]);
        let bytes: Vec<u8> = match dtype {
            T::Float32 => numbers.flat_map(|number| (number as f32).to_ne_bytes()).collect(),
            _ => numbers.flat_map(f64::to_ne_bytes).collect(),
        };
        let buffer = Arc::new(CudaBuffer::new(context, Side::Device, bytes.len())?);
        // SAFETY: the buffer is new, and has room for the bytes.
        unsafe { memory::upload(context, buffer.address(), &bytes, buffer.clone(), None, timeout) }?;
        lock(&self.0).push((Arc::downgrade(table), dtype, buffer.clone()));
        Ok(buffer)
    }
}
