//! A faster decoder for the common [Zstandard](https://www.rfc-editor.org/rfc/rfc8878) frame.
//!
//! Numbers compress to a few literals and a short match, over and over, and each step of decoding those waits for the
//! one before. Here two blocks are decoded together, to fill each other's waits, and then executed, each in a loop of
//! few instructions. It never reports an error: a frame that it declines is libzstd's to decode.

mod distances;
mod execute;
mod huffman;
mod literals;
mod sequences;
mod stored;
mod table;
mod words;

use self::{execute::Output, literals::Literals, sequences::Sequences};
use super::copy::prefetch_far;

/// Bytes that are prefetched for every two batches of sequences: about what those give, for numbers.
const PREFETCH_OUTPUT: usize = 2560;

const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// The longest header of a frame without a dictionary, and that of its first block.
const HEAD_BYTES: usize = 17;

/// See [`Decoder::decode`].
pub type Read<'a> = &'a mut dyn FnMut(usize, &mut [u8]) -> bool;

/// The most that a block decodes to.
const BLOCK_BYTES: usize = 128 << 10;

/// Each member has a lane for either of two blocks.
#[derive(Default)]
pub struct Decoder {
    literals: Literals,
    sequences: Sequences,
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
        let input = &mut head.strip_prefix(&MAGIC)?;
        let descriptor = number(input, 1)?;
        let (single_segment, has_checksum) = (descriptor & 0x20 != 0, descriptor & 0x04 != 0);
        let window = if single_segment { None } else { Some(number(input, 1)?) };
        // A reserved bit, a dictionary, or a window that libzstd would refuse.
        if descriptor & 0x0b != 0 || window.is_some_and(|window| window >> 3 > 20) {
            return None;
        }
        let size = match descriptor >> 6 {
            0 if !single_segment => None,
            1 => Some(number(input, 2)? + 256),
            field => Some(number(input, 1 << field)?),
        };
        let largest_block = window.map(|window| (8 + (window & 7)) << (7 + (window >> 3))).or(size)?.min(BLOCK_BYTES);

        self.literals.start_frame();
        self.sequences.start_frame();
        let mut header = Some(number(input, 3)?);
        let (mut output, mut at, mut checksum) = (Output::new(output), head.len() - input.len(), None);
        while header.is_some() {
            let mut blocks = [None, None];
            for (lane, block) in blocks.iter_mut().enumerate() {
                let Some(own) = header.take() else { break };
                let (kind, size) = (own >> 1 & 3, Some(own >> 3).filter(|&size| size <= largest_block)?);
                // What follows a block comes with it: the next header, or the frame's checksum.
                let (stored, is_last) = (if kind == 1 { 1 } else { size }, own & 1 == 1);
                let following = if is_last { 4 * usize::from(has_checksum) } else { 3 };
                let bytes = &mut self.sequences.room(lane)[..stored + following];
                (bytes.len() <= len - at && read(at, bytes)).then_some(())?;
                at += bytes.len();
                *(if is_last { &mut checksum } else { &mut header }) = number(&mut &bytes[stored..], following);
                *block = Some(match kind {
                    0 => Block::Raw(size),
                    1 => Block::Repeated(bytes[0], size),
                    2 => {
                        let end = self.literals.start_block(lane, self.sequences.stored()[lane], size)?;
                        self.sequences.start_block(lane, end..size).map(|()| Block::Compressed)?
                    }
                    _ => return None,
                });
            }
            // Decoding sequences leaves the memory bus idle, and what follows it would wait for memory.
            let mut coming = output.unwritten(2 * BLOCK_BYTES).chunks(PREFETCH_OUTPUT);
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
        let written = output.written();
        let intact = !has_checksum || checksum == Some(xxhash_rust::xxh64::xxh64(written, 0) as u32 as usize);
        (intact && at == len && size.is_none_or(|size| size == written.len())).then_some(written.len())
    }
}

enum Block {
    Raw(usize),
    Repeated(u8, usize),
    Compressed,
}
