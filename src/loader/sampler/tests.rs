use super::*;
use crate::loader::{
    order::{Batching, Grouping, Ranks, RunRule, Scheme},
    samples::{Choice, SampleRules, Samples},
};

const LENGTH: u64 = 642;
const BUFFERED: Lookahead = Lookahead { has_shuffle_buffer: true, has_high_latency: false, is_for_gpu: false };

/// Batches of 4, shuffled in windows of up to 8 runs of 10 samples.
fn order() -> Arc<Order> {
    let samples = Arc::new(Samples::new(&SampleRules::plain(LENGTH, Choice::default())).unwrap());
    let scheme = Scheme::Chunks(Grouping { runs: RunRule::Samples(10), window: 8 });
    Arc::new(Order::new(samples, scheme, None, 7, Batching { size: 4, drop_last: false, pad: true }))
}

fn start(epoch: u64) -> Cursor {
    Cursor::start(epoch, Ranks { rank: 0, world_size: 1 })
}

/// Every batch that a sampler gives while the caller stays where it is.
fn drain(sampler: &mut Sampler, delivered: Delivered) -> Vec<BatchSpec> {
    std::iter::from_fn(|| sampler.next(delivered)).collect()
}

fn positions(batches: &[BatchSpec]) -> Vec<u64> {
    batches.iter().flat_map(|batch| &batch.samples).map(|sample| sample.position).collect()
}

#[test]
fn each_batch_comes_with_the_cursor_from_which_the_rest_follow() {
    let delivered = Delivered { samples: 0, epoch: 3 };
    let all = drain(&mut Sampler::new(order(), start(3), BUFFERED), delivered);
    let last = all.iter().position(|batch| batch.ends_epoch).unwrap();
    let mut epoch = positions(&all[..=last]);
    epoch.sort_unstable();
    assert_eq!(epoch, (0..LENGTH).collect::<Vec<_>>());
    assert_eq!(all[last].cursor, start(4));
    for taken in [0, 57, last - 1, last] {
        let resumed = drain(&mut Sampler::new(order(), all[taken].cursor.clone(), BUFFERED), delivered);
        assert_eq!(positions(&resumed), positions(&all[taken + 1..]));
    }
}

#[test]
fn little_of_an_epoch_is_handed_out_before_the_caller_begins_it() {
    let mut sampler = Sampler::new(order(), start(0), Lookahead::default());
    let early = positions(&drain(&mut sampler, Delivered { samples: 0, epoch: 0 })).len() as u64 - LENGTH;
    assert_eq!(early, LENGTH / NEXT_EPOCH_SHARE);
    let rest = drain(&mut sampler, Delivered { samples: LENGTH, epoch: 1 });
    assert_eq!(rest.iter().find(|batch| batch.ends_epoch).map(|batch| &batch.cursor), Some(&start(2)));
}

#[test]
fn the_next_window_is_visited_before_it_is_needed_and_for_a_gpu_in_large_parts() {
    let visits_per_call = |is_for_gpu| {
        let mut sampler = Sampler::new(order(), start(0), Lookahead { is_for_gpu, ..BUFFERED });
        let delivered = Delivered { samples: 0, epoch: 0 };
        let mut visited = Vec::new();
        let mut counts = Vec::new();
        let mut first_window_end = None;
        while let Some(batch) = sampler.next(delivered).filter(|batch| !batch.ends_epoch) {
            let first_window_end = *first_window_end.get_or_insert(batch.needed_until[0]);
            for (sample, _) in batch.samples.iter().zip(batch.start..).filter(|(_, time)| *time >= first_window_end) {
                assert!(visited.contains(&sample.position), "{sample:?}");
            }
            let before = visited.len();
            sampler.visit_next_window(delivered, |sample, _| {
                visited.push(sample.position);
                true
            });
            counts.push(visited.len() - before);
        }
        counts.into_iter().max()
    };
    assert_eq!(visits_per_call(false), Some(4 * LOOKAHEAD_PACE as usize));
    assert!(visits_per_call(true) >= Some(70 / GPU_LOOKAHEAD_PARTS as usize));
}
