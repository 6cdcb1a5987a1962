//! Decodes the sequences sections of two blocks together.
//!
//! A section's bits are read from the last to the first, and where a sequence begins depends on the one before. So the
//! first loop does only what it takes to find the next sequence, and *notes* the codes and bits that it saw. It
//! alternates between two blocks, so that the CPU overlaps their dependency chains. A second loop, which is vectorised,
//! computes the lengths and offsets from the notes.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::{array, ops::Range};

use super::{
    BLOCK_BYTES, number,
    stored::{PADDING, StoredBlock},
    table::{ALPHABETS, Code, FseTable, STATES},
};

/// The number of sequences that are noted before their lengths and offsets are computed.
pub const BATCH: usize = 128;

const _: () = assert!(12 * BATCH + 8 <= PADDING, "a batch may run off a block's start, by 96 bits a sequence");

/// The most bits that one load is sure to hold.
const WINDOW: usize = 56;

/// The bits of a window that are left for a sequence's extra bits, since its three states take up to 26.
const VALUE_BITS: u32 = 30;

/// The three fields of a sequence, numbered in the order of their tables.
const LITERAL: usize = 0;
const OFFSET: usize = 1;
const MATCH: usize = 2;

/// The literal lengths, offsets and match lengths of up to [`BATCH`] sequences.
#[derive(Clone)]
#[repr(C, align(64))]
pub struct SequenceBatch {
    pub literals: [u32; BATCH],
    /// Each offset is the distance plus three, or else from 1 to 3 for a repeat offset.
    pub offsets: [u32; BATCH],
    pub matches: [u32; BATCH],
    pub len: usize,
}

/// The FSE states and the bit position of a block's sequence decoder.
#[derive(Clone, Copy, Default)]
struct ReaderState {
    states: [usize; 3],
    /// The bits of the stored block from this one on have been read.
    position: usize,
}

/// The sequences of one block.
#[repr(C, align(64))]
struct BlockSequences {
    /// For each sequence of the current batch, its extra bits, and the code of each field.
    values: [u32; BATCH],
    codes: [[Code; BATCH]; 3],
    tables: [FseTable; 3],
    place: ReaderState,
    /// The stored block. It lies in this struct so that the noting loop reaches it from the same base register.
    stored: StoredBlock,
    /// The position of the stream's first bit, at which reading backwards must end.
    first: usize,
    /// The number of sequences that are still to be noted.
    left: usize,
    /// A buffer whose first `decoded` batches belong to this block.
    batches: Vec<SequenceBatch>,
    decoded: usize,
}

pub struct Sequences {
    lanes: [BlockSequences; 2],
    /// The lane with the latest tables, which the next block may repeat.
    latest: usize,
}

/// The struct is built directly on the heap, since a caller's thread may have a smaller stack than it needs.
impl Default for Box<Sequences> {
    fn default() -> Self {
        let mut sequences = Box::<Sequences>::new_zeroed();
        // SAFETY: every field but those that are written here is made of numbers.
        unsafe {
            for index in 0..2 {
                let lane = &raw mut (*sequences.as_mut_ptr()).lanes[index];
                (&raw mut (*lane).tables).write(Default::default());
                (&raw mut (*lane).batches).write(Vec::new());
            }
            sequences.assume_init()
        }
    }
}

/// Returns the low bits of `number`. The low byte of `count` says how many, and must be less than 32.
#[inline(always)]
fn low_bits(number: u32, count: u32) -> u32 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the decoder's caller promised BMI2.
    return unsafe { std::arch::x86_64::_bzhi_u32(number, count) };
    #[cfg(not(target_arch = "x86_64"))]
    return number & !(u32::MAX << (count & 31));
}

impl Sequences {
    pub fn start_frame(&mut self, lane: usize) {
        self.lanes[lane].tables.iter_mut().for_each(|table| table.log = None);
        self.latest = lane;
    }

    pub fn clear(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.left = 0);
    }

    /// Returns the stored block of each lane.
    pub fn stored(&self) -> [&StoredBlock; 2] {
        self.lanes.each_ref().map(|lane| &lane.stored)
    }

    /// See [`StoredBlock::room`].
    pub fn room(&mut self, lane: usize) -> &mut [u8] {
        self.lanes[lane].stored.room()
    }

    /// Reads the header and the tables of the section at this place in a lane's block.
    pub fn start_block(&mut self, index: usize, section: Range<usize>) -> Option<()> {
        let [lane, other] = self.lanes.get_disjoint_mut([index, 1 - index]).ok()?;
        let end = section.end;
        let input = &mut lane.stored.block().get(section)?;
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
            lane.tables[field].update(&ALPHABETS[field], modes >> shift & 3, input, latest)?;
        }
        self.latest = index;
        let start = end - input.len();
        lane.start_stream(start..end)
    }

    /// Decodes the sections that [`Self::start_block`] has started, and calls `meanwhile` before each pair of batches.
    #[inline(always)]
    pub fn decode(&mut self, mut meanwhile: impl FnMut()) -> Option<()> {
        // The last sequence of a section has no state update, so the batch that holds it is left to the next loop.
        while self.lanes.iter().all(|lane| lane.left > BATCH) {
            meanwhile();
            let starts = self.lanes.each_ref().map(|lane| lane.place);
            // SAFETY: the decoder's caller promised the instructions.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                x86::note_short_sequences(&mut self.lanes);
                #[cfg(not(target_arch = "x86_64"))]
                note_short_sequences(&mut self.lanes, BATCH);
            }
            for (lane, start) in self.lanes.iter_mut().zip(starts) {
                lane.finish_batch(start)?;
            }
        }
        for lane in &mut self.lanes {
            while lane.left > 0 {
                let start = lane.place;
                let count = lane.left - 1;
                // SAFETY: as above.
                unsafe { note_short_sequences(array::from_mut(lane), count) };
                lane.finish_batch(start)?;
            }
        }
        Some(())
    }

    pub fn decoded(&self, lane: usize) -> &[SequenceBatch] {
        &self.lanes[lane].batches[..self.lanes[lane].decoded]
    }
}

/// Notes the first `count` sequences of each lane's batch, assuming that each fits one load. A longer one makes the
/// later notes wrong, but leaves every state within its table. The function is not inlined, so that its loop has every
/// register.
///
/// # Safety
///
/// On x86-64 the CPU must have BMI1 and BMI2.
#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "bmi1,bmi2"))]
unsafe fn note_short_sequences<const N: usize>(lanes: &mut [BlockSequences; N], count: usize) {
    let mut places = lanes.each_ref().map(|lane| lane.place);
    for index in 0..count.min(BATCH) {
        for (lane, ReaderState { states, position }) in lanes.iter_mut().zip(&mut places) {
            // SAFETY: a state is always one of its table, and the position is at least a window into the padding.
            let (entries, window) = unsafe {
                let entry = |field: usize| *lane.tables[field].entries.get_unchecked(states[field]);
                let window = lane.stored.as_ptr().add(*position / 8).sub(WINDOW / 8).cast::<[u8; 8]>().read();
                ([entry(LITERAL), entry(OFFSET), entry(MATCH)], u64::from_le_bytes(window))
            };
            let taken = Code(entries.iter().fold(0, |sum, entry| entry.code().0.wrapping_add(sum))).bits() as usize;
            let mut window = window.wrapping_shr(((*position % 8) | WINDOW).wrapping_sub(taken) as u32);
            *position -= taken;
            for field in [OFFSET, MATCH, LITERAL] {
                let code = entries[field].code();
                lane.codes[field][index] = code;
                states[field] = entries[field].state() + low_bits(window as u32, code.0) as usize;
                window = window.wrapping_shr(code.0);
            }
            lane.values[index] = window as u32;
        }
    }
    lanes.iter_mut().zip(places).for_each(|(lane, place)| lane.place = place);
}

impl BlockSequences {
    fn start_stream(&mut self, stream: Range<usize>) -> Option<()> {
        Range { start: self.first, end: self.place.position } = self.stored.bits(stream)?;
        for field in [LITERAL, OFFSET, MATCH] {
            self.place.states[field] = self.place.read(&self.stored, self.tables[field].log?) as usize;
        }
        let empty = SequenceBatch { literals: [0; BATCH], offsets: [0; BATCH], matches: [0; BATCH], len: 0 };
        self.batches.resize(self.batches.len().max(self.left.div_ceil(BATCH)), empty);
        (self.place.position >= self.first).then_some(())
    }

    /// Computes the lengths and offsets of a batch that began at `start`, including a section's last sequence if it is
    /// in the batch. It checks that the sequences took no more bits than the stream has, and that the last one used
    /// them up.
    #[inline(always)]
    fn finish_batch(&mut self, start: ReaderState) -> Option<()> {
        let len = self.left.min(BATCH);
        self.left -= len;
        let mut noted = len - usize::from(self.left == 0);
        if !self.compute_values(noted) {
            (self.place, noted) = (start, 0);
        }
        (noted..len).for_each(|index| self.decode_any(index, self.left == 0 && index + 1 == len));
        self.batches[self.decoded].len = len;
        self.decoded += 1;
        (if self.left == 0 { self.place.position == self.first } else { self.place.position >= self.first })
            .then_some(())
    }

    /// Computes the lengths and offsets from the notes, and returns whether every sequence is sure to have fitted one
    /// load.
    #[inline(always)]
    fn compute_values(&mut self, len: usize) -> bool {
        let batch = &mut self.batches[self.decoded];
        let mut most = 0;
        for index in 0..len.min(BATCH) {
            let literal = self.codes[LITERAL][index];
            let offset = self.codes[OFFSET][index];
            let matched = self.codes[MATCH][index];
            let values = self.values[index];
            let length_bits = literal.value_bits() + matched.value_bits();
            batch.literals[index] = literal.length(values);
            batch.matches[index] = matched.length(values >> literal.value_bits());
            batch.offsets[index] = offset.offset(values.checked_shr(length_bits).unwrap_or(0));
            most = most.max(length_bits + offset.value_bits());
        }
        most <= VALUE_BITS
    }

    /// Decodes one sequence of any length. The `last` of a block has no state update.
    #[cold]
    fn decode_any(&mut self, index: usize, last: bool) {
        let SequenceBatch { literals, offsets, matches, .. } = &mut self.batches[self.decoded];
        let place = &mut self.place;
        let stored = &self.stored;
        let entries = [LITERAL, OFFSET, MATCH].map(|field| self.tables[field].entries[place.states[field] % STATES]);
        let [literal, offset, matched] = entries.map(|entry| entry.code());
        offsets[index] = offset.offset(place.read(stored, offset.value_bits()));
        matches[index] = matched.length(place.read(stored, matched.value_bits()));
        literals[index] = literal.length(place.read(stored, literal.value_bits()));
        for field in [LITERAL, MATCH, OFFSET].into_iter().filter(|_| !last) {
            place.states[field] =
                entries[field].state() + place.read(stored, entries[field].code().state_bits()) as usize;
        }
    }
}

impl ReaderState {
    fn read(&mut self, stored: &StoredBlock, bits: u32) -> u32 {
        self.position -= bits as usize;
        stored.below(self.position + bits as usize, bits)
    }
}
