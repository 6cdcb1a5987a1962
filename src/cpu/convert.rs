//! Runs a [`Conversion`] on the CPU, a *strip* of elements at a time, so that its steps stay in the L1 cache.
//!
//! This is the formula that the GPU must match bit for bit.

use std::{
    ops::{Div, Sub},
    sync::Arc,
};

use bytemuck::Pod;
use chrono::NaiveDate;

use super::{
    Isa,
    cast::{self, Kernel, map},
};
use crate::{
    DataType,
    error::{Error, Result, bail, error},
    memory::Buffer,
    plan::{Conversion, NanReplacement, Normalisation},
    zarr::cf::{Encoding, Time},
};

/// A strip has at most this many elements.
pub const STRIP: usize = 1024;

/// NumPy's "not a time".
const NAT: i64 = i64::MIN;

/// A buffer for [`STRIP`] elements of any type.
#[repr(align(64))]
pub struct Strip(pub [u8; STRIP * 16]);

impl Strip {
    pub fn boxed() -> Box<Self> {
        Box::new(Self([0; STRIP * 16]))
    }
}

/// The entries of the normalisation table that a strip's elements use.
#[derive(Clone, Copy)]
pub enum StatsEntries<'a> {
    /// Every element uses this entry.
    Same(usize),
    /// The elements use consecutive entries, from this one on.
    From(usize),
    /// Each element has its entry in this list.
    Each(&'a [usize]),
}

/// One loop over a strip.
enum ConversionStep {
    Kernel(Kernel),
    /// This masks missing values, then scales and offsets, in the encoding's `compute` type.
    Unpack(Arc<Encoding>),
    /// This casts 64-bit integers to `f64`, making the missing ones NaN, and then scales and offsets.
    UnpackWide(Arc<Encoding>),
    Time(Arc<Encoding>, Time),
    Normalise(Arc<Normalisation>, DataType),
    ReplaceNan(NanReplacement),
}

/// A conversion as a series of loops.
pub struct Converter {
    isa: Isa,
    /// Each step, with the size of the elements that it gives.
    steps: Vec<(ConversionStep, usize)>,
}

impl Converter {
    pub fn new(isa: Isa, conversion: &Conversion) -> Self {
        let mut converter = Self { isa, steps: Vec::new() };
        let mut dtype = conversion.from;
        if conversion.swap {
            converter.steps.push((ConversionStep::Kernel(cast::swap(dtype.component().size())), dtype.size()));
        }
        if let Some(cf) = &conversion.cf {
            if cf.masks_before_cast() {
                converter.steps.push((ConversionStep::UnpackWide(cf.clone()), cf.compute.size()));
            } else {
                converter.cast(cf.stored, cf.compute);
                converter.steps.push((ConversionStep::Unpack(cf.clone()), cf.compute.size()));
            }
            match cf.time {
                Some(time) => converter.steps.push((ConversionStep::Time(cf.clone(), time), cf.decoded.size())),
                None => converter.cast(cf.compute, cf.decoded),
            }
            dtype = cf.decoded;
        }
        if let Some(tables) = &conversion.normalise {
            converter.cast(dtype, conversion.normalised_in());
            dtype = conversion.normalised_in();
            converter.steps.push((ConversionStep::Normalise(tables.clone(), dtype), dtype.size()));
        }
        if let Some(replacement) = conversion.nan_replacement() {
            converter.cast(dtype, replacement.dtype);
            dtype = replacement.dtype;
            converter.steps.push((ConversionStep::ReplaceNan(replacement), dtype.size()));
        }
        converter.cast(dtype, conversion.to);
        converter
    }

    fn cast(&mut self, from: DataType, to: DataType) {
        self.steps
            .extend(cast::kernels(from, to).into_iter().map(|(kernel, size)| (ConversionStep::Kernel(kernel), size)));
    }

    pub fn is_identity(&self) -> bool {
        self.steps.is_empty()
    }

    /// Converts `count` elements, which are at most one strip.
    pub fn run(
        &self,
        count: usize,
        input: &[u8],
        output: &mut [u8],
        entries: StatsEntries,
        spare: &mut [Box<Strip>; 2],
    ) -> Result<()> {
        let Some(((last, _), earlier)) = self.steps.split_last() else {
            output.copy_from_slice(input);
            return Ok(());
        };
        let mut previous_len = None;
        for (step, size) in earlier {
            let [from, to] = &mut *spare;
            step.run(self.isa, previous_len.map_or(input, |len| &from.0[..len]), &mut to.0[..count * size], entries)?;
            previous_len = Some(count * size);
            spare.swap(0, 1);
        }
        last.run(self.isa, previous_len.map_or(input, |len| &spare[0].0[..len]), output, entries)
    }
}

/// Converts any number of elements, which all use the first entry of a normalisation table.
pub fn convert(isa: Isa, conversion: &Conversion, input: &[u8]) -> Result<Buffer> {
    let from = conversion.from.size();
    let to = conversion.to.size();
    let converter = Converter::new(isa, conversion);
    if !input.len().is_multiple_of(from) {
        bail!(Corrupt, "its {} bytes are no whole number of {} values", input.len(), conversion.from);
    }
    let mut output = Buffer::new(input.len() / from * to)?;
    let mut spare = [Strip::boxed(), Strip::boxed()];
    for (input, output) in input.chunks(STRIP * from).zip(output.chunks_mut(STRIP * to)) {
        converter.run(input.len() / from, input, output, StatsEntries::Same(0), &mut spare)?;
    }
    Ok(output)
}

impl ConversionStep {
    fn run(&self, isa: Isa, input: &[u8], output: &mut [u8], entries: StatsEntries) -> Result<()> {
        match self {
            Self::Kernel(kernel) => kernel(isa, input, output),
            Self::Unpack(cf) => unpack(isa, cf, input, output),
            Self::UnpackWide(cf) => unpack_wide(isa, cf, input, output),
            Self::Time(cf, time) => return decode_times(isa, cf, *time, input, output),
            Self::Normalise(tables, DataType::Float32) => {
                normalise(isa, tables, entries, input, output, |value| value as f32)
            }
            Self::Normalise(tables, _) => normalise(isa, tables, entries, input, output, |value| value),
            Self::ReplaceNan(replacement) => replace_nan(isa, *replacement, input, output),
        }
        Ok(())
    }
}

fn replace_nan(isa: Isa, NanReplacement { dtype, infinity, value }: NanReplacement, input: &[u8], output: &mut [u8]) {
    macro_rules! replace {
        ($bits:ty) => {
            map(
                isa,
                input,
                output,
                move |_, bits: $bits| {
                    if bits & <$bits>::MAX > infinity as $bits { value as $bits } else { bits }
                },
            )
        };
    }
    match dtype.size() {
        2 => replace!(i16),
        4 => replace!(i32),
        _ => replace!(i64),
    }
}

/// Gives `blank` for each value that is `missing`, and what `keep` makes of the others.
fn mask<A: Pod + PartialEq, B: Pod>(
    isa: Isa,
    input: &[u8],
    output: &mut [u8],
    missing: impl Iterator<Item = A>,
    blank: B,
    keep: impl Fn(A) -> B,
) {
    let missing: smallvec::SmallVec<[A; 2]> = missing.collect();
    match missing[..] {
        [] => map(isa, input, output, |_, value| keep(value)),
        [only] => map(isa, input, output, |_, value| if value == only { blank } else { keep(value) }),
        [a, b] => map(isa, input, output, |_, value| if (value == a) | (value == b) { blank } else { keep(value) }),
        _ => map(isa, input, output, |_, value| if missing.contains(&value) { blank } else { keep(value) }),
    }
}

/// The scale and the offset of an encoding. The defaults, 1 and -0, change no value.
fn factors(cf: &Encoding) -> (f64, f64) {
    (cf.scale.unwrap_or(1.0), cf.offset.unwrap_or(-0.0))
}

fn unpack(isa: Isa, cf: &Encoding, input: &[u8], output: &mut [u8]) {
    let missing = cf.missing.iter();
    let (scale, offset) = factors(cf);
    match cf.compute {
        DataType::Int64 => mask(isa, input, output, missing.filter_map(|missing| missing.integer), NAT, |value| value),
        DataType::Float32 => {
            let missing = missing.map(|missing| missing.float as f32);
            mask(isa, input, output, missing, f32::NAN, |value| value * scale as f32 + offset as f32)
        }
        _ => mask(isa, input, output, missing.map(|missing| missing.float), f64::NAN, |value| value * scale + offset),
    }
}

fn unpack_wide(isa: Isa, cf: &Encoding, input: &[u8], output: &mut [u8]) {
    let missing = cf.missing.iter().filter_map(|missing| missing.integer);
    let (scale, offset) = factors(cf);
    if cf.stored.is_signed() {
        mask(isa, input, output, missing, f64::NAN, |value| value as f64 * scale + offset)
    } else {
        mask(isa, input, output, missing, f64::NAN, |value| value as u64 as f64 * scale + offset)
    }
}

fn decode_times(isa: Isa, cf: &Encoding, time: Time, input: &[u8], output: &mut [u8]) -> Result<()> {
    let mut fits = true;
    let mut since_1970 = |since_origin: Option<i128>| {
        let time = since_origin.and_then(|since| i64::try_from(since.saturating_add(time.origin)).ok());
        fits &= time.is_some();
        time.unwrap_or(NAT)
    };
    let units = |value: i64| match time.months {
        // A negative value was cast from an unsigned one that is too large for an `i64`.
        _ if value < 0 && cf.stored == DataType::UInt64 => None,
        Some(months) => days_of_months(value.checked_mul(months)?),
        None => Some(value),
    };
    if cf.compute == DataType::Int64 {
        let nanoseconds = |value| Some(i128::from(units(value)?) * i128::from(time.unit));
        map(isa, input, output, |_, value: i64| if value == NAT { NAT } else { since_1970(nanoseconds(value)) });
    } else {
        let nanoseconds = |value| Some((value * time.unit as f64) as i128);
        map(isa, input, output, |_, value: f64| if value.is_nan() { NAT } else { since_1970(nanoseconds(value)) });
    }
    if fits { Ok(()) } else { Err(time_out_of_range()) }
}

/// The number of days from 1970 to the start of the month that is this many months later.
fn days_of_months(months: i64) -> Option<i64> {
    let year = i32::try_from(1970 + months.div_euclid(12)).ok()?;
    Some(NaiveDate::from_ymd_opt(year, 1 + months.rem_euclid(12) as u32, 1)?.to_epoch_days().into())
}

pub fn time_out_of_range() -> Error {
    error!(Unsupported, "a time lies outside the years 1678 to 2262 that nanoseconds reach; open without decode_cf")
}

#[inline]
fn normalise<F>(
    isa: Isa,
    tables: &Normalisation,
    entries: StatsEntries,
    input: &[u8],
    output: &mut [u8],
    cast: impl Fn(f64) -> F,
) where
    F: Pod + Sub<Output = F> + Div<Output = F>,
{
    let mean = &tables.mean[..];
    let std = &tables.std[..];
    let count = input.len() / size_of::<F>();
    match entries {
        StatsEntries::Same(entry) => {
            let mean = cast(mean[entry]);
            let std = cast(std[entry]);
            map(isa, input, output, |_, value: F| (value - mean) / std);
        }
        StatsEntries::From(first) => {
            let mean = &mean[first..][..count];
            let std = &std[first..][..count];
            map(isa, input, output, |index, value: F| (value - cast(mean[index])) / cast(std[index]));
        }
        StatsEntries::Each(entries) => {
            map(isa, input, output, |index, value: F| (value - cast(mean[entries[index]])) / cast(std[entries[index]]))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use serde_json::{Value, json};

    use super::*;
    use crate::zarr::metadata::{ArrayMetadata, Format};

    fn types() -> impl Strategy<Value = DataType> {
        let names = "b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 bfloat16 f4 f8 c8 c16";
        select(names.split(' ').map(|name| name.parse().unwrap()).collect::<Vec<_>>())
    }

    /// The values as complex numbers, with every NaN the same.
    fn values(dtype: DataType, bytes: &[u8]) -> Vec<Option<u64>> {
        let wide = convert(Isa::best(), &Conversion::cast(dtype, DataType::Complex128), bytes).unwrap();
        bytemuck::cast_slice::<u8, f64>(&wide).iter().map(|value| (!value.is_nan()).then(|| value.to_bits())).collect()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(600))]

        #[test]
        fn every_instruction_set_converts_as_the_scalar_code_does(
            from in types(), to in types(), swap: bool, normalised: bool, bytes in vec(any::<[u8; 16]>(), 1..90),
        ) {
            let normalise = (normalised && !from.is_complex()).then(|| Arc::new(Normalisation { mean: vec![0.3], std: vec![1.7] }));
            let conversion = Conversion { from, swap: swap && from.size() > 1, cf: None, normalise, nan: None, to };
            let mut results = Isa::available().map(|isa| convert(isa, &conversion, bytes.as_flattened()).unwrap());
            let scalar = results.next().unwrap();
            for result in results {
                prop_assert!(*result == *scalar || (!to.is_integer() && values(to, &result) == values(to, &scalar)));
            }
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn every_instruction_set_unpacks_and_normalises_as_the_scalar_code_does(
            attributes in select(vec![
                json!({"scale_factor": 0.1, "add_offset": 3, "_FillValue": 7}),
                json!({"missing_value": [7, -2]}),
                json!({"units": "hours since 2000-01-01", "_FillValue": 7}),
                json!({"units": "hours since 2000-01-01", "scale_factor": 0.25}),
            ]),
            numbers in vec(-9..9i16, 1..200), first in 0..50usize, listed: bool,
        ) {
            let Value::Object(attributes) = attributes else { unreachable!() };
            let format = Format::V3;
            let shape = Vec::new();
            let dimensions = Vec::new();
            let document = Default::default();
            let metadata = ArrayMetadata { format, shape, dimensions, attributes, document };
            let cf = Encoding::new(&metadata, DataType::Int16).unwrap().map(Arc::new);
            let table: Vec<f64> = (1..300).map(|entry| f64::from(entry).sqrt()).collect();
            let normalise = Some(Arc::new(Normalisation { mean: table.clone(), std: table }));
            let normalise = normalise.filter(|_| cf.as_ref().unwrap().time.is_none());
            let conversion = Conversion { cf, normalise, ..Conversion::cast(DataType::Int16, DataType::Float64) };
            let list: Vec<usize> = (first..first + numbers.len()).rev().collect();
            let entries = if listed { StatsEntries::Each(&list) } else { StatsEntries::From(first) };
            let mut results = Isa::available().map(|isa| {
                let mut output = vec![0; 8 * numbers.len()];
                let mut spare = [Strip::boxed(), Strip::boxed()];
                let input = bytemuck::cast_slice(&numbers);
                Converter::new(isa, &conversion).run(numbers.len(), input, &mut output, entries, &mut spare).unwrap();
                values(DataType::Float64, &output)
            });
            let scalar = results.next().unwrap();
            prop_assert!(results.all(|result| result == scalar));
        }
    }

    #[test]
    fn nan_is_replaced_in_the_terms_of_the_output() {
        let input = [f32::NAN, -f32::NAN, f32::NEG_INFINITY, 2.0];
        let halves =
            convert(Isa::best(), &Conversion::cast(DataType::Float32, DataType::Float16), bytemuck::bytes_of(&input));
        let halves = halves.unwrap();
        for isa in Isa::available() {
            // A 16-bit float holds neither replacement.
            let replaced = |to, nan| {
                convert(isa, &Conversion { nan: Some(nan), ..Conversion::cast(DataType::Float16, to) }, &halves)
                    .unwrap()
            };
            let floats = [-99_999.0, -99_999.0, f32::NEG_INFINITY, 2.0];
            assert_eq!(*replaced(DataType::Float32, -99_999.0), *bytemuck::bytes_of(&floats));
            let integers = [i32::MAX - 1, i32::MAX - 1, i32::MIN, 2];
            assert_eq!(*replaced(DataType::Int32, f64::from(i32::MAX - 1)), *bytemuck::bytes_of(&integers));
        }
    }

    #[test]
    fn a_cast_to_sixteen_bits_rounds_once() {
        let bits = |from, to, input: &[u8]| {
            bytemuck::pod_read_unaligned::<u16>(&convert(Isa::best(), &Conversion::cast(from, to), input).unwrap())
        };
        // Each value lies just above a tie, by less than an `f32` can hold.
        assert_eq!(
            bits(DataType::Float64, DataType::Float16, &(1.0 + 2f64.powi(-11) + 2f64.powi(-40)).to_ne_bytes()),
            0x3c01
        );
        assert_eq!(
            bits(DataType::Float64, DataType::BFloat16, &(1.0 + 2f64.powi(-8) + 2f64.powi(-40)).to_ne_bytes()),
            0x3f81
        );
        assert_eq!(bits(DataType::Int64, DataType::BFloat16, &(-(1i64 << 62) - (1 << 54) - 1).to_ne_bytes()), 0xde81);
    }
}
