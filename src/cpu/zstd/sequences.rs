//! Decodes the sequences sections of two blocks together.
//!
//! A section's bits are read from the last to the first, and where a sequence begins depends on the one before. So
//! one loop does only what finding the next needs, for two blocks in turn to fill each other's waits, and notes what
//! it saw. A second loop, which is vectorised, makes the numbers from the notes.

use super::{
    BLOCK_BYTES, number,
    table::{Entry, FIELDS, STATES, Table},
};

/// Sequences that are noted before their numbers are made.
pub const BATCH: usize = 128;

/// Bytes before the bit stream, so that a batch that runs off its start reads zeros. A sequence takes under 96 bits.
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

/// The sequences of one block.
#[repr(C, align(64))]
struct Lane {
    /// For each sequence of the batch in hand, its bits and the entry of each field.
    windows: [u64; BATCH],
    entries: [[Entry; BATCH]; 3],
    tables: [Table; 3],
    states: [usize; 3],
    /// [`PADDING`], the bit stream and eight more bytes.
    bytes: [u8; STREAM_BYTES],
    /// The bits of `bytes` from this one on have been read.
    position: usize,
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
        let ((tables, states, batches), bytes) = (Default::default(), [0; STREAM_BYTES]);
        let (windows, entries) = ([0; BATCH], [[Entry::default(); BATCH]; 3]);
        Self { windows, entries, tables, states, bytes, position: 0, left: 0, batches, decoded: 0 }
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

    /// Reads the header and the tables of a section into a lane.
    pub fn start_block(&mut self, index: usize, mut input: &[u8]) -> Option<()> {
        let ([lane, other], input) = (self.lanes.get_disjoint_mut([index, 1 - index]).ok()?, &mut input);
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
        lane.start_stream(input)
    }

    /// Decodes the sections that were started, and calls `meanwhile` for each two batches.
    #[inline(always)]
    pub fn decode(&mut self, mut meanwhile: impl FnMut()) -> Option<()> {
        // The last sequence of a section is of its own kind.
        while self.lanes.iter().all(|lane| lane.left > BATCH) {
            meanwhile();
            // SAFETY: the decoder's caller promised the instructions.
            let done = unsafe { note_short(&mut self.lanes, 0, BATCH) };
            for (lane, done) in self.lanes.iter_mut().zip(done) {
                lane.finish_batch(done)?;
            }
        }
        for lane in &mut self.lanes {
            while lane.left > 0 {
                lane.finish_batch(0)?;
            }
        }
        Some(())
    }

    pub fn decoded(&self, lane: usize) -> &[Batch] {
        &self.lanes[lane].batches[..self.lanes[lane].decoded]
    }
}

/// Notes the sequences from `first` to `end` of each lane's batch, while each fits one load, and says how far it got
/// in each. As a function of its own, it has every register.
///
/// # Safety
///
/// On x86-64 the CPU must have BMI1 and BMI2.
#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "bmi1,bmi2"))]
unsafe fn note_short<const N: usize>(lanes: &mut [Lane; N], first: usize, end: usize) -> [usize; N] {
    let (mut states, mut positions) =
        (lanes.each_ref().map(|lane| lane.states), lanes.each_ref().map(|lane| lane.position));
    let mut done = [end; N];
    'sequences: for index in first..end.min(BATCH) {
        for (number, lane) in lanes.iter_mut().enumerate() {
            let (states, position) = (&mut states[number], &mut positions[number]);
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
            if taken > WINDOW {
                done = std::array::from_fn(|other| index + usize::from(other < number));
                break 'sequences;
            }
            let window = window >> (((*position % 8) | WINDOW) - taken);
            lane.windows[index] = window;
            *position -= taken;
            for (field, skipped) in [(OFFSET, 0), (MATCH, entries[OFFSET].0), (LITERAL, two)] {
                states[field] = entries[field].state()
                    + low_bits((window as u32).wrapping_shr(skipped as u32), entries[field].0 as u32) as usize;
            }
        }
    }
    for (number, lane) in lanes.iter_mut().enumerate() {
        (lane.states, lane.position) = (states[number], positions[number]);
    }
    done
}

impl Lane {
    fn start_stream(&mut self, stream: &[u8]) -> Option<()> {
        // The highest bit that is set marks the end.
        self.position = 8 * (PADDING + stream.len().checked_sub(1)?) + stream.last()?.checked_ilog2()? as usize;
        self.bytes[PADDING..STREAM_BYTES - 8].get_mut(..stream.len())?.copy_from_slice(stream);
        for field in [LITERAL, OFFSET, MATCH] {
            self.states[field] = self.read(self.tables[field].log?.into()) as usize;
        }
        let empty = Batch { literals: [0; BATCH], offsets: [0; BATCH], matches: [0; BATCH], len: 0 };
        self.batches.resize(self.batches.len().max(self.left.div_ceil(BATCH)), empty);
        (self.position >= 8 * PADDING).then_some(())
    }

    fn read(&mut self, bits: u64) -> u32 {
        self.position -= bits as usize;
        let window = self.bytes[self.position / 8..].first_chunk().expect("eight bytes follow the stream");
        (u64::from_le_bytes(*window) >> (self.position % 8) & ((1 << bits) - 1)) as u32
    }

    /// Notes the rest of a batch and makes its numbers. It checks that the sequences took no more bits than there
    /// are, and the last exactly those.
    #[inline(always)]
    fn finish_batch(&mut self, mut done: usize) -> Option<()> {
        let len = self.left.min(BATCH);
        self.left -= len;
        while done < len {
            let end = len - usize::from(self.left == 0);
            // SAFETY: the decoder's caller promised the instructions.
            let [reached] = unsafe { note_short(std::array::from_mut(self), done, end) };
            done = reached;
            if done < len {
                self.note_any(done, self.left == 0 && done + 1 == len);
                done += 1;
            }
        }
        let batch = &mut self.batches[self.decoded];
        for index in 0..len {
            let [literal, offset, matched] = [LITERAL, OFFSET, MATCH].map(|field| self.entries[field][index]);
            let mut window = self.windows[index] >> (literal.0.wrapping_add(offset.0).wrapping_add(matched.0) & 63);
            for (entry, numbers) in
                [(literal, &mut batch.literals), (matched, &mut batch.matches), (offset, &mut batch.offsets)]
            {
                numbers[index] = entry.value() + (window & !(u64::MAX << (entry.value_bits() & 63))) as u32;
                window >>= entry.value_bits() & 63;
            }
        }
        (batch.len, self.decoded) = (len, self.decoded + 1);
        (if self.left == 0 { self.position == 8 * PADDING } else { self.position >= 8 * PADDING }).then_some(())
    }

    /// Notes any one sequence, as entries that need no more bits. The `last` of a block leads to no further state.
    #[cold]
    fn note_any(&mut self, index: usize, last: bool) {
        let entries = [LITERAL, OFFSET, MATCH].map(|field| self.tables[field].entries[self.states[field] % STATES]);
        for field in [OFFSET, MATCH, LITERAL] {
            self.entries[field][index] =
                Entry::new(entries[field].value() + self.read(entries[field].value_bits()), 0, 0, 0);
        }
        for field in [LITERAL, MATCH, OFFSET].into_iter().filter(|_| !last) {
            self.states[field] = entries[field].state() + self.read(entries[field].state_bits()) as usize;
        }
    }
}
