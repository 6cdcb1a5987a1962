//! Resolves the offsets of sequences to match distances. An offset may refer to one of the last three distances (the
//! repeat offsets), which then becomes the latest.

use std::hint::select_unpredictable as select;

use super::sequences::{BATCH, SequenceBatch};

/// The last three distances, the latest first.
pub type RepeatOffsets = [u32; 3];

/// The value of [`choice`] for an offset that is a new distance.
const NEW: u32 = 4;

/// Returns which repeat offset a sequence uses, counting from 1. If it has no literals, repeating the latest distance
/// would only extend the previous match, so the format shifts the choices up by one.
#[inline(always)]
fn choice(offset: u32, literals: u32) -> u32 {
    offset + u32::from(literals == 0)
}

/// Returns the distance that an offset stands for, and updates `recent`. The distance is 0 only in a corrupt frame.
#[inline(always)]
pub fn next(recent: &mut RepeatOffsets, offset: u32, literals: u32) -> u32 {
    let [first, second, third] = *recent;
    let choice = choice(offset, literals);
    let mut new = offset.wrapping_sub(3);
    if (offset == 3) & (choice == NEW) {
        std::hint::cold_path();
        new = first.wrapping_sub(1);
    }
    let distance = select(choice < 2, first, select(choice == 2, second, select(choice == 3, third, new)));
    *recent = [distance, select(choice < 2, second, first), select(choice < 3, third, second)];
    distance
}

/// Applies [`next`] to each sequence of a batch, and returns the distances.
///
/// # Safety
///
/// On x86-64 the CPU must have AVX2.
#[inline(always)]
pub unsafe fn all(recent: &mut RepeatOffsets, batch: &SequenceBatch) -> [u32; BATCH] {
    let mut distances = [0; BATCH];
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's.
    if unsafe { by_shuffles(recent, batch, &mut distances) } {
        return distances;
    }
    for (index, distance) in distances[..batch.len].iter_mut().enumerate() {
        *distance = next(recent, batch.offsets[index], batch.literals[index]);
    }
    distances
}

/// Resolves a batch with one vector shuffle for each sequence. It returns false, and leaves `recent` unchanged, if a
/// sequence uses the latest distance minus one, which no shuffle can produce.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx2")]
fn by_shuffles(recent: &mut RepeatOffsets, batch: &SequenceBatch, distances: &mut [u32; BATCH]) -> bool {
    use std::arch::x86_64::*;

    /// The shuffle indices that select each of a vector's four numbers.
    const BYTES: [u32; 4] = [0x0302_0100, 0x0706_0504, 0x0b0a_0908, 0x0f0e_0d0c];

    /// For each choice, the shuffle that picks the next repeat offsets from the current three and the new distance. Row
    /// 0 is unused.
    static ORDERS: [[u32; 4]; NEW as usize + 1] = {
        let [first, second, third, new] = BYTES;
        [
            [0; 4],
            [first, second, third, 0],
            [second, first, third, 0],
            [third, first, second, 0],
            [new, first, second, 0],
        ]
    };

    let len = batch.len.min(BATCH);
    let mut rows = [0; BATCH];
    let mut minus_ones = 0;
    for index in 0..len {
        let offset = batch.offsets[index];
        let choice = choice(batch.offsets[index], batch.literals[index]);
        (distances[index], rows[index]) = (offset.wrapping_sub(3), choice.min(NEW) * size_of_val(&ORDERS[0]) as u32);
        minus_ones += u32::from((offset == 3) & (choice == NEW));
    }
    if minus_ones > 0 {
        return false;
    }
    let mut known = _mm_setr_epi32(recent[0] as i32, recent[1] as i32, recent[2] as i32, 0);
    for (distance, &row) in distances[..len].iter_mut().zip(&rows) {
        // SAFETY: a row of the table is a vector.
        let order = unsafe { _mm_loadu_si128(ORDERS.as_ptr().byte_add(row as usize).cast()) };
        let four = _mm_blend_epi32::<8>(known, _mm_set1_epi32(*distance as i32));
        known = _mm_shuffle_epi8(four, order);
        *distance = _mm_cvtsi128_si32(known) as u32;
    }
    *recent = [_mm_extract_epi32::<0>(known), _mm_extract_epi32::<1>(known), _mm_extract_epi32::<2>(known)]
        .map(i32::cast_unsigned);
    true
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::cpu::Isa;

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn a_batch_has_the_distances_of_its_sequences_in_turn(
            sequences in vec((1..7u32, 0..3u32), 0..=BATCH), before: RepeatOffsets, has_odd: bool,
        ) {
            let mut batch = SequenceBatch { literals: [0; _], offsets: [0; _], matches: [0; _], len: sequences.len() };
            for (index, (offset, literals)) in sequences.into_iter().enumerate() {
                (batch.offsets[index], batch.literals[index]) = (offset, literals + u32::from(offset == 3 && !has_odd));
            }
            let mut after = before;
            let expected: Vec<_> =
                (0..batch.len).map(|index| next(&mut after, batch.offsets[index], batch.literals[index])).collect();
            for isa in Isa::available().filter(|isa| isa.is_vector()) {
                let mut recent = before;
                // SAFETY: every vector set has the instructions.
                let distances = unsafe { all(&mut recent, &batch) };
                prop_assert_eq!((&distances[..batch.len], recent), (&expected[..], after), "{}", isa);
            }
        }
    }
}
