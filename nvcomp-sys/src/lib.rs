//! [nvCOMP](https://docs.nvidia.com/cuda/nvcomp/)'s batched decompression, loaded at run time.
//!
//! The ABI changes with the major version. [`v5`] and [`v6`] hold bindgen's declarations of each, and [`Nvcomp`]
//! loads either and gives both one face. Nothing is linked, so building needs no CUDA toolkit.

use std::ffi::{OsStr, c_void};

/// The declarations of nvCOMP 5.
#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod v5;
/// The declarations of nvCOMP 6.
#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod v6;

/// The status of a stream that decoded.
pub const SUCCESS: u32 = v6::nvcompSuccess;

/// Why a library did not load, or a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file is not a loadable library, or lacks a function. The text is the dynamic loader's.
    #[error("cannot load nvCOMP: {0}")]
    Load(String),
    /// The library is older than 5.3, or newer than 6.
    #[error("nvCOMP {0} is not supported: install version 5.3 or later, up to 6")]
    Version(Version),
    /// A call returned an `nvcompStatus_t` other than success.
    #[error("nvCOMP's {call} returned status {status}")]
    Call {
        /// The function's name, without its prefix and format.
        call: &'static str,
        /// What it returned.
        status: u32,
    },
}

impl From<libloading::Error> for Error {
    fn from(error: libloading::Error) -> Self {
        Self::Load(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
    }
}

fn check(call: &'static str, status: u32) -> Result<(), Error> {
    if status == SUCCESS { Ok(()) } else { Err(Error::Call { call, status }) }
}

/// A version of the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// The major version, which names the ABI.
    pub major: u32,
    /// The minor version.
    pub minor: u32,
    /// The patch level.
    pub patch: u32,
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// A compressed format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Format {
    /// An LZ4 block.
    Lz4,
    /// A Zstandard frame.
    Zstd,
    /// A raw Deflate stream, without zlib's header and trailer.
    Deflate,
    /// One gzip member.
    Gzip,
}

impl Format {
    /// The most bytes that one stream may decode to.
    pub const fn max_stream_bytes(self) -> usize {
        match self {
            Self::Lz4 => v6::nvcompLZ4DecompressionMaxAllowedChunkSize,
            Self::Zstd => v6::nvcompZstdDecompressionMaxAllowedChunkSize,
            Self::Deflate => v6::nvcompDeflateDecompressionMaxAllowedChunkSize,
            Self::Gzip => v6::nvcompGzipNaiveDecompressionMaxAllowedChunkSize,
        }
    }
}

/// The least alignment, in bytes, of a format's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alignments {
    /// Of each compressed stream.
    pub input: usize,
    /// Of each output.
    pub output: usize,
    /// Of the scratch.
    pub temp: usize,
}

/// The arguments of one batched call, as device addresses. Each table has `count` entries.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// The number of streams.
    pub count: usize,
    /// A table of `u64`: where each compressed stream is.
    pub inputs: u64,
    /// A table of `u64`: each compressed stream's length.
    pub input_sizes: u64,
    /// A table of `u64`: where each output goes.
    pub outputs: u64,
    /// A table of `u64`: the room at each output.
    pub output_capacities: u64,
    /// A table of `u64` that receives each decoded length.
    pub actual_sizes: u64,
    /// A table of `u32` that receives each status.
    pub statuses: u64,
    /// The scratch.
    pub temp: u64,
    /// Its size, at least what [`Nvcomp::temp_size`] asks for.
    pub temp_bytes: usize,
}

enum Abi {
    V5(v5::Library),
    V6(v6::Library),
}

/// A loaded nvCOMP of either ABI.
///
/// Every call forces the CUDA back end: the hardware engine reports success for any LZ4 input, and takes only some
/// memory and sizes.
pub struct Nvcomp {
    abi: Abi,
    version: Version,
}

impl std::fmt::Debug for Nvcomp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "nvCOMP {}", self.version)
    }
}

/// Evaluates `$body` with `$function` bound to the one of four functions that serves `$format`, and `$options` to
/// its options.
macro_rules! by_format {
    ($abi:ident, $library:ident, $format:ident, [$lz4:ident, $zstd:ident, $deflate:ident, $gzip:ident],
     |$function:ident, $options:ident| $body:expr) => {{
        let backend = $abi::NVCOMP_DECOMPRESS_BACKEND_CUDA;
        match $format {
            Format::Lz4 => {
                let $options = $abi::nvcompBatchedLZ4DecompressOpts_t { backend, ..Default::default() };
                let $function = $library.$lz4;
                $body
            }
            Format::Zstd => {
                let $options = $abi::nvcompBatchedZstdDecompressOpts_t { backend, ..Default::default() };
                let $function = $library.$zstd;
                $body
            }
            Format::Deflate => {
                let $options = $abi::nvcompBatchedDeflateDecompressOpts_t { backend, ..Default::default() };
                let $function = $library.$deflate;
                $body
            }
            Format::Gzip => {
                let $options = $abi::nvcompBatchedGzipDecompressOpts_t { backend, ..Default::default() };
                let $function = $library.$gzip;
                $body
            }
        }
    }};
}

/// [`by_format`] for functions whose names and arguments are the same in both ABIs.
macro_rules! by_abi_and_format {
    ($self:ident, $format:ident, $names:tt, |$function:ident, $options:ident| $body:expr) => {
        match &$self.abi {
            Abi::V5(library) => by_format!(v5, library, $format, $names, |$function, $options| $body),
            Abi::V6(library) => by_format!(v6, library, $format, $names, |$function, $options| $body),
        }
    };
}

impl Nvcomp {
    /// Loads a library by its path, or by its name through the dynamic loader's search. A missing function is an
    /// error. Drop it only when none of its work is still queued.
    ///
    /// # Safety
    ///
    /// The file's initialisers run, and if it has nvCOMP's functions they must be nvCOMP's.
    pub unsafe fn load(path: impl AsRef<OsStr>) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the library.
        let library = unsafe { libloading::Library::new(path.as_ref()) }?;
        let mut properties = v6::nvcompProperties_t::default();
        // SAFETY: this function and its struct are the same in every version.
        check("GetProperties", unsafe {
            library.get::<unsafe extern "C" fn(*mut v6::nvcompProperties_t) -> u32>("nvcompGetProperties")?(
                &mut properties,
            )
        })?;
        let number = properties.version;
        let version = Version { major: number / 1000, minor: number % 1000 / 100, patch: number % 100 };
        // SAFETY: the declarations are those of the version that the library reports.
        let abi = unsafe {
            match version.major {
                // Version 5.0 misreads some Zstd blocks and invalid LZ4 offsets, and 5.3 is the oldest that is tested.
                5 if version.minor >= 3 => Abi::V5(v5::Library::from_library(library)?),
                6 => Abi::V6(v6::Library::from_library(library)?),
                _ => return Err(Error::Version(version)),
            }
        };
        Ok(Self { abi, version })
    }

    /// The library's version.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The alignments that [`Self::decompress`] needs.
    pub fn alignments(&self, format: Format) -> Result<Alignments, Error> {
        by_abi_and_format!(
            self,
            format,
            [
                nvcompBatchedLZ4DecompressGetRequiredAlignments,
                nvcompBatchedZstdDecompressGetRequiredAlignments,
                nvcompBatchedDeflateDecompressGetRequiredAlignments,
                nvcompBatchedGzipDecompressGetRequiredAlignments
            ],
            |function, options| {
                let mut found = v6::nvcompAlignmentRequirements_t::default();
                // SAFETY: the call only fills the struct, which is the same in both ABIs.
                check("GetRequiredAlignments", unsafe { function(options, (&raw mut found).cast()) })?;
                Ok(Alignments { input: found.input, output: found.output, temp: found.temp })
            }
        )
    }

    /// The scratch needed to decode `count` streams to at most `largest` bytes each, and `total` bytes together.
    /// It queues nothing.
    ///
    /// # Safety
    ///
    /// `stream` is a live `CUstream` of the current context, or null.
    pub unsafe fn temp_size(
        &self,
        format: Format,
        count: usize,
        largest: usize,
        total: usize,
        stream: *mut c_void,
    ) -> Result<usize, Error> {
        let mut bytes = 0;
        // SAFETY: the calls only fill `bytes`, and the caller vouches for the stream.
        let status = unsafe {
            match &self.abi {
                Abi::V5(library) => by_format!(
                    v5,
                    library,
                    format,
                    [
                        nvcompBatchedLZ4DecompressGetTempSizeAsync,
                        nvcompBatchedZstdDecompressGetTempSizeAsync,
                        nvcompBatchedDeflateDecompressGetTempSizeAsync,
                        nvcompBatchedGzipDecompressGetTempSizeAsync
                    ],
                    |function, options| function(count, largest, options, &mut bytes, total)
                ),
                Abi::V6(library) => by_format!(
                    v6,
                    library,
                    format,
                    [
                        nvcompBatchedLZ4DecompressGetTempSize,
                        nvcompBatchedZstdDecompressGetTempSize,
                        nvcompBatchedDeflateDecompressGetTempSize,
                        nvcompBatchedGzipDecompressGetTempSize
                    ],
                    |function, options| function(count, largest, options, &mut bytes, total, stream.cast())
                ),
            }
        };
        check("GetTempSize", status).map(|()| bytes)
    }

    /// Queues the decoding of a batch. Success says only that it was queued: check each status and actual size.
    ///
    /// # Safety
    ///
    /// `stream` is a live `CUstream` of the current context. Until the work is done, all that `batch` names stays
    /// allocated, device-accessible and aligned as [`Self::alignments`] says. Except for LZ4, no stream is corrupt.
    pub unsafe fn decompress(&self, format: Format, batch: &Batch, stream: *mut c_void) -> Result<(), Error> {
        // SAFETY: the caller vouches for every argument.
        let status = unsafe {
            by_abi_and_format!(
                self,
                format,
                [
                    nvcompBatchedLZ4DecompressAsync,
                    nvcompBatchedZstdDecompressAsync,
                    nvcompBatchedDeflateDecompressAsync,
                    nvcompBatchedGzipDecompressAsync
                ],
                |function, options| function(
                    batch.inputs as _,
                    batch.input_sizes as _,
                    batch.output_capacities as _,
                    batch.actual_sizes as _,
                    batch.count,
                    batch.temp as _,
                    batch.temp_bytes,
                    batch.outputs as _,
                    options,
                    batch.statuses as _,
                    stream.cast(),
                )
            )
        };
        check("DecompressAsync", status)
    }
}
