//! The decoding of one wave: a fixed number of launches for each decoder, however many streams there are.

use std::{collections::BTreeMap, time::Duration};

use bytemuck::{Pod, Zeroable};

use super::{
    crc::CRC32C,
    decoder::{Decoder, Load},
    kernels::{Kernels, launch},
    nvcomp::{self, NvcompCall},
    stream::StreamDescriptor,
    tables::Tables,
    tiled::{self, TiledCall},
};
use crate::{
    cuda::{Event, Function, Stream},
    error::Result,
};

/// The most bytes of which one warp computes the CRC32C.
const SEGMENT_BYTES: usize = 64 << 10;

/// As in `kernels/crc32c.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Segment {
    source: u64,
    size: u32,
    piece: u32,
    initial: u32,
    to_chunk_end: u32,
    residue: u32,
    unused: u32,
}

const _: () = assert!(size_of::<Segment>() == 32);

/// About how many bytes of tables and scratch a decoder takes for a piece of `count` streams.
pub fn scratch_bytes(decoder: Decoder, count: usize, stored: usize, decoded: usize) -> usize {
    let own = match decoder {
        Decoder::Lz4 | Decoder::BloscLz => count * size_of::<StreamDescriptor>(),
        Decoder::Tiled(codec) => tiled::scratch_bytes(codec, count, decoded),
        Decoder::Nvcomp(format) => nvcomp::scratch_bytes(format, count, stored, decoded),
    };
    own + stored.div_ceil(SEGMENT_BYTES) * size_of::<Segment>()
}

/// What there is to decode.
#[derive(Default)]
pub struct Decoding {
    segments: Vec<Segment>,
    streams: BTreeMap<Decoder, Vec<StreamDescriptor>>,
}

/// A [`Decoding`] whose tables are laid out.
pub struct Decodes {
    segments: (u64, u32),
    calls: Vec<(Decoder, Load, Call)>,
}

enum Call {
    /// A kernel that takes a warp for each of the streams at this address.
    WarpEach(&'static Function, u64),
    Tiled(TiledCall),
    Nvcomp(NvcompCall),
}

/// The events on either side of one decoder's work.
pub struct Timing {
    pub decoder: Decoder,
    pub load: Load,
    events: [Event; 2],
}

impl Timing {
    pub fn elapsed(&self) -> Result<Duration> {
        self.events[1].since(&self.events[0])
    }
}

impl Decoding {
    pub fn add(&mut self, decoder: Decoder, stream: StreamDescriptor) {
        self.streams.entry(decoder).or_default().push(stream);
    }

    /// Verifies that the last four of the `len` bytes at `source` are the CRC32C of the others.
    pub fn check_crc32c(&mut self, piece: u32, source: u64, len: usize) {
        // From the end, so that each segment's factor follows from the one before.
        let factor = if len > SEGMENT_BYTES { CRC32C.skip(SEGMENT_BYTES) } else { 0 };
        let mut end = len;
        let mut to_chunk_end = CRC32C.skip(0);
        while end > 0 {
            let start = end.saturating_sub(SEGMENT_BYTES);
            let (initial, residue) = if start == 0 { (!0, CRC32C.residue()) } else { (0, 0) };
            let source = source + start as u64;
            let size = (end - start) as u32;
            self.segments.push(Segment { source, size, piece, initial, to_chunk_end, residue, unused: 0 });
            (end, to_chunk_end) = (start, CRC32C.multiply(to_chunk_end, factor));
        }
    }

    /// Writes the tables.
    pub fn lay_out(self, tables: &mut Tables, kernels: &'static Kernels, stream: &Stream) -> Result<Decodes> {
        let mut calls = Vec::new();
        for (decoder, mut streams) in self.streams {
            // The longest go first, so that none is left to run alone at the end. Among those of one size, what is
            // stored in more bytes has more to parse.
            streams.sort_by_key(|stream| std::cmp::Reverse((stream.target_size, stream.source_size)));
            let mut load = Load::default();
            streams.iter().for_each(|stream| load.add(1, stream.target_size as usize));
            let call = match decoder {
                Decoder::Lz4 => Call::WarpEach(&kernels.decode_lz4, tables.push(&streams)),
                Decoder::BloscLz => Call::WarpEach(&kernels.decode_blosclz, tables.push(&streams)),
                Decoder::Tiled(codec) => Call::Tiled(TiledCall::lay_out(codec, &streams, tables)),
                Decoder::Nvcomp(format) => {
                    Call::Nvcomp(NvcompCall::lay_out(format, &streams, load, tables, kernels, stream)?)
                }
            };
            calls.push((decoder, load, call));
        }
        Ok(Decodes { segments: (tables.push(&self.segments), self.segments.len() as u32), calls })
    }
}

impl Decodes {
    /// Queues it all. `statuses` is the address of each piece's status.
    ///
    /// # Safety
    ///
    /// The tables and the stored bytes are on the device by then, and all that the tables name outlives the work.
    pub unsafe fn launch(&self, kernels: &Kernels, statuses: u64, stream: &Stream) -> Result<Vec<Timing>> {
        let (segments, count) = self.segments;
        // SAFETY: the arguments are the kernel's, and the caller vouches for the memory.
        unsafe {
            launch(stream, &kernels.check_crc32c, count, &[&segments, &count, &statuses, &kernels.crc32c_tables])
        }?;
        let mut timings = Vec::new();
        for &(decoder, load, ref call) in &self.calls {
            let events = [Event::timed(stream.context())?, Event::timed(stream.context())?];
            let count = load.streams as u32;
            events[0].record(stream)?;
            // SAFETY: as above.
            unsafe {
                match call {
                    Call::WarpEach(kernel, streams) => launch(stream, kernel, count, &[streams, &count, &statuses]),
                    Call::Tiled(call) => call.launch(kernels, statuses, stream),
                    Call::Nvcomp(call) => call.launch(kernels, statuses, stream),
                }
            }?;
            events[1].record(stream)?;
            timings.push(Timing { decoder, load, events });
        }
        Ok(timings)
    }
}
