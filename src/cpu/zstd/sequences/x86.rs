//! The loop that notes the sequences of two blocks, in x86-64 assembly. The CPU's shift units limit it, so it loads the
//! parts of an entry separately where the compiler would shift them apart.

use std::mem::offset_of;

use super::{BATCH, BlockSequences, FseTable, LITERAL, MATCH, OFFSET, WINDOW};

/// Addresses one byte of the table entry for a field's current state.
#[rustfmt::skip]
macro_rules! entry {
    ($lane:literal $field:literal $state:literal $byte:literal) => {
        concat!("[{lanes} + 8 * {", $state, "} + {LANE} * ", $lane, " + {TABLE} * ", $field, " + {ENTRIES} + ", $byte, "]")
    };
}

/// Notes a field's code, and advances its state.
#[rustfmt::skip]
macro_rules! field {
    ($lane:literal $field:literal $state:literal) => {
        concat!(
            "mov {code:e}, ", entry!($lane $field $state 0), "\n",
            "mov {", $state, ":e}, ", entry!($lane $field $state 4), "\n",
            "mov [{lanes} + {index} + {LANE} * ", $lane, " + {CODES} + {NOTES} * (", $field, " + 1)], {code:e}\n",
            "bzhi {spare:e}, {window:e}, {code:e}\n",
            "shrx {window}, {window}, {code}\n",
            "add {", $state, ":e}, {spare:e}\n",
        )
    };
}

#[rustfmt::skip]
macro_rules! sequence {
    ($lane:literal $position:literal $literal:literal $offset:literal $matched:literal) => {
        concat!(
            "movzx {code:e}, byte ptr ", entry!($lane "{OFFSET}" $offset 1), "\n",
            "add {code:l}, ", entry!($lane "{MATCH}" $matched 1), "\n",
            "add {code:l}, ", entry!($lane "{LITERAL}" $literal 1), "\n",
            "mov {spare}, {", $position, "}\n",
            "mov {window}, {", $position, "}\n",
            "or {spare}, {WINDOW}\n",
            "shr {window}, 3\n",
            "sub {spare}, {code}\n",
            "shrx {window}, [{lanes} + {window} + {LANE} * ", $lane, " + {STORED} - {WINDOW} / 8], {spare}\n",
            "and {code:e}, 0x7f\n",
            "sub {", $position, "}, {code}\n",
            field!($lane "{OFFSET}" $offset),
            field!($lane "{MATCH}" $matched),
            field!($lane "{LITERAL}" $literal),
            "mov [{lanes} + {index} + {LANE} * ", $lane, " + {VALUES} + {NOTES}], {window:e}\n",
        )
    };
}

/// The twin of [`super::note_short_sequences`], for a whole batch of two blocks.
///
/// # Safety
///
/// The conditions are those of [`super::note_short_sequences`].
#[inline(always)]
pub unsafe fn note_short_sequences(lanes: &mut [BlockSequences; 2]) {
    const NOTES: usize = size_of::<[u32; BATCH]>();
    let mut first = lanes[0].place;
    let mut second = lanes[1].place;
    // SAFETY: the caller's. It reads what that function reads, and the index runs over the notes up to their end.
    unsafe {
        std::arch::asm!(
            "2:",
            sequence!(0 "0" "1" "2" "3"),
            sequence!(1 "4" "5" "6" "7"),
            "add {index}, 4",
            "jnz 2b",
            inout(reg) first.position,
            inout(reg) first.states[LITERAL],
            inout(reg) first.states[OFFSET],
            inout(reg) first.states[MATCH],
            inout(reg) second.position,
            inout(reg) second.states[LITERAL],
            inout(reg) second.states[OFFSET],
            inout(reg) second.states[MATCH],
            lanes = in(reg) lanes.as_mut_ptr(),
            index = inout(reg) NOTES.wrapping_neg() => _,
            code = out(reg) _,
            spare = out(reg) _,
            window = out(reg) _,
            LANE = const size_of::<BlockSequences>(),
            TABLE = const size_of::<FseTable>(),
            NOTES = const NOTES,
            ENTRIES = const offset_of!(BlockSequences, tables) + offset_of!(FseTable, entries),
            CODES = const offset_of!(BlockSequences, codes),
            VALUES = const offset_of!(BlockSequences, values),
            STORED = const offset_of!(BlockSequences, stored),
            WINDOW = const WINDOW,
            LITERAL = const LITERAL,
            OFFSET = const OFFSET,
            MATCH = const MATCH,
            options(nostack),
        );
    }
    (lanes[0].place, lanes[1].place) = (first, second);
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::{super::Sequences, *};
    use crate::testing::{seeded, skip};

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn the_assembly_notes_what_the_plain_loop_does(streams in [vec(1..=u8::MAX, 9..2000), vec(1..=u8::MAX, 9..2000)]) {
            if !is_x86_feature_detected!("bmi1") || !is_x86_feature_detected!("bmi2") {
                skip("this CPU lacks BMI2");
                return Ok(());
            }
            let outcome = |note: &dyn Fn(&mut [BlockSequences; 2])| {
                let mut sequences = Box::<Sequences>::default();
                for (lane, stream) in streams.iter().enumerate() {
                    // 200 sequences, by the predefined tables.
                    let section = [&[128, 200, 0], &stream[..]].concat();
                    sequences.room(lane)[..section.len()].copy_from_slice(&section);
                    sequences.start_block(lane, 0..section.len()).unwrap();
                }
                note(&mut sequences.lanes);
                let notes = |lane: &BlockSequences| (lane.values, lane.codes.map(|codes| codes.map(|code| code.0)));
                sequences.lanes.each_ref().map(|lane| (notes(lane), lane.place.states, lane.place.position))
            };
            // SAFETY: the CPU has the instructions.
            let [ours, plain] = unsafe {
                [outcome(&|lanes| note_short_sequences(lanes)), outcome(&|lanes| super::super::note_short_sequences(lanes, BATCH))]
            };
            prop_assert!(ours == plain);
        }
    }
}
