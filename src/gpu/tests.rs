//! The assemble kernel against its twin, the CPU executor, on conversions and placements that no store need hold.

use std::{sync::Arc, time::Duration};

use proptest::{collection::vec, option, prelude::*, sample::select, test_runner::TestRunner};

use super::GpuOptions;
use crate::{
    DataType, Decode, Io, Tensor, TimeUnit, cpu,
    cuda::{self, Driver},
    error::Result,
    fetch::{Gather, ReadContext, Request, Target},
    memory::Side,
    pipeline,
    plan::{Axis, Conversion, Normalisation, Offsets, Placement},
    runtime::JobHandle,
    zarr::cf::{Encoding, Missing, Time},
};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Entries of each table of means and deviations.
const STATS: usize = 1000;

/// Runs a test on this machine's GPU, or else again under the simulator.
fn on_gpu(test: impl FnOnce()) {
    if !cuda_sim::control::active() && Driver::get().is_ok_and(|driver| driver.devices() > 0) {
        test()
    } else {
        cuda_sim::control::simulate(&[], test)
    }
}

fn types() -> Vec<DataType> {
    "b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 bfloat16 f4 f8 c8 c16".split(' ').map(|name| name.parse().unwrap()).collect()
}

/// One output for each of `targets`, of `len` elements that start as zeros, gathered from `input`.
fn gather(
    gpu: bool,
    input: &[u8],
    from: DataType,
    targets: &[(Conversion, Placement)],
    len: u64,
) -> Result<Vec<Tensor>> {
    let tensor = |bytes: &[u8], dtype: DataType| {
        let shape = vec![(bytes.len() / dtype.size()) as u64];
        if !gpu {
            return Tensor::from_bytes(bytes, shape, dtype);
        }
        let tensor = Tensor::on_cuda(cuda::Context::get(0)?, Side::Device, shape, dtype)?;
        tensor.upload(bytes, TIMEOUT).map(|()| tensor)
    };
    let mut request = Request::default();
    let mut placements = Vec::new();
    for (output, (conversion, placement)) in targets.iter().cloned().enumerate() {
        request.outputs.push(tensor(&vec![0; len as usize * conversion.to.size()], conversion.to)?);
        request.targets.push(Target { output, conversion });
        placements.push(Placement { target: output as u32, ..placement });
    }
    request.gathers.push(Gather { input: tensor(input, from)?, placements, counters: Default::default() });
    let context = Arc::new(ReadContext::new(None, 64 << 20, 0));
    let outputs = request.outputs.clone();
    let quota = context.quota.clone();
    let options = GpuOptions { decode: Decode::Gpu, io: Io::Auto, timeout: TIMEOUT };
    // SAFETY: each placement has a new output of its own.
    let work = unsafe { pipeline::run(context, request, options) };
    JobHandle::start(&quota, TIMEOUT, work).wait()?;
    outputs.iter().map(Tensor::to_host).collect()
}

/// The bits of each real number, with every NaN the same: their payloads are unspecified.
fn numbers(tensor: &Tensor) -> Vec<Option<u64>> {
    let dtype = tensor.dtype().component();
    let infinity = match dtype {
        DataType::Float16 => 0x7c00,
        DataType::BFloat16 => 0x7f80,
        DataType::Float32 => f32::INFINITY.to_bits().into(),
        DataType::Float64 => f64::INFINITY.to_bits(),
        _ => u64::MAX,
    };
    let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let is_number = |bits: &u64| bits & !(1 << (8 * dtype.size() - 1)) <= infinity;
    tensor.as_bytes().unwrap().chunks(dtype.size()).map(|bytes| Some(bits(bytes)).filter(is_number)).collect()
}

fn assert_twins(input: &[u8], from: DataType, targets: &[(Conversion, Placement)], len: u64) {
    match [false, true].map(|gpu| gather(gpu, input, from, targets, len)) {
        [Ok(expected), Ok(found)] => {
            for ((expected, found), target) in expected.iter().zip(&found).zip(targets) {
                assert_eq!(numbers(found), numbers(expected), "{target:?}");
            }
        }
        [expected, found] => {
            assert_eq!(found.err().map(|error| error.kind()), expected.err().map(|error| error.kind()))
        }
    }
}

/// Noise, and the numbers at which casts round, overflow or underflow, as `dtype`.
fn awkward(dtype: DataType) -> Vec<u8> {
    let near = |power: i32| {
        [0, 8, 11, 24]
            .map(|tie| [-1.0, 0.0, 1.0].map(|side| 2f64.powi(power) * (1.0 + 2f64.powi(-tie) + side * 2f64.powi(-50))))
    };
    let powers =
        [-150, -134, -127, -25, -15, -1, 6, 7, 14, 15, 30, 31, 62, 63, 127].into_iter().flat_map(near).flatten();
    let floats =
        powers.chain([0.0, 0.999, 65_519.9, 65_520.0, f64::INFINITY, f64::NAN]).flat_map(|value| [value, -value]);
    let integers =
        [8, 11, 24, 53].into_iter().flat_map(|tie| [-1, 0, 1].map(|side| (1i64 << 62) + (1 << (62 - tie)) + side));
    let integers = integers.chain([i64::MAX, 1]).flat_map(|value| [value, -value, !value]);
    let cast = |from, bytes: Vec<u8>| {
        cpu::convert::convert(cpu::Isa::best(), &Conversion::cast(from, dtype), &bytes).unwrap().to_vec()
    };
    let noise = (1..=128u64)
        .flat_map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(index as u32).to_le_bytes());
    let floats = floats.flat_map(f64::to_ne_bytes).collect();
    let integers = integers.flat_map(i64::to_ne_bytes).collect();
    [cast(DataType::Float64, floats), cast(DataType::Int64, integers), noise.collect()].concat()
}

fn normalisation() -> Arc<Normalisation> {
    let (mean, std) = (0..STATS).map(|entry| (0.3 * entry as f64 - 7.0, 1.7 + entry as f64 / 3.0)).unzip();
    Arc::new(Normalisation { mean, std })
}

fn run(len: usize) -> Placement {
    let mut placement = Placement::default();
    placement.push(Axis::Strided { len, step: Offsets { source: 1, output: 1, stats: 0 } });
    placement
}

#[test]
fn every_cast_swap_normalisation_and_replacement_of_nan_gives_the_bits_that_the_cpu_gives() {
    on_gpu(|| {
        for from in types() {
            let input = awkward(from);
            let len = input.len() / from.size();
            let normalise = Some(normalisation()).filter(|_| !from.is_complex());
            let variants = [
                (false, None, None),
                (from.size() > 1, None, None),
                (false, normalise, None),
                (false, None, Some(7.0)),
            ];
            let target = |to: DataType, (swap, normalise, nan): (_, _, Option<f64>)| {
                let nan = nan.filter(|_| !to.is_complex());
                (Conversion { from, swap, cf: None, normalise, nan, to }, run(len))
            };
            let targets: Vec<_> =
                types().into_iter().flat_map(|to| variants.clone().map(|variant| target(to, variant))).collect();
            assert_twins(&input, from, &targets, len as u64);
        }
    });
}

#[test]
fn packed_values_and_times_decode_as_on_the_cpu() {
    on_gpu(|| {
        let stored = select(types()).prop_filter("a real number", |dtype| dtype.is_integer() || dtype.is_float());
        let compute = select(vec![DataType::Int64, DataType::Float32, DataType::Float64]);
        let factors = (option::of(-3.0..3.0), option::of(-1e6..1e6));
        let time = option::of((
            select(vec![1, 1000, 86_400_000_000_000i64]),
            select(vec![0, -(1i128 << 62), 1 << 65, -(1 << 66)]),
        ));
        let cases = (stored, compute, factors, time, vec(-3..3i64, 0..3), vec(-9..9i64, 1..40), 0..68i32);
        let checked = TestRunner::new(crate::testing::seeded(300)).run(
            &cases,
            |(stored, compute, factors, time, missing, values, power)| {
                let time = time.filter(|_| compute != DataType::Float32).map(|(unit, origin)| Time {
                    months: None,
                    unit,
                    origin,
                });
                let (scale, offset) = if compute == DataType::Int64 { (None, None) } else { factors };
                let missing =
                    missing.iter().map(|&value| Missing { float: value as f64, integer: Some(value) }).collect();
                let decoded = if time.is_some() { DataType::DateTime(TimeUnit::NANOSECOND) } else { compute };
                let cf = Some(Arc::new(Encoding { stored, compute, missing, scale, offset, time, decoded }));
                // Half of the cases lie about as far from the origin as 1970 does, which takes more than 64 bits.
                let centre = time.filter(|_| power % 2 == 0).map_or(0.0, |time| -time.origin as f64 / time.unit as f64);
                let value = |&value: &i64| (centre + value as f64 * 2f64.powi((power - 40).max(0))).to_ne_bytes();
                let input = values.iter().flat_map(value).collect::<Vec<_>>();
                let input =
                    cpu::convert::convert(cpu::Isa::best(), &Conversion::cast(DataType::Float64, stored), &input)
                        .unwrap();
                let conversion = Conversion { cf, ..Conversion::cast(stored, decoded) };
                assert_twins(&input, stored, &[(conversion, run(values.len()))], values.len() as u64);
                Ok(())
            },
        );
        checked.unwrap();
    });
}

#[test]
fn months_and_missing_64_bit_integers_decode_as_on_the_cpu() {
    on_gpu(|| {
        let check = |cf: Encoding, values: &[i64]| {
            let conversion = Conversion { cf: Some(Arc::new(cf.clone())), ..Conversion::cast(cf.stored, cf.decoded) };
            let input = bytemuck::cast_slice(values);
            assert_twins(input, cf.stored, &[(conversion, run(values.len()))], values.len() as u64);
        };
        let missing = [i64::MIN + 2, -2].map(|value| Missing { float: value as f64, integer: Some(value) }).to_vec();
        let masked = Encoding {
            stored: DataType::Int64,
            compute: DataType::Float64,
            missing,
            scale: Some(0.5),
            offset: None,
            time: None,
            decoded: DataType::Float64,
        };
        for stored in [DataType::Int64, DataType::UInt64] {
            check(Encoding { stored, ..masked.clone() }, &[i64::MIN, i64::MIN + 1, i64::MIN + 2, -3, -2, -1, 7]);
        }
        let decoded = DataType::DateTime(TimeUnit::NANOSECOND);
        let dates = Encoding { compute: DataType::Int64, missing: Vec::new(), scale: None, decoded, ..masked };
        for months in [1, 12] {
            let time = Some(Time { months: Some(months), unit: 86_400_000_000_000, origin: 0 });
            let within: Vec<i64> = (-3500 / months..3500 / months).step_by(5).chain([i64::MIN]).collect();
            for values in [&within[..], &[3600], &[-3600], &[i64::MAX]] {
                check(Encoding { time, ..dates.clone() }, values);
            }
        }
    });
}

#[test]
fn any_box_lands_where_it_does_on_the_cpu() {
    on_gpu(|| {
        // Each axis has a length, a step in the source, and whether it is listed, reversed, and in the table of means.
        let axes = vec((1..12usize, 1..3i64, any::<[bool; 3]>()), 0..4);
        let cases = (select(types()), select(types()), axes, 0..5i64, 0..5i64, any::<bool>());
        let checked =
            TestRunner::new(crate::testing::seeded(300)).run(&cases, |(from, to, axes, source, output, transposed)| {
                let mut placement = Placement { base: Offsets { source, output, stats: 30 }, ..Placement::default() };
                let spans: Vec<i64> = axes.iter().map(|&(len, step, _)| len as i64 * step).collect();
                for (number, &(len, step, [listed, reversed, by_stats])) in axes.iter().enumerate() {
                    let faster = if transposed { &axes[..number] } else { &axes[number + 1..] };
                    let source = spans[number + 1..].iter().product::<i64>();
                    let output = faster.iter().map(|axis| axis.0 as i64).product::<i64>();
                    let step = Offsets {
                        source: source * step,
                        output: if reversed { -output } else { output },
                        stats: by_stats.into(),
                    };
                    placement.base.output += if reversed { output * (len as i64 - 1) } else { 0 };
                    placement.push(if listed {
                        Axis::Listed((0..len).map(|index| step * index).collect())
                    } else {
                        Axis::Strided { len, step }
                    });
                }
                let input: Vec<u8> =
                    awkward(from).into_iter().cycle().take(placement.hull().end * from.size()).collect();
                let normalised = Conversion {
                    normalise: Some(normalisation()).filter(|_| !from.is_complex()),
                    ..Conversion::cast(from, to)
                };
                let len = placement.len() as u64 + 8;
                assert_twins(
                    &input,
                    from,
                    &[(Conversion::cast(from, from), placement.clone()), (normalised, placement)],
                    len,
                );
                Ok(())
            });
        checked.unwrap();
    });
}
