//! The bodies of the fuzz targets in `fuzz/`. Each takes any bytes, and panics only where it has found a fault.
//!
//! They are here so that every test run compiles them and tries them.

use std::sync::Arc;

use serde_json::{Value, json};

pub use crate::cpu::fuzz::{blosc, zstd};
use crate::{
    ErrorKind, Index, Selection,
    plan::{Planner, Read},
    zarr::{Layout, codec::crc32c, metadata::Node},
};

/// The most elements of a selection that are followed through the planner.
const PLANNED_ELEMENTS: u64 = 256;

fn layout(shape: &[u64], chunks: &[u64], codec: Value) -> Layout {
    let Value::Object(document) = json!({
        "node_type": "array", "shape": shape, "data_type": "uint8", "codecs": [codec], "chunk_key_encoding": "default",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
    }) else {
        unreachable!("it is an object");
    };
    let Ok(Node::Array(metadata)) = Node::from_v3(document) else { unreachable!("it is an array") };
    Layout::new(&metadata).expect("the metadata is valid")
}

/// A byte of options, and a shard. Each entry must be refused, or be what its bytes say and lie in the shard's data.
pub fn shard(input: &[u8]) {
    let Some((&options, stored)) = input.split_first() else { return };
    let [at_start, big, checksum, mend, transposed] = [0, 1, 2, 3, 4].map(|bit| options >> bit & 1 == 1);
    let entries = usize::from(options >> 5) + 1;
    let codecs = [
        transposed.then(|| json!({"name": "transpose", "configuration": {"order": [1, 0]}})),
        Some(json!({"name": "bytes", "configuration": {"endian": if big { "big" } else { "little" }}})),
        checksum.then(|| json!({"name": "crc32c"})),
    ];
    let configuration = json!({
        "chunk_shape": [1], "codecs": ["bytes"], "index_codecs": codecs.into_iter().flatten().collect::<Value>(),
        "index_location": if at_start { "start" } else { "end" },
    });
    let shape = [entries as u64];
    let layout = layout(&shape, &shape, json!({"name": "sharding_indexed", "configuration": configuration}));

    // As a shard within another, it does not begin at 0.
    let level = &layout.shards[0];
    let shard = 1000..1000 + stored.len() as u64;
    let Ok(range) = level.index_range(&shard) else { return assert!(stored.len() < 16 * entries + 4) };
    let mut bytes = stored[(range.start - shard.start) as usize..(range.end - shard.start) as usize].to_vec();
    let (numbers, sum) = bytes.split_at_mut(16 * entries);
    let expected = crc32c(numbers).to_le_bytes();
    if checksum && mend {
        sum.copy_from_slice(&expected);
    }
    let intact = !checksum || *sum == expected;
    let index = level.parse_index(&bytes, &shard);
    assert_eq!(index.as_ref().err().map(|error| error.kind()), (!intact).then_some(ErrorKind::Corrupt));
    let Ok(index) = index else { return };
    let packed = level.parse_index(&bytes, &shard).expect("it was parsed before").packed();
    let number =
        |at: usize| u128::from(if big { u64::from_be_bytes } else { u64::from_le_bytes }(bytes.as_chunks().0[at]));
    for entry in 0..entries {
        let [offset, size] = if transposed { [entry, entries + entry] } else { [2 * entry, 2 * entry + 1] }.map(number);
        let start = u128::from(shard.start) + offset;
        let end = u128::from(shard.start) + offset + size;
        let data = if at_start { range.end..shard.end } else { shard.start..range.start };
        let expected = match offset & size == u64::MAX.into() {
            true => Some(None),
            false => (start >= data.start.into() && end <= data.end.into()).then_some(Some(start as u64..end as u64)),
        };
        assert_eq!(index.get(entry as u64).ok(), expected);
        assert_eq!(packed.get(entry as u64).ok(), expected);
    }
}

/// Four bytes that choose a 2-D array, and a selection as text. Its plan must take what Python's rules do.
pub fn selection(input: &[u8]) {
    let Some((&[rows, columns, chunk_rows, chunk_columns], text)) = input.split_first_chunk() else { return };
    let Ok(selection) = String::from_utf8_lossy(text).parse::<Selection>() else { return };
    let shape = [if rows > 200 { i64::MAX as u64 >> (rows - 201) } else { rows.into() }, u64::from(columns % 16)];
    let chunks = [u64::from(chunk_rows % 16) + 1, u64::from(chunk_columns % 8) + 8];
    let Ok((axes, _)) = selection.resolve(&shape) else { return };
    let height = axes[0].indices.len();
    let width = axes[1].indices.len();
    if height.max(1).saturating_mul(width.max(1)) > PLANNED_ELEMENTS {
        return;
    }
    let mut indices = selection.0.to_vec();
    let ellipsis = indices.iter().position(|index| *index == Index::Ellipsis);
    let all = Index::from(..);
    indices.retain(|index| *index != Index::Ellipsis);
    while indices.len() < 2 {
        indices.insert(ellipsis.unwrap_or(indices.len()), all.clone());
    }
    let [rows, columns] = [0, 1].map(|axis| positions(&indices[axis], shape[axis]));
    let expected: Vec<_> =
        rows.iter().flat_map(|&row| columns.iter().map(move |&column| Some([row, column]))).collect();

    let layout = Arc::new(layout(&shape, &chunks, json!("bytes")));
    let mut landed = vec![None; expected.len()];
    for plan in Planner::new(vec![layout.clone()], vec![Read::dense(axes, 0)]) {
        for object in &plan.objects {
            let cell = layout.object_cell(object.object);
            for placement in &plan.placements[plan.chunks[object.chunks.start].placements.clone()] {
                for element in (0..placement.len()).map(|number| placement.element(number)) {
                    let within = [element.source as u64 / chunks[1], element.source as u64 % chunks[1]];
                    let position = [0, 1].map(|axis| cell[axis] * chunks[axis] + within[axis]);
                    assert_eq!(landed[element.output as usize].replace(position), None);
                }
            }
        }
    }
    assert_eq!(landed, expected);
}

/// What an index takes, one step after another and in numbers that cannot overflow.
fn positions(index: &Index, length: u64) -> Vec<u64> {
    let length = i128::from(length);
    let from_start = |index: i64| i128::from(index) + if index < 0 { length } else { 0 };
    let positions = match *index {
        Index::At(index) => vec![from_start(index)],
        Index::List(ref list) => list.iter().copied().map(from_start).collect(),
        Index::Slice { start, stop, step } => {
            let start = start.map(from_start);
            let stop = stop.map(from_start);
            let first = if step > 0 { start.unwrap_or(0).max(0) } else { start.unwrap_or(length).min(length - 1) };
            let is_before_stop = |at: i128| stop.is_none_or(|stop| if step > 0 { at < stop } else { at > stop });
            let steps = std::iter::successors(Some(first), |at| Some(at + i128::from(step)));
            steps.take_while(|&at| (0..length).contains(&at) && is_before_stop(at)).collect()
        }
        Index::Mask(_) | Index::Ellipsis => unreachable!("text has no masks, and the ellipsis is gone"),
    };
    positions.into_iter().map(|position| position as u64).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    /// Bytes that repeat, so that they compress and make small numbers.
    fn bytes() -> impl Strategy<Value = Vec<u8>> {
        let body = vec(prop_oneof![8 => Just(0), 2 => 0..4u8, 1 => any::<u8>()], 0..600);
        (any::<[u8; 4]>(), body).prop_map(|(options, body)| [&options[..], &body].concat())
    }

    fn text() -> impl Strategy<Value = String> {
        let number = select(vec!["", "0", "3", "-1", "-4", "9223372036854775807", "-9223372036854775808"]);
        let slice = vec(number.clone(), 1..4).prop_map(|parts| parts.join(":"));
        let list = vec(number, 0..4).prop_map(|parts| format!("[{}]", parts.join(",")));
        vec(prop_oneof![4 => slice, 1 => list, 1 => Just("...".to_owned())], 0..3).prop_map(|parts| parts.join(","))
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn no_target_finds_a_fault_in_a_short_run(bytes in bytes(), text in text()) {
            for target in [blosc, zstd, shard] {
                target(&bytes);
            }
            selection(&[&bytes[..4], text.as_bytes()].concat());
        }
    }
}
