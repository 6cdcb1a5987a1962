//! c-blosc writes the frames, and is the oracle.

use proptest::{collection::vec, prelude::*, sample::select};

use super::*;
use crate::cpu::{Isa, unshuffle::Stores};

/// Data with runs, far repeats and noise, and its frame.
fn frames() -> impl Strategy<Value = (Vec<u8>, Vec<u8>)> {
    let codec = select(vec![c"blosclz", c"lz4", c"lz4hc", c"snappy", c"zlib", c"zstd"]);
    let parts = vec((vec(any::<u8>(), 1..40), 1..300usize), 1..12);
    let sizes = (select(vec![1, 2, 3, 4, 8, 16, 24]), select(vec![0, 128, 1000, 4096, 16_384]));
    (codec, 0..3i32, 0..10i32, sizes, parts, 1..8usize).prop_map(
        |(codec, shuffle, level, (typesize, block), parts, times)| {
            let data =
                parts.iter().flat_map(|(part, repeats)| part.repeat(*repeats)).collect::<Vec<u8>>().repeat(times);
            let mut frame = vec![0u8; data.len() + blosc::HEADER_BYTES];
            let (from, to, room) = (data.as_ptr().cast(), frame.as_mut_ptr().cast(), frame.len());
            // SAFETY: each pointer comes with the length of its buffer.
            let size = unsafe {
                blosc_src::blosc_compress_ctx(
                    level,
                    shuffle,
                    typesize,
                    data.len(),
                    from,
                    to,
                    room,
                    codec.as_ptr(),
                    block,
                    1,
                )
            };
            frame.truncate(size.try_into().unwrap());
            (data, frame)
        },
    )
}

proptest! {
    #![proptest_config(crate::testing::seeded(200))]

    #[test]
    fn frames_decode_whole_and_in_part((data, stored) in frames(), size in select(vec![1, 2, 4, 8]), cut: (usize, usize)) {
        let (mut decoder, mut output) = (Decoder::default(), vec![0; data.len()]);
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
        let (mut decoder, mut output) = (Decoder::default(), vec![0; data.len()]);
        prop_assert!(frame(&mut decoder, &stored[..at % stored.len()], &mut output).is_err());
        for at in [at % stored.len(), at % stored.len().min(32)] {
            stored[at] ^= 1u8 << bit;
            if let Err(error) = frame(&mut decoder, &stored, &mut output) {
                prop_assert_eq!(error.kind(), crate::ErrorKind::Corrupt);
            }
        }
    }
}
