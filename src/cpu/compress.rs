//! Decompresses Zstd, Deflate, LZ4 and Snappy. Each decoder writes into a buffer whose size comes from the metadata,
//! never from the stream.

use std::ptr::NonNull;

use libdeflate_sys as deflate;
use zstd_safe::DCtx;

use super::{Isa, lz4, zstd};
use crate::error::{Result, bail, error};

/// The smallest frame for our own Zstd decoder, which is faster only if it has two blocks to work on at once.
const OWN_ZSTD_BYTES: usize = 256 << 10;

/// A thread's decompression state, made on first use.
pub struct Decompressors {
    pub isa: Isa,
    own_zstd: Option<Box<zstd::ZstdDecoder>>,
    zstd: Option<DCtx<'static>>,
    deflate: Option<Inflater>,
}

struct Inflater(NonNull<deflate::libdeflate_decompressor>);

impl Drop for Inflater {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `libdeflate_alloc_decompressor`.
        unsafe { deflate::libdeflate_free_decompressor(self.0.as_ptr()) };
    }
}

impl Decompressors {
    pub fn new(isa: Isa) -> Self {
        Self { isa, own_zstd: None, zstd: None, deflate: None }
    }

    /// Decodes one or more Zstd frames, and returns the decoded size.
    pub fn zstd(&mut self, input: &[u8], output: &mut [u8]) -> Result<usize> {
        if output.len() >= OWN_ZSTD_BYTES
            && let Some(size) = self.own_zstd(input, output)
        {
            return Ok(size);
        }
        self.zstd = self.zstd.take().or_else(DCtx::try_create);
        let context = self.zstd.as_mut().ok_or_else(|| error!(OutOfMemory, "cannot allocate a Zstd decoder"))?;
        let decoded = context.decompress(output, input);
        decoded.map_err(|code| error!(Corrupt, "Zstd cannot decode it: {}", zstd_safe::get_error_name(code)))
    }

    /// Decodes a frame with our own decoder, which returns `None` for anything unusual or damaged.
    pub(super) fn own_zstd(&mut self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        let read = &mut |at: usize, into: &mut [u8]| {
            input.get(at..at + into.len()).map(|bytes| into.copy_from_slice(bytes)).is_some()
        };
        self.own_zstd_from(input.len(), read, output)
    }

    /// Like [`Self::own_zstd`], for a frame of `len` bytes that `read` supplies in parts.
    pub(super) fn own_zstd_from(&mut self, len: usize, read: zstd::ReadAt, output: &mut [u8]) -> Option<usize> {
        let isa = self.isa;
        let decoder = self.own_zstd_decoder()?;
        isa.vectorise(
            #[inline(always)]
            // SAFETY: only a vector set has a decoder, and every one has the instructions.
            || unsafe { decoder.decode(len, read, output) },
        )
    }

    /// Decodes two frames of one block each with our own decoder, or returns `None`. Together they decode as fast as a
    /// large frame does.
    pub(super) fn own_zstd_pair(&mut self, frames: [&[u8]; 2], outputs: [&mut [u8]; 2]) -> Option<()> {
        let isa = self.isa;
        let decoder = self.own_zstd_decoder()?;
        isa.vectorise(
            #[inline(always)]
            // SAFETY: as above.
            || unsafe { decoder.decode_pair(frames, outputs) },
        )
    }

    fn own_zstd_decoder(&mut self) -> Option<&mut zstd::ZstdDecoder> {
        let decoder = self.isa.is_vector().then(|| self.own_zstd.get_or_insert_default())?;
        decoder.prefetches = self.isa.has_large_cache();
        Some(decoder)
    }

    /// Decodes a zlib stream or one or more gzip members, and returns the decoded size. Some writers confuse the two
    /// names, so the stream's first byte decides.
    pub fn inflate(&mut self, mut input: &[u8], output: &mut [u8]) -> Result<usize> {
        // SAFETY: the call has no preconditions.
        self.deflate = self
            .deflate
            .take()
            .or_else(|| NonNull::new(unsafe { deflate::libdeflate_alloc_decompressor() }).map(Inflater));
        let inflater = self.deflate.as_mut().ok_or_else(|| error!(OutOfMemory, "cannot allocate a Deflate decoder"))?;
        let gzip = input.first() == Some(&0x1f);
        let decode = if gzip { deflate::libdeflate_gzip_decompress_ex } else { deflate::libdeflate_zlib_decompress_ex };
        let name = if gzip { "gzip" } else { "zlib" };
        let mut total = 0;
        loop {
            let mut read = 0;
            let mut written = 0;
            let rest = &mut output[total..];
            // SAFETY: each pointer comes with the length of its slice.
            let status = unsafe {
                decode(
                    inflater.0.as_ptr(),
                    input.as_ptr().cast(),
                    input.len(),
                    rest.as_mut_ptr().cast(),
                    rest.len(),
                    &mut read,
                    &mut written,
                )
            };
            match status {
                deflate::libdeflate_result_LIBDEFLATE_SUCCESS => (input, total) = (&input[read..], total + written),
                deflate::libdeflate_result_LIBDEFLATE_INSUFFICIENT_SPACE => {
                    bail!(Corrupt, "its {name} stream holds more than the {} bytes expected", output.len())
                }
                _ => bail!(Corrupt, "its {name} stream is cut or corrupt"),
            }
            if !gzip || input.iter().all(|&byte| byte == 0) {
                return Ok(total);
            }
        }
    }
}

/// Decodes LZ4 blocks, each given as its input, its output and the number of bytes needed. A block must decode to
/// exactly the size of its output, but only the needed bytes are sure to be written.
pub fn lz4<'a>(isa: Isa, blocks: &mut dyn Iterator<Item = (&'a [u8], &'a mut [u8], usize)>) -> Result<()> {
    let decoded = if isa.is_vector() {
        let streams = blocks.map(|(input, output, needed)| lz4::Lz4Block::new(input, output, needed));
        isa.vectorise(
            #[inline(always)]
            // SAFETY: every vector set has the instructions.
            || unsafe { lz4::decode(streams) },
        )
    } else {
        blocks.map(|(input, output, _)| liblz4(input, output)).collect()
    };
    decoded.ok_or_else(|| error!(Corrupt, "its LZ4 stream is cut or corrupt"))
}

pub(super) fn liblz4(input: &[u8], output: &mut [u8]) -> Option<()> {
    let size = input.len().try_into().ok()?;
    let capacity = output.len().try_into().ok()?;
    // SAFETY: each pointer comes with the length of its slice, and the function is safe on any input.
    let written =
        unsafe { lz4_sys::LZ4_decompress_safe(input.as_ptr().cast(), output.as_mut_ptr().cast(), size, capacity) };
    (written == capacity).then_some(())
}

/// Decodes numcodecs' form of LZ4, which starts with the decoded size, and returns that size.
pub fn sized_lz4(isa: Isa, input: &[u8], output: &mut [u8]) -> Result<usize> {
    let Some((size, block)) = input.split_first_chunk() else { bail!(Corrupt, "it is too short for an LZ4 header") };
    match u32::from_le_bytes(*size) as usize {
        size if size > output.len() => {
            bail!(Corrupt, "its LZ4 header says {size} bytes, more than the {} expected", output.len())
        }
        size => lz4(isa, &mut std::iter::once((block, &mut output[..size], size))).map(|()| size),
    }
}

/// Decodes a raw Snappy stream, and returns the decoded size.
pub fn snappy(input: &[u8], output: &mut [u8]) -> Result<usize> {
    snap::raw::Decoder::new().decompress(input, output).map_err(|cause| error!(Corrupt, "{cause}").caused_by(cause))
}

/// Fails unless a decoder produced the expected number of bytes.
pub fn expect_size(decoded: usize, expected: usize) -> Result<()> {
    if decoded != expected {
        bail!(Corrupt, "it decodes to {decoded} bytes, but {expected} were expected");
    }
    Ok(())
}

#[cfg(test)]
mod tests;
