//! Loads NVIDIA's nvCOMP library, and calls it on our streams.

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
};

use nvcomp_sys::{Alignments, Batch, Format, Version};

use super::{Stream, library};
use crate::{
    error::{Error, Result, error},
    runtime::PerProcess,
};

/// The loaded nvCOMP library.
pub struct Nvcomp {
    library: nvcomp_sys::Nvcomp,
    path: PathBuf,
}

fn failed(cause: nvcomp_sys::Error) -> Error {
    error!(Device, "{cause}")
}

impl Nvcomp {
    /// Returns the library, of version 6 or 5, which the first call loads. Loading it does not start CUDA.
    pub fn get() -> Result<&'static Self> {
        static NVCOMP: PerProcess<OnceLock<Result<Nvcomp>>> = PerProcess::new();
        let load = || {
            let wheels = ["nvidia/libnvcomp/lib64", "nvidia/nvcomp"];
            let candidates = library::candidates(&["libnvcomp.so.6", "libnvcomp.so.5"], &wheels);
            // SAFETY: a library of one of these names is nvCOMP. The first handle is never closed.
            let loaded = library::first_usable(candidates, |path| unsafe {
                library::open(path)?;
                nvcomp_sys::Nvcomp::load(path).map_err(|cause| cause.to_string())
            });
            let (library, path) = loaded.map_err(|cause| error!(Device, "no usable nvCOMP 5 or 6: {cause}"))?;
            Ok(Self { library, path })
        };
        NVCOMP.get().get_or_init(load).as_ref().map_err(Clone::clone)
    }

    pub fn version(&self) -> Version {
        self.library.version()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn alignments(&self, format: Format, stream: &Stream) -> Result<Alignments> {
        let _entered = stream.context.enter()?;
        self.library.alignments(format).map_err(failed)
    }

    /// Returns the scratch memory that nvCOMP needs for `count` streams, which decode to at most `largest` bytes each
    /// and `total` together.
    pub fn scratch_bytes(
        &self,
        format: Format,
        count: usize,
        largest: usize,
        total: usize,
        stream: &Stream,
    ) -> Result<usize> {
        let _entered = stream.context.enter()?;
        // SAFETY: the stream is alive, and its context is current.
        unsafe { self.library.temp_size(format, count, largest, total, stream.handle.cast()) }.map_err(failed)
    }

    /// Queues the decoding of a batch.
    ///
    /// # Safety
    ///
    /// As for [`nvcomp_sys::Nvcomp::decompress`].
    pub unsafe fn decompress(&self, format: Format, batch: &Batch, stream: &Stream) -> Result<()> {
        let _entered = stream.context.enter()?;
        // SAFETY: the stream's context is current, and the caller vouches for the batch.
        unsafe { self.library.decompress(format, batch, stream.handle.cast()) }.map_err(failed)
    }
}
