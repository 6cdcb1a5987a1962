//! Builds the Huffman table that decodes a block's literals.

use super::{
    table::{FseTable, STATES, WEIGHTS},
    take,
};

/// The length of the longest code, which is also the number of bits that index the table.
pub const LONGEST: u32 = 11;

/// The number of table entries that one vector store fills.
const FILL_WIDTH: usize = 16;

/// Half of the 256 values that a literal can have.
const HALF: usize = 128;

/// A table that is indexed by the next [`LONGEST`] bits of a stream. An entry has the length of their first code in its
/// low byte, and that code's literal in its high byte.
#[derive(Clone)]
pub struct HuffmanTable(pub [u16; (1 << LONGEST) + FILL_WIDTH]);

impl Default for HuffmanTable {
    fn default() -> Self {
        Self([0; _])
    }
}

impl HuffmanTable {
    /// Replaces the table by the one that is described at the front of `input`. `spare` is used as scratch.
    pub fn read(&mut self, input: &mut &[u8], spare: &mut FseTable) -> Option<()> {
        let mut weights = [0; 256];
        let given = match usize::from(take(input, 1)?[0]) {
            size @ ..128 => decode_weights(take(input, size)?, spare, &mut weights[..255])?,
            header => {
                let count = header - 127;
                let packed = take(input, (header - 127).div_ceil(2))?;
                (0..count).for_each(|index| weights[index] = packed[index / 2] >> (4 - index % 2 * 4) & 15);
                count
            }
        };
        // A weight stands for a share of the table. The last literal's weight is implied, since it brings the total to
        // a power of two.
        let shares: u32 = weights.iter().map(|&weight| (1 << (weight & 15)) >> 1).sum();
        let log = Some(shares.checked_ilog2()? + 1).filter(|&log| log <= LONGEST)?;
        weights[given] = Some((1u32 << log) - shares).filter(|rest| rest.is_power_of_two())?.ilog2() as u8 + 1;

        // The two halves are counted separately, which halves the chain of increments that wait for each other.
        let mut by_weight = [[[0u8; HALF]; 2]; 16];
        let mut counts = [[0u8; 2]; 16];
        for index in 0..HALF.min(given + 1) {
            for half in 0..2 {
                let weight = usize::from(weights[half * HALF + index] & 15);
                by_weight[weight][half][usize::from(counts[weight][half]) % HALF] = (half * HALF + index) as u8;
                counts[weight][half] += 1;
            }
        }
        let mut rest = &mut self.0[..];
        for weight in 1..=log as usize {
            let length = log + 1 - weight as u32;
            let span = 1 << (LONGEST - length);
            for (literals, count) in by_weight[weight].iter().zip(counts[weight]) {
                let entries = literals[..count.into()].iter().map(|&literal| u16::from(literal) << 8 | length as u16);
                for entry in entries {
                    match rest.first_chunk_mut() {
                        Some(laid) if span <= FILL_WIDTH => *laid = [entry; FILL_WIDTH],
                        _ => rest[..span].fill(entry),
                    }
                    rest = &mut rest[span..];
                }
            }
        }
        // libzstd refuses weights that have no code of the greatest length, since smaller ones describe the same tree.
        (counts[1] != [0; 2]).then_some(())
    }
}

/// Decodes the weights that two interleaved FSE states encode, and returns their number.
fn decode_weights(mut input: &[u8], table: &mut FseTable, weights: &mut [u8]) -> Option<usize> {
    /// One load holds the bits of this many turns.
    const TURNS: usize = 8;
    const BEFORE: usize = 8;
    table.update(&WEIGHTS, 2, &mut input, None)?;
    // Bits before the stream's start read as zeros. The stream ends when a state needs one of them.
    let mut bytes = [0; BEFORE + 128];
    bytes[BEFORE..][..input.len()].copy_from_slice(input);
    let mut left = input.last()?.checked_ilog2()? as usize + 8 * (input.len() - 1);
    let load = |left: usize| {
        let window = bytes[left.div_ceil(8)..].first_chunk().expect("the stream follows eight bytes");
        u64::from_le_bytes(*window) << (left.wrapping_neg() % 8)
    };
    let top = |window: u64, bits: u32| (window >> 1 >> (63 - bits)) as usize;
    let log = table.log?;
    let mut state = top(load(left), log);
    let mut other = top(load(left) << log, log);
    left = left.checked_sub(2 * log as usize)?;
    let mut window = 0;
    for count in 0..weights.len() - 1 {
        if count % TURNS == 0 {
            window = load(left);
        }
        let entry = table.entries[state % STATES];
        let bits = entry.code().state_bits() % 8;
        weights[count] = entry.code().base() as u8;
        let Some(rest) = left.checked_sub(bits as usize) else {
            weights[count + 1] = table.entries[other % STATES].code().base() as u8;
            return Some(count + 2);
        };
        (state, other, window, left) = (other, entry.state() + top(window, bits), window << bits, rest);
    }
    None
}
