//! Turns offsets into distances. An offset may name one of the last three distances, which then becomes the latest.

use std::hint::select_unpredictable as select;

use super::sequences::{BATCH, Batch};

/// The last three distances, the latest first.
pub type Recent = [u32; 3];

/// The distance that an offset stands for. It is 0 only in a corrupt frame.
#[inline(always)]
pub fn next(recent: &mut Recent, offset: u32, literals: u32) -> u32 {
    let ([first, second, third], choice) = (*recent, choice(offset, literals));
    let repeated =
        select(choice < 3, select(choice < 2, first, second), select(choice == 3, third, first.wrapping_sub(1)));
    let distance = select(offset > 3, offset.wrapping_sub(3), repeated);
    *recent = [distance, select(choice < 2, second, first), select(choice < 3, third, second)];
    distance
}

/// Right after a match the latest distance makes no sense, so the choices move up by one.
#[inline(always)]
fn choice(offset: u32, literals: u32) -> u32 {
    offset + u32::from(literals == 0)
}

/// In the place of a sequence's number: the first, second or third of the distances before it.
const EARLIER: [u8; 3] = [BATCH as u8, BATCH as u8 + 1, BATCH as u8 + 2];

/// For each of the three distances after each sequence, the sequence that brought it. Half a batch of sequences that
/// change nothing comes first.
type Origins = [[u8; BATCH / 2 + BATCH]; 3];

/// As [`next`] for each sequence of a batch, but in vectors. Each round doubles how far back every sequence has looked.
#[inline(always)]
pub fn all(recent: &mut Recent, batch: &Batch) -> [u32; BATCH] {
    let (len, mut distances) = (batch.len.min(BATCH), [0; BATCH]);
    let (mut origins, mut brought, mut is_odd): (Origins, _, _) = (EARLIER.map(|it| [it; _]), [0; 256], false);
    for index in 0..BATCH {
        let (offset, [first, second, third]) = (batch.offsets[index], EARLIER);
        let choice = choice(offset, batch.literals[index]).min(4) as u8;
        is_odd |= (offset == 3) & (choice == 4);
        brought[index] = offset.wrapping_sub(3);
        origins[0][BATCH / 2 + index] = select(choice < 4, choice.wrapping_add(first - 1), index as u8);
        origins[1][BATCH / 2 + index] = select(choice < 2, second, first);
        origins[2][BATCH / 2 + index] = select(choice < 3, third, second);
    }
    // One less than the latest distance is no sequence's own.
    if true {
        for (index, distance) in distances[..len].iter_mut().enumerate() {
            *distance = next(recent, batch.offsets[index], batch.literals[index]);
        }
        return distances;
    }
    let mut spare = origins;
    look_back::<1>(&origins, &mut spare);
    look_back::<2>(&spare, &mut origins);
    look_back::<4>(&origins, &mut spare);
    look_back::<8>(&spare, &mut origins);
    look_back::<16>(&origins, &mut spare);
    look_back::<32>(&spare, &mut origins);
    look_back::<{ BATCH / 2 }>(&origins, &mut spare);
    brought[BATCH..][..3].copy_from_slice(recent);
    for (distance, &origin) in distances.iter_mut().zip(&spare[0][BATCH / 2..]) {
        *distance = brought[usize::from(origin)];
    }
    *recent = spare.map(|origins| brought[usize::from(origins[BATCH / 2 + BATCH - 1])]);
    distances
}

#[inline(always)]
fn look_back<const FAR: usize>(from: &Origins, to: &mut Origins) {
    for index in BATCH / 2..BATCH / 2 + BATCH {
        let (first, second, third) = (from[0][index - FAR], from[1][index - FAR], from[2][index - FAR]);
        for place in 0..3 {
            let own = from[place][index];
            let earlier = select(own == EARLIER[0], first, select(own == EARLIER[1], second, third));
            to[place][index] = select(own < EARLIER[0], own, earlier);
        }
    }
}
