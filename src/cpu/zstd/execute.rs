//! Executes decoded sequences. Each copies some literals, and then a match from earlier in the frame.
//!
//! A sequence is *plain* if its literals and its match each fit one vector copy, and its offset is a new distance. Most
//! sequences of numeric data are, and they take a loop without checks.

use super::{
    super::copy::{self, OVERRUN, VECTOR},
    distances::{self, RepeatOffsets},
    sequences::{BATCH, SequenceBatch},
    words::{self, Words},
};

/// If more than one sequence in this many is not plain, sorting out the plain ones costs more than it saves.
const MOSTLY_PLAIN: usize = 8;

/// A frame's output so far.
pub struct FrameOutput<'a> {
    bytes: &'a mut [u8],
    written: usize,
    recent: RepeatOffsets,
}

impl<'a> FrameOutput<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, written: 0, recent: [1, 4, 8] }
    }

    pub fn written(&self) -> &[u8] {
        &self.bytes[..self.written]
    }

    /// Returns up to `most` of the bytes that will be written next.
    pub fn unwritten(&self, most: usize) -> &[u8] {
        &self.bytes[self.written..self.bytes.len().min(self.written + most)]
    }

    /// Counts the next `count` bytes as written, and returns them for the caller to fill.
    pub fn next(&mut self, count: usize) -> Option<&mut [u8]> {
        let next = self.bytes[self.written..].get_mut(..count)?;
        self.written += count;
        Some(next)
    }

    /// Executes a block's sequences, and then copies its remaining literals. `literals` must end in [`OVERRUN`] spare
    /// bytes.
    #[inline(always)]
    pub fn execute(&mut self, batches: &[SequenceBatch], mut literals: &[u8]) -> Option<()> {
        for batch in batches {
            self.execute_batch(batch, &mut literals)?;
        }
        let rest = &literals[..literals.len() - OVERRUN];
        self.next(rest.len()).map(|output| output.copy_from_slice(rest))
    }

    #[inline(always)]
    fn execute_batch(&mut self, batch: &SequenceBatch, literals: &mut &[u8]) -> Option<()> {
        // This holds the distance of each plain sequence whose source is certain to lie within the output. It holds 0
        // for every other sequence, and after the last.
        let mut plain = [0; BATCH + 1];
        let len = batch.len.min(BATCH);
        let mut copied = 0;
        let mut matched = 0;
        let mut others = 0;
        let written = self.written.min(i32::MAX as usize) as u32;
        for (index, plain) in plain[..len].iter_mut().enumerate() {
            let literals = batch.literals[index];
            let count = batch.matches[index];
            let distance = batch.offsets[index].wrapping_sub(3);
            let is_plain =
                (literals <= OVERRUN as u32) & (count <= VECTOR as u32) & (count <= distance) & (distance <= written);
            *plain = if is_plain { distance } else { 0 };
            (copied, matched, others) = (copied + literals, matched + count, others + u32::from(!is_plain));
        }
        let copied = copied as usize;
        let matched = matched as usize;
        let source = literals.get(..copied + OVERRUN)?;
        *literals = &literals[copied..];
        if self.written + copied + matched + OVERRUN > self.bytes.len() {
            return self.execute_exactly(batch, source);
        }
        let start = self.bytes.as_mut_ptr();
        let mut cursor = CopyCursor { from: source.as_ptr(), to: start.wrapping_add(self.written) };
        // SAFETY: both buffers hold the whole batch and its overrun, a plain distance lies within the output, and a 0
        // ends `plain`. The decoder's caller promised the instructions.
        unsafe {
            if others as usize > len / MOSTLY_PLAIN {
                execute_mixed(batch, cursor, &mut self.recent, start)?;
            } else {
                let mut index = 0;
                let mut recent = self.recent;
                while index < len {
                    let first = index;
                    while let distance @ 1.. = *plain.get_unchecked(index) {
                        cursor.plain(
                            *batch.literals.get_unchecked(index),
                            distance,
                            *batch.matches.get_unchecked(index),
                        );
                        index += 1;
                    }
                    for &distance in &plain[first.max(index.saturating_sub(3))..index] {
                        recent = [distance, recent[0], recent[1]];
                    }
                    if index < len {
                        let distance = distances::next(&mut recent, batch.offsets[index], batch.literals[index]);
                        cursor.any(batch, index, distance, start)?;
                        index += 1;
                    }
                }
                self.recent = recent;
            }
        }
        self.written += copied + matched;
        Some(())
    }

    /// Executes a batch near the end of the output, where copies have no room to overrun.
    #[cold]
    fn execute_exactly(&mut self, batch: &SequenceBatch, mut source: &[u8]) -> Option<()> {
        for index in 0..batch.len {
            let literals = batch.literals[index] as usize;
            let count = batch.matches[index] as usize;
            self.next(literals)?.copy_from_slice(source.split_off(..literals)?);
            let distance = distances::next(&mut self.recent, batch.offsets[index], batch.literals[index]);
            let distance = Some(distance as usize).filter(|&distance| distance > 0)?;
            copy::repeat(self.bytes.get_mut(self.written.checked_sub(distance)?..self.written + count)?, distance);
            self.written += count;
        }
        Some(())
    }
}

/// Executes a batch in which many sequences are not plain. It is not inlined, so that the loop for plain sequences
/// keeps its registers.
///
/// # Safety
///
/// As for [`CopyCursor::any`], for the whole batch. On x86-64 the CPU must have AVX2, BMI1 and BMI2.
#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi1,bmi2"))]
unsafe fn execute_mixed(
    batch: &SequenceBatch,
    mut cursor: CopyCursor,
    recent: &mut RepeatOffsets,
    start: *mut u8,
) -> Option<()> {
    let len = batch.len.min(BATCH);
    let written = (cursor.to.addr() - start.addr()).min(i32::MAX as usize) as u32;
    // SAFETY: the caller's.
    unsafe {
        let distances = distances::all(recent, batch);
        if words::others(batch) > len / MOSTLY_PLAIN {
            for (index, &distance) in distances[..len].iter().enumerate() {
                cursor.any(batch, index, distance, start)?;
            }
        } else {
            let words = Words::new(batch, &distances, written);
            let mut index = words.execute(0, &mut cursor.from, &mut cursor.to);
            while index < len {
                cursor.any(batch, index, distances[index], start)?;
                index = words.execute(index + 1, &mut cursor.from, &mut cursor.to);
            }
        }
    }
    Some(())
}

/// Points to the next literal, and to the next byte of the output.
struct CopyCursor {
    from: *const u8,
    to: *mut u8,
}

impl CopyCursor {
    /// Executes a plain sequence.
    ///
    /// # Safety
    ///
    /// The sequence must be plain, and both buffers must hold it and its overrun.
    #[inline(always)]
    unsafe fn plain(&mut self, literals: u32, distance: u32, count: u32) {
        // SAFETY: the caller's.
        unsafe {
            std::ptr::copy_nonoverlapping(self.from, self.to, OVERRUN);
            let place = self.to.add(literals as usize);
            copy::vector(place.sub(distance as usize), place);
            (self.from, self.to) = (self.from.add(literals as usize), place.add(count as usize));
        }
    }

    /// Executes any sequence, or returns `None` if its distance reaches outside the output.
    ///
    /// # Safety
    ///
    /// Both buffers must hold the sequence and its overrun, and the output must begin at `start`. On x86-64 the CPU
    /// must have SSSE3.
    #[inline(always)]
    unsafe fn any(&mut self, batch: &SequenceBatch, index: usize, distance: u32, start: *mut u8) -> Option<()> {
        let [literals, count, distance] =
            [batch.literals[index % BATCH], batch.matches[index % BATCH], distance].map(|number| number as usize);
        // SAFETY: the caller's, and the distance is checked.
        unsafe {
            copy::literals(self.from, self.to, literals);
            let place = self.to.add(literals);
            if distance.wrapping_sub(1) >= place.addr() - start.addr() {
                return None;
            }
            copy::match_vector(place, distance);
            if count > VECTOR {
                copy::matched(place.add(VECTOR), distance, count - VECTOR);
            }
            (self.from, self.to) = (self.from.add(literals), place.add(count));
        }
        Some(())
    }
}
