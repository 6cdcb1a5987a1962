//! The Huffman table of a block's literals.

use super::{
    table::{STATES, Table, WEIGHTS},
    take,
};

/// The longest code, and so the bits that a look-up takes.
pub const LONGEST: u32 = 11;

/// Entries that are written at once.
const LAID: usize = 16;

/// For each run of [`LONGEST`] bits, the length of the code that it starts with, and in the high byte its literal.
#[derive(Clone)]
pub struct Codes(pub [u16; (1 << LONGEST) + LAID]);

impl Default for Codes {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Codes {
    /// Becomes the table that the front of `input` describes.
    pub fn read(&mut self, input: &mut &[u8], spare: &mut Table) -> Option<()> {
        let mut weights = [0; 256];
        let given = match usize::from(take(input, 1)?[0]) {
            size @ ..128 => decode_weights(take(input, size)?, spare, &mut weights[..255])?,
            header => {
                let (count, packed) = (header - 127, take(input, (header - 127).div_ceil(2))?);
                (0..count).for_each(|index| weights[index] = packed[index / 2] >> (4 - index % 2 * 4) & 15);
                count
            }
        };
        // A weight stands for a share of the table, and the last literal has what makes that a power of two.
        let shares: u32 = weights.iter().map(|&weight| (1 << (weight & 15)) >> 1).sum();
        let log = Some(shares.checked_ilog2()? + 1).filter(|&log| log <= LONGEST)?;
        weights[given] = Some((1u32 << log) - shares).filter(|rest| rest.is_power_of_two())?.ilog2() as u8 + 1;

        let (mut by_weight, mut counts) = ([[0u8; 256]; 16], [0usize; 16]);
        for (literal, &weight) in weights[..=given].iter().enumerate() {
            let count = &mut counts[usize::from(weight & 15)];
            by_weight[usize::from(weight & 15)][*count % 256] = literal as u8;
            *count += 1;
        }
        let mut laid = 0;
        for weight in 1..=log as usize {
            let length = log + 1 - weight as u32;
            let span = 1 << (LONGEST - length);
            for &literal in &by_weight[weight][..counts[weight]] {
                let entry = u16::from(literal) << 8 | length as u16;
                self.0[laid..laid + LAID].fill(entry);
                if span > LAID {
                    self.0[laid..laid + span].fill(entry);
                }
                laid += span;
            }
        }
        // Without a code of the greatest length, the weights are not the least that describe their tree.
        (counts[1] > 0).then_some(())
    }
}

/// Decodes weights that two states of one table code in turn, and gives their count.
fn decode_weights(mut input: &[u8], table: &mut Table, weights: &mut [u8]) -> Option<usize> {
    const BEFORE: usize = 8;
    table.update(&WEIGHTS, 2, &mut input, None)?;
    // Bits before the stream's start count as zeros, and to need one ends it.
    let mut bytes = [0; BEFORE + 128 + 2];
    bytes[BEFORE..][..input.len()].copy_from_slice(input);
    let mut position = 8 * (BEFORE + input.len()) - 8 + input.last()?.checked_ilog2()? as usize;
    let mut read = |bits: u32| {
        position -= bits as usize;
        let window = u16::from_le_bytes(*bytes[position / 8..].first_chunk().expect("two bytes follow the stream"));
        (usize::from(window >> (position % 8)) & ((1 << bits) - 1), position < 8 * BEFORE)
    };
    let ((mut state, _), (mut other, false)) = (read(table.log?), read(table.log?)) else { return None };
    for count in 0..weights.len() - 1 {
        let entry = table.entries[state % STATES];
        let (bits, has_ended) = read(entry.code().state_bits());
        weights[count] = entry.code().base() as u8;
        if has_ended {
            weights[count + 1] = table.entries[other % STATES].code().base() as u8;
            return Some(count + 2);
        }
        (state, other) = (other, entry.state() + bits);
    }
    None
}
