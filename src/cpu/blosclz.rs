//! Decodes BloscLZ, the compressor that is built into Blosc.
//!
//! A control byte below 32 is followed by that many literals plus one. Any other starts a match: its top three bits
//! hold the length, and its low five hold the high bits of the distance. The first control byte always starts literals.

use super::copy::repeat;

/// Distances above this take two more bytes.
const NEAR: usize = 8191;

/// Decodes a stream, and returns the decoded size. It returns `None` if the stream is corrupt or does not fit `output`.
pub fn decode(input: &[u8], output: &mut [u8]) -> Option<usize> {
    let mut read = 0;
    let mut written = 0;
    let next = |read: &mut usize| {
        *read += 1;
        input.get(*read - 1).copied().map(usize::from)
    };
    let mut control = next(&mut read)? & 31;
    loop {
        if control < 32 {
            let count = control + 1;
            match (input[read..].first_chunk::<32>(), output[written..].first_chunk_mut()) {
                // A copy of a fixed size is a single move, and what follows overwrites the excess.
                (Some(literals), Some(place)) => *place = *literals,
                _ => output.get_mut(written..written + count)?.copy_from_slice(input.get(read..read + count)?),
            }
            (read, written) = (read + count, written + count);
        } else {
            let mut count = (control >> 5) + 2;
            let mut more = control >> 5 == 7;
            while more {
                let extra = next(&mut read)?;
                (count, more) = (count + extra, extra == 255);
            }
            let mut distance = (control & 31) << 8 | next(&mut read)?;
            if distance == NEAR {
                distance += next(&mut read)? << 8 | next(&mut read)?;
            }
            repeat(output.get_mut(written.checked_sub(distance + 1)?..written + count)?, distance + 1);
            written += count;
        }
        match next(&mut read) {
            Some(byte) => control = byte,
            None => return Some(written),
        }
    }
}
