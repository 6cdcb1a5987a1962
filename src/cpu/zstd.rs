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

use std::ffi::c_void;

use self::{execute::Output, sequences::Sequences};
use super::copy::{OVERRUN, prefetch_far};

/// Bytes that are prefetched for every two batches of sequences: about what those give and take, for numbers.
const PREFETCH_OUTPUT: usize = 2560;
const PREFETCH_INPUT: usize = 1792;

const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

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
    /// A block of the literals alone, for libzstd.
    literals_block: Vec<u8>,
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
        Some(Box::new(Self { context, literals_block: Vec::new(), literals, sequences: Sequences::default() }))
    }

    /// Decodes input that is one valid frame without a dictionary, and gives its size.
    ///
    /// # Safety
    ///
    /// On x86-64 the CPU must have AVX2, BMI1 and BMI2.
    #[inline(always)]
    pub unsafe fn decode(&mut self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        let input = &mut input.strip_prefix(&MAGIC)?;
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
        let (mut output, mut last) = (Output::new(output), false);
        while !last {
            let mut blocks = [None, None];
            for (lane, block) in blocks.iter_mut().enumerate() {
                if !last {
                    let header = number(input, 3)?;
                    last = header & 1 == 1;
                    *block = Some(self.parse_block(header, largest_block, input, lane)?);
                }
            }
            // Decoding sequences leaves the memory bus idle, and what follows it would wait for memory.
            let mut coming = [output.unwritten(2 * BLOCK_BYTES).chunks(PREFETCH_OUTPUT), input.chunks(PREFETCH_INPUT)];
            self.sequences.decode(|| {
                coming.iter_mut().filter_map(Iterator::next).for_each(|part| prefetch_far(part.as_ptr(), part.len()))
            })?;
            for (lane, block) in blocks.into_iter().flatten().enumerate() {
                let before = output.written().len();
                match block {
                    Block::Raw(bytes) => output.next(bytes.len())?.copy_from_slice(bytes),
                    Block::Repeated(byte, count) => output.next(count)?.fill(byte),
                    Block::Compressed(literals) => {
                        let count = self.decode_literals(literals)?;
                        output.execute(self.sequences.decoded(lane), &self.literals[..count + OVERRUN])?;
                    }
                }
                if output.written().len() - before > largest_block {
                    return None;
                }
            }
        }
        let written = output.written();
        let intact = !has_checksum || number(input, 4)? == xxhash_rust::xxh64::xxh64(written, 0) as u32 as usize;
        (intact && input.is_empty() && size.is_none_or(|size| size == written.len())).then_some(written.len())
    }

    /// Takes a block off the front of `input`, and readies its sequences in `lane`.
    fn parse_block<'a>(
        &mut self,
        header: usize,
        largest: usize,
        input: &mut &'a [u8],
        lane: usize,
    ) -> Option<Block<'a>> {
        let size = Some(header >> 3).filter(|&size| size <= largest)?;
        match header >> 1 & 3 {
            0 => Some(Block::Raw(take(input, size)?)),
            1 => Some(Block::Repeated(take(input, 1)?[0], size)),
            2 => {
                let mut block = take(input, size)?;
                let literals = Literals::parse(&mut block)?;
                self.sequences.start_block(lane, block).map(|()| Block::Compressed(literals))
            }
            _ => None,
        }
    }

    /// Decodes into `self.literals`, and gives the count.
    fn decode_literals(&mut self, literals: Literals) -> Option<usize> {
        let output = &mut self.literals[..BLOCK_BYTES];
        match literals {
            Literals::Raw(bytes) => {
                output.get_mut(..bytes.len()).map(|output| output.copy_from_slice(bytes)).and(Some(bytes.len()))
            }
            Literals::Repeated(byte, count) => output.get_mut(..count).map(|output| output.fill(byte)).and(Some(count)),
            Literals::Huffman(section, count) => {
                let block = &mut self.literals_block;
                block.clear();
                block.extend_from_slice(section);
                // No sequences follow.
                block.push(0);
                // SAFETY: each pointer comes with the length of its buffer.
                let decoded = unsafe {
                    ZSTD_decompressBlock(self.context, output.as_mut_ptr(), output.len(), block.as_ptr(), block.len())
                };
                (decoded == count).then_some(count)
            }
        }
    }
}

enum Block<'a> {
    Raw(&'a [u8]),
    Repeated(u8, usize),
    Compressed(Literals<'a>),
}

enum Literals<'a> {
    Raw(&'a [u8]),
    Repeated(u8, usize),
    /// The whole section, and the count.
    Huffman(&'a [u8], usize),
}

impl<'a> Literals<'a> {
    /// Takes the literals section off the front of a block.
    fn parse(input: &mut &'a [u8]) -> Option<Self> {
        let (section, first) = (*input, *input.first()?);
        let (kind, format) = (first & 3, usize::from(first >> 2 & 3));
        if kind < 2 {
            let count = if format & 1 == 0 { number(input, 1)? >> 3 } else { number(input, format / 2 + 2)? >> 4 };
            return Some(if kind == 0 {
                Self::Raw(take(input, count)?)
            } else {
                Self::Repeated(take(input, 1)?[0], count)
            });
        }
        let (bytes, bits) = [(3, 10), (3, 10), (4, 14), (5, 18)][format];
        let sizes = number(input, bytes)? >> 4;
        let stored = take(input, sizes >> bits)?.len();
        Some(Self::Huffman(&section[..bytes + stored], sizes & ((1 << bits) - 1)))
    }
}
