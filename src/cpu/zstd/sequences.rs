//! Decodes the sequences sections of two blocks together.
//!
//! A section's bits are read from the last to the first, and where a sequence begins depends on the one before. So
//! one loop does only what finding the next needs, for two blocks in turn to fill each other's waits, and notes what
//! it saw. A second loop, which is vectorised, makes the numbers from the notes.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::{array, ops::Range};

use super::{
    BLOCK_BYTES, number,
    stored::{PADDING, Stored},
    table::{Code, FIELDS, STATES, Table},
};

/// Sequences that are noted before their numbers are made.
pub const BATCH: usize = 128;

const _: () = assert!(12 * BATCH + 8 <= PADDING, "a batch may run off a block's start, by 96 bits a sequence");

/// The most bits that one load is sure to hold.
const WINDOW: usize = 56;

/// What that leaves for the values of a sequence, whose three states take up to 26.
const VALUE_BITS: u32 = 30;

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
    /// The bits of the stored block from this one on have been read.
    position: usize,
}

/// The sequences of one block.
#[repr(C, align(64))]
struct Lane {
    /// For each sequence of the batch in hand, the bits of its values and the code of each field.
    values: [u32; BATCH],
    codes: [[Code; BATCH]; 3],
    tables: [Table; 3],
    place: Place,
    /// The block itself, which the loop that notes then reaches from the same register.
    stored: Stored,
    /// The bit at which the stream begins, and so its reading ends.
    first: usize,
    /// Sequences that are still to be noted.
    left: usize,
    /// The first `decoded` are this block's.
    batches: Vec<Batch>,
    decoded: usize,
}

pub struct Sequences {
    lanes: [Lane; 2],
    /// The lane whose tables a block may repeat.
    latest: usize,
}

/// Made in place, since a caller that lends its thread may have a smaller stack than this.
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
    pub fn start_frame(&mut self, lane: usize) {
        self.lanes[lane].tables.iter_mut().for_each(|table| table.log = None);
        self.latest = lane;
    }

    pub fn clear(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.left = 0);
    }

    /// The block of each lane.
    pub fn stored(&self) -> [&Stored; 2] {
        self.lanes.each_ref().map(|lane| &lane.stored)
    }

    /// See [`Stored::room`].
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
            unsafe {
                #[cfg(target_arch = "x86_64")]
                x86::note_short(&mut self.lanes);
                #[cfg(not(target_arch = "x86_64"))]
                note_short(&mut self.lanes, BATCH);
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
                unsafe { note_short(array::from_mut(lane), count) };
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

impl Lane {
    fn start_stream(&mut self, stream: Range<usize>) -> Option<()> {
        Range { start: self.first, end: self.place.position } = self.stored.bits(stream)?;
        for field in [LITERAL, OFFSET, MATCH] {
            self.place.states[field] = self.place.read(&self.stored, self.tables[field].log?) as usize;
        }
        let empty = Batch { literals: [0; BATCH], offsets: [0; BATCH], matches: [0; BATCH], len: 0 };
        self.batches.resize(self.batches.len().max(self.left.div_ceil(BATCH)), empty);
        (self.place.position >= self.first).then_some(())
    }

    /// Makes the numbers of a batch that began at `start`, with the last sequence of a section if that is due. It checks
    /// that the sequences took no more bits than there are, and the last exactly those.
    #[inline(always)]
    fn finish_batch(&mut self, start: Place) -> Option<()> {
        let len = self.left.min(BATCH);
        self.left -= len;
        let mut noted = len - usize::from(self.left == 0);
        if !self.make_numbers(noted) {
            (self.place, noted) = (start, 0);
        }
        (noted..len).for_each(|index| self.decode_any(index, self.left == 0 && index + 1 == len));
        self.batches[self.decoded].len = len;
        self.decoded += 1;
        (if self.left == 0 { self.place.position == self.first } else { self.place.position >= self.first })
            .then_some(())
    }

    /// Makes the numbers from the notes, and says whether every sequence is sure to have fitted one load.
    #[inline(always)]
    fn make_numbers(&mut self, len: usize) -> bool {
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

    /// Decodes any one sequence. The `last` of a block leads to no further state.
    #[cold]
    fn decode_any(&mut self, index: usize, last: bool) {
        let Batch { literals, offsets, matches, .. } = &mut self.batches[self.decoded];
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

impl Place {
    fn read(&mut self, stored: &Stored, bits: u32) -> u32 {
        self.position -= bits as usize;
        stored.below(self.position + bits as usize, bits)
    }
}
