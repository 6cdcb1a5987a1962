use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::{Index, Selection, zarr::metadata::Node};

fn layout(shape: &[u64], chunks: &[u64], fortran: bool) -> Arc<Layout> {
    let order = if fortran { "F" } else { "C" };
    let document = json!({"shape": shape, "chunks": chunks, "dtype": "|u1", "order": order, "compressor": null});
    let Ok(Node::Array(metadata)) = Node::from_v2_array(document.as_object().unwrap().clone(), Default::default())
    else {
        panic!("the metadata is valid");
    };
    Arc::new(Layout::new(&metadata).unwrap())
}

/// A dimension's length, its chunks' length, an index, and the positions that the index means.
fn dimension() -> impl Strategy<Value = (u64, u64, Index, Vec<u64>)> {
    (1..9u64, 1..6u64).prop_flat_map(|(length, chunk)| {
        let list = prop::collection::vec(0..length, 0..7)
            .prop_map(|list| (Index::List(list.iter().map(|&index| index as i64).collect()), list));
        let slice = (0..length, 1..4usize, any::<bool>()).prop_map(move |(start, step, back)| {
            let taken =
                if back { (0..=start).rev().step_by(step).collect() } else { (start..length).step_by(step).collect() };
            (
                Index::Slice { start: Some(start as i64), stop: None, step: step as i64 * if back { -1 } else { 1 } },
                taken,
            )
        });
        prop_oneof![list, slice].prop_map(move |(index, taken)| (length, chunk, index, taken))
    })
}

proptest! {
    #![proptest_config(crate::testing::seeded(512))]

    #[test]
    fn every_selected_element_lands_once_wherever_the_chunk_is_cut(
        dimensions in prop::collection::vec(dimension(), 0..4), fortran: bool, window in 1..20usize,
        placements in 1..20usize,
    ) {
        let (shape, chunks): (Vec<u64>, Vec<u64>) = dimensions.iter().map(|dimension| (dimension.0, dimension.1)).unzip();
        let expected = dimensions.iter().fold(vec![vec![]], |cells: Vec<Vec<u64>>, dimension| {
            cells.iter().flat_map(|cell| dimension.3.iter().map(move |&index| [&cell[..], &[index]].concat())).collect()
        });
        let layout = layout(&shape, &chunks, fortran);
        let (axes, _) = dimensions.iter().map(|dimension| dimension.2.clone()).collect::<Selection>().resolve(&shape).unwrap();

        let mut landed = vec![Vec::new(); expected.len()];
        for plan in Planner::new(vec![layout.clone()], vec![Read::dense(axes, 0)]).in_plans_of(placements) {
            for object in &plan.objects {
                let chunk = &plan.chunks[object.chunks.start];
                for placement in &plan.placements[chunk.placements.clone()] {
                    for start in (0..chunk.bytes).step_by(window) {
                        for element in elements(placement, placement.within(&(start..start + window))) {
                            prop_assert!((start..start + window).contains(&(element.source as usize)));
                            let mut cell = layout.object_cell(object.object);
                            let mut rest = element.source as u64;
                            for &axis in layout.codec.order.iter().rev() {
                                cell[axis] = cell[axis] * chunks[axis] + rest % chunks[axis];
                                rest /= chunks[axis];
                            }
                            landed[element.output as usize].push(cell);
                        }
                    }
                }
            }
        }
        prop_assert_eq!(landed, expected.into_iter().map(|cell| vec![cell]).collect::<Vec<_>>());
    }
}

/// The elements of these numbers, by way of [`Placement::boxes`].
fn elements(placement: &Placement, numbers: Range<usize>) -> Vec<Offsets> {
    let mut all = Vec::new();
    placement.boxes(numbers.clone(), |ranges| {
        all.extend(ranges.iter().zip(&placement.axes).fold(vec![placement.base], |sums, (range, axis)| {
            sums.iter().flat_map(|&sum| range.clone().map(move |index| sum + axis.at(index))).collect()
        }));
    });
    assert_eq!(all, numbers.map(|number| placement.element(number)).collect::<Vec<_>>());
    all
}

#[test]
fn a_chunk_that_many_reads_need_is_planned_once() {
    let read = |row: i64| Read::dense(Selection::from(row).resolve(&[8, 4]).unwrap().0, row * 4);
    let plans: Vec<Plan> = Planner::new(vec![layout(&[8, 4], &[4, 4], false)], [0, 7, 1, 1].map(read).into()).collect();
    assert_eq!(plans[0].chunks.iter().map(|chunk| chunk.placements.len()).collect::<Vec<_>>(), [3, 1]);
}

#[test]
fn a_huge_request_is_planned_a_part_at_a_time() {
    let shape = [1 << 40];
    let read = Read::dense(Selection::all().resolve(&shape).unwrap().0, 0);
    let planner = || Planner::new(vec![layout(&shape, &[1], false)], vec![read.clone()]);
    for (mut planner, most) in [(planner(), PLACEMENTS), (planner().in_plans_of(100), 100)] {
        let second = planner.nth(1).unwrap();
        assert_eq!((second.objects[0].object, second.objects.len()), (most as u64, most));
    }
}

#[test]
fn small_plans_share_each_object_as_a_large_one_does() {
    let read = |rows: Vec<i64>| Read::dense(Selection::from(Index::List(rows)).resolve(&[9, 4]).unwrap().0, 0);
    let reads = vec![read(vec![8, 0, 3]), read(vec![3, 5, 8]), read(vec![0, 8, 1])];
    let uses = |plan: Plan| {
        let placements = |chunk: usize| plan.chunks[chunk].placements.len();
        plan.objects.iter().map(|object| (object.object, placements(object.chunks.start))).collect::<Vec<_>>()
    };
    let planner = Planner::new(vec![layout(&[9, 4], &[1, 4], false)], reads).in_plans_of(3);
    assert_eq!(planner.map(uses).collect::<Vec<_>>(), [&[(0, 2), (1, 1)][..], &[(3, 2), (5, 1)], &[(8, 3)]]);
}
