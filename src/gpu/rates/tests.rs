//! Tests of the choice of a decoder, on made-up measurements.

use super::*;

const ZSTD: Candidate = Candidate::Gpu(GpuDecoder::Tiled(Codec::Zstd));
const NVCOMP: Candidate = Candidate::Gpu(GpuDecoder::Nvcomp(Format::Zstd));

/// A request to an H100 beside sixteen cores, for an array of its own.
fn demand(codec: Codec, streams: usize, each: usize) -> Demand {
    let arrays = vec![(
        Rates::new(132).of_counters(&Arc::default()),
        DecodeLoad { streams, largest: each, total: streams * each },
    )];
    Demand { codec, arrays, threads: 16, requests: 1, is_shared: false }
}

fn choose(demand: &Demand, candidates: &[Candidate]) -> Candidate {
    demand.choose(&candidates.iter().map(|&candidate| (candidate, 1)).collect::<Vec<_>>())
}

/// The routes of 1,000 requests, each of which takes `milliseconds(candidate, number)`.
fn run(demand: &Demand, candidates: &[Candidate], milliseconds: impl Fn(Candidate, usize) -> u64) -> Vec<Candidate> {
    let (rates, load) = &demand.arrays[0];
    let request = |number| {
        let candidate = choose(demand, candidates);
        let time = Duration::from_millis(milliseconds(candidate, number));
        match candidate {
            Candidate::Cpu => rates.add_cpu(demand.codec, load.total, time * demand.threads as u32),
            Candidate::Gpu(decoder) => rates.add_gpu(decoder, *load, time),
        }
        candidate
    };
    (0..1000).map(request).collect()
}

fn count(candidates: &[Candidate], candidate: Candidate) -> usize {
    candidates.iter().filter(|&&other| other == candidate).count()
}

#[test]
fn a_few_large_zstd_frames_go_to_the_gpu_and_a_few_large_deflate_streams_stay_on_the_cpu() {
    assert_eq!(choose(&demand(Codec::Zstd, 4, 13 << 20), &[Candidate::Cpu, ZSTD]), ZSTD);
    let deflate = Candidate::Gpu(Codec::Zlib.decoder());
    assert_eq!(choose(&demand(Codec::Zlib, 4, 13 << 20), &[Candidate::Cpu, deflate]), Candidate::Cpu);
    assert_eq!(choose(&demand(Codec::Zlib, 4000, 64 << 10), &[Candidate::Cpu, deflate]), deflate);
}

#[test]
fn lz4_is_tiled_where_its_streams_are_few() {
    let candidates = [GpuDecoder::Lz4, GpuDecoder::Tiled(Codec::Lz4)].map(Candidate::Gpu);
    assert_eq!(choose(&demand(Codec::Lz4, 100, 128 << 10), &candidates), candidates[1]);
    assert_eq!(choose(&demand(Codec::Lz4, 4000, 128 << 10), &candidates), candidates[0]);
}

#[test]
fn prefetching_favours_the_gpu_and_a_trainer_on_it_favours_the_cpu() {
    let alone = demand(Codec::Zstd, 64, 128 << 10);
    assert_eq!(choose(&alone, &[Candidate::Cpu, ZSTD]), Candidate::Cpu);
    let prefetched = Demand { requests: 16, threads: 24, ..alone };
    assert_eq!(choose(&prefetched, &[Candidate::Cpu, ZSTD]), ZSTD);
    assert_eq!(choose(&Demand { is_shared: true, ..prefetched }, &[Candidate::Cpu, ZSTD]), Candidate::Cpu);
}

#[test]
fn the_route_that_measures_fastest_takes_nearly_every_request_and_the_others_are_still_tried() {
    let candidates = [Candidate::Cpu, ZSTD, NVCOMP];
    for winner in candidates {
        let taken = run(
            &demand(Codec::Zstd, 1000, 64 << 10),
            &candidates,
            |candidate, _| if candidate == winner { 4 } else { 6 },
        );
        assert!(count(&taken[100..], winner) > 880, "{winner:?} took {}", count(&taken[100..], winner));
        assert!(candidates.iter().all(|&candidate| count(&taken[100..], candidate) > 0));
        assert_eq!(taken[0], ZSTD);
    }
}

#[test]
fn nvcomp_is_not_tried_on_a_few_large_frames() {
    assert_eq!(count(&run(&demand(Codec::Zstd, 4, 13 << 20), &[ZSTD, NVCOMP], |_, _| 4), NVCOMP), 0);
}

#[test]
fn one_wave_that_waited_behind_the_trainer_does_not_shut_the_gpu_out() {
    for slow in [0, 50] {
        let time = |candidate, number| {
            if candidate == Candidate::Cpu {
                6
            } else if number == slow {
                2000
            } else {
                2
            }
        };
        let taken = run(&demand(Codec::Zstd, 1000, 64 << 10), &[Candidate::Cpu, ZSTD], time);
        assert!(count(&taken, ZSTD) > 980);
    }
}

#[test]
fn each_array_has_rates_of_its_own() {
    let rates = Rates::new(132);
    let counters: [Arc<Counters>; 2] = Default::default();
    let load = DecodeLoad { streams: 1000, largest: 64 << 10, total: 1000 << 16 };
    rates.of_counters(&counters[0]).add_gpu(Codec::Zstd.decoder(), load, Duration::from_secs(1));
    let candidate = |counters| {
        let arrays = vec![(rates.of_counters(counters), load)];
        choose(&Demand { arrays, ..demand(Codec::Zstd, 1, 1) }, &[Candidate::Cpu, ZSTD])
    };
    assert_eq!(counters.each_ref().map(candidate), [Candidate::Cpu, ZSTD]);
}
