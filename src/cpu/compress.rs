//! The decompressors. Each writes into a buffer whose size comes from the metadata, never from the stream.

use std::{
    ffi::{c_char, c_int},
    ptr::NonNull,
};

use libdeflate_sys as deflate;
use zstd_safe::DCtx;

use crate::error::{Result, bail, error};

// liblz4 has this, and lz4-sys does not declare it.
unsafe extern "C" {
    fn LZ4_decompress_safe_partial(
        input: *const c_char,
        output: *mut c_char,
        size: c_int,
        target: c_int,
        capacity: c_int,
    ) -> c_int;
}

/// A thread's decompression state, made on first use.
#[derive(Default)]
pub struct Decompressors {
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
    /// Decodes one or more Zstd frames, and gives their size.
    pub fn zstd(&mut self, input: &[u8], output: &mut [u8]) -> Result<usize> {
        self.zstd = self.zstd.take().or_else(DCtx::try_create);
        let context = self.zstd.as_mut().ok_or_else(|| error!(OutOfMemory, "cannot allocate a Zstd decoder"))?;
        let decoded = context.decompress(output, input);
        decoded.map_err(|code| error!(Corrupt, "Zstd cannot decode it: {}", zstd_safe::get_error_name(code)))
    }

    /// Decodes a zlib stream or one or more gzip members, and gives their size. Some writers call one by the other's
    /// name, so the stream's own first byte decides.
    pub fn inflate(&mut self, mut input: &[u8], output: &mut [u8]) -> Result<usize> {
        // SAFETY: the call has no preconditions.
        self.deflate = self
            .deflate
            .take()
            .or_else(|| NonNull::new(unsafe { deflate::libdeflate_alloc_decompressor() }).map(Inflater));
        let inflater = self.deflate.as_mut().ok_or_else(|| error!(OutOfMemory, "cannot allocate a Deflate decoder"))?;
        let gzip = input.first() == Some(&0x1f);
        let decode = if gzip { deflate::libdeflate_gzip_decompress_ex } else { deflate::libdeflate_zlib_decompress_ex };
        let (name, mut total) = (if gzip { "gzip" } else { "zlib" }, 0);
        loop {
            let (mut read, mut written, rest) = (0, 0, &mut output[total..]);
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

/// Decodes an LZ4 block that holds exactly `output`, though only its first `needed` bytes are sure to be written.
pub fn lz4(input: &[u8], output: &mut [u8], needed: usize) -> Result<()> {
    let (Ok(size), Ok(capacity)) = (c_int::try_from(input.len()), c_int::try_from(output.len())) else {
        bail!(Corrupt, "it is larger than any LZ4 block");
    };
    let (from, to, target) = (input.as_ptr().cast(), output.as_mut_ptr().cast(), needed.min(output.len()) as c_int);
    // SAFETY: each pointer comes with the length of its slice, and both functions are safe on any input.
    let written = unsafe {
        if target == capacity {
            lz4_sys::LZ4_decompress_safe(from, to, size, capacity)
        } else {
            LZ4_decompress_safe_partial(from, to, size, target, capacity)
        }
    };
    if written < target {
        bail!(Corrupt, "its LZ4 stream is cut or corrupt");
    }
    Ok(())
}

/// Decodes numcodecs' form of LZ4, and gives its size.
pub fn sized_lz4(input: &[u8], output: &mut [u8]) -> Result<usize> {
    let Some((size, block)) = input.split_first_chunk() else { bail!(Corrupt, "it is too short for an LZ4 header") };
    match u32::from_le_bytes(*size) as usize {
        size if size > output.len() => {
            bail!(Corrupt, "its LZ4 header says {size} bytes, more than the {} expected", output.len())
        }
        size => lz4(block, &mut output[..size], size).map(|()| size),
    }
}

/// Decodes a raw Snappy stream, and gives its size.
pub fn snappy(input: &[u8], output: &mut [u8]) -> Result<usize> {
    snap::raw::Decoder::new().decompress(input, output).map_err(|cause| error!(Corrupt, "{cause}"))
}

/// Fails unless a decoder gave as many bytes as it should.
pub fn expect_size(decoded: usize, expected: usize) -> Result<()> {
    if decoded != expected {
        bail!(Corrupt, "it decodes to {decoded} bytes, but {expected} were expected");
    }
    Ok(())
}
