//! The decoding of one wave: a fixed number of launches for each decoder, however many streams there are.
//!
//! The structs are those of `kernels/stream.cuh`, `kernels/crc32c.cu` and `kernels/framing.cu`.

use std::{collections::BTreeMap, time::Duration};

use bytemuck::{Pod, Zeroable};
use nvcomp_sys::Format;

use super::{
    crc::CRC32C,
    decoder::{Decoder, Load},
    kernels::{Kernels, launch},
    tables::{SCRATCH_ALIGNMENT, Tables},
};
use crate::{
    cuda::{self, Event, Nvcomp},
    error::{Result, bail},
};

/// The most bytes of which one warp computes the CRC32C.
const SEGMENT_BYTES: usize = 64 << 10;

/// The room for the output of a stand-in.
const SPARE_BYTES: usize = 16;

/// The most alignment that nvCOMP's inputs and outputs can be given. Blosc's streams may decode to any size.
const INPUT_ALIGNMENT: usize = 16;
const OUTPUT_ALIGNMENT: usize = 1;

/// What lies around a stream.
#[derive(Clone, Copy)]
pub enum Container {
    Bare = 0,
    Sized = 1,
    BloscBlock = 2,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Stream {
    pub source: u64,
    pub target: u64,
    pub source_size: u32,
    pub target_size: u32,
    pub piece: u32,
    pub container: u32,
    pub position: u32,
    pub checksummed: u32,
}

/// What the kernels find wrong with a piece.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Verdict {
    checksum: u32,
    refused: u32,
    out_of_range: u32,
}

impl Verdict {
    /// The host's own, on a piece that no kernel can take.
    pub const REFUSED: Self = Self { checksum: 0, refused: 1, out_of_range: 0 };

    pub fn is_placed(self) -> bool {
        self.checksum == 0 && self.refused == 0
    }

    pub fn has_time_out_of_range(self) -> bool {
        self.out_of_range != 0
    }
}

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

#[derive(Clone, Copy)]
#[repr(C)]
struct Batch {
    streams: u64,
    aligned_copies: u64,
    sources: u64,
    source_sizes: u64,
    targets: u64,
    target_sizes: u64,
    decoded_sizes: u64,
    statuses: u64,
    checksums: u64,
    spares: u64,
    stand_in: u64,
    stand_in_size: u32,
    count: u32,
    format: u32,
    alignment: u32,
}

const _: () = assert!(size_of::<Stream>() == 40 && size_of::<Segment>() == 32 && size_of::<Batch>() == 104);

/// What there is to decode.
#[derive(Default)]
pub struct Decoding {
    segments: Vec<Segment>,
    streams: BTreeMap<Decoder, Vec<Stream>>,
}

/// A [`Decoding`] whose tables are laid out.
pub struct Decodes {
    segments: (u64, u32),
    calls: Vec<(Decoder, Load, Call)>,
}

enum Call {
    Ours { streams: u64 },
    Nvcomp { format: Format, batch: Batch, scratch: u64, scratch_bytes: usize },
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
    pub fn add(&mut self, decoder: Decoder, stream: Stream) {
        self.streams.entry(decoder).or_default().push(stream);
    }

    /// Verifies that the last four of the `len` bytes at `source` are the CRC32C of the others.
    pub fn check_crc32c(&mut self, piece: u32, source: u64, len: usize) {
        // From the end, so that each segment's factor follows from the one before.
        let factor = if len > SEGMENT_BYTES { CRC32C.skip(SEGMENT_BYTES) } else { 0 };
        let (mut end, mut to_chunk_end) = (len, CRC32C.skip(0));
        while end > 0 {
            let start = end.saturating_sub(SEGMENT_BYTES);
            let (initial, residue) = if start == 0 { (!0, CRC32C.residue()) } else { (0, 0) };
            let (source, size) = (source + start as u64, (end - start) as u32);
            self.segments.push(Segment { source, size, piece, initial, to_chunk_end, residue, unused: 0 });
            (end, to_chunk_end) = (start, CRC32C.multiply(to_chunk_end, factor));
        }
    }

    /// Writes the tables. `choose` may name another decoder of the same format.
    pub fn lay_out(
        self,
        tables: &mut Tables,
        kernels: &Kernels,
        stream: &cuda::Stream,
        choose: impl Fn(Decoder, Load) -> Decoder,
    ) -> Result<Decodes> {
        let mut calls = Vec::new();
        for (decoder, mut streams) in self.streams {
            // The longest go first, so that none is left to run alone at the end.
            streams.sort_by_key(|stream| std::cmp::Reverse(stream.target_size));
            let total = streams.iter().map(|stream| stream.target_size as usize).sum();
            let load = Load { streams: streams.len(), largest: streams[0].target_size as usize, total };
            let decoder = choose(decoder, load);
            let call = match decoder.nvcomp_format() {
                None => Call::Ours { streams: tables.push(&streams) },
                Some(format) => nvcomp_call(format, &streams, load, tables, kernels, stream)?,
            };
            calls.push((decoder, load, call));
        }
        Ok(Decodes { segments: (tables.push(&self.segments), self.segments.len() as u32), calls })
    }
}

fn nvcomp_call(
    format: Format,
    streams: &[Stream],
    load: Load,
    tables: &mut Tables,
    kernels: &Kernels,
    stream: &cuda::Stream,
) -> Result<Call> {
    let nvcomp = Nvcomp::get()?;
    let needs = nvcomp.alignments(format, stream)?;
    if needs.input > INPUT_ALIGNMENT || needs.output > OUTPUT_ALIGNMENT || needs.temp > SCRATCH_ALIGNMENT {
        bail!(
            Device,
            "nvCOMP {} needs more alignment for {format:?} than it can be given: {needs:?}",
            nvcomp.version()
        );
    }
    let mut aligned_copies = Vec::new();
    if needs.input > 1 {
        for siblings in streams.chunk_by(|a, b| a.source == b.source && a.position + 1 == b.position) {
            let room =
                tables.scratch(siblings[0].source_size as usize + siblings.len() * INPUT_ALIGNMENT, INPUT_ALIGNMENT);
            aligned_copies.extend(siblings.iter().map(|_| room));
        }
    }
    let number = [Format::Zstd, Format::Deflate, Format::Gzip, Format::Lz4].iter().position(|&known| known == format);
    let number = number.expect("every decoder's format is listed");
    let [sources, source_sizes, targets, target_sizes, decoded_sizes, statuses, checksums, spares] =
        [8, 8, 8, 8, 8, 4, 4, SPARE_BYTES].map(|entry| tables.scratch(entry * streams.len(), SCRATCH_ALIGNMENT));
    let batch = Batch {
        streams: tables.push(streams),
        aligned_copies: tables.push(&aligned_copies),
        sources,
        source_sizes,
        targets,
        target_sizes,
        decoded_sizes,
        statuses,
        checksums,
        spares,
        stand_in: kernels.stand_ins[number].0,
        stand_in_size: kernels.stand_ins[number].1,
        count: streams.len() as u32,
        format: number as u32,
        alignment: needs.input.max(1) as u32,
    };
    let scratch_bytes = nvcomp.scratch_bytes(format, load.streams, load.largest, load.total, stream)?;
    Ok(Call::Nvcomp { format, batch, scratch: tables.scratch(scratch_bytes.max(1), SCRATCH_ALIGNMENT), scratch_bytes })
}

impl Decodes {
    /// Queues it all. `verdicts` is the address of each piece's [`Verdict`], which starts as zero.
    ///
    /// # Safety
    ///
    /// The tables and the stored bytes are on the device by then, and all that the tables name outlives the work.
    pub unsafe fn launch(&self, kernels: &Kernels, verdicts: u64, stream: &cuda::Stream) -> Result<Vec<Timing>> {
        let (segments, count) = self.segments;
        // SAFETY: the arguments are the kernel's, and the caller vouches for the memory.
        unsafe {
            launch(stream, &kernels.check_crc32c, count, &[&segments, &count, &verdicts, &kernels.crc32c_tables])
        }?;
        let mut timings = Vec::new();
        for &(decoder, load, ref call) in &self.calls {
            let events = [Event::timed(stream.context())?, Event::timed(stream.context())?];
            let count = load.streams as u32;
            events[0].record(stream)?;
            match *call {
                Call::Ours { streams } => {
                    let kernel = if decoder == Decoder::Lz4 { &kernels.decode_lz4 } else { &kernels.decode_blosclz };
                    // SAFETY: as above.
                    unsafe { launch(stream, kernel, count, &[&streams, &count, &verdicts]) }?;
                }
                Call::Nvcomp { format, batch, scratch, scratch_bytes } => {
                    let arguments = nvcomp_sys::Batch {
                        count: load.streams,
                        inputs: batch.sources,
                        input_sizes: batch.source_sizes,
                        outputs: batch.targets,
                        output_capacities: batch.target_sizes,
                        actual_sizes: batch.decoded_sizes,
                        statuses: batch.statuses,
                        temp: scratch,
                        temp_bytes: scratch_bytes,
                    };
                    // SAFETY: as above. The first kernel aligns nvCOMP's streams, and keeps back those that are unfit.
                    unsafe {
                        launch(stream, &kernels.frame_streams, count, &[&batch, &verdicts])?;
                        Nvcomp::get()?.decompress(format, &arguments, stream)?;
                        launch(stream, &kernels.verify_streams, count, &[&batch, &verdicts, &kernels.crc32_tables])?;
                    }
                }
            }
            events[1].record(stream)?;
            timings.push(Timing { decoder, load, events });
        }
        Ok(timings)
    }
}
