//! Builds the finite state entropy (FSE) tables of literal lengths, offsets and match lengths.

use std::hint::select_unpredictable;

use super::take;

/// The number of states in the largest table.
pub const STATES: usize = 512;

/// The table entry of one state: the code that it decodes to, and the base of the next state.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct FseEntry(u64);

impl FseEntry {
    #[inline(always)]
    pub fn code(self) -> Code {
        Code(self.0 as u32)
    }

    /// The base of the next state, to which [`Code::state_bits`] bits of the stream are added. The sum is always a
    /// state of the table.
    #[inline(always)]
    pub fn state(self) -> usize {
        (self.0 >> 32) as usize
    }
}

/// A base value and two bit counts. The layout lets a shift or a mask take the code itself as its count, and makes the
/// sum of three codes hold the sums of their counts.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Code(pub u32);

impl Code {
    const fn new(base: u32, value_bits: u32, state_bits: u32) -> Self {
        Self(base << 15 | (state_bits + value_bits) << 8 | state_bits)
    }

    /// The base of a length, to which [`Self::value_bits`] bits of the stream are added.
    #[inline(always)]
    pub fn base(self) -> u32 {
        self.0 >> 15
    }

    #[inline(always)]
    pub fn state_bits(self) -> u32 {
        self.0 & 0xff
    }

    #[inline(always)]
    pub fn bits(self) -> u32 {
        self.0 >> 8 & 0x7f
    }

    #[inline(always)]
    pub fn value_bits(self) -> u32 {
        (self.0 >> 8).wrapping_sub(self.0) & 31
    }

    /// Returns the length whose extra bits are the low bits of `following`.
    #[inline(always)]
    pub fn length(self, following: u32) -> u32 {
        self.base() + (following & !(u32::MAX << self.value_bits()))
    }

    /// Returns the offset whose extra bits are the low bits of `following`. Its base is a power of two that may be too
    /// large for the code, so it is computed.
    #[inline(always)]
    pub fn offset(self, following: u32) -> u32 {
        let high = u32::MAX << self.value_bits();
        (following & !high).wrapping_sub(high)
    }
}

/// The symbols that one kind of table decodes to, and that kind's predefined distribution.
pub struct Alphabet {
    /// The code of each symbol, without any state bits.
    codes: &'static [Code],
    most_log: u32,
    predefined_log: u32,
    predefined: &'static [i16],
}

/// The alphabets of literal lengths, offsets and match lengths, in the order of a block's tables.
#[rustfmt::skip]
pub static ALPHABETS: [Alphabet; 3] = [
    Alphabet {
        codes: &codes(0, [
            0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14,
            15, 16,
        ]),
        most_log: 9,
        predefined_log: 6,
        predefined: &[
            4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1, -1, -1, -1,
            -1,
        ],
    },
    Alphabet {
        codes: &codes(1, [
            0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28,
            29, 30,
        ]),
        most_log: 8,
        predefined_log: 5,
        predefined: &[1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1],
    },
    Alphabet {
        codes: &codes(3, [
            0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1,
            2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16,
        ]),
        most_log: 9,
        predefined_log: 6,
        predefined: &[
            1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
            1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1,
        ],
    },
];

/// The alphabet of a Huffman table's weights.
pub static WEIGHTS: Alphabet = Alphabet { codes: &codes(0, [0; 12]), most_log: 6, predefined_log: 0, predefined: &[] };

/// Makes codes with these numbers of extra bits. The first starts at `value`, and each next one where the previous
/// one's range ends.
const fn codes<const N: usize>(mut value: u32, value_bits: [u32; N]) -> [Code; N] {
    let mut codes = [Code(0); N];
    let mut index = 0;
    while index < N {
        codes[index] = Code::new(value, value_bits[index], 0);
        (value, index) = (value + (1 << value_bits[index]), index + 1);
    }
    codes
}

/// An upper bound on the codes of an alphabet.
const CODES: usize = 64;

/// The number of copies of a code that one vector store writes.
const FILL_WIDTH: usize = 32;

/// The state part of an entry, precomputed for each table size and for each state number below twice that size.
static NUMBERED: [FseEntry; 4 * STATES] = {
    let mut entries = [FseEntry(0); _];
    let mut index = 0;
    while index + 2 < entries.len() {
        let size = 1 << ((index + 2).ilog2() - 1);
        let number = index + 2 - 2 * size;
        let bits = size.ilog2() - (number | 1).ilog2();
        let state = (number << bits).saturating_sub(size);
        entries[index] = FseEntry((state as u64) << 32 | Code::new(0, 0, bits).0 as u64);
        index += 1;
    }
    entries
};

#[derive(Clone)]
pub struct FseTable {
    pub entries: [FseEntry; STATES],
    /// The table has `1 << log` states. This is `None` until a table has been built.
    pub log: Option<u32>,
}

impl Default for FseTable {
    fn default() -> Self {
        Self { entries: [FseEntry::default(); STATES], log: None }
    }
}

impl FseTable {
    /// Replaces the table by the one that `mode` and the front of `input` describe. The repeat mode copies `latest`, or
    /// keeps this table if that is `None`.
    pub fn update(&mut self, field: &Alphabet, mode: u8, input: &mut &[u8], latest: Option<&Self>) -> Option<()> {
        let mut counts = [0; CODES];
        let log = match mode {
            0 => {
                counts[..field.predefined.len()].copy_from_slice(field.predefined);
                field.predefined_log
            }
            1 => {
                *counts[..field.codes.len()].get_mut(usize::from(take(input, 1)?[0]))? = 1;
                0
            }
            2 => read_counts(field, input, &mut counts)?,
            _ => {
                latest.into_iter().for_each(|latest| self.clone_from(latest));
                return self.log.map(drop);
            }
        };
        self.build(field, log, &counts);
        Some(())
    }

    /// Builds the table from `counts`, which add up to `1 << log` if -1 is counted as one.
    fn build(&mut self, field: &Alphabet, log: u32, counts: &[i16; CODES]) {
        let size = 1usize << log;
        let mut codes = [0u8; STATES];
        // The rarest codes take the last states, and the others are spread over the rest. They are first written out in
        // a row, so that only the few large counts cause a branch.
        let mut scattered = size;
        let mut row = [0; STATES + FILL_WIDTH];
        let mut laid = 0;
        let mut next = [(Code(0), 0); CODES];
        for (code, (&count, &value)) in counts.iter().zip(field.codes).enumerate() {
            let end = laid + count.max(0) as usize;
            row[laid..][..FILL_WIDTH].fill(code as u8);
            if end > laid + FILL_WIDTH {
                row[laid..end].fill(code as u8);
            }
            codes[scattered.wrapping_sub(1) % STATES] = code as u8;
            (laid, scattered) = (end, scattered - usize::from(count < 0));
            next[code] = (value, u32::from(count.unsigned_abs()));
            if laid == scattered {
                break;
            }
        }
        let step = size / 2 + size / 8 + 3;
        let mut spread = [0; STATES];
        let mut taken = 0;
        for turn in 0..size {
            let state = (turn * step) & (size - 1);
            spread[state % STATES] = row[taken % STATES];
            taken += usize::from(state < scattered);
        }
        codes[..scattered].copy_from_slice(&spread[..scattered]);
        // The states of a code are numbered from its count upwards, and those with lower numbers read one more bit.
        let numbered = &NUMBERED[2 * size - 2..][..2 * size];
        for (entry, &code) in self.entries.iter_mut().zip(&codes[..size]) {
            let (value, number) = &mut next[usize::from(code) % CODES];
            *entry = FseEntry(numbered[*number as usize].0 + u64::from(value.0));
            *number += 1;
        }
        self.log = Some(log);
    }
}

/// Removes a table's description from the front of `input`, fills `counts` from it, and returns its accuracy log.
fn read_counts(field: &Alphabet, input: &mut &[u8], counts: &mut [i16; CODES]) -> Option<u32> {
    let bytes = *input;
    let peek = |at: usize, bits: u32| {
        let rest = bytes.get(at / 8..).unwrap_or_default();
        let padded = || std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0));
        u32::from_le_bytes(rest.first_chunk().copied().unwrap_or_else(padded)) >> (at % 8) & ((1 << bits) - 1)
    };
    let log = Some(peek(0, 4) + 5).filter(|&log| log <= field.most_log)?;
    let mut at = 4;
    let mut code = 0;
    let mut left = 1u32 << log;
    while left > 0 {
        // The number is from 0 to `left + 1`, and the smallest values take one bit less than the others.
        let bits = (left + 1).ilog2() + 1;
        let short_ones = (1 << bits) - (left + 2);
        let full = peek(at, bits);
        let low = full & !(1 << (bits - 1));
        let number = select_unpredictable((low < short_ones) | (full == low), low, full.wrapping_sub(short_ones));
        at += bits as usize - usize::from(low < short_ones);
        *counts[..field.codes.len()].get_mut(code)? = number as i16 - 1;
        (code, left) = (code + 1, left - number.abs_diff(1));
        // A count of 0 is followed by how many more there are.
        let mut more = number == 1;
        while more {
            (code, more, at) = (code + peek(at, 2) as usize, peek(at, 2) == 3, at + 2);
        }
    }
    take(input, at.div_ceil(8)).map(|_| log)
}
