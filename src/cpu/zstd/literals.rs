//! Decodes the literals sections of two blocks together.
//!
//! Where a Huffman code begins depends on the code before it, so one stream yields a literal only about every seven
//! cycles. A block has four streams, and the eight streams of two blocks keep a core busy.
//!
//! Decoding goes in *rounds*: each stream loads 64 bits, and takes five codes from them. The inner loop only *notes*
//! the table entries, and a vectorised loop extracts their literals afterwards.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::{array, ops::Range};

use super::{
    super::copy::OVERRUN,
    BLOCK_BYTES,
    huffman::{HuffmanTable, LONGEST},
    number,
    stored::{PADDING, StoredBlock},
    table::FseTable,
    take,
};

const STREAMS: usize = 4;

/// The number of codes that one 64-bit load is sure to hold.
const ROUND: usize = 5;

/// The number of rounds whose entries are noted before their literals are extracted.
const ROUNDS: usize = 64;

const _: () = assert!(ROUND * ROUNDS * LONGEST as usize / 8 + 16 <= PADDING, "a batch may run off a block's start");

/// One of a block's Huffman streams, which is read from its last bit to its first.
#[derive(Clone, Default)]
struct HuffmanStream {
    /// The bits of the stored block that are still to be read.
    bits: Range<usize>,
    /// The positions of the literals that are still to be decoded.
    output: Range<usize>,
}

/// The literals of one block.
#[repr(C, align(64))]
struct BlockLiterals {
    /// For each stream, the entries of the current rounds, and the address that its window was loaded from.
    notes: [[[u16; ROUND]; ROUNDS]; STREAMS],
    places: [*const u8; STREAMS],
    codes: HuffmanTable,
    streams: [HuffmanStream; STREAMS],
    /// A buffer whose first `count` bytes are this block's literals.
    bytes: Vec<u8>,
    count: usize,
}

#[derive(Default)]
pub struct Literals {
    lanes: [BlockLiterals; 2],
    /// The lane with the latest Huffman table, which the next block may repeat.
    latest: Option<usize>,
    weights: FseTable,
}

impl Default for BlockLiterals {
    fn default() -> Self {
        let (codes, streams) = Default::default();
        Self {
            notes: [[[0; _]; _]; _],
            places: [std::ptr::null(); _],
            codes,
            streams,
            bytes: vec![0; BLOCK_BYTES + OVERRUN],
            count: 0,
        }
    }
}

impl Literals {
    pub fn start_frame(&mut self) {
        self.latest = None;
    }

    pub fn clear(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.streams = Default::default());
    }

    /// Reads the header and the table of the literals section in a block of `len` bytes, and returns where the section
    /// ends.
    pub fn start_block(&mut self, index: usize, stored: &StoredBlock, len: usize) -> Option<usize> {
        let [lane, other] = self.lanes.get_disjoint_mut([index, 1 - index]).ok()?;
        let input = &mut stored.block().get(..len)?;
        let (kind, format) = input.first().map(|first| (first & 3, usize::from(first >> 2 & 3)))?;
        if kind < 2 {
            lane.count = if format & 1 == 0 { number(input, 1)? >> 3 } else { number(input, format / 2 + 2)? >> 4 };
            let output = lane.bytes[..BLOCK_BYTES].get_mut(..lane.count)?;
            match kind {
                0 => output.copy_from_slice(take(input, lane.count)?),
                _ => output.fill(take(input, 1)?[0]),
            }
            return Some(len - input.len());
        }
        let (bytes, bits) = [(3, 10), (3, 10), (4, 14), (5, 18)][format];
        let sizes = number(input, bytes)? >> 4;
        let section = &mut take(input, sizes >> bits)?;
        let end = bytes + (sizes >> bits);
        lane.count = Some(sizes & ((1 << bits) - 1)).filter(|count| (1..=BLOCK_BYTES).contains(count))?;
        if kind == 2 {
            lane.codes.read(section, &mut self.weights)?;
        } else if self.latest? != index {
            lane.codes.clone_from(&other.codes);
        }
        self.latest = Some(index);

        let sizes =
            if format == 0 { None } else { Some([number(section, 2)?, number(section, 2)?, number(section, 2)?]) };
        let mut start = end - section.len();
        let mut first = 0;
        let each = lane.count.div_ceil(STREAMS);
        let leading = sizes.into_iter().flatten().map(|size| Some((size, each)));
        for (stream, part) in lane.streams.iter_mut().zip(leading.chain([None])) {
            let (size, count) = part.or_else(|| Some((end.checked_sub(start)?, lane.count.checked_sub(first)?)))?;
            *stream = HuffmanStream { bits: stored.bits(start..start + size)?, output: first..first + count };
            (start, first) = (start + size, first + count);
        }
        // Fewer literals than this cannot fill their streams evenly, and libzstd refuses them.
        (format == 0 || lane.count >= 6).then_some(end)
    }

    /// Decodes the sections that [`Self::start_block`] has started.
    #[inline(always)]
    pub fn decode(&mut self, stored: [&StoredBlock; 2]) -> Option<()> {
        #[cfg(target_arch = "x86_64")]
        decode_rounds(&mut self.lanes, stored, x86::rounds)?;
        #[cfg(not(target_arch = "x86_64"))]
        decode_rounds(&mut self.lanes, stored, rounds)?;
        for (lane, stored) in self.lanes.iter_mut().zip(stored) {
            decode_rounds(array::from_mut(lane), [stored], rounds)?;
            for HuffmanStream { mut bits, output } in std::mem::take(&mut lane.streams) {
                for literal in &mut lane.bytes[output] {
                    let entry = lane.codes.0[stored.below(bits.end, LONGEST) as usize];
                    bits.end = Some(bits.end - usize::from(entry & 0xff)).filter(|&end| end >= bits.start)?;
                    *literal = (entry >> 8) as u8;
                }
                bits.is_empty().then_some(())?;
            }
        }
        Some(())
    }

    /// Returns a block's literals, followed by [`OVERRUN`] spare bytes.
    pub fn decoded(&self, lane: usize) -> &[u8] {
        &self.lanes[lane].bytes[..self.lanes[lane].count + OVERRUN]
    }
}

/// Decodes as many whole rounds as all the streams have. `note` is [`rounds`], or its twin in assembly.
#[inline(always)]
fn decode_rounds<const N: usize>(
    lanes: &mut [BlockLiterals; N],
    stored: [&StoredBlock; N],
    note: Rounds<N>,
) -> Option<()> {
    let mut left = lanes.iter().flat_map(|lane| &lane.streams).map(|stream| stream.output.len() / ROUND).min()?;
    while left > 0 {
        let count = left.min(ROUNDS);
        let mut windows = [[0; STREAMS]; N];
        for ((lane, windows), stored) in lanes.iter_mut().zip(&mut windows).zip(stored) {
            let ends = lane.streams.each_ref().map(|stream| stream.bits.end);
            *windows = ends.map(|end| 1 << (end.wrapping_neg() % 8));
            lane.places = ends.map(|end| stored.as_ptr().wrapping_add(end.div_ceil(8) - 8));
        }
        // SAFETY: no stream has run off its start, and so many rounds take less than the padding. The decoder's caller
        // promised the instructions.
        unsafe { note(lanes, &mut windows, count) };
        for ((BlockLiterals { notes, places, streams, bytes, .. }, windows), stored) in
            lanes.iter_mut().zip(windows).zip(stored)
        {
            for (index, HuffmanStream { bits, output }) in streams.iter_mut().enumerate() {
                let loaded = places[index].addr() + 8 - stored.as_ptr().addr();
                bits.end =
                    Some(8 * loaded - windows[index].trailing_zeros() as usize).filter(|&end| end >= bits.start)?;
                for (literal, entry) in
                    bytes[output.start..][..count * ROUND].iter_mut().zip(notes[index].as_flattened())
                {
                    *literal = (entry >> 8) as u8;
                }
                output.start += count * ROUND;
            }
        }
        left -= count;
    }
    Some(())
}

type Rounds<const N: usize> = unsafe fn(&mut [BlockLiterals; N], &mut [[u64; STREAMS]; N], usize);

/// Notes the table entries of `count` rounds of every stream. A stream's window is the eight bytes at its place,
/// shifted so that the next bit is at the top. The lowest set bit is a sentinel, which shows how many bits have been
/// consumed since the load.
///
/// # Safety
///
/// `count` must be from 1 to [`ROUNDS`]. Eight bytes must be readable at each place, and before it the bytes of `count`
/// rounds. On x86-64 the CPU must have BMI1 and BMI2.
#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "bmi1,bmi2"))]
unsafe fn rounds<const N: usize>(lanes: &mut [BlockLiterals; N], moved: &mut [[u64; STREAMS]; N], count: usize) {
    let mut windows = *moved;
    for round in 0..count.min(ROUNDS) {
        for (lane, windows) in lanes.iter_mut().zip(&mut windows) {
            for (window, place) in windows.iter_mut().zip(&mut lane.places) {
                let taken = window.trailing_zeros();
                *place = place.wrapping_sub(taken as usize / 8);
                // SAFETY: the caller's.
                *window = (u64::from_le_bytes(unsafe { place.cast::<[u8; 8]>().read() }) | 1) << (taken % 8);
            }
        }
        for step in 0..ROUND {
            for (lane, windows) in lanes.iter_mut().zip(&mut windows) {
                for (notes, window) in lane.notes.iter_mut().zip(windows) {
                    let entry = lane.codes.0[(*window >> (u64::BITS - LONGEST)) as usize];
                    notes[round][step] = entry;
                    *window = window.wrapping_shl(entry.into());
                }
            }
        }
    }
    *moved = windows;
}
