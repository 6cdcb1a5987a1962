//! Decodes [LZ4 blocks](https://github.com/lz4/lz4/blob/dev/doc/lz4_Block_format.md), two at a time.
//!
//! Shuffled numbers compress to matches of about six bytes, many of which repeat bytes that were only just written.
//! Loading those waits for the earlier stores, and a decoder of one block is idle meanwhile. This decoder interleaves
//! two blocks to fill those waits, and does not branch on a short sequence's lengths or distance.

use std::array;

use super::copy::{self, OVERRUN, VECTOR};

/// The shortest match, which a length of 0 stands for.
const MIN_MATCH: usize = 4;

/// A length field with this value is continued in the following bytes.
const EXTENDED: usize = 15;

/// For each token, the bytes that its sequence decodes to if it is short, and otherwise 0.
static OUTPUT_BYTES: [u8; 256] = {
    let mut output_bytes = [0; 256];
    let mut token = 0;
    while token < output_bytes.len() {
        let literals = token >> 4;
        let count = (token & 15) + MIN_MATCH;
        output_bytes[token] = if literals < EXTENDED && count <= VECTOR { (literals + count) as u8 } else { 0 };
        token += 1;
    }
    output_bytes
};

/// A block that is being decoded.
pub struct Lz4Block<'a> {
    input: &'a [u8],
    output: &'a mut [u8],
    /// Decoding may stop once this many bytes are written.
    needed: usize,
    read: usize,
    written: usize,
}

impl<'a> Lz4Block<'a> {
    /// Starts a block that decodes to exactly the size of `output`, of which only the first `needed` bytes are wanted.
    pub fn new(input: &'a [u8], output: &'a mut [u8], needed: usize) -> Self {
        Self { input, needed: needed.min(output.len()), output, read: 0, written: 0 }
    }

    /// Returns how many more short sequences are sure to be needed and to fit both buffers. One takes at most 17 bytes,
    /// produces at most 30, and touches at most two vectors of either buffer.
    #[inline(always)]
    fn room(&self) -> usize {
        let wanted = self.needed.saturating_sub(self.written).div_ceil(2 * VECTOR);
        wanted.min((self.input.len() - self.read).min(self.output.len() - self.written) / (2 * VECTOR))
    }

    /// Decodes one sequence of any kind, or returns `None` if it is corrupt. The last sequence of a block has no match.
    #[inline(always)]
    fn sequence(&mut self) -> Option<()> {
        let token = usize::from(*self.input.get(self.read)?);
        self.read += 1;
        let count = self.length(token >> 4)?;
        let from = &self.input[self.read..];
        let to = &mut self.output[self.written..];
        if count + OVERRUN <= from.len().min(to.len()) {
            // SAFETY: both have room for the overrun.
            unsafe { copy::literals(from.as_ptr(), to.as_mut_ptr(), count) };
        } else {
            to.get_mut(..count)?.copy_from_slice(from.get(..count)?);
        }
        (self.read, self.written) = (self.read + count, self.written + count);
        if self.read == self.input.len() {
            return (self.written == self.output.len()).then_some(());
        }
        let distance = usize::from(u16::from_le_bytes(*self.input[self.read..].first_chunk()?));
        self.read += 2;
        let count = self.length(token & 15)? + MIN_MATCH;
        let start = self.written.checked_sub(distance).filter(|_| distance > 0 && self.read < self.input.len())?;
        if self.written + count + OVERRUN <= self.output.len() {
            // SAFETY: the source is within the output, which has room for the overrun; and see `decode`.
            unsafe { copy::matched(self.output.as_mut_ptr().add(self.written), distance, count) };
        } else {
            copy::repeat(self.output.get_mut(start..self.written + count)?, distance);
        }
        self.written += count;
        Some(())
    }

    #[inline(always)]
    fn length(&mut self, mut length: usize) -> Option<usize> {
        let mut more = length == EXTENDED;
        while more {
            let byte = *self.input.get(self.read)?;
            (self.read, length, more) = (self.read + 1, length + usize::from(byte), byte == u8::MAX);
        }
        Some(length)
    }

    fn is_done(&self) -> bool {
        if self.needed < self.output.len() { self.written >= self.needed } else { self.read == self.input.len() }
    }
}

/// Decodes short sequences from all the blocks in turn, until one block meets another kind of sequence or nears an end.
/// It returns that block's index.
#[inline(always)]
fn short_sequences<const N: usize>(streams: &mut [&mut Lz4Block; N]) -> usize {
    loop {
        let (turns, tightest) = (0..N).map(|index| (streams[index].room(), index)).min().expect("there is a stream");
        if turns == 0 {
            return tightest;
        }
        let starts: [*mut u8; N] = array::from_fn(|index| streams[index].output.as_mut_ptr());
        let mut from: [*const u8; N] = array::from_fn(|index| streams[index].input[streams[index].read..].as_ptr());
        let mut written: [usize; N] = array::from_fn(|index| streams[index].written);
        // SAFETY: `room` leaves two vectors of both buffers for each turn; and see `decode`.
        let stopped = unsafe { take_turns(turns, starts, &mut from, &mut written) };
        for (index, stream) in streams.iter_mut().enumerate() {
            stream.read = from[index].addr() - stream.input.as_ptr().addr();
            stream.written = written[index];
        }
        if let Some(index) = stopped {
            return index;
        }
    }
}

/// Decodes `turns` short sequences from each block, in turn. It stops early at a sequence of another kind, and returns
/// that block's index. The function is not inlined, so that its loop has every register.
///
/// # Safety
///
/// Each input, and each output after what is `written`, must have two vectors for each turn. On x86-64 the CPU must
/// have AVX2, BMI1 and BMI2.
#[inline(never)]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi1,bmi2"))]
unsafe fn take_turns<const N: usize>(
    turns: usize,
    outputs: [*mut u8; N],
    inputs: &mut [*const u8; N],
    counts: &mut [usize; N],
) -> Option<usize> {
    let mut from = *inputs;
    let mut written = *counts;
    let stopped = 'turns: {
        for _ in 0..turns {
            for index in 0..N {
                // SAFETY: the caller's, and the distance is checked.
                unsafe {
                    let token = *from[index];
                    let literals = usize::from(token >> 4);
                    let output_bytes = usize::from(OUTPUT_BYTES[usize::from(token)]);
                    let distance =
                        usize::from(u16::from_le_bytes(from[index].add(1 + literals).cast::<[u8; 2]>().read()));
                    let place = written[index] + literals;
                    if output_bytes == 0 || place.wrapping_sub(distance) >= place {
                        break 'turns Some(index);
                    }
                    copy::vector(from[index].add(1), outputs[index].add(written[index]));
                    copy::match_vector(outputs[index].add(place), distance);
                    (from[index], written[index]) = (from[index].add(3 + literals), written[index] + output_bytes);
                }
            }
        }
        None
    };
    (*inputs, *counts) = (from, written);
    stopped
}

/// Decodes the blocks together until one is done, or returns `None` if one is corrupt.
#[inline(always)]
fn until_one_is_done<const N: usize>(mut streams: [&mut Lz4Block; N]) -> Option<()> {
    loop {
        let index = short_sequences(&mut streams);
        let stream = &mut streams[index];
        if stream.is_done() {
            return (stream.written >= stream.needed).then_some(());
        }
        stream.sequence()?;
    }
}

/// Decodes every block, or returns `None` if one is corrupt.
///
/// # Safety
///
/// On x86-64 the CPU must have AVX2, BMI1 and BMI2.
#[inline(always)]
pub unsafe fn decode<'a>(streams: impl Iterator<Item = Lz4Block<'a>>) -> Option<()> {
    let mut waiting: Option<Lz4Block> = None;
    for mut stream in streams {
        if let Some(mut other) = waiting.take() {
            until_one_is_done([&mut other, &mut stream])?;
            let finished = |stream: &Lz4Block| stream.is_done() && stream.written >= stream.needed;
            stream = if finished(&stream) { other } else { stream };
        }
        waiting = Some(stream);
    }
    // A closure here would be compiled without the vector instructions.
    if let Some(mut last) = waiting {
        until_one_is_done([&mut last])?;
    }
    Some(())
}
