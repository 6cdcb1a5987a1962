//! A faster decoder for the common [Zstandard](https://www.rfc-editor.org/rfc/rfc8878) frame.
//!
//! Numbers compress to a few literals and a short match, over and over, and each step of decoding those waits for the
//! one before. Here two blocks are decoded together, to fill each other's waits, and then executed, each in a loop of
//! few instructions. It never reports an error: a frame that it declines is libzstd's to decode.

mod distances;
mod execute;
mod frame;
mod huffman;
mod literals;
mod sequences;
mod stored;
mod table;
mod words;

use self::{execute::Output, frame::Header, literals::Literals, sequences::Sequences};
use super::copy::{OVERRUN, prefetch_far};

/// Bytes that are prefetched for every two batches of sequences: about what those give, for numbers.
const PREFETCH_OUTPUT: usize = 2560;

/// The longest header of a frame without a dictionary, and that of its first block.
const HEAD_BYTES: usize = 17;

/// See [`Decoder::decode`].
pub type Read<'a> = &'a mut dyn FnMut(usize, &mut [u8]) -> bool;

/// The most that a block decodes to.
const BLOCK_BYTES: usize = 128 << 10;

#[derive(Default)]
pub struct Decoder {
    /// Whether the output of two blocks is fetched ahead. It takes an L2 cache of a megabyte to gain by that.
    pub prefetches: bool,
    /// These have a lane for either of two blocks.
    literals: Literals,
    sequences: Box<Sequences>,
}

/// Takes `count` bytes off the front.
fn take<'a>(input: &mut &'a [u8], count: usize) -> Option<&'a [u8]> {
    input.split_off(..count)
}

/// Takes a little-endian number of at most eight bytes off the front.
fn number(input: &mut &[u8], bytes: usize) -> Option<usize> {
    Some(take(input, bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
}

impl Decoder {
    /// Decodes `len` bytes that are one valid frame without a dictionary, and gives its size. `read` fills a buffer
    /// with the bytes from an offset on, and says whether it did. It is asked for a block at a time, so a large frame
    /// need not be in memory.
    ///
    /// # Safety
    ///
    /// On x86-64 the CPU must have AVX2, BMI1 and BMI2.
    #[inline(always)]
    pub unsafe fn decode(&mut self, len: usize, read: Read, output: &mut [u8]) -> Option<usize> {
        let mut head = [0; HEAD_BYTES];
        let head = &mut head[..len.min(HEAD_BYTES)];
        read(0, head).then_some(())?;
        let input = &mut &*head;
        let frame @ Header { largest_block, .. } = Header::parse(input)?;
        self.clear();
        self.start_frame(0);
        let mut header = Some(number(input, 3)?);
        let mut output = Output::new(output);
        let mut at = head.len() - input.len();
        let mut checksum = None;
        while header.is_some() {
            let mut blocks = [None, None];
            for (lane, block) in blocks.iter_mut().enumerate() {
                let Some(own) = header.take() else { break };
                let kind = own >> 1 & 3;
                let size = Some(own >> 3).filter(|&size| size <= largest_block)?;
                // What follows a block comes with it: the next header, or the frame's checksum.
                let stored = if kind == 1 { 1 } else { size };
                let is_last = own & 1 == 1;
                let following = if is_last { frame.checksum_bytes } else { 3 };
                let bytes = &mut self.sequences.room(lane)[..stored + following];
                (bytes.len() <= len - at && read(at, bytes)).then_some(())?;
                at += bytes.len();
                *(if is_last { &mut checksum } else { &mut header }) = number(&mut &bytes[stored..], following);
                *block = Some(match kind {
                    0 => Block::Raw(size),
                    1 => Block::Repeated(bytes[0], size),
                    2 => self.start_block(lane, size).map(|()| Block::Compressed)?,
                    _ => return None,
                });
            }
            // Decoding sequences leaves the memory bus idle, and what follows it would wait for memory.
            let mut coming =
                output.unwritten(if self.prefetches { 2 * BLOCK_BYTES } else { 0 }).chunks(PREFETCH_OUTPUT);
            self.sequences
                .decode(|| coming.next().into_iter().for_each(|part| prefetch_far(part.as_ptr(), part.len())))?;
            self.literals.decode(self.sequences.stored())?;
            for (lane, block) in blocks.into_iter().flatten().enumerate() {
                let before = output.written().len();
                match block {
                    Block::Raw(count) => output.next(count)?.copy_from_slice(&self.sequences.room(lane)[..count]),
                    Block::Repeated(byte, count) => output.next(count)?.fill(byte),
                    Block::Compressed => output.execute(self.sequences.decoded(lane), self.literals.decoded(lane))?,
                }
                if output.written().len() - before > largest_block {
                    return None;
                }
            }
        }
        (at == len && frame.describes(output.written(), checksum?)).then_some(output.written().len())
    }

    /// Decodes two frames that are each one compressed block, and fill their outputs but for [`OVERRUN`] spare
    /// bytes.
    ///
    /// # Safety
    ///
    /// As for [`Self::decode`].
    #[inline(always)]
    pub unsafe fn decode_pair(&mut self, frames: [&[u8]; 2], outputs: [&mut [u8]; 2]) -> Option<()> {
        const LAST_AND_COMPRESSED: usize = 0b101;
        let parse = |mut input| {
            let frame = Header::parse(&mut input)?;
            let header = number(&mut input, 3)?;
            let block = take(&mut input, header >> 3)?;
            let checksum = number(&mut input, frame.checksum_bytes)?;
            (header & 7 == LAST_AND_COMPRESSED && block.len() <= frame.largest_block && input.is_empty())
                .then_some((frame, block, checksum))
        };
        let frames = [parse(frames[0])?, parse(frames[1])?];
        self.clear();
        for (lane, (_, block, _)) in frames.iter().enumerate() {
            self.sequences.room(lane)[..block.len()].copy_from_slice(block);
            self.start_frame(lane);
            self.start_block(lane, block.len())?;
        }
        self.sequences.decode(|| ())?;
        self.literals.decode(self.sequences.stored())?;
        for (lane, ((frame, _, checksum), bytes)) in frames.into_iter().zip(outputs).enumerate() {
            let len = bytes.len().checked_sub(OVERRUN)?;
            let mut output = Output::new(bytes);
            output.execute(self.sequences.decoded(lane), self.literals.decoded(lane))?;
            (output.written().len() == len
                && len <= frame.largest_block
                && frame.describes(output.written(), checksum))
            .then_some(())?;
        }
        Some(())
    }

    /// Drops what is left of blocks that were declined.
    fn clear(&mut self) {
        self.literals.clear();
        self.sequences.clear();
    }

    /// Makes the next block, which is of this lane, find no table to repeat.
    fn start_frame(&mut self, lane: usize) {
        self.literals.start_frame();
        self.sequences.start_frame(lane);
    }

    /// Reads the tables of the compressed block that a lane holds.
    fn start_block(&mut self, lane: usize, len: usize) -> Option<()> {
        let end = self.literals.start_block(lane, self.sequences.stored()[lane], len)?;
        self.sequences.start_block(lane, end..len)
    }
}

enum Block {
    Raw(usize),
    Repeated(u8, usize),
    Compressed,
}
