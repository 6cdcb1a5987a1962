//! Interleaves byte planes with AVX2 and AVX-512.
//!
//! Zipping the bytes of vector `i` with those of vector `i + N/2`, log2(N) times over, interleaves N planes. The
//! unpack instructions do that within each 16-byte lane, so a permutation before or after puts the lanes in order.

use std::arch::x86_64::*;

use super::Stores;

const LINE: usize = 64;

/// Makes an array of `N` vectors. `array::map` and `array::from_fn` are compiled without the vector instructions, so
/// they are not always inlined, and every vector then goes through memory.
macro_rules! each {
    ($index:ident < $count:expr => $vector:expr) => {{
        let $index = 0;
        let mut vectors = [$vector; $count];
        for $index in 1..$count {
            vectors[$index] = $vector;
        }
        vectors
    }};
}

/// For streaming stores, returns the number of elements before the first one that starts a cache line.
#[inline]
fn before_streaming<const N: usize>(output: &[[u8; N]], stores: Stores) -> Option<usize> {
    let bytes = output.as_ptr().addr().wrapping_neg() % LINE;
    (stores == Stores::Streaming && bytes.is_multiple_of(N)).then_some((bytes / N).min(output.len()))
}

/// Covers an output with steps of `WIDTH` elements, none of which starts after `last`. `step` gets its first element and
/// whether it may stream, which the steps from `head` on may. See [`before_streaming`].
#[inline(always)]
fn in_steps<const WIDTH: usize>(last: usize, head: Option<usize>, step: impl Fn(usize, bool)) {
    // The ends are written by steps that overlap the body, with the same values.
    if head.is_some_and(|head| head > 0) {
        step(0, false);
    }
    let mut first = head.unwrap_or(0);
    while first <= last {
        step(first, head.is_some());
        first += WIDTH;
    }
    if first < last + WIDTH {
        step(last, false);
    }
}

/// Interleaves the bytes of `N` vectors within each 16-byte lane.
#[inline]
#[target_feature(enable = "avx2")]
fn zip_lanes<const N: usize>(mut vectors: [__m256i; N]) -> [__m256i; N] {
    for _ in 0..N.ilog2() {
        let zip = |half, a, b| if half == 0 { _mm256_unpacklo_epi8(a, b) } else { _mm256_unpackhi_epi8(a, b) };
        vectors = each!(index < N => zip(index % 2, vectors[index / 2], vectors[index / 2 + N / 2]));
    }
    vectors
}

/// Interleaves the bytes of `N` vectors.
#[inline]
#[target_feature(enable = "avx2")]
fn zip<const N: usize>(vectors: [__m256i; N]) -> [__m256i; N] {
    let vectors = zip_lanes(vectors);
    each!(index < N => match (vectors[2 * index % N], vectors[2 * index % N + 1]) {
        (a, b) if index < N / 2 => _mm256_permute2x128_si256::<0x20>(a, b),
        (a, b) => _mm256_permute2x128_si256::<0x31>(a, b),
    })
}

/// Interleaves fewer elements than a vector has bytes. One lane takes the first 16, and the other the last.
///
/// # Safety
///
/// Each plane must be as long as `output`.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn interleave_short<const N: usize>(planes: [&[u8]; N], output: &mut [[u8; N]]) {
    let Some(last) = output.len().checked_sub(16) else {
        return output.iter_mut().enumerate().for_each(|(index, element)| *element = planes.map(|plane| plane[index]));
    };
    let output = output.as_mut_ptr();
    // SAFETY: 16 elements follow the first and `last`.
    unsafe {
        let load = |plane: &[u8]| _mm256_loadu2_m128i(plane.as_ptr().add(last).cast(), plane.as_ptr().cast());
        for (index, vector) in zip_lanes(each!(byte < N => load(planes[byte]))).into_iter().enumerate() {
            _mm256_storeu2_m128i(
                output.add(last).cast::<__m128i>().add(index),
                output.cast::<__m128i>().add(index),
                vector,
            );
        }
    }
}

/// # Safety
///
/// Each plane must be as long as `output`.
#[inline]
#[target_feature(enable = "avx2")]
pub unsafe fn interleave_avx2<const N: usize>(planes: [&[u8]; N], output: &mut [[u8; N]], stores: Stores) {
    const WIDTH: usize = 32;
    // SAFETY: the caller's.
    let Some(last) = output.len().checked_sub(WIDTH) else { return unsafe { interleave_short(planes, output) } };
    let head = before_streaming(output, stores);
    let output = output.as_mut_ptr();
    let step = |first: usize, stream: bool| {
        // SAFETY: `first` is at most `last`, so `WIDTH` elements follow it. A streaming `first` starts a cache line.
        unsafe {
            let vectors = zip(each!(byte < N => _mm256_loadu_si256(planes[byte].as_ptr().add(first).cast())));
            for (index, vector) in vectors.into_iter().enumerate() {
                let place = output.add(first).cast::<__m256i>().add(index);
                if stream { _mm256_stream_si256(place, vector) } else { _mm256_storeu_si256(place, vector) }
            }
        }
    };
    in_steps::<WIDTH>(last, head, step);
}

/// For each two rows that are `SHIFT` apart, swaps the second row's bits in `mask` with the first row's bits that lie
/// `SHIFT` above them.
#[inline]
#[target_feature(enable = "avx2")]
fn swap_bits<const SHIFT: i32>(rows: &mut [__m256i; 8], mask: i8) {
    for low in (0..8).filter(|low| low & SHIFT as usize == 0) {
        let high = low + SHIFT as usize;
        let differing = _mm256_xor_si256(_mm256_srli_epi16::<SHIFT>(rows[low]), rows[high]);
        let differing = _mm256_and_si256(differing, _mm256_set1_epi8(mask));
        rows[high] = _mm256_xor_si256(rows[high], differing);
        rows[low] = _mm256_xor_si256(rows[low], _mm256_slli_epi16::<SHIFT>(differing));
    }
}

/// The number of groups of eight elements that [`bits_avx2`] handles at once.
pub const BIT_GROUPS: usize = 32;

/// The AVX2 twin of [`super::bits`]. It transposes the bit matrices while each still lies across eight vectors, which
/// takes half the instructions.
///
/// # Safety
///
/// Each row must be as long as `groups`, which are at least [`BIT_GROUPS`].
#[target_feature(enable = "avx2")]
pub unsafe fn bits_avx2(rows: [&[u8]; 8], groups: &mut [[u8; 8]]) {
    let last = groups.len() - BIT_GROUPS;
    let output = groups.as_mut_ptr();
    // The last step may overlap the one before.
    for step in 0..groups.len().div_ceil(BIT_GROUPS) {
        let first = last.min(step * BIT_GROUPS);
        // SAFETY: `BIT_GROUPS` follow `first`, in each row and in the output.
        unsafe {
            let mut vectors = each!(bit < 8 => _mm256_loadu_si256(rows[bit].as_ptr().add(first).cast()));
            swap_bits::<1>(&mut vectors, 0x55);
            swap_bits::<2>(&mut vectors, 0x33);
            swap_bits::<4>(&mut vectors, 0x0f);
            for (index, vector) in zip(vectors).into_iter().enumerate() {
                _mm256_storeu_si256(output.add(first).cast::<__m256i>().add(index), vector);
            }
        }
    }
}

/// Returns the permutation of a plane's byte pairs after which the unpack instructions leave the elements in order.
const fn lane_order(planes: usize) -> [u16; 32] {
    let mut order = [0; 32];
    let mut index = 0;
    let group = 8 / planes;
    while index < 32 {
        order[index] = ((index % 8 / group * 4 + index / 8) * group + index % group) as u16;
        index += 1;
    }
    order
}

/// Interleaves the bytes of `N` vectors of AVX-512.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn zip_wide<const N: usize>(loaded: [__m512i; N]) -> [__m512i; N] {
    // SAFETY: the table is 64 bytes.
    let order = unsafe { _mm512_loadu_si512(const { &lane_order(N) }.as_ptr().cast()) };
    let mut vectors = each!(byte < N => _mm512_permutexvar_epi16(order, loaded[byte]));
    for _ in 0..N.ilog2() {
        let zip = |half, a, b| if half == 0 { _mm512_unpacklo_epi8(a, b) } else { _mm512_unpackhi_epi8(a, b) };
        vectors = each!(index < N => zip(index % 2, vectors[index / 2], vectors[index / 2 + N / 2]));
    }
    vectors
}

/// # Safety
///
/// Each plane must be as long as `output`.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
pub unsafe fn interleave_avx512<const N: usize>(planes: [&[u8]; N], output: &mut [[u8; N]], stores: Stores) {
    const WIDTH: usize = 64;
    // SAFETY: the caller's.
    let Some(last) = output.len().checked_sub(WIDTH) else { return unsafe { interleave_avx2(planes, output, stores) } };
    let head = before_streaming(output, stores);
    let output = output.as_mut_ptr();
    let step = |first: usize, stream: bool| {
        // SAFETY: `first` is at most `last`, so `WIDTH` elements follow it. A streaming `first` starts a cache line.
        unsafe {
            let vectors = zip_wide(each!(byte < N => _mm512_loadu_si512(planes[byte].as_ptr().add(first).cast())));
            for (index, vector) in vectors.into_iter().enumerate() {
                let place = output.add(first).cast::<__m512i>().add(index);
                if stream { _mm512_stream_si512(place, vector) } else { _mm512_storeu_si512(place, vector) }
            }
        }
    };
    in_steps::<WIDTH>(last, head, step);
}

/// Copies with streaming stores.
#[target_feature(enable = "avx2")]
pub fn stream(input: &[u8], output: &mut [u8]) {
    let head = (output.as_ptr().addr().wrapping_neg() % LINE).min(output.len());
    let body = head..output.len() - (output.len() - head) % LINE;
    output[..head].copy_from_slice(&input[..head]);
    for (from, to) in input[body.clone()].as_chunks::<32>().0.iter().zip(output[body.clone()].as_chunks_mut::<32>().0) {
        // SAFETY: both are 32 bytes, and `to` is aligned to that.
        unsafe { _mm256_stream_si256(to.as_mut_ptr().cast(), _mm256_loadu_si256(from.as_ptr().cast())) };
    }
    output[body.end..].copy_from_slice(&input[body.end..]);
}
