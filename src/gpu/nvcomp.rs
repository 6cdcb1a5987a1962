//! One batched call of nvCOMP. Kernels from `kernels/framing.cu` prepare its streams before it, and verify them after
//! it.

use nvcomp_sys::Format;

use super::{
    decoder::DecodeLoad,
    kernels::{Kernels, launch},
    stream::StreamDescriptor,
    tables::{SCRATCH_ALIGNMENT, Tables},
};
use crate::{
    cuda::{Nvcomp, Stream},
    error::{Result, bail},
};

/// The room for the output of a stand-in, which is the stream that nvCOMP gets in place of an unfit one.
const SPARE_BYTES: usize = 16;

/// The largest alignment that can be given to nvCOMP's inputs and outputs. Blosc's streams may decode to any size.
const INPUT_ALIGNMENT: usize = 16;
const OUTPUT_ALIGNMENT: usize = 1;

/// The addresses of the call's tables. Its twin is in `kernels/framing.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct CallTables {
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

const _: () = assert!(size_of::<CallTables>() == 104);

/// Estimates the bytes of tables and scratch that `count` streams take together. nvCOMP is asked for the exact figure
/// later.
pub fn scratch_bytes(format: Format, count: usize, stored: usize, decoded: usize) -> usize {
    128 * count
        + match format {
            // nvCOMP takes three times the output, and 7 KB for each stream and for each 128 KiB.
            Format::Zstd => 3 * decoded + (7 << 10) * count + decoded / 16,
            // The input is copied to align it.
            Format::Deflate => stored,
            Format::Gzip | Format::Lz4 => 0,
        }
}

/// The streams of one format in a wave, with their tables laid out.
pub struct NvcompCall {
    format: Format,
    batch: CallTables,
    scratch: u64,
    scratch_bytes: usize,
}

impl NvcompCall {
    pub fn lay_out(
        format: Format,
        streams: &[StreamDescriptor],
        load: DecodeLoad,
        tables: &mut Tables,
        kernels: &Kernels,
        stream: &Stream,
    ) -> Result<Self> {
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
                let room = tables
                    .scratch(siblings[0].source_size as usize + siblings.len() * INPUT_ALIGNMENT, INPUT_ALIGNMENT);
                aligned_copies.extend(siblings.iter().map(|_| room));
            }
        }
        let number = match format {
            Format::Zstd => 0,
            Format::Deflate => 1,
            Format::Gzip => 2,
            Format::Lz4 => 3,
        };
        let [sources, source_sizes, targets, target_sizes, decoded_sizes, statuses, checksums, spares] =
            [8, 8, 8, 8, 8, 4, 4, SPARE_BYTES].map(|entry| tables.scratch(entry * streams.len(), SCRATCH_ALIGNMENT));
        let batch = CallTables {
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
        Ok(Self { format, batch, scratch: tables.scratch(scratch_bytes.max(1), SCRATCH_ALIGNMENT), scratch_bytes })
    }

    /// Queues the call. `statuses` is the address of the pieces' statuses.
    ///
    /// # Safety
    ///
    /// The tables and the stored bytes must reach the device first, and all memory that the tables name must outlive
    /// the work.
    pub unsafe fn launch(&self, kernels: &Kernels, statuses: u64, stream: &Stream) -> Result<()> {
        let batch = &self.batch;
        let arguments = nvcomp_sys::Batch {
            count: batch.count as usize,
            inputs: batch.sources,
            input_sizes: batch.source_sizes,
            outputs: batch.targets,
            output_capacities: batch.target_sizes,
            actual_sizes: batch.decoded_sizes,
            statuses: batch.statuses,
            temp: self.scratch,
            temp_bytes: self.scratch_bytes,
        };
        // SAFETY: the caller vouches for the memory. The first kernel aligns nvCOMP's streams, and keeps back those
        // that are unfit.
        unsafe {
            launch(stream, &kernels.frame_streams, batch.count, &[batch, &statuses])?;
            Nvcomp::get()?.decompress(self.format, &arguments, stream)?;
            launch(stream, &kernels.verify_streams, batch.count, &[batch, &statuses, &kernels.crc32_tables])
        }
    }
}
