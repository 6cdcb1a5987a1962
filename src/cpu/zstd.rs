//! A decoder for common [Zstandard](https://www.rfc-editor.org/rfc/rfc8878) frames, which is faster than libzstd on
//! numeric data.
//!
//! Numeric data compresses to many sequences of a few literals and a short match, and each step in decoding them
//! depends on the one before. So this decoder takes two blocks at once, each in its own *lane*, and the CPU overlaps
//! the two dependency chains. It then executes each block's sequences in a tight loop.
//!
//! The decoder never reports an error. It returns `None` for a frame that is damaged or unusual, and libzstd then
//! decodes that frame.

mod distances;
mod execute;
mod frame;
mod huffman;
mod literals;
mod sequences;
mod stored;
mod table;
mod words;

use self::{execute::FrameOutput, frame::FrameHeader, literals::Literals, sequences::Sequences};
use super::copy::{OVERRUN, prefetch_far};

/// The output bytes that are prefetched for every two batches of sequences, which is about what they produce for
/// numeric data.
const PREFETCH_OUTPUT: usize = 2560;

/// The size of the longest frame header without a dictionary, plus the first block's header.
const HEAD_BYTES: usize = 17;

/// Fills a buffer with a frame's bytes from an offset on, and returns whether it could.
pub type ReadAt<'a> = &'a mut dyn FnMut(usize, &mut [u8]) -> bool;

/// The largest decoded size of a block.
const BLOCK_BYTES: usize = 128 << 10;

/// The tables and buffers of one thread's decoder.
#[derive(Default)]
pub struct ZstdDecoder {
    /// Whether to prefetch the output of each two blocks. That helps only with an L2 cache of a megabyte or more.
    pub prefetches: bool,
    /// The literals and the sequences each have two lanes, one for each of the blocks that are decoded together.
    literals: Literals,
    sequences: Box<Sequences>,
}

/// Removes `count` bytes from the front of `input`, and returns them.
fn take<'a>(input: &mut &'a [u8], count: usize) -> Option<&'a [u8]> {
    input.split_off(..count)
}

/// Removes a little-endian number of at most eight bytes from the front of `input`, and returns it.
fn number(input: &mut &[u8], bytes: usize) -> Option<usize> {
    Some(take(input, bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
}

impl ZstdDecoder {
    /// Decodes a frame of `len` bytes into `output`, and returns the decoded size. It returns `None` unless the bytes
    /// are exactly one valid frame without a dictionary. `read` is asked for one block at a time, so a large frame need
    /// not be in memory.
    ///
    /// # Safety
    ///
    /// On x86-64 the CPU must have AVX2, BMI1 and BMI2.
    #[inline(always)]
    pub unsafe fn decode(&mut self, len: usize, read: ReadAt, output: &mut [u8]) -> Option<usize> {
        let mut head = [0; HEAD_BYTES];
        let head = &mut head[..len.min(HEAD_BYTES)];
        read(0, head).then_some(())?;
        let input = &mut &*head;
        let frame @ FrameHeader { largest_block, .. } = FrameHeader::parse(input)?;
        self.clear();
        self.start_frame(0);
        let mut header = Some(number(input, 3)?);
        let mut output = FrameOutput::new(output);
        let mut at = head.len() - input.len();
        let mut checksum = None;
        while header.is_some() {
            let mut blocks = [None, None];
            for (lane, block) in blocks.iter_mut().enumerate() {
                let Some(own) = header.take() else { break };
                let kind = own >> 1 & 3;
                let size = Some(own >> 3).filter(|&size| size <= largest_block)?;
                // Each block is read together with what follows it: the next block's header, or the frame's checksum.
                let stored = if kind == 1 { 1 } else { size };
                let is_last = own & 1 == 1;
                let following = if is_last { frame.checksum_bytes } else { 3 };
                let bytes = &mut self.sequences.room(lane)[..stored + following];
                (bytes.len() <= len - at && read(at, bytes)).then_some(())?;
                at += bytes.len();
                *(if is_last { &mut checksum } else { &mut header }) = number(&mut &bytes[stored..], following);
                *block = Some(match kind {
                    0 => BlockKind::Raw(size),
                    1 => BlockKind::Repeated(bytes[0], size),
                    2 => self.start_block(lane, size).map(|()| BlockKind::Compressed)?,
                    _ => return None,
                });
            }
            // Decoding the sequences leaves the memory bus idle, whereas executing them would wait for it.
            let mut coming =
                output.unwritten(if self.prefetches { 2 * BLOCK_BYTES } else { 0 }).chunks(PREFETCH_OUTPUT);
            self.sequences
                .decode(|| coming.next().into_iter().for_each(|part| prefetch_far(part.as_ptr(), part.len())))?;
            self.literals.decode(self.sequences.stored())?;
            for (lane, block) in blocks.into_iter().flatten().enumerate() {
                let before = output.written().len();
                match block {
                    BlockKind::Raw(count) => output.next(count)?.copy_from_slice(&self.sequences.room(lane)[..count]),
                    BlockKind::Repeated(byte, count) => output.next(count)?.fill(byte),
                    BlockKind::Compressed => {
                        output.execute(self.sequences.decoded(lane), self.literals.decoded(lane))?
                    }
                }
                if output.written().len() - before > largest_block {
                    return None;
                }
            }
        }
        (at == len && frame.describes(output.written(), checksum?)).then_some(output.written().len())
    }

    /// Decodes two frames that each consist of one compressed block. Each must fill its output exactly, except for
    /// [`OVERRUN`] spare bytes at the end.
    ///
    /// # Safety
    ///
    /// As for [`Self::decode`].
    #[inline(always)]
    pub unsafe fn decode_pair(&mut self, frames: [&[u8]; 2], outputs: [&mut [u8]; 2]) -> Option<()> {
        const LAST_AND_COMPRESSED: usize = 0b101;
        let parse = |mut input| {
            let frame = FrameHeader::parse(&mut input)?;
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
            let mut output = FrameOutput::new(bytes);
            output.execute(self.sequences.decoded(lane), self.literals.decoded(lane))?;
            (output.written().len() == len
                && len <= frame.largest_block
                && frame.describes(output.written(), checksum))
            .then_some(())?;
        }
        Some(())
    }

    /// Discards the state that an abandoned frame may have left.
    fn clear(&mut self) {
        self.literals.clear();
        self.sequences.clear();
    }

    /// Starts a frame in this lane, so that its first block cannot repeat the tables of an earlier frame.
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

enum BlockKind {
    Raw(usize),
    Repeated(u8, usize),
    Compressed,
}
