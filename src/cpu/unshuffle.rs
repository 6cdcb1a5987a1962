//! Undoes the byte and bit shuffles, optionally with stores that bypass the cache.
//!
//! A byte shuffle stores the first byte of every element, then the second, and so on: one *plane* for each. A bit
//! shuffle stores each plane in turn as eight rows, one for each bit.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

use super::isa::{Isa, Level};

/// The kind of store instructions that write an output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    Cached,
    /// Non-temporal stores, which bypass the cache and so avoid reading each line before overwriting it. [`fence`] must
    /// follow them.
    Streaming,
}

/// Makes this thread's streaming stores visible to others.
#[inline]
pub fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Fills `output` with the elements from `first` on, each made of one byte of every plane.
#[inline]
pub fn interleave(isa: Isa, planes: &[&[u8]], first: usize, output: &mut [u8], stores: Stores) {
    match planes.len() {
        1 => copy(isa, &planes[0][first..first + output.len()], output, stores),
        2 => interleave_sized::<2>(isa, planes, first, output, stores),
        4 => interleave_sized::<4>(isa, planes, first, output, stores),
        8 => interleave_sized::<8>(isa, planes, first, output, stores),
        _ => interleave_scalar(planes, first, output),
    }
}

/// Applies [`interleave`] with `N` planes to several rows, each given as its first element and its output.
#[inline]
pub fn interleave_rows<'a, const N: usize>(
    isa: Isa,
    planes: &[&[u8]],
    rows: impl Iterator<Item = (usize, &'a mut [u8])>,
) {
    isa.vectorise(
        #[inline(always)]
        || {
            let planes: [&[u8]; N] = std::array::from_fn(|byte| planes[byte]);
            for (first, output) in rows {
                interleave_sized::<N>(isa, &planes, first, output, Stores::Cached);
            }
        },
    );
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn interleave_sized<const N: usize>(isa: Isa, planes: &[&[u8]], first: usize, output: &mut [u8], stores: Stores) {
    let output = output.as_chunks_mut::<N>().0;
    let planes: [&[u8]; N] = std::array::from_fn(|byte| &planes[byte][first..first + output.len()]);
    match isa.level() {
        Level::Scalar => interleave_scalar(&planes, 0, output.as_flattened_mut()),
        // SAFETY: an `Isa` shows that the CPU has its instructions, and each plane is as long as the output.
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => unsafe { x86::interleave_avx2(planes, output, stores) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => unsafe { x86::interleave_avx512(planes, output, stores) },
        // SAFETY: as above.
        #[cfg(target_arch = "aarch64")]
        Level::Neon => unsafe { neon::interleave(planes, output) },
    }
}

#[inline]
fn interleave_scalar(planes: &[&[u8]], first: usize, output: &mut [u8]) {
    for (index, element) in output.chunks_exact_mut(planes.len()).enumerate() {
        for (byte, plane) in element.iter_mut().zip(planes) {
            *byte = plane[first + index];
        }
    }
}

#[inline]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn copy(isa: Isa, input: &[u8], output: &mut [u8], stores: Stores) {
    #[cfg(target_arch = "x86_64")]
    if stores == Stores::Streaming && isa.level() != Level::Scalar {
        // SAFETY: both vector levels include AVX2.
        return unsafe { x86::stream(input, output) };
    }
    output.copy_from_slice(input);
}

/// Undoes the byte shuffle of a whole block. A tail of less than one element is not shuffled, and is copied.
pub fn bytes(isa: Isa, shuffled: &[u8], size: usize, output: &mut [u8]) {
    let elements = shuffled.len() / size;
    let (body, tail) = output.split_at_mut(elements * size);
    if elements > 0 {
        let planes: Vec<&[u8]> = shuffled.chunks_exact(elements).take(size).collect();
        interleave(isa, &planes, 0, body, Stores::Cached);
    }
    tail.copy_from_slice(&shuffled[elements * size..]);
}

/// Undoes the byte shuffle of whole elements that were shuffled together with four more bytes, which it returns.
pub fn bytes_and_trailer(isa: Isa, shuffled: &[u8], size: usize, output: &mut [u8]) -> [u8; 4] {
    let elements = shuffled.len() / size;
    let planes: Vec<&[u8]> = shuffled.chunks_exact(elements).take(size).collect();
    interleave(isa, &planes, 0, output, Stores::Cached);
    std::array::from_fn(|byte| {
        let at = output.len() + byte;
        planes[at % size].get(at / size).copied().unwrap_or(shuffled[at])
    })
}

/// Turns the eight rows of one bit-shuffled plane back into its bytes, for these groups of eight elements.
pub fn bits(isa: Isa, rows: &[u8], groups: Range<usize>, plane: &mut [u8]) {
    let row = rows.len() / 8;
    let rows: [&[u8]; 8] = std::array::from_fn(|bit| &rows[bit * row..][..row]);
    let plane = &mut plane[8 * groups.start..8 * groups.end];
    #[cfg(target_arch = "x86_64")]
    if isa.is_vector() && groups.len() >= x86::BIT_GROUPS {
        // SAFETY: both vector levels include AVX2, and the lengths are as it needs.
        return unsafe { x86::bits_avx2(rows.map(|row| &row[groups.clone()]), plane.as_chunks_mut().0) };
    }
    // One byte from each row makes an 8 by 8 matrix of bits, whose transpose is the bytes of eight elements.
    interleave(isa, &rows, groups.start, plane, Stores::Cached);
    isa.vectorise(
        #[inline(always)]
        || {
            for square in plane.as_chunks_mut().0 {
                let mut bits = u64::from_le_bytes(*square);
                for (shift, mask) in
                    [(7, 0x00aa_00aa_00aa_00aa), (14, 0x0000_cccc_0000_cccc), (28, 0x0000_0000_f0f0_f0f0)]
                {
                    let differing = (bits ^ bits >> shift) & mask;
                    bits ^= differing ^ differing << shift;
                }
                *square = bits.to_le_bytes();
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn every_instruction_set_interleaves_as_the_scalar_code_does(
            size in prop::sample::select(vec![1, 2, 3, 4, 8, 16]), first in 0..70usize, count in 0..330usize,
            margin in 0..130usize, stream: bool, data in vec(any::<u8>(), 16 * 400),
        ) {
            let planes: Vec<&[u8]> = data.chunks(400).take(size).map(|plane| &plane[..first + count]).collect();
            let stores = if stream { Stores::Streaming } else { Stores::Cached };
            let mut expected = vec![0xa5; margin + count * size + 64];
            interleave_scalar(&planes, first, &mut expected[margin..][..count * size]);
            for isa in Isa::available() {
                let mut output = vec![0xa5; expected.len()];
                interleave(isa, &planes, first, &mut output[margin..][..count * size], stores);
                fence();
                prop_assert_eq!(&output, &expected, "{}", isa);
            }
        }

        #[test]
        fn every_instruction_set_puts_each_bit_back(row in 1..200usize, skipped in 0..40usize, data in vec(any::<u8>(), 1600)) {
            let rows = &data[..8 * row];
            let groups = skipped.min(row)..row;
            let byte = |element: usize| (0..8).map(|bit| (rows[bit * row + element / 8] >> (element % 8) & 1) << bit).sum();
            let expected: Vec<u8> = (8 * groups.start..8 * row).map(byte).collect();
            for isa in Isa::available() {
                let mut plane = vec![0; 8 * row];
                bits(isa, rows, groups.clone(), &mut plane);
                prop_assert_eq!(&plane[8 * groups.start..], &expected[..], "{}", isa);
            }
        }
    }
}
