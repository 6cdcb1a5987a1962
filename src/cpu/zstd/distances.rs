//! Turns offsets into distances. An offset may name one of the last three distances, which then becomes the latest.

use std::hint::select_unpredictable as select;

use super::sequences::{BATCH, Batch};

/// The last three distances, the latest first.
pub type Recent = [u32; 3];

/// The choice of a distance that is none of the three.
const NEW: u32 = 4;

/// Right after a match the latest distance makes no sense, so the choices move up by one.
#[inline(always)]
fn choice(offset: u32, literals: u32) -> u32 {
    offset + u32::from(literals == 0)
}

/// The distance that an offset stands for. It is 0 only in a corrupt frame.
#[inline(always)]
pub fn next(recent: &mut Recent, offset: u32, literals: u32) -> u32 {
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

/// As [`next`] for each sequence of a batch.
///
/// # Safety
///
/// On x86-64 the CPU must have AVX2.
#[inline(always)]
pub unsafe fn all(recent: &mut Recent, batch: &Batch) -> [u32; BATCH] {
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

/// Does the batch with one shuffle of a vector for each sequence, and says whether it did. One less than the latest
/// distance is no shuffle's to make.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx2")]
fn by_shuffles(recent: &mut Recent, batch: &Batch, distances: &mut [u32; BATCH]) -> bool {
    use std::arch::x86_64::*;

    /// The bytes of each of four numbers.
    const BYTES: [u32; 4] = [0x0302_0100, 0x0706_0504, 0x0b0a_0908, 0x0f0e_0d0c];

    /// For each choice, the three distances after it, among the three before it and the new one. No choice is 0.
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
    let mut odd = 0;
    for index in 0..len {
        let offset = batch.offsets[index];
        let choice = choice(batch.offsets[index], batch.literals[index]);
        (distances[index], rows[index]) = (offset.wrapping_sub(3), choice.min(NEW) * size_of_val(&ORDERS[0]) as u32);
        odd += u32::from((offset == 3) & (choice == NEW));
    }
    if odd > 0 {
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
            sequences in vec((1..7u32, 0..3u32), 0..=BATCH), before: Recent, has_odd: bool,
        ) {
            let mut batch = Batch { literals: [0; _], offsets: [0; _], matches: [0; _], len: sequences.len() };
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
