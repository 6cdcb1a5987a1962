//! A faster decoder for the common [Zstandard](https://www.rfc-editor.org/rfc/rfc8878) frame.
//!
//! Numbers compress to a short match every few bytes, and libzstd spends most of its time on those sequences. Here
//! the sequences of two blocks are decoded together, and then executed, each in a loop of few instructions. The
//! Huffman-coded literals are still libzstd's to decode, and so is any frame that this decoder declines: it never
//! reports an error.

mod execute;
mod sequences;
mod table;
mod words;

use std::{ffi::c_void, ops::Range};

use self::{execute::Output, sequences::Sequences};
use super::copy::{OVERRUN, prefetch_far};

/// Bytes that are prefetched for every two batches of sequences: about what those give, for numbers.
const PREFETCH_OUTPUT: usize = 2560;

const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

/// The longest header of a frame without a dictionary, and that of its first block.
const HEAD_BYTES: usize = 17;

/// See [`Decoder::decode`].
pub type Read<'a> = &'a mut dyn FnMut(usize, &mut [u8]) -> bool;

/// The most that a block decodes to.
const BLOCK_BYTES: usize = 128 << 10;

// libzstd's block interface, which zstd-sys declares only behind a feature.
unsafe extern "C" {
    fn ZSTD_createDCtx() -> *mut c_void;
    fn ZSTD_freeDCtx(context: *mut c_void) -> usize;
    fn ZSTD_decompressBegin(context: *mut c_void) -> usize;
    fn ZSTD_decompressBlock(
        context: *mut c_void,
        output: *mut u8,
        capacity: usize,
        input: *const u8,
        size: usize,
    ) -> usize;
}

pub struct Decoder {
    /// libzstd's state, which holds the Huffman table from one block to the next.
    context: *mut c_void,
    literals: Vec<u8>,
    sequences: Sequences,
}

impl Drop for Decoder {
    fn drop(&mut self) {
        // SAFETY: the context came from `ZSTD_createDCtx`.
        unsafe { ZSTD_freeDCtx(self.context) };
    }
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
    pub fn new() -> Option<Box<Self>> {
        // SAFETY: the call has no preconditions.
        let context = Some(unsafe { ZSTD_createDCtx() }).filter(|context| !context.is_null())?;
        let literals = vec![0; BLOCK_BYTES + OVERRUN];
        Some(Box::new(Self { context, literals, sequences: Sequences::default() }))
    }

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

        // SAFETY: the context is valid.
        unsafe { ZSTD_decompressBegin(self.context) };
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
                let bytes = &mut self.sequences.block(lane)[..stored + following];
                (bytes.len() <= len - at && read(at, bytes)).then_some(())?;
                at += bytes.len();
                *(if is_last { &mut checksum } else { &mut header }) = number(&mut &bytes[stored..], following);
                *block = Some(match kind {
                    0 => Block::Raw(size),
                    1 => Block::Repeated(bytes[0], size),
                    2 => {
                        let (literals, end) = Literals::parse(&bytes[..size])?;
                        self.sequences.start_block(lane, end..size).map(|()| Block::Compressed(literals))?
                    }
                    _ => return None,
                });
            }
            // Decoding sequences leaves the memory bus idle, and what follows it would wait for memory.
            let mut coming = output.unwritten(2 * BLOCK_BYTES).chunks(PREFETCH_OUTPUT);
            self.sequences
                .decode(|| coming.next().into_iter().for_each(|part| prefetch_far(part.as_ptr(), part.len())))?;
            for (lane, block) in blocks.into_iter().flatten().enumerate() {
                let before = output.written().len();
                match block {
                    Block::Raw(count) => output.next(count)?.copy_from_slice(&self.sequences.block(lane)[..count]),
                    Block::Repeated(byte, count) => output.next(count)?.fill(byte),
                    Block::Compressed(literals) => {
                        let count = self.decode_literals(literals, lane)?;
                        output.execute(self.sequences.decoded(lane), &self.literals[..count + OVERRUN])?;
                    }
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

    /// Decodes those of the block in `lane` into `self.literals`, and gives the count. Its sequences have been decoded.
    fn decode_literals(&mut self, literals: Literals, lane: usize) -> Option<usize> {
        let (block, output) = (self.sequences.block(lane), &mut self.literals[..BLOCK_BYTES]);
        match literals {
            Literals::Raw(bytes) => {
                let count = bytes.len();
                output.get_mut(..count).map(|output| output.copy_from_slice(&block[bytes])).and(Some(count))
            }
            Literals::Repeated(byte, count) => output.get_mut(..count).map(|output| output.fill(byte)).and(Some(count)),
            Literals::Huffman { end, count } => {
                // To libzstd, no sequences follow.
                let block = &mut block[..=end];
                block[end] = 0;
                // SAFETY: each pointer comes with the length of its buffer.
                let decoded = unsafe {
                    ZSTD_decompressBlock(self.context, output.as_mut_ptr(), output.len(), block.as_ptr(), block.len())
                };
                (decoded == count).then_some(count)
            }
        }
    }
}

enum Block {
    Raw(usize),
    Repeated(u8, usize),
    Compressed(Literals),
}

/// Places count from the start of the block.
enum Literals {
    Raw(Range<usize>),
    Repeated(u8, usize),
    Huffman { end: usize, count: usize },
}

impl Literals {
    /// The literals section of a block, and where it ends.
    fn parse(block: &[u8]) -> Option<(Self, usize)> {
        let (input, first) = (&mut &*block, *block.first()?);
        let (kind, format) = (first & 3, usize::from(first >> 2 & 3));
        let literals = if kind < 2 {
            let count = if format & 1 == 0 { number(input, 1)? >> 3 } else { number(input, format / 2 + 2)? >> 4 };
            let start = block.len() - input.len();
            if kind == 0 {
                take(input, count).map(|_| Self::Raw(start..start + count))?
            } else {
                Self::Repeated(take(input, 1)?[0], count)
            }
        } else {
            let (bytes, bits) = [(3, 10), (3, 10), (4, 14), (5, 18)][format];
            let sizes = number(input, bytes)? >> 4;
            Self::Huffman { end: bytes + take(input, sizes >> bits)?.len(), count: sizes & ((1 << bits) - 1) }
        };
        Some((literals, block.len() - input.len()))
    }
}
