//! Decodes the literals sections of two blocks together.
//!
//! Where a Huffman code begins depends on the one before, so a stream gives a literal only every seven cycles or so.
//! A block has four streams, and two blocks have enough to keep a core busy.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::{array, ops::Range};

use super::{
    super::copy::OVERRUN,
    BLOCK_BYTES,
    huffman::{Codes, LONGEST},
    number,
    stored::{PADDING, Stored},
    table::Table,
    take,
};

const STREAMS: usize = 4;

/// The codes that one load is sure to hold.
const ROUND: usize = 5;

/// Rounds whose entries are noted before their literals are picked out.
const ROUNDS: usize = 64;

const _: () = assert!(ROUND * ROUNDS * LONGEST as usize / 8 + 16 <= PADDING, "a batch may run off a block's start");

/// A stream is read from its last bit to its first.
#[derive(Clone, Default)]
struct Stream {
    /// The bits of the stored block that are still to be read.
    bits: Range<usize>,
    /// The literals that are still to come.
    output: Range<usize>,
}

/// The literals of one block.
#[repr(C, align(64))]
struct Lane {
    /// For each stream, the entries of the rounds in hand, and where its window was loaded from.
    notes: [[[u16; ROUND]; ROUNDS]; STREAMS],
    places: [*const u8; STREAMS],
    codes: Codes,
    streams: [Stream; STREAMS],
    /// The first `count` are this block's.
    bytes: Vec<u8>,
    count: usize,
}

#[derive(Default)]
pub struct Literals {
    lanes: [Lane; 2],
    /// The lane whose codes a block may repeat.
    latest: Option<usize>,
    weights: Table,
}

impl Default for Lane {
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

    /// Reads the header and the table of the section that begins a block of `len` bytes, and gives where it ends.
    pub fn start_block(&mut self, index: usize, stored: &Stored, len: usize) -> Option<usize> {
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
            *stream = Stream { bits: stored.bits(start..start + size)?, output: first..first + count };
            (start, first) = (start + size, first + count);
        }
        // Fewer literals than this cannot fill their streams evenly, and libzstd refuses them.
        (format == 0 || lane.count >= 6).then_some(end)
    }

    /// Decodes the sections that were started.
    #[inline(always)]
    pub fn decode(&mut self, stored: [&Stored; 2]) -> Option<()> {
        #[cfg(target_arch = "x86_64")]
        decode_rounds(&mut self.lanes, stored, x86::rounds)?;
        #[cfg(not(target_arch = "x86_64"))]
        decode_rounds(&mut self.lanes, stored, rounds)?;
        for (lane, stored) in self.lanes.iter_mut().zip(stored) {
            decode_rounds(array::from_mut(lane), [stored], rounds)?;
            for Stream { mut bits, output } in std::mem::take(&mut lane.streams) {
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

    /// A block's literals, and [`OVERRUN`] spare bytes.
    pub fn decoded(&self, lane: usize) -> &[u8] {
        &self.lanes[lane].bytes[..self.lanes[lane].count + OVERRUN]
    }
}

/// Decodes as many rounds as every stream has, by a function that does as [`rounds`].
#[inline(always)]
fn decode_rounds<const N: usize>(lanes: &mut [Lane; N], stored: [&Stored; N], note: Rounds<N>) -> Option<()> {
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
        for ((Lane { notes, places, streams, bytes, .. }, windows), stored) in lanes.iter_mut().zip(windows).zip(stored)
        {
            for (index, Stream { bits, output }) in streams.iter_mut().enumerate() {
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

type Rounds<const N: usize> = unsafe fn(&mut [Lane; N], &mut [[u64; STREAMS]; N], usize);

/// Notes the entries of `count` rounds of every stream. A stream's window is the eight bytes at its place, with the next
/// bit at the top. The lowest bit that is set is a mark, which shows how far the window has moved since it was loaded.
///
/// # Safety
///
/// `count` is from 1 to [`ROUNDS`]. Each place must have eight bytes, and before it those of so many rounds. On x86-64
/// the CPU must have BMI1 and BMI2.
#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "bmi1,bmi2"))]
unsafe fn rounds<const N: usize>(lanes: &mut [Lane; N], moved: &mut [[u64; STREAMS]; N], count: usize) {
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
