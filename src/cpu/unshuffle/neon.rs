//! Interleaves N byte planes with NEON, by zipping the bytes of vector `i` with those of vector `i + N/2`, log2(N)
//! times over.

use std::{arch::aarch64::*, array};

use super::interleave_scalar;

const WIDTH: usize = 16;

/// # Safety
///
/// Each plane must be as long as `output`.
#[target_feature(enable = "neon")]
pub unsafe fn interleave<const N: usize>(planes: [&[u8]; N], output: &mut [[u8; N]]) {
    let (steps, tail) = output.as_chunks_mut::<WIDTH>();
    for (step, output) in steps.iter_mut().enumerate() {
        // SAFETY: each plane has a byte for every element of this step.
        let mut vectors = planes.map(|plane| unsafe { vld1q_u8(plane.as_ptr().add(step * WIDTH)) });
        for _ in 0..N.ilog2() {
            let zip = |half, a, b| if half == 0 { vzip1q_u8(a, b) } else { vzip2q_u8(a, b) };
            vectors = array::from_fn(|index| zip(index % 2, vectors[index / 2], vectors[index / 2 + N / 2]));
        }
        for (place, vector) in output.as_flattened_mut().as_chunks_mut::<WIDTH>().0.iter_mut().zip(vectors) {
            // SAFETY: `place` is as wide as the vector.
            unsafe { vst1q_u8(place.as_mut_ptr(), vector) };
        }
    }
    interleave_scalar(&planes, steps.len() * WIDTH, tail.as_flattened_mut());
}
