//! Executes the sequences that small 64-bit integers compress to: a literal or two, followed by a match at a short
//! distance.
//!
//! A load that spans two recent stores must wait until both have reached the cache, and that wait is most of the cost
//! of such a match. Here the output is stored as 64-bit words and loaded as the same words, so the CPU forwards each
//! store to its load.

use std::hint::select_unpredictable as select;

use super::{
    super::copy::OVERRUN,
    sequences::{BATCH, SequenceBatch},
};

const WORD: u32 = 8;

/// The kind of a sequence that repeats the byte before it, which is how a zero is often encoded. The kind of any other
/// sequence is its number of literals.
const RUN: u32 = WORD;

/// Three masks for each kind: the bits of the first word that come from the literals, those that come from the match's
/// source, and the bits of the source that must be zero.
static MASKS: [[u64; RUN as usize + 1]; 3] = {
    let mut masks = [[0; _]; 3];
    let mut literals = 0;
    while literals < WORD as usize {
        masks[1][literals] = u64::MAX << (8 * literals);
        masks[0][literals] = !masks[1][literals];
        literals += 1;
    }
    masks[2][RUN as usize] = 0xff << 56;
    masks
};

/// Describes how each sequence of a batch produces its first word. Up to three more words are copied from the same
/// distance.
#[repr(C, align(64))]
pub struct Words {
    kinds: [u32; BATCH],
    /// The output size of each sequence.
    sizes: [u32; BATCH],
    /// The negated distance of each sequence. It is 0 for a sequence that does not consist of words, and after the
    /// last.
    back: [i32; BATCH + 1],
}

/// Counts the sequences of a batch whose output is not a few whole words.
#[inline(always)]
pub fn others(batch: &SequenceBatch) -> usize {
    let mut others = 0;
    for (&literals, &count) in batch.literals[..batch.len].iter().zip(&batch.matches) {
        others += u32::from(!is_words(literals, count));
    }
    others as usize
}

#[inline(always)]
fn is_words(literals: u32, count: u32) -> bool {
    (literals < WORD) & (literals + count <= OVERRUN as u32) & (literals + count).is_multiple_of(WORD)
}

impl Words {
    /// Prepares a batch that follows `written` bytes of output.
    #[inline(always)]
    pub fn new(batch: &SequenceBatch, distances: &[u32; BATCH], written: u32) -> Self {
        let mut words = Self { kinds: [0; _], sizes: [0; _], back: [0; _] };
        for (index, &distance) in distances.iter().enumerate() {
            let literals = batch.literals[index];
            let is_run = (distance == 1) & (literals == 0);
            let back = select(is_run, WORD, distance);
            let fits = is_words(literals, batch.matches[index]) & (back >= WORD) & (back <= written);
            words.back[index] = select(fits, (back as i32).wrapping_neg(), 0);
            words.sizes[index] = literals + batch.matches[index];
            words.kinds[index] = select(is_run, RUN, literals);
        }
        words.back[batch.len.min(BATCH)] = 0;
        words
    }

    /// Executes the sequences from `index` on, as long as they consist of words, and returns the index of the first
    /// that does not.
    ///
    /// # Safety
    ///
    /// `from` and `to` must be at that sequence's literals and output, and both buffers must hold the rest of the batch
    /// and its overrun. `index` is at most the batch's length.
    #[inline(always)]
    pub unsafe fn execute(&self, mut index: usize, from: &mut *const u8, to: &mut *mut u8) -> usize {
        // SAFETY: the caller's. A 0 ends `back`, and any other entry leads into the output and has a kind.
        unsafe {
            let load = |from: *const u8| u64::from_le_bytes(from.cast::<[u8; 8]>().read());
            let store = |to: *mut u8, word: u64| to.cast::<[u8; 8]>().write(word.to_le_bytes());
            while let back @ ..0 = *self.back.get_unchecked(index) {
                let source = to.offset(back as isize);
                let earlier = load(source);
                let kind = *self.kinds.get_unchecked(index) as usize;
                if earlier & MASKS[2].get_unchecked(kind) != 0 {
                    break;
                }
                store(*to, load(*from) & MASKS[0].get_unchecked(kind) | earlier & MASKS[1].get_unchecked(kind));
                let sizes = *self.sizes.get_unchecked(index);
                let copy = |at: u32| {
                    store(to.add(at as usize), load(source.add(at as usize)));
                };
                copy(WORD);
                copy(2 * WORD);
                if sizes > 3 * WORD {
                    copy(3 * WORD);
                }
                (*from, *to) = (from.add(kind % RUN as usize), to.add(sizes as usize));
                index += 1;
            }
        }
        index
    }
}
