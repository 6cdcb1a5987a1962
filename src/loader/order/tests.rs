use std::collections::BTreeSet;

use proptest::{collection::vec, option, prelude::*};

use super::*;
use crate::loader::{
    crop::{Crop, Point},
    progressions::Progression,
    ranges::AxisTiling,
    samples::{Choice, SampleRules},
};

const LENGTH: u64 = 60;

fn samples(choice: &Choice, boxes: u64) -> Arc<Samples> {
    let one = || Point::from_slice(&[1]);
    let crop =
        Crop { sizes: one(), strides: Some(one()), extents: vec![Point::from_slice(&[boxes])], ..Crop::default() };
    Arc::new(Samples::new(&SampleRules { crop, ..SampleRules::plain(LENGTH, choice.clone()) }).unwrap())
}

fn schemes() -> impl Strategy<Value = Scheme> {
    let cells =
        (1..9u64, 0..LENGTH, 1..9u64).prop_map(|(a, border, b)| RunRule::Cells(AxisTiling::new([(0, a), (border, b)])));
    let runs = prop_oneof![3 => cells, 1 => (1..9u64).prop_map(RunRule::Samples)];
    let chunks = (runs, 1..24u64).prop_map(|(runs, window)| Scheme::Chunks(Grouping { runs, window }));
    prop_oneof![1 => Just(Scheme::Sequential), 1 => Just(Scheme::Uniform), 4 => chunks]
}

fn choices() -> impl Strategy<Value = Choice> {
    let range = |(start, len, step)| Progression::range(start, start + len, step);
    let ranges = |most| vec((0..LENGTH as i64 - 20, 0..20i64, prop_oneof![Just(1), 1..6i64]).prop_map(range), 0..most);
    (option::of(ranges(6)), ranges(3)).prop_map(|(indices, exclude)| Choice { indices, exclude, ..Choice::default() })
}

/// Up to `most` batches that follow a cursor. Each is checked against its samples taken one at a time.
fn batches(order: &Arc<Order>, cursor: &Cursor, most: u64) -> Vec<Vec<Sample>> {
    let mut walk = Walk::new(order.clone(), cursor);
    let batch = |number| {
        let places = walk.batch(cursor.taken + number * order.batching.size)?;
        let together = walk.samples(places.clone());
        assert_eq!(together, places.map(|place| walk.sample(place)).collect::<Vec<_>>());
        Some(together)
    };
    (0..most).map_while(batch).collect()
}

fn sorted(samples: impl IntoIterator<Item = Sample>) -> Vec<(u64, u64)> {
    let mut real: Vec<_> = samples
        .into_iter()
        .filter(|sample| !sample.padding)
        .map(|sample| (sample.position, sample.origin[0] as u64))
        .collect();
    real.sort_unstable();
    real
}

proptest! {
    #![proptest_config(crate::testing::seeded(200))]

    #[test]
    fn each_sample_comes_once_and_ranks_stay_in_step_however_often_they_change(
        choice in choices(), boxes in 1..3u64, scheme in schemes(), seed: u64, pad: bool,
        stages in vec((1..6u64, 1..5u64, 0..6u64), 1..4),
    ) {
        let samples = samples(&choice, boxes);
        let mut cursor = Cursor::start(3, Ranks { rank: 0, world_size: 1 });
        let mut seen = Vec::new();
        for (number, &(world_size, size, steps)) in stages.iter().enumerate() {
            let order = Arc::new(Order::new(samples.clone(), scheme.clone(), None, seed, Batching { size, drop_last: false, pad }));
            let most = if number + 1 == stages.len() { u64::MAX } else { steps };
            let mut counts = BTreeSet::new();
            let mut padding = 0;
            for rank in 0..world_size {
                cursor.hand_to(Ranks { rank, world_size });
                let batches = batches(&order, &cursor, most);
                prop_assert_eq!(batches.len() as u64, order.batches_after(&cursor).min(most));
                counts.insert(batches.len());
                padding += batches.iter().flatten().filter(|sample| sample.padding).count() as u64;
                seen.extend(batches.concat());
            }
            prop_assert!(!pad || counts.len() == 1);
            prop_assert!(padding < world_size && (pad || padding == 0));
            cursor.taken += steps * size;
        }
        prop_assert_eq!(sorted(seen), sorted((0..samples.len()).map(|number| samples.get(number, Key(0)))));
    }

    #[test]
    fn a_window_holds_few_chunks_and_only_the_ranks_borders_part_a_chunk(
        choice in choices(), chunk in 1..9u64, window in 1..24u64, seed: u64, world_size in 1..5u64,
    ) {
        let samples = samples(&choice, 1);
        let batching = Batching { size: 1, drop_last: false, pad: false };
        let scheme = Scheme::Chunks(Grouping { runs: RunRule::Cells(AxisTiling::new([(0, chunk)])), window });
        let order = Arc::new(Order::new(samples.clone(), scheme, None, seed, batching));
        let mut decoded = 0;
        for rank in 0..world_size {
            let mut walk = Walk::new(order.clone(), &Cursor::start(0, Ranks { rank, world_size }));
            let mut start = 0;
            while start < walk.len() {
                let places = start..walk.window_end(start).unwrap();
                let mixed = sorted(places.clone().map(|place| walk.sample(place)));
                prop_assert_eq!(&mixed, &sorted(places.clone().map(|place| walk.unmixed(place))));
                let chunks = mixed.iter().map(|(position, _)| position / chunk).collect::<BTreeSet<_>>().len() as u64;
                prop_assert!(chunks <= window);
                (decoded, start) = (decoded + chunks, places.end);
            }
        }
        let chunks = samples.positions.iter().map(|position| position / chunk).collect::<BTreeSet<_>>();
        prop_assert!(decoded < chunks.len() as u64 + world_size);
    }
}

#[test]
fn a_window_of_more_runs_than_are_remembered_gives_each_sample_once() {
    let samples = Arc::new(Samples::new(&SampleRules::plain(60_000, Choice::default())).unwrap());
    let scheme = Scheme::Chunks(Grouping { runs: RunRule::Samples(2), window: 30_000 });
    let order = Order::new(samples, scheme, None, 7, Batching { size: 1000, drop_last: false, pad: false });
    let batches = batches(&Arc::new(order), &Cursor::start(0, Ranks { rank: 0, world_size: 1 }), u64::MAX);
    let mut positions: Vec<u64> = batches.iter().flatten().map(|sample| sample.position).collect();
    positions.sort_unstable();
    assert!(positions.into_iter().eq(0..60_000));
}
