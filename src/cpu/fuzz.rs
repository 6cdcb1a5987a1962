//! The fuzz targets of our own decoders, with c-blosc, liblz4 and libzstd as the oracles.
//!
//! An input is four bytes of options and a payload. The payload is either a stream, or data that the oracle encodes
//! first. Every buffer is an allocation of its exact size, so that a sanitiser sees a step beyond it.

use std::{cell::RefCell, iter};

use zstd_safe::{CCtx, CParameter, DCtx};

use super::{
    Isa, blosc, blosclz,
    compress::{self, Decompressors},
    scratch::Decoder,
    unshuffle::Stores,
};
use crate::zarr::blosc::{Frame, HEADER_BYTES, Header};

/// The most bytes that an input decodes to: three Zstd blocks.
const LARGEST: usize = 384 << 10;

/// Returns what `decode` writes to the start of a buffer of `room` bytes. That must not depend on what the buffer held.
fn decoded(room: usize, mut decode: impl FnMut(&mut [u8]) -> Option<usize>) -> Option<Vec<u8>> {
    let mut once = |stale| {
        let mut output = vec![stale; room];
        decode(&mut output).map(|size| output[..size].to_vec())
    };
    let first = once(0)?;
    assert!(once(0xff).as_ref() == Some(&first), "stale bytes reach the output");
    Some(first)
}

/// Either decoder may be the stricter about a damaged stream, but two results must be the same.
fn assert_agree(ours: Option<&[u8]>, theirs: Option<&[u8]>) {
    assert!(ours.zip(theirs).is_none_or(|(ours, theirs)| ours == theirs), "the oracle decodes it differently");
}

/// The fuzz target whose payload is a Blosc frame, data to compress into one, or a bare LZ4 or BloscLZ stream.
pub fn blosc(input: &[u8]) {
    let Some((&[kind, a, b, c], payload)) = input.split_first_chunk() else { return };
    let size = usize::from(u16::from_le_bytes([a, b]));
    match kind % 4 {
        0 => drop(frame(payload, [a, b, c])),
        1 => assert!(frame(&encode_frame(payload, [a, b, c]), [c, b, a]).as_deref() == Some(payload)),
        2 => lz4(payload, size, size * usize::from(c) / 255),
        _ => drop(decoded(size, |output| blosclz::decode(payload, output))),
    }
}

fn encode_frame(data: &[u8], [a, b, c]: [u8; 3]) -> Vec<u8> {
    let codec = [c"blosclz", c"lz4", c"lz4hc", c"snappy", c"zlib", c"zstd"][usize::from(a % 6)];
    let shuffle = a / 6 % 3;
    let level = a / 18 % 10;
    let typesize = usize::from(b % 24) + 1;
    let block = usize::from(c) * 8;
    let mut frame = vec![0u8; data.len() + HEADER_BYTES];
    let from = data.as_ptr().cast();
    let to = frame.as_mut_ptr().cast();
    let room = frame.len();
    let level = level.into();
    let shuffle = shuffle.into();
    let codec = codec.as_ptr();
    // SAFETY: each pointer comes with the length of its buffer.
    let size =
        unsafe { blosc_src::blosc_compress_ctx(level, shuffle, typesize, data.len(), from, to, room, codec, block, 1) };
    frame[..size as usize].to_vec()
}

/// Decodes a frame whole, and a part of each of its blocks.
fn frame(stored: &[u8], [size, first, count]: [u8; 3]) -> Option<Vec<u8>> {
    let header = Header::parse(stored, stored.len() as u64).ok().filter(|header| header.decoded() <= LARGEST)?;
    let table = Frame::parse(header, stored).ok()?;
    let mut decoder = Decoder::default();
    let size = 1 << (size % 5);
    let whole = decoded(header.decoded(), |output| blosc::frame(&mut decoder, stored, output).ok());
    for (index, block) in (0..header.blocks()).map(|index| (index, header.block(index))) {
        if block.decoded.start % size == 0 && block.decoded.end % size == 0 {
            let first = block.decoded.start / size + usize::from(first) % (block.decoded.len() / size);
            let needed = first * size..block.decoded.end.min((first + 1 + usize::from(count)) * size);
            let part = blosc::view(&mut decoder, &block, &stored[table.extent(index)], size, &needed).map(|view| {
                let mut output = vec![0; needed.len()];
                view.copy(Isa::best(), first, &mut output, Stores::Cached);
                output
            });
            assert!(whole.as_ref().is_none_or(|whole| part.is_ok_and(|part| part == whole[needed])));
        }
    }
    // c-blosc allocates whatever the block size says, so it is given only frames that our decoder has accepted.
    let whole = whole?;
    let mut theirs = vec![0u8; whole.len()];
    let accepted = header.block_bytes() <= LARGEST
        // SAFETY: the frame is as long as its header says, and the output comes with its length.
        && unsafe { blosc_src::blosc_decompress_ctx(stored.as_ptr().cast(), theirs.as_mut_ptr().cast(), theirs.len(), 1) } > 0;
    assert_agree(Some(&whole), accepted.then_some(&theirs));
    Some(whole)
}

/// Decodes a block alone, and together with a copy of which only `needed` bytes are wanted.
fn lz4(block: &[u8], size: usize, needed: usize) {
    let alone =
        |isa| decoded(size, |output| compress::lz4(isa, &mut iter::once((block, output, size))).ok().map(|()| size));
    let ours = alone(Isa::best());
    assert_agree(ours.as_deref(), decoded(size, |output| compress::liblz4(block, output).map(|()| size)).as_deref());
    let mut all = vec![0; size];
    let mut part = vec![0; size];
    let pair = [(block, &mut part[..], needed), (block, &mut all[..], size)];
    assert_eq!(compress::lz4(Isa::best(), &mut pair.into_iter()).is_ok(), ours.is_some());
    assert!(ours.is_none_or(|ours| all == ours && part[..needed] == ours[..needed]));
}

/// The fuzz target whose payload is a Zstd frame, or data to compress into one. Our decoder may decline a frame, but
/// any output that it gives must equal libzstd's.
pub fn zstd(input: &[u8]) {
    thread_local! {
        /// The decoders are kept from one input to the next, as a reader keeps them from one chunk to the next.
        static STATE: RefCell<Decompressors> = RefCell::new(Decompressors::new(Isa::best()));
    }
    let Some((&[kind, a, b, c], payload)) = input.split_first_chunk() else { return };
    let ours =
        |frame: &[u8], room| decoded(room, |output| STATE.with_borrow_mut(|state| state.own_zstd(frame, output)));
    if kind % 4 > 0 {
        let room = u32::from_le_bytes([a, b, c, 0]) as usize % LARGEST;
        let Some(ours) = ours(payload, room) else { return };
        let [mut first, mut second] = [(); 2].map(|()| vec![0; ours.len() + super::copy::OVERRUN]);
        let paired = STATE.with_borrow_mut(|state| state.own_zstd_pair([payload; 2], [&mut first, &mut second]));
        assert!(paired.is_none() || (first.starts_with(&ours) && second.starts_with(&ours)));
        let mut theirs = vec![0; room];
        let size = DCtx::create().decompress(&mut theirs[..], payload).map_err(zstd_safe::get_error_name);
        assert_eq!(size, Ok(ours.len()));
        return assert_agree(Some(&ours), Some(&theirs[..ours.len()]));
    }
    let mut encoder = CCtx::create();
    let mut frame = Vec::with_capacity(zstd_safe::compress_bound(payload.len()));
    // A small window makes several blocks of a small payload.
    let sizes = [CParameter::CompressionLevel(i32::from(a % 24) - 4), CParameter::WindowLog(10 + u32::from(b % 4))];
    for parameter in
        sizes.into_iter().chain([CParameter::ChecksumFlag(c & 1 > 0), CParameter::ContentSizeFlag(c & 2 > 0)])
    {
        encoder.set_parameter(parameter).expect("the parameter is in range");
    }
    encoder.compress2(&mut frame, payload).expect("the frame has room");
    assert!(!Isa::best().is_vector() || ours(&frame, payload.len()).as_deref() == Some(payload));
}
