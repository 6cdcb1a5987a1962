//! Plans are carried out on numbers in place of memory, and compared with a sample-by-sample model.

use std::collections::{HashMap, VecDeque};

use proptest::{collection::vec, prelude::*};

use super::*;
use crate::{
    DataType,
    loader::{
        column::TileFormat,
        order::{Cursor, Ranks},
        ranges::AxisTiling,
        sample::Steps,
        view::{Distance, FieldView, Framing, OffsetRun, SourceRule, ViewAxis},
    },
};

/// The array has this shape, with the sample axis first. A tile has the shape `TILE`.
const SHAPE: [u64; 3] = [12, 7, 9];
const TILE: [u64; 3] = [3, 4, 5];

/// A sample is `SIDE` by `SIDE` pixels at each of the `OFFSETS`, and a pixel covers `SCALE` of the crop's.
const SIDE: u64 = 4;
const SCALE: u64 = 2;
const OFFSETS: Range<i64> = -1..2;
const ELEMENTS: i64 = 3 * (SIDE * SIDE) as i64;

/// What an element holds: its index in the array, or `None` outside it.
type Content = Option<[u64; 3]>;

fn variable() -> Variable {
    let axis = |number: usize, role, output: u64, flip| ViewAxis {
        role,
        indices: Indices::range(0, SHAPE[number], 1),
        step: Distance { output: output as i64, stats: 0 },
        framing: Framing { len: SIDE, scale: SCALE, flip },
    };
    let axes =
        vec![axis(0, Role::Sample, SIDE * SIDE, 0), axis(1, Role::Crop(0), SIDE, 1), axis(2, Role::Crop(1), 1, 2)];
    Variable {
        output: 0,
        sample_elements: ELEMENTS,
        name: String::new(),
        runs: vec![OffsetRun { offsets: OFFSETS, start: Distance::default() }],
        normalised_by_offset: false,
        is_sparse: false,
        views: vec![FieldView { axes, turned_axes: Some([1, 2]), select: Vec::new(), has_chunk_per_position: false }],
        source_rule: SourceRule::Single,
    }
}

fn column(slots: usize) -> Column {
    Column {
        readers: vec![(0, 0)],
        formats: vec![TileFormat {
            variable: 0,
            dtype: DataType::UInt8,
            is_final: false,
            stride: TILE.iter().product(),
        }],
        axes: vec![0, 1, 2],
        tilings: vec![TILE.map(|length| Some(AxisTiling::new([(0, length)]))).into()],
        offsets: vec![OFFSETS],
        rows: Some(TILE[0]),
        slots,
    }
}

/// A planner whose shuffle buffer has so many slots on each device. With none, it reads directly.
fn planner(slots: usize, devices: &[u8]) -> BatchPlanner {
    BatchPlanner::new([variable()].into(), (slots > 0).then(|| column(slots)).into_iter().collect(), devices)
}

fn batch(samples: Vec<Sample>, start: u64) -> BatchSpec {
    let needed_until = vec![start + samples.len() as u64; samples.len()];
    let cursor = Cursor::start(0, Ranks { rank: 0, world_size: 1 });
    BatchSpec { samples, start, needed_until, cursor, ends_epoch: false }
}

/// A sample whose window is the whole of the first tile in a row of tiles.
fn in_tile(row: u64) -> Sample {
    Sample { position: row * TILE[0] + 1, origin: [0, 0].into_iter().collect(), ..Sample::default() }
}

/// The elements of a sample, by cropping, flipping and turning one step after another as NumPy would.
fn model(sample: &Sample) -> Vec<Content> {
    let side = SIDE as usize;
    let step = |offset| {
        let index = |axis: usize, pixel: usize| {
            u64::try_from(sample.origin[axis] / SCALE as i64 + pixel as i64)
                .ok()
                .filter(|&index| index < SHAPE[axis + 1])
        };
        let value = |y, x| Some([sample.position_at(offset), index(0, y)?, index(1, x)?]);
        let mut rows: Vec<Vec<Content>> = (0..side).map(|y| (0..side).map(|x| value(y, x)).collect()).collect();
        if sample.flips & 1 != 0 {
            rows.reverse();
        }
        if sample.flips & 2 != 0 {
            rows.iter_mut().for_each(|row| row.reverse());
        }
        for _ in 0..sample.turns {
            rows = (0..side).rev().map(|x| rows.iter().map(|row| row[x]).collect()).collect();
        }
        rows.concat()
    };
    OFFSETS.flat_map(step).collect()
}

/// Each element of a read, with its place in the output.
fn elements(read: &Read) -> Vec<(i64, Content)> {
    let mut elements = vec![(read.output, [0; 3])];
    for (axis, selection) in read.axes.iter().enumerate() {
        let Indices::Range { start, len, step: 1, position: 0, .. } = selection.indices else {
            panic!("{selection:?}")
        };
        let along = |(output, mut index): (i64, [u64; 3])| {
            (0..len).map(move |number| {
                index[axis] = start + number;
                (output + number as i64 * selection.output_step, index)
            })
        };
        elements = elements.into_iter().flat_map(along).collect();
    }
    elements.into_iter().map(|(output, index)| (output, Some(index))).collect()
}

/// The contents of the shuffle buffer.
#[derive(Default)]
struct Arenas(HashMap<(CacheId, i64), Content>);

impl Arenas {
    fn load(&mut self, planner: &mut BatchPlanner, loads: &[TileLoad]) {
        for TileLoad { slot, source_index, tile } in loads {
            let column = &planner.columns[0];
            let start = slot.number as i64 * column.formats[0].stride as i64;
            for (output, value) in elements(&column.tile_read(&planner.variables[0], *source_index, tile)) {
                self.0.insert((slot.cache, start + output), value);
            }
            planner.mark_loaded(*slot);
        }
    }

    /// The tensor that a shard's plan makes. It fails unless each element is written exactly once.
    fn assemble(&self, shard: &ShardPlan) -> Vec<Content> {
        let each =
            |placement: &Placement| (0..placement.len()).map(|number| placement.element(number)).collect::<Vec<_>>();
        let mut written: Vec<_> = shard.reads.iter().flat_map(|direct| elements(&direct.read)).collect();
        written.extend(shard.fills.iter().flat_map(each).map(|at| (at.output, None)));
        for gather in &shard.gathers {
            written.extend(
                gather.placements.iter().flat_map(each).map(|at| (at.output, self.0[&(gather.cache, at.source)])),
            );
        }
        written.sort_unstable();
        assert!(written.iter().map(|(output, _)| *output).eq(0..shard.samples as i64 * ELEMENTS));
        written.into_iter().map(|(_, value)| value).collect()
    }
}

fn samples() -> impl Strategy<Value = Sample> {
    (0..SHAPE[0], [-5..11i64, -5..11], 0..4u32, 0..4u8, 0..3u64, 0..3u64).prop_map(
        |(position, origin, flips, turns, before, after)| {
            let episode = position.saturating_sub(before)..(position + after + 1).min(SHAPE[0]);
            let is_inside = episode.start < position && position + 1 < episode.end;
            let steps = if is_inside { Steps::Regular } else { Steps::Clamped(episode) };
            let origin = origin.into_iter().map(|pixel| pixel * SCALE as i64).collect();
            Sample { position, origin, flips, turns, steps, ..Sample::default() }
        },
    )
}

proptest! {
    #![proptest_config(crate::testing::seeded(100))]

    #[test]
    fn plans_make_the_samples_of_the_model_however_far_ahead_they_are_made(
        batches in vec(vec(samples(), 1..4), 1..9),
        slots in 0..20usize, devices in vec(0..2u8, 1..3), depth in 1..5usize,
    ) {
        let mut planner = planner(slots, &devices);
        let mut arenas = Arenas::default();
        let mut queue = VecDeque::new();
        let mut time = 0;
        let mut delivered = 0;
        let mut coming = batches.iter().peekable();
        while coming.peek().is_some() || !queue.is_empty() {
            // Tiles are loaded as early, and gathered as late, as they may be. So a slot that is reused too soon shows.
            while queue.len() < depth
                && let Some(&samples) = coming.peek()
                && let Ok(plan) = planner.plan(&batch(samples.clone(), time), delivered)
            {
                arenas.load(&mut planner, &plan.loads);
                queue.push_back((samples, plan));
                time += samples.len() as u64;
                coming.next();
            }
            if let Some(samples) = coming.peek() {
                let mut loads = Vec::new();
                _ = planner.plan_ahead(&samples[0], time + samples.len() as u64, delivered, &mut loads);
                arenas.load(&mut planner, &loads);
            }
            let (samples, plan) = queue.pop_front().expect("the batch that the caller takes next is always planned");
            let made: Vec<Content> = plan.shards.iter().flat_map(|shard| arenas.assemble(shard)).collect();
            prop_assert_eq!(made, samples.iter().flat_map(model).collect::<Vec<_>>());
            delivered += samples.len() as u64;
        }
    }
}

#[test]
fn a_batch_that_finds_the_buffer_full_claims_no_slot() {
    let mut planner = planner(2, &[0]);
    let first = planner.plan(&batch(vec![in_tile(0)], 0), 0).unwrap();
    planner.mark_loaded(first.loads[0].slot);
    let second = batch(vec![in_tile(1), in_tile(2)], 1);
    assert_eq!(planner.plan(&second, 0).err(), Some(BufferFull));
    let plan = planner.plan(&second, 1).unwrap();
    assert_eq!((plan.loads.len(), plan.awaited.len(), plan.shards[0].reads.len()), (2, 0, 0));
}

#[test]
fn a_slot_that_is_still_loading_is_awaited_and_never_reused() {
    let mut planner = planner(1, &[0]);
    let mut loads = Vec::new();
    assert_eq!(planner.plan_ahead(&in_tile(0), 1, 0, &mut loads), Ok(()));
    planner.rewind();
    let other = planner.plan(&batch(vec![in_tile(1)], 0), 0).unwrap();
    assert_eq!((other.loads.len(), other.shards[0].reads.len()), (0, 1));
    let same = planner.plan(&batch(vec![in_tile(0), in_tile(0)], 1), 1).unwrap();
    assert_eq!((same.loads.len(), same.awaited), (0, vec![loads[0].slot]));
}

#[test]
fn looking_ahead_at_whole_rows_loads_each_tile_once_and_keeps_it_for_the_last() {
    let mut rows = variable();
    rows.runs[0].offsets = 1..2;
    rows.views[0].turned_axes = None;
    for axis in &mut rows.views[0].axes[1..] {
        axis.role = Role::Whole;
        axis.framing.flip = 0;
    }
    let mut column = column(2);
    column.tilings[0][1..].fill(None);
    assert!(column.row_tiling(&rows).is_some());
    let mut planner = BatchPlanner::new([rows].into(), [column].into(), &[0, 1, 0]);
    let mut loads = Vec::new();
    let mut look = |planner: &mut BatchPlanner, position, until, delivered| {
        planner.plan_ahead(&Sample { position, ..Sample::default() }, until, delivered, &mut loads)?;
        loads.iter().for_each(|load| planner.mark_loaded(load.slot));
        Ok(loads.drain(..).map(|load| (load.slot.cache.shard, load.tile[0].start)).collect::<Vec<_>>())
    };
    assert_eq!(look(&mut planner, 0, 10, 0), Ok(vec![(0, 0), (1, 0)]));
    assert_eq!(look(&mut planner, 1, 20, 0), Ok(vec![]));
    assert_eq!(look(&mut planner, 2, 20, 0), Ok(vec![(0, 3), (1, 3)]));
    assert_eq!(look(&mut planner, 5, 30, 19), Err(BufferFull));
    assert_eq!(look(&mut planner, 5, 30, 20), Ok(vec![(0, 6), (1, 6)]));
}
