use std::sync::Arc;

use proptest::{collection::vec, prelude::*, sample::select};

use super::*;
use crate::{DataType, Tensor, plan::Normalisation};

/// One axis of a box: its length, how much longer the chunk is, and whether it runs backwards in the output.
type BoxAxis = (usize, usize, bool);

/// The placement that writes a box to a whole output, whose axes are the box's in this `order`.
fn placement(axes: &[BoxAxis], order: &[usize], stats_axis: usize) -> Placement {
    let mut placement = Placement::default();
    for (axis, &(len, _, is_reversed)) in axes.iter().enumerate() {
        let source = axes[axis + 1..].iter().map(|(len, margin, _)| len + margin).product::<usize>() as i64;
        let faster = order.iter().skip_while(|&&other| other != axis).skip(1);
        let mut output = faster.map(|&other| axes[other].0).product::<usize>() as i64;
        if is_reversed {
            placement.base.output += output * (len as i64 - 1);
            output = -output;
        }
        placement.push(Axis::Strided { len, step: Offsets { source, output, stats: (axis == stats_axis).into() } });
    }
    placement
}

fn boxes() -> impl Strategy<Value = (Vec<BoxAxis>, Vec<usize>)> {
    let axis = |lengths| (lengths, select(vec![0, 0, 1]), any::<bool>());
    let planes = (axis(1..3usize), axis(1..50), axis(1..140)).prop_map(<[_; 3]>::from);
    let pixels = (axis(1..12), axis(1..400), axis(2..5)).prop_map(<[_; 3]>::from);
    let long_rows = (axis(1..2), axis(1..3), axis(1000..2200)).prop_map(<[_; 3]>::from);
    (prop_oneof![3 => planes, 2 => pixels, 1 => long_rows].prop_map(Vec::from), Just(vec![0, 1, 2]).prop_shuffle())
}

proptest! {
    #![proptest_config(crate::testing::seeded(250))]

    #[test]
    fn flipped_and_transposed_boxes_land_element_by_element(
        (axes, order) in boxes(),
        dtype in select(vec![DataType::UInt8, DataType::UInt16, DataType::Int32, DataType::Int64, DataType::Complex128]),
        is_normalised: bool, stats_axis in 0..4usize, cuts in vec(0.0..1.0, 0..3),
        isa in select(Isa::available().collect::<Vec<_>>()),
    ) {
        let mut conversion = Conversion::cast(dtype, dtype);
        if is_normalised && !dtype.is_complex() {
            let table: Vec<f64> = (1..=2200).map(f64::from).collect();
            conversion.normalise = Some(Arc::new(Normalisation { mean: table.clone(), std: table }));
            conversion.to = DataType::Float64;
        }
        let placement = placement(&axes, &order, stats_axis);
        let len = placement.len();
        let noise = |index: usize| ((index as u32).wrapping_mul(0x9e37_79b9) >> 24) as u8;
        let chunk: Vec<u8> = (0..placement.hull().end * dtype.size()).map(noise).collect();
        let output = Tensor::on_host(vec![len as u64], conversion.to).unwrap();
        // SAFETY: the output is new, and each of its elements is in one of the ranges that are written.
        let writer = unsafe { Writer::new(isa, output.region(), &conversion) };
        let mut borders: Vec<usize> = cuts.iter().map(|share| (share * len as f64) as usize).chain([0, len]).collect();
        borders.sort_unstable();
        let mut assembly = AssemblyScratch::default();
        for pair in borders.windows(2) {
            writer.write(&View::plain(&chunk, dtype.size(), 0), &placement, pair[0]..pair[1], &mut assembly).unwrap();
        }
        let output = output.as_bytes().unwrap();
        for at in (0..len).map(|number| placement.element(number)) {
            let stored = &chunk[at.source as usize * dtype.size()..][..dtype.size()];
            let found = &output[at.output as usize * writer.size..][..writer.size];
            if conversion.normalise.is_some() {
                let entry = at.stats as f64 + 1.0;
                let expected = (crate::zarr::number::Number::read(dtype, stored).float() - entry) / entry;
                assert_eq!(found, expected.to_ne_bytes(), "{at:?}");
            } else {
                assert_eq!(found, stored, "{at:?}");
            }
        }
    }
}
