//! Decodes the sequences sections of two blocks together.
//!
//! A section's bits are read from the last to the first, and where a sequence begins depends on the one before. So
//! one loop does only what finding the next needs, for two blocks in turn to fill each other's waits, and notes what
//! it saw. A second loop, which is vectorised, makes the numbers from the notes.

use std::ops::Range;

use super::{
    BLOCK_BYTES, number,
    table::{Entry, FIELDS, STATES, Table},
};

/// Sequences that are noted before their numbers are made.
pub const BATCH: usize = 128;

/// Bytes before a block, so that a batch that runs off its start stays in bounds. A sequence takes under 96 bits.
const PADDING: usize = 12 * BATCH + 8;

const STREAM_BYTES: usize = PADDING + BLOCK_BYTES + 8;

/// The most bits that one load is sure to hold.
const WINDOW: usize = 56;

/// The fields, by the order of their tables.
const LITERAL: usize = 0;
const OFFSET: usize = 1;
const MATCH: usize = 2;

/// The numbers of some sequences.
#[derive(Clone)]
#[repr(C, align(64))]
pub struct Batch {
    pub literals: [u32; BATCH],
    /// Three more than the distance, or from 1 to 3 for one that was used recently.
    pub offsets: [u32; BATCH],
    pub matches: [u32; BATCH],
    pub len: usize,
}

/// How far the decoding of a block is.
#[derive(Clone, Copy, Default)]
struct Place {
    states: [usize; 3],
    /// The bits of the lane's `bytes` from this one on have been read.
    position: usize,
}

/// The sequences of one block.
#[repr(C, align(64))]
struct Lane {
    /// For each sequence of the batch in hand, its bits and the entry of each field.
    windows: [u64; BATCH],
    entries: [[Entry; BATCH]; 3],
    tables: [Table; 3],
    place: Place,
    /// [`PADDING`], the block and eight more bytes.
    bytes: [u8; STREAM_BYTES],
    /// The bit of `bytes` at which the stream begins, and so its reading ends.
    first: usize,
    /// Sequences that are still to be noted.
    left: usize,
    /// The first `decoded` are this block's.
    batches: Vec<Batch>,
    decoded: usize,
}

#[derive(Default)]
pub struct Sequences {
    lanes: [Lane; 2],
    /// The lane whose tables a block may repeat.
    latest: usize,
}

impl Default for Lane {
    fn default() -> Self {
        let ((tables, place, batches), bytes) = (Default::default(), [0; STREAM_BYTES]);
        let (windows, entries) = ([0; BATCH], [[Entry::default(); BATCH]; 3]);
        Self { windows, entries, tables, place, bytes, first: 0, left: 0, batches, decoded: 0 }
    }
}

/// The low bits of `number`, as many as the low byte of `count` says, which is less than 32.
#[inline(always)]
fn low_bits(number: u32, count: u32) -> u32 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the decoder's caller promised BMI2.
    return unsafe { std::arch::x86_64::_bzhi_u32(number, count) };
    #[cfg(not(target_arch = "x86_64"))]
    return number & !(u32::MAX << (count & 31));
}

impl Sequences {
    pub fn start_frame(&mut self) {
        for lane in &mut self.lanes {
            lane.left = 0;
            lane.tables.iter_mut().for_each(|table| table.log = None);
        }
    }

    /// Room for a lane's block, and for a few bytes after it.
    pub fn block(&mut self, lane: usize) -> &mut [u8] {
        &mut self.lanes[lane].bytes[PADDING..]
    }

    /// Reads the header and the tables of the section at this place in a lane's block.
    pub fn start_block(&mut self, index: usize, section: Range<usize>) -> Option<()> {
        let ([lane, other], end) = (self.lanes.get_disjoint_mut([index, 1 - index]).ok()?, PADDING + section.end);
        let input = &mut lane.bytes[..STREAM_BYTES - 8].get(PADDING + section.start..end)?;
        lane.decoded = 0;
        lane.left = match number(input, 1)? {
            255 => number(input, 2)? + 0x7f00,
            high @ 128.. => (high - 128) << 8 | number(input, 1)?,
            count => count,
        };
        if lane.left == 0 {
            return input.is_empty().then_some(());
        }
        // A match is three bytes at least.
        let modes = Some(number(input, 1)? as u8).filter(|modes| modes & 3 == 0 && lane.left <= BLOCK_BYTES / 3)?;
        for (field, shift) in [(LITERAL, 6), (OFFSET, 4), (MATCH, 2)] {
            let latest = (self.latest != index).then_some(&other.tables[field]);
            lane.tables[field].update(&FIELDS[field], modes >> shift & 3, input, latest)?;
        }
        self.latest = index;
        let start = end - input.len();
        lane.start_stream(start..end)
    }

    /// Decodes the sections that were started, and calls `meanwhile` for each two batches.
    #[inline(always)]
    pub fn decode(&mut self, mut meanwhile: impl FnMut()) -> Option<()> {
        // The last sequence of a section is of its own kind.
        while self.lanes.iter().all(|lane| lane.left > BATCH) {
            meanwhile();
            let starts = self.lanes.each_ref().map(|lane| lane.place);
            // SAFETY: the decoder's caller promised the instructions.
            unsafe { note_short(&mut self.lanes, BATCH) };
            for (lane, start) in self.lanes.iter_mut().zip(starts) {
                lane.finish_batch(start)?;
            }
        }
        for lane in &mut self.lanes {
            while lane.left > 0 {
                let (start, count) = (lane.place, lane.left - 1);
                // SAFETY: as above.
                unsafe { note_short(std::array::from_mut(lane), count) };
                lane.finish_batch(start)?;
            }
        }
        Some(())
    }

    pub fn decoded(&self, lane: usize) -> &[Batch] {
        &self.lanes[lane].batches[..self.lanes[lane].decoded]
    }
}

/// Notes the first `count` sequences of each lane's batch, as if each fitted one load. One that does not spoils the
/// notes from there on, but leaves every state within its table. As a function of its own, this has every register.
///
/// # Safety
///
/// On x86-64 the CPU must have BMI1 and BMI2.
#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "bmi1,bmi2"))]
unsafe fn note_short<const N: usize>(lanes: &mut [Lane; N], count: usize) {
    let mut places = lanes.each_ref().map(|lane| lane.place);
    for index in 0..count.min(BATCH) {
        for (lane, Place { states, position }) in lanes.iter_mut().zip(&mut places) {
            // SAFETY: a state is always one of its table, and the position is at least a window into the padding.
            let (entries, window) = unsafe {
                let entries =
                    [LITERAL, OFFSET, MATCH].map(|field| *lane.tables[field].entries.get_unchecked(states[field]));
                (
                    entries,
                    u64::from_le_bytes(lane.bytes.as_ptr().add(*position / 8).sub(WINDOW / 8).cast::<[u8; 8]>().read()),
                )
            };
            for field in [LITERAL, OFFSET, MATCH] {
                lane.entries[field][index] = entries[field];
            }
            let two = entries[OFFSET].0.wrapping_add(entries[MATCH].0);
            let taken = Entry(two.wrapping_add(entries[LITERAL].0)).bits() as usize;
            let window = window.wrapping_shr(((*position % 8) | WINDOW).wrapping_sub(taken) as u32);
            lane.windows[index] = window;
            *position -= taken;
            for (field, skipped) in [(OFFSET, 0), (MATCH, entries[OFFSET].0), (LITERAL, two)] {
                states[field] = entries[field].state()
                    + low_bits((window as u32).wrapping_shr(skipped as u32), entries[field].0 as u32) as usize;
            }
        }
    }
    lanes.iter_mut().zip(places).for_each(|(lane, place)| lane.place = place);
}

impl Lane {
    fn start_stream(&mut self, stream: Range<usize>) -> Option<()> {
        // The highest bit that is set marks the end.
        let mark = self.bytes[stream.clone()].last()?.checked_ilog2()? as usize;
        (self.first, self.place.position) = (8 * stream.start, 8 * (stream.end - 1) + mark);
        for field in [LITERAL, OFFSET, MATCH] {
            self.place.states[field] = self.read(self.tables[field].log?.into()) as usize;
        }
        let empty = Batch { literals: [0; BATCH], offsets: [0; BATCH], matches: [0; BATCH], len: 0 };
        self.batches.resize(self.batches.len().max(self.left.div_ceil(BATCH)), empty);
        (self.place.position >= self.first).then_some(())
    }

    fn read(&mut self, bits: u64) -> u32 {
        self.place.position -= bits as usize;
        let window = self.bytes[self.place.position / 8..].first_chunk().expect("eight bytes follow the stream");
        (u64::from_le_bytes(*window) >> (self.place.position % 8) & ((1 << bits) - 1)) as u32
    }

    /// Notes the last sequence of a section if it is due, and makes the numbers of a batch that began at `start`. It checks
    /// that the sequences took no more bits than there are, and the last exactly those.
    #[inline(always)]
    fn finish_batch(&mut self, start: Place) -> Option<()> {
        let len = self.left.min(BATCH);
        self.left -= len;
        if self.left == 0 {
            self.note_any(len - 1, true);
        }
        // A second round is needed only if a sequence took more bits than one load holds.
        while self.make_numbers(len) > WINDOW as u64 {
            self.place = start;
            (0..len).for_each(|index| self.note_any(index, self.left == 0 && index + 1 == len));
        }
        self.decoded += 1;
        (if self.left == 0 { self.place.position == self.first } else { self.place.position >= self.first })
            .then_some(())
    }

    /// Makes the numbers from the notes, and gives the most bits that those say a sequence took.
    #[inline(always)]
    fn make_numbers(&mut self, len: usize) -> u64 {
        let (batch, mut most) = (&mut self.batches[self.decoded], 0);
        for index in 0..len.min(BATCH) {
            let [literal, offset, matched] = [LITERAL, OFFSET, MATCH].map(|field| self.entries[field][index]);
            let sum = Entry(literal.0.wrapping_add(offset.0).wrapping_add(matched.0));
            let mut window = self.windows[index] >> (sum.0 & 63);
            most = most.max(sum.bits());
            for (entry, numbers) in
                [(literal, &mut batch.literals), (matched, &mut batch.matches), (offset, &mut batch.offsets)]
            {
                numbers[index] = entry.value() + (window & !(u64::MAX << (entry.value_bits() & 63))) as u32;
                window >>= entry.value_bits() & 63;
            }
        }
        batch.len = len;
        most
    }

    /// Notes any one sequence, as entries that need no more bits. The `last` of a block leads to no further state.
    #[cold]
    fn note_any(&mut self, index: usize, last: bool) {
        let entries =
            [LITERAL, OFFSET, MATCH].map(|field| self.tables[field].entries[self.place.states[field] % STATES]);
        for field in [OFFSET, MATCH, LITERAL] {
            self.entries[field][index] =
                Entry::new(entries[field].value() + self.read(entries[field].value_bits()), 0, 0, 0);
        }
        for field in [LITERAL, MATCH, OFFSET].into_iter().filter(|_| !last) {
            self.place.states[field] = entries[field].state() + self.read(entries[field].state_bits()) as usize;
        }
    }
}
