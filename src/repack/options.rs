//! The options of a repack, and how its memory is divided.

use std::fmt;

use super::command::sample_text;
use crate::{
    Dim,
    error::{Result, bail},
    options::choice,
};

/// Less memory is taken as this much, since each thread's own buffers take more than that anyway.
const LEAST_MEMORY: u64 = 256 << 10;

choice! {
    /// How [`repack`](crate::repack()) compresses chunks. Both codecs go in Blosc, after a byte or a bit shuffle.
    Compression, "compression" {
        /// LZ4 is the fastest to decode, on a CPU and on a GPU.
        Lz4 = "lz4",
        /// Zstd gives smaller files, which pays where storage or the network is the limit.
        Zstd = "zstd",
        /// No compression suits values that do not compress.
        None = "none",
    }
}

/// The options of rewriting a source for its samples.
///
/// ```no_run
/// use zarrdirect::{Compression, OpenOptions, RepackOptions};
///
/// let era5 = OpenOptions::new().dim("time").open("era5/*.zarr")?;
/// RepackOptions::new([("time", 1)]).memory(8 << 30).compression(Compression::Zstd).repack(&era5, "steps.zarr")?;
/// # Ok::<(), zarrdirect::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct RepackOptions {
    pub(super) sample: Vec<(Dim, u64)>,
    pub(super) memory: u64,
    pub(super) compression: Compression,
    pub(super) exclude: Vec<String>,
    pub(super) progress: bool,
}

impl RepackOptions {
    /// The default of [`Self::memory`].
    pub const DEFAULT_MEMORY: u64 = 2 << 30;

    /// Lays arrays out for samples that have these lengths. A sample spans the whole of any other dimension.
    pub fn new(sample: impl IntoIterator<Item = (impl Into<Dim>, u64)>) -> Self {
        Self {
            sample: sample.into_iter().map(|(dim, length)| (dim.into(), length)).collect(),
            memory: Self::DEFAULT_MEMORY,
            compression: Compression::default(),
            exclude: Vec::new(),
            progress: false,
        }
    }

    /// Sets the most bytes of working memory. A source chunk that can only be decoded whole may add its own size.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: bytes, ..self }
    }

    /// Sets how chunks are compressed.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Leaves out the arrays and groups at these `/`-separated paths.
    pub fn exclude(self, paths: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { exclude: paths.into_iter().map(|path| path.as_ref().trim_matches('/').into()).collect(), ..self }
    }

    /// Shows progress on standard error: as a bar on a terminal, and elsewhere as a line every 30 seconds.
    pub fn progress(self, progress: bool) -> Self {
        Self { progress, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.memory == 0 {
            bail!(InvalidArgument, "memory must be more than 0");
        }
        for (number, (dim, length)) in self.sample.iter().enumerate() {
            if *length == 0 {
                bail!(InvalidArgument, "the sample's length along {dim} must be at least 1");
            } else if self.sample[..number].iter().any(|(earlier, _)| earlier == dim) {
                bail!(InvalidArgument, "the sample names {dim} twice");
            }
        }
        Ok(())
    }

    /// Returns the most decoded bytes of one shard. The shards under way take twice this, which is half the memory.
    pub(super) fn shard_bytes(&self) -> u64 {
        self.memory.max(LEAST_MEMORY) / 4
    }

    /// Returns the memory of each of the two readers, that of the source and that of the work folder. The last quarter
    /// of the memory is left for encoded chunks and the threads' own buffers.
    pub(super) fn reader_bytes(&self) -> u64 {
        self.memory.max(LEAST_MEMORY) / 8
    }
}

impl fmt::Display for RepackOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { memory, compression, exclude, .. } = self;
        write!(f, "sample {}, memory {memory}, compression {compression}", sample_text(&self.sample))?;
        exclude.iter().try_for_each(|path| write!(f, ", without {path:?}"))
    }
}
