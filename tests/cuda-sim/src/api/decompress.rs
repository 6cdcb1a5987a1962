//! Decodes one of nvCOMP's streams on the host, and says what its headers leave undefined about it.

use std::io::Read;

use miniz_oxide::inflate::TINFLStatus;
use miniz_oxide::inflate::core::{DecompressorOxide, decompress, inflate_flags};

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Format {
    Lz4,
    Zstd,
    Deflate,
    Gzip,
}

pub enum Failure {
    /// nvCOMP gives the stream an error status.
    Reported,
    /// The stream is well framed but damaged inside, and nvCOMP may do anything.
    Corrupt,
    /// The caller could have seen from the framing that it must not pass this stream.
    Forbidden(&'static str),
}

/// Returns the decoded length.
pub fn decode(format: Format, input: &[u8], output: &mut [u8]) -> Result<usize, Failure> {
    match format {
        Format::Lz4 => lz4_flex::block::decompress_into(input, output).map_err(|_| Failure::Reported),
        Format::Zstd => zstd(input, output),
        Format::Deflate => inflate(input, output).map(|(_, length)| length),
        Format::Gzip => {
            const TRAILER: usize = 8;
            let body = gzip_body(input).ok_or(Failure::Forbidden("has no whole gzip header"))?;
            match inflate(body, output)? {
                (used, length) if used + TRAILER == body.len() => Ok(length),
                (used, _) if body.get(used + TRAILER..).is_some_and(|rest| gzip_body(rest).is_some()) => {
                    Err(Failure::Forbidden("has several gzip members"))
                }
                _ => Err(Failure::Corrupt),
            }
        }
    }
}

/// Returns the lengths read and written.
fn inflate(input: &[u8], output: &mut [u8]) -> Result<(usize, usize), Failure> {
    let flags = inflate_flags::TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF;
    match decompress(&mut DecompressorOxide::new(), input, output, 0, flags) {
        (TINFLStatus::Done, used, length) => Ok((used, length)),
        (TINFLStatus::HasMoreOutput, ..) => Err(Failure::Reported),
        _ => Err(Failure::Corrupt),
    }
}

/// Returns the bytes that follow a gzip member's header (RFC 1952).
fn gzip_body(input: &[u8]) -> Option<&[u8]> {
    let ([0x1f, 0x8b, 8, flags @ ..32, ..], mut rest) = input.split_first_chunk::<10>()? else { return None };
    if flags & 4 != 0 {
        let (length, extra) = rest.split_first_chunk()?;
        rest = extra.get(u16::from_le_bytes(*length).into()..)?;
    }
    for _ in [8, 16].into_iter().filter(|text| flags & text != 0) {
        rest = &rest[rest.iter().position(|&byte| byte == 0)? + 1..];
    }
    rest.get(if flags & 2 != 0 { 2 } else { 0 }..)
}

fn zstd(input: &[u8], output: &mut [u8]) -> Result<usize, Failure> {
    let size = zstd_content_size(input).map_err(Failure::Forbidden)?;
    let output = output.get_mut(..size).ok_or(Failure::Reported)?;
    let mut decoder = ruzstd::decoding::StreamingDecoder::new(input).map_err(|_| Failure::Corrupt)?;
    match (decoder.read_exact(output), decoder.read(&mut [0])) {
        (Ok(()), Ok(0)) => Ok(size),
        _ => Err(Failure::Corrupt),
    }
}

/// Walks the input, which must be exactly one Zstd frame (RFC 8878).
fn zstd_content_size(mut input: &[u8]) -> Result<usize, &'static str> {
    const CUT: &str = "is a cut Zstd frame";
    let number = |input: &mut &[u8], length: usize| {
        input
            .split_off(..length)
            .ok_or(CUT)
            .map(|bytes| bytes.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
    };
    if number(&mut input, 4)? != 0xfd2f_b528 {
        return Err("is not a Zstd frame");
    }
    let descriptor = number(&mut input, 1)?;
    let single_segment = descriptor >> 5 & 1;
    number(&mut input, 1 - single_segment)?;
    if number(&mut input, [0, 1, 2, 4][descriptor & 3])? != 0 {
        return Err("needs a Zstd dictionary");
    }
    let size = match [single_segment, 2, 4, 8][descriptor >> 6] {
        0 => return Err("is a Zstd frame without a content size"),
        2 => number(&mut input, 2)? + 256,
        length => number(&mut input, length)?,
    };
    loop {
        let header = number(&mut input, 3)?;
        let length = match header >> 1 & 3 {
            1 => 1,
            3 => return Err("has a Zstd block of the reserved type"),
            _ => header >> 3,
        };
        input.split_off(..length).ok_or(CUT)?;
        if header & 1 != 0 {
            break;
        }
    }
    number(&mut input, descriptor & 4)?;
    if input.is_empty() { Ok(size) } else { Err("goes on after its Zstd frame") }
}
