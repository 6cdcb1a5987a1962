//! Vector loops that reverse a row and transpose a square, for flipped and turned samples.

use bytemuck::Pod;

/// The bytes of each row of the square that [`transpose_square`] takes.
pub const SQUARE_BYTES: usize = 16;

/// The bytes that [`reverse`] takes from each end of a row at once.
const BLOCK_BYTES: usize = 32;

/// Reverses the order of the `N`-byte elements of `row`.
#[inline(always)]
pub fn reverse<const N: usize>(mut row: &mut [u8]) {
    while let (Some(&front), Some(&back)) = (row.first_chunk::<BLOCK_BYTES>(), row.last_chunk::<BLOCK_BYTES>()) {
        // The last two blocks may overlap. Both were loaded first, so they agree on the shared elements.
        let len = row.len();
        row[..BLOCK_BYTES].copy_from_slice(&reversed_block::<N>(back));
        row[len - BLOCK_BYTES..].copy_from_slice(&reversed_block::<N>(front));
        row = row.get_mut(BLOCK_BYTES..len - BLOCK_BYTES).unwrap_or_default();
    }
    row.as_chunks_mut::<N>().0.reverse();
}

#[inline(always)]
fn reversed_block<const N: usize>(block: [u8; BLOCK_BYTES]) -> [u8; BLOCK_BYTES] {
    // The compiler makes one shuffle of this only if the elements are integers, and not arrays of bytes.
    #[inline(always)]
    fn typed<T: Pod, const COUNT: usize>(block: [u8; BLOCK_BYTES]) -> [u8; BLOCK_BYTES] {
        let elements: [T; COUNT] = bytemuck::cast(block);
        let mut reversed = elements;
        for index in 0..COUNT {
            reversed[index] = elements[COUNT - 1 - index];
        }
        bytemuck::cast(reversed)
    }
    match N {
        1 => typed::<u8, 32>(block),
        2 => typed::<u16, 16>(block),
        4 => typed::<u32, 8>(block),
        8 => typed::<u64, 4>(block),
        _ => typed::<u128, 2>(block),
    }
}

/// One row of a square.
type Vector = [u8; SQUARE_BYTES];

/// Transposes a square of `N`-byte elements, whose side is `SQUARE_BYTES / N`. It takes each row from `load`, and gives
/// each column to `store`.
#[inline(always)]
pub fn transpose_square<const N: usize>(load: impl Fn(usize) -> Vector, mut store: impl FnMut(usize, Vector)) {
    let side = SQUARE_BYTES / N;
    let mut rows = [[0; SQUARE_BYTES]; SQUARE_BYTES];
    for (index, row) in rows[..side].iter_mut().enumerate() {
        *row = load(index);
    }
    // Each round moves one bit of an element's row number into its column number.
    for _ in 0..side.ilog2() {
        let before = rows;
        for index in 0..side / 2 {
            [rows[2 * index], rows[2 * index + 1]] = interleave::<N>(before[index], before[index + side / 2]);
        }
    }
    for (index, column) in rows[..side].iter().enumerate() {
        store(index, *column);
    }
}

/// Takes `N`-byte elements from `a` and `b` in turn.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn interleave<const N: usize>(a: Vector, b: Vector) -> [Vector; 2] {
    use std::arch::x86_64::*;
    let [a, b]: [__m128i; 2] = bytemuck::cast([a, b]);
    // SAFETY: every x86-64 processor has SSE2.
    bytemuck::cast(unsafe {
        match N {
            1 => [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)],
            2 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
            4 => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
            _ => [_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)],
        }
    })
}

#[cfg(not(target_arch = "x86_64"))]
use interleave_plainly as interleave;

/// The scalar twin of [`interleave`].
#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
fn interleave_plainly<const N: usize>(a: Vector, b: Vector) -> [Vector; 2] {
    let byte = |index: usize| [a, b][index / N % 2][index / (2 * N) * N + index % N];
    bytemuck::cast::<[u8; 2 * SQUARE_BYTES], _>(std::array::from_fn(byte))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(16))]

        #[test]
        fn vectors_interleave_as_the_scalar_code_does(a: Vector, b: Vector) {
            prop_assert_eq!(interleave::<1>(a, b), interleave_plainly::<1>(a, b));
            prop_assert_eq!(interleave::<2>(a, b), interleave_plainly::<2>(a, b));
            prop_assert_eq!(interleave::<4>(a, b), interleave_plainly::<4>(a, b));
            prop_assert_eq!(interleave::<8>(a, b), interleave_plainly::<8>(a, b));
        }
    }
}
