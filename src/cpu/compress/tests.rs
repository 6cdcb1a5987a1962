//! Compares our own LZ4 and Zstd decoders with liblz4 and libzstd.

use proptest::{collection::vec, prelude::*, sample::select};
use zstd_safe::{CCtx, CParameter};

use super::*;

/// These bytes follow an output, so that a write past its end shows.
const GUARD: [u8; 64] = [0x5a; 64];

/// Stretches of noise, of repeats at any distance and length, and of numbers from a small set.
fn data(most: usize) -> impl Strategy<Value = Vec<u8>> {
    let stretch =
        (0..most, select(vec![0, 3, 20, 3000]), select(vec![1, 8, 40, 70_000]), select(vec![1, 20, 900, 1 << 20]));
    (vec((stretch, select(vec![3, 16, 256])), 1..5), any::<u64>()).prop_map(|(stretches, mut state)| {
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % bound.max(1)
        };
        let mut data = vec![0];
        for ((len, literals, longest, farthest), alphabet) in stretches {
            let end = data.len() + len;
            while data.len() < end {
                (0..below(literals + 1)).for_each(|_| data.push((below(alphabet) & below(alphabet)) as u8));
                let distance = 1 + below(farthest.min(data.len()));
                (0..4 + below(longest)).for_each(|_| data.push(data[data.len() - distance]));
            }
        }
        data
    })
}

/// Small 64-bit integers, of which one in so many is a larger or a negative one, after up to seven other bytes.
fn integers() -> impl Strategy<Value = Vec<u8>> {
    let kinds = (select(vec![2, 4, 10, 300]), select(vec![20, 500, u64::MAX]), 0..8usize, 1..40_000usize, any::<u64>());
    kinds.prop_map(|(bound, rarity, skipped, len, mut state)| {
        let mut below = |bound: u64| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) % bound
        };
        let number =
            |_| if below(rarity) == 1 { below(1 << 30).wrapping_sub(1 << 29) << below(40) } else { below(bound) };
        vec![7; skipped].into_iter().chain((0..len).map(number).flat_map(u64::to_le_bytes)).collect()
    })
}

/// Returns the stream cut short, or with one byte changed, either near its start or anywhere.
fn damaged(stream: &[u8], (at, kind, change): (usize, u8, u8)) -> Vec<u8> {
    let mut stream = stream.to_vec();
    let at = at % if kind % 4 == 0 { stream.len().min(24) } else { stream.len() };
    if kind % 8 == 1 {
        stream.truncate(at)
    } else {
        stream[at] ^= change.max(1)
    }
    stream
}

/// What `decode` writes to a buffer of `len` bytes, if it succeeds.
fn guarded(len: usize, decode: impl FnOnce(&mut [u8]) -> Option<usize>) -> Option<Vec<u8>> {
    let mut buffer = [vec![0; len], GUARD.to_vec()].concat();
    let size = decode(&mut buffer[..len]);
    assert_eq!(buffer[len..], GUARD);
    size.map(|size| buffer[..size].to_vec())
}

fn encode_lz4(data: &[u8]) -> Vec<u8> {
    let mut block = vec![0u8; data.len() + data.len() / 200 + 16];
    // SAFETY: each pointer comes with the length of its buffer.
    let size = unsafe {
        lz4_sys::LZ4_compress_default(
            data.as_ptr().cast(),
            block.as_mut_ptr().cast(),
            data.len() as i32,
            block.len() as i32,
        )
    };
    block[..size as usize].to_vec()
}

#[test]
fn a_zstd_sequence_of_more_bits_than_one_load_holds_decodes() {
    let mut state = 0u64;
    let mut noise = |len| -> Vec<u8> {
        let byte = |_| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 56) as u8
        };
        (0..len).map(byte).collect()
    };
    // Among many short sequences, a rare one has long literals and a long match from far back.
    let mut data = noise(600_000);
    for round in 0..6 {
        for _ in 0..3000 {
            data.extend(noise(2));
            data.extend_from_within(data.len() - 20..data.len() - 12);
        }
        data.extend(noise(33_000));
        data.extend_from_within(round * 50_000..round * 50_000 + 33_000);
    }
    let mut frame = Vec::with_capacity(zstd_safe::compress_bound(data.len()));
    zstd_safe::compress(&mut frame, &data, 7).unwrap();
    for isa in Isa::available().filter(|isa| isa.is_vector()) {
        assert!(guarded(data.len(), |output| Decompressors::new(isa).own_zstd(&frame, output)).as_ref() == Some(&data));
    }
}

/// What two frames decode to together, each into a buffer of its size and the spare bytes.
fn zstd_pair(state: &mut Decompressors, frames: [&[u8]; 2], sizes: [usize; 2]) -> Option<[Vec<u8>; 2]> {
    let mut second = None;
    let room = sizes.map(|size| size + crate::cpu::copy::OVERRUN);
    let first = guarded(room[0], |first| {
        second = guarded(room[1], |second| state.own_zstd_pair(frames, [first, second]).map(|()| sizes[1]));
        second.as_ref().map(|_| sizes[0])
    });
    Some([first?, second?])
}

#[test]
fn one_frame_of_a_pair_cannot_repeat_the_tables_of_the_other() {
    // No content size, and a window of 128 KiB. Then a block of coded literals, or one of three short matches.
    let frame = |block: &[u8]| {
        let header = ((block.len() as u32) << 3 | 0b101).to_le_bytes();
        [&[0x28, 0xb5, 0x2f, 0xfd, 0, 7 << 3], &header[..3], block].concat()
    };
    let coded = |kind: u32, table: &[u8]| {
        let section = [table, &[0x55; 100], &[1]].concat();
        let header = (kind | 800 << 4 | (section.len() as u32) << 14).to_le_bytes();
        frame(&[&header[..3], &section, &[0]].concat())
    };
    let matching = |modes: u8, codes: &[u8]| frame(&[&[3 << 3, 7, 8, 9, 3, modes], codes, &[1]].concat());
    let cases = [(coded(2, &[128, 0x10]), coded(3, &[]), 800), (matching(0x54, &[1, 0, 1]), matching(0xfc, &[]), 15)];
    for (own, repeating, len) in cases {
        let libzstd = |frame| guarded(len, |output| DCtx::create().decompress(output, frame).ok());
        let (expected, None) = (libzstd(&own).unwrap(), libzstd(&repeating)) else { panic!("libzstd takes it") };
        for isa in Isa::available().filter(|isa| isa.is_vector()) {
            let state = &mut Decompressors::new(isa);
            assert_eq!(zstd_pair(state, [&own, &own], [len; 2]), Some([expected.clone(), expected.clone()]));
            assert_eq!(zstd_pair(state, [&own, &repeating], [len; 2]), None);
            assert_eq!(zstd_pair(state, [&repeating, &own], [len; 2]), None);
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(90))]

    #[test]
    fn two_small_zstd_frames_decode_together_or_are_declined_if_damaged(
        parts in [data(25_000), data(25_000)], level in select(vec![-5, 1, 3, 13]), has_checksum: bool,
        damages in vec(any::<(usize, u8, u8)>(), 30),
    ) {
        let frames = parts.each_ref().map(|part| {
            let mut encoder = CCtx::create();
            let mut frame = Vec::with_capacity(zstd_safe::compress_bound(part.len()));
            encoder.set_parameter(CParameter::CompressionLevel(level)).unwrap();
            encoder.set_parameter(CParameter::ChecksumFlag(has_checksum)).unwrap();
            encoder.compress2(&mut frame, part).map(|_| frame).unwrap()
        });
        let mut state = Decompressors::new(Isa::best());
        let sizes = parts.each_ref().map(Vec::len);
        for (lane, damage) in [0, 1].into_iter().cycle().zip(damages) {
            let mut frames = frames.clone();
            frames[lane] = damaged(&frames[lane], damage);
            let ours = zstd_pair(&mut state, [&frames[0], &frames[1]], sizes).map(|ours| ours[lane].clone());
            prop_assert!(ours.is_none() || ours == guarded(sizes[lane], |output| DCtx::create().decompress(output, &frames[lane]).ok()));
        }
        // libzstd may store a part raw, or cut it into blocks. The first block's header follows the content's size.
        let is_one_compressed_block = |frame: &Vec<u8>| frame[5 + (1 << (frame[4] >> 6))] & 7 == 0b101;
        let expected = frames.iter().all(is_one_compressed_block).then_some(parts);
        for isa in Isa::available().filter(|isa| isa.is_vector()) {
            state.isa = isa;
            prop_assert!(zstd_pair(&mut state, [&frames[0], &frames[1]], sizes) == expected, "{}", isa);
            prop_assert!(zstd_pair(&mut state, [&frames[0], &frames[1]], [sizes[0], sizes[1] + 1]).is_none());
        }
    }

    #[test]
    fn lz4_blocks_decode_together_as_far_as_they_are_needed(parts in vec((data(9000), any::<usize>(), any::<bool>()), 1..5)) {
        let blocks: Vec<_> = parts.iter().map(|(data, ..)| encode_lz4(data)).collect();
        let needed: Vec<_> = parts.iter().map(|(data, cut, all)| if *all { data.len() } else { cut % data.len() }).collect();
        for isa in Isa::available() {
            let mut outputs: Vec<_> = parts.iter().map(|(data, ..)| vec![0; data.len()]).collect();
            let mut streams = blocks.iter().zip(&mut outputs).zip(&needed).map(|((block, output), needed)| (&block[..], &mut output[..], *needed));
            lz4(isa, &mut streams).unwrap();
            for ((output, (data, ..)), &needed) in outputs.iter().zip(&parts).zip(&needed) {
                prop_assert!(output[..needed] == data[..needed], "{}", isa);
            }
        }
    }

    #[test]
    fn a_damaged_lz4_block_is_refused_or_decodes_as_in_liblz4(data in data(2000), damages in vec(any::<(usize, u8, u8)>(), 40)) {
        let block = encode_lz4(&data);
        let len = data.len();
        for block in damages.into_iter().map(|damage| damaged(&block, damage)) {
            let theirs = guarded(len, |output| liblz4(&block, output).map(|()| len));
            let ours = guarded(len, |output| lz4(Isa::best(), &mut std::iter::once((&block[..], output, len))).ok().map(|()| len));
            prop_assert!(ours.is_none() || ours == theirs);
        }
    }

    #[test]
    fn zstd_frames_decode_as_in_libzstd_or_are_declined_if_damaged(
        data in prop_oneof![data(150_000), integers()], level in select(vec![-5, 1, 3, 7, 13]), window in 10..22u32, flags: (bool, bool),
        damages in vec(any::<(usize, u8, u8)>(), 6),
    ) {
        let mut encoder = CCtx::create();
        let mut frame = Vec::with_capacity(zstd_safe::compress_bound(data.len()));
        let flags = [CParameter::ChecksumFlag(flags.0), CParameter::ContentSizeFlag(flags.1)];
        for parameter in [CParameter::CompressionLevel(level), CParameter::WindowLog(window)].into_iter().chain(flags) {
            encoder.set_parameter(parameter).unwrap();
        }
        encoder.compress2(&mut frame, &data).unwrap();
        let mut state = Decompressors::new(Isa::best());
        for isa in Isa::available().filter(|isa| isa.is_vector()) {
            state.isa = isa;
            prop_assert!(guarded(data.len(), |output| state.own_zstd(&frame, output)).as_ref() == Some(&data), "{}", isa);
            prop_assert!(guarded(data.len() - 1, |output| state.own_zstd(&frame, output)).is_none());
        }
        for frame in damages.into_iter().map(|damage| damaged(&frame, damage)) {
            let ours = guarded(data.len(), |output| state.own_zstd(&frame, output));
            prop_assert!(ours.is_none() || ours == guarded(data.len(), |output| DCtx::create().decompress(output, &frame).ok()));
        }
    }
}
