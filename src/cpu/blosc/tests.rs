//! c-blosc writes the frames, and is the oracle.

use std::ffi::CStr;

use proptest::{collection::vec, prelude::*, sample::select};

use super::*;
use crate::cpu::{Isa, unshuffle::Stores};

fn encode(data: &[u8], codec: &CStr, (level, shuffle): (i32, i32), (typesize, block): (usize, usize)) -> Vec<u8> {
    let mut frame = vec![0u8; data.len() + blosc::HEADER_BYTES];
    let from = data.as_ptr().cast();
    let to = frame.as_mut_ptr().cast();
    let room = frame.len();
    let codec = codec.as_ptr();
    // SAFETY: each pointer comes with the length of its buffer.
    let size =
        unsafe { blosc_src::blosc_compress_ctx(level, shuffle, typesize, data.len(), from, to, room, codec, block, 1) };
    frame.truncate(size.try_into().unwrap());
    frame
}

/// Data with runs, far repeats and noise, and its frame.
fn frames() -> impl Strategy<Value = (Vec<u8>, Vec<u8>)> {
    let codec = select(vec![c"blosclz", c"lz4", c"lz4hc", c"snappy", c"zlib", c"zstd"]);
    let parts = vec((vec(any::<u8>(), 1..40), 1..300usize), 1..12);
    let sizes = (select(vec![1, 2, 3, 4, 8, 16, 24]), select(vec![0, 128, 1000, 4096, 16_384]));
    (codec, 0..3i32, 0..10i32, sizes, parts, 1..8usize).prop_map(
        |(codec, shuffle, level, (typesize, block), parts, times)| {
            let data =
                parts.iter().flat_map(|(part, repeats)| part.repeat(*repeats)).collect::<Vec<u8>>().repeat(times);
            let frame = encode(&data, codec, (level, shuffle), (typesize, block));
            (data, frame)
        },
    )
}

#[test]
fn two_small_zstd_blocks_expand_together_to_what_each_decodes_to() {
    let data: Vec<u8> = (0..25_000u32).flat_map(|index| (index * index % 1009).to_le_bytes()).collect();
    for (shuffle, isa) in (0..3).flat_map(|shuffle| Isa::available().map(move |isa| (shuffle, isa))) {
        let stored = encode(&data, c"zstd", (1, shuffle), (4, 64 << 10));
        let table = Frame::parse(Header::parse(&stored, stored.len() as u64).unwrap(), &stored).unwrap();
        let blocks = [0, 1].map(|index| table.header.block(index));
        let frames = [0, 1].map(|index| pairable(&blocks[index], &stored[table.extent(index)]).unwrap());
        let sizes = blocks.each_ref().map(|block| block.decoded.len());
        let mut room = Buffer::default();
        let expanded = expand_pair(&mut Decompressors::new(isa), frames, sizes, &mut room);
        assert_eq!(expanded.is_some(), isa.is_vector());
        for (block, stored) in blocks.iter().zip(expanded.into_iter().flatten()) {
            let mut decoder = Decoder::default();
            let mut output = vec![0; block.decoded.len()];
            let view = view(&mut decoder, block, stored, 4, &block.decoded).unwrap();
            view.copy(isa, block.decoded.start / 4, &mut output, Stores::Cached);
            assert!(output == data[block.decoded.clone()], "shuffle {shuffle}, {isa}");
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(200))]

    #[test]
    fn frames_decode_whole_and_in_part((data, stored) in frames(), size in select(vec![1, 2, 4, 8]), cut: (usize, usize)) {
        let mut decoder = Decoder::default();
        let mut output = vec![0; data.len()];
        prop_assert_eq!(frame(&mut decoder, &stored, &mut output).unwrap(), data.len());
        prop_assert!(output == data);

        let table = Frame::parse(Header::parse(&stored, stored.len() as u64).unwrap(), &stored).unwrap();
        for (index, block) in (0..table.header.blocks()).map(|index| (index, table.header.block(index))) {
            if block.decoded.start % size == 0 && block.decoded.end % size == 0 {
                let first = block.decoded.start / size + cut.0 % (block.decoded.len() / size);
                let needed = first * size..(first + 1 + cut.1 % (block.decoded.end / size - first)) * size;
                let mut output = vec![0; needed.len()];
                view(&mut decoder, &block, &stored[table.extent(index)], size, &needed).unwrap().copy(Isa::best(), first, &mut output, Stores::Cached);
                prop_assert!(output == data[needed]);
            }
        }
    }

    #[test]
    fn a_cut_frame_is_an_error_and_a_changed_one_never_a_panic((data, mut stored) in frames(), at: usize, bit in 0..8u8) {
        let mut decoder = Decoder::default();
        let mut output = vec![0; data.len()];
        prop_assert!(frame(&mut decoder, &stored[..at % stored.len()], &mut output).is_err());
        for at in [at % stored.len(), at % stored.len().min(32)] {
            stored[at] ^= 1u8 << bit;
            if let Err(error) = frame(&mut decoder, &stored, &mut output) {
                prop_assert_eq!(error.kind(), crate::ErrorKind::Corrupt);
            }
        }
    }
}
