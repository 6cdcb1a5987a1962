//! The Huffman rounds of two blocks, in x86-64 assembly. They need every register, and the compiler would spill some to
//! memory.

use std::mem::offset_of;

use super::{BlockLiterals, LONGEST, ROUND, ROUNDS, STREAMS};

/// Repeats the assembly of `$step` for each stream, with its window register, its lane and its number.
#[rustfmt::skip]
macro_rules! each_stream {
    ($step:ident $($more:literal)?) => {
        concat!(
            $step!("{0}" 0 0 $($more)?), $step!("{1}" 0 1 $($more)?),
            $step!("{2}" 0 2 $($more)?), $step!("{3}" 0 3 $($more)?),
            $step!("{4}" 1 0 $($more)?), $step!("{5}" 1 1 $($more)?),
            $step!("{6}" 1 2 $($more)?), $step!("{7}" 1 3 $($more)?),
        )
    };
}

#[rustfmt::skip]
macro_rules! refill {
    ($window:literal $lane:literal $stream:literal) => {
        concat!(
            "tzcnt {spare}, ", $window, "\n",
            "mov ", $window, ", {spare}\n",
            "and ", $window, ", 7\n",
            "shr {spare:e}, 3\n",
            "sub [{lanes} + {LANE} * ", $lane, " + {PLACES} + 8 * ", $stream, "], {spare}\n",
            "mov {spare}, [{lanes} + {LANE} * ", $lane, " + {PLACES} + 8 * ", $stream, "]\n",
            "mov {spare}, [{spare}]\n",
            "or {spare}, 1\n",
            "shlx ", $window, ", {spare}, ", $window, "\n",
        )
    };
}

#[rustfmt::skip]
macro_rules! look_up {
    ($window:literal $lane:literal $stream:literal $step:literal) => {
        concat!(
            "shrx {spare}, ", $window, ", {shift}\n",
            "movzx {spare:e}, word ptr [{lanes} + 2 * {spare} + {LANE} * ", $lane, " + {CODES}]\n",
            "shlx ", $window, ", ", $window, ", {spare}\n",
            "mov [{notes} + {LANE} * ", $lane, " + {STREAM} * ", $stream, " + 2 * ", $step, "], {spare:x}\n",
        )
    };
}

/// The twin of [`super::rounds`] for two blocks.
///
/// # Safety
///
/// The conditions are those of [`super::rounds`].
#[inline(always)]
pub unsafe fn rounds(lanes: &mut [BlockLiterals; 2], [first, second]: &mut [[u64; STREAMS]; 2], count: usize) {
    const { assert!(ROUND == 5) };
    let lanes = lanes.as_mut_ptr();
    let notes = lanes.cast::<u8>().wrapping_add(offset_of!(BlockLiterals, notes));
    // SAFETY: the caller's. It writes the places and the notes of `count` rounds, and a look-up is within the codes.
    unsafe {
        std::arch::asm!(
            "2:",
            each_stream!(refill),
            each_stream!(look_up 0),
            each_stream!(look_up 1),
            each_stream!(look_up 2),
            each_stream!(look_up 3),
            each_stream!(look_up 4),
            "add {notes}, {ROUND}",
            "cmp {notes}, {end}",
            "jb 2b",
            inout(reg) first[0],
            inout(reg) first[1],
            inout(reg) first[2],
            inout(reg) first[3],
            inout(reg) second[0],
            inout(reg) second[1],
            inout(reg) second[2],
            inout(reg) second[3],
            spare = out(reg) _,
            shift = in(reg) u64::from(u64::BITS - LONGEST),
            lanes = in(reg) lanes,
            notes = inout(reg) notes => _,
            end = in(reg) notes.wrapping_add(count * size_of::<[u16; ROUND]>()),
            ROUND = const size_of::<[u16; ROUND]>(),
            STREAM = const size_of::<[[u16; ROUND]; ROUNDS]>(),
            LANE = const size_of::<BlockLiterals>(),
            PLACES = const offset_of!(BlockLiterals, places),
            CODES = const offset_of!(BlockLiterals, codes),
            options(nostack),
        );
    }
}

#[cfg(test)]
mod tests {
    use std::array;

    use proptest::{collection::vec, prelude::*};

    use super::{
        super::{PADDING, Rounds},
        *,
    };

    proptest! {
        #![proptest_config(crate::testing::seeded(64))]

        #[test]
        fn the_assembly_does_what_the_plain_rounds_do(
            bytes in vec(any::<u8>(), PADDING + 64), entries in vec((1..=LONGEST as u16, any::<u8>()), 1..50),
            ends in vec(0..8 * 56usize, 2 * STREAMS), count in 1..=ROUNDS,
        ) {
            if !is_x86_feature_detected!("bmi1") || !is_x86_feature_detected!("bmi2") {
                crate::testing::skip("this CPU lacks BMI2");
                return Ok(());
            }
            let outcome = |note: Rounds<2>| {
                let mut lanes = <[BlockLiterals; 2]>::default();
                let mut entries = entries.iter().cycle();
                for (lane, ends) in lanes.iter_mut().zip(ends.chunks(STREAMS)) {
                    lane.codes.0.iter_mut().zip(&mut entries).for_each(|(entry, (len, literal))| *entry = u16::from(*literal) << 8 | len);
                    lane.places = array::from_fn(|stream| bytes.as_ptr().wrapping_add(PADDING + ends[stream] / 8));
                }
                let mut windows = array::from_fn(|lane| array::from_fn(|stream| 1 << (ends[lane * STREAMS + stream] % 8)));
                // SAFETY: the places are beyond the padding, and the CPU has the instructions.
                unsafe { note(&mut lanes, &mut windows, count) };
                (windows, lanes.map(|lane| (lane.notes, lane.places)))
            };
            prop_assert!(outcome(rounds) == outcome(super::super::rounds));
        }
    }
}
