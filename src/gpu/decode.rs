//! Lists the streams and checksums of one wave, and launches the kernels that decode and verify them. Each decoder
//! takes a fixed number of launches, however many streams there are.

use std::{collections::BTreeMap, time::Duration};

use bytemuck::{Pod, Zeroable};

use super::{
    crc::CRC32C,
    decoder::{DecodeLoad, GpuDecoder},
    fletcher32::{self, Fletcher32Call, Fletcher32Checks},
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

/// The most bytes that one warp checksums.
const SEGMENT_BYTES: usize = 64 << 10;

/// The part of a chunk that one warp checksums. Its twin is in `kernels/crc32c.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CrcSegment {
    source: u64,
    size: u32,
    piece: u32,
    initial: u32,
    to_chunk_end: u32,
    residue: u32,
    unused: u32,
}

const _: () = assert!(size_of::<CrcSegment>() == 32);

/// Estimates the bytes of tables and scratch that a decoder takes for a piece of `count` streams.
pub fn scratch_bytes(decoder: GpuDecoder, count: usize, stored: usize, decoded: usize) -> usize {
    let own = match decoder {
        GpuDecoder::Lz4 | GpuDecoder::BloscLz => count * size_of::<StreamDescriptor>(),
        GpuDecoder::Tiled(codec) => tiled::scratch_bytes(codec, count, decoded),
        GpuDecoder::Nvcomp(format) => nvcomp::scratch_bytes(format, count, stored, decoded),
    };
    own + stored.div_ceil(SEGMENT_BYTES) * size_of::<CrcSegment>() + fletcher32::table_bytes(decoded)
}

/// The checksums to verify and the streams to decode in one wave.
#[derive(Default)]
pub struct DecodeList {
    segments: Vec<CrcSegment>,
    pub fletcher32: Fletcher32Checks,
    streams: BTreeMap<GpuDecoder, Vec<StreamDescriptor>>,
}

/// The launches for a [`DecodeList`] whose tables have been written.
pub struct DecodeLaunches {
    segments: (u64, u32),
    fletcher32: Fletcher32Call,
    calls: Vec<(GpuDecoder, DecodeLoad, DecoderCall)>,
}

enum DecoderCall {
    /// This kernel gets one warp for each of the streams that are listed at this address.
    WarpEach(&'static Function, u64),
    Tiled(TiledCall),
    Nvcomp(NvcompCall),
}

/// The CUDA events before and after one decoder's work.
pub struct Timing {
    pub decoder: GpuDecoder,
    pub load: DecodeLoad,
    events: [Event; 2],
}

impl Timing {
    pub fn elapsed(&self) -> Result<Duration> {
        self.events[1].since(&self.events[0])
    }
}

impl DecodeList {
    pub fn add(&mut self, decoder: GpuDecoder, stream: StreamDescriptor) {
        self.streams.entry(decoder).or_default().push(stream);
    }

    /// Adds a check that the last four of the `len` bytes at `source` are the CRC32C of the others.
    pub fn check_crc32c(&mut self, piece: u32, source: u64, len: usize) {
        // The segments are listed from the end, so that each one's factor follows from that of the one before.
        let factor = if len > SEGMENT_BYTES { CRC32C.skip(SEGMENT_BYTES) } else { 0 };
        let mut end = len;
        let mut to_chunk_end = CRC32C.skip(0);
        while end > 0 {
            let start = end.saturating_sub(SEGMENT_BYTES);
            let (initial, residue) = if start == 0 { (!0, CRC32C.residue()) } else { (0, 0) };
            let source = source + start as u64;
            let size = (end - start) as u32;
            self.segments.push(CrcSegment { source, size, piece, initial, to_chunk_end, residue, unused: 0 });
            (end, to_chunk_end) = (start, CRC32C.multiply(to_chunk_end, factor));
        }
    }

    /// Writes the tables, and returns the launches that use them.
    pub fn lay_out(self, tables: &mut Tables, kernels: &'static Kernels, stream: &Stream) -> Result<DecodeLaunches> {
        let mut calls = Vec::new();
        for (decoder, mut streams) in self.streams {
            // The longest streams go first, so that none is left to run alone at the end. Among streams of one decoded
            // size, a larger stored size means more to parse.
            streams.sort_by_key(|stream| std::cmp::Reverse((stream.target_size, stream.source_size)));
            let mut load = DecodeLoad::default();
            streams.iter().for_each(|stream| load.add(1, stream.target_size as usize));
            let call = match decoder {
                GpuDecoder::Lz4 => DecoderCall::WarpEach(&kernels.decode_lz4, tables.push(&streams)),
                GpuDecoder::BloscLz => DecoderCall::WarpEach(&kernels.decode_blosclz, tables.push(&streams)),
                GpuDecoder::Tiled(codec) => DecoderCall::Tiled(TiledCall::lay_out(codec, &streams, tables)),
                GpuDecoder::Nvcomp(format) => {
                    DecoderCall::Nvcomp(NvcompCall::lay_out(format, &streams, load, tables, kernels, stream)?)
                }
            };
            calls.push((decoder, load, call));
        }
        Ok(DecodeLaunches {
            segments: (tables.push(&self.segments), self.segments.len() as u32),
            fletcher32: self.fletcher32.lay_out(tables),
            calls,
        })
    }
}

impl DecodeLaunches {
    /// Queues the checksum kernel and each decoder. `statuses` is the address of the pieces' statuses.
    ///
    /// # Safety
    ///
    /// The tables and the stored bytes must reach the device first, and all memory that the tables name must outlive
    /// the work.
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
                    DecoderCall::WarpEach(kernel, streams) => {
                        launch(stream, kernel, count, &[streams, &count, &statuses])
                    }
                    DecoderCall::Tiled(call) => call.launch(kernels, statuses, stream),
                    DecoderCall::Nvcomp(call) => call.launch(kernels, statuses, stream),
                }
            }?;
            events[1].record(stream)?;
            timings.push(Timing { decoder, load, events });
        }
        // This checksum may cover decoded bytes, so it comes after the decoders, which are safe on any input.
        // SAFETY: as above.
        unsafe { self.fletcher32.launch(kernels, statuses, stream) }?;
        Ok(timings)
    }
}
