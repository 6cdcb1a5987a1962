//! nvCOMP's batched decompression, in the ABIs of versions 5 and 6.
//!
//! The declarations are written from the headers and not taken from `nvcomp-sys`, so that they check each other.

use super::decompress::{Failure, Format, decode};
use super::{Pointer, call};
use crate::driver::{Driver, Outcome};
use crate::memory::GARBAGE;
use crate::order::Actor;
use crate::queue::Machine;

const CANNOT_DECOMPRESS: i32 = 12;
const CHUNK_SIZE_TOO_LARGE: i32 = 18;
const CUDA_ERROR: i32 = 1000;
const CUDA_BACKEND: u32 = 2;

/// The options of every format: the back end, then fields whose default is zero, then reserved bytes that must be zero.
#[repr(C)]
#[derive(Clone, Copy)]
struct Options {
    backend: u32,
    rest: [u32; 15],
}

impl Options {
    fn check(&self) {
        require!(self.backend <= CUDA_BACKEND, "nvCOMP: {} is not a back end", self.backend);
        require!(self.rest == [0; 15], "nvCOMP: reserved options are set, or ones that are not modelled");
    }
}

/// The alignments of the input, the output and the scratch.
fn alignments(format: Format) -> [u64; 3] {
    match format {
        Format::Lz4 | Format::Gzip => [1, 1, 1],
        Format::Zstd => [1, 1, 8],
        Format::Deflate => [4, 1, 1],
    }
}

/// The scratch size that the real library asks for, to within a few percent.
fn temp_size(format: Format, count: u64, largest: u64, total: u64) -> Outcome<u64> {
    match format {
        Format::Zstd if largest >= 1 << 31 => Err(CHUNK_SIZE_TOO_LARGE),
        Format::Zstd => Ok(6936 * count.max(total.div_ceil(1 << 17)) + 3 * total),
        _ => Ok(0),
    }
}

struct Batch {
    format: Format,
    options: Options,
    count: u64,
    inputs: u64,
    input_sizes: u64,
    outputs: u64,
    capacities: u64,
    actual_sizes: u64,
    statuses: u64,
    temp: u64,
    temp_bytes: u64,
}

impl Batch {
    fn enqueue(self, driver: &mut Driver, stream: usize) -> Outcome {
        self.options.check();
        let key = driver.own_stream(stream).map_err(|_| CUDA_ERROR)?;
        let name = driver.call;
        let tables = [self.inputs, self.input_sizes, self.outputs, self.capacities, self.actual_sizes];
        let is_aligned = tables.iter().all(|table| table.is_multiple_of(8)) && self.statuses.is_multiple_of(4);
        require!(is_aligned, "{name}: a table is misaligned");
        require!(self.temp.is_multiple_of(alignments(self.format)[2]), "{name}: the scratch is misaligned");
        require!(self.count > 0, "{name}: the batch is empty, which the headers do not provide for");
        driver.count("nvcomp_calls", 1);
        driver.count("nvcomp_streams", self.count as i64);
        driver.enqueue(key, name, Vec::new(), Some(Box::new(move |machine, actor| self.run(machine, actor))));
        Ok(())
    }

    fn run(&self, machine: &mut Machine, actor: &Actor) {
        let [inputs, input_sizes, outputs, capacities] = [self.inputs, self.input_sizes, self.outputs, self.capacities]
            .map(|table| {
                let (words, _) = machine.memory.read(actor, table, 8 * self.count).as_chunks();
                words.iter().map(|word| u64::from_le_bytes(*word)).collect::<Vec<_>>()
            });
        machine.memory.clobber(actor, self.temp, self.temp_bytes);
        let mut largest = 0;
        let mut total = 0;
        for (index, at) in (0..self.count).enumerate() {
            let input = inputs[index];
            let name = format_args!("{}: the input of stream {index}", actor.stamp);
            require!(input.is_multiple_of(alignments(self.format)[0]), "{name} is misaligned, at {input:#x}");
            require!(input_sizes[index] > 0, "{name} is empty");
            let input = machine.memory.read(actor, input, input_sizes[index]).to_vec();
            let on_corruption = machine.panel.setting("nvcomp_corrupt");
            let is_too_large = capacities[index] > machine.panel.setting("nvcomp_largest") as u64;
            let fault = machine.panel.fault("nvcomp_stream").or(is_too_large.then_some(0));
            let output = machine.memory.write(actor, outputs[index], capacities[index]);
            output.fill(GARBAGE);
            let failure = match decode(self.format, &input, output) {
                Ok(size) if fault.is_none() => Ok(size),
                Ok(_) => Err(fault.unwrap_or_default()),
                Err(Failure::Forbidden(problem)) => violation!("{name} {problem}"),
                Err(Failure::Reported) if self.format == Format::Lz4 && self.options.backend != CUDA_BACKEND => {
                    violation!("{name} is corrupt, which only the CUDA back end survives")
                }
                Err(Failure::Reported) => Err(CANNOT_DECOMPRESS),
                Err(Failure::Corrupt) if on_corruption == 0 => violation!("{name} is corrupt, which is undefined"),
                Err(Failure::Corrupt) => Err(if on_corruption == 1 { CANNOT_DECOMPRESS } else { 0 }),
            };
            // After a failure the size still looks right, so a caller must check the status to notice.
            let (size, status) = failure.map_or_else(|status| (output.len(), status), |size| (size, 0));
            if failure.is_err() {
                output.fill(GARBAGE);
            }
            (largest, total) = (largest.max(size as u64), total + size as u64);
            machine.memory.write(actor, self.actual_sizes + 8 * at, 8).copy_from_slice(&size.to_le_bytes());
            machine.memory.write(actor, self.statuses + 4 * at, 4).copy_from_slice(&status.to_le_bytes());
        }
        let needed = temp_size(self.format, self.count, largest, total).unwrap_or(u64::MAX);
        require!(
            self.temp_bytes >= needed,
            "{}: the scratch has {} bytes, and needs {needed}",
            actor.stamp,
            self.temp_bytes
        );
    }
}

/// Exports a format's functions. Version 6 renames the size query, and gives it a stream.
macro_rules! format_calls {
    ($library:literal, $name:literal, $format:expr, $size_query:literal $(, $stream:ident)?) => {
        const _: () = {
            #[unsafe(export_name = concat!($library, "_nvcompBatched", $name, "DecompressGetRequiredAlignments"))]
            extern "C" fn required_alignments(options: Options, result: Pointer<[u64; 3]>) -> i32 {
                options.check();
                call(concat!("nvcompBatched", $name, "DecompressGetRequiredAlignments"), |_| {
                    result.set(alignments($format))
                })
            }

            #[unsafe(export_name = concat!($library, "_nvcompBatched", $name, $size_query))]
            extern "C" fn size_query(
                count: u64, largest: u64, options: Options, result: Pointer<u64>, total: u64 $(, $stream: usize)?
            ) -> i32 {
                options.check();
                call(concat!("nvcompBatched", $name, $size_query), |_driver| {
                    $(if $stream != 0 { _driver.stream($stream); })?
                    result.set(temp_size($format, count, largest, total)?)
                })
            }

            #[unsafe(export_name = concat!($library, "_nvcompBatched", $name, "DecompressAsync"))]
            extern "C" fn decompress(
                inputs: u64, input_sizes: u64, capacities: u64, actual_sizes: u64, count: u64, temp: u64,
                temp_bytes: u64, outputs: u64, options: Options, statuses: u64, stream: usize,
            ) -> i32 {
                let format = $format;
                let batch = Batch {
                    format, options, count, inputs, input_sizes, outputs, capacities, actual_sizes, statuses, temp,
                    temp_bytes,
                };
                call(concat!("nvcompBatched", $name, "DecompressAsync"), |driver| batch.enqueue(driver, stream))
            }
        };
    };
}

macro_rules! library {
    ($library:literal, $version:expr, $($size_query:tt)*) => {
        const _: () = {
            #[unsafe(export_name = concat!($library, "_nvcompGetProperties"))]
            extern "C" fn properties(result: Pointer<[u32; 2]>) -> i32 {
                call("nvcompGetProperties", |driver| result.set([$version(driver) as u32, 12090]))
            }
        };
        format_calls!($library, "LZ4", Format::Lz4, $($size_query)*);
        format_calls!($library, "Zstd", Format::Zstd, $($size_query)*);
        format_calls!($library, "Deflate", Format::Deflate, $($size_query)*);
        format_calls!($library, "Gzip", Format::Gzip, $($size_query)*);
    };
}

library!("nvcomp5", |driver: &Driver| driver.setting("nvcomp5_version"), "DecompressGetTempSizeAsync");
library!("nvcomp6", |_| 6000, "DecompressGetTempSize", stream);
