//! The finite-state-entropy tables of literal lengths, offsets and match lengths.

use std::hint::select_unpredictable;

use super::take;

/// States of the largest table.
pub const STATES: usize = 512;

/// What a state decodes to, and how to find the next.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Entry(u64);

impl Entry {
    #[inline(always)]
    pub fn code(self) -> Code {
        Code(self.0 as u32)
    }

    /// The next state is this and a number of [`Code::state_bits`]. It is always a state of the table.
    #[inline(always)]
    pub fn state(self) -> usize {
        (self.0 >> 32) as usize
    }
}

/// A value and two counts of bits. They are laid out so that a shift or a mask takes the code itself as its count, and
/// so that the sum of three codes holds the sums of their counts.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Code(pub u32);

impl Code {
    const fn new(base: u32, value_bits: u32, state_bits: u32) -> Self {
        Self(base << 15 | (state_bits + value_bits) << 8 | state_bits)
    }

    /// A length is this and a number of [`Self::value_bits`].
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

    /// The length that the low bits of `following` complete.
    #[inline(always)]
    pub fn length(self, following: u32) -> u32 {
        self.base() + (following & !(u32::MAX << self.value_bits()))
    }

    /// The offset that they complete. Its base is a power of two, too large to be held.
    #[inline(always)]
    pub fn offset(self, following: u32) -> u32 {
        let high = u32::MAX << self.value_bits();
        (following & !high).wrapping_sub(high)
    }
}

/// A kind of number that a table decodes to.
pub struct Field {
    /// Without bits for a state.
    codes: &'static [Code],
    most_log: u32,
    predefined_log: u32,
    predefined: &'static [i16],
}

/// In the order of a block's tables.
#[rustfmt::skip]
pub static FIELDS: [Field; 3] = [
    Field {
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
    Field {
        codes: &codes(1, [
            0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28,
            29, 30,
        ]),
        most_log: 8,
        predefined_log: 5,
        predefined: &[1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1],
    },
    Field {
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

/// The weights of a Huffman table.
pub static WEIGHTS: Field = Field { codes: &codes(0, [0; 12]), most_log: 6, predefined_log: 0, predefined: &[] };

/// The codes that so many bits follow. The values of each follow on from those of the one before.
const fn codes<const N: usize>(mut value: u32, value_bits: [u32; N]) -> [Code; N] {
    let mut codes = [Code(0); N];
    let mut index = 0;
    while index < N {
        codes[index] = Code::new(value, value_bits[index], 0);
        (value, index) = (value + (1 << value_bits[index]), index + 1);
    }
    codes
}

/// More codes than any field has.
const CODES: usize = 64;

/// Copies of a code that are written at once.
const LAID: usize = 32;

/// For each size of table in turn, and each number below twice that, the entry of a state without its value.
static NUMBERED: [Entry; 4 * STATES] = {
    let mut entries = [Entry(0); _];
    let mut index = 0;
    while index + 2 < entries.len() {
        let size = 1 << ((index + 2).ilog2() - 1);
        let number = index + 2 - 2 * size;
        let bits = size.ilog2() - (number | 1).ilog2();
        let state = (number << bits).saturating_sub(size);
        entries[index] = Entry((state as u64) << 32 | Code::new(0, 0, bits).0 as u64);
        index += 1;
    }
    entries
};

#[derive(Clone)]
pub struct Table {
    pub entries: [Entry; STATES],
    /// The table has `1 << log` states, or none yet.
    pub log: Option<u32>,
}

impl Default for Table {
    fn default() -> Self {
        Self { entries: [Entry::default(); STATES], log: None }
    }
}

impl Table {
    /// Becomes the table that `mode` and the front of `input` describe. One mode repeats the `latest` table, or with
    /// none this one.
    pub fn update(&mut self, field: &Field, mode: u8, input: &mut &[u8], latest: Option<&Self>) -> Option<()> {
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

    /// `counts` add up to `1 << log`, where -1 counts as one.
    fn build(&mut self, field: &Field, log: u32, counts: &[i16; CODES]) {
        let size = 1usize << log;
        let mut codes = [0u8; STATES];
        // The rarest codes take the last states, and the others are scattered over the rest. Those are first laid in a
        // row, so that no branch depends on a count but for the few large ones.
        let mut scattered = size;
        let mut row = [0; STATES + LAID];
        let mut laid = 0;
        let mut next = [(Code(0), 0); CODES];
        for (code, (&count, &value)) in counts.iter().zip(field.codes).enumerate() {
            let end = laid + count.max(0) as usize;
            row[laid..][..LAID].fill(code as u8);
            if end > laid + LAID {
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
        // The states of a code are numbered from its count up, and the lower ones take a bit more.
        let numbered = &NUMBERED[2 * size - 2..][..2 * size];
        for (entry, &code) in self.entries.iter_mut().zip(&codes[..size]) {
            let (value, number) = &mut next[usize::from(code) % CODES];
            *entry = Entry(numbered[*number as usize].0 + u64::from(value.0));
            *number += 1;
        }
        self.log = Some(log);
    }
}

/// Takes a table's description off the front of `input`, and gives its `log`.
fn read_counts(field: &Field, input: &mut &[u8], counts: &mut [i16; CODES]) -> Option<u32> {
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
        // The number is from 0 to `left + 1`, and the smallest ones take a bit less than the rest.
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
